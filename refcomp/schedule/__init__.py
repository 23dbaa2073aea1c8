"""Schedules: primitives, traces and lowering passes."""

from refcomp.schedule.schedule import Schedule

__all__ = ["Schedule"]
