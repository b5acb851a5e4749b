"""The settings of a run, and the precedence of their defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import cda

from .. import data
from ..training import pretrained, registry
from ..training.config import TrainingConfig, define_setting


@dataclass(frozen=True)
class Settings(TrainingConfig):
    """The hyperparameters, the data, and where and how the run is stored."""

    paper: bool = define_setting(False, "use the paper's hyperparameters in place of our defaults")
    dataset: str = define_setting("glyphs", "the data set; glyphs is synthetic, with no download")
    data_dir: str | None = define_setting(
        None, "directory that holds or receives the data (default: ~/.cache/cda)"
    )
    split: str = define_setting(
        "P2S1", "positions of the sources (P1 to P4) and range of the probes (S1 to S4)"
    )
    probes: int = define_setting(
        3, "maximum number of probes (unlabelled target domains) that --split draws", low=1
    )
    sources: list[str] | None = define_setting(
        None, "the labelled source domains: names, attribute values or ranges A..B"
    )
    validate: bool = define_setting(
        False, "score on validation data held out of training, and not on the test set"
    )
    backtest: bool = define_setting(False, "also use the scored samples, unlabelled, as probes")
    table: str | None = define_setting(None, "CSV, TSV, Parquet or Excel file to train on")
    label: str | None = define_setting(
        None, "the table's column to predict; a row with a blank label is unlabelled"
    )
    attribute: str | None = define_setting(
        None, "the table's column of numbers or dates along which the data drifts"
    )
    ignore: list[str] | None = define_setting(
        None, "columns to leave out; with --predict, columns to treat as missing"
    )
    categorical: list[str] | None = define_setting(
        None, "columns to read as categories, even if their values look like numbers"
    )
    embeddings: str | None = define_setting(None, ".npy file with the features of each table row")
    bins: int = define_setting(
        0,
        "number of equal-frequency bins for --attribute; 0 uses one domain per value for up to 24 "
        "distinct values, otherwise about 10 bins. --evaluate also takes a calendar period, "
        "such as M",
        high=1000,
    )
    baseline: bool = define_setting(
        False, "also train source-only, and compare the two models on the target domains"
    )
    out: str | None = define_setting(None, "the run directory (default: a new one in runs/)")
    save_every: float = define_setting(15.0, "seconds between checkpoints")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Settings":
        """The inverse of `to_dict`. A missing setting takes the default of its field."""
        shared = {name: value for name, value in values.items() if name in SETTING_FIELDS}
        method_options = {
            name: value
            for name, value in values.items()
            if name not in SETTING_FIELDS and value is not None
        }
        return cls(**shared, method_options=method_options)

    def __post_init__(self) -> None:
        super().__post_init__()
        data.check_split(self.split)
        if get_dataset(self.dataset).path_setting == "data_dir" and not self.data_dir:
            raise ValueError(f"--dataset {self.dataset} needs --data-dir")

    def to_dict(self) -> dict[str, Any]:
        """Return every setting and method option by name, as stored under "config"."""
        return {name: getattr(self, name) for name in SETTING_FIELDS} | dict(self.method_options)

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that must match for a run to resume. Files are compared by content."""
        values = self.to_dict()
        return {name: value for name, value in values.items() if name not in RUNTIME_OPTIONS}

    @property
    def has_split(self) -> bool:
        return not self.sources and get_dataset(self.dataset).has_splits


SETTING_FIELDS = {field.name: field for field in fields(Settings) if field.name != "method_options"}
PATH_SETTINGS = "data_dir", "weights", "table", "embeddings", "out"
RUNTIME_OPTIONS = (*PATH_SETTINGS, "device", "cuda_graph", "baseline", "save_every")
PAPER_METHOD_SETTINGS = {"paper", "shrink", "pull", "ramp", "penalty", "queue_size"}
FINE_TUNING_DEFAULTS = {"size": 224, "batch_size": 16, "lr": 1e-4, "save_every": 120.0}


def get_dataset(name: str) -> data.Dataset:
    if name not in data.DATASETS:
        raise ValueError(f"there is no dataset {name}; choose from {', '.join(data.DATASETS)}")
    return data.DATASETS[name]


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def resolve_settings(**overrides: Any) -> Settings:
    """Return the settings for the values that the user gave.

    In order of precedence: `overrides`, `--paper`, and the defaults of the method, of the data set
    and of the encoder.
    """
    overrides.setdefault("dataset", "table" if overrides.get("table") else Settings.dataset)
    method = overrides.setdefault("method", select_default_method(overrides))
    for name in overrides.keys() - SETTING_FIELDS.keys() - registry.get_options(method).keys():
        methods = ", ".join(registry.list_methods_with_option(name))
        if not methods:
            raise ValueError(f"there is no setting {name}; see --help")
        raise ValueError(f"{format_flag(name)} needs one of these methods: {methods}")

    values = get_data_defaults(overrides) | registry.get_defaults(method, overrides["dataset"])
    if overrides.get("paper"):
        values |= cda.PAPER
    settings = Settings.from_dict(values | overrides)
    check_applicable(overrides, settings)
    return settings


def select_default_method(overrides: Mapping[str, Any]) -> str:
    """Return `VECTOR_DEFAULT` for a user's vectors, unless a flag of the paper's method is set."""
    dataset = get_dataset(overrides["dataset"])
    encoder = overrides.get("encoder", "auto")
    has_rows = dataset.input_kind == "table" and encoder == "auto"
    is_frozen = encoder.startswith("timm:") and not overrides.get("finetune")
    has_frozen_features = dataset.path_setting is not None and is_frozen
    if (has_rows or has_frozen_features) and not PAPER_METHOD_SETTINGS & overrides.keys():
        return registry.VECTOR_DEFAULT
    return registry.PAPER_METHOD


def get_data_defaults(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults of the data set, over those of the encoder."""
    dataset_defaults = dict(get_dataset(overrides["dataset"]).defaults)
    encoder = overrides.get("encoder", dataset_defaults.get("encoder", ""))
    encoder_defaults: dict[str, Any] = {}
    if encoder == pretrained.RESNET50 or overrides.get("finetune"):
        encoder_defaults |= FINE_TUNING_DEFAULTS
    if encoder.startswith("timm:"):
        for name in "size", "frozen", "lr", "steps":  # these were tuned for another encoder
            dataset_defaults.pop(name, None)
        encoder_defaults |= {
            "size": pretrained.get_pretrained_config(encoder).input_size[-1],
            "steps": 1000,
            "cuda_graph": not overrides.get("finetune"),  # not every network can be captured
        }
    return encoder_defaults | dataset_defaults


def check_applicable(overrides: Mapping[str, Any], settings: Settings) -> None:
    """Reject a setting in `overrides` that would have no effect with the other `settings`."""
    dataset = get_dataset(settings.dataset)
    is_table = dataset.input_kind == "table"
    has_files = dataset.input_kind != "arrays"
    is_timm = settings.encoder.startswith("timm:")
    is_resnet50 = settings.encoder == pretrained.RESNET50
    image_datasets = [name for name, d in data.DATASETS.items() if d.input_kind == "image files"]
    files = f"--dataset {', '.join(image_datasets)}, or a --table"
    table_settings = "ignore", "label", "attribute", "categorical", "embeddings", "bins"
    requirements = {
        "data_dir": (dataset.reads_data_directory, "a --dataset that is read from files"),
        "sources": (has_files, files),
        "size": (has_files or is_timm, f"{files}, or --encoder timm:NAME"),
        "standardize": (not is_timm and not is_resnet50, "--encoder cnn"),
        "weights": (is_timm or is_resnet50, "--encoder resnet50 or timm:NAME"),
        "frozen": (is_resnet50, "--encoder resnet50"),
        "finetune": (is_timm, "--encoder timm:NAME"),
        "backtest": (bool(settings.sources), "--sources"),
        "balanced": (is_table and not settings.regression, "a --table with classes"),
        "baseline": (not settings.regression, "classes, as source-only cannot predict a number"),
        "regression": (dataset.path_setting == "table", "a --table"),
        "table": (dataset.path_setting == "table", "no other --dataset"),
        **dict.fromkeys(table_settings, (is_table, "a --table")),
    }
    for name, (is_met, requirement) in requirements.items():
        if overrides.get(name) and not is_met:
            raise ValueError(f"{format_flag(name)} needs {requirement}")
    if settings.regression and not settings.uses_tabular_learner:
        raise ValueError(
            f"--method {settings.method} is a classifier, and cannot predict a number; use the "
            f"default for tables, --method {registry.VECTOR_DEFAULT}"
        )
    for name in "split", "probes":
        if overrides.get(name) and not settings.has_split:
            conflict = settings.dataset
            if overrides.get("sources"):
                conflict = "--sources, which replaces the split"
            raise ValueError(f"{format_flag(name)} cannot be used with {conflict}")


def get_baseline_settings(settings: Settings) -> Settings:
    """Return source-only's settings for the same task.

    A setting that the user left at the method's default takes source-only's default.
    """
    method_defaults = resolve_settings(
        dataset=settings.dataset, data_dir=settings.data_dir, method=settings.method
    )
    changes = {
        name: value
        for name, value in registry.get_defaults(registry.BASELINE, settings.dataset).items()
        if getattr(settings, name) == getattr(method_defaults, name)
    }
    return replace(settings, method=registry.BASELINE, method_options={}, **changes)
