"""The immutable values that pass between users, controllers and workers."""
