"""Speed, measured as ratios against eager PyTorch and its compilers."""
