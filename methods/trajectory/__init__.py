"""Trajectory, which is this project's method and not the paper's: estimate the domain curve.

The paper models the domains as points on a curve, and aligns their features. This method estimates
that curve without labels, and uses it to generate labelled data over the attribute's whole range:

    images    the sources are augmented by a fitted warp and photometric transform (`curve`);
    vectors   a supervised teacher (`ensemble`) or gradual self-training (`pseudo_labels`) labels
              the probes. A run on whole tables fits the toolkit's learner in its place.

A transform or self-training is used only if it passes a label-free test. Besides its input, a probe
sample needs only the index of its domain:

    trainer = Method(model, Config(), probe_domains=3)
    fit(trainer, (x_s1, y_s1), (x_s2, y_s2), (x_t, domain))  # domain: (N,), of 0, 1 and 2

Shapes: N counts samples and D domains; images are (N, C, H, W).
"""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cda import Batch, Config, Losses, Model

from .. import BaselineMethod, LossWeight
from .curve import Curve, orient_positions, project_on_principal_axis


class Method(BaselineMethod):
    """Collects the first batches, estimates the curve from them, and then trains along it.

    `own_loss` weights the pseudo-label loss L_t, on vectors. `places` holds the attribute values of
    S1, S2 and each of the `probe_domains` probes, or is None if they are unknown.
    """

    descents = 2  # CDA's default weight decay, which the constructor doubles
    replayable = True
    probe_fields = ("x", "domain")  # type: ignore[assignment]
    mixes_probes = True
    drift: Tensor  # (D,): each domain's mean input, projected on the means' first principal axis

    def __init__(
        self,
        model: Model,
        config: Config,
        probe_domains: int,
        own_loss: LossWeight = 0.5,
        warps: Annotated[
            bool, "fit a warp and a photometric transform to the domains, and augment with them"
        ] = True,
        reach: Annotated[
            float, "extrapolation range beyond each end of the fitted curve, in curve lengths", 0, 2
        ] = 1.5,
        places: Sequence[float] | None = None,
    ) -> None:
        super().__init__(model, config)
        self.optimizer.param_groups[0]["weight_decay"] *= 2  # one optimizer step to CDA's two
        self.loss_weight = own_loss
        self.fits_curve = warps
        self.curve = Curve(2 + probe_domains, reach, places)
        self.register_buffer("drift", torch.zeros(2 + probe_domains))
        self.to(self.device)
        # For each collected step: all inputs, the sources' labels, and all domain indices.
        self.sample_buffer: list[tuple[Tensor, Tensor, Tensor]] = []
        self.collection_steps = self.compute_collection_end(0)
        # On vectors: rows "x", their soft labels "q", the domain "order" and the gate's "decision".
        self.pseudo_labels: dict[str, Any] = {}
        self.register_load_state_dict_pre_hook(Method.migrate_state)

    def set_pseudo_labels(self, entries: dict[str, Any]) -> None:
        """Store a copy of the dict `entries`, with its tensors on the training device."""
        self.pseudo_labels = dict(entries)
        for key in entries.keys() & {"x", "q"}:
            self.pseudo_labels[key] = entries[key].to(self.device)

    def compute_collection_end(self, start_step: int) -> int:
        """Return the step at which a sample collection that begins at `start_step` ends.

        It takes 2048 samples of each source, or a quarter of the remaining steps if that is less.
        """
        step_count = min(2048 // self.config.batch_size, (self.config.steps - start_step) // 4)
        return start_step + max(1, step_count)

    @property
    def replay_from(self) -> int:
        """The first step that can be captured: one step after collection selects the kernels."""
        return self.collection_steps + 1

    @property
    def augments(self) -> bool:
        """Whether `update` calls `augment` itself, as a warp would distort an earlier shift."""
        return self.step >= self.collection_steps and "warp" in self.curve.transforms

    def update(self, s1: Batch, s2: Batch, t: Batch) -> Losses:
        """Minimise L_ce on the sources. After collection, add the curve or the pseudo-labels."""
        if self.step < self.collection_steps:
            self.collect_samples(s1, s2, t)
            if self.step + 1 == self.collection_steps:
                self.fit_collected_samples(t["x"].is_floating_point())
        elif self.pseudo_labels:
            return self.train_on_pseudo_labels(s1, s2, len(t["x"]))
        elif s1["x"].ndim == 4 and self.curve.transforms:
            s1, s2 = self.make_augmented_views(s1, 0), self.make_augmented_views(s2, 1)
        return super().update(s1, s2, t)

    def train_on_pseudo_labels(self, s1: Batch, s2: Batch, row_count: int) -> Losses:
        """Minimise L_ce on the sources, plus L_t on `row_count` random pseudo-labelled rows."""
        row_indices = torch.randint(len(self.pseudo_labels["x"]), (row_count,), device=self.device)
        x, q = self.pseudo_labels["x"][row_indices], self.pseudo_labels["q"][row_indices]
        e = self.model.encode(torch.cat([s1["x"], s2["x"], x]))
        e_s1, e_s2, e_t = e.split([len(s1["x"]), len(s2["x"]), row_count])
        l_ce = self.cross_entropy(e_s1, s1["y"], e_s2, s2["y"])
        q = q.lerp(q.mean(1, keepdim=True), self.config.smoothing)  # a row of zeros stays zero
        l_t = 2 * F.cross_entropy(self.model.classify(e_t) / 2, q)  # L_ce sums two classifiers
        self.descend(2 * self.loss_weight * l_t + l_ce)
        return {"L_ce": l_ce.detach(), "L_t": l_t.detach()}

    def make_augmented_views(self, batch: Batch, source_index: int) -> Batch:
        """Return two views of each image of a source's `batch`, at random points of the curve."""
        x = self.curve.augment_along_curve(batch["x"].repeat_interleave(2, 0), source_index)
        if self.augments:  # only one of the two views, because a shift also distorts the warp
            x[::2] = self.augment(x[::2])
        return {"x": x, "y": batch["y"].repeat_interleave(2)}

    def collect_samples(self, s1: Batch, s2: Batch, t: Batch) -> None:
        """Append the batches to `sample_buffer` on the CPU, with large images downsampled."""
        x = torch.cat([s1["x"], s2["x"], t["x"]]).to("cpu", torch.float32)
        if x.ndim == 4 and (downsampling_factor := max(x.shape[2:]) // 32) > 1:
            x = F.avg_pool2d(x, downsampling_factor, ceil_mode=True)

        probe_indices = t["domain"]
        source_indices = torch.zeros_like(s1["y"]), torch.ones_like(s2["y"])
        domains = torch.cat([*source_indices, probe_indices + 2]).cpu()
        domain_count = len(self.drift)
        if domains.is_floating_point() or probe_indices.min() < 0 or domains.max() >= domain_count:
            raise ValueError(
                f"with probe_domains={domain_count - 2}, a probe's domain must be an integer from "
                f"0 to {domain_count - 3}; got {probe_indices.dtype} values from "
                f"{probe_indices.min().item()} to {probe_indices.max().item()}"
            )
        self.sample_buffer.append((x, torch.cat([s1["y"], s2["y"]]).cpu(), domains))

    def fit_collected_samples(self, has_float_inputs: bool) -> None:
        """Empty `sample_buffer`, and fit `drift` and the curve or pseudo-labels to its samples."""
        x, source_y, domains = map(torch.cat, zip(*self.sample_buffer, strict=True))
        self.sample_buffer = []
        is_finite = bool(x.sum(dtype=torch.double).isfinite())
        if x.ndim == 2 and has_float_inputs and is_finite:
            from ..tabular import label_rows  # a run on images never imports the learner

            values = self.curve.places.cpu() if self.curve.has_attribute_values else None
            self.set_pseudo_labels(label_rows(x, source_y, domains, values, self.model.classes))

        domain_inputs = [x[domains == d] for d in range(len(self.drift))]
        means = torch.stack([inputs.mean(0).flatten() for inputs in domain_inputs])
        positions = project_on_principal_axis((means - means[0]).nan_to_num())
        self.drift.copy_(orient_positions(positions))
        self.curve.fit(domain_inputs if self.fits_curve and x.ndim == 4 and is_finite else [])

    def order(self) -> list[int]:
        """Return the domain indices in curve order, where 0 is S1, 1 is S2, and 2 is probe 0."""
        sort_keys = list(zip(self.curve.places.tolist(), self.drift.tolist(), strict=True))
        curve_order = sorted(range(len(sort_keys)), key=sort_keys.__getitem__)
        if self.curve.has_attribute_values:
            return curve_order
        self_training_order = self.pseudo_labels.get("order", [])
        return self_training_order + [d for d in curve_order if d not in self_training_order]

    def findings(self, names: Sequence[str]) -> dict[str, Any]:
        """Return the result's "curve" and, if it was estimated, the "order" of the domains."""
        entries: dict[str, Any] = {}
        if self.pseudo_labels:
            entries["curve"] = self.pseudo_labels["decision"]
        elif self.step >= self.collection_steps:
            entries["curve"] = self.curve.transforms or "none, so it trained on the sources alone"
        if not self.curve.has_attribute_values:
            entries["order"] = [names[d] for d in self.order()]
        return entries

    def draw(self, x: Tensor, names: Sequence[str]) -> dict[str, Any]:
        """Return the figure of the fitted curve by file name. `Curve.plot` has the arguments."""
        if self.step < self.collection_steps or x.ndim != 4:
            return {}
        return {"curve.png": self.curve.plot(x, names, self.order())}

    def get_extra_state(self) -> dict[str, Any]:
        """A finished trainer's state holds none of the rows that it pseudo-labelled."""
        omitted = {"x", "q"} if self.step == self.config.steps else set()
        return super().get_extra_state() | {
            "seen": list(self.sample_buffer),
            "survey_steps": self.collection_steps,
            "lesson": {key: self.pseudo_labels[key] for key in self.pseudo_labels.keys() - omitted},
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        super().set_extra_state(state)
        self.sample_buffer = list(state["seen"])
        self.collection_steps = state["survey_steps"]
        self.set_pseudo_labels(state["lesson"])

    def migrate_state(self, state: dict[str, Any], prefix: str, *_: Any) -> None:
        """Upgrade a `state` of format 3 or earlier in place, as a `load_state_dict` pre-hook."""
        extra_state = state[f"{prefix}_extra_state"]
        pseudo_labels = extra_state.get("lesson", {})
        if "kept" in pseudo_labels:  # whether self-training was accepted
            pseudo_labels["decision"] = "a relay" if pseudo_labels["kept"] else "none"
        if f"{prefix}curve.direction" not in state:
            return
        # Of an affine curve only the estimated positions are kept. Further training fits a new one.
        obsolete = tuple(prefix + name for name in ("teacher.", "queue", "confidence", "curve."))
        removed = {key: state.pop(key) for key in list(state) if key.startswith(obsolete)}
        state |= self.curve.state_dict(prefix=f"{prefix}curve.")
        if not self.curve.has_attribute_values:
            state[f"{prefix}curve.places"] = removed[f"{prefix}curve.places"]
        collection_end = self.compute_collection_end(extra_state["step"])
        new_collection = {"seen": [], "survey_steps": collection_end, "lesson": {}}
        state[f"{prefix}_extra_state"] = extra_state | new_collection
