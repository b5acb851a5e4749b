"""Detect a column that is blank or stuck in the unlabelled rows: an outage, or a label leak."""

import numpy as np

from .binning import SOURCE, TrainingTable, find_runs

MIN_RUN_LENGTH = 10  # rows; a shorter run of equal values is no evidence
SIGNIFICANCE_LEVEL = 0.01
# Fractions of the unlabelled rows: the shortest outage, and one that counts as covering them all.
MIN_FRACTION, PERMANENT_FRACTION = 0.02, 0.9
MAX_SOURCE_FRACTION = 0.1  # a more usual value, such as zero rainfall, marks no temporary outage


class OutageDetector:
    """Compare the runs of equal values in the unlabelled rows with those in the source rows.

    Unless `keeps_columns`, a column with an outage is lost, so only a permanent outage counts.
    """

    def __init__(self, rows: TrainingTable, keeps_columns: bool) -> None:
        self.attribute_values = rows.attribute.values
        self.source_rows = rows.order[rows.roles[rows.order] == SOURCE]
        self.unlabelled_rows = rows.order[rows.labels.y[rows.order] < 0]
        min_fraction = MIN_FRACTION if keeps_columns else PERMANENT_FRACTION
        self.min_length = max(MIN_RUN_LENGTH, min_fraction * len(self.unlabelled_rows))

    def find_outage_row(self, values: np.ndarray) -> int | None:
        """Return the index of a row in an outage of the column `values` (N,), or None."""
        if len(self.unlabelled_rows) < MIN_RUN_LENGTH:
            return None
        unlabelled_values = values[self.unlabelled_rows]
        starts, lengths = find_runs(unlabelled_values)
        is_blank = np.isnan(unlabelled_values[starts])
        for candidate_lengths in lengths * ~is_blank, lengths * is_blank:
            index = candidate_lengths.argmax()
            run_rows = self.unlabelled_rows[starts[index] :][: candidate_lengths[index]]
            if len(run_rows) >= self.min_length and self.is_outage(values, run_rows):
                return int(run_rows[0])
        return None

    def is_outage(self, values: np.ndarray, run_rows: np.ndarray) -> bool:
        """Whether the source rows have no window like `run_rows`, whose `values` are equal."""
        value, source_values = values[run_rows[0]], values[self.source_rows]
        is_equal = np.isnan(source_values) if np.isnan(value) else source_values == value
        start_count = len(self.unlabelled_rows) - len(run_rows) + 1
        if start_count * is_equal.mean() ** len(run_rows) > SIGNIFICANCE_LEVEL:
            return False
        starts, lengths = find_runs(source_values)
        if len(run_rows) <= PERMANENT_FRACTION * len(self.unlabelled_rows):
            is_usual = is_equal.mean() > MAX_SOURCE_FRACTION
            source_lengths = lengths * is_equal[starts] if np.isnan(value) else lengths
            if is_usual or len(run_rows) <= 2 * source_lengths.max():
                return False
        if np.isnan(value):
            return True

        # The rows may differ in density, so the runs are compared along the attribute too.
        bounds = np.pad(self.attribute_values[self.source_rows], 1, "edge")
        widths = bounds[starts + lengths + 1] - bounds[starts]
        is_similar = (lengths >= MIN_RUN_LENGTH) & (
            widths > np.ptp(self.attribute_values[run_rows]) / 2
        )
        return len(run_rows) > lengths.max() and np.average(is_similar, weights=lengths) < 0.5
