"""The label-free distance of a domain from the sources, on synthetic data."""

import pytest
import torch

import data
from cda_toolkit.evaluation.drift import DriftReference


def make_domain(name, shift, std=0.3, count=400, positive_fraction=0.5):
    """Return two Gaussian classes, whose first inputs have the means `shift` - 2 and + 2."""
    y = (torch.arange(count) < positive_fraction * count).long()
    x = std * torch.randn(count, 8)
    x[:, 0] += 4 * y - 2 + shift
    return data.Domain(name, shift, x, y)


def test_drift_grows_with_input_shift_and_not_with_label_shift():
    torch.manual_seed(0)
    domains = [
        make_domain("a", 0),
        make_domain("b", 0, positive_fraction=0.05),
        make_domain("c", 1),
        make_domain("d", 2),
    ]
    reference = DriftReference(make_domain("s", 0).inputs)
    unshifted, skewed, near, far = (reference.compute_drift(domain.inputs) for domain in domains)
    assert (unshifted, skewed) == pytest.approx((1, 1), abs=0.1) and 1.2 < near < far
