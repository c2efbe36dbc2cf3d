"""Real DeepSpeed engines on the CPU, around a model whose gradients the test dictates."""

import gc
import os
from unittest import mock

import scalekeeper
import torch
from helpers import on_ranks

os.environ["DS_ACCELERATOR"] = "cpu"
# So that the process from which ranks are forked can import DeepSpeed once, for them all.
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [os.environ.get("PYTHONPATH"), os.path.dirname(__file__)])
)

STAGES = ["0", "0 fused", "1", "2", "3"]
BF16 = {"bf16": {"enabled": True}}


def fp16(**keys):
    return {"fp16": {"enabled": True, "initial_scale_power": 8, **keys}}


def in_engine(size, job, *arguments):
    return on_ranks(size, prepared, job, *arguments, preload=["any_deepspeed"])


def prepared(rank, job, *arguments):
    import scalekeeper.deepspeed  # noqa: F401
    from any_deepspeed import deepspeed

    gc.freeze()  # DeepSpeed collects garbage many times for each engine.
    accelerator = type(deepspeed.get_accelerator())
    # A CPU without fp16 arithmetic runs it slowly, but rightly.
    accelerator.is_fp16_supported = accelerator.is_bf16_supported = lambda _: True
    accelerator.supported_dtypes = lambda _: [torch.float32, torch.float16, torch.bfloat16]
    # This keeps DeepSpeed on gloo, in place of compiling its shared-memory collectives.
    with mock.patch("deepspeed.comm.torch.build_shm_op", return_value=None):
        return job(rank, *arguments)


class Weights(torch.nn.Module):
    """Eight weights in two tensors, all of which stay equal."""

    def __init__(self):
        super().__init__()
        self.first = torch.nn.Parameter(torch.zeros(4))
        self.second = torch.nn.Parameter(torch.zeros(4))

    def forward(self, gradient, loss):
        weights = torch.cat([self.first, self.second]).float()
        self.seen = weights.detach().clone()
        weights.register_hook(lambda upstream: upstream * torch.tensor(gradient))
        total = weights.sum()
        return total - total.detach() + loss


def config_for(stage, *sections, **keys):
    zero = {"stage": int(stage[0]), "reduce_bucket_size": 64}
    if "offload" in stage:
        zero["offload_optimizer"] = {"device": "cpu"}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
        **({"data_types": {"grad_accum_dtype": "fp32"}} if "fp32 sums" in stage else {}),
        **keys,
    }
    for section in sections:
        config |= section
    return config


def stock_engine(stage, *sections, **keys):
    """SGD with a rate of 1, and a parameter group for each tensor."""
    import deepspeed

    model = Weights()
    optimizer = torch.optim.SGD([{"params": [each]} for each in model.parameters()], 1.0)
    config = config_for(stage, *sections, **keys)
    fused = torch.optim.SGD if "fused" in stage else deepspeed.runtime.engine.FusedAdam
    with mock.patch("deepspeed.runtime.engine.FusedAdam", fused):
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def start(stage, *sections, options=None, **keys):
    engine = stock_engine(stage, *sections, **keys)
    return engine, scalekeeper.deepspeed.attach(engine, **{"patience": 8, **(options or {})})


def step(engine, gradient=0.125, loss=1.0):
    """Returns the weights' value before the step."""
    engine.backward(engine(gradient, loss))
    engine.step()
    [value] = set(engine.module.seen.tolist())
    return value
