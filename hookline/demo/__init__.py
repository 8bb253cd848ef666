"""A small study on real data: schedules, seeds and forked cooldowns, in five backends."""
