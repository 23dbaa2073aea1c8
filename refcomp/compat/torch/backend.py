"""What dynamo calls with each graph. AOTAutograd makes that functional, and adds the graph of its gradients."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.source import is_from_unspecialized_param_buffer_source
from torch._functorch.aot_autograd import make_boxed_func
from torch._guards import CompileContext, TracingContext
from torch.autograd import forward_ad
from torch.fx import GraphModule, Node

from refcomp.compat.torch.layouts import is_dense, is_static
from refcomp.compat.torch.options import Options
from refcomp.compat.torch.partition import CONTROL_FLOW, Partition, tensors_of
from refcomp.compat.torch.regions import CompiledRegion
from refcomp.compat.torch.sharing import sharing
from refcomp.frontend.torch import decompositions
from refcomp.support.errors import Error


class _Compilation:
    """One graph of dynamo's. `told` has what the user has been warned of, in this graph or another of its function."""

    def __init__(self, module: GraphModule, examples: Sequence[object], options: Options, told: set[str]) -> None:
        self.module, self.options, self.told = module, options, told
        sources = [getattr(x, "_dynamo_source", None) for x in module.graph.find_nodes(op="placeholder")]
        self.of_module = [
            isinstance(x, torch.nn.Parameter) or is_from_unspecialized_param_buffer_source(source)
            for x, source in zip(examples, sources, strict=True)
        ]
        self.written: list[int] = []
        """The positions of the arguments that the graph may write."""
        self.merged = False
        """Whether AOTAutograd has made one input of several arguments that share memory."""

    def leave(self, reasons: Iterable[str], purpose: str = "") -> None:
        """Say that torch is to compute something, or refuse it."""
        if (reasons := list(dict.fromkeys(reasons))) and not self.options.fallback:
            raise Error(f"refcomp cannot compile{purpose} {'; '.join(reasons)} (the option fallback is off)")
        if new := {name: reason for reason in reasons if (name := reason.partition(": ")[0]) not in self.told}:
            self.told.update(new)
            warnings.warn(f"refcomp leaves to torch{purpose} {'; '.join(new.values())}", stacklevel=1)

    def forward(self, module: GraphModule, examples: Sequence[object], freeze: bool = False) -> Callable[..., object]:
        inputs, metadata = module.graph.find_nodes(op="placeholder"), TracingContext.get().fw_metadata
        written = [at for at, x in enumerate(metadata.input_info) if x.mutates_data]
        if len(inputs) != len(metadata.input_info) or len(inputs) != len(self.of_module):
            # Positions no longer tell which argument an input is.
            self.merged, self.written = True, list(range(len(self.of_module))) if written else []
            return make_boxed_func(self.compile(module).forward)
        self.written = written
        fixed = [x for at, x in enumerate(inputs) if self.of_module[at] and at not in written]
        weights = {x for x in fixed for y in tensors_of(x) if _is_plain(y)}
        return make_boxed_func(self.compile(module, weights, freeze).forward)

    def backward(self, module: GraphModule, examples: Sequence[object]) -> Callable[..., object]:
        return make_boxed_func(self.compile(module, purpose=", for the gradients,").forward)

    def compile(
        self, module: GraphModule, weights: Iterable[Node] = (), freeze: bool = False, purpose: str = ""
    ) -> GraphModule:
        partition = Partition(module, set(weights))
        self.leave(partition.lacking.values(), purpose)
        calls = [
            x for x in partition.steps if isinstance(x, Node) and getattr(x.target, "__name__", "") in CONTROL_FLOW
        ]
        whole = partition.assemble(
            lambda cut: CompiledRegion(cut, self.options, freeze, lambda x: self.leave([x], purpose))
        )
        for name in {x.target for call in calls for x in call.all_input_nodes if x.op == "get_attr"}:
            if isinstance(body := getattr(whole, name, None), GraphModule):
                setattr(whole, name, self.compile(body, purpose=purpose))
        return whole

    def guarded(self, run: Callable[..., object], examples: Sequence[object]) -> Callable[..., object]:
        """Dynamo guards neither tangents nor shared memory, and a functional graph is right for one way to share."""
        plain = {at: x for at, x in enumerate(examples) if type(x) in (torch.Tensor, torch.nn.Parameter)}
        watched = [at for at, x in plain.items() if isinstance(x, torch.Tensor) and x.layout is torch.strided]
        pattern = partial(sharing, watched, self.written, self.merged)
        traced = pattern(examples) if self.written else None

        def call(*args: object) -> object:
            if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
                self.leave(["a call on dual tensors: it needs forward-mode gradients"])
            elif self.written and pattern(args) != traced:
                self.leave(["a call whose arguments share memory otherwise than when it was traced: it writes one"])
            else:
                return run(*args)
            return self.module(*args)

        return call


def _has_tangent(x: object) -> bool:
    return isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None


def _is_plain(fake: torch.Tensor) -> bool:
    return fake.layout is torch.strided and is_static(fake) and is_dense(fake) and not fake.is_neg()


class Backend:
    """`torch.compile(model, backend="refcomp")` finds an instance through the entry point."""

    __name__ = "refcomp"

    def __init__(self) -> None:
        self._told = defaultdict[object, set[str]](set)

    def reset(self) -> None:
        """`torch.compiler.reset` calls this."""
        self._told.clear()

    def __call__(
        self, module: GraphModule, examples: Sequence[object], options: object = None, mode: str | None = None
    ) -> Callable[..., object]:
        """A `mode` is one of Inductor's. Libraries pass one whatever the back end, so it is ignored."""
        chosen = Options.read({} if options is None else options)
        if torch.__version__ < "2.13":
            # Its guards skip a parameter whose module still has it, even after `half()`. Kernels read by address.
            torch._dynamo.config.skip_tensor_guards_with_matching_dict_tags = False
        function = getattr(CompileContext.current_compile_id(), "frame_id", None)
        job = _Compilation(module, examples, chosen, self._told[function])
        run = aot_autograd(
            inference_compiler=partial(job.forward, freeze=chosen.freeze),
            fw_compiler=job.forward,
            bw_compiler=partial(job.backward),  # torch sets an attribute on it
            decompositions=decompositions(),
            keep_inference_input_mutations=True,
        )(module, examples)
        return job.guarded(run, examples)


backend = Backend()
