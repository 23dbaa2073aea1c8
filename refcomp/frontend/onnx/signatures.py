"""Holds a node whose operator has no schema in the onnx package to the signature of its reader."""

from __future__ import annotations

from collections.abc import Callable, Sequence, Set
from functools import cache
from inspect import Parameter, signature
from typing import NamedTuple, Required, get_args, get_origin, get_type_hints


class _Ports(NamedTuple):
    """Whether each input and each attribute is required, by name. A `variadic` reader takes any further inputs."""

    inputs: dict[str, bool]
    variadic: bool
    attributes: dict[str, bool]


@cache
def _ports(reader: Callable[..., object]) -> _Ports:
    inputs, variadic, attributes = {}, False, dict[str, bool]()
    for param in list(signature(reader).parameters.values())[1:]:
        if param.kind is Parameter.VAR_KEYWORD:  # Unpack[a TypedDict]
            (fields,) = get_args(get_type_hints(reader)[param.name])
            hints = get_type_hints(fields, include_extras=True)
            attributes |= {name: get_origin(hint) is Required for name, hint in hints.items()}
        elif param.kind is Parameter.KEYWORD_ONLY:
            attributes[param.name] = param.default is param.empty
        elif param.kind is Parameter.VAR_POSITIONAL:
            variadic = True
        else:
            inputs[param.name] = param.annotation == "Tensor"
    return _Ports(inputs, variadic, attributes)


def misfit(reader: Callable[..., object], inputs: Sequence[str], attributes: Set[str]) -> str | None:
    """Why a reader cannot take a node with these names of inputs and attributes, or None if it can."""
    ports = _ports(reader)
    if unknown := sorted(attributes - ports.attributes.keys()):
        return f"the attribute {', '.join(unknown)} is not supported"
    if absent := sorted(name for name, needed in ports.attributes.items() if needed and name not in attributes):
        return f"it needs the attribute {', '.join(absent)}"
    if len(inputs) > len(ports.inputs) and not ports.variadic:
        return f"more than {len(ports.inputs)} inputs are not supported"
    absent = [name for at, (name, needed) in enumerate(ports.inputs.items()) if needed and not any(inputs[at : at + 1])]
    return f"it needs the input {', '.join(absent)}" if absent else None
