"""Journal, courier, backends and logger hooks."""
