"""Small programs that run under TVM and `refcomp.tvm` alike. With TVM 0.27, running this module records its answers.

Each line of the file of answers has a kind, which is a method of `Prober`, a text, and TVM's answer. To add a probe,
add a line with the first two. A name such as `u8` or `f32_2x3` in a text is a seeded input of that dtype and shape.
"""

import importlib
import json
import re
from pathlib import Path

import numpy as np

ANSWERS = Path(__file__).parent / "data" / "tvm_answers.jsonl"
_INPUT = re.compile(r"\b([fiub])(\d+)([a-z]?)(?:_([\dx]*))?\b")
INDEXED = r"\g<0>[i]"
_KINDS = {"f": "float", "i": "int", "u": "uint"}
_FLOATS = [-2.5, 0.5, 1.5, 2.5, -0.1, 0.1, 100.3, -7.0]
_INTEGERS = [-7, 3, 100, -128, 127, 1, -1, 6]


def inputs(text):
    """The arrays that a probe names. The letter `p` makes one small and positive, `m` masks it, and others vary it."""
    arrays = {}
    for found in _INPUT.finditer(text):
        kind, bits, letter, shape = found.groups()
        shape = (8,) if shape is None else tuple(map(int, filter(None, shape.split("x"))))
        values = [1, 2, 3, 2, 1, 3, 1, 2] if letter == "p" else _FLOATS if kind == "f" else _INTEGERS
        count = int(np.prod(shape))
        order = np.random.RandomState(ord(letter or "a")).permutation(max(count, 8))[:count] % 8
        data = np.full(count, -np.inf) if letter == "m" else np.array(values)[order]
        arrays[found[0]] = (data > 1 if kind == "b" else data.astype(_KINDS[kind] + bits)).reshape(shape)
    return arrays


class Prober:
    """Runs probes under the package `root`."""

    def __init__(self, root, target):
        self.tvm, self.target = importlib.import_module(root), target
        self.names = {name: importlib.import_module(f"{root}.{name}") for name in ("te", "tirx", "topi", "relax")}
        self.names |= {"tvm": self.tvm, "np": np, "T": self.names["tirx"], "R": self.names["relax"].op}
        self.te, self.relax = self.names["te"], self.names["relax"]

    def answer(self, kind, text):
        """The dtype, shape and values of each result."""
        results = getattr(self, kind)(text, inputs(text))
        return [[str(y.dtype), list(y.shape), y.ravel().tolist()] for y in map(np.asarray, results)]

    def _call(self, func, arrays, types):
        results = [self.tvm.runtime.tensor(np.zeros(shape, dtype)) for shape, dtype in types]
        self.tvm.compile(func, self.target)(*map(self.tvm.runtime.tensor, arrays.values()), *results)
        return [y.numpy() for y in results]

    def tensors(self, text, arrays):
        """An expression of te tensors."""
        given = {name: self.te.placeholder(x.shape, str(x.dtype), name) for name, x in arrays.items()}
        found = eval(text, self.names | given)
        found = [found] if isinstance(found, self.te.Tensor) else list(found)
        types = [([int(n) for n in y.shape], str(y.dtype)) for y in found]
        return self._call(self.te.create_prim_func([*given.values(), *found]), arrays, types)

    def element(self, text, arrays):
        """The element `i` of a te.compute."""
        return self.tensors(f"te.compute((8,), lambda i: {_INPUT.sub(INDEXED, text)})", arrays)

    def script(self, text, arrays):
        """The same in TVMScript, stored as float64."""
        return self.statements(f"for i in range(8):\n    Y[i] = {_INPUT.sub(INDEXED, text)}", arrays)

    def statements(self, text, arrays):
        """The body of a func that writes `Y`."""
        params = "".join(f'{name}: T.Buffer({x.shape}, "{x.dtype}"), ' for name, x in arrays.items())
        source = f'@T.prim_func(s_tir=True)\ndef main({params}Y: T.Buffer((8,), "float64")):\n    '
        return self._call(self.tvm.script.from_source(source + text.replace("\n", "\n    ")), arrays, [(8, "float64")])

    def graph(self, text, arrays):
        """An expression of Relax variables."""
        given = {name: self.relax.Var(name, self.relax.TensorType(x.shape, str(x.dtype))) for name, x in arrays.items()}
        builder = self.relax.BlockBuilder()
        with builder.function("main", list(given.values())):
            builder.emit_func_output(builder.emit(eval(text, self.names | given | {"bb": builder})))
        machine = self.relax.VirtualMachine(self.tvm.compile(builder.get(), self.target), self.tvm.cpu())
        found = machine["main"](*map(self.tvm.runtime.tensor, arrays.values()))
        return [y.numpy() for y in ([found] if hasattr(found, "numpy") else found)]

    def python(self, text, arrays):
        """A value that a program computes while it builds or schedules."""
        x, k = self.te.placeholder((4, 96), name="X"), self.te.reduce_axis((0, 96), "k")
        y = self.te.compute((4, 96), lambda i, j: x[i, j] + 1.0, name="Y")
        z = self.te.compute((4,), lambda i: self.te.sum(y[i, k], axis=k), name="Z")
        sch = self.tvm.s_tir.Schedule(self.te.create_prim_func([x, z]))
        loops = sch.get_loops(sch.get_sblock("Y"))
        rows, extent = (sch.get(loop).extent for loop in loops)
        given = {"X": x, "Z": z, "k": k, "sch": sch, "loops": loops, "rows": rows, "extent": extent}
        return [eval(text, self.names | arrays | given | {"n": self.te.var("n")})]


def recorded():
    return [json.loads(line) for line in ANSWERS.read_text("utf-8").splitlines()]


if __name__ == "__main__":
    prober = Prober("tvm", "llvm")
    lines = [
        json.dumps([kind, text, prober.answer(kind, text)], separators=(",", ":")) for kind, text, *_ in recorded()
    ]
    ANSWERS.write_text("\n".join(lines) + "\n", "utf-8")
