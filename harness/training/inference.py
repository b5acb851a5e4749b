"""Applying a model to any number of inputs, in batches of bounded memory."""

from collections.abc import Iterator

import torch
from torch import Tensor

import cda

from .. import IndexableInputs
from .batches import convert_to_float


def iterate_probabilities(model: cda.Model, inputs: IndexableInputs) -> Iterator[Tensor]:
    """Yield the class probabilities (n, K) of consecutive chunks of `inputs`, on the CPU."""
    shape = inputs[torch.arange(1)].shape
    if len(shape) == 2:
        batch_size = min(2048, 2**21 // shape[1])
    else:
        batch_size = min(128, 2**19 // shape[-1] ** 2)
    batch_size = max(1, batch_size)
    for indices in torch.arange(len(inputs)).split(4 * batch_size):
        yield cda.predict(model, convert_to_float(inputs[indices]), batch_size)


def predict_probabilities(model: cda.Model, inputs: IndexableInputs) -> Tensor:
    """Return the class probabilities of all `inputs`, on the CPU.   -> (N, K)"""
    return torch.cat(list(iterate_probabilities(model, inputs)))
