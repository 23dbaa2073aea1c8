"""TVM's names over refcomp's own. Each file here offers some, and docs/guides/tvm.md lists them."""

import sys

from refcomp.tvm import (  # noqa: F401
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

sys.meta_path.append(names.Importer())
__getattr__ = names.Namespace(__name__).__getattr__
