"""`--dataset folder`: `<domain>/<class>/<image>` is labelled, and `<domain>/<image>` is not."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from cda_toolkit.file_types import is_image
from cda_toolkit.provenance import compute_file_checksum

from ..settings import Settings
from ..task import Task
from . import tasks
from .decoding import map_in_threads
from .tasks import ImageRecord, Records

RAW_SUFFIXES = ".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf"
UNSUPPORTED_SUFFIXES = ".heic", ".heif", ".jxl", ".dcm", *RAW_SUFFIXES
IGNORED_NAMES = {"__macosx", "@eadir", "thumbs.db", "desktop.ini"}  # in lower case


def load_directory(settings: Settings) -> Task:
    """Load the images in `settings.data_directory`. Numeric domain names are attribute values."""
    task = read_directory(settings, settings.data_directory)
    is_ordered = all(domain.attribute is not None for domain in task.sources + task.probes)
    return replace(task, is_ordered=is_ordered)


def read_directory(settings: Settings, root: Path, has_ages: bool = False) -> Task:
    """Return the task of `root`. With `has_ages`, each image has one name in every domain."""
    records, skipped_paths = list_images(root)
    if has_ages and len({(record.label, record.name) for record in records}) == len(records):
        raise ValueError(
            f"an image in {root} needs the same file name at every age, "
            "so that its ages are not divided between the training and test sets"
        )
    task = tasks.build_task(settings, records, has_views=has_ages)
    if skipped_paths:
        note = f"skipped {len(skipped_paths)} files that are not images of a domain"
        task = replace(task, notes=(*task.notes, f"{note}, such as {skipped_paths[0]}"))
    checksums = map_in_threads(compute_file_checksum, [record.path for record in records])
    return replace(task, dataset_fingerprint=tasks.compute_layout_fingerprint(checksums, records))


def walk_files(directory: str | Path) -> Iterator[str]:
    """Yield the paths of the files below `directory`, except hidden and `IGNORED_NAMES`, sorted."""
    with os.scandir(directory) as listing:
        entries = sorted(listing, key=lambda entry: entry.name)
    for entry in entries:
        if not entry.name.startswith(".") and entry.name.lower() not in IGNORED_NAMES:
            yield from walk_files(entry.path) if entry.is_dir() else [entry.path]


def list_images(root: Path) -> tuple[Records, list[str]]:
    """Validate the layout of `root`, and return its images and the paths of its other files."""
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a directory")
    records, skipped_paths = [], []
    for path in walk_files(root):
        parts = path.removeprefix(os.path.join(root, "")).split(os.sep)
        if len(parts) > 1 and is_image(parts[-1]):
            domain, *name_parts = map(tasks.normalize_unicode, parts)
            label = name_parts.pop(0) if len(name_parts) > 1 else None
            name = os.path.splitext("/".join(name_parts))[0]
            records.append(ImageRecord(path, domain, label, name, tasks.parse_number(domain)))
        else:
            skipped_paths.append(path)
    check_unsupported_files(records, skipped_paths)
    if not records:
        raise ValueError(f"{root} has no images in <domain>/<class>/ or <domain>/ directories")
    labels_by_domain = tasks.group_labels(records)
    check_class_depth(root, records, labels_by_domain)
    check_class_spelling(root, labels_by_domain)
    return records, skipped_paths


def check_unsupported_files(records: Records, skipped_paths: list[str]) -> None:
    """Raise ValueError if all images of a class or a domain are in an unsupported format."""
    unsupported_paths = [p for p in skipped_paths if p.lower().endswith(UNSUPPORTED_SUFFIXES)]
    if not unsupported_paths:
        return
    image_directories = {Path(record.path).parent for record in records}
    ancestors = image_directories.union(*(directory.parents for directory in image_directories))
    for path in unsupported_paths:
        directory = Path(path).parent
        if directory not in ancestors and directory.parent not in image_directories:
            raise ValueError(
                f"cannot read {path} or any other image in its directory; convert them to JPEG"
            )


def check_class_depth(root: Path, records: Records, labels_by_domain: dict[str, set[str]]) -> None:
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
        is_class_name = subdirectory in flat_labels or len(labels_by_subdirectory[subdirectory]) > 1
        if is_class_name or len(labels_by_domain[domain]) == 1:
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
            value = tasks.parse_number(label)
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


LOADERS = {"folder": load_directory}
