"""Trace a repeated block once, and reuse the trace wherever that is shown to change nothing."""
