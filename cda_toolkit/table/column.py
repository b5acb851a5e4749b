"""One column of a table as an Arrow array, and the normalisation of its text."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..messages import InputError

# Texts that mark a missing value, normalised by `make_key`.
SPREADSHEET_ERRORS = {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "#spill!"}
BLANK_MARKERS = {"", "n/a", "#n/a", "?", "<na>", "\\n"}  # missing even in the label column
PLACEHOLDERS = {"na", "nan", "null", "none", "-", "--", "\N{EN DASH}", "\N{EM DASH}"}
MISSING_MARKERS = SPREADSHEET_ERRORS | BLANK_MARKERS | PLACEHOLDERS | {"nat"}


class CellError(InputError):
    """A cell does not fit the type or the format of its column."""


class TextEncoding(NamedTuple):
    """The dictionary encoding of a column."""

    indices: np.ndarray  # (N,): each cell's index into `texts`
    texts: list[str]  # the distinct texts, followed by "" for null


class ParsedColumn(NamedTuple):
    """The values of N cells. A date is days since 1970 in UTC, and a duration is seconds."""

    values: np.ndarray  # (N,) in float64, with NaN where a value is missing
    format: dict[str, Any]  # the "type", and how to parse it: see `Columns.types`
    written_values: np.ndarray | None = None  # (N,) if they differ, as dates in local time do

    def get_written_values(self) -> np.ndarray:
        return self.values if self.written_values is None else self.written_values


@dataclass(frozen=True)
class Column:
    """The cells of one column, with the context that is needed to parse them."""

    name: str
    values: pa.Array
    row_numbers: np.ndarray  # 1-based, as a spreadsheet shows them
    decimal_mark: str | None = None  # the decimal mark of the file's other cells
    is_typed: bool = False  # whether the file declares its type; False for a CSV
    is_categorical: bool = False  # whether the file declares it categorical

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_text(self) -> bool:
        return pa.types.is_string(self.values.type) or pa.types.is_large_string(self.values.type)

    @property
    def is_valid(self) -> np.ndarray:
        return np.asarray(self.values.is_valid())

    @cached_property
    def distinct(self) -> TextEncoding:
        """The distinct texts of the cells, and each cell's index into them."""
        values = self.values
        if pa.types.is_floating(values.type):  # so that a float32 0.1 is not 0.10000000149
            values = values.cast(pa.string())
        encoded = values.dictionary_encode()
        texts = [str(value) for value in encoded.dictionary.to_pandas().tolist()]
        return TextEncoding(encoded.indices.fill_null(len(texts)).to_numpy(), [*texts, ""])

    @cached_property
    def keys(self) -> list[str]:
        """The result of `make_key` for each of `distinct.texts`."""
        return [make_key(text) for text in self.distinct.texts]

    def map_keys(self, function: Callable[[str], Any]) -> np.ndarray:
        """Return the result of `function` for the key of each cell (N,)."""
        return np.array(list(map(function, self.keys)))[self.distinct.indices]

    def count_spellings(
        self, normalize: Callable[[str], str], rows: np.ndarray | slice = slice(None)
    ) -> dict[str, Counter[str]]:
        """Return how many of `rows` have each key, and each of its spellings after `normalize`."""
        spellings: dict[str, Counter[str]] = defaultdict(Counter)
        counts = np.bincount(self.distinct.indices[rows])
        for index in np.flatnonzero(counts):
            spellings[self.keys[index]][normalize(self.distinct.texts[index])] += counts[index]
        return spellings

    def sample_cells(self, count: int) -> pa.Array:
        """Return about `count` evenly spaced cells that are not null, as text."""
        indices = np.flatnonzero(self.is_valid) if self.values.null_count else range(len(self))
        return self.values.take(np.array(indices[:: 1 + len(indices) // count], int)).cast("string")

    def get_texts(self, sample_size: int | None = None) -> pa.Array:
        """Return the cells after `clean_texts`, or a sample of those that are not missing."""
        if sample_size:
            return clean_texts(self.sample_cells(sample_size)).drop_null()
        return clean_texts(self.values.cast(pa.string()))

    def check_cells(self, is_invalid: np.ndarray, *reason: object) -> None:
        if is_invalid.any():
            self.raise_cell_error(is_invalid, *reason)

    def raise_cell_error(self, is_invalid: Any, *reason: object) -> NoReturn:
        """Raise a CellError for the first cell in the mask `is_invalid`, ending with `reason`."""
        index = int(np.argmax(is_invalid))
        row_number, text = self.row_numbers[index], str(self.values[index].as_py())
        raise CellError(f"row {row_number} has {text[:80]!r} in column {self.name}, ", *reason)


def normalize_text(value: object) -> str:
    """Return `value` as NFC text with collapsed white space, and "7.0" as "7".

    An integer gains the ".0" when pandas saves a column that has missing values.
    """
    text = " ".join(unicodedata.normalize("NFC", str(value)).replace("\0", "").split())
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)


@lru_cache(4096, typed=True)  # column names are looked up several times in each prediction
def make_key(value: object) -> str:
    """Return the text by which names, classes and categories match; see `RAW_ROW_FORMAT`."""
    text = unicodedata.normalize("NFKC", normalize_text(value)).casefold().removesuffix(".")
    if re.fullmatch(r"-?\d(\.\d+)?e\+\d\d", text):  # a large code that was stored as a float
        text = f"{Decimal(text):f}"
    if whole_number := re.fullmatch(r"(?:0*|(-))(\d+)(?:\.0+)?", text):
        return (whole_number[1] or "") + whole_number[2]
    return text


def clean_texts(texts: pa.Array) -> pa.Array:
    """Return `texts` in NFKC and lower case, trimmed, and null where they mark a missing value."""
    texts = pc.utf8_lower(pc.utf8_normalize(texts, "NFKC"))
    texts = pc.replace_substring(pc.utf8_trim(texts, " \t\r\n\0"), "\N{MINUS SIGN}", "-")
    return replace_with_null(texts, MISSING_MARKERS | {"."})


def replace_with_null(texts: pa.Array, markers: set[str]) -> pa.Array:
    """Return `texts` with null in place of each text in `markers`."""
    is_marker = pc.is_in(texts, pa.array(markers, texts.type))
    return pc.if_else(is_marker, None, texts) if is_marker.true_count else texts


def match_pattern(texts: pa.Array, pattern: str) -> np.ndarray:
    """Return a mask of the texts that contain the RE2 `pattern`; it is False for a null."""
    return np.asarray(pc.match_substring_regex(texts, pattern).fill_null(False))


def extract_groups(texts: pa.Array, pattern: str) -> dict[str, pa.Array]:
    """Return the groups of the RE2 `pattern` by name. They are null where it does not match."""
    matches = pc.extract_regex(texts.cast(pa.string()), pattern)
    return {field.name: pc.struct_field(matches, field.name) for field in matches.type}


def convert_to_floats(values: pa.Array) -> np.ndarray:
    """Return numbers, or texts in plain notation, as float64, with NaN for a null."""
    return np.asarray(values.cast(pa.float64(), safe=False))
