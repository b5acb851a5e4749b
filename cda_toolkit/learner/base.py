"""The types that every stage shares: rows in, and modules that hold only tensors out.

Shapes: N counts rows and D columns.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

State = Mapping[str, Tensor]


@dataclass(frozen=True)
class Rows:
    """N rows on the CPU."""

    x: Tensor  # (N, D), finite float32
    y: Tensor  # (N,): classes in int64, -1 if unlabelled; or numbers in float64, NaN if unlabelled
    domains: Tensor  # (N,): each row's domain index
    attribute: Tensor | None = None  # (N,) in float64; None if the domains have no known order
    is_attribute_an_input: bool = True  # False if it is only an order, which new rows will lack
    weights: Tensor | None = None  # (N,): positive in the labelled rows, and of any scale

    def select(self, rows: Tensor) -> Self:
        """Return the rows at a mask or at indices."""
        tensors = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        selected: dict[str, Any] = {name: tensor[rows] for name, tensor in tensors.items()}
        return replace(self, **selected)

    def normalize_weights(self, factors: Tensor | None = None) -> Tensor:
        """Return the weights of labelled rows, times any `factors` (N,), with a mean of 1.

        Equal weights give exactly the same result as none.
        """
        weights = torch.ones(len(self.y)) if factors is None else factors
        if self.weights is not None and len(self.weights):
            weights = weights * (self.weights / self.weights.max()).float().clamp(min=1e-12)
        return (weights / weights.mean()).float()


class FittedModule(nn.Module):
    """A module whose buffers are the top-level entries of `state`, its state dict."""

    def __init__(self, state: State) -> None:
        super().__init__()
        for name, tensor in state.items():
            if "." not in name:
                self.register_buffer(name, tensor)


def select_state(state: State, name: str) -> dict[str, Tensor]:
    """Return the state of the submodule `name`, which is empty if there is none."""
    prefix = f"{name}."
    return {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}


def shuffle_indices(count: int, seed: int) -> Tensor:
    """Return a random permutation of range(count), without using the global random state."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))


def compute_group_ranks(groups: Tensor) -> Tensor:
    """Return, for each element, how many earlier elements have the same value.   (N,) -> (N,)"""
    values, order = groups.sort(stable=True)
    return (torch.arange(len(groups)) - torch.searchsorted(values, values))[order.argsort()]
