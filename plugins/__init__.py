"""Hooks, and the discovery of plugins."""
