"""The fused CUDA kernel, compiled by Triton."""
