"""Answer a question with the tools of an MCP server. Without --server, this file starts itself as a small one."""

import argparse
import shlex
import sys
from typing import Literal

from scaffolding import Sampling, Scaffold
from scaffolding.controllers import Agent
from scaffolding.workers import McpTools, connect

STOCK = {"bolts": 412, "nuts": 97, "washers": 1350}


def in_stock(item: Literal["bolts", "nuts", "washers"]) -> str:
    """Count how many of an item are in stock."""
    return f"{STOCK[item]} {item} are in stock."


def serve() -> None:
    from mcp.server.mcpserver import MCPServer

    server = MCPServer("warehouse")
    server.add_tool(in_stock)
    server.run()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="How many bolts are in stock?")
    parser.add_argument("--server", help="a URL, or a command in quotes; the model may call any of its tools")
    parser.add_argument("--first", help="the tool that the first turn must call")
    parser.add_argument("--serve", action="store_true", help="be the small server, over stdio")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="a Hugging Face id or a folder")
    parser.add_argument("--max-tokens", type=int, default=64, help="the most in one turn")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    if args.serve:
        serve()
        return

    if args.server is None:
        tools = McpTools([sys.executable, __file__, "--serve"])
    else:
        tools = McpTools(args.server if args.server.startswith(("http://", "https://")) else shlex.split(args.server))
    # A small model was not trained to call tools, so a grammar makes its first turn a call.
    agent = Agent(tools=[tools], max_turns=3, first_tool_choice=args.first or (None if args.server else "in_stock"))
    sampling = Sampling(temperature=0.2, max_tokens=args.max_tokens)
    with Scaffold(connect(args.model)) as scaffold:  # the server ends with this block
        result = scaffold.run_sync(agent, args.question, sampling=sampling, seed=args.seed, kind="text")

    for span in result.trace.spans:
        if span.kind == "tool":
            print(f"Called {span.name!r} with {span.prompt!r}: {span.text!r}")
    print(f"Reply: {result.final_text!r}")


if __name__ == "__main__":
    main()
