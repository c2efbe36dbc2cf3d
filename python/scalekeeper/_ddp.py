"""The methods of GradScaler that only DDP needs."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.distributed.algorithms import Joinable, JoinHook

from ._base import ScalerBase
from ._exchange import device_for
from ._join import CatchUp
from ._native import Watched

CommHook = Callable[[Any, GradBucket], torch.futures.Future[torch.Tensor]]


class DDPMethods(ScalerBase, Joinable):
    def watch_reduction(self, hook: CommHook) -> CommHook:
        """Wraps a DDP communication hook, so that an overflow in it is reported as such."""

        def watched(state: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
            if self._enabled:
                largest = torch.linalg.vector_norm(bucket.buffer(), torch.inf)
                self._engine.watch(largest, Watched.before_reduction)
            return hook(state, bucket)

        return watched

    def join_hook(self, **kwargs: Any) -> JoinHook:
        return CatchUp(self, self, JoinHook())

    @property
    def join_device(self) -> torch.device:
        return device_for(self.join_process_group, self._loss_device)

    @property
    def join_process_group(self) -> Any:
        return next(iter(self._topology.groups_of_copies()), dist.group.WORLD)
