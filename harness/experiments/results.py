"""Loading the records of many runs, and looking them up by split, method name and setting.

A record is the result of a run, a study, or a line that `harness.shifts` printed.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from cda_toolkit import migrations, storage
from cda_toolkit.settings import PATH_SETTINGS

from ..datasets import DATASETS
from ..run import provenance
from ..settings import Settings
from . import plan
from .plan import MAIN_SPLIT, ExperimentKey

SHIFTS_DATASET = "emnist"  # that `harness.shifts` transforms
RECORD_PATTERNS = storage.RESULT, "*-seed*.json", "*study.json"  # at any depth
NOT_RUN = "not run"  # in a report, in place of a missing figure

Record = dict[str, Any]
ResultsBySeed = dict[int, Record]
ResultIndex = dict[ExperimentKey, ResultsBySeed]


def iterate_records(*directories: Path) -> Iterator[tuple[Path, bytes, Record]]:
    """Yield each record's file, its JSON as stored, and the record in the current format."""
    for directory in directories:
        for pattern in RECORD_PATTERNS:
            for path in sorted(directory.rglob(pattern)):
                yield path, path.read_bytes(), storage.load_result(path)
        for dataset in DATASETS:
            path = directory / f"{dataset}.jsonl"
            for line in path.read_bytes().splitlines() if path.exists() else ():
                try:
                    record = json.loads(line)
                except ValueError as error:
                    raise ValueError(f"{path} has a damaged line ({error})") from error
                yield path, line, migrations.migrate_record(record, path)


def is_current(record: Record) -> bool:
    """Return whether the current code of its method produced `record`. False for a shift."""
    stored = "shift" not in record and record["revision"]["method"]
    return bool(stored) and stored == provenance.get_fingerprint(record["config"])


def get_record_key(record: Record, dataset_fingerprint: str | None = None) -> ExperimentKey:
    return plan.get_key(Settings.from_dict(record["config"]), dataset_fingerprint)


def load_results(*directories: Path, current_only: Path | None = None) -> ResultIndex:
    """Return all results in `directories`, and those of the current code in `current_only`.

    Of two copies of a run, that of the current code is used, or else the first.
    """
    index: ResultIndex = {}
    for directory in filter(None, [current_only, *directories]):
        for path, _, record in iterate_records(directory):
            if "study" not in record and "shift" not in record:
                add_result(index, record, path, accepts_other_code=directory in directories)
    return index


def add_result(index: ResultIndex, result: Record, path: Path, accepts_other_code: bool) -> None:
    try:
        settings = Settings.from_dict(result["config"])
        fingerprint = result["data"]["fingerprint"]
        if not (accepts_other_code or is_current(result)):
            return
        results_by_seed = index.setdefault(plan.get_key(settings, result["data"]["folder"]), {})
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is not a result of this program ({error})") from error
    first = results_by_seed.setdefault(settings.seed, result)
    if is_current(result) and not is_current(first):
        results_by_seed[settings.seed] = result
    elif first["data"]["fingerprint"] != fingerprint and is_current(first) == is_current(result):
        raise ValueError(
            f"{path} repeats another run on other data (fingerprint {fingerprint}, and "
            f"{first['data']['fingerprint']}); keep them in separate directories"
        )


def load_studies(*directories: Path) -> list[Record]:
    """Return the studies in ascending precedence: the current code's last, then the first found."""
    studies = [record for _, _, record in iterate_records(*directories) if "study" in record]
    return sorted(reversed(studies), key=is_current)


def collect_records(directories: Collection[Path], output_directory: Path) -> None:
    """Add the records in `directories` to `output_directory`/DATASET.jsonl.

    A record replaces an earlier one of the same run. Each keeps the format that it was stored in,
    without local paths or the details of classes and columns.
    """
    added = list(iterate_records(*directories))
    added.sort(key=lambda stored: is_current(stored[-1]))
    lines: dict[str, dict[tuple[str, str], str]] = defaultdict(dict)
    for _, text, record in [*iterate_records(output_directory), *added]:
        stored = json.loads(text)
        if "shift" in record:
            dataset, key = SHIFTS_DATASET, (record["shift"], record["flags"])
        else:
            settings = Settings.from_dict(record["config"])
            subject = record.get("study") or record["data"]["fingerprint"]
            dataset, key = settings.dataset, (subject, repr(settings.identity))
            stored["config"] |= dict.fromkeys(stored["config"].keys() & PATH_SETTINGS)
            stored.pop("column_drift", None)
            for domain in () if "study" in record else stored.get("domains", ()):
                domain.pop("shares", None)
                domain.pop("classes", None)
        lines[dataset][key] = json.dumps(stored, separators=(",", ":")) + "\n"
    for dataset, dataset_lines in lines.items():
        contents = "".join(dataset_lines.values()).encode()
        storage.write_atomically(output_directory / f"{dataset}.jsonl", contents)


def list_accuracies(results: ResultsBySeed) -> list[float]:
    return [result["accuracy"] for result in results.values()]


def compute_mean_accuracy(results: ResultsBySeed) -> float:
    return fmean(list_accuracies(results))


class ResultSet:
    """The scored results of one data set, and its studies.

    It selects them from `index` and from `studies`, which are in ascending precedence.
    `dataset_fingerprint` selects one of several user-supplied data sets.
    """

    def __init__(
        self,
        index: ResultIndex,
        dataset: str,
        dataset_fingerprint: str | None = None,
        studies: Sequence[Record] = (),
    ) -> None:
        self.dataset = self.name = dataset  # `name` is the stem of its files in a report
        self.dataset_fingerprint = dataset_fingerprint
        if len({key.dataset_fingerprint for key in index if key.dataset == dataset}) > 1:
            self.name += f"-{(dataset_fingerprint or '')[:6]}"

        self.index: ResultIndex = {}
        for key, results in index.items():
            scored = {seed: r for seed, r in results.items() if r.get("accuracy") is not None}
            if scored and (key.dataset, key.dataset_fingerprint) == (dataset, dataset_fingerprint):
                self.index[key] = scored
        self.results = [result for results in self.index.values() for result in results.values()]
        path_setting = DATASETS[dataset].path_setting or "data_dir"
        self.paths = {result["config"].get(path_setting) for result in self.results}
        # The non-default settings of every run that has them. Lookups use them as the defaults.
        self.shared_changes = frozenset(
            (name, value)
            for name, value in {change for key in self.index for change in key.changes}
            if all(dict(key.settings).get(name, value) == value for key in self.index)
        )
        copies = {r["data"]["fingerprint"] for r in self.results if not r["config"]["validate"]}
        if len(copies) > 1 and DATASETS[dataset].has_one_fingerprint:
            raise ValueError(
                f"these results come from more than one copy of {dataset} (fingerprints "
                f"{', '.join(sorted(copies))}); keep them in separate directories"
            )

        self.studies: dict[tuple[str, str], Record] = {}  # by study name and method name
        for study in studies:
            key = get_record_key(study, dataset_fingerprint)
            if key != self.get_key(MAIN_SPLIT, key.method_name):
                continue
            code_fingerprints = {result["revision"]["method"] for result in self.results}
            has_code = is_current(study) or study["revision"]["method"] in code_fingerprints
            if has_code and (not dataset_fingerprint or study["config"]["data_dir"] in self.paths):
                self.studies[study["study"], key.method_name] = study

    def get_key(self, split: str, method_name: str, **changes: Any) -> ExperimentKey:
        """Return the key with the method's defaults, then `shared_changes`, then `changes`."""
        overrides = dict(self.shared_changes) | changes
        settings = frozenset(
            (name, overrides.get(name, default))
            for name, default in plan.get_default_settings(self.dataset, method_name)
        )
        split = plan.get_canonical_split(split, method_name)
        return ExperimentKey(self.dataset, split, method_name, settings, self.dataset_fingerprint)

    def get_results(self, split: str, method_name: str, **changes: Any) -> ResultsBySeed:
        """Return the results of `get_key`, or an empty dict if that experiment has not run."""
        return self.index.get(self.get_key(split, method_name, **changes), {})

    def get_results_by_value(self, method_name: str, setting: str) -> dict[int, ResultsBySeed]:
        """Return the results on `MAIN_SPLIT` for each value of `setting`, in ascending order."""
        values = {value for key in self.index for name, value in key.settings if name == setting}
        results = {v: self.get_results(MAIN_SPLIT, method_name, **{setting: v}) for v in values}
        batch_size = dict(self.get_key(MAIN_SPLIT, method_name).settings)["batch_size"]
        if setting == "queue_size" and not results.get(batch_size):
            results[batch_size] = self.get_results(MAIN_SPLIT, "v6")  # its queue is a batch
        return {value: results[value] for value in sorted(results) if results[value]}


def build_result_sets(
    index: ResultIndex, datasets: Collection[str], study_directories: Sequence[Path]
) -> list[ResultSet]:
    """Return a set for each of `datasets` that has scored results, and for each fingerprint."""
    studies = load_studies(*study_directories)
    groups = {(key.dataset, key.dataset_fingerprint) for key in index if key.dataset in datasets}
    result_sets = [ResultSet(index, *group, studies) for group in groups]
    result_sets.sort(key=lambda each: (each.dataset, each.dataset_fingerprint or ""))
    return [result_set for result_set in result_sets if result_set.index]
