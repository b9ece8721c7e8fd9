"""The three ways to run a rule: Numba on the CPU, Triton on CUDA, and tensor operations everywhere else."""
