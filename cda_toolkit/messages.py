"""What a user reads while a command or a method runs: errors, lists of names and progress bars."""

import shlex
import sys
from collections.abc import Callable, Collection
from typing import NamedTuple

from tqdm import tqdm

# The settings that an estimator takes outside its dict `settings`, and its names for them.
PARAMETER_NAMES = {
    **{name: name for name in ("attribute", "method", "categorical", "ignore", "balanced")},
    **{"label": "y", "regression": "DriftRegressor", "probabilities": "probabilities"},
}


class Option(NamedTuple):
    """A setting that an error names, and any value that it suggests for it."""

    name: str
    value: str | None = None

    def format_flag(self) -> str:
        flag = "--" + self.name.replace("_", "-")
        return flag if self.value is None else f"{flag} {shlex.quote(self.value)}"

    def format_parameter(self) -> str:
        parameter = PARAMETER_NAMES.get(self.name, f"settings[{self.name!r}]")
        value = [self.value] if self.name in ("categorical", "ignore") else self.value
        return parameter if self.value is None else f"{parameter}={value!r}"


class InputError(ValueError):
    """Its message is the concatenation of its arguments: text, `Option`s and other errors.

    `str` words an option as a parameter in Python, and the command line words it as a flag.
    """

    def __str__(self) -> str:
        return format_message(self, Option.format_parameter)


def format_message(
    part: object, format_option: Callable[[Option], str] = Option.format_flag
) -> str:
    if isinstance(part, InputError):
        return "".join(format_message(argument, format_option) for argument in part.args)
    return format_option(part) if isinstance(part, Option) else str(part)


def format_name_list(names: Collection[str], max_count: int = 12) -> str:
    """Join the first `max_count` of `names` with commas, and append the count of the others."""
    suffix = f" and {len(names) - max_count} more" if len(names) > max_count else ""
    return ", ".join(list(names)[:max_count]) + suffix


def create_progress_bar(name: str, total: int, initial: int = 0, is_shown: bool = True) -> tqdm:
    """Return a bar on stderr. In a log file it updates every five seconds."""
    is_terminal = sys.stderr.isatty()
    return tqdm(
        desc=name,
        total=total,
        initial=initial,
        disable=not is_shown,
        leave=False,
        dynamic_ncols=True,
        delay=0.5 if is_terminal else 5,
        mininterval=0.1 if is_terminal else 5,
    )
