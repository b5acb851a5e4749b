"""Readers that turn a data set's files into a `Task`. `data.py` registers them by name."""

from . import (
    domains,
    download,
    evaluation,
    faces,
    fgnet,
    image_directory,
    names,
    rotation,
    smallnorb,
    splits,
    table,
    uci,
)

__all__ = [
    "domains",
    "download",
    "evaluation",
    "faces",
    "fgnet",
    "image_directory",
    "names",
    "rotation",
    "smallnorb",
    "splits",
    "table",
    "uci",
]
