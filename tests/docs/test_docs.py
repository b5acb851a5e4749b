"""The docs' examples run, their commands parse, and their links resolve."""

import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import IMAGE_FLAGS, REPOSITORY, needs_package, write_file
from table_support import make_sensor_frame

import data
from cda_toolkit import cli, export
from harness import datasets, figures, predict, speed, sweep

PAGES = {
    path: path.read_text("utf-8")
    for path in sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])
}
TEXT = "\n".join(PAGES.values())
# Each of these pages has a test of its own.
TUTORIALS = "estimator", "export", "late-labels", "regression", "monitoring"
PYTHON_BLOCK = re.compile(r"```python\n(.*?)```", re.S)
EXAMPLES = [
    code
    for path in PAGES
    if path.stem not in TUTORIALS
    for code in PYTHON_BLOCK.findall(PAGES[path])
]
# test_examples.py runs the scripts in examples/.
COMMANDS = sorted(set(re.findall(r"^python (?:-m )?((?!examples/|-m )[^#\n]+)", TEXT, re.M)))


@pytest.mark.parametrize("code", EXAMPLES, ids=range(len(EXAMPLES)))
def test_python_example_prints_documented_output(code, run_command, image_directory, capsys):
    if "DriftClassifier" in code:
        X, y, _ = make_sensor_frame()
        exec(code, variables := {"X": X, "y": y, "next_month": X[-30:]})
        assert variables["probabilities"].shape == (30, 2)
        return
    if "Classifier" in code:
        run_command(f"{IMAGE_FLAGS} --steps 1 --out runs/photos")
        shutil.copytree(image_directory / "p", "new-photos")
    torch.manual_seed(0)
    exec(code, {})
    printed = capsys.readouterr().out.strip()
    if "Classifier" in code:
        assert printed.count("new-photos") == 10
    elif "order()" in code:
        assert f"# {printed}," in code
    else:
        assert float(printed) > 0.9 if "print" in code else not printed


def run_tutorial(name):
    """Run the Python blocks of a page in order, and return their variables."""
    exec("".join(PYTHON_BLOCK.findall(PAGES[REPOSITORY / f"docs/{name}.md"])), variables := {})
    return variables


@pytest.fixture
def bookings_file(real_data):
    """The test data has a sample of hotels.csv, with other names for the date and the label."""
    bookings = pd.read_parquet(real_data / "tables/hotel_cancellations.parquet")[::3]
    date = pd.to_datetime(bookings.pop("attribute"), unit="D").dt
    bookings.assign(
        is_canceled=(bookings.label != "kept").astype(int),
        arrival_date_year=date.year,
        arrival_date_month=date.month_name(),
        arrival_date_day_of_month=date.day,
    ).rename(columns={"label": "reservation_status"}).to_csv("hotels.csv", index=False)


@pytest.mark.slow
def test_estimator_page_runs_on_real_bookings(bookings_file, capsys):
    variables = run_tutorial("estimator")
    assert 80 < variables["evaluation"].metrics.auc["overall"] < 95
    assert "Columns that drifted most, from 0 to 1: adr" in capsys.readouterr().out
    assert Path("august.png").exists() and Path("runs/hotels/accuracy.png").exists()


def test_late_labels_page_gains_on_real_people(real_data, capsys):
    """The test data has flchain.csv under other column names."""
    people = pd.read_parquet(real_data / "tables/flchain_by_age.parquet")
    people.rename(columns={"attribute": "age", "label": "death"}).to_csv("flchain.csv", index=False)
    run_tutorial("late-labels")
    before, after, decision = capsys.readouterr().out.splitlines()
    assert float(after.strip("%")) > float(before.strip("%")) + 8
    assert "on 100 late labels" in decision


def test_regression_page_recalibrates_real_sensor(real_data, capsys):
    """The test data has the usable rows of AirQualityUCI.csv, with one column for the time."""
    air = pd.read_parquet(real_data / "regression/air_quality_co.parquet").drop(columns="hour")
    time = air.pop("attribute").dt
    air = air.assign(Date=time.strftime("%d/%m/%Y"), Time=time.strftime("%H.%M.%S"))
    air.rename(columns={"label": "CO(GT)"}).to_csv("AirQualityUCI.csv", sep=";", decimal=",")
    run_tutorial("regression")
    output = capsys.readouterr().out
    assert "30 labelled rows are no fair sample" in output and "this model is better" in output


@pytest.mark.slow
@needs_package("lightgbm")
def test_monitoring_page_runs_on_real_bookings(bookings_file, capsys):
    variables = run_tutorial("monitoring")
    output = capsys.readouterr().out
    assert len(variables["replay"].metrics) == 3 * 13 and Path("year.png").exists()
    assert "refitted is better than frozen" in output
    low, high = re.search(r"On 50 labelled samples.*interval (\S+) to (\S+)\)", output).groups()
    assert float(low) < float(output.split()[-1]) < float(high)


class CommandStarted(BaseException):
    """The command has passed its argument checks."""


@pytest.mark.parametrize("line", COMMANDS)
def test_command_passes_argument_checks(line, monkeypatch):
    def raise_started(*_, **__):
        raise CommandStarted

    Path("results").symlink_to(REPOSITORY / "results")
    write_file(Path("DIR/table.parquet"), b"")
    for owner, name in [
        *((datasets, "load_dataset"), (sweep, "load_dataset"), (data, "load_emnist")),
        (predict, "load_model"),
        (export, "check_output_path"),
        *(
            (figures, "write_figures"),
            (figures.tables, "write_report"),
            (speed, "ProcessPoolExecutor"),
        ),
        (pd, "read_parquet"),
        (cli, "run_walk_forward"),
    ]:
        monkeypatch.setattr(owner, name, raise_started)
    program, *arguments = shlex.split(line.replace("cuda", "cpu"))
    monkeypatch.setattr("sys.argv", [program, *arguments])
    with pytest.raises(CommandStarted):
        import_module(program.removesuffix(".py")).main()


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_doc_links_resolve(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", t.lower().replace(" ", "-")) for t in titles]
