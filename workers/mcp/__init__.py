"""Tools from Model Context Protocol (MCP) servers, through the official SDK."""
