"""Reads a pickle as data. Nothing is imported, and nothing that the file names is called.

`pickle.Unpickler` with a strict `find_class` would run no code either, but a few bytes make it
allocate gigabytes (a large memo index) or overflow the C stack (a nested tuple as a key). So
`pickletools` splits the stream, and the opcodes that plain data needs are carried out here.
"""

import dataclasses
import io
import pickletools
import warnings
from collections.abc import Callable, Collection, Iterator
from typing import Any

MAX_BYTES = 16 << 20  # that of the largest GPT-2 with its optimizer has 0.3 MiB
MAX_OPERATIONS = 1_000_000
MAX_KEY_LENGTH = 1024

_ORDERED_DICT = "collections.OrderedDict"
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "BINFLOAT"),
    *("BINSTRING", "SHORT_BINSTRING", "BINUNICODE", "SHORT_BINUNICODE"),
    *("BINBYTES", "SHORT_BINBYTES"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


class Malformed(Exception):
    """The file is no pickle of plain data, or passes a limit. The text completes "The file ..."."""


class Forbidden(Exception):
    """The pickle names a global that is not admitted. The text is that name."""


@dataclasses.dataclass(frozen=True)
class Global:
    """Stands for a function or a class."""

    name: str


def load(
    stream: io.BytesIO,
    admitted: Collection[str],
    call: Callable[[str, tuple[Any, ...]], object],
    persistent: Callable[[Any], object],
) -> Any:
    """Reads one pickle, and leaves the stream at its end.

    Args:
        stream: in memory, so that no length in it can ask for more than is there.
        admitted: the globals that it may name, as `module.name`, besides OrderedDict.
        call: gives the value of an admitted global applied to arguments.
        persistent: gives the value of a persistent id.

    Returns:
        Dicts, lists, tuples and scalars, which may be nested without end: never walk or print it.
    """
    machine = _Machine(admitted, call, persistent)
    with warnings.catch_warnings(action="ignore"):  # of bad escapes in the oldest opcodes
        for operation, argument in _operations(stream):
            machine.execute(operation, argument)
    return machine.pop(1)[0]


def _operations(stream: io.BytesIO) -> Iterator[tuple[str, Any]]:
    try:
        for opcode, argument, _ in pickletools.genops(stream):
            yield opcode.name, argument
    except ValueError:
        raise Malformed("is cut short, or is not a file of PyTorch's") from None


class _Machine:
    def __init__(
        self,
        admitted: Collection[str],
        call: Callable[[str, tuple[Any, ...]], object],
        persistent: Callable[[Any], object],
    ) -> None:
        self.admitted, self.call, self.persistent = admitted, call, persistent
        self.stack: list[Any] = []
        self.marks: list[int] = []
        self.memo: dict[int, Any] = {}
        self.operations = 0

    def execute(self, operation: str, argument: Any) -> None:
        self.count(1)
        push = self.stack.append
        match operation:
            case _ if operation in _LITERALS:
                push(argument)
            case _ if operation in _CONSTANTS:
                push(_CONSTANTS[operation])
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "MARK":
                self.marks.append(len(self.stack))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self.memo[len(self.memo) if argument is None else argument] = self.top(object)
            case "BINGET" | "LONG_BINGET":
                require(argument in self.memo)
                push(self.memo[argument])
            case "EMPTY_LIST":
                push([])
            case "EMPTY_DICT":
                push({})
            case "TUPLE":
                push(tuple(self.pop_to_mark()))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                push(tuple(self.pop(int(operation[-1]))))
            case "APPEND" | "APPENDS":
                items = self.pop(1) if operation == "APPEND" else self.pop_to_mark()
                self.top(list).extend(items)
            case "SETITEM" | "SETITEMS":
                items = self.pop(2) if operation == "SETITEM" else self.pop_to_mark()
                require(len(items) % 2 == 0)
                self.top(dict).update(zip(map(_key, items[::2]), items[1::2], strict=True))
            case "GLOBAL" | "INST":
                named = self.named(argument.replace(" ", ".", 1))
                require(operation == "GLOBAL")
                push(named)
            case "STACK_GLOBAL":
                parts = self.pop(2)
                require(all(isinstance(part, str) for part in parts))
                push(self.named(".".join(parts)))
            case "REDUCE":
                push(self.reduce(*self.pop(2)))
            case "BUILD":  # a state dict's `_metadata`, which says nothing of the tensors
                self.pop(1)
                self.top(dict)
            case "BINPERSID":
                push(self.persistent(self.pop(1)[0]))
            case _:
                raise Malformed(f"is damaged, or holds more than tensors (opcode {operation})")

    def count(self, operations: int) -> None:
        self.operations += operations
        if self.operations > MAX_OPERATIONS:
            raise Malformed(f"has a pickle of more than {MAX_OPERATIONS:,} operations")

    def named(self, name: str) -> Global:
        if name != _ORDERED_DICT and name not in self.admitted:
            raise Forbidden(ascii(name[:200])[1:-1])
        return Global(name)

    def reduce(self, function: Any, arguments: Any) -> object:
        require(isinstance(function, Global) and isinstance(arguments, tuple))
        if function.name != _ORDERED_DICT:
            return self.call(function.name, arguments)
        pairs = arguments[0] if arguments else []  # Python 2 passes the items
        require(isinstance(pairs, list))
        self.count(len(pairs))
        require(all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs))
        return {_key(key): value for key, value in pairs}

    def top(self, kind: type) -> Any:
        require(len(self.stack) > self.floor() and isinstance(self.stack[-1], kind))
        return self.stack[-1]

    def floor(self) -> int:
        return self.marks[-1] if self.marks else 0

    def pop(self, count: int) -> list[Any]:
        start = len(self.stack) - count
        require(start >= self.floor())
        items = self.stack[start:]
        del self.stack[start:]
        return items

    def pop_to_mark(self) -> list[Any]:
        require(bool(self.marks))
        return self.pop(len(self.stack) - self.marks.pop())


def require(condition: bool) -> None:
    if not condition:
        raise Malformed("is damaged: its pickle does not describe tensors")


def _key(key: Any) -> str | int:
    """Only what is hashed and compared in bounded time."""
    short_text = isinstance(key, str) and len(key) <= MAX_KEY_LENGTH
    if not (short_text or (isinstance(key, int) and key.bit_length() <= 64)):
        raise Malformed(
            f"has a key that is neither a number nor a text of up to {MAX_KEY_LENGTH:,} characters"
        )
    return key
