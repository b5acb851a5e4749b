"""Gradual self-training and its gate, on synthetic drift whose labels and order are known."""

import json
import math
from dataclasses import asdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from table_support import make_domains, make_rotation_sampler

from cda_toolkit.learner import pseudo_labels
from cda_toolkit.learner.ensemble import fit_ensemble
from cda_toolkit.learner.pseudo_labels import (
    GateEvidence,
    compute_neighbour_kappa,
    generate_pseudo_labels,
)
from cda_toolkit.learner.self_training import compute_logits, compute_moments


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def sample_rings(y, u):
    angle = math.tau * torch.rand(len(y))
    points = (1 + y[:, None]) * torch.stack([angle.cos(), angle.sin()], 1)
    return points + 0.05 * torch.randn(len(y), 2)


def run_gate(x, y, domains, values=None, class_count=3):
    y = y.where(domains < 2, -1)
    return generate_pseudo_labels(x, y, domains, fit_ensemble(x, y, class_count), values)


def compute_accuracy(result, y):
    return float((result.probabilities.argmax(1) == y[result.row_indices]).float().mean())


def test_self_training_follows_drift_where_teacher_fails():
    x, y, domains, values = make_domains(make_rotation_sampler(6, 2.0))
    teacher = fit_ensemble(x, y.where(domains < 2, -1), 3)
    assert (teacher(x).argmax(1) == y)[domains >= 2].float().mean() < 0.6
    result = run_gate(x, y, domains, values)
    assert result.evidence.is_accepted
    assert sorted(result.row_indices.tolist()) == list(range(2 * 90, 8 * 90))
    assert compute_accuracy(result, y) > 0.98


def test_self_training_reaches_probes_before_between_and_beyond_two_sources():
    values = torch.tensor([0, 4, 5, -1, 2, -3, 7, 1, -2, 6, 3]) / 6
    domains = torch.arange(11).repeat_interleave(60)
    y = torch.arange(len(domains)) % 3
    x = make_rotation_sampler(6, 2.0)(y, values[domains])
    assert compute_accuracy(run_gate(x, y, domains, values), y) > 0.98


def test_self_training_handles_temporarily_absent_class():
    x, y, domains, values = make_domains(make_rotation_sampler(8, 1.5), probe_count=8)
    is_kept = (y < 2) | (values[domains] < 0.2) | (values[domains] > 0.3)
    x, y, domains = x[is_kept], y[is_kept], domains[is_kept]
    assert compute_accuracy(run_gate(x, y, domains, values), y) > 0.97


def test_self_training_starts_from_one_labelled_row_per_class():
    x, y, domains, values = make_domains(make_rotation_sampler(12, 2.0), probe_count=8)
    x, y, domains = x[177:], y[177:], domains[177:]
    result = run_gate(x, y, domains, values)
    assert result.evidence.is_accepted
    assert compute_accuracy(result, y) > 0.98


def test_domain_order_is_recovered():
    x, y, domains, values = make_domains(make_rotation_sampler(12, 1.2))
    result = run_gate(x, y, domains)
    assert values[result.domain_order].tolist() == sorted(values.tolist())
    assert compute_accuracy(result, y) > 0.98


def test_gate_rejects_overlapping_classes():
    x, y, domains, values = make_domains(make_rotation_sampler(1, 0), row_count=300)
    result = run_gate(x, y, domains, values)
    assert not result.evidence.has_clusters
    assert result.evidence.reverse_error is None
    angles = torch.arange(3) * math.tau / 3
    bayes_labels = (x[:, :2] @ torch.stack([angles.cos(), angles.sin()])).argmax(1)
    assert compute_accuracy(result, bayes_labels) > 0.8


def test_gate_selects_teacher_for_nonlinear_classes_without_drift():
    x, y, domains, values = make_domains(sample_rings, 3, 200, 2)
    result = run_gate(x, y, domains, values, 2)
    assert result.evidence.has_clusters
    assert not result.evidence.is_accepted
    assert compute_accuracy(result, y) > 0.95


def test_gate_rejects_labels_that_fail_reverse_validation():
    x, y, domains, values = make_domains(sample_rings, 3, 200, 2)
    x *= 1 + values[domains, None]
    evidence = run_gate(x, y, domains, values, 2).evidence
    assert evidence.reverse_error > 0.5
    assert not evidence.is_accepted


def test_gate_handles_table_without_unlabelled_rows():
    x, y, domains, values = make_domains(make_rotation_sampler(6, 0))
    result = run_gate(x[:180], y[:180], domains[:180], values)
    assert result.probabilities.shape == (0, 3)
    assert "no unlabelled rows" in result.evidence.describe_decision()


@pytest.mark.parametrize("has_values", [True, False])
def test_pseudo_labels_are_invariant_to_probe_numbering(has_values):
    x, y, domains, values = make_domains(make_rotation_sampler(12, 1.3), 4, 45)
    numbering = torch.tensor([0, 1, 4, 5, 3, 2])
    first = run_gate(x, y, domains, values if has_values else None)
    second = run_gate(x, y, numbering[domains], values[numbering.argsort()] if has_values else None)
    assert numbering[first.domain_order].tolist() == second.domain_order
    assert first.evidence == second.evidence
    assert first.evidence.is_accepted
    assert first.probabilities.equal(second.probabilities)


def test_discriminant_matches_closed_form():
    x, y = torch.randn(60, 4), torch.arange(60) % 3
    means = torch.stack([x[y == k].mean(0) for k in range(3)])
    inverse = ((x - means[y]).T.cov(correction=0) + 0.1 * torch.eye(4)).inverse()
    differences = x[:, None] - means
    expected = (-((differences @ inverse) * differences).sum(2) / 2).softmax(1)
    actual = compute_logits(compute_moments(x, torch.eye(3)[y]), x, 0.1).softmax(1)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("probe_count", "row_count", "class_count", "column_count"),
    [(1, 2, 2, 2), (200, 3, 3, 4), (2, 20, 20, 5000), (1, 300, 300, 32)],
)
def test_gate_handles_extreme_sizes_constant_columns_and_absent_class(
    probe_count, row_count, class_count, column_count
):
    centres = 5 * torch.randn(class_count, column_count)

    def sample(y, u):
        x = centres[y] + 0.1 * torch.randn(len(y), column_count)
        return torch.cat([x, torch.ones(len(y), 2)], 1)

    x, y, domains, _ = make_domains(sample, probe_count, row_count, class_count)
    result = run_gate(x, y, domains, class_count=class_count + 1)
    assert sorted(result.domain_order) == list(range(2 + probe_count))
    assert compute_accuracy(result, y) == 1


def test_identical_rows_get_source_class_proportions():
    x, y, domains, _ = make_domains(lambda y, u: torch.zeros(len(y), 3), 2, 6)
    result = run_gate(x, y, domains)
    assert not result.evidence.is_accepted
    torch.testing.assert_close(result.probabilities, torch.full((12, 3), 1 / 3))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(-1, 2), st.integers(0, 3)), max_size=30), st.booleans())
def test_small_tables_with_mixed_domains_get_valid_labels(rows, has_values):
    y, domains = torch.tensor([(0, 0), (1, 0), *rows]).T
    noise = torch.randn(len(y), 3, generator=torch.Generator().manual_seed(0))
    x = 9 * torch.eye(3)[y] + noise
    values = torch.arange(4.0) if has_values else None
    teacher = fit_ensemble(x, y, 3)
    result = generate_pseudo_labels(x, y, domains, teacher, values)
    assert sorted(result.row_indices.tolist()) == (y < 0).nonzero()[:, 0].tolist()
    torch.testing.assert_close(result.probabilities.sum(1), torch.ones(len(result.row_indices)))
    assert GateEvidence(**json.loads(json.dumps(asdict(result.evidence)))) == result.evidence
    assert result.evidence.describe_decision().startswith("Chose ")


def test_sample_is_bounded_and_covers_rare_classes_and_small_domains():
    y = torch.cat([torch.zeros(50_000), torch.ones(1), -torch.ones(50_001)]).long()
    domains = torch.arange(len(y)) % 30
    domains[-1] = 30
    rows = pseudo_labels.sample_rows(y, domains, 0)
    assert len(rows) <= pseudo_labels.MAX_LABELLED_ROWS + pseudo_labels.MAX_UNLABELLED_ROWS + 1
    assert {50_000, len(y) - 1} <= set(rows.tolist())


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([0, 0, 1, 1], 1), ([0, 1, 0, 1], -1), ([0, 0, 0, 0], 0), ([0, 1, 2, 3], None)],
)
def test_neighbour_kappa_on_small_classes(labels, expected):
    neighbours = pseudo_labels.find_neighbours(torch.tensor([[0.0], [1], [10], [11]]), count=5)
    assert compute_neighbour_kappa(torch.tensor(labels), neighbours) == expected


@pytest.mark.parametrize(
    ("measurements", "expected"),
    [
        ((0.3,), "overlap too much for self-training (neighbour kappa 0.30)."),
        ((0.9, 0.04, 0.05), "gave much the same labels"),
        ((0.9, 0.04, 0.16, 0.05), "gave much the same labels"),
        ((0.9, 0.3, 0.4, 0.8), "failed reverse validation"),
        ((0.9, 0.3, 0.2, 0.2), "Chose gradual self-training (neighbour kappa 0.90, "),
        ((0.9, 0.04, 0.5, 0.05), "Chose gradual self-training"),
        ((None, None, 0.2, 0.1), "Chose gradual self-training (labels changed 20%, "),
    ],
)
def test_evidence_describes_deciding_test(measurements, expected):
    assert expected in GateEvidence(100, *measurements).describe_decision()


def test_documented_example_recovers_order():
    shifts, domains = torch.tensor([0.0, 3, 4, 1]), torch.arange(2400) // 600
    y = torch.arange(2400) % 3
    x = 4 * torch.eye(8)[y] + shifts[domains, None] + torch.randn(2400, 8)
    result = run_gate(x, y, domains)
    assert result.domain_order == [0, 3, 1, 2]
    assert compute_accuracy(result, y) > 0.95
