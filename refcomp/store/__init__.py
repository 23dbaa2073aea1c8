"""What refcomp keeps on disk between runs."""

from refcomp.store.cache import directory, distrust, fetch, load, save

__all__ = ["directory", "distrust", "fetch", "load", "save"]
