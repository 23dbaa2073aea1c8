"""TVM's tree of modules: `from refcomp import tvm`. See docs/guides/tvm.md."""

import sys

# These, and the rest of the package, which they import, publish their names under `ROOT`.
from refcomp.compat.tvm import dlight, importers, layers, mutators, scripts, tuning  # noqa: F401
from refcomp.compat.tvm.names import ROOT, Importer

globals().update({name: value for name, value in vars(ROOT).items() if not name.startswith("_")})
__getattr__ = ROOT.__getattr__
__path__: list[str] = []  # `import refcomp.tvm.relax` needs this module to be a package
sys.meta_path.append(Importer())
