"""onnxruntime's `IOBinding`: a session's inputs, and the memory that its outputs are written to."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from refcomp.compat.onnxruntime.values import HOST, OrtDevice, OrtValue, Output, require_value
from refcomp.frontend.ports import Port
from refcomp.jit_cuda.runtime import traps
from refcomp.runtime.kernel import Kernel
from refcomp.support.errors import Error


class _Session(Protocol):
    ort_device: OrtDevice
    kernel: Kernel

    def get_inputs(self) -> list[Port]: ...
    def get_outputs(self) -> list[Port]: ...
    def get_overridable_initializers(self) -> list[Port]: ...


Call = Callable[[Sequence[str], Mapping[str, object], Mapping[str, np.ndarray]], Sequence[Output]]
"""Gives the named outputs for some feeds, in the offered arrays where it can."""


@dataclass
class _Place:
    """Where an output goes. Memory that is not `fixed` by the caller is replaced when the output's shape changes."""

    device: OrtDevice
    value: OrtValue
    fixed: bool

    def store(self, name: str, result: Output) -> None:
        made = OrtValue(result)
        if made.is_tensor() and self.value.is_tensor() and _described(made) == _described(self.value):
            self.value.update_inplace(made)
        elif self.fixed:
            raise Error(f"the output {name} is {_described(made)}, but it is bound to {_described(self.value)}")
        else:
            self.value = OrtValue(made.on(self.device))


def _described(value: OrtValue) -> str:
    return f"{value.tensor.dtype} of shape {value.tensor.shape}" if value.is_tensor() else "no tensor"


def _known(name: str, side: str, names: Collection[str]) -> str:
    if not isinstance(name, str) or name not in names:
        raise Error(f"the model has no {side} {name}; its {side}s are {', '.join(names)}")
    return name


class IOBinding:
    """Bindings last until they are replaced or cleared. An output may share memory with inputs."""

    def __init__(self, session: _Session) -> None:
        self.session = session
        inputs = *session.get_inputs(), *session.get_overridable_initializers()
        self._input_names = dict.fromkeys(port.name for port in inputs)
        self._output_names = dict.fromkeys(port.name for port in session.get_outputs())
        self._inputs: dict[str, object] = {}
        self._outputs: dict[str, _Place] = {}
        self._offered: dict[str, np.ndarray] = {}
        """The outputs' arrays that a call may write. A decoder has many, too many to gather again at each step."""

    def bind_cpu_input(self, name: str, arr_on_cpu: object) -> None:
        """Bind what `run` would take. A call reads an array as it then is."""
        held = arr_on_cpu.contents if isinstance(arr_on_cpu, OrtValue) else None
        self._inputs[_known(name, "input", self._input_names)] = held if type(held) is np.ndarray else arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.bind_cpu_input(name, require_value("an input", ortvalue))

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: DTypeLike | int,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        device = OrtDevice.make(device_type, device_id)
        self.bind_cpu_input(name, OrtValue.at_address(device, element_type, shape, buffer_ptr))

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: DTypeLike | int | None = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Bind to the memory at `buffer_ptr`, or without one to memory that the next call allocates on the device."""
        device = OrtDevice.make(device_type, device_id)
        if buffer_ptr is None:
            self._place(name, _Place(device, OrtValue(None), False))
        elif element_type is None or shape is None:
            raise Error("an output that is bound to a buffer_ptr needs its element_type and shape")
        else:
            self.bind_ortvalue_output(name, OrtValue.at_address(device, element_type, shape, buffer_ptr))

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        device = OrtDevice(require_value("an output", ortvalue).device_name() == "cuda")
        self._place(name, _Place(device, ortvalue, True))

    def _place(self, name: str, place: _Place) -> None:
        self._outputs[_known(name, "output", self._output_names)], array = place, place.value.contents
        # A present that an earlier call allocated may be this one's past, but the caller did not ask to share it.
        asked = place.fixed or name not in self.session.kernel.entry.caches
        here = place.device.on_gpu == self.session.ort_device.on_gpu
        if asked and here and array is not None and not isinstance(array, list):
            self._offered[name] = array
        else:
            self._offered.pop(name, None)

    def fill(self, call: Call) -> None:
        """Make a call on the bound inputs, and leave each output where it is bound."""
        if not (outputs := self._outputs):
            raise Error("no output is bound; call bind_output first")
        results = call(list(outputs), self._inputs, self._offered)
        for (name, output), result in zip(outputs.items(), results, strict=True):
            if result is not output.value.contents:
                output.store(name, result)
                self._place(name, output)

    def get_outputs(self) -> list[OrtValue]:
        """The outputs, in the order in which they were first bound."""
        return [output.value for output in self._outputs.values()]

    def copy_outputs_to_cpu(self) -> list[Output]:
        return [OrtValue(value.on(HOST)).mapped(np.copy) for value in self.get_outputs()]

    def clear_binding_inputs(self) -> None:
        self._inputs.clear()

    def clear_binding_outputs(self) -> None:
        self._outputs.clear()
        self._offered.clear()

    def synchronize_inputs(self) -> None:
        """Wait for all that any library has queued on the GPU."""
        if self.session.ort_device.on_gpu:
            traps.synchronize()

    synchronize_outputs = synchronize_inputs
