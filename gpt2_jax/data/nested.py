"""Rows that lie inside other rows, as the messages of a chat's export do."""

import collections
from typing import Any

from gpt2_jax.data.rows import Cells

Path = tuple[str, ...]  # the names of the fields on the way; a list on the way stands for its items

_DEEPEST = 6


def tables(cells: Cells) -> dict[Path, list[Cells]]:
    """The objects in every list inside a row, by the path to that list."""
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
    found = [cells]
    for name in path:
        found = [inner for value in found for inner in _objects(value.get(name))]
    return found


def under(path: Path, cells: Cells) -> Cells:
    """The row that holds only `cells`, at `path`."""
    return {path[0]: under(path[1:], cells)} if path else cells


def _objects(value: Any) -> list[Cells]:
    return [item for item in (value if isinstance(value, list) else [value]) if type(item) is dict]
