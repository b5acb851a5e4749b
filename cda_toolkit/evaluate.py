"""Scoring a fitted model on new labelled data, without training."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from . import migrations, report, storage
from .comparators import Comparator
from .evaluation import comparison, drift, metrics
from .evaluation.targets import Target, get_target_type
from .model import Inputs, TableModel
from .provenance import compute_fingerprint
from .table import Table, encoding
from .table.periods import Periods, read_periods
from .table.scoring import LabelColumn

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame


@dataclass(frozen=True, repr=False)
class Report(ABC):
    """Scores along the attribute. `record` has all of them, as JSON values."""

    record: dict[str, Any]

    @abstractmethod
    def plot(self) -> "Figure": ...

    def save(self, directory: str | Path) -> Path:
        """Write the JSON and a PNG beside it, named by their content; return the JSON's path."""
        from . import plots  # matplotlib is slow to import

        digest = compute_fingerprint(json.dumps(self.record))[:6]
        path = Path(directory, f"{Path(self.record['input']).stem[:100]}-{digest}.json")
        storage.save_json(path, self.record)
        storage.write_plot(path.with_suffix(".png"), plots.render_png(self.plot()))
        return path


class Evaluation(Report):
    """A model's scores and column drift on one input, and any comparison with another model."""

    def __repr__(self) -> str:
        record = self.record
        lines = [f"note: {note}" for note in record["notes"]]
        if record["overall"]["count"]:
            lines += [f"{record['input']}, by {record['data']['attribute']}", ""]
            lines += [*report.format_metrics(record), "", get_target_type(record).legend]
        if record["against"]:
            lines += ["", *format_comparison(record), ""]
        return "\n".join([*lines, *report.describe_column_drift(record)])

    @property
    def metrics(self) -> "DataFrame":
        """A row for each domain and one named "overall", and a column for each metric."""
        return tabulate_metrics(self.record)

    @property
    def column_drift(self) -> "DataFrame":
        return tabulate_column_drift(self.record)

    def plot(self) -> "Figure":
        from . import plots

        return plots.plot_evaluation(self.record)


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
    if label is None:
        blank_labels = np.full(len(rows), model.target.blank_label)
        labels = LabelColumn(blank_labels, np.zeros(len(rows), bool))
    else:
        labels = model.target.read_labels(rows, label)
    inputs = model.read_inputs(rows, allows_blank_columns=True)
    other = against and against(model.target, rows)
    return evaluate_samples(model, inputs, labels, periods, Path(rows.name).name, other)


def evaluate_samples(
    model: TableModel,
    inputs: Inputs,
    label_column: LabelColumn,
    periods: Periods,
    input_name: str,
    other: comparison.Decisions | None,
) -> Evaluation:
    target = model.target
    labels, is_labelled, label_notes = label_column
    outputs = model.compute_outputs(inputs)
    own = model.describe_decisions(input_name, target.decide(outputs), inputs)
    masks = comparison.find_scoring_masks(target, is_labelled, periods.indices, own, other)

    def score_rows(indices: np.ndarray) -> dict[str, Any]:
        scored, compared = (indices[mask[indices]] for mask in (masks.is_scored, masks.is_compared))
        predictions = metrics.Predictions(outputs[scored], torch.from_numpy(labels[scored]))
        scores = target.score_domain(predictions if len(scored) else None)
        if other is not None:
            columns = own.values, other.values, labels, is_labelled
            scores |= comparison.compare_decisions(target, *(c[compared] for c in columns))
        return scores

    indices_by_domain = periods.group_rows()
    notes = [*label_notes, *periods.notes, *masks.notes]
    ranked_columns = []
    if isinstance(inputs.samples, Tensor) and model.input_spec.columns:
        if model.checkpoint["column_reference"] is None:
            notes.append("an earlier release trained this run; train again to get column drift")
        else:
            ranked_columns = rank_columns(model, inputs.samples, indices_by_domain)
    attributes = periods.attribute_by_domain
    return Evaluation(
        {
            **describe_input(input_name, periods, target),
            "against": other and other.name,
            "overall": score_rows(np.arange(len(labels))),
            "domains": [
                {"name": name, "attribute": attributes[name], **score_rows(indices)}
                for name, indices in indices_by_domain.items()
            ],
            "column_drift": ranked_columns,
            "notes": notes,
        }
    )


def describe_input(name: str, periods: Periods, target: Target) -> dict[str, Any]:
    """Return the entries that every `Report` starts with."""
    description = {
        "attribute": periods.attribute_name,
        "dated": periods.is_dated,
        "target": target.name,
    }
    return {"format": migrations.FORMAT, "input": name, "data": description}


def rank_columns(
    model: TableModel, raw: Tensor, indices_by_domain: dict[str, np.ndarray]
) -> list[dict[str, Any]]:
    """Rank the columns of the `raw` rows by their drift, leaving out the ignored ones."""
    schema = model.input_spec
    samples = {
        name: drift.sample_raw_rows(raw, torch.from_numpy(i))
        for name, i in indices_by_domain.items()
    }
    records = drift.rank_columns(schema, model.checkpoint["column_reference"], samples, samples)
    is_ignored = encoding.match_columns(schema, model.ignored_names)
    ignored_names = {name for name, flag in zip(schema.columns, is_ignored, strict=True) if flag}
    return [record for record in records if record["column"] not in ignored_names]


def format_comparison(record: dict[str, Any]) -> list[str]:
    """Return a table of the differences from the model `record["against"]`, and the conclusion."""
    target_type = get_target_type(record)
    rows = [["domain", "compared", "difference", "95% interval"]]
    for domain in [*record["domains"], {**record["overall"], "name": "overall"}]:
        if domain["compared_count"]:
            difference = report.format_metric(target_type, domain, "difference")
            interval = report.format_interval(target_type, domain, "difference")
            rows.append([domain["name"], str(domain["compared_count"]), difference, interval])
    conclusion = report.describe_comparison(target_type, record["overall"], record["against"])
    return [*report.align_columns(rows), "", conclusion] if len(rows) > 1 else [conclusion]


def tabulate_metrics(record: dict[str, Any]) -> "DataFrame":
    """Return a row for each domain and one named "overall", and a column for each metric."""
    import pandas as pd

    rows = {domain["name"]: domain for domain in record["domains"]} | {"overall": record["overall"]}
    names = [name for name in record["overall"] if name != "classes"]
    return pd.DataFrame.from_dict(rows, "index")[names].apply(pd.to_numeric)


def tabulate_column_drift(record: dict[str, Any]) -> "DataFrame":
    """Return a row for each column, with its statistic, its mean distance and each domain's."""
    import pandas as pd

    rows = {
        column["column"]: {key: column[key] for key in ("statistic", "distance")}
        | column["by_domain"]
        for column in record["column_drift"]
    }
    return pd.DataFrame.from_dict(rows, "index")
