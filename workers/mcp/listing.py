"""Repairs a server's list of tools. The SDK would reject the whole list for one entry that bends the protocol."""

from collections.abc import Awaitable, Callable
from typing import Any


async def repair_listing(message: Any, call_next: Callable[[Any], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
    """Middleware for the SDK's client, which keeps of each tool only what the model is told."""
    result = await call_next(message)
    if message.method != "tools/list" or not isinstance(tools := result.get("tools"), list):
        return result
    named = [tool for tool in tools if isinstance(tool, dict) and isinstance(tool.get("name"), str)]
    return result | {"tools": list(map(_repaired, named))}


def _repaired(tool: dict[str, Any]) -> dict[str, Any]:
    given, description = tool.get("inputSchema"), tool.get("description")
    schema = (given if isinstance(given, dict) and given else {"properties": {}}) | {"type": "object"}
    if "properties" in schema:  # Some languages write an empty object as [] or null.
        listed = schema["properties"] if isinstance(schema["properties"], dict) else {}
        schema["properties"] = {key: each if isinstance(each, dict | bool) else {} for key, each in listed.items()}
    if not isinstance(required := schema.get("required"), list) or not all(isinstance(key, str) for key in required):
        schema.pop("required", None)
    return {
        "name": tool["name"],
        "description": description if isinstance(description, str) else "",
        "inputSchema": schema,
    }
