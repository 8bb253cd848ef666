"""Helpers for jobs of many processes. In a single process each is a no-op."""

from __future__ import annotations

import functools
import os
import subprocess
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist

from loggers._util.ranks import group_info
from runner.arguments import check, one_of
from runner.models import device_of
from runner.sharding import is_dtensor

P = ParamSpec("P")
T = TypeVar("T")

# The variables that hold the rank, the world size and the rank on this node.
_LAUNCHERS = {
    "pytorch": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "mpi": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "slurm": ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"),
}


def init_dist(launcher: str, backend: str = "nccl", **kwargs: Any) -> None:
    """Join the job that `launcher` started, and take this process's GPU if there is one."""
    launcher = one_of("launcher", launcher, _LAUNCHERS)
    rank, world_size, local_rank = _LAUNCHERS[launcher]
    for name in (rank, world_size):
        check(name in os.environ, f"{name} is not set. Start the script with torchrun, mpirun or srun.")
    check(dist.is_backend_available(backend), f"This torch has no {backend!r}. On CPUs pass backend='gloo'.")
    os.environ["RANK"], os.environ["WORLD_SIZE"] = os.environ[rank], os.environ[world_size]
    os.environ["LOCAL_RANK"] = os.environ.get(local_rank, os.environ[rank])
    if (port := kwargs.pop("port", None)) is not None:
        os.environ["MASTER_PORT"] = str(port)
    os.environ.setdefault("MASTER_PORT", "29500")
    if launcher == "slurm" and "MASTER_ADDR" not in os.environ:
        command = ["scontrol", "show", "hostnames", os.environ["SLURM_NODELIST"]]
        os.environ["MASTER_ADDR"] = subprocess.check_output(command, text=True).split()[0]
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    dist.init_process_group(backend=backend, **kwargs)


def get_dist_info() -> tuple[int, int]:
    """(rank, world size)."""
    return group_info() or (0, 1)


def follow_device(model: torch.nn.Module) -> None:
    """Make the model's GPU the current one, if a job with its own `init_process_group` has not.

    NCCL sends objects through the current GPU, and hangs if that is the first one on every rank.
    """
    if get_dist_info()[1] > 1 and (device := device_of(model)).type == "cuda":
        torch.cuda.set_device(device)


def master_only(function: Callable[P, T]) -> Callable[P, T | None]:
    @functools.wraps(function)
    def on_rank_zero(*args: P.args, **kwargs: P.kwargs) -> T | None:
        return function(*args, **kwargs) if get_dist_info()[0] == 0 else None

    return on_rank_zero


def gather_objects(value: T) -> list[T]:
    """Every rank's `value`, on every rank."""
    values = [value] * get_dist_info()[1]
    if len(values) > 1:
        dist.all_gather_object(values, value)
    return values


def broadcast_object(value: T) -> T:
    """Rank 0's `value`."""
    box = [value]
    if get_dist_info()[1] > 1:
        dist.broadcast_object_list(box, src=0)
    return box[0]


def _buckets(tensors: Iterable[torch.Tensor], limit_bytes: float) -> Iterator[list[torch.Tensor]]:
    by_kind: dict[object, list[torch.Tensor]] = {}
    for tensor in tensors:
        by_kind.setdefault((tensor.device, tensor.dtype), []).append(tensor)
    for similar in by_kind.values():
        bucket: list[torch.Tensor] = []
        size = 0
        for tensor in similar:
            if bucket and size + tensor.nbytes > limit_bytes:
                yield bucket
                bucket, size = [], 0
            bucket.append(tensor)
            size += tensor.nbytes
        yield bucket


@torch.no_grad()
def allreduce_params(params: Iterable[torch.Tensor], coalesce: bool = True, bucket_size_mb: int = -1) -> None:
    """Replace each tensor by its mean over the ranks. DTensors keep themselves in step, and are left out."""
    world_size = get_dist_info()[1]
    if world_size == 1:
        return
    limit = bucket_size_mb * 2**20 if bucket_size_mb > 0 else float("inf")
    for bucket in _buckets((one for one in params if not is_dtensor(one)), limit if coalesce else 0):
        # Summed in double precision, so that a tensor that is equal on all ranks comes back unchanged.
        flat = torch.cat([tensor.reshape(-1) for tensor in bucket])
        flat = flat.to(torch.promote_types(flat.dtype, torch.float64))
        dist.all_reduce(flat)
        means = flat.div_(world_size).split([tensor.numel() for tensor in bucket])
        for tensor, mean in zip(bucket, means, strict=True):
            tensor.copy_(mean.view(tensor.shape))


def allreduce_grads(params: Iterable[torch.Tensor], coalesce: bool = True, bucket_size_mb: int = -1) -> None:
    grads = [param.grad for param in params if param.requires_grad and param.grad is not None]
    allreduce_params(grads, coalesce, bucket_size_mb)
