"""The kernel cache."""

import errno
import grp
import os
import pwd
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from refcomp.runtime import kernel_cache
from tests.stress_support import in_child


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path))
    return tmp_path / "kernels"


def test_an_entry_is_made_once():
    assert kernel_cache.fetch("../key", lambda: b"first") == b"first"
    assert kernel_cache.fetch("../key", lambda: b"second") == b"first"
    assert kernel_cache.load("other") is None


def test_any_damage_is_a_miss_and_is_mended(folder):
    kernel_cache.save("key", b"payload")
    (path,) = folder.iterdir()
    good = path.read_bytes()
    for at in range(len(good)):
        for bad in (good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]):
            path.write_bytes(bad)
            assert kernel_cache.load("key") is None
    assert kernel_cache.fetch("key", lambda: b"payload") == kernel_cache.load("key") == b"payload"


def test_an_entry_serves_only_its_key_and_this_source(folder, monkeypatch):
    kernel_cache.save("a", b"for a")
    (first,) = folder.iterdir()
    kernel_cache.save("b", b"for b")
    (second,) = set(folder.iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    assert kernel_cache.load("b") is None
    monkeypatch.setattr(kernel_cache, "source_digest", lambda: b"edited")
    assert kernel_cache.load("a") is None


def test_an_unusable_directory_only_costs_time(folder):
    folder.write_text("a file is in the way")
    assert kernel_cache.fetch("key", lambda: b"made") == b"made"


ONLY_ROOT = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")
OPENINGS = [
    pytest.param(lambda path: path.chmod(path.stat().st_mode | 0o002), id="open to all"),
    pytest.param(lambda path: os.chown(path, 54321, -1), id="another's", marks=ONLY_ROOT),
    pytest.param(lambda path: (os.chown(path, -1, 54321), path.chmod(0o770)), id="a team's", marks=ONLY_ROOT),
]


@pytest.mark.parametrize("expose", OPENINGS)
def test_an_entry_that_another_user_could_write_is_made_again(folder, expose):
    kernel_cache.save("key", b"theirs")
    expose(next(folder.iterdir()))
    assert kernel_cache.fetch("key", lambda: b"ours") == kernel_cache.load("key") == b"ours"


@pytest.mark.parametrize("expose", OPENINGS)
@pytest.mark.parametrize("place", ["real/cache/kernels", "real/cache", "real", "links", "hop"])
def test_a_cache_that_another_user_could_change_is_neither_read_nor_written(tmp_path, monkeypatch, place, expose):
    for name in ("real/cache", "links", "hop"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "links/cache").symlink_to("../hop/cache"), (tmp_path / "hop/cache").symlink_to(tmp_path / "real/cache")
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path / "links/cache"))
    kernel_cache.save("key", b"theirs")
    assert kernel_cache.load("key") == b"theirs"
    expose(tmp_path / place)
    with pytest.warns(match=f"another user could change .*/{place};"):
        assert kernel_cache.fetch("key", lambda: b"ours") == kernel_cache.fetch("new", lambda: b"ours") == b"ours"
    assert [entry.read_bytes()[-6:] for entry in kernel_cache.directory().iterdir()] == [b"theirs"]


def test_a_sticky_folder_may_be_above_the_cache_but_not_be_it(folder):
    folder.parent.chmod(0o1777)
    assert kernel_cache.fetch("key", lambda: b"kept") == kernel_cache.load("key")
    folder.chmod(0o1777)
    with pytest.warns(match="another user could change"):
        assert kernel_cache.load("key") is None


@ONLY_ROOT
def test_another_users_link_in_a_sticky_folder_is_not_followed(folder):
    folder.parent.chmod(0o1777), (folder.parent / "real").mkdir(0o700), folder.symlink_to("real")
    kernel_cache.save("key", b"theirs")
    os.lchown(folder, 54321, -1)
    with pytest.warns(match="another user could change"):
        assert kernel_cache.load("key") is None


@ONLY_ROOT
@pytest.mark.parametrize(("members", "trusted"), [([], True), (["ada"], True), (["bob"], False)])
def test_a_group_may_write_above_the_cache_if_it_is_the_users_alone(folder, monkeypatch, members, trusted):
    monkeypatch.setattr(pwd, "getpwuid", lambda uid: pwd.struct_passwd(("ada", "", uid, 54321, "", "", "")))
    monkeypatch.setattr(grp, "getgrgid", lambda gid: grp.struct_group(("ada", "", gid, members)))
    folder.mkdir(0o700), os.chown(folder.parent, -1, 54321), folder.parent.chmod(0o775)
    assert (kernel_cache.distrust(folder) is None) == trusted


def test_a_link_or_a_pipe_is_no_entry(folder):
    kernel_cache.save("key", b"moved")
    (entry,) = folder.iterdir()
    entry.symlink_to(entry.rename(folder.parent / "elsewhere"))
    assert kernel_cache.load("key") is None
    entry.unlink(), os.mkfifo(entry, 0o600)
    assert kernel_cache.load("key") is None


def test_the_cache_is_made_private_whatever_the_umask(tmp_path, monkeypatch):
    monkeypatch.setenv("REFCOMP_CACHE_DIR", str(tmp_path / "new/cache"))
    before = os.umask(0)
    try:
        kernel_cache.save("key", b"kept")
    finally:
        os.umask(before)
    assert kernel_cache.load("key") == b"kept" and not any(path.stat().st_mode & 0o077 for path in tmp_path.rglob("*"))


def test_a_full_disk_leaves_nothing_behind(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert kernel_cache.fetch("key", lambda: b"made") == b"made"
    assert not list(folder.iterdir())


def test_a_reader_sees_a_whole_entry_while_others_write():
    def write_and_read(turn):
        kernel_cache.save("key", bytes([turn]) * 100_000)
        return kernel_cache.load("key")

    with ThreadPoolExecutor(4) as pool:
        assert all(data == data[:1] * 100_000 for data in pool.map(write_and_read, range(100)))


def test_the_entries_used_longest_ago_go_first(folder, monkeypatch):
    monkeypatch.setattr(kernel_cache, "CAPACITY", 2500)
    kernel_cache.save("used", bytes(1000))
    kernel_cache.save("unused", bytes(1000))
    (folder / "not ours").write_bytes(bytes(5000))
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    kernel_cache.load("used")
    kernel_cache.save("new", bytes(1000))
    assert [kernel_cache.load(key) is not None for key in ("used", "unused", "new")] == [True, False, True]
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
    kernel_cache.save("old", b"kept")
    os.chdir(kernel_cache.directory().parent)  # the folders above it may be closed to other users
    os.environ["REFCOMP_CACHE_DIR"] = "."
    for path in (".", *kernel_cache.directory().iterdir(), kernel_cache.directory()):
        os.chmod(path, 0o555)
    if os.getuid() == 0:  # root may write anywhere
        os.setuid(65534)
    assert kernel_cache.fetch("old", lambda: b"made") == b"kept"
    assert kernel_cache.fetch("new", lambda: b"made") == b"made" and kernel_cache.load("new") is None


def test_a_read_only_cache_is_still_read(folder):
    in_child(use_a_read_only_cache)
    for path in (folder.parent, folder):
        path.chmod(0o700)
