"""`--dataset folder`: `<domain>/<class>/<image>` is labelled, and `<domain>/<image>` is not."""

import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from cda_toolkit.file_types import is_image
from cda_toolkit.provenance import compute_file_checksum, compute_fingerprint

from ..settings import Settings
from ..task import Task
from .decoding import UNSUPPORTED_EXTENSIONS, ImageRecord, map_in_threads, walk_files
from .partition import build_partitioned_task, normalize_unicode, parse_number
from .tasks import format_class_path


def load_directory(settings: Settings) -> Task:
    """Load the images in `settings.data_directory`. Numeric domain names are attribute values."""
    records, skipped_paths = list_images(settings.data_directory)
    task = build_task(settings, records, skipped_paths)
    is_ordered = all(domain.attribute is not None for domain in task.sources + task.probes)
    return replace(task, is_ordered=is_ordered)


LOADERS = {"folder": load_directory}


def build_task(
    settings: Settings,
    records: list[ImageRecord],
    skipped_paths: list[str],
    match_by_name: bool = False,
) -> Task:
    """Build a task, with a fingerprint of the whole directory, from the result of `list_images`.

    `settings` and `match_by_name` are passed to `build_partitioned_task`.
    """
    attribute_by_domain = {record.domain: parse_number(record.domain) for record in records}
    task = build_partitioned_task(
        settings, records, attribute_by_domain, match_by_name=match_by_name
    )
    if skipped_paths:
        note = (
            f"skipped {len(skipped_paths)} files that are not images of a domain, "
            f"such as {skipped_paths[0]}"
        )
        task = replace(task, notes=(*task.notes, note))
    checksums = map_in_threads(lambda record: compute_file_checksum(record.path), records)
    fingerprint = compute_fingerprint(*checksums, *map(format_class_path, records))
    return replace(task, dataset_fingerprint=fingerprint)


def list_images(root: Path) -> tuple[list[ImageRecord], list[str]]:
    """Validate the layout of `root`, and return its images and the paths of its other files."""
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a directory")
    records, skipped_paths = [], []
    for parts in walk_files(root):
        path = os.path.join(root, *parts)
        if len(parts) > 1 and is_image(parts[-1]):
            domain, *name_parts = map(normalize_unicode, parts)
            label = name_parts.pop(0) if len(name_parts) > 1 else None
            name = os.path.splitext("/".join(name_parts))[0]
            records.append(ImageRecord(path, domain, label, name))
        else:
            skipped_paths.append(path)
    check_unsupported_files(records, skipped_paths)
    if not records:
        raise ValueError(f"{root} has no images in <domain>/<class>/ or <domain>/ directories")
    labels_by_domain: dict[str, set[str]] = defaultdict(set)
    for record in records:
        if record.label is not None:
            labels_by_domain[record.domain].add(record.label)
    check_class_depth(root, records, labels_by_domain)
    check_class_spelling(root, labels_by_domain)
    return records, skipped_paths


def check_unsupported_files(records: list[ImageRecord], skipped_paths: list[str]) -> None:
    """Raise ValueError if all images of a class or a domain are in an unsupported format."""
    unsupported_paths = [
        path
        for path in skipped_paths
        if os.path.splitext(path)[1].lower() in UNSUPPORTED_EXTENSIONS
    ]
    if not unsupported_paths:
        return
    image_directories = {Path(record.path).parent for record in records}
    ancestors = {parent for directory in image_directories for parent in directory.parents}
    for path in unsupported_paths:
        directory = Path(path).parent
        contains_images = directory in image_directories or directory in ancestors
        if not contains_images and directory.parent not in image_directories:
            raise ValueError(
                f"cannot read {path} or any other image in its directory; convert them to JPEG"
            )


def check_class_depth(
    root: Path, records: list[ImageRecord], labels_by_domain: dict[str, set[str]]
) -> None:
    """Raise ValueError if the subdirectories of a class directory could be the actual classes.

    This applies to a label with no images directly in its directory. Its subdirectory is ambiguous
    if that name is also a label, or occurs under several labels, or if the domain has one label.
    """
    flat_labels = {record.label for record in records if "/" not in record.name}
    nested_directories = {
        (record.domain, str(record.label), record.name.split("/")[0])
        for record in records
        if record.label not in flat_labels
    }
    labels_by_subdirectory = defaultdict(set)
    for _, label, subdirectory in nested_directories:
        labels_by_subdirectory[subdirectory].add(label)
    for domain, label, subdirectory in sorted(nested_directories):
        if (
            subdirectory in flat_labels
            or len(labels_by_subdirectory[subdirectory]) > 1
            or len(labels_by_domain[domain]) == 1
        ):
            raise ValueError(
                f"cannot determine whether {label} or {subdirectory} is the class in "
                f"{root / domain / label / subdirectory}; put images in <domain>/<class>/"
            )


def check_class_spelling(root: Path, labels_by_domain: dict[str, set[str]]) -> None:
    """Raise ValueError for similar labels, such as `bag` and `Bags`, unless a domain has both."""
    # normalized label -> label -> the domains that have the label
    spellings: dict[object, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for domain, labels in labels_by_domain.items():
        for label in sorted(labels):
            value = parse_number(label)
            text = re.sub(r"[\s_-]|(?<=...)s$", "", label.casefold())
            spellings[text if value is None else value][label].add(domain)
    for domains_by_label in spellings.values():
        (first_label, first_domains), *variants = domains_by_label.items()
        for other_label, other_domains in variants:
            if first_domains.isdisjoint(other_domains):
                first_path = root / min(first_domains) / first_label
                other_path = root / min(other_domains) / other_label
                raise ValueError(
                    f"{first_path} and {other_path} appear to be the same class; "
                    "give them the same name, or clearly different names"
                )
