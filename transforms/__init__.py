"""The built-in passes, one to a file. What they are made of is in ``toolkit``."""
