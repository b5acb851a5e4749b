"""Rotating two moons: train source-only and CDA, and draw their decision boundaries.

    python examples/two_moons.py [--seed 0] [--output two_moons.png]

The data is synthetic, and the continuous attribute is its angle of rotation. Training sees two
labelled source domains and three unlabelled target domains, the probes. Testing uses other angles.
"""

import argparse
import math
import sys
from pathlib import Path

import torch
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from torch import Tensor, nn

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # a checkout has cda.py there
import cda

SOURCE_ANGLES = (0, 10)  # degrees
PROBE_ANGLES = (20, 35, 50)
TEST_ANGLES = (30, 40, 45)
CONFIG = cda.Config(steps=300, device="cpu")

History = list[dict[str, float]]  # the losses of one run, at each step
Run = tuple[cda.Model, History]


def make_moons(*angles: float, sample_count: int = 500) -> tuple[Tensor, Tensor]:
    """Return points (N, 2) and labels (N,): `sample_count` for each of `angles`, in degrees."""
    rotation = torch.tensor(angles).repeat_interleave(sample_count).deg2rad()
    y = torch.arange(len(rotation)) % 2
    # Points are complex numbers here, so that a rotation is a multiplication.
    upper_moon = torch.exp(1j * math.pi * torch.rand(len(y))) - (0.5 + 0.25j)
    points = torch.where(y == 0, upper_moon, -upper_moon) * torch.exp(1j * rotation)
    return torch.view_as_real(points) + 0.1 * torch.randn(len(y), 2), y


def make_test_set() -> tuple[Tensor, Tensor]:
    """Return points and labels at `TEST_ANGLES`, which are the same for every training seed."""
    torch.manual_seed(1000)
    return make_moons(*TEST_ANGLES, sample_count=1000)


def train_model(method: type[cda.Trainer], config: cda.Config, seed: int) -> Run:
    """Train with `method`. One `seed` gives every method the same data and initial weights."""
    torch.manual_seed(seed)
    source1, source2 = (make_moons(angle) for angle in SOURCE_ANGLES)
    probes, _ = make_moons(*PROBE_ANGLES)  # the labels are discarded
    encoder = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU())
    model = cda.Model(encoder, features=32, classes=2)
    history: History = []
    return cda.fit(method(model, config), source1, source2, probes, history.append), history


def compute_accuracy(model: cda.Model, x: Tensor, y: Tensor) -> float:
    """Return the percentage of `x` that `model` assigns to the classes `y`."""
    return 100 * (cda.predict(model, x).argmax(1) == y).float().mean().item()


def draw_boundaries(models: dict[str, cda.Model], x_test: Tensor, y_test: Tensor) -> Figure:
    """Draw one panel for each model: its predicted classes, under source and test points."""
    x_source, _ = make_moons(*SOURCE_ANGLES, sample_count=200)
    ticks = torch.linspace(-2, 2, 200)
    grid = torch.cartesian_prod(ticks, ticks)
    colors = ListedColormap(["tab:blue", "tab:orange"])
    test_label = "unseen angles, by true class"

    figure = Figure(figsize=(8, 4.6), layout="compressed")
    for index, (name, model) in enumerate(models.items(), start=1):
        axes = figure.add_subplot(1, len(models), index, aspect="equal", xticks=[], yticks=[])
        probability = cda.predict(model, grid)[:, 1].view(len(ticks), len(ticks)).T
        axes.contourf(ticks, ticks, probability, levels=[0, 0.5, 1], cmap=colors, alpha=0.15)
        axes.contour(ticks, ticks, probability, levels=[0.5], colors="black", linewidths=1)
        axes.scatter(x_source[:, 0], x_source[:, 1], s=3, color="darkgray", label="sources")
        axes.scatter(x_test[:, 0], x_test[:, 1], s=3, c=y_test, cmap=colors, label=test_label)
        axes.set_title(f"{name}: {compute_accuracy(model, x_test, y_test):.1f}% on unseen angles")
    figure.legend(handles=axes.collections[-2:], loc="outside lower center", ncols=2, markerscale=3)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare source-only and CDA on two moons.")
    parser.add_argument("--seed", type=int, default=0, help="seed of the data and of training")
    parser.add_argument("--output", type=Path, default="two_moons.png", help="path of the figure")
    arguments = parser.parse_args()

    methods = {"source-only": cda.SourceOnly, "CDA": cda.CDA}
    models = {name: train_model(methods[name], CONFIG, arguments.seed)[0] for name in methods}
    x_test, y_test = make_test_set()
    print(f"Accuracy on synthetic moons at the unseen angles {TEST_ANGLES}:")
    for name, model in models.items():
        print(f"{name}: {compute_accuracy(model, x_test, y_test):.1f}%")
    draw_boundaries(models, x_test, y_test).savefig(arguments.output)
    print(f"Wrote {arguments.output}")


if __name__ == "__main__":
    main()
