"""Lets a caller end a long call of compiled code."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar

CHECKPOINT: ContextVar[Callable[[], None]] = ContextVar("checkpoint", default=lambda: None)
"""Called whenever a running call is back in Python, which a loop is many times a second. It may raise to end it."""
