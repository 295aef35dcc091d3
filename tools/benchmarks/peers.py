"""The peers' side of tools/benchmarks/speed.py. It runs without gpt2_jax."""

from tools.benchmarks import clock as clocks  # isort: skip

import csv
import json
import os
import random
import resource
import subprocess
from pathlib import Path

import numpy as np

PADDING = 50256


def classifies(work: dict) -> bool:
    return work.get("data", {}).get("task.kind") == "classify"


def network(work: dict):
    import torch
    import transformers

    options = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    options["attn_implementation"] = work["attention"]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    half = (
        torch.float16
        if device == "cuda" and torch.cuda.get_device_capability()[0] < 8
        else torch.bfloat16
    )
    if classifies(work):
        kind = transformers.GPT2ForSequenceClassification
        model = kind.from_pretrained(work["hub"], pad_token_id=PADDING, **options)
    elif work["hub"]:
        model = transformers.GPT2LMHeadModel.from_pretrained(work["hub"], **options)
    else:
        sizes = {key: work["shape"][key] for key in ("n_layer", "n_head", "n_embd")}
        with torch.device(device):
            model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **options))
    dtype = half if work["precision"] == "half" else torch.float32
    return model.to(device), dtype, f" ({str(dtype).removeprefix('torch.')}, {work['attention']})"


def random_batches(work: dict):
    import torch

    while True:
        ids = torch.randint(50256, (work["batch"], work["length"]))
        yield {"input_ids": ids, "labels": ids}


def padded(sequences, value: int):
    """Padding follows the text, so a causal model needs no mask for it."""
    import torch

    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, sequences)), True, value)


def labelled_batches(work: dict):
    """SST-2's rows, each batch padded to its longest."""
    import torch
    import transformers

    tokenizer, draw = transformers.AutoTokenizer.from_pretrained(work["hub"]), random.Random(0)
    with open(work["data"]["data.train"], newline="", encoding="utf-8") as file:
        _, *rows = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
    while True:
        texts, labels = zip(*draw.sample(rows, work["batch"]), strict=True)
        ids = padded(map(tokenizer.encode, texts), PADDING)
        yield {"input_ids": ids, "labels": torch.tensor(list(map(int, labels)))}


def padded_batches(work: dict):
    """Rows of a prompt and an answer, each batch padded to its longest."""
    import transformers

    data, tokenizer = work["data"], transformers.AutoTokenizer.from_pretrained(work["hub"])
    with open(data["data.train"], newline="", encoding="utf-8") as file:
        rows, draw = list(csv.DictReader(file)), random.Random(0)

    def example(row: dict) -> tuple[list[int], list[int]]:
        prompt = tokenizer.encode(row[data["data.prompt_column"]])
        answer = [*tokenizer.encode(row[data["data.column"]]), tokenizer.eos_token_id]
        return prompt + answer, [-100] * len(prompt) + answer

    while True:
        ids, labels = zip(*map(example, draw.sample(rows, work["batch"])), strict=True)
        yield {"input_ids": padded(ids, 0), "labels": padded(labels, -100)}


def train(work: dict, clock: clocks.Clock, facts: dict) -> None:
    """float32 weights under autocast; with torch.compile on a GPU."""
    import torch
    import transformers

    model, dtype, facts["how"] = network(work)
    model.train()
    if "rank" in work:
        import peft

        rank, modules = work["rank"], ["attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"]
        settings = peft.LoraConfig(
            r=rank, lora_alpha=2 * rank, target_modules=modules, fan_in_fan_out=True
        )
        peft.inject_adapter_in_model(settings, model)  # freezes the rest
    if "data" in work:
        batches = labelled_batches(work) if classifies(work) else padded_batches(work)
        facts["tokens"] = work["batch"]
    else:
        batches = random_batches(work)
        if work.get("recompute", True):
            model.gradient_checkpointing_enable({"use_reentrant": False})
    trained = [x for x in model.parameters() if x.requires_grad]
    if classifies(work):  # as `auto` and transformers' Trainer both choose
        optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)
    else:
        optimizer = transformers.Adafactor(
            trained, 1e-5, scale_parameter=False, relative_step=False
        )
    device = model.device.type
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    for part in [*model.transformer.h, model.lm_head] if device == "cuda" else []:
        part.compile()  # block by block, so that one compilation serves them all
    if device == "cuda":
        model.loss_function = torch.compile(model.loss_function)

    def update() -> None:
        batch = {name: x.to(device) for name, x in next(batches).items()}
        with torch.autocast(device, dtype, enabled=dtype != torch.float32):
            loss = model(**batch, use_cache=False).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        loss.item()

    clock.run(update)


def generate(work: dict, clock: clocks.Clock, facts: dict) -> None:
    import torch

    model, dtype, facts["how"] = network(work)
    model, facts["tokens"] = model.to(dtype).eval(), work["batch"] * work["new"]
    ids = torch.full((work["batch"], 1), 464, device=model.device)
    options = {
        "do_sample": True,
        "top_k": 40,
        "min_new_tokens": work["new"],
        "max_new_tokens": work["new"],
    }
    clock.run(lambda: model.generate(ids, **options).tolist())


def llama(work: dict) -> dict:
    """llama.cpp's own benchmark of decoding, which leaves out the drawing of tokens."""
    line = [work["program"], "-m", work["gguf"], "-npp", 1, "-ntg", work["new"], "-c", 4096]
    line += ["-npl", ",".join([str(work["batch"])] * (work["repeats"] + 1))]
    line += ["-t", len(os.sched_getaffinity(0)), "--output-format", "jsonl"]
    printed = subprocess.run(list(map(str, line)), capture_output=True, text=True, check=True)
    lines = (printed.stdout + printed.stderr).splitlines()
    first, *seconds = (json.loads(line)["t_tg"] for line in lines if line.startswith("{"))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    tokens = work["batch"] * work["new"]
    return {"tokens": tokens, "seconds": seconds, "first": first, "peak_gib": peak}


def simple(work: dict, clock: clocks.Clock, facts: dict) -> None:
    """gpt-2-simple's own loop, from its own first weights. One sequence an update, as ours."""
    import gpt_2_simple as gpt2
    import tensorflow as tf
    from gpt_2_simple.src import model

    (folder := Path("models/124M")).mkdir(parents=True)
    for name, text in (
        ("hparams.json", json.dumps(work["shape"])),
        ("encoder.json", "{}"),
        ("vocab.bpe", ""),
    ):
        (folder / name).write_text(text)
    np.savez("tokens.npz", np.random.default_rng(0).integers(50256, size=2**20))
    session, hparams = gpt2.start_tf_sess(), model.default_hparams()
    hparams.override_from_dict(work["shape"])
    model.model(hparams, tf.zeros((1, 1), tf.int32))
    session.run(tf.compat.v1.global_variables_initializer())
    tf.compat.v1.train.Saver().save(session, str(folder / "model.ckpt"))
    session = gpt2.reset_session(session)
    run = session.run

    def counted(fetches, feed_dict=None, **options):
        result = run(fetches, feed_dict, **options)
        if feed_dict and any(key.dtype == tf.int32 for key in feed_dict if hasattr(key, "dtype")):
            clock.tick()
        return result

    session.run = counted
    gpt2.finetune(session, "tokens.npz", steps=10**6, accumulate_gradients=1)


def peak_gib() -> float:
    import torch

    return (
        torch.cuda.max_memory_allocated() / 2**30
        if torch.cuda.is_available()
        else clocks.resident_gib()
    )


def run(task: str, work: dict) -> dict:
    if task == "llama":
        return llama(work)
    if task != "best":
        return clocks.timed(
            globals()[task], work, clocks.resident_gib if task == "simple" else peak_gib
        )

    def seconds(**way) -> float:
        return min(run(work["of"], work | way | {"repeats": 2})["seconds"])

    # Half precision is very slow on a CPU that lacks it. Short work shows that, but nothing finer.
    short = {"attention": "sdpa", "length": 64, "new": 8}
    hopeless = seconds(precision="half", **short) > 2 * seconds(precision="float32", **short)
    ways = [
        {"precision": precision, "attention": attention}
        for precision in (["float32"] if hopeless else ["half", "float32"])
        for attention in ("sdpa", "eager")
    ]
    return min(ways, key=lambda way: seconds(**way))


if __name__ == "__main__":
    clocks.answer(run)
