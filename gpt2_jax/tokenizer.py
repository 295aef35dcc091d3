"""Text to ids and back, with any Hugging Face vocabulary or a SentencePiece model."""

import abc
import functools
import hashlib
import io
import itertools
import json
import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers

from gpt2_jax.errors import UserError

END_OF_TEXT = "<|endoftext|>"
MAX_FILE_BYTES = 256 << 20

_MANIFEST = "gpt2_jax_tokenizer.json"
_PIECES = "sentencepiece.model"
_MERGES_OF = {"vocab.json": "merges.txt", "encoder.json": "vocab.bpe"}
_END_NAMES = (END_OF_TEXT, "</s>", "<|end_of_text|>", "<eos>", "[EOS]", "[SEP]")
_SPACE = "\u2581"  # how SentencePiece writes a space
_Piece = ModelProto.SentencePiece
# Part of every fingerprint, so it can never change. Its ids show how text is normalized and
# split, which the libraries' own descriptions spell differently from version to version.
_PROBE = (
    "It's  12345 Caf\xe9s,\tcafe\u0301!\n\n \ufb01ne \uff21 \u4e16\u754c\u3002\U0001f30d a_b-c "
)


class Tokenizer(abc.ABC):
    """A vocabulary with its end-of-text id. It never changes: `with_added` makes another."""

    kind: str
    vocab_size: int
    eot_id: int
    added_tokens: tuple[str, ...]

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        """Encodes on all cores, and adds no special tokens."""
        try:
            for text in texts:
                text.encode()
        except UnicodeEncodeError as error:
            near = error.object[max(0, error.start - 20) : error.end + 20]
            raise UserError(f"The text {near!a} is not valid Unicode. Give it as UTF-8.") from None
        return self._encode_batch(texts)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids, whichever files they came from."""
        probes = [_PROBE, *(f"a {token} b{token}c" for token in self.added_tokens)]
        meaning = [self._vocabulary(), self.eot_id, self.encode_batch(probes)]
        return hashlib.sha256(json.dumps(meaning).encode()).hexdigest()

    @abc.abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """Markers are spelled out, and ids outside the vocabulary give no text."""

    @abc.abstractmethod
    def with_added(self, tokens: Iterable[str]) -> "Tokenizer":
        """Gives the next free ids to those of `tokens` that the vocabulary lacks."""

    @abc.abstractmethod
    def files(self) -> dict[str, bytes]:
        """Our own stored form, by file name."""

    @abc.abstractmethod
    def huggingface_files(self) -> dict[str, bytes]:
        """What `AutoTokenizer.from_pretrained` needs to give the same ids."""

    @abc.abstractmethod
    def openai_files(self) -> dict[str, bytes]:
        """`encoder.json` and `vocab.bpe`."""

    @abc.abstractmethod
    def _encode_batch(self, texts: Sequence[str]) -> list[list[int]]: ...

    @abc.abstractmethod
    def _vocabulary(self) -> list[Any]:
        """The tokens in the order of their ids, and what ranks them."""

    def _manifest(self) -> dict[str, bytes]:
        fields = {"kind": self.kind, "eot_id": self.eot_id, "added_tokens": self.added_tokens}
        return {_MANIFEST: json.dumps({"format": 1, **fields}, indent=2).encode()}


class _HuggingFace(Tokenizer):
    kind = "tokenizers"

    def __init__(self, backend: tokenizers.Tokenizer, end: str) -> None:
        backend.no_padding()
        backend.no_truncation()
        backend.post_processor = None
        if getattr(backend.model, "dropout", None):
            backend.model.dropout = None
        if end not in {token.content for token in backend.get_added_tokens_decoder().values()}:
            backend.add_special_tokens([end])
        self._backend, self._end = backend, end
        self._markers = {i: t.content for i, t in backend.get_added_tokens_decoder().items()}
        ids = backend.get_vocab()
        self.eot_id, self.vocab_size = ids[end], max(ids.values()) + 1
        base = backend.get_vocab_size(with_added_tokens=False)
        self.added_tokens = tuple(
            token for i, token in sorted(self._markers.items()) if i >= base and token != end
        )

    def _encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        texts = [text.replace(END_OF_TEXT, self._end) for text in texts]
        return [row.ids for row in self._backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Iterable[int]) -> str:
        decode = functools.partial(self._backend.decode, skip_special_tokens=False)
        # The byte-level decoder would take the accented letters of an added token for bytes.
        by_bytes = isinstance(self._backend.decoder, decoders.ByteLevel)
        return _decode_around(self._markers if by_bytes else {}, decode, ids, self.vocab_size)

    def with_added(self, tokens: Iterable[str]) -> Tokenizer:
        new = [t for t in tokens if t != END_OF_TEXT and self._backend.token_to_id(t) is None]
        if not new:
            return self
        backend = tokenizers.Tokenizer.from_str(self._backend.to_str())
        backend.add_tokens([AddedToken(token, normalized=False) for token in new])
        return _HuggingFace(backend, self._end)

    def _vocabulary(self) -> list[Any]:
        model = json.loads(self._backend.to_str())["model"]
        tokens = [self._backend.id_to_token(i) for i in range(self.vocab_size)]
        unigram = model["vocab"] if model["type"] == "Unigram" else []
        return [tokens, model.get("merges", [round(score, 3) for _, score in unigram])]

    def files(self) -> dict[str, bytes]:
        return self._manifest() | {"tokenizer.json": self._backend.to_str().encode()}

    def huggingface_files(self) -> dict[str, bytes]:
        if not self._is_like_gpt2():
            return _transformers_files(self._backend, self._end, "PreTrainedTokenizerFast")
        vocab, merges = self._gpt2_files()
        files = _transformers_files(self._backend, self._end, "GPT2Tokenizer")
        return files | {"vocab.json": vocab, "merges.txt": merges}

    def openai_files(self) -> dict[str, bytes]:
        if self.added_tokens:
            raise _not_for_openai(f"added tokens ({', '.join(self.added_tokens[:5])})")
        if not self._is_like_gpt2():
            raise _not_for_openai("a tokenizer that splits or ends text otherwise than GPT-2's")
        return dict(zip(("encoder.json", "vocab.bpe"), self._gpt2_files(), strict=True))

    def _is_like_gpt2(self) -> bool:
        backend, splitter = self._backend, self._backend.pre_tokenizer
        return (
            isinstance(backend.model, models.BPE)
            and not backend.model.ignore_merges
            and backend.model.token_to_id(END_OF_TEXT) == self.eot_id
            and backend.normalizer is None
            and isinstance(splitter, pre_tokenizers.ByteLevel)
            and splitter.use_regex
            and not splitter.add_prefix_space
        )

    def _gpt2_files(self) -> tuple[bytes, bytes]:
        model = json.loads(self._backend.to_str())["model"]
        merges = "".join(f"{left} {right}\n" for left, right in model["merges"])
        return json.dumps(model["vocab"]).encode(), f"#version: 0.2\n{merges}".encode()


class _SentencePiece(Tokenizer):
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
        return _decode_around(self._markers, self._backend.decode, ids, self.vocab_size)

    def with_added(self, tokens: Iterable[str]) -> Tokenizer:
        new = [token for token in tokens if token != END_OF_TEXT]
        return _SentencePiece(self._model, self._end, [*self.added_tokens, *new])

    def _vocabulary(self) -> list[Any]:
        pieces = [[piece.piece, piece.score, piece.type] for piece in self._proto.pieces]
        return [pieces, self.added_tokens]

    def files(self) -> dict[str, bytes]:
        return self._manifest() | {_PIECES: self._model}

    def huggingface_files(self) -> dict[str, bytes]:
        backend = _converted(self._proto, keeps_space_sign=_SPACE in self._fixed)
        backend.add_special_tokens([self._end])
        backend.add_tokens([AddedToken(token, normalized=False) for token in self.added_tokens])
        return self.files() | _transformers_files(backend, self._end, "PreTrainedTokenizerFast")

    def openai_files(self) -> dict[str, bytes]:
        raise _not_for_openai("a SentencePiece vocabulary")


def _decode_around(
    markers: dict[int, str], decode: Callable[[list[int]], str], ids: Iterable[int], size: int
) -> str:
    runs = itertools.groupby((int(i) for i in ids if 0 <= i < size), markers.__contains__)
    return "".join(
        "".join(markers[i] for i in run) if marked else decode(list(run)) for marked, run in runs
    )


def _not_for_openai(what: str) -> UserError:
    return UserError(f"OpenAI's format cannot hold {what}. Choose huggingface or orbax.")


def _transformers_files(backend: tokenizers.Tokenizer, end: str, name: str) -> dict[str, bytes]:
    config = {
        "tokenizer_class": name,
        "bos_token": end,
        "eos_token": end,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return {
        "tokenizer.json": backend.to_str().encode(),
        "tokenizer_config.json": json.dumps(config, indent=2).encode(),
    }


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


def present(folder: Path) -> bool:
    return _main_file(folder) is not None


def load(path: Path, eot_id: int | None = None) -> Tokenizer:
    """The tokenizer in a folder or file. `eot_id` is what a model's config says, if anything."""
    file = _main_file(path) if path.is_dir() else path
    if file is None or not file.is_file():
        raise UserError(
            f"There is no tokenizer at {path}. Give a tokenizer.json, a SentencePiece .model, or a "
            "folder with one of them, with vocab.json and merges.txt, or with encoder.json and "
            "vocab.bpe."
        )
    for vocab, merges in _MERGES_OF.items():
        file = file.with_name(vocab) if file.name == merges else file
    try:
        return _load_file(file, eot_id)
    except UserError:
        raise
    except Exception as error:  # `tokenizers` raises nothing narrower
        raise UserError(
            f"Cannot read the tokenizer {file}: {str(error)[:200]}. It or a file beside it is "
            "damaged or is no tokenizer; copy or download it again."
        ) from error


def _main_file(folder: Path) -> Path | None:
    files = [folder / _MANIFEST, folder / "tokenizer.json"]
    files += [folder / name for name, merges in _MERGES_OF.items() if (folder / merges).is_file()]
    return next(filter(Path.is_file, [*files, *sorted(folder.glob("*.model"))]), None)


def _load_file(file: Path, eot_id: int | None) -> Tokenizer:
    if file.name == _MANIFEST:
        return _load_own(file)
    if file.suffix.lower() == ".model":
        return _load_pieces(file, eot_id, _added_beside(file))
    if file.name in _MERGES_OF:
        lines = _text(file.with_name(_MERGES_OF[file.name])).splitlines()
        merges = [tuple(line.split(" ")) for line in lines if line and line[:8] != "#version"]
        backend = tokenizers.Tokenizer(models.BPE(json.loads(_text(file)), merges))  # type: ignore
        prefix = bool(_beside(file, "tokenizer_config.json").get("add_prefix_space"))
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefix)
        backend.decoder = decoders.ByteLevel()
        backend.add_tokens(_added_beside(file))
    else:
        backend = tokenizers.Tokenizer.from_str(_text(file))
    return _HuggingFace(backend, _end_token(backend.get_vocab(), file, eot_id))


def _load_own(file: Path) -> Tokenizer:
    fields = json.loads(_text(file))
    if fields["format"] != 1:
        raise UserError(f"{file} was written by a newer gpt2_jax. Upgrade to read it.")
    if fields["kind"] == _SentencePiece.kind:
        model = _bytes(file.with_name(_PIECES))
        names = [*(piece.piece for piece in ModelProto.FromString(model).pieces), END_OF_TEXT]
        return _SentencePiece(model, names[fields["eot_id"]], fields["added_tokens"])
    backend = tokenizers.Tokenizer.from_str(_text(file.with_name("tokenizer.json")))
    return _HuggingFace(backend, backend.get_added_tokens_decoder()[fields["eot_id"]].content)


def _load_pieces(file: Path, eot_id: int | None, added: list[AddedToken]) -> Tokenizer:
    model = _bytes(file)
    ids = {piece.piece: i for i, piece in enumerate(ModelProto.FromString(model).pieces)}
    if not ids:
        raise ValueError("it holds no pieces")
    return _SentencePiece(model, _end_token(ids, file, eot_id), [t.content for t in added])


def _end_token(ids: dict[str, int], file: Path, eot_id: int | None) -> str:
    # Models with their own vocabulary often keep GPT-2's 50256 in their config, where it is an
    # ordinary word. So the id counts only if it names something that looks like a marker.
    names = [name for name, i in ids.items() if i == eot_id and re.fullmatch(r"<.+>|\[.+\]", name)]
    for config in ("tokenizer_config.json", "special_tokens_map.json"):
        token = _beside(file, config).get("eos_token")
        names.append(token["content"] if isinstance(token, dict) else token or END_OF_TEXT)
    return next((name for name in [*names, *_END_NAMES] if name in ids), END_OF_TEXT)


def _added_beside(file: Path) -> list[AddedToken]:
    """The added tokens that transformers lists outside a vocabulary, in the order of their ids."""
    listed = {i: {"content": name} for name, i in _beside(file, "added_tokens.json").items()}
    described = _beside(file, "tokenizer_config.json").get("added_tokens_decoder", {})
    listed |= {int(i): fields for i, fields in described.items()}
    return [AddedToken(**listed[i]) for i in sorted(listed)]


def _beside(file: Path, name: str) -> dict[str, Any]:
    return json.loads(_text(file.with_name(name))) if file.with_name(name).is_file() else {}


def _text(file: Path) -> str:
    return _bytes(file).decode("utf-8-sig")


def _bytes(file: Path) -> bytes:
    if file.stat().st_size > MAX_FILE_BYTES:
        raise UserError(
            f"{file} is larger than {MAX_FILE_BYTES >> 20} MiB, the limit for a tokenizer. "
            "Check that it is the right file."
        )
    return file.read_bytes()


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
    return _SentencePiece(model.getvalue(), END_OF_TEXT)
