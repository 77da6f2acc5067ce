"""The runner that needs nothing but torch: the fallback on any device."""
