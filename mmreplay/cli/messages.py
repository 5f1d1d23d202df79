"""Rewording the library's errors and warnings, so that they name the command's flags and not Python's keywords."""

import re

_PHRASES = {
    "overwrite=True": "--force",
    "format=None": "no --format",
    "export buf.subset(lambda table: ~table['expired'])": "add --where expired=false",
}
_KEYWORDS_WITH_FLAGS = (
    "rename|exclude|episode_length|checkpoints|fill_missing|trust|format|fields|reward|capacity|split|ends|history|"
    "join|episodes|episode_column|alignment|axes|fps|last_step"
)
# A keyword starts a word. The same letters in a path such as runs/split=train, or in a quoted name, are the user's.
_WORD_START = r"(?<![^\s(])"
_PHRASE = re.compile(_WORD_START + f"({'|'.join(map(re.escape, _PHRASES))})")
_KEYWORD = re.compile(
    _WORD_START
    + rf"(?P<keyword>{_KEYWORDS_WITH_FLAGS})="
    + r"(?:\[(?P<only_name>'[^']*')]"
    + r"|(?P<dropped>True|\[[^]]*]|\{[^}]*})"  # Python's syntax, which the flag does not take
    + r"|(?P<no_value>(?=[\s,;:)]|\.(?!\d)|$)))?"
)
_ABOUT_MODE = re.compile(r", and mode=\S+ does not create one")


def _as_flag(match: re.Match[str]) -> str:
    flag = "--" + match["keyword"].replace("_", "-")
    if match["only_name"]:
        return f"{flag} {match['only_name']}"
    value_follows = match["dropped"] is None and match["no_value"] is None
    return f"{flag} " if value_follows else flag


def with_flags(message: str) -> str:
    """Where a message names a keyword of the library, put in the flag instead."""
    message = _ABOUT_MODE.sub("", message)
    message = _PHRASE.sub(lambda match: _PHRASES[match[0]], message)
    return _KEYWORD.sub(_as_flag, message)
