"""The last stage of training on a table: a temperature, and optionally equal class weights."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import data, vectors
from ..evaluation import metrics
from ..evaluation.calibration import fit_temperature
from .inference import predict_probabilities
from .scoring import concatenate_labels, list_held_out_sources, subsample_domain

MAX_SAMPLE_COUNT = 20_000


class CalibratedModel(nn.Module):
    """Inputs (N, D) -> `model`'s logits / temperature + offsets (N, K)."""

    offsets: Tensor

    def __init__(self, model: nn.Module, temperature: float, offsets: list[float]) -> None:
        super().__init__()
        self.model = model
        self.temperature = temperature
        device = next(model.parameters()).device
        self.register_buffer("offsets", torch.tensor(offsets, device=device))

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x) / self.temperature + self.offsets


def apply_calibration(model: nn.Module, calibration: dict[str, Any]) -> Any:
    """Wrap `model` with the result of `fit_calibration`, unless that is empty."""
    return CalibratedModel(model, **calibration).eval() if calibration else model


def fit_calibration(model: Any, task: data.Task, balance_classes: bool) -> dict[str, Any]:
    """Return the arguments of `CalibratedModel`, or an empty dict for a model of images.

    The temperature is fitted to the held-out source rows, and changes no predicted class. With
    `balance_classes`, the offsets divide each probability by its mean over the sources (logit
    adjustment), which gives the probabilities under equally frequent classes.
    """
    if not isinstance(task.input_spec, vectors.Columns):
        return {}
    calibration: dict[str, Any] = {"temperature": 1.0, "offsets": [0.0] * len(task.classes)}
    held_out = list_held_out_sources(task)
    if is_representative(held_out, task.sources):
        calibration["temperature"] = fit_temperature(predict_sample(model, held_out))
    if balance_classes:
        predictions = predict_sample(apply_calibration(model, calibration), task.sources)
        mean_probabilities = predictions.probabilities.mean(0).clamp(min=metrics.MIN_PROBABILITY)
        calibration["offsets"] = (-mean_probabilities.log()).tolist()
    return calibration


def is_representative(held_out: list[data.Domain], sources: list[data.Domain]) -> bool:
    """Return whether at least half of the usual tenth of each class was held out.

    Where most rows repeat, only the unusual ones can be held out, and they would bias the fit.
    """
    held_out_labels = concatenate_labels(held_out)
    labels = torch.cat([concatenate_labels(sources), held_out_labels])
    usual_count = int((labels[labels >= 0].bincount() // 10).sum())
    return len(held_out_labels) > usual_count / 2


def predict_sample(model: Any, domains: list[data.Domain]) -> metrics.Predictions:
    """Predict a uniform sample of about `MAX_SAMPLE_COUNT` rows of `domains`."""
    fraction = MAX_SAMPLE_COUNT / sum(len(domain.inputs) for domain in domains)
    samples = [subsample_domain(d, 1 + int(fraction * len(d.inputs))) for d in domains]
    probabilities = [predict_probabilities(model, sample.inputs) for sample in samples]
    return metrics.Predictions(torch.cat(probabilities), concatenate_labels(samples))
