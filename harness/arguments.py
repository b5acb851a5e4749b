"""The flags of the command line: one for each setting, method option and command."""

import argparse
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, NoReturn

from . import data
from .run.settings import SETTING_FIELDS, Settings, format_flag, resolve_settings
from .training import registry
from .training.config import define_setting

CONFIG_HELP = {  # of the fields of `cda.Config`
    "steps": "number of training steps; each is one Shrinkage step and one Pull step",
    "batch_size": "samples per step from each source; a batch of probes is twice as large",
    "lr": "Adam's peak learning rate; try 1e-4 on a pretrained encoder",
    "anneal": "warm the learning rate up, then decay it linearly to zero",
    "weight_decay": "decoupled weight decay",
    "smoothing": "label smoothing in the cross-entropy",
    "other_source": "weight of the other source in each content classifier's cross-entropy",
    "shrink": "gradient reversal coefficient in the Shrinkage step",
    "pull": "gradient reversal coefficient in the Pull step",
    "ramp": "fraction of the steps over which gradient reversal warms up",
    "penalty": "weight of the gradient penalty (the continuity constraint L_gp)",
    "queue_size": "number of features in each source's queue",
    "device": "cpu, cuda, cuda:N or mps; auto selects CUDA if it is available",
    "bf16": "use bfloat16 for images and long queues, if the hardware supports it",
}
METAVARS = {
    "sources": "A",
    "dataset": "{" + ",".join(data.DATASETS) + "}",
    "method": "{" + ",".join(registry.METHODS) + "}",
    **dict.fromkeys(["label", "attribute", "ignore", "categorical"], "COLUMN"),
    **dict.fromkeys(["data_dir", "out", "against"], "DIR"),
    **dict.fromkeys(["weights", "table", "embeddings", "predict", "write", "export"], "FILE"),
    "evaluate": "FILE",
    "bins": "N",
    "walk_forward": "PERIOD",
}


@dataclass(frozen=True)
class Commands:
    """What to do with the run in `--out`, or with `--table`. With none, the program trains."""

    predict: list[str] | None = define_setting(None, "predict images or the rows of a table")
    probabilities: bool = define_setting(False, "with --predict, add each class's probability")
    select: int = define_setting(None, "with --predict, name the N rows that are best to label")
    write: str | None = define_setting(
        None,
        "with --predict, write a copy of the table with the predictions to this file; with "
        "--select, the copy has ? as the label of the rows to fill in",
    )
    evaluate: str | None = define_setting(
        None, "score a labelled table or image directory, and rank a table's columns by drift"
    )
    against: str | None = define_setting(
        None,
        "another finished run: --evaluate gives the difference from it with a 95% interval, and "
        "--select draws rows where the two disagree",
    )
    export: str | None = define_setting(
        None, "save the model as .onnx, or as a .pt2 program that needs only torch"
    )
    walk_forward: int | str | None = define_setting(
        None,
        "replay the labelled --table, and compare refitting in each period with a frozen model; "
        "a calendar period such as W, M or Q, or a number of periods",
    )
    label_delay: int = define_setting(
        0, "with --walk-forward, the number of periods by which labels arrive late"
    )
    jobs: int = define_setting(None, "with --walk-forward, the number of processes that fit")

    def __post_init__(self) -> None:
        if self.write and len(self.predict or ()) != 1:
            raise ValueError("--write needs --predict with one table")
        if self.select is not None and len(self.predict or ()) != 1:
            raise ValueError("--select needs --predict with one table, directory or .npy file")
        if self.evaluate and self.predict:
            raise ValueError("--evaluate and --predict both print; give one of them")
        if self.probabilities and not self.predict:
            raise ValueError("--probabilities needs --predict")
        if self.against and not self.evaluate and self.select is None:
            raise ValueError("--against needs --evaluate, or --predict with --select")
        if self.walk_forward is not None and (self.predict or self.evaluate or self.export):
            raise ValueError("--walk-forward stores no model to --predict, --evaluate or --export")
        if self.walk_forward is None and (self.label_delay or self.jobs):
            raise ValueError("--label-delay and --jobs need --walk-forward")


COMMAND_FIELDS = {field.name: field for field in fields(Commands)}


class Parser(argparse.ArgumentParser):
    """Raises ValueError in place of exiting, and reads a range such as -10..5 as a value."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see --help")


def parse_overrides(argv: Sequence[str] | None) -> dict[str, Any]:
    """Return the values of the flags in `argv` by name, without any default."""
    parser = Parser(
        prog="cda",
        description="Train a classifier that works across a continuous attribute.",
        epilog="Some data sets change these defaults; result.json has the values used.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    run_group = parser.add_argument_group("the run")
    config_group = parser.add_argument_group("the paper's method")
    method_group = parser.add_argument_group("other methods")
    command_group = parser.add_argument_group("using the finished run in --out, and validation")

    for name, field in SETTING_FIELDS.items():
        help_text = CONFIG_HELP.get(name) or field.metadata["help"]
        if field.default is not None:
            help_text += f" (default: {field.default})"
        add_flag(config_group if name in CONFIG_HELP else run_group, name, field.type, help_text)
    options_by_name: dict[str, dict[str, registry.MethodOption]] = defaultdict(dict)
    for method in registry.METHODS:
        for name, option in registry.get_options(method).items():
            options_by_name[name][method] = option
    for name, options in options_by_name.items():
        if name not in SETTING_FIELDS:
            *_, option = options.values()
            help_text = f"{option.help_text} ({', '.join(options)})"
            add_flag(method_group, name, option.value_type, help_text)
    for name, field in COMMAND_FIELDS.items():
        add_flag(command_group, name, field.type, field.metadata["help"])
    return vars(parser.parse_args(argv))


def parse_settings(argv: Sequence[str]) -> Settings:
    """Return the settings that the flags in `argv` give. Commands are ignored."""
    flags = parse_overrides(argv)
    return resolve_settings(**{name: flags[name] for name in flags if name not in COMMAND_FIELDS})


def parse_period(text: str) -> int | str:
    """Return a number of periods, or the name of a calendar period."""
    return int(text) if text.removeprefix("-").isdecimal() else text


def add_flag(group: Any, name: str, value_type: object, help_text: str) -> None:
    options: dict[str, Any] = {"help": help_text.replace("%", "%%")}
    if name in ("bins", "walk_forward"):
        options["type"] = parse_period
    elif value_type is bool:
        options["action"] = argparse.BooleanOptionalAction
    elif value_type in (int, float):
        options |= {"type": value_type, "metavar": "N" if value_type is int else "X"}
    elif value_type == list[str] | None:
        options["nargs"] = "+"
    if name in METAVARS:
        options["metavar"] = METAVARS[name]
    group.add_argument(format_flag(name), **options)
