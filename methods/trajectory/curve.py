"""A piecewise linear curve through the domains, in the space of image transforms.

A point has nine coordinates, all zero at source 1: the integration time of the flow, and then the
eight parameters of `photometric`.

Shapes: images are (N, C, H, W). D counts domains, in the order S1, S2 and then the probes.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from . import flow, photometric

# The coordinates of a point that each transform uses. The names appear in results and checkpoints.
TRANSFORM_COLUMNS = {"warp": [0], "blur": [1], "noise": [2], "lighting": [3, 4, 5, 6, 7, 8]}
TIME_STEP_COUNT = 128  # the flow is tabulated for this many time steps in each direction
GRID_SIZE = 32  # the height and width of each tabulated sampling grid
MAX_DOMAIN_COLUMNS = 16  # of the figure


def project_on_principal_axis(rows: Tensor) -> Tensor:
    """Return each row's coordinate on the first principal axis.   (D, P) -> (D,)"""
    unique_rows = rows.unique(dim=0)  # also sorted, so the result is independent of domain indices
    axis = torch.linalg.svd(unique_rows - unique_rows.mean(0), full_matrices=False).Vh[0]
    return (rows * axis).sum(1)


def orient_positions(positions: Tensor) -> Tensor:
    """Choose the sign of `positions` (D,), in which S1 is at zero.

    The result increases from S1 towards S2 or, if the two are close, towards the probes.
    """
    return -positions if positions[1] + positions.mean() / 4 < 0 else positions


class Curve(nn.Module):
    """A point for each domain, connected in the order of the domains' positions.

    The positions are the attribute values `places`. If it is None or constant, `fit` estimates
    them. `reach` is the extrapolation range beyond each end, as a multiple of the curve's length.
    """

    points: Tensor  # (D, 9)
    places: Tensor  # (D,): each domain's position along the curve
    paths: Tensor  # (2 * TIME_STEP_COUNT + 1, 2, GRID_SIZE, GRID_SIZE): a sampling grid per time
    tick: Tensor  # (): the time step between consecutive grids

    def __init__(
        self, domain_count: int, reach: float, places: Sequence[float] | None = None
    ) -> None:
        super().__init__()
        places = [0] * domain_count if places is None else places
        attribute_values = torch.as_tensor(places, dtype=torch.float64)
        if attribute_values.shape != (domain_count,) or not attribute_values.isfinite().all():
            raise ValueError(
                f"places must be {domain_count} finite numbers, the attribute values of S1, S2 "
                f"and each probe; got {attribute_values.tolist()}"
            )
        self.extrapolation_range = reach
        self.has_attribute_values = bool(attribute_values.diff().any())
        self.padding_mode = "zeros"
        self.transforms = list(TRANSFORM_COLUMNS)  # those that vary along it; all, until `fit`
        self.register_buffer("points", torch.zeros(domain_count, 9))
        self.register_buffer("places", (attribute_values - attribute_values[0]).float())
        identity_grid = flow.make_grid(GRID_SIZE, GRID_SIZE).permute(2, 0, 1)
        self.register_buffer("paths", identity_grid.repeat(2 * TIME_STEP_COUNT + 1, 1, 1, 1))
        self.register_buffer("tick", torch.ones(()))

    @torch.random.fork_rng([])
    def fit(self, domain_images: Sequence[Tensor]) -> None:
        """Estimate each domain's point from its images, which are on the CPU.

        A probe with too few images gets the point of S1. So does every domain if `domain_images`
        is empty, or if the sources' images are too few or too small.
        """
        points = torch.zeros(len(self.points), 9)
        sources = domain_images[:2]
        if not sources or min(map(len, sources)) < 16 or min(sources[0].shape[2:]) < 4:
            self.set_points(points, flow.IDENTITY_FLOW)
            return

        groups = [[0], [1], *self.group_probes(domain_images)]
        group_images = (torch.cat([domain_images[d] for d in group]) for group in groups)
        source_x, *target_xs = (x[torch.randperm(len(x))] for x in group_images)
        fitted_flow = flow.estimate_flow(source_x, target_xs)

        source_sample = source_x[: max(64, 2048 // len(target_xs))]
        target_groups = flow.show_progress(groups[1:])
        for group, x, time in zip(target_groups, target_xs, fitted_flow.times, strict=True):
            group_flow = fitted_flow._replace(times=time[None])
            warped = flow.warp_images(source_sample, group_flow, "bicubic")[0]
            parameters = photometric.estimate_parameters(x[:256], warped)
            points[group] = torch.cat([time[None], parameters])
        # A coordinate that is nonzero in at most 5% of the domains is taken to be a false positive.
        points *= (points != 0).float().mean(0) > 0.05
        self.set_points(points, fitted_flow)

    def group_probes(self, domain_images: Sequence[Tensor]) -> list[list[int]]:
        """Return groups of probe indices that share a point, omitting those with under 4 images.

        With attribute values, adjacent probes form at most 18 groups; otherwise each is a group.
        They are sorted by position and then by pixel sum, so their indices do not affect the fit.
        """
        domain_count = len(domain_images)
        positions = self.places.tolist() if self.has_attribute_values else [0] * domain_count
        group_size = math.ceil(domain_count / 18) if self.has_attribute_values else 1
        sort_keys = [(positions[d], x.sum().item()) for d, x in enumerate(domain_images)]
        probes = sorted(range(2, domain_count), key=sort_keys.__getitem__)
        groups = (probes[i : i + group_size] for i in range(0, len(probes), group_size))
        return [group for group in groups if sum(len(domain_images[d]) for d in group) >= 4]

    def set_points(self, points: Tensor, fitted_flow: flow.Flow) -> None:
        """Store `points` (D, 9), and tabulate the sampling grids of `fitted_flow.field`.

        Without attribute values, the positions are the flow's times or, if those are all zero,
        the first principal component of the photometric parameters.
        """
        times = points[:, 0]
        self.points.copy_(points)
        self.transforms = [
            name for name, columns in TRANSFORM_COLUMNS.items() if points[:, columns].any()
        ]
        if not self.has_attribute_values:
            positions = times if times.any() else project_on_principal_axis(points[:, 1:])
            self.places.copy_(orient_positions(positions))

        max_time = (1 + self.extrapolation_range) * (times.max() - times.min())
        time_step = (max_time / TIME_STEP_COUNT).clamp(min=1e-6)
        grid_times = time_step * torch.arange(-TIME_STEP_COUNT, TIME_STEP_COUNT + 1)
        grids = flow.integrate_flow(fitted_flow.field, grid_times, (GRID_SIZE, GRID_SIZE))
        self.paths.copy_(grids.permute(0, 3, 1, 2))
        self.tick.copy_(time_step)
        self.padding_mode = fitted_flow.padding_mode

    def interpolate_points(self, u: Tensor) -> Tensor:
        """Return the points at fractions `u` of the curve's length.   (N,) -> (N, 9)

        Outside [0, 1], they are extrapolated along the line through the two end points.
        """
        positions, order = self.places.sort(stable=True)
        points = self.points[order]
        clamped_u = u.clamp(0, 1)
        queries = positions[0].lerp(positions[-1], clamped_u)
        upper = torch.searchsorted(positions, queries).clamp(1, len(positions) - 1)
        lower = upper - 1
        segment_lengths = (positions[upper] - positions[lower]).clamp(min=1e-9)
        weights = (queries - positions[lower]) / segment_lengths
        interpolated = points[lower].lerp(points[upper], weights[:, None])
        return interpolated + (u - clamped_u)[:, None] * (points[-1] - points[0])

    def sample_points(self, count: int) -> Tensor:
        """Return `count` random points.   -> (count, 9)

        The attribute's range is unlikely to end at a domain, so 85% are uniform over the curve and
        a margin of about one domain spacing at each end. The other 15% are extrapolated, with a
        density that falls to zero at `extrapolation_range`.
        """
        u, distance_draw, mixture_draw = torch.rand(3, count, device=self.places.device)
        margin = min(self.extrapolation_range, 1 / len(self.places))
        uniform_u = u + margin * (2 * u - 1)
        signed_range = (u - 0.5).sign() * self.extrapolation_range
        extrapolated_u = u.round() + signed_range * (1 - distance_draw.sqrt())
        return self.interpolate_points(torch.where(mixture_draw < 0.15, extrapolated_u, uniform_u))

    def transform_images(self, x: Tensor, start: Tensor, end: Tensor) -> Tensor:
        """Transform images `x` from the points `start` (N, 9) to the points `end` (N, 9)."""
        start_gain, start_offset = photometric.compute_gain_and_offset(start[:, 1:], x)
        end_gain, end_offset = photometric.compute_gain_and_offset(end[:, 1:], x)
        time, blur, noise_variance = (end - start)[:, :3].T
        low, high = x.min().clamp(max=0), x.max().clamp(min=1)
        x = x - start_offset  # so that zero padding equals the black level at `start`
        if "warp" in self.transforms:
            time_steps = (time / self.tick).round().long().clamp(-TIME_STEP_COUNT, TIME_STEP_COUNT)
            grid = self.paths[time_steps + TIME_STEP_COUNT]
            grid = F.interpolate(grid, x.shape[2:], mode="bilinear", align_corners=True)
            grid = grid.movedim(1, 3)
            x = F.grid_sample(x, grid, "bicubic", self.padding_mode, align_corners=True)
        if "blur" in self.transforms:
            x = photometric.blur_images(x, blur)
        x = x * (end_gain / start_gain) + end_offset
        if "noise" in self.transforms:
            x = x + noise_variance.clamp(min=0).sqrt().view(-1, 1, 1, 1) * torch.randn_like(x)
        return x.clamp(low, high)

    def augment_along_curve(self, x: Tensor, domain_index: int) -> Tensor:
        """Transform each of the images `x`, from domain `domain_index`, to a random point."""
        start = self.points[domain_index].expand(len(x), -1)
        end = self.sample_points(len(x))
        # Half are only warped: blurring every image would lower the accuracy on sharp ones.
        end[::2, 1:] = start[::2, 1:]
        return self.transform_images(x, start, end)

    def plot(self, x: Tensor, names: Sequence[str], order: list[int]) -> Any:
        """Return a matplotlib figure with a row for each of the images `x`, which are of S1.

        Its columns are the points of the domains in `order`, and one beyond each end of the curve.
        """
        from matplotlib.figure import Figure  # lazily, so that training needs only torch
        from torchvision.utils import make_grid

        order = order[:: math.ceil(len(order) / MAX_DOMAIN_COLUMNS)]
        x = x.to(self.points)
        margin = min(self.extrapolation_range, 0.25)
        first_point, last_point = self.interpolate_points(x.new_tensor([-margin, 1 + margin]))
        points = torch.stack([first_point, *self.points[order], last_point])
        with torch.random.fork_rng([]):
            ends = points[:, None].expand(-1, len(x), -1)
            columns = [self.transform_images(x, torch.zeros_like(end), end) for end in ends]
        images = torch.stack(columns, 1).cpu().flatten(0, 1).clamp(0, 1)
        image_grid = make_grid(images, len(columns), padding=1, pad_value=1)

        figure = Figure((0.6 * len(columns) + 0.3, 0.6 * len(x) + 1.2), layout="constrained")
        figure.suptitle("source images, carried along the curve" if self.transforms else "no curve")
        axes = figure.subplots()
        axes.imshow(image_grid.permute(1, 2, 0).numpy())
        column_centres = [(x.shape[-1] + 1) * (i + 0.5) for i in range(len(columns))]
        labels = [f"{names[d]} (source)" if d < 2 else names[d] for d in order]
        axes.set_xticks(column_centres, ["beyond", *labels, "beyond"], rotation=45, ha="right")
        axes.set(yticks=[], frame_on=False)
        return figure

    def get_extra_state(self) -> dict[str, bool]:
        state = {name: name in self.transforms for name in TRANSFORM_COLUMNS}
        return state | {"black": self.padding_mode == "zeros"}

    def set_extra_state(self, state: dict[str, bool]) -> None:
        self.transforms = [name for name in TRANSFORM_COLUMNS if state[name]]
        self.padding_mode = "zeros" if state["black"] else "border"
