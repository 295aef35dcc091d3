"""Tries a model on one text, in the way that suits what it was tuned for."""

import json
from collections.abc import Mapping

from gpt2_jax.api import Model
from gpt2_jax.errors import UserError
from gpt2_jax.generation import batching, sample_files
from gpt2_jax.generation.options import from_keywords


def show(model: Model, text: str, sampling: Mapping[str, object]) -> None:
    """Prints the text's label, its answers or its continuations.

    Args:
        model: It predicts if it has a head, answers if it has a template or was tuned on dialogues,
            and otherwise continues the text.
        text: The input. For a model that reads several fields, it is a JSON object of them.
        sampling: The keywords of `Model.generate`.
    """
    source = model._source
    if source.task:
        print(json.dumps(next(model._predicted([_row(text)])), ensure_ascii=False, indent=2))
        return
    options = from_keywords(sampling)
    if source.template:
        prompts = model._row_prompts([_row(text)], options, {})
        pieces = sample_files.as_answers(model._pieces([x.ids for x in prompts], options, 4))
    else:
        pieces = model._text_pieces(model._prompts([text], options), options, 4)
    sample_files.write(batching.in_order(pieces), [{}], "text", options.num_samples, "", False)


def _row(text: str) -> dict[str, object]:
    if not text.lstrip().startswith('{"'):
        return {"text": text}
    try:
        return dict(json.loads(text))
    except ValueError as error:
        raise UserError(f"TEXT begins as a JSON object, but is none: {error}. Mend it.") from None
