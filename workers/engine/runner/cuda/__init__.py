"""The CUDA runner: Triton kernels inside CUDA graphs. With TRITON_INTERPRET=1 it runs on a CPU, without the graphs."""
