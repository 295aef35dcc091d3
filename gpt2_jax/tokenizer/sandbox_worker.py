"""Answers sandbox.py from a process of its own, with a line of JSON for each line.

It imports nothing of ours.
"""

import contextlib
import datetime
import faulthandler
import functools
import json
import os
import sys
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2 import ext, nodes, parser, sandbox


class Objection(Exception):
    """The template itself objects to the messages."""


class Generation(ext.Extension):
    """transformers marks the assistant's words with this tag. It changes no text."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _refuse(message: str) -> NoReturn:
    raise Objection(message)


@functools.lru_cache(maxsize=4)
def _compiled(source: str) -> jinja2.Template:
    """With the settings and the helpers that transformers gives a template."""
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda format: datetime.datetime.now().strftime(format)
    return environment.from_string(source)


def _answer(request: dict[str, Any]) -> dict[str, str]:
    pieces, size = [], 0
    try:
        for piece in _compiled(request["template"]).generate(request["variables"]):
            pieces.append(piece)
            if (size := size + len(piece)) > request["characters"]:
                return {"failure": f"it writes more than {request['characters']:,} characters"}
    except Objection as refusal:
        return {"refusal": str(refusal)[:300]}
    except MemoryError:
        return {"failure": "it takes too much memory"}
    except Exception as error:
        return {"failure": str(error)[:300].rstrip(".") or type(error).__name__}
    return {"text": "".join(pieces)}


def main(memory: int) -> None:
    with contextlib.suppress(ImportError, ValueError, OSError):  # only Linux is sure to have it
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    with open(os.devnull, "w") as nowhere:
        for line in sys.stdin.buffer:
            request = json.loads(line)
            # This timer needs no turn in the interpreter, so it also ends one long operation.
            faulthandler.dump_traceback_later(request["seconds"], exit=True, file=nowhere)
            answer = _answer(request)
            faulthandler.cancel_dump_traceback_later()
            print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
