"""When a waiter that nobody wakes should look again.

Too soon, and the polls of a crowd load the store. Too late, and the line stands still; if that
made the others sleep longer still, it would never pick up again.
"""

import math
import time

QUICKEST_POLL = 0.0001
SLOWEST_POLL = 0.025  # For the first in line; for the others, in proportion to their place.
QUICKEST_TURN = 0.001


class Pace:
    ahead: int | None = None
    _moved_at = 0.0
    _turn = math.inf  # The shortest time that a place in the line has taken.

    def note(self, ahead: int) -> None:
        if ahead != self.ahead:
            now = time.monotonic()
            if self.ahead is not None and ahead < self.ahead:
                self._turn = min(self._turn, (now - self._moved_at) / (self.ahead - ahead))
            self.ahead, self._moved_at = ahead, now

    def poll(self) -> float:
        ahead = self.ahead or 0
        turn = QUICKEST_TURN if self._turn == math.inf else max(self._turn / 2, QUICKEST_TURN)
        # The longer the line has stood still, the less a moment's delay matters.
        slack = max((time.monotonic() - self._moved_at) / 10, QUICKEST_POLL)
        return min(ahead * turn + slack, (ahead + 1) * SLOWEST_POLL)
