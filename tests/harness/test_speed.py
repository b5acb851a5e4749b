"""The benchmarks measure the work that they name. No test here depends on a measured time."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import REPOSITORY, needs_package

import cda
from cda_toolkit.learner import Predictor
from harness import speed
from harness.benchmarks import interfaces, steps

CPU = torch.device("cpu")


def count_samples(jobs, module_type):
    """Run `jobs`, and return the batch size of each forward pass of a `module_type`."""
    counts = []

    def record_pass(module, _, output):
        if isinstance(module, module_type):
            counts.append(len(output))

    with torch.nn.modules.module.register_module_forward_hook(record_pass):
        for job in jobs.values():
            job()
    return counts


def test_step_and_lower_bound_encode_equal_image_counts():
    sizes = steps.Sizes(batch_size=3, probe_batch_size=4, queue_size=5, image_size=8)
    measured, reference = steps.prepare_step(sizes, CPU)
    assert sum(count_samples(reference, cda.Encoder)) == 10
    assert sum(count_samples(measured, cda.Encoder)) == 10


def test_measure_jobs_excludes_warm_up(monkeypatch):
    clock = [0]
    durations = iter([5, 5, 1, 3, 2, 25])
    monkeypatch.setattr(speed.time, "perf_counter", lambda: clock[-1])
    jobs = {"job": lambda: clock.append(clock[-1] + next(durations))}
    assert speed.measure_jobs(jobs, CPU) == {"job": 2000}
    assert speed.measure_jobs(jobs, CPU) == {"job": 25_000}  # too long to repeat


@pytest.mark.parametrize(
    ("prepare_case", "model_type"),
    [
        (interfaces.prepare_row_prediction, Predictor),
        (interfaces.prepare_image_prediction, cda.Model),
    ],
)
def test_prediction_and_lower_bound_classify_equal_sample_counts(
    prepare_case, model_type, monkeypatch
):
    monkeypatch.setattr(interfaces, "TRAINING_ROW_COUNT", 200)
    measured, reference = prepare_case(7, CPU)
    assert count_samples(measured, model_type) == count_samples(reference, model_type) == [7]


@needs_package("lightgbm")
def test_estimator_and_lightgbm_predict_equal_shapes(monkeypatch):
    monkeypatch.setattr(interfaces, "TRAINING_ROW_COUNT", 200)
    measured, reference = interfaces.prepare_probabilities(7, CPU, class_count=3)
    assert measured["predict_proba"]().shape == reference["LightGBM"]().shape == (7, 3)


@needs_package("lightgbm")
def test_regressor_and_lightgbm_fit_and_predict_equal_shapes(monkeypatch):
    measured, reference = interfaces.prepare_regressor_fit(400, CPU)
    estimator = measured["fit"]()
    assert "late labels" in estimator.result_["curve"]
    assert estimator.n_features_in_ == reference["LightGBM"]().n_features_in_
    monkeypatch.setattr(interfaces, "TRAINING_ROW_COUNT", 200)
    measured, reference = interfaces.prepare_regression(7, CPU)
    assert measured["predict"]().shape == reference["LightGBM"]().shape == (7,)


@pytest.mark.slow
def test_walk_forward_and_reference_predict_equal_row_counts():
    measured, reference = interfaces.prepare_walk_forward(200, CPU)
    assert count_samples(measured, Predictor) == count_samples(reference, Predictor)


def run_gpu_check(python):
    argv = ["bash", str(REPOSITORY / "reproduce.sh"), "gpu"]
    environment = {"PYTHON": python, "PATH": "/usr/bin:/bin", "CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(argv, env=environment, capture_output=True, text=True)


@pytest.mark.slow
def test_gpu_check_fails_without_gpu():
    process = run_gpu_check(sys.executable)
    assert process.returncode == 1 and "no CUDA device" in process.stderr
    assert not Path("runs").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="needs timeout")
@pytest.mark.parametrize("failing_module", ["nothing", "pytest", "harness.speed"])
def test_gpu_check_reports_both_parts_if_either_fails(failing_module):
    python = Path("python").resolve()  # a stub that prints its arguments
    python.write_text(f'#!/bin/bash\necho "$*"\n[[ "$*" != *"-m {failing_module} "* ]]\n')
    python.chmod(0o755)
    process = run_gpu_check(str(python))
    report = Path("runs/gpu.md").read_text()
    assert "-k cuda or gpu" in report and "harness.speed --device cuda GPU" in report
    has_passed = process.returncode == 0
    assert has_passed == ("The check passed" in report) == (failing_module == "nothing")
    assert "pip" not in process.stdout
    assert all("GPU" in case_name for case_name in speed.GPU_CASES)
