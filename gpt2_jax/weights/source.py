"""What every format's reader returns and every writer takes."""

import dataclasses
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np

from gpt2_jax.model.shape import Shape
from gpt2_jax.tokenizer import Tokenizer

# Takes a name of `tensor_shapes` and returns that tensor in its stored dtype; kernels are
# [in, out]. Ask in the order of `tensor_shapes`: our own format holds one stack at a time.
ReadTensor = Callable[[str], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Source:
    """A model that has been found. No weight is downloaded or read before `open`."""

    name: str
    shape: Shape
    tokenizer: Callable[[], Tokenizer]
    open: Callable[[], AbstractContextManager[ReadTensor]]
    # The dialogue template that the model was tuned with, if any.
    template: dict[str, str] | None = None
    # False if it came without one. `tokenizer` then assumes GPT-2's or refuses.
    has_tokenizer: Callable[[], bool] = lambda: True
