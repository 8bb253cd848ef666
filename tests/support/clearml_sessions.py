"""What ClearML's offline sessions hold."""

import json


def sessions(run_id=None):
    """The folders of the offline sessions, or of those that belong to one run."""
    from clearml.config import get_offline_dir

    found = [
        file.parent
        for file in sorted(get_offline_dir().glob("*/task.json"), key=lambda f: f.stat().st_mtime_ns)
    ]
    return [folder for folder in found if run_id in (None, parameters(folder).get("hookline/run"))]


def parameters(folder):
    sections = json.loads((folder / "task.json").read_text()).get("hyperparams") or {}
    return {
        f"{section}/{name}": entry["value"]
        for section, table in sections.items()
        for name, entry in table.items()
    }


def clearml_points(*folders):
    points = {}
    for file in (file for folder in folders for file in folder.glob("metrics.jsonl")):
        for event in (event for line in file.read_text().splitlines() for event in json.loads(line)):
            points.setdefault(event["metric"], []).append((event["iter"], event["value"]))
    return {tag: sorted(pairs) for tag, pairs in points.items()}
