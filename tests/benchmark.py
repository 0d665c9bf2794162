"""Times the guard: `python3 tests/benchmark.py [doors] [ledger] [git] [server]`. Linux only; it is not a test."""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from world import PROJECT, World

sys.path.insert(0, str(PROJECT))
import collision_guard as guard

SOURCE = "".join(f"def function_{n}(value):\n    return value + {n}\n\n" for n in range(100))  # 5 KB
LARGE = SOURCE * 200  # 1 MB
# Each call: its tool, its input in round n, and what it does to the project.
CALLS = {
    "Read": ("Read", lambda w, n: {"file_path": f"{w.root}/src/tax.py"}, None),
    "Edit": (
        "Edit",
        lambda w, n: {"file_path": f"{w.root}/src/tax.py", "old_string": "value", "new_string": f"value_{n}"},
        lambda w, n: (w.root / "src/tax.py").write_text(f"{SOURCE}# {n}\n"),
    ),
    "plain shell": ("Bash", lambda w, n: {"command": f"ls -la src && grep -rn 'rate {n}' src | head -20"}, None),
    "script": ("Bash", lambda w, n: {"command": f"python3 -m pytest -q -k case_{n} 2>&1 | tail -5"}, None),
    "writing shell": (
        "Bash",
        lambda w, n: {"command": f"cd src && sed -i 's/{n}/x/' tax.py && echo done"},
        lambda w, n: (w.root / "src/tax.py").write_text(f"{SOURCE}# sed {n}\n"),
    ),
    "git sweep": ("Bash", lambda w, n: {"command": "git restore docs"}, None),
    "1 MB Write": (
        "Write",
        lambda w, n: {"file_path": f"{w.root}/large.py", "content": LARGE},
        lambda w, n: (w.root / "large.py").write_text(f"{LARGE}# {n}\n"),
    ),
    "1 MB heredoc": (
        "Bash",
        lambda w, n: {"command": f"cat > large.py <<'EOF'\n{LARGE}EOF"},
        lambda w, n: (w.root / "large.py").write_text(f"{LARGE}# cat {n}\n"),
    ),
}
EVERYDAY = ["Read", "Edit", "plain shell", "script", "writing shell"]


def timed(action):
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000


@contextmanager
def scratch():
    """A project in which a live peer has uncommitted work, so that no lone-session shortcut is timed."""
    with tempfile.TemporaryDirectory() as folder:
        world = World(folder)
        world.session().edit("src/cart.py")
        outer = dict(os.environ)
        os.environ.clear()
        os.environ.update(world.env)
        try:
            yield world
        finally:
            os.environ.update(outer)
            world.close()
        assert world.faults() == [], world.faults()


class Door:
    """Sends one session's events as its wiring would, and returns the milliseconds that each one took."""

    def __init__(self, world, kind, session=None):
        self.world, self.kind, self.session = world, kind, session or kind
        self.env = {**world.env, "CLAUDE_PID": str(os.getpid()), "CLAUDE_PLUGIN_DATA": str(world.home)}
        if kind == "inside":
            self.server = guard.Server()
        elif kind == "server":
            command = [sys.executable, "-IS", PROJECT / "hooks/start.py", "serve"]
            self.process = subprocess.Popen(command, env=self.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.send("PostToolBatch", {})

    def send(self, event, fields):
        payload = {"hook_event_name": event, "session_id": self.session, "cwd": str(self.world.root), **fields}
        if self.kind == "command":
            handler = guard.hook_handler("claude", guard.CLAUDE_EVENTS[event], fields.get("tool_name") == "Read")
            command, data = handler["command"], json.dumps(payload)
            return timed(lambda: subprocess.run(command, shell=True, input=data.encode(), env=self.env, check=True))
        arguments = {name: value if isinstance(value, str) else json.dumps(value) for name, value in payload.items()}
        request = {"id": 1, "method": "tools/call", "params": {"name": "hook", "arguments": arguments}}
        line = json.dumps(request).encode() + b"\n"
        return timed(lambda: self.server.respond(line) if self.kind == "inside" else self.exchange(line))

    def exchange(self, line):
        self.process.stdin.write(line)
        self.process.stdin.flush()
        assert b"deny" not in self.process.stdout.readline()

    def call(self, tool, given, work=None):
        fields = {"tool_name": tool, "tool_input": given, "tool_use_id": str(next(self.world.numbers))}
        times = [] if tool == "Read" else [self.send("PreToolUse", fields)]
        if work:
            work()
        if tool in ("Read", "Bash"):
            times.append(self.send("PostToolUse", fields))
        return [*times, self.send("PostToolBatch", {})]

    def play(self, name, number):
        tool, given, work = CALLS[name]
        return self.call(tool, given(self.world, number), work and (lambda: work(self.world, number)))

    def median(self, name, rounds):
        return statistics.median(sum(self.play(name, number)) for number in range(rounds))

    def close(self):
        self.send("SessionEnd", {})
        if self.kind == "server":
            self.process.communicate()


def row(title, *figures):
    print(f"{title:34}", *(f"{figure:>10.2f}" if isinstance(figure, float) else f"{figure:>10}" for figure in figures))


def doors():
    row("ms for all hooks of one call", "server", "command")
    figures = {name: [] for name in CALLS}
    for kind, rounds in ("server", 200), ("command", 30):
        with scratch() as world:
            door = Door(world, kind)
            for name in CALLS:
                figures[name].append(door.median(name, 30 if "MB" in name else rounds))
            door.close()
    for name, pair in figures.items():
        row(name, *pair)
    row("\nms for a command line", "package", "script")
    with scratch() as world:
        package = ["-c", f"import sys; sys.path.append({str(PROJECT)!r}); from collision_guard import main; main()"]
        lines = [["status"], ["claim", "task:a"], *(["explain", CALLS[n][1](world, 1)["command"]] for n in EXPLAINED)]
        for title, words in zip(["status", "claim", *(f"explain {name}" for name in EXPLAINED)], lines):
            row(title, *(command_time(world, [sys.executable, *how, *words]) for how in (package, [guard.__file__])))


EXPLAINED = ["plain shell", "writing shell", "git sweep"]


def command_time(world, command, rounds=15):
    def run():
        subprocess.run(command, cwd=world.root, env=world.env, check=True, stdout=subprocess.DEVNULL)

    return statistics.median(timed(run) for _ in range(rounds))


def crowd(world, door):
    """99 more sessions with 100,000 rows between them, and 1,000 files for the caller, all through real events."""
    for number in range(99):
        other = Door(world, "inside", f"crowd-{number}")
        folder = world.folder / f"project{number}"
        (folder / ".git").mkdir(parents=True)
        (folder / ".git/HEAD").write_text("ref: refs/heads/main\n")
        write_many(other, [folder / f"file{n}.py" for n in range(337)])  # a claim, a view and a work row each
    (world.root / "many").mkdir()
    write_many(door, [world.root / f"many/file{n}.py" for n in range(1000)])
    rows = sum(door.server.ledger.run(f"SELECT count(*) FROM {kind.table}")[0][0] for kind in guard.TABLES)
    print(f"({rows:,} rows)")


def write_many(door, paths):
    command = "echo x | tee " + " ".join(map(str, paths))
    door.call("Bash", {"command": command}, lambda: [path.write_text(path.name) for path in paths])


def ledger():
    with scratch() as world:
        door = Door(world, "inside")
        events = sorted(ms for number in range(1000) for name in EVERYDAY for ms in door.play(name, number))
        row("ms for one event in the server", "median", "99th")
        row(f"{len(events):,} events", statistics.median(events), events[len(events) * 99 // 100])
        empty = [door.median(name, 300) for name in EVERYDAY]
        crowd(world, door)
        row("ms for all hooks of one call", "empty", "crowded", "ratio")
        for name, before in zip(EVERYDAY, empty):
            after = door.median(name, 300)
            row(name, before, after, after / before)
        paths = list(map(str, (world.root / "many").iterdir()))
        row("1,000 stat calls", statistics.median(timed(lambda: list(map(os.lstat, paths))) for _ in range(50)))


def git():
    with scratch() as world:
        for number in range(50_000):
            path = world.root / f"tree/d{number // 100}/f{number}.txt"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(str(number))
        time.sleep(1.1)  # or git would take each file for one that changed as it was added, and read it every time
        world.sh("git add tree && git -c gc.auto=0 commit -qm tree")
        door = Door(world, "inside")
        row("ms in 50,000 files", "guard", "git status", "ratio")
        for command in (
            "git stash",
            "git reset --hard",
            "git clean -fd",
            "git add -A && git commit -m x",
            "git stash -u",
        ):
            pairs = []
            for number in range(15):
                fields = {"tool_name": "Bash", "tool_input": {"command": command}, "tool_use_id": command + str(number)}
                door.session = f"{command} {number}"
                pairs.append((door.send("PreToolUse", fields), command_time(world, ["git", "status"], 1)))
            ours, theirs = map(statistics.median, zip(*pairs))
            row(command, ours, theirs, ours / theirs)


def server():
    with scratch() as world:
        door = Door(world, "server")
        proc = Path(f"/proc/{door.process.pid}")
        row("resident server, after", "MB")
        calls = 0
        for mark in 1000, 10_000, 50_000, 100_000:
            while calls < mark:
                door.play([*EVERYDAY][calls % len(EVERYDAY)] if calls % 500 else "git sweep", calls)
                calls += 1
            row(f"{mark:,} calls", int((proc / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20)
        before = int((proc / "schedstat").read_text().split()[0])
        time.sleep(5)
        row("ms of CPU in 5 idle seconds", (int((proc / "schedstat").read_text().split()[0]) - before) / 1e6)
        door.close()


if __name__ == "__main__":
    print(f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores")
    parts = {part.__name__: part for part in (doors, ledger, git, server)}
    for name in sys.argv[1:] or parts:
        print()
        parts[name]()
