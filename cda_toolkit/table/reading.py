"""Read a CSV, Excel or Parquet file, detecting its encoding, separator and header row."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from datetime import datetime, time, timedelta
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .column import make_key, match_pattern
from .numbers import detect_decimal_mark
from .table import Table, check_size, convert_frame, convert_to_arrow

PARQUET_SUFFIXES = (".parquet", ".pq")
EXCEL_SUFFIXES = (".xlsx", ".xlsm")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *PARQUET_SUFFIXES, *EXCEL_SUFFIXES)
ENCODINGS = ["utf-8", "cp1252"]  # of a file with no byte-order mark
MAX_BYTES = 2**32
HEAD_ROW_COUNT = 100  # leading rows that are searched for the header and the decimal mark
MERGED_RANGE = rb'mergeCell ref="([^"]+)"'
UNCACHED_FORMULA = (  # a formula that gives "" has the type "str" and an empty value
    rb'<c r="(\w+)"(?:(?![^>]*t="str")|(?=[^>]*><f[^<]*(?:</f>)?</c>))[^>]*>'
    rb"<f[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>"
)


def read_table(path: Path, expected_columns: Sequence[str]) -> Table:
    """Read the table at `path`, in the format that its suffix gives, or else as a CSV.

    In a CSV or Excel file, the header is the row with the most names from `expected_columns`.
    """
    if not path.is_file():
        raise FileNotFoundError(f"the table {path} does not exist, or is not a file")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} is over the limit of {MAX_BYTES // 2**30} GiB; use a sample")
    with wrap_errors(path):
        if path.suffix.lower() in PARQUET_SUFFIXES:
            return read_parquet(path)
        if path.suffix.lower() in EXCEL_SUFFIXES:
            return read_excel(path, expected_columns)
        return read_csv(path, expected_columns)


@contextmanager
def wrap_errors(path: Path, verb: str = "read") -> Iterator[None]:
    """Re-raise an error in the block as a ValueError that starts with "cannot `verb` `path`".

    A missing package becomes a RuntimeError. MemoryError and PermissionError propagate unchanged.
    """
    try:
        yield
    except ImportError as error:
        raise RuntimeError(f"{path} needs another package: pip install {error.name}") from error
    except (MemoryError, PermissionError):
        raise
    except Exception as error:  # a parser can raise any exception on malformed input
        raise ValueError(f"cannot {verb} {path}: {str(error).strip()}") from error


def make_header_scorer(expected_columns: Sequence[str]) -> Callable[[Sequence[Any]], tuple]:
    """Return a sort key for header rows: their counts of `expected_columns`, and of words."""
    keys = set(map(make_key, expected_columns))
    are_words = all(key[:1].isalpha() for key in keys)

    def score_row(row: Sequence[Any]) -> tuple[int, int]:
        words = [cell for cell in row if isinstance(cell, str) and cell.strip()[:1].isalpha()]
        candidates = words if are_words else row
        return len(keys.intersection(map(make_key, candidates))), len(words)

    return score_row


# ---------------------------------------------------------------------------------- Parquet


def read_parquet(path: Path) -> Table:
    import pandas as pd
    import pyarrow.parquet as pq

    metadata = pq.read_metadata(path)
    schema = metadata.schema.to_arrow_schema()
    check_size("the file", metadata.num_rows, len(schema))
    frame = pd.read_parquet(path, dtype_backend="pyarrow", coerce_int96_timestamp_unit="us")
    for column in (schema.pandas_metadata or {}).get("columns", ()):
        name = column["name"]
        is_categorical = column["pandas_type"] == "categorical"
        if is_categorical and name in frame and frame[name].dtype.kind in "iu":
            frame[name] = frame[name].astype("category")  # Parquet itself keeps this only for text
    return replace(convert_frame(frame, str(path)), is_file=True)


# ---------------------------------------------------------------------------------- Excel


def read_excel(path: Path, expected_columns: Sequence[str]) -> Table:
    """Read the visible sheet with the most `expected_columns`. The active sheet wins a tie."""
    import openpyxl
    import pandas as pd

    score_row = make_header_scorer(expected_columns)

    def score_sheet(sheet: Any) -> tuple[int, bool]:
        sheet.reset_dimensions()  # some programs write a wrong size
        rows = islice(sheet.values, HEAD_ROW_COUNT)
        match_count = max((score_row(row)[0] for row in rows), default=0)
        return match_count, sheet is workbook.active

    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
        visible_sheets = [sheet for sheet in workbook.worksheets if sheet.sheet_state == "visible"]
        sheet = max(visible_sheets, key=score_sheet)
        cells = np.array(list(zip_longest(*sheet.values)), object, ndmin=2).T  # pads short rows
        # For merged cells and formulas, openpyxl would load the file again, in another mode.
        with sheet._get_source() as source:
            xml = source.read()
    filled_rows = np.flatnonzero(pd.notna(cells).any(1))
    if not len(filled_rows):
        raise ValueError("the file is empty")

    header_index = max(filled_rows[:HEAD_ROW_COUNT], key=lambda index: score_row(cells[index]))
    for merged in find_ranges(MERGED_RANGE, xml):  # copy its first cell to each of its rows
        first_row, column = merged.min_row - 1, merged.min_col - 1
        is_inside = first_row < len(cells) and column < cells.shape[1]
        if is_inside and (first_row > header_index or merged.max_row - 1 == header_index):
            cells[first_row : merged.max_row, column] = cells[first_row, column]
    header = ["" if cell is None else str(cell) for cell in cells[header_index]]
    rows = np.flatnonzero(pd.notna(cells).any(1))  # empty rows are skipped, as blank lines are
    rows = rows[rows > header_index]
    texts = [cell for cell in cells[rows[:HEAD_ROW_COUNT]].flat if isinstance(cell, str)]
    columns = [convert_to_arrow(restore_durations(c, workbook.epoch)) for c in cells[rows].T]
    errors = {
        cell.min_col - 1: f"cell {cell} of {path} has a formula with no stored value; "
        "open the file in a spreadsheet program, and save it again"
        for cell in reversed(find_ranges(UNCACHED_FORMULA, xml))
        if cell.min_row - 1 > header_index
    }
    return Table(str(path), header, columns, rows + 1, detect_decimal_mark(texts), errors=errors)


def find_ranges(pattern: bytes, xml: bytes) -> list[Any]:
    """Return the cell ranges whose references `pattern` captures in a sheet's `xml`."""
    from openpyxl.worksheet.cell_range import CellRange

    return [CellRange(reference.decode()) for reference in re.findall(pattern, xml)]


def restore_durations(cells: np.ndarray, epoch: datetime) -> np.ndarray:
    """Return a column of times as durations if one reaches 24 hours, which openpyxl dates."""
    from openpyxl.utils.datetime import to_excel

    has_dates = any(isinstance(cell, datetime) and cell.year > epoch.year + 1 for cell in cells)
    if has_dates or {datetime, timedelta}.isdisjoint(map(type, cells)):
        return cells
    durations = [
        timedelta(to_excel(cell, epoch)) if isinstance(cell, datetime | time) else cell
        for cell in cells
    ]
    return np.array(durations, object)


# ---------------------------------------------------------------------------------- CSV


def read_csv(path: Path, expected_columns: Sequence[str]) -> Table:
    """Read every cell as text. Skip blank lines, and empty rows at the end of the file."""
    from bs4 import UnicodeDammit

    decoded = UnicodeDammit(path.read_bytes() or b"\n", user_encodings=ENCODINGS)
    is_supported = str(decoded.original_encoding).startswith(("utf-", "cp1252"))
    if not is_supported or decoded.contains_replacement_characters:
        raise ValueError("the file is not UTF-8, UTF-16 or Windows-1252 text; save it as CSV UTF-8")
    contents = str(decoded.unicode_markup).encode()
    del decoded

    lines = list(islice(iterate_lines(contents), HEAD_ROW_COUNT))
    separator, head, header_index = find_header(lines, expected_columns)
    header = head[header_index]
    line_count = contents.count(b"\n") or contents.count(b"\r")
    check_size("the file", line_count - header_index - 1, len(header))

    body_cells = (cell for row in head[header_index + 1 :] for cell in row)
    decimal_mark = detect_decimal_mark(list(islice(body_cells, 5000)))
    columns = parse_records(contents, separator, len(header), header_index + 1)
    if any(f'{separator} "' in line for line in lines):  # Arrow keeps a quote after a space
        columns = [pc.replace_substring_regex(cells, '^ +"(.*)"$', r"\1") for cells in columns]
    row_numbers = np.arange(len(columns[0])) + header_index + 2
    table = Table(str(path), header, columns, row_numbers, decimal_mark, separator)
    line_count += contents[-1] not in b"\r\n"  # the last line may have no terminator
    if len(table) and row_numbers[-1] < line_count:  # a cell spans several lines
        check_quotes(table)
    return drop_blank_lines(table, contents)


def iterate_lines(contents: bytes) -> Iterator[str]:
    return io.TextIOWrapper(io.BytesIO(contents), "utf-8", newline="")


def find_header(
    lines: list[str], expected_columns: Sequence[str]
) -> tuple[str, list[list[str]], int]:
    """Return the separator, `lines` parsed into rows, and the index of the header row."""
    score_row = make_header_scorer(expected_columns)
    candidates = []
    for separator in ",;\t|":
        with suppress(csv.Error):  # a wrong separator can exceed the csv module's field size limit
            rows = list(csv.reader(lines, delimiter=separator, skipinitialspace=True))
            candidates += [(separator, rows, index) for index, row in enumerate(rows) if any(row)]
    if not candidates:
        raise ValueError("the file is empty")
    return max(candidates, key=lambda candidate: score_row(candidate[1][candidate[2]]))


def parse_records(
    contents: bytes, separator: str, column_count: int, skip_count: int
) -> list[pa.ChunkedArray]:
    """Return the columns of the records after the first `skip_count`, with short records padded."""
    from pyarrow import csv as arrow_csv

    ragged_texts: dict[int, str] = {}  # by record index

    def defer_record(record: Any) -> str:
        ragged_texts[record.number - 1] = record.text
        return "skip"

    names = [str(index) for index in range(column_count)]
    block_size = min(max(2**21, 2**13 * column_count), 2**25)  # a record must fit in a block
    read_options = arrow_csv.ReadOptions(block_size=block_size, column_names=names)
    parse_options = arrow_csv.ParseOptions(
        delimiter=separator, newlines_in_values=b'"' in contents, ignore_empty_lines=False
    )
    types = dict.fromkeys(names, pa.string())
    convert_options = arrow_csv.ConvertOptions(
        column_types=types, null_values=[""], strings_can_be_null=True, check_utf8=False
    )
    options = read_options, parse_options, convert_options
    try:
        records = arrow_csv.read_csv(pa.BufferReader(contents), *options)
    except pa.ArrowInvalid:  # only the serial parser numbers the ragged records
        read_options.use_threads = False
        parse_options.invalid_row_handler = defer_record
        records = arrow_csv.read_csv(pa.BufferReader(contents), *options)
    if not ragged_texts:
        return records[skip_count:].columns

    padded_rows = [
        pad_record(text if index >= skip_count else "", index + 1, separator, column_count)
        for index, text in ragged_texts.items()
    ]
    padded = pa.table(list(zip(*padded_rows, strict=True)), schema=records.schema)
    is_ragged = np.isin(np.arange(len(records) + len(padded)), list(ragged_texts))
    file_order = is_ragged.argsort(kind="stable").argsort()
    return pa.concat_tables([records, padded]).take(file_order[skip_count:]).columns


def pad_record(text: str, row_number: int, separator: str, column_count: int) -> list[str | None]:
    """Parse the record `text` into `column_count` cells. Raise if it has more non-empty cells."""
    hint = "look for a stray quote or separator"
    try:
        cells = next(csv.reader([text], delimiter=separator, skipinitialspace=True))
    except csv.Error as error:
        raise ValueError(f"line {row_number} is malformed ({error}); {hint}") from error
    if any(cells[column_count:]):
        raise ValueError(
            f"line {row_number} has {len(cells)} cells, but the header has {column_count}; {hint}"
        )
    return [cell or None for cell in cells[:column_count]] + [None] * (column_count - len(cells))


def check_quotes(table: Table) -> None:
    """Raise if a stray quote has joined rows: most multi-line cells then contain whole rows."""
    multiline_count = 0
    messages = []
    for index, cells in enumerate(map(pa.chunked_array, table.cells)):
        is_multiline = match_pattern(cells, r"[\r\n][^\r\n]")
        texts = cells.filter(is_multiline).to_pylist()
        multiline_count += len(texts)
        for row_number, text in zip(table.row_numbers[is_multiline], texts, strict=True):
            *counts, last_count = (line.count(table.separator) for line in text.splitlines())
            counts[0] += index  # the separators before this cell
            is_whole_row = np.equal(counts, len(table.header) - 1)
            if is_whole_row.mean() > 0.5 and last_count >= index:
                messages.append(
                    f"a stray quote in row {row_number} of column {table.column_names[index]} "
                    f"joins {len(counts) + 1} lines into one cell; remove or double that quote"
                )
    if len(messages) > multiline_count / 2:
        raise ValueError(messages[0])


def drop_blank_lines(table: Table, contents: bytes) -> Table:
    """Drop blank lines and trailing empty rows. Keep any other row that has only separators."""
    is_empty = np.ones(len(table), bool)
    for cells in map(pa.chunked_array, table.cells):
        is_empty &= np.asarray(cells.is_null())
        if not is_empty.any():
            return table
    filled_rows = np.flatnonzero(~is_empty)
    indices = np.arange(filled_rows[-1] + 1 if len(filled_rows) else 0)
    if is_empty[indices].any():  # Arrow parses a blank line and a row of separators alike
        records = csv.reader(iterate_lines(contents), delimiter=str(table.separator))
        is_blank_line = np.array(
            [not record or (len(record) == 1 and record[0].isspace()) for record in records]
        )
        indices = indices[~is_blank_line[table.row_numbers[indices] - 1]]
    return table.select_rows(indices)
