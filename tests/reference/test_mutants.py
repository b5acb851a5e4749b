"""Mutation tests: each of these faults, in cda.py or in a method, makes a test fail."""

import inspect
import sys
import types

import hypothesis
import pytest
import test_ablations
import test_updates
from support import REPOSITORY

import cda
from harness import registry

STEP = "test_each_step_matches_reference_update"
MUTANTS = {
    "reversal's sign flipped": ("e, -strength", "e, strength", STEP),
    "penalty dropped": (
        "l_p + self.config.penalty * l_gp",
        "l_p",
        "test_gradient_penalty_moves_gradient_norms_towards_one",
    ),
    "penalty taken on the mean": (
        "terms.sum()",
        "terms.mean()",
        "test_discrepancy_gradient_matches_per_sample_finite_differences",
    ),
    "queue last in, first out": (
        "torch.cat([self.e, e])",
        "torch.cat([self.e[: -len(e) or None] if self.length == self.size else self.e, e])",
        "test_queue_is_fifo_and_returns_only_pushed_detached_rows",
    ),
    "adapters swapped in Pull": (
        "compute_pull_loss(a_1, self.queue1,",
        "compute_pull_loss(a_1, self.queue2,",
        STEP,
    ),
    "adapters swapped in Shrinkage": (
        "(a_1, r_s1, r_s2) + compute_shrink_loss(a_2,",
        "(a_2, r_s1, r_s2) + compute_shrink_loss(a_1,",
        STEP,
    ),
    "idle classifiers moved by momentum": (
        "set_to_none=True",
        "set_to_none=False",
        "test_each_step_changes_only_specified_modules",
    ),
}


def load_module(name, source, monkeypatch):
    module = types.ModuleType(name)
    module.__package__ = name.rpartition(".")[0]
    monkeypatch.setitem(sys.modules, name, module)
    exec(compile(source, f"<{name}>", "exec"), vars(module))
    return module


@pytest.mark.parametrize("mutant", MUTANTS)
def test_cda_mutant_is_detected(mutant, monkeypatch):
    original, replacement, catcher = MUTANTS[mutant]
    source, tests = ((REPOSITORY / name).read_text("utf-8") for name in ("cda.py", "test_cda.py"))
    assert source.count(original) == 1
    load_module("cda", source.replace(original, replacement), monkeypatch)
    hypothesis.settings.register_profile(
        "first failure", phases=[hypothesis.Phase.generate], report_multiple_bugs=False
    )
    hypothesis.settings.load_profile("first failure")
    try:
        test = getattr(load_module("mutant_tests", tests, monkeypatch), catcher)
    finally:
        hypothesis.settings.load_profile("seeded")
    with pytest.raises(AssertionError):
        test(*["cpu"] * catcher.startswith("test_each_step"))


LOSS_TERMS = [  # a method, the source text before a loss term, and that term
    ("source-only", "descend(", "l_ce"),
    ("oracle", "l_ce + ", "l_t"),
    ("cida", "l_ce / 2 - ", "self.loss_weight * l_d"),
    (
        "cida",
        "self.descend(",
        "compute_index_loss(self.discriminator(e.detach())[:, 0], u, n1 + n2)",
    ),
    ("bcdm", "loss - ", "self.loss_weight * g"),
    ("bcdm", "descend(", "self.loss_weight * g"),
    ("bcdm", "l_ce + ", "BALANCE_WEIGHT * r"),
    ("bcdm", "g + ", "BALANCE_WEIGHT * r"),
    ("atdoc", "+ ", "self.pseudo_label_weight * l_t"),
    ("mcc", "+ ", "self.loss_weight * l_mcc"),
    ("stablenet", "loss = ", "self.loss_weight"),
    ("stablenet", "loss + ", "v.softmax(0).square().sum()"),
    ("v1", "l_p + ", "compute_discriminator_loss"),
    ("v1", "l_gp + ", "cda.compute_continuity_loss"),
    ("v1", "return ", "compute_discriminator_loss"),
    ("v2", "descend(", "self.pending_losses.pop()"),
    ("v2", "+ ", "self.pending_losses.pop()"),
    ("v2", "reverse(e, ", "self.pull_coefficient"),
]
MODULE_BY_METHOD = {
    "v1": "ablations",
    "v2": "ablations",
    "oracle": "controls",
    "source-only": "controls",
}


@pytest.mark.parametrize("factor", [-1, 0])
@pytest.mark.parametrize(("method", "prefix", "term"), LOSS_TERMS)
def test_negated_or_dropped_loss_is_detected(method, prefix, term, factor, monkeypatch):
    stem = MODULE_BY_METHOD.get(method, method)
    source = (REPOSITORY / "methods" / f"{stem}.py").read_text("utf-8")
    if method == "source-only":  # its class is in cda.py
        source = f"from cda import *\n{inspect.getsource(cda.SourceOnly)}\nMethod = SourceOnly"
    assert source.count(prefix + term) == 1
    mutated = source.replace(prefix + term, f"{prefix}{factor} * {term}")
    module = load_module(f"methods.{stem}", mutated, monkeypatch)
    monkeypatch.setitem(
        registry.discover_methods(), method, vars(module).get("Method") or module.METHODS[method]
    )
    with pytest.raises(AssertionError):
        if method == "v1":
            test_ablations.test_v1_uses_three_binary_discriminators()
        elif method == "v2":
            test_ablations.test_v2_to_v4_step_once_with_unfixed_sources("v2", {0, 1})
        else:
            test_updates.test_update_matches_reference(method)
