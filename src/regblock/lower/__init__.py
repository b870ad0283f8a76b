"""From a graph to a plan of steps, and from a plan to the C of one entry point."""
