"""How a model takes its arguments. This imports no reader, so that a saved kernel loads without the onnx package."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

import numpy as np

from refcomp.graph.specialize import Entry, Feeds, History, Inputs, Nested, Specialization, View
from refcomp.spec.backend import Array
from refcomp.spec.dtypes import DType
from refcomp.support.errors import Error
from refcomp.support.fenv import default_floats


@dataclass(frozen=True)
class Port:
    """A model's input or output, as onnxruntime describes one. A dimension is a size, a name or None."""

    name: str
    type: str
    shape: list[int | str | None] | None
    dtype: DType | None

    @property
    def labels(self) -> list[str | None]:
        """A name for each dimension that is not fixed."""
        return [None if type(n) is int else str(n or f"{self.name}_{at}") for at, n in enumerate(self.shape or ())]


@dataclass
class ModelMetadata:
    """What a model says about itself."""

    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]


@dataclass(eq=False, repr=False)
class Ports(Entry):
    """A model without its nodes and weights. `ports` has its inputs, and the initializers that a call may override."""

    ports: Mapping[str, Port]
    results: Sequence[Port]
    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    metadata: ModelMetadata
    random_state: dict[str, np.ndarray]
    coded: Mapping[str, np.dtype] = field(default_factory=dict)
    caches: Mapping[str, str] = field(default_factory=dict)

    def interface(self) -> Ports:
        return Ports(*(getattr(self, each.name) for each in fields(Ports)))

    def specialize(self, inputs: Inputs, history: History) -> Specialization:
        raise NotImplementedError

    def accept(self, values: Mapping[str, object], view: View) -> Feeds:
        def array(port: Port, value: object) -> Array:
            if isinstance(value, list | tuple):
                try:
                    with default_floats():
                        value = np.array(value, self.coded.get(port.name, port.dtype and port.dtype.numpy))
                except (ValueError, TypeError, OverflowError) as error:
                    raise Error(f"cannot take the input {port.name}: {error}") from None
            if port.name in self.coded:
                if not isinstance(value, np.ndarray | np.generic) or value.dtype != self.coded[port.name]:
                    raise Error(f"{port.name} must be a NumPy array of ml_dtypes.{self.coded[port.name]}")
                value = value.view(np.uint8)
            found = view(port.name, value, port.dtype or DType.F32, False)
            if port.shape is not None and port.type.startswith("tensor"):
                pairs = zip(port.shape, found.shape, strict=False)
                if len(port.shape) != found.ndim or any(type(n) is int and n != size for n, size in pairs):
                    wanted = ", ".join(str("?" if n is None else n) for n in port.shape)
                    raise Error(f"{port.name} must have shape ({wanted}), but it has {found.shape}")
            return found

        if unknown := [str(name) for name in values if name not in self.ports and name not in self.random_state]:
            raise Error(f"the model has no input {', '.join(unknown)}; its inputs are {', '.join(self.input_names)}")
        feeds: dict[str, Nested[Array]] = {}
        for name, port in self.ports.items():
            if (value := values.get(name)) is not None:
                if "seq(" not in port.type:
                    feeds[name] = array(port, value)
                elif isinstance(value, list | tuple):
                    feeds[name] = [array(port, part) for part in value]
                else:
                    raise Error(f"{name} is a sequence, so it must be a list of arrays, not {type(value).__name__}")
            elif port.type.startswith("optional"):
                feeds[name] = None
            elif name in self.input_names:
                raise Error(f"the input {name} is missing; the model's inputs are {', '.join(self.input_names)}")
        return feeds | self.random_state
