"""Long work shows progress on a terminal, Ctrl-C stops it cleanly, and a file is written whole or not at all."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import refcomp
from refcomp.support import progress
from refcomp.support.drafts import writing
from tests.terminal_support import assert_stops_cleanly

MATMUL = Path(__file__).parents[2] / "examples/matmul.tvmscript"
ENDLESS = """
@T.prim_func
def endless(X: T.Buffer((1,), "int32"), Y: T.Buffer((1,), "int32")):
    Y[0] = X[0]
    while Y[0] != 7:
        Y[0] = Y[0] * 6
"""


def test_a_native_call_that_never_ends(tmp_path):
    (tmp_path / "endless.tvmscript").write_text(ENDLESS)
    (tmp_path / "y.npy").write_text("an earlier result")
    assert_stops_cleanly(["run", "endless.tvmscript", "-o", "y.npy"], " running", tmp_path)
    assert (tmp_path / "y.npy").read_text() == "an earlier result"


def test_a_tuner_takes_its_workers_with_it(tmp_path):
    command = ["tune", MATMUL, "--work-dir", "records", "--workers", "1", "--strategy", "random"]
    assert len(assert_stops_cleanly(command, "tuning, trial", tmp_path)) == 1


def test_a_file_that_is_being_written(tmp_path):
    (tmp_path / "old").write_text("whole")
    code = """if True:
        import os, signal, time
        from refcomp.support.drafts import writing
        from refcomp.tools.cli.interrupts import ending_at_once
        with ending_at_once(), writing("old", "new") as streams:
            for stream in streams:
                stream.write(bytes(1 << 20))
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(60)
    """
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True).returncode == 130
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "whole"}


def test_files_appear_together_or_not_at_all(tmp_path):
    (old := tmp_path / "old").write_text("whole")
    with pytest.raises(refcomp.Error, match=r"cannot write .*absent"), writing(old, tmp_path / "absent/new"):
        pass
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"old": "whole"}


def test_a_link_a_mode_and_a_device_stay_what_they_are(tmp_path):
    (file := tmp_path / "file").touch(0o600)
    (link := tmp_path / "link").symlink_to(file)
    os.mkfifo(pipe := tmp_path / "pipe")
    with open(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with writing(link, pipe) as streams:
            for stream in streams:
                stream.write(b"new")
        assert reader.read() == file.read_bytes() == b"new"
    assert link.is_symlink() and pipe.is_fifo() and file.stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("shown", [None, False])
def test_a_pipe_gets_no_progress(shown, capsys, monkeypatch):
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    with progress.doing("work", shown):
        assert not progress._SHOWN
        refcomp.verify(*[refcomp.load(MATMUL)] * 2)
    assert capsys.readouterr() == ("", "")
