"""Tiny language models with seeded weights, in each form that exporters write, and a way to talk to one."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, POSITIONS, MICROSOFT = 48, 400, {"domain": "com.microsoft"}


class _Graph:
    def __init__(self, dtype):
        self.nodes, self.weights, self.dtype, self.random = [], [], dtype, np.random.default_rng(0)
        self.code = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, *shape, scale=1.0):
        return self.constant((self.random.standard_normal(shape) * scale).astype(self.dtype))

    def __call__(self, kind, *inputs, outputs=(), **attributes):
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [f"t{len(self.nodes)}", *outputs], **attributes))
        return self.nodes[-1].output[0]

    def linear(self, x, rows, columns, bits=0):
        if not bits:
            return self("MatMul", x, self.normal(rows, columns, scale=rows**-0.5))
        codes = self.random.integers(0, 256, (columns, rows // 16, 2 * bits), np.uint8)
        scales = self.normal(columns, rows // 16, scale=rows**-0.5 * 2 ** (2 - bits))
        sizes = {"K": rows, "N": columns, "bits": bits, "block_size": 16}
        return self("MatMulNBits", x, codes, scales, accuracy_level=4, **sizes, **MICROSOFT)


def _spelled_out(g, parts, pasts, presents, hidden, heads, groups, size):
    q, k, v = (g("Transpose", g("Reshape", x, [0, 0, -1, size]), perm=[0, 2, 1, 3]) for x in parts)
    joined = []
    for past, new, present in zip(pasts, (k, v), presents, strict=True):
        g.nodes.append(helper.make_node("Concat", [past, new], [present], axis=2))
        wide = g("Expand", g("Unsqueeze", present, [2]), [1, 1, heads // groups, 1, 1])
        joined.append(g("Reshape", wide, [0, heads, -1, size]))
    scores = g("Mul", g("MatMul", q, g("Transpose", joined[0], perm=[0, 1, 3, 2])), g.dtype(size**-0.5))
    y = g("MatMul", g("Softmax", g("Add", scores, hidden)), joined[1])
    return g("Reshape", g("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, -1])


def _long_rope(g, total, angles, short):
    def branch(angles):
        tables = [numpy_helper.from_array(turn(angles).astype(g.dtype)) for turn in (np.cos, np.sin)]
        nodes = [helper.make_node("Constant", [], [f"table{at}.{len(angles)}"], value=x) for at, x in enumerate(tables)]
        outputs = [helper.make_tensor_value_info(x.output[0], g.code, None) for x in nodes]
        return helper.make_graph(nodes, "tables", [], outputs)

    sides = {"then_branch": branch(angles / 4), "else_branch": branch(angles[:short])}
    return [g("If", g("Greater", total, short), outputs=["sines"], **sides), "sines"]


def decoder(form="packed", heads=4, groups=2, size=16, layers=1, bits=0, dtype=np.float32, short=0, **attributes):
    """Its attention is GroupQueryAttention, "packed" or "separate"; "multihead"; ONNX's "standard"; or "plain".

    A context of more than `short` tokens has other rotary tables.
    """
    g, width, is_grouped = _Graph(dtype), heads * size, form in ("packed", "separate")
    total = g("Gather", g("Shape", "attention_mask"), 1)
    lengths = g("Sub", g("ReduceSum", "attention_mask", [1], keepdims=0), 1), total
    lengths = [g("Cast", x, to=TensorProto.INT32) for x in lengths]
    angles = np.arange(POSITIONS)[:, None] * 100.0 ** -np.linspace(0, 1, size // 2)
    tables = [g.constant(turn(angles).astype(dtype)) for turn in (np.cos, np.sin)]
    tables = _long_rope(g, total, angles, short) if short else tables
    keys, queries = (
        g("Range", 0, total, 1),
        g("Range", g("Sub", total, g("Gather", g("Shape", "input_ids"), 1)), total, 1),
    )
    kept = g("Unsqueeze", g("Cast", "attention_mask", to=TensorProto.BOOL), [1, 2])
    seen = g("And", g("LessOrEqual", keys, g("Unsqueeze", queries, [1])), kept)
    x, caches = g("Gather", g.normal(VOCABULARY, width), "input_ids"), {}
    for layer in range(layers):
        pasts, presents = (
            [f"{stem}.{layer}.{part}" for part in ("key", "value")] for stem in ("past_key_values", "present")
        )
        caches.update(zip(pasts, presents, strict=True))
        normed, widths = g("SimplifiedLayerNormalization", x, g.normal(width)), [width, *[groups * size] * 2]
        parts = [g.linear(normed, width, n, bits) for n in ([sum(widths)] if form == "packed" else widths)]
        if form != "packed":
            parts[:2] = (g("RotaryEmbedding", part, "position_ids", *tables, **MICROSOFT) for part in parts[:2])
        own = {"outputs": presents, **attributes}
        if is_grouped:
            inputs = [*parts, "", ""][:3] + pasts + lengths + tables * (form == "packed")
            own |= {"num_heads": heads, "kv_num_heads": groups, "do_rotary": int(form == "packed")}
            y = g("GroupQueryAttention", *inputs, **own, **MICROSOFT)
        elif form == "multihead":
            y = g(
                "MultiHeadAttention", *parts, "", "", "", *pasts, num_heads=heads, unidirectional=1, **own, **MICROSOFT
            )
        elif form == "standard":
            y = g("Attention", *parts, seen, *pasts, q_num_heads=heads, kv_num_heads=groups, **own)
        else:
            hidden = g("Where", seen, dtype(0), np.finfo(dtype).min)
            y = _spelled_out(g, parts, pasts, presents, hidden, heads, groups, size)
        x = g("SkipSimplifiedLayerNormalization", x, g.linear(y, width, width, bits), g.normal(width), **MICROSOFT)
    g.nodes.append(helper.make_node("Identity", [g.linear(x, width, VOCABULARY, bits)], ["logits"]))
    info = helper.make_tensor_value_info
    counts = {"input_ids": "new", "attention_mask": "total"} | ({} if form == "packed" else {"position_ids": "new"})
    inputs = [info(name, TensorProto.INT64, ["batch", n]) for name, n in counts.items()]
    inputs += [info(name, g.code, ["batch", groups, "past", size]) for name in caches]
    outputs = [info("logits", g.code, ["batch", "new", VOCABULARY])]
    outputs += [info(name, g.code, ["batch", groups, "total", size]) for name in caches.values()]
    opsets = [helper.make_opsetid("", 23 if form == "standard" else 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(g.nodes, "decoder", inputs, outputs, g.weights)
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def tokens(count, batch=1):
    return np.random.default_rng(count).integers(0, VOCABULARY, (batch, count))


class Conversation:
    """Feeds a session of either library. With a `capacity`, each past and its present are one buffer, full of NaN."""

    def __init__(self, library, session, capacity=0, batch=1, device="cpu"):
        self.session, self.binding, self.capacity, self.length = session, session.io_binding(), capacity, 0
        ports = [port for port in session.get_inputs() if port.name.startswith("past")]
        dtype = np.float16 if "16" in ports[0].type else np.float32
        self.caches = {x.name: np.full((batch, x.shape[1], capacity, x.shape[3]), np.nan, dtype) for x in ports}
        self.binding.bind_output("logits")
        for name in self.caches if capacity else ():
            self.caches[name] = value = library.OrtValue.ortvalue_from_numpy(self.caches[name], device)
            self.binding.bind_ortvalue_input(name, value)
            self.binding.bind_ortvalue_output(name.replace("past_key_values", "present"), value)

    def __call__(self, ids, **changes):
        """The logits for some more tokens."""
        total = self.length + ids.shape[1]
        places = np.tile(np.arange(self.length, total), (len(ids), 1))
        feeds = {
            "input_ids": ids.copy(),
            "attention_mask": np.ones((len(ids), total), np.int64),
            "position_ids": places,
        }
        feeds = {x.name: (feeds | changes)[x.name] for x in self.session.get_inputs() if x.name in feeds}
        if self.capacity:
            for name, array in feeds.items():
                self.binding.bind_cpu_input(name, array)
            self.binding.bind_output("logits")
            self.session.run_with_iobinding(self.binding)
            logits = self.binding.get_outputs()[0].numpy().copy()
        else:
            logits, *presents = self.session.run(None, feeds | self.caches)
            self.caches = dict(zip(self.caches, presents, strict=True))
        self.length = total
        return logits

    def in_pieces(self, ids, cuts):
        return np.concatenate([self(piece) for piece in np.split(ids, cuts, 1)], 1)
