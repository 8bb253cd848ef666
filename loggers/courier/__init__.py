"""The process that delivers, its threads, its supervisor, and `hookline sync`."""
