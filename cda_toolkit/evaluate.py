"""Scoring a fitted model on new labelled data, alone or against another model."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch

from . import migrations, report, storage
from .evaluation import drift, metrics
from .evaluation.targets import Record, Target, compare_decisions, get_target_type
from .model import Decisions, Inputs, TableModel
from .provenance import compute_fingerprint
from .table import Table, encoding
from .table.labels import LabelColumn
from .table.periods import Periods, read_periods

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

# The other model of a comparison. It takes our model's target, and samples as `read_inputs` does.
Comparator = Callable[[Target, Any], Decisions]

SELECTED_REASON = (
    "they were selected. Disagreements compare two models only together with the unlabelled rows"
)


@dataclass(frozen=True, repr=False)
class Report:
    """Scores along the attribute. `record` has all of them, as JSON values."""

    record: Record

    @classmethod
    def create(cls, input_name: str, periods: Periods, target: Target, entries: Record) -> Self:
        data = dict(attribute=periods.attribute_name, dated=periods.is_dated, target=target.name)
        return cls({"format": migrations.FORMAT, "input": input_name, "data": data, **entries})

    def plot(self) -> "Figure":
        from . import plots  # matplotlib is slow to import

        return plots.plot_report(self.record)

    def save(self, directory: str | Path) -> Path:
        """Write the JSON and a PNG beside it, named by their content; return the JSON's path."""
        from . import plots

        digest = compute_fingerprint(json.dumps(self.record))[:6]
        path = Path(directory, f"{Path(self.record['input']).stem[:100]}-{digest}.json")
        storage.save_json(path, self.record)
        storage.write_plot(path.with_suffix(".png"), plots.render_png(self.plot()))
        return path


class Evaluation(Report):
    """A model's scores and column drift on one input, and any comparison with another model."""

    def __repr__(self) -> str:
        record, target_type = self.record, get_target_type(self.record)
        lines = [f"note: {note}" for note in record["notes"]]
        if record["overall"]["count"]:
            lines += [f"{record['input']}, by {record['data']['attribute']}", ""]
            lines += [*report.format_metrics(record), "", target_type.legend]
        if against := record["against"]:
            headings = dict(name="domain", compared_count="compared", **report.DIFFERENCE_HEADINGS)
            if rows := [row for row in report.list_rows(record) if row["compared_count"]]:
                lines += ["", *report.format_table(target_type, (rows, headings))]
            _, sentence = report.describe_comparison(target_type, record["overall"], against)
            lines += ["", sentence, ""]
        return "\n".join([*lines, *report.describe_column_drift(record)])

    @property
    def metrics(self) -> "DataFrame":
        """A row for each domain and one named "overall", and a column for each metric."""
        return tabulate_metrics(self.record)

    @property
    def column_drift(self) -> "DataFrame":
        return tabulate_column_drift(self.record)


def evaluate_table(
    model: TableModel,
    rows: Table,
    label: str | None,
    attribute: str | None = None,
    bins: int | str = 0,
    against: Comparator | None = None,
) -> Evaluation:
    """Score the `rows`. With no `label`, only drift and disagreement are measured."""
    stored_attribute = model.config["attribute"]
    if attribute is None and stored_attribute is not None and rows.has_column(stored_attribute):
        attribute = stored_attribute
    periods = read_periods(rows, attribute, bins)
    blank = LabelColumn(np.full(len(rows), model.target.blank_label), np.zeros(len(rows), bool))
    labels = blank if label is None else model.target.read_labels(rows, label)
    inputs = model.read_inputs(rows, allows_blank_columns=True)
    other = against and against(model.target, rows)
    return evaluate_samples(model, inputs, labels, periods, Path(rows.name).name, other)


def evaluate_samples(
    model: TableModel,
    inputs: Inputs,
    label_column: LabelColumn,
    periods: Periods,
    input_name: str,
    other: Decisions | None,
) -> Evaluation:
    target, schema = model.target, model.input_spec
    labels, is_labelled, label_notes = label_column
    outputs = model.compute_outputs(inputs)
    own = model.describe_decisions(input_name, target.decide(outputs), inputs)
    is_compared, excluded = find_biased_labels(target, is_labelled, periods.indices, own, other)
    is_scored = is_labelled & ~np.any(list(excluded.values()), 0)

    def score_rows(indices: np.ndarray) -> Record:
        scored, compared = indices[is_scored[indices]], indices[is_compared[indices]]
        predictions = metrics.Predictions(outputs[scored], torch.from_numpy(labels[scored]))
        scores = target.score_domain(predictions)
        if other is not None:
            columns = own.values, other.values, labels, is_labelled
            scores |= compare_decisions(target, *(column[compared] for column in columns))
        return scores

    notes = [*label_notes, *periods.notes]
    for reason, mask in excluded.items():
        if count := mask.sum():
            notes += [f"{count:,} labelled rows are no fair sample, and are not scored: {reason}"]
    has_columns = isinstance(inputs.samples, torch.Tensor) and schema.columns
    reference, ranking = model.checkpoint["column_reference"], []
    if has_columns and reference is None:
        notes.append("an earlier release trained this run; train again to get column drift")
    elif has_columns:
        samples = {
            name: drift.sample_raw_rows(inputs.samples, torch.from_numpy(indices))
            for name, indices in periods.group_rows().items()
        }
        is_ignored = encoding.match_columns(schema, model.ignored_names)
        ignored_names = set(compress(schema.columns, is_ignored))
        ranking = drift.rank_columns(schema, reference, samples)
        ranking = [record for record in ranking if record["column"] not in ignored_names]
    entries = {"against": other and other.name, **periods.score_domains(score_rows)}
    entries |= {"column_drift": ranking, "notes": notes}
    return Evaluation.create(input_name, periods, target, entries)


def find_biased_labels(
    target: Target,
    is_labelled: np.ndarray,
    periods: np.ndarray,
    own: Decisions,
    other: Decisions | None,
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Return masks (N,): the population of the comparison, and the labels to exclude, by reason.

    Labels that are a sample of the disagreements are compared, with the unlabelled rows, but are
    not scored. `periods` (N,) has each row's period index, or -1.
    """
    is_late = is_labelled & (own.is_late | (other or own).is_late)
    is_usable = is_labelled & ~is_late
    is_selected = is_usable & (own.is_selected | (other or own).is_selected)
    # Once the rest of a period has labels too, the selection no longer biases it.
    complete_periods = np.setdiff1d(periods[is_usable & ~is_selected], periods[~is_labelled])
    is_selected &= ~np.isin(periods, complete_periods)
    excluded = {"a model trained on their labels": is_late}
    if other is not None:
        is_discordant = target.find_disagreements(own.values, other.values)
        is_sampled = is_selected if is_selected.any() else is_usable
        is_compared = is_sampled | ~is_labelled
        is_biased = is_discordant[is_sampled].all() and not is_discordant[is_compared].all()
        if is_biased or not is_usable.any():
            return is_compared, excluded | {"the two models disagree on all of them": is_sampled}
    return is_usable & ~is_selected, excluded | {SELECTED_REASON: is_selected}


def tabulate_metrics(record: Record) -> "DataFrame":
    """Return a row for each domain and one named "overall", and a column for each metric."""
    import pandas as pd

    rows = {row["name"]: row for row in report.list_rows(record)}
    names = [name for name in record["overall"] if name != "classes"]
    return pd.DataFrame.from_dict(rows, "index")[names].apply(pd.to_numeric)


def tabulate_column_drift(record: Record) -> "DataFrame":
    """Return a row for each column, with its statistic, its mean distance and each domain's."""
    import pandas as pd

    rows = {
        row["column"]: {key: row[key] for key in ("statistic", "distance")} | row["by_domain"]
        for row in record["column_drift"]
    }
    return pd.DataFrame.from_dict(rows, "index")


def wrap_model(model: TableModel, name: str, own_source: Any = None) -> Comparator:
    """Return `model` as a comparator. It reads any `own_source` in place of the given one."""

    def decide(target: Target, source: Any) -> Decisions:
        if model.target.name != target.name:
            raise ValueError(
                f"{name} predicts {model.target.name}, and this model predicts {target.name}"
            )
        source = source if own_source is None else own_source
        inputs = model.read_inputs(source, allows_blank_columns=True)
        predictions = model.target.decode(model.compute_outputs(inputs))
        return model.describe_decisions(name, target.encode(predictions), inputs)

    return decide


def wrap_estimator(estimator: Any, X: Any) -> Comparator:
    """Return a scikit-learn estimator as a comparator on the rows `X`."""
    name = type(estimator).__name__
    if not hasattr(estimator, "predict"):
        raise ValueError(f"against must be a fitted estimator with a predict method; got a {name}")
    # It may have been fitted without the attribute. LightGBM replaces the spaces in a name.
    columns = {str(column).replace(" ", "_"): column for column in getattr(X, "columns", [])}
    keys = [column.replace(" ", "_") for column in getattr(estimator, "feature_names_in_", [])]
    if keys and columns.keys() >= set(keys):
        X = X[[columns[key] for key in keys]]
    return lambda target, _: Decisions(name, target.encode(estimator.predict(X)))
