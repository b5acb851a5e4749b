"""The data of Continuous Domain Adaptation: smallNORB, rotating EMNIST and synthetic glyphs.

A *domain* is the images at one value of an attribute, such as the camera's elevation. A *split*
selects two labelled *source* domains and a few unlabelled target domains, the *probes*. The model
is scored on held-out images at every other value.

This file needs only torch, torchvision and numpy, so it can be copied beside `cda.py`:

    task = load_task(DataConfig("smallnorb", split="P2S1"))
    source1, source2, probes = create_batch_iterators(task, batch_size=64, seed=0)

It has the splits, the three data sets and the batches. After them come the file formats and the
downloads. Shapes: N counts images, which are (N, C, H, W). MIT licence.
"""

import gzip
import hashlib
import math
import os
import struct
import tempfile
import time
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from http.client import HTTPException
from itertools import count, pairwise
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# ---------------------------------------------------------------------------------- tasks


@dataclass(frozen=True)
class DataConfig:
    """Selects a task."""

    dataset: str = "glyphs"  # a key of `LOADERS`
    split: str = "P2S1"  # one of `SPLITS`
    probes: int = 3  # the maximum number of probe domains
    seed: int = 0  # draws the probes' attribute values, and partitions the training images
    validate: bool = False  # score images held out of the training files, and not the test files
    data_dir: str | None = None  # holds or receives the files; by default, the user's cache

    @property
    def data_directory(self) -> Path:
        return Path(self.data_dir).expanduser() if self.data_dir else get_cache_directory()


# The settings of `DataConfig` and `cda.Config` whose defaults depend on the data set.
DEFAULTS: dict[str, dict[str, Any]] = {
    "smallnorb": {"shrink": 0.03, "pull": 0.15},
    "emnist": {"probes": 8},
    "glyphs": {"probes": 8, "steps": 1000},
}


class Indexable(Protocol):
    """A tensor, or an object that computes the samples at the given indices (N,) on demand."""

    def __len__(self) -> int: ...
    def __getitem__(self, indices: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Domain:
    """The samples at one value of the attribute."""

    name: str
    attribute: float | None  # None if the domain has only a name
    inputs: Indexable  # uint8 images (N, C, H, W)
    labels: Tensor | None  # class indices (N,). A probe's are only for the oracle.


@dataclass(frozen=True, kw_only=True)
class Task:
    """One split of one data set. Training sees only `sources` and the inputs of `probes`."""

    classes: tuple[str, ...]
    sources: list[Domain]
    probes: list[Domain]
    test_domains: list[Domain]
    target_names: list[str]  # the test domains that the reported accuracy is the mean of
    attribute: str  # its name and unit
    fingerprint: str  # of the images and labels
    origin: str  # official, not official, unverified or synthetic


def load_task(config: DataConfig) -> Task:
    """Return the task that `config` selects. Missing files are downloaded."""
    check_split(config.split)
    if config.probes < 1:
        raise ValueError(f"probes must be at least 1; got {config.probes}")
    return LOADERS[config.dataset](config)


# ---------------------------------------------------------------------------------- splits
# In a split's name, P1 to P4 position the two sources, and S1 to S4 select the probes' range.

SPLITS = ("P1S1", *(f"P{p}S{s}" for p in (2, 3, 4) for s in (1, 2, 3, 4)))


def check_split(split: str) -> None:
    if split not in SPLITS:
        reasons = dict.fromkeys(["P1S2", "P1S3"], " (it would equal P1S1)")
        reason = (reasons | {"P1S4": " (no value lies below P1's first source)"}).get(split, "")
        raise ValueError(f"invalid --split {split}{reason}; choose from {', '.join(SPLITS)}")


def select_source_values(split: str, values: Sequence[float], discrete: bool = True) -> list[float]:
    """Return the two sources' attribute values: 0, 1/8, 1/4 or 3/8 of the range from its ends.

    `values` are those of all domains, ascending. If `discrete`, each source takes the nearest of
    them, and the outer one in a tie.
    """
    inset = (int(split[1]) - 1) / 8 * (values[-1] - values[0])
    low, high = values[0] + inset, values[-1] - inset
    if discrete:
        low = min(values, key=lambda value: round(abs(value - low), 9))
        high = min(reversed(values), key=lambda value: round(abs(value - high), 9))
    if low == high:
        raise ValueError(f"--split {split} puts both sources at {low:g}; it needs more domains")
    return [low, high]


def select_probe_values(
    config: DataConfig, values: Sequence[float], source_values: list[float]
) -> list[float]:
    """Return the probes' attribute values: one from each of `config.probes` equal strata.

    The strata divide the `values` in the split's range, other than the sources'.
    """
    first, last = values[0], values[-1]
    low, high = source_values
    ranges = {"S1": (first, last), "S2": (first, high), "S3": (low, high), "S4": (first, low)}
    start, end = ranges[config.split[2:]]
    candidates = [value for value in values if start <= value <= end and value not in source_values]
    if not candidates:
        return []
    generator = torch.Generator().manual_seed(config.seed)
    strata = torch.arange(len(candidates)).tensor_split(min(config.probes, len(candidates)))
    indices = [stratum[torch.randint(len(stratum), (), generator=generator)] for stratum in strata]
    return [candidates[int(index)] for index in indices]


# ---------------------------------------------------------------------------------- smallNORB

NORB_CLASSES = "animal", "human", "airplane", "truck", "car"
ELEVATIONS = range(30, 71, 5)


class Toys(NamedTuple):
    images: Tensor  # (N, 1, 32, 32)
    labels: Tensor  # (N,)
    elevations: Tensor  # (N,), in degrees
    instances: Tensor  # (N,): which toy of its class each image shows


def load_smallnorb(config: DataConfig) -> Task:
    """smallNORB (LeCun, Huang and Bottou, 2004): 50 toys in 5 classes, from 9 elevations.

    The training and test files hold different toys. Validation holds out one training toy of each
    class, which the seed selects.
    """
    train, train_is_official = read_smallnorb(config.data_directory, "train")
    if config.validate:
        test, test_is_official = train, train_is_official
        instances = train.instances.unique()
        held_out = instances[config.seed % len(instances)]
        is_trained, is_scored = train.instances != held_out, train.instances == held_out
    else:
        test, test_is_official = read_smallnorb(config.data_directory, "test")
        is_trained = is_scored = torch.tensor(True)

    def make_domain(toys: Toys, is_used: Tensor, elevation: float) -> Domain:
        mask = is_used & (toys.elevations == elevation)
        return Domain(f"{elevation:g}", elevation, toys.images[mask], toys.labels[mask])

    source_values = select_source_values(config.split, ELEVATIONS)
    probe_values = select_probe_values(config, ELEVATIONS, source_values)
    return Task(
        classes=NORB_CLASSES,
        sources=[make_domain(train, is_trained, value) for value in source_values],
        probes=[make_domain(train, is_trained, value) for value in probe_values],
        test_domains=[make_domain(test, is_scored, value) for value in ELEVATIONS],
        target_names=[f"{value:g}" for value in ELEVATIONS if value not in source_values],
        attribute="elevation (degrees)",
        fingerprint=compute_fingerprint(*train, *test),
        origin=describe_origin(train_is_official, test_is_official),
    )


# ---------------------------------------------------------------------------------- rotation

EMNIST_CLASSES = tuple("0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabdefghnqrt")
ROTATION = "rotation (degrees, bilinear)"

LabelledImages = tuple[Tensor, Tensor]  # uint8 (N, 1, H, W), and (N,)
Transform = Callable[[Tensor, float], Tensor]  # of float images in [0, 255], at an attribute value


def rotate_images(x: Tensor, degrees: float) -> Tensor:
    """Rotate anticlockwise, with bilinear sampling.   (N, C, H, W) -> (N, C, H, W)"""
    from torchvision.transforms.v2.functional import InterpolationMode, rotate  # slow to import

    planes = x.flatten(0, 1)  # as the channels of one image, they share one sampling grid
    return rotate(planes, degrees, InterpolationMode.BILINEAR).view_as(x)


@dataclass(frozen=True)
class TransformedImages:
    """uint8 images that are transformed when indexed, so that many domains share one copy."""

    transform: Transform
    images: Tensor
    attribute: float

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, indices: Tensor) -> Tensor:
        return self.transform(self.images[indices].float(), self.attribute).round().byte()


def load_emnist(config: DataConfig, transform: Transform = rotate_images) -> Task:
    """EMNIST Balanced (Cohen et al., 2017): 47 handwritten characters, at 0 to 180 degrees."""
    train, train_is_official = read_emnist(config.data_directory, "train")
    test, test_is_official = None, train_is_official
    if not config.validate:
        test, test_is_official = read_emnist(config.data_directory, "test")
    origin = describe_origin(train_is_official, test_is_official)
    return build_rotation_task(config, 180, EMNIST_CLASSES, origin, train, test, transform)


def build_rotation_task(
    config: DataConfig,
    max_angle: int,
    classes: tuple[str, ...],
    origin: str,
    train: LabelledImages,
    test: LabelledImages | None,
    transform: Transform = rotate_images,
) -> Task:
    """Return a task whose labelled images, probe images and test images are three disjoint sets.

    Half of `train` is labelled, at both source angles, and the probes divide the other half. `test`
    is scored every 5 degrees; if it is None, a twelfth of `train` is held out in its place.
    """
    x, y = train
    fingerprint = compute_fingerprint(x, y, *(test or ()))
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(config.seed))
    if test is None:
        held_out, order = order.tensor_split([len(x) // 12])
        test = x[held_out], y[held_out]
    test_x, test_y = test
    source_indices, probe_indices = order.tensor_split(2)

    def make_domain(angle: float, indices: Tensor) -> Domain:
        images = TransformedImages(transform, x, angle)[indices]
        return Domain(f"{angle:g}", angle, images, y[indices])

    angles = range(max_angle + 1)
    source_angles = select_source_values(config.split, angles, discrete=False)
    probe_angles = select_probe_values(config, angles, source_angles)
    return Task(
        classes=classes,
        sources=[make_domain(angle, source_indices) for angle in source_angles],
        probes=list(map(make_domain, probe_angles, probe_indices.tensor_split(len(probe_angles)))),
        test_domains=[
            Domain(f"{angle:g}", angle, TransformedImages(transform, test_x, angle), test_y)
            for angle in sorted({*angles[::5], *source_angles, *probe_angles})
        ],
        target_names=[f"{angle:g}" for angle in angles[::5] if angle not in source_angles],
        attribute=ROTATION,
        fingerprint=fingerprint,
        origin=origin,
    )


# ---------------------------------------------------------------------------------- glyphs

GLYPH_SIZE = 20
STROKES = {  # the vertices of each polyline, as "xy" on a 3x3 grid with 00 at the top left
    "A": ["02 10 22", "01 21"],
    "C": ["20 00 02 22"],
    "E": ["20 00 02 22", "01 21"],
    "F": ["20 00 02", "01 21"],
    "H": ["00 02", "20 22", "01 21"],
    "K": ["00 02", "20 01 22"],
    "P": ["02 00 20 21 01"],
    "T": ["00 20", "10 12"],
    "X": ["00 22", "20 02"],
    "Y": ["00 11 20", "11 12"],
}


def load_glyphs(config: DataConfig) -> Task:
    """Ten synthetic letters, at 0 to 120 degrees. They need no download."""
    train = generate_glyphs(per_class=600, seed=0)
    test = None if config.validate else generate_glyphs(per_class=50, seed=1)
    return build_rotation_task(config, 120, tuple(STROKES), "synthetic", train, test)


def generate_glyphs(per_class: int, seed: int) -> LabelledImages:
    """Return `per_class` upright images of each letter, in a random order."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.cat([render_glyph(strokes, per_class, generator) for strokes in STROKES.values()])
    y = torch.arange(len(STROKES)).repeat_interleave(per_class)
    order = torch.randperm(len(y), generator=generator)
    return x[order], y[order]


def render_glyph(strokes: list[str], image_count: int, generator: torch.Generator) -> Tensor:
    """Return images of one letter, each with jittered vertices and a random stroke width."""
    # A point is a complex number x + iy, and the image spans -1 to 1 on both axes.
    axis = torch.linspace(-1, 1, GLYPH_SIZE)
    pixels = axis + 1j * axis[:, None]
    grid = torch.tensor([-0.55, 0, 0.55])
    jitter = torch.randn(3, 3, image_count, 1, 1, dtype=torch.cfloat, generator=generator)
    vertices = (0.8 * grid[:, None] + 1j * grid)[..., None, None, None] + 0.1 * jitter

    distance = torch.tensor(torch.inf)  # from each pixel to the nearest segment
    for stroke in strokes:
        points = [vertices[int(vertex[0]), int(vertex[1])] for vertex in stroke.split()]
        for start, end in pairwise(points):
            projection = ((pixels - start) / (end - start)).real.clamp(0, 1)
            distance = distance.minimum((pixels - start - projection * (end - start)).abs())

    stroke_radius = torch.empty(image_count, 1, 1).uniform_(0.06, 0.12, generator=generator)
    intensity = ((stroke_radius - distance) * GLYPH_SIZE / 2 + 0.5).clamp(0, 1)
    return (255 * intensity[:, None]).round().byte()


LOADERS = {"smallnorb": load_smallnorb, "emnist": load_emnist, "glyphs": load_glyphs}

# ---------------------------------------------------------------------------------- batches
# A batch depends only on the seed and its step. So every method and device gets the same batches,
# and a run can resume at any step.

AUGMENT = 0.05  # the maximum shift and zoom, as a fraction of the image's size

Batch = dict[str, Tensor]  # inputs "x" and, from a source, labels "y"


def create_batch_iterators(task: Task, batch_size: int, seed: int) -> list[Iterator[Batch]]:
    """Return endless batches of S1, of S2, and of all probes together, which have no labels."""

    def iterate_batches(samples: Mapping[str, Any], size: int, key: str) -> Iterator[Batch]:
        for step, batch in enumerate(sample_batches(samples, size, key)):
            yield batch | {"x": augment_batch(convert_to_float(batch["x"]), AUGMENT, key, step)}

    source1, source2 = ({"x": source.inputs, "y": source.labels} for source in task.sources)
    probes = {"x": torch.cat([torch.as_tensor(probe.inputs) for probe in task.probes])}
    return [
        iterate_batches(source1, batch_size, f"{seed}/0"),
        iterate_batches(source2, batch_size, f"{seed}/1"),
        iterate_batches(probes, 2 * batch_size, f"{seed}/2"),
    ]


def sample_batches(
    samples: Mapping[str, Indexable], batch_size: int, key: str, start_step: int = 0
) -> Iterator[Batch]:
    """Yield endless batches of each field of `samples`, reshuffled by `key` in every epoch."""
    x = samples["x"]
    device = x.device if isinstance(x, Tensor) else "cpu"

    @lru_cache(2)
    def get_permutation(epoch: int) -> Tensor:
        return torch.randperm(len(x), generator=create_generator(key, "epoch", epoch)).to(device)

    for step in count(start_step):
        epoch, offset = divmod(step * batch_size, len(x))
        indices = get_permutation(epoch)[offset : offset + batch_size]
        while len(indices) < batch_size:  # continue into the next epoch
            epoch += 1
            indices = torch.cat([indices, get_permutation(epoch)[: batch_size - len(indices)]])
        yield {name: values[indices] for name, values in samples.items()}


def convert_to_float(x: Tensor) -> Tensor:
    """Scale uint8 images to [0, 1], and return floats unchanged."""
    return x / 255 if x.dtype == torch.uint8 else x


def augment_batch(x: Tensor, max_amount: float, key: str, step: int) -> Tensor:
    """Shift and zoom each image by random amounts of at most `max_amount`."""
    noise = torch.empty(len(x), 3).uniform_(-1, 1, generator=create_generator(key, "step", step))
    return shift_and_zoom(x, (max_amount * noise).to(x.device, non_blocking=x.is_cuda))


def shift_and_zoom(x: Tensor, amounts: Tensor) -> Tensor:
    """The only augmentation: a rotation, shear or flip could imitate the attribute.

    Both act on rows and columns separately, so bilinear sampling is two matrix products.
    x: (N, C, S, S); amounts: (N, 3), the two shifts and the zoom, as fractions of S -> (N, C, S, S)
    """
    side = x.shape[-1]
    edge = (side - 1) / 2
    grid = torch.arange(side, device=x.device) - edge
    shift, zoom = amounts[:, :2, None], amounts[:, 2:, None]
    positions = (grid * (1 + zoom) + side * shift).clamp(-edge, edge)  # (N, 2, S)
    weights = (1 - (positions[..., None] - grid).abs()).relu()  # (N, 2, S, S)
    return weights[:, :1] @ x @ weights[:, 1:].mT


def create_generator(key: str, *counter: object) -> torch.Generator:
    """Return a generator that `key` and `counter` seed. On the CPU, it suits every device."""
    return torch.Generator().manual_seed(int(compute_fingerprint(f"{key}/{counter}"), 16))


def compute_fingerprint(*parts: Tensor | np.ndarray | str) -> str:
    """Return the first 16 hexadecimal digits of the SHA-256 of the concatenated `parts`."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(os.fsencode(part) if isinstance(part, str) else np.asarray(part).tobytes())
    return digest.hexdigest()[:16]


# ---------------------------------------------------------------------------------- file formats
# A reader takes `part`, "train" or "test", and also returns whether the files are the official
# ones. They may be gzipped or not, and in the data directory itself or in its usual subdirectory.

NORB_URLS = [f"https://cs.nyu.edu/~{user}/data/norb-v1.0-small/" for user in ("ylclab", "yann")]
NORB_STEMS = {
    "train": "smallnorb-5x46789x9x18x6x2x96x96-training",
    "test": "smallnorb-5x01235x9x18x6x2x96x96-testing",
}
NORB_MD5 = {  # of the official file: gzipped, and uncompressed
    ("train", "dat"): ("66054832f9accfe74a0f4c36a75bc0a2", "8138a0902307b32dfa0025a36dfa45ec"),
    ("train", "cat"): ("23c8b86101fbf0904a000b43d3ed2fd9", "fd5120d3f770ad57ebe620eb61a0b633"),
    ("train", "info"): ("51dee1210a742582ff607dfd94e332e3", "19faee774120001fc7e17980d6960451"),
    ("test", "dat"): ("e4ad715691ed5a3a5f138751a4ceb071", "e9920b7f7b2869a8f1a12e945b2c166c"),
    ("test", "cat"): ("5aa791cd7e6016cf957ce9bdb93b8603", "fd5120d3f770ad57ebe620eb61a0b633"),
    ("test", "info"): ("a9454f3864d7fd4bb3ea7fc3eb84924e", "7c5b871cc69dcadec1bf6a18141f5edc"),
}
NORB_HEADERS = {  # the magic number, the element type and the dimension count of each file
    "dat": (0x1E3D4C55, "u1", 4),  # (N, cameras, H, W)
    "cat": (0x1E3D4C54, "<i4", 1),  # (N,)
    "info": (0x1E3D4C54, "<i4", 2),  # (N, 4): instance, elevation, azimuth and lighting
}

EMNIST_URL = "https://biometrics.nist.gov/cs_links/EMNIST/gzip.zip"
EMNIST_MD5 = "58c8d27c78d21e728a6bc7b3cc06412e"
EMNIST_IMAGE_COUNTS = {"train": 112_800, "test": 18_800}
EMNIST_SHA256 = {  # of the official files, gzipped
    "train-images-idx3": "74295e75e4e9fa2c102147460ee7eb763653d5132d883a84fb88932bfb8d2db4",
    "train-labels-idx1": "b46d41e5156a0a8aaaa4d18979fdd1588850fa8571018acffd5d93b325a7d6ed",
    "test-images-idx3": "117fc12b015e37ea98bfb2cbba3f77c3782c056cdbd219b87abfc8661d7135db",
    "test-labels-idx1": "a67cac948379b67270b9a4d0a01c8ec661598accf2f2b1964340b7c83cb175cd",
}


def read_smallnorb(root: Path, part: str) -> tuple[Toys, bool]:
    """Return the first camera's images, area-averaged to 32 x 32 pixels."""
    paths, matrices, is_official = {}, {}, True
    all_names = " and ".join(f"{stem}-{{dat,cat,info}}.mat" for stem in NORB_STEMS.values())
    for kind, header in NORB_HEADERS.items():
        name = f"{NORB_STEMS[part]}-{kind}.mat"
        download_md5, md5 = NORB_MD5[part, kind]
        urls = [f"{url}{name}.gz" for url in NORB_URLS]
        paths[kind] = ensure_file(root, f"smallnorb/{name}.gz", urls, download_md5, all_names)
        contents = read_file(paths[kind])
        matrices[kind] = parse_norb_matrix(contents, paths[kind], *header)
        is_official &= compute_checksum(contents) == md5

    images, labels, info = matrices.values()
    for kind in "cat", "info":
        if (row_count := len(matrices[kind])) != len(images):
            raise ValueError(f"{paths[kind]} has {row_count} rows for {len(images)} images")
    if not np.isin(labels, range(len(NORB_CLASSES))).all():
        raise ValueError(f"{paths['cat']} has categories outside 0 to 4")
    if info.shape[1] != 4 or set(info[:, 1]) != set(range(len(ELEVATIONS))):
        raise ValueError(f"{paths['info']} needs four columns, the second with elevations 0 to 8")

    chunks = (torch.tensor(chunk[:, :1]) for chunk in np.array_split(images, 25))
    x = torch.cat([F.adaptive_avg_pool2d(chunk.float(), 32).round().byte() for chunk in chunks])
    instances, elevation_indices = torch.tensor(info[:, :2]).long().T
    elevations = torch.tensor(ELEVATIONS)[elevation_indices]
    return Toys(x, torch.tensor(labels).long(), elevations, instances), is_official


def parse_norb_matrix(contents: bytes, path: Path, magic: int, dtype: str, ndim: int) -> np.ndarray:
    """The header is `magic`, `ndim` and max(3, `ndim`) sizes, as little-endian int32."""
    header = struct.Struct(f"<{2 + max(3, ndim)}i")
    try:
        actual_magic, actual_ndim, *sizes = header.unpack_from(contents)
        if (actual_magic, actual_ndim) != (magic, ndim) or math.prod(sizes) < 1:
            raise ValueError(f"its header lacks the magic number {magic:#x} and {ndim} sizes")
        return np.frombuffer(contents, dtype, offset=header.size).reshape(sizes[:ndim])
    except (ValueError, struct.error) as error:
        raise ValueError(f"{path} is truncated or not a smallNORB file ({error})") from error


def read_emnist(root: Path, part: str) -> tuple[LabelledImages, bool | None]:
    """Return upright images. Only gzipped files have checksums, so others are unverified (None)."""
    paths = {
        key: ensure_emnist_file(root, f"emnist-balanced-{key}-ubyte.gz")
        for key in (f"{part}-images-idx3", f"{part}-labels-idx1")
    }
    image_path, label_path = paths.values()
    x, y = read_idx_files(image_path, label_path, len(EMNIST_CLASSES))
    is_official = None
    if len(x) != EMNIST_IMAGE_COUNTS[part]:
        is_official = False
    elif image_path.suffix == label_path.suffix == ".gz":
        checksums = {key: compute_checksum(paths[key].read_bytes(), "sha256") for key in paths}
        is_official = checksums.items() <= EMNIST_SHA256.items()
    return (x.mT.contiguous(), y), is_official  # the files store each image transposed


def read_idx_files(image_path: Path, label_path: Path, class_count: int) -> LabelledImages:
    """Return the images (N, 1, 28, 28) and labels (N,) of two files in MNIST's format."""
    x, y = read_idx(image_path, ndim=3), read_idx(label_path, ndim=1).long()
    if x.shape[1:] != (28, 28):
        raise ValueError(f"{image_path} has shape {tuple(x.shape)}; expected 28x28 images")
    if len(y) != len(x):
        raise ValueError(f"{label_path} has {len(y)} labels for {len(x)} images")
    if y.max() >= class_count:
        raise ValueError(f"{label_path} has label {y.max()}, beyond the {class_count} classes")
    return x[:, None], y


def read_idx(path: Path, ndim: int) -> Tensor:
    """The header is a magic number and `ndim` sizes, as big-endian int32. The rest is uint8."""
    contents = read_file(path)
    try:
        magic, *shape = np.frombuffer(contents, ">u4", 1 + ndim).tolist()
        if magic != 0x800 + ndim:
            raise ValueError(f"magic number {magic:#x}, expected {0x800 + ndim:#x}")
        return torch.tensor(np.frombuffer(contents, np.uint8, offset=4 + 4 * ndim).reshape(shape))
    except ValueError as error:
        raise ValueError(f"{path} is truncated or not an IDX file ({error})") from error


def read_file(path: Path) -> bytes:
    """Return the contents of `path`, decompressed if it ends in .gz."""
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as file:
            return file.read()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{path} is truncated or not a gzip file ({error})") from error


def compute_checksum(contents: bytes, algorithm: str = "md5") -> str:
    return hashlib.new(algorithm, contents, usedforsecurity=False).hexdigest()


def describe_origin(*is_official: bool | None) -> str:
    """Return `Task.origin`, given whether each file is official; None means unverified."""
    if False in is_official:
        return "not official"
    return "official" if all(is_official) else "unverified"


# ---------------------------------------------------------------------------------- downloads

TIMEOUT_SECONDS = 30  # for each blocking socket operation
RETRY_DELAYS = 1, 3  # seconds before the second attempt, and before the third


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "cda"


def find_file(root: Path, path: Path) -> Path | None:
    """Return `path` or its uncompressed form, from its own directory or else from `root`."""
    names = path.name.removesuffix(".gz"), path.name
    candidates = [directory / name for directory in (path.parent, root) for name in names]
    return next(filter(Path.is_file, candidates), None)


def ensure_file(
    root: Path, relative_path: str, urls: Sequence[str], checksum: str, all_names: str = ""
) -> Path:
    """Return the path of a file below `root`. A missing one is downloaded from any of `urls`.

    If that fails, the error names `all_names`, the data set's gzipped files, or else this file.
    """
    path = root / relative_path
    if existing_path := find_file(root, path):
        return existing_path
    expected = f"{all_names}, gzipped or not," if all_names else path.name
    with download_file(urls, checksum, path.parent, f"put {expected} in {path.parent}") as download:
        return download.replace(path)


def ensure_emnist_file(root: Path, name: str) -> Path:
    """Like `ensure_file`, but one archive holds all four files. No existing file is replaced."""
    path = root / "EMNIST" / "raw" / name
    if existing_path := find_file(root, path):
        return existing_path
    names = [f"emnist-balanced-{key}-ubyte.gz" for key in EMNIST_SHA256]
    hint = f"put {', '.join(names)}, gzipped or not, in {path.parent}"
    with (
        download_file([EMNIST_URL], EMNIST_MD5, path.parent, hint) as download,
        zipfile.ZipFile(download) as archive,
    ):
        for member in map(path.with_name, names):
            if not find_file(root, member):
                Path(archive.extract(f"gzip/{member.name}", download.parent)).replace(member)
    return path


@contextmanager
def download_file(urls: Sequence[str], checksum: str, directory: Path, hint: str) -> Iterator[Path]:
    """Yield a verified download from the first of `urls` that works, in a temporary directory.

    That directory is inside `directory` and is removed on exit, so a partial file never has a
    final name. `checksum` is an MD5 or a SHA-256. On failure, `hint` says what to do manually.
    """
    try:
        directory.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=directory) as temporary_directory:
            path = Path(temporary_directory, "download")
            for url in urls[:-1]:
                with suppress(OSError, HTTPException):
                    fetch_with_retries(url, checksum, path)
                    break
            else:
                fetch_with_retries(urls[-1], checksum, path)
            yield path
    except (OSError, HTTPException) as error:
        raise OSError(f"could not download {urls[-1]} ({error}); {hint}") from error


def fetch_with_retries(url: str, checksum: str, path: Path) -> None:
    """Retry after each of `RETRY_DELAYS`, unless the HTTP status is permanent, such as 404."""
    for delay in RETRY_DELAYS:
        try:
            return fetch_file(url, checksum, path)
        except (OSError, HTTPException) as error:
            if isinstance(error, HTTPError) and error.code < 500 and error.code not in (408, 429):
                raise
        time.sleep(delay)
    fetch_file(url, checksum, path)


def fetch_file(url: str, checksum: str, path: Path) -> None:
    """Download `url` to `path`, and raise OSError unless its digest equals `checksum`."""
    algorithm = "MD5" if len(checksum) == 32 else "SHA256"
    digest = hashlib.new(algorithm, usedforsecurity=False)
    request = Request(url, headers={"User-Agent": "continuous-domain-adaptation"})
    with (
        urlopen(request, timeout=TIMEOUT_SECONDS) as response,
        path.open("wb") as file,
        torch.hub.tqdm(total=response.length, unit="B", unit_scale=True, leave=False) as progress,
    ):
        while chunk := response.read(2**16):
            digest.update(chunk)
            progress.update(file.write(chunk))
    if digest.hexdigest() != checksum:
        actual = f"{path.stat().st_size} bytes with {algorithm} {digest.hexdigest()}"
        raise OSError(f"received {actual}, expected {checksum}")
