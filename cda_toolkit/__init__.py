"""The toolkit for drifting tables. `estimator` is its core, and `cli` a command line over it.

    file or DataFrame -> Table -> Dataset -> learner -> TableModel -> predict, evaluate, export, ...

docs/code.md describes the modules.
"""

import os

# Use huge pages for large tensors on Linux. torch reads this when it allocates its first tensor.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
