"""Builds a chat's prompt with the model's fine-tuning template or its tokenizer's template."""

import bisect
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from gpt2_jax.data import dialogue
from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import Tokenizer, chat_template, sandbox

Message = Mapping[str, Any]  # with a "role" and a "content"

_ROLES = {"persona": "system", "user": "user", "reply": "assistant"}


def messages(turns: Sequence[str], persona: Sequence[str] = ()) -> list[Message]:
    """Returns chat messages for a persona and alternating `turns` that end with the user's."""
    roles = ["system"] * len(persona)
    roles += [("assistant", "user")[(len(turns) - i) % 2] for i in range(len(turns))]
    return [{"role": r, "content": t} for r, t in zip(roles, [*persona, *turns], strict=True)]


def prompt(
    template: Mapping[str, str] | None,
    tokenizer: Tokenizer,
    turns: Sequence[dialogue.Turn],
    max_tokens: int,
) -> list[int]:
    """Returns the token ids of the prompt for the assistant's next reply.

    Args:
        template: The template that this package fine-tuned the model with, if any. A dialogue
            template overrides the tokenizer's `chat_template`, which predates that fine-tuning.
            A model with neither gets the default dialogue format of training.
        tokenizer: The model's tokenizer.
        turns: The chat so far.
        max_tokens: The limit. A longer prompt loses its oldest exchanges, and then its start.
    """
    if template and chat_template.is_dialogue(template):
        return dialogue.prompt(template, tokenizer, turns, max_tokens)
    if tokenizer.settings.chat_template:
        return _by_chat_template(tokenizer, turns, max_tokens)
    return dialogue.prompt(dialogue.DEFAULT_TEMPLATE, tokenizer, turns, max_tokens)


def _by_chat_template(
    tokenizer: Tokenizer, turns: Sequence[dialogue.Turn], max_tokens: int
) -> list[int]:
    if not turns:
        raise UserError("The chat has no messages. Give at least one.")

    def since(start: int) -> list[int]:
        kept = [t for i, t in enumerate(turns) if i >= start or t.speaker == "persona"]
        variables = {
            **tokenizer.special_tokens(),
            "messages": [{"role": _ROLES[t.speaker], "content": t.text} for t in kept],
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
        }
        # A template writes its own start token, if it wants one.
        return tokenizer.encode(sandbox.render(tokenizer.settings.chat_template or "", variables))

    ids = since(0)
    if len(ids) > max_tokens and (starts := _later_exchanges(turns)):
        first = bisect.bisect_left(starts[:-1], True, key=lambda i: len(since(i)) <= max_tokens)
        ids = since(starts[first])
    return ids[-max_tokens:] or [tokenizer.start_id]


def _later_exchanges(turns: Sequence[dialogue.Turn]) -> list[int]:
    """Returns the indices of the user's turns that follow a reply."""
    spoken = [(i, turn.speaker) for i, turn in enumerate(turns) if turn.speaker != "persona"]
    pairs = itertools.pairwise(spoken)
    return [i for (_, before), (i, speaker) in pairs if (before, speaker) == ("reply", "user")]
