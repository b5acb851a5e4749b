"""Repeat two_moons.py over seeds with one setting changed at a time, and draw CDA's losses.

    python examples/two_moons_ablation.py [--seeds 10 11 12] [--steps 300] [--output losses.png]

It prints the table in docs/method.md. Keep it in the same directory as two_moons.py.
"""

import argparse
import math
from dataclasses import replace
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor
from two_moons import CONFIG, History, cda, compute_accuracy, make_test_set, train_model

LOSS_TITLES = {
    "L_ce": "$L_{ce}$: classification",
    "L_s": "$L_s$: Shrinkage",
    "L_p": "$L_p$: Pull",
    "L_gp": "$L_{gp}$: gradient penalty",
}
CHANCE_LOSS = 4 * math.log(2)  # L_s or L_p, when neither adapter can distinguish the domains


def list_variants(config: cda.Config) -> dict[str, tuple[type[cda.Trainer], cda.Config]]:
    """Return the method and settings of each table row, by name."""
    doubled_decay = replace(config, weight_decay=2 * config.weight_decay)
    doubled_steps = replace(config, steps=2 * config.steps)
    return {
        "CDA": (cda.CDA, config),
        "CDA, no queue": (cda.CDA, replace(config, queue_size=config.batch_size)),
        "CDA, no penalty": (cda.CDA, replace(config, penalty=0)),
        "CDA, no reversal": (cda.CDA, replace(config, shrink=0, pull=0)),
        "source-only": (cda.SourceOnly, config),
        "source-only, twice the weight decay": (cda.SourceOnly, doubled_decay),
        "source-only, twice the steps": (cda.SourceOnly, doubled_steps),
    }


def format_row(name: str, accuracies: Tensor, cda_accuracies: Tensor) -> str:
    """Summarise one variant as a Markdown row. Both tensors have one accuracy for each seed."""
    differences = accuracies - cda_accuracies
    cells = [name, f"{accuracies.mean():.1f} ± {accuracies.std():.1f}", f"{accuracies.min():.1f}"]
    if name == "CDA":
        cells += ["", ""]
    else:
        cells.append(f"{differences.mean():+.1f} ± {differences.std():.1f}")
        cells.append(f"{(differences < 0).sum()} of {len(differences)}")
    return f"| {' | '.join(cells)} |"


def draw_losses(histories: dict[str, list[History]]) -> Figure:
    """Draw one panel for each loss, with three variants' means over the seeds."""
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for index, (loss_name, title) in enumerate(LOSS_TITLES.items(), start=1):
        axes = figure.add_subplot(1, len(LOSS_TITLES), index, title=title, xlabel="step")
        for name in "CDA", "CDA, no penalty", "CDA, no reversal":
            values = torch.tensor([[step[loss_name] for step in run] for run in histories[name]])
            axes.plot(values.mean(0), linewidth=1, label=name)
        if loss_name in ("L_s", "L_p"):
            axes.axhline(CHANCE_LOSS, color="black", linestyle=":", linewidth=1)
    figure.legend(handles=axes.lines, loc="outside lower center", ncols=len(axes.lines))
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description="Measure each part of CDA on two moons.")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(10, 20), help="two or more")
    parser.add_argument("--steps", type=int, default=CONFIG.steps, help="updates in each run")
    parser.add_argument("--output", type=Path, default="losses.png", help="path of the figure")
    arguments = parser.parse_args()
    if len(arguments.seeds) < 2:
        parser.error(f"--seeds needs at least two values to measure spread; got {arguments.seeds}")

    test_set = make_test_set()
    accuracies: dict[str, Tensor] = {}
    histories: dict[str, list[History]] = {}
    print("| variant | accuracy (%) | worst seed (%) | minus CDA (points) | seeds below CDA |")
    print("| --- | --- | --- | --- | --- |")
    for name, (method, config) in list_variants(replace(CONFIG, steps=arguments.steps)).items():
        runs = [train_model(method, config, seed) for seed in arguments.seeds]
        histories[name] = [history for _, history in runs]
        accuracies[name] = torch.tensor([compute_accuracy(model, *test_set) for model, _ in runs])
        print(format_row(name, accuracies[name], accuracies["CDA"]), flush=True)

    draw_losses(histories).savefig(arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
