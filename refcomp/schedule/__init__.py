"""Schedules: primitives, traces and lowering passes."""
