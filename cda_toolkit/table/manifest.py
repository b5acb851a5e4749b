"""Find the image paths in a manifest: a table with one image file in each row."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ..file_types import is_image
from ..messages import InputError, Option, format_name_list
from .table import Table


def find_image_paths(table: Table, names: Sequence[str]) -> list[str] | None:
    """Return each row's image path, or None if no column in `names` has image paths.

    A relative path is resolved from the table's directory. Raise if several columns have image
    paths, or if a file does not exist.
    """
    image_columns = [name for name in names if has_image_paths(table, name)]
    if len(image_columns) > 1:
        raise InputError(
            f"columns {format_name_list(image_columns)} all have image paths, but expected one "
            "such column; pass the others to ",
            Option("ignore"),
        )
    if not image_columns:
        return None
    column = table.get_column(image_columns[0])
    directory = Path(table.name).parent
    paths = []
    for row_number, cell in zip(column.row_numbers, column.values.to_pylist(), strict=True):
        path = directory / os.path.expanduser(str(cell).strip().replace("\\", "/"))
        if not path.is_file():
            raise FileNotFoundError(
                f"row {row_number} of column {column.name} has the path {path}, which is not a file"
            )
        paths.append(str(path))
    return paths


def has_image_paths(table: Table, name: str) -> bool:
    """Whether most of the first 20 cells of the column `name` are names of image files."""
    cells = table.cells[table.find_column(name)]
    head = cells[:20] if isinstance(cells, np.ndarray) else cells.drop_null()[:20].to_pylist()
    return sum(isinstance(cell, str) and is_image(cell.strip()) for cell in head) > len(head) / 2
