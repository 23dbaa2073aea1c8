"""The Relay reader: it calls refcomp's operators as it meets Relay's in the text."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import Sequence
from typing import Any

from refcomp.frontend.layers import MAX_ELEMENTS, MAX_OPERATORS, need
from refcomp.frontend.relay.operators import READERS
from refcomp.frontend.relay.syntax import Tokens, constants
from refcomp.spec import ops, te
from refcomp.spec.errors import InvalidProgram
from refcomp.spec.graph import Graph, leaves
from refcomp.spec.limits import MAX_RANK
from refcomp.spec.tensor import Tensor
from refcomp.spec.text.source import Misread, quoting

MAX_NESTING = 100
_NUMBER = re.compile(r"(-?(?:\d+\.?\d*(?:[eE][-+]?\d+)?|inf|nan))(?:([fiu])(8|16|32|64)?)?", re.ASCII)
_WORDS = {"True": True, "False": False, "None": None, "nullptr": None}
_SUFFIXES = {"f": "float", "i": "int", "u": "uint"}
_MISFITS = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError)


class _Reader:
    """Recursive descent. A value is a tensor or a tuple of values; `values` has them by name."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens, self.values, self.depth, self.calls = tokens, dict[str, Any](), 0, 0
        self.constants = constants(tokens)

    def check_operators(self) -> None:
        """Name every unsupported operator at once."""
        scan, missing = Tokens(self.tokens.text), dict[str, int]()
        while scan.next not in ("", "#[metadata]"):
            at, name = scan.start, scan.take()
            if scan.next == "(" and name[0].isalpha() and name not in (*READERS, "fn", "VirtualDevice", "Target"):
                missing.setdefault(name, at)
        if missing:
            raise scan.fail(f"these operators are not supported: {', '.join(sorted(missing))}", min(missing.values()))

    def nested(self, read: Any) -> Any:
        self.depth += 1
        need(self.depth <= MAX_NESTING, f"expressions nest more than {MAX_NESTING} deep")
        value = read()
        self.depth -= 1
        return value

    def count(self, what: str) -> int:
        return int(self.tokens.take("[0-9]{1,18}(i32|i64)?", what).partition("i")[0])

    def type(self) -> Any:
        """A placeholder of the type that comes next, or a tuple of them."""
        tokens, shape = self.tokens, []
        if tokens.skip("("):
            return tuple(tokens.until(")", lambda: self.nested(self.type)))
        if bracketed := tokens.skip("Tensor"):
            tokens.expect("[", "(")
            shape = tokens.until(")", lambda: self.count("a fixed extent"))
            tokens.expect(",")
        fits = len(shape) <= MAX_RANK and math.prod(n or 1 for n in shape) <= MAX_ELEMENTS
        need(fits, f"a tensor may have {MAX_RANK} axes and {MAX_ELEMENTS:,} elements")
        x = te.placeholder(shape, tokens.next or "?")
        tokens.expect(tokens.next, *["]"] * bracketed)
        return x

    def attribute(self) -> Any:
        tokens = self.tokens
        if tokens.next in ("[", "("):
            return tokens.until("]" if tokens.take() == "[" else ")", lambda: self.nested(self.attribute))
        if found := _NUMBER.fullmatch(tokens.next):
            tokens.take()
            return int(found[1]) if found[1].lstrip("-").isdigit() and found[2] != "f" else float(found[1])
        word = tokens.take(r'".*"|True|False|None|nullptr', "a number, a string or a list")
        return _WORDS.get(word, word[1:-1])

    def argument(self, positional: list[Any], named: dict[str, Any], read: Any) -> None:
        tokens = self.tokens
        if not (tokens.next.isidentifier() and re.match(r"\s*=", tokens.text[tokens.end : tokens.end + 99])):
            positional.append(read())
            return
        need(tokens.next not in named, f"{tokens.next} is given twice")
        name, _ = tokens.take(), tokens.take()
        named[name] = self.attribute()

    def call(self) -> Any:
        tokens, positional, named = self.tokens, list[Any](), dict[str, Any]()
        at, name = tokens.start, tokens.take("|".join(map(re.escape, READERS)), "an expression")
        tokens.expect("(")
        tokens.until(")", lambda: self.argument(positional, named, lambda: self.nested(self.expression)))
        self.calls += 1
        named = {key: value for key, value in named.items() if value not in (None, "", "None", "void")}
        try:
            need(self.calls <= MAX_OPERATORS, f"the model has more than {MAX_OPERATORS:,} operators")
            inspect.signature(READERS[name]).bind(*positional, **named)
            return READERS[name](*positional, **named)
        except (InvalidProgram, *_MISFITS) as error:
            reason = "an argument has the wrong type, length or value" if not isinstance(error, InvalidProgram) else ""
            raise tokens.fail(f"{name}: {reason} ({error})" if reason else f"{name}: {error}", at) from None

    def primary(self) -> Any:
        tokens = self.tokens
        if tokens.next.startswith("%"):
            name = max(
                (n for n in (tokens.next, re.sub(r"(\.\d+)+$", "", tokens.next)) if n in self.values), default=""
            )
            need(name, f"{tokens.next} is not defined")
            tokens.end = tokens.start + len(name)  # the rest picks from a tuple
            tokens.take()
            return self.values[name]
        if tokens.skip("meta"):
            tokens.expect("[", "relay.Constant", "]", "[")
            place = self.count("a number")
            need(place < len(self.constants), f"there is no constant {place}: the metadata has {len(self.constants)}")
            tokens.expect("]")
            return self.constants[place]
        if tokens.skip("("):
            parts = tokens.until(")", lambda: (self.nested(self.expression), tokens.next))
            return parts[0][0] if len(parts) == 1 and parts[0][1] == ")" else tuple(part for part, _ in parts)
        if tokens.next in ("True", "False"):
            return ops.constant(self.attribute())
        if found := _NUMBER.fullmatch(tokens.next):
            value = self.attribute()
            return ops.constant(value, _SUFFIXES.get(found[2], type(value).__name__) + (found[3] or "32"))
        return self.call()

    def expression(self) -> Any:
        value = self.primary()
        while self.tokens.skip("."):
            for place in map(int, self.tokens.take(r"[0-9]{1,9}(\.[0-9]{1,9})*", "a number").split(".")):
                need(isinstance(value, tuple) and place < len(value), f"there is no item {place} in {value}")
                value = value[place]
        return value

    def parameter(self) -> Tensor:
        name = self.tokens.take("%.+", "a parameter, such as %x")
        self.tokens.take(":", "':' and a type")
        x = self.values[name] = self.type()
        need(isinstance(x, Tensor), "a parameter must be a tensor")
        x.name = name[1:]
        return x

    def function(self, outputs: Sequence[Any] | None) -> Graph:
        tokens, inputs = self.tokens, list[Tensor]()
        if tokens.skip("#"):
            tokens.expect("[", "version", "=", '"0.0.5"', "]")
        name = "main" if tokens.take("def|fn", "'def @main'") == "fn" else tokens.take("@.+", "'@main'")[1:]
        tokens.expect("(")
        tokens.until(")", lambda: self.argument(inputs, {}, self.parameter))
        wanted = self.type() if tokens.skip("->") else None
        tokens.expect("{")
        while tokens.skip("let") or re.match(r"%\S+\s*=", tokens.text[tokens.start : tokens.end + 99]):
            target = tokens.take("%.+", "a name, such as %x")
            declared = self.type() if tokens.skip(":") else None
            tokens.expect("=")
            self.values[target] = _typed(self.expression(), declared)
            tokens.expect(";")
        results = leaves(_typed(self.expression(), wanted), Tensor)
        tokens.expect("}")
        if tokens.next:
            tokens.take(r"#\[metadata\]", "the metadata or the end, as only one function is supported")
        if outputs is None:
            return Graph.of(inputs, {f"output{at or ''}": y for at, y in enumerate(results)}, name)
        names = [str(output).removeprefix("%") for output in outputs]
        for each in names:
            need(f"%{each}" in self.values, f"the function has no tensor %{each}")
        return Graph.of(inputs, {each: self.values[f"%{each}"] for each in names}, name)


def _typed(value: Any, declared: Any) -> Any:
    need(declared is None or repr(value) == repr(declared), f"this gives {value}, but its type says {declared}")
    return value


def read(text: str, origin: str, outputs: Sequence[Any] | None) -> Graph:
    """The graph of a Relay function, with the tensors that `outputs` names in place of its result."""
    text = text.removesuffix("\x1a").replace("\r\n", "\n").replace("\r", "\n")
    with quoting(text.split("\n", 10**6), origin):
        reader = _Reader(Tokens(text))
        reader.check_operators()
        try:
            return reader.function(outputs)
        except Misread:
            raise
        except (InvalidProgram, OverflowError, ValueError) as error:
            raise reader.tokens.fail(str(error)) from None
