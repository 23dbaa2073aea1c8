"""What a small call on torch tensors costs the host, beside torch's own operators. It needs a GPU.

Usage: python benchmarks/cuda_calls.py
"""

from __future__ import annotations

import timeit
from functools import partial

import torch

import refcomp
from refcomp import Graph, te

CALLS = 1000


def main() -> None:
    x, y, z = (te.placeholder((1024,), name=name) for name in "xyz")
    print(f"{torch.cuda.get_device_name():<24}   us  torch's")
    for graph, peer in ((Graph.of(x, -x), torch.neg), (Graph.of([x, y, z], x + y * z), torch.addcmul)):
        kernel, tensors = refcomp.build(graph, "cuda"), [torch.randn(1024, device="cuda") for _ in graph.inputs]
        runs = [partial(function, *tensors) for function in (kernel, peer)]
        ours, theirs = map(
            min, zip(*([timeit.timeit(run, number=CALLS) for run in runs] for _ in range(9)), strict=True)
        )
        torch.testing.assert_close(*(run() for run in runs))
        print(f"{f'inputs: {len(tensors)}':>24} {ours / CALLS * 1e6:4.1f} {theirs / CALLS * 1e6:8.1f}")


if __name__ == "__main__":
    main()
