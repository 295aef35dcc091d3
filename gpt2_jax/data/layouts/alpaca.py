"""Recognises instruction rows with an optional input, as in Alpaca and Dolly."""

import dataclasses

from gpt2_jax.data import dialogue, templates
from gpt2_jax.data.layouts import templated
from gpt2_jax.data.layouts.base import FirstRows, Layout
from gpt2_jax.data.rows import first_of
from gpt2_jax.data.templates import field


def recognise(sample: FirstRows) -> Layout | None:
    cells = sample.cells
    instruction = first_of(cells, ["instruction"])
    output = first_of(cells, ["output", "response", "answer", "completion"])
    if not instruction or not output or any(map(dialogue.is_messages, cells.values())):
        return None
    # Some copies have the whole example as "text" too, which is the one to read as running text.
    if first_of(cells, ["text"]) and not sample.options.examples:
        return None
    given = first_of(cells, ["input", "context"]) or "input"  # the first row may omit it
    start = rf"[[### Instruction:\n{field(instruction)}\n\n"
    end = rf"### Response:\n]]{field(output)}"
    template = dataclasses.replace(
        templates.parse(rf"{start}### Input:\n{field(given)}\n\n{end}"),
        short=templates.parse(start + end),
    )
    announced = f"Alpaca's layout, with {instruction!r} and {given!r} given and {output!r} learned"
    return templated.layout(template, announced)
