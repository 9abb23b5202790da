"""Find the repeated blocks of a graph, and say why two regions differ."""

from torchquilt.regions.repeats.difference import first_difference
from torchquilt.regions.repeats.labels import Block, label_repeats
from torchquilt.regions.repeats.seams import open_seams

__all__ = ["Block", "first_difference", "label_repeats", "open_seams"]
