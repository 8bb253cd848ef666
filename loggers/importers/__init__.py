"""Turns other tools' logs into runs."""

from loggers.importers.batch import Imported, import_logs

__all__ = ["Imported", "import_logs"]
