"""When a task runs, on which replica, and whether it is tried again. The engine has its own token-level scheduler."""
