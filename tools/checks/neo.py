"""Checks a real GPT-Neo against transformers: its loss, its greedy text, and a fine-tuned export.

python -m tools.checks.neo tinyshakespeare.txt [--model=EleutherAI/gpt-neo-125m]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import gpt2_jax

TOLERANCE = 1e-3
NEW_TOKENS = 24
# The window of 256 is never reached, is passed while generating, and is passed by the prompt.
PROMPT_LENGTHS = (12, 245, 400)


def same_loss(model: "gpt2_jax.Model", network: torch.nn.Module, ids: list[int]) -> bool:
    targets = torch.tensor(ids[1:])
    ours = torch.nn.functional.cross_entropy(torch.tensor(model.logits(ids)[:-1]), targets).item()
    theirs = network(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
    print(f"loss on {len(ids):,} tokens: ours {ours:.6f}, transformers' {theirs:.6f}", flush=True)
    return abs(ours - theirs) <= TOLERANCE


def same_text(model: "gpt2_jax.Model", network: torch.nn.Module, ids: list[int]) -> bool:
    prompt = model.decode(ids)
    (ours,) = model.generate(prompt, max_new_tokens=NEW_TOKENS, temperature=0)
    ours = ours.removeprefix(prompt)
    given = torch.tensor([model.encode(prompt)])
    new = network.generate(given, max_new_tokens=NEW_TOKENS, do_sample=False)[0, given.shape[1] :]
    theirs = model.decode(new.tolist()).removesuffix("<|endoftext|>")
    verdict = "the same" if ours == theirs else f"NOT {theirs!r}"
    print(f"greedy text after {len(ids)} tokens: {ours!r}, {verdict}", flush=True)
    return ours == theirs


def tuned(name: str, corpus: Path, workdir: Path) -> "gpt2_jax.Model":
    config = gpt2_jax.get_config("124m")
    config.model.source, config.data.train, config.data.seq_len = name, str(corpus), 320
    config.train.update(steps=4, batch_size=1, eval_every=0, eval_sequences=1, sample_every=0)
    config.optimizer.warmup_steps, config.precision.compute = 0, "float32"
    config.optimizer.learning_rate = 1e-4
    return gpt2_jax.finetune(config, workdir)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file", type=Path)
    parser.add_argument("--model", default="EleutherAI/gpt-neo-125m")
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, network = gpt2_jax.load(args.model, compute="float32"), load(args.model)
    text = args.text_file.read_text("utf-8")[:50_000]
    ids = model.encode(text)
    verdicts = [same_loss(model, network, ids[:2048])]
    verdicts += [same_text(model, network, ids[:length]) for length in PROMPT_LENGTHS]
    verdicts.append(same_loss(model, network, ids[:512]))
    with tempfile.TemporaryDirectory() as scratch:
        (corpus := Path(scratch, "corpus.txt")).write_text(text, "utf-8")
        model = tuned(args.model, corpus, Path(scratch, "run"))
        model.save(Path(scratch, "export"))
        print("after fine-tuning, from the export:")
        verdicts.append(same_loss(model, load(Path(scratch, "export")), ids[:512]))
        print(Path(scratch, "export", "README.md").read_text("utf-8"))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main()
