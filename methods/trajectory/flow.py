"""One smooth flow that warps source 1 to every other domain, and its label-free estimation.

All domains share a stationary velocity field, on a grid that extends beyond the image, and each has
a separate integration time. The objective is the cosine distance from each image to the nearest
warped k-means prototype of a source.

Shapes: images are (N, C, H, W), with P = C * H * W values each. G is `FIELD_SIZE`. D counts
domains, K prototypes and T times. `domain_rows` holds each domain's `normalize_images` (N, P).
"""

import math
import sys
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from .photometric import blur_images

FIELD_SIZE = 37
FIELD_EXTENT = 1.5  # the image spans -1 to 1, so its corners stay inside the field as it rotates

CANDIDATE_TIMES = torch.arange(-50, 51) / 10
HALF_TURN_TIME = 2.7  # of a rotation by 180 degrees at unit speed


class Flow(NamedTuple):
    """A velocity field, and the times for which to integrate it."""

    field: Tensor  # (2, G, G)
    times: Tensor  # (T,), often one for each domain
    padding_mode: str = "zeros"  # of `grid_sample`: "zeros" or "border"


IDENTITY_FLOW = Flow(torch.zeros(2, FIELD_SIZE, FIELD_SIZE), torch.zeros(1))


def make_grid(height: int, width: int) -> Tensor:
    """Return the (x, y) coordinates of each pixel, each from -1 to 1.   -> (H, W, 2)"""
    axes = torch.linspace(-1, 1, width), torch.linspace(-1, 1, height)
    return torch.stack(torch.meshgrid(*axes, indexing="xy"), -1)


def integrate_flow(field: Tensor, times: Tensor, size: Sequence[int]) -> Tensor:
    """Return each pixel's coordinates after each time, by the midpoint method.

    field: (2, G, G), times: (T,), size: (H, W) -> (T, H, W, 2)
    """

    def sample_velocity(positions: Tensor) -> Tensor:
        grid = positions.flatten(0, 1)[None] / FIELD_EXTENT
        velocity = F.grid_sample(field[None], grid, padding_mode="border", align_corners=True)
        return velocity[0].permute(1, 2, 0).reshape(-1, *size, 2)

    step_count = 1 + int(times.detach().abs().max() / 0.2)
    dt = times.view(-1, 1, 1, 1) / step_count
    positions = make_grid(*size).expand(len(times), -1, -1, -1)
    for _ in range(step_count):
        midpoints = positions + dt / 2 * sample_velocity(positions)
        positions = positions + dt * sample_velocity(midpoints)
    return positions


def warp_images(x: Tensor, flow: Flow, mode: str = "bilinear") -> Tensor:
    """Warp `x` by each of `flow.times`, interpolating by `mode`.   -> (T, N, C, H, W)"""
    grids = integrate_flow(flow.field, flow.times, x.shape[2:])
    channels = x.flatten(0, 1).expand(len(grids), -1, -1, -1)  # so that all images share a grid
    warped = F.grid_sample(channels, grids, mode, flow.padding_mode, align_corners=True)
    return warped.view(-1, *x.shape)


def make_affine_field(matrix: Tensor) -> Tensor:
    """Return the field whose velocity at (x, y) is matrix @ (x, y, 1).   (2, 3) -> (2, G, G)"""
    coordinates = F.pad(FIELD_EXTENT * make_grid(FIELD_SIZE, FIELD_SIZE), (0, 1), value=1)
    return (coordinates @ matrix.T).permute(2, 0, 1)


def compute_rms_speed(field: Tensor) -> Tensor:
    """Return the root mean square of the velocity inside the image.   (2, G, G) -> ()"""
    margin = FIELD_SIZE // 6
    return (field[:, margin:-margin, margin:-margin].square().sum(0).mean() + 1e-9).sqrt()


def compute_bending_energy(field: Tensor) -> Tensor:
    """Return the bending energy, which is zero for an affine field.   (2, G, G) -> ()"""
    second_differences = (field.diff(dim=i).diff(dim=j) for i in (1, 2) for j in (1, 2))
    energy = torch.stack([difference.square().mean() for difference in second_differences]).sum()
    return energy * (FIELD_SIZE / 2 / FIELD_EXTENT) ** 4


# ---------------------------------------------------------------------------------- objective


def normalize_images(x: Tensor) -> Tensor:
    """Return unit vectors, invariant to brightness and contrast.   (..., C, H, W) -> (..., P)

    A window down-weights the border, where a warp samples from outside the source image.
    """
    window = (1 - make_grid(*x.shape[-2:]).square().sum(2).square()).clamp(min=0.01)
    mean = (x * window).sum((-2, -1), keepdim=True) / window.sum()
    return F.normalize(((x - mean) * window).flatten(-3), dim=-1, eps=1e-4)


def compute_prototypes(x: Tensor, cluster_count: int = 64) -> Tensor:
    """Return each cluster's mean image, by k-means on the normalised images.   -> (K, C, H, W)

    Empty clusters are dropped, so K is at most `cluster_count`.
    """
    rows = normalize_images(x)
    prototypes = x[:cluster_count]
    for _ in range(10):
        membership = F.one_hot((rows @ normalize_images(prototypes).T).argmax(1)).float()
        prototypes = torch.tensordot(F.normalize(membership.T[membership.any(0)], p=1), x, 1)
    return prototypes


def compute_cosine_distance(rows: Tensor, prototypes: Tensor) -> Tensor:
    """Return each image's distance to its nearest prototype, which ignores class frequencies.

    rows: (N, P), normalised images; prototypes: (..., K, C, H, W) -> (..., N)
    """
    return 1 - (normalize_images(prototypes) @ rows.T).max(-2).values


def compute_costs(
    field: Tensor, times: Tensor, prototypes: Tensor, domain_rows: Sequence[Tensor]
) -> Tensor:
    """Return each domain's mean distance to `prototypes`, warped by each of `times`.   -> (D, T)"""
    warped = warp_images(prototypes, Flow(field, times))
    distances = compute_cosine_distance(torch.cat(list(domain_rows)), warped)
    row_counts = [len(rows) for rows in domain_rows]
    return torch.stack([part.mean(1) for part in distances.split(row_counts, 1)])


def compute_validation_cost(
    domain_rows: Sequence[Tensor], domain_prototypes: Sequence[Tensor]
) -> float:
    """Return the mean over domains of the distance from their rows to their prototypes.

    Each domain uses its best blur of the prototypes, so that a warp gains nothing by blurring.
    """
    blurs = torch.tensor([0, 0.1, 0.3, 0.8, 2]).view(-1, 1)
    costs = []
    for rows, prototypes in zip(domain_rows, domain_prototypes, strict=True):
        blurred = torch.stack([blur_images(prototypes, blur) for blur in blurs])
        costs.append(float(compute_cosine_distance(rows, blurred).mean(1).min()))
    return fmean(costs)


# ---------------------------------------------------------------------------------- fitting


def show_progress(items: Sequence[Any]) -> tqdm:
    """Wrap `items` in a progress bar that appears only if iteration is slow."""
    return tqdm(items, "finding the curve", leave=False, delay=1 if sys.stderr.isatty() else 5)


def search_times(
    field: Tensor, prototypes: Tensor, domain_rows: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Return each domain's best time in `CANDIDATE_TIMES`, and its cost.   -> (D,), (D,)

    Rotation is periodic, so each time must be within `HALF_TURN_TIME` of the domains' mean time.
    """
    costs = compute_costs(field, CANDIDATE_TIMES, prototypes, domain_rows)
    mean_time = torch.zeros(())
    for _ in range(4):
        offsets = (CANDIDATE_TIMES - mean_time).abs()
        best_indices = (costs + (offsets > HALF_TURN_TIME) + 1e-4 * offsets).argmin(1)
        mean_time = CANDIDATE_TIMES[best_indices].mean()
    return CANDIDATE_TIMES[best_indices], costs.gather(1, best_indices[:, None])[:, 0]


@torch.enable_grad()
def optimize_flow(
    flow: Flow, source_prototypes: Sequence[Tensor], domain_rows: Sequence[Tensor], step_count: int
) -> Flow:
    """Refine the field and the times with Adam. The returned field has unit speed.

    `flow` has an initial time for each of `domain_rows`. `source_prototypes` are those of S1 and
    optionally, if `domain_rows[0]` is S2, of S2. The learning rate is zero after `step_count`.
    """
    matrix = torch.zeros(2, 3)
    time_offsets = torch.zeros_like(flow.times)
    control_grids = [torch.zeros(1, 2, size, size) for size in (5, 10)]
    parameters = [tensor.requires_grad_() for tensor in (matrix, time_offsets, *control_grids)]
    optimizer = torch.optim.Adam(parameters, betas=(0.8, 0.95))
    max_time = flow.times.abs().max().clamp(min=0.5)  # a longer time amplifies a change of field
    for step in range(step_count + 1):
        deformation = sum(
            F.interpolate(grid, FIELD_SIZE, mode="bicubic", align_corners=True)[0]
            for grid in control_grids
        )
        field = flow.field + (make_affine_field(matrix) + deformation) / max_time
        times = flow.times + time_offsets

        source_index = step % len(source_prototypes)
        domain_indices = torch.randperm(len(domain_rows))[:4]
        relative_times = times[domain_indices] - source_index * times[0]  # S2 is at times[0]
        warped = warp_images(source_prototypes[source_index], Flow(field, relative_times))
        batches = [domain_rows[d][torch.randperm(len(domain_rows[d]))[:64]] for d in domain_indices]
        bending = compute_bending_energy(field) / (compute_rms_speed(field).detach() ** 2 + 0.05)
        distances = torch.cat(list(map(compute_cosine_distance, batches, warped)))

        optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / step_count)
        optimizer.zero_grad()
        (distances.mean() + 2e-5 * bending).backward()
        optimizer.step()
    speed = compute_rms_speed(field)
    return Flow((field / speed).detach(), (times * speed).detach())


def make_affine_candidates(aspect_ratio: float) -> list[Tensor]:
    """Return unit-speed fields: a rotation, a zoom, and one for each entry of an affine matrix."""
    basis = torch.eye(6)
    rotation = basis[3] / aspect_ratio - basis[1] * aspect_ratio
    zoom = basis[0] + basis[4]
    fields = [make_affine_field(matrix.view(2, 3)) for matrix in (rotation, zoom, *basis)]
    return [field / compute_rms_speed(field) for field in fields]


def fit_flow(source_prototypes: Sequence[Tensor], domain_rows: Sequence[Tensor]) -> Flow:
    """Fit the flow from the prototypes of S1 and S2 to `domain_rows`: S2 and then each probe."""
    prototypes = source_prototypes[0]
    subsamples = [rows[: max(4, 320 // len(domain_rows))] for rows in domain_rows]

    def compute_field_cost(field: Tensor) -> float:
        coarse_times = CANDIDATE_TIMES[24:77:2]
        return float(compute_costs(field, coarse_times, prototypes, subsamples).amin(1).mean())

    def refine_field(field: Tensor, fraction: float, step_count: int) -> Tensor:
        """Optimise `field` on the `fraction` of the domains with the lowest cost under it."""
        times, costs = search_times(field, prototypes, subsamples)
        selected = (costs + (times == 0)).argsort()[: math.ceil(fraction * len(times))]
        selected_rows = [domain_rows[d] for d in selected]
        flow = Flow(field, times[selected])
        return optimize_flow(flow, [prototypes], selected_rows, step_count).field

    # Grid search finds a large warp if it is affine; gradient descent finds any small warp.
    affine_fields = make_affine_candidates(prototypes.shape[2] / prototypes.shape[3])
    initial_fields = [min(affine_fields, key=compute_field_cost)]
    distances = [compute_cosine_distance(rows, prototypes).mean() for rows in domain_rows]
    nearest_first = torch.stack(distances).argsort()
    ranks = (torch.tensor([0.1, 0.25, 0.45]) * len(nearest_first)).long()
    for d in nearest_first[ranks].unique():
        identity = Flow(IDENTITY_FLOW.field, torch.tensor([0.5]))
        initial_fields.append(optimize_flow(identity, [prototypes], [domain_rows[d]], 20).field)

    field = min((refine_field(field, 0.5, 20) for field in initial_fields), key=compute_field_cost)
    for fraction in show_progress([0.5, 0.5, 0.75, 1, 1, 1]):
        if fraction < 1:
            field = refine_field(field, fraction, 40)
        else:  # the time of S2 is now reliable, so its prototypes can be warped too
            times, _ = search_times(field, prototypes, domain_rows)
            field, times, _ = optimize_flow(Flow(field, times), source_prototypes, domain_rows, 60)
    return Flow(field, times)


def select_padding_mode(flow: Flow, source_x: Tensor, target_xs: Sequence[Tensor]) -> Flow:
    """Return `flow` with the padding mode that best predicts the mean image of each target.

    Unlike the cosine distance, this error gives the border its full weight.
    """

    def compute_error(candidate: Flow) -> float:
        predicted = warp_images(source_x.mean(0)[None], candidate)[:, 0]
        actual = torch.stack([x.mean(0) for x in target_xs])
        predicted, actual = (F.layer_norm(x, x.shape[1:]) for x in (predicted, actual))
        return float(F.mse_loss(predicted, actual))

    return min(flow, flow._replace(padding_mode="border"), key=compute_error)


def estimate_flow(source_x: Tensor, target_xs: Sequence[Tensor]) -> Flow:
    """Return the flow from the shuffled images of S1 to those of S2 and of each probe.

    Some spurious warp always lowers the cost slightly. Every time is therefore zero unless the flow
    lowers the held-out cost by 0.01, and by a quarter of the targets' excess over the cost of S1.
    """
    scale = min(1, 24 / max(source_x.shape[2:]))
    size = [math.ceil(length * scale) for length in source_x.shape[2:]]
    source_x, *target_xs = (
        F.interpolate(x, size, mode="bilinear", antialias=True) for x in (source_x, *target_xs)
    )
    identity = Flow(IDENTITY_FLOW.field, torch.zeros(len(target_xs)))

    held_out_count = len(source_x) // 4
    prototypes = compute_prototypes(source_x[held_out_count:])
    source_rows = normalize_images(source_x[:held_out_count])
    source_cost = compute_validation_cost([source_rows], [prototypes])
    held_out_rows = [normalize_images(x[1::2]) for x in target_xs]
    initial_cost = compute_validation_cost(held_out_rows, [prototypes] * len(target_xs))
    if initial_cost < max(1.05 * source_cost, 0.01):
        return identity

    training_rows = [normalize_images(x[::2][:256]) for x in target_xs]
    flow = fit_flow([prototypes, compute_prototypes(target_xs[0])], training_rows)
    final_cost = compute_validation_cost(held_out_rows, list(warp_images(prototypes, flow)))
    if initial_cost - final_cost < max((initial_cost - source_cost) / 4, 0.01):
        return identity
    return select_padding_mode(flow, source_x, target_xs)
