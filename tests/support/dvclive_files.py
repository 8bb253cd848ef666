"""What a DVCLive folder holds."""

from pathlib import Path


def dvclive_points(folder):
    metrics = Path(folder, "plots", "metrics")
    return {
        str(file.relative_to(metrics).with_suffix("")): [
            (int(step), float(value)) for step, value in map(str.split, file.read_text().splitlines()[1:])
        ]
        for file in metrics.rglob("*.tsv")
    }
