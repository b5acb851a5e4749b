"""Choosing the directory of a run."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from cda_toolkit import storage

from .. import data
from ..datasets import get_dataset
from ..registry import BASELINE
from ..settings import Settings, get_baseline_settings, resolve_settings
from . import provenance

HASH_LENGTH = 6


def get_run_directory(settings: Settings) -> Path:
    """Return `--out`, or else the directory in runs/ that belongs to `settings`."""
    if settings.out:
        directory = Path(settings.out).expanduser()
    else:
        directory = Path("runs", format_directory_name(settings))
    check_outside_data(directory, settings)
    for flag, path in ("--out", directory), ("--data-dir", settings.data_directory):
        if path.is_file():
            raise NotADirectoryError(f"{flag} must be a directory, and {path} is a file")
    return directory if settings.out else select_directory(directory, settings, is_strict=False)


def check_outside_data(directory: Path, settings: Settings) -> None:
    data_directory = settings.data_directory.resolve()
    holds_domains = get_dataset(settings.dataset).path_setting == "data_dir"
    if holds_domains and directory.resolve().is_relative_to(data_directory):
        raise ValueError(
            f"{directory} is inside --data-dir and would be read as a domain; choose another --out"
        )


def format_directory_name(settings: Settings) -> str:
    """Return DATASET-SPLIT-METHOD-seedN, with a hash of any other settings and the user's paths."""
    dataset = get_dataset(settings.dataset)
    named: dict[str, Any] = {"dataset": settings.dataset}
    if dataset.has_splits:
        named["split"] = settings.split
    named["method"] = settings.method
    name = "-".join([*named.values(), f"seed{settings.seed}"])

    paths = [settings.table, settings.embeddings]
    if dataset.path_setting == "data_dir":
        paths.append(settings.data_dir)
    resolved_paths = [str(Path(path).expanduser().resolve()) for path in paths if path]
    if not resolved_paths:
        defaults = resolve_settings(**named, seed=settings.seed)
        if settings.identity == defaults.identity:
            return name
    digest = data.compute_fingerprint(repr(sorted(settings.identity.items())), *resolved_paths)
    return f"{name}-{digest[:HASH_LENGTH]}"


def load_run_summary(directory: Path) -> tuple[dict[str, Any], str | None] | None:
    """Return the "config" and the method fingerprint of a stored run, if there is one."""
    if (directory / storage.RESULT).exists():  # its checkpoint may have been deleted
        result = storage.load_result(directory / storage.RESULT)
        return result["config"], result["revision"]["method"]
    if checkpoint := storage.find_checkpoint(directory):
        return checkpoint["config"], checkpoint["method_fingerprint"]
    return None


def find_renamed_directory(directory: Path) -> Path:
    """Return the sibling whose stored settings give the name of `directory`, or else `directory`.

    The hash in a name changes when a release adds a setting.
    """
    prefix = directory.name.rpartition("-")[0]
    if not directory.exists():
        for sibling in sorted(directory.parent.glob(f"{prefix}-{'[0-9a-f]' * HASH_LENGTH}")):
            with suppress(KeyError, ValueError):  # a damaged run is not a candidate
                config, _ = load_run_summary(sibling) or ({}, None)
                if config and format_directory_name(Settings.from_dict(config)) == directory.name:
                    return sibling
    return directory


def select_directory(directory: Path, settings: Settings, is_strict: bool) -> Path:
    """Return `directory`, or a sibling named after the current code if other code trained it.

    Args:
        directory: has the name that `format_directory_name` gives.
        is_strict: whether the result must be of the current code alone. Otherwise an unfinished run
            keeps its directory and resumes, and so does a run that recorded no fingerprint.
    """

    def holds_other_code(run_directory: Path) -> bool:
        is_checked = is_strict or (run_directory / storage.RESULT).exists()
        if not is_checked or not (summary := load_run_summary(run_directory)):
            return False
        config, fingerprint = summary
        return fingerprint != provenance.get_fingerprint(config) if fingerprint else is_strict

    directory = find_renamed_directory(directory)
    suffix = provenance.get_fingerprint(settings.to_dict())[:HASH_LENGTH]
    sibling = directory.with_name(f"{directory.name}-code-{suffix}")
    if sibling.exists() or holds_other_code(directory):
        directory = sibling
    if settings.baseline and holds_other_code(directory / BASELINE):
        suffix = provenance.get_fingerprint(get_baseline_settings(settings).to_dict())[:HASH_LENGTH]
        directory = directory.with_name(f"{directory.name}-baseline-{suffix}")
    return directory
