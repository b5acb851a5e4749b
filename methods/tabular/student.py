"""The student: an MLP that generalises the pseudo-labels of self-training to new rows.

Its last input is the row's position along the attribute, from 0 to 1. Shapes: N and M count rows,
D columns and K classes.
"""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from .base import FittedModule

HIDDEN_WIDTHS = 256, 128
STEP_COUNT = 250
BATCH_SIZE = 128  # of the labelled rows, and of the pseudo-labelled rows
LEARNING_RATE = 1e-2
NOISE_STD = 0.3  # added to the inputs in training
POSITION_SCALE = 3.0
# A row with no attribute value is predicted at position 1, so some other rows train there too.
LATEST_FRACTION = 0.1


class Student(FittedModule):
    """Finite float32 inputs (N, D) -> logits (N, K). Layer i has weight_i and bias_i."""

    def forward(self, x: Tensor) -> Tensor:
        x = torch.cat([x[:, :-1], POSITION_SCALE * x[:, -1:]], 1)
        for layer in range(len(HIDDEN_WIDTHS) + 1):
            weight, bias = getattr(self, f"weight_{layer}"), getattr(self, f"bias_{layer}")
            x = F.linear(x.relu() if layer else x, weight, bias)
        return x


@torch.enable_grad()
def fit_student(
    x: Tensor, y: Tensor, weights: Tensor, target_x: Tensor, target_q: Tensor, seed: int
) -> Student:
    """Train equally on x (N, D) with classes and weights (N,), and on soft labels (M, K)."""
    generator = torch.Generator().manual_seed(seed)
    class_count = target_q.shape[1]
    state = {}
    widths = x.shape[1], *HIDDEN_WIDTHS, class_count
    for layer, (in_width, out_width) in enumerate(pairwise(widths)):
        weight = torch.randn(out_width, in_width, generator=generator) / (3 * in_width) ** 0.5
        state[f"weight_{layer}"] = weight.requires_grad_()
        state[f"bias_{layer}"] = torch.zeros(out_width, requires_grad=True)
    student = Student(state)

    optimizer = torch.optim.AdamW(state.values(), weight_decay=0.1, fused=True)
    for step in range(STEP_COUNT):
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * min(
            (step + 1) / 10, 1 - step / STEP_COUNT
        )
        rows = torch.randint(len(x), (BATCH_SIZE,), generator=generator)
        target_rows = torch.randint(len(target_x), (BATCH_SIZE,), generator=generator)
        batch = torch.cat([x[rows], target_x[target_rows]])
        batch[:, :-1] += NOISE_STD * torch.randn(len(batch), x.shape[1] - 1, generator=generator)
        batch[torch.rand(len(batch), generator=generator) < LATEST_FRACTION, -1] = 1
        q = torch.cat([F.one_hot(y[rows], class_count), target_q[target_rows]])
        optimizer.zero_grad()
        losses = F.cross_entropy(student(batch), q, label_smoothing=0.05, reduction="none")
        (losses * F.pad(weights[rows], (0, BATCH_SIZE), value=1)).mean().backward()
        optimizer.step()
    return Student(student.state_dict())
