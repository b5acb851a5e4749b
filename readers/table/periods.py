"""Bin an attribute of dates into calendar periods."""

import numpy as np

from .binning import Attribute, convert_to_times

MAX_PERIOD_COUNT = 1000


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
    unit_periods = pd.DatetimeIndex(convert_to_times(attribute.written_values)).to_period(
        offset.base
    )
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
