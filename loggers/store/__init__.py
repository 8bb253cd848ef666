"""The snapshot store: runs and their checkpoints in a folder or a bucket. docs/store.md has the layout."""

from loggers.store.history import StoredRun
from loggers.store.layout import Snapshot
from loggers.store.references import fetch_reference, is_reference
from loggers.store.store import Store, is_store

__all__ = ["Snapshot", "Store", "StoredRun", "fetch_reference", "is_reference", "is_store"]
