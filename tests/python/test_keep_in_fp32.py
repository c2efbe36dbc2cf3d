"""`scalekeeper.keep_in_fp32`, by hand."""

import copy
import inspect
import pickle

import pytest
import torch
from origin_models import Function, Gated, Loud, inputs, loss_of, network, plain
from scalekeeper import keep_in_fp32
from torch import nn
from torch.utils.checkpoint import checkpoint


def in_fp32(model):
    x = inputs()
    return (model(x) - x[:, :1].abs()).square().mean().item()


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
@pytest.mark.parametrize("middle", [Loud, Gated])
def test_the_model_computes_what_fp32_would(middle, weights):
    model = network(middle).to(weights)
    before = copy.deepcopy(model.state_dict())
    assert not loss_of(model).isfinite()
    keep_in_fp32(model, ["middle.up" if middle is Loud else "middle"])
    loss = loss_of(model)
    loss.backward()
    assert loss.item() == pytest.approx(in_fp32(network(middle)), rel=0.01)
    assert all(p.grad.dtype == weights and p.grad.isfinite().all() for p in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    with torch.inference_mode():
        assert loss_of(model.eval()) == loss


def test_the_rest_stays_in_fp16():
    model, types = network(Loud), {}
    keep_in_fp32(model, "middle.up")
    for name, module in model.named_modules():
        module.register_forward_hook(lambda m, a, out, name=name: types.update({name: out.dtype}))
    loss_of(model)
    assert types["middle.up"] == torch.float32
    assert types["middle.pre"] == types["last"] == torch.float16


@pytest.mark.parametrize(
    "narrow", [torch.Tensor.half, lambda x: x.to(torch.float16), lambda x: x.to(dtype=torch.half)]
)
def test_casts_inside_it_do_not_narrow(narrow):
    model = network(lambda: Function(lambda x: narrow(x * 0 + 1) * 1e3 * 1e3 / 1e6))
    keep_in_fp32(model, ["middle"])
    assert loss_of(model).isfinite()


def test_fp16_running_statistics_are_still_updated():
    model, reference = (network(lambda: nn.BatchNorm1d(16)).half() for _ in range(2))
    keep_in_fp32(model, ["middle"])
    loss_of(model), loss_of(reference)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_recomputes_in_fp32_too(reentrant, weights):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Loud()

        def forward(self, x):
            return checkpoint(self.inner, x, use_reentrant=reentrant)

    for name in ("middle", "middle.inner.up"):
        model = network(Checkpointed).to(weights)
        keep_in_fp32(model, [name])
        loss_of(model).backward()
        assert all(p.grad.isfinite().all() for p in model.parameters())


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_is_kept_in_fp32_and_uses_its_own_weights(clone):
    model = network(Loud)
    keep_in_fp32(model, ["middle.up"])
    twin, loss = clone(model), loss_of(model)
    model.middle.up.weight.data.zero_()
    assert loss_of(twin) == loss
    assert list(inspect.signature(twin.middle.up.forward).parameters) == ["input"]


@pytest.mark.parametrize("weights", [torch.float32, torch.float16])
def test_a_model_that_was_already_compiled_follows(weights):
    whole = torch.__version__ >= "2.11"  # Older ones may break the graph at a kept module.
    model = torch.compile(network(Loud).to(weights), backend="aot_eager", fullgraph=whole)
    assert not loss_of(model).isfinite()
    keep_in_fp32(model, ["_orig_mod.middle.up"])
    assert loss_of(model).isfinite()
    torch.compiler.reset()


def test_an_unknown_name_is_refused_and_nothing_moves():
    model = network(Loud)
    with pytest.raises(ValueError, match=r"no module named 'middle\.upp'"):
        keep_in_fp32(model, ["middle.up", "middle.upp"])
    assert not loss_of(model).isfinite()
    with pytest.raises(ValueError, match="DataParallel"):
        keep_in_fp32(nn.DataParallel(network(plain)), ["middle"])
