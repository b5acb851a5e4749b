"""Classifying images with `--predict` and `Classifier`."""

import io
import json
import shutil
from contextlib import redirect_stdout
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from PIL import Image
from support import IMAGE_FLAGS, load_result, write_smallnorb

import cda
import data
from cda_toolkit import cli
from harness.images.decoding import ImageFiles
from harness.predict import Classifier

JSON_SPECIAL_TEXT = st.text('\n\r"{}[],: \\é', max_size=6)
RECORDS = st.dictionaries(JSON_SPECIAL_TEXT, JSON_SPECIAL_TEXT | st.floats(0, 1), min_size=1)


def parse_json_lines(output):
    return [json.loads(line) for line in output.out.splitlines()]


def test_predict_prints_json_line_per_image_without_training_data(run_command, image_directory):
    run_command(f"{IMAGE_FLAGS} --steps 40 --out run")
    (image_directory / "z").rename("new é")
    shutil.rmtree(image_directory)
    Path("new é/.DS_Store").touch()
    predictions = parse_json_lines(run_command("--out run --predict", "new é", "new é/right/3.png"))
    assert len(predictions) == 11 and load_result()["accuracy"] == 100
    for line in predictions:
        assert list(line) == ["path", "class", "confidence"]
        assert Path(line["path"]).is_file() and Path(line["path"]).parent.name == line["class"]
        assert 0.5 < line["confidence"] <= 1
    assert list(Classifier("run", "cpu").predict("new é")) == predictions[:10]


def test_predict_preprocesses_image_file_like_training_images(run_command):
    stored = write_smallnorb(Path("files"), "", cameras=2, side=96)["test"]["dat"]
    run_command("--dataset smallnorb --data-dir files --steps 20 --batch-size 4 --out run")
    Image.fromarray(stored[0, 0]).convert("RGB").save("toy.png")
    classifier = Classifier("run", "cpu")
    task = data.load_task(data.DataConfig("smallnorb", data_dir="files"))
    task_input = task.test_domains[0].inputs[:1]
    file_input = ImageFiles(["toy.png"], classifier.fitted.input_spec)[torch.arange(1)]
    assert (file_input.int() - task_input).abs().max() <= 1
    probabilities = cda.predict(classifier.model, task_input / 255)[0]
    [line] = classifier.predict("toy.png")
    assert line["class"] == classifier.classes[probabilities.argmax()]
    assert line["confidence"] == pytest.approx(probabilities.max().item(), abs=2e-3)


def test_predict_error_names_invalid_input(run_command, run_failing_command, image_directory):
    run_command(f"{IMAGE_FLAGS} --steps 1 --out run")
    Path("empty").mkdir()
    Path("broken.jpg").write_text("no")
    for name in "empty", "broken.jpg", "missing.png":
        assert name in run_failing_command(f"--out run --predict {name}")


def test_predict_reports_skipped_files(run_command, image_directory):
    run_command(f"{IMAGE_FLAGS} --steps 1 --out run")
    for name in "IMG_1.HEIC", "scan":
        (image_directory / "p" / name).touch()
    output = run_command("--out run --predict photos/p")
    assert (
        len(parse_json_lines(output)) == 10
        and "p/IMG_1.HEIC" in output.err
        and "p/scan" in output.err
    )


def test_12_bit_and_8_bit_images_give_equal_predictions(run_command, image_directory):
    for path in image_directory.rglob("*.png"):
        grey = Image.open(path).convert("L")
        grey.save(path)
        pixels = (np.asarray(grey) * (4095 / 255)).round().astype(np.uint16)
        Path("12-bit", path).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save("12-bit" / path)
    predictions_by_depth = []
    for root in "photos", "12-bit/photos":
        run_command(f"{IMAGE_FLAGS} --steps 5 --data-dir {root} --out {root}-run")
        predictions = parse_json_lines(run_command(f"--out {root}-run --predict {root}/z"))
        predictions_by_depth.append([(line["class"], line["confidence"]) for line in predictions])
    assert predictions_by_depth[0] == predictions_by_depth[1] != []


def test_paths_pil_images_and_tensors_give_equal_predictions(run_command, image_directory):
    run_command(f"{IMAGE_FLAGS} --steps 20 --out run")
    classifier = Classifier("run", "cpu")
    paths = sorted((image_directory / "p").iterdir())
    pil_images = [Image.open(path) for path in paths]
    x = torch.from_numpy(np.stack(pil_images)).permute(0, 3, 1, 2)
    expected = [(line["class"], line["confidence"]) for line in classifier.predict(paths)]
    for inputs in pil_images, x, x / 255, list(x), x.numpy():
        lines = list(classifier.predict(inputs))
        assert [(line["class"], line["confidence"]) for line in lines] == expected
        assert [line["row"] for line in lines] == list(range(1, 11))
    for invalid_input in x.float(), x.permute(0, 2, 3, 1):
        with pytest.raises(ValueError, match="images must be"):
            next(classifier.predict(invalid_input))


@given(st.lists(RECORDS, max_size=4))
@example([{"row": i} for i in range(1025)])
def test_print_json_lines_matches_json_dumps_per_record(records):
    with redirect_stdout(io.StringIO()) as printed:
        cli.print_json_lines(iter(records))
    expected = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    assert printed.getvalue() == expected
