"""timm's published models: their preprocessing configs, and loading their weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from .task import ImageSpec

RESNET50 = "resnet50"  # the paper's encoder: torchvision's weights, on uncropped images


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


def get_image_spec(encoder: str, size: int) -> ImageSpec:
    """Return the resize and crop that `timm:NAME` was trained with, at `size` pixels."""
    config = get_pretrained_config(encoder)
    fill = tuple(round(255 * mean) for mean in config.mean)
    return ImageSpec(
        channels=3,
        size=size,
        resample=config.interpolation.upper(),
        crop=config.crop_pct,
        crop_mode=config.crop_mode,
        fill=fill if config.crop_mode == "border" else None,
    )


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


def load_network(name: str, path: Path, options: dict[str, Any]) -> nn.Module:
    """Load `path` as timm loads published weights, converting key names and position embeddings."""
    import timm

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


def create_network(name: str, pretrained: bool, options: dict[str, Any]) -> nn.Module:
    """Return timm's model `name`, with its published weights if `pretrained`."""
    import timm

    try:
        return timm.create_model(name, pretrained, **options)
    except (OSError, RuntimeError) as error:
        hint = "download its weights manually, and pass the file with --weights"
        raise OSError(f"could not download {name} ({error}); {hint}") from error
