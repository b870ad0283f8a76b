"""A CPU inference compiler: ONNX models and matrix products, on generated register-blocked kernels."""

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
from regblock.runtime.native import set_num_threads
from regblock.session import InferenceSession, NodeArg, SessionOptions

__version__ = "0.1.0"
__all__ = [
    "Error",
    "InferenceSession",
    "InputError",
    "ModelError",
    "NodeArg",
    "OutOfMemoryError",
    "Packed",
    "SessionOptions",
    "TargetError",
    "ToolchainError",
    "UnsupportedError",
    "matmul",
    "pack",
    "set_num_threads",
]
