"""Capture and replay: the policy, and a driver per device."""
