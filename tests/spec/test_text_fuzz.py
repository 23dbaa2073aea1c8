"""Generated input for the text form. REFCOMP_TEST_SCALE multiplies the number of cases."""

import json
import math
import os
import random
import re
from itertools import count
from pathlib import Path

import pytest

from refcomp import InvalidProgram, parse
from refcomp.spec import ir
from refcomp.spec.arithmetic import SIGNATURES
from refcomp.spec.dtypes import BOOL, INDEX, DType
from refcomp.spec.expr import CHOICES, COMPARISONS, SCOPES, TRUE, Buffer, Layout, Load, Var, bitcast, cast, const, op
from refcomp.spec.fragments import HOLDERS
from refcomp.spec.limits import MAX_CHARACTERS, MAX_DEPTH, MAX_LINES
from refcomp.spec.validity import validate

SCALE = int(os.environ.get("REFCOMP_TEST_SCALE", "1"))
DTYPES = list(DType)
PLACED = re.compile(r"line \d+, column \d+: ")


class Generator:
    """Valid funcs that use every node and field."""

    def __init__(self, seed):
        self.random, self.serial = random.Random(seed), count()
        self.size = Var("n", bound=self.random.choice([9, 2**31 - 1]), least=self.random.randrange(2))

    def name(self):
        return f"{self.random.choice(['x', 'é', '_', 'min'])}{next(self.serial)}"

    def buffer(self, scratch):
        pick = self.random.choice
        shape = tuple(pick([const(3), self.size, self.size * 2 + 1]) for _ in range(self.random.randrange(3)))
        layout = Layout(((0, 8, 1),) * pick([0, len(shape) > 0]), pick([None, (1, 2, 3)])) if scratch else Layout()
        scopes = [scope for scope in SCOPES if scope not in HOLDERS or (len(shape) > 1 and layout == Layout())]
        return Buffer(self.name(), shape, pick(DTYPES), pick(scopes), layout)

    def annotations(self):
        return self.random.choice([(), (), (("a", (1, "b", (-0.5,))), ("c.d", True))])

    def indices(self, buffer, seen, depth):
        return tuple(self.expression(INDEX, seen, depth) for _ in buffer.shape)

    def expression(self, dtype, seen, depth=3):
        pick = self.random.choice
        if depth == 0 or self.random.random() < 0.2:
            special = [0.1, -0.0, math.nan] if dtype.is_float else [0]
            literal = const(pick([dtype.lowest, dtype.highest, 1, *special]), dtype)
            leaf = pick([literal, *(item for item in seen if item.dtype is dtype and (depth or type(item) is Var))])
            return Load(leaf, self.indices(leaf, seen, depth - 1)) if isinstance(leaf, Buffer) else leaf
        names = [name for name, signature in SIGNATURES.items() if dtype in signature.dtypes]
        name = pick([name for name in names if dtype is BOOL or name not in COMPARISONS] + ["cast"] * 4)
        if name == "bitcast":
            other = pick([other for other in DTYPES if other.bits == dtype.bits and other is not BOOL])
            return bitcast(self.expression(other, seen, depth - 1), dtype)
        operand = pick(DTYPES) if name in ("cast", *COMPARISONS) else dtype
        types = [BOOL, operand, operand] if name in CHOICES else [operand] * SIGNATURES[name].arity
        args = [self.expression(each, seen, depth - 1) for each in types]
        return cast(args[0], dtype) if name == "cast" else op(name, *args)

    def body(self, seen, depth):
        return tuple(self.statement(seen, depth - 1) for _ in range(self.random.randrange(3) if depth else 0))

    def statement(self, seen, depth):
        pick, var = self.random.choice, Var(self.name())
        loops = [item for item in seen if isinstance(item, Var) and item.name.startswith("i")]
        match self.random.randrange(11):
            case 0 | 1 | 2:
                var, kind = Var(f"i{var.name}"), pick([*ir.LoopKind, *[ir.LoopKind.SERIAL] * 6])
                thread = pick(ir.THREAD_AXES + ir.VIRTUAL_AXES) if kind is ir.LoopKind.BOUND else ""
                extent = pick([const(3), const(3), self.size, *loops])
                return ir.For(var, extent, self.body([*seen, var], depth), kind, thread, self.annotations())
            case 3 | 4:
                kinds = self.random.choices(["spatial", "reduce", "scan", "opaque"], [4, 4, 1, 1], k=pick(range(4)))
                values = [*loops, self.expression(INDEX, seen, 1)]
                axes = tuple(ir.Axis(Var(self.name()), kind, const(3), pick(values)) for kind in kinds)
                inside, guard = [*seen, *(axis.var for axis in axes)], pick([TRUE, self.expression(BOOL, seen)])
                return ir.Block(
                    var.name, axes, self.body(inside, depth), guard, self.body(inside, depth), self.annotations()
                )
            case 5:
                return ir.If(self.expression(BOOL, seen), self.body(seen, depth), self.body(seen, depth))
            case 6:
                condition = self.expression(BOOL, seen)
                return pick([ir.While(condition, self.body(seen, depth)), ir.Assert(condition, "no")])
            case 7:
                var = var.but(dtype=pick(DTYPES))
                return ir.Let(var, self.expression(var.dtype, seen), self.body([*seen, var], depth))
            case 8:
                buffer = self.buffer(scratch=True)
                return ir.Alloc(buffer, self.body([*seen, buffer], depth))
        buffer = pick([item for item in seen if isinstance(item, Buffer)])
        return ir.Store(buffer, self.indices(buffer, seen, 2), self.expression(buffer.dtype, seen))

    def func(self):
        params, scratch = tuple(self.buffer(False) for _ in range(4)), (self.buffer(True),)
        seen = [*params, *scratch, self.size]
        return ir.Func(
            "main", params, (self.statement(seen, 4), *self.body(seen, 4)), scratch, annotations=self.annotations()
        )


def test_generated_funcs_load_back_equal():
    for seed in range(200 * SCALE):
        func = Generator(seed).func()
        validate(func)
        assert parse(str(func)) == func, f"seed {seed}"


WORDS = [
    *"()[]{},:.=*-~@\"'\\#;\t\n\0",
    *("**", "<<", "1e999", "-1", "0", "0x" + "f" * 40, "1j", "None", "True", "...", "''", "'n'", "()", "[]", "{}"),
    *(
        "lambda: 0",
        "b''",
        "f'{x}'",
        "*A.shape",
        "**x",
        "x=1",
        "0:1",
        "T",
        "T.int64()",
        "T.handle",
        "A.view(2)",
        "A.data",
    ),
    *("match_buffer", "decl_buffer", "launch_thread", "grid", "reinterpret", "LetStmt", "init", "Range", "let", "var"),
]


def mutated(text, rng):
    tokens = re.findall(r'\w+|"[^"\n]*"|\s+|.', text)
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        at = rng.randrange(len(tokens))
        word = tokens[at][-1:].isalnum() or tokens[at][-1:] == '"'
        alike = [token for token in tokens if (token[-1:].isalnum() or token[-1:] == '"') == word]
        tokens[at] = rng.choice(["", rng.choice(WORDS), rng.choice(WORDS), rng.choice(alike), rng.choice(alike)])
    lines = "".join(tokens).split("\n")
    if rng.random() < 0.2:
        lines.insert(rng.randrange(len(lines)), rng.choice(lines))
    return "\n".join(lines)


def test_damaged_text_loads_or_gets_a_placed_error():
    rng = random.Random(0)
    rows = (Path(__file__).parents[1] / "data/tvm_printed.jsonl").read_text().splitlines()
    texts = [json.loads(row)["program"] for row in rows] + [str(Generator(seed).func()) for seed in range(16)]
    loaded = refused = 0
    for _ in range(1000 * SCALE):
        text = mutated(rng.choice(texts), rng)
        try:
            func = parse(text)
        except InvalidProgram as error:
            assert PLACED.match(str(error)) and len(str(error)) < 700, text
            refused += 1
        else:
            assert parse(str(func)) == func, text
            loaded += 1
    assert min(loaded, refused) > 50


def around(body):
    lines = body.split("\n")
    return "\n ".join(['@T.prim_func\ndef main(A: T.Buffer((4,), "int64"), B: T.Buffer((2, 2), "int64")):', *lines])


def chain(first, template, length):
    return "\n".join([first, *(template.format(new=place + 1, old=place) for place in range(length))])


HUGE = {
    "sum": around("A[0] = " + " + ".join(["A[1]"] * (MAX_DEPTH + 1))),
    "longer sum": around("A[0] = " + "1 + " * 100_000 + "1"),
    "signs": around("A[0] = " + "-" * 100_000 + "1"),
    "brackets": around("A[0] = " + "A[" * 5000 + "0" + "]" * 5000),
    "unclosed calls": around("A[0] = " + "T.max(1, " * 150 + ":"),
    "conjunction": around("assert " + " and ".join(["A[0] < 1"] * 2000)),
    "comparison": around("assert " + " < ".join(["A[0]"] * 2000)),
    "doubling comparison": around("assert " + "0 < (" * 60 + "A[0]" + ") < 1" * 60),
    "attributes": around("A[0] = T" + ".a" * 100_000),
    "indentation": around("".join(" " * depth + "if A[0]:\n" for depth in range(200))),
    "elif": around("if A[0]: pass\n" + "elif A[1]: pass\n" * 5000),
    "lets": around(chain("x0 = A[0]", "x{new} = x{old} + 1", 2000)),
    "grid": around("for " + ", ".join(f"i{n}" for n in range(2000)) + " in T.grid(" + "1, " * 2000 + "): pass"),
    "views": around(chain("V0 = A.view(4)", "V{new} = T.match_buffer(V{old}[:], (4,))", 2000) + "\nV2000[0] = 1"),
    "doubling views": around("V = B.view(4)\nA[0] = " + "V[" * 60 + "0" + "]" * 60),
    "doubling axes": around(
        "with T.block():\n " + chain("v0 = T.axis.S(4, A[0])", " v{new} = T.axis.S(4, v{old} + v{old})", 60)
    ),
    "doubling tuples": around(chain("t0 = (1, 1)", "t{new} = (t{old}, t{old})", 100) + "\nT.func_attr({'a': t100})"),
    "squares": around(chain("x0 = 3 + 0", "x{new} = x{old} * x{old}", 60)),
    "digits": around("A[0] = " + "9" * 100_000),
    "hexadecimal": around("A[0] = 0x" + "f" * 100_000),
    "shift": around("A[0] = 1 << 2**60"),
    "rank": around("C = T.alloc_buffer((" + "1, " * 1000 + "))"),
    "characters": around("pass") + " " * MAX_CHARACTERS,
    "lines": around("pass") + "\n" * MAX_LINES,
}


@pytest.mark.parametrize("name", HUGE)
def test_text_past_a_limit_is_refused_with_its_place(name):
    with pytest.raises(InvalidProgram, match=PLACED) as caught:
        parse(HUGE[name])
    assert len(str(caught.value)) < 700
