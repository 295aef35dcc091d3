"""Writes a corpus as nanoGPT's token file."""

import shutil
from pathlib import Path

from ml_collections import ConfigDict

from gpt2_jax.data import cache, corpus, dataset
from gpt2_jax.errors import UserError, notice
from gpt2_jax.storage import atomic
from gpt2_jax.tokenizer import Tokenizer


def check_output(output: Path) -> None:
    if output.is_dir() or output.suffix.lower() != ".bin":
        raise UserError(
            f"The output must be a file that ends in .bin, such as tokens.bin, and {output} is "
            "not. Training tells the format by that extension."
        )


def write_bin(data: ConfigDict, tokenizer: Tokenizer, output: Path) -> cache.Cached:
    if tokenizer.vocab_size > 1 << 16:
        raise UserError(
            f"A .bin file holds 16-bit ids, so at most 65,536 tokens, and this vocabulary has "
            f"{tokenizer.vocab_size:,}. Give the text itself as data.train; it is cached too."
        )
    found = corpus.locate(data.train, dataset.reading_options(data))
    rest = dataset.without(found, [output], "--output")
    if found.files and not rest.files:
        raise UserError(f"{output} is the input too. Choose another --output.")
    with atomic.new_file(output) as partial:
        partial.touch()  # a place that cannot be written shows before the long work
        cached = corpus.tokenized(rest, tokenizer, dataset.cache_root(data))
        shutil.copyfile(cached.folder / cache.TOKENS, partial)
    if cached.flags is not None:
        notice(
            "A .bin file has no loss mask, so training on it learns the prompts too. To learn "
            f"only the replies, give {data.train} itself as data.train."
        )
    return cached
