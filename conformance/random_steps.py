"""Random schedule steps, as lines of a trace. Most fit the program as it stands, and some are meant not to."""

from refcomp import ScheduleError
from refcomp.lowering import edit
from refcomp.schedule.schedule import PRIMITIVES
from refcomp.spec.expr import Const, Load
from refcomp.spec.instructions import INSTRUCTIONS
from refcomp.spec.instructions.wmma import SPELLING
from refcomp.spec.ir import Block, For, Store, statements
from refcomp.spec.node import find

NONSENSE = (
    None,
    -1,
    0,
    10**6,
    2**62,
    2**70,
    1.5,
    True,
    "",
    "nothing",
    "root",
    [],
    [None, None],
    [0],
    ("read", 9),
    [[]],
)
NOTES = ("pipeline_stages", 2), ("pipeline_stages", 3), ("prefetch", ("A", 4, 8)), ("unknown", 1.5), ("unknown", "text")
THREADS = (
    *["threadIdx.x"] * 4,
    *["blockIdx.x"] * 3,
    "threadIdx.y",
    "threadIdx.y",
    "threadIdx.z",
    "blockIdx.y",
    "vthread",
)


class Text(str):
    """An argument that is written as it stands."""

    __repr__ = str.__str__


def step(name, *args):
    """A line of a trace. Loops and blocks are given by name, so that the line outlives the removal of others."""

    def plain(arg):
        if isinstance(arg, list):
            return [plain(each) for each in arg]
        return arg.var.name if isinstance(arg, For) else arg.name if isinstance(arg, Block) else arg

    return Text(f"sch.{name}({', '.join(repr(plain(arg)) for arg in args)})")


class Chooser:
    """Picks arguments from a schedule's present func. It raises IndexError where there is nothing to pick."""

    def __init__(self, sch, rng, gpu, parameters=False):
        self.sch, self.rng, self.gpu, self.parameters, self.focus = sch, rng, gpu, parameters, None

    def pick(self, *options):
        return self.rng.choice(options)

    def among(self, fitting, others):
        """Usually one that fits, or else nothing."""
        return self.rng.choice(fitting if self.rng.random() < 0.93 else others)

    def every(self, kind, tree=None):
        return [stmt for stmt in statements(tree or self.sch.func) if isinstance(stmt, kind)]

    def block(self, fits=bool):
        """Often the same block as last time, so that steps build on one another."""
        fitting = list(filter(fits, blocks := self.every(Block)))
        again = [block for block in fitting if block.name == self.focus and self.rng.random() < 0.5]
        self.focus = (block := self.among(again or fitting, blocks)).name
        return block

    def around(self, stmt):
        return edit.loops_around(self.sch.func, stmt)

    def loop(self, block=None):
        return self.among(self.around(block or self.block()), self.every(For))

    def loops(self, adjacent):
        loops = self.around(self.block(lambda block: len(self.around(block)) > 1))
        count = min(self.pick(2, 2, 2, 3, 4), len(loops))
        start = self.rng.randrange(len(loops) - count + 1)
        return self.among([loops[start : start + count] if adjacent else self.rng.sample(loops, count)], [loops[::-2]])

    def siblings(self):
        """Loops at one depth in different nests."""
        first = self.loop()
        peers = [
            loop for loop in self.every(For) if len(self.around(loop)) == len(self.around(first)) and loop != first
        ]
        return first, self.among([loop for loop in peers if loop.extent == first.extent], peers)

    def consumers(self, block):
        return edit.consumers(self.sch.func, block)

    def producers(self, block):
        return edit.producers(self.sch.func, block)

    def placed(self, partners):
        """A block, and a loop of one of its consumers or producers."""
        block = self.block(partners)
        return (
            block,
            self.loop(self.among(partners(block), self.every(Block))),
            self.pick(True, False),
            self.pick(-1, -2),
        )

    def staged(self, writes, block=None):
        """A block, one of its buffers, and a scope."""
        block = block or self.block(lambda block: edit.touched(block, writes))
        scope = self.pick("shared", "shared", "local", "global") if self.gpu else self.pick("global", "local")
        return block, self.rng.randrange(len(edit.touched(block, writes)) or 1), scope

    def scratch_writer(self):
        return self.block(lambda block: not set(edit.touched(block, True)) & set(self.sch.func.params))

    def operand(self):
        block, at, _ = self.staged(writes := self.pick(True, False))
        return block, ("write" if writes else "read", at)

    def factors(self):
        small = self.pick(1, 2, 2, 2, 2, 3, 3, 4, 4, 5, 8)
        return self.pick(*[[None, small]] * 5, [small, None], [small, None], [None, 2, small], [small, 3], [2, None, 2])

    def index_map(self, rank, keep=False):
        """Up to two of: a swap, a split, a fuse, a shift, a flip, a skew, a stride, or a loss of information."""
        indices = names = list("abcdefghmnopqrstuvwxyz"[:rank])
        for _ in range(self.pick(0 if keep else 1, 1, 1, 2) if rank else 0):
            indices = self.rng.sample(indices, len(indices)) if self.rng.random() < 0.5 else list(indices)
            at, factor = self.rng.randrange(len(indices)), self.pick(2, 2, 3, 4, 8)
            one, other = f"({indices[at]})", f"({indices[at - 1]})"
            split = [f"{one} // {factor}", f"{one} % {factor}"]
            new = self.pick(
                *([one], [one], split, split, split[::-1], [one, "0"], [self.pick(*split)]),
                *([f"{one} + 1"], [f"8 - {one}"], [f"{one} + {other}"], [f"{one} * 2"], [f"{other} * 8 + {one}", None]),
            )
            indices[at : at + 1] = filter(None, new)
            if None in new and at:
                del indices[at - 1]
        return Text(f"lambda {', '.join(names)}: ({''.join(f'{index}, ' for index in indices)})")

    def mapped(self, writes):
        block, at, scope = self.staged(writes)
        spatial = [name for name, axis in zip("abcdefgh", block.axes, strict=False) if axis.kind != "reduce"]
        plain = Text(f"lambda {', '.join('abcdefgh'[: len(block.axes)])}: ({''.join(f'{x}, ' for x in spatial[::-1])})")
        return block, at, scope, plain if writes and self.pick(True, False) else self.index_map(len(block.axes), True)

    def relaid(self):
        block, (side, at) = self.operand() if self.parameters else (self.scratch_writer(), ("write", 0))
        if not self.parameters and edit.touched(block, True)[0] in self.sch.func.params:
            raise IndexError
        rank = len(edit.touched(block, side == "write")[at].shape)
        return block, (side, at), self.index_map(rank), self.pick(None, None, 0, 1)

    def reduce_loop(self):
        block = self.block(lambda block: block.reduce_axes)
        summed = str([str(axis.value) for axis in block.reduce_axes])
        return self.among([loop for loop in self.around(block) if loop.var.name in summed], self.every(For))

    def epilogue(self):
        block = self.block(lambda block: block.init and any(_stores(x, "add") for x in self.consumers(block)))
        return block, self.among(self.consumers(block), self.every(Block))

    def noted(self):
        """A loop or block, and an annotation that it has."""
        found = [(stmt, key) for stmt in self.every(For | Block) for key, _ in stmt.annotations]
        return self.among(found, [(self.block(), "unknown")])


def _with(first, rest):
    return first, *rest(first)


def _stores(block, operation):
    return any(isinstance(stmt, Store) and getattr(stmt.value, "name", "") == operation for stmt in block.body)


def _pads(block):
    return _stores(block, "if_then_else")


def _slides(producer, consumer):
    loads = [load for load in find(consumer, Load) if load.buffer in edit.touched(producer, True)]
    return any(getattr(index, "name", "") == "add" for load in loads for index in load.indices)


def _updates(block):
    return not block.init and set(edit.touched(block, True)) & set(edit.touched(block, False))


def _at(c, writes):
    block, at, scope = c.staged(writes)
    return c.loop(block), block, at, scope


def _cached(c, writes):
    block, at, scope = c.staged(writes)
    return (
        block,
        at,
        scope,
        *c.pick((), (), (), ([c.among(c.consumers(block) if writes else [block], c.every(Block))],)),
    )


ARGUMENTS = {
    "split": (10, lambda c: (c.loop(), c.factors())),
    "fuse": (6, lambda c: c.loops(True)),
    "reorder": (8, lambda c: c.loops(False)),
    "add_unit_loop": (1, lambda c: [c.pick(c.loop, c.block)()]),
    "loop_partition": (2, lambda c: (c.loop(), c.pick([1], [2, None], [None, 1], [1, 2], [1, None, 1]))),
    "merge": (5, Chooser.siblings),
    "parallel": (4, lambda c: [c.loop()]),
    "vectorize": (4, lambda c: [c.among(c.around(c.block())[-1:], c.every(For)) if c.pick(0, 1) else c.loop()]),
    "unroll": (1, lambda c: [c.loop()]),
    "bind": (2, lambda c: (c.loop(), c.pick(*THREADS))),
    "compute_at": (10, lambda c: c.placed(c.consumers)),
    "reverse_compute_at": (8, lambda c: c.placed(c.producers)),
    "compute_inline": (5, lambda c: [c.block(lambda block: c.consumers(block) and not block.init)]),
    "reverse_compute_inline": (7, lambda c: [c.block(lambda x: [y.init for y in (x, *c.producers(x))] == [(), ()])]),
    "fuse_reduction_epilogue": (8, Chooser.epilogue),
    "cache_read": (4, lambda c: _cached(c, False)),
    "cache_write": (4, lambda c: _cached(c, True)),
    "cache_inplace": (4, lambda c: c.staged(False, c.block(_updates))),
    "reindex": (2, Chooser.operand),
    "reindex_cache_read": (2, lambda c: c.mapped(False)),
    "reindex_cache_write": (2, lambda c: c.mapped(True)),
    "read_at": (3, lambda c: _at(c, False)),
    "write_at": (3, lambda c: _at(c, True)),
    "decompose_reduction": (4, lambda c: _with(c.block(lambda block: block.init), lambda block: [c.loop(block)])),
    "rfactor": (7, lambda c: (c.reduce_loop(), c.pick(0, 1, -1, 2))),
    "contract": (1, lambda c: [c.block()]),
    "form_blocks": (0.3, lambda c: []),
    "transform_layout": (3, Chooser.relaid),
    "transform_block_layout": (3, lambda c: _with(c.block(), lambda block: [c.index_map(len(block.axes))])),
    "reorder_block_iter_var": (1, lambda c: _with(c.block(), lambda x: [c.rng.sample(range(n := len(x.axes)), n)])),
    "swizzle": (1, lambda c: (c.scratch_writer(), 0)),
    "pipeline": (1, lambda c: (c.loop(), c.pick(1, 2, 3), c.pick(False, False, True))),
    "storage_align": (1, lambda c: (c.scratch_writer(), 0, c.pick(0, -2, 1), c.pick(2, 4, 8), c.pick(0, 1))),
    "set_scope": (1, lambda c: c.staged(True, c.scratch_writer())),
    "widen": (1, lambda c: (c.scratch_writer(), 0, c.pick("int64", "int64", "int32", "int16", "float64"))),
    "pad_einsum": (3, lambda c: _with(c.block(), lambda block: [[c.pick(1, 1, 2, 4) for _ in block.axes]])),
    "decompose_padding": (4, lambda c: _with(c.block(_pads), lambda block: [c.loop(block)])),
    "rolling_buffer": (1, lambda c: (c.scratch_writer(), 0)),
    "cache_index": (1, lambda c: (*c.staged(False, c.block(lambda block: "//" in str(block)))[::2], c.pick(0, 2))),
    "blockize": (3, lambda c: [c.pick(c.loop(), c.loop(), c.loop(), [c.block(), c.block()], c.every(Block)[-2:])]),
    "tensorize": (0.3, lambda c: (c.pick(c.loop, c.block)(), c.pick(*INSTRUCTIONS))),
    "annotate": (1, lambda c: (c.pick(c.loop(), c.loop(), c.block(), "root"), *c.pick(*NOTES))),
    "unannotate": (3, Chooser.noted),
    "unsafe_set_dtype": (0.1, lambda c: (c.block(), 0, "float16")),
    "unsafe_hide_buffer_access": (0.1, lambda c: (c.block(), "read", [0])),
    "annotate_buffer_access": (0.1, lambda c: (c.block(), 0, "read")),
    "get_sblock": (0.2, lambda c: [c.block()]),
    "get_loop": (0.2, lambda c: [c.loop()]),
    "get_loops": (0.2, lambda c: [c.block()]),
    "get_child_blocks": (0.2, lambda c: [c.pick(c.loop(), c.block(), "root")]),
    "get_producers": (0.2, lambda c: [c.block()]),
    "get_consumers": (0.2, lambda c: [c.block()]),
    "get_output_blocks": (0.2, lambda c: [c.pick(c.block(), "root")]),
    "sample_categorical": (0.3, lambda c: ([2, 3, 4], c.pick([0.5, 0.25, 0.25], [0, 1, 0], [1, 1]))),
    "sample_perfect_tile": (0.6, lambda c: (c.loop(), c.pick(1, 2, 3), c.pick(16, 2, -1))),
    "sample_partitioned_tile": (0.4, lambda c: (c.loop(), c.pick(2, 3), c.pick(0, 1), c.pick(1, 2))),
    "sample_compute_location": (0.6, lambda c: [c.block(c.consumers)]),
}
"""For each primitive, how often it is drawn, and its arguments."""

BY_TYPE = {
    For: Chooser.loop,
    Block: Chooser.block,
    int: lambda c: c.pick(0, 1, 2, 4),
    bool: lambda c: c.pick(True, False),
}


def _by_types(primitive):
    """The row of a primitive that has none above, if the types of the arguments that it needs are enough."""
    _, *params = primitive.signature.parameters.values()
    draws = [BY_TYPE.get(primitive.types[param.name]) for param in params if param.default is param.empty]
    return all(draws) and (2, lambda c: [draw(c) for draw in draws])


ARGUMENTS |= {name: row for name, each in PRIMITIVES.items() if name not in ARGUMENTS and (row := _by_types(each))}

USES = {
    "sample_categorical": lambda c, _, drawn: step("split", c.loop(), [None, drawn]),
    "sample_perfect_tile": lambda _, loop, drawn: step("split", loop, drawn),
    "sample_partitioned_tile": lambda _, loop, drawn: step("split", loop, drawn),
    "sample_compute_location": lambda _, block, drawn: step("compute_at", block, drawn),
}
"""The step that a sample is drawn for."""


def single(c, name):
    """One primitive. Now and then one of its arguments is nonsense, or is left out."""
    args = list(ARGUMENTS[name][1](c))
    if c.rng.random() < 0.03 and args:
        at = c.rng.randrange(len(args))
        args[at : at + 1] = c.pick(*([each] for each in NONSENSE), [], [c.loop()], [c.block()])
    elif name in USES:
        return USES[name](c, args[0], step(name, *args))
    return step(name, *args)


# A move is a run of steps that random draws would seldom line up. Each line is taken before the next is made.


def _tiled(c, block, sides):
    """Tile a block's innermost loops, and return those within a tile."""
    loops = c.around(block)[-len(sides) :]
    for loop, side in zip(loops, sides, strict=False):
        yield step("split", loop, [None, side])
    loops = c.around(block)[-2 * len(loops) :]
    yield step("reorder", *loops[::2], *loops[1::2])
    return loops[1::2]


def _newest(c):
    """The block that the last step made."""
    funcs = [c.sch.trace.start, *(each.func for each in c.sch.trace)]
    old = {block.name for block in c.every(Block, funcs[-2])}
    return [block for block in c.every(Block) if block.name not in old][-1]


def tile(c):
    yield from _tiled(c, c.block(), [c.pick(2, 2, 3, 4), c.pick(2, 3)])


def flatten(c):
    """Fuse a block's innermost loops and split them again: onto threads, or into vectors."""
    block = c.block()
    yield step("fuse", *edit.own_loops(c.sch.func, block)[: c.pick(2, 2, 3)])
    yield step("split", edit.own_loops(c.sch.func, block)[0], [None, c.pick(2, 3, 4)])
    outer, inner = (edit.own_loops(c.sch.func, block)[at] for at in (0, 1))
    yield step("bind", inner, "threadIdx.x") if c.gpu else step("vectorize", inner)
    if c.pick(True, False):
        yield step("bind", outer, "blockIdx.x") if c.gpu else step("parallel", outer)


def fetch(c):
    """Stage an input under a loop. On a GPU, threads fetch it together, perhaps ahead of time or asynchronously."""
    loop, block, at, scope = _at(c, False)
    yield step("cache_read", block, at, "shared" if c.gpu else scope)
    yield step("compute_at", copy := _newest(c), loop, True)
    last, dtype = c.around(copy)[-1], c.every(Store, copy)[0].buffer.dtype
    if not c.gpu:
        yield step("vectorize", last)
    elif c.pick(True, True, False):
        yield step("bind", last, c.pick("threadIdx.x", "threadIdx.x", "threadIdx.y"))
    else:
        yield step("split", last, [None, count := max(c.pick(4, 8) // dtype.bytes, 1)])
        yield step("tensorize", c.around(copy)[-1], f"cp_async_{count}x{dtype}")
    if c.gpu and c.pick(True, False, False):
        yield step("pipeline", loop, c.pick(2, 3), c.pick(False, False, True))


def roll(c):
    """Compute a window's producer within the loop that slides it, and keep only a ring of its results."""
    producer = c.block(lambda block: any(_slides(block, each) for each in c.consumers(block)))
    consumer = c.pick(*c.consumers(producer))
    if c.pick(True, False):
        yield step("split", c.loop(consumer), [None, 2])
    yield step("compute_at", producer, c.pick(*c.around(consumer)[:3], *c.around(consumer)[1:2] * 3))
    yield step("rolling_buffer", producer, 0)


def threads(c):
    block = c.block()
    for loop, axis in zip(c.around(block), c.pick(THREADS[4:2:-1], THREADS[7:2:-2], THREADS[6:9]), strict=False):
        yield step("bind", loop, axis if c.pick(*[True] * 5, False) else c.pick(*THREADS))


def cross_thread(c):
    loop = c.reduce_loop()
    if c.pick(True, False):
        yield step("split", loop, c.factors()[:2])
        loop = c.reduce_loop()
    yield step("bind", loop, c.pick("threadIdx.x", "threadIdx.x", "threadIdx.y"))


def regroup(c):
    """Split a reduce loop, and take its terms in parts or in another order."""
    yield step("split", loop := c.reduce_loop(), c.factors()[:2])
    parts = [f"{loop.var.name}_{at}" for at in (1, 0)]
    yield step("rfactor", c.pick(*parts), c.pick(0, -1)) if c.pick(True, True, False) else step("reorder", *parts)


def dot_product(c):
    """Hand the tiles of a matmul to an x86 instruction."""
    block, (name, lanes, depth) = c.block(), ("dot_16x4_vnni", 16, 4)
    if c.sch.func.params[0].dtype.bytes == 2:
        name, lanes, depth = "dot_4x2_sse2", 4, 2
    if c.pick(True, False):
        yield step("pad_einsum", block, [1, lanes, depth])
    inner = yield from _tiled(c, block, [lanes, depth])
    if c.pick(True, False):
        yield step("decompose_reduction", block, c.pick(*c.around(block)[:3]))
    yield step("tensorize", inner[0], name)


def tensor_cores(c):
    """Hand the tiles of a matmul to wmma, through fragments. Its outer loops may be bound, even to a warp's lanes."""
    block, (a, _, result) = c.block(), c.sch.func.params
    narrow, wide, trans = SPELLING[a.dtype], SPELLING[result.dtype], "_trans" * ("[vj, vk]" in str(block))
    if any(axis.extent != Const(16) and axis.extent != Const(32) for axis in block.axes):
        yield step("pad_einsum", block, [16, 16, 16])
    inner = yield from _tiled(c, block, [16, 16, 16])
    row, column, term = c.around(block)[:3]
    calls = {}
    for at, role in enumerate(("a", f"b{trans}")):
        if (scope := c.pick("global", "shared")) == "shared":
            yield step("read_at", c.pick(column, term), block, at, scope)
        yield step("read_at", term, block, at, f"wmma.matrix_{role[0]}")
        calls[_newest(c).name] = f"wmma_load_16x16x16_{narrow}_{role}_{scope}"
    yield step("write_at", column, block, 0, "wmma.accumulator")
    calls[_newest(c).name] = f"wmma_store_16x16x16_{wide}_global"
    yield step("decompose_reduction", block, term)
    calls[f"{block.name}_init"] = f"wmma_fill_16x16x16_{wide}"
    for name, instruction in calls.items():
        yield step("tensorize", c.around(Block(name, (), ()))[-2], instruction)
    yield step("tensorize", inner[0], f"wmma_sync_16x16x16_{narrow}{narrow}{wide}{trans}")
    yield step("bind", c.pick(row, column), c.pick(*THREADS))


def steps(sch, rng, gpu, family, parameters=False):
    """The lines of one schedule. Take each before asking for the next. With `parameters`, those may change layout."""
    c = Chooser(sch, rng, gpu, parameters)
    draws = {name: weight for name, (weight, _) in ARGUMENTS.items()} | {tile: 3, flatten: 3, fetch: 3, roll: 8}
    draws |= {"bind": 14, threads: 12, cross_thread: 5, flatten: 6, fetch: 8, "parallel": 1} if gpu else {}
    opening = {"dot": [dot_product], "wmma": [tensor_cores] * gpu, "plain": ["form_blocks"]}.get(family, [])
    draws |= {"fuse": 20, flatten: 20} if family == "sizes" else {}
    if any(len(block.init) > 1 for block in c.every(Block)):
        draws |= {regroup: 60, cross_thread: 20 * gpu}
    for draw in opening + rng.choices(
        list(draws), list(draws.values()), k=rng.randint(*(0, 2) if opening else (3, 10))
    ):
        try:
            yield from draw(c) if callable(draw) else [single(c, draw)]
        except (IndexError, AttributeError, ScheduleError):  # the move does not fit, or one of its steps was refused
            continue
