"""Kernels, each written once in the kernel language for every target."""
