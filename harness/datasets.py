"""The registry of `--dataset` values. A reader is imported only when its data set is loaded."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, Literal

import torch

from cda_toolkit.dataset import Dataset, describe_classes

from . import data
from .task import ImageSpec, Task

if TYPE_CHECKING:
    from .settings import Settings


@dataclass(frozen=True)
class DatasetInfo:
    """Everything that is specific to one `--dataset` value."""

    # "arrays" are images with fixed domains; the others accept `--sources` and `--size`.
    input_kind: Literal["arrays", "image files", "table"]
    module: str | None  # of the harness, whose `LOADERS` has it; None for data.py
    defaults: Mapping[str, Any] = field(default_factory=dict)  # default settings, by name
    has_splits: bool = True  # whether `--split` selects its sources and probes
    reads_data_directory: bool = True
    path_setting: str | None = None  # the required setting that locates a user's own data
    is_user_supplied: bool = False  # its results are grouped by `Task.dataset_fingerprint`
    has_one_fingerprint: bool = False  # `Task.fingerprint` is the same for every split and seed
    is_drift_benchmark: bool = False  # it is reported in drift.md
    probe_counts: tuple[int, ...] = ()  # the `--probes` values in the paper's sensitivity study
    sweep_defaults: Mapping[str, Any] = field(default_factory=dict)  # used without `--encoder`


TABLE_DEFAULTS: dict[str, Any] = {"standardize": False, "encoder": "auto", "steps": 1000}
DRIFT_BENCHMARK: dict[str, Any] = {"has_splits": False, "is_drift_benchmark": True}

DATASETS = {
    "glyphs": DatasetInfo(
        "arrays", None, data.DEFAULTS["glyphs"] | {"baseline": True}, reads_data_directory=False
    ),
    "smallnorb": DatasetInfo(
        "arrays", None, data.DEFAULTS["smallnorb"], has_one_fingerprint=True, probe_counts=(1, 7)
    ),
    "emnist": DatasetInfo(
        "arrays", None, data.DEFAULTS["emnist"], has_one_fingerprint=True, probe_counts=(1, 3, 24)
    ),
    "faces": DatasetInfo(
        "image files",
        "images.faces",
        {"encoder": "resnet50", "steps": 20_000},
        is_user_supplied=True,
        probe_counts=(1, 8),
    ),
    "fgnet": DatasetInfo(
        "image files",
        "images.faces",
        {"encoder": "resnet50", "steps": 150, "size": 176, "frozen": 3, "lr": 3e-3},
        probe_counts=(1, 7),
        sweep_defaults={  # the runs then share one frozen backbone's features
            "encoder": "timm:vit_small_patch14_dinov2.lvd142m",
            "size": 224,
            "steps": 300,
        },
    ),
    "folder": DatasetInfo(
        "image files",
        "images.directory",
        {"standardize": False},  # brightness may distinguish a user's classes
        path_setting="data_dir",
        is_user_supplied=True,
    ),
    "table": DatasetInfo(
        "table",
        "bridge",
        TABLE_DEFAULTS,
        has_splits=False,
        reads_data_directory=False,
        path_setting="table",
        is_user_supplied=True,
    ),
    "gas": DatasetInfo(
        "table",
        "uci",
        TABLE_DEFAULTS | {"label": "gas", "attribute": "batch", "sources": ["1"], "backtest": True},
        **DRIFT_BENCHMARK,
    ),
    "covertype": DatasetInfo(
        "table",
        "uci",
        TABLE_DEFAULTS | {"label": "cover", "attribute": "rank", "sources": ["..49999"]},
        **DRIFT_BENCHMARK,
    ),
    "mnist-gradual": DatasetInfo("arrays", "mnist", **DRIFT_BENCHMARK),
    "mnist-bands": DatasetInfo("arrays", "mnist", **DRIFT_BENCHMARK),
}


def get_dataset(name: str) -> DatasetInfo:
    if name not in DATASETS:
        raise ValueError(f"there is no dataset {name}; choose from {', '.join(DATASETS)}")
    return DATASETS[name]


def load_dataset(settings: "Settings") -> Task | Dataset:
    """Return `settings.dataset`: a `Task` of images, or the `Dataset` of a table's rows."""
    module_name = DATASETS[settings.dataset].module
    module = import_module(f".{module_name}", __package__) if module_name else data
    loaded = module.LOADERS[settings.dataset](settings)
    if isinstance(loaded, Dataset):
        return loaded
    task = loaded if isinstance(loaded, Task) else adopt_task(loaded, settings.dataset)
    labels = torch.cat([torch.as_tensor(domain.labels) for domain in task.sources])
    class_counts = labels.bincount(minlength=len(task.classes)).tolist()
    return replace(task, summary=task.summary or (describe_classes(task.classes, class_counts),))


def adopt_task(task: data.Task, dataset: str) -> Task:
    """Return a task of data.py with its image format, to which prediction resizes a file."""
    _, channels, size, _ = task.sources[0].inputs[torch.arange(1)].shape
    resample = "BOX" if dataset == "smallnorb" else "BILINEAR"  # its reader averages areas
    return Task(**vars(task), input_spec=ImageSpec(channels, size, resample))
