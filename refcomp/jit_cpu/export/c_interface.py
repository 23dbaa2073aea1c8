"""The C side of an export: its header, and an example program that calls it."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path
from string import Template
from typing import NamedTuple

from refcomp.spec.dtypes import BOOL, F32, F64, DType
from refcomp.spec.identifiers import fresh


class Array(NamedTuple):
    """An argument of the exported function."""

    name: str
    dtype: DType
    shape: Sequence[int]
    output: bool
    quantization: tuple[float, int] | None = None
    """The scale and zero point that the model gives its integers."""

    @property
    def c_type(self) -> str:
        """A 16-bit float is held as its bits."""
        integer = f"{'int' if self.dtype.is_int and self.dtype.is_signed else 'uint'}{self.dtype.bits}_t"
        return {BOOL: "bool", F32: "float", F64: "double"}.get(self.dtype, integer)


def c_name(text: str) -> str:
    """The nearest lower-case C identifier, but for a leading digit."""
    return re.sub(r"[^a-z0-9]+", "_", text.lower())[:48].strip("_")


def _filled(template: str, **fields: object) -> bytes:
    return Template(Path(__file__).with_name(template).read_text("utf-8")).substitute(fields).encode()


def c_files(name: str, target: str, arrays: Sequence[Array], arena: int) -> dict[str, bytes]:
    """The header and `main.c`, by their names."""
    labels, counts, scales, params, statics, reads, writes = (list[str]() for _ in range(7))
    for at, x in enumerate(arrays, 1):
        labels.append(label := fresh(c_name(f"{'out' if x.output else 'in'}_{x.name}"), [*labels, f"{name}_run"]))
        macro, size = f"{name}_{label}".upper(), math.prod(x.shape)
        counts.append(f"#define {macro}_COUNT {size} /* {x.dtype}{list(x.shape)} */")
        if x.quantization:
            scale, zero = x.quantization
            scales.append(f"\n/* An element q of {label} stands for SCALE * (q - ZERO_POINT). */")
            scales.append(f"#define {macro}_SCALE {scale:#.9g}f\n#define {macro}_ZERO_POINT ({zero})")
        params.append(f"{'const ' * (not x.output)}{x.c_type} *{label}")
        statics.append(f"static {x.c_type} {label}[{f'{macro}_COUNT' if size else 1}];")  # C has no empty array
        if x.output:
            writes.append(f'    printf("{label}:");')
            writes.append(f'    for (int i = 0; i < {macro}_COUNT && i < 16; i++) printf(" %g", (double){label}[i]);')
            writes.append('    printf("\\n");')
        transfer = f"transfer(argv[{at}], {label}, {macro}_COUNT * sizeof *{label}, {int(x.output)})"
        (writes if x.output else reads).append(f"    if (argc > {at} && {transfer}) return 2;")
    parts = {"counts": counts + scales, "arrays": statics, "reads": reads, "writes": writes}
    fields = {key: "\n".join(lines) for key, lines in parts.items()} | {"name": name, "upper": name.upper()}
    usage = " ".join(f"[{label}.bin]" for label in labels)
    return {
        f"{name}.h": _filled("model.h.in", target=target, arena=arena, params=", ".join(params) or "void", **fields),
        "main.c": _filled("main.c.in", usage=usage, arguments=", ".join(labels), **fields),
    }
