"""The CPU's runner: C kernels that are compiled on first use for the processor at hand."""
