"""Reads a task's items from files or from data in memory."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from typing import Any

from gpt2_jax import reading
from gpt2_jax.config.keys import DataConfig
from gpt2_jax.data import contents, notices, records, rows, tables, templates
from gpt2_jax.data import corpus as corpora
from gpt2_jax.data.corpus import Corpus
from gpt2_jax.data.labelled import items
from gpt2_jax.data.labelled.items import Item
from gpt2_jax.data.notices import notice
from gpt2_jax.data.options import reading_options
from gpt2_jax.data.parts import ReadOptions
from gpt2_jax.data.readers.source import OpenFile, Reader
from gpt2_jax.data.rows import MISSING, BadRow, Cells, Row, UnderHeader, Unreadable
from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import row_template
from gpt2_jax.weights.task import TaskRecord

_TEXTS = ("text", "sentence", "context", "prompt", "question", "content", "review")
_ID = re.compile(r"(?i:(?:^|[ _-])(?:id|idx|index|uuid|guid))$|[a-z]I[dD]$")
_LETTER = re.compile(r"[^\W\d_]")


class ItemReader:
    """Defines how a task's rows become items. By default a row is a text with one label."""

    label_names: tuple[str, ...] = ("label",)  # the usual columns, the likeliest first

    def file_rows(self, source: OpenFile, reader: Reader) -> Iterator[Row]:
        """Returns the rows of one file."""
        return contents.rows(source, reader)

    def needs_template(self, cells: Cells) -> bool:
        """Returns whether a text column must be found for rows like this one."""
        return True

    def items(
        self, task: TaskRecord, template: str, labelled: bool, cells: Cells, where: str
    ) -> list[Item]:
        """Returns the items of one row."""
        item = self.unlabelled(template or "{text}", cells, where)
        if not labelled:
            return [item]
        cell = rows.cell(cells, _label_name(self, cells, task), where, "data.label_column")
        return [item._replace(label=self.label(cell, item))]

    def unlabelled(self, template: str, cells: Cells, where: str) -> Item:
        """Returns a row as an item that has the model's input but no label."""
        return filled(template, cells, where)

    def label(self, cell: Any, item: Item) -> Any:
        """Returns an item's label, from its cell."""
        return items.value(cell, item.where)


def each_item(
    kind: ItemReader, source: object, task: TaskRecord, data: DataConfig | None, labels_needed: bool
) -> Iterator[Item]:
    """Yields the items of a path or of data in memory, in order, without writing to the cache.

    Args:
        kind: The task's way of reading a row.
        source: As for `data.train`, or anything that `finetune` takes as data.
        task: The model's task. Its template and label column apply unless `data` names others.
        data: A `config.data`, for the keys that say how to read.
        labels_needed: Reads each row's label, and refuses a row without one.
    """
    data = reading.data_config({}) if data is None else data
    options = reading_options(data, held_out=True)
    if data.label_column != TaskRecord.label_column:
        task = dataclasses.replace(task, label_column=data.label_column)
    for corpus in records.corpora(source, options):
        found = _read(kind, _with_columns(kind, corpus, task), task, labels_needed, is_first=False)
        yield from (item for item, _ in found)


def _with_columns(kind: ItemReader, corpus: Corpus, task: TaskRecord) -> Corpus:
    """Gives a headerless file the column names used in training, if it has as many columns."""
    given = corpus.options
    if (
        not (task.columns and task.template and corpus.is_files)
        or given.columns
        or templates.named_fields(given)
    ):
        return corpus
    with notices.kept(shown=False):
        _, cells = next((row for table in _tables(kind, corpus) for row in table), ("", {}))
    named = dataclasses.replace(given, columns=task.columns)
    is_header = any(rows.first_of(cells, [name]) for name in (*named.names, *_TEXTS))
    if is_header or not isinstance(cells, UnderHeader) or len(cells) != len(named.names):
        return corpus
    notice(f"{corpus.name} has no header, so its columns are named as in training: {task.columns}.")
    return dataclasses.replace(corpus, options=named)


def labelled_items(
    kind: ItemReader, corpus: Corpus, task: TaskRecord, is_first: bool = True
) -> tuple[list[Item], str]:
    """Returns the items without their cells, and the template that made the first into text.

    With `is_first` the corpus decides what the model reads. Otherwise it must fit `task.template`.
    """
    found = [(x._replace(cells={}), used) for x, used in _read(kind, corpus, task, True, is_first)]
    return [item for item, _ in found], found[0][1]


def _read(
    kind: ItemReader, corpus: Corpus, task: TaskRecord, needed: bool, is_first: bool
) -> Iterator[tuple[Item, str]]:
    count, left_out = 0, 0
    for table in _tables(kind, corpus):
        first = list(itertools.islice(table, 50))
        good = [row for row in first if not isinstance(row[1], Unreadable)]
        template = _template(kind, good, task, corpus.options, is_first) if good else ""
        own = dataclasses.replace(task, template="") if is_first else task
        work = functools.partial(kind.items, own, template, needed)
        for _, _, some in tables.each(itertools.chain(first, table), corpus.options, work):
            count, left_out = count + len(some), left_out + (not some)
            yield from ((item, template) for item in some)
    if left_out:
        notice(f"Left out {left_out:,} row(s) of {corpus.name} that have nothing to compare.")
    if not count:
        raise UserError(f"{corpus.name} holds no rows. Check that it is complete.")


def _tables(kind: ItemReader, corpus: Corpus) -> Iterator[Iterator[Row]]:
    """Yields an iterator over the rows of each file."""
    if not corpus.is_files:
        yield from corpora.tables_of(corpus)
        return
    options = corpus.options
    if options.documents == "file":  # a text file has a row on each line
        options = dataclasses.replace(options, documents="lines")
    for source, reader, _ in contents.opened(corpus.entries, options):
        yield kind.file_rows(source, reader)


def _template(
    kind: ItemReader, sample: list[Row], task: TaskRecord, options: ReadOptions, is_first: bool
) -> str:
    """Returns the user's template, or else the model's, renamed to these rows' columns."""
    cells, own = sample[0][1], task.template or "{text}"
    fields = templates.parse(own).fields
    if options.template:
        return options.template
    if named := [name for name in (options.prompt_column, options.column) if name]:
        if len(named) == len(fields):
            return row_template.renamed(own, dict(zip(fields, named, strict=True)))
        return "\\n".join(map(templates.field, named))
    if not kind.needs_template(cells):
        return ""
    if task.template and (len(fields) > 1 or rows.find(cells, fields[0]) is not MISSING):
        return own
    column = _text_column(sample, _label_name(kind, cells, task), fields[0], is_first)
    return row_template.renamed(own, {fields[0]: column})


def _text_column(sample: list[Row], label: str, field: str, is_first: bool) -> str:
    """Returns the name of the column that holds the text, or raises UserError.

    A trained model accepts another column for its `field` only under a usual name for a text.
    """
    where, cells = sample[0]
    taken = {label, rows.first_of(cells, ["candidates"])}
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


def _label_name(kind: ItemReader, cells: Cells, task: TaskRecord) -> str:
    if task.label_column != TaskRecord.label_column:
        return rows.first_of(cells, [task.label_column]) or task.label_column
    return rows.first_of(cells, kind.label_names) or kind.label_names[0]


def filled(
    template: str, cells: Cells, where: str, exact: str = "", needs_text: bool = True
) -> Item:
    """Returns a row as an item without a label.

    The field `exact` keeps its line ends as they are, and becomes the item's own text.
    """
    parsed, text, own = templates.parse(template), "", slice(None)
    values = {name: templates.value(cells, name, where) for name in parsed.fields}
    if needs_text and not "".join(values.values()).strip():
        raise BadRow(f"{where} has no text in {' or '.join(map(repr, values))[:200]}. Fill it in.")
    if exact and isinstance(cell := rows.find(cells, exact), str):
        values[exact] = str(cell)
    for piece in (piece for span in parsed.spans for piece in span.pieces):
        new = piece if isinstance(piece, str) else values[piece.name]
        if piece == (exact,):
            own = slice(len(text), len(text) + len(new))
        text += new
    return Item(text, where=where, cells=cells, own=own)
