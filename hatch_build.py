"""Packaging: `cda.py` becomes the package `cda`, with the other top-level modules inside it.

Names as common as `data` must not be installed at the top level of site-packages. `cda_toolkit`
keeps its name.
"""

import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

SUBMODULES = ("data.py", "harness", "methods")

# For `pip install -e`: it executes the checkout's files, because a copy would become stale.
EDITABLE_STUB = """\
from pathlib import Path as _Path

__path__, __file__ = [{directory!r}], {file!r}
exec(compile(_Path(__file__).read_bytes(), __file__, "exec"))
"""


class PackageLayoutHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version != "editable":
            packages = {"cda.py": "cda/__init__.py", "cda_toolkit": "cda_toolkit"}
            build_data["force_include"] = packages | {name: f"cda/{name}" for name in SUBMODULES}
            return
        self.stub_directory = tempfile.TemporaryDirectory()  # kept until the build ends
        for package, name in ("cda", "cda.py"), ("cda_toolkit", "cda_toolkit/__init__.py"):
            file, stub = Path(self.root, name), Path(self.stub_directory.name, package)
            text = EDITABLE_STUB.format(directory=str(file.parent), file=str(file))
            stub.write_text(text, encoding="utf-8")
            build_data["force_include_editable"][str(stub)] = f"{package}/__init__.py"
