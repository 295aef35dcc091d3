"""Defines a layout, and the sample row from which one is recognised."""

from collections.abc import Callable
from typing import NamedTuple

from gpt2_jax.data.dialogue import Turn
from gpt2_jax.data.parts import Part, ReadOptions
from gpt2_jax.data.rows import Cells
from gpt2_jax.data.templates import Template
from gpt2_jax.tokenizer import Tokenizer


class FirstRows(NamedTuple):
    """Holds one of a table's first rows, from which its layout is recognised."""

    where: str
    cells: Cells
    options: ReadOptions
    tokenizer: Tokenizer | None = None  # only ids need one
    by_name: bool = False  # whether even the only field needs a name that shows it to be text


class Question(NamedTuple):
    """Holds a row's prompt, as separately encoded texts or a dialogue, and its answer if any."""

    texts: list[str]
    turns: list[Turn] | None = None
    answer: str | None = None


class Layout(NamedTuple):
    """Turns rows into parts or prompts.

    Its functions take a row's cells and location, and raise BadRow for a bad row.
    """

    fields: tuple[str, ...]  # the fields that it reads
    parts: Callable[[Cells, str], list[Part]]  # returns [] if there is nothing to learn
    question: Callable[[Cells, str], Question]
    announced: str = ""  # describes the layout in a notice, if it was detected automatically
    template: Template | None = None
