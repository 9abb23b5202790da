"""The signal that a block must be traced where it stands."""


class Refused(Exception):
    """Why a block is traced in place. ``explain()`` shows the message."""


class NeedsItsCaller(Refused):
    """Stand-ins will not do for its arguments, so the trace to share is made in place."""
