"""Kernels as real models have them, with thresholds, rounding constants and guards: small, large and of any size."""

import textwrap

KERNELS = []
"""Each makes the text of a func from a random generator."""


def kernel(make):
    KERNELS.append(make)
    return make


def _text(params, body, **extents):
    """A func from parameters such as "A: float32[M, N]". Capitals in `extents` stand for numbers or sizes."""
    signature = []
    for param in params.split("; "):
        name, dtype, shape = param.replace(": ", "[").rstrip("]").split("[")
        axes = [extents.get(axis, axis) for axis in shape.split(", ")]
        signature.append(f"{name}: T.Buffer({[int(x) if str(x).isdecimal() else x for x in axes]}, '{dtype}')")
    lines = textwrap.indent(textwrap.dedent(body).strip("\n").format(**extents), "    ")
    return f"@T.prim_func\ndef main({', '.join(signature)}):\n{lines}\n"


def _rows(rng):
    return rng.choice([1, 3, 8, 40, "n", "n"])


@kernel
def activation(rng):
    value = rng.choice(
        [
            "T.min(T.max(x, 0.0), 6.0)",
            "T.Select(x > 0.0, x, x * 0.01)",
            "x * T.min(T.max(x + 3.0, 0.0), 6.0) / 6.0",
            "T.Select(T.abs(x) <= 0.5, 0.0, x)",
            "T.Select(x * 0.25 > 20.0, x, T.log1p(T.exp(x * 0.25)) * 4.0)",
            "0.5 * x * (1.0 + T.tanh(0.79788456 * (x + 0.044715 * x * x * x)))",
            "T.Select(x == -9999.0, 0.0, x / 255.0)",
        ]
    )
    body = f"for i, j in T.grid({{M}}, {{N}}):\n    x = A[i, j]\n    B[i, j] = {value}"
    return _text("A: float32[M, N]; B: float32[M, N]", body, M=_rows(rng), N=rng.choice([1, 16, 50, "m"]))


@kernel
def quantize(rng):
    rounded = rng.choice(["T.floor(A[i] / 0.125 + 0.5)", "T.round(A[i] * 12.7)", "T.ceil(A[i] * 3.0 - 0.5)"])
    body = f'for i in range({{M}}):\n    B[i] = T.Cast("int8", T.min(T.max({rounded} + 3.0, -127.0), 127.0))'
    return _text("A: float32[M]; B: int8[M]", body, M=rng.choice([8, 64, 1000, "n"]))


@kernel
def requantize(rng):
    body = """
    S = T.alloc_buffer((1,), "int32")
    for i in range({M}):
        S[0] = 0
        for k in range({K}):
            S[0] = S[0] + (T.Cast("int32", A[i, k]) - 3) * T.Cast("int32", W[k])
        B[i] = T.Cast("int8", T.min(T.max((S[0] * 37 + 2048) >> 12, -100), 120))
    """
    return _text("A: int8[M, K]; W: int8[K]; B: int8[M]", body, M=_rows(rng), K=rng.choice([4, 32]))


@kernel
def argmax(rng):
    dtype = rng.choice(["float32", "int32"])
    body = f"""
    top = T.alloc_buffer((1,), "{dtype}")
    for i in range({{M}}):
        top[0] = A[i, 0]
        B[i] = 0
        for k in range({{K}}):
            if A[i, k] > top[0]:
                top[0] = A[i, k]
                B[i] = T.Cast("int32", k)
    """
    return _text(f"A: {dtype}[M, K]; B: int32[M]", body, M=rng.choice([1, 4]), K=rng.choice([5, 60, 300]))


@kernel
def causal_softmax(rng):
    body = """
    S = T.alloc_buffer((2,), "float32")
    for i in range({M}):
        S[0] = A[i, 0] * 0.125
        S[1] = 0.0
        for k in range({M}):
            S[0] = T.max(S[0], T.Select(k <= i, A[i, k] * 0.125, S[0]))
        for k in range({M}):
            B[i, k] = T.if_then_else(k <= i, T.exp(A[i, k] * 0.125 - S[0]), 0.0)
            S[1] = S[1] + B[i, k]
        for k in range({M}):
            B[i, k] = B[i, k] / S[1]
    """
    return _text("A: float32[M, M]; B: float32[M, M]", body, M=rng.choice([4, 12]))


@kernel
def layer_norm(rng):
    body = """
    S = T.alloc_buffer((2,), "float32")
    for i in range({M}):
        S[0] = 0.0
        S[1] = 0.0
        for k in range({K}):
            S[0] = S[0] + A[i, k] / {K}.0
        for k in range({K}):
            S[1] = S[1] + (A[i, k] - S[0]) * (A[i, k] - S[0])
        for k in range({K}):
            B[i, k] = (A[i, k] - S[0]) / T.sqrt(S[1] / {K}.0 + 1e-12) * G[k]
    """
    return _text("A: float32[M, K]; G: float32[K]; B: float32[M, K]", body, M=_rows(rng), K=rng.choice([6, 24]))


@kernel
def padded_pool(rng):
    body = """
    for i, j in T.grid({M}, {N}):
        B[i, j] = -1e30
        for r, s in T.grid(3, 3):
            if 1 <= i + r and i + r < {M} + 1 and 1 <= j + s and j + s < {N} + 1:
                B[i, j] = T.max(B[i, j], A[i + r - 1, j + s - 1])
    """
    rows, columns = rng.choice([(5, 7), (5, 7), ("n", 6), ("n", 6), (16, 16), (1400, 1400)])
    return _text("A: float32[M, N]; B: float32[M, N]", body, M=rows, N=columns)


@kernel
def tiled_map(rng):
    body = """
    for outer, inner in T.grid(({M} + {W} - 1) // {W}, {W}):
        if outer * {W} + inner < {M}:
            C[outer * {W} + inner] = A[outer * {W} + inner] * 2.5 + B[inner]
    """
    sizes = {"M": rng.choice(["n", "n", 1000]), "W": rng.choice([8, 128, 512])}
    return _text("A: float32[M]; B: float32[W]; C: float32[M]", body, **sizes)


@kernel
def dense(rng):
    """It may be too large to interpret whole."""
    last = rng.choice(["T.max(C[i, j] + 0.5, 0.0)", "T.Select(C[i, j] >= 2.0, 1.0, 0.0)", "C[i, j] * 0.125"])
    body = f"""
    for i, j in T.grid({{M}}, {{N}}):
        C[i, j] = 0.0
        for k in range({{K}}):
            C[i, j] = C[i, j] + A[i, k] * B[k, j]
        C[i, j] = {last}
    """
    rows, columns, depth = rng.choice([(4, 5, 9), ("n", 8, 16), (300, 320, 200), (512, 384, 128)])
    return _text("A: float32[M, K]; B: float32[K, N]; C: float32[M, N]", body, M=rows, N=columns, K=depth)


@kernel
def deep_network(rng):
    body = """
    H = T.alloc_buffer((2, 16), "float32")
    for j in range(16):
        H[0, j] = A[j]
    for layer in range({L}):
        for j in range(16):
            H[1, j] = 0.0
            for k in range(16):
                H[1, j] = H[1, j] + H[0, k] * W[layer, k, j]
        for j in range(16):
            H[0, j] = T.tanh(H[1, j] * 0.25)
    for j in range(16):
        B[j] = H[0, j]
    """
    return _text("A: float32[16]; W: float32[L, 16, 16]; B: float32[16]", body, L=rng.choice([2, 6, 12]))


@kernel
def embedding(rng):
    body = """
    for i, j in T.grid({M}, 8):
        row = T.Select(I[i] < 0, I[i] + 50, I[i])
        B[i, j] = T.if_then_else(0 <= row and row < 50, E[row, j], 0.0)
    """
    return _text("I: int32[M]; E: float32[50, 8]; B: float32[M, 8]", body, M=_rows(rng))
