"""timm's pretrained models as backbones: their configs, their weights and their features."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

RESNET50 = "resnet50"  # the paper's encoder: torchvision's weights, on uncropped images


class Backbone(nn.Module):
    """Images (N, 1 or 3, H, W) in [0, 1] -> features (N, feature_count).

    `encoder` is `resnet50`, of which the stem and `frozen` stages can be frozen, or `timm:NAME`,
    whose input is resized to `size`. `weights` is a file, None (published) or "" (random).
    """

    mean: Tensor
    std: Tensor

    def __init__(self, encoder: str, size: int, frozen: int = 0, weights: str | None = "") -> None:
        super().__init__()
        self.size = None if encoder == RESNET50 else size
        self.net: Any = create_network(encoder, size, weights)
        config = get_pretrained_config(encoder)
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


def get_model_name(encoder: str) -> str:
    return "resnet50.tv2_in1k" if encoder == RESNET50 else encoder.removeprefix("timm:")


@cache
def fetch_hub_config(repository: str) -> Any:
    import timm

    try:
        return timm.models.PretrainedCfg(**timm.models.load_model_config_from_hf(repository)[0])
    except Exception as error:  # the hub's client has its own exception classes
        raise OSError(f"could not read a timm config.json from {repository} ({error})") from error


def get_pretrained_config(encoder: str) -> Any:
    """Return timm's pretrained config for `timm:NAME`: its input size, crop and normalisation."""
    import timm

    name = get_model_name(encoder)
    if name.startswith(("hf-hub:", "hf_hub:")):
        return fetch_hub_config(name.partition(":")[2])
    try:
        config = timm.models.get_pretrained_cfg(name) if timm.is_model(name) else None
    except RuntimeError:  # the model exists, but not with this tag
        config = None
    if not config:
        similar_names = timm.list_models(f"{name.partition('.')[0][:8]}*", pretrained=True)[:8]
        hint = f"; it has {', '.join(similar_names)}" if similar_names else ""
        raise ValueError(f"timm has no model {name}{hint}")
    return config


def create_network(encoder: str, size: int, weights: str | None) -> nn.Module:
    """Return timm's model without its classifier. `Backbone` describes the arguments.

    A file is loaded as published weights are, converting key names and position embeddings.
    """
    import timm

    name = get_model_name(encoder)
    options: dict[str, Any] = {"num_classes": 0}
    if get_pretrained_config(encoder).fixed_input_size:
        options["img_size"] = size
    if not weights:
        if encoder == RESNET50:  # use torchvision's URL, and so its cache
            options["pretrained_cfg_overlay"] = {"hf_hub_id": None}
        try:
            return timm.create_model(name, pretrained=weights is None, **options)
        except (OSError, RuntimeError) as error:
            hint = "download its weights manually, and pass the file with --weights"
            raise OSError(f"could not download {name} ({error}); {hint}") from error

    path = Path(weights).expanduser()
    if not path.is_file():
        raise FileNotFoundError(f"there is no weights file {path}")
    overlay = {"file": str(path), "source": None, "custom_load": path.suffix.lower() == ".npz"}
    try:
        with record_missing_keys() as missing_keys:
            network = timm.create_model(name, True, pretrained_cfg_overlay=overlay, **options)
    except Exception as error:  # unpickling an invalid file can raise any exception
        raise ValueError(f"{path} is damaged, or not weights of {name} at this size") from error
    if missing_keys:
        raise ValueError(f"{path} is not weights of {name}: it lacks {min(missing_keys)}")
    return network


@contextmanager
def record_missing_keys() -> Iterator[set[str]]:
    """Collect the keys that `load_state_dict` misses in modules built inside this context.

    timm's loader is not strict once the classifier is removed, and does not return them.
    """
    missing_keys: set[str] = set()

    def record_keys(_: nn.Module, keys: Any) -> None:
        missing_keys.update(keys.missing_keys)

    def add_hook(parent: nn.Module, *_: object) -> None:
        hooks.enter_context(parent.register_load_state_dict_post_hook(record_keys))

    with ExitStack() as hooks, register_module_module_registration_hook(add_hook):
        yield missing_keys
