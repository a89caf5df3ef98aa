import time

from django_locking import held_locks

# Each name with the text that an operator sees.
AWKWARD_NAMES = {
    "<img src=x onerror=alert(1)>\"'&amp;": "<img src=x onerror=alert(1)>\"'&amp;",
    "nul\0": r"nul\x00",
    "two\r\nlines": r"two\r\nlines",
    r"two\r\nlines": r"two\\r\\nlines",
    "\x1b[2J\x9b": r"\x1b[2J\x9b",
    "bidi\u202etxt": r"bidi\u202etxt",
    "lone\ud800": r"lone\ud800",
    "../%s {0} ?#  退款": "../%s {0} ?#  退款",
    "🔒" * 1000: "🔒" * 1000,
}


def names(backend=None):
    return [held.name for held in held_locks(backend)]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result
