"""Decode the training and test images of a directory or a manifest table into a task."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from cda_toolkit.dataset import UNKNOWN, describe_unknown_classes
from cda_toolkit.messages import format_name_list

from .. import data, pretrained
from ..settings import Settings
from ..task import MEMORY_LIMIT, ImageSpec, Selection, Task
from .decoding import ImageFiles, ImageRecord, scan_images

if TYPE_CHECKING:
    from cda_toolkit.table.preparation import TrainingTable


def build_image_task(
    settings: Settings,
    source_names: list[str],
    train_images: list[ImageRecord],
    test_images: list[ImageRecord],
    attribute_by_domain: dict[str, float | None],
    match_by_name: bool = False,
) -> Task:
    """Build a task, and exclude from evaluation the test images that duplicate training images.

    Args:
        settings: gives the image format. With `backtest`, duplicates of probe images are evaluated.
        source_names: the names of the source domains, in order.
        train_images: the images of the sources and the probes.
        test_images: the labelled images to evaluate.
        attribute_by_domain: the attribute value, if any, of every domain, in domain order.
        match_by_name: also treat images with the same label and name as duplicates. Images with
            equal pixels always are.
    """
    records = train_images + test_images
    train_indices = range(len(train_images))
    source_indices = {
        index
        for index, record in enumerate(train_images)
        if record.label and record.domain in source_names
    }
    classes = sorted({str(records[index].label) for index in source_indices})
    class_indices = {name: index for index, name in enumerate(classes)}

    image_spec = get_image_spec(settings)
    fits_in_memory = len(records) * 3 * image_spec.size**2 <= MEMORY_LIMIT
    paths = [record.path for record in records]
    scan = scan_images(paths, image_spec, keep_pixels=fits_in_memory)
    files = ImageFiles(paths, scan.image_spec)

    def get_duplicate_keys(index: int) -> set[object]:
        """Return the keys of one image. Two images that share a key are duplicates."""
        keys: set[object] = {scan.pixel_digests[index]}
        if match_by_name:
            keys.add((records[index].label, records[index].name.casefold()))
        return keys

    def build_domain(name: str, indices: list[int]) -> data.Domain:
        members = [records[index] for index in indices]
        x = Selection(files, torch.tensor(indices)) if scan.images is None else scan.images[indices]
        labels = [class_indices.get(record.label or "", UNKNOWN) for record in members]
        y = torch.tensor(labels) if members[0].label else None
        return data.Domain(name, attribute_by_domain[name], x, y)

    def build_domains(indices: Iterable[int]) -> list[data.Domain]:
        groups = defaultdict(list)
        for index in indices:
            groups[records[index].domain].append(index)
        return [build_domain(name, groups[name]) for name in attribute_by_domain if name in groups]

    excluded_indices = source_indices if settings.backtest else train_indices
    excluded_keys = {key for index in excluded_indices for key in get_duplicate_keys(index)}
    test_indices = [
        index
        for index in range(len(train_images), len(records))
        if excluded_keys.isdisjoint(get_duplicate_keys(index))
    ]
    duplicate_counts = Counter(record.domain for record in test_images)
    duplicate_counts -= Counter(records[index].domain for index in test_indices)
    unknown_classes = sorted({str(records[index].label) for index in test_indices} - set(classes))

    sources = build_domains(sorted(source_indices))
    test_domains = build_domains(test_indices)
    return Task(
        classes=tuple(classes),
        sources=sorted(sources, key=lambda domain: source_names.index(domain.name)),
        probes=build_domains(index for index in train_indices if index not in source_indices),
        test_domains=test_domains,
        target_names=[domain.name for domain in test_domains if domain.name not in source_names],
        input_spec=scan.image_spec,
        attribute="domain",
        fingerprint=data.compute_fingerprint(scan.digest, *map(format_class_path, records)),
        notes=describe_duplicates(duplicate_counts) + describe_unknown_classes(unknown_classes),
    )


def get_image_spec(settings: Settings) -> ImageSpec:
    """Return the input format of the encoder. A run on a timm encoder keeps its stored crop."""
    if not settings.encoder.startswith("timm:"):
        return ImageSpec(3, settings.size)
    if settings.stored_input:
        return replace(ImageSpec(**settings.stored_input), white=None)
    return pretrained.get_image_spec(settings.encoder, settings.size)


def build_manifest_task(settings: Settings, training: "TrainingTable", paths: list[str]) -> Task:
    """Return the task of a table whose inputs are the image files `paths`, one for each row."""
    for name in "regression", "balanced":
        if getattr(settings, name):
            raise ValueError(f"--{name} needs feature columns or --embeddings; got image paths")
    training.hold_out([], settings.validate)
    rows = training.rows
    labels: Any = training.labels
    domain_names, classes = list(rows.attribute_by_domain), [*labels.classes, None]
    records = [
        ImageRecord(path, domain_names[domain_index], classes[label], path)
        for path, domain_index, label in zip(paths, rows.domain_indices, rows.y, strict=True)
    ]
    sources, probes, scored = (
        [records[index] for index in indices] for indices in rows.list_rows_by_role()
    )
    source_domains = {record.domain for record in sources}
    source_names = [name for name in domain_names if name in source_domains]
    task = build_image_task(
        settings,
        source_names,
        sources + remove_labels(probes),
        scored,
        {**rows.attribute_by_domain},
    )
    return replace(
        task,
        target_names=[d.name for d in task.test_domains]
        if settings.validate
        else task.target_names,
        **training.describe_attribute(),
        notes=(*training.notes, *task.notes),
        summary=(labels.describe(),),
    )


def remove_labels(records: list[ImageRecord]) -> list[ImageRecord]:
    """Return copies of `records` with `label` set to None."""
    return [record._replace(label=None) for record in records]


def format_class_path(record: ImageRecord) -> str:
    """Return "<domain>/<label>/". It is hashed into stored fingerprints, so it must not change."""
    return f"{record.domain}/{record.label}/"


def describe_duplicates(count_by_domain: Counter[str]) -> tuple[str, ...]:
    """Return an entry for `Task.notes` on the excluded test images, if there are any."""
    if not count_by_domain:
        return ()
    total = count_by_domain.total()
    counts = format_name_list([f"{count} in {name}" for name, count in count_by_domain.items()])
    return (f"excluded {total} duplicates of training images from evaluation: {counts}",)
