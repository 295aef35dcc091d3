"""Generates text, or chats with a model that was tuned on dialogue.

python -m gpt2_jax.sample --model=runs/774m --prompt="Once upon a time"
"""

import dataclasses
import sys
from pathlib import Path

from absl import flags

from gpt2_jax import cli
from gpt2_jax.api import Model
from gpt2_jax.errors import UserError, notice
from gpt2_jax.inference import copying, generation, sample_files
from gpt2_jax.inference.generation import Options
from gpt2_jax.inference.text import without_markers
from gpt2_jax.weights.resolve import resolve


def define_flags() -> flags.FlagValues:
    values, usual = flags.FlagValues(), Options()
    for define, name, default, text in [
        (flags.DEFINE_string, "model", "", "A size, a Hub id or a model's folder."),
        (flags.DEFINE_string, "prompt", "", "The text to continue."),
        (flags.DEFINE_string, "prompts_file", "", "A UTF-8 file with one prompt a line."),
        (flags.DEFINE_integer, "max_new_tokens", usual.max_new_tokens, "The most tokens a sample."),
        (flags.DEFINE_float, "temperature", usual.temperature, "0 is greedy."),
        (flags.DEFINE_integer, "top_k", usual.top_k, "Draw among the k likeliest; 0 is off."),
        (flags.DEFINE_float, "top_p", usual.top_p, "Draw among the likeliest up to this mass."),
        (flags.DEFINE_float, "repetition_penalty", usual.repetition_penalty, "1 is off."),
        (flags.DEFINE_multi_string, "stop", [], "End a sample before this text."),
        (flags.DEFINE_integer, "num_samples", usual.num_samples, "Samples for each prompt."),
        (flags.DEFINE_integer, "seed", None, "Repeats the text; without it, each call differs."),
        (flags.DEFINE_bool, "include_prompt", usual.include_prompt, "Start with the prompt."),
        (flags.DEFINE_string, "compute", "auto", "auto, float32, bfloat16 or float16."),
        (flags.DEFINE_string, "output", "", "A file to write; .jsonl holds one sample a line."),
        (flags.DEFINE_string, "corpus", "", "Report how much of each sample is copied from it."),
        (flags.DEFINE_bool, "chat", False, "Answer each line of the standard input."),
        (flags.DEFINE_multi_string, "persona", [], "A sentence about the bot, for --chat."),
    ]:
        define(name, default, text, flag_values=values)  # type: ignore[operator]
    return values


def main(values: flags.FlagValues) -> None:
    options = Options(**{f.name: getattr(values, f.name) for f in dataclasses.fields(Options)})
    if values.prompt and values.prompts_file:
        raise UserError("Give --prompt or --prompts_file, not both.")
    if values.chat and (values.prompt or values.prompts_file or values.output or values.corpus):
        raise UserError(
            "--chat reads and writes the terminal. Leave prompts, --output and --corpus out."
        )
    prompts = (
        sample_files.read_prompts(Path(values.prompts_file))
        if values.prompts_file
        else [values.prompt]
    )
    model = Model(resolve(values.model), values.compute)
    if values.chat:
        _chat(model, values.persona, options)
        return
    if values.corpus:
        model.copied("", values.corpus)  # a bad corpus is refused before the weights load
    pieces = generation.in_order(model._pieces(prompts, options, 4))
    texts = sample_files.write(pieces, prompts, options.num_samples, values.output)
    if values.corpus:
        starts = [
            len(without_markers(p)) * options.include_prompt
            for p in prompts
            for _ in range(options.num_samples)
        ]
        own = [text[start:] for text, start in zip(texts, starts, strict=True)]
        for number, share in enumerate(model.copied(own, values.corpus), 1):
            notice(f"Sample {number}: {copying.describe(share)}")


def _chat(model: Model, persona: list[str], options: Options) -> None:
    model._template()
    notice("Type a message and press Enter. End with Ctrl-D.")
    turns: list[str] = []
    for line in filter(None, map(str.strip, sys.stdin)):
        turns += [line, model.reply([*turns, line], persona, **dataclasses.asdict(options))]
        print(turns[-1], flush=True)


if __name__ == "__main__":
    cli.run(main, define_flags(), __doc__)
