"""Writing, finding and reading checkpoints, and resuming from one."""
