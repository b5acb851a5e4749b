"""The baseline methods: losses against closed forms, and the modules that each step trains."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import make_tiny_trainer
from torch import tensor
from torch.testing import assert_close

import cda
from methods import atdoc, bcdm, cida, mcc, stablenet


def approx(value):
    return pytest.approx(value, abs=1e-4)


def test_cida_loss_weights_sources_and_probes_equally():
    predicted, u = tensor([0.0, 0.0, 0.0, 0.5]), tensor([0.0, 1.0, 1.0, 0.0])
    assert cida.compute_index_loss(predicted, u, source_count=3) == approx((2 / 3 + 1 / 4) / 2)


def test_bcdm_losses_match_closed_form():
    p1, p2 = tensor([[1.0, 0.0], [0.6, 0.4]]), tensor([[1.0, 0.0], [0.3, 0.7]])
    assert bcdm.compute_disparity(p1, p2) == approx((0 + 0.6 * 0.7 + 0.4 * 0.3) / 2)
    assert bcdm.compute_imbalance(p1) == approx(-(math.log(0.8) + math.log(0.2)) / 2)


def test_atdoc_functions_match_closed_form():
    angles = torch.arange(7.0) / 10  # from row 0, rows 1 to 5 are the nearest others
    features = torch.stack([angles.cos(), angles.sin()], 1)
    scores = torch.eye(7)
    q = atdoc.average_neighbour_scores(features[:1], tensor([0]), features, scores)
    assert_close(q, tensor([[0, 0.2, 0.2, 0.2, 0.2, 0.2, 0]]))

    p, q = tensor([[0.8, 0.2], [0.6, 0.4]]), tensor([[0.3, 0.1], [0.0, 0.1]])
    expected = -(0.3 * math.log(0.8) + 0.1 * math.log(0.4)) / 0.4
    assert atdoc.compute_pseudo_label_loss(p.log(), q) == approx(expected)
    assert_close(atdoc.sharpen_probabilities(p), tensor([[0.64, 0.2], [0.36, 0.8]]))


def test_mcc_loss_matches_closed_form():
    w_confident, w_uniform = 1 + 1, 1 + 1 / 2  # entropies 0 and log 2
    c_00, c_other = w_confident + w_uniform / 4, w_uniform / 4
    expected = 1 - (c_00 / (c_00 + c_other) + 1 / 2) / 2
    assert mcc.compute_class_confusion(tensor([[99.0, 0.0], [0.0, 0.0]])) == approx(expected)
    p = tensor([[0.75, 0.25], [0.25, 0.75]])
    assert mcc.compute_class_confusion(2.5 * p.log()) == approx(2 * 0.75 * 0.25)


@given(st.integers(2, 9))
def test_mcc_loss_handles_one_hot_and_uniform_predictions(class_count):
    assert mcc.compute_class_confusion(999 * torch.eye(class_count)) == approx(0)
    assert mcc.compute_class_confusion(torch.zeros(5, class_count)) == approx(1 - 1 / class_count)
    assert mcc.compute_class_confusion(999 * torch.eye(class_count)[:1]).isfinite()


def test_stablenet_functions_match_closed_form():
    phi = stablenet.compute_fourier_features(
        tensor([[0.0, 1.0, 1.0]]), tensor(2.0), tensor([0, 0, 2.0])
    )
    assert_close(phi, tensor([[2**0.5, 2, 2**0.5]]))  # at angles 0, pi / 4 and pi / 2
    constant_phi = stablenet.compute_fourier_features(
        torch.zeros(1, 2), tensor(1.0), torch.zeros(2)
    )
    assert constant_phi.isfinite().all()
    covariance = 0.75 * 2 * 4 - (0.75 * 2) * (0.75 * 4)
    rows = tensor([[0.0, 0.0], [2.0, 4.0]])
    assert stablenet.compute_dependence(rows, tensor([0.25, 0.75])) == approx(2 * covariance**2)


def test_stablenet_sample_weights_reduce_dependence():
    trainer, _ = make_tiny_trainer("stablenet", batch_size=16, own_loss=5.0)
    e = 3 * torch.randn(32, 1) * torch.randn(6) + torch.randn(32, 6)
    trainer.features.copy_(e)
    phi = stablenet.compute_fourier_features(torch.cat([e, e]), tensor(1.0), torch.arange(6.0))
    fitted_weights = torch.cat([trainer.fit_sample_weights(e), trainer.logits]).softmax(0)
    uniform_dependence = stablenet.compute_dependence(phi, torch.ones(64) / 64)
    assert stablenet.compute_dependence(phi, fitted_weights) < uniform_dependence


@pytest.mark.parametrize(
    ("method", "expected_modules"),
    [
        ("cida", ["D", "EF"]),
        ("bcdm", ["EF", "F", "E", "E", "E", "E"]),
        *((method, ["EF"]) for method in ("atdoc", "mcc", "stablenet")),
    ],
)
def test_optimizer_steps_train_expected_modules(method, expected_modules):
    trainer, batches = make_tiny_trainer(method, steps=2)
    symbols = {"discriminator": "D", "encoder": "E", "content": "F", "auxiliary": "A"}
    trained_modules = []

    def record_trained_modules(*_):
        names = " ".join(name for name, p in trainer.named_parameters() if p.grad is not None)
        trained_modules.append(
            "".join(symbol for module, symbol in symbols.items() if module in names)
        )

    trainer.optimizer.register_step_pre_hook(record_trained_modules)
    cda.fit(trainer, *batches)
    assert trained_modules == 2 * expected_modules


def test_atdoc_updates_only_memory_rows_of_batch():
    trainer, streams = make_tiny_trainer("atdoc")
    s1, s2, t = map(next, streams)
    initial_features = trainer.features.clone()
    trainer.update(s1, s2, t)
    changed_indices = (trainer.features != initial_features).any(1).nonzero()[:, 0]
    assert changed_indices.tolist() == sorted(t["id"].tolist()) and trainer.model.training


def test_cida_rejects_domain_without_attribute(run_failing_command, image_directory):
    arguments = "--dataset folder --data-dir photos --sources a b --method cida"
    expected = "cida needs domains that are named by their attribute value; got a"
    assert expected in run_failing_command(arguments)
