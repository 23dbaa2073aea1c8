"""A func, a graph or a model as its caller sees it, for tools that make up a call: the tuner and the command line."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from refcomp.graph.sizes import solve_sizes
from refcomp.spec.expr import Buffer, Var, variables
from refcomp.spec.graph import Program
from refcomp.spec.ir import Func


@dataclass(frozen=True)
class Interface:
    """`params` are what a call may pass, by name, and `inputs` those that it must. A func's outputs are params too."""

    params: Mapping[str, Buffer]
    inputs: Sequence[str]
    outputs: Sequence[str]
    sizes: Sequence[Var]

    @staticmethod
    def of(program: Func | Program) -> Interface:
        if isinstance(program, Func):
            params, outputs = {x.name: x for x in program.params}, [x.name for x in program.outputs]
            return Interface(params, [name for name in params if name not in outputs], outputs, program.sizes)
        source = getattr(program, "model", None) or program  # a model takes sizes that its one graph may not
        declared: Sequence[Buffer] = getattr(source, "inputs", ())
        sizes = sorted(variables([extent for x in declared for extent in x.shape]), key=lambda var: var.name)
        params = dict(zip(program.input_names, declared, strict=True))
        return Interface(params, program.input_names, program.output_names, sizes)

    def guess(self, default: int, arrays: Mapping[str, np.ndarray], given: Mapping[str, int]) -> dict[str, int]:
        """For each size that neither the arrays nor `given` decide, the value in its range nearest to `default`."""
        decided = {var.name for name in arrays for var in variables(self.params[name].shape)} | set(given)
        return {var.name: min(max(default, var.least), var.bound or 0) for var in self.sizes if var.name not in decided}

    def solve(self, arrays: Mapping[str, np.ndarray], given: Mapping[str, int]) -> dict[str, int]:
        """Every size, from the arrays' shapes and `given`, which must agree."""
        return solve_sizes([self.params[name] for name in arrays], [*map(np.shape, arrays.values())], self.sizes, given)
