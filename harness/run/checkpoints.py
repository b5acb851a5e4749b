"""The contents of a checkpoint: building it from a trainer, and restoring a trainer or a model."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

import cda

from .. import data, images, methods, vectors
from ..training import registry, tabular
from ..training.backbones import Backbone, FrozenFeatureExtractor
from ..training.calibration import apply_calibration, fit_calibration
from ..training.models import ModelConfig
from . import provenance
from .settings import Settings, format_flag
from .storage import Checkpoint


def describe_run(
    settings: Settings, task: data.Task, trainer: cda.Trainer | None = None
) -> dict[str, Any]:
    """Return a checkpoint without the state of training. Any `trainer` must be at step 0."""
    preprocessor = task.preprocessor
    backbone = trainer and trainer.model.encoder
    if isinstance(preprocessor, FrozenFeatureExtractor):
        backbone = preprocessor.backbone
    weights_fingerprint = None
    if isinstance(backbone, Backbone):
        weights = [tensor.cpu() for tensor in backbone.state_dict().values()]
        weights_fingerprint = data.compute_fingerprint(*weights)
    return {
        "config": settings.to_dict(),
        "classes": list(task.classes),
        "label_format": task.label_format,
        "input": asdict(task.input_spec),
        "attribute_format": task.attribute_format,
        "front": preprocessor.state_dict() if preprocessor else None,
        "data": task.fingerprint,
        "pretrained": weights_fingerprint,
        "method_fingerprint": provenance.get_fingerprint(settings.method),
        "calibration": None,  # until the last step
        # Each column is sorted separately, so that no row of the table is stored.
        "column_reference": None if task.source_rows is None else task.source_rows.sort(0).values,
        "late_row_hashes": list(task.late_row_hashes),
        "estimator": None,  # an estimator keeps its labels and column names here
    }


def build_table_checkpoint(
    fitted: tabular.FittedTable, description: Mapping[str, Any], task: data.Task
) -> Checkpoint:
    """Add the finished learner for vectors to the result of `describe_run`."""
    config = description["config"]
    return {
        **description,
        "calibration": fit_calibration(fitted.model, task, config["balanced"]),
        "step": config["steps"],
        "predictor": fitted.model.state_dict(),
        "findings": fitted.entries,
    }


def build_checkpoint(
    trainer: cda.Trainer, description: Mapping[str, Any], task: data.Task
) -> Checkpoint:
    """Add the state of training to the result of `describe_run`, and at the end the calibration."""
    # A loss is checked before its optimizer step, so the last step may still have overflowed.
    if not all(tensor.isfinite().all() for tensor in trainer.model.state_dict().values()):
        raise FloatingPointError(f"a weight is not finite at step {trainer.step}; lower --lr")
    calibration = description["calibration"]
    if calibration is None and trainer.step == trainer.config.steps:
        calibration = fit_calibration(trainer.model, task, description["config"]["balanced"])
    is_on_gpu = trainer.device.type == "cuda"
    return {
        **description,
        "calibration": calibration,
        "step": trainer.step,
        "trainer": trainer.state_dict(),
        "rng": torch.get_rng_state(),
        "cuda_rng": torch.cuda.get_rng_state(trainer.device) if is_on_gpu else None,
    }


def list_differences(stored: Checkpoint, requested: Mapping[str, Any]) -> list[str]:
    """Return the reasons why `stored` is not a checkpoint of the run described by `requested`."""
    stored_settings = Settings.from_dict(stored["config"]).identity
    differences = [
        f"{format_flag(name)} is {stored_settings.get(name)} there and {value} here"
        for name, value in Settings.from_dict(requested["config"]).identity.items()
        if value != stored_settings.get(name)
    ]
    if not differences:  # other settings would change these fingerprints too
        subjects = {"data": "the data differs", "pretrained": "the pretrained weights differ"}
        differences = [
            f"{subject} (fingerprint {stored[key]} there and {requested[key]} here)"
            for key, subject in subjects.items()
            if stored[key] != requested[key]
        ]
    stored_white, white = (run["input"].get("white") or 65535 for run in (stored, requested))
    if stored_white != white:
        differences.append(f"16-bit white is {stored_white} there and {white} here")
    return differences


def check_finished(checkpoint: Checkpoint, run_directory: Path) -> None:
    step, steps = checkpoint["step"], checkpoint["config"]["steps"]
    if step < steps:
        raise ValueError(
            f"the run in {run_directory} stopped at step {step} of {steps}; "
            "repeat its command to finish it"
        )


def restore_trainer(trainer: cda.Trainer, checkpoint: Checkpoint) -> None:
    """Load the trainer's state and torch's random state."""
    trainer.load_state_dict(checkpoint["trainer"])
    torch.set_rng_state(checkpoint["rng"])
    if checkpoint["cuda_rng"] is not None and trainer.device.type == "cuda":
        torch.cuda.set_rng_state(checkpoint["cuda_rng"], trainer.device)


def restore_input_spec(checkpoint: Checkpoint) -> images.ImageSpec | vectors.Columns:
    spec_type = vectors.Columns if "width" in checkpoint["input"] else images.ImageSpec
    return spec_type(**checkpoint["input"])


def restore_model(checkpoint: Checkpoint, device: torch.device) -> tuple[nn.Module | None, Any]:
    """Return the preprocessor, if the model takes vectors, and the model in eval mode."""
    settings = Settings.from_dict(checkpoint["config"])
    model_config = settings.extract_config(ModelConfig)
    input_spec = restore_input_spec(checkpoint)

    preprocessor: nn.Module | None = None
    if isinstance(input_spec, vectors.Columns):
        preprocessor = vectors.Scaler(checkpoint["front"])
    elif checkpoint["front"]:
        scaler = vectors.Scaler(methods.tabular.select_state(checkpoint["front"], "scaler"))
        preprocessor = FrozenFeatureExtractor(model_config.build_backbone().to(device), scaler)
        preprocessor.load_state_dict(checkpoint["front"])

    model: nn.Module | None
    if "predictor" in checkpoint:
        model = restore_table(checkpoint, device).model
    else:
        model_state = methods.tabular.select_state(checkpoint["trainer"], "model")
        model = registry.get_trainer_type(settings.method).restore_model(model_state)
        if model is None:
            model = model_config.build_model(input_spec, preprocessor, len(checkpoint["classes"]))
        model.load_state_dict(model_state)
        model.to(device)
    return preprocessor, apply_calibration(model.eval(), checkpoint["calibration"])


def restore_table(checkpoint: Checkpoint, device: str | torch.device) -> tabular.FittedTable:
    """The inverse of `build_table_checkpoint`."""
    device = tabular.select_predictor_device(device)
    predictor = methods.tabular.restore_predictor(checkpoint["predictor"]).to(device)
    return tabular.FittedTable(predictor, device, checkpoint["findings"])
