"""The drift benchmarks: their protocols on the real files, their downloads and their report."""

import gzip
import hashlib
import zipfile
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from support import load_result

import data
from harness import datasets, mnist, tables, uci
from harness.settings import resolve_settings
from harness.task import Task


def load_benchmark(dataset, root, **overrides):
    return datasets.load_dataset(resolve_settings(dataset=dataset, data_dir=str(root), **overrides))


def get_sizes(domains):
    return [len(domain.inputs) for domain in domains]


def test_gas_uses_batch_1_as_source_and_backtests_later_batches(real_data):
    task = Task.from_dataset(load_benchmark("gas", real_data))
    assert get_sizes(task.sources) == [402] and get_sizes(task.test_domains)[0] == 43
    later_batch_sizes = [1244, 1586, 161, 197, 2300, 3613, 294, 470, 3600]
    assert get_sizes(task.probes) == get_sizes(task.test_domains)[1:] == later_batch_sizes
    assert task.input_spec.width == 128
    assert task.target_names == [str(batch) for batch in range(2, 11)]


@pytest.mark.slow
def test_covertype_is_split_by_distance_to_water(real_data):
    task = Task.from_dataset(load_benchmark("covertype", real_data))
    assert sum(get_sizes(task.sources + task.test_domains[:1])) == 50_000
    assert task.origin == "official"
    assert (sum(get_sizes(task.probes)), get_sizes(task.test_domains[1:])) == (400_000, [45_141])
    distance_column = task.preprocessor.numbers.tolist().index(3)
    distances = [
        d.inputs[:, distance_column] for d in (*task.sources, *task.probes, task.test_domains[1])
    ]
    assert all(a.max() <= b.min() for a, b in pairwise(distances))


@pytest.mark.slow
def test_mnist_gradual_uses_each_image_once(real_data, monkeypatch):
    monkeypatch.setattr(data, "rotate_images", lambda x, degrees: x)
    task = load_benchmark("mnist-gradual", real_data, validate=False)
    validation_task = load_benchmark("mnist-gradual", real_data, validate=True)
    domains = [*task.sources, *task.probes, *task.test_domains, *validation_task.test_domains]
    assert get_sizes(domains) == [5000] + 23 * [2000] and task.target_names == ["55..60"]
    assert len({x.numpy().tobytes() for d in domains for x in d.inputs}) == 51_000
    assert not task.is_ordered


def test_rotation_domain_draws_one_angle_per_image(monkeypatch):
    monkeypatch.setattr(data, "rotate_images", lambda x, degrees: x + degrees)
    x, y = torch.zeros(500, 1, 1, 1).byte(), torch.arange(500)
    domain = mnist.make_rotation_domain(x, y, 45, 90, torch.Generator().manual_seed(0))
    assert domain.inputs.unique().tolist() == list(range(45, 91)) and domain.labels is y


def test_gas_downloads_once_and_verifies_checksum(
    run_command, run_failing_command, server, monkeypatch
):
    with zipfile.ZipFile(server.directory / "gas+drift.zip", "w") as archive:
        for batch in 10, 1, 2:  # synthetic
            rows = (f"{1 + i % 2} 1:{i % 2 * 9} 2:{batch} \n" for i in range(20))
            archive.writestr(f"Dataset/batch{batch}.dat", "".join(rows))
    arguments = "--dataset gas --data-dir sets --steps 30 --out run"
    monkeypatch.setattr(uci, "HOST", server.url)
    monkeypatch.setitem(uci.FILES, "gas.zip", ("gas+drift.zip", 64 * "0"))
    assert "with SHA256" in run_command(arguments).err and not list(Path("sets/drift").iterdir())

    digest = hashlib.sha256((server.directory / "gas+drift.zip").read_bytes()).hexdigest()
    monkeypatch.setitem(uci.FILES, "gas.zip", ("gas+drift.zip", digest))
    server.requests.clear()
    assert run_command(arguments).status == run_command(arguments).status == 0
    assert len(server.requests) == 1
    assert [d["name"] for d in load_result()["domains"]] == ["1", "2", "10"]
    assert (load_result()["data"]["origin"], load_result()["accuracy"]) == ("official", 100)
    tables.main(["run", "--out", "out"])
    assert "| trajectory | 100.0 (1) | - |" in Path("out/drift.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("dataset", "name"), [("gas", "gas.zip"), ("covertype", "covtype.data.gz")]
)
def test_corrupt_benchmark_file_error_names_file(run_failing_command, dataset, name):
    Path("sets").mkdir()
    Path("sets", name).write_bytes(gzip.compress(b"1,2,3\n" * 99)[:-9])
    assert f"cannot read sets/{name}" in run_failing_command(f"--dataset {dataset} --data-dir sets")
