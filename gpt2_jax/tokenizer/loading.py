"""Finds a tokenizer among the files of any format, and reads it."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]
from tokenizers import AddedToken, decoders, models, pre_tokenizers

from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer.base import END_OF_TEXT, MANIFEST, Tokenizer
from gpt2_jax.tokenizer.huggingface import HuggingFace
from gpt2_jax.tokenizer.pieces import PIECES_FILE, SentencePiece

MAX_FILE_BYTES = 256 << 20

# transformers' files beside a vocabulary, each of which a model may lack.
SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "generation_config.json",
    "chat_template.jinja",
)
# The files that make a vocabulary, best first.
VOCABULARIES = (
    ("tokenizer.json",),
    ("vocab.json", "merges.txt"),
    ("encoder.json", "vocab.bpe"),
    ("spiece.model",),
    ("tokenizer.model",),
)
FILES = (MANIFEST, *SETTINGS_FILES, *(name for names in VOCABULARIES for name in names))

_MERGES_OF = {"vocab.json": "merges.txt", "encoder.json": "vocab.bpe"}
_END_NAMES = (END_OF_TEXT, "</s>", "<|end_of_text|>", "<eos>", "[EOS]", "[SEP]")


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
    files = [folder / MANIFEST, folder / "tokenizer.json"]
    files += [folder / name for name, merges in _MERGES_OF.items() if (folder / merges).is_file()]
    return next(filter(Path.is_file, [*files, *sorted(folder.glob("*.model"))]), None)


def _load_file(file: Path, eot_id: int | None) -> Tokenizer:
    if file.name == MANIFEST:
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
    return HuggingFace(backend, _end_token(backend.get_vocab(), file, eot_id))


def _load_own(file: Path) -> Tokenizer:
    fields = json.loads(_text(file))
    if fields["format"] != 1:
        raise UserError(f"{file} was written by a newer gpt2_jax. Upgrade to read it.")
    if fields["kind"] == SentencePiece.kind:
        model = _bytes(file.with_name(PIECES_FILE))
        names = [*(piece.piece for piece in ModelProto.FromString(model).pieces), END_OF_TEXT]
        return SentencePiece(model, names[fields["eot_id"]], fields["added_tokens"])
    backend = tokenizers.Tokenizer.from_str(_text(file.with_name("tokenizer.json")))
    return HuggingFace(backend, backend.get_added_tokens_decoder()[fields["eot_id"]].content)


def _load_pieces(file: Path, eot_id: int | None, added: list[AddedToken]) -> Tokenizer:
    model = _bytes(file)
    ids = {piece.piece: i for i, piece in enumerate(ModelProto.FromString(model).pieces)}
    if not ids:
        raise ValueError("it holds no pieces")
    return SentencePiece(model, _end_token(ids, file, eot_id), [t.content for t in added])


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
