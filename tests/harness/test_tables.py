"""The report's tables and the studies agree with the results that they are made from."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import REPOSITORY, write_file

from harness import registry, reproduce, tables
from harness.datasets import DATASETS
from harness.experiments import plan, results, studies, suite
from harness.experiments.plan import create_run
from harness.experiments.results import NOT_RUN, ResultSet
from harness.settings import resolve_settings

README = (REPOSITORY / "README.md").read_text("utf-8")


@pytest.fixture(scope="module")
def committed_results():
    return results.load_results(REPOSITORY / "results")


def write_result(
    accuracy, method_name="cda", split="P2S1", seed=0, fingerprint="f", dataset="emnist", **changes
):
    """Write a minimal result.json in the next numbered directory of runs/."""
    flags = plan.build_run_flags(dataset, split, method_name, seed, **changes)
    result = {
        "accuracy": accuracy,
        "config": resolve_settings(**flags).to_dict(),
        "data": {"fingerprint": fingerprint, "origin": "official"},
        "hardware": "R&D_1",
        "precision": "fp32",
        "torch": "2",
    }
    run_count = len(list(Path().glob("runs/*")))
    write_file(Path("runs", str(run_count), "result.json"), json.dumps(result).encode())


def generate_page(file_name="emnist.md"):
    tables.main(["runs", "--out", "out"])
    return Path("out", file_name).read_text("utf-8")


def format_readme_cells(index, method_name, datasets):
    result_sets = [ResultSet(index, dataset) for dataset in datasets]
    cells = [tables.format_cell(each.get_results("P2S1", method_name)) for each in result_sets]
    return f"| {' | '.join(cells)} |".replace(" (3)", "")


def test_cell_shows_mean_deviation_and_seed_count_or_not_run():
    for seed, accuracy in (0, 50), (1, 52), (2, 57), (2, 57):  # a copy does not count twice
        write_result(accuracy, seed=seed)
    write_result(40, "paper", "P1S1")
    write_result(30, "v3")
    markdown = generate_page()
    assert "| CDA, our defaults | not run | 53.0 ± 3.6 (3) | not run |" in markdown
    assert "| CDA, the paper's settings | 40.0 (1) | not run |" in markdown
    assert "S1 not fixed | not run | 30.0 (1) |" in markdown.split("## Ablations")[1]
    cda_rows = [line for line in markdown.splitlines() if line.startswith("| CDA")]
    assert all(row.endswith("not run |") for row in cda_rows)

    latex = Path("out/emnist.tex").read_text("utf-8")
    means, deviations = latex.split("CDA, our defaults")[1].splitlines()[:2]
    assert means.split(" & ")[1:4] == ["not run", "53.0", "not run"]
    assert deviations.split(" & ")[2] == r"{\scriptsize $\pm$ 3.6 (3)}"
    assert r"R\&D\_1" in latex


@pytest.mark.parametrize(
    ("backtest", "expected"), [(True, "in a back-test"), (False, "on held-out")]
)
def test_page_without_splits_has_one_table_and_names_scored_data(backtest, expected):
    overrides = {"data_dir": ".", "sources": ["a"], "backtest": backtest}
    for accuracy, method_name in enumerate(["v3", "cda", "source-only"]):
        write_result(accuracy, method_name, dataset="folder", **overrides)
    legend, table = generate_page("folder.md").split("## ")
    assert expected in legend and "S1 to S4" not in legend
    cells = [line.split(" | ")[1] for line in table.splitlines()[4:]]
    assert cells == ["2.0 (1) |", "1.0 (1) |", "0.0 (1) |"]


def test_mean_weights_splits_equally():
    for split, accuracy in ("P1S1", 13), ("P2S1", 0), ("P3S1", 0), ("P4S1", 0):
        write_result(accuracy, "source-only", split)
    write_result(13, "source-only", "P1S1", seed=1)
    assert "0.0 (1) | 1.0 |\n" in generate_page()


def test_changed_settings_are_listed_apart_from_defaults():
    write_result(50, steps=5)
    write_result(60, "mcc", steps=5)
    write_result(70, "v6", steps=5)
    write_result(99, steps=5, validate=True, seed=1)
    markdown = generate_page()
    assert "Every run has: --steps 5." in markdown
    assert "defaults | not run | 50.0 (1) |" in markdown
    assert "no queue | not run | 70.0 (1) |" in markdown
    assert "| CDA, our defaults | --validate | P2S1 | 99.0 (1) |" in markdown


@pytest.mark.parametrize(
    ("make_invalid", "expected"),
    [
        (lambda: write_result(51, fingerprint="other"), "repeats another run on other data"),
        (lambda: write_result(51, seed=1, fingerprint="other"), "more than one copy of emnist"),
        (
            lambda: write_file(Path("runs/x/result.json"), b"[1]"),
            "runs/x/result.json is not a result",
        ),
        (lambda: write_file(Path("runs/x/result.json"), b"{"), "runs/x/result.json is damaged"),
        (lambda: Path("runs/0/result.json").unlink(), "no scored results in runs"),
    ],
)
def test_invalid_results_are_reported(capsys, make_invalid, expected):
    write_result(50)
    make_invalid()
    with pytest.raises(SystemExit):
        generate_page()
    assert expected in capsys.readouterr().err


def test_docs_report_matches_committed_results():
    tables.main([str(REPOSITORY / "results"), "--out", "out"])
    pages = sorted(Path("out").glob("*.md"))
    expected_stems = ["claims", "drift", "emnist", "fgnet", "smallnorb", "table-suite"]
    assert [page.stem for page in pages] == expected_stems
    for page in pages:
        committed_page = REPOSITORY / "docs/report" / page.name
        assert committed_page.read_text("utf-8") == page.read_text("utf-8")


@pytest.mark.parametrize("dataset", ["smallnorb", "emnist", "fgnet"])
def test_committed_results_cover_plan_and_record_revision(committed_results, dataset):
    for run in reproduce.iterate_runs([dataset], False, Path("runs"), {"baseline": False}):
        result = committed_results.get(plan.get_key(run.settings), {}).get(run.settings.seed)
        assert result and result["revision"]["source"], run.directory
    assert NOT_RUN not in (REPOSITORY / f"docs/report/{dataset}.md").read_text("utf-8")


@pytest.mark.parametrize(
    "method_name", ["source-only", "paper-source-only", "paper", "cda", "trajectory", "oracle"]
)
def test_readme_accuracies_match_committed_results(committed_results, method_name):
    cells = format_readme_cells(committed_results, method_name, ["smallnorb", "emnist"])
    assert cells in README.replace("**", "")


@pytest.mark.parametrize("row_name", ["mean, tuned", "mean, untuned"])
def test_readme_late_label_accuracies_match_committed_results(row_name):
    records = suite.load_records([REPOSITORY / "results"])
    header, *rows = suite.build_tables(records)["Accuracy with late labels, under spread"]
    [cells] = [dict(zip(header, row, strict=True)) for row in rows if row[0] == row_name]
    pairs = [
        f"{cells[f'selected, {count}']} / {cells[f'weighted LightGBM, {count}']}"
        for count in (0, 30, 100)
    ]
    assert f"| {' | '.join(pairs)} | - / {cells['weighted LightGBM, 300']} |" in README


@pytest.mark.parametrize("dataset", ["smallnorb", "emnist", "fgnet"])
def test_tuned_value_is_interior_optimum_on_validation_data(committed_results, dataset):
    for method_name in *plan.COMPARISON_METHODS, "paper-tuned":
        setting = "own_loss" if method_name in plan.COMPARISON_METHODS else "lr"
        accuracies = {
            dict(key.settings)[setting]: results_by_seed[0]["accuracy"]
            for key, results_by_seed in committed_results.items()
            if (key.dataset, key.method_name) == (dataset, method_name)
            and results_by_seed[0]["scored_on"] == "validation"
        }
        best_value = max(accuracies, key=accuracies.get)
        assert min(accuracies) < best_value < max(accuracies)
        assert best_value == registry.get_defaults(method_name, dataset)[setting]


def test_changed_default_does_not_relabel_or_reuse_result(monkeypatch):
    write_result(50)
    index = results.load_results(Path("runs"))
    emnist = replace(DATASETS["emnist"], defaults={"probes": 5})
    monkeypatch.setitem(DATASETS, "emnist", emnist)
    monkeypatch.setattr(plan, "get_default_settings", plan.get_default_settings.__wrapped__)
    assert results.load_results(Path("runs")) == index
    assert plan.get_key(create_run("emnist", "P2S1", "cda", 0, Path("runs")).settings) not in index
    write_result(60)
    markdown = generate_page()
    assert "defaults | not run | 60.0 (1) |" in markdown
    assert "| --probes 8 | P2S1 | 50.0 (1) |" in markdown


def test_collect_preserves_tables_and_replaces_line_of_repeated_run():
    def generate_pages():
        return generate_page(), Path("out/emnist.tex").read_text("utf-8")

    write_result(50, out="somewhere")
    write_result(40, "mcc")
    Path("runs/1/result.json").rename("runs/P2S1-mcc-seed0.json")
    expected = generate_pages()
    tables.main(["runs", "--collect", "collected"])
    shutil.rmtree("runs")
    shutil.copytree("collected", "runs")
    assert generate_pages() == expected
    assert "somewhere" not in Path("collected/emnist.jsonl").read_text()

    shutil.rmtree("runs")
    write_result(55)
    tables.main(["runs", "--collect", "collected"])
    records = [record for _, _, record in results.iterate_records(Path("collected"))]
    assert [record["accuracy"] for record in records] == [55, 40]


def test_collect_does_not_migrate_stored_lines():
    path = Path(shutil.copy(REPOSITORY / "results/fgnet.jsonl", "."))  # it has formats 1, 3 and 4
    expected = path.read_bytes()
    results.collect_records([], Path())
    assert path.read_bytes() == expected


def test_mmd_matches_closed_form():
    a = torch.zeros(2, 1)
    b = torch.tensor([[2.0], [2.0], [2.0], [4.0]])  # the median squared distance is 4
    between = (3 * math.exp(-1) + math.exp(-4)) / 4
    within_b = (1 + math.exp(-1)) / 2
    assert studies.compute_mmd(a, b) == pytest.approx(1 + within_b - 2 * between)


def test_history_logs_loss_that_appears_during_training(monkeypatch):
    trainer_type = registry.get_trainer_type("source-only")
    original_update = trainer_type.update

    def update(trainer, *batches):
        losses = original_update(trainer, *batches)
        return losses | ({"L_new": torch.ones(())} if trainer.step else {})

    monkeypatch.setattr(trainer_type, "update", update)
    monkeypatch.setattr(studies, "compute_tsne", lambda groups: None)
    settings = resolve_settings(method="source-only", steps=61, batch_size=2, device="cpu")
    assert {point["L_new"] for point in studies.measure_history(settings)["log"]} == {1}


@pytest.mark.parametrize("dataset", tables.DRIFT_BENCHMARKS)
def test_drift_page_has_row_for_every_method_that_ran(dataset):
    write_result(11, "source-only", dataset=dataset)
    write_result(22, "mcc", dataset=dataset)
    write_result(33, "paper", dataset=dataset)
    write_result(44, "bcdm", dataset=dataset, steps=7)
    lines = generate_page("drift.md").splitlines()
    for accuracy, method_name in (11, "source-only"), (22, "mcc"), (33, "paper"), (44, "bcdm"):
        rows = [line for line in lines if line.startswith(f"| {plan.TITLES[method_name]} |")]
        assert any(f"| {accuracy}.0 (1) |" in row for row in rows), method_name
