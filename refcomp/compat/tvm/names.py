"""TVM's tree of modules, which the other files here fill, and the error for a name that is not in it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NoReturn, TypeVar

from refcomp.support.errors import Error

SEE_GUIDE = 'see "Coming from TVM" (docs/guides/tvm.md)'
T = TypeVar("T")


class Incomplete:
    """One of TVM's classes or modules, of which refcomp has a part. A missing attribute points to the guide."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{vars(self).get('__name__', type(self).__name__)} has no {name!r}; {SEE_GUIDE}")


class Namespace(Incomplete, ModuleType):
    """One of TVM's modules. It has no file: `Importer` lets `import` find it."""


ROOT = Namespace("refcomp.tvm")


def namespace(path: str) -> Namespace:
    """The module with a dotted name, such as "relax.op". It is made if it is new."""
    found = ROOT
    for part in filter(None, path.split(".")):
        found = vars(found).setdefault(part, Namespace(f"{found.__name__}.{part}"))
    return found


def export(paths: str) -> Callable[[T], T]:
    """A decorator that publishes something under dotted names, such as "nd.array runtime.tensor"."""

    def publish(value: T) -> T:
        for module, _, name in (path.rpartition(".") for path in paths.split()):
            setattr(namespace(module), name, value)
        return value

    return publish


def export_all(modules: str, /, **members: object) -> None:
    """Publish members in each of some modules. One whose name has dots, such as "nn.relu", goes in a submodule."""
    for name, value in members.items():
        export(" ".join(f"{module}.{name}" for module in modules.split()))(value)


def accept_only(options: Iterable[str], known: str) -> None:
    """Refuse any option but the `known` ones, which spaces separate."""
    if unknown := set(options) - set(known.split()):
        raise Error(f"there is no option {min(unknown)!r}; {SEE_GUIDE}")


class Importer(Loader):
    """The finder and loader of the namespaces. It is last on `sys.meta_path`, so a name that it lacks is missing."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith(f"{ROOT.__name__}."):
            return None
        parent, _, last = name.rpartition(".")
        if not isinstance(found := vars(sys.modules[parent]).get(last), Namespace):
            raise ImportError(f"{parent} has no {last!r}; {SEE_GUIDE}", name=name)
        return ModuleSpec(name, self, loader_state=found, is_package=True)

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return spec.loader_state

    def exec_module(self, module: ModuleType) -> None:
        """A namespace is already filled."""
