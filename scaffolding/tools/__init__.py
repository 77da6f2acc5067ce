"""Tools that a model can call: Python functions, and the interface that MCP servers also implement."""
