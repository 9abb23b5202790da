"""The errors and the warning that torchquilt raises."""


class QuiltError(Exception):
    """The base of every error that torchquilt raises."""


class TransformError(QuiltError):
    """A pass failed, or left its graph invalid."""


class GuardError(QuiltError):
    """No compiled signature accepts this call."""


class ArtifactError(QuiltError):
    """A compiled model cannot be saved or loaded."""


class QuiltWarning(UserWarning):
    """The result is right, but something runs more slowly or differently than was asked."""
