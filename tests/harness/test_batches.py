"""Training in memory: the batches, what a method can learn from, and the scores."""

import signal
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from readers.domains import UNKNOWN
from support import needs_cuda, write_smallnorb
from torch.testing import assert_close

import cda
import data
from harness import registry
from harness.settings import resolve_settings
from harness.training import batches, loop, scoring
from methods import BaseMethod

DOMAIN_SIZES = st.lists(st.integers(1, 9), min_size=1, max_size=3)


def make_indexed_domains(sizes):
    """Return domains in which every pixel of image i is i, as is its label."""
    labels_by_domain = torch.arange(sum(sizes)).split(sizes)
    return [
        data.Domain(str(index), 10.0 * index, y.byte().view(-1, 1, 1, 1).expand(-1, 1, 4, 4), y)
        for index, y in enumerate(labels_by_domain)
    ]


def take_batches(count, domains, batch_size, start_step=0, field_names=("x", "y"), device="cpu"):
    iterator = batches.iterate_batches(
        domains, field_names, batch_size, 0.1, "key", start_step, torch.device(device)
    )
    return list(islice(iterator, count))


@given(DOMAIN_SIZES, st.integers(1, 30))
def test_epoch_contains_each_sample_once_at_any_batch_size(sizes, batch_size):
    sample_count = sum(sizes)
    domains = make_indexed_domains(sizes)
    y = torch.cat([batch["y"] for batch in take_batches(sample_count, domains, batch_size)])
    epochs = y.view(batch_size, sample_count)
    assert epochs.sort().values.tolist() == [list(range(sample_count))] * batch_size


def test_epochs_have_different_orders():
    epochs = take_batches(5, make_indexed_domains([20]), 20)
    assert len({tuple(batch["y"].tolist()) for batch in epochs}) == 5


@given(DOMAIN_SIZES, st.integers(1, 30), st.integers(0, 9))
def test_iterate_batches_starts_at_any_step(sizes, batch_size, start_step):
    generator = torch.Generator().manual_seed(0)
    domains = [
        replace(domain, inputs=torch.randint(256, domain.inputs.shape, generator=generator).byte())
        for domain in make_indexed_domains(sizes)
    ]
    expected = take_batches(start_step + 2, domains, batch_size)[start_step:]
    assert_close(take_batches(2, domains, batch_size, start_step), expected, atol=0, rtol=0)


def test_batch_fields_match_their_images():
    field_names = "x", "y", "id", "domain", "attribute"
    [batch] = take_batches(1, make_indexed_domains([2, 3]), 5, field_names=field_names)
    assert (255 * batch["x"]).mean((1, 2, 3)).round().tolist() == batch["id"].tolist()
    assert batch["y"].tolist() == batch["id"].tolist()
    assert batch["domain"].tolist() == (batch["id"] >= 2).tolist()
    assert batch["attribute"].tolist() == (10 * batch["domain"]).tolist()


@given(st.integers(0, 1000), st.floats(0, 0.5), st.integers(2, 9))
def test_shift_and_zoom_matches_bilinear_grid_sample_without_rotation(seed, max_amount, side):
    torch.manual_seed(seed)
    x = torch.rand(2, 3, side, side)
    amounts = max_amount * (2 * torch.rand(2, 3) - 1)
    theta = torch.tensor([[[1 + z, 0, 2 * dx], [0, 1 + z, 2 * dy]] for dy, dx, z in amounts])
    grid = F.affine_grid(theta, x.shape, align_corners=False)
    expected = F.grid_sample(x, grid, padding_mode="border", align_corners=False)
    assert_close(batches.shift_and_zoom(x, amounts), expected)


@pytest.fixture
def task():
    write_smallnorb(Path("files"))
    return data.load_task(data.DataConfig("smallnorb", data_dir="files"))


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


@pytest.mark.parametrize("method", registry.discover_methods())
def test_weights_depend_only_on_visible_probe_fields(task, method):
    def train_and_fingerprint(**changes):
        trainer = loop.train_model(make_settings(method), replace(task, **changes))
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


def test_train_model_writes_no_file_and_installs_no_signal_handler(task, capsys):
    def get_handlers():
        return signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)

    paths = set(Path().rglob("*"))
    expected = get_handlers()
    handlers_by_step = []
    loop.train_model(make_settings("cda"), task, lambda *_: handlers_by_step.append(get_handlers()))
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


def test_accuracy_is_averaged_over_target_domains_and_not_samples(task, monkeypatch):
    def predict_class_0(model, domain):
        return torch.eye(5)[[0] * len(domain.inputs)]

    monkeypatch.setattr(scoring, "predict_outputs", predict_class_0)
    labels = {"30": [0, 1], "35": [1], "40": [0, 0, 0, 0], "45": [0, UNKNOWN, 2, 3]}
    test_domains = [
        data.Domain(name, float(name), torch.zeros(len(y)), torch.tensor(y))
        for name, y in labels.items()
    ]
    task = replace(task, test_domains=test_domains, target_names=["30", "40", "45"])
    scores = scoring.score_model(None, task)
    assert scores["accuracy"] == pytest.approx((50 + 100 + 25) / 3)
    assert scores["worst"] == 25


@needs_cuda
def test_gpu_and_cpu_batches_match(task):
    on_gpu = take_batches(9, task.sources, 8, device="cuda")
    assert_close(on_gpu, take_batches(9, task.sources, 8), check_device=False)
