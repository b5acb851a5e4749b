"""The settings of a run, and the precedence of their defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import cda
from cda_toolkit.messages import InputError, Option
from cda_toolkit.settings import LEARNER, TableSettings, define_setting

from . import data, registry
from .datasets import DATASETS, get_dataset

ENCODERS = "auto", "cnn", "resnet50"


@dataclass(frozen=True)
class Settings(TableSettings, data.DataConfig, cda.Config):
    """Each of `SETTING_FIELDS` is a flag. `other_settings` has the options of the method."""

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
    method: str = define_setting(
        registry.PAPER_METHOD,
        f"the training method; {registry.PAPER_METHOD} is the paper's. On a table, or on your "
        f"images with a frozen backbone, the default is {LEARNER}",
    )
    paper: bool = define_setting(False, "use the paper's hyperparameters in place of our defaults")
    augment: float = define_setting(
        data.AUGMENT, "maximum random shift and zoom, as a fraction of the image size", high=0.5
    )
    encoder: str = define_setting(
        "cnn", "cnn, resnet50, timm:NAME, or auto, which is a CNN for images and an MLP for rows"
    )
    standardize: bool = define_setting(
        True, "normalise each image to zero mean and unit variance before the CNN"
    )
    size: int = define_setting(32, "side length of a resized image, in pixels", low=8, high=1024)
    weights: str | None = define_setting(
        None, "file of backbone weights to load in place of the published ones"
    )
    frozen: int = define_setting(0, "number of ResNet-50's four stages to freeze", high=4)
    finetune: bool = define_setting(False, "train a timm backbone, which is otherwise frozen")
    cuda_graph: bool = define_setting(
        True, "on a GPU, capture the step as a CUDA graph if the method supports it"
    )
    baseline: bool = define_setting(
        False, "also train source-only, and compare the two models on the target domains"
    )
    out: str | None = define_setting(None, "the run directory (default: a new one in runs/)")
    save_every: float = define_setting(15.0, "seconds between checkpoints")
    stored_input: Mapping[str, Any] | None = None  # the crop or the schema of a repeated run

    def __post_init__(self) -> None:
        cda.Config.__post_init__(self)
        super().__post_init__()
        data.check_split(self.split)
        if get_dataset(self.dataset).path_setting == "data_dir" and not self.data_dir:
            raise ValueError(f"--dataset {self.dataset} needs --data-dir")
        for name, option in registry.get_options(self.method).items():
            value = self.other_settings.get(name)
            cda.check_setting(name, value, option.value_type, option.low, option.high)
        if self.encoder not in ENCODERS and not self.encoder.startswith("timm:"):
            choices = f"{', '.join(ENCODERS)} and timm:NAME"
            raise ValueError(f"there is no encoder {self.encoder}; choose from {choices}")
        for name, value in self.forced_settings.items():
            object.__setattr__(self, name, value)

    @property
    def forced_settings(self) -> dict[str, Any]:
        """The settings that the method overrides through its `fixed` hook."""
        return registry.get_trainer_type(self.method).fixed(self)

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "Settings":
        """The inverse of `to_dict`, and of the toolkit's. A missing setting takes its default."""
        if "other_settings" in values:
            return resolve_network_settings(TableSettings.from_dict(values))
        shared = {name: value for name, value in values.items() if name in SETTING_FIELDS}
        options = {name: v for name, v in values.items() if name not in shared and v is not None}
        return cls(**shared, other_settings=options)

    def to_dict(self) -> dict[str, Any]:
        """Return every setting and method option by name, as stored under "config"."""
        return {name: getattr(self, name) for name in SETTING_FIELDS} | dict(self.other_settings)

    def to_table_settings(self) -> TableSettings:
        """The inverse of `resolve_network_settings`, but for where the run is stored."""
        defaults = resolve_settings(dataset=self.dataset, method=self.method).to_dict()
        excluded_names = {*vars(TableSettings()), "out", "baseline", "save_every", "data_dir"}
        changes = {
            name: value
            for name, value in self.to_dict().items()
            if name not in excluded_names and value != defaults.get(name)
        }
        return TableSettings.from_dict(vars(self) | {"other_settings": changes})

    def to_config(self) -> cda.Config:
        return cda.Config(**{each.name: getattr(self, each.name) for each in fields(cda.Config)})

    def check_takes_rows(self) -> None:
        if self.encoder != "auto":
            raise InputError(Option("encoder", self.encoder), " needs a column of image paths")

    def describe_sources(self) -> str:
        return f" {self.split}" if self.has_split else super().describe_sources()

    @property
    def data_key(self) -> str:
        """The values of all settings that reading the data depends on."""
        names = {*vars(TableSettings()), *vars(data.DataConfig())} - {"method", "other_settings"}
        names |= {"encoder", "size", "finetune", "weights", "stored_input"}
        return repr([self.method == LEARNER, *(getattr(self, name) for name in sorted(names))])

    @property
    def has_split(self) -> bool:
        return not self.sources and get_dataset(self.dataset).has_splits

    @property
    def is_pretrained(self) -> bool:
        return self.encoder not in ("auto", "cnn")

    @property
    def has_frozen_backbone(self) -> bool:
        return self.encoder.startswith("timm:") and not self.finetune


SETTING_FIELDS = {
    each.name: each
    for each in fields(Settings)
    if each.name not in ("other_settings", "stored_input")
}
PAPER_METHOD_SETTINGS = {"paper", "shrink", "pull", "ramp", "penalty", "queue_size"}
FINE_TUNING_DEFAULTS = {"size": 224, "batch_size": 16, "lr": 1e-4, "save_every": 120.0}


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
        raise InputError(Option(name), f" needs one of these methods: {methods}")

    values = get_data_defaults(overrides) | registry.get_defaults(method, overrides["dataset"])
    if overrides.get("paper"):
        values |= cda.PAPER
    settings = Settings.from_dict(values | overrides)
    check_applicable(overrides, settings)
    return settings


def resolve_network_settings(settings: TableSettings) -> Settings:
    """Return the toolkit's `settings` with the defaults of a network."""
    values = settings.to_dict()
    return resolve_settings(**values.pop("other_settings"), **values)


def select_default_method(overrides: Mapping[str, Any]) -> str:
    """Return the learner for a user's vectors, unless a flag of the paper's method is set."""
    dataset = get_dataset(overrides["dataset"])
    encoder = overrides.get("encoder", "auto")
    has_rows = dataset.input_kind == "table" and encoder == "auto"
    is_frozen = encoder.startswith("timm:") and not overrides.get("finetune")
    has_frozen_features = dataset.path_setting is not None and is_frozen
    if (has_rows or has_frozen_features) and not PAPER_METHOD_SETTINGS & overrides.keys():
        return LEARNER
    return registry.PAPER_METHOD


def get_data_defaults(overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults of the data set, over those of the encoder."""
    dataset_defaults = dict(get_dataset(overrides["dataset"]).defaults)
    encoder = overrides.get("encoder", dataset_defaults.get("encoder", ""))
    encoder_defaults: dict[str, Any] = {}
    if encoder == "resnet50" or overrides.get("finetune"):
        encoder_defaults |= FINE_TUNING_DEFAULTS
    if encoder.startswith("timm:"):
        from .images.backbones import get_pretrained_config

        for name in "size", "frozen", "lr", "steps":  # these were tuned for another encoder
            dataset_defaults.pop(name, None)
        encoder_defaults |= {
            "size": get_pretrained_config(encoder).input_size[-1],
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
    is_resnet50 = settings.encoder == "resnet50"
    image_datasets = [name for name, d in DATASETS.items() if d.input_kind == "image files"]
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
        "balanced": (is_table and not settings.regression, "a --table with classes"),
        "baseline": (not settings.regression, "classes, as source-only cannot predict a number"),
        "regression": (dataset.path_setting == "table", "a --table"),
        "table": (dataset.path_setting == "table", "no other --dataset"),
        **dict.fromkeys(table_settings, (is_table, "a --table")),
    }
    for name, (is_met, requirement) in requirements.items():
        if overrides.get(name) and not is_met:
            raise InputError(Option(name), f" needs {requirement}")
    if settings.regression and settings.method != LEARNER:
        raise InputError(
            Option("method", settings.method),
            " is a classifier, and cannot predict a number; use the default for tables, ",
            Option("method", LEARNER),
        )
    for name in "split", "probes":
        if overrides.get(name) and not settings.has_split:
            conflict = settings.dataset
            if overrides.get("sources"):
                conflict = "--sources, which replaces the split"
            raise InputError(Option(name), f" cannot be used with {conflict}")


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
    return replace(settings, method=registry.BASELINE, other_settings={}, **changes)
