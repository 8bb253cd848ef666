"""This process's place in a distributed job, read at use and never at import."""

from __future__ import annotations

import os
import sys


def group_info() -> tuple[int, int] | None:
    """(rank, world size) of torch's default process group, if there is one."""
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


def global_rank() -> int:
    """The rank in the process group or, before one exists, the rank that the launcher gave."""
    if (info := group_info()) is not None:
        return info[0]
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdigit() else 0
