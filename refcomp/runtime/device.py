"""A back end with a target: it turns plans into executables, and says what the machine cannot do."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from refcomp.runtime import kernel_cache
from refcomp.runtime.control import HostControl
from refcomp.spec.backend import Array, Backend, Cache, Executable, Plan, Sizes, Target
from refcomp.spec.ir import Func
from refcomp.support import progress
from refcomp.support.errors import TargetError
from refcomp.support.pages import require_memory

_ANY_CARD = 1 << 40  # bytes


@dataclass(frozen=True)
class _Wrapped(Executable):
    """Another package's executable, which need have only `source` and a call."""

    inner: Executable
    source = property(lambda self: self.inner.source)

    def __call__(self, arguments: Sequence[Array], sizes: Sizes) -> None:
        self.inner(arguments, sizes)


@dataclass(frozen=True)
class Device:
    """Where code runs. Without a count of `threads`, the back end chooses."""

    backend: Backend
    target: Target
    threads: int | None = None

    @property
    def cache(self) -> Cache:
        """Where machine code is kept."""
        return kernel_cache.fetch

    @progress.doing("generating code")
    def compile(self, plan: Plan, constants: Sequence[np.ndarray] = ()) -> Executable:
        """Generate code for a plan of lowered funcs."""
        if plan.steps != plan.calls and not self.backend.control_flow:
            return HostControl(plan, constants, self.backend, partial(self.compile, constants=constants))
        made = self.backend.compile(plan, constants, self.target, self.threads, self.cache)
        return made if isinstance(made, Executable) else _Wrapped(made)

    def anticipate(self, funcs: Sequence[Func]) -> None:
        """Say that a plan of these lowered funcs is to come."""
        self.backend.anticipate(funcs, self.target, self.threads, self.cache)

    def require_present(self) -> None:
        """Raise a TargetError unless this machine can run the target's code."""
        if reason := self.backend.unavailable(self.target):
            raise TargetError(f"cannot run on {self.target.name}: {reason}")

    def require_memory(self, what: str, size: int) -> None:
        """Refuse what cannot fit. A card may have more memory than its host, and itself refuses what it lacks."""
        if not self.backend.gpu_threads or size > _ANY_CARD:
            require_memory(what, size)
