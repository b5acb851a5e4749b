"""Build a `Dataset` from a table that has a label column and an attribute column."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .. import scaling
from ..dataset import Columns, Dataset
from ..evaluation.drift import sample_raw_rows
from ..messages import InputError, Option, format_name_list
from ..provenance import compute_fingerprint
from ..settings import LEARNER, TableSettings
from . import encoding
from .binning import PROBE, SCORED, SOURCE, TrainingTable, read_attribute
from .duplicates import hash_late_rows, hold_out_rows, select_identifying
from .labels import parse_target
from .manifest import find_image_paths
from .reading import read_table
from .schema import describe_reasons, describe_schema, find_partial_use, infer_schema
from .table import Table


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
    label_name, attribute_name = table.resolve_names([settings.label, settings.attribute])
    excluded_names = {"", label_name, attribute_name, *table.resolve_names(settings.ignore)}
    if label_name == attribute_name:
        both = Option("label"), " and ", Option("attribute")
        raise InputError(*both, f" are both {label_name}; expected two columns")
    if not len(table):
        raise ValueError(f"{table.name} has no rows below its header")
    feature_names = [name for name in table.column_names if name not in excluded_names]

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
    return TrainingTable(table, is_kept, feature_names, attribute, labels, roles, *domains, notes)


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
    table, roles, labels = training.table, training.roles, training.labels
    names, schema = training.feature_names, stored_schema
    if settings.embeddings:
        raw = read_embeddings(settings.embeddings, table.name, len(training.is_kept))
        raw = raw if training.is_kept.all() else raw[training.is_kept]
        schema = Columns(raw.shape[1], {})
    elif schema and schema.columns.keys() <= set(names) <= {*schema.columns, *schema.left_out}:
        raw = encoding.encode_table(table, schema)
    else:
        schema, raw = infer_schema(training, settings)
    hold_out_rows(select_identifying(training, settings, schema, raw), training, settings.validate)

    source_rows = torch.from_numpy(training.find_rows(SOURCE))
    training_rows = torch.from_numpy(training.find_rows(SOURCE | PROBE))
    if settings.embeddings:
        scaler = scaling.fit_standard_scaler(raw[scaling.sample_rows(training_rows, schema.width)])
    else:
        score = scaling.compute_normal_scores if labels.classes else scaling.compute_standard_scores
        scaler = scaling.fit_column_scaler(raw, schema, source_rows, training_rows, score)
    schema_lines = describe_schema(schema)
    if not scaler.output_count:
        raise ValueError("; ".join(["no column is left to learn from", *schema_lines]))

    sources, probes, scored = map(training.group_rows, (SOURCE, PROBE, SCORED))
    domains = training.group_rows(SOURCE | PROBE | SCORED) if schema.columns else {}
    y, classes, label_format, notes = labels.encode(roles == SOURCE, (roles & SCORED) > 0)
    label_identity = labels.classes or compute_fingerprint(labels.values)
    description = repr((label_identity, schema, training.attribute_by_domain))
    partial_use = describe_reasons(find_partial_use(schema), "partly used")
    return Dataset(
        x=scaling.ScaledRows(raw, scaler),
        y=torch.tensor(y),
        attribute_values=torch.tensor(training.attribute.values),
        weights=None if weights is None else torch.tensor(weights[training.is_kept]),
        attribute_by_domain=training.attribute_by_domain,
        sources=sources,
        probes=probes,
        scored=scored,
        target_names=[name for name in scored if settings.validate or name not in sources],
        classes=classes,
        label_format=label_format,
        input_spec=schema,
        preprocessor=scaler,
        **training.describe_attribute(),
        fingerprint=compute_fingerprint(
            description, *raw.T, labels.y, roles, training.domain_indices
        ),
        notes=(*training.notes, *partial_use, *notes),
        summary=(labels.describe(), *schema_lines),
        source_rows=sample_raw_rows(raw, source_rows) if schema.columns else None,
        rows_by_domain={name: sample_raw_rows(raw, group) for name, group in domains.items()},
        late_row_hashes=hash_late_rows(raw.numpy(), training),
    )


def read_embeddings(path: str, table_name: str, row_count: int) -> Tensor:
    """Return the embeddings (`row_count`, width) of a table's rows."""
    embeddings = scaling.read_embeddings(Path(path).expanduser())
    if len(embeddings) != row_count:
        raise ValueError(
            f"{path} has {len(embeddings):,} rows, and {table_name} has {row_count:,}; expected "
            "one embedding for each row"
        )
    return embeddings
