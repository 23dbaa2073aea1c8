"""One line on a terminal that says what long work is doing. It appears after a second, and goes when the work ends."""

from __future__ import annotations

import sys
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")
DELAY_SECONDS = 1.0


class _Line:
    """The names of some nested tasks, which a thread of its own draws."""

    def __init__(self) -> None:
        self.tasks: list[str] = []
        self._start, self._ended = time.monotonic(), threading.Event()
        self._painter = threading.Thread(target=self._paint, name="refcomp progress", daemon=True)

    def _paint(self) -> None:
        if self._ended.wait(DELAY_SECONDS):
            return
        from rich import console, live, text  # slow to import, and most work ends sooner

        terminal = console.Console(stderr=True, force_terminal=True)
        with live.Live(console=terminal, auto_refresh=False, transient=True, redirect_stdout=False) as display:
            terminal.show_cursor()  # or a process that is killed would leave the terminal without one
            while not self._ended.is_set():
                minutes, seconds = divmod(int(time.monotonic() - self._start), 60)
                words = " ".join(" > ".join(dict.fromkeys(self.tasks[:])).split())
                line = text.Text(f"{minutes}:{seconds:02} {words}", no_wrap=True, overflow="ellipsis")
                display.update(line, refresh=True)
                self._ended.wait(0.25)

    def show(self) -> None:
        if _SHOWN.setdefault("line", self) is self:
            self._painter.start()

    def erase(self) -> None:
        self._ended.set()
        if self._painter.is_alive():
            self._painter.join()
        if _SHOWN.get("line") is self:
            _SHOWN.pop("line", None)


_OWN: ContextVar[_Line | None] = ContextVar("progress", default=None)
_SHOWN: dict[str, _Line] = {}
"""The terminal has one last line, so while several threads work, only the first is shown."""


@contextmanager
def doing(task: str, shown: bool | None = None) -> Iterator[None]:
    """Around long work, or as its decorator. The outermost decides whether it is `shown`: by default, on a terminal."""
    outer = _OWN.get()
    token = _OWN.set(line := outer or _Line())
    depth = len(line.tasks)
    try:
        line.tasks.append(task)
        if not outer and (_on_terminal() if shown is None else shown):
            line.show()
        yield
    finally:
        _OWN.reset(token)
        del line.tasks[depth:]
        if not outer:
            line.erase()


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # a program may have closed it, or replaced it
        return False


def rename(task: str) -> None:
    """Say what the innermost task has come to."""
    if line := _OWN.get():
        line.tasks[-1] = task


def counted(task: str, items: Collection[T]) -> Iterator[T]:
    """The items, while the innermost task counts them."""
    for number, item in enumerate(items, 1):
        rename(f"{task} {number}/{len(items)}")
        yield item


def erase() -> None:
    """Give the terminal back, from any thread, before the process ends at once."""
    if line := _SHOWN.get("line"):
        line.erase()
