"""A run's result as text for the terminal, and the parts that other reports share with it."""

from collections.abc import Iterable, Sequence
from typing import Any

from .evaluation import comparison
from .evaluation.targets import Target, get_target_type
from .messages import format_name_list
from .storage import Result

ORIGINS = {
    "official": "the official files",
    "not official": "files that are not the official ones",
    "unverified": "unzipped files of the official size, which no checksum can confirm",
    "synthetic": "synthetic data",
    "user's": "your own files",
}
UNITLESS_METRICS = "log_loss", "r2"  # the others are in percent, or in a numeric target's unit
MAX_CLASS_COLUMNS = 4  # with more classes, precision and recall are shown only overall
MAX_CLASS_ROWS = 50
SHOWN_COLUMN_COUNT = 6  # of the columns that drifted most


def format_method_name(result: Result) -> str:
    config = result["config"]
    return f"{config['method']} (paper)" if config.get("paper") else config["method"]


def format_percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def format_metric(target_type: type[Target], record: dict[str, Any], name: str) -> str:
    """Return the metric `name` of `record`. An earlier release did not store all metrics."""
    if record.get(name) is None:
        return "-"
    return (
        f"{record[name]:.3f}"
        if name in UNITLESS_METRICS
        else target_type.format_score(record[name])
    )


def format_interval(target_type: type[Target], record: dict[str, Any], name: str) -> str:
    low, high = (format_metric(target_type, record, f"{name}_{end}") for end in ("low", "high"))
    return "-" if low == "-" else f"{low} to {high}"


def align_columns(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return the lines of a table with right-aligned cells."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)).rstrip() for row in rows]


def format_report(results: Sequence[Result], title: str, finding_names: Iterable[str]) -> str:
    """Return the table of scores and its notes.

    Args:
        results: the run's result, optionally followed by that of its baseline.
        title: the `title` of its settings.
        finding_names: the keys that the method's `findings` hook added to the result.
    """
    result = results[0]
    lines = [f"{title}, on {ORIGINS[result['data']['origin']]}", ""]
    lines += [*align_columns(build_score_rows(results)), "", *describe_scores(results)]
    if result["overall"] and result["overall"]["count"]:
        lines += ["", *format_metrics(result), ""]
    lines += describe_column_drift(result)
    for name in finding_names:
        if name in result:
            lines.append(describe_finding(format_method_name(result), name, result[name]))
    lines.append(f"Training took {result['seconds']:.0f} s on {result['device']}.")
    if len(results) > 1 and (verdict := result.get("verdict")):
        lines += ["", f"Did adaptation help? {verdict['says'].capitalize()}.", verdict["why"]]
    return "\n".join(lines)


def is_off_grid(domain: dict[str, Any]) -> bool:
    """Return whether `domain` is a probe that is scored but not counted in the mean."""
    return domain["role"] == "probe" and domain["count"] > 0 and not domain["in_mean"]


def build_score_rows(results: Sequence[Result]) -> list[list[str]]:
    """Return a header and a row for each domain, with two columns for each result."""

    target_type = get_target_type(results[0])

    def format_scores(records: Sequence[Result], names: Iterable[str]) -> list[str]:
        *own_names, constant_name = names
        cells = [format_metric(target_type, r, name) for r in records for name in own_names]
        return [*cells, format_metric(target_type, records[0], constant_name)]

    _, second_title, constant_title = (
        target_type.metric_titles[name] for name in target_type.summary_names
    )
    headings = [text for result in results for text in (format_method_name(result), second_title)]
    rows = [["domain", "role", "scored", *headings, constant_title]]
    for records in zip(*(result["domains"] for result in results), strict=True):
        domain = records[0]
        role = "probe*" if is_off_grid(domain) else domain["role"]
        scores = format_scores(records, target_type.summary_names)
        rows.append([domain["name"], role, str(domain["count"]), *scores])
    if results[0][target_type.primary_metric] is not None:
        rows.append(["mean", "", "", *format_scores(results, target_type.summary_names.values())])
        worst = [text for r in results for text in (format_metric(target_type, r, "worst"), "")]
        rows.append(["worst", "", "", *worst, ""])
    return rows


def describe_scores(results: Sequence[Result]) -> list[str]:
    """Return the notes under the table."""
    result, *baselines = results
    target_type = get_target_type(result)
    title = target_type.title
    if result[target_type.primary_metric] is None:
        lines = ["Trained, but there is nothing labelled to score beyond the sources."]
    else:
        if result["config"]["backtest"]:
            lines = [f"{title} in a back-test: the scored samples were also unlabelled probes."]
        else:
            samples = f"held-out {result['scored_on']} samples"
            lines = [f"{title} of the last checkpoint on {samples}."]
        domains = result["domains"]
        if not any(domain["in_mean"] and domain["role"] == "source" for domain in domains):
            off_grid = " and off-grid probes (*)" if any(map(is_off_grid, domains)) else ""
            lines.append(f"The means and the worst leave out the sources{off_grid}.")
        for baseline in baselines:
            names = f"{format_method_name(result)} against {format_method_name(baseline)}"
            lines.append(f"{names}: {result['accuracy'] - baseline['accuracy']:+.1f} points.")
    lines.append(target_type.summary_legend)
    for record in results:
        if record["never_predicted"]:
            class_names = format_name_list(record["never_predicted"])
            lines.append(f"{format_method_name(record)} never predicts: {class_names}.")
    return lines


def describe_finding(method_name: str, name: str, value: Any) -> str:
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    elif str(value).endswith("."):  # it is already a sentence
        return str(value)
    return f"The {name} that {method_name} found: {value}."


def describe_comparison(
    target_type: type[Target], scores: dict[str, Any], other_name: str, name: str = "this model"
) -> str:
    """Return the conclusion from `scores`, which `comparison.compare_decisions` describes."""
    if scores["difference"] is None:
        text = f"No label compares {name} with {other_name}."
        if scores["difference_high"] is None:
            return text
        return (
            f"{text} They disagree on {scores['disagreement']:.1f}% of the unlabelled samples, "
            "so their accuracies differ by at most that."
        )
    conclusion = {
        comparison.HELPED: f"{name} is better than {other_name}",
        comparison.HARMED: f"{name} is worse than {other_name}",
        comparison.UNSURE: f"{name} and {other_name} do not differ significantly",
    }[comparison.find_conclusion(target_type, scores)]
    return (
        f"On {scores['compared_count']:,} labelled samples, {conclusion}: the difference in "
        f"{target_type.metric_titles[target_type.primary_metric]} is "
        f"{format_metric(target_type, scores, 'difference')} "
        f"(95% interval {format_interval(target_type, scores, 'difference')})."
    )


def format_metrics(record: dict[str, Any]) -> list[str]:
    """Return a table of the metrics of each scored target domain, and one of each class's."""
    scored = [d for d in record["domains"] if d["count"] and d.get("in_mean", True)]
    scored.append({**record["overall"], "name": "overall"})
    target_type = get_target_type(record)
    primary_title, *titles = target_type.metric_titles.values()
    rows = [["domain", "scored", primary_title, "95% interval", *titles]]
    for domain in scored:
        primary, *cells = (
            format_metric(target_type, domain, name) for name in target_type.metric_titles
        )
        interval = format_interval(target_type, domain, target_type.primary_metric)
        rows.append([domain["name"], str(domain["count"]), primary, interval, *cells])
    return align_columns(rows) + format_class_metrics(scored)


def format_class_metrics(scored: Sequence[dict[str, Any]]) -> list[str]:
    """Return a table of any classes' precision and recall. The last of `scored` is "overall"."""

    def format_rates(scores: dict[str, Any]) -> list[str]:
        return [format_percent(scores.get(name)) for name in ("precision", "recall")]

    classes = scored[-1].get("classes")
    if not classes:
        return []
    if len(classes) <= MAX_CLASS_COLUMNS:
        rows = [["precision / recall", *classes]]
        for domain in scored:
            rates = [format_rates(domain["classes"].get(name, {})) for name in classes]
            rows.append([domain["name"], *(f"{first} / {second:>5}" for first, second in rates)])
        return ["", *align_columns(rows)]
    rows = [["class", "scored", "precision", "recall", "AP"]]
    rows += [
        [
            name,
            str(scores["count"]),
            *format_rates(scores),
            format_percent(scores.get("average_precision")),
        ]
        for name, scores in classes.items()
    ]
    lines = ["", *align_columns(rows[: 1 + MAX_CLASS_ROWS])]
    if len(classes) > MAX_CLASS_ROWS:
        lines.append(f"The JSON file has {len(classes) - MAX_CLASS_ROWS:,} more classes.")
    return lines


def describe_column_drift(record: dict[str, Any]) -> list[str]:
    columns = record["column_drift"][:SHOWN_COLUMN_COUNT]
    entries = [f"{column['column']} ({column['distance']:.2f})" for column in columns]
    return [f"Columns that drifted most, from 0 to 1: {', '.join(entries)}."] if entries else []
