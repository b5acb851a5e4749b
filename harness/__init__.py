"""The command line, and all that trains a network: resuming, photos and the paper's experiments."""

from typing import TYPE_CHECKING

# In a checkout these are top-level modules. Once installed, they are inside the package `cda`.
if TYPE_CHECKING or __package__ == "harness":
    import data
    import methods
else:
    from .. import data, methods

__all__ = ["data", "methods"]
