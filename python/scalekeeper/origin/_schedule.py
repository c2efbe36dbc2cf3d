"""Decides when to search. It sees only the steps' outcomes, so all ranks decide alike."""

from ._origin import Origin

FIRST_WINDOW, LONGEST_WINDOW = 4, 32  # Steps traced in one search.
FIRST_PAUSE, LONGEST_PAUSE = 16, 4096  # Steps between searches that find nothing new.
# The skips before a failure that are always searched. A GPU tells of each 4 steps late.
LAST_STRIKES = 5


class Schedule:
    def __init__(self) -> None:
        self.streak = 0  # Incurable skips since the last applied step.
        self.latest: Origin | None = None  # What the last search found.
        self.last_found = -1  # The latest step whose origin was found.
        self._fruitless = 0  # Searches since one found something new.
        self._paused_until = 0
        self._known: set[Origin | None] = set()

    def wants_search(self, step: int, strikes_left: int, rescuing: bool) -> bool:
        """After an incurable skip."""
        # A run of skips may be a new overflow, whatever the last search found.
        doubled = self.streak > 1 and self.streak & (self.streak - 1) == 0
        urgent = self.is_near_failure(strikes_left) or (
            rescuing and (doubled or self._fruitless == 0)
        )
        return urgent or step >= self._paused_until

    @staticmethod
    def is_near_failure(strikes_left: int) -> bool:
        return strikes_left <= LAST_STRIKES

    @property
    def window(self) -> int:
        """It grows, to catch a fault that recurs only now and then."""
        return min(FIRST_WINDOW << min(self._fruitless, 8), LONGEST_WINDOW)

    def finish(self, step: int, finding: Origin | None) -> bool:
        """Ends a search, and tells whether its finding is new."""
        new = finding not in self._known
        self._known.add(finding)
        self.latest = finding
        if finding is not None:
            self.last_found = step
        if new and finding is not None:
            self._fruitless = 0
        else:
            self._fruitless += 1
        pause = FIRST_PAUSE << min(2 * max(self._fruitless - 1, 0), 16)
        self._paused_until = step + min(pause, LONGEST_PAUSE)
        return new

    def resume(self) -> None:
        """After a repair, the next skip has another cause."""
        self.streak = self._fruitless = self._paused_until = 0
