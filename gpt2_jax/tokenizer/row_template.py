"""Reads the text of a template for rows, and finds the place in it for a plain prompt.

In "[[{author}:]] {text}", {author} is a field and what stands inside [[ ]] is not learned.
"""

import re
from collections.abc import Mapping
from typing import NamedTuple

from gpt2_jax.errors import UserError

# The keys of a model's record. The short template is for rows whose optional fields are empty.
ROW, SHORT_ROW = "row", "short_row"

_ESCAPES = {r"\n": "\n", r"\t": "\t", "{{": "{", "}}": "}"} | {f"\\{c}": c for c in "\\[]{}"}
_TOKEN = re.compile(
    r"\\[nt\\\[\]{}]|\{\{|\}\}|\{(?P<field>(?:\\.|[^{}\\])+)\}|\[\[|\]\](?!\])|.", re.DOTALL
)


class Field(NamedTuple):
    name: str


class TemplateSpan(NamedTuple):
    learned: bool
    pieces: tuple[str | Field, ...]

    @property
    def fields(self) -> list[str]:
        return [piece.name for piece in self.pieces if isinstance(piece, Field)]


def spans(text: str, name: str) -> tuple[TemplateSpan, ...]:
    """Returns the template's learned and given stretches. `name` is what a message calls it."""

    def refuse(fault: str) -> UserError:
        return UserError(
            f"{name} {fault}: {text[:200]!r}. Write it like '[[{{author}}:]] {{text}}', with a "
            "backslash before a brace or bracket that is meant as text."
        )

    found: list[tuple[bool, list[str | Field]]] = [(True, [])]
    for match in _TOKEN.finditer(text):
        token, (learned, pieces) = match[0], found[-1]
        if token in ("[[", "]]"):
            if learned != (token == "[["):
                raise refuse(f"has a {token} too many")
            found.append((not learned, []))
        elif token in "{}":
            raise refuse(f"has a {token} that belongs to no field")
        elif match["field"]:
            pieces.append(_field(match))
        elif pieces and isinstance(pieces[-1], str):
            pieces[-1] += _ESCAPES.get(token, token)
        else:
            pieces.append(_ESCAPES.get(token, token))
    if not found[-1][0]:
        raise refuse("opens [[ and does not close it")
    whole = tuple(TemplateSpan(learned, tuple(pieces)) for learned, pieces in found if pieces)
    if not any(span.fields for span in whole):
        raise refuse("names no field")
    return whole


def _field(match: re.Match[str]) -> Field:
    return Field(re.sub(r"(?s)\\(.)", r"\1", match["field"]))


def field(name: str) -> str:
    """Returns the field `name` as a template spells it."""
    return "{" + re.sub(r"([\\{}])", r"\\\1", name) + "}"


def renamed(text: str, names: Mapping[str, str]) -> str:
    """Returns the template with new names for some of its fields."""

    def spelled(match: re.Match[str]) -> str:
        old = _field(match).name if match["field"] else None
        return field(names[old]) if old and old in names else match[0]

    return _TOKEN.sub(spelled, text)


class Slot(NamedTuple):
    """Holds the field that a plain prompt fills, and the template's own text around it."""

    field: str
    around: tuple[str, ...]  # the prompt stands between each two of these
    closing: str  # all that stands between the field and the next, learned or not
    is_question: bool  # an answer follows; otherwise the prompt is the beginning of the field

    @property
    def opening(self) -> str:
        return self.around[0]

    def filled(self, text: str) -> str:
        """Returns the whole prompt. Its last space belongs to the first token of the answer."""
        return text.join(self.around).removesuffix(" ")

    def is_in(self, text: str) -> bool:
        """Returns whether `text` already holds the template's own words."""
        opening, closing = self.opening.strip(), self.closing.rstrip()
        if opening and text.lstrip().startswith(opening):
            return True
        if closing:
            return opening in text and closing in text
        return not opening and text.endswith(self.closing) and bool(self.closing)


def slot(record: Mapping[str, str] | None) -> Slot | None:
    """Returns None unless the record holds a template for rows that one text can fill."""
    if not record or ROW not in record:
        return None
    parsed = spans(record.get(SHORT_ROW, record[ROW]), "The model's template")
    name = next(name for span in parsed for name in span.fields)
    if any(set(span.fields) - {name} for span in parsed if not span.learned):
        return None
    is_given = any(span.fields for span in parsed if not span.learned)
    has_answer = any(set(span.fields) - {name} for span in parsed)
    around, learned_words = [""], ""
    for span in parsed:
        begins_answer = is_given and span.learned and len(around) > 1
        for piece in span.pieces:
            if isinstance(piece, Field) and piece.name != name:
                return Slot(name, tuple(around), around[-1] + learned_words, True)
            if isinstance(piece, Field):
                around.append("")
                if not (is_given or has_answer):
                    return Slot(name, tuple(around), "", False)
            elif begins_answer or learned_words:
                learned_words += piece
            else:
                around[-1] += piece
    return Slot(name, tuple(around), around[-1] + learned_words, True)
