"""Converting scikit-learn's `X` and `y` to a table, and class names back to the labels of `y`."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.utils import check_array, column_or_1d

from . import table
from .table.binning import ROW_NUMBER
from .table.encoding import encode_categories

LABEL_NAME = "y"  # of the label column, if `y` has no name


def convert_features(X: Any, index_name: object = None) -> tuple[pd.DataFrame, bool]:
    """Return `X` as a DataFrame with string names and no index, and whether `X` names its columns.

    The labels 0 to n - 1 are positions, and become x0, x1... If `index_name` names a level of the
    index and no column, that level becomes the last column.
    """
    X = table.convert_to_pandas(X)
    if not isinstance(X, pd.DataFrame):
        dtype = object if isinstance(X, list) else None  # NumPy would turn mixed rows into text
        array = check_array(X, dtype=dtype, ensure_all_finite=False, input_name="X")
        X = pd.DataFrame(array, copy=False)
    frame = X.reset_index(drop=True)
    has_names = set(X.columns) != set(range(X.shape[1]))
    if has_names:
        frame.columns = [str(name) for name in X.columns]
    else:
        frame = frame.sort_index(axis=1).add_prefix("x")
    if isinstance(index_name, str) and index_name in X.index.names and index_name not in frame:
        frame[index_name] = X.index.get_level_values(index_name)
    return frame, has_names


def convert_labels(y: Any, row_count: int) -> pd.Series:
    """Return `y` as a Series with no index."""
    if y is None:
        raise ValueError("the estimator requires y to be passed, but the target y is None")
    if isinstance(y, pa.Array | pa.ChunkedArray):
        y = y.to_pandas(integer_object_nulls=True)
    elif hasattr(y, "to_arrow") and len(y.shape) == 1:  # Polars
        y = y.to_arrow().to_pandas(integer_object_nulls=True).rename(y.name)
    elif isinstance(y, list | tuple | np.ma.MaskedArray) and np.ndim(y) == 1:
        values = y.tolist() if isinstance(y, np.ma.MaskedArray) else y
        y = pd.Series(values, dtype=object)  # NumPy would turn NaN among strings into "nan"
    elif isinstance(y, pd.api.extensions.ExtensionArray):
        y = pd.Series(y)
    elif not isinstance(y, pd.Series):
        array = column_or_1d(y, warn=True)
        y = pd.Series(array, dtype=object if array.dtype.kind == "U" else None)
    if len(y) != row_count:
        raise ValueError(f"X has {row_count:,} rows and y has {len(y):,}; expected one label each")
    return y.reset_index(drop=True)


def convert_weights(sample_weight: Any, labels: pd.Series) -> np.ndarray:
    """Return each row's weight (N,). An unlabelled row has the weight 1, whatever is given."""
    weights = np.asarray(sample_weight, float)
    if weights.shape not in ((), labels.shape):
        raise ValueError(
            f"sample_weight has the shape {weights.shape}; expected one weight for each of the "
            f"{len(labels):,} rows"
        )
    weights = np.where(labels.notna(), weights, 1)
    if len(invalid_rows := np.flatnonzero(~np.isfinite(weights) | (weights < 0))):
        raise ValueError(
            f"sample_weight is {weights[invalid_rows[0]]} at the index {invalid_rows[0]}; expected "
            "a finite weight that is not negative"
        )
    if labels.notna().any() and not weights[labels.notna()].any():
        raise ValueError("sample_weight is zero in every labelled row; expected a positive weight")
    return weights


def resolve_attribute(frame: pd.DataFrame, attribute: str | int | None) -> tuple[pd.DataFrame, str]:
    """Return `frame` and the name of its column `attribute`. None adds a column of row numbers."""
    if attribute is not None:
        return frame, get_column_name(attribute, list(frame.columns))
    name = find_unused_name(ROW_NUMBER, frame)
    return frame.assign(**{name: np.arange(len(frame))}), name


def find_unused_name(name: str, frame: pd.DataFrame) -> str:
    keys = set(map(table.make_key, frame.columns))
    while table.make_key(name) in keys:
        name += "_"
    return name


def build_table(frame: pd.DataFrame, labels: pd.Series) -> tuple[str, table.Table]:
    """Return the name of the label column, and the table of `frame` and `labels`.

    If `frame` has the column that `labels` was taken from, it is replaced, and so is no feature.
    """
    name = labels.name if isinstance(labels.name, str) and labels.name else LABEL_NAME
    is_labelled = labels.notna()
    is_same_column = (
        name == labels.name
        and list(frame.columns).count(name) == 1
        and frame[name][is_labelled].astype(object).equals(labels[is_labelled].astype(object))
    )
    if not is_same_column:
        name = find_unused_name(name, frame)
    return name, table.convert_frame(frame.assign(**{name: labels}))


def get_column_name(column: str | int, column_names: Sequence[str]) -> str:
    """Return the name of `column`. An integer is an index or, beyond the last index, a name."""
    if isinstance(column, Integral) and -len(column_names) <= int(column) < len(column_names):
        return column_names[int(column)]
    if isinstance(column, Integral) and str(column) not in column_names:
        raise ValueError(f"X has no column index {column}; it has {len(column_names)} columns")
    return str(column)


def get_column_names(columns: Any, column_names: Sequence[str]) -> list[str] | None:
    """Return the names of one column or several, each given by its name or its index."""
    if columns is None:
        return None
    columns = [columns] if np.isscalar(columns) else columns
    return [get_column_name(column, column_names) for column in columns]


def describe_labels(labels: pd.Series, classes: Sequence[str]) -> dict[str, Any] | None:
    """Return the most frequent label of each of `classes`, in a form that a checkpoint can hold."""
    if not classes:  # the target is a number
        return None
    counts = labels.value_counts()
    distinct = pd.Series(counts.index[counts > 0].to_numpy())
    column = table.convert_frame(distinct.to_frame(LABEL_NAME)).get_column(LABEL_NAME, set())
    class_indices = encode_categories(column, list(classes)).tolist()
    values = distinct[[class_indices.index(index) for index in range(len(classes))]]
    array = values.infer_objects().to_numpy()
    if array.dtype.kind in "mM":
        return {"values": array.astype(np.int64).tolist(), "dtype": str(array.dtype)}
    items = [item.item() if isinstance(item, np.generic) else item for item in array.tolist()]
    for item in items:
        if type(item) not in (bool, int, float, str):
            raise ValueError(
                f"y has the label {item!r}; expected text, numbers, booleans or datetime64"
            )
    return {"values": items, "dtype": str(array.dtype)}
