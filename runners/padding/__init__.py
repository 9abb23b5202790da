"""Running a graph at a larger size than it was called with, for ``Buckets``."""
