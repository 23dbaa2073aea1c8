"""examples/chat.py, on a tiny generated model. onnxruntime says what it should answer."""

import json
import runpy
from argparse import Namespace
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
import tokenizers

from tests.decoder_models import VOCABULARY, Conversation, decoder

CHAT = runpy.run_path(Path(__file__).parents[2] / "examples/chat.py")
WORDS = ["user", "assistant", *(f"w{n}" for n in range(2, VOCABULARY))]
TEMPLATE = "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}{{ 'assistant' * add_generation_prompt }}"


def write(folder, model, file="model.onnx", **settings):
    (folder / file).parent.mkdir(exist_ok=True)
    onnx.save(model, folder / file)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "w2"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE, **settings}))
    return str(folder)


def answer(model, words, count):
    session, reply = onnxruntime.InferenceSession(model.SerializeToString()), []
    for _ in range(count):
        ids = np.array([list(map(WORDS.index, words + reply))])
        reply.append(WORDS[Conversation(onnxruntime, session)(ids)[0, -1].argmax()])
    return reply


def assert_two_turns(tmp_path, capsys, form, file):
    folder = write(tmp_path, model := decoder(form), file)
    CHAT["main"]([folder, "w5 w9", "w7", "--max-tokens", "2", "--target", "interp"])
    first = answer(model, words := ["user", "w5", "w9", "assistant"], 2)
    second = answer(model, [*words, *first, "user", "w7", "assistant"], 2)
    printed = capsys.readouterr()
    assert [line.split() for line in printed.out.splitlines()] == [first, second]
    assert printed.err.count("a second") == 2


def test_the_builders_files(tmp_path, capsys):
    assert_two_turns(tmp_path, capsys, "packed", "model.onnx")


def test_a_reply_ends_at_the_models_last_token():
    options, steps = Namespace(seed=0, max_tokens=9, temperature=0), iter([4, 7, 2])

    class Scripted:
        context, tokens = 99, ()

        def __call__(self, new):
            return np.eye(9)[[next(steps)]]

    assert list(CHAT["generate"](Scripted(), np.eye(9)[3], {7}, options)) == [3, 4]


@pytest.mark.parametrize(
    ("lacks", "arguments", "message"),
    [
        ("model.onnx", [], "has no .onnx file"),
        ("tokenizer.json", [], "no tokenizer.json"),
        ("", ["--file", "other.onnx"], "choose one of the models"),
        ("", ["--target", "abacus"], "abacus"),
    ],
)
def test_a_fault_is_named(tmp_path, lacks, arguments, message):
    folder = write(tmp_path / "chat", decoder())
    if lacks:
        Path(folder, lacks).unlink()
    with pytest.raises(SystemExit, match=message):
        CHAT["main"]([folder, "w5", *arguments])


def replies(capsys, folder, *arguments):
    CHAT["main"]([folder, *arguments, "--max-tokens", "2", "--target", "interp"])
    return [line.split() for line in capsys.readouterr().out.splitlines()]


def test_a_full_context_forgets_the_oldest_turn(tmp_path, capsys):
    folder = write(tmp_path, model := decoder())
    got = replies(capsys, folder, "w5 w9", "w7", "--context", "10", "--system", "w3")
    assert got[1] == answer(model, ["w2", "w3", "user", "w7", "assistant"], 2)  # "system" is the unknown word


def test_a_context_may_be_shorter_than_a_sliding_cache(tmp_path, capsys):
    folder = write(tmp_path, decoder(local_window_size=20, sliding_window_cache=1), sliding_window={"window_size": 20})
    assert replies(capsys, folder, "w5", "--context", "8") == [answer(decoder(), ["user", "w5", "assistant"], 2)]


def test_ctrl_c_ends_a_reply_and_not_the_conversation(tmp_path, capsys):
    def interrupted(*_):
        yield 5
        raise KeyboardInterrupt

    typed = mock.patch("builtins.input", side_effect=["w7", " ", "w8", EOFError])
    with typed, mock.patch.dict(CHAT["chat"].__globals__, generate=interrupted):
        assert replies(capsys, write(tmp_path, decoder())) == [["w5"], ["w5"]]


@pytest.mark.parametrize(
    ("template", "want"),
    [
        (None, [3, 5, 2]),
        ("{{ bos_token }} {%- generation %} {{ messages[0].content }}{% endgeneration -%} w9", [4, 5, 2, 9]),
    ],
)
def test_a_prompt_has_its_first_token_once(tmp_path, template, want):
    write(tmp_path, decoder(), chat_template=template, bos_token={"content": "w4"})
    first, text = {"SpecialToken": {"id": "w3", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}
    adding = {
        "type": "TemplateProcessing",
        "single": [first, text],
        "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
    }
    adding["special_tokens"] = {"w3": {"id": "w3", "ids": [3], "tokens": ["w3"]}}
    path = tmp_path / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"post_processor": adding}))
    tokenizer = (files := CHAT["Files"](tmp_path / "model.onnx")).tokenizer()
    assert CHAT["encoded"](files, tokenizer, [{"role": "user", "content": "w5 \udcff"}], 9) == want


def test_a_downloaded_model_needs_no_network(tmp_path):
    hub = mock.Mock(**{"list_repo_files.side_effect": OSError("no route")})
    with mock.patch.dict("sys.modules", huggingface_hub=hub):
        hub.snapshot_download.return_value = write(tmp_path, decoder())
        assert CHAT["locate"]("owner/name") == tmp_path / "model.onnx"
        hub.snapshot_download.side_effect = FileNotFoundError
        with pytest.raises(CHAT["ChatError"], match="no route"):
            CHAT["locate"]("owner/name")
