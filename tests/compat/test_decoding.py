"""Language models with a cache, as their users drive them. tests/decoders.py has every other form of model."""

import tracemalloc
from unittest import mock

import numpy as np
import onnxruntime
import pytest

import refcomp
import refcomp.onnx as ort
from refcomp.runtime.kernel import Kernel
from tests.decoder_models import POSITIONS, VOCABULARY, Conversation, decoder, tokens

MODEL, IDS = decoder("separate", size=8, local_window_size=100), tokens(150)
CUTS = [1, 2, 60, *range(61, 68), 130, 131]


@pytest.fixture(scope="module")
def session():
    return ort.InferenceSession(MODEL, threads=2)


def contents(talk):
    return [value.numpy().tobytes() for value in talk.caches.values()]


def test_decoding_gives_the_bits_of_one_prefill_and_builds_once(session):
    whole = Conversation(ort, session, 200)(IDS)
    want = Conversation(onnxruntime, onnxruntime.InferenceSession(MODEL.SerializeToString()))(IDS)
    np.testing.assert_allclose(whole, want, atol=1e-4)
    talk = Conversation(ort, session, 5000)
    assert talk.in_pieces(IDS, CUTS).tobytes() == whole.tobytes()
    assert session.kernel.compiled == 2
    for value in talk.caches.values():
        assert np.isnan(value.numpy()[:, :, 150:]).all() and np.isfinite(value.numpy()[:, :, :150]).all()


def test_a_step_takes_the_fast_path_and_copies_no_cache(session):
    talk = Conversation(ort, session, 100_000)
    talk.in_pieces(IDS[:, :8], [5, 6, 7])
    tracemalloc.start()
    with mock.patch.object(Kernel, "_call", side_effect=AssertionError):
        talk.in_pieces(IDS[:, 8:], range(1, 142))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1 << 20  # a cache has 6 MB
    assert len(session.kernel.program.aliases) == 2
    assert session.kernel.variant.whole.arena_bytes < 1 << 20


@pytest.mark.parametrize("steps", [0, 3], ids=["on the slow path", "on the fast path"])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"attention_mask": np.ones((1, 13), np.int64)}, "more than the cache has room for"),
        ({"attention_mask": np.zeros((1, 9), np.int64)}, "seqlens_k is less than the new tokens"),
        ({"attention_mask": np.full((1, 9), 2)}, "or more than the total"),
        ({"position_ids": np.int64([[-1]])}, "a position is negative"),
        ({"position_ids": np.int64([[POSITIONS]])}, "past the end of the rotary"),
        ({"input_ids": np.int64([[VOCABULARY]])}, "out of bounds"),
    ],
)
def test_an_input_out_of_range_leaves_the_cache_whole(session, steps, changes, message):
    want = Conversation(ort, session, 12)(IDS[:, :9])[:, 8:]
    talk = Conversation(ort, session, 12)
    talk.in_pieces(IDS[:, :8], range(8 - steps, 8))
    before = contents(talk)
    with pytest.raises(refcomp.Trap, match=message):
        talk(IDS[:, 8:9], **changes)
    assert contents(talk) == before
    assert talk(IDS[:, 8:9]).tobytes() == want.tobytes()


def test_a_cache_that_is_bound_by_its_address_is_shared_too(session):
    talk, want = Conversation(ort, session, 12), Conversation(ort, session, 12)(IDS[:, :9])
    for name, value in talk.caches.items():
        place = "cpu", 0, np.float32, value.shape(), value.data_ptr()
        talk.binding.bind_input(name, *place)
        talk.binding.bind_output(name.replace("past_key_values", "present"), *place)
    assert talk.in_pieces(IDS[:, :9], range(4, 9)).tobytes() == want.tobytes()
    assert session.kernel.program.aliases


def test_a_cache_that_cannot_be_written_is_named(session):
    talk = Conversation(ort, session, 12)
    talk.caches["past_key_values.0.value"].numpy().flags.writeable = False
    with pytest.raises(refcomp.Error, match=r"present\.0\.value is an output, but its array is read-only"):
        talk(IDS[:, :2])


def test_a_past_with_a_buffer_of_its_own_is_never_changed():
    session = ort.InferenceSession(MODEL, target="interp")
    talk, want = Conversation(ort, session, 12), Conversation(ort, session)(IDS[:, :5])
    talk(IDS[:, :4])
    before, present = contents(talk), ort.OrtValue.ortvalue_from_shape_and_type([1, 2, 12, 8], np.float32)
    talk.binding.bind_ortvalue_output("present.0.key", present)
    assert talk(IDS[:, 4:5]).tobytes() == want[:, 4:].tobytes()
    assert [old == new for old, new in zip(before, contents(talk), strict=True)] == [True, False]
    assert present.numpy()[:, :, :5].all() and not present.numpy()[:, :, 5:].any()
