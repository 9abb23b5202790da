"""The conditions under which traced code is valid, as data."""
