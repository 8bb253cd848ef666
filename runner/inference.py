"""Running a model over a data loader, as the evaluation hooks do by default."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import chain, zip_longest
from typing import Any

import torch
from torch import nn

from runner.dist import gather_objects
from runner.models import forward_batch


def single_gpu_test(model: nn.Module, data_loader: Iterable[Any]) -> list[Any]:
    """The model's result for each sample."""
    model.eval()
    results: list[Any] = []
    with torch.no_grad():
        for batch in data_loader:
            output = forward_batch(model, batch)
            output = output.cpu() if isinstance(output, torch.Tensor) else output
            is_per_sample = isinstance(output, Iterable) and not isinstance(output, Mapping)
            is_scalar = getattr(output, "ndim", None) == 0
            results.extend(output if is_per_sample and not is_scalar else [output])
    return results


def multi_gpu_test(
    model: nn.Module, data_loader: Any, tmpdir: object = None, gpu_collect: bool = False
) -> list[Any]:
    """All ranks' results in the dataset's order, less the samples that a DistributedSampler repeats."""
    # A row of a batch is a view, and pickling it would send the whole batch along.
    own = [
        one.clone() if isinstance(one, torch.Tensor) else one for one in single_gpu_test(model, data_loader)
    ]
    gap = object()
    woven = chain.from_iterable(zip_longest(*gather_objects(own), fillvalue=gap))
    return [result for result in woven if result is not gap][: len(data_loader.dataset)]
