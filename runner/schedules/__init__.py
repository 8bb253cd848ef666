"""LR and momentum schedules: pure curves, the hook that applies one, and previews."""
