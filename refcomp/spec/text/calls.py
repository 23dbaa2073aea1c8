"""Inlines calls: of helper functions, of macros, and of other funcs. Their text is read, and never executed."""

from __future__ import annotations

import ast
from functools import partial

from refcomp.spec import ir
from refcomp.spec.dtypes import INDEX
from refcomp.spec.expr import Buffer, Const, Expr, Load, Var, const, op, substitute
from refcomp.spec.limits import MAX_NESTED_CALLS, MAX_NODES, measure
from refcomp.spec.node import Node, find, rewrite
from refcomp.spec.text import jumps
from refcomp.spec.text.scope import Callee, Helper, Meaning, Scope
from refcomp.spec.text.source import ParseError, api, arguments, dotted, fail, items, placing
from refcomp.spec.text.statements import Frame, Header, Reader
from refcomp.spec.text.values import Value, convert, held, lanes_of, operate
from refcomp.spec.text.views import Pointer, View, same, view_at
from refcomp.support.errors import InvalidProgram

_ATOMICS = ("add", "sub", "min", "max", "and", "or", "xor", "exch", "cas")


def _computes_only(nodes: list[ast.stmt]) -> bool:
    """Whether statements only name values and return one, as a function that Python itself could run does."""
    for node in nodes:
        match node:
            case ast.Assign([target], value) | ast.AugAssign(target, _, value):
                if not all(isinstance(x, ast.Name) for x in items(target)) or "alloc" in api(value):
                    return False
            case ast.If() | ast.For():
                if not _computes_only(node.body + node.orelse):
                    return False
            case ast.Return() | ast.Assert() | ast.FunctionDef() | ast.Expr(ast.Constant()):
                pass
            case _:
                return False
    return True


def _bind(helper: Helper, call: ast.Call, scope: Scope) -> Scope:
    """The scope of a helper's body. As in TVM, a parameter stands for its argument's expression, not for its value."""
    listed, name, inner = helper.definition.args, helper.definition.name, scope.lending(helper.scope)
    ordered, only = [x.arg for x in (*listed.posonlyargs, *listed.args)], [x.arg for x in listed.kwonlyargs]
    values = scope.each(call.args)
    given, extra = dict(zip(ordered, values, strict=False)), dict[str, Meaning]()
    if len(values) > len(ordered) and not listed.vararg:
        raise fail(call, f"{name} takes at most {len(ordered)} arguments, not {len(values)}")
    for word in call.keywords:
        if word.arg is None or word.arg in given or not (word.arg in ordered + only or listed.kwarg):
            raise fail(word, f"{name} does not take `{word.arg or '**'}` here")
        (given if word.arg in ordered + only else extra)[word.arg] = scope.anything(word.value)
    defaults = dict(zip(ordered[::-1], listed.defaults[::-1], strict=False))
    defaults |= {param: default for param, default in zip(only, listed.kw_defaults, strict=True) if default}
    for param in (param for param in ordered + only if param not in given):
        if param not in defaults:
            raise fail(call, f"{name} needs its `{param}`")
        given[param] = inner.anything(defaults[param])
    given |= {x.arg: rest for x, rest in ((listed.vararg, values[len(ordered) :]), (listed.kwarg, extra)) if x}
    for param, meaning in given.items():
        for table in (inner.scalars, inner.buffers, inner.cells):
            table.pop(param, None)
        inner.define(param, meaning)
        if isinstance(meaning, Load) and meaning in scope.cells.values():
            inner.cells[param] = meaning
    return inner


class Inliner(Reader):
    """Reads the statements of one func, with its calls."""

    def __init__(self, definition: ast.FunctionDef) -> None:
        super().__init__(definition)
        self._copied = self._depth = 0
        self._headers: dict[ast.Call, Header | None] = {}
        """The calls that are statements, each with the block that it stands directly in."""

    def whole(self, nodes: list[ast.stmt], scope: Scope, header: Header | None) -> ir.Body:
        """The body of the current frame, with no jump left that ends within it."""
        body = self.landing(self.suite(nodes, scope, header), "return")
        for jump in ir.statements_of(body, jumps.Jump) if self.jumps else ():
            if jump.kind != "thread_return" or not self._depth:
                place = "GPU thread" if jump.kind == "thread_return" else "loop"
                raise fail(self.origins[id(jump)][1], f"this {jump.kind} is in no {place}")
        return body

    def perform(self, call: ast.Call, scope: Scope, header: Header | None) -> None:
        self._headers[call] = header if header and not header.root else None
        scope.anything(call)

    def call(self, callee: Callee | None, node: ast.Call, scope: Scope) -> Meaning:
        if callee is None:
            family, _, kind = api(node).removeprefix("cuda.").partition("_")
            if family != "atomic" or kind not in _ATOMICS:
                return super().call(callee, node, scope)
            return self._atomic(kind, node, scope)
        if isinstance(found := callee.resolve(), ir.Func):
            return self._inline(found, node, scope)
        if self._depth >= MAX_NESTED_CALLS:
            raise fail(node, f"calls nest more than {MAX_NESTED_CALLS} deep")
        definition, inner = found.definition, _bind(found, node, scope)
        self.spend(definition)
        outer = self.frame, self._depth
        self.frame, self._depth = Frame(definition), self._depth + 1
        try:
            if not definition.decorator_list and _computes_only(definition.body):
                return self._evaluate([*definition.body[::-1]], inner)
            return self._expand(definition.body, inner, self._headers.get(node))
        except ParseError as error:  # its lines may be those of another file
            within = "" if error.reason.startswith("in ") else f"in {definition.name}, line {error.line}: "
            raise fail(node, within + error.reason) from None
        finally:
            self.frame, self._depth = outer

    def _evaluate(self, pending: list[ast.stmt | tuple[ast.expr, Meaning]], scope: Scope) -> Meaning:
        """What a plain function returns. Its names stand for expressions, and its loops are unrolled.

        `pending` holds what is left to do, last first: statements, and the assignments of a loop's variable.
        """
        while pending:
            match node := pending.pop():
                case (target, item):
                    scope.assign(target, item)
                case ast.Assign([target], value):
                    scope.assign(target, scope.anything(value))
                case ast.AugAssign(target, symbol, value):
                    scope.assign(target, scope.anything(ast.copy_location(ast.BinOp(target, symbol, value), node)))
                case ast.FunctionDef(name):
                    scope.define(name, Callee(partial(Helper, node, scope)))
                case ast.For(target, source, body, orelse):
                    pending += orelse[::-1]
                    for item in scope.sequence(source)[::-1]:
                        self.spend(node)
                        pending += [*body[::-1], (target, item)]
                case ast.If(test, body, orelse):
                    if not isinstance(condition := scope.condition(test), bool):
                        self.spend(self.frame.definition)
                        with scope.without_effects(test), placing(test):
                            ends = [self._evaluate([*pending, *x[::-1]], scope.lending(scope)) for x in (body, orelse)]
                            return operate("if_then_else", condition, *(scope.as_value(end, test) for end in ends))
                    pending += (body if condition else orelse)[::-1]
                case ast.Assert(test) if (holds := scope.condition(test)) is not True:
                    if holds is False:
                        raise fail(test, "this assertion fails")
                    self.read([node], scope)
                case ast.Return(result):
                    return scope.anything(result) if result else None
        return None

    def _expand(self, nodes: list[ast.stmt], scope: Scope, header: Header | None) -> Meaning:
        """Add a macro's statements. What its last one returns may be anything, and other returns give a scalar."""
        for name in self.frame.assigned.keys() - scope.cells.keys() - {x.arg for x in self.frame.definition.args.args}:
            scope.scalars.pop(name, None)
        *before, last = nodes
        if "return" not in jumps.written_in(before if isinstance(last, ast.Return) else nodes):
            self.read(before if isinstance(last, ast.Return) else nodes, scope, header)
            found = scope.anything(last.value) if isinstance(last, ast.Return) and last.value else None
            return self.settled("result", found, scope)
        body = self.whole(nodes, scope, header)
        if (result := self.frame.result) is not None:
            self._zeroed(result, scope)
        self.emit(*body)
        return result

    def _zeroed(self, result: Load, scope: Scope) -> None:
        self.allocate(result.buffer)
        self.store(result, const(0, result.dtype), scope)

    def _atomic(self, kind: str, call: ast.Call, scope: Scope) -> Value | None:
        """An update in place, which gives the old value. The loops around it will run in order."""
        given = arguments(call, "ptr old_val new_val" if kind == "cas" else "ptr value")
        pointer = self.settled("at", scope.pointer(given.pop("ptr")), scope)
        assert isinstance(pointer, Pointer)
        target = pointer.element
        operands = {key: convert(scope.value(node), target.dtype) for key, node in given.items()}
        if lanes_of(operands.values()) > 1:
            raise fail(call, "an atomic operation takes scalars")
        old = None if call in self._headers else self.let("old", target, scope)
        if kind == "cas":
            new = op("select", op("eq", target, operands["old_val"]), operands["new_val"], target)
        else:
            new = operands["value"] if kind == "exch" else held(operate(kind, target, operands["value"]))
        self.atomics.append(target.buffer)
        self.store(target, new, scope)
        return old

    def _inline(self, func: ir.Func, call: ast.Call, scope: Scope) -> Load | None:
        """Add another func's statements, with the arguments in the place of its parameters."""
        self._copied += measure(func)[0]
        if func.lowered or self._copied > MAX_NODES:
            raise fail(call, "a lowered func cannot be called" if func.lowered else "these calls copy too many nodes")
        returns = func.returns
        params, values = func.params[: len(func.params) - returns], scope.each(call.args)
        if call.keywords or len(values) != len(params):
            raise fail(call, f"{dotted(call)} takes ({', '.join(x.name for x in params)}), by position")
        given = {param: self.settled(param.name, x, scope) for param, x in zip(params, values, strict=True)}
        sizes = _sizes(func, given)
        views = {param: self._passed(param, x, sizes, scope) for param, x in given.items()}
        result = self.temporary(func.name, func.params[-1].dtype) if returns else None
        if result is not None:
            self._zeroed(result, scope)
            views[func.params[-1]] = View(result.buffer, ())
        inner = scope.nested()
        defined = (node.var for node in find(func, Node) if isinstance(node, ir.For | ir.Let | ir.Axis))
        names: dict[Node, Node] = {var: inner.variable(var.name, var.dtype) for var in dict.fromkeys(defined)}
        for buffer in dict.fromkeys([*func.scratch, *(x.buffer for x in ir.statements_of(func, ir.Alloc))]):
            own = self.declare(buffer.but(shape=substitute(buffer.shape, sizes)), inner)
            views[buffer] = View(own, own.shape)
        body = rewrite(func.body, partial(_moved, names | dict[Node, Node](sizes.items()), views))
        self.emit(*ir.allocating([views[buffer].buffer for buffer in func.scratch], body))
        return result

    def _passed(self, param: Buffer, given: Meaning, sizes: dict[Var, Expr], scope: Scope) -> View:
        """What a callee's parameter stands for."""
        shape = substitute(param.shape, sizes)
        if isinstance(given, Value) and not shape:
            self.allocate((own := self.temporary(param.name, param.dtype)).buffer)
            self.store(own, given, scope)
            return View(own.buffer, ())
        view = view_at(given, shape) if isinstance(given, Pointer) else given
        wanted = f"{param.name} must be a {param.dtype} buffer of shape ({', '.join(map(str, shape))}), or its address"
        if not isinstance(view, View) or view.pun or view.buffer.dtype is not param.dtype:
            raise InvalidProgram(wanted)
        if len(view.shape) != len(shape):
            raise InvalidProgram(wanted)
        for extent, actual in zip(shape, view.shape, strict=True):
            if not same(extent, actual):
                if isinstance(extent, Const) and isinstance(actual, Const):
                    raise InvalidProgram(wanted)
                self.emit(ir.Assert(op("eq", extent, actual), wanted))
        return view


def _sizes(func: ir.Func, given: dict[Buffer, Meaning]) -> dict[Var, Expr]:
    """A callee's sizes, from the shapes of the buffers that it is given and from scalars of the same names."""
    found: dict[Expr, Expr] = {}
    for param, meaning in given.items():
        if isinstance(meaning, View):
            found = dict(zip(param.shape, meaning.shape, strict=False)) | found
        elif isinstance(meaning, Value):
            found = {size: convert(meaning, INDEX) for size in func.sizes if size.name == param.name} | found
    for size in func.sizes:
        if size not in found:
            raise InvalidProgram(f"the arguments do not decide the size {size.name} of {func.name}")
    return {size: found[size] for size in func.sizes}


def _moved(names: dict[Node, Node], views: dict[Buffer, View], node: Node) -> Node | None:
    """A node of a callee, in its caller's names."""
    match node:
        case Var():
            return names[node]
        case ir.For() | ir.Let() | ir.Axis():
            return node.but(var=names[node.var])
        case ir.Alloc(buffer):
            return node.but(buffer=views[buffer].buffer)
        case ir.Tile(buffer) if views[buffer].depth:
            raise InvalidProgram(f"an instruction uses {buffer.name}, so pass a whole buffer of its shape")
        case Load() | ir.Store() | ir.Tile():
            view = views[node.buffer]
            return node.but(buffer=view.buffer, indices=view.place(node.indices))
    return None
