"""Threads, barriers and asynchronous instructions, on top of the vectorized engine."""
