"""Reading a directory of images, with `--dataset folder` and `--dataset faces`."""

import shutil
import tempfile
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from support import IMAGE_FLAGS, load_result, write_domains, write_image

from cda_toolkit import storage
from cda_toolkit.dataset import UNKNOWN
from harness import datasets
from harness.images import decoding
from harness.settings import resolve_settings


def load_task(dataset, **overrides):
    return datasets.load_dataset(resolve_settings(dataset=dataset, **overrides))


def load_directory_task(**overrides):
    return load_task("folder", data_dir="photos", size=8, **overrides)


def load_domain_summary():
    return [(d["name"], d["role"], d["count"]) for d in load_result()["domains"]]


def test_named_sources_assign_source_probe_and_unseen_roles(run_command, image_directory):
    # The batch size exceeds the 10 images of a domain.
    assert run_command(f"{IMAGE_FLAGS} --steps 40 --batch-size 16 --out run").status == 0
    assert load_domain_summary() == [
        ("a", "source", 0),
        ("b", "source", 0),
        ("p", "probe", 0),
        ("z", "unseen", 10),
    ]
    assert load_result()["accuracy"] == 100


def test_run_without_test_images_trains_and_reports_no_accuracy(run_command, image_directory):
    shutil.rmtree(image_directory / "z")
    output = run_command(f"{IMAGE_FLAGS} --steps 2 --out run")
    assert output.status == 0 and "nothing labelled to score" in output.out
    assert load_result()["accuracy"] is None
    assert storage.load_checkpoint(Path("run"))["step"] == 2


def test_probe_domain_evaluates_its_labelled_images(run_command, image_directory):
    (image_directory / "z/left").rename(image_directory / "p/left")
    run_command(f"{IMAGE_FLAGS} --steps 2 --out run")
    assert load_domain_summary()[2:] == [("p", "probe", 5), ("z", "unseen", 5)]


def test_split_orders_domains_numerically(run_command):
    write_domains(Path("photos"), ["5", "22.5", "-10", "100", "60"])
    run_command("--dataset folder --data-dir photos --split P2S3 --steps 2 --out run")
    roles = {"-10": "unseen", "5": "source", "22.5": "probe", "60": "probe", "100": "source"}
    assert load_domain_summary() == [(name, role, 2) for name, role in roles.items()]


def test_sources_accept_negative_names_and_trailing_slash(run_command):
    write_domains(Path("photos"), ["-10", "5", "22.5"], ["100"])
    run_command("--dataset folder --data-dir photos --sources -10 22.5/ --steps 2 --out run")
    assert [role for _, role, _ in load_domain_summary()] == ["source", "unseen", "source", "probe"]


def test_hidden_and_system_files_are_ignored(image_directory):
    expected = load_directory_task(sources=["a", "b"])
    for directory in (
        image_directory,
        image_directory / "a",
        image_directory / "a/left",
        image_directory / "p",
    ):
        for name in ".DS_Store", "._0.jpg", "Thumbs.db", "__MACOSX/0.png", ".thumbnails/0.png":
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_bytes(b"\0\5\26\7")
    (image_directory / "a/empty").mkdir()
    (image_directory / "a/left/0.png").rename(image_directory / "a/left/0.PNG")
    actual = load_directory_task(sources=["a", "b"])
    assert (actual.fingerprint, actual.classes) == (expected.fingerprint, expected.classes)
    assert actual.notes == ()


def test_skipped_files_are_reported(run_command, image_directory):
    (image_directory / "a/left/IMG_1.HEIC").touch()
    assert "IMG_1.HEIC" in run_command(f"{IMAGE_FLAGS} --steps 1").err


def test_classes_are_matched_by_name_across_domains(image_directory):
    shutil.rmtree(image_directory / "b/left")
    (image_directory / "z/left").rename(image_directory / "z/another")
    task = load_directory_task(sources=["a", "b"])
    assert task.classes == ("left", "right")
    assert task.sources[1].labels.tolist() == [1] * 5
    assert task.test_domains[0].labels.tolist() == [UNKNOWN] * 5 + [1] * 5
    assert task.notes == ("classes that no source has count as errors: another",)


def test_domain_and_class_names_are_preserved(run_command):
    names = ["1e3", "$\\frac$", "café au lait", "北"]
    write_domains(Path("photos"), ["a", "b", *names], "p", classes=("007", "é"), count=1)
    Path("photos/b/é").rename(unicodedata.normalize("NFD", "photos/b/é"))  # as macOS writes it
    output = run_command(f"{IMAGE_FLAGS} --steps 1 --out run")
    assert (output.status, output.err) == (0, "")
    assert all(name in output.out for name in names)
    assert set(names) < {domain["name"] for domain in load_result()["domains"]}
    assert storage.load_checkpoint(Path("run"))["classes"] == ["007", "é"]


def test_streamed_and_in_memory_images_train_identical_weights(
    run_command, image_directory, monkeypatch
):
    run_command(f"{IMAGE_FLAGS} --steps 5 --out in_memory")
    assert isinstance(load_directory_task(sources=["a", "b"]).probes[0].inputs, torch.Tensor)
    monkeypatch.setattr(decoding, "MEMORY_LIMIT", 0)
    assert not isinstance(load_directory_task(sources=["a", "b"]).probes[0].inputs, torch.Tensor)
    run_command(f"{IMAGE_FLAGS} --steps 5 --out streamed")
    in_memory, streamed = (
        storage.load_checkpoint(Path(name)) for name in ("in_memory", "streamed")
    )
    weights = [name for name in in_memory["trainer"] if name.startswith("model.")]
    assert all(
        torch.equal(in_memory["trainer"][name], streamed["trainer"][name]) for name in weights
    )
    assert in_memory["data"] == streamed["data"]
    assert load_result("in_memory")["domains"] == load_result("streamed")["domains"]


@pytest.mark.parametrize(
    ("modify_files", "arguments", "expected_message"),
    [
        (lambda: Path("photos/z/left/1.png").write_text("no"), "", "1.png: it is corrupt"),
        (lambda: Path("photos/p/00.png").rename("photos/a/00.png"), "", "00.png is in a source"),
        (lambda: shutil.rmtree("photos/p"), "", "cda needs probes"),
        (lambda: [shutil.rmtree(f"photos/{d}/left") for d in "abz"], "", "two classes"),
        (lambda: None, "--sources a c", "no domain named c has images; the domains are a, b, p, z"),
        (lambda: None, "--sources a a", "needs different domains"),
        (lambda: None, "--method oracle", "probes' labels"),
        (lambda: None, "--out photos/run", "inside --data-dir"),
        (lambda: None, "--data-dir photos/p", "has no images in"),
    ],
)
def test_invalid_directory_error_names_cause(
    run_failing_command, image_directory, modify_files, arguments, expected_message
):
    modify_files()
    assert expected_message in run_failing_command(f"{IMAGE_FLAGS} --steps 1 {arguments}")


@pytest.mark.parametrize(
    ("labelled", "unlabelled", "expected_message"),
    [
        (["1", "2", "night"], [], "named by number, unlike night"),
        (["1", "3"], ["2"], "every image labelled"),
        (["1", "2", "2.0"], [], "2 and 2.0 are named by the same number"),
        (["1"], [], "both sources at 1"),
    ],
)
def test_unsplittable_directory_error_names_cause(
    run_failing_command, labelled, unlabelled, expected_message
):
    write_domains(Path("photos"), labelled, unlabelled)
    assert expected_message in run_failing_command("--dataset folder --data-dir photos")


@pytest.mark.parametrize("data_dir", ["sets", "sets/faces"])
def test_faces_split_keeps_all_ages_of_image_together(data_dir):
    write_domains(Path("sets/faces"), [str(age) for age in range(0, 91, 10)], classes="xyz")
    for path in Path("sets/faces").rglob("*.png"):  # the colour identifies the image at any age
        Image.new("RGB", (8, 8), (ord(path.parent.name), int(path.stem), int(path.parts[2]))).save(
            path
        )
    task = load_task("faces", data_dir=data_dir)
    train_images, test_images = (
        {tuple(x[:2, 0, 0].tolist()) for domain in domain_list for x in domain.inputs}
        for domain_list in (task.sources + task.probes, task.test_domains)
    )
    assert (len(train_images), len(test_images), len(train_images | test_images)) == (12, 3, 15)
    assert ([d.name for d in task.sources], len(task.probes)) == (["10", "80"], 3)


def test_faces_rejects_file_names_that_differ_by_age(run_failing_command):
    write_domains(Path("faces"), ["0", "10", "20"])
    for path in list(Path("faces").rglob("*.png")):
        path.rename(path.with_stem(f"{path.stem}_age{path.parts[1]}"))
    assert "same file name at every age" in run_failing_command("--dataset faces --data-dir faces")


def collect_image_bytes(domain_list):
    return {x.numpy().tobytes() for domain in domain_list for x in domain.inputs}


# The domain, the class and the file index of an image.
IMAGE_KEYS = st.tuples(
    st.sampled_from("0123"), st.sampled_from(["left", "right"]), st.integers(0, 4)
)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(IMAGE_KEYS, IMAGE_KEYS, st.sampled_from(["png", "bmp"])), max_size=20),
    st.booleans(),
)
def test_training_and_test_images_are_disjoint_despite_duplicates(copies, use_split):
    with tempfile.TemporaryDirectory() as root:
        write_domains(Path(root), "0123")
        for i, (original, (domain, label, _), suffix) in enumerate(copies):
            with Image.open("{}/{}/{}/{}.png".format(root, *original)) as image:
                image.save(f"{root}/{domain}/{label}/copy {i}.{suffix}")
        sources = None if use_split else ["0", "3"]
        task = load_task("folder", data_dir=root, sources=sources, size=8)
    test_images = collect_image_bytes(task.test_domains)
    assert test_images and test_images.isdisjoint(collect_image_bytes(task.sources + task.probes))


def test_duplicates_of_training_images_are_excluded_and_counted(run_command, image_directory):
    shutil.copytree(image_directory / "a", image_directory / "copy")
    shutil.copy(image_directory / "b/left/0.png", image_directory / "z/left/renamed.png")
    shutil.copy(image_directory / "p/00.png", image_directory / "z/left/probe.png")
    output = run_command(f"{IMAGE_FLAGS} --steps 1 --out run")
    assert (
        "excluded 12 duplicates of training images from evaluation: 10 in copy, 2 in z"
        in output.err
    )
    assert [row for row in load_domain_summary() if row[2]] == [("z", "unseen", 10)]


def test_faces_excludes_other_ages_of_training_images():
    write_domains(Path("faces"), ["0", "10", "20"])
    write_image(Path("faces/10/left/new.png"), 0, np.random.default_rng(1))
    task = load_task("faces", data_dir="faces", sources=["0", "20"])
    assert [len(domain.inputs) for domain in task.test_domains] == [1]
    assert "excluded 10 " in task.notes[0]


def move_paths(*pairs):
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        Path("photos", old).rename("temporary")
        Path("photos", new).parent.mkdir(parents=True, exist_ok=True)
        Path("temporary").rename(Path("photos", new))


@pytest.mark.parametrize(
    ("moves", "expected_message"),
    [
        *(
            (["b/left", f"b/{name}"], f"a/left and photos/b/{name}")
            for name in ("Left", "lefts", "left ")
        ),
        (["z/left", "z/LEFT"], "a/left and photos/z/LEFT"),
        (["a", "a/images"], "a/images/left"),
        (["z", "z/test"], "z/test/left"),
        (["a", "a/images", "b", "b/images", "z", "z/images"], "a/images/left"),
        (["a", "a/train", "z", "a/val", "b", "b/train"], "a/train/left"),
        (["p", "p/2024-05-01"], "p/2024-05-01 is not a source class"),
        (["b/left", "b/monday", "b/right", "b/tuesday"], "a/left and b/monday"),
    ],
)
def test_ambiguous_class_directory_error_names_path(
    run_failing_command, image_directory, moves, expected_message
):
    move_paths(*moves)
    assert expected_message in run_failing_command(f"{IMAGE_FLAGS} --steps 1")


def test_classes_allow_subdirectories_and_similar_names_in_one_domain():
    write_domains(Path("photos"), "ab", "p", classes=("x_y", "x-y"))
    move_paths("a/x_y", "a/x_y/roll 1", "b/x_y", "b/x_y/roll 1", "a/x-y/0.png", "a/x-y/more/0.png")
    assert load_directory_task(sources=["a", "b"]).classes == ("x-y", "x_y")


def test_class_with_only_unsupported_files_is_rejected(run_failing_command, image_directory):
    for path in list((image_directory / "b/left").iterdir()):
        path.rename(path.with_suffix(".HEIC"))
    assert "b/left/0.HEIC" in run_failing_command(IMAGE_FLAGS)


@pytest.mark.parametrize("same_names", [True, False])
def test_split_rejects_classes_without_training_images(run_failing_command, same_names):
    write_domains(Path("photos"), "01234", classes="vwxyz", count=1)
    if not same_names:
        for path in list(Path("photos").rglob("*.png")):
            path.rename(path.with_stem(path.parts[1]))
    assert "classes that have no training image" in run_failing_command(
        "--dataset folder --data-dir photos --steps 1"
    )


@pytest.mark.parametrize(("sources", "count"), [("1", 1), ("1..3", 3), ("..1 3 4", 3)])
def test_sources_accept_one_name_or_ranges(run_command, sources, count):
    write_domains(Path("photos"), "12345", "9")
    run_command(f"{IMAGE_FLAGS} --sources {sources} --steps 40 --out run")
    assert [d["role"] for d in load_result()["domains"]].count("source") == count
    assert load_result()["accuracy"] == 100


def test_validate_holds_out_fifth_of_named_sources(image_directory):
    task = load_directory_task(sources=["a", "b"], validate=True)
    assert [len(d.inputs) for d in task.sources + task.test_domains] == [8, 8, 2, 2]
    assert task.target_names == ["a", "b"]


def test_backtest_adds_test_images_as_unlabelled_probes(image_directory):
    task = load_directory_task(sources=["a", "b"], backtest=True)
    assert [(d.name, d.labels) for d in task.probes] == [("p", None), ("z", None)]
    assert torch.equal(task.probes[1].inputs, task.test_domains[0].inputs)
