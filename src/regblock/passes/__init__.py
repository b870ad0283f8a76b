"""Graph-to-graph passes. None changes what a model computes, beyond rounding, unless its user asks."""
