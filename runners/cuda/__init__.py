"""The CUDA driver."""

from torchquilt.runners.cuda.driver import CudaDriver

__all__ = ["CudaDriver"]
