"""The path for CUDA tensors: on a GPU, and with CPU tensors on the emulator."""

import pytest
import torch
from helpers import (
    DEVICE,
    EMULATED,
    INF,
    NAN,
    lone_weight,
    loss_of,
    mlp,
    needs_device,
    no_waiting,
    step_on,
    step_with,
    train,
    weights,
)
from scalekeeper import GradScaler, TrainingFailed, _gradients, use_master_weights


@needs_device
@pytest.mark.gpu
class TestOnDevice:
    def test_tensors_reach_the_cuda_kernels(self):
        gradients = _gradients.Gradients()
        gradients.collect_tensors([torch.ones(1, device=DEVICE)])
        assert gradients.native.only_gpu == 0

    @pytest.mark.parametrize("fused", [False, True])
    @pytest.mark.parametrize("unscale", [False, True])
    def test_weights_are_bit_identical_to_pytorchs(self, fused, unscale):
        results = []
        for kind in (torch.amp.GradScaler, GradScaler):
            model, scaler = mlp(device=DEVICE), kind(DEVICE, 2.0**18, growth_interval=3)
            optimizer = torch.optim.AdamW(model.parameters(), 0.01, fused=fused)
            for step in range(40):
                optimizer.zero_grad()
                scaler.scale(loss_of(model, step, DEVICE)).backward()
                if unscale:
                    scaler.unscale_(optimizer)
                scaler.step(optimizer)
                scaler.update()
            results.append((scaler.get_scale(), weights(model).tolist()))
        assert results[0] == results[1]

    def test_a_fused_step_does_not_wait_once_one_was_applied(self):
        weight, optimizer = lone_weight(device=DEVICE, fused=True)
        scaler = GradScaler(DEVICE, max_norm=1)
        step_on(scaler, optimizer, weight.sum())
        with no_waiting():
            for factor in (1, INF, 1, 1):
                step_on(scaler, optimizer, weight.sum() * factor)
        assert weight.tolist() == pytest.approx([-2] * 4)
        assert scaler.last_step.grad_norm == 2
        assert scaler.metrics()["scalekeeper/skips"] == 1

    @pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
    def test_channels_last_does_not_wait_either(self, dtype):
        slope = torch.arange(24.0, device=DEVICE).view(2, 3, 2, 2)
        zeros = torch.zeros_like(slope, dtype=dtype, memory_format=torch.channels_last)
        model = torch.nn.ParameterList([zeros])
        optimizer = torch.optim.SGD(model.parameters(), 1, fused=True)
        if dtype is torch.float16:
            use_master_weights(optimizer, model)
        scaler = GradScaler(DEVICE, 4)
        step_on(scaler, optimizer, (model[0] * slope).sum())
        with no_waiting():
            for factor in (1, INF, 1):
                step_on(scaler, optimizer, (model[0] * slope).sum() * factor)
        assert torch.equal(model[0].float(), -3 * slope)

    def test_a_failure_applies_nothing_more_and_is_raised_four_steps_later(self, caplog):
        weight, optimizer = lone_weight(device=DEVICE, fused=True)
        scaler = GradScaler(DEVICE, patience=2)
        for gradient in (1, NAN, NAN, 1, 1, 1):
            step_with(scaler, optimizer, gradient, loss=gradient)
        with pytest.raises(TrainingFailed, match=r'step 3: .*"weight"'):
            step_with(scaler, optimizer, 1)
        assert weight.tolist() == [-1] * 4
        assert len(caplog.messages) == 2
        scaler.reset()
        step_with(scaler, optimizer, 1)
        assert weight.tolist() == [-2] * 4

    def test_the_state_follows_checkpoints_and_a_plain_optimizer_to_the_host(self):
        model, scaler = mlp(device=DEVICE), GradScaler(DEVICE, 4)
        fused = torch.optim.Adam(model.parameters(), fused=True)
        train(scaler, model, fused, range(5), DEVICE)
        twin = GradScaler(DEVICE)
        twin.load_state_dict(scaler.state_dict())
        assert twin.get_scale() == scaler.get_scale() > 4
        train(scaler, model, fused, range(2), DEVICE)
        weight, plain = lone_weight(device=DEVICE)
        fused.zero_grad()
        scaler.scale(loss_of(model, 0, DEVICE) + weight.sum()).backward()
        scaler.step(fused)
        scaler.step(plain)
        scaler.update()
        assert weight.tolist() == [-1] * 4
        assert scaler.metrics()["scalekeeper/steps"] == 8

    def test_a_skip_on_a_new_parameters_first_step_leaves_no_unset_momentum(self):
        weight, optimizer = lone_weight(device=DEVICE, fused=True, momentum=0.5)
        scaler = GradScaler(DEVICE, 4)
        for _ in range(3):
            step_on(scaler, optimizer, weight.sum())
        late = torch.nn.Parameter(torch.zeros(4, device=DEVICE))
        optimizer.add_param_group({"params": [("late", late)]})
        step_on(scaler, optimizer, (weight + late).sum() * INF)
        assert late not in optimizer.state
        step_on(scaler, optimizer, (weight + late).sum())
        with no_waiting():
            step_on(scaler, optimizer, (weight + late).sum())
        assert late.tolist() == [-2.5] * 4

    def test_a_failure_in_the_last_steps_is_logged_when_the_scaler_goes(self, caplog):
        _, optimizer = lone_weight(device=DEVICE, fused=True)
        scaler = GradScaler(DEVICE, patience=1)
        for gradient in (1, NAN):
            step_with(scaler, optimizer, gradient, loss=gradient)
        assert not caplog.messages
        del scaler
        assert "training failed" in caplog.text

    @pytest.mark.parametrize("fused", [False, True])
    def test_a_recorded_backward_pass_uses_the_scale_of_each_step(self, fused):
        weight, optimizer = lone_weight(device=DEVICE, fused=fused)
        scaler = GradScaler(DEVICE, 1, growth_interval=1)
        if EMULATED:  # A graph of autograd's holds the scale as one of CUDA's does.
            scaled = scaler.scale(weight.sum())
            scaled.backward(retain_graph=True)
            replay = lambda: scaled.backward(retain_graph=True)  # noqa: E731
        else:
            with torch.cuda.stream(torch.cuda.Stream()):
                scaler.scale(weight.sum()).backward()
            torch.cuda.synchronize()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                scaler.scale(weight.sum()).backward()
            replay = graph.replay
        for _ in range(6):
            weight.grad.zero_()
            replay()
            scaler.step(optimizer)
            scaler.update()
        assert (weight.tolist(), scaler.get_scale()) == ([-6] * 4, 64)

    @pytest.mark.parametrize(("max_norm", "left"), [(None, -4), (1, -2)])
    def test_master_weights_do_not_wait_either(self, max_norm, left):
        model = torch.nn.ParameterList([torch.zeros(4, dtype=torch.float16, device=DEVICE)])
        optimizer = use_master_weights(torch.optim.SGD(model.parameters(), 1, fused=True), model)
        scaler = GradScaler(DEVICE, 4, max_norm=max_norm)
        step_on(scaler, optimizer, model[0].sum())
        with no_waiting():
            model[0].data.zero_()
            for factor in (1, 1, INF, 1, 1):
                step_on(scaler, optimizer, model[0].float().sum() * factor)
        assert model[0].tolist() == [left] * 4
