"""Images on the engine: transformers' processor and vision tower turn each into embeddings for the decoder."""
