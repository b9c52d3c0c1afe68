"""Text as it arrives from a shell or an env file: quoted, with a CR at its end, or as `name=value` pairs."""

import re
from typing import NamedTuple

# A value ends only where the next `name=` begins, so it may hold spaces and decimal commas.
_PAIR = re.compile(
    r"""(?P<name>[^=]+)=
    (?P<value>\s*"[^"]*"|\s*'[^']*'|.*?)
    (?:[,;\s]*\Z|(?P<separator>[,;\s]+)(?=\w[\w.-]*\s*=))""",
    re.VERBOSE | re.DOTALL,
)


class Pair(NamedTuple):
    name: str
    value: str  # with its quotes, if it has any
    separator: str  # what follows it: a comma, semicolon, newline or space, or nothing after the last pair


def unquoted(text: str) -> str:
    """Without the whitespace around it, or the quotes that `docker --env-file` keeps."""
    text = text.strip()
    quote, inner = text[:1], text[1:-1].strip()
    is_enclosed = len(text) > 1 and quote in "\"'" and text.endswith(quote)
    # In `"a" or "b"` the first and last quotes are no pair. JSON is expected to have quotes inside.
    return inner if is_enclosed and (quote not in inner or inner.startswith("{")) else text


def split_pairs(text: str) -> list[Pair] | None:
    """The pairs in `a=1,b=2`, `a=1; b=2` or `a=1 b=2`. None if the text has no `=`."""
    text = text.lstrip(",; ")
    pairs = []
    for match in _PAIR.finditer(text):
        separator = next((each for each in ",;\n" if each in (match["separator"] or "")), " ")
        pairs.append(
            Pair(match["name"].strip(), match["value"].strip(), separator if match["separator"] else "")
        )
    return pairs if not text or _PAIR.match(text) else None


def check_free_text(pairs: list[Pair]) -> None:
    """Raise ValueError if values that may be any text could also have been cut in other places."""
    bare = [pair for pair in pairs if unquoted(pair.value) == pair.value]
    separators = {pair.separator for pair in pairs} - {""}
    fix = "put commas between the pairs, and quotes around a value that has , or = in it"
    for pair in bare:
        if "," in pair.value:
            raise ValueError(f"has a comma with no name=value after it in {pair.value!r}; {fix}")
        if separators == {" "} and " " in pair.value:
            raise ValueError(f"has spaces both between pairs and inside {pair.value!r}; {fix}")
    if len(separators) > 1:
        raise ValueError(f"separates its pairs by both {' and '.join(map(repr, sorted(separators)))}; {fix}")
