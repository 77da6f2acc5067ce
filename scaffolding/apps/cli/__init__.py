"""The `scaffolding` command. `main.py` picks a subcommand, and each subcommand has a module of its name."""
