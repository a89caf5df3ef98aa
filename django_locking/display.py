"""Names and durations as operators read them, in a page, a terminal or a log."""

from datetime import timedelta


def printable(value: object) -> str:
    """`value` with a Python escape for each character that is invisible or acts on the display.

    Backslashes are doubled, so that different names stay different.
    """
    return "".join(
        char if char.isprintable() and char != "\\" else char.encode("unicode_escape").decode()
        for char in str(value)
    )


def clock(duration: timedelta) -> str:
    """Hours, minutes and seconds, as in 26:03:09."""
    minutes, seconds = divmod(max(0, round(duration.total_seconds())), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
