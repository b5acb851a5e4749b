"""The paper's figures: `python -m harness.figures DIR ... --out DIR`.

They are drawn from stored results and studies. A figure whose data is missing is left out.
"""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from cda_toolkit import plots, storage

from . import cli, tables
from .datasets import DATASETS
from .experiments import suite
from .experiments.plan import COMPARISON_METHODS, MAIN_METHODS, MAIN_SPLIT, PAPER, TITLES
from .experiments.results import Record, ResultSet, compute_mean_accuracy, list_accuracies
from .settings import Settings

COLOURS = {
    "source-only": "C7",
    "cida": "C4",
    "bcdm": "C5",
    "atdoc": "C6",
    "mcc": "C8",
    "stablenet": "C9",
    PAPER: "C1",
    "cda": "C0",
    "trajectory": "C2",
    "oracle": "k",
}


def create_panels(dataset: str, title: str, panel_count: int) -> tuple[Figure, Sequence[Axes]]:
    figure = Figure(figsize=(3.7 * panel_count + 0.5, 3.6), dpi=100, layout="constrained")
    figure.suptitle(f"{dataset}: {title}")
    panels = figure.subplots(1, panel_count, squeeze=False)[0]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, panels


def plot_accuracy(result_set: ResultSet) -> bytes | None:
    """Each method's accuracy along the attribute, for one seed, since it selects the probes."""
    results = {name: result_set.get_results(MAIN_SPLIT, name) for name in MAIN_METHODS}
    seed = min(chain(*results.values()), default=None)
    if seed is None:
        return None
    shown, styles = [], []
    for name in MAIN_METHODS:
        if seed in results[name]:
            shown.append(results[name][seed])
            thin_line = {"lw": 0.8, "marker": ""} if name in COMPARISON_METHODS else {}
            styles.append({"color": COLOURS[name], **thin_line})
    return plots.plot_accuracy(shown, Settings.from_dict(shown[0]["config"]).title, styles)


def plot_transfer(result_set: ResultSet) -> bytes | None:
    """The accuracy and the MMD of a source-only model of each domain, on every domain."""
    study = result_set.studies.get(("benchmark", "source-only"))
    if not study:
        return None
    figure, panels = create_panels(result_set.dataset, "a source-only model for each domain", 3)
    curve_axes, mean_axes, mmd_axes = panels
    names = study["domains"]
    positions = range(len(names))
    colours = matplotlib.colormaps["viridis"].resampled(len(names) + 1)(positions)

    means = []
    for index, accuracies in enumerate(study["accuracy"]):
        curve_axes.plot(accuracies, color=colours[index], marker="o", markevery=[index])
        means.append(fmean(accuracies[:index] + accuracies[index + 1 :]))
    curve_axes.set(title="each model; a dot marks its source", ylabel="accuracy (%)")
    mean_axes.plot(means, color="0.7", zorder=0)
    mean_axes.scatter(positions, means, color=colours)
    mean_axes.set(title="its mean over the other domains", ylabel="accuracy (%)")
    figure.colorbar(mmd_axes.imshow(study["mmd"], origin="lower", cmap="magma", aspect="auto"))
    mmd_axes.set(
        title="squared MMD of its features", ylabel="source", yticks=positions, yticklabels=names
    )
    for axes, role in zip(panels, ("target", "source", "target"), strict=True):
        axes.set_xlabel(f"{role} {study['attribute']}")
        axes.set_xticks(positions, names, rotation=45)
    return plots.render_png(figure)


def plot_sensitivity(result_set: ResultSet) -> bytes | None:
    """Accuracy against the queue size, and against the number of probes."""
    title = f"{MAIN_SPLIT}; ± one standard deviation over seeds (no bar: one seed)"
    figure, (queue_axes, probe_axes) = create_panels(result_set.dataset, title, 2)
    draw_sensitivity(queue_axes, result_set, "queue_size", ["cda"])
    draw_sensitivity(probe_axes, result_set, "probes", MAIN_METHODS)
    if not queue_axes.containers and not probe_axes.containers:
        return None
    handles = queue_axes.get_legend_handles_labels()[0] + probe_axes.get_legend_handles_labels()[0]
    legend = {str(handle.get_label()): handle for handle in handles}
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=4, frameon=False)
    return plots.render_png(figure)


def draw_sensitivity(
    axes: Axes, result_set: ResultSet, setting: str, method_names: Sequence[str]
) -> None:
    """Draw each method that ran with several values of `setting`."""
    ticks: set[int] = set()
    for name in method_names:
        results = result_set.get_results_by_value(name, setting)
        if len(results) < 2:
            continue
        accuracies = list(map(list_accuracies, results.values()))
        means = [fmean(values) for values in accuracies]
        deviations = [stdev(values) if len(values) > 1 else 0 for values in accuracies]
        style: dict[str, Any] = {"c": COLOURS[name], "label": TITLES[name], "elinewidth": 1}
        axes.errorbar(list(results), means, deviations, fmt="o-", capsize=3, **style)
        ticks |= set(results)
    if baseline := result_set.get_results(MAIN_SPLIT, "source-only"):
        mean = compute_mean_accuracy(baseline)
        axes.axhline(mean, color=COLOURS["source-only"], ls="--", label="source-only")
    axes.set(xscale="log", xlabel=setting.replace("_", " "), ylabel="accuracy (%)")
    axes.set_xticks(sorted(ticks), list(map(str, sorted(ticks))), fontsize="small")
    axes.minorticks_off()


def plot_history(result_set: ResultSet) -> bytes | None:
    """The losses and the distance between the content classifiers, over the training steps."""
    method_names = [name for name in ("cda", PAPER) if ("history", name) in result_set.studies]
    if not method_names:
        return None
    figure, panels = create_panels(result_set.dataset, f"over training, on {MAIN_SPLIT}", 4)
    for axes, key in zip(panels, ("L_ce", "L_s", "L_p", "distance"), strict=True):
        for name in method_names:
            log = result_set.studies["history", name]["log"]
            steps = [point["step"] for point in log]
            axes.plot(steps, [point[key] for point in log], color=COLOURS[name], label=TITLES[name])
        axes.set(title="|F_1 - F_2|, unseen targets" if key == "distance" else key, xlabel="step")
        axes.set_ylim(bottom=0)
    panels[0].legend(frameon=False)
    return plots.render_png(figure)


def plot_tsne(result_set: ResultSet) -> bytes | None:
    """Each method's t-SNE of the features of the sources and of the unseen targets."""
    histories = {name: result_set.studies.get(("history", name), {}) for name in MAIN_METHODS}
    method_names = [name for name in MAIN_METHODS if histories[name].get("t-SNE")]
    if not method_names:
        return None
    title = f"t-SNE of held-out images' features, on {MAIN_SPLIT}"
    figure, panels = create_panels(result_set.dataset, title, len(method_names))
    for axes, name in zip(panels, method_names, strict=True):
        groups = histories[name]["t-SNE"]
        colours = ("C0", "C1", "0.55")[-len(groups) :]  # the last group is the unseen targets
        for (label, points), colour in zip(groups.items(), colours, strict=True):
            x, y = zip(*points, strict=True)
            axes.scatter(x, y, s=7, c=colour, lw=0, label=label)
        axes.set(title=TITLES[name], xticks=[], yticks=[])
        axes.set_frame_on(False)
    legend = panels[0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=3, frameon=False, markerscale=2.5)
    return plots.render_png(figure)


FIGURES = {  # by the suffix of the file name. Each returns a PNG, or None if it has no data.
    "accuracy": plot_accuracy,
    "benchmark": plot_transfer,
    "sensitivity": plot_sensitivity,
    "training": plot_history,
    "t-sne": plot_tsne,
}


@plots.use_plain_text
def write_figures(result_set: ResultSet, output_directory: Path) -> None:
    for name, plot in FIGURES.items():
        if png := plot(result_set):
            storage.write_atomically(output_directory / f"{result_set.name}-{name}.png", png)


def plot_late_labels(records: list[Record]) -> bytes:
    """Plot accuracy against the number of late labels, on the tuned and the untuned tables."""
    import pandas as pd

    accuracies = suite.compute_label_scores(pd.DataFrame(records), "accuracy")
    means = accuracies.filter(like="mean, ", axis=0)
    means = means if len(means) else accuracies.loc[["mean"]]
    figure = Figure(figsize=(7.5, 3.2), dpi=120, layout="constrained")
    panels = figure.subplots(1, len(means), squeeze=False)[0]
    for axes, (name, values) in zip(panels, means.iterrows(), strict=True):
        for method, colour in zip(suite.LABEL_METHODS, ("0.5", "C0", "C1"), strict=True):
            label = method if method == suite.WEIGHTED else f"ours, {method} rows"
            axes.plot(values[method], "o-", color=colour, label=label, markersize=4)
        axes.set(title=f"{name} tables", xlabel="late labels", ylabel="accuracy (%)")
        axes.spines[["top", "right"]].set_visible(False)
    panels[0].legend(frameon=False)
    return plots.render_png(figure)


@cli.exit_on_error()
def main(argv: Sequence[str] | None = None) -> None:
    options = tables.create_parser(__doc__).parse_args(argv)
    for result_set in tables.load_result_sets(options.directories):
        if not DATASETS[result_set.dataset].is_drift_benchmark:
            write_figures(result_set, options.out)
    records = suite.load_records(options.directories)
    if spread_records := [r for r in records if r["protocol"] == "spread" and "accuracy" in r]:
        png = plot_late_labels(spread_records)
        storage.write_atomically(options.out / "late-labels.png", png)


if __name__ == "__main__":
    main()
