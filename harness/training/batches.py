"""The batches of data.py, for any number of sources, any method's fields, and inputs on disk."""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor

import cda

from .. import data, methods
from ..task import Selection, split_sources

T = TypeVar("T")


def create_batch_iterators(
    sources: list[data.Domain],
    probes: list[data.Domain],
    trainer: methods.BaseMethod,
    augment: float,
    seed: int,
) -> list[Iterator[cda.Batch]]:
    """Return endless batches of S1, of S2 and of the probes, starting at `trainer.step`.

    The sources' batches are the same for every method. `augment` is the maximum shift and zoom.
    """
    start_step, device = trainer.step, trainer.device

    def iterate_batches(
        domains: list[data.Domain], field_names: tuple[str, ...], size: int, key: str
    ) -> Iterator[cda.Batch]:
        x = concatenate_inputs([domain.inputs for domain in domains], device)
        samples = {"x": x} | {
            name: build_field(name, domains).to(x.device if isinstance(x, Tensor) else "cpu")
            for name in field_names
            if name != "x"
        }
        batches = data.sample_batches(samples, size, key, start_step)
        if not isinstance(x, Tensor):
            batches = prefetch_items(batches)
        for step, batch in enumerate(batches, start_step):
            inputs = data.convert_to_float(batch["x"].to(device))
            if inputs.ndim == 4 and not trainer.augments:
                inputs = data.augment_batch(inputs, augment, key, step)
            yield batch | {"x": inputs}

    source1, source2 = split_sources(sources)
    size = trainer.config.batch_size
    return [
        iterate_batches(source1, ("x", "y"), size, f"{seed}/0"),
        iterate_batches(source2, ("x", "y"), size, f"{seed}/1"),
        iterate_batches(probes, trainer.probe_fields, 2 * size, f"{seed}/2"),  # may never start
    ]


def concatenate_inputs(parts: Sequence[Any], device: torch.device) -> data.Indexable:
    """Join the inputs of several domains. Tensors move to `device`; lazy inputs stay lazy."""
    if isinstance(parts[0], Selection):  # all of a task's select from the same inputs
        return Selection(parts[0].inputs, torch.cat([part.rows for part in parts]))
    return torch.cat(list(parts)).to(device)


def prefetch_items(items: Iterator[T]) -> Iterator[T]:
    """Yield from an endless iterator, computing the next item in a background thread."""
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(items.__next__)
        while True:
            item = future.result()
            future = executor.submit(items.__next__)
            yield item


def build_field(name: str, domains: Sequence[data.Domain]) -> Tensor:
    """Return the field `name` for each sample of the concatenated `domains`.   -> (N,)

    "y" is the label, "domain" the index of the domain, "id" the index of the sample, and
    "attribute" the domain's attribute value.
    """
    counts = torch.tensor([len(domain.inputs) for domain in domains])
    if name == "domain":
        return torch.repeat_interleave(counts)
    if name == "id":
        return torch.arange(int(counts.sum()))
    if name == "attribute":
        return torch.tensor([domain.attribute for domain in domains]).repeat_interleave(counts)
    labels = [domain.labels for domain in domains if domain.labels is not None]
    if len(labels) < len(domains):
        raise ValueError("this method needs the probes' labels, and these probes have none")
    return torch.cat(labels)


def augment_images(x: Tensor, max_amount: float) -> Tensor:
    """Apply `data.shift_and_zoom` with amounts from the global random generator."""
    return data.shift_and_zoom(x, x.new_empty(len(x), 3).uniform_(-max_amount, max_amount))
