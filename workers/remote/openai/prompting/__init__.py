"""How a prompt reaches the model exactly: the server's chat template, its thinking controls, and continuations."""
