"""EMNIST under other synthetic shifts, on the same splits.

`python -m harness.shifts SHIFT [flags of cda.py]` trains one model, and prints a line of JSON.
`known-SHIFT` is an upper bound: it augments the labelled images with the true shift.
"""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2.functional import gaussian_blur

import cda
from cda_toolkit.results import score_model
from cda_toolkit.settings import RUNTIME_OPTIONS

from . import cli, data
from .arguments import Parser, parse_overrides, parse_settings
from .datasets import adopt_task
from .experiments.plan import format_arguments
from .experiments.results import SHIFTS_DATASET
from .run import pipeline
from .settings import Settings

# Both map images (N, C, H, W) in [0, 255]. A transform also takes a position u from 0 to 1.
Transform = Callable[[Tensor, float], Tensor]
Corruption = Callable[[Tensor], Tensor]


def warp_images(x: Tensor, warp_grid: Callable[[Tensor], Tensor]) -> Tensor:
    """Sample x (N, C, H, W) at `warp_grid` of the identity grid (1, H, W, 2), in [-1, 1]."""
    grid = F.affine_grid(torch.eye(3)[None, :2], [1, 1, *x.shape[2:]], align_corners=False)
    return F.grid_sample(x.transpose(0, 1), warp_grid(grid), align_corners=False).transpose(0, 1)


def swirl_grid(grid: Tensor, strength: float) -> Tensor:
    """Rotate the centre one way and the edge the other, so that no single rotation fits."""
    z = torch.view_as_complex(grid)
    return torch.view_as_real(z * torch.exp(1j * strength * (0.5 - z.abs())))


def shear_grid(grid: Tensor, strength: float) -> Tensor:
    x, y = grid.unbind(-1)
    return torch.stack([x + strength * y, y], -1)


def bend_grid(grid: Tensor, strength: float) -> Tensor:
    x, y = grid.unbind(-1)
    return torch.stack([x, y + strength * (x.square() - 0.25)], -1)


def apply_mixed_shift(x: Tensor, t: float) -> Tensor:
    """Swirl, shear and zoom by t in [-1, 1], reduce the contrast, and brighten if t > 0."""
    x = warp_images(x, lambda grid: shear_grid(swirl_grid(grid, 3.5 * t), t) * 1.2**t)
    return x * 0.3 ** abs(t) + 170 * max(t, 0)


TRANSFORMS: dict[str, Transform] = {  # the first six are the identity at u = 0
    "rotation": lambda x, u: data.rotate_images(x, 180 * u),
    "zoom": lambda x, u: warp_images(x, lambda grid: grid * 2.5**u),
    "blur": lambda x, u: gaussian_blur(x, [19, 19], [0.01 + 3 * u]),
    "fade": lambda x, u: 128 + (x - 128) * 0.05**u,
    "wave": lambda x, u: warp_images(x, lambda g: g + 0.3 * u * (math.tau * g.flip(-1)).sin()),
    "none": lambda x, u: x,
    # These are the identity at u = 0.5, or u = 1 would be illegible.
    "swirl": lambda x, u: warp_images(x, lambda grid: swirl_grid(grid, 6 * (2 * u - 1))),
    "shear": lambda x, u: warp_images(x, lambda grid: shear_grid(grid, 2.2 * (2 * u - 1))),
    "bend": lambda x, u: warp_images(x, lambda grid: bend_grid(grid, 3 * (2 * u - 1))),
    "mix": lambda x, u: apply_mixed_shift(x, 2 * u - 1),
}
CORRUPTIONS: dict[str, Corruption] = {  # of the probes, and not of the sources
    "haze": lambda x: x / 2 + 120,
    "dark": lambda x: x / 10,
    "noise": lambda x: x + 150 * torch.randn(x.shape),
    "defocus": lambda x: gaussian_blur(x, [19, 19], [2.5]),
}
SHIFT_NAMES = *TRANSFORMS, *CORRUPTIONS, "skewed"


def skew_classes(domain: data.Domain) -> data.Domain:
    """Subsample the classes, so that the last is twenty times rarer than the first."""
    assert domain.labels is not None
    draws = torch.rand(len(domain.labels), generator=torch.Generator().manual_seed(0))
    indices = (draws < 0.05 ** (domain.labels / domain.labels.max())).nonzero()[:, 0]
    return replace(domain, inputs=domain.inputs[indices], labels=domain.labels[indices])


def corrupt_domain(corruption: Corruption, domain: data.Domain) -> data.Domain:
    x = domain.inputs[torch.arange(len(domain.inputs))].float()
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(len(x))
        return replace(domain, inputs=corruption(x).clamp(0, 255).round().byte())


def get_transform(shift: str) -> Transform:
    """Return the transform of one of `SHIFT_NAMES`. A corruption applies where u > 0.5."""
    if shift in CORRUPTIONS:
        return lambda x, u: CORRUPTIONS[shift](x).clamp(0, 255) if u > 0.5 else x
    return TRANSFORMS["rotation" if shift == "skewed" else shift]


def load_shifted_task(shift: str, data_config: data.DataConfig) -> data.Task:
    transform = get_transform("none" if shift in CORRUPTIONS else shift)
    task = data.load_emnist(data_config, lambda x, degrees: transform(x, degrees / 180))
    if shift in CORRUPTIONS:  # the test images are scored both with and without it
        corrupt = partial(corrupt_domain, CORRUPTIONS[shift])
        clean = replace(task.test_domains[0], name="like the sources")
        tests = [clean, replace(corrupt(clean), name="like the probes")]
        probes, names = list(map(corrupt, task.probes)), [domain.name for domain in tests]
        return replace(task, probes=probes, test_domains=tests, target_names=names)
    if shift == "skewed":  # the sources stay balanced, which is the harder case
        probes = list(map(skew_classes, task.probes))
        return replace(task, probes=probes, test_domains=list(map(skew_classes, task.test_domains)))
    return task


def augment_batches(transform: Transform, batches: Iterator[cda.Batch]) -> Iterator[cda.Batch]:
    """Apply `transform` to `batches`, at a new random position u for every four images."""
    for batch in batches:
        parts = [transform(255 * x, torch.rand(()).item()) for x in batch["x"].split(4)]
        yield {**batch, "x": torch.cat(parts) / 255}


def train_and_score(shift: str, is_known: bool, settings: Settings) -> dict[str, float]:
    """Return the accuracies of a new model by name. If `is_known`, it trains on the whole shift."""
    if is_known and settings.has_frozen_backbone:
        raise ValueError(
            f"known-{shift} augments the images, so --encoder {settings.encoder} cannot be frozen; "
            "add --finetune"
        )
    task = adopt_task(load_shifted_task(shift, settings), SHIFTS_DATASET)
    source_transform = None
    if is_known:
        task = replace(task, sources=load_shifted_task("none", settings).sources)
        source_transform = partial(augment_batches, get_transform(shift))
    loaded = pipeline.extract_any_features(task, settings)
    model, dataset = pipeline.train_in_memory(settings, loaded, source_transform=source_transform)
    scores = score_model(model, dataset, show_progress=True)
    domains = scores["domains"] if shift in CORRUPTIONS else []
    accuracies = {domain["name"]: domain["accuracy"] for domain in domains if domain["count"]}
    return accuracies | {"accuracy": scores["accuracy"], "worst": scores["worst"]}


@cli.exit_on_error()
def main(argv: Sequence[str] | None = None) -> None:
    parser = Parser(description=__doc__, allow_abbrev=False)
    known_names = [f"known-{name}" for name in SHIFT_NAMES]
    parser.add_argument("shift", choices=[*SHIFT_NAMES, *known_names])
    options, run_arguments = parser.parse_known_args(argv)
    settings = parse_settings([*run_arguments, "--dataset", SHIFTS_DATASET])
    shift = options.shift.removeprefix("known-")
    accuracies = train_and_score(shift, options.shift in known_names, settings)
    overrides = parse_overrides(run_arguments).items()
    flags = format_arguments(item for item in overrides if item[0] not in RUNTIME_OPTIONS)
    record = {"shift": options.shift, "flags": " ".join(flags)}
    print(json.dumps(record | {name: round(value, 2) for name, value in accuracies.items()}))


if __name__ == "__main__":
    main()
