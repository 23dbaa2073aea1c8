"""A text file reads the same however it was saved, even when it is short and has a single accent."""

import pytest

from refcomp.frontend.files import read_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("text", ["", "# é\n", "# µ\n", "# À\n", 'x = "ü"\r', "def größe(): ...  # 5 €\r\n"])
def test_each_encoding(text, encoding, tmp_path):
    mark = "\ufeff" * (encoding.startswith("utf-16") and text != "")
    (file := tmp_path / "text").write_bytes((mark + text).encode(encoding))
    assert read_text(file) == text
