"""The kernels of a packed encoder: attention, norms and matrix multiplication."""
