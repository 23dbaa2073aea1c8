"""What a comparison found, and how."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from refcomp.interp.values import element


@dataclass(frozen=True)
class Witness:
    """Arguments on which two programs differ, and either the first element that differs or the trap.

    `inputs` holds every parameter's contents before the call. `values` holds the element in each program.
    """

    inputs: Mapping[str, np.ndarray] = field(repr=False)
    sizes: Mapping[str, int]
    kind: str
    """How the inputs were drawn."""
    buffer: str = ""
    index: tuple[int, ...] = ()
    values: tuple[Any, ...] = ()
    count: int = 0
    """How many of the elements of `buffer` that were compared differ."""
    trap: str = ""

    def __str__(self) -> str:
        given = f"on {self.kind} inputs" + "".join(f", {name}={size}" for name, size in self.sizes.items())
        if self.trap:
            return f"{given}, {self.trap}"
        others = f", and {self.count - 1} more of its elements differ" if self.count > 1 else ""
        return f"{given}, {element(self.buffer, self.index)} is {self.values[0]!s} against {self.values[1]!s}{others}"


@dataclass(frozen=True)
class Verdict:
    """Truthy if two programs came out equal. It is falsy with no `witness` if they could not be compared."""

    equal: bool
    exact: bool
    """Whether the bits agreed on every input."""
    how: str
    witness: Witness | None = None
    sampled: bool = False
    """Whether only some iterations ran."""

    def __bool__(self) -> bool:
        return self.equal

    def __str__(self) -> str:
        if self.witness:
            return f"different: {self.witness}\n  ({self.how})"
        return f"{'equal' if self.equal else 'undecided'}: {self.how}"
