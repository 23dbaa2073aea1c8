"""Follows the loops, blocks and numbers that a user holds from step to step, and labels them for the trace."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import dataclass

from refcomp.schedule.primitive import Edit, Location, Made, Place, Refusal
from refcomp.spec.identifiers import claim, identifier
from refcomp.spec.ir import Block, For, Func, statements

Key = tuple[type, str]
"""A kind of place and its name. Funcs are immutable, so that is all that stays the same from one step to the next."""


@dataclass(frozen=True, eq=False)
class Handle:
    """Stands for a loop or a block across steps, until one replaces it. `label` is its name in the trace."""

    kind: type
    label: str

    def __repr__(self) -> str:
        return self.label


class Sample(int):
    """A number that a sampling step drew. The trace names it by `label`."""

    label: str


def key_of(place: Place) -> Key:
    """What a place is known by."""
    match place:
        case For(var):
            return For, var.name
        case Block(name):
            return Block, name
        case Location():
            return Location, place.value
    return Func, ""


def _places(func: Func) -> dict[Key, Place]:
    found: list[Place] = [stmt for stmt in statements(func) if isinstance(stmt, For | Block)]
    return {key_of(place): place for place in (*found, func)}


class Handles:
    """What one schedule has handed out."""

    def __init__(self) -> None:
        self._handles: dict[Key, Handle] = {}
        self._old_names: dict[str, str] = {}
        """For each name that a block had before a step renamed it, its name now."""
        self._samples: dict[str, Sample] = {}
        self._labels = {"sch", "float"}  # a trace's text needs these two names

    def __copy__(self) -> Handles:
        other = Handles()
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        return other

    def __contains__(self, place: Place) -> bool:
        return key_of(place) in self._handles

    def forget_places(self) -> None:
        """Turn to another func. Labels stay taken."""
        self._handles, self._old_names = {}, {}

    def forget(self, handle: Handle) -> None:
        """End one handle."""
        self._handles = {key: other for key, other in self._handles.items() if other is not handle}

    def resolve(self, func: Func, given: Handle | str, kinds: Sequence[type]) -> Place | None:
        """What a handle or a name stands for in `func`. None for a handle that is of none of the `kinds`."""
        found = _places(func)
        if isinstance(given, str):
            keys = [(Block, given), (For, given), (Block, self._old_names.get(given, given))]
            keys += [(Func, "")] if given == "root" else []
            if key := next((key for key in keys if key in found and key[0] in kinds), None):
                return found[key]
            known = ", ".join([name for kind, name in found if kind in kinds and name][:12]) or "none"
            raise Refusal(f"Nothing that this step takes is called {given!r}.", f"There are: {known}.")
        # By identity, so that a stale handle never stands for a later loop that has its name.
        key = next((key for key, handle in self._handles.items() if handle is given), None)
        if key is None:
            witness = f"An earlier step replaced {given}, or it is another schedule's."
            raise Refusal(witness, "Use what that step returned, or call get_loops or get_block again.")
        if key[0] not in kinds:
            return None
        return Location(key[1]) if key[0] is Location else found[key]

    def follow(self, edit: Edit) -> None:
        """Keep the handles of what is still there after an edit, under its new name if it has one."""
        alive = _places(edit.func)
        moved: dict[Key, Key] = {(Block, old): (Block, new) for old, new in edit.renamed.items()}
        handles = {moved.get(key, key): handle for key, handle in self._handles.items()}
        self._handles = {key: handle for key, handle in handles.items() if key in alive or key[0] is Location}
        self._old_names = {old: edit.renamed.get(new, new) for old, new in self._old_names.items()}
        self._old_names.update(edit.renamed)

    def handle(self, made: Made) -> Handle | Sample | None:
        """What a user gets for a place, a number or None that a step made."""
        if made is None:
            return None
        if isinstance(made, int):
            sample = Sample(made)
            sample.label = claim("v", self._labels)
            self._samples[sample.label] = sample
            return sample
        return self._of(made)

    def _of(self, place: Place) -> Handle:
        kind, name = key = key_of(place)
        if key not in self._handles:
            wish = f"b_{name}" if kind is Block else name or "root"
            self._handles[key] = Handle(kind, claim(identifier(wish), self._labels))
        return self._handles[key]

    def label(self, found: Place | Sample) -> str:
        """What the trace calls a place or a sample. Another schedule's sample is just a number."""
        if isinstance(found, Sample):
            return found.label if self._samples.get(found.label) is found else str(int(found))
        return self._of(found).label
