"""What only a real GPU can show: streams, graphs, NCCL, a second card, and fp16 arithmetic."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from helpers import (
    INF,
    NAN,
    lone_weight,
    loss_of,
    mlp,
    no_waiting,
    on_ranks,
    snippet,
    step_on,
    train,
    warnings_logged,
    weights,
)
from scalekeeper import GradScaler, TrainingFailed, use_master_weights
from torch.nn.parallel import DistributedDataParallel

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a real card"),
]


def warm_up(step, times=3):
    with torch.cuda.stream(side := torch.cuda.Stream()):
        side.wait_stream(torch.cuda.default_stream())
        for _ in range(times):
            step()
    torch.cuda.current_stream().wait_stream(side)


def captured(step):
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return graph


@pytest.mark.parametrize("fused", [False, True])
def test_a_side_stream_that_is_far_behind(fused):
    (weight, optimizer), scaler = lone_weight(device="cuda", fused=fused), GradScaler(max_norm=1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for factor in (1, 1, INF, 1, 1):
            torch.cuda._sleep(20_000_000)
            step_on(scaler, optimizer, weight.sum() * factor)
    assert scaler.metrics()["scalekeeper/steps"] == 5
    torch.cuda.synchronize()
    assert weight.tolist() == pytest.approx([-2] * 4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("warm_ups", [1, 3])
def test_replays_of_a_whole_step_equal_eager_steps(dtype, unscale, warm_ups):
    def run(graphed):
        model, inputs = mlp(device="cuda").to(dtype), torch.ones(12, 8, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True, capturable=True)
        if dtype is torch.float16:
            use_master_weights(optimizer, model)
        scaler = GradScaler(init_scale=2.0**20, max_norm=1)  # The first step is skipped.

        def step():
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16, cache_enabled=False):
                loss = (model(inputs).float() - inputs[:, :1].abs()).square().mean()
            scaler.scale(loss).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()

        warm_up(step, warm_ups)
        graph = captured(step) if graphed else None
        torch.manual_seed(0)
        for n in range(60):
            inputs.normal_().mul_(NAN if n == 20 else 1)
            if n % 25 == 24 or graph is None:  # Eager steps may come between replays.
                step()
            else:
                graph.replay()
                scaler.poll()
        return weights(model).tolist(), scaler.state_dict()

    (ours, state), (eager, eager_state) = run(True), run(False)
    assert ours == eager != weights(mlp().to(dtype)).tolist()
    assert state == eager_state


def test_the_manuals_graph_raises_the_failure_and_applies_nothing_after_it():
    model, batch = mlp(device="cuda"), torch.ones(4, 8, device="cuda")
    scope = {"torch": torch, "model": model, "static_batch": batch}
    scope["scaler"] = GradScaler(patience=3)
    scope["compute_loss"] = lambda model, inputs: model(inputs).square().mean()
    scope["batches"] = [batch.clone()] * 5 + [batch * NAN] * 3 + [batch.clone()] * 3
    with pytest.raises(TrainingFailed, match=r"step 11: .*nonfinite_loss"):
        exec(snippet("docs/gpu.md", "graph"), scope)
    assert {state["step"].item() for state in scope["optimizer"].state.values()} == {8}


def test_a_capture_that_cannot_work_is_a_clear_error():
    (weight, optimizer), scaler = lone_weight(device="cuda"), GradScaler()
    warm_up(lambda: step_on(scaler, optimizer, weight.sum()))
    with pytest.raises(RuntimeError, match="fused, capturable optimizer"):
        captured(lambda: step_on(scaler, optimizer, weight.sum()))


def test_a_scaler_that_dies_during_a_capture_does_not_spoil_it():
    (weight, optimizer), scalers = lone_weight(device="cuda", fused=True), [GradScaler()]
    for _ in range(4):
        step_on(scalers[0], optimizer, weight.sum())
    total = torch.zeros((), device="cuda")
    captured(lambda: (total.add_(1), scalers.clear(), gc.collect(), total.add_(1))).replay()
    assert total.item() == 2


@pytest.mark.parametrize("fused", [False, True])
def test_a_captured_backward_pass_reaches_the_masters_through_unscale(fused):
    model = torch.nn.ParameterList([torch.zeros(4, dtype=torch.float16, device="cuda")])
    optimizer = use_master_weights(torch.optim.SGD(model.parameters(), 1, fused=fused), model)
    scaler, slope = GradScaler(init_scale=4, growth_interval=2), torch.zeros((), device="cuda")
    warm_up(lambda: step_on(scaler, optimizer, model[0].float().sum() * slope))
    optimizer.zero_grad()
    graph = captured(lambda: scaler.scale(model[0].float().sum() * slope).backward())
    for value in (1, 2, INF, 4):
        slope.fill_(value)
        graph.replay()
        scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    assert model[0].tolist() == [-7] * 4


@pytest.mark.parametrize("fused", [False, True])
def test_the_replay_after_an_error_gets_its_own_decision(fused):
    (weight, optimizer), scaler = lone_weight(device="cuda", fused=fused), GradScaler()
    warm_up(lambda: step_on(scaler, optimizer, weight.sum() * 0))
    optimizer.zero_grad()
    graph = captured(lambda: scaler.scale((weight * 0.125).sum()).backward())
    graph.replay()
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        scaler.step(optimizer)
    graph.replay()
    scaler.step(optimizer)
    assert weight.tolist() == [-0.125] * 4


@pytest.mark.parametrize("fused", [False, True])
def test_masters_and_their_state_follow_the_model_to_the_card_and_back(fused):
    results = []
    for devices in (["cpu"] * 3, ["cpu", "cuda", "cpu"]):
        model = torch.nn.ParameterList([torch.ones(4, dtype=torch.float16)])
        optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=fused)
        use_master_weights(optimizer, model)
        scaler = GradScaler(init_scale=4)
        for device in devices:
            model.to(device)
            for _ in range(7):
                step_on(scaler, optimizer, model[0].float().sum())
        results.append(optimizer.state_dict()["master_weights"][0])
    torch.testing.assert_close(*results, atol=1e-6, rtol=0)
    assert results[1][0].item() == pytest.approx(1 - 21e-4, abs=1e-5)


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_gradients_on_two_devices_have_one_norm(other):
    if other != "cpu" and torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    first, second = (torch.nn.Parameter(torch.zeros(2, device=each)) for each in ("cuda:0", other))
    optimizer, scaler = torch.optim.SGD([first, second], 1), GradScaler(max_norm=1)
    for factor in (1, NAN, 1):
        step_on(scaler, optimizer, first.sum() + second.sum().to("cuda:0") * factor)
    assert first.tolist() + second.tolist() == pytest.approx([-1] * 4)


def test_all_our_memory_is_pytorchs_and_goes_with_the_scaler():
    weight, optimizer = lone_weight(device="cuda", fused=True)
    weight.grad = torch.zeros_like(weight)
    gc.collect()
    before, scaler = torch.cuda.memory_allocated(), GradScaler()
    for _ in range(3):
        step_on(scaler, optimizer, weight.sum())
    assert torch.cuda.memory_allocated() - before > 20_000
    del scaler
    assert torch.cuda.memory_allocated() == before


def through_nccl(rank, way):
    from torch.distributed import fsdp

    torch.cuda.set_device(rank)
    group, model = dist.new_group(backend="nccl"), mlp(device="cuda")
    if way == "ddp":
        model = DistributedDataParallel(model, process_group=group)
    else:
        offload = {"offload_policy": fsdp.CPUOffloadPolicy()} if way == "offload" else {}
        fsdp.fully_shard(model, mesh=dist.DeviceMesh.from_group(group, "cuda"), **offload)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=True)
    scaler = GradScaler(init_scale=256, max_norm=1, patience=3, model=model, process_group=group)
    train(scaler, model, optimizer, range(10), "cuda")
    losses = [loss_of(model, step, "cuda") for step in [0]]
    optimizer.zero_grad()
    scaler.scale(losses[0]).backward()
    if way != "offload":
        with no_waiting():
            scaler.step(optimizer)
            scaler.update()
    with pytest.raises(TrainingFailed) as raised:
        for late in range(20):  # noqa: B007
            step_on(scaler, optimizer, loss_of(model, 0, "cuda") * (NAN if rank == 0 else 1))
    assert losses[0] < loss_of(mlp(), 0)
    return raised.value.cause, late


@pytest.mark.parametrize(("way", "late"), [("ddp", 6), ("fsdp2", 6), ("offload", 2)])
def test_nccl_on_each_card_that_there_is(way, late):
    size = min(torch.cuda.device_count(), 2)
    assert on_ranks(size, through_nccl, way) == [("nonfinite_loss", late)] * size


def through_gloo(rank):
    model = DistributedDataParallel(mlp(device="cuda"))
    optimizer, scaler = torch.optim.Adam(model.parameters(), fused=True), GradScaler(model=model)
    for step in range(20):
        factor = NAN if (rank, step) == (1, 10) else 1
        step_on(scaler, optimizer, loss_of(model, 2 * step + rank, "cuda") * factor)
    return scaler.state_dict(), weights(model).tolist()


def test_two_ranks_on_one_card_agree_through_gloo():
    first, second = on_ranks(2, through_gloo)
    assert first == second


def test_a_transformer_trains_in_fp16_as_under_pytorchs_scaler():
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, 0, batch_first=True)
    parts = torch.nn.Embedding(64, 128), layer, copy.deepcopy(layer), torch.nn.Linear(128, 64)
    start, tokens = torch.nn.Sequential(*parts).cuda(), torch.randint(64, (200, 32, 48)).cuda()
    noise = torch.randint(2, tokens.shape).cuda()

    def final_loss(scaler):
        model, losses = copy.deepcopy(start), []
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, fused=True)
        for batch, flips in zip(tokens, noise, strict=True):
            with torch.autocast("cuda", torch.float16, enabled=scaler.is_enabled()):
                loss = torch.nn.functional.cross_entropy(model(batch).mT, (7 * batch + flips) % 64)
            step_on(scaler, optimizer, loss)
            losses.append(loss.detach())
        return torch.stack(losses[-20:]).mean().item()

    with warnings_logged() as said:
        ours = final_loss(GradScaler())
    assert ours == pytest.approx(final_loss(torch.amp.GradScaler()), rel=0.01)
    assert ours == pytest.approx(final_loss(GradScaler(enabled=False)), rel=0.01)
    assert (ours < 0.8, said) == (True, [])
