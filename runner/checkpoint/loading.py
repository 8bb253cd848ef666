"""Reading checkpoints, from a path, a URL or the snapshot store."""

from __future__ import annotations

import hashlib
import io
import logging
import pickle
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from loggers._util.secrets import redact_text
from loggers.errors import ArgumentError
from runner.arguments import argument_names, check
from runner.checkpoint.files import METADATA, SKELETON, CheckpointError, PathLike, is_archive_intact
from runner.checkpoint.files import UnsafeCheckpointError as UnsafeCheckpointError
from runner.models import unwrap
from runner.sharding import laid_out_like

DDP_PREFIX = ((r"^module\.", ""),)


class MissingCheckpointError(CheckpointError, FileNotFoundError):
    pass


def read_file(
    source: Path | io.BytesIO, name: str, map_location: Any, weights_only: bool, mmap: bool = False
) -> Any:
    try:
        return torch.load(source, map_location=map_location, weights_only=weights_only, mmap=mmap)
    except Exception as error:  # Damaged pickles raise nearly anything.
        if refused := re.search(
            r"Unsupported (?:global: GLOBAL|class) (\S+)|but got <class '(\S+)'>", str(error)
        ):
            raise UnsafeCheckpointError.about(name, refused[1] or refused[2]) from error
        # For a file that is no pickle at all, torch's message advises weights_only=False.
        detail = "" if isinstance(error, pickle.UnpicklingError) else f" ({str(error).partition('.')[0]})"
        raise CheckpointError(f"Cannot read {name}: it is damaged or is not a checkpoint{detail}.") from error


def _read_path(path: Path, name: str, map_location: Any, weights_only: bool, model: nn.Module | None) -> Any:
    if not path.is_dir():
        return read_file(path, name, map_location, weights_only)
    if not (path / METADATA).exists():
        raise MissingCheckpointError(
            f"There is no checkpoint at {name}: it is a folder, and lacks the {METADATA} of a sharded checkpoint."
        )
    from runner.checkpoint.sharded_reading import read_sharded

    has_skeleton = (path / SKELETON).exists()
    skeleton = read_file(path / SKELETON, name, map_location, weights_only) if has_skeleton else None
    return read_sharded(path, name, skeleton, weights_only, model)


def is_intact(path: Path) -> bool:
    """Whether the archive's checksums hold. Files from before torch 1.6 have none, and pass."""
    if path.is_dir():
        from runner.checkpoint.sharded_reading import are_shards_intact

        return is_intact(path / SKELETON) and are_shards_intact(path)
    try:
        with path.open("rb") as file:
            return file.read(2) != b"PK" or is_archive_intact(path)
    except OSError:
        return False


class CheckpointLoader:
    """Loaders by the start of the name. Each takes `(filename, map_location)`, and `weights_only` if it likes."""

    _schemes: ClassVar[dict[str, Callable[..., Any]]] = {}

    @classmethod
    def register_scheme(
        cls, prefixes: str | Sequence[str], loader: Callable[..., Any] | None = None, force: bool = False
    ) -> Any:
        def add(function: Callable[..., Any]) -> Callable[..., Any]:
            for prefix in [prefixes] if isinstance(prefixes, str) else prefixes:
                check(
                    force or prefix not in cls._schemes,
                    f"{prefix!r} has a loader. Pass force=True to replace it.",
                )
                cls._schemes[prefix] = function
            return function

        return add if loader is None else add(loader)

    @classmethod
    def load_checkpoint(
        cls,
        filename: PathLike,
        map_location: Any = None,
        logger: logging.Logger | None = None,
        *,
        weights_only: bool = True,
        model: nn.Module | None = None,
    ) -> dict[str, Any]:
        """Given a sharded `model`, each rank reads only its own part of a sharded checkpoint."""
        name = str(filename)
        loader = cls._schemes[max(filter(name.startswith, cls._schemes), key=len)]
        if logger is not None:
            logger.info("Loading %s", redact_text(name))
        options = {"weights_only": weights_only, "sharded_like": model}
        options = {key: options[key] for key in options.keys() & argument_names(loader)}
        checkpoint = loader(name, map_location, **options)
        if not isinstance(checkpoint, dict):
            raise CheckpointError(
                f"{name} holds a {type(checkpoint).__name__}, not a checkpoint or a state dict."
            )
        return checkpoint


def _load_local(filename: str, map_location: Any, weights_only: bool, sharded_like: nn.Module | None) -> Any:
    if "://" in filename:
        raise ArgumentError(f"No loader knows {filename}. Add one with CheckpointLoader.register_scheme.")
    path = Path(filename).expanduser()
    if not path.exists():
        raise MissingCheckpointError(f"There is no checkpoint file at {path}.")
    return _read_path(path, filename, map_location, weights_only, sharded_like)


def _load_from_store(
    filename: str, map_location: Any, weights_only: bool, sharded_like: nn.Module | None
) -> Any:
    from loggers.store import fetch_reference

    return _read_path(fetch_reference(filename), filename, map_location, weights_only, sharded_like)


def _load_from_http(filename: str, map_location: Any, weights_only: bool) -> Any:
    # torch.hub's own cache goes by the last part of the URL, which would mix up two `latest.pth`.
    path = Path(
        torch.hub.get_dir(), "checkpoints", hashlib.sha256(filename.encode()).hexdigest()[:32] + ".pth"
    )
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(filename, str(path), progress=False)
    try:
        return read_file(path, filename, map_location, weights_only)
    except CheckpointError:
        path.unlink(missing_ok=True)
        raise


def _load_from_s3(filename: str, map_location: Any, weights_only: bool) -> Any:
    import fsspec

    with fsspec.open(filename, "rb") as file:
        return read_file(io.BytesIO(file.read()), filename, map_location, weights_only)


CheckpointLoader.register_scheme("", _load_local)
CheckpointLoader.register_scheme("store://", _load_from_store)
CheckpointLoader.register_scheme(("http://", "https://"), _load_from_http)
CheckpointLoader.register_scheme("s3://", _load_from_s3)

_load_checkpoint = CheckpointLoader.load_checkpoint


def _load_checkpoint_with_prefix(prefix: str, filename: PathLike, map_location: Any = None) -> dict[str, Any]:
    """The weights of the submodule `prefix`, under its own names."""
    checkpoint = _load_checkpoint(filename, map_location)
    start = prefix.removesuffix(".") + "."
    weights = checkpoint.get("state_dict", checkpoint)
    found = {name.removeprefix(start): value for name, value in weights.items() if name.startswith(start)}
    check(found, f"No weight in {filename} starts with {start!r}.")
    return found


def rename_keys(weights: Mapping[str, Any], revise_keys: Sequence[tuple[str, str]]) -> OrderedDict[str, Any]:
    def rename(name: str) -> str:
        for pattern, replacement in revise_keys:
            name = re.sub(pattern, replacement, name)
        return name

    renamed = OrderedDict((rename(name), value) for name, value in weights.items())
    versions = getattr(weights, "_metadata", {})
    vars(renamed)["_metadata"] = {rename(f"{name}.").removesuffix("."): one for name, one in versions.items()}
    return renamed


def describe_misfit(module: nn.Module, weights: Mapping[str, Any]) -> dict[str, str]:
    """The weights whose shape differs from the module's, each with a description."""
    own = module.state_dict()
    return {
        name: f"{name} is {tuple(value.shape)} in the checkpoint and {tuple(own[name].shape)} in the model"
        for name, value in weights.items()
        if isinstance(value, torch.Tensor)
        and isinstance(own.get(name), torch.Tensor)
        and not nn.parameter.is_lazy(own[name])
        and value.shape != own[name].shape
    }


def load_state_dict(
    module: nn.Module,
    state_dict: Mapping[str, Any],
    strict: bool = False,
    logger: logging.Logger | None = None,
) -> None:
    """Load what fits. What does not is an error if `strict`, and otherwise a warning."""
    module = unwrap(module)
    misfits = describe_misfit(module, state_dict)
    fitting = rename_keys(state_dict, ())
    for name in misfits:
        del fitting[name]
    for name, own in module.state_dict().items():
        if isinstance(fitting.get(name), torch.Tensor) and isinstance(own, torch.Tensor):
            fitting[name] = laid_out_like(fitting[name], own)
    result = module.load_state_dict(fitting, strict=False)
    missing = [
        name for name in result.missing_keys if name not in misfits and "num_batches_tracked" not in name
    ]
    problems = list(misfits.values())
    for label, names in (
        ("missing from the checkpoint", missing),
        ("not in the model", result.unexpected_keys),
    ):
        if names:
            problems.append(f"{label}: {', '.join(names)}")
    if problems:
        message = "The checkpoint does not match the model: " + "; ".join(problems)
        if strict:
            raise CheckpointError(message)
        (logger or logging.getLogger("runner")).warning("%s", message)


def load_checkpoint(
    model: nn.Module,
    filename: PathLike,
    map_location: Any = None,
    strict: bool = False,
    logger: logging.Logger | None = None,
    revise_keys: Sequence[tuple[str, str]] = DDP_PREFIX,
    *,
    weights_only: bool = True,
) -> dict[str, Any]:
    """Load a checkpoint's weights, or a bare state dict, into `model`. Returns all that the file holds."""
    checkpoint = _load_checkpoint(filename, map_location, logger, weights_only=weights_only, model=model)
    weights = checkpoint.get("state_dict", checkpoint)
    own = unwrap(model).state_dict().keys()
    if revise_keys is DDP_PREFIX and own <= weights.keys():
        revise_keys = ()  # The model may have a submodule that really is called `module`.
    if (
        "averaged" in checkpoint
    ):  # The raw weights beside the averages are of use only to a model with EMA buffers.
        spare = set(checkpoint["averaged"].values()) - own
        weights = rename_keys(weights, ())
        for name in spare:
            weights.pop(name, None)
    load_state_dict(model, rename_keys(weights, revise_keys), strict, logger)
    return checkpoint
