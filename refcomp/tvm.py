"""TVM's tree of modules: `from refcomp import tvm`. See docs/guides/tvm.md."""

import sys

from refcomp.compat.tvm import (  # noqa: F401
    arrays,
    building,
    equality,
    expressions,
    graphs,
    names,
    operators,
    schedules,
    scripts,
    stages,
    tuning,
)

__path__: list[str] = []
sys.meta_path.append(names.Importer())
__getattr__ = names.Namespace(__name__).__getattr__
