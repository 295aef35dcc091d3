import os

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
os.environ.setdefault("NO_GCE_CHECK", "true")
os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")  # compiling takes most of the time
os.environ.setdefault("OMP_NUM_THREADS", "1")  # torch's threads spin while the other test runs
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

from pathlib import Path

import hypothesis
import jax
import pytest

from tests.support import skip

jax.config.update("jax_num_cpu_devices", 8)
hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """An idle worker takes tests from a busy one, which would otherwise finish minutes later."""
    from xdist.scheduler import WorkStealingScheduling

    return WorkStealingScheduling(config, log)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Tokens and compiled programs go to a folder of this session's, also from subprocesses."""
    base = tmp_path_factory.getbasetemp()
    base = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    os.environ["GPT2_JAX_CACHE"] = str(base / "cache")


@pytest.fixture(scope="session")
def shared():
    """The folder of public test data."""
    if "GPT2_JAX_TEST_DATA" not in os.environ:
        skip("GPT2_JAX_TEST_DATA does not name the folder of public test data")
    return Path(os.environ["GPT2_JAX_TEST_DATA"]).resolve()


@pytest.fixture
def one_device(monkeypatch):
    """Hides seven of the eight simulated devices, which only slow most tests down."""
    first = jax.devices()[:1]
    for name in ("devices", "local_devices"):
        monkeypatch.setattr(jax, name, lambda *args, **options: first)
    for name in ("device_count", "local_device_count"):
        monkeypatch.setattr(jax, name, lambda *args: 1)


@pytest.fixture
def optimized(monkeypatch):
    """Compiles as the product does. For a real model, running takes longer than compiling."""
    name = "jax_disable_most_optimizations"
    before = jax.config.values[name]
    monkeypatch.setenv(name.upper(), "0")
    jax.config.update(name, False)
    yield
    jax.config.update(name, before)


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A tiny Hugging Face model and a corpus, with the settings that train one on the other."""
    from tests.runs import Small

    return Small(tmp_path_factory.mktemp("small"))
