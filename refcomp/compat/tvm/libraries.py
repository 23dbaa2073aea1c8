"""The file of `export_library`: a saved kernel's file that holds several, by name.

No saved code serves every size of a graph, as each range of sizes has its own. So unless it is told which sizes to
cover, such a graph is stored itself, and built again as it is called.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from refcomp import driver
from refcomp.driver.loading import kernel_of, read_saved
from refcomp.frontend.ports import Ports
from refcomp.runtime import kernel_file
from refcomp.runtime.entries import FuncEntry, GraphEntry
from refcomp.runtime.kernel import Kernel
from refcomp.runtime.saved import Ranges, Saved
from refcomp.support.errors import Error
from refcomp.support.locks import lazy_import

if TYPE_CHECKING:
    from refcomp.frontend.onnx import Model


@dataclass(frozen=True)
class OnnxModel:
    """An ONNX model as plain data."""

    proto: bytes
    weights: Mapping[str, np.ndarray]

    def read(self) -> object:
        with lazy_import():
            from onnx import ModelProto

            from refcomp.frontend.onnx import Model
        (model := Model.__new__(Model)).__setstate__((ModelProto.FromString(self.proto), None, self.weights))
        return model


def _member(kernel: Kernel, sizes: Ranges | None) -> object:
    entry, loaded = kernel.entry, type(kernel) is not Kernel  # a loaded kernel has only its code
    if (
        sizes is not None
        or loaded
        or isinstance(entry, FuncEntry)
        or not (entry.size_params or isinstance(entry, Ports))
    ):
        own = {var.name for var in entry.size_params}
        return kernel.saved({name: values for name, values in (sizes or {}).items() if name in own} or None)
    if isinstance(entry, Ports):
        proto, _, weights = cast("Model", entry).__getstate__()
        return OnnxModel(proto.SerializeToString(), weights)
    return entry.graph if isinstance(entry, GraphEntry) else entry


def save(path: str | os.PathLike[str], kernels: Mapping[str, Kernel], sizes: Ranges | None = None) -> None:
    """Write some kernels for one target."""
    names = {var.name for kernel in kernels.values() for var in kernel.entry.size_params}
    if unknown := set(sizes or ()) - names:
        raise Error(f"there is no size {min(unknown)}; the sizes are {', '.join(sorted(names)) or 'none'}")
    target = next(iter(kernels.values())).device.target.name
    kernel_file.write(path, target, {name: _member(kernel, sizes) for name, kernel in kernels.items()})


def load(path: str | os.PathLike[str]) -> dict[str, Kernel]:
    """The kernels that `save` wrote, or as `main` the one that `Kernel.save` did."""
    with lazy_import():  # a file's classes must be imported before it is read; this one needs no torch
        import refcomp.frontend.torch.model  # noqa: F401
    target, contents = read_saved(path)

    def kernel(name: str, member: object) -> Kernel:
        if isinstance(member, Saved):
            return kernel_of(member, target, path, None, partial(_reloaded, os.path.abspath(path), name))
        return driver.build(member.read() if isinstance(member, OnnxModel) else member, target)

    members = contents if isinstance(contents, dict) else {"main": contents}
    return {name: kernel(name, member) for name, member in members.items()}


def _reloaded(path: str, name: str) -> Kernel:
    return load(path)[name]
