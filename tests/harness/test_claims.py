"""The verdicts on the paper's claims, on synthetic results whose verdicts are known."""

from pathlib import Path
from statistics import stdev

import pytest

import data
from harness import reproduce
from harness.experiments import claims, plan
from harness.experiments.plan import create_run
from harness.experiments.results import ResultSet

SEED_OFFSETS = 0.0, 0.3, -0.3
QUEUE_CLAIM = "accuracy rises, then falls, with queue size"


def evaluate_plan(get_accuracy, studies=None, extra_runs=()):
    """Evaluate every planned run on EMNIST, scored by `get_accuracy(settings, method_name)`."""
    index = {}
    for run in *reproduce.iterate_runs(["emnist"], False, Path("runs"), {}), *extra_runs:
        settings = run.settings
        key = plan.get_key(settings)
        offset = SEED_OFFSETS[(settings.seed + len(key.method_name)) % 3]
        index.setdefault(key, {})[settings.seed] = {
            "accuracy": get_accuracy(settings, key.method_name) + offset,
            "config": settings.to_dict(),
            "data": {"fingerprint": ""},
        }
    result_set = ResultSet(index, "emnist")
    result_set.studies = studies or {}
    return claims.evaluate_claims(result_set)


def make_history(*distances):
    return {("history", "paper"): {"log": [{"distance": distance} for distance in distances]}}


def get_claimed_accuracy(settings, method_name):
    """Return an accuracy that supports every claim."""
    by_method = {"cda": 70, "paper": 66, "paper-tuned": 67, "cida": 40, "v1": 45}
    accuracy = by_method.get(method_name, 50) + settings.probes / 2
    if settings.split.startswith("P4"):
        accuracy -= 5
    if settings.queue_size in (8, 16384):
        accuracy -= 9
    return accuracy


@pytest.mark.parametrize(("count", "critical_t"), [(3, 2.920), (15, 1.761)])
def test_significance_threshold_matches_t_table(count, critical_t):
    offsets = [index - (count - 1) / 2 for index in range(count)]
    standard_error = stdev(offsets) / count**0.5
    for t, expected in (critical_t - 0.001, 0), (critical_t + 0.001, 1):
        differences = [offset + t * standard_error for offset in offsets]
        assert claims.get_significant_sign(differences, []) == expected


@pytest.mark.parametrize(
    ("differences", "seed_accuracies", "expected"),
    [
        ([1, 1.2, 0.8], [], 1),
        ([1, 3, -1], [], 0),
        ([-1, -1, -1], [], -1),
        ([0, 0, 0], [], 0),
        ([4], [0, 1, 2], 0),
        ([4.2], [0, 1, 2], 1),
        ([-4.2], [0, 1, 2], -1),
        ([9], [5], 0),
    ],
)
def test_significant_sign_depends_on_variance(differences, seed_accuracies, expected):
    assert claims.get_significant_sign(differences, seed_accuracies) == expected


def test_paired_differences_count_shared_runs_once():
    first = {0: {"accuracy": 3}, 1: {"accuracy": 9}}
    second = {0: {"accuracy": 1}}
    pairs = [(first, second), (first, second), (first, {1: {"accuracy": 4}})]
    assert claims.compute_paired_differences(pairs) == [2, 5]


def test_claims_hold_on_claimed_results():
    verdicts = evaluate_plan(get_claimed_accuracy, make_history(1, 2, 1))
    assert all(verdict.startswith("yes") for verdict in verdicts.values()), verdicts
    assert verdicts["some comparison methods are below source-only"].count(",") == 0
    assert verdicts["and on every split †"] == "yes: it leads on 13 of 13"


def test_claims_fail_on_opposite_results():
    def get_accuracy(settings, method_name):
        ceiling = 79 if method_name == "source-only" else 99
        return ceiling - get_claimed_accuracy(settings, method_name)

    verdicts = evaluate_plan(get_accuracy, make_history(1, 2, 1.9))
    del verdicts[QUEUE_CLAIM]  # either extreme may be the best
    assert all(verdict.split(":")[0] == "no" for verdict in verdicts.values()), verdicts


def test_claims_do_not_hold_on_seed_noise():
    def get_accuracy(settings, method_name):
        return 50 + (data.SPLITS.index(settings.split) * len(method_name)) % 3 / 100

    verdicts = evaluate_plan(get_accuracy)
    tested = {claim: verdict for claim, verdict in verdicts.items() if "†" not in claim}
    assert not any(verdict.startswith("yes") for verdict in tested.values()), tested


def test_single_pair_uses_variance_of_both_precisions():
    def get_accuracy(settings, method_name):
        return get_claimed_accuracy(settings, method_name) + (0 if settings.bf16 else 20)

    fp32_run = create_run("emnist", "P2S1", "cda", 0, Path("runs"), bf16=False)
    assert evaluate_plan(get_accuracy)[QUEUE_CLAIM].startswith("yes")
    assert evaluate_plan(get_accuracy, extra_runs=[fp32_run])[QUEUE_CLAIM] == "noise"


def test_claims_are_not_run_without_results():
    assert set(claims.evaluate_claims(ResultSet({}, "emnist")).values()) == {"not run"}
