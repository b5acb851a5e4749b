"""Rewriting the command-line flags in a message as parameters of the estimators."""

import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager

from .run.settings import SETTING_FIELDS

PARAMETER_NAMES = {"attribute", "method", "categorical", "ignore", "balanced", "device"}
RENAMED_PARAMETERS = {"label": "y", "seed": "random_state", "regression": "DriftRegressor"}
SHELL_WORD = r"""(?:'[^']*'|"'"|[\w@%+=:,./-])+"""  # as `shlex.quote` writes it
FLAG = re.compile(
    rf"(?<![\w'-])--(?:(?P<list_name>ignore|categorical) (?P<column>{SHELL_WORD})"
    r"|method (?P<method>[\w-]+)|(?P<name>[a-z][a-z0-9-]*))"
)


def replace_flags(message: str) -> str:
    """Return `message` with `--ignore a` as `ignore=['a']`, `--lr` as `settings['lr']`, etc."""

    def format_parameter(match: re.Match[str]) -> str:
        if match["list_name"]:
            return f"{match['list_name']}={shlex.split(match['column'])}"
        if match["method"]:
            return f"method={match['method']!r}"
        name = match["name"].replace("-", "_")
        if name in PARAMETER_NAMES or name in RENAMED_PARAMETERS:
            return RENAMED_PARAMETERS.get(name, name)
        return f"settings[{name!r}]" if name in SETTING_FIELDS else match[0]

    return FLAG.sub(format_parameter, message)


@contextmanager
def replace_flags_in_errors() -> Iterator[None]:
    """Apply `replace_flags` to the message of an error from the block or the decorated method."""
    try:
        yield
    except (ArithmeticError, RuntimeError, ValueError) as error:
        error.args = tuple(
            replace_flags(arg) if isinstance(arg, str) else arg for arg in error.args
        )
        raise
