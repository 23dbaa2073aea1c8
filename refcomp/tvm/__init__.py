"""TVM's names over refcomp's own. Each file here offers some, and docs/tvm.md lists them."""

import sys

from refcomp.tvm import arrays, building, graphs, names, operators, scripts, stages, tuning  # noqa: F401

sys.meta_path.append(names.Importer())
__getattr__ = names.Namespace(__name__).__getattr__
