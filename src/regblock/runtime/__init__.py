"""Loading and calling compiled code. Nothing here imports `onnx` or the compiler's packages."""
