import pytest

from gpt2_jax import sharding
from gpt2_jax.data.dialogue import DEFAULT_TEMPLATE
from tests import tiny
from tests.serving.servers import serving


@pytest.fixture(scope="module", autouse=True)
def one_device_mesh():
    mesh = tiny.mesh()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharding, "make_mesh", lambda: mesh)
        yield


@pytest.fixture(scope="module")
def talker(small):
    with serving(small.model, template=DEFAULT_TEMPLATE) as server:
        yield server


@pytest.fixture(scope="module")
def quoter(small):
    """It has a template for rows, and a key."""
    with serving(small.model, "secret", template={"row": "[[{author} on {topic}:]] {text}"}) as own:
        yield own
