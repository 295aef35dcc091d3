"""Names the types that belong to no one package."""

from typing import Any, TypeVar

T = TypeVar("T")
Tree = TypeVar("Tree")  # any nest of arrays, as jax.tree maps over
Json = dict[str, Any]  # an object as `json.loads` returns it
