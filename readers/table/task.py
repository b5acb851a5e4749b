"""Build a task from a table that has a label column and an attribute column."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from .. import domains, download, image_tasks, vectors
from ..domains import DataConfig, Domain, Task, compute_fingerprint
from ..images import ImageRecord
from ..names import format_name_list
from . import encoding, manifest, reading
from .binning import PROBE, SCORED, SOURCE, Attribute, parse_attribute
from .column import BLANK_MARKERS
from .duplicates import hold_out_rows
from .labels import parse_labels
from .schema import SchemaBuilder, describe_schema
from .table import Table

COPIES_NOTE = "out of scoring, as they are copies of training rows"


@dataclass
class RowAssignment:
    """Each row's class, role and domain. The arrays have the shape (N,)."""

    classes: list[str]
    y: np.ndarray  # indices into `classes`, or -1 where the label is blank
    roles: np.ndarray  # bit masks of SOURCE, PROBE and SCORED
    domain_indices: np.ndarray  # indices into `attribute_by_domain`
    attribute_by_domain: dict[str, float]  # each domain's mean attribute value, by its name

    def find_rows(self, role: int) -> np.ndarray:
        """Return the indices of the rows that have any role in the bit mask `role`."""
        return np.flatnonzero(self.roles & role)


def load_task(config: DataConfig) -> Task:
    """Read the file `config.table`, and return its task with a checksum of the input files."""
    if not (config.table and config.label and config.attribute):
        raise ValueError("a table needs --table FILE, --label COLUMN and --attribute COLUMN")
    paths = [Path(name).expanduser() for name in (config.table, config.embeddings) if name]
    task = build_task(config, reading.read_table(paths[0], [config.label, config.attribute]))
    return replace(
        task, dataset_fingerprint=compute_fingerprint(*map(download.compute_checksum, paths))
    )


def build_task(config: DataConfig, table: Table) -> Task:
    """Return the task for `table`, with the columns and rows that `config` selects.

    Rows with a blank label are probes. Labelled rows are sources, except those outside
    `config.sources`, which are scored. The inputs are `config.embeddings` if it is set, the images
    if a column has image paths, and otherwise the feature columns.
    """
    label_name, attribute_name = resolve_column_names(table, [config.label, config.attribute])
    ignored_names = resolve_column_names(table, config.ignore)
    categorical_names = resolve_column_names(table, config.categorical)
    if label_name == attribute_name:
        raise ValueError(f"--label and --attribute are both {label_name}; expected two columns")
    if not len(table):
        raise ValueError(f"{table.name} has no rows below its header")
    excluded_names = {label_name, attribute_name, *ignored_names}
    feature_names = [
        name for name in table.column_names if name not in excluded_names and is_named(name)
    ]
    migrated_schema = config.schema if config.schema and config.schema.is_migrated else None
    notes: list[str] = []

    attribute = read_attribute(table, attribute_name, as_written=migrated_schema is None)
    has_attribute = np.isfinite(attribute.values)
    embeddings = read_embeddings(config.embeddings, table) if config.embeddings else None
    if not has_attribute.all():
        row_numbers = [str(number) for number in table.row_numbers[~has_attribute]]
        notes.append(
            f"left out the rows that have no {attribute_name}: {format_name_list(row_numbers)}"
        )
        table = table.select_rows(np.flatnonzero(has_attribute))
        embeddings = None if embeddings is None else embeddings[has_attribute]
        attribute = read_attribute(table, attribute_name, as_written=migrated_schema is None)

    label_column = table.get_column(label_name, BLANK_MARKERS)
    is_literal = label_name in categorical_names
    classes, y = parse_labels(label_column, attribute.values, is_literal, notes)
    rows = assign_rows(config, attribute, label_name, classes, y)
    summary = [domains.describe_classes(classes, np.bincount(y[y >= 0]).tolist())]

    if embeddings is not None:
        identifying_values = [] if migrated_schema else list(embeddings.numpy().T)
        apply_hold_out(rows, identifying_values, config.validate, notes)
        schema = migrated_schema or vectors.Columns(embeddings.shape[1], {})
        task = build_vector_task(embeddings, schema, rows)
    elif paths := manifest.find_image_paths(table, feature_names):
        apply_hold_out(rows, [], config.validate, notes)
        task = build_manifest_task(config, paths, rows)
    elif migrated_schema:
        apply_hold_out(rows, [], config.validate, notes)
        task = build_vector_task(
            encoding.encode_table(table, migrated_schema), migrated_schema, rows
        )
    else:
        builder = SchemaBuilder(
            table,
            feature_names,
            categorical_names,
            is_source=rows.roles == SOURCE,
            is_unlabelled=y < 0,
            domain_indices=rows.domain_indices,
        )
        builder.left_out |= dict.fromkeys(ignored_names, "--ignore")
        is_copy = apply_hold_out(rows, builder.get_identifying_values(), config.validate, notes)
        schema, raw = builder.build_schema(
            y,
            is_source=rows.roles == SOURCE,
            is_probe=(rows.roles & PROBE) > 0,
            is_copy=is_copy,
            stored_schema=config.schema,
        )
        del table, builder  # each uses as much memory as `raw`
        task = build_vector_task(torch.from_numpy(raw).T, schema, rows)
    if isinstance(task.input_spec, vectors.Columns):
        summary += describe_schema(task.input_spec)

    source_names = set() if config.validate else {domain.name for domain in task.sources}
    return replace(
        task,
        target_names=[
            domain.name for domain in task.test_domains if domain.name not in source_names
        ],
        attribute=attribute.name,
        is_dated=attribute.is_dated,
        is_ordered=True,
        notes=(*notes, *task.notes),
        summary=tuple(summary),
    )


def resolve_column_names(table: Table, names: Sequence[str | None] | None) -> list[str]:
    """Return `names` as the header of `table` spells them. Raise for a name that it lacks."""
    return [table.column_names[table.find_column(str(name))] for name in names or ()]


def is_named(name: str) -> bool:
    """Return False for the header of an index column, as pandas and R write it."""
    return bool(name) and not name.startswith(("Unnamed: ", "__index_level_"))


def read_attribute(table: Table, name: str, as_written: bool) -> Attribute:
    """Parse the column `name` with `parse_attribute`. Raise if all of its values are missing."""
    column = table.get_column(name)
    if column.values.null_count < len(column):
        attribute = parse_attribute(column, as_written)
        if np.isfinite(attribute.values).any():
            return attribute
    raise ValueError(f"column {name} is empty; --attribute needs a column of numbers or dates")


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
    config: DataConfig, attribute: Attribute, label_name: str, classes: list[str], y: np.ndarray
) -> RowAssignment:
    """Assign each row a role and a domain. Raise if the sources have fewer than two classes."""
    is_selected = attribute.select_rows(config.sources) if config.sources else y >= 0
    unselected_role = SCORED | PROBE if config.backtest else SCORED
    roles = np.select([y < 0, is_selected], [PROBE, SOURCE], unselected_role)
    source_classes = np.unique(y[roles == SOURCE])
    if len(source_classes) < 2:
        actual = f"one class, {classes[source_classes[0]]}" if len(source_classes) else "none"
        raise ValueError(
            f"the sources need two classes or more in column {label_name}, and have {actual}"
        )
    domain_indices, attribute_by_domain = attribute.assign_domains(
        roles, config.bins, has_named_sources=bool(config.sources)
    )
    if config.validate:
        roles &= ~SCORED
    return RowAssignment(classes, y, roles, domain_indices, attribute_by_domain)


def apply_hold_out(
    rows: RowAssignment, columns: list[np.ndarray], validate: bool, notes: list[str]
) -> np.ndarray:
    """Update `rows.roles` to score the held-out source rows, and no copy of a training row.

    Return the mask of those copies, and append their count to `notes`. See `hold_out_rows` for
    `columns` and `validate`.
    """
    rows.roles, is_copy = hold_out_rows(columns, rows.y, rows.roles, rows.domain_indices, validate)
    if copy_count := np.count_nonzero(rows.roles[is_copy] & SCORED):
        notes.append(f"left {copy_count:,} rows {COPIES_NOTE}")
    rows.roles[is_copy] &= ~SCORED
    return is_copy


def build_manifest_task(config: DataConfig, paths: list[str], rows: RowAssignment) -> Task:
    """Return the task whose inputs are the image files `paths`, one for each row."""
    domain_names = list(rows.attribute_by_domain)
    classes = [*rows.classes, None]  # a blank label has the index -1
    records = [
        ImageRecord(path, domain_names[domain_index], classes[label], path)
        for path, domain_index, label in zip(paths, rows.domain_indices, rows.y, strict=True)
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


def fit_scaler(raw: Tensor, schema: vectors.Columns, rows: RowAssignment) -> vectors.Scaler:
    """Return a quantile scaler for a table's columns, or a standard scaler for embeddings."""
    source_rows = torch.from_numpy(rows.find_rows(SOURCE))
    training_rows = torch.from_numpy(rows.find_rows(SOURCE | PROBE))
    if schema.width and not schema.columns:
        return vectors.fit_standard_scaler(raw[vectors.sample_rows(training_rows, schema.width)])
    return vectors.fit_quantile_scaler(raw, schema, source_rows, training_rows)


def build_vector_task(raw: Tensor, schema: vectors.Columns, rows: RowAssignment) -> Task:
    """Return the task whose inputs are the rows of `raw` (N, width), scaled."""
    scaler = fit_scaler(raw, schema, rows)
    if not scaler.output_count:
        raise ValueError("; ".join(["no column is left to learn from", *describe_schema(schema)]))

    y = rows.y
    known_classes = np.unique(y[rows.find_rows(SOURCE)])
    is_unknown = ~np.isin(y, known_classes) & (y >= 0)
    class_indices = np.searchsorted(known_classes, y)
    class_indices[is_unknown] = domains.encode_unknown_classes(y[is_unknown])
    labels = torch.from_numpy(class_indices)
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
            domain_labels = None if role == PROBE else labels[indices]
            role_domains.append(Domain(name, value, inputs, domain_labels))
        return role_domains

    def sample_raw_rows(mask: np.ndarray) -> Tensor:
        return vectors.sample_raw_rows(raw, torch.from_numpy(np.flatnonzero(mask)))

    unknown_indices = np.setdiff1d(y[rows.find_rows(SCORED)], known_classes)
    unknown_classes = [rows.classes[index] for index in unknown_indices]
    description = repr((rows.classes, schema, rows.attribute_by_domain))
    return Task(
        classes=tuple(rows.classes[index] for index in known_classes),
        sources=build_domains(SOURCE),
        probes=build_domains(PROBE),
        test_domains=build_domains(SCORED),
        target_names=[],
        input_spec=schema,
        attribute="",
        fingerprint=compute_fingerprint(description, *raw.T, y, rows.roles, rows.domain_indices),
        origin="user's",
        notes=image_tasks.describe_unknown_classes(unknown_classes),
        preprocessor=scaler,
        source_rows=sample_raw_rows(rows.roles == SOURCE) if schema.columns else None,
        rows_by_domain={
            name: sample_raw_rows(is_in_domain)
            for index, name in enumerate(rows.attribute_by_domain if schema.columns else ())
            if (is_in_domain := (rows.domain_indices == index) & (rows.roles > 0)).any()
        },
    )
