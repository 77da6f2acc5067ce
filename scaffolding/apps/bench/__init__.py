"""`scaffolding bench`, which times whole workloads through the public API."""
