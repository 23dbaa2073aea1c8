"""Launches cubins through CuPy, on the caller's stream."""
