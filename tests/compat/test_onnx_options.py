"""Each of onnxruntime's options is honoured, refused, or named in a warning."""

import pickle
import warnings

import numpy as np
import onnx
import pytest

import refcomp
import refcomp.onnx as ort
from refcomp import Error, TargetError
from refcomp.compat.onnxruntime.options import target_with
from tests.compat.test_onnx_session import DENSE, W, X, model

LEVEL = ort.GraphOptimizationLevel
QUANTIZED = """f (uint8[64, 1] x) => (float[64, 1] y)
<int8[1, 1] w = {3}, float s = {0.7}, float t = {0.3}, uint8 z = {0}, int8 u = {0}> {
  left = DequantizeLinear(x, s, z)
  right = DequantizeLinear(w, t, u)
  y = MatMul(left, right)
}"""
LOOP = """f (int64 trips, float[1] x) => (float[1] y) {
  y = Loop(trips, "", x) <body = body (int64 i, bool go, float[1] old) => (bool go, float[1] new) { new = Neg(old) }>
}"""


def options(entries=(), **fields):
    made = ort.SessionOptions(**fields)
    for key, value in dict(entries).items():
        made.add_session_config_entry(key, value)
    return made


def session(sess_options=None, source=None, **keywords):
    return ort.InferenceSession(source or model(DENSE), sess_options, **{"target": "interp"} | keywords)


@pytest.mark.parametrize(
    ("keywords", "as_written"),
    [
        ({}, False),
        ({"disabled_optimizers": ["ConstantSharing"]}, False),
        ({"sess_options": options(graph_optimization_level=LEVEL.ORT_DISABLE_ALL)}, True),
        ({"sess_options": options(graph_optimization_level=LEVEL.ORT_ENABLE_BASIC)}, True),
        ({"sess_options": options({"session.disable_quant_qdq": "1"})}, True),
        (
            {"sess_options": options({"optimization.disable_specified_optimizers": "ConstantFolding;ConvBNFusion"})},
            True,
        ),
        ({"disabled_optimizers": ["ConvBNFusion"]}, True),
    ],
)
def test_an_option_against_rewrites_gives_the_model_as_written(keywords, as_written):
    x = np.arange(64, dtype="u1")[:, None]
    (y,) = ort.InferenceSession(model(QUANTIZED), **keywords).run(None, {"x": x})
    assert np.array_equal(y, (x * np.float32(0.7)) * (3 * np.float32(0.3))) == as_written
    if as_written:
        with pytest.raises(Error, match="forbids rewrites that fast_math"):
            ort.InferenceSession(model(QUANTIZED), fast_math=True, **keywords)


@pytest.mark.parametrize(("kind", "key"), [("name", "batch"), ("denotation", "data_batch")])
def test_a_free_dimension_is_fixed_in_a_copy_of_the_model(kind, key):
    proto, chosen = model(DENSE), options()
    proto.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    getattr(chosen, f"add_free_dimension_override_by_{kind}")(key, 2)
    made = pickle.loads(pickle.dumps(session(chosen, proto)))
    assert made.get_inputs()[0].shape == [2, 3] and np.array_equal(made.run(["y"], {"x": X})[0], X @ W)
    with pytest.raises(Error, match=r"must have shape \(2, 3\)"):
        made.run(None, {"x": X[:1]})
    assert session(None, proto).get_inputs()[0].shape == ["batch", 3]
    proto.graph.input[0].type.tensor_type.shape.dim[1].denotation = "DATA_CHANNEL"
    chosen.add_free_dimension_override_by_denotation("DATA_CHANNEL", 5)
    with pytest.raises(Error, match=r"an axis of x the sizes \[3, 5\]"):
        session(chosen, proto)


def test_an_entry_names_the_folder_of_external_data(tmp_path):
    path = with_external_data(tmp_path)
    made = session(options({"session.model_external_initializers_file_folder_path": tmp_path}), path.read_bytes())
    assert np.array_equal(made.run(["y"], {"x": X})[0], X @ W)


def with_external_data(folder):
    (proto := model(DENSE)).graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(W, "w"))
    onnx.save(proto, path := folder / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    return path


def test_options_supply_weights_from_memory(tmp_path):
    data, by_value, by_file = with_external_data(tmp_path).read_bytes(), options(), options()
    by_value.add_external_initializers(["w"], [ort.OrtValue.ortvalue_from_numpy(2 * W)])
    by_file.add_external_initializers_from_files_in_memory(["./w.bin"], [(3 * W).tobytes()], [W.nbytes])
    for chosen, source, factor in ((by_value, data, 2), (by_value, None, 2), (by_file, data, 3)):
        made = pickle.loads(pickle.dumps(session(chosen, source)))
        assert np.array_equal(made.run(["y"], {"x": X})[0], factor * X @ W)
    by_value.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(W.T))
    with pytest.raises(Error, match=r"w is tensor\(float\) of shape \[3, 2\], not"):
        session(by_value)
    by_file.add_external_initializers_from_files_in_memory(["w.bin"], [W.tobytes()], [W.nbytes - 4])
    with pytest.raises(Error, match="truncated"):
        session(by_file, data)


@pytest.mark.parametrize("beside", ["", "weights.bin"])
def test_the_optimized_model_stands_alone_and_onnxruntime_reads_it(tmp_path, beside):
    (tmp_path / "old").mkdir()
    prefix = "session.optimized_model_external_initializers_"
    chosen = options({f"{prefix}file_name": beside, f"{prefix}min_size_in_bytes": 8})
    chosen.optimized_model_filepath = str(saved := tmp_path / "saved.onnx")
    chosen.add_free_dimension_override_by_name("batch", 2)
    session(chosen, source := with_external_data(tmp_path / "old"))
    (source.parent / "w.bin").unlink()
    assert {path.name for path in tmp_path.iterdir()} == {"old", "saved.onnx", beside or "old"}
    for made in (session(source=saved), pytest.importorskip("onnxruntime").InferenceSession(saved)):
        assert made.get_inputs()[0].shape == [2, 3] and np.array_equal(made.run(["y"], {"x": X})[0], X @ W)


@pytest.mark.parametrize(("file", "beside"), [("w.bin", ""), ("new.onnx", "w.bin"), ("new.onnx", "m.onnx")])
def test_the_optimized_model_replaces_no_part_of_its_source(tmp_path, file, beside):
    chosen = options({"session.optimized_model_external_initializers_file_name": beside})
    chosen.optimized_model_filepath, source = tmp_path / file, with_external_data(tmp_path)
    with pytest.raises(Error, match="which the model is read from"):
        session(chosen, source)
    assert np.array_equal(session(source=source).run(["y"], {"x": X})[0], X @ W)


def test_a_model_given_as_bytes_is_never_saved_over_its_data(tmp_path):
    source, entry = with_external_data(tmp_path), "session.optimized_model_external_initializers_file_name"
    chosen = options({entry: "w.bin", "session.model_external_initializers_file_folder_path": tmp_path})
    chosen.optimized_model_filepath = tmp_path / "model.onnx"
    with pytest.raises(Error, match="which the model is read from"):
        session(chosen, source.read_bytes())
    assert np.array_equal(session(source=source).run(["y"], {"x": X})[0], X @ W)


def test_options_choose_providers_and_cancel_a_load():
    (chosen := options()).add_provider("CoreMLExecutionProvider", {})
    with pytest.warns(match="CoreMLExecutionProvider is skipped"):
        session(chosen, target=None)
    assert chosen.has_providers() and not options().has_providers()
    chosen.set_load_cancellation_flag(True)
    with pytest.raises(Error, match="cancelled"):
        session(chosen)


def test_terminate_ends_a_call_at_its_start_or_between_trips():
    class Impatient(ort.RunOptions):
        terminate = property(lambda self: next(answers))

    made, answers = session(source=model(LOOP)), iter([False] * 9 + [True])
    for trips, run_options in ((0, ort.RunOptions(terminate=True)), (10**15, Impatient())):
        with pytest.raises(Error, match="terminate"):
            made.run(None, {"trips": np.array(trips), "x": X[0, :1]}, run_options)
    assert made.run(None, {"trips": np.array(3), "x": X[0, :1]})[0] == -1


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (lambda: session(options(intra_op_threads=1)), "intra_op_threads"),
        (lambda: session(options({"session.set_denormal_as_zero": "1"})), "set_denormal_as_zero"),
        (lambda: session(providers=[("CPUExecutionProvider", {"use_tf32": 1})], target=None), "use_tf32"),
        (lambda: session().run(None, {"x": X}, ort.RunOptions(only_execute_path_to_fetches=True)), "only_execute"),
        (lambda: session().run(None, {"x": X}, ort.RunOptions(timeout=1)), "timeout"),
    ],
)
def test_a_warning_names_what_is_not_supported(use, name):
    with pytest.warns(match=f"does not support .*{name}"):
        use()


def test_a_config_within_the_model_is_not_dropped_in_silence(monkeypatch):
    onnx.helper.set_model_props(proto := model(DENSE), {"ort_config": "{}"})
    monkeypatch.setenv("ORT_LOAD_CONFIG_FROM_MODEL", "1")
    with pytest.warns(match="ORT_LOAD_CONFIG_FROM_MODEL"):
        session(source=proto)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: options().add_initializer("w", W), "must be an OrtValue"),
        (lambda: options().register_custom_ops_library("ops.so"), "register_custom_ops_library"),
        (lambda: session(options(optimized_model_filepath=3)), "must be a path"),
        (lambda: session(options(enable_profiling=True, profile_file_prefix="no/such/p")), "a folder that exists"),
        (lambda: options().add_free_dimension_override_by_name("batch", -1), "whole number"),
        (lambda: session(options(graph_optimization_level="none")), "must be a GraphOptimizationLevel"),
        (lambda: session(disabled_optimizers="ConvBNFusion"), "a list of names"),
        (lambda: session(options({"session.disable_cpu_ep_fallback": "1"})), "disable_cpu_ep_fallback forbids"),
        (lambda: session(provider_options=[{"device_id": 1}], target=None), "more dicts than"),
        (lambda: session(fast_math="false"), "fast_math must be True or False"),
        (lambda: session().run(None, {"x": X}, {"terminate": True}), "must be a RunOptions"),
        (lambda: ort.Backend.prepare(model(DENSE), "CUDA:1"), "device_id must be 0"),
        (lambda: ort.Backend.prepare(model(DENSE), stict=True), "takes no stict"),
        (lambda: ort.Backend.prepare(model(DENSE)).run([X], strict=True), "not strict"),
    ],
)
def test_what_cannot_be_honoured_is_refused(use, message):
    with pytest.raises(Error, match=message):
        use()


def test_the_cuda_providers_options():
    assert target_with("cuda", {"device_id": 0, "use_tf32": 0}) == "cuda"
    assert refcomp.driver.backends.find_target(target_with("cuda", {"use_tf32": True}))[1].tf32
    with pytest.raises(TargetError, match="user_compute_stream"):
        target_with("cuda", {"user_compute_stream": "140000"})
    with pytest.warns(match="gpu_mem_limit"):
        target_with("cuda", {"gpu_mem_limit": 1 << 30})


def test_the_fields_are_onnxruntimes_and_those_that_only_tune_it_pass_in_silence():
    onnxruntime = pytest.importorskip("onnxruntime")
    for kind in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(ort, kind)(), getattr(onnxruntime, kind)()
        fields = {name: x for name in dir(theirs) if name[0] != "_" and not callable(x := getattr(theirs, name))}
        assert not [name for name in dir(theirs) if name[0] != "_" and not hasattr(ours, name)]
        assert {name: getattr(ours, name) for name in fields} == {n: getattr(x, "value", x) for n, x in fields.items()}
    with warnings.catch_warnings(action="error"):
        chosen = options({"session.intra_op.allow_spinning": "0"}, enable_mem_pattern=False, log_severity_level=3)
        session(chosen).run(None, {"x": X}, ort.RunOptions(logid="mine"))


def test_onnxruntimes_own_options_are_read_as_far_as_they_show():
    onnxruntime = pytest.importorskip("onnxruntime")
    by_field, by_entry = onnxruntime.SessionOptions(), onnxruntime.SessionOptions()
    by_field.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    by_entry.add_session_config_entry("session.disable_quant_qdq", "1")
    for theirs in (by_field, by_entry):
        with pytest.warns(match="do not show"):
            assert session(theirs).kernel.device.strict
