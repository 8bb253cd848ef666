"""Images and histograms in the form that the journal keeps."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loggers.errors import require


def _to_array(value: Any) -> NDArray[Any]:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() else value  # numpy has no bfloat16
    return np.asarray(value)


def write_png(image: Any, path: Path) -> tuple[int, int]:
    """Takes a path, a PIL image, or an HW, HWC or CHW array: integers in 0..255 or floats in 0..1."""
    require("PIL", "logging an image", "pillow")
    from PIL import Image

    if isinstance(image, str | os.PathLike):
        with Image.open(image) as opened:
            image = opened.copy()
    if not isinstance(image, Image.Image):
        image = Image.fromarray(_to_pixels(_to_array(image)))
    if image.mode not in ("L", "RGB", "RGBA"):
        image = image.convert("RGBA")
    image.save(path, format="PNG", compress_level=1)
    return image.width, image.height


def _to_pixels(array: NDArray[Any]) -> NDArray[np.uint8]:
    channels = (1, 3, 4)
    if array.ndim == 3 and array.shape[2] not in channels and array.shape[0] in channels:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[:, :, 0]
    if array.size == 0 or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in channels)):
        raise ValueError(f"shape {array.shape} is not HW, HWC or CHW with 1, 3 or 4 channels")
    if array.dtype.kind in "fb":
        array = np.nan_to_num(array.astype(np.float32)).clip(0, 1) * 255 + 0.5
    return np.ascontiguousarray(array.clip(0, 255), dtype=np.uint8)


def histogram_fields(values: Any, bins: int) -> dict[str, Any]:
    """Of the finite values."""
    data = _to_array(values).astype(np.float64).ravel()
    data = data[np.isfinite(data)]
    if data.size == 0:
        raise ValueError("it has no finite values")
    counts, edges = np.histogram(data, bins=bins)
    return {
        "edges": edges.tolist(),
        "counts": counts.tolist(),
        "sum": float(data.sum()),
        "sum_squares": float(data @ data),
    }
