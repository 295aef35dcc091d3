"""Writes a model's template as the Jinja `chat_template` that transformers applies."""

import json
import re
from collections.abc import Callable, Mapping

from gpt2_jax.errors import notice
from gpt2_jax.tokenizer import row_template
from gpt2_jax.tokenizer.row_template import Slot

_MARK = "{#- Writes a dialogue as gpt2_jax trained on it. -#}"
_PARTS = ("persona", "user", "before_reply", "reply")

_TEXT = """\
  {%- set content = message['content'] -%}
  {%- if content is not string -%}
    {%- set content = content | map(attribute='text') | join('') -%}
  {%- endif -%}
  {%- set content = content.replace('\\r\\n', '\\n').replace('\\r', '\\n') -%}
  {%- set text = content.replace('<|endoftext|>', '') | trim -%}"""
# `state.after` is what comes just before a part: nothing, text or a marker.
_DIALOGUE = """\
{%- set state = namespace(after=<first>) -%}
{{- <prefix> -}}
{%- for message in messages -%}
<text>
  {%- if not text -%}
  {%- elif message['role'] in ['system', 'developer'] -%}
    {{- <persona> -}}
    {%- set state.after = 'text' -%}
  {%- elif message['role'] in ['user', 'human'] -%}
    {{- <user> -}}
    {%- set state.after = 'text' -%}
  {%- elif message['role'] in ['assistant', 'bot', 'gpt', 'model', 'chatgpt', 'bing', 'bard'] -%}
    {{- <before_reply> + <reply> + <end> -}}
    {%- set state.after = 'marker' -%}
  {%- else -%}
    {{- raise_exception('A role must be system, user or assistant.') -}}
  {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- <before_reply> -}}
{%- endif -%}"""
# The system's messages and the user's last make one prompt, as in `dialogue.as_question`.
_QUESTION = """\
{%- set state = namespace(system=[], asked=[], reply='') -%}
{%- for message in messages -%}
<text>
  {%- if not text -%}
  {%- elif message['role'] in ['system', 'developer'] -%}
    {%- set state.system = state.system + [text] -%}
  {%- elif message['role'] in ['user', 'human'] -%}
    {%- set state.asked = [text] -%}
    {%- set state.reply = '' -%}
  {%- else -%}
    {%- set state.reply = text -%}
  {%- endif -%}
{%- endfor -%}
{%- set text = (state.system + state.asked) | join('\\n\\n') -%}
{{- <prefix> -}}
{%- if <written_out> -%}
  {{- text -}}
{%- else -%}
  {{- <filled> -}}
{%- endif -%}
{%- if state.reply and not add_generation_prompt -%}
  {{- <before_reply> + state.reply + <end> -}}
{%- endif -%}"""

Encode = Callable[[str], list[int]]


def is_dialogue(template: Mapping[str, str] | None) -> bool:
    return template is not None and all(part in template for part in _PARTS)


def is_ours(source: str | None) -> bool:
    return source is not None and source.startswith(_MARK)


def slot(template: Mapping[str, str] | None) -> Slot | None:
    """Returns the place for a plain prompt in a template for rows or for dialogues, if any."""
    if not (template and is_dialogue(template)):
        return row_template.slot(template)
    opening, _, closing = (template["user"] + template["before_reply"]).partition("{text}")
    return Slot("text", (opening, closing), closing, True)


def written(
    template: Mapping[str, str] | None, encode: Encode, prefix: str, end: str
) -> str | None:
    """Returns the Jinja for a model that was tuned with `template`, if that lets it chat.

    `prefix` and `end` spell the tokens before a chat and after each reply.
    """
    fills = {"text": _TEXT, "prefix": _literal(prefix), "end": _literal(end)}
    if template and is_dialogue(template):
        source, own = _DIALOGUE, _dialogue_fills(template, encode, prefix, end)
    elif (place := slot(template)) and place.is_question:
        source, own = _QUESTION, _question_fills(place)
    else:
        return None
    return _MARK + "\n" + re.sub(r"<(\w+)>", lambda match: (fills | own)[match[1]], source)


def _question_fills(place: Slot) -> dict[str, str]:
    """These do what the slot's `is_in` and `filled` do, for a text without space at its ends."""
    opening, closing = _literal(place.opening.strip()), _literal(place.closing.rstrip())
    signs = [f"text.startswith({opening})"] * bool(place.opening.strip())
    if place.closing.strip():
        signs += [f"({opening} in text and {closing} in text)" if signs else f"{closing} in text"]
    *around, last = place.around
    last = last.removesuffix(" ")
    return {
        "written_out": " or ".join(signs) or "false",
        "filled": " + text + ".join(map(_literal, [*around, last])),
        "before_reply": _literal(place.closing.removeprefix(last)),
    }


def _dialogue_fills(
    template: Mapping[str, str], encode: Encode, prefix: str, end: str
) -> dict[str, str]:
    fills = {"first": "'marker'" if prefix else "'nothing'"}
    for part in _PARTS:
        terms = " + text + ".join(map(_literal, template[part].split("{text}")))
        terms, text = terms.removesuffix(' + ""'), template[part].replace("{text}", "a")
        if part == "reply":
            if joint := _joint(template["before_reply"], text, encode):
                terms = f"{_literal(joint)} + {terms}"
        else:
            before = {"text": template["user"].replace("{text}", "a"), "marker": end}
            if spaced := [kind for kind in before if _joint(before[kind], text, encode)]:
                terms = f"(' ' if state.after in {spaced} else '') + {terms}"
        fills[part] = terms
    return fills


def _joint(before: str, text: str, encode: Encode) -> str:
    """What makes the joined text give the ids of its parts, which training encodes one by one.

    Some tokenizers put a space before each text that they are given.
    """
    for joint in ("", " "):
        if encode(before + joint + text) == encode(before) + encode(text):
            return joint
    notice(
        f"With this tokenizer, transformers will split a chat otherwise than training did, where "
        f"{before!r} meets {text!r}."
    )
    return ""


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
