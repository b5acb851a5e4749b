"""The experiments: their method names and tables, the key of each, and the command of each run.

A method name is a `--method` value, or one of `PAPER_VARIANTS`.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from cda_toolkit.messages import Option

from .. import data, registry
from ..datasets import DATASETS, get_dataset
from ..run import directories
from ..settings import Settings, resolve_settings

MAIN_SPLIT = "P2S1"  # every method runs on it, and the figures show it
PAPER = "paper"
PAPER_BASELINE = "paper-source-only"
PAPER_VARIANTS = {PAPER: registry.PAPER_METHOD, PAPER_BASELINE: registry.BASELINE}  # with --paper
COMPARISON_METHODS = "cida", "bcdm", "atdoc", "mcc", "stablenet"
ABLATIONS = tuple(f"v{number}" for number in range(1, 8))
MAIN_METHODS = ("source-only", *COMPARISON_METHODS, PAPER, "cda", "trajectory", "oracle")
PAPER_DATASETS = [name for name, dataset in DATASETS.items() if dataset.probe_counts]
TABLES: dict[str, tuple[Sequence[str], Sequence[str]]] = {  # title: (method names, splits)
    "Methods": (("source-only", *COMPARISON_METHODS, "cda", "trajectory"), data.SPLITS),
    "Bounds and controls": (
        (PAPER_BASELINE, PAPER, "paper-tuned", "source-only", "no-reversal", "cda", "oracle"),
        [MAIN_SPLIT],
    ),
    "Ablations": (("cda", *ABLATIONS), ["P1S1", "P2S1", "P3S1", "P4S1"]),
}
METHOD_NAMES = list(dict.fromkeys(name for names, _ in TABLES.values() for name in names))
LOG_NAME = "log.txt"

SettingValues = frozenset[tuple[str, Any]]  # (name, value) pairs


def build_titles() -> dict[str, str]:
    """Return a distinct title for each method name."""
    titles = {
        name: registry.get_trainer_type(name).title or name for name in registry.discover_methods()
    }
    titles |= {PAPER: "CDA, the paper's settings", "cda": "CDA, our defaults"}
    titles[PAPER_BASELINE] = "source-only, the paper's settings"
    counts = Counter(titles.values())  # a subclass or a copy of a method repeats its title
    return {
        name: f"{title} ({name})" if counts[title] > 1 else title for name, title in titles.items()
    }


TITLES = build_titles()


class ExperimentKey(NamedTuple):
    """Identifies the runs that differ only by seed.

    `settings` has the values and not their differences from the defaults, so changing a default
    does not relabel a stored result.
    """

    dataset: str
    split: str
    method_name: str
    settings: SettingValues
    dataset_fingerprint: str | None = None  # of a user-supplied data set

    @property
    def changes(self) -> SettingValues:
        """The settings that differ from the current defaults."""
        return self.settings - get_default_settings(self.dataset, self.method_name)


def get_method(method_name: str) -> str:
    """Return the `--method` value of `method_name`."""
    return PAPER_VARIANTS.get(method_name, method_name)


def get_canonical_split(split: str, method_name: str) -> str:
    """Return `split`, or its S1 variant for a method that reads no probes.

    Such a method gives the same result on S1 to S4, so one run serves all four.
    """
    if registry.get_trainer_type(get_method(method_name)).probe_fields:
        return split
    return f"{split[:2]}S1"


def build_run_flags(
    dataset: str, split: str, method_name: str, seed: int, **overrides: Any
) -> dict[str, Any]:
    """Return the flags of one run of a sweep. Overriding the encoder drops `sweep_defaults`."""
    info = get_dataset(dataset)
    defaults = {} if overrides.keys() & {"encoder", "weights", "frozen"} else info.sweep_defaults
    flags = {**defaults, **overrides, "dataset": dataset, "seed": seed}
    flags |= {"method": get_method(method_name), "paper": method_name in PAPER_VARIANTS}
    if info.has_splits and not overrides.get("sources"):
        flags["split"] = get_canonical_split(split, method_name)
    return flags


def get_key(settings: Settings, dataset_fingerprint: str | None = None) -> ExperimentKey:
    variants = {method: name for name, method in PAPER_VARIANTS.items()} if settings.paper else {}
    method_name = variants.get(settings.method, settings.method)
    values = frozenset(
        (name, tuple(value) if isinstance(value, list) else value)
        for name, value in settings.identity.items()
        if name not in ("split", "seed", *settings.forced_settings)
    )
    split = get_canonical_split(settings.split, method_name)
    return ExperimentKey(settings.dataset, split, method_name, values, dataset_fingerprint)


@cache
def get_default_settings(dataset: str, method_name: str) -> SettingValues:
    """Return `ExperimentKey.settings` of a sweep's run with no other flags."""
    needs_directory = get_dataset(dataset).path_setting == "data_dir"
    data_dir = "." if needs_directory else None  # no key has a path, so any will do
    flags = build_run_flags(dataset, MAIN_SPLIT, method_name, 0, data_dir=data_dir)
    return get_key(resolve_settings(**flags)).settings


def format_arguments(values: Iterable[tuple[str, Any]]) -> list[str]:
    """Return the command-line arguments that set the (name, value) pairs, sorted by name."""
    arguments = []
    for name, value in sorted(values):
        if isinstance(value, bool):
            arguments.append(Option(name if value else f"no_{name}").format_flag())
        elif isinstance(value, list | tuple):
            arguments += [Option(name).format_flag(), *value]
        elif value is not None:
            arguments += [Option(name).format_flag(), str(value)]
    return arguments


@dataclass(frozen=True)
class Run:
    """It runs outside the sweep's process, so that its crash cannot stop another run."""

    module: str  # "cli" or "experiments.studies"
    arguments: tuple[str, ...]  # without --out
    directory: Path  # its --out, which also receives its log
    settings: Settings

    @property
    def argv(self) -> list[str]:
        return [*self.arguments, "--out", str(self.directory)]

    @property
    def log_path(self) -> Path:
        return self.directory / LOG_NAME

    def describe_failure(self, exit_status: int) -> str | None:
        """Return the reason for a non-zero `exit_status`, from the log if possible, or None."""
        if exit_status == 0:
            return None
        if exit_status < 0:
            return f"killed by signal {-exit_status}"
        log = self.log_path.read_text("utf-8", "replace") if self.log_path.is_file() else ""
        lines = log.strip().splitlines()
        return lines[-1] if lines else f"exit status {exit_status}"


def create_run(
    dataset: str, split: str, method_name: str, seed: int, output_directory: Path, **overrides: Any
) -> Run:
    """Return a run with the settings `overrides`, in a subdirectory of `output_directory`.

    The subdirectory has the name that cda.py gives it, so each command finds the other's runs.
    """
    default_encoder = dict(get_default_settings(dataset, method_name))["encoder"]
    if overrides.get("encoder", default_encoder) in ("auto", "cnn"):
        overrides.pop("weights", None)  # they are for another of the sweep's data sets
    flags = build_run_flags(dataset, split, method_name, seed, **overrides)
    settings = resolve_settings(**flags)
    values = settings.to_dict()
    arguments = format_arguments((name, values[name]) for name in flags)
    directory = output_directory / directories.format_directory_name(settings)
    directories.check_outside_data(directory, settings)
    return Run("cli", tuple(arguments), directory, settings)
