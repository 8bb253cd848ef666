"""From a journal event to a backend: windows, routing, batches and cursors. It starts no process or thread."""
