"""Lowers ops to launches of Triton kernels, and compiles those kernels ahead of time."""
