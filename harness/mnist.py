"""Two benchmarks of gradual drift on rotated MNIST (LeCun, Cortes and Burges)."""

from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from . import data

URL = "https://ossci-datasets.s3.amazonaws.com/mnist"
MD5 = {  # of each official file: gzipped, and uncompressed
    "train-images-idx3": ("f68b3c2dcbeaaa9fbdd348bbdeb94873", "6bbc9ace898e44ae57da46a324031adb"),
    "train-labels-idx1": ("d53e105ee54ea40749a09fcbcd1e9432", "a25bea736e30d166cdddb491f175f624"),
    "t10k-images-idx3": ("9fb629c4189551a2d022fa330f9573f3", "2646ac647ad5339dbf082846283269ea"),
    "t10k-labels-idx1": ("ec29112dd5afa0611ce80d1b7f02629c", "27ae3e4e09519cfbb04c329615203637"),
}


def load_mnist_gradual(config: data.DataConfig) -> data.Task:
    """Load the rotating MNIST benchmark of Kumar et al., 2020. No image is used twice.

    The source is 5,000 images at 0-5 degrees, followed by 21 probes of 2,000 images. The test
    domain is 2,000 images at 55-60 degrees; `config.validate` selects a different 2,000.
    """
    (x, y), is_official = read_mnist(config.data_directory, "train")
    generator = torch.Generator().manual_seed(config.seed)
    order = torch.randperm(len(x), generator=generator)
    *subsets, test_subset, validation_subset = order[:51_000].split([5000] + 23 * [2000])
    subsets.append(validation_subset if config.validate else test_subset)
    angle_ranges = pairwise([0, *torch.linspace(5, 55, 22).tolist(), 60])
    domains = [
        make_rotation_domain(x[indices], y[indices], low, high, generator)
        for indices, (low, high) in zip(subsets, angle_ranges, strict=True)
    ]
    return build_task(domains[:-1], domains[-1:], [x, y], is_official)


def load_mnist_bands(config: data.DataConfig) -> data.Task:
    """Load the rotating MNIST benchmark of Wang et al., 2020: eight ranges of 45 degrees.

    The first range is the source; the other seven are probes, and are evaluated. Each range
    trains on the whole training file and is evaluated on the test file. With `config.validate`,
    the last 5,000 training images are held out and replace the test file.
    """
    (x, y), is_official = read_mnist(config.data_directory, "train")
    if config.validate:
        (x, y), test = (x[:-5000], y[:-5000]), (x[-5000:], y[-5000:])
    else:
        test, test_is_official = read_mnist(config.data_directory, "test")
        is_official &= test_is_official
    generator = torch.Generator().manual_seed(config.seed)
    bands = list(pairwise(range(0, 361, 45)))
    train_domains = [make_rotation_domain(x, y, low, high, generator) for low, high in bands]
    test_domains = [make_rotation_domain(*test, low, high, generator) for low, high in bands[1:]]
    return build_task(train_domains, test_domains, [x, y, *test], is_official)


def make_rotation_domain(
    x: Tensor, y: Tensor, low: float, high: float, generator: torch.Generator
) -> data.Domain:
    """Rotate each image of `x` by an angle from U(`low`, `high`), rounded to 0.1 degrees."""
    decidegrees = torch.empty(len(x)).uniform_(10 * low, 10 * high, generator=generator).round()
    rotated = torch.empty_like(x)
    for value in decidegrees.unique().tolist():
        indices = (decidegrees == value).nonzero()[:, 0]
        rotated[indices] = data.TransformedImages(data.rotate_images, x, value / 10)[indices]
    return data.Domain(f"{low:.3g}..{high:.3g}", (low + high) / 2, rotated, y)


def build_task(
    train: list[data.Domain], test: list[data.Domain], tensors: list[Tensor], is_official: bool
) -> data.Task:
    """The first of `train` is the source, and the others are probes. `tensors` are hashed."""
    return data.Task(
        classes=tuple("0123456789"),
        sources=train[:1],
        probes=train[1:],
        test_domains=test,
        target_names=[domain.name for domain in test],
        attribute=data.ROTATION,
        fingerprint=data.compute_fingerprint(*tensors),
        origin=data.describe_origin(is_official),
    )


def read_mnist(root: Path, part: str) -> tuple[data.LabelledImages, bool]:
    """Read `part`, "train" or "test", and return whether its uncompressed files are official."""
    stem = {"train": "train", "test": "t10k"}[part]
    paths, is_official = [], True
    all_names = ", ".join(f"{key}-ubyte" for key in MD5)
    for key in f"{stem}-images-idx3", f"{stem}-labels-idx1":
        name, (download_md5, md5) = f"{key}-ubyte.gz", MD5[key]
        urls = [f"{URL}/{name}"]
        paths.append(data.ensure_file(root, f"MNIST/raw/{name}", urls, download_md5, all_names))
        is_official &= data.compute_checksum(data.read_file(paths[-1])) == md5
    return data.read_idx_files(paths[0], paths[1], class_count=10), is_official


LOADERS = {"mnist-gradual": load_mnist_gradual, "mnist-bands": load_mnist_bands}
