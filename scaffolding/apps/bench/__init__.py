"""`scaffolding bench`: whole jobs, timed through the public API."""
