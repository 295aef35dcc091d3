"""Converts a SentencePiece model into one that the `tokenizers` library runs."""

import functools
import re
from typing import Any

import tokenizers
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from gpt2_jax.errors import UserError

SPACE = "\u2581"  # how SentencePiece writes a space

Proto = Any  # a ModelProto, whose class is made at run time

# What we read of sentencepiece_model.proto: each field's number, type and default. The library's
# own generated modules refuse a protobuf older than their generator, such as Kaggle's.
_MESSAGES: dict[str, dict[str, tuple[int, str, str]]] = {
    "Piece": {"piece": (1, "string", ""), "score": (2, "float", ""), "type": (3, "int32", "1")},
    "TrainerSpec": {
        "model_type": (3, "int32", "1"),
        "byte_fallback": (35, "bool", ""),
        "unk_id": (40, "int32", ""),
        "bos_id": (41, "int32", "1"),
        "eos_id": (42, "int32", "2"),
    },
    "NormalizerSpec": {
        "precompiled_charsmap": (2, "bytes", ""),
        "add_dummy_prefix": (3, "bool", "true"),
        "remove_extra_whitespaces": (4, "bool", "true"),
    },
    "ModelProto": {
        "pieces": (1, "Piece", ""),
        "trainer_spec": (2, "TrainerSpec", ""),
        "normalizer_spec": (3, "NormalizerSpec", ""),
    },
}
_NORMAL, _UNKNOWN, _CONTROL, _USER_DEFINED = 1, 2, 3, 4  # types of pieces
_UNIGRAM, _BPE = 1, 2  # types of models


@functools.cache
def _model_class() -> Any:
    Field = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="pieces.proto")
    for title, fields in _MESSAGES.items():
        message = file.message_type.add(name=title)
        for name, (number, kind, default) in fields.items():
            nested = kind in _MESSAGES
            message.field.add(
                name=name,
                number=number,
                label=Field.LABEL_REPEATED if name == "pieces" else Field.LABEL_OPTIONAL,
                type=getattr(Field, "TYPE_MESSAGE" if nested else f"TYPE_{kind.upper()}"),
                type_name=f".{kind}" if nested else None,
                default_value=default or None,
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("ModelProto"))


def parse(model: bytes) -> Proto:
    proto = _model_class().FromString(model)
    if not proto.pieces:
        raise ValueError("it holds no pieces")
    return proto


def control_pieces(proto: Proto) -> list[str]:
    return [piece.piece for piece in proto.pieces if piece.type == _CONTROL]


def named_pieces(proto: Proto) -> dict[str, str]:
    """Returns the special pieces by transformers' names for their roles."""
    ids = {role: getattr(proto.trainer_spec, f"{role}_id") for role in ("bos", "eos", "unk")}
    return {f"{role}_token": proto.pieces[i].piece for role, i in ids.items() if i >= 0}


def own_pieces(proto: Proto) -> list[str]:
    """Returns the pieces that the model's maker chose. They are never split or merged."""
    return [piece.piece for piece in proto.pieces if piece.type == _USER_DEFINED]


def model(proto: Proto, space: str) -> models.Model:
    """Returns the vocabulary alone, with `space` for the spaces in its pieces."""
    trainer = proto.trainer_spec
    pieces = {piece.piece.replace(SPACE, space): piece for piece in proto.pieces}
    ids = {name: i for i, name in enumerate(pieces)}
    scores = {name: piece.score for name, piece in pieces.items() if piece.type == _NORMAL}
    unknown = next(name for name, piece in pieces.items() if piece.type == _UNKNOWN)
    own = [name.replace(SPACE, space) for name in own_pieces(proto)]
    if trainer.model_type == _BPE:
        merges = [
            (name[:i], name[i:])
            for name in sorted(scores, key=lambda name: -scores[name])
            for i in range(1, len(name))
            if name[:i] in scores and name[i:] in scores
        ]
        return models.BPE(
            ids,
            merges,
            unk_token=unknown,
            fuse_unk=True,
            byte_fallback=trainer.byte_fallback,
            ignore_merges=bool(own) and space == " ",  # `backend` sets those pieces apart
        )
    if trainer.model_type == _UNIGRAM:
        scores |= dict.fromkeys(own, 0.0)
        # The low score keeps a control piece from matching text that spells it.
        scored = [(name, scores.get(name, -1e4)) for name in pieces]
        return models.Unigram(scored, ids[unknown], trainer.byte_fallback)
    raise UserError("transformers runs only BPE and unigram SentencePiece models. Choose orbax.")


def backend(proto: Proto, keeps_space_sign: bool) -> tokenizers.Tokenizer:
    """Returns a tokenizer that gives SentencePiece's own ids. Its pieces have real spaces."""
    spec = proto.normalizer_spec
    edits: list[normalizers.Normalizer] = []
    if spec.precompiled_charsmap:
        edits.append(normalizers.Precompiled(spec.precompiled_charsmap))
    if not keeps_space_sign:
        edits.append(normalizers.Replace(SPACE, " "))
    if spec.remove_extra_whitespaces:
        edits.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    steps: list[decoders.Decoder] = [decoders.ByteFallback(), decoders.Fuse()]
    if spec.add_dummy_prefix:
        edits.append(normalizers.Prepend(" "))
        steps.append(decoders.Strip(" ", left=1))
    result = tokenizers.Tokenizer(model(proto, " "))
    result.normalizer, result.decoder = normalizers.Sequence(edits), decoders.Sequence(steps)
    if own := sorted(own_pieces(proto), key=len, reverse=True):
        pattern = "|".join(re.escape(name.replace(SPACE, " ")) for name in own)
        result.pre_tokenizer = pre_tokenizers.Split(Regex(pattern), "isolated")
    return result
