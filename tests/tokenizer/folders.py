"""Small tokenizer folders of every kind that models of the family come with."""

import functools
import io
import json
import random

import sentencepiece
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.data.helpers import EOT, write

SENTENCE = "the cat sits on a Window and It's looking, naïve Café 12 345 birds! don't"
WORDS = [
    *SENTENCE.split(),
    "User:",
    "Bot:",
    "Persona:",
    "кошка",
    "Сидит",
    "猫が",
    "窓の外",
    "中文",
    "。",
    "yes",
    "Tea?",
]
CORPUS = [" ".join(random.Random(i).choices(WORDS, k=12)) for i in range(200)]
MARKS = "<s> </s> <unk> <pad> <mask> [CLS] [SEP] [PAD] [UNK] [MASK] <new> <bot> <EOS> <extra_id_0>"
ODD = [" ", " ", " ", "  ", "\n", "\n\n", "\r\n", "\t", "\xa0", "\u200b", "\u3000", "\u2028", "\0"]
ODD += [
    "e\u0301",
    "\ufb01",
    "\uff21",
    "\u0130",
    "\xdf",
    "🌍",
    "\u2581",
    "##",
    "'S",
    "NEW",
    "<code>",
]


def awkward_texts(count=200):
    draw, parts = random.Random(0), [*WORDS, *MARKS.split(), *ODD, *ODD, EOT]
    texts = ["".join(draw.choices(parts, k=draw.randint(1, 9))) for _ in range(count)]
    return ["", *ODD, *CORPUS[:5], *texts]


@functools.cache
def byte_pairs(*special):
    backend = tokenizers.Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    options = {"initial_alphabet": pre_tokenizers.ByteLevel.alphabet(), "show_progress": False}
    trainer = trainers.BpeTrainer(vocab_size=330, special_tokens=list(special), **options)
    backend.train_from_iterator(CORPUS, trainer)
    return backend.to_str()


def pair(*special, prefix=""):
    model = json.loads(byte_pairs(*special))["model"]
    merges = "#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"])
    return {f"{prefix}vocab.json": model["vocab"], f"{prefix}merges.txt": merges}


def whole(*special, **parts):
    backend = tokenizers.Tokenizer.from_str(byte_pairs(*special))
    for name, part in parts.items():
        setattr(backend, name, part)
    return {"tokenizer.json": backend.to_str()}


def word_pieces():
    letters = sorted(set("".join(WORDS) + "".join(WORDS).lower() + "ei"))
    names = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "\u2028", "the", "cat", "Café", "cafe"]
    return {"vocab.txt": "\n".join([*names, *letters, *(f"##{c}" for c in letters)]) + "\n"}


def word_pieces_whole():
    names = word_pieces()["vocab.txt"].split("\n")[:-1]
    backend = tokenizers.Tokenizer(models.WordPiece({n: i for i, n in enumerate(names)}))
    backend.normalizer, backend.decoder = normalizers.BertNormalizer(), decoders.WordPiece()
    return {"tokenizer.json": backend.to_str()}


@functools.cache
def pieces(**options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, minloglevel=2, **options
    )
    return model.getvalue()


def t5():
    return {"spiece.model": pieces(vocab_size=75, pad_id=0, eos_id=1, unk_id=2, bos_id=-1)}


def with_bytes(**options):
    exact = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    return pieces(vocab_size=380, model_type="bpe", byte_fallback=True, **exact, **options)


def options(name=None, **others):
    return {"tokenizer_config.json": others | ({"tokenizer_class": name} if name else {})}


def special(**names):
    return {"special_tokens_map.json": names}


_STARTS = processors.TemplateProcessing(
    single="<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
)
_SW3 = {"pad_id": 0, "unk_id": 1, "bos_id": 2, "eos_id": 3, "eos_piece": EOT}
_STRIPPED = {"content": "<mask>", "lstrip": True, "rstrip": True, "normalized": False}

KINDS = {
    "pair": lambda: pair(EOT),
    "pair, prefix space": lambda: pair(EOT) | options(add_prefix_space=True),
    "pair, start token": lambda: pair(EOT, "<s>") | options(add_bos_token=True, bos_token="<s>"),
    "pair, named inside": lambda: (
        pair("<s>", "</s>", "<pad>", "<mask>")
        | special(bos_token="<s>", eos_token="</s>", pad_token="<pad>", mask_token=_STRIPPED)
    ),
    "pair, named outside": lambda: (
        pair(EOT)
        | special(pad_token="<pad>", eos_token="<EOS>", additional_special_tokens=["<bot>"])
    ),
    "pair, added": lambda: (
        pair(EOT)
        | {"added_tokens.json": {"<pad>": 331, "<new>": 330, "NEW": 332}}
        | special(pad_token="<pad>")
    ),
    "pair, listed": lambda: (
        pair(EOT)
        | options(added_tokens_decoder={"330": _STRIPPED | {"special": True}})
        | special(pad_token="<pad>")
    ),
    "pair, RoBERTa's": lambda: pair("<s>", "</s>", "<unk>", "<pad>") | options("RobertaTokenizer"),
    "whole": lambda: whole(EOT),
    "whole, prefix space": lambda: whole(EOT) | options("GPT2TokenizerFast", add_prefix_space=True),
    "whole, prefix space overruled": lambda: whole(EOT, pre_tokenizer=pre_tokenizers.ByteLevel()),
    "whole, added": lambda: (
        whole(EOT) | {"added_tokens.json": {"<new>": 330}} | special(pad_token="<pad>")
    ),
    "whole, lower case and a start": lambda: (
        whole("<s>", "</s>", normalizer=normalizers.Lowercase(), post_processor=_STARTS)
        | options("PreTrainedTokenizerFast", bos_token="<s>", eos_token="</s>")
    ),
    "word pieces": lambda: word_pieces() | {"config.json": {"tokenizer_class": "BertTokenizer"}},
    "word pieces, cased": lambda: word_pieces() | options("BertTokenizer", do_lower_case=False),
    "word pieces, added": lambda: (
        word_pieces()
        | options("BertTokenizerFast", tokenize_chinese_chars=False, strip_accents=False)
        | {"added_tokens.json": {"<new>": len(word_pieces()["vocab.txt"].split("\n")) - 1}}
    ),
    "word pieces, whole": lambda: (
        word_pieces_whole() | options("BertTokenizer", do_lower_case=False)
    ),
    "T5's": lambda: t5() | options("T5Tokenizer"),
    "T5's, named": lambda: (
        t5() | options("T5Tokenizer", extra_ids=0) | special(bos_token="<s>", sep_token="[SEP]")
    ),
    "Llama's": lambda: (
        {"tokenizer.model": with_bytes()} | options("LlamaTokenizer", add_bos_token=True)
    ),
    "GPT-SW3's": lambda: (
        {"spiece.model": with_bytes(user_defined_symbols="<code>", **_SW3)}
        | options("GPTSw3Tokenizer")
    ),
    "SentencePiece's own": lambda: {"tokenizer.model": with_bytes()} | options("TokenizersBackend"),
}


def saved(folder, files, **config):
    """Beside the config.json of a GPT-2 with room for every token."""
    config = {"model_type": "gpt2", "vocab_size": 60_000, **files.get("config.json", {}), **config}
    for name, content in (files | {"config.json": config}).items():
        write(folder / name, json.dumps(content) if isinstance(content, dict) else content)
    return folder
