"""onnxruntime's sessions and options, and onnx's `Backend`. `refcomp.onnx` has the public names."""
