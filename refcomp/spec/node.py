"""The base of every IR node: equality by structure, and the one generic traversal."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial, singledispatch, update_wrapper
from typing import Any, ClassVar, Self, TypeVar
from weakref import ref

from refcomp.support.errors import InvalidProgram
from refcomp.support.locks import across_forks

N = TypeVar("N", bound="Node")
T = TypeVar("T")
Tree = TypeVar("Tree", bound="Node | tuple[Node, ...]")


class Printable:
    """TVM's names for `str` and `print`. Their options, which only style the text, are ignored."""

    def script(self, **style: object) -> str:
        return str(self)

    def show(self, *theme: object, **style: object) -> None:
        print(self)


class GlobalVar(str):
    """The name of a module's member, as TVM's users hold one."""

    name_hint = property(str)


class Listing(Printable):
    """TVM's ways to go through the members of a module."""

    functions = property(lambda self: dict(self.functions_items()))

    def functions_items(self) -> list[tuple[GlobalVar, object]]:
        members = self.items() if isinstance(self, dict) else [(getattr(self, "name", "main"), self)]
        return [(GlobalVar(name), member) for name, member in members]

    def get_global_vars(self) -> list[GlobalVar]:
        return list(self.functions)

    def get_global_var(self, name: str) -> GlobalVar:
        if name not in self.functions:
            raise InvalidProgram(f"the module has no {name!r}; it has {', '.join(self.functions)}")
        return GlobalVar(name)


class Standalone(Listing):
    """A whole program. It stands for the module that holds it alone, as TVM's users index one."""

    __iter__ = None

    def __getitem__(self, name: str) -> Self:
        if name not in ("main", own := getattr(self, "name", "main")):
            raise InvalidProgram(f"the module has no {name!r}; it has {own}")
        return self


@singledispatch
def text_of(node: object) -> str:
    """The text form of an expression, a statement or a program. `text.printer` and `graph_text` register them."""
    return repr(node)


class Node(Printable):
    """An immutable tree node. Subclasses are frozen dataclasses with `eq=False`.

    `children` names the fields that hold nodes or tuples of nodes.
    """

    children: ClassVar[tuple[str, ...]] = ()
    __match_args__: ClassVar[tuple[str, ...]] = ()
    _hash: int | None = None
    _known_key: tuple[object, ...]
    _variables: frozenset[Any] | None = None

    def _fields(self) -> tuple[Any, ...]:
        state = self.__dict__
        return tuple([state[name] for name in self.__match_args__])

    def _key(self) -> tuple[object, ...]:
        """What equality goes by."""
        return self._fields()

    def __hash__(self) -> int:
        # Remembered, so that hashing a new parent costs only its own fields. The class is frozen, but its dict is not.
        if self._hash is None:
            state = self.__dict__
            state["_known_key"] = self._key()
            state["_hash"] = hash(self._known_key)
        return self._hash or 0

    def __eq__(self, other: object) -> bool:
        if self is other:
            return True
        if type(other) is not type(self):
            return False
        return (self._hash or hash(self)) == (other._hash or hash(other)) and self._known_key == other._known_key

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), self._fields()  # the cached hash holds for this process only

    def but(self, **changes: object) -> Self:
        """A copy with some fields changed."""
        old = self.__dict__
        state = (node := object.__new__(type(self))).__dict__  # a frozen dataclass's `__init__` is far slower
        for name in self.__match_args__:
            state[name] = changes.pop(name) if name in changes else old[name]
        if changes:
            raise TypeError(f"{type(self).__name__} has no field {min(changes)}")
        return node

    def same_as(self, other: object) -> bool:
        """TVM's test of identity. Nodes are values here, so it is equality."""
        return self == other

    def _with_children(self, changes: dict[str, Any]) -> Self:
        return self.but(**changes)


class Unique(Node):
    """A hash-consed node: equal ones are one object. So comparing is free, and what is derived from it is derived once.

    A subclass has neither `init` nor `repr`. Its `__new__` returns the node that is `known` by a key, or makes it.
    """

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other

    def but(self, **changes: object) -> Self:
        state = self.__dict__
        fields = [changes.pop(name) if name in changes else state[name] for name in self.__match_args__]
        return type(self)(*fields, **changes)

    def __repr__(self) -> str:
        if "_repr" not in (state := self.__dict__):  # keys of the cache are made of these
            fields = ", ".join(f"{name}={state[name]!r}" for name in self.__match_args__)
            state["_repr"] = f"{type(self).__name__}({fields})"
        return state["_repr"]

    @classmethod
    def _make(cls, key: tuple[object, ...] | None, fields: dict[str, object]) -> Self:
        """The node for `key`, or without one a node that equals only itself."""
        node = object.__new__(cls)
        node.__dict__.update(fields)
        if key is None:
            return node
        with _MAKING:
            if key in _ALIVE and (rival := known(key)) is not None:  # another thread made it since the caller looked
                return rival
            _ALIVE[key] = ref(node)
            if len(_ALIVE) > _ROOM[0]:  # sweeping when the table has doubled takes constant time a node
                sweep()
        return node


def sweep() -> None:
    """Forget the keys of the nodes that have died."""
    with _MAKING:
        for dead in [each for each, link in _ALIVE.copy().items() if link() is None]:
            del _ALIVE[dead]
        _ROOM[0] = 2 * len(_ALIVE) + _SLACK


def known(key: tuple[object, ...]) -> Any:
    """The node that has a key, or None."""
    link = _ALIVE.get(key)
    return None if link is None else link()


_ALIVE: dict[tuple[object, ...], ref[Node]] = {}
"""A key names other nodes by `id`, or the table would keep alive each cycle that runs through one. The dead are swept
out together, which is cheaper than a callback for each."""
_SLACK = 1 << 15
_ROOM = [_SLACK]
_MAKING = across_forks(threading.RLock())


Replacement = Node | tuple[Node, ...]
"""What takes a node's place. Where that stood in a tuple, a tuple is spliced in."""


def derived(compute: Callable[[N], T]) -> Callable[[N], T]:
    """Keep a function's result in the node that it is given, where it lasts as long as the node."""
    key = f"_derived_{compute.__name__}"

    def get(node: N) -> T:
        if key not in (state := node.__dict__):
            state[key] = compute(node)
        return state[key]

    return update_wrapper(get, compute)


def children(node: Node) -> list[Node]:
    """The nodes directly below `node`, in field order."""
    found: list[Node] = []
    for name in node.children:
        value = node.__dict__[name]
        if type(value) is tuple:
            found += value
        else:
            found.append(value)
    return found


def walk(tree: Node | Iterable[Node]) -> Iterator[Node]:
    """Every node of a tree, or of several, parents first and in program order."""
    pending = [tree] if isinstance(tree, Node) else list(tree)[::-1]
    while pending:
        node = pending.pop()
        yield node
        for name in node.children[::-1]:
            value = node.__dict__[name]
            pending += value[::-1] if type(value) is tuple else (value,)


def find(tree: Node | Iterable[Node], kind: type[N]) -> list[N]:
    """Every node of one class, parents first and in program order."""
    return [node for node in walk(tree) if isinstance(node, kind)]


def _map_all(nodes: tuple[Node, ...], change: Callable[[Any], Replacement]) -> tuple[Node, ...]:
    result: list[Node] = []
    same = True
    for node in nodes:
        new = change(node)
        same = same and new is node
        if isinstance(new, tuple):
            result += new
        else:
            result.append(new)
    # What has not changed stays the same object, and so keeps all that has been derived from it.
    return nodes if same else tuple(result)


def map_children(tree: Tree, change: Callable[[N], Replacement]) -> Tree:
    """Apply `change` to each child, all of which the caller knows to be of the class `N`."""
    if isinstance(tree, tuple):
        return _map_all(tree, change)  # type: ignore[return-value]
    changes = {}
    for name in tree.children:
        old = tree.__dict__[name]
        new = _map_all(old, change) if type(old) is tuple else change(old)
        if new is not old:
            changes[name] = new
    return tree._with_children(changes) if changes else tree


def rewrite(tree: Tree, change: Callable[[Node], Replacement | None]) -> Tree:
    """Apply `change` to every node, children first. It returns None to keep the node."""
    return map_children(tree, partial(_rewritten, change)) if isinstance(tree, tuple) else _rewritten(change, tree)


def _rewritten(change: Callable[[Node], Replacement | None], node: Node) -> Any:
    """A closure that called itself would be a cycle, and keep all that `change` holds until the next collection."""
    if node.children:
        node = map_children(node, partial(_rewritten, change))
    new = change(node)
    return node if new is None else new
