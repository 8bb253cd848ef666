"""What each tracker really holds, as {tag: [(step, value), ...]}. Duplicates are left in."""

from collections import defaultdict
from pathlib import Path

from tests.support.wandb_files import wandb_rows


def tensorboard_events(folder):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    files = sorted(Path(folder).rglob("*tfevents*"))
    return [event for file in files for event in LegacyEventFileLoader(str(file)).Load()]


def tensorboard_points(folder):
    points = defaultdict(list)
    for event in tensorboard_events(folder):
        for value in event.summary.value:
            if value.HasField("simple_value"):
                points[value.tag].append((event.step, value.simple_value))
    return dict(points)


def tensorboard_view(folder):
    """As TensorBoard's own reader shows one run, after its purges."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    reader = EventAccumulator(str(folder), {"scalars": 0, "tensors": 0}).Reload()
    return {
        tag: [(each.step, each.value) for each in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]
    }


def tensorboard_texts(folder, tag):
    values = (value for event in tensorboard_events(folder) for value in event.summary.value)
    return [
        value.tensor.string_val[0].decode().strip() for value in values if value.tag == f"{tag}/text_summary"
    ]


def mlflow_points(client, run_id):
    histories = {tag: client.get_metric_history(run_id, tag) for tag in client.get_run(run_id).data.metrics}
    return {
        tag: [
            (each.step, each.value) for each in sorted(history, key=lambda each: (each.step, each.timestamp))
        ]
        for tag, history in histories.items()
    }


def mlflow_runs(client, hookline_id=None):
    experiments = [each.experiment_id for each in client.search_experiments()]
    return client.search_runs(experiments, f"tags.`hookline.run` = '{hookline_id}'" if hookline_id else "")


def points_of_wandb_rows(rows):
    points = defaultdict(list)
    for row in rows:
        for tag, value in row.items():
            if not tag.startswith("_") and tag not in ("iteration", "epoch"):
                points[tag].append((row.get("iteration", row.get("_step")), value))
    return dict(points)


def wandb_points(folder):
    return points_of_wandb_rows(wandb_rows(folder))
