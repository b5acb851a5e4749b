"""The method registry: discovers the trainer classes, reads their hooks, and constructs one."""

import inspect
import math
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from statistics import fmean
from typing import Annotated, Any, NamedTuple, get_args, get_origin

import torch
from torch import Tensor

import cda

from . import data, methods
from .task import split_sources

PAPER_METHOD = "cda"
BASELINE = "source-only"
# `build_trainer` passes these to a constructor that has a parameter of the same name.
INJECTED_PARAMETERS = "attributes", "places", "probe_domains", "probe_images"
HOOK_NAMES = [name for name in vars(methods.BaseMethod) if not name.startswith("_")]
HOOK_NAMES += "probe_fields", "mixes_probes"  # of `cda.Trainer`


class MethodOption(NamedTuple):
    """A constructor parameter with a default, which becomes a command-line flag."""

    value_type: type
    default: Any
    help_text: str = "an option of the method"
    low: float = 0
    high: float = math.inf


@cache
def discover_methods() -> dict[str, type[cda.Trainer]]:
    """Map each `--method` value to its class: `Method` or `METHODS` of each file in methods/."""
    trainer_types: dict[str, type[cda.Trainer]] = {PAPER_METHOD: methods.PaperMethod}
    for module_info in pkgutil.iter_modules(methods.__path__):
        if module_info.name == "tabular":  # it has no method, and imports the learner
            continue
        module = import_module(f"{methods.__name__}.{module_info.name}")
        if hasattr(module, "Method"):
            trainer_types[module_info.name.replace("_", "-")] = module.Method
        trainer_types |= getattr(module, "METHODS", {})
    return trainer_types


def get_trainer_type(method: str) -> type[methods.BaseMethod]:
    if method == PAPER_METHOD:  # its run imports no other method
        return methods.PaperMethod
    trainer_types: dict[str, type] = {**discover_methods()}
    if method not in trainer_types:
        raise ValueError(f"there is no method {method}; choose from {', '.join(trainer_types)}")
    return add_hooks(trainer_types[method])


@cache
def add_hooks(trainer_type: type) -> type[methods.BaseMethod]:
    """Return `trainer_type`, or a subclass with the default of each hook that it lacks."""
    if issubclass(trainer_type, methods.BaseMethod):
        return trainer_type
    base = (
        methods.BaselineMethod if issubclass(trainer_type, cda.SourceOnly) else methods.BaseMethod
    )
    bases = (base,) if issubclass(base, trainer_type) else (trainer_type, base)
    return type(trainer_type.__name__, bases, {"__module__": trainer_type.__module__})


def check_hook_names(method: str) -> None:
    """Reject a class attribute that is a near miss of a hook, which would have no effect."""
    trainer_type = get_trainer_type(method)
    bases = [base for base in trainer_type.__mro__ if base not in methods.PaperMethod.__mro__]
    defined_names = {name for base in bases for name in vars(base) if not name.startswith("_")}
    for name in defined_names - set(dir(methods.PaperMethod)):
        for hook in get_close_matches(name, HOOK_NAMES, n=1, cutoff=0.88):
            if hook not in defined_names:
                raise ValueError(f"method {method} defines {name}; did you mean the hook {hook}?")


def is_replayable(method: str) -> bool:
    """Return whether the method's own file declares `replayable`.

    The hook is not inherited from another file: a subclass may read `step` in Python, and a CUDA
    graph would freeze that value.
    """
    trainer_type = get_trainer_type(method)
    for base in trainer_type.__mro__:
        if base.__module__ == trainer_type.__module__ and "replayable" in vars(base):
            return vars(base)["replayable"]
    return False


def get_defaults(method: str, dataset: str) -> dict[str, Any]:
    """Return the defaults of the method's options, and its changes to the shared settings."""
    trainer_type = get_trainer_type(method)
    defaults = {name: option.default for name, option in get_options(method).items()}
    # Every method gets the same total weight decay in one update.
    defaults["weight_decay"] = 2 * cda.Config.weight_decay / trainer_type.descents
    return {**defaults, **trainer_type.defaults, **trainer_type.tuned.get(dataset, {})}


def get_constructor_parameters(method: str) -> list[inspect.Parameter]:
    """Return the constructor's parameters after `model` and `config`."""
    signature = inspect.signature(get_trainer_type(method), eval_str=True)
    return list(signature.parameters.values())[2:]


def get_options(method: str) -> dict[str, MethodOption]:
    """Return the method's options by name. `Annotated` gives the help text and the range."""
    options = {}
    for parameter in get_constructor_parameters(method):
        if parameter.default is parameter.empty or parameter.name in INJECTED_PARAMETERS:
            continue
        is_annotated = get_origin(parameter.annotation) is Annotated
        value_type, *metadata = (
            get_args(parameter.annotation) if is_annotated else [parameter.annotation]
        )
        if value_type not in (bool, int, float, str):
            value_type = type(parameter.default)
        options[parameter.name] = MethodOption(value_type, parameter.default, *metadata)
    return options


def list_methods_with_option(name: str) -> list[str]:
    return [method for method in discover_methods() if name in get_options(method)]


def build_trainer(
    method: str,
    model: cda.Model,
    config: cda.Config,
    method_options: Mapping[str, Any],
    sources: Sequence[data.Domain],
    probes: Sequence[data.Domain],
    is_ordered: bool = False,
    augment: Callable[[Tensor], Tensor] = torch.clone,
) -> methods.BaseMethod:
    """Construct a trainer, passing only the arguments that its constructor names.

    Args:
        method_options: the values of `get_options(method)`.
        is_ordered: whether the user supplied the attribute values, so that `places` may have them.
        augment: the image augmentation, for a method whose `augments` hook is true.
    """
    check_hook_names(method)
    parameter_names = [parameter.name for parameter in get_constructor_parameters(method)]
    if "attributes" in parameter_names:
        for domain in *sources, *probes:
            if domain.attribute is None:
                raise ValueError(
                    f"{method} needs domains that are named by their attribute value; "
                    f"got {domain.name}"
                )
    groups = [*split_sources(sources), *([probe] for probe in probes)]
    attribute_values = [fmean(domain.attribute or 0 for domain in group) for group in groups]
    available = {
        "attributes": attribute_values,
        "places": attribute_values if is_ordered else None,
        "probe_domains": len(probes),
        "probe_images": sum(len(domain.inputs) for domain in probes),
        **method_options,
    }
    arguments = {name: available[name] for name in parameter_names if name in available}
    trainer = get_trainer_type(method)(model, config, **arguments)
    if trainer.augment is methods.BaseMethod.augment:  # a method may define its own
        trainer.augment = augment
    return trainer
