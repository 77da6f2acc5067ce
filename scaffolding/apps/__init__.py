"""The command line: the only layer that knows the core, the controllers and the workers together."""
