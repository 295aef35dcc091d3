"""transformers' GPT-2 tagger, trained like one of our runs, for tools/checks/tasks.py.

It gets the run's rows, updates, batch size, rates, dropout and choice of checkpoint, with AdamW.
As in transformers' own example, a word is labelled at its first token.
"""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from gpt2_jax.checkpoint.run_folder import RunFolder
from gpt2_jax.data.base import shuffled, spread
from gpt2_jax.data.labelled import words
from gpt2_jax.data.labelled.items import Item
from gpt2_jax.planning import step_configs
from gpt2_jax.step.optimizers import Schedule
from gpt2_jax.tasks import tag
from gpt2_jax.tasks.head import Head
from gpt2_jax.tasks.head_kind import Prediction
from gpt2_jax.training.record import stored
from gpt2_jax.weights.export import export
from gpt2_jax.weights.resolve import resolve


def tagger_f1(run: Path, test: Path) -> float:
    config = stored(RunFolder(run).record(), "resolved")
    source, train = resolve(config.model.source), config.train
    tokenizer = source.tokenizer()
    dataset: Any = tag.KIND.open(config, tokenizer, None)
    task, items = dataset.task, dataset.train.items
    held = [
        dataset.validation.items[i]
        for i in spread(len(dataset.validation.items), train.eval_sequences)
    ]
    torch.manual_seed(train.seed)
    dropout = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), config.model.dropout)
    with tempfile.TemporaryDirectory() as folder:
        export(source, Path(folder, "model"), "huggingface", overwrite=True)
        model = transformers.GPT2ForTokenClassification.from_pretrained(
            Path(folder, "model"), num_labels=len(task.labels), **dropout
        )
    model.dropout.p = config.model.dropout

    def at_words(some: list[Item]) -> list[tuple[list[words.Extent], torch.Tensor]]:
        """Each item's words, and their logits. Words beyond the context have none."""
        rows, firsts, places = [], [], []
        for item in some:
            ids, own, extents, start = [], [], [], 0
            for word in item.text.split(" "):
                if len(ids) < source.shape.n_ctx:
                    own.append(len(ids))
                    extents.append((start, start + len(word)))
                ids, start = ids + tokenizer.encode(" " + word), start + len(word) + 1
            rows.append(torch.tensor(ids[: source.shape.n_ctx]))
            firsts.append(own)
            places.append(extents)
        logits = model(torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)).logits
        return [(places[i], logits[i, own]) for i, own in enumerate(firsts)]

    @torch.no_grad()
    def f1(some: list[Item]) -> float:
        model.eval()
        found = [
            Prediction(words.to_spans(extents, [task.labels[i] for i in logits.argmax(-1)]))
            for first in range(0, len(some), 16)
            for extents, logits in at_words(some[first : first + 16])
        ]
        return tag.KIND.metrics(task, list(zip(some, found, strict=True)))["span_f1"]

    optimizer = torch.optim.AdamW(
        model.parameters(), weight_decay=config.optimizer.weight_decay, fused=True
    )
    schedule, best = step_configs.built(Schedule, vars(config.optimizer)), (-1.0, {})
    for step in range(1, train.steps + 1):
        places = (
            divmod((step - 1) * train.batch_size + i, len(items)) for i in range(train.batch_size)
        )
        batch = [items[shuffled(place, len(items), train.seed, epoch)] for epoch, place in places]
        model.train()
        extents, logits = zip(*at_words(batch), strict=True)
        tags = [words.to_tags(own, item.label) for own, item in zip(extents, batch, strict=True)]
        truth = torch.tensor([task.labels.index(tag) for own in tags for tag in own])
        torch.nn.functional.cross_entropy(torch.cat(logits), truth).backward()
        optimizer.param_groups[0]["lr"] = schedule.rate(step)
        optimizer.step()
        optimizer.zero_grad()
        if (step % train.eval_every == 0 or step == train.steps) and (score := f1(held)) >= best[0]:
            best = score, copy.deepcopy(model.state_dict())
    model.load_state_dict(best[1])
    return f1(list(Head(task).read(test, {}, labelled=True)))
