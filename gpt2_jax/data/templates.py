"""Templates, which make a row into text, and the record of one that travels with a model.

In "[[{author}:]] {text}", {author} is a field and what stands inside [[ ]] is not learned.
"""

import dataclasses
import functools
import re
import string
from collections.abc import Mapping
from typing import NamedTuple

from gpt2_jax.data import rows
from gpt2_jax.data.dialogue import DEFAULT_TEMPLATE
from gpt2_jax.data.parts import Options
from gpt2_jax.data.rows import MISSING, Cells
from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import END_OF_TEXT

# A dialogue's has the keys of DEFAULT_TEMPLATE. A row's has ROW, and perhaps SHORT_ROW.
Record = dict[str, str]
ROW, SHORT_ROW = "row", "short_row"

_ESCAPES = {r"\n": "\n", r"\t": "\t", "{{": "{", "}}": "}"} | {f"\\{c}": c for c in "\\[]{}"}
_TOKEN = re.compile(
    r"\\[nt\\\[\]{}]|\{\{|\}\}|\{(?P<field>(?:\\.|[^{}\\])+)\}|\[\[|\]\](?!\])|.", re.DOTALL
)


class Field(NamedTuple):
    name: str


class Span(NamedTuple):
    learned: bool
    pieces: tuple[str | Field, ...]

    @property
    def fields(self) -> list[str]:
        return [piece.name for piece in self.pieces if isinstance(piece, Field)]


class Filled(NamedTuple):
    learned: bool
    text: str


@dataclasses.dataclass(frozen=True)
class Template:
    text: str
    spans: tuple[Span, ...]
    short: "Template | None" = None  # for a row in which the fields that it lacks are empty

    @functools.cached_property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(name for span in self.spans for name in span.fields))

    @functools.cached_property
    def answers(self) -> list[str]:
        """The fields that are learned."""
        return [name for span in self.spans if span.learned for name in span.fields]

    @functools.cached_property
    def masked(self) -> bool:
        return not all(span.learned for span in self.spans)

    def record(self) -> Record:
        return {ROW: self.text} | ({SHORT_ROW: self.short.text} if self.short else {})

    def for_row(self, cells: Cells) -> "Template":
        if self.short is None:
            return self
        own = (rows.find(cells, name) for name in self.fields if name not in self.short.fields)
        given = any(value not in (MISSING, None) and str(value).strip() for value in own)
        return self if given else self.short

    def fill(self, cells: Cells, where: str, move_spaces: bool = True) -> list[Filled]:
        """A row's texts, to be encoded one by one. There are none if its answers are empty."""
        own = self.for_row(cells)
        answers = [_value(cells, name, where).removesuffix(END_OF_TEXT) for name in own.answers]
        if answers and not "".join(answers).strip():
            return []
        filled = [Filled(span.learned, _joined(span.pieces, cells, where)) for span in own.spans]
        filled[-1] = filled[-1]._replace(text=filled[-1].text.removesuffix(END_OF_TEXT))
        return _tidy(filled, move_spaces)

    def question(self, cells: Cells, where: str) -> tuple[list[str], str | None]:
        """The texts before a row's answer, as `fill` gives them, and the answer if it has one."""
        own = self.for_row(cells)
        spans = list(own.spans if own.masked else own._open_ended(cells))
        cut = len(spans)  # with nothing to learn, all of it is the prompt
        for i, span in enumerate(spans):
            if span.learned and (span.fields or cut == len(spans)):
                cut = i
                if not all(_is_given(cells, name) for name in span.fields):
                    break
        before = [Filled(span.learned, _joined(span.pieces, cells, where)) for span in spans[:cut]]
        *prompt, start = _tidy([*before, Filled(True, "?")], move_spaces=True)
        answer = None
        if cut < len(spans) and all(_is_given(cells, name) for name in spans[cut].fields):
            answer = _joined(spans[cut].pieces, cells, where).removesuffix(END_OF_TEXT)
            answer = start.text[:-1] + answer
        return [part.text for part in prompt], answer

    def _open_ended(self, cells: Cells) -> tuple[Span, Span]:
        """Without [[ ]], the answer starts at the first field that the row lacks, or the last."""
        pieces = self.spans[0].pieces
        places = {i: piece.name for i, piece in enumerate(pieces) if isinstance(piece, Field)}
        cut = next((i for i, name in places.items() if not _is_given(cells, name)), max(places))
        if cut == min(places):  # some field must be in the prompt
            cut = len(pieces) if len(places) == 1 else sorted(places)[1]
        return Span(False, pieces[:cut]), Span(cut < len(pieces), pieces[cut:])


def _is_given(cells: Cells, name: str) -> bool:
    return rows.find(cells, name) not in (MISSING, None, "")


def _value(cells: Cells, name: str, where: str) -> str:
    value = rows.cell(cells, name, where, "data.template")
    return str(value).lower() if isinstance(value, bool) else rows.text(value, where)


def _joined(pieces: tuple[str | Field, ...], cells: Cells, where: str) -> str:
    return "".join(_value(cells, p.name, where) if isinstance(p, Field) else p for p in pieces)


def _tidy(filled: list[Filled], move_spaces: bool) -> list[Filled]:
    """Without a blank prompt. A text's last space goes to the next, whose first token holds it."""
    if not filled[0].learned and not filled[0].text.strip():
        filled = filled[1:]
    for i in range(len(filled) - 1 if move_spaces else 0):
        if filled[i].text.endswith(" "):
            filled[i] = Filled(filled[i].learned, filled[i].text[:-1])
            filled[i + 1] = Filled(filled[i + 1].learned, " " + filled[i + 1].text)
    return [part for part in filled if part.text]


@functools.lru_cache(64)
def parse(text: str, name: str = "data.template") -> Template:
    """`name` is what a message calls it."""

    def refuse(fault: str) -> UserError:
        return UserError(
            f"{name} {fault}: {text[:200]!r}. Write it like '[[{{author}}:]] {{text}}', with a "
            "backslash before a brace or bracket that is meant as text."
        )

    spans: list[tuple[bool, list[str | Field]]] = [(True, [])]
    for match in _TOKEN.finditer(text):
        token, (learned, pieces) = match[0], spans[-1]
        if token in ("[[", "]]"):
            if learned != (token == "[["):
                raise refuse(f"has a {token} too many")
            spans.append((not learned, []))
        elif token in "{}":
            raise refuse(f"has a {token} that belongs to no field")
        elif match["field"]:
            pieces.append(Field(re.sub(r"(?s)\\(.)", r"\1", match["field"])))
        elif pieces and isinstance(pieces[-1], str):
            pieces[-1] += _ESCAPES.get(token, token)
        else:
            pieces.append(_ESCAPES.get(token, token))
    if not spans[-1][0]:
        raise refuse("opens [[ and does not close it")
    template = Template(text, tuple(Span(own, tuple(pieces)) for own, pieces in spans if pieces))
    if not template.fields:
        raise refuse("names no field")
    return template


def field(name: str) -> str:
    """How a template spells the field `name`."""
    return "{" + re.sub(r"([\\{}])", r"\\\1", name) + "}"


def named_fields(options: Options) -> list[str]:
    """The fields that the user has asked for."""
    if options.template:
        return parse(options.template).fields
    return [name for name in (options.column, options.prompt_column) if name]


def is_dialogue(record: Mapping[str, str] | None) -> bool:
    return record is not None and "reply" in record


def from_record(record: Mapping[str, str], name: str = "The model's template") -> Template:
    short = parse(record[SHORT_ROW], name) if SHORT_ROW in record else None
    return dataclasses.replace(parse(record[ROW], name), short=short)


def checked(record: object, where: str) -> Record | None:
    """The template of a model's folder, if it is whole. `where` names the model."""
    name = f"The template of {where}"
    if record is None:
        return None
    if not isinstance(record, dict) or not all(isinstance(v, str) for v in record.values()):
        raise UserError(f"{name} must be an object of strings. Correct or remove it.")
    if ROW in record:
        from_record(record, name)
        return record
    if lacking := [key for key in DEFAULT_TEMPLATE if key not in record]:
        raise UserError(f"{name} lacks {', '.join(lacking)}. Complete or remove it.")
    for key in ("persona", "user", "reply"):
        try:
            slots = {slot[1:] for slot in string.Formatter().parse(record[key])}
        except ValueError:
            slots = set()
        if slots - {(None, None, None)} != {("text", "", None)}:
            raise UserError(f"{name} needs {{text}}, and no other field, in {key!r}. Correct it.")
    return record
