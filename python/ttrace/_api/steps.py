"""The `steps` argument."""

from ttrace._errors import error


def step_range(steps: object) -> str | None:
    """Refuses a bare number, which could be a count or one step. The native code reads the rest."""
    if steps is None:
        return None
    text = str(steps)
    if text.isdecimal():
        number = int(text)
        first = f'"0:{number}" for the first {number}, or ' if number else ""
        raise error(
            f"{steps!r} is not a range of steps",
            advice=f'write {first}"{number}:{number + 1}" for step {number} alone',
        )
    return text
