"""Makes users' text safe to store and to print."""


def as_text(value: object) -> str:
    """Text that UTF-8 can carry: undecodable bytes from the environment become escapes."""
    return str(value).encode("utf-8", "backslashreplace").decode()


def printable(text: str) -> str:
    """With control characters as escapes, so that it cannot steer a terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
