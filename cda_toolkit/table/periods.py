"""Divide a table's rows into periods to score: bins of the attribute, or calendar periods."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .binning import SCORED, Attribute, convert_to_times, read_attribute
from .table import Table

MAX_PERIOD_COUNT = 1000
WHOLE_INPUT = "all"  # the name of the one domain, if there is no attribute


@dataclass(frozen=True)
class Periods:
    """The domain of each of N samples."""

    indices: np.ndarray  # (N,): into `attribute_by_domain`; -1 if the attribute is missing
    attribute_by_domain: dict[str, float | None]
    attribute_name: str = "domain"
    is_dated: bool = False
    notes: tuple[str, ...] = ()

    def group_rows(self) -> dict[str, np.ndarray]:
        """Return the row indices of each domain that has any, by its name."""
        order = self.indices.argsort(kind="stable")
        starts = np.searchsorted(self.indices[order], range(len(self.attribute_by_domain)))
        groups = zip(self.attribute_by_domain, np.split(order, starts)[1:], strict=True)
        return {name: indices for name, indices in groups if len(indices)}

    def score_domains(self, score_rows: Callable[[np.ndarray], dict[str, Any]]) -> dict[str, Any]:
        """Return the "overall" and "domains" entries of a report. `score_rows` takes indices."""
        domains = [
            {"name": name, "attribute": self.attribute_by_domain[name], **score_rows(rows)}
            for name, rows in self.group_rows().items()
        ]
        return {"overall": score_rows(np.arange(len(self.indices))), "domains": domains}


def read_periods(table: Table, attribute_name: str | None, bins: int | str) -> Periods:
    """Bin the rows by their attribute. With no `attribute_name`, they are one domain.

    `bins` is the setting of that name, or a calendar period such as "M". A calendar period with no
    rows is listed too.
    """
    if not len(table):
        raise ValueError(f"{table.name} has no rows below its header")
    if not isinstance(bins, str) and bins not in range(MAX_PERIOD_COUNT + 1):
        raise ValueError(
            f"bins must be a whole number, from 0 to {MAX_PERIOD_COUNT}, or a calendar period such "
            f"as M; got {bins!r}"
        )
    if attribute_name is None and isinstance(bins, str):
        raise ValueError(f"the period {bins} needs an attribute of dates; {table.name} has none")
    if attribute_name is None:
        return Periods(np.zeros(len(table), int), {WHOLE_INPUT: None})

    attribute = read_attribute(table, attribute_name)
    is_present = np.isfinite(attribute.values)
    values, written_values = attribute.values[is_present], attribute.written_values[is_present]
    attribute = replace(attribute, values=values, written_values=written_values)
    indices = np.full(len(table), -1)
    if isinstance(bins, str):
        indices[is_present], means = assign_periods(attribute, bins)
    else:
        roles = np.full(len(values), SCORED)
        indices[is_present], means = attribute.assign_domains(roles, int(bins), False)
    note = f"{(~is_present).sum():,} rows have no {attribute.name}, and so no domain"
    notes = () if is_present.all() else (note,)
    return Periods(indices, {**means}, attribute.name, attribute.is_dated, notes)


def assign_periods(attribute: Attribute, frequency: str) -> tuple[np.ndarray, dict[str, float]]:
    """Return each row's period index (N,), and each period's midpoint by name, ascending.

    `frequency` is a period alias of pandas, such as "M", "Q" or "2W". Periods are in local time
    and consecutive, so some may have no rows.
    """
    import pandas as pd

    if not attribute.is_dated:
        raise ValueError(
            f"the period {frequency} needs dates, and column {attribute.name} has none; give a "
            "number of periods instead"
        )
    try:
        offset = pd.Period("2000", frequency).freq
    except ValueError as error:
        raise ValueError(
            f"{frequency!r} is not a calendar period; expected one such as D, W, 2W, M, Q or Y"
        ) from error
    unit_periods = pd.PeriodIndex(convert_to_times(attribute.written_values), freq=offset.base)
    first = unit_periods.min()
    indices = (unit_periods.asi8 - first.ordinal) // offset.n
    if indices.max() >= MAX_PERIOD_COUNT:
        raise ValueError(
            f"column {attribute.name} spans {indices.max() + 1:,} periods of {frequency}, and the "
            f"limit is {MAX_PERIOD_COUNT:,}; give a longer period"
        )
    midpoints = {}
    for index in range(indices.max() + 1):
        low, high = first + index * offset.n, first + (index + 1) * offset.n - 1
        seconds = (low.start_time.timestamp() + (high + 1).start_time.timestamp()) / 2
        midpoints[str(low) if low == high else f"{low}..{high}"] = seconds / 86400
    return indices, midpoints
