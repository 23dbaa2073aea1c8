"""The kernel cache."""

import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from refcomp import store
from refcomp.store import cache
from tests.stress_support import in_child


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def test_an_entry_is_made_once():
    assert store.fetch("../key", lambda: b"first") == b"first"
    assert store.fetch("../key", lambda: b"second") == b"first"
    assert store.load("other") is None


def test_any_damage_is_a_miss_and_is_mended(folder):
    store.save("key", b"payload")
    (path,) = folder.iterdir()
    good = path.read_bytes()
    for at in range(len(good)):
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
            path.write_bytes(bad)
            assert store.load("key") is None
    assert store.fetch("key", lambda: b"payload") == store.load("key") == b"payload"


def test_an_entry_serves_only_its_key_and_this_source(folder, monkeypatch):
    store.save("a", b"for a")
    (first,) = folder.iterdir()
    store.save("b", b"for b")
    (second,) = set(folder.iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    assert store.load("b") is None
    monkeypatch.setattr(cache, "_source_digest", lambda: b"edited")
    assert store.load("a") is None


def test_an_unusable_directory_only_costs_time(folder):
    folder.write_text("a file is in the way")
    assert store.fetch("key", lambda: b"made") == b"made"


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert store.fetch("key", lambda: b"made") == b"made"
    assert not list(folder.iterdir())


def test_a_reader_sees_a_whole_entry_while_others_write():
    def write_and_read(turn):
        store.save("key", bytes([turn]) * 100_000)
        return store.load("key")

    with ThreadPoolExecutor(4) as pool:
        assert all(data == data[:1] * 100_000 for data in pool.map(write_and_read, range(100)))


def test_the_entries_used_longest_ago_go_first(folder, monkeypatch):
    monkeypatch.setattr(cache, "CAPACITY", 2500)
    store.save("used", bytes(1000))
    store.save("unused", bytes(1000))
    (folder / "not ours").write_bytes(bytes(5000))
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    store.load("used")
    store.save("new", bytes(1000))
    assert [store.load(key) is not None for key in ("used", "unused", "new")] == [True, False, True]
    assert (folder / "not ours").exists()


@pytest.mark.parametrize("target", ["cpu", "cuda"])
def test_a_second_process_neither_schedules_nor_compiles(folder, target):
    script = f"""
import sys, refcomp
from refcomp import te
a = te.placeholder((te.var("n", bound=99), 33), name="A")
b = te.compute(a.shape, lambda i, j: te.exp(a[i, j]), name="B")
kernel = refcomp.build(te.create_prim_func([a, b]), {target!r})
print(kernel.program, kernel.report, kernel.source)
print("refcomp.analysis" in sys.modules)
"""

    def run(seed):
        environment = os.environ | {"PYTHONHASHSEED": seed}
        result = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True, env=environment)
        return *result.stdout.rsplit(maxsplit=1), {(path.name, path.stat().st_ino) for path in folder.iterdir()}

    (cold, _, before), (warm, analysed, after) = run("1"), run("2")
    assert (warm, after) == (cold, before)
    assert analysed == b"False"


def use_a_read_only_cache():
    store.save("old", b"kept")
    os.chdir(store.directory().parent)  # the folders above it may be closed to other users
    os.environ["REFCOMP_CACHE_DIR"] = "."
    for path in (".", *store.directory().iterdir(), store.directory()):
        os.chmod(path, 0o555)
    if os.getuid() == 0:  # root may write anywhere
        os.setuid(65534)
    assert store.fetch("old", lambda: b"made") == b"kept"
    assert store.fetch("new", lambda: b"made") == b"made" and store.load("new") is None


def test_a_read_only_cache_is_still_read(folder):
    in_child(use_a_read_only_cache)
    for path in (folder.parent, folder):
        path.chmod(0o700)
