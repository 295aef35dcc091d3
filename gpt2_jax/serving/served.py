"""A model as the server holds it: what it can do, and how a request becomes its tokens."""

import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from gpt2_jax import arguments
from gpt2_jax.api import Model
from gpt2_jax.api.resident import memory_advice
from gpt2_jax.data import chat, templates
from gpt2_jax.data.rows import MISSING, find
from gpt2_jax.inference.options import Options
from gpt2_jax.inference.reader import Reader
from gpt2_jax.serving import head
from gpt2_jax.serving.answers import Prompt
from gpt2_jax.serving.limits import Json, Refusal
from gpt2_jax.serving.spelling import Spelling

Texts = str | list[str] | list[int] | list[list[int]]


class Served:
    """Loads the weights. Up to `batch_size` samples are drawn at once, if the memory holds them."""

    def __init__(self, model: Model, batch_size: int) -> None:
        source, self.model, self._tokenizer = model._source, model, model._tokenizer
        # A client is not told where the model lies.
        is_path = os.path.exists(source.name)
        self.name = Path(os.path.abspath(source.name)).name if is_path else source.name
        self.context, self.width = source.shape.n_ctx, source.shape.n_embd
        self._created, self._record = int(time.time()), source.template
        self.has_head = source.task is not None
        self._task = source.task.kind if source.task else "language"
        is_row = self._record and templates.ROW in self._record
        self._template = templates.from_record(self._record) if self._record and is_row else None
        self._chats = chat.can_chat(self._record, self._tokenizer)
        # Of the models with a head, only one that chooses among replies has learned to write them.
        writes = not self.has_head or (self._task == "choose" and self._chats)
        weights = model._resident.weights() if self.has_head else model._generator.weights
        self.engine = model._generator.engine(batch_size) if writes else None
        self.reader = Reader(model._resident.setup("auto"), weights, self._tokenizer.vocab_size)
        self.spelling = Spelling(self._tokenizer)

    def compile(self) -> None:
        with memory_advice():
            self.reader.compile()
            if self.engine:
                self.engine.compile()
            if self.has_head:
                head.compile(self.model)

    def rows(self) -> tuple[int, int]:
        """Those of the running batch, and how many of them are free."""
        return (self.engine.sizes.rows[-1], self.engine.free_rows) if self.engine else (0, 0)

    def entry(self) -> Json:
        """As OpenAI lists a model."""
        return {"id": self.name, "object": "model", "created": self._created, "owned_by": "user"}

    def about(self) -> Json:
        """What the page needs. `views` are the uses that suit the model, the best first."""
        can = {
            "predict": self.has_head,
            "template": self.engine and self._fields(),
            "chat": self.engine and self._chats,
            "write": self.engine,
        }
        return {
            "model": self.name,
            "task": self._task,
            "context": self.context,
            "views": [view for view, suits in can.items() if suits],
            "fields": self.model._fields if self.has_head else self._fields(),
            "labels": self.model.labels,
        }

    def _fields(self) -> list[str]:
        """Those that come before the template's answer."""
        if not (template := self._template):
            return []
        given = [name for name in template.fields if name not in template.answers]
        return given if template.masked else template.fields[:-1]

    def check_writes(self) -> None:
        if not self.engine:
            message = f"{self.name} was tuned to {self._task}, not to write. Use /predict."
            raise Refusal(400, message, "model")

    def prompts(self, given: Texts, param: str) -> list[Prompt]:
        """Ids are taken as they are. A text gets the start that the tokenizer puts before any."""
        single = isinstance(given, str) or isinstance(given[0], int)
        prompts = []
        for one in [given] if single else given:
            if isinstance(one, str):
                prompts.append(self._prompt(self._tokenizer.encode(one), one, param))
            else:
                ids = arguments.ids(param, one, self._tokenizer.vocab_size)
                prompts.append(Prompt(self._fitting(ids, param), self._tokenizer.decode(ids)))
        return prompts

    def _prompt(self, own: list[int], text: str, param: str) -> Prompt:
        ids = self._fitting(self._tokenizer.prompt(own), param)
        return Prompt(ids, text, len(ids) - len(own))

    def _fitting(self, ids: list[int], param: str) -> list[int]:
        if len(ids) > self.context:
            message = (
                f"The text has {len(ids):,} tokens, and the model's context holds "
                f"{self.context:,}. Shorten it."
            )
            raise Refusal(400, message, param, "context_length_exceeded")
        return ids

    def row_prompt(self, row: dict[str, str]) -> Prompt:
        """What training has before the answer to `row`."""
        if not self._template:
            raise Refusal(400, f"{self.name} has no template to fill. Give a prompt.", "row")
        needed = set(self._fields()).intersection((self._template.short or self._template).fields)
        if lacking := sorted(name for name in needed if find(row, name) is MISSING):
            raise Refusal(400, f"row lacks the template's field {lacking[0]!r}. Add it.", "row")
        texts, _ = self._template.question(row, "row")
        ids = [i for part in self._tokenizer.encode_batch(texts) for i in part]
        return self._prompt(ids, "".join(texts), "row")

    def chat_prompt(self, messages: Sequence[chat.Message], max_tokens: int | None) -> Prompt:
        """The oldest exchanges make room for the reply. The newest and the system's must fit."""
        self.check_writes()
        chat.check(self.name, self._record, self._tokenizer)

        def prompt(kept: Sequence[chat.Message], room: int) -> list[int]:
            return chat.prompt(self._record, self._tokenizer, kept, room)

        roles = [message["role"] for message in messages]
        newest = max((i + 1 for i, role in enumerate(roles[:-1]) if role == "assistant"), default=0)
        least = [m for i, m in enumerate(messages) if i >= newest or m["role"] == "system"]
        needed = len(self._fitting(prompt(least, sys.maxsize), "messages"))
        options = Options() if max_tokens is None else Options(max_tokens)
        return Prompt(prompt(messages, max(needed, self.model._room(options))))
