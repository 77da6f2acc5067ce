"""Any generative checkpoint that transformers knows, through its `generate`."""
