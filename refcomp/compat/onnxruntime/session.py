"""onnxruntime's `InferenceSession`, over `refcomp.build`."""

from __future__ import annotations

import os
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from numbers import Integral
from pathlib import Path
from types import MappingProxyType

import numpy as np
import onnx

from refcomp.compat.onnxruntime.binding import IOBinding
from refcomp.compat.onnxruntime.environment import TARGETS, why_unavailable, without_effect
from refcomp.compat.onnxruntime.model_file import save_model
from refcomp.compat.onnxruntime.options import (
    DATA_FOLDER,
    NO_CPU,
    NO_WAIT,
    SessionOptions,
    against_rewrites,
    check_run_options,
    checked_options,
    target_with,
)
from refcomp.compat.onnxruntime.profiling import Trace
from refcomp.compat.onnxruntime.values import HOST, OrtDevice, OrtValue, Output, require_value
from refcomp.driver import build
from refcomp.driver.backends import find_target
from refcomp.frontend.onnx.model import Model
from refcomp.frontend.onnx.protos import external_files
from refcomp.frontend.ports import ModelMetadata, Port, Ports
from refcomp.jit_cuda.runtime import traps
from refcomp.jit_cuda.target import cupy
from refcomp.runtime.kernel import Kernel
from refcomp.runtime.variant import Timing
from refcomp.support.cancellation import CHECKPOINT
from refcomp.support.errors import Error, TargetError
from refcomp.support.signatures import check_arguments

Providers = Sequence[str | tuple[str, Mapping[str, object]]] | None
ProviderOptions = Sequence[Mapping[str, object]] | None


@cache
def _workers(process: int) -> ThreadPoolExecutor:
    """The threads of `run_async`. A forked child has none of its parent's."""
    return ThreadPoolExecutor(thread_name_prefix="refcomp-run_async")


def _stop_if_asked(options: object) -> None:
    if getattr(options, "terminate", False):
        raise Error("the call was ended, since its RunOptions have terminate set")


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
        target = TARGETS.get(str(name), "")
        if not (reason := why_unavailable(target) if target else "refcomp has no such provider"):
            return target_with(target, {**options, **own})
        warnings.warn(f"{name} is skipped: {reason}", stacklevel=4)
    return "cpu"


def _described(ports: Iterable[Port]) -> list[Port]:
    """Copies that a caller may change. As in onnxruntime, a shape that is not declared is empty."""
    return [replace(port, shape=list(port.shape or ())) for port in ports]


class InferenceSession:
    """A model from a path, bytes, a proto or `load_compiled`. It compiles when it first meets each range of shapes.

    `target`, `threads`, `strict`, `check`, `work_dir` and `fast_math` are `build`'s. The first two override `providers`
    and `sess_options`.
    """

    @check_arguments
    def __init__(
        self,
        path_or_bytes: str | os.PathLike[str] | bytes | onnx.ModelProto | Kernel,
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
        self._trace = Trace(os.fspath(options.profile_file_prefix)) if options.enable_profiling else None
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None
        if threads is None and not (isinstance(wanted := options.intra_op_num_threads, Integral) and wanted <= 0):
            threads = wanted
        self._settings = threads, bool(as_written) or strict, check, work_dir, fast_math
        self._needs_gpu = options.entries.get(NO_CPU) == "1"
        providers = options.added_providers() if providers is None else providers
        if isinstance(path_or_bytes, Kernel):
            if any((*self._settings, options.changes_the_model(), options.optimized_model_filepath)):
                raise Error("a kernel is already built, so it takes no option for the model, its arithmetic or threads")
            self._adopt(path_or_bytes, target or (_target_of(providers, provider_options) if providers else None))
        else:
            self._load(path_or_bytes, options, _target_of(providers, provider_options) if target is None else target)
        if self._trace:
            weakref.finalize(self, self._trace.end)

    def _load(self, source: object, options: SessionOptions, target: str) -> None:
        folder = options.entries.get(DATA_FOLDER, "")
        with self._span("model_loading_uri" if self._model_path else "model_loading_array"):
            model = Model(source, folder, options.fix_dimensions, options.supplied)
        self._model: Ports = model
        if os.environ.get("ORT_LOAD_CONFIG_FROM_MODEL") == "1" and "ort_config" in model.metadata.custom_metadata_map:
            warnings.warn("refcomp does not support ORT_LOAD_CONFIG_FROM_MODEL; give SessionOptions", stacklevel=4)
        options.stop_if_cancelled()
        with self._span("session_initialization"):
            self._build(target)
        options.stop_if_cancelled()
        if options.optimized_model_filepath:
            save_model(model, options, self._model_path, partial(external_files, source, Path(folder)))

    def _adopt(self, kernel: Kernel, target: str | None) -> None:
        if not isinstance(kernel.entry, Ports):
            raise Error("this kernel does not describe an ONNX model; save the `kernel` of an InferenceSession")
        self._model, self.kernel = kernel.entry, kernel
        self.ort_device = self._device_of(own := kernel.device.target.name)
        if target and self._device_of(target) != self.ort_device:
            raise TargetError(f"this kernel was built for {own}, and cannot run on {target}")

    # Clients read these private names of onnxruntime's, and `_model_path`.
    _providers = property(lambda self: self.get_providers())
    _provider_options = property(lambda self: self.get_provider_options())
    _sess_options = property(lambda self: self._options)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_trace": None}  # a copy would write the same file

    def _span(self, name: str, provider: str = "") -> AbstractContextManager[list[Timing] | None]:
        return self._trace.span(name, provider) if self._trace else nullcontext()

    def _device_of(self, target: str) -> OrtDevice:
        if reason := why_unavailable(target):
            raise TargetError(f"cannot run on {target}: {reason}")
        if not (on_gpu := find_target(target)[1].name == "cuda") and self._needs_gpu:
            raise TargetError(f"the model would run on {target}, which {NO_CPU} forbids")
        return OrtDevice(on_gpu)

    def _build(self, target: str) -> None:
        if isinstance(self._model, Model):
            self.ort_device, self.kernel = self._device_of(target), build(self._model, target, *self._settings)
        else:
            self._adopt(self.kernel, target)

    @check_arguments
    def set_providers(self, providers: Providers = None, provider_options: ProviderOptions = None) -> None:
        """Build the model again, for the first of these providers that can run."""
        self._build(_target_of(providers, provider_options))

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, object], run_options: object = None
    ) -> list[Output]:
        """The outputs that are named, or all of them. Several threads may call this at once."""
        outputs = self._call(self._wanted(output_names, input_feed), input_feed, options=run_options)
        if self.ort_device.on_gpu and any(isinstance(x, OrtValue) for x in input_feed.values()):
            return [OrtValue(y).on(HOST) for y in outputs]
        return outputs

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: object = None,
    ) -> list[OrtValue]:
        """As `run`, from OrtValues to OrtValues. Those that it gives are on the host, as in onnxruntime."""
        wanted = self._wanted(output_names, input_dict_ort_values)
        feeds = {name: require_value(f"the input {name}", x) for name, x in input_dict_ort_values.items()}
        return list(map(OrtValue, self.run(wanted, feeds, run_options)))

    def io_binding(self) -> IOBinding:
        """A new, empty binding for this session."""
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: object = None) -> None:
        """Compute the bound outputs. It waits for the GPU, unless an entry of `run_options` says not to."""
        if not isinstance(iobinding, IOBinding) or iobinding.session is not self:
            raise Error("run_with_iobinding takes an IOBinding from this session's io_binding()")
        iobinding.fill(partial(self._call, options=run_options))
        if self.ort_device.on_gpu and getattr(run_options, "entries", {}).get(NO_WAIT) != "1":
            cupy().cuda.get_current_stream().synchronize()
            traps.deliver()

    @check_arguments
    def run_async(
        self,
        output_names: object,
        input_feed: Mapping[str, object],
        callback: Callable[[list[Output], object, str], object],
        user_data: object,
        run_options: object = None,
    ) -> None:
        """Run on another thread, which then calls `callback(outputs, user_data, error)`. Success is the error ""."""
        wanted, feeds = self._wanted(output_names, input_feed), dict(input_feed)

        def work() -> None:
            try:
                outputs, message = self.run(wanted, feeds, run_options), ""
            except Exception as error:  # only the callback can be told
                outputs, message = [], str(error) or type(error).__name__
            callback(outputs, user_data, message)

        _workers(os.getpid()).submit(work).add_done_callback(Future.result)  # which logs what the callback raised

    def _wanted(self, output_names: object, feeds: object) -> tuple[str, ...]:
        """The names that a call asks for, or none for all."""
        names = self._model.output_names
        if output_names is None and type(feeds) is dict:
            return ()
        if isinstance(output_names, str | Mapping) or not isinstance(output_names, Collection | None):
            raise Error("run takes a list of output names or None, and then a dict of inputs")
        wanted = () if output_names is None else tuple(output_names)
        if unknown := [str(name) for name in wanted if not isinstance(name, str) or name not in names]:
            raise Error(f"the model has no output {', '.join(unknown)}; its outputs are {', '.join(names)}")
        if not isinstance(feeds, Mapping):
            raise Error(f"the inputs must be a dict from names to arrays, not {type(feeds).__name__}")
        return wanted

    def _unwrapped(self, value: object) -> object:
        if isinstance(value, OrtValue):
            return value.contents if type(value.contents) is np.ndarray or self.ort_device.on_gpu else value.on(HOST)
        return value

    def _call(
        self,
        wanted: Sequence[str],
        feeds: Mapping[str, object],
        into: Mapping[str, np.ndarray] = MappingProxyType({}),
        options: object = None,
    ) -> list[Output]:
        if OrtValue in map(type, feeds.values()):
            feeds = {name: self._unwrapped(value) for name, value in feeds.items()}
        if options is None and self._trace is None:
            outputs = self.kernel.run(feeds, into=into)
        else:
            with ExitStack() as stack:
                if options is not None:
                    check_run_options(options)
                    _stop_if_asked(options)
                    stack.callback(CHECKPOINT.reset, CHECKPOINT.set(partial(_stop_if_asked, options)))
                timings = stack.enter_context(self._span("model_run", self.get_providers()[0]))
                outputs = self.kernel.run(feeds, timings=timings, into=into)
        if not wanted:
            return outputs
        return list(map(dict(zip(self._model.output_names, outputs, strict=True)).__getitem__, wanted))

    def end_profiling(self) -> str:
        """Write the profile and give the name of its file, or "" if the session is not profiling."""
        return self._trace.end() if self._trace else ""

    def get_profiling_start_time_ns(self) -> int:
        """When profiling began, by `time.time_ns`, or 0."""
        return self._trace.start_ns if self._trace else 0

    create_ortvalue_from_shape_and_type = OrtValue.ortvalue_from_shape_and_type
    # No call is tried again on another provider, and refcomp keeps its own CUDA graphs and tuning records.
    disable_fallback = enable_fallback = release_captured_graph = without_effect
    set_ep_dynamic_options = set_tuning_results = without_effect

    def get_tuning_results(self) -> list[object]:
        """None: see `refcomp.tune`."""
        return []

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
        return [name for name, target in TARGETS.items() if self.ort_device.on_gpu or target == "cpu"]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """A dict for each provider. The GPU's has its `device_id`."""
        return {name: {"device_id": "0"} if TARGETS[name] == "cuda" else {} for name in self.get_providers()}

    def get_session_options(self) -> object:
        """The options that the session was given."""
        return self._options

    def get_modelmeta(self) -> ModelMetadata:
        """What the model says about itself."""
        return deepcopy(self._model.metadata)
