"""The CUDA back end: default rules, GPU lowering, an emitter to CUDA C, NVRTC, and launches through CuPy."""
