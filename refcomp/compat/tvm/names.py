"""TVM's tree of modules, and the error for a name that is not in it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

from refcomp import Error

ROOT = "refcomp.tvm"
PAGE = 'see "Coming from TVM" (docs/guides/tvm.md)'
T = TypeVar("T")


class Partial:
    """Something of TVM's, of which refcomp has only a part."""

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{vars(self).get('__name__', type(self).__name__)} has no {name!r}; {PAGE}")


class Namespace(Partial, ModuleType):
    """One of TVM's modules."""

    __path__ = ()  # type: ignore[assignment]


def ignore(options: Iterable[str], known: str) -> None:
    """Pass over TVM's options that mean nothing here, which spaces separate, and refuse any other."""
    if unknown := set(options) - set(known.split()):
        raise Error(f"there is no option {min(unknown)!r}; {PAGE}")


def namespace(path: str) -> ModuleType:
    """The module with a dotted name, such as "relax.op". It is made if it is new."""
    found = sys.modules[ROOT]
    for part in filter(None, path.split(".")):
        found = vars(found).setdefault(part, Namespace(f"{found.__name__}.{part}"))
    return found


def offer(paths: str) -> Callable[[T], T]:
    """A decorator that gives something these dotted names, which spaces separate."""

    def place(value: T) -> T:
        for module, _, name in (path.rpartition(".") for path in paths.split()):
            setattr(namespace(module), name, value)
        return value

    return place


def fill(modules: str, /, **members: Any) -> None:
    """Give each of some modules these members. One whose name has dots goes in a submodule."""
    for name, value in members.items():
        offer(" ".join(f"{module}.{name}" for module in modules.split()))(value)


class Importer(Loader):
    """Lets `import` reach the namespaces. It is asked last, so it also names the page when an import fails."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(f"{ROOT}."):
            return None
        parent, _, last = name.rpartition(".")
        if not isinstance(found := vars(sys.modules[parent]).get(last), Namespace):
            raise ImportError(f"{parent} has no {last!r}; {PAGE}", name=name)
        return ModuleSpec(name, self, loader_state=found, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return spec.loader_state

    def exec_module(self, module: ModuleType) -> None:
        """A namespace is already filled."""
