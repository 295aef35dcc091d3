import pytest

from gpt2_jax import tokenizer


@pytest.fixture(scope="session")
def gpt2(shared):
    return tokenizer.load(shared / "checkpoints")


@pytest.fixture(autouse=True)
def empty_token_cache(tmp_path_factory, monkeypatch):
    """A cache that another test has filled would keep the readers from running."""
    monkeypatch.setenv("GPT2_JAX_CACHE", str(tmp_path_factory.mktemp("cache")))
