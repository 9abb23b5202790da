"""Tensors that a pass computes from weights, and that follow those weights."""
