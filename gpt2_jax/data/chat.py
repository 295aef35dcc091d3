"""The prompt of a chat, by the template that a model was tuned with here or by its own."""

from collections.abc import Mapping, Sequence
from typing import Any

from gpt2_jax.data import dialogue
from gpt2_jax.errors import UserError
from gpt2_jax.tokenizer import Tokenizer

Message = Mapping[str, Any]  # with a "role" and a "content"


def can_chat(template: Mapping[str, str] | None, tokenizer: Tokenizer) -> bool:
    return "reply" in (template or {}) or bool(tokenizer.settings.chat_template)


def check(name: str, template: Mapping[str, str] | None, tokenizer: Tokenizer) -> None:
    """Refuses the model `name` if it cannot chat. It needs no weights."""
    if not can_chat(template, tokenizer):
        raise UserError(
            f"{name} was not tuned on dialogue and has no chat_template, so it cannot chat. "
            "Fine-tune it on PersonaChat JSON or on JSON Lines of messages first."
        )


def messages(turns: Sequence[str], persona: Sequence[str] = ()) -> list[Message]:
    """`turns` alternate, and end with the user's."""
    roles = ["system"] * len(persona)
    roles += [("assistant", "user")[(len(turns) - i) % 2] for i in range(len(turns))]
    return [{"role": r, "content": t} for r, t in zip(roles, [*persona, *turns], strict=True)]


def prompt(
    template: Mapping[str, str] | None,
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    max_tokens: int,
) -> list[int]:
    """The ids that the assistant's next reply follows."""
    check("This model", template, tokenizer)
    turns = dialogue.from_messages(list(messages), "The chat")
    persona = [text for speaker, text in turns if speaker == "persona"]
    talk: list[str] = []
    for speaker, text in turns:
        if speaker != "persona":  # an empty turn is left out, so it can stand between two of a kind
            talk += [text] if (speaker == "user") == (len(talk) % 2 == 0) else ["", text]
    talk += [""] * (len(talk) % 2 == 0)
    return dialogue.chat_prompt(template or {}, tokenizer, persona, talk, max_tokens)
