"""Runs Python on a terminal of its own, as a person would, and presses Ctrl-C."""

import os
import pty
import select
import signal
import subprocess
import sys
from contextlib import suppress

import psutil

PATIENCE = 120


def interrupted(arguments, when, folder):
    """Press Ctrl-C once the terminal shows `when`. The status, all that was shown, and the processes it had started."""
    screen, terminal = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "160", "REFCOMP_CACHE_DIR": str(folder / "cache")}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, env=environment, process_group=0, **streams)
    os.close(terminal)
    shown, children = b"", None
    try:
        with suppress(OSError):  # how Linux says that the last process has left the terminal
            while select.select([screen], [], [], PATIENCE)[0] and (more := os.read(screen, 4096)):
                shown += more
                if children is None and when.encode() in shown:
                    children = psutil.Process(process.pid).children(recursive=True)
                    os.killpg(process.pid, signal.SIGINT)
        assert children is not None, shown.decode()
        return process.wait(PATIENCE), shown.decode(), children
    finally:
        process.kill()
        os.close(screen)


def assert_stops_cleanly(arguments, when, folder):
    """The command shows `when`, and Ctrl-C then erases that line and leaves nothing. Returns what it had started."""
    before = set(folder.iterdir())
    status, shown, children = interrupted(["-m", "refcomp", *map(str, arguments)], when, folder)
    assert status == 130 and shown.endswith("\x1b[2KInterrupted.\r\n") and "Traceback" not in shown, shown
    assert shown.rfind("\x1b[?25h") > shown.rfind("\x1b[?25l"), "the cursor is still hidden"
    for child in psutil.wait_procs(children, timeout=0)[1]:
        with suppress(psutil.NoSuchProcess):
            assert any(child.status() == psutil.STATUS_ZOMBIE or psutil.wait_procs([child], 0.1)[0] for _ in range(100))
    assert {path.name for path in set(folder.iterdir()) - before} <= {"cache", "records"}
    return children
