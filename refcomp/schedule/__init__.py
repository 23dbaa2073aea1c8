"""Schedules: the trusted primitives, their traces, and a library that is written with them."""

from refcomp.schedule.schedule import Schedule

__all__ = ["Schedule"]
