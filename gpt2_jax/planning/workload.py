"""What the data and the tokenizer tell a plan. Without them, it assumes full rows."""

import dataclasses
import math

import numpy as np
from ml_collections import ConfigDict

from gpt2_jax.data.dataset import Dataset
from gpt2_jax.inference.validation import spread
from gpt2_jax.objectives import packing
from gpt2_jax.objectives.base import Objective
from gpt2_jax.objectives.language import Language
from gpt2_jax.tokenizer import Tokenizer

_SAMPLE = 1024  # examples
_SHARING = 4  # examples of the mean length that a packed row should hold, so that little is left


@dataclasses.dataclass(frozen=True)
class Workload:
    objective: Objective = Language()
    masked: bool = False  # whether some tokens are not learned
    added: range | None = None  # the ids of `model.added_tokens`
    # Only where examples are packed: the longest sequence, the held-out ones included, and the
    # lengths of the sequences of an even sample of examples.
    longest: int = 0
    sample: tuple[tuple[int, ...], ...] = ()

    @classmethod
    def of(
        cls,
        config: ConfigDict,
        dataset: Dataset,
        tokenizer: Tokenizer,
        objective: Objective | None = None,
    ) -> "Workload":
        objective, train = objective or Language(), dataset.train
        ids = [i for token in config.model.added_tokens for i in tokenizer.encode(token)]
        # A token that the vocabulary had already is no new one.
        new = [i for i in ids if i >= tokenizer.vocab_size - len(tokenizer.added_tokens)]
        plain = cls(objective, train.masked, range(min(new), max(new) + 1) if new else range(0))
        if not (config.data.packing and train.examples):
            return plain
        examples = (objective.encode(train, i, True) for i in spread(train.sequences, _SAMPLE))
        return dataclasses.replace(
            plain,
            longest=max(int(part.lengths().max()) for part in (train, dataset.validation) if part),
            sample=tuple(tuple(len(ids) for ids, _ in example) for example in examples),
        )

    def row_length(self, config: ConfigDict, platform: str) -> int:
        """Packed rows are as short as packs well, since attention costs their square."""
        if not self.sample:
            return config.data.seq_len
        mean = np.mean([size for sizes in self.sample for size in sizes])
        wanted = max(self.longest, min(min(_SHARING, config.train.batch_size) * mean, 512))
        step = 16 if wanted <= 64 or platform == "cpu" else 128  # the fused kernels want 128
        return step * math.ceil(wanted / step)

    def rows(self, batch_size: int, length: int) -> tuple[float, float]:
        """The mean and the deviation of the packed rows that an update fills."""
        totals = np.array([sum(sizes) for sizes in self.sample])
        some = [self.sample[i] for i in spread(len(self.sample), min(batch_size, 256))]
        (places,) = packing.packed(some, sum(map(len, some)), length)
        filled = np.bincount([p.row for p in places], [some[p.example][p.sequence] for p in places])
        room = np.sort(filled)[1:].mean() if len(filled) > 1 else length  # all but the last row
        return batch_size * totals.mean() / room, batch_size**0.5 * totals.std() / room
