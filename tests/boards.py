"""Exported code under QEMU, which faults where a real Cortex-M does. It needs arm-none-eabi-gcc and qemu-system-arm."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import refcomp
from tests.export_support import assert_same_bytes, export, link, quantized_model

EXAMPLES = Path(__file__).parents[1] / "examples"
BOARDS = {"cortex-m7": "mps2-an500", "cortex-m4": "mps2-an386"}


PAINTED_STACK = """
#include <stdio.h>
#include "net.h"
static int8_t x[NET_IN_X_COUNT], y[NET_OUT_Y_COUNT], features[NET_OUT_FEATURES_COUNT];
int main(void) {
    volatile char *top;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    int depth = 8192;
    for (int i = 1; i <= depth; i++) top[-i] = 90;
    net_run(x, y, features);
    while (top[-depth] == 90) depth--;
    printf("%d", depth);
}
"""


def command(target, folder):
    """Link what is in a folder, and return how to run it."""
    flags = [f"-mcpu={target}", "-mfloat-abi=hard", "--specs=rdimon.specs", "-Wl,--section-start=.vectors=0"]
    link(folder, "arm-none-eabi-gcc", *flags, str(EXAMPLES / "mps2" / "board.c"))
    return ["qemu-system-arm", "-M", BOARDS[target], "-display", "none", "-semihosting", "-kernel", "main"]


def run_on_board(path, arrays, target, folder, capsys):
    export(path, folder, capsys, "--target", target)
    qemu = command(target, folder)
    assert_same_bytes(folder, lambda files: [*qemu, "-append", " ".join(files)], refcomp.load(path), target, arrays)


@pytest.mark.parametrize("target", BOARDS)
def test_a_quantized_model(target, tmp_path, capsys):
    path, image = quantized_model(tmp_path)
    run_on_board(path, [image], target, tmp_path, capsys)


@pytest.mark.parametrize(("channels", "outputs"), [(1, 12), (5, 7), (24, 33)])
def test_a_convolution_by_smlad(channels, outputs, tmp_path, capsys):
    shapes = (1, 5, 7, channels), (3, 3, channels, outputs)
    (path := tmp_path / "net.relay").write_text(f"""#[version = "0.0.5"]
        def @main(%x: Tensor[{shapes[0]}, int8], %w: Tensor[{shapes[1]}, int8]) {{
          nn.conv2d(%x, %w, padding=[1, 1, 1, 1], data_layout="NHWC", kernel_layout="HWIO", out_dtype="int32")
        }}""")
    assert "smlad" in refcomp.build(refcomp.load(path), "cortex-m7").report
    arrays = [np.random.default_rng(0).integers(-128, 128, shape, np.int8) for shape in shapes]
    run_on_board(path, arrays, "cortex-m7", tmp_path, capsys)


@pytest.mark.parametrize("target", BOARDS)
def test_a_float_model(target, tmp_path, capsys):
    image = np.random.default_rng(0).random((1, 1, 16, 16), np.float32)
    run_on_board(EXAMPLES / "stripes.onnxtxt", [image], target, tmp_path, capsys)


def test_the_stack_is_no_deeper_than_reported(tmp_path, capsys):
    reported = export(quantized_model(tmp_path)[0], tmp_path, capsys, "--target", "cortex-m7")["ram"]["stack"]
    (tmp_path / "main.c").write_text(PAINTED_STACK)
    output = subprocess.check_output(command("cortex-m7", tmp_path), cwd=tmp_path, timeout=120)
    assert reported / 2 < int(output) <= reported
