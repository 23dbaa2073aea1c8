"""The tensor-core arithmetic against bits recorded on an H100."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from refcomp import Error
from refcomp.interp.tensor_core import mma

RECORDED = np.load(Path(__file__).parents[2] / "conformance/cases/h100_mma_vectors.npz")
TYPES = {
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "i8": np.int8,
    "i32": np.int32,
}


@pytest.mark.parametrize(
    ("kind", "instruction", "result"),
    [(kind, "wmma", "D") for kind in ("f16_f32", "f16_f16", "bf16_f32", "tf32_f32", "i8_i32")]
    + [("tf32_f32", "mma.sync", "D_k8")],
)
def test_tiles(kind, instruction, result):
    inputs, total = (TYPES[name] for name in kind.split("_"))
    a, b, c = (
        RECORDED[f"{kind}_{name}"].view(dtype) for name, dtype in zip("ABC", (inputs, inputs, total), strict=True)
    )
    want = RECORDED[f"{kind}_{result}"]
    np.testing.assert_array_equal(mma(a, b, c, instruction=instruction).view(want.dtype), want)
    np.testing.assert_array_equal(mma(a[5], b[5], c[5], "sm_90a", instruction).view(want.dtype), want[5])


@pytest.mark.parametrize(
    ("inputs", "total", "result"), [("f16", "f16", "D_f16"), ("f16", "f32", "D_f32"), ("i8", "i32", "D")]
)
def test_long_sums(inputs, total, result):
    a, b = (RECORDED[f"mm128_{inputs}_{name}"].view(TYPES[inputs]) for name in "AB")
    want = RECORDED[f"mm128_{inputs}_{result}"]
    np.testing.assert_array_equal(mma(a, b, np.zeros((128, 128), TYPES[total])).view(want.dtype), want)
    np.testing.assert_array_equal(
        mma(a.reshape(8, 16, 128), b, TYPES[total](0)).view(want.dtype).reshape(128, 128), want
    )


def test_older_cards_keep_one_bit_fewer():
    a = np.array([[1] + [2**-12] * 4], np.float16)
    b = np.array([[1] + [2**-13] * 4], np.float16).T
    c = np.zeros((1, 1), np.float32)
    assert (mma(a, b, c, "sm_90").item(), mma(a, b, c, "sm_80").item()) == (1 + 2**-23, 1)


def test_bad_arguments():
    tile = np.zeros((16, 16), np.float16)
    for args, message in [
        ((tile, tile[:8], tile), "needs shapes"),
        (([[1], [1, 2]], tile, tile), "rectangular"),
        ((tile, tile, tile.astype(np.float64)), "cannot multiply float16 by float16 into float64"),
        ((tile, tile, tile, "sm_70"), "no tensor-core rule"),
        ((tile, tile, tile, "sm_90", "dot"), "unknown tensor-core instruction"),
    ]:
        with pytest.raises(Error, match=message):
            mma(*args)
