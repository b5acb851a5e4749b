"""Sweeps, in real processes, on tiny synthetic files."""

import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from functools import partial
from importlib import import_module
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import filelock
import pytest
import torch
from support import (
    REPOSITORY,
    load_result,
    needs_package,
    save_timm_weights,
    write_domains,
    write_fgnet,
    write_smallnorb,
)

import data
from cda_toolkit import storage
from harness import registry, reproduce, sweep, tables
from harness.arguments import parse_settings
from harness.experiments import local, plan, slurm
from harness.experiments.plan import LOG_NAME, Run, create_run
from harness.experiments.results import ResultSet
from harness.predict import Classifier
from harness.run import pipeline
from harness.settings import resolve_settings
from harness.training import loop

COMMON_FLAGS = "--data-dir files --device cpu --batch-size 4"


@pytest.fixture
def run_sweep(capsys):
    """Call `main` with `COMMON_FLAGS` and `flags`, and return its exit status and output."""
    write_smallnorb(Path("files"))

    def run_main(flags, main=sweep.main):
        status = 0
        try:
            main(f"{COMMON_FLAGS} {flags}".split())
        except SystemExit as system_exit:
            status = system_exit.code
        return status, "".join(capsys.readouterr())

    return run_main


def run_jobs_in_process(jobs, _):
    """A faster replacement for `local.run_jobs`."""
    for job in jobs:
        import_module(f"harness.{job.module}").main(job.argv)
        yield job, None


def wait_for_checkpoint(is_running):
    while not list(Path().glob("runs/*/checkpoint.pt")):
        assert is_running()
        time.sleep(0.01)


def test_sweep_continues_after_failure_and_repeats_only_remaining_runs(run_sweep, run_command):
    flags = "--datasets emnist smallnorb --methods source-only cda paper --steps 2 --jobs 2"
    report_path = Path("runs/report/smallnorb.md")
    Path("files/emnist-balanced-train-images-idx3-ubyte").touch()
    Path("files/emnist-balanced-train-labels-idx1-ubyte").touch()
    Path("data.py").write_text("raise SystemExit('a module of the user was imported')")
    run_command(f"{COMMON_FLAGS} --dataset smallnorb --steps 2")  # the sweep must find this run
    locked = create_run("smallnorb", "P2S1", "source-only", 0, Path("runs"), steps=2, batch_size=4)
    with storage.lock_directory(locked.directory):
        status, output = run_sweep(flags)
    assert status == 1 and "Skipping emnist" in output and "2 of 3 runs remain" in output
    assert "FAILED (cda: error: another run is using" in output and output.count(": done") == 1
    assert "to go]" in output and "1 failed" in output
    assert "| source-only | not run | not run |" in report_path.read_text()

    status, output = run_sweep(flags.replace("emnist ", ""))
    assert status == 0 and "1 of 3 runs remain" in output
    assert f"{load_result(locked.directory)['accuracy']:.1f} (1)" in report_path.read_text()

    write_smallnorb(Path("files"), side=96, cameras=2)
    assert "made from other files" in run_sweep(flags)[1]


@pytest.mark.slow
def test_runs_sharing_worker_match_single_runs_and_have_separate_logs(run_sweep, run_command):
    methods = "trajectory", "cida", "cda"
    flags = f"--datasets smallnorb --methods {' '.join(methods)} --seeds 0 1 --steps 3 --jobs 1"
    thread_count = torch.get_num_threads()
    assert run_sweep(flags)[0] == 0
    for method, seed in product(methods, "01"):
        [directory] = Path().glob(f"runs/*-{method}-seed{seed}-*")
        single_directory = Path(method + seed)
        single_flags = f"--method {method} --seed {seed} --out {single_directory}"
        run_command(f"{COMMON_FLAGS} --dataset smallnorb --steps 3 {single_flags}")
        actual = Classifier(directory).model.state_dict()
        expected = Classifier(single_directory).model.state_dict()
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        assert re.findall("Saved in (.*)", (directory / LOG_NAME).read_text()) == [str(directory)]
        assert load_result(directory)["threads"] == thread_count


@pytest.mark.slow
def test_killed_worker_fails_only_its_current_job(run_sweep, monkeypatch):
    def make_job(steps, directory):
        arguments = f"{COMMON_FLAGS} --dataset smallnorb --steps {steps}".split()
        return Run("cli", tuple(arguments), Path(directory), parse_settings(arguments))

    Path("sitecustomize.py").write_text("print('the output of an import is no reply', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(Path.cwd()))
    read_end, write_end = os.pipe()
    with open(read_end), open(write_end, "w"), closing(local.Worker("cpu", 1, read_end)) as worker:
        assert worker.run_job(make_job(1, "first")) is None
        assert load_result("first")["config"]["steps"] == 1
        threading.Timer(0.2, worker.process.kill).start()
        assert worker.run_job(make_job(99999, "long")) == "killed by signal 9"
        assert worker.run_job(make_job(1, "next")) is None


def test_worker_reads_data_again_only_for_other_data_settings(monkeypatch):
    calls = []

    def read_seed(settings):
        calls.append(settings.seed)
        return settings.seed

    monkeypatch.setattr(local, "read_data", read_seed)
    read_cached = partial(local.read_cached_data, {})
    runs = (0, "cda"), (0, "mcc"), (1, "mcc"), (0, "mcc")
    seeds = [read_cached(resolve_settings(seed=seed, method=method)) for seed, method in runs]
    assert seeds == [0, 0, 1, 0] and calls == [0, 1, 0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stop_signal", "expected_status"), [(signal.SIGTERM, 130), (signal.SIGKILL, -9)]
)
def test_stopped_sweep_saves_runs_and_resumes(run_sweep, monkeypatch, stop_signal, expected_status):
    flags = "--datasets smallnorb --steps 200 --save-every 0.2"
    argv = [sys.executable, "-m", "harness.sweep", *f"{COMMON_FLAGS} {flags}".split()]
    environment = {"PYTHONPATH": str(REPOSITORY), "OMP_NUM_THREADS": "1"}
    with subprocess.Popen(argv, env=environment) as process:
        wait_for_checkpoint(lambda: process.poll() is None)
        process.send_signal(stop_signal)
    [log_path] = Path().glob("runs/*/log.txt")
    with filelock.FileLock(log_path.with_name(".cda.lock"), timeout=60):  # the run has ended
        time.sleep(0.2)
    assert process.returncode == expected_status and "stopped at step" in log_path.read_text()
    monkeypatch.setattr(local, "run_jobs", run_jobs_in_process)
    status, output = run_sweep(flags)
    assert status == 0 and "resuming at step" in output


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--seed 1", "--seed is for a single run"),
        ("--methods dann", "invalid choice"),
        ("--methods cda mcc --own-loss 1", "--own-loss needs"),
        ("--steps 0", "steps must be"),
        ("--jobs 0", "--jobs must be at least 1"),
        ("--slurm gpu", "NAME=VALUE"),
    ],
)
def test_sweep_rejects_invalid_flags_before_any_run(run_sweep, flags, expected):
    status, output = run_sweep(f"--datasets smallnorb {flags}")
    assert status == 1 and expected in output and not Path("runs").exists()


def test_sweep_skips_dataset_with_missing_weights(run_sweep):
    write_fgnet(Path("files/FGNET/images"))
    status, output = run_sweep("--datasets fgnet --size 32 --weights nowhere.pth")
    assert status == 1 and "Skipping fgnet: there is no weights file" in output


@pytest.mark.parametrize("overrides", [{}, {"steps": 7}, {"frozen": 2}, {"encoder": "resnet50"}])
def test_fgnet_sweep_uses_frozen_backbone_unless_overridden(overrides):
    run = create_run("fgnet", "P2S1", "mcc", 0, Path("runs"), **overrides)
    assert parse_settings(run.arguments) == run.settings
    assert run.settings.encoder.startswith("timm:") == (set(overrides) <= {"steps"})
    assert {name: run.settings.to_dict()[name] for name in overrides} == overrides


def test_first_time_estimate_counts_concurrent_runs(run_sweep, monkeypatch):
    def finish_after_one_minute(jobs, _):
        monkeypatch.setattr(sweep, "time", SimpleNamespace(monotonic=lambda: 60))
        yield from ((job, None) for job in jobs)

    monkeypatch.setattr(sweep, "time", SimpleNamespace(monotonic=lambda: 0))
    monkeypatch.setattr(local, "run_jobs", finish_after_one_minute)
    _, output = run_sweep("--datasets smallnorb --splits all --jobs 4")
    assert "[1/13, about 03:00 to go]" in output


def test_assign_devices_distributes_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert local.assign_devices("auto", None) == ["cuda:0", "cuda:1"]
    assert local.assign_devices("cuda", 3) == ["cuda:0", "cuda:1", "cuda:0"]
    assert local.assign_devices("cuda:1", 2) == ["cuda:1", "cuda:1"]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 4 * 10**6, "SC_PAGE_SIZE": 1000}.get)
    assert local.assign_devices("cpu", None) == ["cpu"] * 2
    assert local.assign_devices("cpu", None, is_large=True) == ["cpu"]


@pytest.mark.parametrize(("visible_gpus", "expected"), [(None, "1"), ("4,6", "6")])
def test_worker_sees_only_its_gpu(monkeypatch, visible_gpus, expected):
    environment = {"CUDA_VISIBLE_DEVICES": visible_gpus} if visible_gpus else {}
    monkeypatch.setattr(os, "environ", environment)
    worker = local.Worker("cuda:1", 1, 0)
    assert f"CUDA_VISIBLE_DEVICES={expected}" in worker.command and worker.device == "cuda"


@pytest.mark.parametrize(
    "method",
    [
        name
        for name in registry.discover_methods()
        if plan.get_canonical_split("P2S4", name) != "P2S4"
    ],
)
def test_method_without_probes_trains_identically_on_s1_and_s4(method):
    def train_on_split(split):
        settings = resolve_settings(split=split, method=method, steps=2, batch_size=4, device="cpu")
        task = pipeline.read_data(settings)
        model = loop.train_network(settings, task).model
        return data.compute_fingerprint(*model.state_dict().values()), task.target_names

    assert train_on_split("P2S1") == train_on_split("P2S4")


@pytest.mark.parametrize("task_flags", ["--sources 0 3", "--probes 1"])
def test_results_are_grouped_by_user_directory(run_sweep, monkeypatch, task_flags):
    monkeypatch.setattr(local, "run_jobs", run_jobs_in_process)
    flags = f"--datasets folder {task_flags} --size 8 --steps 1 --methods source-only"
    for directory, image_count, seeds in ("one", 5, "0 1"), ("other", 6, "1 2"):
        write_domains(Path(directory), "01234", count=image_count)
        status, output = run_sweep(f"{flags} --data-dir {directory} --seeds {seeds}")
        assert status == 0 and "2 of 2 runs remain" in output
    assert "0 of 2 runs remain" in run_sweep(f"{flags} --data-dir one --seeds 0 1 --dry-run")[1]
    seeds_by_directory = {
        min(result_set.paths): sorted(result_set.get_results("P2S1", "source-only"))
        for result_set in tables.load_result_sets([Path("runs")])
    }
    assert seeds_by_directory == {"one": [0, 1], "other": [1, 2]}
    assert len(list(Path("runs/report").glob("folder-*.md"))) == 2


# ---------------------------------------------------------------------------------- reproduce


def test_reproduce_counts_runs_and_reports_fgnet_fallback(run_sweep):
    _, output = run_sweep("--dry-run --weights only-for-faces.pth", reproduce.main)
    assert "FG-NET runs" in output and "12 more" not in output and "15 more" in output
    # P2S1, the other splits, the ablations, the paper's settings one by one, and the queue sizes.
    run_count = 20 * 3 + (6 * 12 + 2 * 3) + 7 * 3 + 5 + 3
    assert f"{3 * run_count + 2 * 7} of" in output
    Path("files/faces").mkdir()
    _, output = run_sweep("--dry-run --datasets faces --full", reproduce.main)
    assert "FG-NET" not in output
    assert f"{3 * (17 * 13 + 3 * 4 + 4 + 3 + 4)} of" in output  # its default lr is the paper's


def test_plan_fills_exactly_the_table_cells():
    index = {}
    for run in reproduce.iterate_runs(["emnist"], False, Path("runs"), {}):
        result = {"accuracy": 1, "config": run.settings.to_dict(), "data": {"fingerprint": ""}}
        index.setdefault(plan.get_key(run.settings), {})[run.settings.seed] = result
    for title, (_, splits) in plan.TABLES.items():
        header, *rows = tables.build_split_table(ResultSet(index, "emnist"), title)
        assert [name for name in header if name in data.SPLITS] == list(splits)
        prefixes = ["1.0 ± 0.0 (3)" if split == "P2S1" else "1.0 " for split in splits]
        for row in rows:
            assert all(map(str.startswith, row[1:], prefixes))


@pytest.mark.slow
def test_reproduce_writes_every_table_and_figure(run_sweep, monkeypatch):
    iterate_all_runs = reproduce.iterate_runs

    def iterate_few_runs(*arguments):
        for run in iterate_all_runs(*arguments):
            settings = run.settings
            if (settings.split, settings.seed) == ("P2S1", 0) and settings.method in ("cda", "v6"):
                yield run

    monkeypatch.setattr(reproduce, "iterate_runs", iterate_few_runs)
    monkeypatch.setattr(local, "run_jobs", run_jobs_in_process)
    flags = "--datasets smallnorb --steps 2"
    status, output = run_sweep(flags, reproduce.main)
    assert status == 0 and "13 of 13 runs remain.\n5 more" in output
    figure_names = "accuracy", "benchmark", "sensitivity", "t-sne", "training"
    expected = {"claims.md", "smallnorb.md", "smallnorb.tex"}
    expected |= {f"smallnorb-{name}.png" for name in figure_names}
    assert {path.name for path in Path("runs/report").iterdir()} == expected
    assert "0 of 13 runs remain.\n0 more" in run_sweep(flags, reproduce.main)[1]


# ---------------------------------------------------------------------------------- Slurm


@pytest.mark.slow
@needs_package("submitit")
def test_sweep_runs_through_submitit(run_sweep):
    status, output = run_sweep("--datasets smallnorb --steps 2 --slurm cluster=local timeout_min=5")
    assert status == 0 and ": done" in output
    assert load_result(next(Path().glob("runs/smallnorb-*")))["config"]["steps"] == 2


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pkill"), reason="needs pkill")
@needs_package("submitit")
def test_preempted_slurm_job_saves_and_is_requeued(run_sweep, monkeypatch):
    import submitit

    map_array = submitit.AutoExecutor.map_array

    def submit_and_preempt(*arguments):
        [slurm_job] = map_array(*arguments)
        wait_for_checkpoint(lambda: not slurm_job.done())
        subprocess.run(["pkill", "-USR2", "-P", slurm_job.job_id], check=True)  # Slurm's warning
        return [slurm_job]

    monkeypatch.setattr(submitit.AutoExecutor, "map_array", submit_and_preempt)
    flags = "--datasets smallnorb --steps 200 --save-every 0.2 --slurm cluster=local timeout_min=5"
    status, output = run_sweep(flags)
    log = next(Path().glob("runs/*/log.txt")).read_text()
    assert status == 0 and ": done" in output and "stopped at step" in log and "resuming" in log


def test_slurm_error_is_described_by_reason_or_state():
    trace = (
        "Job (task=0) failed with trace:\n...Job not requeued because: timed-out too many times."
    )
    assert slurm.describe_error(RuntimeError(trace), "FAILED") == "timed-out too many times"
    generic_error = RuntimeError("Job 1 with path\n...")
    assert "OUT_OF_MEMORY" in slurm.describe_error(generic_error, "OUT_OF_MEMORY")


def test_slurm_submission_does_not_need_job_device(run_sweep, monkeypatch):
    submitted_jobs = []

    def submit_jobs(jobs, *_):
        submitted_jobs.extend(jobs)
        yield from ()

    monkeypatch.setattr(slurm, "run_jobs", submit_jobs)
    save_timm_weights("test_resnet")
    flags = "--datasets smallnorb --encoder timm:test_resnet --size 32 --device cuda:99 --slurm"
    status, output = run_sweep(f"--weights w.pth {flags}")
    assert status == 0 and "cuda:99" in submitted_jobs[0].arguments, output
    assert "there is no weights file" in run_sweep(f"--weights missing.pth {flags}")[1]


@pytest.mark.parametrize("state", ["SUSPENDED", "CONFIGURING", "REQUEUE_HOLD"])
@needs_package("submitit")
def test_slurm_job_is_awaited_until_its_state_is_final(monkeypatch, state):
    import submitit

    states = ["CANCELLED by 7", "RUNNING", state, state]

    def run_sacct(command, **_):
        assert command[0] == "sacct"
        return f"JobID|State|NodeList\n1|{states.pop()}|node\n".encode()

    def submit_jobs(*_):
        slurm_job = submitit.SlurmJob("slurm", "1")
        slurm_job.exception = lambda: RuntimeError("no result")
        return [slurm_job]

    monkeypatch.setattr(submitit.SlurmJob, "watcher", type(submitit.SlurmJob.watcher)())
    monkeypatch.setattr(submitit.AutoExecutor, "map_array", submit_jobs)
    monkeypatch.setattr(subprocess, "check_output", run_sacct)
    monkeypatch.setattr(time, "sleep", lambda _: submitit.SlurmJob.watcher.update())
    job = Run("cli", (), Path("run"), resolve_settings())
    [(_, failure)] = slurm.run_jobs([job], Path("slurm"), ["cluster=local"])
    assert failure == "Slurm's state is CANCELLED by 7"
