"""onnxruntime's and onnx.backend's names: `import refcomp.onnx as ort`. See docs/guides/onnx.md."""

from importlib.machinery import PathFinder

from refcomp.compat.onnxruntime import environment
from refcomp.compat.onnxruntime.backend import Backend
from refcomp.compat.onnxruntime.binding import IOBinding
from refcomp.compat.onnxruntime.environment import (
    OrtAllocatorType,
    OrtMemType,
    get_all_providers,
    get_available_providers,
    get_build_info,
    get_device,
    get_version_string,
    has_collective_ops,
    print_debug_info,
)
from refcomp.compat.onnxruntime.options import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    OrtExecutionProviderDevicePolicy,
    RunOptions,
    SessionOptions,
)
from refcomp.compat.onnxruntime.session import InferenceSession
from refcomp.compat.onnxruntime.values import OrtDevice, OrtValue, copy_tensors
from refcomp.frontend.ports import ModelMetadata
from refcomp.frontend.ports import Port as NodeArg
from refcomp.runtime.random_state import set_seed

__version__ = environment.VERSION
OrtArenaCfg = OrtMemoryInfo = environment.AllocatorSetting
set_default_logger_severity = set_default_logger_verbosity = set_default_logger_callback = environment.without_effect
create_and_register_allocator = create_and_register_allocator_v2 = environment.without_effect
disable_telemetry_events = enable_telemetry_events = environment.without_effect
set_global_thread_pool_sizes = preload_dlls = environment.without_effect

__all__ = ["Backend", "IOBinding", "InferenceSession", "ModelMetadata", "NodeArg", "OrtDevice", "OrtValue"]
__all__ += ["ExecutionMode", "ExecutionOrder", "GraphOptimizationLevel", "OrtExecutionProviderDevicePolicy"]
__all__ += ["RunOptions", "SessionOptions", "copy_tensors", "get_all_providers", "get_available_providers"]
__all__ += ["get_build_info", "get_device", "get_version_string", "has_collective_ops", "print_debug_info"]
__all__ += ["OrtAllocatorType", "OrtArenaCfg", "OrtMemType", "OrtMemoryInfo", "create_and_register_allocator"]
__all__ += ["create_and_register_allocator_v2", "disable_telemetry_events", "enable_telemetry_events", "preload_dlls"]
__all__ += ["set_default_logger_callback", "set_default_logger_severity", "set_default_logger_verbosity"]
__all__ += ["set_global_thread_pool_sizes", "set_seed"]

# With this module in onnxruntime's place, clients such as Optimum still import `onnxruntime.quantization` and
# `onnxruntime.transformers`. Those are plain Python that edits models, so an installed onnxruntime's are used.
__path__ += getattr(PathFinder.find_spec("onnxruntime"), "submodule_search_locations", None) or ()
