"""Delivery from the journal to each destination, in a process of its own."""
