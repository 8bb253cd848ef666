"""For tests: a backend that keeps events in memory, and the suite that every backend should pass."""

from loggers.testing.conformance import BackendConformance
from loggers.testing.memory import MemoryBackend, Points

__all__ = ["BackendConformance", "MemoryBackend", "Points"]
