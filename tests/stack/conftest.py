import os
import tempfile
import uuid
from pathlib import Path

import pytest

from tests.support.native_stack import NativeStack


@pytest.fixture(scope="session")
def stack():
    # Not under pytest's own folder, which the user that PostgreSQL runs as cannot enter.
    with tempfile.TemporaryDirectory(prefix="hookline-stack-") as folder:
        native = NativeStack(Path(folder))
        try:
            yield native
        finally:
            native.down()


@pytest.fixture
def s3_store(stack, monkeypatch):
    """The URL of a store that does not exist yet, with the stack's S3 server and keys in the environment."""
    if "seaweedfs" not in stack.processes:
        stack.up("buckets")
    for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_"))]:
        monkeypatch.delenv(name)
    for name, value in stack.settings("dashboard").items():
        monkeypatch.setenv(name, value)
    return f"s3://hookline/test-{uuid.uuid4().hex}"
