"""mmcv's logger hooks, as thin layers over a run."""
