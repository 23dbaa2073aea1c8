"""What a comparison found, and how."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from refcomp.interp.traps import element

Status = Literal["proved", "tested", "different", "undecided"]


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
    values: tuple[np.generic, ...] = ()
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
    """Truthy if two programs were proved or tested equal. It has a `witness` if they are different."""

    status: Status
    how: str
    exact: bool = False
    """Whether the bits agreed on every input."""
    witness: Witness | None = None
    sampled: bool = False
    """Whether the interpreter ran only some iterations."""

    @property
    def equal(self) -> bool:
        """Whether the status is "proved" or "tested"."""
        return self.status in ("proved", "tested")

    def __bool__(self) -> bool:
        return self.equal

    def __str__(self) -> str:
        if self.witness:
            return f"different: {self.witness}\n  ({self.how})"
        return f"equal: {self.status}; {self.how}" if self.equal else f"undecided: {self.how}"
