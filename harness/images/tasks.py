"""Partition image files into training and test images, and decode them into a task."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import compress, groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from cda_toolkit import dataset
from cda_toolkit.messages import format_name_list

from .. import data
from ..settings import Settings
from ..task import ImageSpec, Selection, Task
from .backbones import get_pretrained_config
from .decoding import scan_images

if TYPE_CHECKING:
    from cda_toolkit.table.binning import TrainingTable


class ImageRecord(NamedTuple):
    """An image file, with its domain and class."""

    path: str
    domain: str
    label: str | None  # the class name; None if the image is unlabelled
    name: str  # no extension; the views of one image in several domains share `label` and `name`
    attribute: float | None = None  # of the domain


Records = list[ImageRecord]
# The names of the sources, the images of the sources and the probes, and the test images.
Partition = tuple[list[str], Records, Records]


def build_task(
    settings: Settings, records: Records, has_views: bool = False, checks_classes: bool = True
) -> Task:
    """Partition `records` by `settings.sources`, or else by `settings.split`, and decode them.

    With `has_views` or a split, images with the same label and name are views of one image.
    """
    has_views |= settings.has_split
    partition_records = partition_by_split if settings.has_split else partition_by_sources
    source_names, train_images, test_images = partition_records(settings, records)
    source_images = [record for record in train_images if record.domain in source_names]
    for name in source_names:
        if not any(record.domain == name for record in source_images):
            raise ValueError(f"source {name} has too few images to hold some out; use --sources")
    if checks_classes:
        check_class_overlap(source_images, test_images, settings.has_split)

    if settings.sources and settings.backtest:
        train_images += [record._replace(label=None) for record in test_images]
    if settings.sources and settings.validate:
        test_images = select_validation_images(source_images)
        train_images = sorted(set(train_images) - set(test_images), key=lambda record: record.path)
    return decode_partition(settings, (source_names, train_images, test_images), has_views)


def build_manifest_task(settings: Settings, training: "TrainingTable", paths: list[str]) -> Task:
    """Return the task of a table whose inputs are the image files `paths`, one for each row."""
    for name in "regression", "balanced":
        if getattr(settings, name):
            raise ValueError(f"--{name} needs feature columns or --embeddings; got image paths")
    labels = training.labels
    domains, classes = list(training.attribute_by_domain.items()), [*labels.classes, None]
    records = [
        ImageRecord(path, domains[index][0], classes[label], path, domains[index][1])
        for path, index, label in zip(paths, training.domain_indices, labels.y, strict=True)
    ]
    sources, probes, scored = ([records[i] for i in rows] for rows in training.list_rows_by_role())
    train_images = sources + [record._replace(label=None) for record in probes]
    task = decode_partition(settings, (list(group_by_domain(sources)), train_images, scored))
    notes, summary = (*training.notes, *task.notes), (labels.describe(),)
    return replace(task, **training.describe_attribute(), notes=notes, summary=summary)


# ---------------------------------------------------------------------------------- partitioning


def partition_by_sources(settings: Settings, records: Records) -> Partition:
    """Train on the matching domains and on all unlabelled images; evaluate the other images."""
    domain_names = list(group_by_domain(records))
    patterns = [normalize_unicode(Path(pattern).name) for pattern in settings.sources or ()]
    source_names = [name for each in patterns for name in match_domain_names(each, domain_names)]
    for name in source_names:
        if source_names.count(name) > 1:
            raise ValueError(f"--sources needs different domains; got {name} twice")
    for record in records:
        if record.domain in source_names and record.label is None:
            raise ValueError(f"{record.path} is in a source, so it must be in a class directory")
    train_images = [r for r in records if r.label is None or r.domain in source_names]
    test_images = [r for r in records if r.label is not None and r.domain not in source_names]
    return source_names, train_images, test_images


def match_domain_names(pattern: str, domain_names: list[str]) -> list[str]:
    """Return the domain named `pattern`, or the numeric names in the range A..B, A.. or ..B."""
    if pattern in domain_names:
        return [pattern]
    low_text, separator, high_text = pattern.partition("..")
    low = parse_number(low_text) if low_text else -math.inf
    high = parse_number(high_text) if high_text else math.inf
    if separator and low is not None and high is not None:
        values = {name: value for name in domain_names if (value := parse_number(name)) is not None}
        if matches := [name for name, value in values.items() if low <= value <= high]:
            return matches
    raise ValueError(
        f"--sources: no domain named {pattern} has images; "
        f"the domains are {format_name_list(domain_names)}"
    )


def select_validation_images(source_images: Records) -> Records:
    """Return a fifth of each class of `source_images`, spread over the domains."""
    _, labels = np.unique([str(record.label) for record in source_images], return_inverse=True)
    domain_names = list(group_by_domain(source_images))
    domain_indices = torch.tensor([domain_names.index(record.domain) for record in source_images])
    is_held_out = dataset.select_held_out(torch.tensor(labels), domain_indices, validate=True)
    return list(compress(source_images, is_held_out))


def partition_by_split(settings: Settings, records: Records) -> Partition:
    """Train on the source and probe domains of `settings.split`, and evaluate in every domain.

    Fold 0 of five is the test set. With `settings.validate`, fold 1 is also held out, and is
    evaluated instead.
    """
    hint = "name the sources with --sources"
    name_by_value: dict[float, str] = {}
    for name, group in group_by_domain(records).items():
        value = group[0].attribute
        if value is None:
            raise ValueError(f"--split needs domains named by number, unlike {name}; {hint}")
        if value in name_by_value:
            raise ValueError(
                f"domains {name_by_value[value]} and {name} are named by the same number"
            )
        name_by_value[value] = name
    for record in records:
        if record.label is None:
            raise ValueError(f"--split needs every image labelled, unlike {record.path}; {hint}")

    values = list(name_by_value)
    source_values = data.select_source_values(settings.split, values)
    probe_values = data.select_probe_values(settings, values, source_values)
    trained_names = {name_by_value[value] for value in source_values + probe_values}

    evaluated_fold = 1 if settings.validate else 0
    folds = list(zip(records, assign_folds(records), strict=True))
    train_images = [r for r, fold in folds if fold > evaluated_fold and r.domain in trained_names]
    test_images = [r for r, fold in folds if fold == evaluated_fold]
    return [name_by_value[value] for value in source_values], train_images, test_images


def assign_folds(records: Records) -> list[int]:
    """Return a fold from 0 to 4 for each record, stratified by domain and class, with no seed.

    Records with the same label and name are views of one image, and get the same fold.
    """
    domains = defaultdict(list)  # by label and name
    for record in records:
        domains[str(record.label), record.name].append(record.domain)
    keys = sorted(domains, key=lambda key: (domains[key], key[0], data.compute_fingerprint(*key)))
    # Count down from fold 4, so that the training folds are filled first.
    fold_by_key = {key: 4 - index % 5 for index, key in enumerate(keys)}
    return [fold_by_key[str(record.label), record.name] for record in records]


def check_class_overlap(source_images: Records, test_images: Records, has_split: bool) -> None:
    """Raise ValueError if the labels suggest that some subdirectories are not classes.

    Exactly two sources must share a class, and every test domain must have a source class. With
    a split, every test class must be a source class.
    """
    labels_by_domain = group_labels(source_images + test_images)
    source_classes = {str(record.label) for record in source_images}
    sources = group_labels(source_images)
    if len(sources) == 2 and set.isdisjoint(*(labels_by_domain[name] for name in sources)):
        examples = " and ".join(f"{name}/{min(labels_by_domain[name])}" for name in sources)
        raise ValueError(f"the sources share no class: their directories include {examples}")
    for name, labels in labels_by_domain.items():
        unknown_classes = sorted(labels - source_classes)
        if has_split and unknown_classes:
            raise ValueError(
                "--split would evaluate classes that have no training image: "
                f"{format_name_list(unknown_classes)}; add images of them to the sources, "
                "or name the sources with --sources"
            )
        if labels.isdisjoint(source_classes):
            raise ValueError(
                f"{name}/{min(labels)} is not a source class, nor is any sibling directory; "
                f"if its images are unlabelled, put them directly in {name}"
            )


# ---------------------------------------------------------------------------------- decoding


def decode_partition(settings: Settings, partition: Partition, has_views: bool = False) -> Task:
    """Return the task of `partition`, without the test images that duplicate training images.

    Duplicates have equal pixels or, with `has_views`, the same label and name. With
    `settings.backtest`, duplicates of probe images are evaluated.
    """
    source_names, train_images, test_images = partition
    records = train_images + test_images
    scan = scan_images([record.path for record in records], get_image_spec(settings))
    row_by_path = {record.path: row for row, record in enumerate(records)}

    source_images = [r for r in train_images if r.label and r.domain in source_names]
    probe_images = [r for r in train_images if not r.label or r.domain not in source_names]
    classes = sorted({str(record.label) for record in source_images})
    class_indices: dict[str | None, int] = {name: index for index, name in enumerate(classes)}

    def get_duplicate_keys(record: ImageRecord) -> set[object]:
        digest = scan.pixel_digests[row_by_path[record.path]]
        return {digest, (record.label, record.name.casefold())} if has_views else {digest}

    def build_domains(images: Records) -> Iterator[data.Domain]:
        for name, group in group_by_domain(images).items():
            rows = torch.tensor([row_by_path[record.path] for record in group])
            x = scan.images[rows] if torch.is_tensor(scan.images) else Selection(scan.images, rows)
            y = torch.tensor([class_indices.get(record.label, dataset.UNKNOWN) for record in group])
            yield data.Domain(name, group[0].attribute, x, y if group[0].label else None)

    excluded_images = source_images if settings.backtest else train_images
    excluded_keys = set().union(*map(get_duplicate_keys, excluded_images))
    scored_images = [r for r in test_images if excluded_keys.isdisjoint(get_duplicate_keys(r))]
    duplicate_counts = Counter(record.domain for record in test_images)
    duplicate_counts -= Counter(record.domain for record in scored_images)
    test_domains = list(build_domains(scored_images))
    scores_sources = settings.validate and not settings.has_split
    unknown_classes = sorted({str(record.label) for record in scored_images} - set(classes))
    notes = dataset.describe_unknown_classes(unknown_classes)
    if total := duplicate_counts.total():
        counts = format_name_list([f"{n} in {name}" for name, n in duplicate_counts.items()])
        notes = f"excluded {total} duplicates of training images from evaluation: {counts}", *notes
    return Task(
        classes=tuple(classes),
        sources=sorted(build_domains(source_images), key=lambda d: source_names.index(d.name)),
        probes=list(build_domains(probe_images)),
        test_domains=test_domains,
        target_names=[d.name for d in test_domains if scores_sources or d.name not in source_names],
        input_spec=scan.image_spec,
        attribute="domain",
        fingerprint=compute_layout_fingerprint([scan.digest], records),
        notes=notes,
    )


def get_image_spec(settings: Settings) -> ImageSpec:
    """Return the encoder's input format: a timm model's is the one it was pretrained with."""
    if not settings.encoder.startswith("timm:"):
        return ImageSpec(3, settings.size)
    if settings.stored_input:  # a run keeps its stored crop
        return replace(ImageSpec(**settings.stored_input), white=None)
    config = get_pretrained_config(settings.encoder)
    mode = config.crop_mode
    fill = tuple(round(255 * mean) for mean in config.mean) if mode == "border" else None
    resample = config.interpolation.upper()
    return ImageSpec(3, settings.size, resample, crop=config.crop_pct, crop_mode=mode, fill=fill)


# ---------------------------------------------------------------------------------- records


def group_by_domain(records: Records) -> dict[str, Records]:
    """Return the images of each domain by its name, in domain order."""
    ordered = sorted(records, key=lambda r: dataset.get_domain_sort_key(r.domain, r.attribute))
    return {name: list(group) for name, group in groupby(ordered, lambda record: record.domain)}


def group_labels(records: Records) -> dict[str, set[str]]:
    """Return the labels of each domain that has any."""
    labels_by_domain = defaultdict(set)
    for record in records:
        if record.label is not None:
            labels_by_domain[record.domain].add(record.label)
    return labels_by_domain


def compute_layout_fingerprint(checksums: Iterable[str], records: Records) -> str:
    """Hash `checksums` and each image's domain and label. Runs store it, so it must not change."""
    return data.compute_fingerprint(*checksums, *(f"{r.domain}/{r.label}/" for r in records))


def normalize_unicode(name: str) -> str:
    """Return `name` in NFC: macOS stores "é" as two code points, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def parse_number(name: str) -> float | None:
    """Return the value of a `name` such as `5`, `22.5` or `-10`, or None if it is not a number."""
    return float(name) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)", name) else None
