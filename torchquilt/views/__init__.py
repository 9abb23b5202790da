"""Reports, displays and dumps."""
