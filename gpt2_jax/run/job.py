"""All that is settled about a run before its first update."""

import dataclasses
import functools
import hashlib

from ml_collections import ConfigDict

from gpt2_jax.data import dialogue
from gpt2_jax.data.dataset import Dataset
from gpt2_jax.inference import copying, generation, scoring
from gpt2_jax.inference.text import without_markers
from gpt2_jax.model.gpt2 import Weights
from gpt2_jax.planning.measure import inference_setup
from gpt2_jax.planning.plans import Plan
from gpt2_jax.storage.run_folder import RunFolder
from gpt2_jax.tokenizer import Tokenizer


@dataclasses.dataclass(frozen=True)
class Job:
    config: ConfigDict  # resolved: no value is automatic, and `train.steps` is the length
    run: RunFolder
    mirror: RunFolder | None
    tokenizer: Tokenizer
    dataset: Dataset
    plan: Plan

    @property
    def validates(self) -> bool:
        return bool(self.config.train.eval_every and self.dataset.validation)

    @functools.cached_property
    def validation_mark(self) -> str:
        """Equal only where validation losses can be compared."""
        split, most = self.dataset.validation, self.config.train.eval_sequences
        batch = split.ordered(scoring.spread(split, most)[:256]) if split else ()
        return hashlib.sha256(b"".join(part.tobytes() for part in batch)).hexdigest()

    def val_loss(self, weights: Weights) -> float:
        assert self.dataset.validation
        recipe, most = self.plan.recipe, self.config.train.eval_sequences
        setup = inference_setup(recipe)
        return scoring.mean_loss(setup, weights, self.dataset.validation, most, recipe.pass_rows)

    def sample(self, weights: Weights) -> tuple[str, str]:
        """A text, and how much of it is copied from the training data."""
        train, setup = self.config.train, inference_setup(self.plan.recipe, any_length=True)
        shown, prompt = train.sample_prompt, self.tokenizer.encode(train.sample_prompt)
        if template := self.dataset.template:
            turns, most = [shown or "Hello!"], setup.shape.n_ctx
            prompt = dialogue.chat_prompt(template, self.tokenizer, [], turns, most)
            shown = self.tokenizer.decode(prompt)
        options = generation.Options(max_new_tokens=train.sample_tokens, seed=train.seed)
        pieces = generation.Generator(setup, weights, self.tokenizer).pieces([prompt], options)
        text = "".join(piece.text for piece in pieces)
        (share,) = copying.copied_shares([self.tokenizer.encode(text)], self.dataset.train.stream())
        return without_markers(shown) + text, copying.describe(share)
