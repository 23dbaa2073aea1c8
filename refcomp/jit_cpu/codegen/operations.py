"""Every scalar operation in LLVM IR, at any number of lanes, with the bits that `spec.arithmetic` defines."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from refcomp.jit_cpu.codegen.builder import Builder, Module, Value, literal, type_of
from refcomp.jit_cpu.target import CpuTarget, Isa
from refcomp.spec import elementary
from refcomp.spec.dtypes import BOOL, F16, F32, F64, HALVES, I32, INDEX, U16, U32, DType
from refcomp.spec.expr import CHOICES, COMPARISONS, Const, Expr, Op, Var, bitcast, cast, op

_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "mod": "frem"}
_FLOAT_INTRINSICS = {"min": "minimum", "max": "maximum", "abs": "fabs", "round": "rint"} | {
    name: name for name in ("fma", "sqrt", "floor", "ceil", "trunc")
}
_FOLDS = {"add": int.__add__, "sub": int.__sub__, "mul": int.__mul__}


@dataclass(frozen=True)
class Operations:
    """Writes arithmetic into one function. No operation carries a flag that would let LLVM change its result."""

    code: Builder
    module: Module
    target: CpuTarget

    def __call__(self, name: str, *operands: Value | int | float, to: DType | None = None) -> Value:
        """The operation `name`. Python numbers take the type of the last value; `to` is the type of a cast."""
        dtype = [operand for operand in operands if isinstance(operand, Value)][-1].dtype
        args = [arg if isinstance(arg, Value) else literal(arg, dtype) for arg in operands]
        # Folding here keeps an unrolled loop's indices literal, which is how an access to a register tile is known.
        if name in _FOLDS and dtype.is_int and args[0].known is not None and args[1].known is not None:
            return literal(_FOLDS[name](args[0].known, args[1].known), dtype)
        if name == "cast" and to is not None and to.is_int and dtype.is_signed and args[0].known is not None:
            return literal(args[0].known, to)
        if name in ("min", "max") and "sse2" in self.target.features and not math.isnan(limit := args[1].number):
            # LLVM would test for NaN, which fails a comparison and so stays anyway. Only between zeros do ties matter.
            wins_ties = limit == 0 and (math.copysign(1, limit) > 0) == (name == "max")
            test = ("l" if name == "max" else "g") + ("e" if wins_ties else "t")
            return self("select", self(test, *args), args[1], args[0])
        divisor = args[-1].known
        lanes = max(arg.lanes for arg in args)
        args = [self.code.splat(arg, lanes) for arg in args]
        if name in CHOICES:
            return self._instruction(f"select {args[0]}, {args[1]}, {args[2]}", args[1])
        if to is not None and name == "cast":
            return self._cast(args[0], to)
        if to is not None and name == "bitcast":
            return self._convert("bitcast", args[0], to)
        if dtype in HALVES:  # computed in float32, and rounded again
            result = self(name, *(self._cast(arg, F32) for arg in args))
            return result if name in COMPARISONS else self._cast(result, dtype)
        if name in COMPARISONS:
            return self._compare(name, *args)
        if dtype.is_float:
            return self._float(name, args)
        if name in ("div", "mod", "floordiv", "floormod"):
            return self._divide(name, args[0], args[1], divisor)
        return self._integer(name, args)

    def evaluate(self, expr: Expr, values: Mapping[Var, Value]) -> Value:
        """An expression that reads no memory."""
        if isinstance(expr, Op):
            return self(expr.name, *(self.evaluate(arg, values) for arg in expr.args), to=expr.dtype)
        if isinstance(expr, Const):
            return literal(expr.value, expr.dtype)
        assert isinstance(expr, Var)
        return values[expr]

    def _instruction(self, text: str, like: Value) -> Value:
        return Value(self.code.pure(text), like.dtype, like.lanes)

    def binary(self, instruction: str, a: Value, b: Value) -> Value:
        return self._instruction(f"{instruction} {a}, {self.code.splat(b, a.lanes).text}", a)

    def _intrinsic(self, name: str, args: list[Value], extra: str = "") -> Value:
        return self._instruction(f"call {args[0].type} @llvm.{name}({', '.join(map(str, args))}{extra})", args[0])

    def _convert(self, instruction: str, value: Value, dtype: DType) -> Value:
        wanted = type_of(dtype, value.lanes)
        text = value.text if wanted == value.type else self.code.pure(f"{instruction} {value} to {wanted}")
        return Value(text, dtype, value.lanes)

    def _compare(self, name: str, a: Value, b: Value) -> Value:
        if a.dtype.is_float:
            test = "fcmp une" if name == "ne" else f"fcmp o{name}"
        else:
            test = f"icmp {'' if name in ('eq', 'ne') else 's' if a.dtype.is_signed else 'u'}{name}"
        return Value(self.code.pure(f"{test} {a}, {b.text}"), BOOL, a.lanes)

    def _float(self, name: str, args: list[Value]) -> Value:
        if name == "mod" and args[0].dtype is F32 and args[0].lanes > 1 and self.target.has_vectors:
            return self._remainder(*args)
        if name in _FLOAT_INSTRUCTIONS:
            return self.binary(_FLOAT_INSTRUCTIONS[name], *args)
        if name in ("min", "max") and args[0].dtype is F64 and self.target.isa is Isa.THUMB:  # LLVM aborts on its own
            a, b = args
            bits = self("or" if name == "min" else "and", *(self("bitcast", arg, to=INDEX) for arg in args))
            first = self("or", self("lt" if name == "min" else "gt", a, b), self("ne", a, a))
            return self("select", self("eq", a, b), self("bitcast", bits, to=F64), self("select", first, a, b))
        if name in ("min", "max") and "sse2" in self.target.features and all(arg.text.startswith("%") for arg in args):
            return self._extreme(name, *args)
        if name in _FLOAT_INTRINSICS:
            return self._intrinsic(_FLOAT_INTRINSICS[name], args)
        if name == "neg":
            return self._instruction(f"fneg {args[0]}", args[0])
        if name == "floordiv":
            return self("floor", self("div", *args))
        if name == "floormod":
            return self("sub", args[0], self("mul", self("floordiv", *args), args[1]))
        return self._elementary(name, args)

    def _remainder(self, a: Value, b: Value) -> Value:
        """`frem` calls the C library for each lane. In float64 a quotient below 2^28 truncates rightly, as a float32
        has 24 bits, and the rest is then exact."""
        x, y = self._cast(a, F64), self._cast(b, F64)
        quotient = self("trunc", self("div", x, y))
        rest = self._intrinsic("copysign", [self._cast(self("sub", x, self("mul", quotient, y)), F32), a])
        exact = self("and", self("lt", self("abs", quotient), 2.0**28), self("eq", rest, rest))
        sides = self.code.branch(self.code.any(self("not", exact)), lambda: self.binary("frem", a, b), lambda: rest)
        incoming = ", ".join(f"[{value.text}, %{block}]" for value, block in sides if value)
        return a._replace(text=self.code.get(f"phi {a.type} {incoming}"))

    def _extreme(self, name: str, a: Value, b: Value) -> Value:
        """x86's own `min` or `max` both ways round, which differ only for NaNs and zeros. LLVM's form is slower."""
        test, bits = "lt" if name == "min" else "gt", I32 if a.dtype is F32 else INDEX
        both = [self("bitcast", self("select", self(test, x, y), x, y), to=bits) for x, y in ((a, b), (b, a))]
        if name == "min":
            return self("bitcast", self("or", *both), to=a.dtype)
        unordered = self._convert("sext", Value(self.code.pure(f"fcmp uno {a}, {b.text}"), BOOL, a.lanes), bits)
        return self("bitcast", self("or", self("and", *both), unordered), to=a.dtype)

    def _elementary(self, name: str, args: list[Value]) -> Value:
        """A call of the function's own definition, which is written once for each type and then inlined."""
        _, dtype, lanes = args[0]
        if (name, dtype, lanes) not in self.module.helpers:
            definition = elementary.definition(name, dtype)
            inner = Operations(Builder(), self.module, self.target)
            values = {param: Value(f"%x{at}", dtype, lanes) for at, param in enumerate(definition.params)}
            params = list(map(str, values.values()))
            for var, step in definition.steps:
                values[var] = inner.evaluate(step, values)
            result = inner.evaluate(definition.result, values)
            self.module.helpers[name, dtype, lanes] = self.module.define(name, params, inner.code, True, str(result))
        function = self.module.helpers[name, dtype, lanes]
        return self._instruction(f"call {args[0].type} {function}({', '.join(map(str, args))})", args[0])

    def _integer(self, name: str, args: list[Value]) -> Value:
        a, dtype = args[0], args[0].dtype
        match name:
            case "min" | "max":
                return self._intrinsic(("s" if dtype.is_signed else "u") + name, args)
            case "abs":
                return self._intrinsic("abs", args, ", i1 false") if dtype.is_signed else a
            case "neg":
                return self("sub", 0, a)
            case "not":
                return self("xor", a, dtype.highest if dtype is BOOL else -1)
            case "shl" | "shr":  # to LLVM a count past the width is poison; to us it shifts every bit out
                count = self._intrinsic("umin", [args[1], self.code.splat(literal(dtype.bits - 1, dtype), a.lanes)])
                if name == "shr" and dtype.is_signed:
                    return self.binary("ashr", a, count)
                return self("select", self("eq", count, args[1]), self.binary(name.replace("shr", "lshr"), a, count), 0)
        return self.binary(name, *args)

    def _divide(self, name: str, a: Value, b: Value, known: int | None) -> Value:
        """The hardware faults on x / 0 and MIN / -1, so it is given 1 in their place."""
        signed, positive = a.dtype.is_signed, known is not None and known > 0
        if name in ("mod", "floormod"):
            return self("sub", a, self("mul", self._divide(name.replace("mod", "div"), a, b, known), b))
        if signed and name == "floordiv" and positive:
            assert known is not None
            if known.bit_count() == 1:
                return self.binary("ashr", a, literal(known.bit_length() - 1, a.dtype))
            # For a < 0, floor(a / b) is ~(~a / b), and ~a is not negative.
            sign = self.binary("ashr", a, literal(a.dtype.bits - 1, a.dtype))
            return self("xor", self.binary("udiv", self("xor", a, sign), b), sign)
        if positive:
            return self.binary("sdiv" if signed else "udiv", a, b)
        b = self.code.frozen(b)
        edge = self("or", self("eq", b, 0), self("eq", b, -1)) if signed else self("eq", b, 0)
        quotient = self._quotient(a, self("select", edge, 1, b))
        if signed and name == "floordiv":
            rounded_up = self("and", self("ne", self("mul", quotient, b), a), self("lt", self("xor", a, b), 0))
            quotient = self("sub", quotient, self._cast(rounded_up, a.dtype))
        return self("select", edge, self("mul", a, b), quotient)  # a * b is 0 for b = 0, and -a for b = -1

    def _quotient(self, a: Value, b: Value) -> Value:
        """No vector divides integers. But a float of twice their bits is never rounded up to the next whole number."""
        if a.lanes == 1 or a.dtype.bits > 32 or not self.target.has_vectors:
            return self.binary("sdiv" if a.dtype.is_signed else "udiv", a, b)
        wide = F64 if a.dtype.bits > 16 else F32
        ratio = self("div", self._cast(a, wide), self._cast(b, wide))
        return self._convert("fptosi" if a.dtype.is_signed else "fptoui", ratio, a.dtype)

    def _cast(self, value: Value, dtype: DType) -> Value:
        source = value.dtype
        if source is dtype:
            return value
        if source in HALVES:
            return self._cast(self._widen(value), dtype)
        if dtype is BOOL:
            return self("ne", value, 0)
        if dtype in HALVES:
            return self._narrow(self._round_to_odd(value), dtype)
        if source.is_float and dtype.is_float:
            return self._fenced(self._convert("fpext" if dtype is F64 else "fptrunc", value, dtype), value)
        if dtype.is_float:
            return self._convert("sitofp" if source.is_signed else "uitofp", value, dtype)
        if source.is_float and dtype.bits <= 16:  # the limits are exact, and each select is one instruction
            value = self("select", self("ne", value, value), 0.0, value) if dtype.is_signed else value
            for test, limit in (("gt", float(dtype.lowest)), ("lt", float(dtype.highest))):
                value = self("select", self(test, value, limit), value, limit)
            return self._convert("trunc", self._convert("fptosi", value, I32), dtype)
        if source.is_float:  # out of range the conversion is poison, which no select below then picks
            result = self._convert("fptosi" if dtype.is_signed else "fptoui", value, dtype)
            result = self("select", self("ge", value, float(dtype.highest + 1)), dtype.highest, result)
            result = self("select", self("le", value, float(dtype.lowest)), dtype.lowest, result)
            return self("select", self("ne", value, value), 0, result)
        if source is not BOOL and dtype.bits < source.bits:
            return self._convert("trunc", value, dtype)
        return self._convert("sext" if source.is_signed else "zext", value, dtype)

    def _fenced(self, converted: Value, source: Value) -> Value:
        """Hide a conversion. LLVM would move it past `x > 0 ? 0 : x` as if that were a minimum, and lose a -0."""
        return self._intrinsic("arithmetic.fence", [converted]) if source.text.startswith("%") else converted

    def _round_to_odd(self, value: Value) -> Value:
        """A float32 that rounds to a 16-bit float as `value` itself would: truncated, with a sticky last bit."""
        if value.dtype is F32 or value.dtype.bits <= 16:
            return self._cast(value, F32)
        wide = Var("wide", value.dtype)  # where the cast back saturates, either answer rounds to that power of two
        nearest, size = cast(wide, F32), op("abs", wide)
        above, below = (cast(op(test, op("abs", cast(nearest, wide.dtype)), size), U32) for test in ("gt", "lt"))
        odd = op("or", bitcast(nearest, U32) - above, op("or", above, below))
        return self.evaluate(bitcast(odd, F32), {wide: value})

    def _widen(self, value: Value) -> Value:
        if value.dtype is F16 and self.target.converts_f16:
            half = value.type.replace("i16", "half")
            native = self.code.pure(f"bitcast {value} to {half}")
            wide = self.code.pure(f"fpext {half} {native} to {type_of(F32, value.lanes)}")
            return self._fenced(Value(wide, F32, value.lanes), value)
        x = Var("x", U16)
        bits = op("shl", cast(x, U32), 16)
        if value.dtype is F16:
            # Rebias the exponent by 127 - 15, or twice that for infinity and NaN. A subnormal is given the least
            # normal exponent, whose implicit 1 is then subtracted.
            size = op("shl", op("and", cast(x, U32), 0x7FFF), 13)
            tiny = bitcast(bitcast(size + (113 << 23), F32) - 2.0**-14, U32)
            normal = op("select", size >= 31 << 23, size + (224 << 23), size + (112 << 23))
            bits = op("or", op("and", bits, 1 << 31), op("select", size < 1 << 23, tiny, normal))
        return self.evaluate(bitcast(bits, F32), {x: value._replace(dtype=U16)})

    def _narrow(self, value: Value, dtype: DType) -> Value:
        """float32 to a 16-bit float. LLVM would call run-time helpers for this, which a process does not have."""
        if dtype is F16 and self.target.converts_f16:
            bits_type = type_of(F16, value.lanes)
            half = bits_type.replace("i16", "half")
            native = self.code.pure(f"fptrunc {value} to {half}")
            return Value(self.code.pure(f"bitcast {half} {native} to {bits_type}"), F16, value.lanes)
        x = Var("x", F32)
        size, dropped = bitcast(op("abs", x), I32), 13 if dtype is F16 else 16
        # To nearest, ties to even: add just under half of the last place that is kept, and that place's own bit.
        result = op("shr", size + ((1 << dropped - 1) - 1) + op("and", op("shr", size, dropped), 1), dropped)
        if dtype is F16:
            tiny = bitcast(op("abs", x) + 0.5, I32) - (126 << 23)  # the sum's last place is float16's smallest
            result = op("select", size < 113 << 23, tiny, op("min", result - (112 << 10), 0x7C00))
        result = op("select", size > 255 << 23, 0x7E00 if dtype is F16 else 0x7FC0, result)
        signed = op("or", result, op("and", op("shr", bitcast(x, I32), 16), 0x8000))
        return self.evaluate(cast(signed, U16), {x: value})._replace(dtype=dtype)
