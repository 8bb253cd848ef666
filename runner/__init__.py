"""A small training loop with mmcv's hooks and schedules."""
