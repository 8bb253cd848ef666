"""The main job on real data: three schedules, five backends."""
