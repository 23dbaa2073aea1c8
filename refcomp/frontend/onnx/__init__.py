"""The ONNX reader."""

from __future__ import annotations

from typing import Any

from refcomp.frontend.onnx.model import Model
from refcomp.frontend.onnx.segments import whole_graph
from refcomp.spec.graph import Program


def read(source: Any) -> Program:
    """The graph of a model, or the model itself if its graph depends on the values or sizes of its inputs."""
    model = Model(source)
    graph = whole_graph(model.entry, model.example(2)) if model.plain else None
    if graph is None:
        return model
    return graph.but(model=model) if graph.sizes else graph
