"""The results file of `harness.table_suite` and `harness.label_suite`, and its tables."""

import json
from collections.abc import Iterable
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cda_toolkit import migrations, storage
from cda_toolkit.settings import LEARNER

from .markup import Rows, render_markdown
from .results import Record

if TYPE_CHECKING:
    import pandas as pd

FILE_NAME = "table-suite.jsonl"
PROTOCOLS = "backtest", "unseen", "labelled", "source"
LIGHTGBM, LOGISTIC = BASELINES = "LightGBM", "logistic regression"
RECENCY_BASELINE = "LightGBM with recency weights"
LABEL_PROTOCOLS = "spread", "future"
WEIGHTED, RANDOM, SELECTED = LABEL_METHODS = "weighted LightGBM", "random", "selected"
RIDGE = "weighted ridge"
UNTUNED_TABLES = (  # of ours, these guided neither the stack nor the use of late labels
    *("ames_price_band", "hotel_cancellations", "insects_wingbeat"),
    *("outdoor", "ozone", "wifi_uji_library"),
    *("beijing_pm25", "gas_turbine_nox"),  # they have numeric labels, and guided no default
)
METRIC_TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "auc": "AUC",
    "calibration_error": "ECE",
    "seconds": "CPU seconds",
}
LABEL_METRICS = ("accuracy", "Accuracy", "{:.1f}"), ("rmse", "Relative RMSE", "{:.2f}")

get_record_key = itemgetter("table", "protocol", "method", "label_count", "seed")


def load_records(directories: Iterable[Path]) -> list[Record]:
    """Return the last record of each key."""
    paths = [path for directory in directories for path in directory.glob(FILE_NAME)]
    lines = [line for path in paths for line in path.read_bytes().splitlines()]
    records = map(migrations.migrate_suite_record, map(json.loads, lines))
    return list({get_record_key(record): record for record in records}.values())


def store_records(directory: Path, added: list[Record]) -> None:
    """Add records to the results in `directory`, in place of any with the same key."""
    records = {get_record_key(each): each for each in load_records([directory]) + added}
    lines = [json.dumps(records[key]) + "\n" for key in sorted(records)]
    storage.write_atomically(directory / FILE_NAME, "".join(lines).encode())


def format_page(records: list[Record]) -> str:
    hardware = "; ".join(sorted({str(record["hardware"]) for record in records}))
    commits = "; ".join(sorted({str(record["commit"]) for record in records}))
    notes = (
        "Scores are means over seeds, in percent. A relative RMSE is a geometric mean of ratios "
        f"to LightGBM with no late label. Hardware: {hardware}. Revision: {commits}."
    )
    tables = [render_markdown(*table) for table in build_tables(records).items()]
    return "\n".join([f"# The table suite\n\n{notes}\n", *tables])


def build_tables(records: list[Record]) -> dict[str, Rows]:
    """Return the summary and each protocol's scores, by title."""
    import pandas as pd  # slow to import

    frame = pd.DataFrame(records)
    metric_names = [*METRIC_TITLES, "rmse"]
    frame[metric_names] = frame.reindex(columns=metric_names).astype(float)
    header = ["protocol", "method", "seeds", *METRIC_TITLES.values()]
    summary = [[*header, "worst table against LightGBM"]]
    tables = {"Means over the tables": summary}
    for protocol in PROTOCOLS:
        if len(runs := frame[frame.protocol == protocol]):
            methods = [*BASELINES, *sorted(set(runs.method) - set(BASELINES))]
            accuracies = runs.pivot_table("accuracy", "table", "method")[methods]
            for method in methods:
                own = runs[runs.method == method]
                means = own.groupby("table")[list(METRIC_TITLES)].mean().mean()
                gaps = accuracies[method] - accuracies[LIGHTGBM]
                worst = f"{gaps.min():+.1f} ({gaps.idxmin()})" if gaps.any() else "-"
                scores = means.map("{:.1f}".format).replace("nan", "-")
                summary.append([protocol, method, str(own.seed.nunique()), *scores, worst])
            tables[f"Accuracy under {protocol}"] = build_accuracy_table(runs, accuracies)
    for metric_name, title, template in LABEL_METRICS:
        for protocol in LABEL_PROTOCOLS:
            if len(runs := frame[(frame.protocol == protocol) & frame[metric_name].notna()]):
                cells = compute_label_scores(runs, metric_name).map(template.format)
                cells.columns = [f"{method}, {count}" for method, count in cells.columns]
                tables[f"{title} with late labels, under {protocol}"] = convert_to_rows(cells)
    return tables


def convert_to_rows(cells: "pd.DataFrame") -> Rows:
    return [["table", *cells.columns], *map(list, cells.itertuples())]


def append_means(scores: "pd.DataFrame") -> "pd.DataFrame":
    """Add the mean of all tables, and those of the tuned and the untuned ones if there are both."""
    is_untuned = scores.index.isin(UNTUNED_TABLES)
    extended = scores.copy()
    extended.loc["mean"] = scores.mean()
    if is_untuned.any() and not is_untuned.all():
        extended.loc["mean, tuned"] = scores[~is_untuned].mean()
        extended.loc["mean, untuned"] = scores[is_untuned].mean()
    return extended


def compute_label_scores(runs: "pd.DataFrame", metric_name: str) -> "pd.DataFrame":
    """Return a row for each table and each mean, and a column for each method and label count.

    An RMSE is relative to LightGBM's with no late label, and its means are geometric.
    """
    axes = "table", ["method", "label_count"]
    if metric_name == "accuracy":
        return append_means(runs.pivot_table("accuracy", *axes)[list(LABEL_METHODS)])
    log_errors = runs.assign(rmse=np.log(runs.rmse)).pivot_table("rmse", *axes)
    log_ratios = log_errors.sub(log_errors[WEIGHTED, 0], axis=0)
    return np.exp(append_means(log_ratios[[RIDGE, *LABEL_METHODS]]))


def build_accuracy_table(runs: "pd.DataFrame", accuracies: "pd.DataFrame") -> Rows:
    decisions = runs[runs.method == LEARNER].set_index("table").decision
    counts = decisions.str.startswith("Chose gradual").groupby("table").sum()
    cells = append_means(accuracies).map("{:.1f}".format)
    cells["seeds that self-trained"] = [str(counts.get(table, "-")) for table in cells.index]
    return convert_to_rows(cells)
