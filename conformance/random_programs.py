"""Small random funcs, as TVMScript, with the results that plain Python loops give for them.

A program is a chain of stages over matrices. Its recipe is a list of numbers for each stage, and any numbers make a
valid program: smaller ones make a simpler program, which is how a failure shrinks.
"""

import itertools
import re
from dataclasses import dataclass, replace
from functools import partial
from operator import methodcaller
from types import SimpleNamespace

import ml_dtypes
import numpy as np

EXTENTS = (2, 1, 3, 4, 4, 4, 3, 5, 6, 6, 8, 2, 7, 4, 6, 3, 5, 1, 8, 4, 4, 6, 2, 3, 5, 6, 4, 0)
DTYPES = ("int32", "float32", "float32", "int32", "float32", "int32", "float16", "int8", "float64", "int64", "uint8")
NAMES = "BCDE"
"""What the stages of a chain call their results. The input is A."""
QUIRKS = {
    "": "{extent}, {loop}",
    "reversed": "{extent}, {extent} - 1 - {loop}",
    "too short": "1, {loop}",
    "too long": "{extent} + 1, {loop}",
    "missing": "",
}
"""The extent that an axis declares, and its value."""


@dataclass
class Tensor:
    """A buffer. An extent is a number, or the text of an expression of the size `n`."""

    name: str
    shape: tuple
    dtype: str
    below: object = None
    """The extent that its contents index, if they do."""


@dataclass
class Nest:
    """Loops around one block. In its statements, `{i}` stands for the axis that the loop `i` is bound to."""

    name: str
    loops: dict
    kinds: str
    body: list
    init: str = ""
    guard: str = ""
    quirk: str = ""
    """How the axis of `i` is written, if not plainly: one of QUIRKS."""
    branch: str = ""
    """A test of data that the whole nest stands under."""

    def lines(self):
        loops = {axis: f"{self.name.lower()}_{axis}" for axis in self.loops}
        axes = {axis: loops[axis] if (axis, self.quirk) == ("i", "missing") else f"v{axis}" for axis in loops}
        inside = []
        for (axis, extent), kind in zip(self.loops.items(), self.kinds, strict=True):
            bound = QUIRKS[self.quirk if axis == "i" else ""].format(extent=extent.format(**loops), loop=loops[axis])
            inside += [f"v{axis} = T.axis.{'spatial' if kind == 'S' else 'reduce'}({bound})"] * bool(bound)
        inside += [f"T.where({self.guard.format(**loops)})"] * bool(self.guard)
        inside += ["with T.init():", f"    {self.init.format(**axes)}"] * bool(self.init)
        return self._within(loops, f'with T.sblock("{self.name}"):', inside + [x.format(**axes) for x in self.body])

    def python(self):
        """The same nest, for `exec`."""
        loops = {axis: axis for axis in self.loops}
        axes = loops | {"i": f"({self.loops['i']} - 1 - i)" if self.quirk == "reversed" else "i"}
        first = " and ".join(f"{axes[axis]} == 0" for axis, kind in zip(loops, self.kinds, strict=True) if kind == "R")
        inside = [f"if {first or True}: {self.init}"] * bool(self.init) + self.body
        head = f"if {self.guard.format(**loops) or True}:"
        return self._without_terms(head, axes) + self._within(loops, head, [x.format(**axes) for x in inside])

    def _without_terms(self, head, axes):
        """The init of each element whose reduce loops have no iteration."""
        summed = [axis for axis, kind in zip(self.loops, self.kinds, strict=True) if kind == "R"]
        if not self.init or not summed:
            return []
        loops = {axis: axis for axis in self.loops}
        empty = " or ".join(f"{self.loops[axis].format(**loops)} <= 0" for axis in summed)
        once = replace(self, loops=self.loops | dict.fromkeys(summed, "1"))
        return once._within(loops, head, [f"if {empty}: {self.init.format(**axes)}"])

    def _within(self, loops, head, inside):
        heads = [f"if {self.branch}:"] * bool(self.branch)
        heads += [f"for {loops[axis]} in range({extent.format(**loops)}):" for axis, extent in self.loops.items()]
        return ["    " * min(at, len(heads) + 1) + line for at, line in enumerate([*heads, head, *inside])]


class Program:
    """The program of a recipe. Numbers that the recipe lacks are drawn from `rng` and added to it, or else are 0."""

    def __init__(self, recipe, rng=None):
        self.recipe, self._rng = recipe, rng
        self.params, self.scratch, self.nests, self.matrices = [], [], [], []
        self._begin("A")
        self.family = self.pick(*["chain"] * 57, "dot", "dot", "wmma", *["plain"] * 3, *["sizes"] * 3)
        self.size = self.pick(*[None] * 24, "bound=5", "bound=5, least=1", "bound=12")
        self.repeated = self.pick(*[0] * 9, 1, 2, 3)
        """How many of the last nests stand together in a loop of two iterations."""
        if self.family != "chain":
            self.size, self.repeated = None, 0
            result = {"dot": dot_tiles, "wmma": wmma_tiles, "plain": plain_loops, "sizes": by_sizes}[self.family](self)
        else:
            shape = ("n" if self.size else self.extent(), self.extent())
            self.matrices.append(result := self.given(shape, self.pick(*DTYPES)))
            for name in [name for name in NAMES if name in recipe]:
                self._begin(name)
                self.matrices.append(result := self.pick(*STAGES)(self, result))
        if result in self.scratch:
            self.params.append(self.scratch.pop(self.scratch.index(result)))

    def _begin(self, name):
        self.name, self._numbers, self._used = name, self.recipe.setdefault(name, []), 0

    def pick(self, *options):
        """One of the options, of which the first is the simplest."""
        if self._used == len(self._numbers):
            self._numbers.append(self._rng.randrange(len(options)) if self._rng else 0)
        self._used += 1
        return options[self._numbers[self._used - 1] % len(options)]

    def extent(self):
        return self.pick(*EXTENTS)

    def _tensor(self, home, shape, dtype, below=None):
        taken = sum(tensor.name[0] == self.name for tensor in self.params + self.scratch)
        home.append(Tensor(f"{self.name}{taken or ''}", shape, dtype, below))
        return home[-1]

    def given(self, shape, dtype, below=None):
        """A new parameter."""
        return self._tensor(self.params, shape, dtype, below)

    def fresh(self, shape, dtype):
        """A new buffer for a stage to write whole."""
        return self._tensor(self.pick(*[self.scratch] * 7, self.params), shape, dtype)

    def like(self, x):
        """An earlier matrix of the same shape and dtype, perhaps `x` itself, or a new parameter."""
        earlier = [each for each in self.matrices if (each.shape, each.dtype) == (x.shape, x.dtype)]
        return self.pick(*earlier, None) or self.given(x.shape, x.dtype)

    def nest(self, target, loops, body, init="", kinds=None, guard="", **tensors):
        """Add a nest that writes Y, the `target`. Other capitals are `tensors`, and #2 is a literal of Y's dtype."""

        def spelled(text):
            text = re.sub(r"#(\d+)", rf"T.{target.dtype}(\1)", re.sub(r"\b([ijkr])\b", r"{\1}", str(text)))
            return re.sub(r"\b([A-Z])\[", lambda found: f"{(tensors | {'Y': target})[found[1]].name}[", text)

        taken = sum(nest.name.split("x")[0] == target.name for nest in self.nests)
        quirk = "" if kinds else self.pick(*[""] * 24, *QUIRKS)
        optional = (taken or target in self.params) and not {0, "n"} & set(self.params[0].shape)
        branch = self.pick(*[""] * 7, "A[0, 0] > 0", "A[0, 0] <= 0") if optional and self.family == "chain" else ""
        kinds = kinds or "".join("S" if axis in "ij" else "R" for axis in loops)
        lines = [spelled(line) for line in body.split("\n")]
        loops = {axis: spelled(extent) for axis, extent in loops.items()}
        self.nests.append(
            Nest(target.name + "x" * taken, loops, kinds, lines, spelled(init), spelled(guard), quirk, branch)
        )
        return target

    def map(self, shape, dtype, value, **tensors):
        """A new matrix with the element `value` at i, j."""
        return self.nest(self.fresh(shape, dtype), grid(shape), f"Y[i, j] = {value}", **tensors)

    def _body(self, spell):
        once = len(self.nests) - min(self.repeated, len(self.nests))
        again = [f"    {line}" for nest in self.nests[once:] for line in spell(nest)]
        return (
            [line for nest in self.nests[:once] for line in spell(nest)] + ["for t in range(2):"] * bool(again) + again
        )

    def __str__(self):
        params = ", ".join(f"{x.name}: T.Buffer({x.shape}, {x.dtype!r})" for x in self.params).replace("'", '"')
        lines = [f"n = T.int64({self.size})"] * bool(self.size)
        lines += [
            f"{x.name} = T.sblock_alloc_buffer({x.shape}, ".replace("'", "") + f'"{x.dtype}")' for x in self.scratch
        ]
        lines += self._body(methodcaller("lines")) or ["T.evaluate(0)"]
        return "\n    ".join([f"@T.prim_func\ndef main({params}):", *lines]) + "\n"

    def example(self, n=3):
        """Small whole arguments, what they become, and how far off a float may be if its sums are regrouped."""
        rng, arrays = np.random.default_rng(0), {}
        for x in self.params + self.scratch:
            shape = [eval(str(extent), {"n": n}) for extent in x.shape]
            low, high = (-3, 4) if x.below is None else (0, max(eval(str(x.below), {"n": n}), 1))
            arrays[x.name] = rng.integers(low, high, shape).astype(x.dtype)
        args = {x.name: arrays[x.name].copy() for x in self.params}
        memories = {name: _Memory(array) for name, array in arrays.items()}
        with np.errstate(all="ignore"):
            exec("\n".join(self._body(methodcaller("python"))), {"T": _T, "n": n, **memories})
        return args, {name: arrays[name] for name in args}, max(memory.error() for memory in memories.values())


class _Memory:
    """An array that remembers what it has held. Only the unused side of an if_then_else reads outside it."""

    def __init__(self, array):
        self.array, self.held = array, [0]

    def __getitem__(self, indices):
        try:
            return self.array[indices]
        except IndexError:
            return self.array.dtype.type(0)

    def __setitem__(self, indices, value):
        self.array[indices] = value
        self.held.append(value)

    def error(self):
        """Sums of small whole numbers are exact in any order. Others get a few roundings of the largest."""
        if self.array.dtype.kind != "f":
            return 0
        held, eps = np.abs(np.array(self.held, np.float64)), float(ml_dtypes.finfo(self.array.dtype).eps)
        error = 16 * eps * np.nan_to_num(held.max(), nan=np.inf, posinf=np.inf)
        return 0 if error < 1 and (held == held.round()).all() else float(error)


_T = SimpleNamespace(
    **{dtype: np.dtype(dtype).type for dtype in (*DTYPES, "int16")},
    max=np.maximum,
    min=np.minimum,
    exp=np.exp,
    Select=lambda test, value, other: value if test else other,
    Cast=lambda dtype, value: np.array(value).astype(dtype)[()],
    if_then_else=lambda test, value, other: value if test else other,
)


def grid(shape, **more):
    return dict(zip("ij", shape, strict=True)) | more


def extent_of(text):
    return text if "n" in text else max(eval(text), 0)


def elementwise(p, x):
    forms = (
        "X[i, j] + #1",
        "X[i, j] + Z[i, j]",
        "X[i, j] * #2 - Z[i, j]",
        "T.max(X[i, j], #0)",
        "X[i, j] * Z[i, j] + #1",
    )
    form = p.pick(*forms)
    return p.map(x.shape, x.dtype, form, X=x, Z=p.like(x) if "Z" in form else x)


def moved(p, x):
    """A transpose, a flip, a shift, a slice, a repeat, a rotation, a diagonal, or a matrix plus its mirror image."""
    rows, columns = x.shape
    shape, value = p.pick(
        ((columns, rows), "X[j, i]"),
        (x.shape, f"X[{rows} - 1 - i, j]"),
        ((rows, extent_of(f"({columns}) // 2")), "X[i, 2 * j + 1]"),
        ((rows, extent_of(f"({columns}) * 2")), "X[i, j // 2]"),
        (x.shape, f"X[i, T.min(j + 1, {columns} - 1)]"),
        (x.shape, f"X[i, j] - X[i, {columns} - 1 - j]"),
        (x.shape, "X[i, j] + X[0, j]"),
        (x.shape, f"X[i, (j + 1) % {columns}]" if isinstance(columns, int) and columns else "X[i, j]"),
    )
    return p.map(shape, x.dtype, value, X=x)


def reshape(p, x):
    rows, columns = x.shape
    if not isinstance(columns, int) or not columns:
        return elementwise(p, x)
    if p.pick(False, True):
        y = p.fresh((1, extent_of(f"({rows}) * {columns}")), x.dtype)
        return p.nest(y, grid(x.shape), f"Y[0, i * {columns} + j] = X[i, j]", X=x)
    return p.map((extent_of(f"({rows}) * {columns}"), 1), x.dtype, f"X[i // {columns}, i % {columns}]", X=x)


def cast(p, x):
    dtype = p.pick(*(("float64", "float32") if "float" in x.dtype else ("int32", "int8", "int64")))
    return p.map(x.shape, dtype, f'T.Cast("{dtype}", X[i, j])', X=x)


def matmul(p, x):
    """It starts from a constant, from a bias, or from what its output held. A bias may follow."""
    shape, start = (x.shape[0], p.extent()), p.pick("#0", "#0", "#0", "#1", "Z[i, j]", "")
    flipped = p.pick(False, False, True)
    y = (p.fresh if start else p.given)(shape, x.dtype)
    start = start if x.shape[1] and x.shape[1] != "n" else ""
    if not start and y in p.scratch:
        p.nest(y, grid(shape), "Y[i, j] = #0")
    w = p.given((x.shape[1], shape[1])[:: -1 if flipped else 1], x.dtype)
    update = f"Y[i, j] = Y[i, j] + X[i, k] * W[{'j, k' if flipped else 'k, j'}]"
    z = p.given(shape, x.dtype) if "Z" in start else x
    p.nest(y, grid(shape, k=x.shape[1]), update, start and f"Y[i, j] = {start}", X=x, W=w, Z=z)
    return p.map(shape, x.dtype, "X[i, j] + Z[i, j]", X=y, Z=p.like(y)) if p.pick(False, True) else y


def padded(p, x, width=2):
    rows, columns = x.shape
    value = f"T.if_then_else(1 <= j and j < {columns} + 1, X[i, j - 1], #{p.pick(0, 0, 1)})"
    return p.map((rows, extent_of(f"{columns} + {width}")), x.dtype, value, X=x)


def _window(p, x, width):
    """A matrix that windows fit in, the number of windows along its rows, and their stride."""
    if not isinstance(x.shape[1], int) or x.shape[1] < width or p.pick(False, True):
        return padded(p, x, width - 1), x.shape[1], 1
    stride = p.pick(1, 1, 2)
    return x, (x.shape[1] - width) // stride + 1, stride


def convolution(p, x):
    taps, dilation = p.pick(2, 3, 3), p.pick(1, 1, 1, 2)
    x, count, stride = _window(p, x, (taps - 1) * dilation + 1)
    height = p.pick(1, 2) if isinstance(x.shape[0], int) and x.shape[0] > 1 else 1
    shape = (extent_of(f"{x.shape[0]} - 1") if height == 2 else x.shape[0], count)
    update = f"Y[i, j] = Y[i, j] + X[i + r, j * {stride} + k * {dilation}] * W[r, k]"
    y, w = p.fresh(shape, x.dtype), p.given((height, taps), x.dtype)
    return p.nest(y, grid(shape, r=height, k=taps), update, "Y[i, j] = #0", X=x, W=w)


def pooling(p, x):
    width, kind = p.pick(2, 3), p.pick("max", "min")
    x, count, stride = _window(p, x, width)
    update, shape = f"Y[i, j] = T.{kind}(Y[i, j], X[i, j * {stride} + k])", (x.shape[0], count)
    start = p.pick("#2", f"X[i, j * {stride}]")
    return p.nest(p.fresh(shape, x.dtype), grid(shape, k=width), update, f"Y[i, j] = {start}", X=x)


def stencil(p, x):
    x, count, _ = _window(p, x, 3)
    if isinstance(x.shape[0], int) and x.shape[0] > 1 and p.pick(False, True):
        return p.map((x.shape[0] - 1, count), x.dtype, "X[i, j] + X[i + 1, j + 2] - X[i + 1, j]", X=x)
    return p.map((x.shape[0], count), x.dtype, "X[i, j] + X[i, j + 1] - X[i, j + 2]", X=x)


def reduction(p, x):
    """Of rows. Some updates cannot be regrouped, and some are guarded, so that the init may not run."""
    forms = "Y[i, 0] + X[i, k]", "T.max(Y[i, 0], X[i, k])", "X[i, k] - Y[i, 0]", "Y[i, 0] * #2 + X[i, k]"
    update, guard = (
        p.pick(*forms, *forms[:2], "Y[i, 0] - X[i, k]", f"Y[i, 0] {'*' if 'float' in x.dtype else '^'} X[i, k]"),
        p.pick("", "", "", "", "k != 1", "k >= 1", "k <= i"),
    )
    y = p.fresh((x.shape[0], 1), x.dtype)
    if guard == "k >= 1" or not isinstance(x.shape[1], int) or not x.shape[1]:
        p.nest(y, grid(y.shape), "Y[i, j] = #3")
    loops = dict([("i", x.shape[0]), ("k", x.shape[1])][:: p.pick(1, 1, -1)])
    p.nest(y, loops, f"Y[i, 0] = {update}", f"Y[i, 0] = #{p.pick(0, 0, 1)}", guard=guard, X=x)
    return p.map(x.shape, x.dtype, "X[i, j] - Z[i, 0]", X=x, Z=y) if p.pick(False, True) else y


def softmax(p, x):
    if x.dtype not in ("float32", "float64") or not isinstance(x.shape[1], int) or not x.shape[1]:
        return reduction(p, x)
    loops, column = {"i": x.shape[0], "k": x.shape[1]}, (x.shape[0], 1)
    top = p.nest(p.fresh(column, x.dtype), loops, "Y[i, 0] = T.max(Y[i, 0], X[i, k])", "Y[i, 0] = X[i, 0]", X=x)
    weights = p.map(x.shape, x.dtype, "T.exp(X[i, j] - Z[i, 0])", X=x, Z=top)
    total = p.nest(p.fresh(column, x.dtype), loops, "Y[i, 0] = Y[i, 0] + X[i, k]", "Y[i, 0] = #0", X=weights)
    return p.map(x.shape, x.dtype, "X[i, j] / Z[i, 0]", X=weights, Z=total)


def in_place(p, x):
    """Overwrites any earlier matrix, or a part of it, often between a write of `x` and the read of it."""
    y = p.pick(*p.matrices)
    value = p.pick("Y[i, j] + #1", "#2", f"Y[i, {y.shape[1]} - 1 - j] + #1", "Y[i, j] * #2 + Z[i, j]", "Z[i, j]")
    guard = p.pick("", "", "j < 1", "i <= j", "j % 2 == 1", "Y[i, j] > #0")
    p.nest(y, grid(y.shape), f"Y[i, j] = {value}", guard=guard, Z=p.like(y) if "Z" in value else y)
    return elementwise(p, x) if x in p.scratch else x


def recurrence(p, x):
    """A scan or a wavefront, whose axes claim to be spatial or reducing."""
    last = f"{x.shape[1]} - 1"
    test, value = p.pick(
        ("j > 0", "Y[i, j - 1]"),
        ("i > 0", "Y[i - 1, j]"),
        ("i > 0 and j > 0", "Y[i - 1, j] - Y[i, j - 1]"),
        (f"i > 0 and j < {last}", "Y[i - 1, j + 1]"),
        ("j > 1", "Y[i, j - 2]"),
    )
    body = f"Y[i, j] = T.if_then_else({test}, {value}, #0) + X[i, j]"
    return p.nest(p.fresh(x.shape, x.dtype), grid(x.shape), body, kinds=p.pick("SS", "SS", "SR", "RS"), X=x)


def lying_sum(p, x):
    """A sum over an axis that claims to be spatial, or the last of many stores to one element."""
    y = p.map((x.shape[0], 1), x.dtype, "#0")
    body = p.pick("Y[i, 0] = Y[i, 0] + X[i, j]", "Y[i, 0] = X[i, j]", "Y[i // 2, 0] = X[i, j]")
    return p.nest(y, grid(x.shape), body, X=x)


def triangle(p, x):
    """A sum whose length depends on an outer loop."""
    update = "Y[i, j] = Y[i, j] + X[i, k]"
    return p.nest(p.fresh(x.shape, x.dtype), grid(x.shape, k="j + 1"), update, "Y[i, j] = #0", X=x)


def gather(p, x):
    """A gather, a scatter or a histogram."""
    if not isinstance(x.shape[1], int) or not x.shape[1]:
        return moved(p, x)
    form = p.pick("", "", "Y[i, Z[j]] = X[i, j]", "Y[i, Z[j]] = Y[i, Z[j]] + X[i, j]")
    places = p.given((x.shape[1],), "int32", below=x.shape[1])
    if not form:
        return p.map(x.shape, x.dtype, "X[i, Z[j]]", X=x, Z=places)
    return p.nest(p.map(x.shape, x.dtype, "#0"), grid(x.shape), form, X=x, Z=places)


def statements(p, x):
    """A block of two stores, or with a named value or a branch."""
    two = "Y[i, j] = X[i, j]\nZ[i, j] = Y[i, j] + Z[i, j]"
    body = p.pick(
        two, "x = X[i, j] + #1\nY[i, j] = x * x", "if Z[i, j] > #0:\n    Y[i, j] = X[i, j]\nelse:\n    Y[i, j] = #1"
    )
    return p.nest(p.fresh(x.shape, x.dtype), grid(x.shape), body, X=x, Z=p.given(x.shape, x.dtype))


def joint(p, x):
    """A reduction of rows with several outputs. The last two forms only look as if they could be regrouped."""
    if not isinstance(x.shape[1], int) or not x.shape[1]:
        return elementwise(p, x)
    place, pick = f'T.Cast("{x.dtype}", k)', "Z[i, 0] = T.Select(X[i, k] {} Y[i, 0], {}, Z[i, 0])\nY[i, 0] = {}".format
    forms = [
        "x = X[i, k]\nY[i, 0] = Y[i, 0] + x\nZ[i, 0] = T.max(Z[i, 0], x * x)",
        pick(">", place, "T.max(Y[i, 0], X[i, k])"),
        pick("<=", "X[i, 0] - X[i, k] * X[i, k] + " + place, "T.min(Y[i, 0], X[i, k])"),
        pick(f"> Y[i, 0] or Z[i, 0] < {place} and X[i, k] ==", place, "T.max(Y[i, 0], X[i, k])"),
        f"if X[i, k] >= Y[i, 0]:\n    Y[i, 0] = X[i, k]\n    Z[i, 0] = {place}",
        pick(">", place, "X[i, k]"),
        "Z[i, 0] = Z[i, 0] + X[i, k]\nY[i, 0] = Y[i, 0] + Z[i, 0]",
    ]
    if x.dtype in ("float32", "float64"):
        forms[5:5] = [
            "x = T.max(Z[i, 0], X[i, k])\nY[i, 0] = Y[i, 0] * T.exp(Z[i, 0] - x) + T.exp(X[i, k] - x)\nZ[i, 0] = x",
            "Z[i, 0] = Z[i, 0] + #1\nY[i, 0] = Y[i, 0] + (X[i, k] - Y[i, 0]) / Z[i, 0]",
        ]
    y, z = p._tensor(p.scratch, column := (x.shape[0], 1), x.dtype), p.fresh(column, x.dtype)
    start, guard = f"Y[i, 0] = #{p.pick(0, 1)}; Z[i, 0] = #{p.pick(0, 2)}", p.pick("", "", "", "k != 1")
    p.nest(y, {"i": x.shape[0], "k": x.shape[1]}, p.pick(*forms), start, guard=guard, X=x, Z=z)
    return p.map(x.shape, x.dtype, "X[i, j] + W[i, 0] - Z[i, 0]", X=x, W=y, Z=z)


STAGES = (
    *(elementwise, moved, reshape, cast, matmul, padded, convolution, pooling, stencil, reduction, softmax),
    *(in_place, recurrence, lying_sum, triangle, gather, statements),
    *(elementwise, elementwise, moved, matmul, matmul, convolution, stencil, reduction, in_place, in_place),
    *(joint, joint, joint),
)


def _product(p, sides, left, right, total, flipped):
    rows, columns, depth = sides
    x, w = p.given((rows, depth), left), p.given((columns, depth) if flipped else (depth, columns), right)
    factors = [f'T.Cast("{total}", {load})' for load in ("X[i, k]", "W[j, k]" if flipped else "W[k, j]")]
    update = f"Y[i, j] = Y[i, j] + {factors[0]} * {factors[1]}"
    return p.nest(p.given((rows, columns), total), grid(sides[:2], k=depth), update, "Y[i, j] = #0", X=x, W=w)


def dot_tiles(p):
    """A matmul that an x86 dot product fits, or nearly fits."""
    left, right, lanes, depth = p.pick(("int16", "int16", 4, 2), ("uint8", "int8", 16, 4))
    sides = p.pick(1, 2), lanes * p.pick(1, 1, 2) + p.pick(0, 0, 0, 0, 1), depth * p.pick(1, 2) + p.pick(0, 0, 0, 0, 1)
    return _product(p, sides, left, right, "int32", p.pick(True, True, True, False))


def wmma_tiles(p):
    """A matmul that the tensor cores fit, or nearly fit."""
    operand, total = p.pick(("int8", "int32"), ("float16", "float32"), ("float16", "float16"))
    sides = [16, 16, 16]
    sides[p.pick(0, 1, 2)] += p.pick(0, 16, 16, 16, 16, 4)
    return _product(p, sides, operand, operand, total, p.pick(False, True))


def by_sizes(p):
    """Two stages in which every extent depends on the size."""
    p.size = p.pick("bound=5", "bound=5, least=1", "bound=12")
    x = p.given(("n", p.pick("n", "n + 1", "n * 2", "(n + 1) // 2")), p.pick("int32", "float32"))
    for name in "BC":
        p.matrices.append(x)
        p._begin(name)
        x = p.pick(elementwise, moved, reduction, in_place, recurrence, lying_sum)(p, x)
    return x


@dataclass
class Plain:
    """Statements with no block, which read the same in TVMScript and in Python."""

    text: list
    name: str = ""

    def lines(self):
        return self.text

    python = lines


def plain_loops(p):
    """Stores before, within and after an inner loop. Some start a sum or use a temporary, and some cannot be parted."""
    rows, depth = max(p.extent(), 1), p.extent()
    p.given((rows + 1, depth), "int32")
    p.given((rows + 1,), "int32")
    result = p.given((rows + 1,), "int32")
    p._tensor(p.scratch, (1,), "int32")
    total = p.pick("A2[i]", "A3[0]", "A2[i]", "A2[0]")
    start = p.pick("0", "A1[i]", "A1[i + 1]")
    term = p.pick("A[i, k]", "A[i, k] * A1[i]", "A1[i + 1]", "A2[i + 1]")
    last = p.pick(f"A1[i] = {total}", f"A1[i + 1] = {total}", f"A2[i] = {total} * 2")
    between = [p.pick("A1[i] = A1[i] + 1", f"A1[i] = {total}")] * p.pick(0, 0, 1)
    body = [f"{total} = {start}", *between, f"for k in range({depth}):", f"    {total} = {total} + {term}", last]
    p.nests.append(Plain([f"for i in range({rows}):", *(f"    {line}" for line in body)]))
    return result


def random_program(rng):
    """A program of up to four stages."""
    return Program({name: [] for name in NAMES[: rng.choice((1, 1, 2, 2, 2, 3, 3, 4))]}, rng)


def simplifications(recipe):
    """Functions that copy a recipe: first with a stage less, then with one number lower."""

    def without(name, recipe):
        return {other: list(numbers) for other, numbers in recipe.items() if other != name}

    def lowered(name, at, most, recipe):
        copy = without(None, recipe)
        if name in copy:
            copy[name][at] = min(copy[name][at], most)
        return copy

    yield from (partial(without, name) for name in reversed(NAMES) if name in recipe)
    for most, name in itertools.product(range(3), list(recipe)):
        yield from (partial(lowered, name, at, most) for at in range(len(recipe[name])))
