"""Results and evaluations as text for the terminal, and as data frames."""

from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from .. import data
from .storage import Result

if TYPE_CHECKING:
    from pandas import DataFrame

ORIGINS = {
    "official": "the official files",
    "not official": "files that are not the official ones",
    "unverified": "unzipped files of the official size, which no checksum can confirm",
    "synthetic": "synthetic data",
    "user's": "your own files",
}
METRIC_TITLES = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced",
    "auc": "AUC",
    "log_loss": "log loss",
    "calibration_error": "ECE",
    "majority_rate": "majority",
}
MAX_CLASS_COLUMNS = 4  # with more classes, precision and recall are shown only overall
MAX_CLASS_ROWS = 50
SHOWN_COLUMN_COUNT = 6  # of the columns that drifted most


def format_title(result: Result) -> str:
    config = result["config"]
    title = PurePath(config["table"] or config["dataset"]).name
    if config["sources"]:
        title += f" sources {', '.join(config['sources'])}"
    elif data.DATASETS[config["dataset"]].has_splits:
        title += f" {config['split']}"
    title += f", seed {config['seed']}"
    return f"{title}, back-test" if config["backtest"] else title


def format_method_name(result: Result) -> str:
    config = result["config"]
    return f"{config['method']} (paper)" if config["paper"] else config["method"]


def format_percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table with right-aligned cells."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]


def format_report(results: Sequence[Result], finding_names: Iterable[str] = ()) -> str:
    """Return the table of scores and its notes.

    Args:
        results: the run's result, optionally followed by that of its baseline.
        finding_names: the keys that the method's `findings` hook added to the result.
    """
    result = results[0]
    lines = [f"{format_title(result)}, on {ORIGINS[result['data']['origin']]}", ""]
    lines += [*align_columns(build_score_rows(results)), "", *describe_scores(results)]
    if result["overall"] and result["overall"]["count"]:
        lines += ["", *format_metrics(result), ""]
    lines += describe_column_drift(result)
    for name in finding_names:
        if name in result:
            lines.append(describe_finding(format_method_name(result), name, result[name]))
    lines.append(f"Training took {result['seconds']:.0f} s on {result['device']}.")
    if len(results) > 1 and (verdict := result.get("verdict")):
        question = "Did adaptation help, judged without target labels?"
        lines += ["", f"{question} {verdict['says'].capitalize()}.", verdict["why"]]
    return "\n".join(lines)


def is_off_grid(domain: dict[str, Any]) -> bool:
    """Return whether `domain` is a probe that is scored but not counted in the mean."""
    return domain["role"] == "probe" and domain["count"] > 0 and not domain["in_mean"]


def build_score_rows(results: Sequence[Result]) -> list[list[str]]:
    """Return a header and a row for each domain, with two columns for each result."""

    def format_scores(records: Sequence[Result], balanced_key: str) -> list[str]:
        scores = [record[key] for record in records for key in ("accuracy", balanced_key)]
        return list(map(format_percent, [*scores, records[0]["majority_rate"]]))

    headings = [text for result in results for text in (format_method_name(result), "balanced")]
    rows = [["domain", "role", "scored", *headings, "majority"]]
    for records in zip(*(result["domains"] for result in results), strict=True):
        domain = records[0]
        role = "probe*" if is_off_grid(domain) else domain["role"]
        scores = format_scores(records, "balanced_accuracy")
        rows.append([domain["name"], role, str(domain["count"]), *scores])
    if results[0]["accuracy"] is not None:
        rows.append(["mean", "", "", *format_scores(results, "class_mean")])
        worst = [text for result in results for text in (format_percent(result["worst"]), "")]
        rows.append(["worst", "", "", *worst, ""])
    return rows


def describe_scores(results: Sequence[Result]) -> list[str]:
    """Return the notes under the table."""
    result, *baselines = results
    if result["accuracy"] is None:
        lines = ["Trained, but there is nothing labelled to score beyond the sources."]
    else:
        if result["config"]["backtest"]:
            lines = ["Accuracy (%) in a back-test: the scored samples were also unlabelled probes."]
        else:
            samples = f"held-out {result['scored_on']} samples"
            lines = [f"Accuracy (%) of the last checkpoint on {samples}."]
        domains = result["domains"]
        if not any(domain["in_mean"] and domain["role"] == "source" for domain in domains):
            off_grid = " and off-grid probes (*)" if any(map(is_off_grid, domains)) else ""
            lines.append(f"The means and the worst leave out the sources{off_grid}.")
        for baseline in baselines:
            names = f"{format_method_name(result)} against {format_method_name(baseline)}"
            lines.append(f"{names}: {result['accuracy'] - baseline['accuracy']:+.1f} points.")
    lines.append("Balanced accuracy is the mean recall; majority is the largest class's rate.")
    for record in results:
        if record["never_predicted"]:
            class_names = data.format_name_list(record["never_predicted"])
            lines.append(f"{format_method_name(record)} never predicts: {class_names}.")
    return lines


def describe_finding(method_name: str, name: str, value: Any) -> str:
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    elif str(value).endswith("."):  # it is already a sentence
        return str(value)
    return f"The {name} that {method_name} found: {value}."


def format_evaluation(record: dict[str, Any]) -> str:
    """Return the text of `--evaluate`."""
    lines = [f"note: {note}" for note in record["notes"]]
    if record["overall"]["count"]:
        lines += [f"{record['input']}, by {record['data']['attribute']}", ""]
        lines += [*format_metrics(record), ""]
        lines.append("All but log loss are in percent. ECE is the expected calibration error.")
    return "\n".join([*lines, *describe_column_drift(record)])


def format_metrics(record: dict[str, Any]) -> list[str]:
    """Return a table of the metrics of each scored target domain, and one of each class's."""
    scored = [d for d in record["domains"] if d["count"] and d.get("in_mean", True)]
    scored.append({**record["overall"], "name": "overall"})
    rows = [["domain", "scored", *METRIC_TITLES.values()]]
    for domain in scored:
        cells = {name: format_percent(domain[name]) for name in METRIC_TITLES}
        cells["log_loss"] = f"{domain['log_loss']:.3f}"
        rows.append([domain["name"], str(domain["count"]), *cells.values()])
    return [*align_columns(rows), "", *format_class_metrics(scored)]


def format_class_metrics(scored: Sequence[dict[str, Any]]) -> list[str]:
    """Return a table of precision and recall. The last of the `scored` domains is "overall"."""

    def format_rates(scores: dict[str, Any]) -> list[str]:
        return [format_percent(scores.get(name)) for name in ("precision", "recall")]

    classes = scored[-1]["classes"]
    if len(classes) <= MAX_CLASS_COLUMNS:
        rows = [["precision / recall", *classes]]
        for domain in scored:
            rates = [format_rates(domain["classes"].get(name, {})) for name in classes]
            rows.append([domain["name"], *(f"{first} / {second:>5}" for first, second in rates)])
        return align_columns(rows)
    rows = [["class", "scored", "precision", "recall"]]
    rows += [
        [name, str(scores["count"]), *format_rates(scores)] for name, scores in classes.items()
    ]
    lines = align_columns(rows[: 1 + MAX_CLASS_ROWS])
    if len(classes) > MAX_CLASS_ROWS:
        lines.append(f"The JSON file has {len(classes) - MAX_CLASS_ROWS:,} more classes.")
    return lines


def describe_column_drift(record: dict[str, Any]) -> list[str]:
    columns = record["column_drift"][:SHOWN_COLUMN_COUNT]
    entries = [f"{column['column']} ({column['distance']:.2f})" for column in columns]
    return [f"Columns that drifted most, from 0 to 1: {', '.join(entries)}."] if entries else []


def tabulate_column_drift(record: dict[str, Any]) -> "DataFrame":
    """Return a row for each column, with its statistic, its mean distance and each domain's."""
    import pandas as pd

    rows = {
        column["column"]: {key: column[key] for key in ("statistic", "distance")}
        | column["by_domain"]
        for column in record["column_drift"]
    }
    return pd.DataFrame.from_dict(rows, "index")
