"""Builds the layouts for dialogues, and recognises PersonaChat's."""

from collections.abc import Callable

from gpt2_jax.data import dialogue, rows
from gpt2_jax.data.dialogue import Turn
from gpt2_jax.data.layouts.base import FirstRows, Layout, Question
from gpt2_jax.data.parts import Part
from gpt2_jax.data.rows import Cells

Talks = Callable[[Cells, str], list[list[Turn]]]  # a row's dialogues
_PERSONACHAT = ("personality", "utterances")


def recognise_personachat(sample: FirstRows) -> Layout | None:
    if not all(name in sample.cells for name in _PERSONACHAT):
        return None
    return layout(_PERSONACHAT, lambda cells, where: list(dialogue.from_personachat(cells, where)))


def layout(fields: tuple[str, ...], talks: Talks, announced: str = "") -> Layout:
    return Layout(
        fields,
        lambda cells, where: [p for talk in talks(cells, where) for p in parts(talk, where)],
        lambda cells, where: question((talks(cells, where) or [[]])[-1], where),
        announced,
    )


def parts(talk: list[Turn], where: str) -> list[Part]:
    return [p._replace(content=rows.text(p.content, where)) for p in dialogue.parts(talk)]


def question(talk: list[Turn], where: str) -> Question:
    turns = [turn._replace(text=rows.text(turn.text, where)) for turn in talk]
    if turns and turns[-1].speaker == "reply":
        return Question([], turns[:-1], turns[-1].text.strip() or None)
    return Question([], turns)
