"""The flags of the command line, and the modes that each belongs to."""

import argparse
import re
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from cda_toolkit.messages import Option

from . import registry
from .datasets import DATASETS
from .settings import SETTING_FIELDS, Settings, resolve_settings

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
    "dataset": "{" + ",".join(DATASETS) + "}",
    **dict.fromkeys(["label", "attribute", "ignore", "categorical"], "COLUMN"),
    **dict.fromkeys(["data_dir", "out", "against"], "DIR"),
    **dict.fromkeys(["weights", "table", "embeddings", "predict", "write", "export"], "FILE"),
    "evaluate": "FILE",
    "bins": "N",
    "walk_forward": "PERIOD",
}
COMMAND_FLAGS = {  # the type and the help of each flag that is no setting
    "predict": (list[str] | None, "predict images or the rows of a table"),
    "probabilities": (bool, "add each class's probability"),
    "select": (int, "name only the N rows that are best to label"),
    "write": (
        str,
        "write a copy of the table with the predictions to this file; with --select, the copy has "
        "? as the label of the rows to fill in",
    ),
    "evaluate": (str, "score a labelled table or image directory, and rank columns by drift"),
    "against": (
        str,
        "another finished run: --evaluate gives the difference from it with a 95% interval, and "
        "--select draws rows where the two disagree",
    ),
    "export": (str, "save the model as .onnx, or as a .pt2 program that needs only torch"),
    "walk_forward": (
        str,
        "replay the labelled --table, and compare refitting in each period with a frozen model; "
        "a calendar period such as W, M or Q, or a number of periods",
    ),
    "label_delay": (int, "the number of periods by which labels arrive late"),
    "jobs": (int, "the number of processes that fit"),
}
# The flags of each mode, beside its own, --out and --device. With no mode, the program trains.
MODE_FLAGS = {
    "predict": {"probabilities", "select", "write", "against", "ignore", "embeddings"},
    "evaluate": {"against", "label", "attribute", "bins", "ignore", "embeddings"},
    "export": set(),
    "walk_forward": {"label_delay", "jobs"},  # and those of training
}
GROUPS = {  # of --help. A last group has all other flags.
    "in every mode": "out device",
    "train, as in the paper": "dataset split probes data_dir validate method paper baseline seed",
    "train on your images, with --dataset folder --data-dir DIR": (
        "sources backtest encoder size weights frozen finetune"
    ),
    "train on a table (also --sources, --backtest)": (
        "table label attribute regression balanced ignore categorical embeddings bins"
    ),
    "predict with the run in --out (also --ignore, --embeddings)": (
        "predict probabilities select write"
    ),
    "score the run in --out (also --label, --attribute, --bins)": "evaluate against",
    "export the run in --out": "export",
    "measure what retraining on a table is worth": "walk_forward label_delay jobs",
}


class Parser(argparse.ArgumentParser):
    """Raises ValueError in place of exiting, and reads a range such as -10..5 as a value."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message}; see --help")


def create_parser(has_methods: bool) -> Parser:
    """Return the parser. Only with `has_methods` does it import the methods, and have --help."""
    parser = Parser(
        prog="cda",
        usage="%(prog)s [flags]",
        description="Train a classifier that works across a continuous attribute.",
        epilog="Some data sets change these defaults; result.json has the values used.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=has_methods,
    )
    flags: dict[str, tuple[Any, str]] = dict(COMMAND_FLAGS)
    for name, field in SETTING_FIELDS.items():
        default = "" if field.default is None else f" (default: {field.default})"
        flags[name] = field.type, (CONFIG_HELP.get(name) or field.metadata["help"]) + default
    if has_methods:
        method_names = ", ".join(registry.discover_methods())
        flags["method"] = str, f"{flags['method'][1]}. One of {method_names}"
        flags |= {name: flag for name, flag in list_method_flags().items() if name not in flags}
    for title, names in GROUPS.items():
        group = parser.add_argument_group(title)
        for name in names.split():
            add_flag(group, name, *flags.pop(name))
    group = parser.add_argument_group("tune a network")
    for name, flag in flags.items():
        add_flag(group, name, *flag)
    return parser


def list_method_flags() -> dict[str, tuple[Any, str]]:
    flags = {}
    for method in registry.discover_methods():
        for name, option in registry.get_options(method).items():
            method_names = ", ".join(registry.list_methods_with_option(name))
            flags[name] = option.value_type, f"{option.help_text} ({method_names})"
    return flags


def parse_overrides(argv: Sequence[str] | None) -> dict[str, Any]:
    """Return the values of the flags in `argv` by name, without any default."""
    flags, other_arguments = create_parser(has_methods=False).parse_known_args(argv)
    return vars(create_parser(has_methods=True).parse_args(argv) if other_arguments else flags)


def parse_settings(argv: Sequence[str]) -> Settings:
    """Return the settings that the flags in `argv` give. The flags of the modes are ignored."""
    flags = parse_overrides(argv)
    return resolve_settings(**{name: flags[name] for name in flags if name not in COMMAND_FLAGS})


def select_modes(flags: Mapping[str, Any]) -> list[str]:
    """Return the modes in `flags`. Raise for a flag that would have no effect in them."""
    modes = [mode for mode in MODE_FLAGS if mode in flags]
    if "walk_forward" in modes and len(modes) > 1:
        raise ValueError("--walk-forward stores no model to --predict, --evaluate or --export")
    if "predict" in modes and "evaluate" in modes:
        raise ValueError("--evaluate and --predict both print; give one of them")
    if "against" in flags and "evaluate" not in flags and "select" not in flags:
        raise ValueError("--against needs --evaluate, or --predict with --select")
    if flags.keys() & {"write", "select"} and len(flags.get("predict", ())) != 1:
        flag = "--select" if "select" in flags else "--write"
        raise ValueError(f"{flag} needs --predict with one table, directory or .npy file")

    uses_run = modes not in ([], ["walk_forward"])
    own_names = {"out", "device", *modes}.union(*(MODE_FLAGS[mode] for mode in modes))
    for name in sorted(flags.keys() - own_names):
        flag = Option(name).format_flag()
        if name in COMMAND_FLAGS:
            mode = next(mode for mode in MODE_FLAGS if name in MODE_FLAGS[mode])
            raise ValueError(f"{flag} needs {Option(mode).format_flag()}")
        if uses_run:
            raise ValueError(
                f"{flag} has no effect with --{modes[0]}, as the run is trained; remove it"
            )
    if uses_run and not flags.get("out"):
        raise ValueError(f"--{modes[0]} needs --out, the directory of a finished run")
    return modes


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
    group.add_argument(Option(name).format_flag(), **options)
