"""One module for each family of models that writes tool calls in its own way."""
