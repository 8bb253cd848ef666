import gc

import pytest
from fsspec.spec import AbstractBufferedFile

from loggers.store import files


def test_a_failed_upload_is_not_published_by_a_bucket_that_commits_on_close(monkeypatch):
    published = []

    class CommitsOnClose(AbstractBufferedFile):  # as adlfs's does
        def _upload_chunk(self, final=False):
            published.extend([self.path] * final)

    def failing():
        yield b"part"
        raise OSError("the disk failed")

    monkeypatch.setattr(files, "_PART_BYTES", 1)
    bucket = files.BucketFiles("memory://bucket")
    monkeypatch.setattr(
        bucket._fs, "open", lambda path, mode, **rest: CommitsOnClose(bucket._fs, path, mode, **rest)
    )
    with pytest.raises(OSError, match="the disk failed"):
        bucket.stream("cut", failing(), 8)
    gc.collect()
    bucket.stream("whole", [b"part", b"rest"], 8)
    assert published == ["/bucket/whole"]
