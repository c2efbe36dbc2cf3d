"""Small models whose Inf or NaN has an origin that is known by construction."""

from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from helpers import DEVICE, INF, needs_device, step_on
from torch import nn


def on_cpu_and(mark):
    """Runs a test on the CPU and, under `mark`, on the device."""
    device = pytest.param(DEVICE, marks=[mark, needs_device], id="device")
    return pytest.mark.parametrize("device", ["cpu", device])


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def attention(x, diagonal=1):
    """Its mask holds -Inf on purpose. With a diagonal of 0, the first row is masked entirely."""
    mask = x.new_full((len(x), len(x)), -INF).triu(diagonal)
    return x + (x @ x.T / 4 + mask).softmax(-1) @ x


def linear(gain, inputs=16, outputs=16):
    layer = nn.Linear(inputs, outputs)
    with torch.no_grad():
        layer.weight.mul_(gain)
    return layer


class Loud(nn.Module):
    """`up` gives values past 65504, as layers pretrained in bf16 do. A norm brings them back."""

    def __init__(self):
        super().__init__()
        self.pre, self.up, self.norm = linear(100), linear(2000), nn.LayerNorm(16)

    def forward(self, x):
        return self.norm(self.up(self.pre(x)))


class Gated(nn.Module):
    """Each factor fits fp16, and their product does not."""

    def __init__(self):
        super().__init__()
        self.gate, self.up, self.down = linear(600), linear(600), linear(1e-3)

    def forward(self, x):
        return F.normalize(self.down(self.gate(x) * self.up(x)))


def root_of_zero():
    return Function(lambda x: x + (x * 0).sqrt())


def masked_row():
    return Function(lambda x: attention(x, 0))


def plain():
    return nn.Linear(16, 16)


def network(middle, device="cpu"):
    torch.manual_seed(0)
    parts = OrderedDict(first=nn.Linear(8, 16), attention=Function(attention))
    parts.update(middle=middle(), last=nn.Linear(16, 1))
    return nn.Sequential(parts).to(device)


def inputs(step=0):
    return torch.randn(32, 8, generator=torch.Generator().manual_seed(step))


def loss_of(model, step=0, factor=1.0, dtype=torch.float16):
    """Under autocast, unless the weights are narrow themselves."""
    weight = next(model.parameters())
    x = inputs(step).to(weight.device)
    with torch.autocast(weight.device.type, dtype, enabled=weight.dtype == torch.float32):
        return (model((x * factor).to(weight.dtype)).float() - x[:, :1].abs()).square().mean()


def train(model, scaler, steps, factor=lambda step: 1.0, optimizer=None):
    on_gpu = next(model.parameters()).device.type == DEVICE
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01, fused=on_gpu)
    for step in range(steps):
        step_on(scaler, optimizer, loss_of(model, step, factor(step)))


def skips(scaler):
    return scaler.metrics()["scalekeeper/skips"]


def dispatch_modes():
    return torch._C._len_torch_dispatch_stack()
