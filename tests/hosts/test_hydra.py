import io

import hydra
import pytest
import torch
from hosts.common import EXAMPLES, as_configured, assert_same, network, train, weights

import dwindle


def configured(*overrides):
    with hydra.initialize_config_dir(str(EXAMPLES), version_base=None):
        return hydra.utils.instantiate(hydra.compose("hydra", list(overrides)).optimizer)


def test_the_example_builds_what_python_would_and_resumes():
    model, file = network(), io.BytesIO()
    first, second = configured()(model.parameters()), configured()(model.parameters())
    train(model, first, [0, 0])
    torch.save(first.state_dict(), file)
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    train(model, second, [0])
    assert_same(weights(model), weights(as_configured()))


def test_overrides_and_groups():
    make = configured("optimizer.timescale=null", "+optimizer.normalized_decay=0.05", "optimizer.schedule.steps=100")
    assert [row["decay"] for row in make(dwindle.param_groups(network())).describe()] == pytest.approx([0.005, 0])
