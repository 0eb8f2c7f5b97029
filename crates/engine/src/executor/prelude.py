import json
import os
import sys

# Nothing that the code prints can pass for a call, since nobody can guess this.
MARK = os.environ.pop("AFORGE_CALL_MARK")


def tool(name: str, arguments: dict[str, object] | None = None, /, **more: object) -> object:
    print(MARK + json.dumps([name, {**(arguments or {}), **more}]), file=sys.__stdout__)
    return json.loads(sys.stdin.readline())


exec(compile(sys.argv.pop(), "<code>", "exec"), {"__name__": "__main__", "tool": tool})  # noqa: S102
