"""The learner for vectors, on synthetic arrays with every pattern of labels."""

import io
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from table_support import make_domains, make_rotation_sampler

from cda_toolkit.export.portable import remove_device_bindings
from cda_toolkit.learner import (
    ClassTarget,
    Rows,
    compute_uncertainty,
    fit_predictor,
    restore_predictor,
    select_rows,
)
from cda_toolkit.learner.layout import build_grid, select_late_rows
from cda_toolkit.learner.learner import fit_stacking_weights
from cda_toolkit.learner.residual import draw_frequencies, fit_residual_model

ROW_COUNT = 2000
TIME = torch.arange(ROW_COUNT).double() / ROW_COUNT


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


def make_drifting_rows():
    """The class boundary moves steadily, and the inputs do not: only labels can reveal that."""
    x = torch.randn(ROW_COUNT, 3, generator=torch.Generator().manual_seed(0))
    return Rows(x, (x[:, 0] > 2.5 * TIME - 1).long(), (10 * TIME).long(), TIME)


def hide_labels(rows, late_count):
    """Keep the labels of the first 30% of the rows, and of `late_count` random later rows."""
    late_rows = 600 + torch.randperm(1400, generator=torch.Generator().manual_seed(0))[:late_count]
    return replace(rows, y=rows.y.where((TIME < 0.3).index_fill(0, late_rows, True), -1))


def compute_accuracy(predictor, rows):
    return float((predictor(rows.x, rows.attribute).argmax(1) == rows.y).float().mean())


def test_accuracy_rises_with_late_labels_up_to_all_rows():
    rows = make_drifting_rows()
    new_rows = replace(rows, x=(x := torch.randn(ROW_COUNT, 3)), y=x[:, 0] > 2.5 * TIME - 1)
    accuracies = [
        compute_accuracy(
            fit_predictor(hide_labels(rows, count), ClassTarget(2)).predictor,
            new_rows.select(TIME > 0.3),
        )
        for count in (0, 30, 100, 700, 1400)
    ]
    assert accuracies[0] < 0.7 and accuracies[1] > 0.8 and accuracies[-1] > 0.95
    assert torch.tensor(accuracies).diff().min() > -0.01


def test_row_without_attribute_is_predicted_at_latest_value():
    rows = make_drifting_rows()
    predictor = fit_predictor(hide_labels(rows, 100), ClassTarget(2)).predictor
    expected = predictor(rows.x, TIME[-1].expand(ROW_COUNT))
    for attribute in None, TIME * torch.nan, TIME + 5:
        assert predictor(rows.x, attribute).equal(expected)
    assert (expected.argmax(1) == (rows.x[:, 0] > 1.5)).float().mean() > 0.8


@pytest.mark.slow
@settings(max_examples=6)
@given(st.integers(0, ROW_COUNT - 1), st.sampled_from([0, 1400]))
def test_adding_or_blanking_one_label_changes_few_predictions(index, late_count):
    truth = make_drifting_rows()
    rows = hide_labels(truth, late_count)
    y = rows.y.clone()
    y[index] = truth.y[index] if y[index] < 0 else -1
    before, after = (
        fit_predictor(r, ClassTarget(2)).predictor(rows.x) for r in (rows, replace(rows, y=y))
    )
    assert (before.argmax(1) != after.argmax(1)).float().mean() < 0.04


@settings(max_examples=5)
@given(st.integers(0, 99), st.sampled_from([1, 20, 200]))
def test_noise_columns_cost_little_accuracy(seed, noise_count):
    x = torch.randn(ROW_COUNT, 1 + noise_count, generator=torch.Generator().manual_seed(seed))
    rows = Rows(x, (x[:, 0].abs() > 0.675).long(), torch.zeros(ROW_COUNT).long())
    predictor = fit_predictor(rows.select(TIME < 0.7), ClassTarget(2)).predictor
    assert compute_accuracy(predictor, rows.select(TIME >= 0.7)) > 0.97


@pytest.mark.slow
@pytest.mark.parametrize("class_count", [101, 250])
def test_many_classes_are_learned_from_one_column(class_count):
    x = torch.rand(25 * class_count, 1)
    rows = Rows(x, (x[:, 0] * class_count).long(), torch.zeros(len(x)).long())
    is_training = torch.arange(len(x)) % 5 > 0
    predictor = fit_predictor(rows.select(is_training), ClassTarget(class_count)).predictor
    assert compute_accuracy(predictor, rows.select(~is_training)) > 0.8


def test_late_labels_choose_centring_under_an_offset():
    y = torch.arange(ROW_COUNT) % 2
    periods = (4 * TIME).long()
    x = torch.randn(ROW_COUNT, 2) + torch.tensor([1.5, 0]) * y[:, None] + 4 * periods[:, None]
    rows = Rows(x, y, periods, periods.double())
    is_labelled = (periods == 0) | (torch.arange(ROW_COUNT) % 25 == 0)
    fit = fit_predictor(replace(rows, y=y.where(is_labelled, -1)), ClassTarget(2))
    assert fit.decision.startswith("Chose centred linear") and "60 late labels" in fit.decision
    assert compute_accuracy(fit.predictor, rows.select(periods > 0)) > 0.73  # the optimum is 0.77


@pytest.mark.slow
def test_late_labels_overrule_the_gate():
    """Self-training follows the clusters, but their classes have stayed where they were."""
    x, y, domains, values = make_domains(make_rotation_sampler(6, 2.0))
    fixed_y = (x[:, 1].atan2(x[:, 0]) * 3 / torch.pi / 2).round().long() % 3
    rows = Rows(x, y.where(domains < 2, -1), domains, values[domains].double())
    assert fit_predictor(rows, ClassTarget(3)).decision.startswith("Chose gradual self-training")
    is_labelled = (domains < 2) | (torch.arange(len(y)) % 11 == 0)
    predictor = fit_predictor(
        replace(rows, y=fixed_y.where(is_labelled, -1)), ClassTarget(3)
    ).predictor
    assert compute_accuracy(predictor, replace(rows, y=fixed_y)) > 0.9


def test_probabilities_are_calibrated_after_late_labels():
    rows = make_drifting_rows()
    rows = replace(rows, y=(rows.x[:, 0] + torch.randn(ROW_COUNT) > 2.5 * TIME - 1).long())
    predictor = fit_predictor(hide_labels(rows, 150), ClassTarget(2)).predictor
    later = rows.select(TIME > 0.3)
    confidence = predictor(later.x, later.attribute).exp().amax(1).mean()
    assert confidence == pytest.approx(compute_accuracy(predictor, later), abs=0.06)


@pytest.mark.slow
def test_exported_predictor_follows_the_device_of_its_input():
    x, y, domains, values = make_domains(make_rotation_sampler(2, 1.0))
    is_labelled = (domains < 2) | (torch.arange(len(y)) % 100 == 0)
    rows = Rows(x, y.where(is_labelled, -1), domains, values[domains].double())
    predictor = fit_predictor(rows, ClassTarget(3)).predictor
    assert "extra_trees" in predictor.candidates and predictor.local and predictor.residual
    batch_size = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(predictor, (x, rows.attribute), dynamic_shapes=[batch_size] * 2)
    remove_device_bindings(program)
    inputs = x[:1], rows.attribute[:1]
    torch.testing.assert_close(program.module()(*inputs), predictor(*inputs))
    assert program.module().to("meta")(*(tensor.to("meta") for tensor in inputs)).shape == (1, 3)


def test_rows_in_an_outage_get_a_model_that_never_saw_the_column():
    y = torch.arange(ROW_COUNT) % 2
    x = torch.stack([2.5 * y + torch.randn(ROW_COUNT), 2.0 * y - 1, torch.zeros(ROW_COUNT)], 1)
    in_outage = torch.cat([x[:, :1], torch.tensor([[0.0, 1]]).expand(ROW_COUNT, 2)], 1)
    rows = Rows(x.where(TIME[:, None] < 0.5, in_outage), y.where(TIME < 0.5, -1), (2 * TIME).long())
    predictor = fit_predictor(rows, ClassTarget(2), outage_inputs=torch.tensor([1, 2])).predictor
    assert compute_accuracy(predictor, replace(rows, x=x, y=y)) == 1
    assert compute_accuracy(predictor, replace(rows, x=in_outage, y=y)) > 0.86  # at best 0.89


def test_predictor_restores_from_tensors_that_hold_no_row():
    x, y, domains, values = make_domains(make_rotation_sampler(6, 2.0))
    is_labelled = (domains < 2) | (torch.arange(len(y)) % 11 == 0)
    rows = Rows(x, y.where(is_labelled, -1), domains, values[domains].double())
    random_state = torch.get_rng_state()
    predictor = fit_predictor(rows, ClassTarget(3)).predictor
    assert torch.get_rng_state().equal(random_state)
    torch.save(predictor.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    torch.testing.assert_close(
        restore_predictor(state)(x, rows.attribute), predictor(x, rows.attribute)
    )
    stored_values = torch.cat([tensor.flatten().float() for tensor in state.values()])
    assert not torch.isin(x, stored_values).all(1).any()


@pytest.mark.slow
@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(-1, 3), st.integers(0, 5)), max_size=40), st.booleans())
def test_any_small_pattern_of_labels_gives_probabilities(pairs, has_attribute):
    y, domains = torch.tensor([(0, 0), (1, 3), *pairs]).T
    x = 9 * torch.eye(4)[y] + torch.randn(len(y), 4, generator=torch.Generator().manual_seed(0))
    rows = Rows(x, y, domains, domains.double() if has_attribute else None)
    fit = fit_predictor(rows, ClassTarget(5))
    torch.testing.assert_close(fit.predictor(x, rows.attribute).exp().sum(1), torch.ones(len(x)))
    assert fit.decision.startswith("Chose ") and "\n" not in fit.decision


@pytest.mark.parametrize(
    ("is_labelled", "expected_count"),
    [
        (TIME < 0.3, 0),
        (TIME >= 0, 0),
        (TIME != 0.5, 0),
        ((TIME < 0.3) | (TIME >= 0.7), 0),  # two sources
        ((TIME < 0.3) | (TIME >= 0.98), 40),
        ((TIME < 0.3) | (torch.arange(ROW_COUNT) % 100 == 50), 14),
    ],
)
def test_late_rows_are_the_few_labels_outside_the_source(is_labelled, expected_count):
    y = (torch.arange(ROW_COUNT) % 2).where(is_labelled, -1)
    late_rows, _ = select_late_rows(TIME, (10 * TIME).long(), y, seed=0)
    assert len(late_rows) == expected_count and (TIME[late_rows] >= 0.3).all()


def test_no_period_is_small_enough_to_reveal_a_row():
    grid = build_grid(torch.arange(100).double(), torch.arange(100))
    assert grid["periods"].bincount().tolist() == [30, 30, 40]


def test_stacking_recovers_mixture_weights():
    predictions = torch.randn(2000, 4, 3).softmax(1)
    expected = torch.tensor([0.7, 0, 0.3])
    weights = fit_stacking_weights(
        predictions, predictions @ expected, torch.tensor([0.0, 1, 0]), torch.ones(2000)
    )
    torch.testing.assert_close(weights, expected, atol=0.02, rtol=0)


def test_leave_one_out_corrections_learn_signal_and_not_noise():
    x, cells, p = torch.randn(200, 2), torch.randint(2, (200,)), torch.full((200, 2), 0.5)
    frequencies = draw_frequencies(x, p, torch.ones(2), length_scale=0.7, seed=0)
    for y, low, high in ((x[:, 0] > 0) ^ (cells > 0), 0.85, 1), (torch.rand(200) > 0.5, 0, 0.6):
        targets = torch.eye(2)[y.long()]
        model, corrections = fit_residual_model(
            x, p, targets, torch.ones(200), cells, torch.tensor([0.0, 1]), frequencies, strength=1
        )
        assert low <= (corrections.argmax(1) == y).float().mean() <= high
        assert (model(x, p, cells) - corrections).abs().mean() < 0.1


@settings(max_examples=15)
@given(st.integers(1, 700), st.floats(0, 1), st.booleans())
def test_selected_rows_are_distinct_even_if_all_rows_are_equal(row_count, fraction, are_equal):
    x = torch.zeros(row_count, 3) if are_equal else torch.randn(row_count, 3)
    count = max(1, round(fraction * row_count))
    attribute = torch.full((row_count,), torch.nan)
    rows = select_rows(
        lambda i: (x[i], x[i].softmax(1), torch.ones(len(i))), attribute, count
    ).tolist()
    assert len(set(rows)) == len(rows) == count and set(rows) <= set(range(row_count))


def test_selected_rows_cover_the_attribute_and_favour_uncertain_rows():
    x = torch.randn(ROW_COUNT, 2)
    p = torch.stack([-4 * x[:, 0], 4 * x[:, 0]], 1).softmax(1)
    rows = select_rows(lambda i: (x[i], p[i], compute_uncertainty(p[i])), TIME, 40)
    assert (5 * TIME[rows]).long().bincount().min() >= 4
    assert x[rows, 0].abs().median() < 0.7 * x[:, 0].abs().median()
