"""Where onnxruntime's clients import its exceptions from."""
