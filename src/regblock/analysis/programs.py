"""Finds the programs that analysis can use but regblock does not ship: disassemblers and llvm-mca."""

import os
import shutil
from pathlib import Path


def llvm_program(name: str) -> str | None:
    """The newest on PATH. Distributions add LLVM's version to the name."""
    found = (path for folder in os.get_exec_path() for path in Path(folder).glob(f"{name}-[0-9]*"))
    versions = {int(version): str(path) for path in found if (version := path.name.rpartition("-")[2]).isdigit()}
    return versions[max(versions)] if versions else shutil.which(name)
