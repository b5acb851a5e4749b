"""The files of a run directory: its lock, atomic writes, and loading in the current format."""

import io
import json
import os
import sys
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import torch

from . import migrations

CHECKPOINT = "checkpoint.pt"
RESULT = "result.json"
PLOT = "accuracy.png"
SELECTION = "selected.json"
PNG_SOFTWARE_TAG = "continuous-domain-adaptation"  # in the metadata of every plot

Checkpoint = dict[str, Any]
Result = dict[str, Any]


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Create `directory` and exclude other runs. The lock is released if the process dies."""
    directory.mkdir(parents=True, exist_ok=True)
    try:
        with filelock.FileLock(directory / ".cda.lock", blocking=False):
            yield
    except filelock.Timeout as error:
        raise OSError(f"another run is using {directory}; wait, or choose another --out") from error


def write_atomically(path: Path, contents: bytes) -> None:
    """Write `path` and its parents. After a crash or on a full disk, the old file is intact."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.partial")
    try:
        with temporary_path.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        hint = "once that is fixed, the same command resumes"
        raise OSError(f"cannot write {path} ({error.strerror}); {hint}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def write_plot(path: Path, png: bytes) -> None:
    """Write a PNG, unless `path` holds a file that this program did not draw."""
    if path.exists() and PNG_SOFTWARE_TAG.encode() not in path.read_bytes():
        print(f"note: {path} is not overwritten; move it to get the plot", file=sys.stderr)
    else:
        write_atomically(path, png)


def check_absent(path: Path) -> None:
    if path.exists():
        raise FileExistsError(f"{path} exists already; remove it, or name another file")


def serialize_checkpoint(checkpoint: Checkpoint) -> bytes:
    buffer = io.BytesIO()
    torch.save(checkpoint | {"format": migrations.FORMAT}, buffer)
    return buffer.getvalue()


def save_checkpoint(directory: Path, checkpoint: Checkpoint) -> None:
    write_atomically(directory / CHECKPOINT, serialize_checkpoint(checkpoint))


def load_checkpoint(directory: Path) -> Checkpoint:
    """Return the checkpoint of a run, on the CPU. Loading executes no code from the file."""
    path = directory / CHECKPOINT
    if not path.is_file():
        raise FileNotFoundError(f"{directory} has no {CHECKPOINT}; --out must be a run directory")
    with path.open("rb") as file:
        return parse_checkpoint(file, path)


def parse_checkpoint(file: BinaryIO, path: Path) -> Checkpoint:
    """Load the checkpoint in `file`. `path` names it in error messages."""
    try:
        with zipfile.ZipFile(file) as archive:  # torch.load does not check the CRCs
            if damaged_member := archive.testzip():
                raise zipfile.BadZipFile(damaged_member)
        file.seek(0)
        checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        version = checkpoint["format"]
    except Exception as error:  # unpickling an invalid file can raise any exception
        raise ValueError(f"{path} is damaged, or not a checkpoint of this program") from error
    return migrations.migrate_checkpoint(checkpoint, version, path)


def find_checkpoint(directory: Path) -> Checkpoint | None:
    """Like `load_checkpoint`, but return None if `directory` has no checkpoint."""
    return load_checkpoint(directory) if (directory / CHECKPOINT).exists() else None


def save_result(directory: Path, result: Result) -> None:
    save_json(directory / RESULT, result)


def save_json(path: Path, record: dict[str, Any]) -> None:
    text = json.dumps(record, indent=1, ensure_ascii=False) + "\n"
    contents = text.encode(errors="backslashreplace")  # a file name need not be valid UTF-8
    write_atomically(path, contents)


def save_selection(directory: Path, row_hashes: list[int]) -> None:
    """Record the rows that the run has proposed for labelling, which are no fair sample."""
    save_json(directory / SELECTION, {"row_hashes": row_hashes})


def load_selection(directory: Path) -> list[int]:
    path = directory / SELECTION
    try:
        return json.loads(path.read_bytes())["row_hashes"] if path.exists() else []
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or not a file of this program; move it") from error


def load_result(path: Path) -> Result:
    try:
        record = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is damaged; delete it to score the checkpoint again") from error
    return migrations.migrate_record(record, path)
