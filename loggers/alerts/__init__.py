"""Notices that training has gone wrong, by reading the run's journal off the training thread."""
