"""Language models on a GPU, with their caches in place on the card."""

import numpy as np
import onnxruntime
import pytest

import refcomp
import refcomp.onnx as ort
from tests.cuda_support import needs_gpu
from tests.decoder_models import POSITIONS, Conversation, decoder, tokens

pytestmark = needs_gpu


@pytest.mark.parametrize(
    ("form", "error"),
    [
        ({"heads": 6, "size": 64, "layers": 2, "bits": 4}, 0.2),
        ({"form": "separate", "softcap": 2.0, "local_window_size": 20, "smooth_softmax": 1}, 1e-3),
        ({"size": 64, "dtype": np.float16}, 0.05),
    ],
    ids=["in 4 bits", "in a window", "in float16"],
)
def test_a_cache_is_updated_on_the_card(form, error):
    model, ids = decoder(**form), tokens(80)
    want = Conversation(onnxruntime, onnxruntime.InferenceSession(model.SerializeToString()))(ids)
    session = ort.InferenceSession(model, target="cuda")
    talk = Conversation(ort, session, 100, device="cuda")
    np.testing.assert_allclose(talk.in_pieces(ids, [1, 60, *range(61, 68)]), want, atol=error)
    assert session.kernel.compiled == 2 and len(session.kernel.program.aliases) == len(talk.caches)
    assert all(len(func.params[0].shape) < 4 for func in session.kernel.program.funcs if func.name.startswith("copy"))
    before = [value.numpy() for value in talk.caches.values()]
    assert all(np.isfinite(x[:, :, :80]).all() and np.isnan(x[:, :, 80:]).all() for x in before)
    wrong = [{"attention_mask": np.ones((1, 101), np.int64)}, {"attention_mask": np.zeros((1, 81), np.int64)}]
    for changes in wrong + [{"position_ids": np.int64([[n]])} for n in (-1, POSITIONS) if "form" in form]:
        with pytest.raises(refcomp.Trap):
            talk(ids[:, :1], **changes)
        for value, old in zip(talk.caches.values(), before, strict=True):
            assert value.numpy()[:, :, :80].tobytes() == old[:, :, :80].tobytes()


def test_a_cache_that_slides():
    model, ids = decoder(local_window_size=20, sliding_window_cache=1), tokens(90)
    want = Conversation(onnxruntime, onnxruntime.InferenceSession(model.SerializeToString()), 20)(ids)
    talk = Conversation(ort, ort.InferenceSession(model, target="cuda"), 20, device="cuda")
    np.testing.assert_allclose(talk.in_pieces(ids, [19, 20, 21, 22, 88, 89]), want, atol=1e-3)


@pytest.mark.parametrize("form", ["packed", "multihead"])
def test_a_past_that_grows(form):
    model, ids = decoder(form, groups=4), tokens(40)
    want = Conversation(onnxruntime, onnxruntime.InferenceSession(model.SerializeToString()))(ids)
    got = Conversation(ort, ort.InferenceSession(model, target="cuda")).in_pieces(ids, [30, 31, 32])
    np.testing.assert_allclose(got, want, atol=1e-3)
