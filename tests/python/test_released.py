"""What version 0.1 stored opens, whole."""

import json

import pytest
import torch
from helpers import ROOT, mlp, needs_masters, train, weights
from scalekeeper import GradScaler, use_master_weights

STORED = ROOT / "tests/data/released"
STATE_DICTS = json.loads((STORED / "state_dicts.json").read_text())


@pytest.mark.parametrize("name", STATE_DICTS)
def test_a_state_dict(name):
    stored = STATE_DICTS[name]
    scaler = GradScaler("cpu", **stored["options"])
    scaler.load_state_dict(stored["state_dict"])
    counts = [scaler.metrics()[f"scalekeeper/{key}"] for key in ("steps", "skips")]
    assert (scaler.get_scale(), scaler.state) == (stored["scale"], stored["state"])
    assert counts == [stored["steps"], stored["skips"]]


def test_a_pickled_scaler_trains_on():
    stored, model = torch.load(STORED / "whole_scaler.pt", weights_only=False), mlp()
    assert stored["scaler"].get_scale() == stored["scale"]
    train(stored["scaler"], model, torch.optim.SGD(model.parameters(), 0.01), range(10))
    assert not torch.equal(weights(model), weights(mlp()))


@needs_masters
def test_an_optimizer_with_master_weights():
    stored, model = torch.load(STORED / "optimizer_with_masters.pt"), mlp().half()
    optimizer = use_master_weights(torch.optim.Adam(model.parameters()), model)
    optimizer.load_state_dict(stored)
    torch.testing.assert_close(optimizer.state_dict()["master_weights"], stored["master_weights"])
    assert torch.equal(model[0].weight, stored["master_weights"][0].half())
