"""The graph: primitives, named composites, and rewriting. It knows nothing of kernels or machines."""
