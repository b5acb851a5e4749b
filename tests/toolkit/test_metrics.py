"""The metrics and the drift statistics agree with scikit-learn's and SciPy's."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.spatial.distance import jensenshannon
from sklearn import metrics as reference

from cda_toolkit.dataset import Columns
from cda_toolkit.evaluation import drift, metrics
from cda_toolkit.learner import fit_temperature

seeds = st.integers(0, 2**31)
few_examples = settings(max_examples=20)


def draw_predictions(seed, row_count, class_count, temperature=1.0):
    """Labels drawn from softmax(z), and the probabilities softmax(z * temperature)."""
    generator = torch.Generator().manual_seed(seed)
    z = (2 * torch.randn(row_count, class_count, generator=generator)).round().double()  # ties
    labels = z.softmax(1).multinomial(1, generator=generator)[:, 0]
    labels[:class_count] = torch.arange(class_count)
    return metrics.Predictions((z * temperature).softmax(1), labels)


@few_examples
@given(seeds, st.integers(2, 5))
def test_metrics_match_scikit_learn(seed, class_count):
    predictions = draw_predictions(seed, 60, class_count)
    p, y = predictions.outputs.numpy(), predictions.labels.numpy()
    actual = metrics.compute_all_metrics(predictions, "abcde"[:class_count])
    areas = [reference.roc_auc_score(y == k, p[:, k]) for k in range(class_count)]
    precisions = [reference.average_precision_score(y == k, p[:, k]) for k in range(class_count)]
    averaged = precisions if class_count > 2 else precisions[np.bincount(y).argmin()]
    expected = {
        "average_precision": 100 * np.mean(averaged),
        "accuracy": 100 * reference.accuracy_score(y, p.argmax(1)),
        "balanced_accuracy": 100 * reference.balanced_accuracy_score(y, p.argmax(1)),
        "auc": 100 * np.mean(areas),
        "log_loss": reference.log_loss(y, p),
        "majority_rate": 100 * np.bincount(y).max() / len(y),
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected)
    precision, recall, _, counts = reference.precision_recall_fscore_support(
        y, p.argmax(1), zero_division=0
    )
    rows = [[s["precision"] or 0, s["recall"], s["count"]] for s in actual["classes"].values()]
    np.testing.assert_allclose(rows, np.column_stack([100 * precision, 100 * recall, counts]))
    class_precisions = [scores["average_precision"] for scores in actual["classes"].values()]
    np.testing.assert_allclose(class_precisions, 100 * np.array(precisions))


def test_metrics_count_unknown_class_as_error():
    probabilities = torch.tensor([[0.9, 0.1], [0.9, 0.1], [0.25, 0.75]])
    predictions = metrics.Predictions(probabilities, torch.tensor([0, -100, 0]))
    actual = metrics.compute_all_metrics(predictions, ["a", "b"])
    assert actual["classes"] == {
        "a": {
            "count": 2,
            "precision": 50,
            "recall": 50,
            "average_precision": pytest.approx(175 / 3),
        },
        "b": {"count": 0, "precision": 0, "recall": None, "average_precision": None},
        "(unknown)": {"count": 1, "precision": None, "recall": 0, "average_precision": None},
    }
    assert actual["log_loss"] == pytest.approx(-np.log([0.9, 1e-15, 0.25]).mean())
    assert actual["calibration_error"] == pytest.approx(100 * (0.8 + 0.75) / 3)


def test_auc_is_none_for_one_class():
    scores = metrics.compute_all_metrics(
        metrics.Predictions(torch.eye(2), torch.tensor([1, 1])), "ab"
    )
    assert scores["auc"] is None and scores["average_precision"] is None


@pytest.mark.parametrize("temperature", [0.5, 1, 3])
def test_fit_temperature_recovers_true_value(temperature):
    predictions = draw_predictions(0, 5000, 3, temperature)
    assert fit_temperature(*predictions) == pytest.approx(temperature, rel=0.07)


def test_fit_temperature_stays_near_one_on_few_correct_samples():
    predictions = metrics.Predictions(torch.tensor([[0.9, 0.1]] * 3), torch.zeros(3).long())
    assert 0.8 < fit_temperature(*predictions) < 1


@few_examples
@given(seeds, st.integers(2, 40), st.integers(2, 40))
def test_column_drift_matches_scipy(seed, source_count, target_count):
    rng = np.random.default_rng(seed)
    a = np.column_stack([rng.normal(size=source_count).round(1), rng.integers(-1, 3, source_count)])
    b = np.column_stack([rng.normal(1, size=target_count), rng.integers(-1, 2, target_count)])
    schema = Columns(2, {"number": None, "category": ["x", "y", "z"]})
    records = drift.rank_columns(schema, torch.tensor(a), {"b": torch.tensor(b)})
    counts = [np.bincount(x[:, 1].astype(int) + 1, minlength=4) for x in (a, b)]
    expected = {
        "number": stats.ks_2samp(a[:, 0], b[:, 0], method="asymp").statistic,
        "category": jensenshannon(*counts, base=2),
    }
    assert {r["column"]: r["distance"] for r in records} == pytest.approx(expected, abs=1e-4)
    assert records[0]["distance"] >= records[1]["distance"]


def test_ks_statistic_counts_missing_values():
    values = torch.arange(10.0)[:, None].double()
    half_missing = torch.cat([values, values * torch.nan])
    assert drift.compute_ks_statistics(values, half_missing).tolist() == [0.5]
