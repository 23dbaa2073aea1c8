"""The fast engine: it runs the iterations of a loop side by side, as the lanes of NumPy arrays."""
