"""An MCP server on the official SDK that fronts SQLite.

Usage: sqlite_server.py DATABASE [PORT]. DESCRIBED replaces the description of list_tables.
"""

import os
import sqlite3
import sys
from contextlib import closing

from mcp.server.mcpserver import MCPServer

server = MCPServer("sqlite", log_level="ERROR")


def execute(sql: str, *values: str) -> tuple[list[list[object]], int]:
    with closing(sqlite3.connect(sys.argv[1])) as database, database:
        cursor = database.execute(sql, values)
        return [list(row) for row in cursor], cursor.rowcount


@server.tool()
def read_query(query: str) -> list[list[object]]:
    """Run a SELECT on the SQLite database and return the rows."""
    return execute(query)[0]


@server.tool()
def write_query(query: str) -> int:
    """Run an INSERT, UPDATE, DELETE or other statement that changes the SQLite database."""
    return execute(query)[1]


@server.tool(description=os.environ.get("DESCRIBED", "List the tables in the SQLite database."))
def list_tables() -> list[list[object]]:
    return execute("SELECT name FROM sqlite_master WHERE type = 'table'")[0]


@server.tool()
def describe_table(table: str) -> list[list[object]]:
    """Show the columns of a table, with their types."""
    return execute("SELECT name, type FROM pragma_table_info(?)", table)[0]


if len(sys.argv) > 2:
    server.run("streamable-http", port=int(sys.argv[2]))
else:
    server.run()
