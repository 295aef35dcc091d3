"""Recognises a prompt and its answer in two fields, as texts or as TRL's lists of messages."""

from gpt2_jax.data import dialogue, rows
from gpt2_jax.data.dialogue import Turn
from gpt2_jax.data.layouts import chats, templated
from gpt2_jax.data.layouts.base import FirstRows, Layout
from gpt2_jax.data.rows import Cells

# The two fields, and what goes between them. A "completion" goes on where its prompt ends.
_PAIRS = (
    ("prompt", "completion", ""),
    ("prompt", "response", r"\n"),
    ("prompt", "answer", r"\n"),
    ("question", "answer", r"\n"),
    ("question", "response", r"\n"),
    ("input", "output", r"\n"),
)


def recognise_named(sample: FirstRows) -> Layout | None:
    """Returns the layout for `data.prompt_column`, or None if that is not set."""
    if not sample.options.prompt_column:
        return None
    return _layout(sample, *templated.prompt_and_answer(sample), between="", announced="")


def recognise(sample: FirstRows) -> Layout | None:
    for *names, between in _PAIRS:
        prompt, answer = (rows.first_of(sample.cells, [name]) for name in names)
        if prompt and answer:
            announced = f"{prompt!r} as the prompt and {answer!r} as the answer to learn"
            return _layout(sample, prompt, answer, between, announced)
    return None


def _layout(sample: FirstRows, prompt: str, answer: str, between: str, announced: str) -> Layout:
    values = (rows.find(sample.cells, name) for name in (prompt, answer))
    if not any(map(dialogue.is_messages, values)):
        return templated.layout(templated.of_pair(prompt, answer, between), announced)

    def turns(cells: Cells, where: str, name: str, speaker: str) -> list[Turn]:
        value = rows.cell(cells, name, where)
        if isinstance(value, list):
            return dialogue.from_messages(value, where)
        return [Turn(speaker, rows.text(value, where))]

    def talks(cells: Cells, where: str) -> list[list[Turn]]:
        given = [turn._replace(learned=False) for turn in turns(cells, where, prompt, "user")]
        return [given + turns(cells, where, answer, "reply")]

    return chats.layout((prompt, answer), talks, announced)
