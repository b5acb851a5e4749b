"""A run's result as text for the terminal, and the parts that other reports share with it."""

from collections.abc import Iterable, Sequence

from .evaluation.targets import Record, Target, get_target_type
from .messages import format_name_list
from .storage import Result

ORIGINS = {
    "official": "the official files",
    "not official": "files that are not the official ones",
    "unverified": "unzipped files of the official size, which no checksum can confirm",
    "synthetic": "synthetic data",
    "user's": "your own files",
}
HELPED, HARMED, UNSURE = "probably helped", "probably harmed", "cannot tell"
UNITLESS_METRICS = "log_loss", "r2"  # the others are in percent, or in a numeric target's unit
DIFFERENCE_HEADINGS = {"difference": "difference", "difference_interval": "95% interval"}
MAX_CLASS_COLUMNS = 4  # with more classes, precision and recall are shown only overall
MAX_CLASS_ROWS = 50
SHOWN_COLUMN_COUNT = 6  # of the columns that drifted most


def format_method_name(result: Result) -> str:
    config = result["config"]
    return f"{config['method']} (paper)" if config.get("paper") else config["method"]


def format_percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}"


def format_cell(target_type: type[Target], record: Record, key: str) -> str:
    """Return `record[key]`, which an earlier release may not have stored, or "<key>_interval"."""
    value = record.get(key)
    if isinstance(value, str) or key.endswith("count"):
        return str(value)
    if (name := key.removesuffix("_interval")) != key:
        low, high = (format_cell(target_type, record, f"{name}_{end}") for end in ("low", "high"))
        return "-" if low == "-" else f"{low} to {high}"
    if value is None:
        return "-"
    return f"{value:.3f}" if key in UNITLESS_METRICS else target_type.format_score(value)


def format_table(target_type: type[Target], *blocks: tuple[list[Record], Record]) -> list[str]:
    """Return the lines of `blocks` side by side. Each is its rows, and its headings by key."""
    columns = []
    for rows, headings in blocks:
        for key, heading in headings.items():
            cells = [heading, *(format_cell(target_type, row, key) for row in rows)]
            width = max(map(len, cells))
            columns.append([cell.rjust(width) for cell in cells])
    return ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]


def list_rows(record: Record) -> list[Record]:
    """Return the scores of each domain of `record`, and then its "overall" scores."""
    return [*record["domains"], record["overall"] | {"name": "overall"}]


def format_report(results: Sequence[Result], title: str, finding_names: Iterable[str]) -> str:
    """Return the scores of `results`: a run's, and then any baseline's.

    `finding_names` are the keys that the method's `findings` hook added to the result.
    """
    result = results[0]
    lines = [f"{title}, on {ORIGINS[result['data']['origin']]}", ""]
    lines += [*format_scores(results), "", *describe_scores(results)]
    if result["overall"] and result["overall"]["count"]:
        lines += ["", *format_metrics(result), ""]
    lines += describe_column_drift(result)
    lines += [describe_finding(result, name) for name in finding_names if name in result]
    lines.append(f"Training took {result['seconds']:.0f} s on {result['device']}.")
    if len(results) > 1 and (verdict := result.get("verdict")):
        lines += ["", f"Did adaptation help? {verdict['says'].capitalize()}.", verdict["why"]]
    return "\n".join(lines)


def is_off_grid(domain: Record) -> bool:
    """Return whether `domain` is a probe that is scored but not counted in the mean."""
    return domain["role"] == "probe" and domain["count"] > 0 and not domain["in_mean"]


def format_scores(results: Sequence[Result]) -> list[str]:
    """Return a table with a row for each domain, and two columns for each result."""
    target_type = get_target_type(results[0])
    titles, mean_names = target_type.metric_titles, target_type.summary_names
    primary, secondary, constant = mean_names
    blank_row = dict.fromkeys(["role", "count", *mean_names], "")
    blocks = []
    for result in results:
        rows = [d | {"role": "probe*"} if is_off_grid(d) else d for d in result["domains"]]
        if results[0][primary] is not None:
            means = {key: result.get(name) for key, name in mean_names.items()}
            rows.append(blank_row | {"name": "mean", **means})
            rows.append(blank_row | {"name": "worst", primary: result.get("worst")})
        blocks.append((rows, {primary: format_method_name(result), secondary: titles[secondary]}))
    first = blocks[0][0], {"name": "domain", "role": "role", "count": "scored"}
    return format_table(target_type, first, *blocks, (blocks[0][0], {constant: titles[constant]}))


def describe_scores(results: Sequence[Result]) -> list[str]:
    """Return the notes under the table."""
    result, *baselines = results
    target_type = get_target_type(result)
    if result[target_type.primary_metric] is None:
        lines = ["Trained, but there is nothing labelled to score beyond the sources."]
    else:
        protocol = f"of the last checkpoint on held-out {result['scored_on']} samples"
        if result["config"]["backtest"]:
            protocol = "in a back-test: the scored samples were also unlabelled probes"
        lines = [f"{target_type.title} {protocol}."]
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


def describe_finding(result: Result, name: str) -> str:
    value = result[name]
    if isinstance(value, list):
        value = ", ".join(map(str, value))
    elif str(value).endswith("."):  # it is already a sentence
        return str(value)
    return f"The {name} that {format_method_name(result)} found: {value}."


def describe_comparison(
    target_type: type[Target], scores: Record, other_name: str, name: str = "this model"
) -> tuple[str, str]:
    """Return the conclusion from the `scores` of `compare_decisions`, and a sentence on it."""
    low, high = scores["difference_low"], scores["difference_high"]
    if scores["difference"] is None:
        text = f"No label compares {name} with {other_name}."
        if high is not None:
            text += f" They disagree on {scores['disagreement']:.1f}% of the unlabelled samples,"
            text += " so their accuracies differ by at most that."
        return UNSURE, text
    if low is None or low <= 0 <= high:
        conclusion, text = UNSURE, f"{name} and {other_name} do not differ significantly"
    elif (low > 0) == target_type.is_higher_better:
        conclusion, text = HELPED, f"{name} is better than {other_name}"
    else:
        conclusion, text = HARMED, f"{name} is worse than {other_name}"
    value, interval = (format_cell(target_type, scores, key) for key in DIFFERENCE_HEADINGS)
    title = target_type.metric_titles[target_type.primary_metric]
    text += f": the difference in {title} is {value} (95% interval {interval})."
    return conclusion, f"On {scores['compared_count']:,} labelled samples, {text}"


def format_metrics(record: Record) -> list[str]:
    """Return a table of the metrics of each scored target domain, and one of any classes'."""
    target_type = get_target_type(record)
    rows = [row for row in list_rows(record) if row["count"] and row.get("in_mean", True)]
    primary = target_type.primary_metric
    headings = {"name": "domain", "count": "scored", primary: target_type.metric_titles[primary]}
    headings |= {f"{primary}_interval": "95% interval", **target_type.metric_titles}
    lines = format_table(target_type, (rows, headings))
    classes = record["overall"].get("classes", {})

    def format_rates(row: Record, name: str) -> str:
        precision, recall = map(row["classes"].get(name, {}).get, ["precision", "recall"])
        return f"{format_percent(precision)} / {format_percent(recall):>5}"

    if len(classes) > MAX_CLASS_COLUMNS:
        rows = [scores | {"name": name} for name, scores in classes.items()][:MAX_CLASS_ROWS]
        headings = {"name": "class", "count": "scored"}
        headings |= {"precision": "precision", "recall": "recall", "average_precision": "AP"}
        lines += ["", *format_table(target_type, (rows, headings))]
        if len(classes) > MAX_CLASS_ROWS:
            lines.append(f"The JSON file has {len(classes) - MAX_CLASS_ROWS:,} more classes.")
    elif classes:
        rates = [{name: format_rates(row, name) for name in classes} for row in rows]
        blocks = (rows, {"name": "precision / recall"}), (rates, {name: name for name in classes})
        lines += ["", *format_table(target_type, *blocks)]
    return lines


def describe_column_drift(record: Record) -> list[str]:
    columns = record["column_drift"][:SHOWN_COLUMN_COUNT]
    entries = [f"{column['column']} ({column['distance']:.2f})" for column in columns]
    return [f"Columns that drifted most, from 0 to 1: {', '.join(entries)}."] if entries else []
