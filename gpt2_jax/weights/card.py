"""The model card of a Hugging Face export. It is made to be published, so it holds no path."""

import json
import os
import re

from gpt2_jax.checkpoint import files, layout
from gpt2_jax.model.config import SIZES, weight_count
from gpt2_jax.weights import format, hub, releases
from gpt2_jax.weights.source import Source, Training
from gpt2_jax.weights.task import TaskRecord

_CAUTION = (
    "A language model repeats the errors and the biases of its training text, and can quote "
    "from it."
)
_HEAD_CAUTION = (
    "A model repeats the errors and the biases of its training text and labels, and is less sure "
    "on other kinds of text than its probabilities say."
)
_PIPELINES = {"sequence": "text-classification", "token": "token-classification"}  # by head
_MOST_LABELS = 100
_IN_A_RUN = re.compile(
    rf"(/({layout.EARLIER}|{layout.FORKS})/[0-9]+)*"
    rf"(/({layout.BEST}|{layout.LAST}|{layout.CHECKPOINTS}/[^/]+))?$"
)


def text(source: Source, model_type: str) -> str:
    """README.md for the model, which transformers knows as a `model_type`."""
    shape, training = source.shape, source.training()
    family = "GPT-Neo" if model_type == "gpt_neo" else "GPT-2"
    base = training.base if training else public_name(source.name)
    pipeline = _PIPELINES.get(shape.head, "text-generation")
    metadata = ["library_name: transformers", f"pipeline_tag: {pipeline}"]
    if "/" in base:
        metadata.append(f"base_model: {json.dumps(base.partition('@')[0])}")
    variants = [
        format.describe(*item)
        for item in shape.headless().to_record().items()
        if item[0] not in SIZES
    ]
    sections = [
        "\n".join(["---", *metadata, "tags:", f"- {model_type}", "---"]),
        f"# {family}, {weight_count(shape) / 1e6:,.1f}M weights",
        f"{shape.n_layer} layers of width {shape.n_embd:,} with {shape.n_head} heads, a context "
        f"of {shape.n_ctx:,} tokens and a vocabulary of {shape.n_vocab:,}. "
        + (f"It has {', '.join(variants)}. " if variants else "")
        + "Exported by gpt2_jax.",
        "## Use",
        *(_head_example(source.task) if source.task else _example(source)),
        *(_training(training, bool(source.task)) if training else []),
        "## Limits",
        _HEAD_CAUTION if source.task else _CAUTION,
    ]
    return "\n\n".join(sections) + "\n"


def last_name(path: str) -> str:
    """Of a file or folder. The rest of its path may tell who trained the model, and where."""
    return path if path.startswith("tfds:") else re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def public_name(model: str) -> str:
    """Returns a SOURCE's Hub id if it has one, or else its own name, without the folders above.

    A checkpoint has the name of its run.
    """
    path = os.path.expanduser(model)
    if files.is_remote(model):  # the bucket's name is as private as a folder's
        inside = "/" + model.removeprefix("gs://").partition("/")[2]
        return last_name(_IN_A_RUN.sub("", inside.rstrip("/"))) or "model"
    if not os.path.exists(path):
        if release := releases.find(model):
            return releases.repository(release).name
        # `runs/poems` looks like an id too, but only a real one has been downloaded.
        if not model or (hub.is_id(model) and hub.Repository(model).cached("config.json")):
            return model
    run = _IN_A_RUN.sub("", path := os.path.abspath(path))
    return last_name(run if os.path.isfile(os.path.join(run, layout.RECORD)) else path)


def _example(source: Source) -> list[str]:
    row = (source.template or {}).get("row")
    count = f"max_new_tokens={min(40, source.shape.n_ctx // 4)}"
    if chats := source.prompt_tokenizer().chat_template(source.template):
        lines = [
            'messages = [{"role": "user", "content": "Hello!"}]',
            f'print(generate(messages, {count})[0]["generated_text"][-1]["content"])',
        ]
    else:
        given = re.match(r"\[\[(.*?)\]\]", row or "", re.DOTALL)
        prompt = _quoted(given[1] if given else "Once upon a time")
        lines = [f'print(generate({prompt}, {count})[0]["generated_text"])']
    code = [
        "```python",
        "from transformers import pipeline",
        "",
        'generate = pipeline("text-generation", model=".")  # this folder, or its id on the Hub',
        *lines,
        "```",
    ]
    advice = f"It learned texts of the form `{_quoted(row)}`. " + (
        "Its chat template fills that in with your message."
        if chats
        else "Put your own values in the braces."
    )
    return [*([advice] if row else []), "\n".join(code)]


def _head_example(task: TaskRecord) -> list[str]:
    folder, (head, problem, _) = '"."', task.declared
    if head == "choice":
        said = ["Its second head scores a context, a space, a candidate and the end-of-text token."]
        lines = [
            "from transformers import GPT2DoubleHeadsModel",
            "",
            f"model = GPT2DoubleHeadsModel.from_pretrained({folder})",
        ]
    else:
        said = [f"It reads texts of the form `{_quoted(task.template)}`."] if task.template else []
        if task.labels:
            more = ", among others" * (len(task.labels) > _MOST_LABELS)
            said.append(f"Its labels are `{_quoted(task.labels[:_MOST_LABELS])}`{more}.")
        options = {
            "multi_label_classification": ", top_k=None",
            "regression": ', function_to_apply="none"',
            "token": ', aggregation_strategy="simple"',
        }
        lines = [
            "from transformers import pipeline",
            "",
            f'predict = pipeline("{_PIPELINES[head]}", model={folder})',
            f'print(predict("Your text"{options.get(problem or head, "")}))',
        ]
    lines[2] += "  # this folder, or its id on the Hub"
    return [*said, "\n".join(["```python", *lines, "```"])]


def _training(training: Training, has_head: bool) -> list[str]:
    unit = "value" if has_head else "nats for a token"
    base = _quoted(training.base)
    start = f"Fine-tuned from `{base}`" if training.base else "Trained from scratch"
    losses = "".join(f"\n| {name} | {loss:.4f} |" for name, loss in training.losses.items())
    return [
        "## Training",
        f"{start} on `{_quoted(training.data)}`, for {training.step:,} updates.",
        *([f"| loss | {unit} |\n|---|---|{losses}"] if losses else []),
        f"```json\n{_quoted(training.settings, indent=2)}\n```",
    ]


def _quoted(value: object, indent: int | None = None) -> str:
    """As JSON without a backtick, so that it cannot end the code that it stands in."""
    text = json.dumps(value, indent=indent, ensure_ascii=False).replace("`", r"\u0060")
    return text.encode(errors="backslashreplace").decode()
