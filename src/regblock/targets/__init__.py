"""One module per instruction set, and one record per CPU model.

Only `registry` is imported when a cached model is loaded, so it must not import the kernel language.
"""
