"""A corpus row by row, for work that keeps each row with its result."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from ml_collections import ConfigDict

from gpt2_jax.data import chat, corpus, dialogue, memory, notices, tables, templates
from gpt2_jax.data import rows as cells_lib
from gpt2_jax.data.dialogue import Turn
from gpt2_jax.data.layouts import table, templated
from gpt2_jax.data.layouts.base import Layout, Question, Sample
from gpt2_jax.data.options import reading_options
from gpt2_jax.data.parts import Options
from gpt2_jax.data.rows import MISSING, BadRow, Cells, Row
from gpt2_jax.tokenizer import Tokenizer

Result = TypeVar("Result")

_ROLES = {"persona": "system", "user": "user", "reply": "assistant"}


class Prompt(NamedTuple):
    where: str
    cells: dict[str, Any]  # the row, in what JSON can hold
    text: str
    ids: list[int]  # as training has them before the answer; never empty
    answer: str | None  # the row's own, if it has one


def input_files(source: object) -> list[Path]:
    """The files that `rows` would read."""
    paths = [source] if isinstance(source, str | os.PathLike) else memory.as_paths(source)
    options = Options(held_out=True)
    with notices.kept(shown=False):
        return [file for path in paths for file in corpus.locate(os.fspath(path), options).files]


def rows(source: object, data: ConfigDict, held_out: bool = True) -> Iterator[Row]:
    """Where each row is and its cells, in order, in what JSON can hold.

    Args:
      source: a path, or data in memory. A text file's rows are its documents, as `text`.
      data: the keys that say how to read it.
      held_out: of a source with splits, whether to read the held-out or the training one.
    """
    found = mapped(source, data, lambda cells, _: cells_lib.plain(cells), held_out)
    return ((where, cells) for where, _, cells in found)


def mapped(
    source: object, data: ConfigDict, work: Callable[[Cells, str], Result], held_out: bool = True
) -> Iterator[tuple[str, Cells, Result]]:
    """As `rows`, with the cells as read and what `work` makes of them. See `tables.each`."""
    options = reading_options(data, held_out)
    for found in _tables(source, options):
        yield from tables.each(table.laid_out(found, options)[1], options, work)


def _tables(source: object, options: Options) -> Iterator[Iterator[Row]]:
    paths = [source] if isinstance(source, str | os.PathLike) else memory.as_paths(source)
    for path in paths:
        yield from corpus.tables_of(corpus.locate(os.fspath(path), options))
    if not paths:
        yield memory.rows(source, options)


def prompts(
    source: object,
    data: ConfigDict,
    template: Mapping[str, str] | None,
    tokenizer: Tokenizer,
    max_tokens: int,
) -> Iterator[Prompt]:
    """Each row with the prompt that it makes. Rows need not have their answers.

    Args:
      source, data: as for `rows`.
      template: the model's record. A template or columns in `data` win over it. Without either,
        the rows' own layout is used, and a plain text is its own prompt.
      tokenizer: the model's.
      max_tokens: a longer dialogue loses its oldest turns. Other prompts are not cut.
    """
    options = reading_options(data, held_out=True)
    chats = templates.is_dialogue(template)
    own = None
    if options.template:
        own = templates.parse(options.template)
    elif template and not chats and not options.prompt_column:
        own = templates.from_record(template)

    def choose(sample: Sample) -> Layout:
        return _by_template(sample, own) if own else _by_fields(sample)

    for found in _tables(source, options):
        layout, found = tables.with_layout(found, options, tokenizer, choose)
        for where, cells, question in (
            tables.each(found, options, layout.question) if layout else ()
        ):
            texts, turns, answer = question
            if turns is None and chats and not options.template:
                turns = [Turn("user", "".join(texts))]
            if turns is None:
                ids = tokenizer.prompt([i for ids in tokenizer.encode_batch(texts) for i in ids])
                text = "".join(texts)
            else:
                ids = _chat(turns, template if chats else None, tokenizer, max_tokens)
                text = tokenizer.decode(ids)
            yield Prompt(where, cells_lib.plain(cells), text, ids, answer)


def _chat(
    turns: list[Turn], template: Mapping[str, str] | None, tokenizer: Tokenizer, max_tokens: int
) -> list[int]:
    if template is None and chat.can_chat(None, tokenizer):
        messages = [{"role": _ROLES[turn.speaker], "content": turn.text} for turn in turns]
        return chat.prompt(None, tokenizer, messages, max_tokens)
    return dialogue.prompt(template or dialogue.DEFAULT_TEMPLATE, tokenizer, turns, max_tokens)


def _by_template(sample: Sample, template: templates.Template) -> Layout:
    """Where the prompt has one field, `data.column` or a row's only text stands for it."""
    layout, options = templated.layout(template), sample.options
    needed = [name for name in (template.short or template).fields if name not in template.answers]
    needed = needed or template.fields[:1]
    lacks = all(cells_lib.find(sample.cells, name) is MISSING for name in needed)
    if len(needed) == 1 and (options.column or lacks and list(sample.cells) == ["text"]):
        name = options.column or "text"
        cells_lib.cell(sample.cells, name, sample.where)

        def question(cells: Cells, where: str) -> Question:
            own = {} if name == "text" and lacks else cells
            return layout.question({**own, needed[0]: cells_lib.cell(cells, name, where)}, where)

        return layout._replace(question=question)
    if options.column:
        return _by_fields(sample)
    layout.question(sample.cells, sample.where)
    return layout


def _by_fields(sample: Sample) -> Layout:
    options = sample.options
    try:
        found = table.choose(sample)
    except BadRow:
        if options.prompt_column:  # and no column of answers
            cells_lib.cell(sample.cells, options.prompt_column, sample.where, "data.prompt_column")
            return templated.layout(templated.of_pair(options.prompt_column, options.column or " "))
        found = None
    if found and (len(found.fields) > 1 or options.column or "text" in sample.cells):
        return found
    # The layouts know a prompt by the answer beside it.
    answers = dict.fromkeys(("output", "completion", "answer"))
    with contextlib.suppress(BadRow):
        padded = table.choose(sample._replace(cells={**answers, **sample.cells}))
        if len(padded.fields) > 1:
            ask = padded.question
            return padded._replace(question=lambda cells, where: ask({**answers, **cells}, where))
    return found or table.choose(sample)
