"""Image warps defined by a stationary velocity field.

A field (2, G, G) holds a velocity at each point of a grid that extends beyond the image.
Integrating it for a given time yields a warp. `registration` estimates the field and the times.

Shapes: images are (N, C, H, W). G is `FIELD_SIZE`, and T counts times.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FIELD_SIZE = 37
FIELD_EXTENT = 1.5  # the image spans -1 to 1, so its corners stay inside the field as it rotates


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
