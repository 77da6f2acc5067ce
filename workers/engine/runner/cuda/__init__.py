"""The GPU's path: Triton kernels inside CUDA graphs. With TRITON_INTERPRET=1 the kernels also run on a CPU."""
