"""A tag for each word. All its tokens learn it, and the last, which has read it all, gives it."""

import dataclasses

import jax
import numpy as np
import optax

from gpt2_jax.data.labelled import words
from gpt2_jax.data.labelled.splits import Labelled, Words
from gpt2_jax.tasks.heads import TRUTH, Head, Predicted, inverse_frequencies, softmax
from gpt2_jax.tasks.metrics import Prediction
from gpt2_jax.tasks.objective import Example, Labels


@dataclasses.dataclass(frozen=True)
class Tag(Head):
    def encode(self, split: Labelled, index: int, training: bool) -> Example:
        assert isinstance(split, Words)
        ids, (item, _, _, own) = split.sequence(index), split.windows[index]
        tags = np.full(len(ids), -1)
        if split.items[item].label is not None:
            tags[_own_part(split, index)] = split.tags(item)[own.start : own.stop]
        weights = np.take(self.class_weights, tags) if self.class_weights else 1.0
        return (self.sequence(ids, np.maximum(tags, 0), (tags >= 0) * weights),)

    def head_losses(self, outputs: jax.Array, labels: Labels) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(outputs, labels[TRUTH])

    def decode(self, split: Labelled, item: int, predicted: Predicted) -> Prediction:
        assert isinstance(split, Words)
        windows = zip(split.examples_of(item), predicted, strict=True)
        outputs = np.concatenate([found[_own_part(split, index)] for index, (found,) in windows])
        (extents, word_of), names = split.words(item), [str(name) for name in split.task.labels]
        last = {word: token for token, word in enumerate(word_of.tolist()) if word >= 0}
        logits = outputs[list(last.values())]
        path = _likeliest(logits, names)
        spans = words.to_spans(extents, [names[i] for i in path])
        # A span's probability is the mean of its words' tags'.
        sure, starts = (
            softmax(logits)[range(len(path)), path],
            np.array(extents).reshape(-1, 2)[:, 0],
        )
        inside = (slice(*np.searchsorted(starts, span[:2])) for span in spans)
        return Prediction(spans, np.array([sure[own].mean() for own in inside]))

    @staticmethod
    def balanced(split: Labelled) -> np.ndarray:
        assert isinstance(split, Words)
        tags = np.concatenate([split.tags(item) for item in range(len(split.items))])
        return inverse_frequencies(np.bincount(tags[tags >= 0], minlength=len(split.outputs)))


def _own_part(split: Words, index: int) -> slice:
    """Where in a window's sequence the tokens are that it tags."""
    _, start, _, own = split.windows[index]
    return slice(own.start - start + len(split.prefix), own.stop - start + len(split.prefix))


def _likeliest(logits: np.ndarray, names: list[str]) -> list[int]:
    """The best tags for [words, tags], by Viterbi, in which I-x follows only B-x or I-x."""
    parsed = [words.parse(name) for name in names]
    inner = [
        (i, names.index(f"B-{x}"))
        for i, (p, x) in enumerate(parsed)
        if p == "I" and f"B-{x}" in names
    ]
    inside, begins = np.array(inner, int).reshape(-1, 2).T
    scores, before = np.zeros(len(names)), np.zeros(logits.shape, int)
    for word, own in enumerate(logits):
        before[word] = scores.argmax()
        before[word, inside] = np.where(scores[inside] > scores[begins], inside, begins)
        scores = scores[before[word]] + own
        if not word:
            scores[inside] = -np.inf
    path = [int(scores.argmax())] if len(logits) else []
    for pointers in before[:0:-1]:
        path.append(int(pointers[path[-1]]))
    return path[::-1]
