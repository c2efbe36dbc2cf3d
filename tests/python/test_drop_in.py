"""Whatever a script does with PyTorch's scaler, it can do with ours."""

import copy
import io
import pickle

import pytest
import scalekeeper
import torch
from helpers import INF, NAN, lone_weight, loss_of, mlp, step_on, step_with, train, weights
from scalekeeper import GradScaler

CLASSIC = {"init_scale": 2.0**20, "growth_factor": 2.0, "backoff_factor": 0.5, "growth_interval": 3}


def both(run):
    """Runs it with each scaler, expects the same bits, and returns ours."""
    theirs, ours = torch.amp.GradScaler("cpu", **CLASSIC), GradScaler("cpu", **CLASSIC)
    expected, got = run(theirs), run(ours)
    assert torch.equal(got, expected)
    assert got.isfinite().all()
    assert ours.get_scale() == theirs.get_scale()
    return ours


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad])
def test_weights_are_bit_identical_to_pytorchs(kind, fused):
    def run(scaler):
        model = mlp()
        train(scaler, model, kind(model.parameters(), lr=0.01, fused=fused), range(100))
        return weights(model)

    assert 10 < both(run).metrics()["scalekeeper/skips"] < 50


def test_accumulation_then_unscale_and_the_users_own_clipping():
    def run(scaler):
        model = mlp()
        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        for step in range(30):
            for micro in range(6):
                scaler.scale(loss_of(model, 6 * step + micro) / 6).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return weights(model)

    both(run)


def test_several_losses_and_optimizers_skip_independently():
    def run(scaler):
        models = torch.nn.ModuleList([mlp(1), mlp(2)])
        optimizers = [torch.optim.SGD(model.parameters(), lr=1e-3) for model in models]
        for step in range(40):
            models.zero_grad()
            losses = scaler.scale((loss_of(models[0], step), 30 * loss_of(models[1], step)))
            assert isinstance(losses, tuple)
            torch.autograd.backward(losses)
            for optimizer in optimizers:
                scaler.step(optimizer)
            scaler.update()
        return weights(models)

    both(run)


def test_a_gradient_penalty():
    def run(scaler):
        model = mlp()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(40):
            loss = loss_of(model, step)
            scaled = torch.autograd.grad(scaler.scale(loss), model.parameters(), create_graph=True)
            penalty = sum((g / scaler.get_scale()).pow(2).sum() for g in scaled).sqrt()
            step_on(scaler, optimizer, loss + penalty)
        return weights(model)

    both(run)


def test_sparse_strided_permuted_double_and_missing_gradients():
    def run(scaler):
        torch.manual_seed(0)
        table = torch.nn.Embedding(5, 4, sparse=True)
        conv = torch.nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        shapes = {"strided": torch.ones(3), "unused": torch.ones(2), "empty": torch.ones(0)}
        extras = torch.nn.ParameterDict({**shapes, "wide": torch.ones(2, dtype=torch.float64)})
        model = torch.nn.ModuleList([table, conv, extras])
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(5):
            optimizer.zero_grad()
            extras["strided"].grad = torch.zeros(6)[::2]
            loss = table(torch.tensor([1, 1, 3])).sum() + conv(torch.randn(1, 3, 4, 4)).sum()
            loss = loss + sum(extras[key].square().sum() for key in ("strided", "wide", "empty"))
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return weights(model)

    both(run)


def test_a_compiled_model():
    def run(scaler):
        model = mlp()
        compiled = torch.compile(model, backend="aot_eager")
        train(scaler, compiled, torch.optim.SGD(model.parameters(), lr=0.01), range(20))
        return weights(model)

    both(run)


def test_disabled_passes_everything_through():
    scaler = GradScaler("cpu", enabled=False)
    weight, optimizer = lone_weight()
    loss = weight.sum() * NAN
    assert scaler.scale(loss) is loss
    scaler.unscale_(optimizer)
    step_on(scaler, optimizer, loss)
    assert weight.isnan().all()
    assert (scaler.get_scale(), scaler.state_dict(), scaler.is_enabled()) == (1, {}, False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_cuda_the_default_device_disables_it_as_in_pytorch():
    with pytest.warns(UserWarning, match="disabled"):
        assert not GradScaler().is_enabled()


def test_calls_out_of_order_are_refused():
    scaler = GradScaler("cpu")
    weight, optimizer = lone_weight()
    with pytest.raises(RuntimeError, match="neither step"):
        scaler.update()
    scaler.scale(weight.sum()).backward()
    scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="already been called"):
        scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="Closure"):
        scaler.step(optimizer, closure=lambda: 0)
    assert scaler.step(optimizer, lambda: 7) == 7
    for call in (scaler.step, scaler.unscale_):
        with pytest.raises(RuntimeError, match=r"step\(\)"):
            call(optimizer)
    assert weight.tolist() == [-1] * 4


@pytest.mark.parametrize("settings", [{}, CLASSIC])
@pytest.mark.parametrize("route", ["state_dict", "pickle", "deepcopy"])
def test_it_resumes_exactly(settings, route):
    model, scaler = mlp(), GradScaler("cpu", **settings)
    train(scaler, model, torch.optim.SGD(model.parameters(), lr=0.01), range(25))
    if route == "state_dict":
        torch.save(scaler.state_dict(), file := io.BytesIO())
        twin = GradScaler("cpu")
        twin.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    else:
        twin = pickle.loads(pickle.dumps(scaler)) if route == "pickle" else copy.deepcopy(scaler)
    for each, net in ((twin, copy.deepcopy(model)), (scaler, model)):
        train(each, net, torch.optim.SGD(net.parameters(), lr=0.01), range(25, 60))
    assert twin.state_dict() == scaler.state_dict()


def test_state_dicts_go_to_and_from_pytorch():
    _, optimizer = lone_weight()
    theirs = torch.amp.GradScaler("cpu", **CLASSIC)
    for _ in range(5):
        step_with(theirs, optimizer, 1)
    ours = GradScaler("cpu")
    ours.load_state_dict(theirs.state_dict())
    step_with(ours, optimizer, 1)
    theirs.load_state_dict(ours.state_dict())
    assert (theirs.get_scale(), theirs._get_growth_tracker()) == (2**22, 0)

    # PyTorch's defaults say nothing of the user's wishes, so the measured estimator stays.
    ours = GradScaler("cpu")
    ours.load_state_dict(torch.amp.GradScaler("cpu", 1024).state_dict())
    step_with(ours, optimizer, 1e-3)
    assert ours.get_scale() == 2048


def test_a_bad_state_dict_changes_nothing():
    scaler = GradScaler("cpu", 1024)
    before = scaler.state_dict()
    cut = before | {"classic": True, "scalekeeper": before["scalekeeper"][:-9]}
    with pytest.raises(scalekeeper.CheckpointError, match="truncated"):
        scaler.load_state_dict(cut)
    with pytest.raises(RuntimeError, match="disabled"):
        scaler.load_state_dict({})
    assert scaler.state_dict() == before


def test_update_with_a_new_scale_reseeds_the_search():
    scaler = GradScaler("cpu")
    _, optimizer = lone_weight()
    step_with(scaler, optimizer, INF)
    scaler.update(torch.tensor([2.0**20]))
    step_with(scaler, optimizer, 1e-6)
    assert scaler.get_scale() == 2**21


def test_a_device_that_the_build_cannot_serve_is_named():
    _, optimizer = lone_weight(device="meta")
    optimizer.param_groups[0]["params"][0].grad = torch.ones(4, device="meta")
    with pytest.raises(ValueError, match="on the device meta"):
        GradScaler("cpu").step(optimizer)
