"""Renders dialogues as text with a loss mask, in the same way for training and for chat."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpt2_jax.data import rows
from gpt2_jax.data.encode import at_once
from gpt2_jax.data.parts import DOCUMENT_START, EXCHANGE_START, LEARNED, Part, Then
from gpt2_jax.data.rows import BadRow
from gpt2_jax.tokenizer import END_OF_TEXT, Tokenizer

# "before_reply" is part of the prompt, and "reply" is learned with the end-of-text id after it.
DEFAULT_TEMPLATE = {
    "persona": "Persona: {text}\n",
    "user": "User: {text}\n",
    "before_reply": "Bot:",
    "reply": " {text}",
}
_SPEAKERS = {
    **dict.fromkeys(("system", "developer"), "persona"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "bot", "gpt", "model", "chatgpt", "bing", "bard"), "reply"),
}
# PersonaChat's user turn where the bot speaks first.
_SILENCES = ("__ SILENCE __", "__SILENCE__")


class Turn(NamedTuple):
    speaker: str  # "persona", "user" or "reply"
    text: str
    learned: bool = True  # whether it counts in the loss; applies only to a reply


def is_messages(value: Any) -> bool:
    """Returns whether a cell is a list of messages with roles, which chat-app exports lack."""
    first = value[0] if isinstance(value, list) and value else None
    if not isinstance(first, dict):
        return False
    return bool(rows.first_of(first, ["role"])) or first.keys() >= {"from", "value"}


def from_messages(messages: Any, where: str) -> list[Turn]:
    """Returns the turns of a list of messages in OpenAI's or ShareGPT's format."""
    turns = []
    for message in messages if isinstance(messages, list) else [None]:
        fields = message if isinstance(message, dict) else {}
        role = fields.get("role") or fields.get(rows.first_of(fields, ("role", "from")))
        if (content := fields.get("content")) is None:
            content = fields.get(rows.first_of(fields, ("content", "value", "text")))
        if isinstance(content, list) and rows.is_rich_text(content):
            content = rows.text(content, where)
        learned = str(fields.get("weight")) not in ("0", "0.0", "False")
        speaker = _SPEAKERS.get(str(role).strip().lower())
        if speaker is None or not isinstance(content, str):
            raise BadRow(
                f"{where}: cannot read the message {str(message or messages)[:80]}. Each needs a "
                '"role" (system, user or assistant) and a text as its "content".'
            )
        turns.append(Turn(speaker, content, learned))
    return turns


def from_personachat(row: Mapping[str, Any], where: str) -> Iterator[list[Turn]]:
    """Yields the dialogues of a PersonaChat entry.

    An entry repeats its history before every reply, so a dialogue that the next extends is skipped.
    """
    try:
        persona = [Turn("persona", line) for line in _texts(row["personality"])]
        talks = [_texts([*_texts(u["history"]), u["candidates"][-1]]) for u in row["utterances"]]
    except (LookupError, TypeError):
        raise BadRow(
            f'{where} is not a PersonaChat entry. It needs a list of texts as "personality", and '
            '"utterances" that each have lists of texts as "history" and "candidates".'
        ) from None
    for talk, following in zip(talks, [*talks[1:], []], strict=False):
        if following[: len(talk)] != talk:
            turns = _alternating(talk, last="reply")
            yield persona + [turn for turn in turns if turn.text not in _SILENCES]


def _texts(value: Any) -> list[str]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise TypeError(value)
    return value


def _alternating(texts: Sequence[str], last: str) -> list[Turn]:
    speakers = ("reply", "user") if last == "reply" else ("user", "reply")
    return [Turn(speakers[(len(texts) - 1 - i) % 2], text) for i, text in enumerate(texts)]


def _spoken(turns: Sequence[Turn]) -> list[Turn]:
    tidy = (
        turn._replace(text=re.sub(r"\r\n?", "\n", turn.text).replace(END_OF_TEXT, "").strip())
        for turn in turns
    )
    return [turn for turn in tidy if turn.text]


def _rendered(template: Mapping[str, str], turns: Sequence[Turn]) -> Iterator[Part]:
    answered = True
    for i, (speaker, text, learned) in enumerate(turns):
        flags = DOCUMENT_START if i == 0 else 0
        if speaker != "persona":
            flags |= EXCHANGE_START if answered else 0
            answered = speaker == "reply"
        text = template[speaker].replace("{text}", text)
        if speaker == "reply":
            yield Part(template["before_reply"], Then.NEXT, flags)
            yield Part(text, Then.END, LEARNED if learned else 0)
        else:
            yield Part(text, Then.NEXT, flags)


def parts(turns: Sequence[Turn]) -> list[Part]:
    """Returns a dialogue's parts up to its last learned reply, or [] if it has none."""
    turns = _spoken(turns)
    while turns and not (turns[-1].speaker == "reply" and turns[-1].learned):
        turns.pop()
    return list(_rendered(DEFAULT_TEMPLATE, turns))


def kept(flags: np.ndarray, limit: int) -> tuple[int, int]:
    """Returns (head, start): a document keeps `[:head]` and `[start:]` to fit `limit` tokens.

    The oldest exchanges go first, then the persona's end, then the start of the last prompt. A
    reply is never cut, so a long one still exceeds the limit.
    """
    size = len(flags)
    exchanges = np.flatnonzero(flags & EXCHANGE_START)
    head, last = (int(exchanges[0]), int(exchanges[-1])) if exchanges.size else (0, 0)
    fitting = exchanges[head + size - exchanges <= limit]
    if fitting.size:
        return head, int(fitting[0])
    learned = np.flatnonzero(flags[last:] & LEARNED)
    start = size - limit
    if learned.size:
        start = min(start, last + int(learned[0]) - limit // 2)
    start = max(start, last)
    return max(0, limit - (size - start)) if head else 0, start


def as_question(turns: Sequence[Turn]) -> str:
    """Returns a chat as one prompt, for a model that has learned to answer single prompts.

    It holds the system messages and the user's last one. The model never saw earlier turns.
    """
    spoken = _spoken(turns)
    asked = [turn for turn in spoken if turn.speaker == "user"][-1:]
    return "\n\n".join(x.text for x in [*(t for t in spoken if t.speaker == "persona"), *asked])


def prompt(
    template: Mapping[str, str], tokenizer: Tokenizer, turns: Sequence[Turn], max_tokens: int
) -> list[int]:
    """Returns the tokens before the reply to `turns`, rendered and truncated as in training."""
    *given, _ = _rendered(template, [*_spoken(turns), Turn("reply", "")])
    start_part = Part(np.array(tokenizer.prefix, np.uint32), Then.NEXT, 0)
    ids, flags = at_once([start_part] * bool(tokenizer.prefix) + given, tokenizer)
    assert flags is not None
    head, start = kept(flags & EXCHANGE_START, max_tokens)
    return [*ids[:head].tolist(), *ids[start:].tolist()]
