"""onnxruntime's and onnx.backend's names: `import refcomp.onnx as ort`. See docs/guides/onnx.md."""

from refcomp import __version__ as __version__
from refcomp.compat.onnxruntime.backend import Backend
from refcomp.compat.onnxruntime.options import ExecutionMode, GraphOptimizationLevel, RunOptions, SessionOptions
from refcomp.compat.onnxruntime.session import (
    InferenceSession,
    get_available_providers,
    get_device,
    set_default_logger_severity,
)

__all__ = ["Backend", "ExecutionMode", "GraphOptimizationLevel", "InferenceSession", "RunOptions", "SessionOptions"]
__all__ += ["get_available_providers", "get_device", "set_default_logger_severity"]
