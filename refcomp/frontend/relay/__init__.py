"""The Relay reader: it calls refcomp's operators as it meets Relay's in the text."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import numpy as np

from refcomp import ops
from refcomp.frontend.layers import MISFITS, need, within_limits
from refcomp.frontend.relay.operators import READERS, Value
from refcomp.frontend.relay.syntax import Tokens, constants
from refcomp.ops import te
from refcomp.spec.graph import Graph, leaves, mapped
from refcomp.spec.limits import MAX_CALLS
from refcomp.spec.tensor import Tensor
from refcomp.spec.text.source import ParseError, quoting
from refcomp.support.errors import InvalidProgram

T = TypeVar("T")
Attribute = int | float | str | None | list["Attribute"]
MAX_NESTING = 100
_NUMBER = re.compile(r"(-?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|inf|nan))(?:([fiu])(8|16|32|64)?)?", re.ASCII)
_WORDS = {"True": True, "False": False, "None": None, "nullptr": None}
_SUFFIXES = {"f": "float", "i": "int", "u": "uint"}


def _apply(name: str, /, *positional: object, **named: object) -> Value:
    try:
        named = {key: value for key, value in named.items() if value not in (None, "", "None", "void")}
        return READERS[name](*positional, **named)
    except InvalidProgram as error:
        raise InvalidProgram(f"{name}: {error}") from None
    except MISFITS as error:
        detail = re.sub(r"^\S+\(\) ", "it ", str(error))
        raise InvalidProgram(f"{name}: an argument or attribute is wrong ({detail})") from None


relay_operators: dict[str, Callable[..., Any]] = {name: partial(_apply, name) for name in READERS}


def _check_operators(tokens: Tokens) -> None:
    """Count the calls, and name every unsupported operator at once."""
    calls = []
    while tokens.next not in ("", "#[metadata]"):
        at, name = tokens.start, tokens.take()
        if tokens.next == "(" and name[0].isalpha() and name != "fn":
            calls.append((name, at))
        if len(calls) > MAX_CALLS:
            raise tokens.fail(f"the model has more than {MAX_CALLS:,} operators", at)
    if missing := [call for call in calls if call[0] not in READERS]:
        raise tokens.fail(f"these operators are not supported: {', '.join(sorted(dict(missing)))}", missing[0][1])


class _Reader:
    """Recursive descent. A value is a tensor or a tuple of tensors; `values` has them by name."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens, self.constants, self.values, self.depth = tokens, constants(tokens), dict[str, Value](), 0

    def nested(self, read: Callable[[], T]) -> T:
        self.depth += 1
        need(self.depth <= MAX_NESTING, f"expressions nest more than {MAX_NESTING} deep")
        value = read()
        self.depth -= 1
        return value

    def count(self, what: str) -> int:
        return int(self.tokens.take("[0-9]{1,18}(i32|i64)?", what).partition("i")[0])

    def type(self) -> Value:
        """A placeholder of the type that comes next, or a tuple of them."""
        tokens, shape = self.tokens, []
        if tokens.skip("("):
            return tuple(tokens.until(")", lambda: self.nested(self.type)))
        if bracketed := tokens.skip("Tensor"):
            tokens.expect("[", "(")
            shape = tokens.until(")", lambda: self.count("a fixed extent"))
            tokens.expect(",")
        x = within_limits(te.placeholder(shape, tokens.next))
        tokens.expect(tokens.next, *["]"] * bracketed)
        return x

    def attribute(self) -> Attribute:
        tokens = self.tokens
        if tokens.next in ("[", "("):
            return tokens.until("]" if tokens.take() == "[" else ")", lambda: self.nested(self.attribute))
        if found := _NUMBER.fullmatch(tokens.next):
            tokens.take()
            return int(found[1]) if found[1].lstrip("-").isdigit() and found[2] != "f" else float(found[1])
        word = tokens.take(r'".*"|True|False|None|nullptr', "a number, a string or a list")
        return _WORDS.get(word, word[1:-1])

    def arguments(self, read: Callable[[], T]) -> tuple[list[T], dict[str, Attribute]]:
        """A list in brackets, of what `read` reads and of named attributes."""
        tokens, positional, named = self.tokens, list[T](), dict[str, Attribute]()

        def argument() -> None:
            if tokens.next.isidentifier() and tokens.precedes("="):
                need(tokens.next not in named, f"{tokens.next} is given twice")
                name, _ = tokens.take(), tokens.take()
                named[name] = self.attribute()
            else:
                positional.append(read())

        tokens.expect("(")
        tokens.until(")", argument)
        return positional, named

    def call(self) -> Value:
        tokens = self.tokens
        at, name = tokens.start, tokens.take("|".join(map(re.escape, READERS)), "an expression")
        positional, named = self.arguments(lambda: self.nested(self.expression))
        try:
            return mapped(relay_operators[name](*positional, **named), Tensor, within_limits)
        except InvalidProgram as error:
            raise tokens.fail(str(error), at) from None

    def primary(self) -> Value:
        tokens = self.tokens
        if tokens.next.startswith("%"):
            name = tokens.next if tokens.next in self.values else re.sub(r"\.\d+$", "", tokens.next)
            need(name in self.values, f"{name} is not defined")
            tokens.end = tokens.start + len(name)  # the rest picks from a tuple
            tokens.take()
            return self.values[name]
        if tokens.skip("meta"):
            tokens.expect("[", "relay.Constant", "]", "[")
            need(self.constants, "the metadata is missing; TVM prints it with `mod.astext(show_meta_data=True)`")
            place = self.count("a number")
            need(place < len(self.constants), f"there is no constant {place}: the metadata has {len(self.constants)}")
            tokens.expect("]")
            return self.constants[place]
        if tokens.skip("("):
            parts = tokens.until(")", lambda: (self.nested(self.expression), tokens.next))
            if len(parts) == 1 and parts[0][1] == ")":
                return parts[0][0]
            need(all(isinstance(part, Tensor) for part, _ in parts), "a tuple within a tuple is not supported")
            return tuple(leaves(parts, Tensor))
        if tokens.next in ("True", "False"):
            return ops.constant(self.attribute())
        if found := _NUMBER.fullmatch(tokens.next):
            value = self.attribute()
            return ops.constant(value, _SUFFIXES.get(found[2], type(value).__name__) + (found[3] or "32"))
        return self.call()

    def expression(self) -> Value:
        value = self.primary()
        if not self.tokens.skip("."):
            return value
        place = self.count("a number")
        if not isinstance(value, tuple) or place >= len(value):
            raise InvalidProgram(f"there is no item {place}")
        return value[place]

    def parameter(self) -> Tensor:
        name = self.tokens.take("%.+", "a parameter, such as %x")
        self.tokens.take(":", "':' and a type")
        x = self.values[name] = self.type()
        if not isinstance(x, Tensor):
            raise InvalidProgram("a parameter must be a tensor")
        x.name = name[1:]
        return x

    def function(self, outputs: Sequence[object] | None) -> Graph:
        tokens = self.tokens
        if tokens.skip("#"):
            tokens.expect("[", "version", "=", '"0.0.5"', "]")
        name = "main" if tokens.take("def|fn", "'def @main'") == "fn" else tokens.take("@.+", "'@main'")[1:]
        inputs, attributes = self.arguments(self.parameter)
        wanted = self.type() if tokens.skip("->") else None
        tokens.expect("{")
        while tokens.skip("let") or tokens.precedes("="):
            target = tokens.take("%.+", "a name, such as %x")
            declared = self.type() if tokens.skip(":") else None
            tokens.expect("=")
            self.values[target] = _typed(self.expression(), declared)
            tokens.expect(";")
        results = leaves(_typed(self.expression(), wanted), Tensor)
        tokens.expect("}")
        if tokens.next:
            tokens.take(r"#\[metadata\]", "the metadata or the end, as only one function is supported")
        names = leaves(attributes.get("output_tensor_names"), str)
        if outputs is not None:
            names = [str(output).removeprefix("%") for output in outputs]
            for each in names:
                need(isinstance(self.values.get(f"%{each}"), Tensor), f"the function has no tensor %{each}")
            results = leaves([self.values[f"%{each}"] for each in names], Tensor)
        names = names if len(names) == len(results) else [f"output{at or ''}" for at in range(len(results))]
        return Graph.of(inputs, results, name).but(output_names=tuple(names))


def _typed(value: Value, declared: Value | None) -> Value:
    need(declared is None or repr(value) == repr(declared), f"this gives {value}, but its type says {declared}")
    return value


@np.errstate(all="ignore")
def read(text: str, origin: str, outputs: Sequence[object] | None) -> Graph:
    """The graph of a Relay function, with the tensors that `outputs` names in place of its result."""
    text = re.sub(r"\x1b\[[\d;]*m|\x1a\Z", "", text)  # a terminal's colours, and DOS's end of file
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    with quoting(text.split("\n", 10**6), origin):
        reader = _Reader(Tokens(text))
        _check_operators(Tokens(text))
        try:
            return reader.function(outputs)
        except ParseError:
            raise
        except (InvalidProgram, *MISFITS) as error:
            raise reader.tokens.fail(str(error)) from None
