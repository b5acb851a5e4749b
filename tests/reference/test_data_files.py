import gzip
from pathlib import Path

import numpy as np
import pytest
import torch
from readers import download, emnist, fgnet, glyphs, smallnorb
from support import (
    encode_idx,
    encode_norb_matrix,
    write_emnist,
    write_fgnet,
    write_file,
    write_smallnorb,
)

import data

ROOT = Path("files")


@pytest.mark.parametrize(
    ("subdirectory", "suffix"), [("smallnorb", ".gz"), ("smallnorb", ""), ("", "")]
)
def test_smallnorb_reads_gzipped_and_uncompressed_files(subdirectory, suffix):
    written = write_smallnorb(ROOT / subdirectory, suffix)["test"]
    samples = smallnorb.read_part(ROOT, "test")
    assert np.array_equal(samples.images, written["dat"])
    assert samples.labels.tolist() == written["cat"].tolist()
    assert samples.instances.tolist() == written["info"][:, 0].tolist()
    assert samples.elevations.tolist() == (30 + 5 * written["info"][:, 1]).tolist()
    assert samples.is_official is False


def test_smallnorb_area_averages_first_camera():
    stored = write_smallnorb(ROOT, "", cameras=2, side=96)["train"]["dat"]
    expected = stored[:, :1].reshape(-1, 1, 32, 3, 32, 3).mean((3, 5)).round()
    assert np.array_equal(smallnorb.read_part(ROOT, "train").images, expected)


CORRUPTIONS = {
    "empty": lambda raw: b"",
    "truncated header": lambda raw: raw[:6],
    "truncated body": lambda raw: raw[:-9],
    "trailing bytes": lambda raw: raw + b"more",
    "HTML page": lambda raw: b"<!doctype html><title>403 Forbidden</title>" * 9,
    "zeros": lambda raw: bytes(len(raw)),
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("suffix", ["", ".gz"])
@pytest.mark.parametrize("dataset", ["smallnorb", "emnist"])
def test_corrupt_file_error_names_file(run_failing_command, dataset, suffix, corruption):
    writers = {"smallnorb": write_smallnorb, "emnist": write_emnist}
    writers[dataset](ROOT, suffix)
    for path in ROOT.iterdir():
        original = path.read_bytes()
        path.write_bytes(CORRUPTIONS[corruption](original))
        assert path.name in run_failing_command(f"--dataset {dataset} --data-dir files")
        path.write_bytes(original)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("cat", np.zeros(7, "<i4"), "7 rows for 225 images"),
        ("cat", np.full(225, 5, "<i4"), "categories outside"),
        ("cat", np.zeros((225, 4), "<i4"), "header"),
        ("info", np.zeros((225, 4), "<i4"), "elevations 0 to 8"),
    ],
)
def test_smallnorb_invalid_contents_error_names_file(kind, values, message):
    write_smallnorb(ROOT, "")
    write_file(ROOT / f"{smallnorb.STEMS['train']}-{kind}.mat", encode_norb_matrix(values))
    with pytest.raises(ValueError, match=f"training-{kind}.mat.*{message}"):
        smallnorb.read_part(ROOT, "train")


@pytest.mark.parametrize(
    ("subdirectory", "suffix"), [("EMNIST/raw", ""), ("EMNIST/raw", ".gz"), ("", "")]
)
def test_emnist_reads_upright_images_gzipped_or_not(subdirectory, suffix):
    stored, labels = write_emnist(ROOT / subdirectory, suffix)["train"]
    paths_before = set(ROOT.rglob("*"))
    characters = emnist.read_part(ROOT, "train")
    assert np.array_equal(characters.images[:, 0], stored.transpose(0, 2, 1))
    assert characters.labels.tolist() == labels.tolist()
    assert characters.is_official is False
    assert set(ROOT.rglob("*")) == paths_before  # so the directory may be read-only


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("labels-idx1", np.zeros(7, np.uint8), "7 labels for 240 images"),
        ("labels-idx1", np.full(240, 47, np.uint8), "beyond the 47 classes"),
        ("labels-idx1", np.zeros((240, 28, 28), np.uint8), "not an IDX file"),
        ("images-idx3", np.zeros((240, 32, 32), np.uint8), "28x28"),
    ],
)
def test_emnist_invalid_contents_error_names_file(name, values, message):
    write_emnist(ROOT)
    write_file(ROOT / f"emnist-balanced-train-{name}-ubyte", encode_idx(values))
    with pytest.raises(ValueError, match=f"train-{name}.*{message}"):
        emnist.read_part(ROOT, "train")


def test_emnist_origin_depends_on_checksums(monkeypatch):
    def load_origin():
        return data.load_task(data.DataConfig("emnist", data_dir="files")).origin

    write_emnist(ROOT, ".gz")
    monkeypatch.setattr(emnist, "IMAGE_COUNTS", {"train": 240, "test": 47})
    assert load_origin() == "not official"
    for key, name in emnist.FILE_NAMES.items():
        monkeypatch.setitem(
            emnist.SHA256, key, download.compute_checksum(ROOT / f"{name}.gz", "sha256")
        )
    assert load_origin() == "official"
    for path in list(ROOT.iterdir()):
        write_file(path.with_suffix(""), gzip.decompress(path.read_bytes()))
    assert load_origin() == "unverified"


@pytest.mark.parametrize("subdirectory", ["FGNET/images", "images", ""])
def test_fgnet_parses_person_and_age_group_from_file_name(subdirectory):
    write_fgnet(ROOT / subdirectory)
    records, is_official = fgnet.list_images(ROOT)
    parsed = {record.name: (record.label, record.domain) for record in records}
    assert len(parsed) == 90 and not is_official
    assert parsed["001A02"] == ("001", "0-2")
    assert parsed["004A03b"] == ("004", "3-5")
    assert parsed["005A69"] == ("005", "32+")
    task = data.load_task(data.DataConfig("fgnet", data_dir="files"))
    assert [domain.name for domain in task.sources] == ["3-5", "23-31"]
    assert tuple(domain.name for domain in task.test_domains) == fgnet.DOMAIN_NAMES


def test_glyphs_are_deterministic_balanced_and_distinct():
    x, y = glyphs.generate_images(4, seed=0)
    same_seed_x, _ = glyphs.generate_images(4, seed=0)
    other_seed_x, _ = glyphs.generate_images(4, seed=1)
    assert torch.equal(x, same_seed_x)
    assert y.bincount().tolist() == [4] * 10
    assert len(torch.cat([x, other_seed_x]).unique(dim=0)) == 80
