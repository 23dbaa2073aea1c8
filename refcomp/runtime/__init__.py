"""What a call needs on any back end: its arguments, and the cache of compiled code."""
