"""What the harness adds to data.py: FG-NET, image directories, and the command's errors."""

import shutil
from itertools import combinations
from pathlib import Path
from urllib.error import HTTPError

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import write_domains, write_emnist, write_fgnet, write_smallnorb

import data
from harness import datasets
from harness.images import faces
from harness.images.tasks import ImageRecord, assign_folds
from harness.run import pipeline
from harness.settings import resolve_settings
from harness.task import split_sources

ROOT = Path("files")


def load_task(dataset, **overrides):
    return datasets.load_dataset(resolve_settings(dataset=dataset, **overrides))


def collect_image_bytes(domains):
    return {x.numpy().tobytes() for d in domains for x in d.inputs[torch.arange(len(d.inputs))]}


@pytest.mark.parametrize("split", data.SPLITS)
def test_directory_source_probe_validation_and_test_images_are_disjoint(split):
    write_domains(ROOT, "012345678")
    test_task, validation_task = (
        load_task("folder", split=split, data_dir="files", validate=validate)
        for validate in (False, True)
    )
    for task, held_out in (
        (test_task, [test_task.test_domains]),
        (validation_task, [validation_task.test_domains, test_task.test_domains]),
    ):
        groups = [
            collect_image_bytes(task.sources),
            *(collect_image_bytes([probe]) for probe in task.probes),
        ]
        groups += map(collect_image_bytes, held_out)
        assert task.probes and all(groups)
        assert all(a.isdisjoint(b) for a, b in combinations(groups, 2))
        assert not {source.name for source in task.sources} & set(task.target_names)


@given(st.sets(st.tuples(st.sampled_from("012"), st.sampled_from("ab"), st.integers(0, 20))))
def test_assign_folds_groups_views_of_one_image(triples):
    records = [ImageRecord("", age, person, str(i)) for age, person, i in sorted(triples)]
    folds = {
        (record.label, record.name, fold)
        for record, fold in zip(records, assign_folds(records), strict=True)
    }
    assert len(folds) == len({(record.label, record.name) for record in records})
    assert sum(fold == 0 for *_, fold in folds) == len(folds) // 5


@pytest.mark.parametrize("shared_names", [True, False])
def test_assign_folds_stratifies_by_domain_and_class(shared_names):
    strata = [(domain, label) for domain in "012" for label in "ab"]
    records = [
        ImageRecord("", domain, label, str(i) if shared_names else f"{i}{domain}")
        for domain, label in strata
        for i in range(10)
    ]
    folds = torch.tensor(assign_folds(records)).view(6, 10)
    assert all(stratum.bincount().tolist() == [2] * 5 for stratum in folds)


def test_probe_order_is_shuffled_for_methods_that_use_domain_index():
    tasks = [load_task("glyphs", seed=seed) for seed in (0, 1)]

    def load_probe_values(method, seed):
        task = pipeline.prepare_data(tasks[seed], resolve_settings(method=method, seed=seed))
        return [domain.attribute for domain in task.probes]

    orders = {
        tuple(torch.tensor(load_probe_values("trajectory", seed)).argsort().tolist())
        for seed in (0, 1)
    }
    assert len(orders - {tuple(range(8)), tuple(range(8))[::-1]}) == 2
    assert sorted(load_probe_values("trajectory", 0)) == load_probe_values("cda", 0)


@pytest.mark.parametrize(
    ("labels_by_source", "expected"),
    [
        ([[0, 1]], ["0", "0"]),
        ([[0, 1], [0, 1]], ["0", "1"]),
        ([[0, 1], [0, 1], [0, 1, 0, 1]], ["01", "2"]),
        ([[0, 0], [1, 1]], ["01", "01"]),
    ],
)
def test_split_sources_gives_equal_halves_that_share_a_class(labels_by_source, expected):
    sources = [
        data.Domain(str(index), index, torch.zeros(len(labels)), torch.tensor(labels))
        for index, labels in enumerate(labels_by_source)
    ]
    assert ["".join(d.name for d in half) for half in split_sources(sources)] == expected


@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("dataset", ["smallnorb", "emnist"])
def test_command_names_corrupt_file_and_writes_no_run(run_failing_command, dataset, suffix):
    {"smallnorb": write_smallnorb, "emnist": write_emnist}[dataset](ROOT, suffix)
    for path in ROOT.iterdir():
        original = path.read_bytes()
        path.write_bytes(original[:-9])
        assert path.name in run_failing_command(f"--dataset {dataset} --data-dir files")
        path.write_bytes(original)
    assert not Path("runs").exists()


@pytest.mark.parametrize("subdirectory", ["FGNET/images", "images", ""])
def test_fgnet_parses_person_and_age_group_from_file_name(subdirectory):
    write_fgnet(ROOT / subdirectory)
    records, is_official = faces.list_fgnet_images(ROOT)
    parsed = {record.name: (record.label, record.domain) for record in records}
    assert len(parsed) == 90 and not is_official
    assert parsed["001A02"] == ("001", "0-2")
    assert parsed["004A03b"] == ("004", "3-5")
    assert parsed["005A69"] == ("005", "32+")
    task = load_task("fgnet", data_dir="files")
    assert [domain.name for domain in task.sources] == ["3-5", "23-31"]
    assert tuple(domain.name for domain in task.test_domains) == faces.DOMAIN_NAMES


@pytest.fixture
def fgnet_archive(server, monkeypatch):
    """Serve a synthetic FG-NET archive, with no delay between retries, and return its path."""
    write_fgnet(Path("archive_root/FGNET/images"))
    path = Path(shutil.make_archive(server.directory / "archive", "zip", "archive_root"))
    monkeypatch.setattr(faces, "URL", server.url + path.name)
    monkeypatch.setattr(faces, "MD5", data.compute_checksum(path.read_bytes()))
    monkeypatch.setattr(data, "RETRY_DELAYS", (0, 0))
    return path


def test_fgnet_downloads_once_into_cache(server, fgnet_archive):
    first, second = load_task("fgnet"), load_task("fgnet")
    assert first.fingerprint == second.fingerprint and first.origin == "not official"
    assert len(server.requests) == 1
    assert any(Path("cache/cda/FGNET/images").iterdir())
    assert not list(Path("cache").rglob(".partial*"))


@pytest.mark.parametrize("fault", ["truncated", "wrong checksum", "not found"])
def test_failed_fgnet_download_leaves_no_files(server, fgnet_archive, fault):
    if fault == "truncated":
        server.byte_limit = 50
    elif fault == "wrong checksum":
        fgnet_archive.write_text("<html>This page has moved.</html>")
    else:
        fgnet_archive.unlink()
    with pytest.raises(OSError, match="could not download"):
        load_task("fgnet", data_dir="datasets")
    assert not [path for path in Path("datasets").rglob("*") if path.is_file()]


def test_failed_fgnet_download_gives_manual_hint(fgnet_archive):
    fgnet_archive.unlink()
    with pytest.raises(OSError, match="could not download") as failure:
        load_task("fgnet", data_dir="datasets")
    assert "001A02.JPG" in str(failure.value)
    assert str(Path("datasets/FGNET/images")) in str(failure.value)


@pytest.mark.parametrize(
    "failure", [TimeoutError(), ConnectionResetError(), HTTPError("", 503, "", {}, None)], ids=repr
)
def test_fgnet_download_retries_transient_failures(fgnet_archive, monkeypatch, failure):
    urlopen = data.urlopen
    failures = [failure, failure]

    def fail_twice(request, **options):
        if failures:
            raise failures.pop()
        return urlopen(request, **options)

    monkeypatch.setattr(data, "urlopen", fail_twice)
    assert load_task("fgnet").sources and not failures
