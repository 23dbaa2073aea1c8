"""The int8 twin of examples/stripes.onnxtxt. `python -m tests.stripes_model` writes examples/stripes.tflite."""

from pathlib import Path

import numpy as np

from tests.tflite_models import T, ints, write

FILE = Path(__file__).parents[1] / "examples/stripes.tflite"


def model():
    sobel = np.int8([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]])
    filters = T((4, 3, 3, 1), "int8", 1.0, data=np.stack([sobel, -sobel, sobel.T, -sobel.T]))
    weights = T((2, 4), "int8", 1.0, data=np.int8([[1, 1, 0, 0], [0, 0, 1, 1]]))
    image = T((1, 16, 16, 1), "int8", 1 / 255, -128, name="image")
    edges = T((1, 14, 14, 4), "int8", 4 / 255, -128, name="edges")
    strongest = T((1, 7, 7, 4), "int8", 4 / 255, -128, name="strongest")
    features = T((1, 4), "int8", 4 / 255, -128, name="features")
    scores = T((1, 2), "int8", 8 / 255, -128, name="scores")
    probabilities = T((1, 2), "int8", 1 / 256, -128, name="probabilities")
    bias = T((4,), "int32", 1 / 255, data=np.zeros(4, np.int32))
    relu = {"Padding": 1, "StrideH": 1, "StrideW": 1, "FusedActivationFunction": 1}
    halving = {"Padding": 1, "StrideH": 2, "StrideW": 2, "FilterHeight": 2, "FilterWidth": 2}
    return write(
        [
            ("CONV_2D", [image, filters, bias], [edges], "Conv2D", relu),
            ("MAX_POOL_2D", [edges], [strongest], "Pool2D", halving),
            ("MEAN", [strongest, ints([1, 2])], [features], "Reducer", {"KeepDims": False}),
            ("FULLY_CONNECTED", [features, weights, None], [scores], "FullyConnected", {}),
            ("SOFTMAX", [scores], [probabilities], "Softmax", {"Beta": 1.0}),
        ]
    )


if __name__ == "__main__":
    FILE.write_bytes(model())
