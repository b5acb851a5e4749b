"""One run: the description in its checkpoint, and recognising it when its command is repeated."""

import sys
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from . import storage
from .dataset import Metadata
from .messages import Option
from .provenance import compute_fingerprint
from .settings import TableSettings
from .storage import Checkpoint


def describe_run(
    metadata: Metadata, settings: TableSettings, method_fingerprint: str
) -> Checkpoint:
    """Return a checkpoint without what training adds."""
    preprocessor, source_rows = metadata.preprocessor, metadata.source_rows
    return {
        "config": settings.to_dict(),
        "classes": list(metadata.classes),
        "label_format": metadata.label_format,
        "input": asdict(metadata.input_spec),
        "attribute_format": metadata.attribute_format,
        "front": preprocessor.state_dict() if preprocessor else None,
        "data": metadata.fingerprint,
        "pretrained": None,  # the fingerprint of a backbone's weights
        "method_fingerprint": method_fingerprint,
        "precision": "fp32",
        "seconds": 0.0,
        "calibration": None,  # until training ends
        # Each column is sorted separately, so that no row of the table is stored.
        "column_reference": None if source_rows is None else source_rows.sort(0).values,
        "late_row_hashes": list(metadata.late_row_hashes),
        "estimator": None,  # an estimator keeps its labels and column names here
    }


def is_finished(checkpoint: Checkpoint) -> bool:
    return "trainer" not in checkpoint or checkpoint["step"] == checkpoint["config"]["steps"]


def load_finished_checkpoint(directory: Path) -> Checkpoint:
    checkpoint = storage.load_checkpoint(directory)
    if not is_finished(checkpoint):
        raise ValueError(
            f"the run in {directory} stopped at step {checkpoint['step']} of "
            f"{checkpoint['config']['steps']}; repeat its command to finish it"
        )
    return checkpoint


def reopen_run(
    directory: Path,
    stored: Checkpoint | None,
    description: Checkpoint,
    settings: TableSettings,
    metadata: Metadata,
) -> Checkpoint | None:
    """Return `stored`, the checkpoint in `directory`, if there is one.

    Raise if the directory holds another run than that of `description` and `settings`.
    """
    if stored is None:
        for name in storage.RESULT, storage.PLOT:
            if (directory / name).exists():
                raise FileExistsError(f"{directory} already has a {name}; choose another --out")
        return None
    stored_values = type(settings).from_dict(stored["config"]).identity
    differences = [
        f"{Option(name).format_flag()} is {stored_values.get(name)} there and {value} here"
        for name, value in settings.identity.items()
        if value != stored_values.get(name)
    ]
    if has_same_files(directory, metadata):  # another release may have read them differently
        description = description | {"data": stored["data"]}
    if differences := differences or list_data_differences(stored, description):
        raise FileExistsError(
            f"{directory} holds a different run: {', '.join(differences)}; choose another --out"
        )

    status = "already trained" if is_finished(stored) else "resuming"
    if "trainer" in stored:
        status += f" at step {stored['step']} of {stored['config']['steps']}"
    print(f"{directory}: {status}", file=sys.stderr)
    fingerprint = stored["method_fingerprint"]
    current_fingerprint = description["method_fingerprint"]
    if fingerprint != current_fingerprint:
        print(
            f"note: the code of {settings.method} has changed, or an earlier release trained "
            f"{directory}, so its result is not that of the current code; choose another --out to "
            "train that",
            file=sys.stderr,
        )
        if fingerprint and not is_finished(stored):  # neither version may claim the result
            fingerprint = compute_fingerprint(fingerprint, current_fingerprint)
    return stored | {"config": description["config"], "method_fingerprint": fingerprint}


def list_data_differences(stored: Checkpoint, requested: Mapping[str, Any]) -> list[str]:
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


def has_same_files(directory: Path, metadata: Metadata) -> bool:
    """Whether `directory` has a result that was made from the same table, byte for byte."""
    path = directory / storage.RESULT
    is_table = metadata.source_rows is not None and metadata.dataset_fingerprint is not None
    if not (is_table and path.exists()):
        return False
    return storage.load_result(path)["data"]["folder"] == metadata.dataset_fingerprint
