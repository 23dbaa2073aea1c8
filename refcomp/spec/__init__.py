"""What programs are: types, arithmetic, the loop IR and the graph IR, their validity and text, and instructions."""

# The printers know every kind of node, so the nodes cannot import them. They register with `node.text_of` instead.
import refcomp.spec.graph_text  # noqa: F401
