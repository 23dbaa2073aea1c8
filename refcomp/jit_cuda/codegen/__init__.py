"""From a lowered func to CUDA C, and from that to a cubin."""
