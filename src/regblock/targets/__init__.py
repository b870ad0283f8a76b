"""One module per instruction set, and one record per CPU model.

Only `registry` and `records` are imported when a cached model is loaded, so they must not import the kernel language.
"""
