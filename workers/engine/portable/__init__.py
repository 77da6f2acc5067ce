"""The runner that needs nothing but torch: the CPU's path, and the fallback on any other device."""
