"""`onnx.backend`'s interface, which onnx's own tests of a runtime call."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral

import numpy as np
import onnx
from onnx.backend import base

from refcomp.compat.onnxruntime.environment import why_unavailable
from refcomp.compat.onnxruntime.options import target_with
from refcomp.compat.onnxruntime.session import InferenceSession
from refcomp.compat.onnxruntime.values import Output
from refcomp.spec.dtypes import as_dtype
from refcomp.support.errors import Error
from refcomp.support.signatures import check_arguments


def _by_name(names: Sequence[str], inputs: object) -> Mapping[str, object]:
    """Inputs that are given by name, in order, or as one array."""
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) > len(names):
        raise Error(f"the model has {len(names)} inputs, but {len(values)} are given")
    return dict(zip(names, values, strict=False))


@dataclass
class _Prepared(base.BackendRep):
    session: InferenceSession

    def run(self, inputs: object, **kwargs: object) -> tuple[Output, ...]:
        feeds = _by_name([port.name for port in self.session.get_inputs()], inputs)
        if unknown := sorted(kwargs.keys() - {"run_options"}):
            raise Error(f"run takes the inputs and run_options, not {', '.join(unknown)}")
        outputs = self.session.run(None, feeds, **kwargs)
        names = [port.name for port in self.session.get_outputs()]
        return base.namedtupledict("Outputs", names)(*outputs)  # type: ignore[arg-type]  # onnx declares a plain tuple


class Backend(base.Backend):
    """For onnx's backend tests. The device is "CPU" or "CUDA", and other arguments go to `InferenceSession`."""

    @classmethod
    @check_arguments
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: object) -> base.BackendRep:
        options = {name: x for name, x in kwargs.items() if name not in ("rtol", "atol")}  # the test runner's own
        if unknown := sorted(options.keys() - inspect.signature(InferenceSession).parameters.keys()):
            raise Error(f"InferenceSession takes no {', '.join(unknown)}")
        kind, _, number = device.partition(":")
        if "providers" not in options:
            options.setdefault("target", target_with(kind.lower(), {"device_id": number or 0}))
        session: Callable[..., InferenceSession] = InferenceSession  # which checks its own arguments
        return _Prepared(session(model, **options))

    @classmethod
    @check_arguments
    def run_node(
        cls, node: onnx.NodeProto, inputs: object, device: str = "CPU", outputs_info: object = None, **kwargs: object
    ) -> tuple[Output, ...]:
        if not isinstance(node, onnx.NodeProto):
            raise Error(f"run_node takes a NodeProto, not {type(node).__name__}")
        feeds = {str(name): np.asarray(x) for name, x in _by_name([*filter(None, node.input)], inputs).items()}
        types = {name: onnx.helper.np_dtype_to_tensor_dtype(as_dtype(x.dtype).numpy) for name, x in feeds.items()}
        ports = [onnx.helper.make_tensor_value_info(name, types[name], array.shape) for name, array in feeds.items()]
        graph = onnx.helper.make_graph([node], "node", ports, [onnx.ValueInfoProto(name=y) for y in node.output if y])
        if not isinstance(version := kwargs.pop("opset_version", onnx.defs.onnx_opset_version()), Integral):
            raise Error(f"opset_version must be a whole number, not {type(version).__name__}")
        opset = onnx.helper.make_opsetid("", int(version))
        return cls.prepare(onnx.helper.make_model(graph, opset_imports=[opset]), device, **kwargs).run(feeds)

    @classmethod
    @check_arguments
    def supports_device(cls, device: str) -> bool:
        kind, _, number = device.partition(":")
        return kind in ("CPU", "CUDA") and number in ("", "0") and not why_unavailable(kind.lower())
