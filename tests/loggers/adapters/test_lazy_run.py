from loggers.adapters.lazy_run import tagged


def test_a_prefix_decides_the_mode():
    metrics = {"loss": 1, "val_loss": 2, "eval/acc": 3, "test_acc": 4, "value": 5}
    assert tagged(metrics, "train") == {
        "train/loss": 1,
        "val/loss": 2,
        "val/acc": 3,
        "test/acc": 4,
        "train/value": 5,
    }


def test_two_names_never_share_a_tag():
    assert tagged({"train_loss": 1, "loss": 2}, "train") == {"train/train_loss": 1, "train/loss": 2}
