import os

import pytest

from regblock.runtime import cores


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Eight CPUs on four cores, of which the process may use all but the last. Gives a function that writes a file."""

    def write(name, text):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")

    for name, place in (("_CPUS", "cpus"), ("_CGROUPS", "groups"), ("_OWN_GROUPS", "own")):
        monkeypatch.setattr(cores, name, tmp_path / place)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(7)))
    for cpu in range(8):
        write(f"cpus/cpu{cpu}/topology/thread_siblings_list", f"{cpu // 2 * 2}-{cpu // 2 * 2 + 1}")
    return write


def test_physical_cores_come_first(machine, monkeypatch):
    assert (cores.usable_cores(), cores.placement()) == (4, [0, 2, 4, 6, 1, 3, 5])
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: {2, 3})
    assert cores.usable_cores() == 1


def test_a_version_2_quota_of_an_enclosing_group(machine):
    machine("own", "0::/pod/container")
    machine("groups/pod/container/cpu.max", "max 100000")
    machine("groups/pod/cpu.max", "150000 100000")
    assert cores.usable_cores() == 2


def test_a_version_1_quota_seen_from_inside_a_container(machine):
    machine("own", "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc")
    machine("groups/cpu,cpuacct/cpu.cfs_period_us", 100000)
    for quota, expected in ((-1, 4), (50000, 1), (300000, 3)):
        machine("groups/cpu,cpuacct/cpu.cfs_quota_us", quota)
        assert cores.usable_cores() == expected
