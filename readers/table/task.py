"""Build a task from a table that has a label column and an attribute column."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from .. import domains, download, image_tasks, vectors
from ..domains import DataConfig, Domain, Task, compute_fingerprint
from ..images import ImageRecord
from ..names import format_name_list
from . import encoding, manifest, reading
from .binning import (
    PROBE,
    SCORED,
    SOURCE,
    Attribute,
    RowAssignment,
    convert_to_times,
    parse_attribute,
)
from .duplicates import hash_late_rows, hold_out_rows
from .features import is_constant, parse_categories
from .labels import parse_labels
from .outages import MIN_RUN_LENGTH, OutageDetector
from .schema import (
    IGNORED,
    NO_REPEATS,
    describe_reasons,
    describe_schema,
    find_partial_use,
    infer_schema,
)
from .table import Table
from .targets import ClassLabels, Labels, NumericLabels

ROW_NUMBER = "row number"  # the name of an attribute that is only the row order
COPIES_NOTE = "out of scoring, as they are copies of training rows"


def read_training_table(config: DataConfig) -> Table:
    if not (config.table and config.label and config.attribute):
        raise ValueError("a table needs --table FILE, --label COLUMN and --attribute COLUMN")
    return reading.read_table(Path(config.table).expanduser(), [config.label, config.attribute])


def load_task(config: DataConfig) -> Task:
    """Read the file `config.table`, and return its task with a checksum of the input files."""
    paths = [Path(name).expanduser() for name in (config.table, config.embeddings) if name]
    task = build_task(config, read_training_table(config))
    return replace(
        task, dataset_fingerprint=compute_fingerprint(*map(download.compute_checksum, paths))
    )


def build_task(config: DataConfig, table: Table, weights: np.ndarray | None = None) -> Task:
    """Return the task for `table`, with the columns and rows that `config` selects.

    Rows with a blank label are probes. Labelled rows are sources, except those outside
    `config.sources`, which are scored. The inputs are `config.embeddings` if it is set, the images
    if a column has image paths, and otherwise the feature columns. `weights` (N,) are the rows'
    sample weights.
    """
    label_name, attribute_name = resolve_column_names(table, [config.label, config.attribute])
    ignored_names = resolve_column_names(table, config.ignore)
    categorical_names = resolve_column_names(table, config.categorical)
    if label_name == attribute_name:
        raise ValueError(f"--label and --attribute are both {label_name}; expected two columns")
    if not len(table):
        raise ValueError(f"{table.name} has no rows below its header")
    excluded_names = {label_name, attribute_name, *ignored_names}
    feature_names = [name for name in table.column_names if name and name not in excluded_names]
    is_row_order = attribute_name.rstrip("_") == ROW_NUMBER
    schema = config.schema
    is_migrated = bool(schema and schema.is_migrated)
    notes: list[str] = []

    attribute = read_attribute(table, attribute_name, as_written=not is_migrated)
    has_attribute = np.isfinite(attribute.values)
    embeddings = read_embeddings(config.embeddings, table) if config.embeddings else None
    if not has_attribute.all():
        row_numbers = [str(number) for number in table.row_numbers[~has_attribute]]
        notes.append(
            f"left out the rows that have no {attribute_name}: {format_name_list(row_numbers)}"
        )
        table = table.select_rows(np.flatnonzero(has_attribute))
        embeddings = None if embeddings is None else embeddings[has_attribute]
        weights = None if weights is None else weights[has_attribute]
        attribute = read_attribute(table, attribute_name, as_written=not is_migrated)

    labels = parse_target(config, table, attribute.values, notes)
    rows = assign_rows(config, attribute, labels, weights)
    summary = [labels.describe()]

    if embeddings is not None:
        apply_hold_out(
            rows, [] if is_migrated else list(embeddings.numpy().T), config.validate, notes
        )
        task = build_vector_task(embeddings, vectors.Columns(embeddings.shape[1], {}), rows, labels)
    elif paths := manifest.find_image_paths(table, feature_names):
        apply_hold_out(rows, [], config.validate, notes)
        task = build_manifest_task(config, paths, rows, labels)
    else:
        if schema and (is_migrated or has_same_columns(schema, feature_names)):
            raw = encoding.encode_table(table, schema)
        else:
            detector = OutageDetector(rows, config.uses_tabular_learner)
            schema, raw = infer_schema(
                table, feature_names, categorical_names, rows, detector, not is_row_order
            )
            schema.left_out.update(dict.fromkeys(ignored_names, IGNORED))
        identifying = [] if is_migrated else select_identifying(config, table, schema, raw, rows)
        apply_hold_out(rows, identifying, config.validate, notes)
        del table  # it uses as much memory as `raw`
        task = build_vector_task(raw, schema, rows, labels)
        summary += describe_schema(schema)
        notes += describe_reasons(find_partial_use(schema), "partly used")

    value_range = [float(attribute.values.min()), float(attribute.values.max())]
    attribute_format = {**attribute.format, "range": value_range}
    source_names = set() if config.validate else {domain.name for domain in task.sources}
    return replace(
        task,
        target_names=[
            domain.name for domain in task.test_domains if domain.name not in source_names
        ],
        attribute=attribute.name,
        is_dated=attribute.is_dated,
        attribute_format=None if is_row_order else attribute_format,
        is_ordered=True,
        notes=(*notes, *task.notes),
        summary=tuple(summary),
    )


def parse_target(
    config: DataConfig, table: Table, attribute_values: np.ndarray, notes: list[str]
) -> Labels:
    """Parse the column `config.label` as classes or, with `config.regression`, as numbers."""
    name, *categorical_names = resolve_column_names(
        table, [config.label, *(config.categorical or ())]
    )
    if config.regression:
        return NumericLabels.parse(table, name)
    is_literal, is_resumed = name in categorical_names, bool(config.schema)
    return ClassLabels(
        name, *parse_labels(table, name, attribute_values, is_literal, notes, is_resumed)
    )


def resolve_column_names(table: Table, names: Sequence[str | None] | None) -> list[str]:
    """Return `names` as the header of `table` spells them. Raise for a name that it lacks."""
    return [table.column_names[table.find_column(str(name))] for name in names or ()]


def has_same_columns(schema: vectors.Columns, feature_names: list[str]) -> bool:
    """Whether `schema` was inferred from `feature_names`. Format 5 omits the unnamed columns."""
    new_names = set(feature_names) - schema.columns.keys() - schema.left_out.keys()
    has_new_names = any(not name.startswith(("Unnamed: ", "__index_level_")) for name in new_names)
    return schema.columns.keys() <= set(feature_names) and not has_new_names


def select_identifying(
    config: DataConfig, table: Table, schema: vectors.Columns, raw: Tensor, rows: RowAssignment
) -> list[np.ndarray]:
    """Return the columns in which identical rows agree. A stored run's hold-out depends on them."""
    columns = dict(zip(schema.columns, raw.T.numpy(), strict=True))
    for name in table.column_names:
        # Up to format 5, a column was also left out if the hold-out took its only repeats.
        lost_repeats = schema is config.schema and schema.left_out.get(name) == NO_REPEATS
        if schema.columns.get(name) or lost_repeats:
            ids = parse_categories(table.get_column(name)).values  # `raw` pools the rare values
            if (
                np.unique(ids[rows.roles == SOURCE], return_counts=True, equal_nan=False)[1] > 1
            ).any():
                columns[name] = ids
    is_unlabelled = rows.y < 0
    is_checked = is_unlabelled.sum() >= MIN_RUN_LENGTH  # for a leak, in which copies may differ
    categorical_names = resolve_column_names(table, config.categorical)
    return [
        values
        for name, values in columns.items()
        if name in categorical_names or not (is_checked and is_constant(values[is_unlabelled]))
    ] or list(columns.values())


def read_attribute(table: Table, name: str, as_written: bool) -> Attribute:
    """Parse the column `name` with `parse_attribute`. Raise if all of its values are missing."""
    column = table.get_column(name)
    if column.values.null_count < len(column):
        attribute = parse_attribute(column, as_written)
        if np.isfinite(attribute.values).any():
            return attribute
    raise ValueError(f"column {name} is empty; --attribute needs a column of numbers or dates")


def resolve_dates(table: Table, name: str) -> Table:
    """Return `table` with any dates of the attribute `name` parsed, in local time.

    A part of the table may not show whether 03/04/2024 has the day first.
    """
    attribute = read_attribute(table, name, as_written=True)
    if attribute.date_order is None:
        return table
    return table.replace_column(
        name, pa.chunked_array([convert_to_times(attribute.written_values)])
    )


def read_embeddings(path: str, table: Table) -> Tensor:
    """Return the embeddings (N, width) at `path`. Raise unless `table` also has N rows."""
    embeddings = vectors.read_embeddings(Path(path).expanduser())
    if len(embeddings) != len(table):
        raise ValueError(
            f"--embeddings {path} has {len(embeddings):,} rows, and {table.name} has "
            f"{len(table):,}; expected one embedding for each row"
        )
    return embeddings


def assign_rows(
    config: DataConfig, attribute: Attribute, labels: Labels, weights: np.ndarray | None
) -> RowAssignment:
    """Assign each row a role and a domain. Raise if the sources have fewer than two labels."""
    y = labels.y
    is_selected = attribute.select_rows(config.sources) if config.sources else y >= 0
    unselected_role = SCORED | PROBE if config.backtest else SCORED
    roles = np.select([y < 0, is_selected], [PROBE, SOURCE], unselected_role)
    labels.check_sources(roles == SOURCE)
    domain_indices, attribute_by_domain = attribute.assign_domains(
        roles, config.bins, has_named_sources=bool(config.sources)
    )
    if config.validate:
        roles &= ~SCORED
    return RowAssignment(y, roles, domain_indices, attribute_by_domain, attribute.values, weights)


def apply_hold_out(
    rows: RowAssignment, columns: list[np.ndarray], validate: bool, notes: list[str]
) -> None:
    """Update `rows.roles` by `hold_out_rows`, to score no copy of a training row, with a note."""
    rows.roles, is_copy = hold_out_rows(columns, rows.y, rows.roles, rows.domain_indices, validate)
    if copy_count := np.count_nonzero(rows.roles[is_copy] & SCORED):
        notes.append(f"left {copy_count:,} rows {COPIES_NOTE}")
    rows.roles[is_copy] &= ~SCORED


def build_manifest_task(
    config: DataConfig, paths: list[str], rows: RowAssignment, labels: Labels
) -> Task:
    """Return the task whose inputs are the image files `paths`, one for each row."""
    domain_names = list(rows.attribute_by_domain)
    classes = labels.list_image_classes()
    records = [
        ImageRecord(path, domain_names[domain_index], label, path)
        for path, domain_index, label in zip(paths, rows.domain_indices, classes, strict=True)
    ]
    sources = [records[index] for index in rows.find_rows(SOURCE)]
    probes = [records[index] for index in rows.find_rows(PROBE)]
    test_records = [records[index] for index in rows.find_rows(SCORED)]
    source_domains = {record.domain for record in sources}
    source_names = [name for name in domain_names if name in source_domains]
    training_records = sources + image_tasks.remove_labels(probes)
    return image_tasks.build_image_task(
        config, source_names, training_records, test_records, {**rows.attribute_by_domain}
    )


def fit_scaler(
    raw: Tensor, schema: vectors.Columns, rows: RowAssignment, labels: Labels
) -> vectors.Scaler:
    """Return the scaler of a table's columns that suits `labels`, or that of embeddings."""
    source_rows = torch.from_numpy(rows.find_rows(SOURCE))
    training_rows = torch.from_numpy(rows.find_rows(SOURCE | PROBE))
    if schema.width and not schema.columns:
        return vectors.fit_standard_scaler(raw[vectors.sample_rows(training_rows, schema.width)])
    return vectors.fit_column_scaler(raw, schema, source_rows, training_rows, labels.compute_scores)


def build_vector_task(
    raw: Tensor, schema: vectors.Columns, rows: RowAssignment, labels: Labels
) -> Task:
    """Return the task whose inputs are the rows of `raw` (N, width), scaled."""
    scaler = fit_scaler(raw, schema, rows, labels)
    if not scaler.output_count:
        raise ValueError("; ".join(["no column is left to learn from", *describe_schema(schema)]))

    encoded = labels.encode(rows.roles == SOURCE, (rows.roles & SCORED) > 0)
    y, values = torch.tensor(encoded.labels), torch.tensor(rows.attribute_values)
    fits_in_memory = 4 * len(raw) * scaler.output_count <= domains.MEMORY_LIMIT

    def build_domains(role: int) -> list[Domain]:
        role_rows = rows.find_rows(role)
        domain_indices = rows.domain_indices[role_rows]
        sorted_rows = torch.from_numpy(role_rows[domain_indices.argsort(kind="stable")])
        sizes = np.bincount(domain_indices, minlength=len(rows.attribute_by_domain))
        role_domains = []
        for (name, value), indices in zip(
            rows.attribute_by_domain.items(), sorted_rows.split(sizes.tolist()), strict=True
        ):
            if not len(indices):
                continue
            inputs = (
                vectors.ScaledRows(raw, scaler)[indices]
                if fits_in_memory
                else vectors.ScaledRows(raw[indices], scaler)
            )
            domain_labels = None if role == PROBE else y[indices]
            weights = None if rows.weights is None else torch.tensor(rows.weights[indices.numpy()])
            role_domains.append(
                Domain(name, value, inputs, domain_labels, values[indices], weights)
            )
        return role_domains

    def sample_raw_rows(mask: np.ndarray) -> Tensor:
        return vectors.sample_raw_rows(raw, torch.from_numpy(np.flatnonzero(mask)))

    description = repr((labels.identity, schema, rows.attribute_by_domain))
    return Task(
        classes=encoded.classes,
        label_format=encoded.label_format,
        sources=build_domains(SOURCE),
        probes=build_domains(PROBE),
        test_domains=build_domains(SCORED),
        target_names=[],
        input_spec=schema,
        attribute="",
        fingerprint=compute_fingerprint(
            description, *raw.T, rows.y, rows.roles, rows.domain_indices
        ),
        origin="user's",
        notes=encoded.notes,
        preprocessor=scaler,
        source_rows=sample_raw_rows(rows.roles == SOURCE) if schema.columns else None,
        late_row_hashes=hash_late_rows(raw.numpy(), rows),
        rows_by_domain={
            name: sample_raw_rows(is_in_domain)
            for index, name in enumerate(rows.attribute_by_domain if schema.columns else ())
            if (is_in_domain := (rows.domain_indices == index) & (rows.roles > 0)).any()
        },
    )
