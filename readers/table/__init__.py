"""Read tables, build tasks from them, encode them for prediction, and write them back."""

from . import duplicates, encoding, manifest, reading, schema, targets, task, writing
from .column import make_key, normalize_text
from .table import Table, convert_frame, convert_to_pandas
from .task import build_task, load_task

__all__ = [
    "Table",
    "build_task",
    "convert_frame",
    "convert_to_pandas",
    "duplicates",
    "encoding",
    "load_task",
    "make_key",
    "manifest",
    "normalize_text",
    "reading",
    "schema",
    "targets",
    "task",
    "writing",
]
