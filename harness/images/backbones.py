"""A pretrained backbone as an encoder to fine-tune, or as a frozen feature extractor."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cda_toolkit.scaling import Scaler

from .. import pretrained


class Backbone(nn.Module):
    """Images (N, 1 or 3, H, W) in [0, 1] -> features (N, feature_count).

    Args:
        encoder: `resnet50` or `timm:NAME`.
        size: the side length that a timm model's input is resized to.
        frozen: the number of ResNet stages to freeze, along with the stem.
        weights: a file of weights; None for the published ones; "" for random ones.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, encoder: str, size: int, frozen: int = 0, weights: str | None = "") -> None:
        super().__init__()
        is_resnet50 = encoder == pretrained.RESNET50
        self.size = None if is_resnet50 else size
        config = pretrained.get_pretrained_config(encoder)
        name = pretrained.get_model_name(encoder)
        options: dict[str, Any] = {"num_classes": 0}
        if config.fixed_input_size:
            options["img_size"] = size
        if weights:
            self.net: Any = pretrained.load_network(name, Path(weights).expanduser(), options)
        else:
            if is_resnet50:  # use torchvision's URL, and so its cache
                options["pretrained_cfg_overlay"] = {"hf_hub_id": None}
            self.net = pretrained.create_network(name, weights is None, options)
        self.feature_count: Any = getattr(self.net, "head_hidden_size", self.net.num_features)
        self.register_buffer("mean", torch.tensor(config.mean).view(-1, 1, 1))
        self.register_buffer("std", torch.tensor(config.std).view(-1, 1, 1))

        for key, buffer in self.named_buffers():
            if key.endswith("num_batches_tracked"):  # `cda.calibrate` reads it as "has trained"
                buffer.zero_()
        if frozen:
            for stage in "conv1", "bn1", *(f"layer{index + 1}" for index in range(frozen)):
                self.net.get_submodule(stage).requires_grad_(False)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, x: Tensor) -> Tensor:
        if self.size and x.shape[-1] != self.size:  # the built-in data sets have a fixed size
            x = F.interpolate(x, self.size, mode="bilinear", antialias=True)
        return self.net((x - self.mean) / self.std)

    @torch.no_grad()
    def compute_features(self, pixels: Tensor) -> Tensor:
        """uint8 images (N, C, H, W) -> features (N, feature_count), on the CPU."""
        batch_size = max(1, min(64, 2**20 // (self.size or 1) ** 2))
        batches = pixels.split(batch_size)
        return torch.cat([self(batch.to(self.mean.device) / 255).cpu() for batch in batches])


class FrozenFeatureExtractor(nn.Module):
    """Images (N, C, H, W) in [0, 1] -> standardised backbone features (N, output_count)."""

    def __init__(self, backbone: Backbone, scaler: Scaler) -> None:
        super().__init__()
        self.backbone = backbone.eval()
        self.scaler = scaler
        self.output_count = scaler.output_count

    def forward(self, x: Tensor) -> Tensor:
        return self.scaler(self.backbone(x))
