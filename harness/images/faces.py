"""Faces by age: FG-NET, or a user's substitute for the paper's unreleased Face Age Synthesis."""

import hashlib
import os
import re
import shutil
from bisect import bisect_left
from dataclasses import replace
from pathlib import Path

from .. import data
from ..settings import Settings
from ..task import Task
from .directory import read_directory, walk_files
from .tasks import ImageRecord, Records, build_task, parse_number

URL = "https://yanweifu.github.io/FG_NET_data/FGNET.zip"
MD5 = "1206978cac3626321b84c22b24cc8d19"
IMAGES_MD5 = "9cf1bff2e46df64bae3de9830b76d44b"  # of the 1,002 files, concatenated in name order
NAME_PATTERN = re.compile(r"(?P<person>\d{3})A(?P<age>\d{2})[a-z]?\.JPG", re.IGNORECASE)
AGE_GROUPS = ((0, 2), (3, 5), (6, 8), (9, 11), (12, 14), (15, 17), (18, 22), (23, 31), (32, 99))
DOMAIN_NAMES = tuple(f"{low}-{high}" if high < 99 else f"{low}+" for low, high in AGE_GROUPS)


def load_fgnet(settings: Settings) -> Task:
    """FG-NET (Lanitis et al.): 1,002 images of 82 people, by the index of their age group."""
    records, is_official = list_fgnet_images(settings.data_directory)
    task = build_task(settings, records, checks_classes=False)  # an age group lacks many people
    return replace(task, attribute="age (years)", origin=data.describe_origin(is_official))


def list_fgnet_images(root: Path) -> tuple[Records, bool]:
    """Return the images under `root`, with age groups as domains, and whether they are official."""
    directory = ensure_fgnet(root)
    records = []
    digest = hashlib.md5(usedforsecurity=False)
    for path in map(Path, walk_files(directory)):
        if match := NAME_PATTERN.fullmatch(path.name):
            group = bisect_left(AGE_GROUPS, int(match["age"]), key=max)
            domain, person = DOMAIN_NAMES[group], match["person"]
            records.append(ImageRecord(str(path), domain, person, path.stem, attribute=group))
            digest.update(path.read_bytes())
    if not records:
        raise ValueError(f"{directory} has no images named like 001A02.JPG")
    return records, digest.hexdigest() == IMAGES_MD5


def ensure_fgnet(root: Path) -> Path:
    """Return the directory that holds the images, downloading them if they are missing."""
    directory = root / "FGNET" / "images"
    for candidate in directory, root / "images", root:
        if candidate.is_dir() and any(map(NAME_PATTERN.fullmatch, os.listdir(candidate))):
            return candidate
    hint = f"extract FGNET.zip so that 001A02.JPG and the other images are in {directory}"
    with data.download_file([URL], MD5, directory.parent, hint) as path:
        shutil.unpack_archive(path, path.parent, "zip")
        return (path.parent / "FGNET" / "images").replace(directory)


def find_faces_directory(config: data.DataConfig) -> Path | None:
    """Return `config.data_directory/faces`, or else the data directory if it has ages, or None."""
    root = config.data_directory
    if (root / "faces").is_dir():
        return root / "faces"
    has_age_directories = any(parse_number(path.name) for path in root.glob("*/"))
    return root if has_age_directories else None


def load_faces(settings: Settings) -> Task:
    """Load `<age>/<identity>/<image>` files. An image has the same file name at every age."""
    root = find_faces_directory(settings)
    if root is None:
        raise FileNotFoundError(
            "Face Age Synthesis was never released; put your own images in "
            f"{settings.data_directory / 'faces'}/<age>/<identity>/<image>, or use --dataset fgnet"
        )
    return replace(read_directory(settings, root, has_ages=True), attribute="age (years)")


LOADERS = {"faces": load_faces, "fgnet": load_fgnet}
