"""SHA-256 of a file or a folder, in constant memory."""

from __future__ import annotations

import hashlib
from pathlib import Path


def files_below(path: Path) -> list[Path]:
    """The file itself, or a folder's files in a fixed order."""
    return sorted(each for each in path.rglob("*") if each.is_file()) if path.is_dir() else [path]


def size_of(path: Path) -> int:
    return sum(file.stat().st_size for file in files_below(path))


def digest_path(path: Path) -> str:
    """For a folder, the digest of a `<digest>  <relative name>` line per file."""
    if not path.is_dir():
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    lines = (f"{digest_path(each)}  {each.relative_to(path).as_posix()}\n" for each in files_below(path))
    return hashlib.sha256("".join(lines).encode(errors="surrogateescape")).hexdigest()
