"""Builds what the `tokenizers` library runs from each kind of vocabulary, as transformers does."""

import json
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from gpt2_jax.errors import UserError, notice
from gpt2_jax.tokenizer import conversion
from gpt2_jax.tokenizer.base import END_OF_TEXT
from gpt2_jax.tokenizer.conversion import SPACE
from gpt2_jax.tokenizer.description import Description
from gpt2_jax.tokenizer.files import read_bytes, read_json, read_text, reading

Backend = tokenizers.Tokenizer

# What GPT-SW3 leaves out of a text, and what it takes for a space.
_SW3_UNPRINTED = r"[\x{0}-\x{8}\x{b}-\x{1f}\x{7f}-\x{a0}\x{ad}\x{200b}]"
_SW3_SPACES = "[\u2002\u2003\u2005\u2008\u2009\u200a\u202f\u3000\ufffc]"


def from_json(file: Path, described: Description) -> Backend:
    """Returns the backend of a tokenizer.json, which a class's options overrule in transformers."""
    stored, rows, family = read_json(file), described.rows, described.family
    added = stored.get("added_tokens") or []
    if rows is not None and (beyond := [t["content"] for t in added if t["id"] >= rows]):
        _left_out(beyond, rows)
        stored["added_tokens"] = [token for token in added if token["id"] < rows]
    backend = Backend.from_str(json.dumps(stored))
    splitter = backend.pre_tokenizer
    if family in ("GPT2", "Roberta") and isinstance(splitter, pre_tokenizers.ByteLevel):
        splitter.add_prefix_space = bool(described.options.get("add_prefix_space"))
    elif family == "Bert" and isinstance(backend.model, models.WordPiece):
        _split_as_bert(backend, described)
    elif family == "T5":
        _split_as_t5(backend, described)
    elif family == "Llama" and not isinstance(backend.decoder, decoders.ByteLevel):
        _split_as_llama(backend, described)
    return backend


def from_merges(file: Path, merges_file: Path, described: Description) -> Backend:
    """Returns the backend of a byte-pair vocabulary and its file of merges."""
    _require(file, described, ("", "GPT2", "GPTNeoX", "Roberta"))
    lines = read_text(merges_file).split("\n")
    if lines == [""]:  # even a vocabulary without merges has the line of its version
        raise UserError(f"{merges_file} is empty. Download or copy it again.")
    merges = [tuple(line.split()) for line in lines if line.strip() and line[:8] != "#version"]
    with reading(file, f"It or {merges_file.name}"):
        backend = Backend(models.BPE(read_json(file), merges))  # type: ignore[arg-type]
    prefix = bool(described.options.get("add_prefix_space"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
    backend.decoder = decoders.ByteLevel()
    return backend


def from_word_pieces(file: Path, described: Description) -> Backend:
    """Returns the backend of BERT's vocab.txt."""
    _require(file, described, ("Bert",))
    # Not splitlines or strip: the Chinese vocabulary has U+2028 as a token.
    names = [line.rstrip(" \t") for line in read_text(file).rstrip("\n").split("\n")]
    ids = {name: i for i, name in enumerate(names)}
    # Of a repeated token the last counts. The others keep their ids, or later ones would move.
    ids |= {f"[repeated {i}]": i for i, name in enumerate(names) if ids[name] != i}
    unknown = described.named["unk_token"].content
    if unknown not in ids:
        raise ValueError(f"no line of it is {unknown}")
    backend = Backend(models.WordPiece(ids, unk_token=unknown))
    backend.decoder = decoders.WordPiece()
    _split_as_bert(backend, described)
    return backend


def from_pieces(file: Path, described: Description) -> Backend:
    """Returns the backend of a SentencePiece model that a class of transformers wraps."""
    _require(file, described, ("", "T5", "Llama", "GPTSw3"))
    proto, family = conversion.parse(read_bytes(file)), described.family
    if family == "T5":
        backend = _t5(proto, described)
    elif family == "Llama":
        backend = Backend(conversion.model(proto, SPACE))
        steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
        _split_as_llama(backend, described)
        backend.add_tokens([AddedToken(p, normalized=False) for p in conversion.own_pieces(proto)])
    else:
        backend = conversion.backend(proto, keeps_space_sign=False)
    if family == "GPTSw3":
        spaces = normalizers.Replace(Regex(_SW3_SPACES), " ")
        _first(backend, normalizers.Replace(Regex(_SW3_UNPRINTED), ""), spaces, normalizers.NFC())
    else:
        backend.add_special_tokens(conversion.control_pieces(proto))
    if family == "" and described.options.get("do_lower_case"):
        _first(backend, normalizers.Lowercase())
    return backend


def add_tokens(backend: Backend, described: Description) -> None:
    """Has the added and the special tokens matched whole, with new ids where they need them."""
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    known |= {token.content for token in described.listed}
    special = [t for t in (*described.named.values(), *described.others) if t.content not in known]
    size, rows = backend.get_vocab_size(), described.rows
    tokens, beyond = [], []
    new: set[str] = set()
    for token in (*described.listed, *special):
        if backend.token_to_id(token.content) is None and token.content not in new:
            if rows is not None and size + len(new) >= rows:
                beyond.append(token.content)
                continue
            new.add(token.content)
        tokens.append(token)
    backend.add_tokens(tokens)
    # A class's default, which the model never had, is not worth a word.
    if rows is not None and (lost := [n for n in dict.fromkeys(beyond) if n != END_OF_TEXT]):
        _left_out(lost, rows)


def _left_out(names: list[str], rows: int) -> None:
    notice(
        f"The tokenizer names {', '.join(names[:5])}, for which the model's {rows:,} embeddings "
        "have no room. They are read as ordinary text."
    )


def _require(file: Path, described: Description, families: tuple[str, ...]) -> None:
    if described.family not in families:
        raise UserError(
            f"{file} belongs to transformers' {described.family[:60]}Tokenizer, whose way of "
            "splitting text is not known here. Have transformers write a tokenizer.json beside "
            "it: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)."
        )


def _first(backend: Backend, *edits: normalizers.Normalizer) -> None:
    """Puts edits before those that the backend makes."""
    later = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([*edits, *later])


def _split_as_bert(backend: Backend, described: Description) -> None:
    options = described.options
    backend.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=bool(options.get("tokenize_chinese_chars", True)),
        strip_accents=options.get("strip_accents"),
        lowercase=bool(options.get("do_lower_case", True)),
    )
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()


def _t5(proto: conversion.Proto, described: Description) -> Backend:
    scored = [(piece.piece, piece.score) for piece in proto.pieces]
    count = min(described.options.get("extra_ids", 100), 10_000)
    extra = [f"<extra_id_{i}>" for i in reversed(range(count))]
    extra = extra[: None if described.rows is None else max(described.rows - len(scored), 0)]
    scored += [(name, 0.0) for name in extra]
    backend = Backend(models.Unigram(scored, proto.trainer_spec.unk_id, False))
    if edits := proto.normalizer_spec.precompiled_charsmap:
        backend.normalizer = normalizers.Precompiled(edits)
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens(extra)
    _split_as_t5(backend, described)
    return backend


def _split_as_t5(backend: Backend, described: Description) -> None:
    words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
    backend.pre_tokenizer = pre_tokenizers.Sequence(words)
    # transformers 5 overlooks this option, and makes every capital of such a model unknown.
    if described.options.get("do_lower_case"):
        _first(backend, normalizers.Lowercase())


def _split_as_llama(backend: Backend, described: Description) -> None:
    scheme = "always" if described.options.get("legacy") else "first"
    if described.options.get("add_prefix_space") is False:
        scheme = "never"
    backend.normalizer = None
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
