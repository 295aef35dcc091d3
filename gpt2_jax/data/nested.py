"""Finds rows that are nested in other rows, such as the messages in a chat export."""

import collections
from typing import Any

from gpt2_jax.data.rows import Cells

Path = tuple[str, ...]  # field names from the outside in; a list stands for each of its items

_DEEPEST = 6


def tables(cells: Cells) -> dict[Path, list[Cells]]:
    """Returns the objects in every list inside a row, keyed by the path to that list."""
    found: dict[Path, list[Cells]] = collections.defaultdict(list)

    def visit(value: Cells, path: Path) -> None:
        for name, item in value.items() if len(path) < _DEEPEST else ():
            for inner in _objects(item):
                if isinstance(item, list):
                    found[(*path, name)].append(inner)
                visit(inner, (*path, name))

    visit(cells, ())
    return dict(found)


def at(cells: Cells, path: Path) -> list[Cells]:
    """Returns the objects that `path` leads to inside a row."""
    found = [cells]
    for name in path:
        found = [inner for value in found for inner in _objects(value.get(name))]
    return found


def under(path: Path, cells: Cells) -> Cells:
    """Returns a row that holds only `cells`, nested at `path`."""
    return {path[0]: under(path[1:], cells)} if path else cells


def _objects(value: Any) -> list[Cells]:
    return [item for item in (value if isinstance(value, list) else [value]) if type(item) is dict]
