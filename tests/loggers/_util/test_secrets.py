import pytest

from loggers._util.secrets import is_secret_name, redact, redact_text


@pytest.mark.parametrize(
    "name",
    [
        "password",
        "db_passwd",
        "HF_TOKEN",
        "apiKey",
        "WANDB_API_KEY",
        "aws_secret_access_key",
        "Authorization",
        "PGPASSWORD",
        "accesstoken",
        "api_keys",
    ],
)
def test_secret_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    ["max_tokens", "tokenizer", "pad_token", "eos_token_id", "img_key", "author", "forward_pass", "PWD"],
)
def test_ordinary_names(name):
    assert not is_secret_name(name)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://me:hunter2@db:5432/x", "postgresql://me:***@db:5432/x"),
        ("http://me:p@ss@host/a", "http://me:***@host/a"),
        ("s3://id:ab/cd+e@bucket", "s3://id:***@bucket"),
        ("https://h/a?token=abc&page=2", "https://h/a?token=***&page=2"),
        ("cfg = dict(api_key='abc', lr='0.1')", "cfg = dict(api_key='***', lr='0.1')"),
        ("train.py --hf-token abc --lr 3", "train.py --hf-token *** --lr 3"),
        ("db.password=hunter2 host=db", "db.password=*** host=db"),
        ("api_key: sk-1\nAuthorization: Bearer abc", "api_key: ***\nAuthorization: Bearer ***"),
        ("--token=abc HF_TOKEN=abc", "--token=*** HF_TOKEN=***"),
        ("loss_token: 0.25, img_key=img, auth=None", "loss_token: 0.25, img_key=img, auth=None"),
        ("http://host:5000/a@b", "http://host:5000/a@b"),
    ],
)
def test_text(text, expected):
    assert redact_text(text) == expected


def test_a_secret_from_the_environment_is_masked_under_any_name(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "0123456789abcdef")
    assert redact({"note": ["it is 0123456789abcdef"]}) == {"note": ["it is ***"]}


def test_nested_values_are_masked_and_switches_are_not():
    config = {"db": {"password": 1234, "port": 5}, "use_auth": True, "token": None}
    assert redact(config) == {"db": {"password": "***", "port": 5}, "use_auth": True, "token": None}


def test_the_argument_after_a_secret_flag_is_masked():
    assert redact(["--api-key", "abc", "--lr", "3"]) == ["--api-key", "***", "--lr", "3"]


def test_a_models_own_words_stay_and_real_secrets_are_named():
    ordinary = {
        "n_token": 512,
        "max_token": 4096000,
        "blank_token": 0,
        "stop_token": "</s>",
        "sentinel_token": "<extra_id_0>",
        "yes_token": "yes",
        "num_pass": 3,
        "secret_loss_weight": 1.5,
        "secret_size": 100,
        "api_key_env": "OPENAI_API_KEY",
        "argv": ["--n-token", "512", "--use-auth", "--lr", "3"],
    }
    real = {"hub": {"token": "abc", "acme_token": "x9Kq27Lm"}, "uri": "pg://me:pw@db", "smtp_pass": "word"}
    masked = []
    assert redact(ordinary | real, masked) == ordinary | {
        "hub": {"token": "***", "acme_token": "***"},
        "uri": "pg://me:***@db",
        "smtp_pass": "***",
    }
    assert masked == ["hub.token", "hub.acme_token", "uri", "smtp_pass"]


@pytest.mark.parametrize(
    "text",
    [
        "Predicted token: cat",
        '{"token": "cat", "logprob": -0.1}',
        "Backward pass: done. The secret: be kind",
        "hookline sync /sweep/stop_token=eos/runs/20240101-120000-0a1b2c3d",
        "/sweep/num_pass=3,answer_token=yes,secret=0.5/runs/20240101-120000-0a1b2c3d",
        '["http://node1:8080","http://node2:8080","me@example.org"]',
    ],
)
def test_ordinary_text_is_unchanged(text):
    assert redact_text(text) == text


@pytest.mark.parametrize(
    "text",
    [
        "token: a1b2c3d4",
        "password: a1b2c3d4/x",
        '{"api_key": "a1b2c3d4"}',
        r'"{\"api_key\": \"a1b2c3d4\"}"',
        """cmd="login(token='a1b2c3d4')" """,
        '{"Authorization": "Bearer a1b2c3d4"}',
        'train.py --password "a1b2c3d4"',
    ],
)
def test_a_secret_in_text_is_masked(text):
    assert redact_text(text).count("***") == 1
    assert "a1b2" not in redact_text(text)
