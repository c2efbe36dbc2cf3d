"""A step is right, or it is a clear error, whatever came before it."""

import contextlib
import gc
import itertools

import pytest
import torch
from helpers import INF, NAN, interrupted_at, loss_of, mlp, step_on, warnings_logged
from scalekeeper import GradScaler, TrainingFailed, use_master_weights
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

G = 2.0**-10  # The true gradient. With SGD at a rate of 1, each step must move the weight by this.


def scalar(dtype=torch.float32, **options):
    model = torch.nn.ParameterList([torch.zeros(1, dtype=dtype)])
    optimizer = torch.optim.SGD(model.parameters(), 1, **options)
    if dtype is torch.float16:
        if not hasattr(torch.Tensor, "grad_dtype"):
            pytest.skip("masters need PyTorch 2.10")
        use_master_weights(optimizer, model)
    return model[0], optimizer


def moved(scaler, weight, optimizer, gradient=G):
    weight.data.zero_()
    step_on(scaler, optimizer, weight.float().sum() * gradient)
    return -weight.item() / G


@contextlib.contextmanager
def failing(optimizer):
    with optimizer.register_step_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        yield


def moving():
    """A scaler whose scale doubles at every update."""
    return GradScaler("cpu", 4, growth_interval=1)


@pytest.mark.parametrize("unscale", [False, True])
def test_an_optimizer_without_gradients_is_an_error(unscale):
    (weight, optimizer), scaler = scalar(), GradScaler("cpu")
    scaler.scale(loss_of(mlp(), 0)).backward()
    if unscale:
        scaler.unscale_(optimizer)
    with pytest.raises(RuntimeError, match="none of this optimizer's parameters has a gradient"):
        scaler.step(optimizer)
    assert moved(scaler, weight, optimizer) == 1


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("updates", [False, True])
@pytest.mark.parametrize("clears", [False, True])
@pytest.mark.parametrize(("gradient", "right"), [(G, 1), (NAN, 0)])
def test_the_batch_after_an_error_gets_its_own_decision(fused, updates, clears, gradient, right):
    (weight, optimizer), scaler = scalar(fused=fused), GradScaler("cpu", max_norm=1)
    with failing(optimizer):
        moved(scaler, weight, optimizer, 8 * G)
    if updates:
        scaler.update()
    if clears:
        optimizer.zero_grad()
    scaler.scale(weight.sum() * gradient).backward()
    scaler.step(optimizer)
    assert -weight.item() / G == right


@pytest.mark.parametrize("announced", [False, True])
def test_gradients_set_by_hand_after_an_error_get_their_own_decision(announced):
    (weight, optimizer), scaler = scalar(), moving()
    with failing(optimizer):
        moved(scaler, weight, optimizer)
    if announced:
        scaler.scale(torch.ones(()))
    weight.grad.fill_(2 * G * scaler.get_scale())
    scaler.step(optimizer)
    assert weight.item() == -2 * G


def test_a_step_that_raised_can_be_tried_again():
    (weight, optimizer), scaler = scalar(), GradScaler("cpu")
    with failing(optimizer):
        moved(scaler, weight, optimizer)
    scaler.step(optimizer)
    assert weight.item() == -G


def test_that_is_refused_where_a_fused_optimizer_may_have_unscaled_some_gradients():
    (weight, optimizer), scaler = scalar(fused=True), GradScaler("cpu", max_norm=1)
    with failing(optimizer):
        moved(scaler, weight, optimizer)
    with pytest.raises(RuntimeError, match="backward pass again"):
        scaler.step(optimizer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("earlier_steps", [0, 1])
def test_an_interrupt_at_any_line_leaves_later_steps_right(dtype, fused, earlier_steps):
    for line in itertools.count(1):
        (weight, optimizer), finished = scalar(dtype, fused=fused), False
        scaler = GradScaler("cpu", 4, growth_interval=1, max_norm=1)
        for _ in range(earlier_steps):
            moved(scaler, weight, optimizer)
        with interrupted_at(line):
            finished = moved(scaler, weight, optimizer) == 1
        if finished:
            break
        if line % 2:
            with contextlib.suppress(RuntimeError):
                scaler.update()
        assert [moved(scaler, weight, optimizer) for _ in range(2)] == [1, 1], line
    assert line > 100


def test_so_does_one_while_a_second_optimizer_is_first_met():
    for line in itertools.count(1):
        (first, one), (second, two), scaler, finished = scalar(), scalar(), moving(), False
        scaler.scale(second.sum() * G).backward()
        with interrupted_at(line):
            scaler.unscale_(two)
            finished = True
        if finished:
            break
        two.zero_grad()
        scaler.scale((first + second).sum() * G).backward()
        for optimizer in (one, two):
            scaler.step(optimizer)
            scaler.update()
        assert (first.item(), second.item()) == (-G, -G), line
    assert line > 100


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("first", ["unscale_", "step"])
def test_a_backward_pass_into_unscaled_gradients_adds_to_them(dtype, first):
    (weight, optimizer), scaler = scalar(dtype), moving()
    scaler.scale(weight.float().sum() * G).backward()
    getattr(scaler, first)(optimizer)
    weight.data.zero_()
    scaler.scale(weight.float().sum() * 2 * G).backward()
    scaler.step(optimizer)
    assert weight.item() == -3 * G


def test_another_models_backward_pass_leaves_unscaled_gradients_alone():
    (mine, optimizer), (other, _), scaler = scalar(), scalar(), moving()
    scaler.scale(mine.sum() * G).backward()
    scaler.unscale_(optimizer)
    scaler.scale(other.sum()).backward()
    assert mine.grad.item() == G
    scaler.step(optimizer)
    assert mine.item() == -G


@pytest.mark.parametrize("step", [0, 1, 4])
def test_an_optimizer_may_be_given_other_parameters(step):
    """Gaussian splatting replaces them all, and the old ones keep their gradients."""
    (weight, optimizer), scaler = scalar(), moving()
    with warnings_logged() as said:
        for n in range(6):
            assert moved(scaler, weight, optimizer) == 1
            if n == step:
                weight = optimizer.param_groups[0]["params"][0] = torch.nn.Parameter(torch.ones(1))
    assert said == []


def test_gradients_are_not_stepped_twice():
    (weight, optimizer), scaler = scalar(), GradScaler("cpu")
    moved(scaler, weight, optimizer)
    scaler.unscale_(optimizer)
    assert weight.grad.item() == G
    with pytest.raises(RuntimeError, match="no backward pass has come since"):
        scaler.step(optimizer)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("first", [G, INF])
@pytest.mark.parametrize("unscale", [False, True])
def test_one_backward_pass_with_an_update_after_each_optimizer(dtype, first, unscale):
    """accelerate and Lightning call it so."""
    pairs, scaler = [scalar(dtype) for _ in range(3)], GradScaler("cpu")
    for _ in range(2):
        slopes = zip(pairs, (first, G, G), strict=True)
        scaler.scale(sum(weight.float().sum() * slope for (weight, _), slope in slopes)).backward()
        for _, optimizer in pairs if unscale else ():
            scaler.unscale_(optimizer)
        for _, optimizer in pairs:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert [weight.item() for weight, _ in pairs[1:]] == [-2 * G] * 2


@pytest.mark.parametrize("earlier_steps", [0, 20])
def test_an_optimizer_may_accumulate_across_updates_before_its_first_step(earlier_steps):
    (slow, rarely), (fast, often) = scalar(), scalar()
    model = torch.nn.ParameterList([slow, fast]) if earlier_steps else None
    scaler = GradScaler("cpu", 4, growth_interval=1, model=model)
    for _ in range(earlier_steps):
        moved(scaler, fast, often)
    for _ in range(3):
        scaler.scale(slow.sum() * G).backward()
        moved(scaler, fast, often)
    scaler.step(rarely)
    assert slow.item() == -3 * G


def test_so_may_one_whose_module_is_in_a_reentrant_checkpoint():
    layer, (fast, often), scaler = torch.nn.Linear(1, 1), scalar(), moving()
    for _ in range(3):
        inputs = torch.ones(1, requires_grad=True)
        scaler.scale(checkpoint(layer, inputs, use_reentrant=True).sum() * G).backward()
        moved(scaler, fast, often)
    scaler.unscale_(torch.optim.SGD(layer.parameters(), 1))
    assert layer.bias.grad.item() == 3 * G


def test_a_gradient_from_a_loss_that_was_not_scaled_is_left_alone():
    (plain, _), (fast, often) = scalar(), scalar()
    scaler = GradScaler("cpu", 4, growth_interval=1, model=torch.nn.ParameterList([plain, fast]))
    for _ in range(3):
        (plain.sum() * G).backward()
        moved(scaler, fast, often)
    assert plain.grad.item() == 3 * G


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("way", ["one gradient", "two optimizers", "listed twice"])
def test_a_tensor_that_is_met_twice_is_unscaled_once(fused, way):
    first, second, scaler = scalar()[0], scalar()[0], GradScaler("cpu", max_norm=1)
    optimizers = [torch.optim.SGD([first, second], 1, fused=fused)]
    scaler.scale(first.sum() * G).backward()
    if way == "one gradient":
        second.grad = first.grad
    elif way == "two optimizers":
        optimizers.append(torch.optim.SGD([first], 1, fused=fused))
    else:
        optimizers[0].param_groups[0]["params"].append(first)
    for optimizer in optimizers:
        scaler.step(optimizer)
    assert (first.grad.item(), first.item() + second.item()) == (G, -2 * G)
    assert scaler.last_step.grad_norm == G


def test_gradients_that_are_never_cleared_are_named():
    def failure(clears):
        (weight, optimizer), scaler = scalar(), GradScaler("cpu")
        with pytest.raises(TrainingFailed) as raised:
            for _ in range(500):
                if clears and weight.grad is not None:
                    weight.grad.data.zero_()
                for _ in range(2):
                    scaler.scale(
                        (weight * 0).sqrt().sum() if clears else weight.sum() * 1e36
                    ).backward()
                scaler.step(optimizer)
                scaler.update()
        return str(raised.value)

    assert "zero_grad" in failure(clears=False)
    assert "zero_grad" not in failure(clears=True)


@pytest.mark.parametrize("clears", [False, True])
def test_so_are_finite_ones_but_not_those_that_a_gan_clears_later(clears):
    (weight, optimizer), scaler = scalar(), GradScaler("cpu")
    with warnings_logged() as said:
        for _ in range(4):
            scaler.scale(weight.sum() * G).backward()
            if clears:
                optimizer.zero_grad(set_to_none=False)
            scaler.scale(weight.sum() * G).backward()
            scaler.step(optimizer)
            scaler.update()
    assert ["zero_grad" in line for line in said] == [True] * (not clears)


def test_a_watched_loss_is_neither_aliased_nor_kept_alive(caplog):
    (weight, optimizer), scaler, losses = scalar(), GradScaler("cpu"), torch.ones(2**18)
    storage = StorageWeakRef(losses.untyped_storage())
    scaler.scale(losses[0])
    losses.fill_(NAN)
    del losses
    gc.collect()
    assert storage.expired()
    assert (moved(scaler, weight, optimizer), caplog.messages) == (1, [])


def test_an_edited_scale_in_a_state_dict_is_taken_and_the_counts_are_kept():
    (weight, optimizer), scaler = scalar(), GradScaler("cpu")
    moved(scaler, weight, optimizer)
    scaler.load_state_dict(scaler.state_dict() | {"scale": 128.0})
    assert (scaler.get_scale(), scaler.metrics()["scalekeeper/steps"]) == (128, 1)


@pytest.mark.parametrize("scale", [0.0, 1e-30, NAN, INF])
def test_a_pytorch_checkpoint_whose_scale_collapsed_starts_afresh(scale, caplog):
    scaler = GradScaler("cpu", 1024)
    scaler.load_state_dict(torch.amp.GradScaler("cpu").state_dict() | {"scale": scale})
    assert (scaler.get_scale(), "collapsed" in caplog.text) == (1024, True)


@pytest.mark.parametrize("on_the_class", [False, True])
def test_an_overridden_unscale_grads_is_refused(on_the_class):
    override = {"_unscale_grads_": lambda *_: {}}
    scaler = type("Mine", (GradScaler,), override if on_the_class else {})("cpu")
    vars(scaler).update({} if on_the_class else override)
    with pytest.raises(RuntimeError, match=r"_unscale_grads_.*use_master_weights"):
        moved(scaler, *scalar())


@pytest.mark.parametrize("gradient", [G, INF])
def test_tensor_subclasses(gradient):
    from torch.testing._internal.two_tensor import TwoTensor

    class Tagged(torch.Tensor):
        pass

    for wrap in (lambda x: TwoTensor(x, x.clone()), lambda x: x.as_subclass(Tagged)):
        weight, scaler = torch.nn.Parameter(wrap(torch.zeros(4))), GradScaler("cpu")
        weight.grad = wrap(torch.full((4,), gradient * scaler.get_scale()))
        scaler.step(torch.optim.SGD([weight], 1, foreach=False))
        assert getattr(weight, "a", weight).tolist() == [-G if gradient == G else 0] * 4
        assert scaler.last_step.grad_norm == 2 * gradient


@pytest.mark.parametrize("fused", [False, True])
def test_a_compiled_step_is_not_compiled_again_when_the_scale_moves(fused):
    torch._dynamo.reset()
    model, eager, graphs, counts = mlp(), mlp(), [], []
    scaler = GradScaler("cpu", 4, growth_interval=1, max_norm=0.5)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, fused=fused)

    @torch.compile(backend=lambda graph, _: graphs.append(graph) or graph.forward)
    def step(inputs):
        step_on(scaler, optimizer, model(inputs).square().mean())

    for _ in range(12):
        step(torch.ones(2, 8))
        counts.append(len(graphs))
    assert 1 <= counts[1] == counts[-1] <= 3
    assert scaler.get_scale() == 4 << 12
    plain = torch.optim.SGD(eager.parameters(), 0.01)
    for _ in range(12):
        step_on(
            GradScaler(enabled=False, max_norm=0.5), plain, eager(torch.ones(2, 8)).square().mean()
        )
    torch.testing.assert_close(list(model.parameters()), list(eager.parameters()))


@pytest.mark.parametrize("calls_scale", [False, True])
def test_a_backward_pass_on_the_unscaled_loss_is_an_error(calls_scale):
    (weight, optimizer), scaler = scalar(), GradScaler("cpu")
    with pytest.raises(RuntimeError, match=r"scaler\.scale\(loss\)\.backward"):
        for _ in range(3):
            optimizer.zero_grad()
            loss = weight.sum()
            if calls_scale:
                scaler.scale(loss)
            loss.backward()
            scaler.step(optimizer)
            scaler.update()


def test_gradients_that_are_assigned_need_no_clearing(caplog):
    (weight, optimizer), scaler = scalar(), moving()
    for _ in range(4):
        [weight.grad] = torch.autograd.grad(scaler.scale(weight.sum() * G), weight)
        scaler.step(optimizer)
        scaler.update()
    assert (weight.item(), caplog.messages) == (-4 * G, [])
