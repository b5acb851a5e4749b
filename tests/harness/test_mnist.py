"""MNIST's reader, on synthetic files in its format."""

import gzip
import hashlib
from pathlib import Path

import numpy as np
import pytest
from support import encode_idx, write_file

from harness import mnist

IMAGES = np.random.default_rng(0).integers(256, size=(20, 28, 28), dtype=np.uint8)
LABELS = np.arange(20, dtype=np.uint8) % 10


def write_mnist(directory, labels=LABELS, suffix=".gz"):
    files = {"t10k-images-idx3-ubyte": IMAGES, "t10k-labels-idx1-ubyte": labels}
    return [
        write_file(directory / f"{name}{suffix}", encode_idx(values))
        for name, values in files.items()
    ]


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_mnist_reads_stored_values(suffix):
    write_mnist(Path("MNIST/raw"), suffix=suffix)
    (images, labels), is_official = mnist.read_mnist(Path(), "test")
    assert (images[:, 0].numpy() == IMAGES).all() and labels.tolist() == [*LABELS]
    assert is_official is False


def test_mnist_downloads_once_and_verifies_checksums(server, monkeypatch):
    monkeypatch.setattr(mnist, "URL", server.url.rstrip("/"))
    paths = write_mnist(server.directory)
    with pytest.raises(OSError, match="with MD5"):
        mnist.read_mnist(Path("datasets"), "test")
    for path in paths:
        uncompressed_md5 = hashlib.md5(gzip.decompress(path.read_bytes())).hexdigest()
        monkeypatch.setitem(
            mnist.MD5,
            path.name.removesuffix("-ubyte.gz"),
            (hashlib.md5(path.read_bytes()).hexdigest(), uncompressed_md5),
        )
    server.requests.clear()
    assert all(mnist.read_mnist(Path("datasets"), "test")[1] for _ in range(2))
    assert len(server.requests) == 2


@pytest.mark.parametrize(
    ("labels", "expected_message"),
    [
        (LABELS[:5], "has 5 labels for 20 images"),
        (LABELS + 1, "has label 10, beyond the 10 classes"),
    ],
)
def test_mnist_rejects_invalid_labels(labels, expected_message):
    write_mnist(Path(), labels)
    with pytest.raises(ValueError, match=expected_message):
        mnist.read_mnist(Path(), "test")


def test_mnist_real_files_are_official(real_data):
    if not (real_data / "MNIST").is_dir():
        pytest.skip("CDA_TEST_DATA has no MNIST")
    assert mnist.read_mnist(real_data, "test")[1]
