"""Building the model that the settings describe."""

from typing import Any

from torch import nn

import cda

from ..settings import Settings


class MLP(nn.Sequential):
    """The encoder of vectors: (N, input_count) -> (N, 128)."""

    scaled = True  # the reader has scaled its inputs, so `cda.fit` skips that check

    def __init__(self, input_count: int) -> None:
        super().__init__()
        for in_features, out_features in (input_count, 256), (256, 128):
            linear = nn.Linear(in_features, out_features, bias=False)
            self.extend([linear, nn.BatchNorm1d(out_features), nn.ReLU(inplace=True)])


def build_model(
    settings: Settings,
    input_spec: Any,
    preprocessor: Any,
    class_count: int,
    weights: str | None = "",
) -> cda.Model:
    """Return an MLP model if there is a preprocessor, and otherwise a model of images.

    `input_spec` and `preprocessor` are those of a `Task`; `weights` is passed to `Backbone`.
    """
    if preprocessor:
        return cda.Model(MLP(preprocessor.output_count), 128, class_count)
    if settings.is_pretrained:
        from ..images.backbones import Backbone

        backbone = Backbone(settings.encoder, settings.size, settings.frozen, weights)
        return cda.Model(backbone, backbone.feature_count, class_count, hidden=512)
    encoder = cda.Encoder(input_spec.channels, input_spec.size, standardize=settings.standardize)
    return cda.Model(encoder, 128, class_count)
