"""A table in memory: its columns as the file or the data frame holds them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias

import numpy as np
import pyarrow as pa

from ..messages import format_name_list
from ..scaling import MAX_COLUMNS
from .column import MISSING_MARKERS, Column, make_key, normalize_text

if TYPE_CHECKING:
    from pandas import DataFrame, Series

MAX_ROWS = 10_000_000

# A NumPy array of objects holds cells of several types, as a spreadsheet's column can.
Cells: TypeAlias = pa.ChunkedArray | np.ndarray


@dataclass(frozen=True)
class Table:
    """A header and unparsed cells, with the format of the file that they were read from."""

    name: str  # the file's path, or a description for messages
    header: list[str]  # the column names, not normalised
    cells: list[Cells]  # one array for each column
    row_numbers: np.ndarray  # 1-based, as a spreadsheet shows them
    decimal_mark: str | None = None
    separator: str | None = None  # of a CSV, whose cells are all text; other formats have types
    is_file: bool = True  # False for a data frame, in which only a missing value is a blank label
    errors: dict[int, str] = field(default_factory=dict)  # why a column is unreadable, by index

    def __len__(self) -> int:
        return len(self.row_numbers)

    @cached_property
    def column_names(self) -> list[str]:
        return [normalize_text(name) for name in self.header]

    @cached_property
    def indices_by_key(self) -> dict[str, list[int]]:
        indices = defaultdict(list)
        for index, name in enumerate(self.column_names):
            indices[make_key(name)].append(index)
        return dict(indices)

    def has_column(self, name: str) -> bool:
        return make_key(name) in self.indices_by_key

    def find_column(self, name: str) -> int:
        """Return the index of the only column that matches `name`: exactly, or else by its key."""
        indices = self.indices_by_key.get(make_key(name), [])
        indices = [index for index in indices if self.column_names[index] == name] or indices
        if len(indices) > 1:
            raise ValueError(f"{self.name} has {len(indices)} columns named {name}; rename them")
        if not indices:
            names = filter(None, self.column_names)
            similar_first = sorted(names, key=lambda other: other[:2].lower() != name[:2].lower())
            name_list = format_name_list(similar_first, 200)
            raise ValueError(f"{self.name} has no column {name}; its columns are {name_list}")
        return indices[0]

    def resolve_names(self, names: Iterable[str | None] | None) -> list[str]:
        """Return `names` as the header spells them. Raise for a name that it lacks."""
        return [self.column_names[self.find_column(str(name))] for name in names or ()]

    def get_column(self, name: str, markers: set[str] = MISSING_MARKERS) -> Column:
        """Return the column `name`, with one type by `unify_cell_types` and `markers`."""
        index = self.find_column(name)
        if index in self.errors:
            raise ValueError(self.errors[index])
        cells = self.cells[index]
        is_typed = not (self.separator or isinstance(cells, np.ndarray))
        cells = unify_cell_types(cells, markers)
        values = simplify_type(cells.combine_chunks())
        is_categorical = pa.types.is_dictionary(cells.type)
        name = self.column_names[index]
        return Column(name, values, self.row_numbers, self.decimal_mark, is_typed, is_categorical)

    def replace_column(self, name: str, cells: Cells) -> Self:
        index = self.find_column(name)
        return replace(self, cells=[*self.cells[:index], cells, *self.cells[index + 1 :]])

    def select_rows(self, indices: np.ndarray) -> Self:
        """Return a table of the rows at `indices`, with their original row numbers."""
        cells = [column.take(indices) for column in self.cells]
        return replace(self, cells=cells, row_numbers=self.row_numbers[indices])


def convert_to_arrow(cells: Series | np.ndarray) -> Cells:
    """Return the cells as Arrow values if they have one type, and otherwise as objects."""
    if cells.dtype == object:
        import pandas as pd

        types = set(map(type, cells[pd.notna(cells)]))
        if len(types) > 1 and types != {int, float}:
            return np.where(pd.isna(cells), np.array(None), cells)
    try:
        return pa.chunked_array(pa.array(cells, from_pandas=True))
    except (pa.ArrowException, OverflowError):
        return np.asarray(cells, object)


def unify_cell_types(cells: Cells, markers: set[str]) -> pa.ChunkedArray:
    """Return mixed `cells` with one type, and null for each text whose key is in `markers`.

    If the other cells still have several types, return all cells as text instead.
    """
    if not isinstance(cells, np.ndarray):
        return cells
    is_marker = [isinstance(cell, str) and make_key(cell) in markers for cell in cells]
    values = convert_to_arrow(np.where(is_marker, np.array(None), cells))
    if not isinstance(values, np.ndarray):
        return values
    return pa.chunked_array([[None if cell is None else str(cell) for cell in cells]], pa.string())


def simplify_type(values: pa.Array) -> pa.Array:
    """Decode a dictionary, and replace a type that Arrow's compute functions do not take."""
    if pa.types.is_dictionary(values.type):
        return simplify_type(values.dictionary_decode())
    if getattr(values.type, "extension_name", None) == "pandas.period":
        return pa.array(values.to_pandas().dt.to_timestamp())
    if isinstance(values.type, pa.BaseExtensionType):
        return pa.array(values.to_pandas().astype("string"), pa.string())
    if pa.types.is_null(values.type) or pa.types.is_string_view(values.type):
        return values.cast(pa.string())
    return values.cast(pa.float32()) if pa.types.is_float16(values.type) else values


def convert_to_pandas(source: Any) -> Any:
    """Return an Arrow or Polars table, or a structured array, as a DataFrame of the same types.

    Return any other `source` unchanged.
    """
    is_structured = isinstance(source, np.ndarray) and source.dtype.names
    is_arrow = hasattr(source, "__arrow_c_stream__") and hasattr(source, "schema")
    if hasattr(source, "iloc") or not (is_structured or is_arrow):
        return source
    import pandas as pd

    if is_structured:
        return pd.DataFrame(source)
    arrow_table = source.to_arrow() if hasattr(source, "to_arrow") else pa.table(source)
    return arrow_table.to_pandas(types_mapper=pd.ArrowDtype)


def convert_frame(frame: DataFrame, name: str = "the data frame") -> Table:
    """Return `frame` as a table that messages call `name`. Named index levels become columns."""
    check_size(name, *frame.shape)
    if any(level is not None and level not in frame for level in frame.index.names):
        frame = frame.reset_index()
    cells = [convert_to_arrow(column) for _, column in frame.items()]
    header = [str(label) for label in frame.columns]
    return Table(name, header, cells, np.arange(len(frame)) + 1, is_file=False)


def check_size(name: str, row_count: int, column_count: int) -> None:
    """Raise a ValueError if the table `name` exceeds `MAX_ROWS` or `MAX_COLUMNS`."""
    for count, limit, unit in (row_count, MAX_ROWS, "rows"), (column_count, MAX_COLUMNS, "columns"):
        if count > limit:
            raise ValueError(f"{name} has {count:,} {unit}, and the limit is {limit:,}")
