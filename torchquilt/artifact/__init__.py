"""Saving and loading compiled models."""
