"""Say what is installed, and try a small checked kernel on each target."""

from __future__ import annotations

import argparse
import os
import platform
from importlib import metadata

import numpy as np

import refcomp
from refcomp.driver.backends import backend_names, find_target
from refcomp.ops import te
from refcomp.runtime import kernel_cache
from refcomp.support.errors import Error, TargetError
from refcomp.support.tables import table
from refcomp.tools.cli.common import print_json

_PACKAGES = ("numpy", "ml_dtypes", "llvmlite", "islpy", "onnx", "nvidia-cuda-nvrtc", "cupy-cuda13x")


def configure(parser: argparse.ArgumentParser) -> None:
    """It has no options of its own."""


def main(options: argparse.Namespace) -> int:
    versions = {"refcomp": refcomp.__version__, "python": platform.python_version()}
    packages = versions | {name: _version(name) for name in _PACKAGES}
    targets = {name: _try_target(name) for name in (*backend_names(), "aarch64", "cortex-m7")}
    folder = kernel_cache.directory()
    distrust = kernel_cache.distrust(folder) if os.path.isdir(folder) else None
    writable = os.access(folder, os.W_OK) and folder.is_dir()
    cache = {"directory": str(folder), "writable": writable, "trusted": not distrust}
    if options.json:
        print_json(packages=packages, targets=targets, cache=cache)
    else:
        print(table(("package", "version"), [(name, found or "not installed") for name, found in packages.items()]))
        print(table(("target", "status"), [(name, found["status"]) for name, found in targets.items()]))
        details = [f"{name}: {found['detail']}" for name, found in targets.items() if found["detail"]]
        print(*details, sep="\n")  # in a table, a command to copy would be wrapped
        obstacle = distrust or ("" if writable else "not writable")
        print(f"\nkernel cache: {folder}" + (f" ({obstacle}, so nothing is cached)" if obstacle else ""))
    return int(any(found["status"] == "failed" for found in targets.values()))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _try_target(name: str) -> dict[str, str]:
    try:
        backend, target = find_target(name)
        x = te.placeholder((100,), name="x")
        kernel = refcomp.build(te.create_prim_func([x, te.compute((100,), lambda i: x[i] * x[i])]), name, check=True)
        if reason := backend.unavailable(target):
            return {"status": "builds only", "detail": reason}
        values = np.arange(100, dtype=np.float32)
        if not np.array_equal(kernel(values), values * values):
            return {"status": "failed", "detail": "a kernel gave a wrong result"}
    except Error as error:
        return {"status": "unavailable" if isinstance(error, TargetError) else "failed", "detail": str(error)}
    details = {key: value for key, value in vars(target).items() if key not in ("name", "features")}
    if details.pop("emulated", False):
        return {"status": "ok", "detail": "in an emulator"}
    return {"status": "ok", "detail": ", ".join(f"{key}={value}" for key, value in details.items())}
