"""Benchmarks of an exported model in ONNX Runtime. Their reference is the estimator."""

import pickle
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import torch

import cda

from ..estimator import DriftClassifier
from ..export import ONNX_PACKAGES, export_run
from . import Benchmark, Case, interfaces


def export_estimator(directory: Path) -> tuple[DriftClassifier, Path]:
    """Fit a default model on the CPU. Return it, and the path of its ONNX file."""
    x, y = interfaces.generate_frame(interfaces.TRAINING_ROW_COUNT, interfaces.CLASS_COUNT)
    estimator = interfaces.fit_estimator(x, y, torch.device("cpu"))
    estimator.save(directory / "run")
    export_run(directory / "run", directory / "model.onnx")
    return estimator, directory / "model.onnx"


def prepare_loading(_: torch.device, directory: Path) -> Benchmark:
    """A new process that loads the model, from start to exit."""
    estimator, onnx_path = export_estimator(directory)
    pickle_path = directory / "model.pickle"
    pickle_path.write_bytes(pickle.dumps(estimator))
    load_onnx = "import sys, onnxruntime; onnxruntime.InferenceSession(sys.argv[1])"
    load_pickle = (
        "import sys, pickle; sys.path.append(sys.argv[2]); pickle.load(open(sys.argv[1], 'rb'))"
    )
    run_script = partial(interfaces.run_python, "-c")
    return Benchmark(
        {"ONNX Runtime": partial(run_script, load_onnx, onnx_path)},
        {"pickle": partial(run_script, load_pickle, pickle_path, Path(cda.__file__).parent)},
    )


def prepare_prediction(row_count: int, _: torch.device, directory: Path) -> Benchmark:
    """A data frame to probabilities, in one call."""
    import onnxruntime

    estimator, onnx_path = export_estimator(directory)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(onnx_path, options)
    frame = interfaces.generate_frame(row_count, interfaces.CLASS_COUNT)[0]

    def run_session() -> np.ndarray:
        rows = frame.assign(site=frame.site.cat.codes).to_numpy(float)
        return session.run(None, {"input": rows})[0]

    return Benchmark(
        {"ONNX Runtime": run_session}, {"predict_proba": partial(estimator.predict_proba, frame)}
    )


CASES: dict[str, Case] = {}
if all(map(find_spec, ONNX_PACKAGES)):
    CASES = {
        "ONNX, loading in a new process": prepare_loading,
        "ONNX, one row": partial(prepare_prediction, 1),
        "ONNX, 1,000,000 rows": partial(prepare_prediction, 1_000_000),
    }
