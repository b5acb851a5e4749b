"""Upgrades a loaded checkpoint or result to the current format.

Format 2 added "white" and "cuda_rng", format 3 tables and frozen backbones, format 4 the
column types and the method's fingerprint, format 5 calibration, column drift and more metrics,
format 6 the attribute's format and, in place of a trainer, the predictor for vectors, and format 7
numeric targets and the hashes of the late rows. In format 8 the learner has no steps, and on a
table no other setting of a network.
A trainer's state dict is upgraded by the trainer's own `load_state_dict`, because users also save
and load it without the harness.
"""

from pathlib import Path
from typing import Any

import torch

from .provenance import compute_fingerprint

FORMAT = 8  # of checkpoint.pt and result.json
UNKNOWN_REVISION = dict.fromkeys(["source", "commit", "method"])


def migrate_config(config: dict[str, Any]) -> None:
    for command in "predict", "probabilities", "write", "export":  # once stored as settings
        config.pop(command, None)
    for name in "table", "label", "attribute":
        config.setdefault(name, None)
    config.setdefault("backtest", False)


def migrate_checkpoint(checkpoint: dict[str, Any], version: int, path: Path) -> dict[str, Any]:
    """Upgrade `checkpoint` from format `version` in place, and return it."""
    if version not in range(1, FORMAT + 1):
        raise ValueError(f"{path} has format {version}; this version reads {FORMAT}, so upgrade")
    input_spec = checkpoint["input"]
    if version < 2:
        input_spec["white"] = 65535  # 16-bit files were read on their whole range
        checkpoint["cuda_rng"] = None
    if version < 3:
        checkpoint["front"] = None
        for group in checkpoint["trainer"]["_extra_state"]["optimizer"]["param_groups"]:
            group.setdefault("initial_lr", checkpoint["config"]["lr"])
    if version < 4:
        checkpoint["method_fingerprint"] = None
    if version < 4 and "columns" in input_spec:  # a column was a number or a category
        unrecorded = {"unit": None, "range": None, "missing": 1.0}
        input_spec["types"] = {
            name: {"type": "category" if categories else "number", **unrecorded}
            for name, categories in input_spec["columns"].items()
        }
    if version < 5:
        checkpoint |= {"calibration": {}, "column_reference": None, "estimator": None}
    if version < 6:
        checkpoint["attribute_format"] = None
        migrate_vector_trainer(checkpoint)
    if version < 7:
        checkpoint |= {"label_format": None, "late_row_hashes": []}
    if version < 8:
        checkpoint["precision"] = "fp32"  # of the learner; a trainer gives its own
        input_spec.pop("is_migrated", None)
        for name, reason in input_spec.get("left_out", {}).items():
            input_spec["left_out"][name] = "ignored" if reason == "--ignore" else reason
    migrate_config(checkpoint["config"])
    return checkpoint


def has_obsolete_hold_out(checkpoint: dict[str, Any]) -> bool:
    """Whether it is unfinished, and its table's reader may have held out other rows than ours."""
    is_unfinished = "trainer" in checkpoint and checkpoint["step"] < checkpoint["config"]["steps"]
    return is_unfinished and checkpoint["format"] < 6 and "columns" in checkpoint["input"]


def migrate_vector_trainer(checkpoint: dict[str, Any]) -> None:
    """Drop the rows that a finished trainer held, and turn a teacher into a predictor."""
    trainer_state = checkpoint["trainer"]
    pseudo_labels = trainer_state["_extra_state"].get("lesson", {})
    if checkpoint["step"] == checkpoint["config"]["steps"]:
        pseudo_labels.pop("x", None)
        pseudo_labels.pop("q", None)
    if "model.tree_columns" in trainer_state:
        teacher = {
            key.removeprefix("model."): tensor
            for key, tensor in checkpoint.pop("trainer").items()
            if key.startswith("model.")
        }
        checkpoint["findings"] = {"curve": pseudo_labels["decision"]}
        checkpoint["predictor"] = {
            **{f"candidates.teacher.{name}": tensor for name, tensor in teacher.items()},
            "edges": torch.zeros(0, dtype=torch.float64),
            "candidate_weights": torch.ones(1, dtype=torch.float32),
            "temperature": torch.ones((), dtype=torch.float32),
            "importances": torch.ones_like(teacher["weight"][0]),
        }


def migrate_record(record: Any, path: Path) -> dict[str, Any]:
    """Upgrade a result or a study from `path` in place, and return it.

    A value that was not recorded becomes None. A line of `harness.shifts` has one format.
    """
    try:
        if "shift" not in record:
            migrate_config(record["config"])
            record["revision"] = UNKNOWN_REVISION | record.get("revision", {})
            if "study" not in record and "target" not in record["data"]:
                migrate_result(record)
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is not a result of this program ({error})") from error
    return record


def migrate_result(result: dict[str, Any]) -> None:
    """Upgrade a result of format 6 or older."""
    result["data"]["target"] = "classes"
    result["data"].setdefault("dated", False)
    if "folder" not in result["data"]:
        result["data"]["folder"] = infer_dataset_fingerprint(result)
    for name in "class_mean", "majority_rate", "never_predicted", "overall":
        result.setdefault(name, None)
    result.setdefault("column_drift", [])
    for domain in result.get("domains", ()):
        for name in "balanced_accuracy", "majority_rate", "drift", "shares":
            domain.setdefault(name, None)


def migrate_suite_record(record: dict[str, Any]) -> dict[str, Any]:
    """Upgrade a line of `harness.table_suite` in place, and return it."""
    record.setdefault("calibration_error", None)
    record.setdefault("label_count", 0)
    return record


def infer_dataset_fingerprint(result: dict[str, Any]) -> str | None:
    """Format 1 recorded only the fingerprint of the images that a run used.

    Under a split that varies with the seed, so the directory's path is hashed instead.
    """
    config = result["config"]
    if config["dataset"] not in ("faces", "folder", "table"):
        return None
    if config["sources"]:
        return result["data"]["fingerprint"]
    return compute_fingerprint(str(config["data_dir"]))
