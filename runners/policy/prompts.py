"""Tell the calls that read a prompt. One comes per text, at any length, so none is captured."""

REASON = "it reads a prompt, which happens once for a text and at any length"


class Prompts:
    """Whether a region's calls come between whole runs of its model's decoding steps."""

    def __init__(self) -> None:
        #: Whether any has.
        self.seen = False
        self._last: tuple[int, int, int] | None = None

    def is_next(self, call: int, decoded: int, replays: int) -> bool:
        """Note a call that no capture serves, and say whether it reads a prompt.

        ``call`` counts the model's calls, ``decoded`` the replays of its decoding steps, and
        ``replays`` those of this region.
        """
        last, self._last = self._last, (call, decoded, replays)
        # What runs beside the step for each token, such as a sampler, is at most two calls apart.
        found = bool(last and call - last[0] > 2 and decoded > last[1] and replays == last[2])
        self.seen |= found
        return found
