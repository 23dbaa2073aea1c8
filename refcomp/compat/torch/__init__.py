"""The back end of `torch.compile`: `backend.py` traces, `partition.py` cuts, and `regions.py` builds and calls."""
