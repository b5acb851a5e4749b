"""Scoring a finished run on new labelled data, without training."""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from . import data, images, table, vectors
from .comparators import Comparator
from .evaluation import column_drift, comparison, metrics
from .evaluation.targets import Target
from .predict import Classifier
from .run import migrations, report, storage
from .run.inputs import Inputs, is_table_file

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
        from .run import plots  # matplotlib is slow to import

        digest = data.compute_fingerprint(json.dumps(self.record))[:6]
        path = Path(directory, f"{Path(self.record['input']).stem[:100]}-{digest}.json")
        storage.save_json(path, self.record)
        storage.write_plot(path.with_suffix(".png"), plots.render_png(self.plot()))
        return path


class Evaluation(Report):
    """A model's scores and column drift on one input, and any comparison with another model."""

    def __repr__(self) -> str:
        return report.format_evaluation(self.record)

    @property
    def metrics(self) -> "DataFrame":
        """A row for each domain and one named "overall", and a column for each metric."""
        return report.tabulate_metrics(self.record)

    @property
    def column_drift(self) -> "DataFrame":
        return report.tabulate_column_drift(self.record)

    def plot(self) -> "Figure":
        from .run import plots

        return plots.plot_evaluation(self.record)


def evaluate_path(
    classifier: Classifier,
    path: Path,
    label: str | None = None,
    attribute: str | None = None,
    bins: int | str = 0,
    against: Comparator | None = None,
) -> Evaluation:
    """Score a table or an image directory. `label`, `attribute` and `bins` concern a table.

    `label` and `attribute` default to the run's, and the run's attribute may be absent.
    """
    if isinstance(classifier.input_spec, images.ImageSpec) and not is_table_file(path):
        paths, labels, periods = data.evaluation.read_directory_set(path, classifier.classes)
        other = against and against(classifier.target, Inputs(paths))
        return evaluate_samples(
            classifier, Inputs(paths), labels, periods, path.resolve().name, other
        )
    if not is_table_file(path):
        suffixes = ", ".join(table.reading.SUFFIXES)
        raise ValueError(f"--evaluate needs a table ({suffixes}) for this model; got {path}")
    label = label or classifier.config["label"]
    if label is None:
        raise ValueError(f"--evaluate {path} needs --label, as this run was not trained on a table")
    rows = classifier.reader.read_table(path, label)
    return evaluate_table(classifier, rows, label, attribute, bins, against)


def evaluate_table(
    classifier: Classifier,
    rows: table.Table,
    label: str | None,
    attribute: str | None = None,
    bins: int | str = 0,
    against: Comparator | None = None,
) -> Evaluation:
    """Score the `rows`. With no `label`, only drift and disagreement are measured."""
    stored_attribute = classifier.config["attribute"]
    if attribute is None and stored_attribute is not None and rows.has_column(stored_attribute):
        attribute = stored_attribute
    periods = data.evaluation.read_periods(rows, attribute, bins)
    if label is None:
        blank_labels = np.full(len(rows), classifier.target.blank_label)
        labels = data.evaluation.LabelColumn(blank_labels, np.zeros(len(rows), bool))
    else:
        labels = classifier.target.read_labels(rows, label)
    inputs = classifier.reader.read_inputs(rows, allows_blank_columns=True)
    other = against and against(classifier.target, rows)
    return evaluate_samples(classifier, inputs, labels, periods, Path(rows.name).name, other)


def evaluate_samples(
    classifier: Classifier,
    inputs: Inputs,
    label_column: data.evaluation.LabelColumn,
    periods: data.evaluation.Periods,
    input_name: str,
    other: comparison.Decisions | None,
) -> Evaluation:
    target = classifier.target
    labels, is_labelled, label_notes = label_column
    outputs = classifier.compute_outputs(inputs)
    own = classifier.describe_decisions(input_name, target.decide(outputs), inputs)
    design = comparison.find_design(target, is_labelled, periods.indices, own, other)

    def score_rows(indices: np.ndarray) -> dict[str, Any]:
        scored, compared = (
            indices[mask[indices]] for mask in (design.is_scored, design.is_compared)
        )
        predictions = metrics.Predictions(outputs[scored], torch.from_numpy(labels[scored]))
        scores = target.score_domain(predictions if len(scored) else None)
        if other is not None:
            columns = own.values, other.values, labels, is_labelled
            scores |= comparison.compare_decisions(target, *(c[compared] for c in columns))
        return scores

    indices_by_domain = periods.group_rows()
    notes = [*label_notes, *periods.notes, *design.notes]
    ranked_columns = []
    if isinstance(inputs.samples, Tensor) and classifier.input_spec.columns:
        if classifier.column_reference is None:
            notes.append("an earlier release trained this run; train again to get column drift")
        else:
            ranked_columns = rank_columns(classifier, inputs.samples, indices_by_domain)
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


def describe_input(name: str, periods: data.evaluation.Periods, target: Target) -> dict[str, Any]:
    """Return the entries that every `Report` starts with."""
    description = {
        "attribute": periods.attribute_name,
        "dated": periods.is_dated,
        "target": target.name,
    }
    return {"format": migrations.FORMAT, "input": name, "data": description}


def rank_columns(
    classifier: Classifier, raw: Tensor, indices_by_domain: dict[str, np.ndarray]
) -> list[dict[str, Any]]:
    """Rank the columns of the `raw` rows by their drift, leaving out the ignored ones."""
    schema = classifier.input_spec
    samples = {
        name: vectors.sample_raw_rows(raw, torch.from_numpy(i))
        for name, i in indices_by_domain.items()
    }
    records = column_drift.rank_columns(schema, classifier.column_reference, samples, samples)
    is_ignored = table.encoding.match_columns(schema, classifier.reader.ignored_names)
    ignored_names = {name for name, flag in zip(schema.columns, is_ignored, strict=True) if flag}
    return [record for record in records if record["column"] not in ignored_names]
