"""Read tables, build tasks from them, encode them for prediction, and write them back."""

from . import encoding, manifest, reading, task, writing
from .column import make_key
from .table import Table, convert_frame
from .task import build_task, load_task

__all__ = [
    "Table",
    "build_task",
    "convert_frame",
    "encoding",
    "load_task",
    "make_key",
    "manifest",
    "reading",
    "task",
    "writing",
]
