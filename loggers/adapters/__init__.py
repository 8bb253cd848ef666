"""Callbacks for other people's training loops. Each module imports its framework, so import the one you use."""
