"""From a runner's steps to a `Run` and its logger hooks."""
