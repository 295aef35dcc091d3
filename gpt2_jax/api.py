"""The public functions, and the model object."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from gpt2_jax import config as config_lib
from gpt2_jax import hosts, runtime, sharding
from gpt2_jax.data import dialogue
from gpt2_jax.data.dataset import open_corpus
from gpt2_jax.errors import UserError
from gpt2_jax.inference import copying, decoding, generation, scoring, tasks
from gpt2_jax.inference.generation import Options, Piece
from gpt2_jax.inference.text import without_markers
from gpt2_jax.model.gpt2 import Weights
from gpt2_jax.model.hardware import inference_setup
from gpt2_jax.model.setup import Setup
from gpt2_jax.planning import fit
from gpt2_jax.run import trainer
from gpt2_jax.storage.cache import cache_folder
from gpt2_jax.weights import export, placement
from gpt2_jax.weights.resolve import resolve
from gpt2_jax.weights.source import Source

PathLike = str | os.PathLike[str]


def check_fit(
    config: ConfigDict, device: str | None = None, memory_gib: float | None = None
) -> dict[str, Any]:
    """Prints what a run would use and whether it fits, and returns the same as fields."""
    fields = fit.check(config, device, memory_gib)
    print(fit.summary(fields), fit.verdict(fields), sep="\n")
    return fields


def finetune(
    config: ConfigDict,
    workdir: PathLike | None = None,
    on_update: Callable[[dict[str, Any]], Any] | None = None,
    allow_changes: bool = False,
) -> "Model":
    """Trains or resumes. After an interrupt it saves, then raises KeyboardInterrupt."""
    if workdir is None:
        workdir = Path(
            "runs", Path(config_lib.checked(config).model.source or "scratch").name.lower()
        )
    return _loaded(trainer.train(config, workdir, allow_changes, on_update), None)


def load(source: PathLike, compute: str | None = None) -> "Model":
    """Loads any SOURCE onto the devices."""
    return _loaded(resolve(source), compute)


def _loaded(source: Source, compute: str | None) -> "Model":
    model = Model(source, compute)
    model._weights  # noqa: B018  now, while the source is as it was found
    return model


class Model:
    """A GPT-2 with its tokenizer. Get one from `load` or `finetune`."""

    def __init__(self, source: Source, compute: str | None) -> None:
        if compute is not None and compute not in config_lib.COMPUTE_TYPES:
            choices = ", ".join(config_lib.COMPUTE_TYPES)
            raise UserError(f"compute cannot be {compute!r}. Choose from: {choices}.")
        self._source, self._compute, self._tokenizer = source, compute, source.tokenizer()

    def __repr__(self) -> str:
        return f"<gpt2_jax model {self._source.name}: {self._source.shape}>"

    def _setup(self, default: str) -> Setup:
        hosts.join()
        runtime.start(cache_folder("programs"))
        return inference_setup(self._source.shape, sharding.make_mesh(), self._compute or default)

    @functools.cached_property
    def _weights(self) -> Weights:
        with _memory_advice():
            return placement.place(self._source, self._setup("float32").mesh)

    @functools.cached_property
    def _generator(self) -> generation.Generator:
        setup, weights = self._setup("auto"), self._weights
        apart = setup.platform == "cpu" and setup.mesh.size == 1
        return generation.Generator(
            setup, decoding.unstacked(setup, weights) if apart else weights, self._tokenizer
        )

    def encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(_texts([text])[0])

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(self._checked_ids(ids).tolist())

    def _checked_ids(self, ids: Iterable[int]) -> np.ndarray:
        array, size = np.asarray(list(ids)), self._source.shape.n_vocab
        if array.size and not (
            array.ndim == 1 and array.dtype.kind in "iu" and 0 <= array.min() <= array.max() < size
        ):
            raise UserError(f"Token ids must be a flat list of whole numbers from 0 to {size - 1}.")
        return array.astype(np.int32)

    def logits(self, ids: Iterable[int]) -> np.ndarray:
        """float32 [len(ids), vocabulary]"""
        tokens, setup = self._checked_ids(ids), self._setup("float32")
        if not 1 <= len(tokens) <= setup.shape.n_ctx:
            raise UserError(
                f"Give 1 to {setup.shape.n_ctx} ids, the model's context, not {len(tokens)}."
            )
        rows = np.zeros(
            (sharding.row_shards(setup.mesh), scoring.padded_length(setup, len(tokens))), np.int32
        )
        rows[0, : len(tokens)] = tokens
        with _memory_advice():
            placed = placement.to_devices(rows, sharding.by_rows(setup.mesh))
            return np.array(scoring.all_logits(setup, self._weights, placed))[: len(tokens)]

    def generate(self, prompt: str | Sequence[str] = "", **options: Any) -> list[str]:
        """`num_samples` texts for each prompt, prompt by prompt. Keywords as `sample`'s flags."""
        prompts, settings = _texts(prompt), generation.options(options)
        texts = [""] * (len(prompts) * settings.num_samples)
        for piece in self._pieces(prompts, settings, decoding.MOST_STEPS):
            texts[piece.sample] += piece.text
        return texts

    def stream(self, prompt: str = "", **options: Any) -> Iterator[str]:
        """One sample, as it is drawn. It joins to what `generate` returns."""
        prompts, settings = _texts(prompt), generation.options(options)
        if len(prompts) * settings.num_samples != 1:
            raise UserError("A stream is of one sample of one prompt. For more, use generate.")
        return (piece.text for piece in self._pieces(prompts, settings, 2) if piece.text)

    def _pieces(self, prompts: list[str], options: Options, steps: int) -> Iterator[Piece]:
        if len(prompts) * options.num_samples > generation.MOST_SAMPLES:
            raise UserError(f"Ask for at most {generation.MOST_SAMPLES:,} samples at a time.")
        ids = [x for x in self._tokenizer.encode_batch(prompts) for _ in range(options.num_samples)]
        with _memory_advice():
            pieces = self._generator.pieces(ids, options, steps)
            for sample in range(len(ids)) if options.include_prompt else ():
                yield Piece(sample, without_markers(prompts[sample // options.num_samples]), False)
            yield from pieces

    def reply(self, turns: Sequence[str], persona: str | Sequence[str] = (), **options: Any) -> str:
        """A dialogue model's answer. `turns` alternate, and end with the user's."""
        settings, context = generation.options(options), self._source.shape.n_ctx
        room = context - min(settings.max_new_tokens, context // 2)
        prompt = dialogue.chat_prompt(
            self._template(), self._tokenizer, _texts(persona), _texts(turns), room
        )
        with _memory_advice():
            return "".join(p.text for p in self._generator.pieces([prompt], settings)).strip()

    def _template(self) -> dict[str, str]:
        if not self._source.template:
            raise UserError(
                f"{self._source.name} was not tuned on dialogue, so it cannot chat. Fine-tune it "
                "on PersonaChat JSON or on JSON Lines of messages first."
            )
        return self._source.template

    def evaluate(self, data: PathLike, **options: Any) -> dict[str, Any]:
        """Keywords as `evaluate`'s flags."""
        task = tasks.prepare(data, self._tokenizer, self._source.shape.n_ctx, **options)
        with _memory_advice():
            return tasks.run(self._setup("float32"), self._weights, task)

    def copied(self, texts: str | Sequence[str], corpus: PathLike, **reading: Any) -> list[float]:
        """For each text, the share that stands word for word in the corpus."""
        data = tasks.reading_config(self._source.shape.n_ctx, reading)
        stream = open_corpus(corpus, self._tokenizer, data, held_out=False).stream()
        return copying.copied_shares(self._tokenizer.encode_batch(_texts(texts)), stream)

    def save(
        self,
        output: PathLike,
        format: str = "huggingface",
        dtype: str | None = None,
        overwrite: bool = False,
    ) -> None:
        """Writes a self-contained folder: "huggingface", "openai" or "orbax"."""
        read = placement.reader(self._weights)
        source = dataclasses.replace(
            self._source,
            tokenizer=lambda: self._tokenizer,
            open=lambda: contextlib.nullcontext(read),
        )
        export.export(source, Path(output), format, dtype, overwrite)


def _texts(value: Any) -> list[str]:
    texts = list(value) if isinstance(value, list | tuple) else [value]
    if wrong := [text for text in texts if not isinstance(text, str)]:
        raise UserError(
            f"Text must be a string or a list of strings, not {type(wrong[0]).__name__}."
        )
    return texts


def _memory_advice() -> contextlib.AbstractContextManager[None]:
    return runtime.memory_advice(
        "Delete other models that this process holds, or convert this one with --dtype=bfloat16."
    )
