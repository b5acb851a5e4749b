"""The exported program of a model of images, with the resize and crop in torch operators."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from cda_toolkit.export import Program
from cda_toolkit.model import TableModel

from ..task import ImageSpec
from .decoding import compute_crop


def build_image_program(model: TableModel) -> Program:
    spec = model.input_spec
    return Program(
        layers=[Resize(spec), model.front or nn.Identity(), model.model],
        example=torch.zeros(5, spec.channels, 2 * spec.size + 1, 3 * spec.size),
        dynamic_axes=dict.fromkeys([0, 2, 3], torch.export.Dim.DYNAMIC),
        about={"input": f"images (N, {spec.channels}, H, W) of any size, in floats from 0 to 1"},
    )


def compute_bicubic_weights(distance: Tensor) -> Tensor:
    d = distance.abs().clamp(max=2)
    return torch.where(d < 1, 1.5 * d**3 - 2.5 * d**2 + 1, -0.5 * d**3 + 2.5 * d**2 - 4 * d + 2)


# Pillow's kernels, as functions of the distance in pixels. `F.interpolate` lacks two of them.
KERNELS: dict[str, Callable[[Tensor], Tensor]] = {
    "BOX": lambda distance: ((distance > -0.5) & (distance <= 0.5)).double(),
    "BILINEAR": lambda distance: (1 - distance.abs()).clamp(min=0),
    "BICUBIC": compute_bicubic_weights,
    "LANCZOS": lambda distance: distance.sinc() * (distance / 3).sinc() * (distance.abs() < 3),
}


class Resize(nn.Module):
    """Images in [0, 1]: (N, C, H, W) -> (N, C, S, S), rounded to 8 bits wherever Pillow rounds."""

    fill: Tensor

    def __init__(self, image_spec: ImageSpec) -> None:
        super().__init__()
        if image_spec.resample not in KERNELS:
            raise ValueError(f"cannot export {image_spec.resample} interpolation")
        self.image_spec = image_spec
        self.register_buffer("fill", torch.tensor(image_spec.fill or [0.0]).view(-1, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        size = torch.stack([x.new_full((), x.shape[axis], dtype=torch.float64) for axis in (3, 2)])
        resized, offset = compute_crop(size, self.image_spec)
        x = (255 * x).round()
        for axis in range(2):  # the width and then the height; each pass transposes the image
            x, inside = self.resample_rows(x, resized[axis], offset[axis])
            x = x.where(inside, self.fill).mT
        return x / 255

    def resample_rows(self, x: Tensor, resized: Tensor, offset: Tensor) -> tuple[Tensor, Tensor]:
        """Scale the last axis to `resized` pixels, and keep S of them from `offset`.

        Also returns the mask of those that are not padding.   (..., L) -> (..., S), (S,)
        """
        length = x.shape[-1]
        index = offset + torch.arange(self.image_spec.size, device=x.device)
        scale = length / resized
        centres = torch.arange(length, dtype=torch.float64, device=x.device)[:, None] + 0.5
        distance = (centres - (index + 0.5) * scale) / scale.clamp(min=1)
        weights = KERNELS[self.image_spec.resample](distance)
        x = x @ (weights / weights.sum(0)).to(x.dtype)
        return (x + 0.5).floor().clamp(0, 255), (index >= 0) & (index < resized)
