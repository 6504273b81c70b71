"""Matmul and the three directions of convolution, as tiles."""
