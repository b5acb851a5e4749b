"""Parse a table's attribute, select rows by it, and bin it into domains."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise, product
from typing import Any

import numpy as np
import pyarrow as pa

from ..messages import InputError, Option
from . import dates, numbers
from .column import Column
from .features import DATE, DURATION, NUMBER
from .table import Table

# The bits of a row's role. With --backtest, a row can be both PROBE and SCORED.
SOURCE, PROBE, SCORED = 1, 2, 4
MAX_UNBINNED_VALUES = 24
DEFAULT_BIN_COUNT = 10


@dataclass
class RowAssignment:
    """Each row's role and domain. The arrays have the shape (N,)."""

    y: np.ndarray  # class indices, or 0 for a numeric label; -1 where the label is blank
    roles: np.ndarray  # bit masks of SOURCE, PROBE and SCORED
    domain_indices: np.ndarray  # indices into `attribute_by_domain`
    attribute_by_domain: dict[str, float]  # each domain's mean attribute value, by its name
    attribute_values: np.ndarray

    def sort_by_attribute(self) -> np.ndarray:
        """Return the row indices in the order of the attribute, with ties in a random order."""
        order = np.random.default_rng(0).permutation(len(self.y))
        return order[self.attribute_values[order].argsort(kind="stable")]

    def find_rows(self, role: int) -> np.ndarray:
        """Return the indices of the rows that have any role in the bit mask `role`."""
        return np.flatnonzero(self.roles & role)

    def list_rows_by_role(self) -> list[np.ndarray]:
        return [self.find_rows(role) for role in (SOURCE, PROBE, SCORED)]


@dataclass(frozen=True)
class Attribute:
    """The parsed attribute column.

    Attributes:
        name: The column's name.
        values: Each row's value (N,), which orders the rows. A date is days since 1970 in UTC.
        written_values: The values (N,) that select rows and name domains: local time for a date,
            and float32 for a float32 column.
        is_dated: Whether the values are dates.
        date_order: A key of `dates.FORMATS_BY_ORDER`, if the column's dates need one.
        format: How to parse the column in other tables, as an entry of a schema's `types`.
    """

    name: str
    values: np.ndarray
    written_values: np.ndarray
    is_dated: bool = False
    date_order: str | None = None
    format: Mapping[str, Any] = field(default_factory=dict)

    def match_spans(self, spans: Sequence[str]) -> np.ndarray:
        """Return a mask of the rows in any of `spans`: a value, or a range A..B, A.. or ..B.

        Ranges are closed. Raise if a span matches no row.
        """
        values = self.written_values
        is_selected = np.zeros(len(values), bool)
        for span in spans:
            bounds = span.split("..")
            low = self.parse_bounds(bounds[0])[0] if bounds[0] else -math.inf
            high = self.parse_bounds(bounds[-1])[1] if bounds[-1] else math.inf
            is_in_span = (low <= values) & (values <= high)
            if not is_in_span.any():
                minimum, maximum = self.format_values(np.array([values.min(), values.max()]), 0)
                raise InputError(
                    Option("sources", span),
                    f" matches no row; column {self.name} ranges from {minimum} to {maximum}",
                )
            is_selected |= is_in_span
        return is_selected

    def parse_bounds(self, text: str) -> tuple[float, float]:
        """Return the lowest and highest value that `text` covers: all of a year, month or day."""
        import pandas as pd

        try:
            if not self.is_dated:
                value = float(text.replace(",", "."))
                return value, value
            if re.fullmatch(r"\d{6}", text):
                text = f"{text[:4]}-{text[4:]}"
            elif not re.match(r"\d{4}", text):
                column = Column(self.name, pa.array([text]), np.ones(1, int))
                day = dates.parse_dates(column, self.date_order).local_times[0]
                text = str(pd.Timestamp(day, unit="D").date())
            period = pd.Period(text)
        except ValueError as error:
            example = "2024-01-31 or 2023..2024-06" if self.is_dated else "3 or 1..2.5"
            raise InputError(
                Option("sources"), f" takes values like {example}, not {text}"
            ) from error
        # The margin includes the period's first instant despite rounding, and excludes the next's.
        start = period.start_time.timestamp() - 1e-4
        end = (period + 1).start_time.timestamp() - 1e-4
        return start / 86400, end / 86400

    def format_values(self, values: np.ndarray, precision: int) -> list[str]:
        """Return `values` as text. `precision` is 0, 1 or 2, from coarsest to finest."""
        if self.is_dated:
            unit = ("D", "s", "us")[precision]
            return convert_to_times(values).astype(f"datetime64[{unit}]").astype(str).tolist()
        digit_count = (6, 12, 17)[precision]
        return [f"{value:.{17 if value % 1 == 0 else digit_count}g}" for value in values]

    def assign_domains(
        self, roles: np.ndarray, bin_count: int, has_named_sources: bool
    ) -> tuple[np.ndarray, dict[str, float]]:
        """Return each row's domain index (N,), and each domain's mean value by name, ascending.

        Args:
            roles: Each row's role (N,).
            bin_count: The approximate number of equal-frequency bins; a column with no more
                distinct values has a domain for each. 0 gives a domain for each of up to
                `MAX_UNBINNED_VALUES` values, and otherwise `DEFAULT_BIN_COUNT` bins.
            has_named_sources: Whether --sources selected the source rows.
        """
        values, first_rows, indices, counts = np.unique(
            self.values, return_index=True, return_inverse=True, return_counts=True
        )
        starts = list(range(len(values)))
        if len(values) > (bin_count or MAX_UNBINNED_VALUES):
            value_roles = np.zeros(len(values), int)
            np.bitwise_or.at(value_roles, indices, roles)
            starts = find_bin_starts(
                value_roles, counts, bin_count or DEFAULT_BIN_COUNT, has_named_sources
            )
        ends = np.array([*starts[1:], len(values)]) - 1

        # Use the lowest precision that gives unique names. Local times can repeat; UTC cannot.
        written_values = self.written_values[first_rows]
        for name_values, precision in product((written_values, values), range(3)):
            lows = self.format_values(name_values[starts], precision)
            highs = self.format_values(name_values[ends], precision)
            names = [
                low if low == high else f"{low}..{high}"
                for low, high in zip(lows, highs, strict=True)
            ]
            if len(set(names)) == len(names):
                break
        means = np.add.reduceat(values * counts, starts) / np.add.reduceat(counts, starts)
        means = means.clip(values[starts], values[ends])
        domain_indices = np.searchsorted(starts, indices, side="right") - 1
        return domain_indices, dict(zip(names, means.tolist(), strict=True))


def convert_to_times(days: np.ndarray) -> np.ndarray:
    """Return days since 1970 as datetime64, with a margin so that midnight stays in its day."""
    return (days * 86400e6).round().astype("datetime64[us]") + np.timedelta64(5, "us")


def parse_attribute(column: Column) -> Attribute:
    """Parse `column` as numbers, dates or durations, with NaN where a value is missing."""
    is_numeric = numbers.looks_numeric(column) and not dates.looks_like_dates(column)
    if is_numeric and not dates.has_dates_in_digits(column):
        values, _, decimal_mark = numbers.parse_numbers(column)
        # NumPy compares a float32 array with a bound in float32, so 0.3 selects the rows at 0.3.
        is_float32 = pa.types.is_float32(column.values.type)
        written_values = values.astype(np.float32) if is_float32 else values
        number_format = {"type": NUMBER, "unit": None, "decimal_mark": decimal_mark}
        return Attribute(column.name, values, written_values, format=number_format)
    if dates.looks_like_durations(column):
        seconds = dates.parse_durations(column)
        return Attribute(column.name, seconds, seconds, format={"type": DURATION})

    instants, local_times, order = dates.parse_dates(column)
    is_placeholder = np.abs(instants) > dates.MAX_DAYS
    if is_placeholder.any():
        column.raise_cell_error(
            is_placeholder, "which is a placeholder, not a real date; correct or empty that cell"
        )
    date_format = {"type": DATE, "order": order}
    return Attribute(column.name, instants, local_times, True, order, date_format)


def read_attribute(table: Table, name: str) -> Attribute:
    """Parse the column `name` with `parse_attribute`. Raise if all of its values are missing."""
    column = table.get_column(name)
    if column.values.null_count < len(column):
        attribute = parse_attribute(column)
        if np.isfinite(attribute.values).any():
            return attribute
    raise InputError(
        f"column {name} is empty; ", Option("attribute"), " needs a column of numbers or dates"
    )


def resolve_dates(table: Table, name: str) -> Table:
    """Return `table` with any dates of the attribute `name` parsed, in local time.

    A part of the table may not show whether 03/04/2024 has the day first.
    """
    attribute = read_attribute(table, name)
    if attribute.date_order is None:
        return table
    return table.replace_column(
        name, pa.chunked_array([convert_to_times(attribute.written_values)])
    )


def find_bin_starts(
    roles: np.ndarray, counts: np.ndarray, bin_count: int, has_named_sources: bool
) -> list[int]:
    """Return the index of each bin's first value, given each value's `roles` and row `counts`.

    The values are split into segments wherever the role changes, and each segment into
    equal-frequency bins. If roles change too often, only the edges of the sources split segments;
    if those are too many as well, and not from --sources, there is one segment.
    """
    segment_starts = find_run_starts(roles)
    if len(segment_starts) > DEFAULT_BIN_COUNT:
        segment_starts = find_run_starts(roles & SOURCE)
        if len(segment_starts) > DEFAULT_BIN_COUNT and not has_named_sources:
            segment_starts = np.zeros(1, int)
    target_row_count = counts[(roles & SOURCE) == 0].sum()
    starts: list[int] = []
    for start, end in pairwise([*segment_starts, len(counts)]):
        segment = counts[start:end]
        has_sources = (roles[start:end] & SOURCE).any()
        total_row_count = counts.sum() if has_sources else target_row_count
        segment_bin_count = max(1, round(bin_count * segment.sum() / total_row_count))
        mid_ranks = segment.cumsum() - segment / 2
        bin_indices = (segment_bin_count * mid_ranks / segment.sum()).astype(int)
        starts += (start + find_run_starts(bin_indices)).tolist()
    return starts


def find_run_starts(values: np.ndarray) -> np.ndarray:
    """Return the index at which each run of equal, non-negative `values` starts."""
    return np.flatnonzero(np.diff(values, prepend=-1))
