"""The notebook from top to bottom as on Kaggle, with two simulated devices for its two GPUs.

CI runs this on Kaggle's versions, where the notebook installs the wheel GPT2_JAX_WHEEL.
"""

import os
import re

import pytest

from tests import runs, support
from tools.checks import run_notebook

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ran(small, tmp_path_factory):
    """What the cells printed."""
    folder = tmp_path_factory.mktemp("kaggle")
    (folder / "text.txt").write_text(runs.words(0))
    env = dict(os.environ if "GPT2_JAX_WHEEL" in os.environ else support.environment())
    env |= {"KAGGLE_KERNEL_RUN_TYPE": "Interactive", "JAX_NUM_CPU_DEVICES": "2"}
    fields = {"REPOSITORY": os.environ.get("GPT2_JAX_WHEEL", ""), "DOCTOR": False, "REPORT": True}
    fields |= {"DATA": str(folder / "text.txt"), "SCORE_PATH": str(folder / "text.txt")}
    fields |= {"MODEL": str(small.model), "STEPS": 2, "BATCH_SIZE": 4, "NEW_TOKENS": 8}
    with run_notebook.new_machine(folder, env) as machine:
        outputs = machine.run(fields)
    return "".join(output.get("text", "") for output in outputs)


def test_it_trains_generates_scores_and_exports(ran):
    story = r"2 x cpu.*no backup.*Finished 2 updates.*\nThe.*perplexity.*Exported to"
    assert re.search(story, ran, re.DOTALL)


def test_the_last_cell_prints_doctor_and_the_speed_in_one_block(ran):
    """Doctor's runs learn their own vocabulary, with `model.tokenizer=train`."""
    block = re.search(r"report:\n```\n(.*)\n```", ran, re.DOTALL)[1]
    assert "updates on 2 device(s)" in block and "This machine can train." in block, block
    assert re.search(r"Attention: .*Speed: +[\d,]+ tokens/s", block, re.DOTALL)
