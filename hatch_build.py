"""Packaging: `cda.py` becomes the package `cda`, with the other top-level modules inside it.

Names as common as `data` must not be installed at the top level of site-packages.
"""

import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SUBMODULES = ("data.py", "harness", "methods", "readers")

# For `pip install -e`: it executes the checkout's files, because a copy would become stale.
EDITABLE_STUB = """\
from pathlib import Path as _Path

__path__, __file__ = [{root!r}], str(_Path({root!r}, "cda.py"))
exec(compile(_Path(__file__).read_bytes(), __file__, "exec"))
"""


class PackageLayoutHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            self.stub_directory = tempfile.TemporaryDirectory()  # kept until the build ends
            stub = Path(self.stub_directory.name, "__init__.py")
            stub.write_text(EDITABLE_STUB.format(root=self.root), encoding="utf-8")
            build_data["force_include_editable"] = {str(stub): "cda/__init__.py"}
        else:
            submodules = {name: f"cda/{name}" for name in SUBMODULES}
            build_data["force_include"] = {"cda.py": "cda/__init__.py"} | submodules
