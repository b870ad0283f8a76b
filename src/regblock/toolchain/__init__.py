"""The compiler, the linker, the cache and the emulator. Nothing here imports the kernel language."""
