"""Opens preference pairs for a run: their tokens, their template and the held-out part."""

import dataclasses
import functools
import hashlib
import json

import numpy as np

from gpt2_jax.config.keys import DataConfig
from gpt2_jax.data import corpus as corpora
from gpt2_jax.data import holdout, notices, tables, templates
from gpt2_jax.data.base import checked_weights
from gpt2_jax.data.cache import Cached
from gpt2_jax.data.corpus import Corpus
from gpt2_jax.data.dataset import Dataset, check_paths, corpora_of
from gpt2_jax.data.dialogue import DEFAULT_TEMPLATE
from gpt2_jax.data.mixture import each_source
from gpt2_jax.data.notices import notice
from gpt2_jax.data.options import cache_root
from gpt2_jax.data.preferences import layout
from gpt2_jax.data.preferences.pairs import Pairs, edges_of, prompt_size
from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import Tokenizer


def open_pairs(
    data: DataConfig, tokenizer: Tokenizer, tuned: templates.TemplateRecord | None
) -> Dataset:
    """Returns the pairs in `data.train` and `data.validation`, tokenized or from the cache.

    Args:
      data: `config.data`.
      tokenizer: The model's tokenizer.
      tuned: The starting model's template.
    """
    if not data.train:
        raise UserError(
            "task.kind=prefer needs rows with 'chosen' and 'rejected'. Give them as --data."
        )
    check_paths(data)
    found = [corpora_of(one) for one in each_source(data)]
    corpus = found[0][0]
    others = [x for _, *own in found[: 1 if data.validation else None] for x in own]
    # The run records only this template, so all files use it and a resumed run reads them alike.
    template = _first_template(corpus, tuned) or tuned
    each = [_tokenized(own, template, tokenizer, data) for own, *_ in found]
    cached = _joined(each)
    held_out = [_tokenized(one, template, tokenizer, data) for one in others]
    edges, validation = edges_of(_flags(cached)), None
    held = np.zeros(len(edges), bool)
    if held_out and held_out[0].digest == cached.digest:
        raise UserError(
            f"data.validation ({others[0].name}) holds the same pairs as data.train. Give other "
            "pairs, or leave it empty to hold out a part of data.train."
        )
    if held_out:
        other = _joined(held_out)
        validation = _pairs(other, edges_of(_flags(other)), data.seq_len)
    elif data.validation_fraction:
        held = _held_out(cached, edges, data.validation_fraction, data.holdout)
        if held.any():
            validation = _pairs(cached, edges[held], data.seq_len)
        else:
            notice(
                f"{corpus.name} has too few prompts to hold some out, so there is no validation."
            )
    train = _pairs(cached, edges[~held], data.seq_len)
    sides = np.split(held, np.cumsum([one.documents // 2 for one in each])[:-1])
    train.weights, train.starts = checked_weights(data.weights, [int((~x).sum()) for x in sides])
    if train.shortened:
        notice(
            f"{train.shortened:,} pair(s) are longer than data.seq_len={train.seq_len}, and lose "
            "their oldest turns, the start of their prompt or the ends of their answers."
        )
    fingerprint = hashlib.sha256(f"pairs {cached.digest}".encode() + held.tobytes()).hexdigest()
    files, pairs = sum(len(own.entries) for own, *_ in found), len(edges)
    return Dataset(train, validation, fingerprint, files, pairs, template, examples=True)


def _first_template(
    corpus: Corpus, tuned: templates.TemplateRecord | None
) -> templates.TemplateRecord | None:
    """Returns the first table's template, if any. Refuses a file that is not a table of pairs."""
    with notices.kept(shown=False):
        choose, options = functools.partial(layout.choose, tuned), corpus.options
        each = [tables.with_layout(x, options, None, choose)[0] for x in corpora.tables_of(corpus)]
    first = next(filter(None, each), None)
    if first and layout.reads_dialogues(first):
        return dict(DEFAULT_TEMPLATE)
    return first.template.record() if first and first.template else None


def _tokenized(
    corpus: Corpus,
    template: templates.TemplateRecord | None,
    tokenizer: Tokenizer,
    data: DataConfig,
) -> Cached:
    """Returns the cached tokens, in which chosen and rejected documents alternate."""
    corpus = dataclasses.replace(
        corpus,
        layout=functools.partial(layout.choose, template),
        identity=json.dumps(["pairs", template, corpus.identity], sort_keys=True),
    )
    return corpora.tokenized(corpus, tokenizer, cache_root(data))


def _joined(each: list[Cached]) -> Cached:
    if len(each) == 1:
        return each[0]
    return each[0]._replace(
        ids=np.concatenate([one.ids for one in each]),
        flags=np.concatenate(list(map(_flags, each))),
        digest=" ".join(one.digest for one in each),
    )


def _flags(cached: Cached) -> np.ndarray:
    assert cached.flags is not None
    return cached.flags


def _pairs(cached: Cached, edges: np.ndarray, seq_len: int) -> Pairs:
    return Pairs(cached.ids, _flags(cached), edges, seq_len)


def _held_out(cached: Cached, edges: np.ndarray, fraction: float, way: str) -> np.ndarray:
    """Returns a bool [pairs] mask of held-out pairs, drawn as for examples with prompts."""
    count = len(edges)
    wanted = min(round(fraction * count), count - 1)
    if way == "end" or not wanted:
        return np.arange(count) >= count - wanted
    prompts = (cached.ids[own[0] :][: prompt_size(_flags(cached), own)].tobytes() for own in edges)
    keys, sizes = holdout.group_keys(prompts), np.ones(count)
    pairs = (cached.ids[start:stop].tobytes() for start, _, stop in edges)
    held = holdout.by_prompt(keys, lambda: holdout.group_keys(pairs), sizes, wanted, way)
    return np.zeros(count, bool) if held is None else held
