"""Building the model that the settings describe."""

from dataclasses import dataclass
from typing import Any

from torch import nn

import cda

from .. import data, images
from .backbones import Backbone
from .pretrained import RESNET50


class MLP(nn.Sequential):
    """The encoder of vectors: (N, input_count) -> (N, 128)."""

    scaled = True  # the reader has scaled its inputs, so `cda.fit` skips that check

    def __init__(self, input_count: int) -> None:
        super().__init__()
        for in_features, out_features in (input_count, 256), (256, 128):
            linear = nn.Linear(in_features, out_features, bias=False)
            self.extend([linear, nn.BatchNorm1d(out_features), nn.ReLU(inplace=True)])


@dataclass(frozen=True)
class ModelConfig:
    """Each field is the setting of the same name."""

    encoder: str
    standardize: bool
    size: int
    frozen: int
    finetune: bool

    @property
    def is_pretrained(self) -> bool:
        return self.encoder not in ("auto", "cnn")

    @property
    def trains_backbone(self) -> bool:
        return self.encoder == RESNET50 or self.finetune

    def check_encoder(self, task: data.Task) -> None:
        if not isinstance(task.input_spec, images.ImageSpec) and self.encoder != "auto":
            raise ValueError(f"--encoder {self.encoder} needs a column of image paths")

    def build_backbone(self, weights: str | None = "") -> Backbone:
        return Backbone(self.encoder, self.size, self.frozen, weights)

    def build_model(
        self, input_spec: Any, preprocessor: Any, class_count: int, weights: str | None = ""
    ) -> cda.Model:
        """Return an MLP model if there is a preprocessor, and otherwise a model of images.

        `input_spec` and `preprocessor` are those of a `Task`; `weights` is passed to `Backbone`.
        """
        if preprocessor:
            return cda.Model(MLP(preprocessor.output_count), 128, class_count)
        if self.is_pretrained:
            backbone = self.build_backbone(weights)
            return cda.Model(backbone, backbone.feature_count, class_count, hidden=512)
        encoder = cda.Encoder(
            input_spec.channels, input_spec.size, features=128, standardize=self.standardize
        )
        return cda.Model(encoder, 128, class_count)
