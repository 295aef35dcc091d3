import dataclasses
import functools

import numpy as np
import pytest

from gpt2_jax.model.config import is_adapter
from tests import tiny
from tests.step.test_steps import torch_loss
from tests.support import oracle

pytestmark = pytest.mark.slow
TARGETS = ("attn/c_attn", "attn/c_proj", "mlp/c_fc", "mlp/c_proj")
SHAPE = dataclasses.replace(tiny.SHAPE, lora_rank=3, lora_alpha=5.0, lora_targets=TARGETS)
RATE = 2e-3


@functools.cache
def in_peft():
    """Ten losses from our first values."""
    torch, peft = oracle("torch"), oracle("peft")
    modules = [target.replace("/", ".") for target in TARGETS]
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=modules, fan_in_fan_out=True)
    model = peft.get_peft_model(tiny.in_transformers(), config).eval().base_model.model
    for name, tensor in tiny.tensors(SHAPE).items():
        own = f".lora_{name[-1].upper()}.default.weight"
        if is_adapter(name):
            theirs, tensor = tiny.torch_name(name).replace(".weight", own), tensor.T
        else:
            theirs = tiny.torch_name(name)
            if any(target in name for target in TARGETS):
                theirs = ".base_layer.".join(theirs.rsplit(".", 1))
        model.get_parameter(theirs).data = torch.tensor(tensor)
    adam = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], RATE)
    losses = []
    for step in range(1, 11):
        adam.zero_grad()
        losses.append(torch_loss(model, tiny.step_config(), step))
        losses[-1].backward()
        adam.step()
    return [loss.item() for loss in losses]


@pytest.mark.parametrize(
    "options",
    [{"remat": "matmuls"}, {"step_kind": "layerwise", "sizes": (1, 2, 2), "micro_batch_size": 2}],
    ids=["standard", "layerwise on a mesh"],
)
def test_ten_updates_agree_with_peft_and_leave_the_base_alone(options):
    step_config = tiny.step_config("adamw", shape=SHAPE, **options)
    losses, state = tiny.train(step_config, rate=RATE)
    assert losses[-2] < losses[0] - 0.1
    np.testing.assert_allclose(losses, in_peft(), atol=1e-3, rtol=0)
    first = tiny.weights(SHAPE)
    changed = {name for name, x in state.weights.items() if not np.array_equal(x, first[name])}
    assert changed == state.optimizer.keys() == set(filter(is_adapter, first))
