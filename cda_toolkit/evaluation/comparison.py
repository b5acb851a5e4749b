"""The paired comparison of two models, and the rows that may stand for their period in a score."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from .intervals import Estimate
from .targets import Target

HELPED, HARMED, UNSURE = "probably helped", "probably harmed", "cannot tell"
SELECTED_REASON = (
    "they were selected. Disagreements compare two models only together with the unlabelled rows"
)


@dataclass(frozen=True)
class Decisions:
    """One model's decisions for N rows, and how it has biased their labels. All are (N,)."""

    name: str
    values: np.ndarray
    is_late: np.ndarray  # it trained on the row's late label
    is_selected: np.ndarray  # it proposed the row for labelling

    @classmethod
    def from_values(cls, name: str, values: np.ndarray) -> Self:
        return cls(name, values, np.zeros(len(values), bool), np.zeros(len(values), bool))


@dataclass(frozen=True)
class ScoringMasks:
    """The use of each of N rows. All masks are (N,)."""

    is_scored: np.ndarray  # its label is part of a fair sample
    is_compared: np.ndarray  # it is in the population of the comparison, with or without a label
    notes: tuple[str, ...]


def find_scoring_masks(
    target: Target,
    is_labelled: np.ndarray,
    periods: np.ndarray,
    own: Decisions,
    other: Decisions | None,
) -> ScoringMasks:
    """Leave out the labels that are no fair sample, except as a sample of the disagreements.

    `periods` (N,) has each row's period index, or -1.
    """
    models = [own] if other is None else [own, other]
    is_late = is_labelled & np.any([model.is_late for model in models], 0)
    is_selected = is_labelled & np.any([model.is_selected for model in models], 0) & ~is_late
    is_usable = is_labelled & ~is_late
    # Once the rest of a period has labels too, the selection no longer biases it.
    complete_periods = np.setdiff1d(periods[is_usable & ~is_selected], periods[~is_labelled])
    is_selected &= ~np.isin(periods, complete_periods)
    late_notes = describe_unscored(is_late, "a model trained on their labels")

    if other is not None:
        is_discordant = target.find_disagreements(own.values, other.values)
        is_sampled = is_selected if is_selected.any() else is_usable
        is_compared = is_sampled | ~is_labelled
        samples_disagreements = (
            is_discordant[is_sampled].all() and not is_discordant[is_compared].all()
        )
        if samples_disagreements or not is_usable.any():
            notes = describe_unscored(is_sampled, "the two models disagree on all of them")
            return ScoringMasks(is_usable & ~is_sampled, is_compared, late_notes + notes)
    is_scored = is_usable & ~is_selected
    return ScoringMasks(
        is_scored, is_scored, late_notes + describe_unscored(is_selected, SELECTED_REASON)
    )


def describe_unscored(is_unscored: np.ndarray, reason: str) -> tuple[str, ...]:
    note = f"{is_unscored.sum():,} labelled rows are no fair sample, and are not scored: {reason}"
    return (note,) if is_unscored.any() else ()


def compare_decisions(
    target: Target, own: np.ndarray, other: np.ndarray, labels: np.ndarray, is_labelled: np.ndarray
) -> dict[str, Any]:
    """Return the "difference" of the primary metric, `own` minus `other`, with its interval."""
    estimate = target.estimate_difference(own, other, labels, is_labelled)
    if not is_labelled.any():
        estimate = estimate._replace(value=None)
    return {
        "compared_count": int(is_labelled.sum()),
        "disagreement": 100 * float((own != other).mean()) if len(own) else None,
        **estimate.to_record("difference"),
    }


def get_estimate(record: dict[str, Any], name: str) -> Estimate:
    """The inverse of `Estimate.to_record`. An earlier release stored no interval."""
    return Estimate(record[name], record.get(f"{name}_low"), record.get(f"{name}_high"))


def find_conclusion(target_type: type[Target], comparison: dict[str, Any]) -> str:
    """Return whether the first model is better, from the result of `compare_decisions`."""
    _, low, high = get_estimate(comparison, "difference")
    if low is None or high is None or low <= 0 <= high:
        return UNSURE
    return HELPED if (low > 0) == target_type.is_higher_better else HARMED
