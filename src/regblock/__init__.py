"""A CPU inference compiler: ONNX models and matrix products, on generated register-blocked kernels."""

from regblock.diagnosis.probing import probe
from regblock.errors import (
    Error,
    InputError,
    ModelError,
    OutOfMemoryError,
    TargetError,
    ToolchainError,
    UnsupportedError,
)
from regblock.linalg import Packed, matmul, pack
from regblock.options import ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from regblock.providers import (
    disable_telemetry_events,
    get_all_providers,
    get_available_providers,
    get_device,
    set_default_logger_severity,
    set_default_logger_verbosity,
)
from regblock.runtime.native import set_num_threads
from regblock.session import InferenceSession, ModelMetadata, NodeArg
from regblock.values import IOBinding, OrtValue

__version__ = "0.1.0"
__all__ = [
    "Error",
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "InputError",
    "ModelError",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "OutOfMemoryError",
    "Packed",
    "RunOptions",
    "SessionOptions",
    "TargetError",
    "ToolchainError",
    "UnsupportedError",
    "disable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "matmul",
    "pack",
    "probe",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_num_threads",
]
