"""Passes, pipelines, and the building blocks that passes are made of."""
