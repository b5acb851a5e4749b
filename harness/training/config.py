"""The hyperparameters of training: `cda.Config`, the method and the model."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, TypeVar

import cda

from .. import images
from . import pretrained, registry

T = TypeVar("T")

ENCODERS = "auto", "cnn", pretrained.RESNET50


def define_setting(default: Any, help_text: str, low: float = 0, high: float = math.inf) -> Any:
    """Return a dataclass field with its `--help` text and, for a number, its closed range."""
    return field(default=default, metadata={"help": help_text, "range": (low, high)})


@dataclass(frozen=True)
class TrainingConfig(cda.Config):
    """Each field except `method_options` is the command-line flag of the same name."""

    device: str = "auto"
    method: str = define_setting(
        registry.PAPER_METHOD,
        f"the training method; {registry.PAPER_METHOD} is the paper's. On a table, or on your "
        f"images with a frozen backbone, the default is {registry.VECTOR_DEFAULT}",
    )
    seed: int = define_setting(
        0, "random seed of the probe domains, the weights and the batches", high=2**32 - 1
    )
    augment: float = define_setting(
        0.05, "maximum random shift and zoom, as a fraction of the image size", high=0.5
    )
    encoder: str = define_setting(
        "cnn", "cnn, resnet50, timm:NAME, or auto, which is a CNN for images and an MLP for rows"
    )
    standardize: bool = define_setting(
        True, "normalise each image to zero mean and unit variance before the CNN"
    )
    size: int = define_setting(32, "side length of a resized image, in pixels", low=8, high=1024)
    weights: str | None = define_setting(
        None, "file of backbone weights to load in place of the published ones"
    )
    frozen: int = define_setting(0, "number of ResNet-50's four stages to freeze", high=4)
    finetune: bool = define_setting(False, "train a timm backbone, which is otherwise frozen")
    regression: bool = define_setting(False, "predict a number: a table's --label is a quantity")
    balanced: bool = define_setting(
        False, "on a table, weight the classes equally, which raises the recall of rare ones"
    )
    cuda_graph: bool = define_setting(
        True, "on a GPU, capture the step as a CUDA graph if the method supports it"
    )
    method_options: Mapping[str, Any] = field(default_factory=dict)  # see `registry.get_options`

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting in fields(self):
            if "range" in setting.metadata:
                value = getattr(self, setting.name)
                cda.check_setting(setting.name, value, setting.type, *setting.metadata["range"])
                if setting.type is int:
                    object.__setattr__(self, setting.name, int(value))
        for name, option in registry.get_options(self.method).items():
            value = self.method_options.get(name)
            cda.check_setting(name, value, option.value_type, option.low, option.high)
        if self.encoder not in ENCODERS and not self.encoder.startswith("timm:"):
            choices = f"{', '.join(ENCODERS)} and timm:NAME"
            raise ValueError(f"there is no encoder {self.encoder}; choose from {choices}")
        for name, value in self.forced_settings.items():
            object.__setattr__(self, name, value)

    @property
    def forced_settings(self) -> dict[str, Any]:
        """The settings that the method overrides through its `fixed` hook."""
        return registry.get_trainer_type(self.method).fixed(self)

    @property
    def uses_tabular_learner(self) -> bool:
        """The method's hook. It is not inherited, as the learner would skip a subclass's code."""
        return vars(registry.get_trainer_type(self.method)).get("uses_tabular_learner", False)

    @property
    def image_spec(self) -> images.ImageSpec | None:
        """The preprocessing that a timm encoder expects, or None for any other encoder."""
        if not self.encoder.startswith("timm:"):
            return None
        return pretrained.get_image_spec(self.encoder, self.size)

    def extract_config(self, config_type: type[T]) -> T:
        """Return a `config_type` dataclass with the values of the fields that both have."""
        names = [setting.name for setting in fields(config_type)]  # type: ignore[arg-type]
        return config_type(**{name: getattr(self, name) for name in names if hasattr(self, name)})
