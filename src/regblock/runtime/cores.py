"""The cores that this process may use, and their caches."""

import math
import os
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

_CPUS = Path("/sys/devices/system/cpu")
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")


def _text(path: Path) -> str | None:
    with suppress(OSError):
        return path.read_text().strip()
    return None


def _cores() -> list[list[int]]:
    """The CPUs of the affinity mask, grouped by physical core."""
    cores: dict[object, list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        cores.setdefault(_text(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu, []).append(cpu)
    return list(cores.values())


def usable_cores() -> int:
    """The physical cores in the affinity mask, but no more than a container's CPU quota pays for."""
    return min([len(_cores()), *_quotas()])


def placement() -> list[int]:
    """The CPUs in the order that threads should take them: one of every core before a second of any."""
    return [cpu for turn in zip_longest(*_cores()) for cpu in turn if cpu is not None]


def _quotas() -> list[int]:
    """The quota of each control group, version 1 or 2, that the process is in or under."""
    quotas = []
    for line in (_text(_OWN_GROUPS) or "").splitlines():
        _, controllers, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for group in (_CGROUPS / controllers / each for each in (own, *own.parents)):
            older = f"{_text(group / 'cpu.cfs_quota_us')} {_text(group / 'cpu.cfs_period_us')}"
            quota, period = (_text(group / "cpu.max") or older).split()
            if quota.isdigit() and period.isdigit():
                quotas.append(math.ceil(int(quota) / int(period)))
    return quotas


def cache_sizes() -> tuple[int, int] | None:
    """Bytes of level 1 and level 2 data cache for each core, if the kernel says."""
    cpu = _CPUS / f"cpu{min(os.sched_getaffinity(0))}"

    def sharers(mask: Path) -> int:
        return int((_text(mask) or "1").replace(",", ""), 16).bit_count()

    sizes = {}
    for index in cpu.glob("cache/index*"):
        size = _text(index / "size") or ""
        if _text(index / "type") != "Instruction" and size.endswith("K"):
            cores = max(sharers(index / "shared_cpu_map") // sharers(cpu / "topology/thread_siblings"), 1)
            sizes[_text(index / "level")] = int(size[:-1]) * 1024 // cores
    return (sizes["1"], sizes["2"]) if sizes.get("1") and sizes.get("2") else None
