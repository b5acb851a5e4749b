"""The other model of a paired comparison: a `TableModel`, or any fitted estimator."""

from collections.abc import Callable
from typing import Any

from .evaluation.comparison import Decisions
from .evaluation.targets import Target
from .model import TableModel

# It takes our model's target, and the samples as `TableModel.read_inputs` takes them.
Comparator = Callable[[Target, Any], Decisions]


def wrap_model(model: TableModel, name: str, own_source: Any = None) -> Comparator:
    """Return `model` as a comparator. It reads any `own_source` in place of the given one."""

    def decide(target: Target, source: Any) -> Decisions:
        if model.target.name != target.name:
            raise ValueError(
                f"{name} predicts {model.target.name}, and this model predicts {target.name}"
            )
        source = source if own_source is None else own_source
        inputs = model.read_inputs(source, allows_blank_columns=True)
        predictions = model.target.decode(model.compute_outputs(inputs))
        return model.describe_decisions(name, target.encode(predictions), inputs)

    return decide


def wrap_estimator(estimator: Any, X: Any) -> Comparator:
    """Return a scikit-learn estimator as a comparator on the rows `X`."""
    name = type(estimator).__name__
    if not hasattr(estimator, "predict"):
        raise ValueError(f"against must be a fitted estimator with a predict method; got a {name}")
    # It may have been fitted without the attribute. LightGBM replaces the spaces in a name.
    columns = {str(column).replace(" ", "_"): column for column in getattr(X, "columns", [])}
    keys = [column.replace(" ", "_") for column in getattr(estimator, "feature_names_in_", [])]
    if keys and columns.keys() >= set(keys):
        X = X[[columns[key] for key in keys]]
    return lambda target, _: Decisions(name, target.encode(estimator.predict(X)))
