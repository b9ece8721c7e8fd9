"""The fused CPU kernel, compiled by Numba."""
