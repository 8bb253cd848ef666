"""Creates the buckets named on the command line, and an empty store for the dashboard. Safe to repeat."""

import sys

import fsspec

from loggers.store import Store

s3 = fsspec.filesystem("s3")
for bucket in sys.argv[1:]:
    if not s3.exists(bucket):
        s3.mkdir(bucket)
print(f"{Store(create=True)} is ready")
