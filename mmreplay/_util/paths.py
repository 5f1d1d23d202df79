"""Paths that users give."""

import os
import re

AnyPath = str | os.PathLike[str]

_URL = re.compile(r"([A-Za-z][\w+.-]+:)/")  # with one slash, since `pathlib` drops the second


def local_text(path: AnyPath, expected: str = "a file or a folder on this machine") -> str:
    """The path as it was given. A URL is refused, or it would become a local folder with a name such as "s3:"."""
    text = os.fspath(path)
    url = _URL.match(text)
    if not text or "://" in text or (url and not os.path.isdir(url[1])):
        hint = ". Only `snapshot`, `restore` and `state_dict` take a URL, as a str" if text else ""
        raise ValueError(f"got the path {text!r}, expected {expected}{hint}")
    return text


def absolute(path: AnyPath) -> str:
    return os.path.realpath(os.path.expanduser(local_text(path)))
