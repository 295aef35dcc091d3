"""Turns rows into text with `data.template`, or the template that `data.prompt_column` implies."""

import numpy as np

from gpt2_jax.data import rows, templates
from gpt2_jax.data.layouts import column
from gpt2_jax.data.layouts.base import FirstRows, Layout, Question
from gpt2_jax.data.parts import DOCUMENT_START, LEARNED, Part, Then
from gpt2_jax.data.rows import Cells
from gpt2_jax.data.templates import Template, field
from gpt2_jax.errors import UserError


def recognise(sample: FirstRows) -> Layout | None:
    if not sample.options.template:
        return None
    template = templates.parse(sample.options.template)
    for name in template.fields:
        rows.cell(sample.cells, name, sample.where, "data.template")
    return layout(template)


def prompt_and_answer(sample: FirstRows) -> tuple[str, str]:
    """Returns the row's names for `data.prompt_column` and for the column that answers it."""
    where, cells, options = sample[:3]
    rows.cell(cells, options.prompt_column, where, "data.prompt_column")
    prompt = rows.first_of(cells, [options.prompt_column]) or options.prompt_column
    others = [name for name in cells if name != prompt]
    return prompt, column.chosen(sample, others) or column.refuse(sample, others)


def of_pair(prompt: str, answer: str, between: str = "") -> Template:
    return templates.parse(f"[[{field(prompt)}{between}]]{field(answer)}")


def layout(template: Template, announced: str = "") -> Layout:
    def parts(cells: Cells, where: str) -> list[Part]:
        if not any(span.learned for span in template.spans):
            raise UserError(
                f"data.template={template.text!r} leaves nothing to learn. Put the answer "
                "outside [[ ]]."
            )
        filled = template.fill(cells, where)
        if not template.masked:
            return column.documents("".join(text for _, text in filled), where)
        found = [Part(text, Then.NEXT, LEARNED * learned) for learned, text in filled]
        if not found:
            return []
        if not found[-1].flags:  # where an example ends is always learned
            found.append(Part(np.empty(0, np.uint32), Then.NEXT, LEARNED))
        found[0] = found[0]._replace(flags=(found[0].flags or 0) | DOCUMENT_START)
        found[-1] = found[-1]._replace(then=Then.END)
        return found

    def question(cells: Cells, where: str) -> Question:
        texts, answer = template.question(cells, where)
        return Question(texts, None, answer)

    return Layout(tuple(template.fields), parts, question, announced, template)
