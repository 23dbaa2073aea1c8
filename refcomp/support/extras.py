"""Says how to add a missing extra, with a command that works wherever refcomp itself came from."""

from __future__ import annotations

import re
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path


def install_command(extra: str) -> str:
    """It names the extra's own packages, since a registry would know nothing, or something else, by refcomp's name."""
    from importlib import metadata  # slow to import

    try:
        listed = [line.partition(";") for line in metadata.requires("refcomp") or ()]
    except metadata.PackageNotFoundError:
        listed = []
    packages = [package.strip() for package, _, marker in listed if re.search(f"extra == ['\"]{extra}['\"]", marker)]
    checkout = ["-e", f"{Path(__file__).parents[2]}[{extra}]"]
    with_pip, with_uv = [sys.executable, "-m", "pip", "install"], ["uv", "pip", "install", "--python", sys.executable]
    return shlex.join([*(with_pip if find_spec("pip") else with_uv), *(packages or checkout)])


def lacking(feature: str, extra: str) -> str:
    """The message for a feature whose extra is not installed."""
    return f"{feature} needs refcomp's {extra} extra. To add it, run: {install_command(extra)}"
