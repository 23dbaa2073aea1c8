"""Each form of decoder agrees with onnxruntime, decodes with the bits of one prefill, and builds at its first call."""

import numpy as np
import onnxruntime
import pytest
from onnx import helper

import refcomp
import refcomp.onnx as ort
from refcomp.spec.expr import Const, variables
from tests.compat.test_chat import assert_two_turns
from tests.decoder_models import Conversation, decoder, tokens

FORMS = {
    "packed": {"heads": 6, "size": 64, "layers": 2, "bits": 4},
    "interleaved, capped, in a window": {"heads": 7, "groups": 1, "size": 16, "rotary_interleaved": 1}
    | {"softcap": 2.0, "local_window_size": 70},
    "separate, with a sink": {"form": "separate", "groups": 4, "size": 80, "smooth_softmax": 1},
    "float16": {"size": 32, "dtype": np.float16},
    "multihead": {"form": "multihead", "groups": 4, "size": 12},
    "multihead in float16": {"form": "multihead", "groups": 4, "dtype": np.float16},
    "standard": {"form": "standard", "size": 16},
    "plain in float16": {"form": "plain", "dtype": np.float16},
    "plain": {"form": "plain", "size": 32},
}
CUTS = [1, 2, 3, 60, *range(61, 68), 130, 131, 200]


@pytest.mark.parametrize(("name", "batch"), [*((name, 1) for name in FORMS), ("separate, with a sink", 3)])
def test_decoding(name, batch):
    form = FORMS[name]
    model, ids, results = decoder(**form), tokens(210, batch), []
    want = Conversation(onnxruntime, onnxruntime.InferenceSession(model.SerializeToString()), batch=batch)(ids)
    for capacity, threads in [(0, 1), (300 * (form.get("form", "packed") in ("packed", "separate")), 3)]:
        session = ort.InferenceSession(model, threads=threads)
        results.append(Conversation(ort, session, capacity, batch)(ids))
        built = session.kernel.compiled
        results.append(Conversation(ort, session, capacity, batch).in_pieces(ids, CUTS))
        assert session.kernel.compiled == built <= 2
    np.testing.assert_allclose(results[0], want, atol=0.2 if "bits" in form else 0.05 if "dtype" in form else 1e-3)
    assert len({y.tobytes() for y in results}) == 1


@pytest.mark.parametrize("capacity", [20, 50])
def test_a_sliding_cache_has_onnxruntimes_rows_and_a_whole_ones_bits(capacity):
    model, ids = decoder(local_window_size=20, sliding_window_cache=1), tokens(210)
    ours = Conversation(ort, ort.InferenceSession(model), capacity)
    peer = Conversation(onnxruntime, onnxruntime.InferenceSession(model.SerializeToString()), capacity)
    whole = Conversation(ort, ort.InferenceSession(decoder(local_window_size=20)), 210)(ids)
    for piece in np.split(np.arange(210), CUTS):
        assert ours(ids[:, piece]).tobytes() == whole[:, piece].tobytes()
        peer(ids[:, piece])
        rows, batch = ours.length, capacity - 19
        rows -= max(-(-(rows - capacity) // batch), 0) * batch
        for got, want in zip(ours.caches.values(), peer.caches.values(), strict=True):
            np.testing.assert_allclose(got.numpy()[:, :, :rows], want.numpy()[:, :, :rows], atol=1e-5)
    with pytest.raises(refcomp.Trap, match="less room than its local_window_size"):
        Conversation(ort, ours.session, 19)(ids[:, :2])


@pytest.mark.parametrize("capacity", [0, 80])
def test_a_branch_on_the_length_is_built_at_the_first_call(capacity):
    model, ids = decoder(short=20), tokens(60)
    ours = Conversation(ort, ort.InferenceSession(model), capacity)
    peer = Conversation(onnxruntime, onnxruntime.InferenceSession(model.SerializeToString()), capacity)
    for piece in np.split(ids, [18, 19, 20, 21, 22], 1):
        np.testing.assert_allclose(ours(piece), peer(piece), atol=1e-4)
        assert ours.session.kernel.compiled == 4


def test_a_full_cache_is_found_before_an_earlier_layer_evicts():
    model = decoder(layers=2, local_window_size=8)
    first = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    first.attribute.append(helper.make_attribute("sliding_window_cache", 1))
    talk = Conversation(ort, ort.InferenceSession(model), 16)
    talk(tokens(16))
    before = [value.numpy().tobytes() for value in talk.caches.values()]
    for count in (1, 5):
        with pytest.raises(refcomp.Trap, match="more than the cache has room for"):
            talk(tokens(count))
        assert [value.numpy().tobytes() for value in talk.caches.values()] == before


def test_a_step_with_spelled_out_attention_repeats_no_head():
    talk = Conversation(ort, session := ort.InferenceSession(decoder("plain", heads=6, size=24)))
    talk.in_pieces(tokens(9), [8])
    shapes = [y.shape for node in session.kernel.variant.program.nodes for y in node.results]
    copies = [shape for shape in shapes if variables(shape) and Const(24) in shape]
    assert copies and not any(Const(6) in shape or Const(3) in shape for shape in copies)


def test_samples_of_other_lengths_decode_as_they_do_alone():
    session, ids, lengths = ort.InferenceSession(decoder()), tokens(71, 2), np.int64([[70], [5]])
    talk = Conversation(ort, session, 80, batch=2)
    talk(ids[:, :70], attention_mask=(np.arange(70) < lengths).astype(np.int64))
    got = talk(np.take_along_axis(ids, lengths, 1), attention_mask=(np.arange(71) <= lengths).astype(np.int64))
    for sample, (length,) in enumerate(lengths):
        assert got[sample, 0].tobytes() == Conversation(ort, session, 80)(ids[[sample], : length + 1])[0, -1].tobytes()


@pytest.mark.parametrize("options", [{"check": True}, {"strict": True}])
def test_a_prefill_and_a_step_pass_the_checks(options):
    model, ids = decoder(bits=4), tokens(20)
    got = Conversation(ort, ort.InferenceSession(model, **options), 32).in_pieces(ids, [19])
    want = Conversation(ort, ort.InferenceSession(model, target="interp"), 32)(ids)
    np.testing.assert_allclose(got, want, atol=0 if "strict" in options else 0.1)


@pytest.mark.parametrize("saved", [0, 16])
def test_a_saved_kernel_decodes(tmp_path, saved):
    session, ids = ort.InferenceSession(decoder()), tokens(40)
    want = Conversation(ort, session, saved)(ids[:, :9])
    session.kernel.save(tmp_path / "kernel")
    loaded = ort.InferenceSession(refcomp.load_compiled(tmp_path / "kernel"))
    assert Conversation(ort, loaded, 64).in_pieces(ids, [5, 6, 7, 8])[:, :9].tobytes() == want.tobytes()
    assert bool(loaded.kernel.program.aliases) == bool(saved)


def test_chat_with_an_export_whose_past_grows(tmp_path, capsys):
    assert_two_turns(tmp_path, capsys, "plain", "onnx/model_q4.onnx")
