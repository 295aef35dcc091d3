"""Drives decoding from the host: batches of prompts, length buckets, the sliding window."""

import dataclasses
import math
import numbers
import secrets
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from gpt2_jax import hosts, runtime, sharding
from gpt2_jax.config import suggestion
from gpt2_jax.errors import UserError, notice
from gpt2_jax.inference import decoding
from gpt2_jax.inference.filters import Filters
from gpt2_jax.inference.text import TextStream
from gpt2_jax.model import noise
from gpt2_jax.model.gpt2 import Weights
from gpt2_jax.model.setup import Setup
from gpt2_jax.tokenizer import Tokenizer
from gpt2_jax.weights.placement import to_devices

MOST_ROWS = {"cpu": 32, "gpu": 256, "tpu": 256}  # on one device; more gain no speed
MOST_SAMPLES = MOST_TOKENS = 10**6


@dataclasses.dataclass(frozen=True)
class Options:
    max_new_tokens: int = 200
    temperature: float = 1.0
    top_k: int = 40
    top_p: float = 1.0
    repetition_penalty: float = 1.0
    stop: str | Sequence[str] | None = ()
    num_samples: int = 1
    seed: int | None = None
    include_prompt: bool = True

    def __post_init__(self) -> None:
        for name, kind, least, most in [
            ("max_new_tokens", numbers.Integral, 0, MOST_TOKENS),
            ("temperature", numbers.Real, 0, 1000),
            ("top_k", numbers.Integral, 0, 2**31 - 1),
            ("top_p", numbers.Real, 0, 1),
            ("repetition_penalty", numbers.Real, 0.001, 1000),
            ("num_samples", numbers.Integral, 1, MOST_SAMPLES),
            *[("seed", numbers.Integral, 0, 2**32 - 1)] * (self.seed is not None),
        ]:
            value = getattr(self, name)
            if not (isinstance(value, kind) and least <= float(value) <= most):  # type: ignore
                what = "a whole number" if kind is numbers.Integral else "a number"
                raise UserError(f"{name} cannot be {value!r}. Give {what} from {least} to {most}.")
        if not all(isinstance(stop, str) and stop for stop in self.stops):
            raise UserError(f"stop cannot be {self.stop!r}. Each stop must be some text.")

    @property
    def stops(self) -> list[Any]:
        if isinstance(self.stop, list | tuple):
            return list(self.stop)
        return [self.stop] if self.stop else []

    @property
    def filters(self) -> Filters:
        return Filters(
            np.float32(self.temperature),
            np.int32(self.top_k),
            np.float32(self.top_p),
            np.float32(self.repetition_penalty),
        )


def options(keywords: dict[str, Any]) -> Options:
    known = [field.name for field in dataclasses.fields(Options)]
    if unknown := sorted(keywords.keys() - known):
        raise UserError(f"There is no option {unknown[0]}. {suggestion(unknown[0], known)}")
    return Options(**keywords)


class Piece(NamedTuple):
    sample: int
    text: str
    last: bool


def bucket(size: int, least: int, most: int) -> int:
    """Few sizes mean few compilations."""
    return min(most, max(least, 1 << (size - 1).bit_length()))


def sizes(setup: Setup, prompt: int, new: int) -> tuple[int, int]:
    """The padded length of a prompt, and the room in the cache."""
    room = 128 * math.ceil((prompt + new) / 128)  # finer, since every token reads all of it
    length = bucket(prompt, 32, setup.shape.n_ctx)
    return length, min(max(room, length), setup.shape.n_ctx)


def padded_rows(setup: Setup, count: int) -> int:
    shards = sharding.row_shards(setup.mesh)
    # For a lone row a CPU widens half precision to float32, which costs more than a spare row.
    least = 2 if setup.platform == "cpu" and setup.compute != "float32" else 1
    return shards * bucket(math.ceil(count / shards), least, MOST_ROWS[setup.platform])


def largest_sizes(setup: Setup, prompt: int, new: int) -> tuple[int, int]:
    """A window that slides is read again whole."""
    return sizes(setup, prompt + new if prompt + new > setup.shape.n_ctx else prompt, new)


def row_bytes(setup: Setup, length: int, room: int) -> int:
    shape = setup.shape
    cache = 2 * shape.n_layer * shape.n_embd * room * setup.dtype.itemsize
    # A TPU pads a head of 64 to 128, and a compiler may keep a second cache.
    return 4 * cache + length * (64 * shape.n_embd + 8 * shape.n_head * length) + 32 * shape.n_vocab


def _rows_that_fit(setup: Setup, prompt: int, new: int) -> int:
    row = row_bytes(setup, *largest_sizes(setup, prompt, new))
    rows = runtime.free_memory(setup.mesh.local_devices[0]) // 2 // row
    rows = -hosts.largest(-min(max(rows, 1), MOST_ROWS[setup.platform]))[0]
    return sharding.row_shards(setup.mesh) << (rows.bit_length() - 1)


@dataclasses.dataclass(frozen=True)
class Generator:
    setup: Setup
    weights: Weights | decoding.Unstacked
    tokenizer: Tokenizer

    def pieces(
        self, prompts: Sequence[Sequence[int]], options: Options, steps: int = decoding.MOST_STEPS
    ) -> Iterator[Piece]:
        """One continuation of each prompt, looked at every `steps` tokens."""
        seed = hosts.largest(secrets.randbits(31))[0] if options.seed is None else options.seed
        prompts = [prompt or [self.tokenizer.eot_id] for prompt in prompts]
        longest, context = max(map(len, prompts), default=1), self.setup.shape.n_ctx
        if longest > context:
            notice(f"A prompt has {longest:,} tokens. The model sees only its last {context:,}.")
        rows, slid = (
            _rows_that_fit(self.setup, longest, options.max_new_tokens),
            [longest > context],
        )
        for first in range(0, len(prompts), rows):
            yield from self._batch(prompts[first : first + rows], first, seed, options, steps, slid)

    def _batch(
        self,
        prompts: Sequence[Sequence[int]],
        first: int,
        seed: int,
        options: Options,
        steps: int,
        slid: list[bool],
    ) -> Iterator[Piece]:
        if not options.max_new_tokens:
            yield from (Piece(first + row, "", True) for row in range(len(prompts)))
            return
        context, rows = self.setup.shape.n_ctx, padded_rows(self.setup, len(prompts))
        streams = {i: TextStream(self.tokenizer, p, options.stops) for i, p in enumerate(prompts)}
        windows = {row: list(prompt[-context:]) for row, prompt in enumerate(prompts)}
        seen = np.zeros((rows, self.setup.shape.n_vocab), bool)
        for row, prompt in enumerate(prompts):
            seen[row, prompt] = True
        keys = np.asarray(noise.fold(seed, first + np.arange(rows)))
        cursor, cache, drawn = decoding.Cursor(None, None, seen, keys, np.int32(0)), None, 0
        while streams:
            if max(map(len, windows.values())) > context:
                if not slid[0]:
                    notice(
                        f"The text is past the model's {context:,} tokens, so its window slides."
                    )
                slid[0], cache = True, None
                # Positions are absolute, so the cache cannot shift. Room is made in one go.
                keep = context - max(1, context // 4)
                windows = {row: w[-keep:] if len(w) > context else w for row, w in windows.items()}
            left = options.max_new_tokens - drawn
            if cache is None:
                cache, cursor = self._start(windows, cursor, left)
            count = min(steps, left, context + 1 - max(map(len, windows.values())))
            tokens, cache, cursor = decoding.decode(
                self.setup,
                self.weights,
                cache,
                cursor,
                options.filters,
                np.int32(self.tokenizer.vocab_size),
                np.int32(count),
            )
            new = np.asarray(tokens)[:, :count].tolist()
            for row, stream in list(streams.items()):
                numbered = enumerate(new[row], 1)
                text = "".join(stream.add(t, i == left) for i, t in numbered if not stream.done)
                windows[row] += new[row]
                if stream.done:
                    del streams[row], windows[row]
                yield Piece(first + row, text, stream.done)
            drawn += count

    def _start(self, windows: dict[int, list[int]], cursor: decoding.Cursor, left: int) -> Any:
        """Fills the cache from the rows that are still running."""
        rows, mesh = len(cursor.keys), self.setup.mesh
        length, room = sizes(self.setup, max(map(len, windows.values())), left)
        ids, position = np.zeros((rows, length), np.int32), np.zeros(rows, np.int32)
        for row, window in windows.items():
            ids[row, : len(window)], position[row] = window, len(window) - 1
        cursor = cursor._replace(token=ids[np.arange(rows), position], position=position)
        cursor = jax.tree.map(
            lambda x: to_devices(np.asarray(x), sharding.replicated(mesh)), cursor
        )
        placed = to_devices(ids, sharding.by_rows(mesh))
        return decoding.prefill(self.setup, room, self.weights, placed), cursor


def in_order(pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Holds a sample's pieces back until the samples before it are complete."""
    waiting: dict[int, list[Piece]] = {}
    turn = 0
    for piece in pieces:
        waiting.setdefault(piece.sample, []).append(piece)
        while turn in waiting:
            ready = waiting.pop(turn)
            yield from ready
            turn += ready[-1].last


def compiled_bytes(
    setup: Setup, weights: Any, samples: int, length: int, room: int, peak: Any
) -> int:
    """What generating needs beside the weights. `peak(compiled)` gives that of one program."""
    rows = padded_rows(setup, samples)

    def array(dtype: Any, *dims: int) -> Any:
        return jax.ShapeDtypeStruct(dims, dtype, sharding=sharding.replicated(setup.mesh))

    ids = jax.ShapeDtypeStruct((rows, length), np.int32, sharding=sharding.by_rows(setup.mesh))
    prefill = decoding.prefill.lower(setup, room, weights, ids).compile()
    whole, row = array(np.int32), array(np.int32, rows)
    seen = array(np.bool_, rows, setup.shape.n_vocab)
    cursor = decoding.Cursor(row, row, seen, array(np.uint32, rows), whole)
    filters = Options().filters
    decode = decoding.decode.lower(setup, weights, prefill.out_info, cursor, filters, whole, whole)
    return max(peak(prefill), peak(decode.compile()))
