"""Puts the keys into words, for `--help` and for docs/configuration.md."""

import re

from gpt2_jax.config.keys import GROUPS, KEYS, Key


def plain(markdown: str) -> str:
    """Returns the text without its links and backticks."""
    return re.sub(r"\[([^\[\]]+)\]\([^)]+\)", r"\1", markdown).replace("`", "")


def described(key: Key) -> str:
    """Returns the key's meaning, with the values and the tasks that it takes, in Markdown."""
    parts = [key.meaning]
    for title, names in [("Values", key.choices), ("Only for", key.tasks)]:
        parts += [f"{title}: {', '.join(f'`{name}`' for name in names)}."] * bool(names)
    return " ".join(parts)


def default(key: Key) -> str:
    """Returns the default as the manual shows it, or "" if it is empty."""
    if key.default is None:
        return "chosen" if key.is_chosen else "unset"
    if isinstance(key.default, tuple):
        return "all" if key.default else ""
    if isinstance(key.default, str):
        return key.default and f"`{key.default}`"
    return f"{key.default:g}" if isinstance(key.default, float) else str(key.default).lower()


def tables() -> str:
    """Returns a section of Markdown for each group of keys."""
    lines = []
    for name, group in GROUPS.items():
        lines += [f"## `{name}`", "", str(group.__doc__), ""]
        lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        own = {dotted: key for dotted, key in KEYS.items() if dotted.startswith(f"{name}.")}
        lines += [f"| `{x}` | {default(key)} | {described(key)} |" for x, key in own.items()] + [""]
    return "\n".join(lines)
