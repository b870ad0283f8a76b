"""Lets the code of several targets share a library. Equal C gives equal names, whatever it is compiled for."""

import re
from collections.abc import Sequence

_DECLARED = re.compile(r"^REGBLOCK_(?:KERNEL|EXPORT) [\w ]+ (\w+)[(\[]", re.MULTILINE)


def in_namespace(units: Sequence[str], namespace: str) -> list[str]:
    """The translation units, with `namespace` before each name that they define or take from one another."""

    def renamed(unit: str) -> str:
        names = dict.fromkeys(_DECLARED.findall(unit) if namespace else ())
        return "".join(f"#define {name} {namespace}{name}\n" for name in names) + unit

    return list(map(renamed, units))
