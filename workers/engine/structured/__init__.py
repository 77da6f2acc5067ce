"""Structured output: from a JSON schema, a regex or a tool choice to a token bitmask for each step."""
