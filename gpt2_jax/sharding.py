"""The mesh, and every rule for laying an array over it."""

import math
from collections.abc import Sequence

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from gpt2_jax.errors import UserError

AXES = ("data", "fsdp", "tensor")
ROWS = ("data", "fsdp")  # the axes that split a batch


def mesh_sizes(asked: Sequence[int | None], devices: int) -> tuple[int, ...]:
    """Returns the size of each axis. An unset `fsdp`, or else `data`, takes what remains."""
    given = [1 if size is None else size for size in asked]
    unset = [axis for axis in (1, 0) if asked[axis] is None]
    if unset and -1 not in given:
        given[unset[0]] = -1
    known = math.prod(size for size in given if size != -1)
    sizes = tuple(devices // max(known, 1) if size == -1 else size for size in given)
    if given.count(-1) > 1 or math.prod(sizes) != devices:
        named = ", ".join(f"mesh.{axis}={size}" for axis, size in zip(AXES, given, strict=True))
        raise UserError(
            f"The mesh ({named}) does not match the {devices} device(s). The sizes must multiply "
            f"to {devices}; one of them may be -1, to take the devices that remain."
        )
    return sizes


def make_mesh(asked: Sequence[int | None] = (1, -1, 1), devices: Sequence | None = None) -> Mesh:
    devices = devices or jax.devices()
    sizes = mesh_sizes(asked, len(devices))
    return Mesh(mesh_utils.create_device_mesh(sizes, devices, allow_split_physical_axes=True), AXES)


def row_shards(mesh: Mesh) -> int:
    return math.prod(mesh.shape[axis] for axis in ROWS)


def for_tensor(mesh: Mesh, name: str, dims: Sequence[int]) -> NamedSharding:
    """Where a weight lives, and its gradient and statistics. Vectors are copied everywhere."""
    choices: list[tuple] = []
    if name in ("wte", "wpe", "lm_head") and len(dims) == 2:
        # By width, since 50,257 rows divide by no usual device count.
        choices = [(None, ("fsdp", "tensor")), (None, "fsdp"), (None, "tensor")]
    elif name.endswith("/w") and len(dims) == 3:
        choices = [("fsdp", "tensor"), (None, ("tensor", "fsdp")), ("fsdp", None), (None, "tensor")]
        if "c_proj" in name:  # takes the split heads or hidden units as its input
            choices = [choice[::-1] for choice in choices]
        choices = [(None, *choice) for choice in choices]
    fitting = (spec for spec in choices if _divides(mesh, spec, dims))
    return NamedSharding(mesh, P(*next(fitting, ())))


def _divides(mesh: Mesh, spec: Sequence, dims: Sequence[int]) -> bool:
    parts = [math.prod(mesh.shape[a] for a in np.atleast_1d(axes)) if axes else 1 for axes in spec]
    return all(size % part == 0 for size, part in zip(dims, parts, strict=True))


def replicated(mesh: Mesh) -> NamedSharding:
    return NamedSharding(mesh, P())


def by_rows(mesh: Mesh, axis: int = 0) -> NamedSharding:
    return NamedSharding(mesh, P(*[None] * axis, ROWS))


def constrain(x: jax.Array, mesh: Mesh, *spec: str | tuple[str, ...] | None) -> jax.Array:
    if mesh.size == 1:
        return x
    return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, P(*spec)))


def like_weight(x: jax.Array, mesh: Mesh, name: str) -> jax.Array:
    """Lays `x` out as the weight `name`, or as one layer of it."""
    one_layer = name.endswith("/w") and x.ndim == 2
    spec = tuple(for_tensor(mesh, name, (1, *x.shape) if one_layer else x.shape).spec)
    return constrain(x, mesh, *spec[one_layer:])
