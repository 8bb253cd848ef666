"""Keeps passwords, keys and tokens out of journals, trackers and messages."""

from __future__ import annotations

import itertools
import os
import re
from typing import Any

MASK = "***"

_WORDS = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
# Matched at a word's end, since names are also written in one piece: `PGPASSWORD`.
_SECRET_WORD = re.compile(
    r"(pass(word|wd|phrase)|secret|credential|(api|access|secret)key)s?$|(access|api|auth)token$"
)
_SECRET_LAST_WORDS = {"token", "auth", "authorization", "cookie", "pwd", "pass"}
_KINDS_OF_KEY = {"api", "access", "private", "account", "wandb", "license", "encryption", "ssh", "signing"}
_HARMLESS_BEFORE = {
    "token": {
        "bos",
        "eos",
        "pad",
        "unk",
        "sep",
        "cls",
        "mask",
        "start",
        "end",
        "per",
        "image",
        "next",
        "class",
    },
    "pass": {
        "forward",
        "backward",
        "low",
        "high",
        "band",
        "single",
        "first",
        "second",
        "two",
        "multi",
        "per",
    },
}
_URI_PASSWORD = re.compile(r"(://[^/\s:@]*:)[^\s/]+(?=@)|(://[^/\s:@]*:)(?!\d+/)[^\s@]+(?=@)")
_URI_TOKEN = re.compile(r"(https?://)[^/\s:@]{16,}(?=@)")
_URI_QUERY = re.compile(r"([?&]([\w.-]{1,64})=)[^&\s'\"]+")
_ASSIGNMENT = re.compile(r"""\b(([A-Za-z_][\w-]{0,63})['"]?\s{0,8}[=:]\s{0,8})('[^'\n]*'|"[^"\n]*")""")
_FLAG = re.compile(r"(--([\w-]{1,64}) )[^\s'\"-][^\s'\"]*")
_UNQUOTED = re.compile(
    r"(?<![\w-])(([\w-]{0,40}?(?:pass|pwd|secret|token|key|auth|credential|cookie)[\w-]{0,40})"
    r"(?:=|: )(?:Bearer |Basic )?)"
    r"(?![-+.\deE]+(?![^\s,;)}])|None\b|True\b|False\b)[^\s'\"*,;&(\[{][^\s'\",;&)}]*",
    re.IGNORECASE,
)
_SHORTEST_KNOWN_SECRET = 8


def is_secret_name(name: str) -> bool:
    """`db_password`, `HF_TOKEN` and `apiKey` are; `max_tokens`, `pad_token` and `img_key` are not."""
    words = [word.lower() for word in _WORDS.findall(name)]
    if not words or name in ("PWD", "OLDPWD"):
        return False
    if any(map(_SECRET_WORD.search, words)):
        return True
    if any(kind in _KINDS_OF_KEY and key in ("key", "keys") for kind, key in itertools.pairwise(words)):
        return True
    before = words[-2] if len(words) > 1 else ""
    return words[-1] in _SECRET_LAST_WORDS and before not in _HARMLESS_BEFORE.get(words[-1], ())


def redact(value: Any) -> Any:
    """A copy of plain data without its secrets."""
    if isinstance(value, dict):
        return {
            key: MASK if _can_be_secret(item) and is_secret_name(str(key)) else redact(item)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [
            MASK if _is_secret_flag(before) else redact(item)
            for before, item in itertools.pairwise([None, *value])
        ]
    return redact_text(value) if isinstance(value, str) else value


def redact_text(text: str) -> str:
    """Masks credentials in URIs, values given to secret-looking names, and the environment's own secrets."""
    if len(text) >= _SHORTEST_KNOWN_SECRET:
        for secret in _environment_secrets():
            text = text.replace(secret, MASK)
    if "://" in text:
        text = _URI_PASSWORD.sub(lambda match: (match[1] or match[2]) + MASK, text)
        text = _URI_TOKEN.sub(rf"\1{MASK}", text)
        text = _URI_QUERY.sub(_mask_query, text)
    for pattern in (_FLAG, _UNQUOTED):
        text = pattern.sub(lambda m: m[1] + MASK if is_secret_name(m[2]) else m[0], text)
    return _ASSIGNMENT.sub(lambda m: f"{m[1]}'{MASK}'" if is_secret_name(m[2]) else m[0], text)


def _mask_query(match: re.Match[str]) -> str:
    name = match[2].lower()
    is_secret = is_secret_name(match[2]) or name in ("key", "sig") or name.endswith("signature")
    return match[1] + MASK if is_secret else match[0]


def _is_secret_flag(item: object) -> bool:
    """As in `sys.argv`, where the secret is the next item."""
    return isinstance(item, str) and re.fullmatch(r"--[\w-]+", item) is not None and is_secret_name(item)


def _can_be_secret(value: object) -> bool:
    return value is not None and not isinstance(value, bool)


_secret_names: dict[str, bool] = {}


def _environment_secrets() -> list[str]:
    names = list(os.environ)
    for name in names:
        if name not in _secret_names:
            _secret_names[name] = is_secret_name(name)
    values = (os.environ.get(name, "") for name in names if _secret_names[name])
    # A variable that names a credentials file holds a path, not a secret.
    return [value for value in values if len(value) >= _SHORTEST_KNOWN_SECRET and not value.startswith("/")]
