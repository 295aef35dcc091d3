"""Writes our dialogue template as the Jinja `chat_template` that transformers applies."""

import json
import re
from collections.abc import Callable, Mapping

from gpt2_jax.errors import notice

_MARK = "{#- Writes a dialogue as gpt2_jax trained on it. -#}"
_PARTS = ("persona", "user", "before_reply", "reply")

# `state.after` is what comes just before a part: nothing, text or a marker.
_TEMPLATE = """\
{%- set state = namespace(after=<first>) -%}
{{- <prefix> -}}
{%- for message in messages -%}
  {%- set content = message['content'] -%}
  {%- if content is not string -%}
    {%- set content = content | map(attribute='text') | join('') -%}
  {%- endif -%}
  {%- set content = content.replace('\\r\\n', '\\n').replace('\\r', '\\n') -%}
  {%- set text = content.replace('<|endoftext|>', '') | trim -%}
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

Encode = Callable[[str], list[int]]


def is_dialogue(template: Mapping[str, str] | None) -> bool:
    return template is not None and all(part in template for part in _PARTS)


def is_ours(source: str | None) -> bool:
    return source is not None and source.startswith(_MARK)


def from_dialogue(template: Mapping[str, str], encode: Encode, prefix: str, end: str) -> str:
    """`prefix` and `end` spell the tokens before a dialogue and after each reply."""
    fills = {"prefix": _literal(prefix), "end": _literal(end)}
    fills["first"] = "'marker'" if prefix else "'nothing'"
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
    return _MARK + "\n" + re.sub(r"<(\w+)>", lambda match: fills[match[1]], _TEMPLATE)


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
