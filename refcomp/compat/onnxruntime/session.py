"""onnxruntime's `InferenceSession`, over `refcomp.build`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx

from refcomp.compat.onnxruntime.options import (
    DATA_FOLDER,
    NO_CPU,
    SessionOptions,
    against_rewrites,
    check_run_options,
    checked_options,
    target_with,
)
from refcomp.driver import build
from refcomp.driver.backends import find_target
from refcomp.frontend.onnx.model import Model
from refcomp.frontend.onnx.protos import Port
from refcomp.support.cancellation import CHECKPOINT
from refcomp.support.errors import Error, TargetError
from refcomp.support.signatures import check_arguments

Providers = Sequence[str | tuple[str, Mapping[str, object]]] | None
ProviderOptions = Sequence[Mapping[str, object]] | None
Output = np.ndarray | list[np.ndarray] | None
"""A tensor, a sequence, or an optional that is empty."""

_TARGETS = {"CUDAExecutionProvider": "cuda", "CPUExecutionProvider": "cpu"}


def set_default_logger_severity(level: int) -> None:
    """Accepted, and without effect: refcomp writes no log."""


def why_unavailable(target: str) -> str | None:
    """Why a target cannot run on this machine, or None if it can."""
    backend, found = find_target(target)
    return backend.unavailable(found)


def get_available_providers() -> list[str]:
    """The providers that can run on this machine."""
    return [provider for provider, target in _TARGETS.items() if not why_unavailable(target)]


def get_device() -> str:
    """The name "GPU" if one can be used, and otherwise "CPU"."""
    return "CPU" if why_unavailable("cuda") else "GPU"


def _target_of(providers: Providers, provider_options: ProviderOptions) -> str:
    """The first provider that can run, as a target. As in onnxruntime, the CPU is the last resort."""
    for name, given, kind in (("providers", providers, "name"), ("provider_options", provider_options, "dict")):
        if not isinstance(given, list | tuple | None):
            raise Error(f"{name} must be a list with a {kind} for each provider, not {given!r:.60}")
    if len(provider_options or ()) > len(providers or ()):
        raise Error("provider_options has more dicts than there are providers")
    for at, item in enumerate(providers or ()):
        options = provider_options[at] if provider_options and at < len(provider_options) else {}
        name, own = item if isinstance(item, tuple) and len(item) == 2 else (item, {})
        if not isinstance(options, Mapping) or not isinstance(own, Mapping):
            raise Error("provider_options must be a list with a dict for each provider")
        target = _TARGETS.get(str(name), "")
        if not (reason := why_unavailable(target) if target else "refcomp has no such provider"):
            return target_with(target, {**options, **own})
        warnings.warn(f"{name} is skipped: {reason}", stacklevel=4)
    return "cpu"


def _described(ports: Iterable[Port]) -> list[Port]:
    """Copies that a caller may change. As in onnxruntime, a shape that is not declared is empty."""
    return [replace(port, shape=list(port.shape or ())) for port in ports]


class InferenceSession:
    """A model from a path, bytes or a proto. It compiles when it first meets each range of shapes.

    `target`, `threads`, `strict`, `check`, `work_dir` and `fast_math` are `build`'s. The first two override `providers`
    and `sess_options`.
    """

    @check_arguments
    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | onnx.ModelProto,
        sess_options: object = None,
        providers: Providers = None,
        provider_options: ProviderOptions = None,
        *,
        target: str | None = None,
        threads: int | None = None,
        strict: bool = False,
        check: bool = False,
        work_dir: str | os.PathLike[str] | None = None,
        fast_math: bool = False,
        disabled_optimizers: Collection[str] | None = None,
        enable_fallback: object = None,
    ) -> None:
        if isinstance(sess_options, str):  # refcomp's own order: the model, the target, the threads
            target, threads, sess_options, providers = sess_options, threads or providers, None, None  # type: ignore[assignment]
        self._options = SessionOptions() if sess_options is None else sess_options
        options = checked_options(self._options)
        if (as_written := against_rewrites(options, disabled_optimizers)) and fast_math:
            raise Error(f"{as_written} forbids rewrites that fast_math=True asks for; choose one")
        self._model = Model(path_or_bytes, options.entries.get(DATA_FOLDER, ""), options.fix_dimensions)
        metadata = self.get_modelmeta().custom_metadata_map
        if os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1" and "ort_config" in metadata:
            warnings.warn("refcomp does not support ORT_LOAD_CONFIG_FROM_MODEL; give SessionOptions", stacklevel=3)
        threads = options.intra_op_num_threads or None if threads is None else threads
        self._settings = threads, bool(as_written) or strict, check, work_dir, fast_math
        self._needs_gpu = options.entries.get(NO_CPU) == "1"
        self._build(_target_of(providers, provider_options) if target is None else target)

    def _build(self, target: str) -> None:
        if reason := why_unavailable(target):
            raise TargetError(f"cannot run on {target}: {reason}")
        if not (on_gpu := find_target(target)[1].name == "cuda") and self._needs_gpu:
            raise TargetError(f"the model would run on {target}, which {NO_CPU} forbids")
        self.kernel, self._on_gpu = build(self._model, target, *self._settings), on_gpu

    @check_arguments
    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        """Build the model again, for the first of these providers that can run."""
        self._build(_target_of(providers, provider_options))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, object], run_options: object = None
    ) -> list[Output]:
        """The outputs that are named, or all of them. Several threads may call this at once."""
        names = self._model.output_names
        if isinstance(output_names, str | Mapping) or not isinstance(output_names, Collection | None):
            raise Error("run takes a list of output names or None, and then a dict of inputs")
        wanted = () if output_names is None else tuple(output_names)
        if unknown := [str(name) for name in wanted if not isinstance(name, str) or name not in names]:
            raise Error(f"the model has no output {', '.join(unknown)}; its outputs are {', '.join(names)}")
        if not isinstance(input_feed, Mapping):
            raise Error(f"the inputs must be a dict from names to arrays, not {type(input_feed).__name__}")
        outputs = self.kernel.run(input_feed) if run_options is None else self._run_with(run_options, input_feed)
        return [outputs[names.index(name)] for name in wanted] if wanted else outputs

    def _run_with(self, options: object, feeds: Mapping[str, object]) -> list[Output]:
        def stop_if_asked() -> None:
            if getattr(options, "terminate", False):
                raise Error("the call was ended, since its RunOptions have terminate set")

        check_run_options(options)
        stop_if_asked()
        outer = CHECKPOINT.set(stop_if_asked)
        try:
            return self.kernel.run(feeds)
        finally:
            CHECKPOINT.reset(outer)

    def get_inputs(self) -> list[Port]:
        """The name, type and shape of each input."""
        return _described(map(self._model.ports.__getitem__, self._model.input_names))

    def get_outputs(self) -> list[Port]:
        """The name, type and shape of each output."""
        return _described(self._model.results)

    def get_overridable_initializers(self) -> list[Port]:
        """The inputs that have a stored value, and so may be left out."""
        return _described(port for port in self._model.ports.values() if port.name not in self._model.input_names)

    def get_providers(self) -> list[str]:
        """The provider in use, and the CPU's."""
        return [name for name, target in _TARGETS.items() if self._on_gpu or target == "cpu"]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """An empty dict for each provider."""
        return {provider: {} for provider in self.get_providers()}

    def disable_fallback(self) -> None:
        """Accepted, and without effect: a call that fails is never tried again on another provider."""

    def get_session_options(self) -> object:
        """The options that the session was given."""
        return self._options

    def get_modelmeta(self) -> SimpleNamespace:
        """What the model says about itself."""
        proto = self._model.proto
        return SimpleNamespace(
            producer_name=proto.producer_name,
            graph_name=proto.graph.name,
            graph_description=proto.graph.doc_string,
            domain=proto.domain,
            description=proto.doc_string,
            version=proto.model_version,
            custom_metadata_map={entry.key: entry.value for entry in proto.metadata_props},
        )
