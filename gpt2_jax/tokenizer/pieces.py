"""SentencePiece vocabularies: running one, learning one, and giving one to transformers."""

import io
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import AddedToken, decoders, models, normalizers

from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer.base import (
    END_OF_TEXT,
    Tokenizer,
    decode_around,
    not_for_openai,
    transformers_files,
)

PIECES_FILE = "sentencepiece.model"

_SPACE = "\u2581"  # how SentencePiece writes a space
_Piece = ModelProto.SentencePiece


class SentencePiece(Tokenizer):
    kind = "sentencepiece"

    def __init__(self, model: bytes, end: str, added: Iterable[str] = ()) -> None:
        self._model, self._end, self._proto = model, end, ModelProto.FromString(model)
        self._backend = sentencepiece.SentencePieceProcessor(model_proto=model)
        ids = {piece.piece: i for i, piece in enumerate(self._proto.pieces)}
        new = [token for token in dict.fromkeys([end, *added]) if token not in ids]
        ids |= {token: i for i, token in enumerate(new, len(ids))}
        self.vocab_size, self.eot_id = len(ids), ids[end]
        self.added_tokens = tuple(token for token in new if token != end)
        self._markers = {ids[token]: token for token in [end, *new]}
        self._fixed = {token: [i] for i, token in self._markers.items()}
        self._fixed[END_OF_TEXT] = [self.eot_id]
        spec = self._proto.normalizer_spec
        edits = spec.precompiled_charsmap or spec.add_dummy_prefix or spec.remove_extra_whitespaces
        if self._proto.trainer_spec.byte_fallback and not edits:
            # The one character that such a model would not give back.
            self._fixed[_SPACE] = [ids[f"<0x{byte:02X}>"] for byte in _SPACE.encode()]
        longest_first = sorted(self._fixed, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def _encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        split = [self._splitter.split(text) for text in texts]  # text, marker, text, ...
        plain = [part for parts in split for part in parts[::2]]
        threads = min(len(plain), os.cpu_count() or 1)
        encoded = iter(self._backend.encode(plain, num_threads=threads) if plain else ())
        rows: list[list[int]] = [[] for _ in texts]
        for row, parts in zip(rows, split, strict=True):
            for i, part in enumerate(parts):
                row += self._fixed[part] if i % 2 else next(encoded)
        return rows

    def decode(self, ids: Iterable[int]) -> str:
        return decode_around(self._markers, self._backend.decode, ids, self.vocab_size)

    def with_added(self, tokens: Iterable[str]) -> Tokenizer:
        new = [token for token in tokens if token != END_OF_TEXT]
        return SentencePiece(self._model, self._end, [*self.added_tokens, *new])

    def _vocabulary(self) -> list[Any]:
        pieces = [[piece.piece, piece.score, piece.type] for piece in self._proto.pieces]
        return [pieces, self.added_tokens]

    def files(self) -> dict[str, bytes]:
        return self._manifest() | {PIECES_FILE: self._model}

    def huggingface_files(
        self, context: int | None = None, dialogue: Mapping[str, str] | None = None
    ) -> dict[str, bytes]:
        backend = _converted(self._proto, keeps_space_sign=_SPACE in self._fixed)
        backend.add_special_tokens([self._end])
        backend.add_tokens([AddedToken(token, normalized=False) for token in self.added_tokens])
        return self.files() | transformers_files(backend, self._end, "PreTrainedTokenizerFast")

    def openai_files(self) -> dict[str, bytes]:
        raise not_for_openai("a SentencePiece vocabulary")


def _converted(proto: Any, keeps_space_sign: bool) -> tokenizers.Tokenizer:
    """A SentencePiece model as the `tokenizers` library runs it, with real spaces in its pieces."""
    trainer, spec = proto.trainer_spec, proto.normalizer_spec
    names = [piece.piece.replace(_SPACE, " ") for piece in proto.pieces]
    ids = {name: i for i, name in enumerate(names)}
    pieces = dict(zip(names, proto.pieces, strict=True))
    scores = {name: piece.score for name, piece in pieces.items() if piece.type == _Piece.NORMAL}
    unknown = next(name for name in names if pieces[name].type == _Piece.UNKNOWN)
    model: models.Model
    if trainer.model_type == trainer.BPE:
        merges = [
            (name[:i], name[i:])
            for name in sorted(scores, key=lambda name: -scores[name])
            for i in range(1, len(name))
            if name[:i] in scores and name[i:] in scores
        ]
        model = models.BPE(
            ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback
        )
    elif trainer.model_type == trainer.UNIGRAM:
        # The low score keeps a control piece from matching text that spells it.
        scored = [(name, scores.get(name, -1e4)) for name in names]
        model = models.Unigram(scored, ids[unknown], trainer.byte_fallback)
    else:
        raise UserError(
            "transformers runs only BPE and unigram SentencePiece models. Choose orbax."
        )
    edits: list[Any] = []
    if spec.precompiled_charsmap:
        edits.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if not keeps_space_sign:
        edits.append(normalizers.Replace(_SPACE, " "))
    if spec.remove_extra_whitespaces:
        edits.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z|(?<= ) +"), ""))
    steps: list[Any] = [decoders.ByteFallback(), decoders.Fuse()]
    if spec.add_dummy_prefix:
        edits.append(normalizers.Prepend(" "))
        steps.append(decoders.Strip(" ", left=1))
    backend = tokenizers.Tokenizer(model)
    backend.normalizer, backend.decoder = normalizers.Sequence(edits), decoders.Sequence(steps)
    own = [name for name in names if pieces[name].type == _Piece.USER_DEFINED]
    backend.add_tokens([AddedToken(name, normalized=False) for name in own])
    return backend


def train_sentencepiece(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """A vocabulary of exactly `vocab_size` that gives any text back unchanged."""
    parts = (part for text in texts for part in text.split(END_OF_TEXT))
    # The trainer drops long lines, so they are cut.
    lines = [line for part in parts for line in re.findall(r"[^\n]{1,1000}", part) if line.strip()]
    if not lines:
        raise UserError("There is no text to learn a vocabulary from. Check data.train.")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            vocab_size=vocab_size,
            model_type="bpe",  # no rounding takes part, so every machine learns the same pieces
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            add_dummy_prefix=False,
            byte_fallback=True,
            bos_id=-1,
            eos_id=1,
            eos_piece=END_OF_TEXT,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        if most := re.search(r"<= (\d+)", str(error).partition("too high")[2]):
            reason = f"the text is too short for so many. Set model.vocab_size to {most[1]} or less"
        elif least := re.search(r"\d+ vs (\d+)", str(error)):
            reason = f"its characters alone need more. Set model.vocab_size above {least[1]}"
        else:
            reason = f"{error}. Check data.train and model.vocab_size"
        raise UserError(f"Cannot learn a vocabulary of {vocab_size} tokens: {reason}.") from None
    return SentencePiece(model.getvalue(), END_OF_TEXT)
