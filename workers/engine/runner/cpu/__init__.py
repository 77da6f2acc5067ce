"""The CPU runner. Its C kernels, in csrc/, are compiled on first use for the machine's processor."""
