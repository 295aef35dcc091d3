"""The size of a GPT-2, and the names and shapes of its tensors.

Names are OpenAI's. In memory and in our checkpoints the blocks are stacked: `h/mlp/c_fc/w` is
`[n_layer, in, out]`. Outside formats hold one tensor for each block: `h3/mlp/c_fc/w`.
"""

import dataclasses
import math

BLOCKS = "h/"


@dataclasses.dataclass(frozen=True)
class Shape:
    n_layer: int
    n_head: int
    n_embd: int
    n_ctx: int = 1024
    n_vocab: int = 50257


def stacked_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    width = shape.n_embd
    block: dict[str, tuple[int, ...]] = {}
    for name in ("ln_1", "ln_2"):
        block |= {f"{name}/g": (width,), f"{name}/b": (width,)}
    for name, fan_in, fan_out in [
        ("attn/c_attn", width, 3 * width),
        ("attn/c_proj", width, width),
        ("mlp/c_fc", width, 4 * width),
        ("mlp/c_proj", 4 * width, width),
    ]:
        block |= {f"{name}/w": (fan_in, fan_out), f"{name}/b": (fan_out,)}
    return {
        "wte": (shape.n_vocab, width),
        "wpe": (shape.n_ctx, width),
        **{BLOCKS + name: (shape.n_layer, *dims) for name, dims in block.items()},
        "ln_f/g": (width,),
        "ln_f/b": (width,),
    }


def is_stacked(name: str) -> bool:
    return name.startswith(BLOCKS)


def is_matrix(name: str) -> bool:
    """False for biases and norms, which always stay in float32."""
    return name in ("wte", "wpe") or name.endswith("/w")


def layer_name(stacked_name: str, layer: int) -> str:
    return f"h{layer}/{stacked_name.removeprefix(BLOCKS)}"


def tensor_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """One entry for each block's tensor. All layers of one kind come together."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, dims in stacked_shapes(shape).items():
        if is_stacked(name):
            shapes |= {layer_name(name, layer): dims[1:] for layer in range(shape.n_layer)}
        else:
            shapes[name] = dims
    return shapes


def weight_count(shape: Shape) -> int:
    return sum(math.prod(dims) for dims in stacked_shapes(shape).values())


def split_name(name: str) -> tuple[str, int | None]:
    """The inverse of `layer_name`; the layer is None outside the blocks."""
    scope, _, rest = name.partition("/")
    return (BLOCKS + rest, int(scope[1:])) if scope.startswith("h") else (name, None)
