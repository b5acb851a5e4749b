"""Predicting images and table rows with a finished run."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from cda_toolkit import runs, storage
from cda_toolkit.model import DriftWarning, TableModel

from .images.model import ImageModel

__all__ = ["Classifier", "DriftWarning"]


class Classifier:
    """The model of a finished run, with the preprocessing that it was trained with.

    Args:
        run: the run directory.
        device: where the model runs.
        ignore: table columns that count as missing, and may be absent.
        embeddings: a .npy file with the features of each row of the table to predict.

    Attributes:
        classes: the class names; none if the run was trained with --regression.
        model: a module from images in [0, 1], or from the output of `front`, to logits or values.
        front: the preprocessor that makes vectors from raw rows or images, or None.
    """

    def __init__(
        self,
        run: str | Path,
        device: str = "auto",
        ignore: Collection[str] = (),
        embeddings: str | None = None,
    ) -> None:
        self.fitted = load_model(run, device, ignore, embeddings)
        self.classes = self.fitted.classes
        self.model = self.fitted.model
        self.front = self.fitted.front

    def predict(self, *inputs: Any, probabilities: bool = False) -> Iterator[dict[str, Any]]:
        """Yield each sample's most probable "class" and its "confidence", in order.

        An input is a path (of an image, a directory, a table or a .npy file), a PIL image, a tensor
        or array, a pandas, Polars or Arrow table, or a list of these. The dict of an image file
        also has its "path", and any other its "row", counted from 1. `probabilities` adds that key,
        with each class's probability by name. A regression yields a "prediction" instead.
        """
        return self.fitted.predict(*flatten_lists(inputs), probabilities=probabilities)


def load_model(
    run: str | Path, device: str, ignore: Collection[str] = (), embeddings: str | None = None
) -> TableModel:
    directory = Path(run).expanduser()
    checkpoint = runs.load_finished_checkpoint(directory)
    model_type = TableModel if "columns" in checkpoint["input"] else ImageModel
    model = model_type(checkpoint, device, ignore, embeddings)
    model.selected_hashes = storage.load_selection(directory)
    return model


def flatten_lists(items: Sequence[Any]) -> Iterator[Any]:
    for item in items:
        if isinstance(item, list | tuple):
            yield from flatten_lists(item)
        else:
            yield item
