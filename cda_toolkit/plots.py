"""Results and evaluations as plots along the attribute."""

import io
import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, ParamSpec, TypeVar

import matplotlib
import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .evaluation.comparison import get_estimate
from .evaluation.targets import get_target_type
from .report import SHOWN_COLUMN_COUNT, format_method_name, format_metric
from .storage import PNG_SOFTWARE_TAG, Result

P = ParamSpec("P")
T = TypeVar("T")
PanelFunction = Callable[[Axes], None]

CLASS_COLOURS = "C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9"  # grey is for all others


def use_plain_text(function: Callable[P, T]) -> Callable[P, T]:
    """A decorator under which matplotlib draws a "$" in a name as text, and not as a formula."""
    return matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})(function)


@use_plain_text
def plot_accuracy(
    results: Sequence[Result], title: str, styles: Sequence[dict[str, Any]] = ()
) -> bytes:
    """Return a PNG with a curve of scores for each result of one task, in matplotlib `styles`."""
    figure = Figure(figsize=(7.5, 3.8 if len(results) < 5 else 5), dpi=120, layout="constrained")
    axes = figure.subplots()
    draw_primary_metrics(axes, results, styles)
    label_axes([axes], results[0], format_run_title(results[0], title))
    figure.legend(loc="outside lower center", ncols=4 if len(results) < 3 else 3, frameon=False)
    return render_png(figure)


@use_plain_text
def plot_run(results: Sequence[Result], title: str, classes: Sequence[str]) -> bytes:
    """Return a run's PNG: the scores if there are any, drift, and the predictions."""
    result = results[0]
    if result["domains"][0]["drift"] is None:
        return plot_accuracy(results, title)
    target_type = get_target_type(result)
    draw_functions: list[PanelFunction] = []
    if result[target_type.primary_metric] is not None:
        draw_functions.append(partial(draw_primary_metrics, results=results))
        if result["overall"]:
            draw_functions.append(partial(METRIC_PANELS[target_type.name][0], result=result))
    draw_functions.append(partial(draw_drift, result=result))
    if result["column_drift"]:
        draw_functions.append(partial(draw_column_drift, result=result))
    draw_functions.append(
        partial(PREDICTION_PANELS[target_type.name], result=result, classes=classes)
    )
    return render_png(stack_panels(draw_functions, result, format_run_title(result, title)))


@use_plain_text
def plot_evaluation(record: dict[str, Any]) -> Figure:
    """Return the figure of `--evaluate`: any metrics and comparison, and column drift."""
    draw_functions = []
    if record["overall"]["count"]:
        draw_functions += METRIC_PANELS[get_target_type(record).name]
    if record["against"]:
        draw_functions.append(draw_difference)
    if record["column_drift"] or not draw_functions:
        draw_functions.append(draw_column_drift)
    return stack_panels(
        [partial(draw, result=record) for draw in draw_functions], record, record["input"]
    )


@use_plain_text
def plot_walk_forward(record: dict[str, Any]) -> Figure:
    """Return each model's score in each period, and its difference from the first model."""
    target_type = get_target_type(record)
    runs = {name: record | scores for name, scores in record["models"].items()}
    reference, *others = runs

    def draw_scores(axes: Axes) -> None:
        for index, (name, run) in enumerate(runs.items()):
            draw_metric(axes, run, target_type.primary_metric, f"C{index}", f" {name[:16]}")
        axes.set(ylabel=target_type.title)

    def draw_differences(axes: Axes) -> None:
        for index, name in enumerate(others, 1):
            draw_metric(axes, runs[name], "difference", f"C{index}", f" {name[:16]}")
        axes.axhline(0, color="0.45", lw=1)
        axes.set(ylabel=f"{reference} minus\neach other model")

    return stack_panels([draw_scores, draw_differences], runs[reference], record["input"])


def stack_panels(draw_functions: Sequence[PanelFunction], result: Result, title: str) -> Figure:
    """Return a figure with a panel for each of `draw_functions`, over the attribute of `result`."""
    height = 0.8 + 1.8 * len(draw_functions)
    figure = Figure(figsize=(9, height), dpi=120)
    panels = list(figure.subplots(len(draw_functions), sharex=True, squeeze=False)[:, 0])
    for axes, draw in zip(panels, draw_functions, strict=True):
        draw(axes)
    label_axes(panels, result, title)
    for axes in panels:
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    if panels[-1].xaxis.majorTicks[0].label1.get_rotation():  # long names of domains
        figure.set_layout_engine("constrained")
    else:  # fixed margins halve the time to render
        figure.subplots_adjust(left=0.1, right=0.73, bottom=0.6 / height, top=1 - 0.35 / height)
    return figure


def format_run_title(result: Result, title: str) -> str:
    return f"{title} (synthetic)" if result["data"]["origin"] == "synthetic" else title


def has_numeric_attribute(result: Result) -> bool:
    return all(domain["attribute"] is not None for domain in result["domains"])


def get_positions(result: Result) -> list[float]:
    """Return each domain's x coordinate: its attribute value, or else its index."""
    if has_numeric_attribute(result):
        return [domain["attribute"] for domain in result["domains"]]
    return list(range(len(result["domains"])))


def draw_primary_metrics(
    axes: Axes, results: Sequence[Result], styles: Sequence[dict[str, Any]] = ()
) -> None:
    target_type = get_target_type(results[0])
    name = target_type.primary_metric
    for result, style in zip(results, styles or [{}] * len(results), strict=True):
        label = f"{format_method_name(result)}, mean {format_metric(target_type, result, name)}"
        values = [domain[name] for domain in result["domains"]]
        draw_curve(axes, result, values, **{"label": label, **style})
    axes.set(ylabel=target_type.title)


def draw_curve(axes: Axes, result: Result, values: Iterable[float | None], **style: Any) -> None:
    """Plot one value for each domain, leaving out those that are None."""
    pairs = zip(get_positions(result), values, strict=True)
    points = [(position, value) for position, value in pairs if value is not None]
    if points:
        options: dict[str, Any] = {"marker": "o", "markersize": 3} | style
        axes.plot(*zip(*points, strict=True), **options)


def label_y_axis(axes: Axes, label: str) -> None:
    """Label an axis of values that are not negative, and start it at zero."""
    axes.set(ylabel=label, ylim=(0, 1.1 * axes.get_ylim()[1]))


def draw_metric(axes: Axes, result: Result, name: str, colour: str, title: str = "") -> None:
    """Draw the metric `name` of each domain, and its interval if it has one."""
    target_type = get_target_type(result)
    title = title or target_type.metric_titles[name]
    label = f"{title}, {format_metric(target_type, result['overall'], name)} overall"
    values, lows, highs = zip(*(get_estimate(d, name) for d in result["domains"]), strict=True)
    draw_curve(axes, result, values, color=colour, label=label)
    limits = np.array([lows, highs], float)
    axes.vlines(get_positions(result), *limits, color=colour, alpha=0.3, lw=3)


def draw_rates(axes: Axes, result: Result) -> None:
    colours = {"accuracy": "C0", "balanced_accuracy": "C1", "auc": "C2", "majority_rate": "0.6"}
    for name, colour in colours.items():
        draw_metric(axes, result, name, colour)
    axes.set(ylabel="%")


def draw_errors(axes: Axes, result: Result) -> None:
    for name, colour in {"rmse": "C0", "mae": "C1", "baseline_rmse": "0.6"}.items():
        draw_metric(axes, result, name, colour)
    label_y_axis(axes, "error")


def draw_bias(axes: Axes, result: Result) -> None:
    draw_metric(axes, result, "bias", "0.2")
    axes.axhline(0, color="0.45", lw=1)
    axes.set(ylabel="prediction\nminus label")


def draw_r2(axes: Axes, result: Result) -> None:
    draw_metric(axes, result, "r2", "0.2")
    axes.set(ylabel="R²")


def draw_difference(axes: Axes, result: Result) -> None:
    draw_metric(axes, result, "difference", "C3", "difference")
    axes.axhline(0, color="0.45", lw=1)
    axes.set(ylabel=f"{get_target_type(result).title} minus\n{result['against'][-20:]}")


def draw_log_loss(axes: Axes, result: Result) -> None:
    draw_curve(axes, result, [domain["log_loss"] for domain in result["domains"]], color="0.2")
    label_y_axis(axes, "log loss")


def draw_class_rates(axes: Axes, result: Result) -> None:
    """Draw the recall and the precision of the classes with the lowest overall recall."""
    overall = result["overall"]["classes"]
    names = [name for name in overall if overall[name]["count"]]
    names.sort(key=lambda name: overall[name]["recall"])
    for name, colour in zip(names[:SHOWN_COLUMN_COUNT], CLASS_COLOURS, strict=False):
        scores = [domain["classes"].get(name, {}) for domain in result["domains"]]
        recalls, precisions = ([s.get(key) for s in scores] for key in ("recall", "precision"))
        draw_curve(axes, result, recalls, color=colour, label=f" {name[:24]}")
        draw_curve(axes, result, precisions, color=colour, ls="--", lw=1, marker="x")
    axes.set(ylabel="recall (%)\ndashed: precision", ylim=(-3, 103))


def draw_column_drift(axes: Axes, result: Result) -> None:
    for rank, column in enumerate(result["column_drift"][:SHOWN_COLUMN_COUNT], 1):
        distances = [column["by_domain"].get(domain["name"]) for domain in result["domains"]]
        label = f"{rank}. {column['column'][:24]} ({column['distance']:.2f})"
        draw_curve(axes, result, distances, label=label)
    label_y_axis(axes, "column drift\n(0 to 1)")


def draw_drift(axes: Axes, result: Result) -> None:
    draw_curve(axes, result, [domain["drift"] for domain in result["domains"]], color="0.2")
    label_y_axis(axes, "drift\n(1: like the sources)")


def draw_mean_prediction(axes: Axes, result: Result, classes: Sequence[str]) -> None:
    draw_curve(axes, result, [domain["mean_prediction"] for domain in result["domains"]])
    axes.set(ylabel="mean prediction")


def draw_class_proportions(axes: Axes, result: Result, classes: Sequence[str]) -> None:
    """Stack the most frequently predicted classes, and the sum of the others."""
    percentages = 100 * np.array([domain["shares"] for domain in result["domains"]]).T
    by_frequency = np.argsort(-percentages.sum(1), kind="stable")
    shown = np.sort(by_frequency[: len(CLASS_COLOURS)])
    layers = list(percentages[shown])
    names = [f" {classes[index][:24]}" for index in shown]  # a legend omits a label like "_x"
    if len(classes) > len(shown):
        layers.append(percentages.sum(0) - percentages[shown].sum(0))
        names.append(" other classes")
    colours = [*CLASS_COLOURS, "0.85"]
    axes.stackplot(get_positions(result), *layers, labels=names, colors=colours, alpha=0.8)
    axes.set(ylabel="predicted (%)", ylim=(0, 100))


# By target type: the panels of the metrics, and the panel of the predictions.
METRIC_PANELS = {
    "classes": [draw_rates, draw_log_loss, draw_class_rates],
    "numbers": [draw_errors, draw_bias, draw_r2],
}
PREDICTION_PANELS = {"classes": draw_class_proportions, "numbers": draw_mean_prediction}


def label_axes(panels: list[Axes], result: Result, title: str) -> None:
    """Add the title, the attribute's axis, and a vertical line at each source and probe."""
    domains, positions = result["domains"], get_positions(result)
    top, bottom = panels[0], panels[-1]
    for role, line_style in ("source", "-"), ("probe", ":"):
        label: str | None = role
        for position, domain in zip(positions, domains, strict=True):
            if domain.get("role") == role:
                top.axvline(position, color="0.45", ls=line_style, lw=1, zorder=0, label=label)
                label = None

    names = [domain["name"] for domain in domains]
    has_few_values = len(names) <= 12 and not any(".." in name for name in names)
    if result["data"]["dated"]:
        locator = dates.AutoDateLocator()
        bottom.xaxis.set_major_locator(locator)
        bottom.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    elif has_few_values or not has_numeric_attribute(result):
        bottom.set_xticks(positions, names, rotation=0 if sum(map(len, names)) < 60 else 90)
    top.set(title=title)
    bottom.set(xlabel=result["data"]["attribute"])
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)


def render_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the font lacks some scripts
        figure.savefig(buffer, format="png", metadata={"Software": PNG_SOFTWARE_TAG})
    return buffer.getvalue()
