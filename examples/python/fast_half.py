"""fp16 matrix products at a usable speed on a CPU, whose own can be 100 times slower than fp32."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.convolution, aten.convolution_backward)


class FastHalf(TorchDispatchMode):
    """fp16 in, fp32 sums, fp16 out, as on a GPU."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.overloadpacket not in PRODUCTS or not args[0].is_cpu or args[0].dtype != torch.half:
            return op(*args, **kwargs)
        result = op(*[each.float() if torch.is_tensor(each) else each for each in args], **kwargs)
        if torch.is_tensor(result):
            return result.half()
        return tuple(each if each is None else each.half() for each in result)
