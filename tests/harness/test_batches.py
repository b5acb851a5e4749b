"""Training in memory: the batches, what a method can learn from, and the scores."""

import signal
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest
import torch
from support import EVERY_METHOD, make_tiny_trainer, needs_cuda, write_smallnorb
from torch.testing import assert_close

import cda
import data
from cda_toolkit import results
from cda_toolkit.dataset import UNKNOWN
from harness import datasets, registry
from harness.settings import resolve_settings
from harness.training import batches, loop
from methods import BaseMethod


def test_batch_fields_match_their_images():
    domains = [  # every pixel of image i is i, as is its label
        data.Domain(str(index), 10.0 * index, y.byte().view(-1, 1, 1, 1).expand(-1, 1, 4, 4), y)
        for index, y in enumerate(torch.arange(5).split([2, 3]))
    ]
    trainer, _ = make_tiny_trainer("cda")
    trainer.probe_fields = "x", "y", "id", "domain", "attribute"
    batch = next(batches.create_batch_iterators(domains, domains, trainer, 0.1, 0)[2])
    assert (255 * batch["x"]).mean((1, 2, 3)).round().tolist() == batch["id"].tolist()
    assert batch["y"].tolist() == batch["id"].tolist()
    assert batch["domain"].tolist() == (batch["id"] >= 2).tolist()
    assert batch["attribute"].tolist() == (10 * batch["domain"]).tolist()


@pytest.fixture
def task():
    write_smallnorb(Path("files"))
    return datasets.load_dataset(resolve_settings(dataset="smallnorb", data_dir="files"))


def make_settings(method):
    return resolve_settings(
        dataset="smallnorb", method=method, steps=3, batch_size=32, device="cpu"
    )


PERTURBATIONS = {  # of each field of a domain
    "inputs": lambda domain: (255 - domain.inputs) // 4,
    "labels": lambda domain: (domain.labels + 1) % 5,
    "attribute": lambda domain: -domain.attribute,
}
VISIBLE_PROBE_FIELDS = {  # any other method sees only the inputs
    "source-only": set(),
    "stablenet": set(),
    "cida": {"inputs", "attribute"},
    "oracle": {"inputs", "labels"},
}


@pytest.mark.parametrize("method", EVERY_METHOD)
def test_weights_depend_only_on_visible_probe_fields(task, method):
    def train_and_fingerprint(**changes):
        trainer = loop.train_network(make_settings(method), replace(task, **changes))
        return data.compute_fingerprint(*trainer.model.state_dict().values())

    original = train_and_fingerprint()
    influential_fields = set()
    for name, perturb in PERTURBATIONS.items():
        probes = [replace(domain, **{name: perturb(domain)}) for domain in task.probes]
        if train_and_fingerprint(probes=probes) != original:
            influential_fields.add(name)
    assert influential_fields == VISIBLE_PROBE_FIELDS.get(method, {"inputs"})
    assert train_and_fingerprint(test_domains=[], target_names=[]) == original


def test_methods_share_initial_weights_and_source_batches(task):
    def get_weights_and_batches(method):
        trainer = loop.create_trainer(make_settings(method), task)
        s1, s2, _ = batches.create_batch_iterators(task.sources, task.probes, trainer, 0.05, 0)
        return trainer.model.state_dict(), list(islice(s1, 3)), list(islice(s2, 3))

    expected = get_weights_and_batches("cda")
    for method in registry.discover_methods():
        assert_close(get_weights_and_batches(method), expected, atol=0, rtol=0)


def test_train_network_writes_no_file_and_installs_no_signal_handler(task, capsys):
    def get_handlers():
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    paths = set(Path().rglob("*"))
    expected = get_handlers()
    handlers_by_step = []
    loop.train_network(
        make_settings("cda"), task, lambda *_: handlers_by_step.append(get_handlers())
    )
    assert handlers_by_step == [expected] * 3 and get_handlers() == expected
    assert set(Path().rglob("*")) == paths
    assert capsys.readouterr() == ("", "")


def test_hooks_are_declared_once_and_only_those_of_fit_in_cda_py():
    in_cda_py = set(registry.HOOK_NAMES) & vars(cda.Trainer).keys()
    assert in_cda_py == {"probe_fields", "mixes_probes"}
    assert not in_cda_py & vars(BaseMethod).keys()


@pytest.mark.parametrize(
    ("name", "hook"), [("replayble", "replayable"), ("probe_field", "probe_fields")]
)
def test_misspelt_hook_is_rejected(task, monkeypatch, name, hook):
    monkeypatch.setitem(
        registry.discover_methods(), "custom", type("Custom", (cda.CDA,), {name: None})
    )
    with pytest.raises(ValueError, match=f"custom defines {name}; did you mean the hook {hook}"):
        loop.create_trainer(make_settings("custom"), task)


def test_create_trainer_keeps_augment_defined_by_method(task, monkeypatch):
    class Custom(cda.CDA):
        def augment(self, x):
            return -x

    monkeypatch.setitem(registry.discover_methods(), "custom", Custom)
    assert loop.create_trainer(make_settings("custom"), task).augment(1) == -1


def test_accuracy_is_averaged_over_target_domains_and_not_samples(task):
    model = cda.Model(torch.nn.Flatten(), 1, 5)
    model.forward = lambda x: torch.eye(5)[[0] * len(x)]
    labels = {"30": [0, 1], "35": [1], "40": [0, 0, 0, 0], "45": [0, UNKNOWN, 2, 3]}
    test_domains = [
        data.Domain(name, float(name), torch.zeros(len(y), 1, 1, 1).byte(), torch.tensor(y))
        for name, y in labels.items()
    ]
    task = replace(task, test_domains=test_domains, target_names=["30", "40", "45"])
    scores = results.score_model(model, task.to_dataset())
    assert scores["accuracy"] == pytest.approx((50 + 100 + 25) / 3)
    assert scores["worst"] == 25


@needs_cuda
def test_gpu_and_cpu_batches_match(task):
    def take_batches(device):
        trainer, _ = make_tiny_trainer("cda", device=device)
        iterators = batches.create_batch_iterators(task.sources, task.probes, trainer, 0.1, 0)
        return list(islice(zip(*iterators, strict=True), 9))

    assert_close(take_batches("cuda"), take_batches("cpu"), check_device=False)
