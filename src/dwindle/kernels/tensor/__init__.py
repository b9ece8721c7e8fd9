"""The rules through torch's tensor operations, for all that the fused kernels do not cover."""
