"""Partition image files into training and test images, by `--split` or by `--sources`."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from cda_toolkit.dataset import get_domain_sort_key, select_held_out
from cda_toolkit.messages import format_name_list

from .. import data
from ..settings import Settings
from ..task import Task
from .decoding import ImageRecord
from .tasks import build_image_task, remove_labels


class Partition(NamedTuple):
    source_names: list[str]
    train_images: list[ImageRecord]  # of the sources and the probes
    test_images: list[ImageRecord]


def build_partitioned_task(
    settings: Settings,
    records: list[ImageRecord],
    attribute_by_domain: dict[str, float | None],
    *,
    match_by_name: bool = False,
    allow_missing_classes: bool = False,
) -> Task:
    """Partition `records` into source, probe and test images, and build their task.

    Args:
        settings: its `sources`, or else its `split`, determines the partition.
        records: every image of the data set.
        attribute_by_domain: the attribute value, if any, of every domain.
        match_by_name: treat images with the same label and name as views of one image, even with
            `settings.sources`. A split always does.
        allow_missing_classes: skip `check_class_overlap`.
    """
    attribute_by_domain = dict(
        sorted(attribute_by_domain.items(), key=lambda item: get_domain_sort_key(*item))
    )
    domain_names = list(attribute_by_domain)
    if settings.sources:
        partition = partition_by_sources(settings.sources, records, domain_names)
    else:
        partition = partition_by_split(settings, records, attribute_by_domain)
    source_names, train_images, test_images = partition

    for name in source_names:
        if not any(record.domain == name for record in train_images):
            raise ValueError(f"source {name} has too few images to hold some out; use --sources")
    source_images = [record for record in train_images if record.domain in source_names]
    if not allow_missing_classes:
        check_class_overlap(source_images, test_images, require_all_classes=not settings.sources)

    if settings.sources and settings.backtest:
        train_images += remove_labels(test_images)
    if settings.sources and settings.validate:
        test_images = select_validation_images(source_images, domain_names)
        train_images = sorted(set(train_images) - set(test_images), key=lambda record: record.path)
    task = build_image_task(
        settings,
        source_names,
        train_images,
        test_images,
        attribute_by_domain,
        match_by_name=match_by_name or not settings.sources,
    )
    if settings.sources and settings.validate:
        return replace(task, target_names=[domain.name for domain in task.test_domains])
    return task


def partition_by_sources(
    source_patterns: Sequence[str], records: list[ImageRecord], domain_names: list[str]
) -> Partition:
    """Train on the matching domains and on all unlabelled images; evaluate the other images."""
    source_names = []
    for pattern in source_patterns:
        source_names += match_domain_names(normalize_unicode(Path(pattern).name), domain_names)
    for name in source_names:
        if source_names.count(name) > 1:
            raise ValueError(f"--sources needs different domains; got {name} twice")

    train_images, test_images = [], []
    for record in records:
        is_source = record.domain in source_names
        if is_source and record.label is None:
            raise ValueError(f"{record.path} is in a source, so it must be in a class directory")
        if is_source or record.label is None:
            train_images.append(record)
        else:
            test_images.append(record)
    return Partition(source_names, train_images, test_images)


def match_domain_names(pattern: str, domain_names: list[str]) -> list[str]:
    """Return the domain named `pattern`, or the numeric names in the range A..B, A.. or ..B."""
    if pattern in domain_names:
        return [pattern]
    low_text, separator, high_text = pattern.partition("..")
    low = parse_number(low_text) if low_text else -math.inf
    high = parse_number(high_text) if high_text else math.inf
    matches = []
    if separator and low is not None and high is not None:
        for name in domain_names:
            value = parse_number(name)
            if value is not None and low <= value <= high:
                matches.append(name)
    if not matches:
        raise ValueError(
            f"--sources: no domain named {pattern} has images; "
            f"the domains are {format_name_list(domain_names)}"
        )
    return matches


def select_validation_images(
    source_images: list[ImageRecord], domain_names: list[str]
) -> list[ImageRecord]:
    """Return a fifth of each class of `source_images`, spread over the domains."""
    classes = sorted({str(record.label) for record in source_images})
    class_indices = {name: index for index, name in enumerate(classes)}
    labels = torch.tensor([class_indices[str(record.label)] for record in source_images])
    domain_indices = torch.tensor([domain_names.index(record.domain) for record in source_images])
    mask = select_held_out(labels, domain_indices, validate=True)
    return [record for record, is_held_out in zip(source_images, mask, strict=True) if is_held_out]


def partition_by_split(
    settings: Settings, records: list[ImageRecord], attribute_by_domain: dict[str, float | None]
) -> Partition:
    """Train on the source and probe domains of `settings.split`, and evaluate in every domain.

    Fold 0 of five is the test set. With `settings.validate`, fold 1 is also held out, and is
    evaluated instead.
    """
    hint = "name the sources with --sources"
    name_by_value: dict[float, str] = {}
    for name, value in attribute_by_domain.items():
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
    train_domain_names = {name_by_value[value] for value in source_values + probe_values}

    evaluated_fold = 1 if settings.validate else 0
    train_images, test_images = [], []
    for record, fold in zip(records, assign_folds(records), strict=True):
        if fold == evaluated_fold:
            test_images.append(record)
        elif fold > evaluated_fold and record.domain in train_domain_names:
            train_images.append(record)
    return Partition([name_by_value[value] for value in source_values], train_images, test_images)


def assign_folds(records: list[ImageRecord]) -> list[int]:
    """Return a fold from 0 to 4 for each record, stratified by domain and class, with no seed.

    Records with the same label and name are views of one image, and get the same fold.
    """
    domains_by_key = defaultdict(list)
    for record in records:
        domains_by_key[str(record.label), record.name].append(record.domain)
    keys = sorted(
        domains_by_key,
        key=lambda key: (domains_by_key[key], key[0], data.compute_fingerprint(*key)),
    )
    # Count down from fold 4, so that the training folds are filled first.
    fold_by_key = {key: 4 - index % 5 for index, key in enumerate(keys)}
    return [fold_by_key[str(record.label), record.name] for record in records]


def check_class_overlap(
    source_images: list[ImageRecord], test_images: list[ImageRecord], require_all_classes: bool
) -> None:
    """Raise ValueError if the labels suggest that some subdirectories are not classes.

    Exactly two sources must share a class, and every test domain must have a source class. With
    `require_all_classes`, every test class must be a source class.
    """
    labels_by_domain: dict[str, set[str]] = defaultdict(set)
    for record in source_images + test_images:
        labels_by_domain[record.domain].add(str(record.label))
    source_classes = {str(record.label) for record in source_images}
    source_names = list(dict.fromkeys(record.domain for record in source_images))
    if len(source_names) == 2:
        first, second = source_names
        if labels_by_domain[first].isdisjoint(labels_by_domain[second]):
            examples = " and ".join(
                f"{name}/{min(labels_by_domain[name])}" for name in source_names
            )
            raise ValueError(f"the sources share no class: their directories include {examples}")
    for name, labels in labels_by_domain.items():
        unknown_classes = sorted(labels - source_classes)
        if require_all_classes and unknown_classes:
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


def normalize_unicode(name: str) -> str:
    """Return `name` in NFC: macOS stores "é" as two code points, and other systems as one."""
    return unicodedata.normalize("NFC", name)


def parse_number(name: str) -> float | None:
    """Return the value of a `name` such as `5`, `22.5` or `-10`, or None if it is not a number."""
    return float(name) if re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)", name) else None
