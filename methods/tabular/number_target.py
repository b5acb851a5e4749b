"""How numbers are learned: the candidates, and their weights before any late label.

Shapes: N counts rows and D columns.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from .layout import Layout
from .number_predictor import NumberPredictor
from .predictor import Predictor
from .regression import Regressor, add_boosted_trees, add_extra_trees, fit_ridge
from .rows import Rows


@dataclass(frozen=True)
class NumberTarget:
    """Labels are float64 in the target's own unit, and NaN marks an unlabelled row."""

    def find_labelled(self, y: Tensor) -> Tensor:
        return ~y.isnan()

    def list_strata(self, y: Tensor) -> Tensor:
        """Return the groups (N,) that a sample of the labels must cover, or -1 if unlabelled."""
        return (torch.arange(len(y)) % 2).where(self.find_labelled(y), -1)

    def fit_candidates(self, layout: Layout, held_out: Rows | None) -> tuple[Predictor, str]:
        """Return a predictor with the source's candidates, and the decision on their weights."""
        source, seed = layout.rows.select(layout.is_fitted), layout.seed
        scale = source.y.std(correction=0)
        predictor = NumberPredictor(
            {
                **vars(layout.grid),
                "target_offset": source.y.mean(),
                "target_scale": scale.where(scale > 0, 1),
                "candidate_weights": torch.tensor([0.5, 0, 0.5]),
            }
        )
        x, y, weights = (
            source.x,
            predictor.encode_labels(source.y)[:, 0],
            source.normalize_weights(),
        )
        linear = fit_ridge(x, y, weights)
        extra_trees, importances = add_extra_trees(linear, x, y, weights, seed)
        teacher = add_boosted_trees(linear, x, y, weights, seed)
        predictor.register_buffer("importances", importances)
        predictor.candidates.update(
            {"teacher": teacher, "linear": linear, "extra_trees": extra_trees}
        )
        return predictor, "Chose the supervised model."

    def fit_teacher(
        self, predictor: Predictor, rows: Rows, weights: Tensor, seed: int
    ) -> Regressor:
        y = predictor.encode_labels(rows.y, 1)[:, 0]
        return add_boosted_trees(fit_ridge(rows.x, y, weights), rows.x, y, weights, seed)
