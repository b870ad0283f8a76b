"""Tile instructions for narrow types. Each instruction set lists its own, best first.

Every list holds an integer product that is exact for any operands, so no model can be left without one.
"""
