"""Every instruction's emitted code against its body, in a program generated from its record."""

import pytest

import refcomp
from conformance.runner import assert_right, differences
from refcomp.driver.backends import find_target
from refcomp.gate.harness import Harness, operands
from refcomp.spec.instructions import INSTRUCTIONS


@pytest.mark.parametrize("instruction_name", INSTRUCTIONS)
def test_instruction(instruction_name, machine):
    instruction, itself = INSTRUCTIONS[instruction_name], {("instructions", instruction_name)}
    if machine.interprets:
        machine.skip(itself, "the interpreter is the reference")
    if instruction.feature and instruction.feature not in machine.target.features:
        machine.skip(itself, f"the target lacks {instruction.feature}")
    func = Harness(instruction, *find_target(machine.spelling)).func()
    before = [operands(param, at) for at, param in enumerate(func.params)]
    got, want = [array.copy() for array in before], [array.copy() for array in before]
    machine.build(func)(*got)
    refcomp.build(func, "interp")(*want)
    assert any(differences(new, old).any() for new, old in zip(want, before, strict=True))
    for param, *pair in zip(func.params, got, want, strict=True):
        assert_right(param.name, *pair, {})
