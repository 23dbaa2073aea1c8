"""InferenceSession and Backend as their users call them, and the files that they refuse."""

import codecs
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import refcomp
import refcomp.onnx as ort
from refcomp import Error, InvalidProgram, TargetError, Trap

HEADER = '<ir_version: 8, opset_import: ["" : 18, "local" : 1]>\n'
DENSE = """dense (float[batch, 3] x) => (float[batch, 2] y, float[batch, 2] z) <float[3, 2] w = {1, 2, 3, 4, 5, 6}> {
  y = MatMul(x, w)
  z = Neg(y)
}"""
W, X = np.arange(1, 7, dtype=np.float32).reshape(3, 2), np.array([[1, 0, -1], [2, 2, 0]], np.float32)


def model(text):
    return onnx.parser.parse_model(HEADER + text)


def session(text, target="interp"):
    return ort.InferenceSession(model(text), target=target)


def test_a_model_is_a_path_bytes_or_a_proto(tmp_path):
    onnx.save(model(DENSE), path := tmp_path / "é model.onnx")
    for source in (path, str(path), path.read_bytes(), model(DENSE)):
        assert ort.InferenceSession(source).run(None, {"x": X})[0].tolist() == (X @ W).tolist()
    assert refcomp.build(refcomp.load(path))(X)[1].tolist() == (-X @ W).tolist()


@pytest.mark.parametrize(("encoding", "end"), [("utf-8-sig", "\r\n\t"), ("utf-16", "\r"), ("utf-8", "\x1b[0m\n")])
def test_text_reads_however_it_was_saved(tmp_path, encoding, end):
    (path := tmp_path / "m.onnxtxt").write_bytes(codecs.encode(f"# café\n{HEADER}{DENSE}".replace("\n", end), encoding))
    assert refcomp.build(refcomp.load(path), "interp")(X)[0].tolist() == (X @ W).tolist()


def test_a_script_for_onnxruntime_runs():
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    proto = model(DENSE)
    onnx.helper.set_model_props(proto, {"labels": "cat,dog"})
    with pytest.warns(UserWarning, match="CoreMLExecutionProvider is skipped"):
        made = ort.InferenceSession(proto, options, providers=["CoreMLExecutionProvider", ("CPUExecutionProvider", {})])
    assert made.get_providers() == ["CPUExecutionProvider"] == ort.get_available_providers()[-1:]
    assert [(x.name, x.type, x.shape) for x in made.get_inputs()] == [("x", "tensor(float)", ["batch", 3])]
    made.get_inputs()[0].shape[0] = 1
    assert [y.name for y in made.get_outputs()] == ["y", "z"]
    assert made.get_modelmeta().custom_metadata_map == {"labels": "cat,dog"}
    z, y = made.run(["z", "y"], {"x": X.tolist()}, ort.RunOptions())
    assert (y.tolist(), z.tolist(), y.dtype) == ((X @ W).tolist(), (-X @ W).tolist(), np.float32)


def test_so_does_one_that_sets_and_reads_options():
    onnxruntime = pytest.importorskip("onnxruntime")

    def script(module):
        options = module.SessionOptions()
        options.add_free_dimension_override_by_name("batch", 2)
        options.intra_op_num_threads = -1
        settings = {"providers": ["CPUExecutionProvider"], "disabled_optimizers": ["ConstantFolding"]}
        made = module.InferenceSession(model(DENSE).SerializeToString(), options, **settings)
        made.disable_fallback()
        defaults = int(options.graph_optimization_level), options.inter_op_num_threads, options.enable_mem_pattern
        private = made._providers, made._provider_options, made._model_path, made._sess_options.logid
        return defaults, private, type(module.__version__), made.run(None, {"x": X})[0].tolist()

    assert script(ort) == script(onnxruntime)
    with pytest.raises(Error, match="a dict for each provider"):
        ort.InferenceSession(model(DENSE), None, ["CPUExecutionProvider"], {"device_id": 0})


def test_a_node_takes_its_inputs_by_name_or_in_order():
    node = onnx.helper.make_node("Sub", ["a", "b"], ["c"])
    for inputs in ([X, 3 * X], {"b": 3 * X, "a": X}):
        assert ort.Backend.run_node(node, inputs, target="interp").c.tolist() == (-2 * X).tolist()
    with pytest.raises(Error, match="'b'"):
        ort.Backend.run_node(node, [X])


@pytest.mark.skipif(ort.get_device() == "GPU", reason="needs a machine with no GPU")
def test_a_missing_gpu_is_skipped_as_a_provider_and_refused_as_a_target():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider is skipped"):
        assert ort.InferenceSession(model(DENSE), providers=["CUDAExecutionProvider"]).run(None, {"x": X})
    with pytest.raises(TargetError, match="cannot run on cuda"):
        session(DENSE, "cuda")


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {}, "the input x is missing"),
        (None, {"x": X, "mask": X}, "no input mask; its inputs are x"),
        (["w"], {"x": X}, "no output w; its outputs are y, z"),
        ("y", {"x": X}, "a list of output names"),
        (0.5, {"x": X}, "a list of output names"),
        (None, [X], "must be a dict"),
        (None, {"x": X.T}, r"x must have shape \(batch, 3\), but it has \(3, 2\)"),
        (None, {"x": X.astype(float)}, "x must be float32, but it is float64"),
        (None, {"x": [[1], [2, 3]]}, "cannot take the input x"),
    ],
)
def test_a_wrong_call_is_refused(names, feeds, message):
    with pytest.raises(Error, match=message):
        session(DENSE).run(names, feeds)


def test_an_initializer_that_is_an_input_may_be_overridden():
    made = session("f (float[2] x, float[2] b) => (float[2] y) <float[2] b = {10, 20}> { y = Add(x, b) }")
    x = np.array([1, 2], np.float32)
    assert [[port.name for port in ports] for ports in (made.get_inputs(), made.get_overridable_initializers())] == [
        ["x"],
        ["b"],
    ]
    assert [made.run(None, feeds)[0].tolist() for feeds in ({"x": x}, {"x": x, "b": x}, {"x": x})] == [
        [11, 22],
        [2, 4],
        [11, 22],
    ]


def test_threads_share_a_session():
    made = session(DENSE, "cpu")
    inputs = [np.full((rows % 40, 3), rows, np.float32) for rows in range(200)]
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda x: made.run(["y"], {"x": x})[0], inputs))
    assert all(np.array_equal(y, x @ W) for x, y in zip(inputs, results, strict=True))
    assert made.kernel.compiled == 4


def test_dimensions_of_one_name_may_differ_and_those_of_two_may_broadcast():
    made = session("f (float[n] a, float[n] b, float[m] c) => (float[?] y, float[?] z) { y = Add(a, c) z = Neg(b) }")
    for lengths in ((5, 5, 5), (5, 7, 1), (6, 2, 6), (1, 3, 9)):
        a, b, c = (np.arange(n, dtype=np.float32) for n in lengths)
        assert [y.tolist() for y in made.run(None, {"a": a, "b": b, "c": c})] == [(a + c).tolist(), (-b).tolist()]
    with pytest.raises(InvalidProgram, match=r"Add 'y'.*\(5,\) and \(4,\) do not broadcast"):
        made.run(None, {"a": c[:5], "b": b, "c": c[:4]})


def test_an_input_that_decides_a_shape_may_change():
    made = session("f (float[6] x, int64[2] shape) => (float[?, ?] y) { y = Reshape(x, shape) }")
    shape = np.array([2, 3])
    for shape[:] in ((2, 3), (3, -1), (2, 3)):
        assert made.run(None, {"x": W.ravel(), "shape": shape})[0].tolist() == W.reshape(shape).tolist()
    assert made.kernel.compiled == 2


def test_nodes_out_of_order_run_and_a_cycle_is_refused():
    assert session("f (float[2,3] x) => (float[2,3] z) { z = Neg(y) y = Abs(x) }").run(None, {"x": X})[0].max() == 0
    with pytest.raises(InvalidProgram, match="cycle"):
        session("f (float[2] x) => (float[2] z) { z = Neg(y) y = Abs(z) }")


def test_functions_take_attributes_and_may_not_recurse():
    text = """f (float[2,3] x) => (float[2,3] y) { y = local.Twice<slope = 0.5>(x) }
    <domain: "local", opset_import: ["" : 18, "local" : 1]> Twice<slope>(a) => (c) {
      b = LeakyRelu<alpha: float = @slope>(a)
      c = Add(b, b)
    }"""
    assert session(text).run(None, {"x": X})[0].tolist() == [[2, 0, -1], [4, 4, 0]]
    with pytest.raises(InvalidProgram, match="deep"):
        session(text.replace("Add(b, b)", "local.Twice(b)"))


def test_everything_that_is_missing_is_named_at_load():
    text = """f (bool c, float[n] x) => (float[n] y) {
      a = local.Mystery(x)
      s = Cast<to = 8>(a)
      y = If<then_branch = g () => (float[n] p) { p = Riddle(a) }, else_branch = g () => (float[n] q) { q = Abs(a) }>(c)
    }"""
    with pytest.raises(InvalidProgram, match=r"not supported: Riddle, local\.Mystery; and element types .*: STRING$"):
        session(text)


def test_a_model_of_fixed_shapes_that_do_not_fit_is_refused_at_load():
    with pytest.raises(InvalidProgram, match="MatMul 'y'"):
        session("f (float[2, 3] x) => (float[2, 3] y) { y = MatMul(x, x) }")


def test_every_truncation_of_a_file_is_refused(tmp_path):
    proto, path = model(DENSE), tmp_path / "cut.onnx"
    del proto.opset_import[1]
    for length in range(len(whole := proto.SerializeToString())):
        path.write_bytes(whole[:length])
        with pytest.raises(InvalidProgram, match=r"cut\.onnx' is truncated, corrupt or not ONNX") as caught:
            refcomp.load(path)
        assert "\n" not in str(caught.value)


def test_a_damaged_file_gives_an_answer_or_an_error():
    whole, random, refused = model(DENSE).SerializeToString(), np.random.default_rng(0), 0
    for _ in range(600):
        damaged = bytearray(whole)
        damaged[random.integers(len(whole))] = random.choice([0, 1, 7, 255, random.integers(256)])
        try:
            ort.InferenceSession(bytes(damaged), target="interp").run(None, {"x": X})
        except Error:
            refused += 1
    assert 300 < refused < 600


@pytest.mark.parametrize("target", ["interp", "cpu"])
@pytest.mark.parametrize("index", [3, -4, 2**62])
def test_an_index_out_of_range_traps_and_the_session_goes_on(target, index):
    made = session("f (float[3, 2] x, int64[n] i) => (float[n, 2] y) { y = Gather(x, i) }", target)
    with pytest.raises(Trap, match=r"an index into x \(3, 2\) is" if target == "cpu" else r"shape is \(3, 2\)"):
        made.run(None, {"x": W, "i": np.array([0, index])})
    assert made.run(None, {"x": W, "i": np.array([2, -3])})[0].tolist() == [[5, 6], [1, 2]]


@pytest.mark.parametrize("side", [10**6, 2**40])
@pytest.mark.parametrize("last", ["Identity", "ReduceSum"])
def test_a_shape_too_large_for_memory_is_refused(side, last):
    made = session(f"f (float[1] x, int64[2] shape) => (y) {{ big = Expand(x, shape) y = {last}(big) }}", "cpu")
    with pytest.raises(Error, match="memory"):
        made.run(None, {"x": np.ones(1, np.float32), "shape": np.array([side, side])})


def test_a_symbolic_shape_too_large_for_memory_is_refused():
    made = session("f (float[n, 1] x, float[m] y) => (z) { big = Add(x, y) z = Softmax(big) }", "cpu")
    with pytest.raises(Error, match="memory"):
        made.run(None, {"x": np.ones((10**6, 1), np.float32), "y": np.ones(10**6, np.float32)})


def stored_outside(folder, location, **entries):
    proto = model(DENSE)
    weight = proto.graph.initializer[0]
    weight.ClearField("float_data")
    weight.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    folder.mkdir(exist_ok=True)
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


def test_external_data_is_read_from_the_models_folder(tmp_path):
    (tmp_path / "w.bin").write_bytes(b"abc" + W.tobytes())
    path = stored_outside(tmp_path, "w.bin", offset=3, length=W.nbytes)
    (links := tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "w.bin"):
        (links / name).symlink_to(tmp_path / name)
    for source in (path, links / "m.onnx"):
        assert ort.InferenceSession(source, target="interp").run(["y"], {"x": X})[0].tolist() == (X @ W).tolist()
    with pytest.raises(InvalidProgram, match="must be given by its path"):
        ort.InferenceSession(path.read_bytes())


def test_external_data_that_is_elsewhere_or_damaged_is_refused(tmp_path):
    (folder := tmp_path / "model").mkdir()
    for file in (tmp_path / "other.bin", folder / "w.bin"):
        file.write_bytes(W.tobytes())
    (folder / "link.bin").symlink_to(tmp_path / "other.bin")
    for location, entries, message in [
        ("../other.bin", {}, "outside the model's folder"),
        (tmp_path / "other.bin", {}, "outside the model's folder"),
        ("link.bin", {}, "outside the model's folder"),
        ("gone.bin", {}, "is missing"),
        ("w.bin", {"offset": 4}, "truncated or corrupt"),
        ("w.bin", {"offset": "start"}, "truncated or corrupt"),
        ("w.bin", {"length": 8}, "its shape needs 24"),
    ]:
        with pytest.raises(InvalidProgram, match=message):
            ort.InferenceSession(stored_outside(folder, location, **entries))


def test_the_backend_runs_models_and_nodes():
    outputs = ort.Backend.prepare(model(DENSE), "CPU").run([X])
    assert outputs["z"].tolist() == outputs[1].tolist() == (-X @ W).tolist()
    assert ort.Backend.run_model(model(DENSE), X, target="interp")[0].tolist() == (X @ W).tolist()
    assert (
        ort.Backend.run_node(onnx.helper.make_node("MatMul", ["a", "b"], ["c"]), [X, W])[0].tolist() == (X @ W).tolist()
    )
    assert ort.Backend.supports_device("CPU") and not ort.Backend.supports_device("TPU")
