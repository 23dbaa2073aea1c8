"""Other libraries' interfaces over refcomp's own. Users import them as `refcomp.onnx`, `.tvm` and `.script`."""
