"""Read tables, build datasets from them, encode them for prediction, and write them back."""

from .column import make_key, normalize_text
from .table import Table, convert_frame, convert_to_pandas

__all__ = ["Table", "convert_frame", "convert_to_pandas", "make_key", "normalize_text"]
