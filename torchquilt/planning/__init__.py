"""``tq.plan``: what a model would get on CUDA, traced on fake tensors."""
