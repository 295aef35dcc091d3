"""TensorBoard's event files: records that each hold a protocol buffer."""

import re
import struct
import time
from collections.abc import Mapping
from typing import Any

import google_crc32c

NAME = re.compile(r"events\.out\.tfevents\.[0-9]+\.run")


def new_name() -> str:
    return f"events.out.tfevents.{int(time.time())}.run"


def header() -> bytes:
    return _record(file_version="brain.Event:2")


def of_row(row: Mapping[str, Any]) -> bytes:
    """The numbers of a row of `metrics.jsonl`. Those from before training stand at step 0."""
    numbers = {tag: x for tag, x in row.items() if tag != "step" and x is not None}
    start = {"val_loss": numbers.pop("start_val_loss")} if "start_val_loss" in numbers else {}
    return b"".join(
        _record(
            step=step, summary={"value": [{"tag": k, "simple_value": x} for k, x in own.items()]}
        )
        for step, own in [(0, start), (row["step"], numbers)]
        if own
    )


def _record(**fields: Any) -> bytes:
    # Only a trainer should wait for this import, which loads PyTorch where that is installed.
    from tensorboardX.proto.event_pb2 import Event

    content = Event(wall_time=time.time(), **fields).SerializeToString()
    length = struct.pack("<Q", len(content))
    return length + _checksum(length) + content + _checksum(content)


def _checksum(content: bytes) -> bytes:
    """tensorboardX's own is computed in Python, and costs more than all else in a logged row."""
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)
