"""The error that users see, and how any text of theirs reaches a terminal."""


class UserError(Exception):
    """A mistake that the user can fix. It is shown as one line, with exit status 2."""


def printable(text: str) -> str:
    """Escape what a terminal would act on, and bytes that are not text."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def message(text: str) -> str:
    return f"distprof: {printable(text)}\n"
