"""Registers a user's instruction, and holds an instruction's emitted code against its body."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

import numpy as np

from refcomp import gate, interp
from refcomp.driver.backends import find_target
from refcomp.gate.harness import Harness, operands
from refcomp.gate.inputs import draw
from refcomp.interp.traps import element
from refcomp.runtime.device import Device
from refcomp.runtime.variant import CallLog, Lowered, Variant
from refcomp.spec import instructions, ir
from refcomp.spec.addresses import shape_at
from refcomp.spec.validity import validate
from refcomp.support.errors import CompilerBug, InvalidProgram, TargetError, Trap
from refcomp.support.signatures import check_arguments


@check_arguments
def register_instruction(
    name: str,
    body: ir.Func,
    *,
    llvm: str | None = None,
    cuda: str | None = None,
    needs: Mapping[str, Mapping[str, object]] | None = None,
    feature: str = "",
    issuer: str = "thread",
) -> ir.Instruction:
    """Make `body` an instruction that `tensorize` finds by name, unless its code gives other bits than `body` does.

    Code that this machine cannot run is checked when a kernel that uses it is built for a target that can.
    """
    codes = {target: code for target, code in (("cpu", llvm), ("cuda", cuda)) if code is not None}
    if not isinstance(body, ir.Func) or not all(isinstance(text, str) for text in (name, feature, *codes.values())):
        raise InvalidProgram("an instruction's body is a func, and its name, feature and code are strings")
    validate(body)
    emit = tuple((target.replace("cpu", "llvm"), code) for target, code in codes.items())
    record = instructions.described(name, body, emit, needs or {}, feature, issuer)
    try:
        interp.run(body, [draw(shape_at(param, {}), param.dtype, "random", None, 0).copy() for param in body.params])
    except Trap as trap:
        raise InvalidProgram(f"the body of {name} traps: {trap}") from None
    for target in codes:
        with suppress(TargetError):  # the kernels that use it will be refused for the same reason
            vet(record, Device(*find_target(target)))
    instructions.REGISTERED[name] = record
    return record


@lru_cache(maxsize=256)
def vet(instruction: ir.Instruction, device: Device) -> str:
    """Raise InvalidProgram if the code does not compile, or disagrees with the body. Otherwise say what was done."""
    func = Harness(instruction, device.backend, device.target).func()
    try:
        variant = Variant(device, Lowered(func))
    except CompilerBug as error:
        raise InvalidProgram(f"the code of the instruction {instruction.name} does not compile: {error}") from None
    if reason := device.backend.unavailable(device.target):
        return f"instruction {instruction.name}: compiled, but not yet checked, since {reason}"
    before = [operands(param, at) for at, param in enumerate(func.params)]
    variant.run(after := [array.copy() for array in before], {}, CallLog())
    if (found := gate.match(func, before, after).witness) is None:
        return f"instruction {instruction.name}: gave the bits of its body on {len(before[0])} sets of operands"
    lines = [f"the code of the instruction {instruction.name} disagrees with its body on {device.target.name}"]
    if not found.trap:
        name = element(found.buffer.rpartition("_")[0], found.index[1:])
        lines.append(f"  the code makes {name} {found.values[0]!s}, and the body {found.values[1]!s}, given")
        for param, array in zip(instruction.body.params, before, strict=False):
            tile = array[found.index[0], ...][tuple(map(slice, shape_at(param, {})))].reshape(-1)
            lines.append(f"  {param.name} = {np.array2string(tile, 200, threshold=16, edgeitems=8)}")
    raise InvalidProgram("\n".join(lines) + found.trap)
