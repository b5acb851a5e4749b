"""Write a table back with added columns, and with the user's cells unchanged."""

import csv
import datetime
import io
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from . import numbers
from .column import CellError, Column, match_pattern
from .reading import EXCEL_SUFFIXES, PARQUET_SUFFIXES
from .table import Cells, Table, unify_cell_types

EXCEL_MAX_ROWS = 2**20 - 1  # below the header
EXCEL_MAX_CHARACTERS = 32_767
EXCEL_MAX_DIGITS = 15
ILLEGAL_XML_CHARACTER = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")
AMOUNT = re.compile(r"[-+]?[$€£¥]? ?[\d.,' ]+([eE][-+]?\d+)? ?[%$€£¥]?|-inf")  # never a formula
CHUNK_ROW_COUNT = 2**12  # rows converted to Python objects at once


def serialize_table(table: Table, new_columns: dict[str, list[Any]], suffix: str) -> bytes:
    """Return the contents of a file with `table` and `new_columns`. No cell becomes a formula.

    The lower-case `suffix` selects the format. A new column whose name is taken gains a "_".
    """
    header, cells = list(table.header), list(table.cells)
    if table.separator and suffix in (*PARQUET_SUFFIXES, *EXCEL_SUFFIXES):
        cells = [convert_number_texts(texts, table) for texts in cells]
    for name, values in new_columns.items():
        while name in table.column_names:
            name += "_"
        header.append(name)
        cells.append(pa.chunked_array([pa.array(values)]))
    table = replace(table, header=header, cells=cells)

    file = io.BytesIO()
    if suffix in PARQUET_SUFFIXES:
        import pyarrow.parquet as pq

        pq.write_table(pa.table([unify_cell_types(each, set()) for each in cells], header), file)
    elif suffix in EXCEL_SUFFIXES:
        build_workbook(table).save(file)
    else:
        separator = (table.separator or ",") if suffix in (".csv", ".txt") else "\t"
        return serialize_csv(table, separator)
    return file.getvalue()


def convert_number_texts(texts: Any, table: Table) -> pa.ChunkedArray:
    """Return the column `texts` of a CSV as int64 or float64, if that loses no unit or digit."""
    column = Column("", texts.combine_chunks(), table.row_numbers, table.decimal_mark)
    is_code = match_pattern(texts, r"^\s*(0\d|0x|\+\d+\s*$)").any()  # 007, or a phone number
    if is_code or not numbers.looks_numeric(column):
        return texts
    with suppress(CellError):
        values, number_format, _ = numbers.parse_numbers(column)
        if number_format["unit"]:
            return texts
        with suppress(pa.ArrowInvalid):
            return pc.if_else(np.isnan(values), None, pc.utf8_trim_whitespace(texts)).cast("int64")
        if not match_pattern(texts, r"^\D*\d{16}").any():
            return pa.chunked_array([pa.array(values, from_pandas=True)])
    return texts


def list_cells(cells: Cells) -> list[Any]:
    if isinstance(cells, np.ndarray):
        return cells.tolist()
    if pa.types.is_float32(cells.type):  # so that 0.1 does not become 0.10000000149
        cells = cells.cast(pa.string()).cast(pa.float64())
    return cells.to_pylist()


def iterate_rows(table: Table) -> Iterator[tuple[Any, ...]]:
    yield tuple(table.header)
    for start in range(0, len(table), CHUNK_ROW_COUNT):
        columns = [list_cells(cells[start : start + CHUNK_ROW_COUNT]) for cells in table.cells]
        yield from zip(*columns, strict=True)


def build_workbook(table: Table) -> Any:
    import openpyxl
    from openpyxl.cell import WriteOnlyCell

    if len(table) > EXCEL_MAX_ROWS:
        raise ValueError(f"the table has {len(table):,} rows; Excel's limit is {EXCEL_MAX_ROWS:,}")
    workbook = openpyxl.Workbook(write_only=True)
    sheet = workbook.create_sheet()

    def make_cell(value: Any, row_index: int, name: str) -> Any:
        if has_excel_type(value):
            return value
        text = str(value)
        if len(text) > EXCEL_MAX_CHARACTERS or ILLEGAL_XML_CHARACTER.search(text):
            sheet.close()  # otherwise its writer raises when it is garbage-collected
            row = f"row {table.row_numbers[row_index - 1]}" if row_index else "the header"
            raise ValueError(
                f"{row} of column {name!r} has a control character or over "
                f"{EXCEL_MAX_CHARACTERS:,} characters, which Excel cannot hold; write a .csv"
            )
        cell = WriteOnlyCell(sheet, text)
        cell.data_type = "s"  # a string, even if it starts with =
        return cell

    for row_index, row in enumerate(iterate_rows(table)):
        cells = zip(row, table.header, strict=True)
        sheet.append([make_cell(value, row_index, name) for value, name in cells])
    return workbook


def has_excel_type(value: Any) -> bool:
    """Whether Excel has a type other than text that represents `value` without loss."""
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, int | Decimal):
        return len(Decimal(value).as_tuple().digits) <= EXCEL_MAX_DIGITS
    if isinstance(value, datetime.date) and value.year < 1900:
        return False
    is_temporal = isinstance(value, datetime.date | datetime.time | datetime.timedelta)
    return value is None or (is_temporal and getattr(value, "tzinfo", None) is None)


def serialize_csv(table: Table, separator: str) -> bytes:
    def format_cell(value: Any) -> Any:
        if isinstance(value, float):
            return str(value).replace(".", table.decimal_mark or ".")
        return escape_formula(value) if isinstance(value, str) else value

    file = io.StringIO()
    rows = (map(format_cell, row) for row in iterate_rows(table))
    csv.writer(file, delimiter=separator).writerows(rows)
    text = file.getvalue()
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")  # Excel needs a byte-order mark


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and len(text) > 1
    return f"'{text}" if is_formula and not AMOUNT.fullmatch(text.strip()) else text
