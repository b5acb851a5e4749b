"""The settings of training on a table. Each is also the command-line flag of the same name."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import PurePath
from typing import Any, Self

import cda

from .messages import InputError, Option

LEARNER = "trajectory"  # the `method` that, on vectors, is the toolkit's learner
PATH_SETTINGS = "data_dir", "weights", "table", "embeddings", "out"
# These may change when a run is repeated. Files are compared by their contents.
RUNTIME_OPTIONS = (*PATH_SETTINGS, "device", "cuda_graph", "baseline", "save_every")


def define_setting(default: Any, help_text: str, low: float = 0, high: float = math.inf) -> Any:
    """Return a dataclass field with its `--help` text and, for a number, its closed range."""
    return field(default=default, metadata={"help": help_text, "range": (low, high)})


@dataclass(frozen=True)
class TableSettings:
    dataset: str = "table"
    method: str = LEARNER
    device: str = "auto"
    seed: int = define_setting(
        0, "random seed of the probe domains, the weights and the batches", high=2**32 - 1
    )
    table: str | None = define_setting(None, "CSV, TSV, Parquet or Excel file to train on")
    label: str | None = define_setting(
        None, "the table's column to predict; a row with a blank label is unlabelled"
    )
    attribute: str | None = define_setting(
        None, "the table's column of numbers or dates along which the data drifts"
    )
    regression: bool = define_setting(False, "predict a number: a table's --label is a quantity")
    balanced: bool = define_setting(
        False, "on a table, weight the classes equally, which raises the recall of rare ones"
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
    sources: list[str] | None = define_setting(
        None, "the labelled source domains: names, attribute values or ranges A..B"
    )
    validate: bool = define_setting(
        False, "score on validation data held out of training, and not on the test set"
    )
    backtest: bool = define_setting(False, "also use the scored samples, unlabelled, as probes")
    # The settings that are no field, by name. Only a method with a network reads them.
    other_settings: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for setting in fields(self):
            if "range" in setting.metadata:
                value = getattr(self, setting.name)
                cda.check_setting(setting.name, value, setting.type, *setting.metadata["range"])
                if setting.type is int:
                    object.__setattr__(self, setting.name, int(value))
        if self.backtest and not self.sources:
            raise InputError(Option("backtest"), " needs ", Option("sources"))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """The inverse of `to_dict`. It ignores the entries of `values` that are no field."""
        return cls(**{each.name: values[each.name] for each in fields(cls) if each.name in values})

    def to_dict(self) -> dict[str, Any]:
        """Return every setting by name, as stored under "config"."""
        return dict(vars(self))

    @property
    def identity(self) -> dict[str, Any]:
        """The settings that must match those of a stored run, for it to be this run."""
        excluded_names = *RUNTIME_OPTIONS, "other_settings"
        return {name: value for name, value in self.to_dict().items() if name not in excluded_names}

    @property
    def title(self) -> str:
        """The heading of a run's report and plot."""
        backtest = ", back-test" if self.backtest else ""
        name = PurePath(self.table or self.dataset).name
        return f"{name}{self.describe_sources()}, seed {self.seed}{backtest}"

    def describe_sources(self) -> str:
        return f" sources {', '.join(self.sources)}" if self.sources else ""
