"""A tokenizer whose ids can be read by eye, and short ways to open a corpus."""

import functools
import io
import itertools
import json
import tempfile
from pathlib import Path

import tokenizers

from gpt2_jax import config, tokenizer
from gpt2_jax.config.keys import Config
from gpt2_jax.data.dataset import open_corpus, open_dataset

EOT = "<|endoftext|>"


def save_byte_vocabulary(folder, size=257):
    """One token a byte, end of text as 256, and unused tokens up to `size`."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names = [*alphabet, EOT, *(f"unused{i}" for i in range(257, size))]
    folder.mkdir(exist_ok=True)
    (folder / "vocab.json").write_text(json.dumps({name: i for i, name in enumerate(names)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    return folder


@functools.cache
def byte_tokenizer(size=257):
    with tempfile.TemporaryDirectory() as folder:
        return tokenizer.load(save_byte_vocabulary(Path(folder), size))


def data_config(**keys):
    keys = {
        "seq_len": 1024,
        "examples": False,
        "holdout": "end",
        "validation_fraction": 0.05,
    } | keys
    changes = {f"data.{name}": value for name, value in keys.items()}
    return config.checked(Config().changed(changes)).data


def tokens_of(path, tok=None, **keys):
    return open_corpus(path, tok or byte_tokenizer(), data_config(**keys)).stream().tolist()


def documents_of(path, **keys):
    *documents, rest = byte_tokenizer().decode(tokens_of(path, **keys)).split(EOT)
    assert rest == ""
    return documents


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def json_lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def saved(save):
    """The bytes that a writer gives."""
    save(out := io.BytesIO())
    return out.getvalue()


def opened(file, tok=None, **keys):
    keys = {"train": file, "validation_fraction": 0} | keys
    return open_dataset(data_config(**keys), tok or byte_tokenizer())


def examples_of(split, tok=None):
    """Each sequence's text without its last end marker, with [[ ]] around what is not learned."""
    texts = []
    for index in range(split.sequences):
        runs = itertools.groupby(zip(*split.sequence(index, False), strict=True), lambda p: p[1])
        pieces = ((own, (tok or byte_tokenizer()).decode(i for i, _ in run)) for own, run in runs)
        texts.append("".join(text if own else f"[[{text}]]" for own, text in pieces))
    return [text.removesuffix(EOT) for text in texts]
