"""Long texts are encoded in chunks, and must give the tokens of the whole."""

import io
from unittest import mock

import pytest
import sentencepiece
from hypothesis import given
from hypothesis import strategies as st

from gpt2_jax import tokenizer
from gpt2_jax.data import encode
from gpt2_jax.data.parts import DOCUMENT_START, LEARNED, Part, Then
from gpt2_jax.errors import UserError
from tests.data.helpers import byte_tokenizer, tokens_of, write

WORDS = ["the", " king", "'s", "'", " ", "  ", "\n", "\n\n", "12", "世界", "。", "!?", "é", "<a b>"]


@pytest.fixture(scope="module")
def shakespeare(shared):
    return (shared / "data/tinyshakespeare.txt").read_text()


@pytest.fixture(scope="module", params=["gpt2", "trained", "prefixed"])
def tok(request, gpt2, shakespeare, tmp_path_factory):
    if request.param == "gpt2":
        return gpt2.with_added(["<a b>"])
    if request.param == "trained":
        return tokenizer.train_sentencepiece([shakespeare[:20_000]], 500).with_added(["<a b>"])
    model = io.BytesIO()  # SentencePiece's defaults put a space first and join runs of spaces
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(shakespeare[:20_000].splitlines()),
        model_writer=model,
        vocab_size=300,
        model_type="bpe",
        minloglevel=2,
    )
    return tokenizer.load(write(tmp_path_factory.mktemp("sp") / "a.model", model.getvalue()))


@pytest.mark.slow
@given(words=st.lists(st.sampled_from(WORDS), min_size=150, max_size=400), size=st.integers(1, 300))
def test_chunks_give_the_tokens_of_the_whole(tok, words, size):
    whole = "".join(words)
    parts = [Part(whole[i : i + size], Then.MORE) for i in range(0, len(whole), size)]
    with mock.patch.object(encode, "CHUNK", 10):
        blocks = list(encode.encode([("", [*parts, Part("")])], tok))
    assert [i for block in blocks for i in block.ids] == [*tok.encode(whole), tok.eot_id]


@pytest.mark.slow
def test_a_real_file(shared, gpt2, shakespeare):
    ids = tokens_of(shared / "data/tinyshakespeare.txt", gpt2)
    assert len(ids) == 338_025 + 1
    assert ids[:-1] == gpt2.encode(shakespeare)


def test_one_long_line_without_spaces(tmp_path, gpt2):
    line = "吾輩は猫である。名前はまだ無い、" * 5000
    assert tokens_of(write(tmp_path / "a.txt", line), gpt2)[:-1] == gpt2.encode(line)


def test_a_chunked_reply_starts_one_document():
    part = Part("word " * 20_000, Then.END, DOCUMENT_START | LEARNED)
    [(_, flags)] = encode.encode([("", [part])], byte_tokenizer())
    assert flags.tolist() == [DOCUMENT_START | LEARNED] + [LEARNED] * 100_000


def test_an_endless_word_is_refused(tmp_path):
    with pytest.raises(UserError, match="a.txt has more than 1,048,576 characters without"):
        tokens_of(write(tmp_path / "a.txt", "ACGT" * 300_000))
