"""The last stage of training on a table: a temperature, and optionally equal class weights."""

from typing import Any

import torch
from torch import Tensor, nn

from .dataset import Columns, Dataset, Groups, concatenate_groups, sample_groups
from .evaluation.metrics import MIN_PROBABILITY
from .inference import find_predictor, get_device, predict_rows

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


def fit_calibration(model: Any, dataset: Dataset, balance_classes: bool) -> dict[str, Any]:
    """Return the arguments of `CalibratedModel`, or an empty dict if the model needs none.

    A network's temperature is fitted to the held-out source rows, and changes no predicted class.
    The learner has fitted its own. With `balance_classes`, the offsets divide each probability by
    its mean over the sources (logit adjustment), as if the classes were equally frequent.
    """
    is_network = find_predictor(model) is None
    if not isinstance(dataset.input_spec, Columns) or not (is_network or balance_classes):
        return {}
    calibration: dict[str, Any] = {"temperature": 1.0, "offsets": [0.0] * len(dataset.classes)}
    if is_network and (held_out := sample_held_out(dataset)):
        from .learner import fit_temperature  # a run on images never needs the learner

        probabilities = predict_rows(model, dataset, *held_out.values())
        labels = dataset.y[concatenate_groups(held_out)]
        calibration["temperature"] = fit_temperature(probabilities, labels)
    if balance_classes:
        sample = sample_groups(dataset.sources, MAX_SAMPLE_COUNT)
        calibrated = apply_calibration(model, calibration)
        probabilities = predict_rows(calibrated, dataset, *sample.values())
        calibration["offsets"] = (-probabilities.mean(0).clamp(min=MIN_PROBABILITY).log()).tolist()
    return calibration


def sample_held_out(dataset: Dataset) -> Groups:
    """Return a sample of the held-out source rows, or none if they are under half the usual tenth.

    Where most rows repeat, only the unusual ones can be held out, and they would bias the fit.
    """
    held_out = {name: rows for name, rows in dataset.scored.items() if name in dataset.sources}
    labels = dataset.y[concatenate_groups(dataset.sources, held_out)]
    usual_count = int((labels.unique(return_counts=True)[1] // 10).sum())
    is_usable = isinstance(dataset.input_spec, Columns)  # a benchmark's are its test images
    is_representative = len(concatenate_groups(held_out)) > usual_count / 2
    return sample_groups(held_out, MAX_SAMPLE_COUNT) if is_usable and is_representative else {}
