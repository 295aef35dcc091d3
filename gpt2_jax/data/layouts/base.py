"""What a layout is, and what it is recognised from."""

from collections.abc import Callable
from typing import NamedTuple

from gpt2_jax.data.dialogue import Turn
from gpt2_jax.data.parts import Part, ReadOptions
from gpt2_jax.data.rows import Cells
from gpt2_jax.data.templates import Template
from gpt2_jax.tokenizer import Tokenizer


class FirstRows(NamedTuple):
    """One of a table's first rows."""

    where: str
    cells: Cells
    options: ReadOptions
    tokenizer: Tokenizer | None = None  # only ids need one
    by_name: bool = False  # whether even the only field needs a name that shows it to be text


class Question(NamedTuple):
    """What comes before a row's answer: texts that are encoded one by one, or a dialogue."""

    texts: list[str]
    turns: list[Turn] | None = None
    answer: str | None = None


class Layout(NamedTuple):
    """Its functions take a row's cells and where it is, and raise BadRow."""

    fields: tuple[str, ...]  # those that it reads
    parts: Callable[[Cells, str], list[Part]]  # none where there is nothing to learn
    question: Callable[[Cells, str], Question]
    announced: str = ""  # for a notice, where the layout was our choice
    template: Template | None = None
