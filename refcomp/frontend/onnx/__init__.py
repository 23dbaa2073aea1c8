"""The ONNX reader."""

from __future__ import annotations

from refcomp.frontend.onnx.model import Model
from refcomp.spec.graph import Graph, Program


def read(source: object) -> Program:
    """The graph of a model, or the model itself if its graph depends on the values or sizes of its inputs.

    One that draws random numbers stays a model too, since its graph has an input that no caller gives.
    """
    model = Model(source)
    whole = model.entry.whole(model.example()) if model.plain and not model.random_state else None
    if whole is None or not isinstance(graph := whole.program, Graph):
        return model
    return graph.but(model=model) if graph.sizes or whole.speculates else graph
