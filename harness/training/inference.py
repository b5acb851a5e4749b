"""Applying a model to any number of inputs, in batches of bounded memory."""

from collections.abc import Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

import cda

from .. import IndexableInputs, data, methods
from .batches import convert_to_float


def get_device(model: nn.Module) -> torch.device:
    return next(chain(model.parameters(), model.buffers())).device


def find_predictor(model: nn.Module) -> methods.tabular.Predictor | None:
    """Return the predictor of the learner for vectors, if `model` is one or wraps one."""
    predictor = getattr(model, "model", model)
    return predictor if isinstance(predictor, methods.tabular.Predictor) else None


def iterate_outputs(
    model: Any, inputs: IndexableInputs, attribute: Tensor | None = None
) -> Iterator[Tensor]:
    """Yield the class probabilities (n, K), or values (n, 1), of chunks of `inputs`, on the CPU.

    Only a predictor of the learner for vectors uses the samples' `attribute` values (N,).
    """
    shape = inputs[torch.arange(1)].shape
    if len(shape) == 2:
        batch_size = min(2048, 2**21 // shape[1])
    else:
        batch_size = min(128, 2**19 // shape[-1] ** 2)
    batch_size = max(1, batch_size)
    predictor = find_predictor(model)
    if predictor is None:
        for indices in torch.arange(len(inputs)).split(4 * batch_size):
            yield cda.predict(model, convert_to_float(inputs[indices]), batch_size)
    else:
        for indices in torch.arange(len(inputs)).split(batch_size):
            arguments = [inputs[indices], *([] if attribute is None else [attribute[indices]])]
            outputs = model(*(tensor.to(get_device(model)) for tensor in arguments))
            yield predictor.apply_activation(outputs).cpu()


def predict_outputs(model: Any, domain: data.Domain) -> Tensor:
    """Return the outputs for all samples of `domain`, on the CPU.   -> (N, K)"""
    chunks = iterate_outputs(model, domain.inputs, domain.get_attribute_values())
    return torch.cat(list(chunks))
