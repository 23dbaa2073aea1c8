"""Calls compiled code: in this process with a pool of threads, or in an emulator."""
