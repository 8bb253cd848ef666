"""Reading training configs: YAML, JSON, TOML and mmcv's Python files."""
