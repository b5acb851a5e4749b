"""Applying a model to any number of inputs, in batches of bounded memory."""

from collections.abc import Iterator
from itertools import chain
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

import cda

from .dataset import Dataset, Indexable

if TYPE_CHECKING:
    from .learner import Predictor


def get_device(model: nn.Module) -> torch.device:
    return next(chain(model.parameters(), model.buffers())).device


def find_predictor(model: Any) -> "Predictor | None":
    """Return the learner's predictor, if `model` is one or wraps one."""
    predictor = getattr(model, "model", model)
    return predictor if hasattr(predictor, "candidate_weights") else None


def iterate_outputs(
    model: Any, x: Indexable, attribute: Tensor | None = None, rows: Tensor | None = None
) -> Iterator[Tensor]:
    """Yield the class probabilities (n, K), or values (n, 1), of chunks of `x`, on the CPU.

    `rows` selects among the N samples. Only the learner's predictor uses their `attribute` (N,).
    """
    rows = torch.arange(len(x)) if rows is None else rows
    shape = x[rows[:1]].shape
    if len(shape) == 2:
        batch_size = max(1, min(2048, 2**21 // shape[1]))
    else:
        batch_size = max(1, min(128, 2**19 // shape[-1] ** 2))
    predictor = find_predictor(model)
    if predictor is None:
        for indices in rows.split(4 * batch_size):
            yield cda.predict(model, x[indices], batch_size)
    else:
        for indices in rows.split(batch_size):
            arguments = [x[indices], *([] if attribute is None else [attribute[indices]])]
            outputs = model(*(tensor.to(get_device(model)) for tensor in arguments))
            yield predictor.apply_activation(outputs).cpu()


def predict_rows(model: Any, dataset: Dataset, *groups: Tensor) -> Tensor:
    """Return the outputs for each of `groups` of row indices in turn, on the CPU.   -> (n, K)"""
    chunks = (iterate_outputs(model, dataset.x, dataset.attribute_values, rows) for rows in groups)
    return torch.cat(list(chain.from_iterable(chunks)))
