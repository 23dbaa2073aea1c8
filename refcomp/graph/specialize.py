"""Specialisation: a generic program gives one graph for each kind of input, with a guard that says which it covers.

Where a shape needs a value that only the run can give, the graph *breaks*: it ends early, and what remains is another
generic program, of the values that are live there. The words are those of TorchDynamo.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property, lru_cache
from types import MappingProxyType
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from refcomp.graph.sizes import solve_sizes
from refcomp.spec.backend import Array, Sizes
from refcomp.spec.dtypes import DType
from refcomp.spec.expr import Buffer, Var, variables
from refcomp.spec.graph import Graph
from refcomp.spec.ir import Func
from refcomp.spec.tensor import Data
from refcomp.support.errors import Error

T = TypeVar("T")
U = TypeVar("U")
Nested: TypeAlias = "T | list[Nested[T]] | None"
"""A value as models pass them: a tensor, a sequence of values, or an empty optional."""
Feeds: TypeAlias = "Mapping[str, Nested[Array]]"
Places: TypeAlias = "Nested[int | np.ndarray]"
"""A value by the position of each array, among the feeds' arrays and then the program's results; or a constant."""
View = Callable[[str, object, DType, bool], Array]
"""Takes a caller's argument as an array, given its name, its dtype and whether the call writes it."""

RANDOM_STATE = "\0 random_state"
"""The feed of a model that draws random numbers, which the kernel fills in: a uint64 for the nodes that have a seed,
and one for the others. Its shape is (1, 2), since a graph may be specialised to the values of a vector."""

FEW_INTEGERS = 16
"""The elements of an input this small may be followed as size parameters."""


def each(value: Nested[T], change: Callable[[T], U]) -> Nested[U]:
    """A value with `change` applied to each of its tensors."""
    if isinstance(value, list):
        return [each(part, change) for part in value]
    return None if value is None else change(value)


def flat(values: Iterable[Nested[T]]) -> list[T]:
    """Every tensor of some values, in order."""
    found: list[T] = []
    each(list(values), found.append)
    return found


@dataclass
class Inputs:
    """The feeds of one call. `host` reads an array's elements, which may have to wait for a device.

    Each of `shared` names an output and a feed for which the caller has one buffer.
    """

    feeds: Feeds
    host: Callable[[Array], np.ndarray] = np.asarray
    shared: tuple[tuple[str, str], ...] = ()

    def __post_init__(self) -> None:
        self.arrays: list[Array] = flat(self.feeds.values())

    @cached_property
    def outline(self) -> object:
        """Their names, structure, dtypes and ranks, and which are shared."""
        return [(name, each(value, lambda x: (x.dtype, x.ndim))) for name, value in self.feeds.items()], self.shared


@lru_cache(maxsize=4096)
def _sizes_at(extents: Buffer, lengths: tuple[int, ...]) -> Sizes | None:
    """The sizes at which some extents, of which most are repeats, have these lengths; or None if there are none."""
    pairs = dict.fromkeys(zip(extents.shape, lengths, strict=True))
    distinct = extents.but(shape=tuple(extent for extent, _ in pairs))
    try:
        return solve_sizes([distinct], [[length for _, length in pairs]], tuple(variables(distinct.shape)))
    except Error:
        return None


class Guard(Protocol):
    """Says which inputs a specialisation covers."""

    @property
    def by_shapes(self) -> bool:
        """Whether it reads no element of them."""

    def sizes(self, inputs: Inputs) -> Sizes | None:
        """The values of the size parameters, or None if it does not accept these inputs."""


@dataclass(frozen=True, eq=False)
class TracedGuard:
    """Accepts inputs of one `outline`, in which the arrays of `values` have these bytes.

    `extents` has, end to end, the shapes of all the arrays and then the elements of those that are `counted`.
    """

    extents: Buffer
    outline: object
    counted: Sequence[int]
    values: Mapping[int, bytes]
    by_shapes = property(lambda self: not self.counted and not self.values)

    def sizes(self, inputs: Inputs) -> Sizes | None:
        if self.outline != inputs.outline:
            return None
        numbers = [length for array in inputs.arrays for length in array.shape]
        for at in self.counted:
            numbers += inputs.host(inputs.arrays[at]).ravel()[:FEW_INTEGERS].tolist()
        same = all(inputs.host(inputs.arrays[at]).tobytes() == wanted for at, wanted in self.values.items())
        return _sizes_at(self.extents, tuple(numbers)) if same and len(numbers) == len(self.extents.shape) else None


class Rows(Enum):
    """What becomes of the rows that a loop's trips give."""

    STACKED = auto()  # one tensor, or None if there was no trip
    LISTED = auto()  # a sequence
    EITHER = auto()  # `[[stack]]` if they have one shape, so that their number is a size; and otherwise a sequence


@dataclass(frozen=True, eq=False)
class HostLoop:
    """A loop that no region can hold, as when a state grows. Its first `carried` feeds are its states.

    While the first state is true, `body` gives the next ones, and then rows. The feed called `result` gets the last
    states, and each kind of row as `rows` asks.
    """

    body: Generic
    feeds: Mapping[str, Places]
    carried: int
    rows: Sequence[Rows]
    result: str


@dataclass(frozen=True, eq=False)
class Continuation:
    """What follows a graph break: perhaps a loop, and then the `rest` of the program on the `live` values."""

    rest: Generic
    live: Mapping[str, Places]
    loop: HostLoop | None = None


@dataclass(frozen=True, eq=False)
class Specialization:
    """A program for the inputs that `guard` accepts. Its arguments are the arrays at `reads`, or None to make one.

    One that `speculates` has guessed a bound for a size from the data. If that traps, it is made again with more room.
    """

    guard: Guard
    program: Func | Graph
    reads: Sequence[int | None]
    results: Sequence[Places] | Continuation
    speculates: bool = False

    @property
    def by_shapes(self) -> bool:
        """Whether it is the whole program, and no value of the inputs went into it."""
        return self.guard.by_shapes and not isinstance(self.results, Continuation)


@dataclass
class History:
    """What earlier calls showed: the sizes, as `Extents` keeps them, and by how much guessed bounds must grow."""

    seen: dict[tuple[str, int], list[int | None]] = field(default_factory=dict)
    headroom: int = 1


class Generic(ABC):
    """A program, or the rest of one, that gives a graph once its inputs are known."""

    @abstractmethod
    def specialize(self, inputs: Inputs, history: History) -> Specialization:
        """The program for these inputs, and for as many like them as it can cover."""


class Entry(Generic):
    """A generic program that a user calls."""

    input_names: tuple[str, ...]
    output_names: tuple[str, ...]
    eager = False
    """Whether one specialisation is likely to cover every call, and so is compiled before the first."""

    plain = True
    """Whether sizes alone say what its inputs are."""

    coded: Mapping[str, np.dtype] = MappingProxyType({})
    """The inputs and outputs that callers have in a storage format, such as float8, and a graph has as bytes."""
    caches: Mapping[str, str] = MappingProxyType({})
    """For each output that is a cache, the input that it continues. A caller may have one buffer for both."""

    def bind(self, args: Sequence[object], named: Mapping[str, object]) -> dict[str, object]:
        """A call's arguments by name."""
        names = self.input_names
        if len(args) > len(names) or set(named) != set(names[len(args) :]):
            got = [f"{len(args)} by position"] * bool(args) + list(named)
            raise Error(f"the inputs are ({', '.join(names)}), but the call gives {', '.join(got) or 'none'}")
        return {**dict(zip(names, args, strict=False)), **named}

    @abstractmethod
    def accept(self, values: Mapping[str, object], view: View) -> Feeds:
        """A caller's arguments as arrays of the right dtypes."""

    def example(self) -> Feeds:
        """What to specialise for before any call: inputs of small sizes, whose values mean nothing."""
        return {}

    def expected(self, inputs: Inputs) -> Sequence[Inputs]:
        """Examples of the calls that will follow one like this, to be built with it so that they need not wait.

        An array whose values mean nothing is read-only.
        """
        return ()

    @property
    def size_params(self) -> Sequence[Var]:
        """The sizes that callers know by name."""
        return ()

    def zeros(self, sizes: Sizes) -> Feeds | None:
        """Inputs at these sizes, whose values mean nothing; or None if sizes alone do not say what they are."""
        return None

    def at(self, sizes: Sizes) -> Graph | None:
        """A model's one graph at these sizes, or None if a branch or a shape needs data."""
        return None

    def covering(self) -> Specialization | None:
        """One specialisation for all sizes, if they are bounded and it takes several to cover them otherwise."""
        return None

    @abstractmethod
    def interface(self) -> object:
        """What a saved kernel needs in order to take arguments as this does."""

    def identity(self) -> tuple[str, list[Data]] | None:
        """A digest and the weights that it covers, if specialising is slow enough to be worth caching."""
        return None

    @property
    def signature(self) -> str:
        """How a kernel shows its arguments."""
        return f"({', '.join(self.input_names)})"
