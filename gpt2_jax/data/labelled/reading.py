"""From files or data in memory to the items of a task."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from gpt2_jax import reading
from gpt2_jax.config.keys import DataConfig
from gpt2_jax.data import contents, dialogue, notices, records, rows, tables, templates
from gpt2_jax.data import corpus as corpora
from gpt2_jax.data.corpus import Corpus
from gpt2_jax.data.labelled import conll, items, words
from gpt2_jax.data.labelled.items import Item
from gpt2_jax.data.notices import notice
from gpt2_jax.data.options import reading_options
from gpt2_jax.data.parts import Options
from gpt2_jax.data.readers.table import READERS
from gpt2_jax.data.rows import MISSING, BadRow, Cells, Row, UnderHeader, Unreadable
from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import row_template
from gpt2_jax.weights.task import Task

_TEXTS = ("text", "sentence", "context", "prompt", "question", "content", "review")
_WORDS, _TAGS = ("tokens", "words"), ("tags", "ner_tags")
_CONLL = re.compile(r"\.conll(\.\w+)?$", re.IGNORECASE)
_ID = re.compile(r"(?i:(?:^|[ _-])(?:id|idx|index|uuid|guid))$|[a-z]I[dD]$")
_LETTER = re.compile(r"[^\W\d_]")


def each_item(
    source: object, task: Task, data: DataConfig | None = None, labels_needed: bool = False
) -> Iterator[Item]:
    """Every row of a path or of data in memory, in order. Nothing is written to the cache.

    Args:
        source: As for `data.train`, or anything that `finetune` takes as data.
        task: The model's. Its template and label column apply unless `data` names others.
        data: A `config.data`, for the keys that say how to read.
        labels_needed: Reads each row's label, and refuses a row without one.
    """
    data = reading.data_config({}) if data is None else data
    options = reading_options(data, held_out=True)
    if data.label_column != Task.label_column:
        task = dataclasses.replace(task, label_column=data.label_column)
    for corpus in records.corpora(source, options):
        found = _read(_with_columns(corpus, task), task, labels_needed, is_first=False)
        yield from (item for item, _ in found)


def _with_columns(corpus: Corpus, task: Task) -> Corpus:
    """A file without a header, like the one that the model learned from, gets that one's names."""
    given = corpus.options
    if (
        not (task.columns and task.template and corpus.is_files)
        or given.columns
        or templates.named_fields(given)
    ):
        return corpus
    with notices.kept(shown=False):
        _, cells = next((row for table in _tables(corpus, task) for row in table), ("", {}))
    named = dataclasses.replace(given, columns=task.columns)
    is_header = any(rows.first_of(cells, [name]) for name in (*named.names, *_TEXTS))
    if is_header or not isinstance(cells, UnderHeader) or len(cells) != len(named.names):
        return corpus
    notice(f"{corpus.name} has no header, so its columns are named as in training: {task.columns}.")
    return dataclasses.replace(corpus, options=named)


def read_items(
    source: object, task: Task, data: DataConfig | None = None, labels_needed: bool = False
) -> list[Item]:
    """All of `each_item`."""
    return list(each_item(source, task, data, labels_needed))


def labelled_items(corpus: Corpus, task: Task, is_first: bool = True) -> tuple[list[Item], str]:
    """Returns the items without their cells, and the template that made the first into text.

    Unless the corpus `is_first`, and so decides what the model reads, it must fit `task.template`.
    """
    found = [(x._replace(cells={}), used) for x, used in _read(corpus, task, True, is_first)]
    return [item for item, _ in found], found[0][1]


def _read(corpus: Corpus, task: Task, needed: bool, is_first: bool) -> Iterator[tuple[Item, str]]:
    count = 0
    for table in _tables(corpus, task):
        first = list(itertools.islice(table, 50))
        good = [row for row in first if not isinstance(row[1], Unreadable)]
        template = _template(good, task, corpus.options, is_first) if good else ""
        own = dataclasses.replace(task, template="") if is_first else task
        work = functools.partial(_items, own, template, needed)
        for _, _, some in tables.each(itertools.chain(first, table), corpus.options, work):
            count += len(some)
            yield from ((item, template) for item in some)
    if not count:
        raise UserError(f"{corpus.name} holds no rows. Check that it is complete.")


def _tables(corpus: Corpus, task: Task) -> Iterator[Iterator[Row]]:
    """The rows of each file."""
    if not corpus.is_files:
        yield from corpora.tables_of(corpus)
        return
    options = corpus.options
    if options.documents == "file":  # a text file has a row on each line
        options = dataclasses.replace(options, documents="lines")
    for source, reader, _ in contents.opened(corpus.entries, options):
        may_be = task.kind == "tag" and reader in (READERS["text"], READERS["tsv"])
        if may_be and conll.recognises(source, lax=bool(_CONLL.search(source.name))):
            yield conll.read(source)
        else:
            yield contents.rows(source, reader)


def _template(sample: list[Row], task: Task, options: Options, is_first: bool) -> str:
    """The user's, or else the model's with the names that these rows have for its fields."""
    cells, own = sample[0][1], task.template or "{text}"
    fields = templates.parse(own).fields
    if options.template:
        return options.template
    if named := [name for name in (options.prompt_column, options.column) if name]:
        if len(named) == len(fields):
            return row_template.renamed(own, dict(zip(fields, named, strict=True)))
        return "\\n".join(map(templates.field, named))
    if _is_personachat(cells) or (task.kind == "tag" and _listed_words(cells) is not None):
        return ""
    if task.template and (len(fields) > 1 or rows.find(cells, fields[0]) is not MISSING):
        return own
    return row_template.renamed(own, {fields[0]: _text_column(sample, task, fields[0], is_first)})


def _text_column(sample: list[Row], task: Task, field: str, is_first: bool) -> str:
    """A trained model takes another column for its `field` only if the name shows a text."""
    where, cells = sample[0]
    taken = {_label_name(cells, task), rows.first_of(cells, ["candidates"])}
    others = [name for name in cells if name.strip() and name not in taken and not _ID.search(name)]
    texts = [name for name in others if any(_is_prose(row.get(name)) for _, row in sample)]
    usual = [name for text in _TEXTS if (name := rows.first_of(dict.fromkeys(texts), [text]))]
    name = rows.first_of(dict.fromkeys(others), _TEXTS[:1])
    if is_first:
        name = name or next(iter(texts if len(texts) == 1 else usual), "")
    elif not name and len(usual) == 1:
        name = usual[0]
    if not name:
        pair = "\\n".join(map(templates.field, texts[:2])) if len(texts) > 1 else "{a}\\n{b}"
        problem = f" has no column {field!r}, which the model reads. Add it"
        if is_first:
            problem = (
                f": which column holds the text? For a pair, write a data.template such as "
                f"'{pair[:80]}'"
            )
        raise UserError(
            f"{getattr(cells, 'header', where)}{problem}. Or set data.column (--column) to one "
            f"of: {rows.offered(cells)}"
        )
    if unused := [repr(other[:40]) for other in texts if other != name][:20]:
        said = f"Reading {name[:40]!r}. Not used, though they hold text: {', '.join(unused)}."
        notice(f"{said} data.template can take them in.")
    return name


def _is_prose(cell: Any) -> bool:
    return type(cell) is str and _LETTER.search(cell) is not None


def _label_name(cells: Cells, task: Task) -> str:
    usual = {"tag": ["spans"], "multilabel": ["label", "labels"]}.get(task.kind, ["label"])
    if task.label_column != Task.label_column:
        return rows.first_of(cells, [task.label_column]) or task.label_column
    return rows.first_of(cells, [*usual, "label"]) or usual[0]


def _items(task: Task, template: str, needed: bool, cells: Cells, where: str) -> list[Item]:
    if task.kind == "choose" and _is_personachat(cells):
        return _personachat(cells, where)
    if task.kind == "tag" and not template:
        return [_from_words(task, needed, cells, where)]
    candidates = _candidates(cells, where) if task.kind == "choose" else ()
    item = _filled(template or "{text}", cells, where, task.kind)._replace(candidates=candidates)
    if not needed:
        return [item]
    cell = rows.cell(cells, _label_name(cells, task), where, "data.label_column")
    return [item._replace(label=items.label(task.kind, cell, item.own_text, candidates, where))]


def _filled(template: str, cells: Cells, where: str, kind: str) -> Item:
    """The line ends of a tagger's text stay as they are, since spans count them."""
    parsed, text, own = templates.parse(template), "", slice(None)
    values = {name: templates.value(cells, name, where) for name in parsed.fields}
    if kind != "choose" and not "".join(values.values()).strip():
        raise BadRow(f"{where} has no text in {' or '.join(map(repr, values))[:200]}. Fill it in.")
    tagged = _tagged_field(template) if kind == "tag" else None
    if tagged and isinstance(cell := rows.find(cells, tagged), str):
        values[tagged] = str(cell)
    for piece in (piece for span in parsed.spans for piece in span.pieces):
        new = piece if isinstance(piece, str) else values[piece.name]
        if piece == (tagged,):
            own = slice(len(text), len(text) + len(new))
        text += new
    return Item(text, where=where, cells=cells, own=own)


@functools.lru_cache(16)
def _tagged_field(template: str) -> str:
    fields = templates.parse(template).fields
    return rows.first_of(dict.fromkeys(fields), ["text"]) or fields[-1]


def _candidates(cells: Cells, where: str) -> tuple[str, ...]:
    found = items.listed(rows.find(cells, "candidates"))
    if found is None or len(found) < 2:
        raise BadRow(f"{where} needs a list of two or more texts as 'candidates'. Add it.")
    return tuple(rows.text(candidate, where) for candidate in found)


def _listed_words(cells: Cells) -> list[Any] | None:
    return items.listed(cells.get(rows.first_of(cells, _WORDS)))


def _from_words(task: Task, needed: bool, cells: Cells, where: str) -> Item:
    """A list of words and one of their tags."""
    given = _listed_words(cells)
    named = rows.first_of(cells, [task.label_column, *_TAGS])
    tags = items.listed(cells.get(named)) if needed else None
    if given is None or (needed if tags is None else len(tags) != len(given)):
        raise BadRow(f"{where} needs lists of one length as 'tokens' and 'tags'. Correct it.")
    if tags and not all(type(tag) is str for tag in tags):
        raise BadRow(f"{where} has numbers as tags. Give their names, such as O and B-person.")
    text, spans = words.joined([rows.text(word, where) for word in given], tags)
    label = None if spans is None else items.spans(list(map(list, spans)), text, where)
    template = task.template or "{text}"
    row = {**cells, _tagged_field(template): text}
    return _filled(template, row, where, task.kind)._replace(label=label, cells=cells)


def _is_personachat(cells: Cells) -> bool:
    return "personality" in cells and "utterances" in cells


def _personachat(cells: Cells, where: str) -> list[Item]:
    """An item for each turn. The right reply is the last candidate."""
    list(dialogue.from_personachat(cells, where))  # refuses another layout
    found = []
    for number, utterance in enumerate(cells["utterances"], 1):
        own = {"personality": cells["personality"], "utterances": [utterance]}
        ((*turns, _),) = dialogue.from_personachat(own, where)
        turns = [turn._replace(text=rows.text(turn.text, where)) for turn in turns]
        candidates, row = _candidates(utterance, where), {"personality": own["personality"]}
        text, place = "\n".join(turn.text for turn in turns), f"{where}, turn {number}"
        label = len(candidates) - 1
        found.append(Item(text, label, candidates, tuple(turns), place, row | utterance))
    return found
