"""The `options` of `torch.compile`."""

from __future__ import annotations

from dataclasses import dataclass, fields

import torch

from refcomp.driver.compiler import Compiler
from refcomp.driver.settings import thread_count
from refcomp.support.errors import Error


@dataclass(frozen=True)
class Options:
    """Two of its own, and then `build`'s keywords. Without a `target` or `threads`, torch's state decides."""

    fallback: bool = True
    freeze: bool = False
    target: str | None = None
    threads: int | None = None
    strict: bool = False
    check: bool = False
    work_dir: str | None = None
    fast_math: bool = False

    @staticmethod
    def read(options: object) -> Options:
        """Refuse what is unknown or of the wrong kind, before anything is compiled."""
        known = {field.name: field.default for field in fields(Options)}
        if not isinstance(options, dict):
            raise Error(f"options must be a dict, not {type(options).__name__}")
        for name, value in options.items():
            if name not in known:
                raise Error(f"refcomp has no option {name!r}; its options are {', '.join(known)}")
            if isinstance(known[name], bool) and value not in (False, True):
                raise Error(f"the option {name} must be True or False, not {value!r:.60}")
        (found := Options(**options)).compiler(torch.device("cpu"), 1)
        return found

    def compiler(self, device: torch.device, torchs_threads: int) -> Compiler:
        """The compiler for tensors on a device."""
        rounds = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
        target = device.type + " -tf32" * rounds if self.target is None else self.target
        threads = thread_count(self.threads) or torchs_threads
        return Compiler.create(target, threads, self.strict, self.check, self.work_dir, self.fast_math)
