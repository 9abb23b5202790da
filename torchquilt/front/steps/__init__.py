"""A whole training step in one graph: the backward, and the update of the weights."""
