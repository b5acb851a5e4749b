"""Choosing the rows to label next, with a fitted model."""

import warnings
from collections import Counter
from numbers import Integral

import torch
from torch import Tensor

from . import learner
from .inference import iterate_outputs
from .model import Decisions, Inputs, TableModel


def select_samples(
    model: TableModel,
    inputs: Inputs,
    count: int,
    pool: Tensor | None = None,
    other: Decisions | None = None,
) -> Tensor:
    """Return the indices of `count` samples of `inputs`, from the indices `pool` or from all.

    They are to train on or, with `other`, a uniform sample of the rows where the models disagree.
    Unless they are a fair sample, they are added to `model.selected_hashes`.
    """
    indices = torch.arange(len(inputs.samples)) if pool is None else pool
    if isinstance(count, bool) or not isinstance(count, Integral) or not 0 < count <= len(indices):
        raise ValueError(
            f"the count of rows to select must be a whole number from 1 to {len(indices):,}, the "
            f"number of unlabelled rows; got {count!r}"
        )
    if other is None:
        selected = select_training_rows(model, inputs, indices, int(count))
        is_fair = count == len(indices)
    else:
        decisions = model.target.decide(model.compute_outputs(inputs))
        is_discordant = model.target.find_disagreements(decisions, other.values)
        discordant = indices[torch.from_numpy(is_discordant)[indices]]
        if not len(discordant):
            raise ValueError(
                "the two models agree on every unlabelled row, so no label can compare them"
            )
        if len(discordant) < count:
            warnings.warn(f"the two models disagree on only {len(discordant):,} rows", stacklevel=3)
        generator = torch.Generator().manual_seed(model.config["seed"])
        order = torch.randperm(len(discordant), generator=generator)
        selected = discordant[order[:count].sort().values]
        is_fair = len(discordant) == len(indices)
    if not is_fair:
        counts = Counter(model.hash_rows(inputs.take(selected)).tolist())
        model.selected_hashes += (counts - Counter(model.selected_hashes)).elements()
    return selected


def select_training_rows(model: TableModel, inputs: Inputs, indices: Tensor, count: int) -> Tensor:
    def describe_rows(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        selected = inputs.take(indices[rows])
        if model.front is None:  # pixels say little, so only the predictions count
            p = model.compute_outputs(selected)
            return p, p, learner.compute_uncertainty(p)
        x = model.prepare_inputs(selected.samples)[torch.arange(len(rows))]
        p = torch.cat(list(iterate_outputs(model.model, x, selected.attribute)))
        if (predictor := model.predictor) is None:
            return x, p, learner.compute_uncertainty(p)
        return x * predictor.importances.cpu().sqrt(), *predictor.describe_outputs(p)

    blank = torch.full((len(indices),), torch.nan)
    attribute = blank if inputs.attribute is None else inputs.attribute[indices]
    return indices[learner.select_rows(describe_rows, attribute, count, model.config["seed"])]
