import errno
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from regblock.errors import ToolchainError
from regblock.toolchain import cache, upkeep
from tests.support.commands import regblock_command
from tests.support.graphs import assert_close, noise
from tests.support.models import model


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("REGBLOCK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_SPARE", [])
    return tmp_path / "cache"


def put(name, content=b"content"):
    return cache.entry("things", name, lambda file: file.write_bytes(content))


def test_concurrent_writers_then_damage_to_every_entry(root, tmp_path):
    (tmp_path / "m.onnx").write_bytes(model("(float[n,9] x) => (float[n,40] y) { y = MatMul(x, w) }", w=noise(9, 40)))
    np.savez(tmp_path / "x.npz", x=noise(3, 9))

    def run(name):
        arguments = ("--input", tmp_path / "x.npz", "--output", tmp_path / name, "--target", "scalar")
        regblock_command("run", tmp_path / "m.onnx", *arguments)
        assert_close(np.load(tmp_path / name)["y"], noise(3, 9) @ noise(9, 40))

    with ThreadPoolExecutor() as pool:
        list(pool.map(run, ["a.npz", "b.npz"]))
    assert root.stat().st_mode & 0o077 == 0
    for number, entry in enumerate(upkeep.entries(root)):
        content = entry.file.read_bytes()
        entry.file.write_bytes(content[: len(content) // 2] + b"7" * (len(content) - len(content) // 2) * (number % 2))
    run("c.npz")


def test_a_killed_writer_leaves_no_entry_and_its_remains_are_removed(root):
    program = """import os, signal
from regblock.toolchain import cache
cache.entry("things", "a", lambda file: (file.write_bytes(b"half"), os.kill(os.getpid(), signal.SIGKILL)))"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert cache.find("things", "a") is None
    (remains,) = (root / "things").iterdir()
    os.utime(remains, (0, 0))
    upkeep.trim(root, 10**9)
    assert not remains.exists()


def test_the_entries_used_longest_ago_go_first(root, monkeypatch):
    for age, name in enumerate("abc"):
        os.utime(f"{put(name, bytes(5 * 10**6))}{upkeep.SEAL}", (age, age))
    assert cache.find("things", "a")
    monkeypatch.setenv("REGBLOCK_CACHE_MEGABYTES", "16")
    put("d", bytes(5 * 10**6))
    assert [name for name in "abcd" if cache.find("things", name)] == ["a", "c", "d"]


def test_a_cache_that_cannot_be_written_still_serves(root):
    root.write_text("a file where the folder should be")
    with pytest.warns(UserWarning, match="set REGBLOCK_CACHE"):
        assert put("a") == cache.find("things", "a")


def test_a_full_disk(root):
    def fill(file, everywhere=False):
        file.write_bytes(b"part")
        if everywhere or file.is_relative_to(root):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.warns(UserWarning, match="No space left"):
        assert cache.entry("things", "a", fill).exists()
    with pytest.raises(ToolchainError, match="No space left"):
        cache.entry("things", "b", lambda file: fill(file, everywhere=True))
    assert not list((root / "things").iterdir())


def test_nothing_is_loaded_from_where_others_can_write(root):
    put("a").parent.chmod(0o777)
    with pytest.warns(UserWarning, match="other users"):
        assert not put("a").is_relative_to(root)


def test_clearing_leaves_a_users_own_files(root):
    (own := put("a").with_name("notes.txt")).write_text("mine")
    assert json.loads(regblock_command("cache", "--json").stdout)["entries"] == 1
    assert "0 entries" in regblock_command("cache", "clear").stdout
    assert list(own.parent.iterdir()) == [own]
