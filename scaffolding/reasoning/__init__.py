"""Tells a model's thought from its final text. Nothing else in the project knows how thoughts are marked."""
