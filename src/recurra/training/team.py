"""The processes that train one run together under `torchrun`. Alone, every call here is trivial."""

import atexit
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed, nn

from recurra.errors import InputError, RunError

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Team:
    """All members must make the same calls in the same order. Only the leader touches the run folder."""

    rank: int = 0
    size: int = 1

    @classmethod
    def join(cls) -> "Team":
        """The team that `torchrun`, or the caller's own `init_process_group`, has set up."""
        if not (distributed.is_available() and distributed.is_initialized()):
            if "RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
                return cls()
            # Imported later, as DDP does, it would keep the group in its default arguments. The group's
            # threads would then outlive `_leave`, and could abort the process as Python shuts down.
            import_module("torch.distributed.nn.functional")
            nccl = torch.cuda.is_available() and distributed.is_nccl_available()
            distributed.init_process_group("cpu:gloo,cuda:nccl" if nccl else "gloo")
            atexit.register(_leave)
        return cls(distributed.get_rank(), distributed.get_world_size())

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def part(self) -> slice:
        """This process's rows of a batch."""
        return slice(self.rank, None, self.size)

    def lead(self, work: Callable[[], T]) -> T:
        """The leader does the work. All get its result, or its refusal."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None, None]
        if self.leads:
            try:
                outcome[0] = work()
            except (InputError, RunError, OSError) as error:
                outcome[1] = error
        distributed.broadcast_object_list(outcome)
        if outcome[1] is not None:
            raise outcome[1]
        return outcome[0]

    @contextmanager
    def one_voice(self) -> Iterator[None]:
        """For work that all do alike: only the leader logs its notes and warnings."""
        log = logging.getLogger("recurra")
        level = log.level
        log.setLevel(level if self.leads else logging.ERROR)
        try:
            yield
        finally:
            log.setLevel(level)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def spread(self, work: Callable[[T], U], items: Sequence[T]) -> list[U]:
        """`[work(item) for item in items]`, with each item done by just one process. Return CPU tensors."""
        parts = self.gather([work(item) for item in items[self.part]])
        return [parts[index % self.size][index // self.size] for index in range(len(items))]

    def mean(self, values: Tensor) -> Tensor:
        if self.size == 1:
            return values
        total = values.clone()
        distributed.all_reduce(total)
        return total / self.size

    def anyone(self, wish: bool) -> bool:
        return wish if self.size == 1 else bool(self.mean(torch.tensor(float(wish))))

    @torch.no_grad()
    def copy_leader(self, *modules: nn.Module) -> None:
        """Give every process the leader's parameters and buffers."""
        for module in modules if self.size > 1 else ():
            for tensor in (*module.parameters(), *module.buffers()):
                dense = tensor.contiguous()
                distributed.broadcast(dense, 0)
                tensor.copy_(dense)

    def parallel(self, objective: nn.Module, device: torch.device) -> nn.Module:
        """The objective, with its gradients averaged over the team."""
        if self.size == 1:
            return objective
        if device.type == "cuda":
            nn.SyncBatchNorm.convert_sync_batchnorm(objective)
        # Looking for unused weights also keeps DDP from regrouping gradients after its first step,
        # which would change the order of their sums at each resume.
        return nn.parallel.DistributedDataParallel(objective, find_unused_parameters=True)


ALONE = Team()


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
