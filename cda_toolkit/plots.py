"""Results and evaluations as plots along the attribute."""

import io
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import matplotlib
import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .evaluation.targets import get_target_type
from .report import SHOWN_COLUMN_COUNT, format_cell, format_method_name
from .storage import PNG_SOFTWARE_TAG, Result

CLASS_COLOURS = "C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9"  # grey is for all others
KEYS_WITHOUT_LEGEND = "log_loss", "drift", "mean_prediction"

# A decorator under which matplotlib draws a "$" in a name as text, and not as a formula.
use_plain_text = matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})


class Panel(NamedTuple):
    y_label: str
    # The colour of each key of a domain to plot, or a function that draws the contents.
    contents: Mapping[str, str] | Callable[[Axes, Result], None]
    zero: Literal["limit", "line"] | None = None  # how the y axis shows 0


@use_plain_text
def plot_accuracy(
    results: Sequence[Result], title: str, styles: Sequence[dict[str, Any]] = ()
) -> bytes:
    """Return a PNG with a curve of scores for each result of one task, in matplotlib `styles`."""
    figure = Figure(figsize=(7.5, 3.8 if len(results) < 5 else 5), dpi=120, layout="constrained")
    axes = figure.subplots()
    draw_primary_metrics(axes, results, styles)
    axes.set(ylabel=get_target_type(results[0]).title)
    label_axes([axes], results[0], title)
    figure.legend(loc="outside lower center", ncols=4 if len(results) < 3 else 3, frameon=False)
    return render_png(figure)


@use_plain_text
def plot_run(results: Sequence[Result], title: str, classes: Sequence[str]) -> bytes:
    """Return a run's PNG: the scores if there are any, drift, and the predictions."""
    result, target_type = results[0], get_target_type(results[0])
    if result["domains"][0]["drift"] is None:
        return plot_accuracy(results, title)
    panels = []
    if result[target_type.primary_metric] is not None:
        panels.append(Panel(target_type.title, lambda axes, _: draw_primary_metrics(axes, results)))
        if result["overall"]:
            panels.append(METRIC_PANELS[target_type.name][0])
    panels.append(Panel("drift\n(1: like the sources)", {"drift": "0.2"}, "limit"))
    if result["column_drift"]:
        panels.append(COLUMN_DRIFT_PANEL)
    panels.append(PREDICTION_PANELS[target_type.name])
    return render_png(stack_panels(panels, result | {"classes": classes}, title))


@use_plain_text
def plot_report(record: Result) -> Figure:
    """Return the figure of an evaluation, or of the "models" of a walk-forward validation."""
    target_type = get_target_type(record)
    if models := record.get("models"):
        reference = next(iter(models))
        scores = Panel(target_type.title, partial(draw_models, target_type.primary_metric))
        y_label = f"{reference} minus\neach other model"
        panels = [scores, Panel(y_label, partial(draw_models, "difference"), "line")]
        return stack_panels(panels, record | models[reference], record["input"])
    panels = [*METRIC_PANELS[target_type.name]] if record["overall"]["count"] else []
    if record["against"]:
        y_label = f"{target_type.title} minus\n{record['against'][-20:]}"
        panels.append(Panel(y_label, {"difference": "C3"}, "line"))
    if record["column_drift"] or not panels:
        panels.append(COLUMN_DRIFT_PANEL)
    return stack_panels(panels, record, record["input"])


def stack_panels(panels: Sequence[Panel], result: Result, title: str) -> Figure:
    """Return a figure of `panels`, one above the other, over the attribute of `result`."""
    height = 0.8 + 1.8 * len(panels)
    figure = Figure(figsize=(9, height), dpi=120)
    figure.subplots(len(panels), sharex=True)
    for axes, (y_label, contents, zero) in zip(figure.axes, panels, strict=True):
        if callable(contents):
            contents(axes, result)
        else:
            for key, colour in contents.items():
                draw_metric(axes, result, key, colour)
        axes.set(ylabel=y_label)
        if zero == "limit":
            axes.set(ylim=(0, 1.1 * axes.get_ylim()[1]))
        elif zero == "line":
            axes.axhline(0, color="0.45", lw=1)
    label_axes(figure.axes, result, title)
    for axes in figure.axes:
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize="small")
    if figure.axes[-1].xaxis.majorTicks[0].label1.get_rotation():  # long names of domains
        figure.set_layout_engine("constrained")
    else:  # fixed margins halve the time to render
        figure.subplots_adjust(left=0.1, right=0.73, bottom=0.6 / height, top=1 - 0.35 / height)
    return figure


def get_positions(result: Result) -> list[float]:
    """Return each domain's x coordinate: its attribute value, or else its index."""
    values = [domain["attribute"] for domain in result["domains"]]
    return list(range(len(values))) if None in values else values


def draw_curve(axes: Axes, result: Result, values: Iterable[float | None], **style: Any) -> None:
    """Plot one value for each domain, leaving out those that are None."""
    pairs = zip(get_positions(result), values, strict=True)
    if points := [(position, value) for position, value in pairs if value is not None]:
        options: dict[str, Any] = {"marker": "o", "markersize": 3} | style
        axes.plot(*zip(*points, strict=True), **options)


def draw_primary_metrics(
    axes: Axes, results: Sequence[Result], styles: Sequence[dict[str, Any]] = ()
) -> None:
    target_type = get_target_type(results[0])
    key = target_type.primary_metric
    for result, style in zip(results, styles or [{}] * len(results), strict=True):
        label = f"{format_method_name(result)}, mean {format_cell(target_type, result, key)}"
        draw_curve(axes, result, [d[key] for d in result["domains"]], **{"label": label, **style})


def draw_metric(axes: Axes, result: Result, key: str, colour: str, title: str = "") -> None:
    """Draw the value `key` of each domain, and its interval if it has one."""
    target_type, domains, label = get_target_type(result), result["domains"], None
    if key not in KEYS_WITHOUT_LEGEND:
        title = title or target_type.metric_titles.get(key, key)
        label = f"{title}, {format_cell(target_type, result['overall'], key)} overall"
    draw_curve(axes, result, [domain[key] for domain in domains], color=colour, label=label)
    limits = [[domain.get(f"{key}_{end}") for domain in domains] for end in ("low", "high")]
    axes.vlines(get_positions(result), *np.array(limits, float), color=colour, alpha=0.3, lw=3)


def draw_models(key: str, axes: Axes, record: Result) -> None:
    for index, (name, scores) in enumerate(record["models"].items()):
        if scores["overall"][key] is not None:  # the first has no difference from itself
            draw_metric(axes, record | scores, key, f"C{index}", f" {name[:16]}")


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
    axes.set(ylim=(-3, 103))


def draw_column_drift(axes: Axes, result: Result) -> None:
    for rank, column in enumerate(result["column_drift"][:SHOWN_COLUMN_COUNT], 1):
        distances = [column["by_domain"].get(domain["name"]) for domain in result["domains"]]
        label = f"{rank}. {column['column'][:24]} ({column['distance']:.2f})"
        draw_curve(axes, result, distances, label=label)


def draw_class_proportions(axes: Axes, result: Result) -> None:
    """Stack the most frequently predicted of `result["classes"]`, and the sum of the others."""
    percentages = 100 * np.array([domain["shares"] for domain in result["domains"]]).T
    shown = np.sort(np.argsort(-percentages.sum(1), kind="stable")[: len(CLASS_COLOURS)])
    layers = list(percentages[shown])
    names = [f" {result['classes'][k][:24]}" for k in shown]  # a legend omits a label like "_x"
    if len(percentages) > len(shown):
        layers.append(percentages.sum(0) - percentages[shown].sum(0))
        names.append(" other classes")
    colours = [*CLASS_COLOURS, "0.85"]
    axes.stackplot(get_positions(result), *layers, labels=names, colors=colours, alpha=0.8)
    axes.set(ylim=(0, 100))


COLUMN_DRIFT_PANEL = Panel("column drift\n(0 to 1)", draw_column_drift, "limit")
METRIC_PANELS = {  # by the name of the target type
    "classes": [
        Panel("%", dict(accuracy="C0", balanced_accuracy="C1", auc="C2", majority_rate="0.6")),
        Panel("log loss", {"log_loss": "0.2"}, "limit"),
        Panel("recall (%)\ndashed: precision", draw_class_rates),
    ],
    "numbers": [
        Panel("error", {"rmse": "C0", "mae": "C1", "baseline_rmse": "0.6"}, "limit"),
        Panel("prediction\nminus label", {"bias": "0.2"}, "line"),
        Panel("R²", {"r2": "0.2"}),
    ],
}
PREDICTION_PANELS = {
    "classes": Panel("predicted (%)", draw_class_proportions),
    "numbers": Panel("mean prediction", {"mean_prediction": "C0"}),
}


def label_axes(all_axes: list[Axes], result: Result, title: str) -> None:
    """Add the title, the attribute's axis, and a vertical line at each source and probe."""
    domains, positions = result["domains"], get_positions(result)
    top, bottom = all_axes[0], all_axes[-1]
    for role, line_style in ("source", "-"), ("probe", ":"):
        marked = [x for x, d in zip(positions, domains, strict=True) if d.get("role") == role]
        for index, x in enumerate(marked):
            top.axvline(x, color="0.45", ls=line_style, lw=1, zorder=0, label="" if index else role)

    names = [domain["name"] for domain in domains]
    has_few_values = len(names) <= 12 and not any(".." in name for name in names)
    if result["data"]["dated"]:
        locator = dates.AutoDateLocator()
        bottom.xaxis.set_major_locator(locator)
        bottom.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    elif has_few_values or any(domain["attribute"] is None for domain in domains):
        bottom.set_xticks(positions, names, rotation=0 if sum(map(len, names)) < 60 else 90)
    top.set(title=f"{title} (synthetic)" if result["data"].get("origin") == "synthetic" else title)
    bottom.set(xlabel=result["data"]["attribute"])
    for axes in all_axes:
        axes.spines[["top", "right"]].set_visible(False)


@use_plain_text
def render_png(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the font lacks some scripts
        figure.savefig(buffer, format="png", metadata={"Software": PNG_SOFTWARE_TAG})
    return buffer.getvalue()
