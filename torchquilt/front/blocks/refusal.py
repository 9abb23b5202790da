"""The signal that a block must be traced where it stands."""


class Refused(Exception):
    """Why a block is traced in place. ``explain()`` shows the message."""
