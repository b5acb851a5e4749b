"""Building the tables of the results of `harness.table_suite` and `harness.label_suite`."""

from typing import TYPE_CHECKING

from ...training.registry import VECTOR_DEFAULT
from ..suite_results import (
    BASELINES,
    LABEL_METHODS,
    LABEL_PROTOCOLS,
    PROTOCOLS,
    RIDGE,
    UNTUNED_TABLES,
    WEIGHTED,
    Record,
)
from . import Rows

if TYPE_CHECKING:
    import pandas as pd

METRIC_TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "auc": "AUC",
    "calibration_error": "ECE",
    "seconds": "CPU seconds",
}


def build_tables(records: list[Record]) -> dict[str, Rows]:
    """Return the summary and each protocol's scores, by title."""
    import pandas as pd  # slow to import

    frame = pd.DataFrame(records)
    metric_names = [*METRIC_TITLES, "rmse"]
    frame[metric_names] = frame.reindex(columns=metric_names).astype(float)
    summary = [
        ["protocol", "method", "seeds", *METRIC_TITLES.values(), "worst table against LightGBM"]
    ]
    tables = {"Means over the tables": summary}
    for protocol in PROTOCOLS:
        runs = frame[frame.protocol == protocol]
        if not runs.empty:
            summary += [[protocol, *row] for row in summarize_methods(runs)]
            tables[f"Accuracy under {protocol}"] = build_accuracy_table(runs)
    for metric_name, title, compute_scores, decimals in [
        ("accuracy", "Accuracy", compute_label_accuracies, 1),
        ("rmse", "Relative RMSE", compute_relative_errors, 2),
    ]:
        for protocol in LABEL_PROTOCOLS:
            runs = frame[(frame.protocol == protocol) & frame[metric_name].notna()]
            if not runs.empty:
                rows = build_label_table(compute_scores(runs), decimals)
                tables[f"{title} with late labels, under {protocol}"] = rows
    return tables


def compute_accuracies(runs: "pd.DataFrame") -> "pd.DataFrame":
    """Return the means over seeds: a row for each table, and a column for each method."""
    methods = [*BASELINES, *sorted(set(runs.method) - set(BASELINES))]
    return runs.pivot_table("accuracy", index="table", columns="method")[methods]


def append_means(accuracies: "pd.DataFrame") -> "pd.DataFrame":
    """Add the mean of all tables, and those of the tuned and the untuned ones if there are both."""
    import pandas as pd

    is_untuned = accuracies.index.isin(UNTUNED_TABLES)
    means = {"mean": accuracies.mean()}
    if is_untuned.any() and not is_untuned.all():
        means["mean, tuned"] = accuracies[~is_untuned].mean()
        means["mean, untuned"] = accuracies[is_untuned].mean()
    return pd.concat([accuracies, pd.DataFrame(means).T])


def compute_label_accuracies(runs: "pd.DataFrame") -> "pd.DataFrame":
    """Return a row for each table and each mean, and a column for each method and label count."""
    accuracies = runs.pivot_table("accuracy", index="table", columns=["method", "label_count"])
    return append_means(accuracies[list(LABEL_METHODS)])


def compute_relative_errors(runs: "pd.DataFrame") -> "pd.DataFrame":
    """Return the same for RMSE over LightGBM's with no late label. Means are geometric."""
    import numpy as np

    log_errors = runs.assign(log_rmse=np.log(runs.rmse)).pivot_table(
        "log_rmse", index="table", columns=["method", "label_count"]
    )
    log_ratios = log_errors.sub(log_errors[WEIGHTED, 0], axis=0)
    return np.exp(append_means(log_ratios[[RIDGE, *LABEL_METHODS]]))


def build_label_table(scores: "pd.DataFrame", decimals: int) -> Rows:
    rows = [["table", *(f"{method}, {count}" for method, count in scores.columns)]]
    for table, values in scores.iterrows():
        rows.append([table, *(f"{value:.{decimals}f}" for value in values)])
    return rows


def summarize_methods(runs: "pd.DataFrame") -> list[list[str]]:
    """Return each method's name, seed count, mean metrics and worst difference from LightGBM."""
    accuracies = compute_accuracies(runs)
    rows = []
    for method in accuracies.columns:
        method_runs = runs[runs.method == method]
        means = method_runs.groupby("table")[list(METRIC_TITLES)].mean().mean()
        differences = accuracies[method] - accuracies[BASELINES[0]]
        worst = f"{differences.min():+.1f} ({differences.idxmin()})" if differences.any() else "-"
        seed_count = method_runs.seed.nunique()
        rows.append(
            [method, str(seed_count), *means.map("{:.1f}".format).replace("nan", "-"), worst]
        )
    return rows


def build_accuracy_table(runs: "pd.DataFrame") -> Rows:
    accuracies = append_means(compute_accuracies(runs))
    decisions = runs[runs.method == VECTOR_DEFAULT].set_index("table").decision
    self_trained_counts = decisions.str.startswith("Chose gradual").groupby("table").sum()
    rows = [["table", *accuracies.columns, "seeds that self-trained"]]
    for table, values in accuracies.iterrows():
        count = self_trained_counts.get(table, "-")
        rows.append([table, *(f"{value:.1f}" for value in values), str(count)])
    return rows
