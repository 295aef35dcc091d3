"""The prompt of a chat, by the template that a model was tuned with here or by its own."""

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
    """`turns` alternate, and end with the user's."""
    roles = ["system"] * len(persona)
    roles += [("assistant", "user")[(len(turns) - i) % 2] for i in range(len(turns))]
    return [{"role": r, "content": t} for r, t in zip(roles, [*persona, *turns], strict=True)]


def prompt(
    template: Mapping[str, str] | None,
    tokenizer: Tokenizer,
    turns: Sequence[dialogue.Turn],
    max_tokens: int,
) -> list[int]:
    """Returns the ids that the assistant's next reply follows.

    Args:
        template: what the model was tuned with here, if anything. A dialogue's template counts
            before the tokenizer's `chat_template`, which is older than that tuning. A model with
            neither gets the dialogue as training would give it.
        tokenizer: the model's.
        turns: the chat so far.
        max_tokens: a longer prompt loses its oldest exchanges, and then its start.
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
    """Where the user speaks after a reply."""
    spoken = [(i, turn.speaker) for i, turn in enumerate(turns) if turn.speaker != "persona"]
    pairs = itertools.pairwise(spoken)
    return [i for (_, before), (i, speaker) in pairs if (before, speaker) == ("reply", "user")]
