"""Looking up the results of one data set by split, method name and setting."""

from collections.abc import Collection
from statistics import fmean
from typing import Any

from .. import data
from . import keys
from .keys import MAIN_SPLIT, ExperimentKey
from .results import ResultIndex, ResultsBySeed

NOT_RUN = "not run"  # in a report, in place of a missing figure


def list_accuracies(results: ResultsBySeed) -> list[float]:
    return [result["accuracy"] for result in results.values()]


def compute_mean_accuracy(results: ResultsBySeed) -> float:
    return fmean(list_accuracies(results))


class ResultSet:
    """The scored results of one data set.

    Args:
        index: the results of any data sets.
        dataset: the `--dataset` value to select.
        dataset_fingerprint: selects one of several user-supplied data sets.

    Attributes:
        name: the stem of its files in a report.
        paths: the tables or data directories that its runs read.
        shared_changes: the non-default settings of every run whose method has that setting.
            Lookups apply them in place of the defaults.
    """

    def __init__(
        self, index: ResultIndex, dataset: str, dataset_fingerprint: str | None = None
    ) -> None:
        self.dataset = dataset
        self.dataset_fingerprint = dataset_fingerprint
        self.name = dataset
        if len({key.dataset_fingerprint for key in index if key.dataset == dataset}) > 1:
            self.name += f"-{(dataset_fingerprint or '')[:6]}"

        self.index: ResultIndex = {}
        for key, results in index.items():
            if (key.dataset, key.dataset_fingerprint) == (dataset, dataset_fingerprint):
                scored = {seed: r for seed, r in results.items() if r.get("accuracy") is not None}
                if scored:
                    self.index[key] = scored
        self.results = [result for results in self.index.values() for result in results.values()]
        path_setting = data.DATASETS[dataset].path_setting or "data_dir"
        self.paths = {result["config"][path_setting] for result in self.results}
        self.shared_changes = frozenset(
            (name, value)
            for name, value in {change for key in self.index for change in key.changes}
            if all(dict(key.settings).get(name, value) == value for key in self.index)
        )
        if data.DATASETS[dataset].has_one_fingerprint:
            self.check_one_copy()

    def check_one_copy(self) -> None:
        tested = [result for result in self.results if not result["config"]["validate"]]
        fingerprints = sorted({result["data"]["fingerprint"] for result in tested})
        if len(fingerprints) > 1:
            raise ValueError(
                f"these results come from more than one copy of {self.dataset} (fingerprints "
                f"{', '.join(fingerprints)}); keep them in separate directories"
            )

    def get_key(self, split: str, method_name: str, **changes: Any) -> ExperimentKey:
        """Return the key with the method's defaults, then `shared_changes`, then `changes`."""
        overrides = dict(self.shared_changes) | changes
        settings = frozenset(
            (name, overrides.get(name, default))
            for name, default in keys.get_default_settings(self.dataset, method_name)
        )
        split = keys.get_canonical_split(split, method_name)
        return ExperimentKey(self.dataset, split, method_name, settings, self.dataset_fingerprint)

    def get_results(self, split: str, method_name: str, **changes: Any) -> ResultsBySeed:
        """Return the results of `get_key`, or an empty dict if that experiment has not run."""
        return self.index.get(self.get_key(split, method_name, **changes), {})

    def get_results_by_value(self, method_name: str, setting: str) -> dict[int, ResultsBySeed]:
        """Return the results on `MAIN_SPLIT` for each value of `setting`, in ascending order."""
        base = dict(keys.get_default_settings(self.dataset, method_name))
        base |= dict(self.shared_changes)
        values = {base[setting]}
        values |= {dict(key.settings).get(setting, base[setting]) for key in self.index}
        results = {
            value: self.get_results(MAIN_SPLIT, method_name, **{setting: value}) for value in values
        }
        if setting == "queue_size" and not results.get(base["batch_size"]):
            results[base["batch_size"]] = self.get_results(MAIN_SPLIT, "v6")  # its queue is a batch
        return {value: results[value] for value in sorted(results) if results[value]}


def build_result_sets(index: ResultIndex, datasets: Collection[str]) -> list[ResultSet]:
    """Return a set for each of `datasets` that has scored results, and for each fingerprint."""
    groups = {(key.dataset, key.dataset_fingerprint) for key in index if key.dataset in datasets}
    result_sets = [ResultSet(index, *group) for group in groups]
    result_sets.sort(key=lambda each: (each.dataset, each.dataset_fingerprint or ""))
    return [result_set for result_set in result_sets if result_set.index]
