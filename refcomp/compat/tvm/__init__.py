"""TVM's names over refcomp's own. `refcomp.tvm` publishes them, and docs/guides/tvm.md lists them."""
