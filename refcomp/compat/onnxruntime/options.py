"""onnxruntime's options. Each is honoured, refused, or named in a warning, unless it only tunes onnxruntime itself."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import IntEnum
from operator import methodcaller
from types import MappingProxyType
from typing import NoReturn, SupportsIndex

import numpy as np
import onnx
from onnx import external_data_helper

from refcomp.compat.onnxruntime.environment import get_available_providers
from refcomp.compat.onnxruntime.values import OrtValue, require_value
from refcomp.frontend.onnx import protos
from refcomp.support.errors import Error, TargetError
from refcomp.support.signatures import check_arguments

_LEVELS = {"DISABLE_ALL": 0, "ENABLE_BASIC": 1, "ENABLE_EXTENDED": 2, "ENABLE_LAYOUT": 3, "ENABLE_ALL": 99}
GraphOptimizationLevel = IntEnum("GraphOptimizationLevel", {f"ORT_{name}": n for name, n in _LEVELS.items()})  # type: ignore[misc]
ExecutionMode = IntEnum("ExecutionMode", {"ORT_SEQUENTIAL": 0, "ORT_PARALLEL": 1})
ExecutionOrder = IntEnum("ExecutionOrder", {"DEFAULT": 0, "PRIORITY_BASED": 1, "MEMORY_EFFICIENT": 2})
OrtExecutionProviderDevicePolicy = IntEnum(
    "OrtExecutionProviderDevicePolicy",
    "DEFAULT PREFER_CPU PREFER_NPU PREFER_GPU MAX_PERFORMANCE MAX_EFFICIENCY MIN_OVERALL_POWER",
    start=0,
)

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
NO_CPU = "session.disable_cpu_ep_fallback"
_NO_QDQ, _DISABLED = "session.disable_quant_qdq", "optimization.disable_specified_optimizers"
SAVED_DATA = "session.optimized_model_external_initializers_file_name"
SAVED_DATA_FROM = "session.optimized_model_external_initializers_min_size_in_bytes"
NO_WAIT = "disable_synchronize_execution_providers"
_HONOURED_ENTRIES = (DATA_FOLDER, NO_CPU, _NO_QDQ, _DISABLED, SAVED_DATA, SAVED_DATA_FROM)

# These steer onnxruntime's own threads, allocators and choice of kernels. No result or file depends on them.
_TUNING_ENTRIES = re.compile(
    r"session\.(\w+_op\.allow_spinning|force_spinning_stop|dynamic_block_base|disable_prepacking|use_env_allocators"
    r"|use_device_allocator_for_initializers)|memory\.enable_memory_arena_shrinkage|gpu_graph_id"
    r"|session\.(intra_op\.spin_\w+|load_model_format|use_ort_model_bytes_\w+)"
)
_TUNING_PROVIDER_OPTIONS = re.compile(
    r"use_arena|arena_extend_strategy|cudnn_conv\w+|do_copy_in_default_stream|prefer_nhwc|tunable_op_\w+"
    r"|enable_cuda_graph"
)
# What refcomp does in place of these optimisers keeps every bit, so there is nothing to turn off.
_EXACT_OPTIMIZERS = re.compile(
    r"Constant(Folding|Sharing)|Eliminate\w+|\w+Elimination|(Nchwc|Nhwc|Memcpy)Transformer|TransposeOptimizer"
)


def _warn_of(what: Iterable[str]) -> None:
    if names := ", ".join(what):
        warnings.warn(f"refcomp does not support {names}, and goes on without", stacklevel=5)


def _refusal(name: str, advice: str) -> Callable[..., NoReturn]:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise Error(f"refcomp does not support {name}; {advice}")

    return refuse


class _Options:
    """The fields are the class's attributes. Those of a log have no effect, since refcomp writes none."""

    log_severity_level, log_verbosity_level, logid = -1, 0, ""
    entries: Mapping[str, str] = MappingProxyType({})

    def __init__(self, **fields: object) -> None:
        vars(self).update(fields)

    def _add_entry(self, key: str, value: object) -> None:
        self.entries = {**self.entries, str(key): str(value)}

    def _get_entry(self, key: str) -> str:
        if key not in self.entries:
            raise Error(f"there is no config entry {key}")
        return self.entries[key]

    def _unknown(self, honoured: Iterable[str] = ()) -> list[str]:
        """The fields that onnxruntime lacks too, and the entries that would do something there but not here."""
        fields = [name for name in vars(self) if name[0] != "_" and not hasattr(type(self), name)]
        return fields + [key for key in self.entries if key not in honoured and not _TUNING_ENTRIES.fullmatch(key)]


class RunOptions(_Options):
    """Setting `terminate`, from any thread, ends a call with an Error once its current native call returns."""

    terminate = only_execute_path_to_fetches = False
    add_run_config_entry, get_run_config_entry = _Options._add_entry, _Options._get_entry
    add_active_adapter = _refusal("add_active_adapter", "pass the adapter's weights as inputs")


class SessionOptions(_Options):
    """As onnxruntime's. `intra_op_num_threads` sets the threads, with 0 for all."""

    intra_op_num_threads = inter_op_num_threads = 0
    execution_order = ExecutionOrder(0)
    graph_optimization_level, execution_mode = GraphOptimizationLevel(99), ExecutionMode(0)
    enable_cpu_mem_arena = enable_mem_pattern = enable_mem_reuse = use_per_session_threads = True
    enable_profiling = use_deterministic_compute = False
    optimized_model_filepath, profile_file_prefix = "", "onnxruntime_profile_"

    add_session_config_entry, get_session_config_entry = _Options._add_entry, _Options._get_entry
    register_custom_ops_library = _refusal("register_custom_ops_library", "define the operators as ONNX functions")
    add_provider_for_devices = _refusal("add_provider_for_devices", "use add_provider")
    set_provider_selection_policy_delegate = _refusal("set_provider_selection_policy_delegate", "use add_provider")
    set_ep_context_data_read_func = _refusal("EPContext models", "use the model that they were compiled from")
    clear_ep_context_data_read_func = set_ep_context_data_read_func

    def __init__(self, **fields: object) -> None:
        super().__init__(**fields)
        self._by_name: dict[str, int] = {}
        self._by_denotation: dict[str, int] = {}
        self._initializers: dict[str, OrtValue] = {}
        self._files: dict[str, memoryview] = {}
        self._providers: list[tuple[str, Mapping[str, object]]] = []
        self._cancelled = False

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_files": {name: np.array(data) for name, data in self._files.items()}}

    @check_arguments
    def add_provider(self, name: str, options: Mapping[str, object]) -> None:
        """Add to the providers of a session that is given none."""
        self._providers.append((name, options))

    @check_arguments
    def set_provider_selection_policy(self, policy: int) -> None:
        """Add the best provider that is available, or the CPU's if the policy asks for neither a GPU nor speed."""
        fastest = policy in (
            OrtExecutionProviderDevicePolicy.PREFER_GPU,
            OrtExecutionProviderDevicePolicy.MAX_PERFORMANCE,
        )
        self.add_provider(get_available_providers()[0 if fastest else -1], {})

    def has_providers(self) -> bool:
        return bool(self._providers)

    def added_providers(self) -> list[tuple[str, Mapping[str, object]]]:
        return self._providers

    def set_load_cancellation_flag(self, cancel: bool) -> None:
        """From any thread, make a session that is loading raise an Error before it compiles, or once it has."""
        self._cancelled = cancel

    def stop_if_cancelled(self) -> None:
        if self._cancelled:
            raise Error("loading was cancelled by set_load_cancellation_flag")

    @check_arguments
    def add_initializer(self, name: str, value: OrtValue) -> None:
        """Give the contents of one of the model's initializers. A session copies them."""
        self._initializers[name] = require_value("an initializer", value)

    @check_arguments
    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        if len(names) != len(values):
            raise Error(f"there are {len(names)} names and {len(values)} values")
        for name, value in zip(names, values, strict=True):
            self.add_initializer(name, value)

    @check_arguments
    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[bytes], lengths: Sequence[int]
    ) -> None:
        """Give the contents of files that the model's initializers are stored in."""
        try:
            for name, buffer, length in zip(names, buffers, lengths, strict=True):
                self._files[os.path.normpath(name)] = memoryview(buffer).cast("B")[:length]
        except (TypeError, ValueError) as error:
            raise Error(f"each file needs a name, contiguous bytes and a length: {error}") from None

    def changes_the_model(self) -> bool:
        return any((self._by_name, self._by_denotation, self._initializers, self._files))

    def supplied(self, graph: onnx.GraphProto) -> dict[int, memoryview]:
        """The raw data that these options have for a graph's initializers, by position."""
        found: dict[int, memoryview] = {}
        for at, tensor in enumerate(graph.initializer if self._initializers or self._files else ()):
            if value := self._initializers.get(tensor.name):
                if (value.element_type(), value.shape()) != (tensor.data_type, list(tensor.dims)):
                    kind = onnx.TensorProto.DataType.Name(tensor.data_type).lower()
                    given = f"{value.data_type()} of shape {value.shape()}"
                    raise Error(f"the initializer {tensor.name} is tensor({kind}) of shape {tensor.dims}, not {given}")
                found[at] = memoryview(onnx.numpy_helper.from_array(value.numpy()).raw_data)  # which packs int4
            elif external_data_helper.uses_external_data(tensor):
                info = external_data_helper.ExternalDataInfo(tensor)
                if (file := self._files.get(os.path.normpath(info.location))) is not None:
                    found[at] = memoryview(file)[info.offset or 0 :][: protos.stored_bytes(tensor)]
        if unknown := self._initializers.keys() - {tensor.name for tensor in graph.initializer}:
            warnings.warn(f"the model has no initializer {', '.join(sorted(unknown))}", stacklevel=1)
        return found

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Fix every dimension of this name."""
        self._by_name[name] = _dimension(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        """Fix every dimension that the model marks so, as with "DATA_BATCH"."""
        self._by_denotation[str(denotation).lower()] = _dimension(size)

    def fix_dimensions(self, graph: onnx.GraphProto) -> None:
        """Write the overrides into the types of a graph's inputs and outputs."""
        for port in (*graph.input, *graph.output):
            for dim in port.type.tensor_type.shape.dim:
                sizes = {self._by_name.get(dim.dim_param), self._by_denotation.get(dim.denotation.lower())}
                if found := {size for size in sizes if size is not None}:
                    if len(found := found | ({dim.dim_value} if dim.dim_value > 0 else set())) > 1:
                        raise Error(f"a free_dimension override gives an axis of {port.name} the sizes {sorted(found)}")
                    dim.dim_value = found.pop()


def _dimension(size: object) -> int:
    if not isinstance(size, SupportsIndex) or not 0 <= size.__index__() < 2**63:
        raise Error(f"a free_dimension override must be a whole number from 0 up, not {size!r:.60}")
    return int(size)


def checked_options(given: object) -> SessionOptions:
    """A session's options as refcomp's, after a warning of those that it cannot honour."""
    if not hasattr(given, "intra_op_num_threads"):
        raise Error(f"sess_options must be a SessionOptions, not {type(given).__name__}")
    if isinstance(given, SessionOptions):
        options = given
    else:  # onnxruntime's own
        fields = [name for name, value in vars(SessionOptions).items() if name[0] != "_" and not callable(value)]
        options = SessionOptions(**{name: getattr(given, name) for name in fields if hasattr(given, name)})
        for key in _HONOURED_ENTRIES:
            with suppress(AttributeError, RuntimeError):  # onnxruntime's way to say that there is none
                options.add_session_config_entry(key, methodcaller("get_session_config_entry", key)(given))
        unseen = "free_dimension overrides, initializers or other config entries"
        warnings.warn(f"onnxruntime's SessionOptions do not show their {unseen}; use refcomp.onnx's", stacklevel=4)
    for name in ("optimized_model_filepath", "profile_file_prefix"):
        if not isinstance(path := getattr(options, name), str | os.PathLike):
            raise Error(f"{name} must be a path, not {type(path).__name__}")
    _warn_of(options._unknown(_HONOURED_ENTRIES))
    return options


def against_rewrites(options: SessionOptions, disabled_optimizers: object) -> str | None:
    """The option, if any, that forbids some rewrite that rounds. refcomp's are not onnxruntime's, so all must go."""
    level = options.graph_optimization_level
    if not hasattr(level, "__index__") or int(level) not in _LEVELS.values():
        raise Error(f"graph_optimization_level must be a GraphOptimizationLevel, not {level!r:.60}")
    if not isinstance(disabled_optimizers, list | tuple | set | frozenset | None):
        raise Error(f"disabled_optimizers must be a list of names, not {type(disabled_optimizers).__name__}")
    if int(level) < _LEVELS["ENABLE_EXTENDED"]:
        return "graph_optimization_level"
    if options.entries.get(_NO_QDQ) == "1":
        return _NO_QDQ
    names = [*map(str, disabled_optimizers or ()), *re.findall(r"\w+", options.entries.get(_DISABLED, ""))]
    return None if all(map(_EXACT_OPTIMIZERS.fullmatch, names)) else "disabled_optimizers"


def check_run_options(options: object) -> None:
    """Warn of what a call cannot honour."""
    if not hasattr(options, "terminate"):
        raise Error(f"run_options must be a RunOptions, not {type(options).__name__}")
    partial = ["only_execute_path_to_fetches"] * bool(getattr(options, "only_execute_path_to_fetches", False))
    _warn_of(partial + (options._unknown([NO_WAIT]) if isinstance(options, RunOptions) else []))


def target_with(target: str, options: Mapping[str, object]) -> str:
    """A provider's target, given its options."""
    rest = {str(key): str(value) for key, value in options.items()}
    if rest.pop("device_id", "0") != "0":
        raise TargetError("device_id must be 0; choose the card with CUDA_VISIBLE_DEVICES")
    if rest.pop("user_compute_stream", "0") != "0":
        raise TargetError("refcomp does not support user_compute_stream; make it torch's or CuPy's current stream")
    tf32 = target == "cuda" and rest.pop("use_tf32", "0").lower() in ("1", "true")
    _warn_of(key for key in rest if not _TUNING_PROVIDER_OPTIONS.fullmatch(key))
    return f"{target} -tf32" if tf32 else target
