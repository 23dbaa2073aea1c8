"""What refcomp keeps on disk between runs."""

from refcomp.store.cache import directory, fetch, load, save

__all__ = ["directory", "fetch", "load", "save"]
