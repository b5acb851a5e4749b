"""Parse a table's attribute, select rows by it, and bin it into domains."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, product
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from ..dataset import Groups
from ..messages import InputError, Option
from . import dates, numbers
from .column import Column, ParsedColumn
from .labels import Labels
from .table import Table

# The bits of a row's role. With --backtest, a row can be both PROBE and SCORED.
SOURCE, PROBE, SCORED = 1, 2, 4
ROW_NUMBER = "row number"  # the name of an attribute that is only the row order
MAX_UNBINNED_VALUES = 24
DEFAULT_BIN_COUNT = 10


@dataclass(frozen=True)
class Attribute:
    """The parsed attribute column of N rows."""

    name: str
    values: np.ndarray  # (N,): they order the rows
    written_values: np.ndarray  # (N,): they select rows and name domains; a date is in local time
    format: dict[str, Any]  # see `ParsedColumn`

    @property
    def is_dated(self) -> bool:
        return self.format["type"] == dates.DATE

    def match_spans(self, spans: Sequence[str]) -> np.ndarray:
        """Return a mask of the rows in any of `spans`: a value, or a closed A..B, A.. or ..B."""
        values = self.written_values
        is_selected = np.zeros(len(values), bool)
        for span in spans:
            bounds = span.split("..")
            low = self.parse_bounds(bounds[0])[0] if bounds[0] else -math.inf
            high = self.parse_bounds(bounds[-1])[1] if bounds[-1] else math.inf
            is_in_span = (low <= values) & (values <= high)
            if not is_in_span.any():
                minimum, maximum = self.format_values(np.array([values.min(), values.max()]), 0)
                extent = f"column {self.name} ranges from {minimum} to {maximum}"
                raise InputError(Option("sources", span), f" matches no row; {extent}")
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
                day = dates.parse_dates(column, self.format["order"]).get_written_values()[0]
                text = str(pd.Timestamp(day, unit="D").date())
            period = pd.Period(text)
        except ValueError as error:
            example = "2024-01-31 or 2023..2024-06" if self.is_dated else "3 or 1..2.5"
            requirement = f" takes values like {example}, not {text}"
            raise InputError(Option("sources"), requirement) from error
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

        The domains are about `bin_count` equal-frequency bins, or one for each value if there are
        no more. 0 gives one for each of up to `MAX_UNBINNED_VALUES`, and else `DEFAULT_BIN_COUNT`.
        `roles` (N,) and `has_named_sources` are as in `find_bin_starts`.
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
            lows, highs = (self.format_values(name_values[i], precision) for i in (starts, ends))
            bounds = zip(lows, highs, strict=True)
            names = [low if low == high else f"{low}..{high}" for low, high in bounds]
            if len(set(names)) == len(names):
                break
        means = np.add.reduceat(values * counts, starts) / np.add.reduceat(counts, starts)
        means = means.clip(values[starts], values[ends])
        domain_indices = np.searchsorted(starts, indices, side="right") - 1
        return domain_indices, dict(zip(names, means.tolist(), strict=True))


def convert_to_times(days: np.ndarray) -> np.ndarray:
    """Return days since 1970 as datetime64, with a margin so that midnight stays in its day."""
    return (days * 86400e6).round().astype("datetime64[us]") + np.timedelta64(5, "us")


def parse_attribute(column: Column) -> ParsedColumn:
    """Parse `column` as numbers in any unit, durations or dates."""
    is_numeric = numbers.looks_numeric(column) and not dates.looks_like_dates(column)
    if is_numeric and not dates.has_dates_in_digits(column):
        values, number_format, _ = numbers.parse_numbers(column)
        # NumPy compares a float32 array with a bound in float32, so 0.3 selects the rows at 0.3.
        written = values.astype(np.float32) if pa.types.is_float32(column.values.type) else None
        return ParsedColumn(values, number_format | {"unit": None}, written)
    if dates.looks_like_durations(column):
        return dates.parse_durations(column)
    parsed = dates.parse_dates(column)
    reason = "which is a placeholder, not a real date; correct or empty that cell"
    column.check_cells(np.abs(parsed.values) > dates.MAX_DAYS, reason)
    return parsed


@dataclass(frozen=True)
class TrainingTable:
    """The N rows of a table that have an attribute value, with their labels, roles and domains."""

    table: Table
    is_kept: np.ndarray  # which rows of the whole table these are
    feature_names: list[str]
    attribute: Attribute
    labels: Labels
    roles: np.ndarray  # (N,): bit masks of SOURCE, PROBE and SCORED
    domain_indices: np.ndarray  # (N,): indices into `attribute_by_domain`
    attribute_by_domain: dict[str, float]  # each domain's mean attribute value, by its name
    notes: list[str]

    @property
    def has_attribute(self) -> bool:
        return self.attribute.name.rstrip("_") != ROW_NUMBER

    @cached_property
    def order(self) -> np.ndarray:
        """The row indices in the order of the attribute, with ties in a random order."""
        order = np.random.default_rng(0).permutation(len(self.roles))
        return order[self.attribute.values[order].argsort(kind="stable")]

    def find_rows(self, role: int) -> np.ndarray:
        """Return the indices of the rows that have any role in the bit mask `role`."""
        return np.flatnonzero(self.roles & role)

    def list_rows_by_role(self) -> list[np.ndarray]:
        return [self.find_rows(role) for role in (SOURCE, PROBE, SCORED)]

    def group_rows(self, role: int) -> Groups:
        """Divide `find_rows(role)` by domain, leaving out a domain that has none."""
        rows, names = self.find_rows(role), self.attribute_by_domain
        sizes = np.bincount(self.domain_indices[rows], minlength=len(names)).tolist()
        groups = torch.tensor(rows[self.domain_indices[rows].argsort(kind="stable")]).split(sizes)
        return {name: group for name, group in zip(names, groups, strict=True) if len(group)}

    def describe_attribute(self) -> dict[str, Any]:
        """Return the fields of `Metadata` that concern the attribute."""
        values = self.attribute.values
        value_range = [float(values.min()), float(values.max())]
        column_format = self.attribute.format | {"range": value_range}
        return {
            "attribute": self.attribute.name,
            "attribute_format": column_format if self.has_attribute else None,
            "is_dated": self.attribute.is_dated,
            "is_ordered": True,
        }


def read_attribute(table: Table, name: str) -> Attribute:
    """Parse the column `name` with `parse_attribute`. Raise if all of its values are missing."""
    column = table.get_column(name)
    if column.is_valid.any() and np.isfinite((parsed := parse_attribute(column)).values).any():
        return Attribute(column.name, parsed.values, parsed.get_written_values(), parsed.format)
    raise InputError(
        f"column {name} is empty; ", Option("attribute"), " needs a column of numbers or dates"
    )


def resolve_dates(table: Table, name: str) -> Table:
    """Return `table` with any dates of the attribute `name` parsed, in local time.

    A part of the table may not show whether 03/04/2024 has the day first.
    """
    attribute = read_attribute(table, name)
    if attribute.format.get("order") is None:
        return table
    times = convert_to_times(attribute.written_values)
    return table.replace_column(name, pa.chunked_array([times]))


def find_bin_starts(
    roles: np.ndarray, counts: np.ndarray, bin_count: int, has_named_sources: bool
) -> list[int]:
    """Return the index of each bin's first value, given each value's `roles` and row `counts`.

    The values are split into segments wherever the role changes, and each segment into
    equal-frequency bins. If roles change too often, only the edges of the sources split segments;
    if those are too many as well, and not from --sources, there is one segment.
    """
    segment_starts, _ = find_runs(roles)
    if len(segment_starts) > DEFAULT_BIN_COUNT:
        segment_starts, _ = find_runs(roles & SOURCE)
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
        starts += (start + find_runs(bin_indices)[0]).tolist()
    return starts


def find_runs(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start and the length of each run of equal `values`. NaN equals NaN."""
    is_blank = np.isnan(values)
    is_repeat = (values[1:] == values[:-1]) | (is_blank[1:] & is_blank[:-1])
    starts = np.flatnonzero(np.append(True, ~is_repeat))
    return starts, np.diff(starts, append=len(values))
