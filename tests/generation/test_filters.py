import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpt2_jax.generation.filters import Filters, choose, filtered
from gpt2_jax.model import noise
from tests.support import oracle

compiled = jax.jit(filtered)


@pytest.mark.slow
@given(
    seed=st.integers(0, 1000),
    temperature=st.sampled_from([0.3, 1.0, 1.7]),
    top_k=st.sampled_from([0, 1, 2, 40, 64, 65, 299, 300, 1000]),
    top_p=st.sampled_from([0.0, 0.05, 0.5, 0.9, 1.0]),
    penalty=st.sampled_from([0.8, 1.0, 1.3]),
)
def test_filters_agree_with_transformers(seed, temperature, top_k, top_p, penalty):
    torch, transformers, rng = oracle("torch"), oracle("transformers"), np.random.default_rng(seed)
    logits, history = rng.normal(0, 3, (3, 300)).astype(np.float32), rng.integers(300, size=(3, 50))
    expected = torch.tensor(logits)
    for step in [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        *([transformers.TopKLogitsWarper(top_k)] if top_k else []),
        *([transformers.TopPLogitsWarper(top_p)] if top_p < 1 else []),
    ]:
        expected = step(torch.tensor(history), expected)
    seen = (history[..., None] == np.arange(300)).any(1)
    ours = compiled(logits, seen, Filters(temperature, top_k, top_p, penalty))
    np.testing.assert_allclose(jax.nn.log_softmax(ours), expected.log_softmax(-1), atol=1e-4)


def test_draws_follow_the_probabilities():
    chances, count = np.array([0.5, 0.3, 0.15, 0.04, 0.01, 0]), 40_000
    logits = np.tile(np.log(chances + 1e-30), (count, 1))
    drawn = choose(logits, logits > 0, Filters(top_k=0), noise.fold(1, np.arange(count)))
    np.testing.assert_allclose(np.bincount(drawn, minlength=6) / count, chances, atol=0.008)
