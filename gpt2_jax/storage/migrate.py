"""Turns a record of an older format into one of today's. See docs/format.md."""

from typing import Any

Record = dict[str, Any]


def migrate(record: Record) -> Record:
    """Returns the record as the newest format holds it, without its `format`."""
    record = dict(record)
    format = record.pop("format")
    if "resolved" in record:  # only a run's record has changed
        for step in (_from_1, _from_2)[format - 1 :]:
            record = step(record)
    return record


def _from_1(record: Record) -> Record:
    """Adds the keys whose defaults differ from what format 1 did without them."""
    old = {"data.examples": False, "data.holdout": "end"}
    return record | {
        "reading": 1,
        "asked": old | record["asked"],
        "resolved": old | {"data.packing": False} | record["resolved"],
    }


def _from_2(record: Record) -> Record:
    """Says whether the examples began with the start token, which those without a prompt did."""
    config, template = record["resolved"], record["template"] or {}
    has_prompt = "reply" in template or template.get("row", "").startswith("[[")
    is_examples = config["data.examples"] or "[[" in template.get("row", "")
    is_language = config.get("task.kind", "language") == "language"
    return record | {"start_token": is_language and is_examples and not has_prompt}
