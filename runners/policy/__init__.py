"""Whether and when to capture."""
