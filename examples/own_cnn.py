"""Your own CNN, Dataset and DataLoaders: train source-only and CDA, and compare their accuracy.

    python examples/own_cnn.py [--seed 0] [--no-reversal]

The images are synthetic shapes, and the continuous attribute is the level of pixel noise. Training
sees two labelled source domains and three unlabelled target domains, the probes. Testing uses other
noise levels. Most of CDA's gain here is from the probes' BatchNorm statistics: see docs/method.md.
"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

sys.path.insert(1, str(Path(__file__).resolve().parent.parent))  # a checkout has cda.py there
import cda

SOURCE_NOISE = (0.0, 0.2)  # standard deviations; a clean pixel is 0 or 1
PROBE_NOISE = (0.4, 0.6, 0.8)
TEST_NOISE = (0.5, 0.7)
CONFIG = cda.Config(steps=300, bf16=False)  # float32 on all hardware

IMAGE_SIZE = 16
FEATURE_COUNT = 32
CLASS_COUNT = 4


def draw_shape(label: int) -> Tensor:
    """Return a disc, ring, square or cross of random position and size.   -> (1, size, size)"""
    ticks = torch.linspace(-1, 1, IMAGE_SIZE)
    centre = torch.empty(2, 1, 1).uniform_(-0.3, 0.3)
    radius = torch.empty(()).uniform_(0.4, 0.7)
    offsets = (torch.stack(torch.meshgrid(ticks, ticks, indexing="ij")) - centre).abs() / radius
    disc = offsets.norm(dim=0) < 1
    ring = disc & (offsets.norm(dim=0) > 0.6)
    square = offsets.amax(0) < 1
    cross = square & (offsets.amin(0) < 0.3)
    return (disc, ring, square, cross)[label].float()[None]


def make_dataset(*noise_levels: float) -> TensorDataset:
    """Return 500 pairs of an image and its label for each of `noise_levels`."""
    labels = torch.arange(500 * len(noise_levels)) % CLASS_COUNT
    images = [
        draw_shape(label) + noise_levels[index // 500] * torch.randn(1, IMAGE_SIZE, IMAGE_SIZE)
        for index, label in enumerate(labels.tolist())
    ]
    return TensorDataset(torch.stack(images), labels)


def build_cnn() -> nn.Module:
    """Return the encoder. It has no classifier, because `cda.Model` adds its own."""
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, stride=2, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * (IMAGE_SIZE // 4) ** 2, FEATURE_COUNT),
        nn.BatchNorm1d(FEATURE_COUNT),
        nn.ReLU(),
    )


def train_and_score(method: type[cda.Trainer], config: cda.Config, seed: int) -> float:
    """Return the test accuracy in percent. One `seed` gives every method the same data."""
    torch.manual_seed(seed)
    source1 = DataLoader(make_dataset(SOURCE_NOISE[0]), batch_size=32, shuffle=True)
    source2 = DataLoader(make_dataset(SOURCE_NOISE[1]), batch_size=32, shuffle=True)
    # `fit` reads only the images of the probes, so your Dataset may return an image alone.
    probes = DataLoader(make_dataset(*PROBE_NOISE), batch_size=64, shuffle=True)
    test_set = make_dataset(*TEST_NOISE)

    model = cda.Model(build_cnn(), features=FEATURE_COUNT, classes=CLASS_COUNT)
    cda.fit(method(model, config), source1, source2, probes)

    predictions = cda.predict(model, test_set).argmax(1)  # in the order of the Dataset
    return 100 * (predictions == test_set.tensors[1]).float().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare source-only and CDA on noisy images.")
    parser.add_argument("--seed", type=int, default=0, help="seed of the data and of training")
    parser.add_argument("--no-reversal", action="store_true", help="set shrink=0 and pull=0")
    arguments = parser.parse_args()
    config = replace(CONFIG, shrink=0, pull=0) if arguments.no_reversal else CONFIG

    print(f"Accuracy on synthetic shapes at the unseen noise levels {TEST_NOISE}:")
    print(f"source-only: {train_and_score(cda.SourceOnly, config, arguments.seed):.1f}%")
    print(f"CDA: {train_and_score(cda.CDA, config, arguments.seed):.1f}%")


if __name__ == "__main__":
    main()
