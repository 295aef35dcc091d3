import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2_jax import UserError
from gpt2_jax.generation import copying, sample_files
from gpt2_jax.generation.text import TextStream
from gpt2_jax.weights.resolve import resolve

gpt2 = functools.cache(lambda: resolve("124M").tokenizer())


def streamed(ids, stops=(), least=0):
    stream, numbered = TextStream(gpt2(), [13], stops), enumerate(ids, 1)
    return [
        stream.add(token, i == len(ids), i > least) for i, token in numbered if not stream.finish
    ]


def spelled(*parts):
    return [i for part in parts for i in gpt2().encode(part)]


@given(st.text("ab 🌍👩‍🚀日本語é\n", min_size=1))
def test_pieces_are_whole_characters(text):
    ids = gpt2().encode(text)
    assert "".join(streamed(ids)) == text
    assert text.startswith("".join(streamed(ids[:-1])))


@pytest.mark.parametrize("stops", [["ell", "lo"], ["lo", "ell"]])
def test_of_two_stops_in_one_token_the_earlier_counts(stops):
    assert "".join(streamed(gpt2().encode("hello world"), stops)) == "h"


@given(st.text("abc ", max_size=30), st.lists(st.text("abc ", min_size=1, max_size=4), max_size=1))
def test_text_ends_before_a_stop_that_spans_tokens(text, stops):
    assert "".join(streamed(spelled(*text), stops)) == (text.split(stops[0])[0] if stops else text)


@pytest.mark.parametrize(
    "parts, expected",
    [
        (["one<|endoftext|>two"], "one"),
        (["<|", "startoftext|>one<|", "endoftext|>\n<|startoftext|>two"], "one"),
        (["one<|endof"], "one"),
        (["a <| b <"], "a <| b <"),
    ],
)
def test_markers_never_show(parts, expected):
    assert "".join(streamed(spelled(*parts))) == expected


@given(st.text("ab", max_size=12), st.text("ab", min_size=1, max_size=3), st.integers(0, 12))
def test_a_stop_counts_only_if_it_ends_after_the_least_tokens(text, stop, least):
    place = text.find(stop, max(0, least - len(stop) + 1))
    assert "".join(streamed(spelled(*text), [stop], least)) == (
        text[:place] if place >= 0 else text
    )


@given(st.lists(st.integers(0, 1), max_size=40), st.lists(st.integers(0, 1), max_size=200))
def test_copied_share_against_a_plain_search(sample, corpus):
    starts = [i for i in range(len(sample) - 7) if bytes(sample[i : i + 8]) in bytes(corpus)]
    expected = len({i + j for i in starts for j in range(8)}) / max(len(sample), 1)
    assert copying.copied_shares([sample], np.array(corpus, np.uint16)) == [pytest.approx(expected)]


def test_a_copy_across_two_blocks_is_found():
    corpus = np.zeros(2**20 + 100, np.uint16)
    corpus[2**20 - 4 : 2**20 + 4] = range(1, 9)
    assert copying.copied_shares([range(1, 17), [5] * 9], corpus) == [0.5, 0]


def test_the_work_on_repetitive_text_does_not_grow_with_the_samples(monkeypatch):
    """Counts the values that are searched for. Every sample repeats a part of the corpus."""
    corpus, searched = np.tile(np.arange(5000, dtype=np.uint16), 4), []
    for name, real in {"isin": np.isin, "searchsorted": np.searchsorted}.items():

        def counted(a, b, real=real, name=name, **options):
            searched.append(len(b) + len(a) * (name == "isin"))
            return real(a, b, **options)

        monkeypatch.setattr(np, name, counted)
    samples = [range(start, start + 20) for start in range(0, 4900, 10)]
    assert set(copying.copied_shares(samples, corpus)) == {1}
    assert sum(searched) < 4 * len(corpus) and copying.copied_shares([], corpus) == []


def test_prompt_files(tmp_path):
    (file := tmp_path / "prompts.txt").write_bytes(b"\xef\xbb\xbfone\r\n\r\ntwo\rthree")
    assert sample_files.read_prompts(file) == ["one", "two", "three"]
    for content, cause in ((b" \n", "empty"), ("é".encode("utf-16"), "not UTF-8")):
        file.write_bytes(content)
        with pytest.raises(UserError, match=cause):
            sample_files.read_prompts(file)
