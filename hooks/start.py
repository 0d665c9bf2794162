"""Starts the guard for the plugin: `start.py hook`, `start.py standby`, or any command such as `serve`.

Imported, the guard is compiled once. Its bytecode goes to the plugin's data folder, because a new file in the plugin
folder voids Codex's approval of the plugin.
"""

import gc
import importlib
import os
import sys

DOORS = {"hook": "command", "standby": "standby"}


def main() -> int:
    gc.disable()
    for name in ("__future__", "json", "sqlite3", "zlib"):  # first, so that these come from their usual cache
        importlib.import_module(name)
    sys.path.append(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    # A shell command is not told where the data folder is, but can share the hooks' bytecode in its usual place.
    config = os.environ.get("CLAUDE_CONFIG_DIR") or os.path.expanduser("~/.claude")
    data = os.environ.get("CLAUDE_PLUGIN_DATA") or os.path.join(config, "plugins/data/collision-guard-collision-guard")
    sys.pycache_prefix = os.path.join(data, "bytecode")
    sys.dont_write_bytecode = not os.path.isdir(data)
    try:
        import collision_guard
    except (EOFError, ValueError):  # a full disk has cut the bytecode short
        bytecode, sys.pycache_prefix = sys.pycache_prefix, None
        importlib.import_module("shutil").rmtree(bytecode, ignore_errors=True)
        sys.dont_write_bytecode = True
        import collision_guard

    cached = collision_guard.__spec__.cached  # which is worked out from the prefix when it is first asked for
    sys.pycache_prefix = None
    words = sys.argv[1:]
    if words and words[0] in DOORS:
        collision_guard.hook("claude", DOORS[words[0]])
    if words == ["serve"] and os.name == "posix" and just_compiled(cached):
        os.environ["COLLISION_GUARD_COMPILED"] = "1"  # a process that compiled would keep the memory for good
        os.execv(sys.executable, [sys.executable, "-IS", __file__, "serve"])
    gc.enable()
    return collision_guard.main()


def just_compiled(cached: "str | None") -> bool:
    import time

    fresh = cached is not None and os.path.exists(cached) and time.time() - os.path.getmtime(cached) < 2
    return fresh and "COLLISION_GUARD_COMPILED" not in os.environ


if __name__ == "__main__":
    sys.exit(main())
