"""Texts, configs and rows at the size that people bring and at ten times it. Linear time gives a ratio near 10."""

import json
import sys
import time

from benchmarks.common import scratch
from loggers import Run, read_run
from loggers._util.jsonable import flatten


def addresses(count):
    listed = [f"http://node{n}:8080" for n in range(count)]
    return json.dumps({"owner": "me@example.org", "token": "cat", "nodes": listed}, separators=(",", ":"))


def prose(count):
    return "Predicted token: cat, stop_token='</s>', loss=0.25 after the first pass\n" * count


def config(count):
    return {f"section_{n}": {"lr": 0.1, "name": f"block {n}", "sizes": [1, 2, 3]} for n in range(count)}


def linked_config(count):
    sections = {f"section_{n}": {"lr": 0.1} for n in range(count)}
    for section in sections.values():
        section["all"] = sections
    return sections


def nested_row(count):
    return {f"layer_{n}": {"weight": {"norm": 1.0, "mean": 2}} for n in range(count)}


def log_text(run, text):
    run.log_text("text", text)
    return lambda record: record.media[0].text == text


def log_config(run, values):
    run.log_config(values)
    return lambda record: sum(key.endswith(".lr") for key in flatten(record.config)) == len(values)


def log_row(run, values):
    run.log(values)
    return lambda record: len(record.keys()) == 2 * len(values)


WORK = {
    "100 kB of JSON with URLs": (addresses, 4000, log_text),
    "100 kB of prose": (prose, 1400, log_text),
    "a config of 6,000 values": (config, 1000, log_config),
    "1,000 linked sections": (linked_config, 1000, log_config),
    "a nested row of 2,000": (nested_row, 1000, log_row),
}


def seconds_for(folder, given, log):
    with Run(folder, [], provenance=False) as run:
        started = time.process_time()
        has_arrived = log(run, given)
        seconds = time.process_time() - started
    if not has_arrived(read_run(run.path)):
        sys.exit(f"{run.path} does not hold what was logged")
    return seconds


def main():
    with scratch() as root:
        for title, (make, size, log) in WORK.items():
            usual, large = (min(seconds_for(root, make(n), log) for _ in range(3)) for n in (size, 10 * size))
            print(f"{title:<26}{usual * 1e3:7.1f} ms; ten times as much takes {large / usual:4.1f}x")


if __name__ == "__main__":
    main()
