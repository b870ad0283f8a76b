"""ONNX's operators, by family. Every module here is loaded, and registers what it defines."""
