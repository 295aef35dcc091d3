"""Tells whether the first version of the reading would make the same tokens of a corpus.

A run that records version 1 stays in format 1. Both versions are simply run side by side, without
tokenizing, so no rule has to say when it makes a difference.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from gpt2_jax.data import cache, notices
from gpt2_jax.data import corpus as corpora
from gpt2_jax.data.corpus import Corpus
from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import Tokenizer


def agree(old: Sequence[Corpus], new: Sequence[Corpus], tokenizer: Tokenizer, root: Path) -> bool:
    """Whether each corpus of `old` has the parts of that of `new`."""
    if [one.entries for one in old] != [one.entries for one in new]:
        return False
    if sum(file.stat().st_size for one in new for file in one.files) < corpora.QUICK_BYTES:
        return _same_parts(old, new, tokenizer)
    note = cache.note(root, "as version 1", *(corpora.key(one, tokenizer, root) for one in new))
    if not note.is_file():
        cache.remember(note, str(_same_parts(old, new, tokenizer)))
    return note.read_bytes() == b"True"


def _same_parts(old: Sequence[Corpus], new: Sequence[Corpus], tokenizer: Tokenizer) -> bool:
    def parts(corpus: Corpus) -> Iterator[object]:
        for _, found in corpora.sources(corpus, tokenizer):
            for content, then, flags in found:
                yield content if isinstance(content, str) else content.tobytes(), then, flags

    with notices.kept(shown=False):
        try:
            return all(
                first == second
                for pair in zip(old, new, strict=True)
                for first, second in itertools.zip_longest(*map(parts, pair))
            )
        except UserError:
            return False
