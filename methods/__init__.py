"""Methods other than the paper's. Each subclasses `BaseMethod` and declares its own defaults.

`--method a-b` selects the class `Method` in `a_b.py`. A module with several methods maps their
names to classes in `METHODS`. docs/code.md lists the hooks that a class may override.
"""

from typing import Annotated

from .hooks import BaselineMethod, BaseMethod, PaperMethod

__all__ = ["BaseMethod", "BaselineMethod", "LossWeight", "PaperMethod"]

# The type of the constructor parameter `own_loss`, with the help text of `--own-loss`.
LossWeight = Annotated[float, "weight of the method's adaptation loss, relative to cross-entropy"]
