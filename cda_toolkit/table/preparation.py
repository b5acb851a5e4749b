"""Build a `Dataset` from a table that has a label column and an attribute column."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import scaling
from ..dataset import Columns, Dataset, Groups
from ..evaluation.drift import sample_raw_rows
from ..messages import InputError, Option, format_name_list
from ..provenance import compute_fingerprint
from ..settings import LEARNER, TableSettings
from . import encoding
from .binning import PROBE, SCORED, SOURCE, Attribute, RowAssignment, read_attribute
from .duplicates import hash_late_rows, hold_out_rows
from .features import is_constant, parse_categories
from .labels import parse_labels
from .manifest import find_image_paths
from .outages import MIN_RUN_LENGTH, OutageDetector
from .reading import read_table
from .schema import IGNORED, describe_reasons, describe_schema, find_partial_use, infer_schema
from .table import Table
from .targets import ClassLabels, Labels, NumericLabels

ROW_NUMBER = "row number"  # the name of an attribute that is only the row order
COPIES_NOTE = "out of scoring, as they are copies of training rows"


@dataclass(frozen=True)
class TrainingTable:
    """The N rows of a table that have an attribute value, with their labels, roles and domains."""

    table: Table
    is_kept: np.ndarray  # which rows of the whole table these are
    feature_names: list[str]
    attribute: Attribute
    labels: Labels
    rows: RowAssignment
    notes: list[str]

    @property
    def is_row_order(self) -> bool:
        return self.attribute.name.rstrip("_") == ROW_NUMBER

    def hold_out(self, columns: list[np.ndarray], validate: bool) -> None:
        """Update the roles by `hold_out_rows`, and score no copy of a training row."""
        rows = self.rows
        rows.roles, is_copy = hold_out_rows(
            columns, rows.y, rows.roles, rows.domain_indices, validate
        )
        if copy_count := np.count_nonzero(rows.roles[is_copy] & SCORED):
            self.notes.append(f"left {copy_count:,} rows {COPIES_NOTE}")
        rows.roles[is_copy] &= ~SCORED

    def group_rows(self, indices: np.ndarray) -> Groups:
        """Divide the row `indices` by domain, leaving out a domain that has none."""
        names = self.rows.attribute_by_domain
        domain_indices = self.rows.domain_indices[indices]
        sizes = np.bincount(domain_indices, minlength=len(names)).tolist()
        groups = torch.from_numpy(indices[domain_indices.argsort(kind="stable")]).split(sizes)
        return {name: group for name, group in zip(names, groups, strict=True) if len(group)}

    def describe_attribute(self) -> dict[str, Any]:
        """Return the fields of `Metadata` that concern the attribute."""
        values = self.attribute.values
        column_format = {
            **self.attribute.format,
            "range": [float(values.min()), float(values.max())],
        }
        return {
            "attribute": self.attribute.name,
            "attribute_format": None if self.is_row_order else column_format,
            "is_dated": self.attribute.is_dated,
            "is_ordered": True,
        }


def read_training_table(settings: TableSettings) -> Table:
    if not (settings.table and settings.label and settings.attribute):
        raise ValueError("a table needs --table FILE, --label COLUMN and --attribute COLUMN")
    return read_table(Path(settings.table).expanduser(), [settings.label, settings.attribute])


def prepare_dataset(
    table: Table, settings: TableSettings, weights: np.ndarray | None = None
) -> Dataset:
    """Return the dataset that `settings.method` fits in memory. `weights` has one for each row."""
    training = assign_rows(table, settings)
    if find_image_paths(training.table, training.feature_names):
        raise ValueError(
            f"{table.name} has a column of image paths; train on images with the command line, "
            "without walk-forward validation"
        )
    if weights is not None and settings.method != LEARNER:
        remedy = Option("method", LEARNER)
        raise InputError(Option("method", settings.method), " takes no sample_weight; use ", remedy)
    dataset = build_dataset(training, settings, weights)
    return dataset.exclude_late_labels(trains_on_all=settings.method == LEARNER)


def assign_rows(table: Table, settings: TableSettings, is_resumed: bool = False) -> TrainingTable:
    """Parse the label and the attribute, and give each row a role and a domain.

    Rows with a blank label are probes. Labelled rows are sources, except those outside
    `settings.sources`, which are scored. If `is_resumed`, a stored run has accepted the labels.
    """
    label_name, attribute_name, *ignored_names = resolve_column_names(
        table, [settings.label, settings.attribute, *(settings.ignore or ())]
    )
    if label_name == attribute_name:
        both = Option("label"), " and ", Option("attribute")
        raise InputError(*both, f" are both {label_name}; expected two columns")
    if not len(table):
        raise ValueError(f"{table.name} has no rows below its header")
    excluded_names = {label_name, attribute_name, *ignored_names}
    feature_names = [name for name in table.column_names if name and name not in excluded_names]

    notes = []
    attribute = read_attribute(table, attribute_name)
    is_kept = np.isfinite(attribute.values)
    if not is_kept.all():
        row_numbers = format_name_list([str(number) for number in table.row_numbers[~is_kept]])
        notes.append(f"left out the rows that have no {attribute_name}: {row_numbers}")
        table = table.select_rows(np.flatnonzero(is_kept))
        attribute = read_attribute(table, attribute_name)

    labels = parse_target(table, settings, attribute.values, notes, is_resumed)
    y = labels.y
    is_selected = attribute.match_spans(settings.sources) if settings.sources else y >= 0
    unselected_role = SCORED | PROBE if settings.backtest else SCORED
    roles = np.select([y < 0, is_selected], [PROBE, SOURCE], unselected_role)
    labels.check_sources(roles == SOURCE)
    domains = attribute.assign_domains(roles, settings.bins, bool(settings.sources))
    if settings.validate:
        roles &= ~SCORED
    rows = RowAssignment(y, roles, *domains, attribute.values)
    return TrainingTable(table, is_kept, feature_names, attribute, labels, rows, notes)


def parse_target(
    table: Table,
    settings: TableSettings,
    attribute_values: np.ndarray,
    notes: list[str],
    is_resumed: bool = False,
) -> Labels:
    """Parse the column `settings.label` as classes or, with `settings.regression`, as numbers."""
    name, *categorical_names = resolve_column_names(
        table, [settings.label, *(settings.categorical or ())]
    )
    if settings.regression:
        return NumericLabels.parse(table, name)
    is_literal = name in categorical_names
    return ClassLabels(
        name, *parse_labels(table, name, attribute_values, is_literal, notes, is_resumed)
    )


def resolve_column_names(table: Table, names: Sequence[str | None] | None) -> list[str]:
    """Return `names` as the header of `table` spells them. Raise for a name that it lacks."""
    return [table.column_names[table.find_column(str(name))] for name in names or ()]


def build_dataset(
    training: TrainingTable,
    settings: TableSettings,
    weights: np.ndarray | None = None,
    stored_schema: Columns | None = None,
) -> Dataset:
    """Return the scaled feature columns, or else `settings.embeddings`, with a tenth held out.

    `weights` has a sample weight for each row of the whole table. A run that is repeated keeps its
    `stored_schema`.
    """
    rows, labels = training.rows, training.labels
    if settings.embeddings:
        raw = read_embeddings(settings.embeddings, training.table.name, len(training.is_kept))
        raw = raw if training.is_kept.all() else raw[training.is_kept]
        schema = Columns(raw.shape[1], {})
        training.hold_out(list(raw.numpy().T), settings.validate)
    else:
        schema, raw = encode_features(training, settings, stored_schema)
        training.hold_out(select_identifying(training, settings, schema, raw), settings.validate)
    scaler = fit_scaler(raw, schema, rows, labels)
    if not scaler.output_count:
        raise ValueError("; ".join(["no column is left to learn from", *describe_schema(schema)]))

    def sample_columns(mask: np.ndarray) -> Tensor:
        return sample_raw_rows(raw, torch.from_numpy(np.flatnonzero(mask)))

    sources, probes, scored = map(training.group_rows, rows.list_rows_by_role())
    encoded = labels.encode(rows.roles == SOURCE, (rows.roles & SCORED) > 0)
    description = repr((labels.identity, schema, rows.attribute_by_domain))
    partial_use = describe_reasons(find_partial_use(schema), "partly used")
    return Dataset(
        x=scaling.ScaledRows(raw, scaler),
        y=torch.tensor(encoded.labels),
        attribute_values=torch.tensor(rows.attribute_values),
        weights=None if weights is None else torch.tensor(weights[training.is_kept]),
        attribute_by_domain=rows.attribute_by_domain,
        sources=sources,
        probes=probes,
        scored=scored,
        target_names=[name for name in scored if settings.validate or name not in sources],
        classes=encoded.classes,
        label_format=encoded.label_format,
        input_spec=schema,
        preprocessor=scaler,
        **training.describe_attribute(),
        fingerprint=compute_fingerprint(
            description, *raw.T, rows.y, rows.roles, rows.domain_indices
        ),
        notes=(*training.notes, *partial_use, *encoded.notes),
        summary=(labels.describe(), *describe_schema(schema)),
        source_rows=sample_columns(rows.roles == SOURCE) if schema.columns else None,
        rows_by_domain={
            name: sample_columns(is_in_domain)
            for index, name in enumerate(rows.attribute_by_domain if schema.columns else ())
            if (is_in_domain := (rows.domain_indices == index) & (rows.roles > 0)).any()
        },
        late_row_hashes=hash_late_rows(raw.numpy(), rows),
    )


def encode_features(
    training: TrainingTable, settings: TableSettings, schema: Columns | None
) -> tuple[Columns, Tensor]:
    """Return `schema` if it fits the columns, or else a new one, and the raw rows (N, width)."""
    table, names = training.table, training.feature_names
    if schema and schema.columns.keys() <= set(names) <= {*schema.columns, *schema.left_out}:
        return schema, encoding.encode_table(table, schema)
    detector = OutageDetector(training.rows, keeps_columns=settings.method == LEARNER)
    categorical_names = resolve_column_names(table, settings.categorical)
    schema, raw = infer_schema(
        table, names, categorical_names, training.rows, detector, not training.is_row_order
    )
    schema.left_out.update(dict.fromkeys(resolve_column_names(table, settings.ignore), IGNORED))
    return schema, raw


def select_identifying(
    training: TrainingTable, settings: TableSettings, schema: Columns, raw: Tensor
) -> list[np.ndarray]:
    """Return the columns in which identical rows agree. A stored run's hold-out depends on them."""
    table, rows = training.table, training.rows
    columns = dict(zip(schema.columns, raw.T.numpy(), strict=True))
    for name, categories in schema.columns.items():
        if categories:
            ids = parse_categories(table.get_column(name)).values  # `raw` pools the rare values
            _, counts = np.unique(ids[rows.roles == SOURCE], return_counts=True, equal_nan=False)
            if (counts > 1).any():
                columns[name] = ids
    is_unlabelled = rows.y < 0
    is_checked = is_unlabelled.sum() >= MIN_RUN_LENGTH  # for a leak, in which copies may differ
    categorical_names = resolve_column_names(table, settings.categorical)
    return [
        values
        for name, values in columns.items()
        if name in categorical_names or not (is_checked and is_constant(values[is_unlabelled]))
    ] or list(columns.values())


def read_embeddings(path: str, table_name: str, row_count: int) -> Tensor:
    """Return the embeddings (`row_count`, width) of a table's rows."""
    embeddings = scaling.read_embeddings(Path(path).expanduser())
    if len(embeddings) != row_count:
        raise ValueError(
            f"{path} has {len(embeddings):,} rows, and {table_name} has {row_count:,}; expected "
            "one embedding for each row"
        )
    return embeddings


def fit_scaler(raw: Tensor, schema: Columns, rows: RowAssignment, labels: Labels) -> scaling.Scaler:
    """Return the scaler of a table's columns that suits `labels`, or that of embeddings."""
    source_rows = torch.from_numpy(rows.find_rows(SOURCE))
    training_rows = torch.from_numpy(rows.find_rows(SOURCE | PROBE))
    if schema.width and not schema.columns:
        return scaling.fit_standard_scaler(raw[scaling.sample_rows(training_rows, schema.width)])
    return scaling.fit_column_scaler(raw, schema, source_rows, training_rows, labels.compute_scores)
