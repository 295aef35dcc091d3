"""The objective of each task that has a head."""

from gpt2_jax.data.labelled.splits import Choices, Labelled
from gpt2_jax.tasks.choose import Choose
from gpt2_jax.tasks.classify import Classify, Multilabel
from gpt2_jax.tasks.heads import Head
from gpt2_jax.tasks.regress import Regress
from gpt2_jax.tasks.tag import Tag
from gpt2_jax.weights.task import Task

_OBJECTIVES: dict[str, type[Head]] = {
    "classify": Classify,
    "multilabel": Multilabel,
    "regress": Regress,
    "tag": Tag,
    "choose": Choose,
}


def objective_for(
    task: Task, split: Labelled | None, lm_weight: float = 0.0, balanced: bool = False
) -> Head:
    """Without a `split`, as in a plan, there are no class weights and a choice is between two."""
    kind = _OBJECTIVES[task.kind]
    weights = tuple(kind.balanced(split).tolist()) if balanced and split else ()
    if isinstance(split, Choices) and split.shared:
        return Choose(lm_weight=lm_weight, shared=True)
    sequences = split.width if isinstance(split, Choices) else 1 + (task.kind == "choose")
    return kind(len(task.labels) or 1, lm_weight, weights, sequences)
