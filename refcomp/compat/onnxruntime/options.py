"""onnxruntime's options. Each is honoured, refused, or named in a warning, unless it only tunes onnxruntime itself."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from enum import IntEnum
from operator import methodcaller
from types import MappingProxyType
from typing import NoReturn, SupportsIndex

import onnx

from refcomp.support.errors import Error, TargetError

_LEVELS = {"DISABLE_ALL": 0, "ENABLE_BASIC": 1, "ENABLE_EXTENDED": 2, "ENABLE_LAYOUT": 3, "ENABLE_ALL": 99}
GraphOptimizationLevel = IntEnum("GraphOptimizationLevel", {f"ORT_{name}": n for name, n in _LEVELS.items()})  # type: ignore[misc]
ExecutionMode = IntEnum("ExecutionMode", {"ORT_SEQUENTIAL": 0, "ORT_PARALLEL": 1})

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
NO_CPU = "session.disable_cpu_ep_fallback"
_NO_QDQ, _DISABLED = "session.disable_quant_qdq", "optimization.disable_specified_optimizers"
_HONOURED_ENTRIES = (DATA_FOLDER, NO_CPU, _NO_QDQ, _DISABLED)

# These steer onnxruntime's own threads, allocators and choice of kernels. No result or file depends on them.
_TUNING_ENTRIES = re.compile(
    r"session\.(\w+_op\.allow_spinning|force_spinning_stop|dynamic_block_base|disable_prepacking|use_env_allocators"
    r"|use_device_allocator_for_initializers)|memory\.enable_memory_arena_shrinkage|gpu_graph_id"
    r"|disable_synchronize_execution_providers"
)
_TUNING_PROVIDER_OPTIONS = re.compile(
    r"use_arena|arena_extend_strategy|cudnn_conv\w+|do_copy_in_default_stream|prefer_nhwc|tunable_op_\w+"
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

    intra_op_num_threads = inter_op_num_threads = execution_order = 0
    graph_optimization_level, execution_mode = GraphOptimizationLevel(99), ExecutionMode(0)
    enable_cpu_mem_arena = enable_mem_pattern = enable_mem_reuse = use_per_session_threads = True
    enable_profiling = use_deterministic_compute = False
    optimized_model_filepath, profile_file_prefix = "", "onnxruntime_profile_"

    add_session_config_entry, get_session_config_entry = _Options._add_entry, _Options._get_entry
    add_initializer = _refusal("add_initializer", "put the tensor in the model")
    add_external_initializers = _refusal("add_external_initializers", "put the tensors in the model")
    add_external_initializers_from_files_in_memory = _refusal("external files in memory", "give the model's path")
    register_custom_ops_library = _refusal("register_custom_ops_library", "define the operators as ONNX functions")
    add_provider = _refusal("add_provider", "give InferenceSession its providers")

    def __init__(self, **fields: object) -> None:
        super().__init__(**fields)
        self._by_name: dict[str, int] = {}
        self._by_denotation: dict[str, int] = {}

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
    writing = [name for name in ("enable_profiling", "optimized_model_filepath") if getattr(options, name)]
    _warn_of(writing + options._unknown(_HONOURED_ENTRIES))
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
    _warn_of(partial + (options._unknown() if isinstance(options, RunOptions) else []))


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
