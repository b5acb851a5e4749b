"""The last stage of training on a table: a temperature, and optionally equal class weights."""

from typing import Any

import torch
from torch import Tensor, nn

from .. import data, methods, vectors
from ..evaluation import metrics
from .inference import find_predictor, get_device, predict_outputs
from .scoring import concatenate_labels, list_held_out_sources, sample_domains

MAX_SAMPLE_COUNT = 20_000


class CalibratedModel(nn.Module):
    """Inputs (N, D) -> `model`'s logits / temperature + offsets (N, K)."""

    offsets: Tensor

    def __init__(self, model: nn.Module, temperature: float, offsets: list[float]) -> None:
        super().__init__()
        self.model = model
        self.temperature = temperature
        self.register_buffer("offsets", torch.tensor(offsets, device=get_device(model)))

    def forward(self, x: Tensor, *attribute: Tensor) -> Tensor:
        return self.model(x, *attribute) / self.temperature + self.offsets


def apply_calibration(model: nn.Module, calibration: dict[str, Any]) -> Any:
    """Wrap `model` with the result of `fit_calibration`, unless that is empty."""
    return CalibratedModel(model, **calibration).eval() if calibration else model


def fit_calibration(model: Any, task: data.Task, balance_classes: bool) -> dict[str, Any]:
    """Return the arguments of `CalibratedModel`, or an empty dict if the model needs none.

    The temperature is fitted to the held-out source rows, and changes no predicted class. With
    `balance_classes`, the offsets divide each probability by its mean over the sources (logit
    adjustment), which gives the probabilities under equally frequent classes.
    """
    has_temperature = find_predictor(model) is not None
    if not isinstance(task.input_spec, vectors.Columns) or (
        has_temperature and not balance_classes
    ):
        return {}
    calibration: dict[str, Any] = {"temperature": 1.0, "offsets": [0.0] * len(task.classes)}
    if not has_temperature and (held_out := sample_held_out(task)):
        calibration["temperature"] = methods.tabular.fit_temperature(
            *predict_domains(model, held_out)
        )
    if balance_classes:
        predictions = predict_domains(
            apply_calibration(model, calibration), sample_domains(task.sources, MAX_SAMPLE_COUNT)
        )
        mean_probabilities = predictions.outputs.mean(0).clamp(min=metrics.MIN_PROBABILITY)
        calibration["offsets"] = (-mean_probabilities.log()).tolist()
    return calibration


def check_balanced(balance_classes: bool, task: data.Task) -> None:
    if balance_classes and not isinstance(task.input_spec, vectors.Columns):
        raise ValueError(
            "--balanced needs a table of measurements or --embeddings; got image paths"
        )


def sample_held_out(task: data.Task) -> list[data.Domain]:
    """Return a sample of the held-out source rows, or none if they are under half the usual tenth.

    Where most rows repeat, only the unusual ones can be held out, and they would bias the fit.
    """
    held_out = list_held_out_sources(task)
    held_out_labels = concatenate_labels(held_out)
    labels = torch.cat([concatenate_labels(task.sources), held_out_labels])
    usual_count = int((labels.unique(return_counts=True)[1] // 10).sum())
    is_usable = isinstance(task.input_spec, vectors.Columns)  # a benchmark's are its test images
    is_representative = len(held_out_labels) > usual_count / 2
    return sample_domains(held_out, MAX_SAMPLE_COUNT) if is_usable and is_representative else []


def predict_domains(model: Any, domains: list[data.Domain]) -> metrics.Predictions:
    probabilities = [predict_outputs(model, domain) for domain in domains]
    return metrics.Predictions(torch.cat(probabilities), concatenate_labels(domains))
