"""Times the guard: `python3 tests/benchmark.py [--quick] [PART...]`. Linux only; it is not a test.

With no part named it runs them all. `--quick` shrinks every count, to show that a part runs: its figures mean nothing.
"""

import argparse
import functools
import json
import os
import platform
import re
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

from world import CART, PAY, PROJECT, TAX, Reply, World

sys.path.insert(0, str(PROJECT))
import collision_guard as guard

QUICK = False
MB = 2**20
PLUGIN_DATA = ".claude/plugins/data/collision-guard-collision-guard"  # where the plugin keeps its bytecode
LAUNCHER = PROJECT / "bin/collision-guard"
SOURCE = "".join(f"def function_{n}(value):\n    return value + {n}\n\n" for n in range(100))  # 5 KB
LARGE = SOURCE * 200  # 1 MB
# Each call: its tool, its input in round n, and what it does to the project.
CALLS = {
    "Read": ("Read", lambda w, n: {"file_path": f"{w.root}/src/tax.py"}, None),
    "Edit": (
        "Edit",
        lambda w, n: {"file_path": f"{w.root}/src/tax.py", "old_string": last_line(w), "new_string": f"# {n}"},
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


def last_line(world):
    return world.text(TAX).splitlines()[-1]


def scaled(count):
    return max(2, count // 50) if QUICK else count


def timed(action):
    began = time.perf_counter()
    action()
    return (time.perf_counter() - began) * 1000


@contextmanager
def scratch():
    """A project in which a live peer has uncommitted work, so that no lone-session shortcut is timed."""
    with tempfile.TemporaryDirectory() as folder:
        world = World(folder)
        world.forks = False  # to start Python is part of what is timed
        (world.home / PLUGIN_DATA).mkdir(parents=True)
        (world.tools / "python3").symlink_to(sys.executable)
        commit_file(world, TAX, f"{SOURCE}# committed\n")
        world.peer = world.session()
        world.peer.edit(CART)
        outer = dict(os.environ)
        os.environ.clear()
        os.environ.update(world.env)
        try:
            yield world
        finally:
            os.environ.update(outer)
            world.close()
        assert world.faults() == [], world.faults()


@functools.cache
def wired_hooks():
    """The command hooks that `install` writes."""
    command = [sys.executable, guard.__file__, "install", "--print"]
    return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)["hooks"]


class Door:
    """Sends one session's events as its wiring would, and returns the milliseconds that each one took."""

    def __init__(self, world, kind, session=None):
        self.world, self.kind, self.session = world, kind, session or kind
        data = world.home / PLUGIN_DATA
        self.env = {**world.env, "CLAUDE_PID": str(os.getpid()), "CLAUDE_PLUGIN_DATA": str(data)}
        self.reply = Reply()
        if kind == "inside":
            self.server = guard.Server()
        elif kind == "server":
            command = [sys.executable, "-IS", PROJECT / "hooks/start.py", "serve"]
            self.process = subprocess.Popen(command, env=self.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.send("PostToolBatch", {})

    def send(self, event, fields):
        payload = {"hook_event_name": event, "session_id": self.session, "cwd": str(self.world.root), **fields}
        if self.kind == "command":
            tool, data = fields.get("tool_name", ""), json.dumps(payload).encode()
            (group,) = (group for group in wired_hooks()[event] if re.search(group.get("matcher", ""), tool))
            options = {"shell": True, "input": data, "env": self.env, "check": True, "capture_output": True}
            began = time.perf_counter()
            text = subprocess.run(group["hooks"][0]["command"], **options).stdout.decode().strip()
            ended = time.perf_counter()
        else:
            flat = {name: value if isinstance(value, str) else json.dumps(value) for name, value in payload.items()}
            request = {"id": 1, "method": "tools/call", "params": {"name": "hook", "arguments": flat}}
            line = json.dumps(request).encode() + b"\n"
            began = time.perf_counter()
            answer = self.exchange(line)
            ended = time.perf_counter()
            text = "".join(block["text"] for block in json.loads(answer)["result"]["content"])
        self.reply = Reply(text)
        return (ended - began) * 1000

    def exchange(self, line):
        """It takes as long as all of the server's work on the request, also the part that comes after the reply."""
        if self.kind == "inside":
            with mock.patch.object(guard, "emit", (answers := []).append):
                self.server.respond(line)
            return answers[0]
        self.process.stdin.write(line + b'{"id": 2, "method": "ping"}\n')
        self.process.stdin.flush()
        answer, _ = self.process.stdout.readline(), self.process.stdout.readline()
        return answer

    def fields(self, tool, given):
        return {"tool_name": tool, "tool_input": given, "tool_use_id": str(next(self.world.numbers))}

    def call(self, tool, given, work=None, insist=False):
        """The times of a call that goes through. With `insist` it may be denied first, and that is not counted."""
        fields = self.fields(tool, given)
        times = [] if tool == "Read" else [self.send("PreToolUse", fields)]
        if times and self.reply.denial:
            assert insist, self.reply
            self.send("PostToolBatch", {})
            return self.call(tool, given, work)
        if work:
            work()
            time.sleep(0.002)  # no host is quicker, and a file that was written this very millisecond is read twice
        if tool in ("Read", "Bash"):
            times.append(self.send("PostToolUse", fields))
        return [*times, self.send("PostToolBatch", {})]

    def read(self, name):
        return self.call("Read", {"file_path": str(self.world.root / name)})

    def edit(self, name, old, new):
        path = self.world.root / name
        given = {"file_path": str(path), "old_string": old, "new_string": new}
        return self.call("Edit", given, lambda: path.write_text(path.read_text().replace(old, new, 1)), insist=True)

    def before(self, command):
        """The hook before a shell command that is never run. Returns its time, and whether it denied."""
        spent = self.send("PreToolUse", self.fields("Bash", {"command": command}))
        denied = bool(self.reply.denial)
        self.send("PostToolBatch", {})
        return spent, denied

    def play(self, name, number):
        tool, given, work = CALLS[name]
        return self.call(tool, given(self.world, number), work and (lambda: work(self.world, number)))

    def median(self, name, rounds):
        return statistics.median(sum(self.play(name, number)) for number in range(scaled(rounds)))

    def close(self):
        self.send("SessionEnd", {})
        if self.kind == "server":
            self.process.communicate()


def row(title, *figures):
    print(f"{title:34}", *(f"{figure:>10.2f}" if isinstance(figure, float) else f"{figure:>10}" for figure in figures))


def spread(times):
    times = sorted(times)
    return statistics.median(times), times[len(times) * 99 // 100]


def state_size(world):
    return sum(path.stat().st_size for path in world.state.rglob("*") if path.is_file()) / MB


def commit_file(world, name, text):
    (world.root / name).write_text(text)
    world.sh(f"git add {name} && git commit -qm {name} -- {name}")


def numbered(count):
    return "".join(f"value_{number} = compute({number}, rate)\n" for number in range(count))


def doors():
    """Everyday calls, through the resident server and through the command hook."""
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


def start():
    """A command line: as the plugin's launcher, as an installed package, and as a script, compiled each time."""
    row("ms for a command line", "plugin", "package", "script")
    package = f"import sys; sys.path.append({str(PROJECT)!r}); from collision_guard import main; main()"
    ways = [LAUNCHER], [sys.executable, "-c", package], [sys.executable, guard.__file__]
    with scratch() as world:
        lines = {"--version": ["--version"], "status": ["status"], "claim": ["claim", "task:a"]}
        lines["diff"] = ["diff", "--session", world.peer.id]
        lines.update({f"explain {name}": ["explain", CALLS[name][1](world, 1)["command"]] for name in EXPLAINED})
        command_time(world, [LAUNCHER, "--version"])
        assert list((world.home / PLUGIN_DATA).rglob("collision_guard*.pyc")), "the launcher keeps no bytecode"
        for title, words in lines.items():
            row(title, *(command_time(world, [*way, *words], scaled(15)) for way in ways))
        row("Python alone", command_time(world, [sys.executable, "-IS", "-c", ""], scaled(15)))


EXPLAINED = ["plain shell", "writing shell", "git sweep"]


def command_time(world, command, rounds=1):
    def run():
        subprocess.run(command, cwd=world.root, env=world.env, check=True, stdout=subprocess.DEVNULL)

    return statistics.median(timed(run) for _ in range(rounds))


def crowd(world, door):
    """99 more sessions with 100,000 rows between them, and 1,000 files for the caller, all through real events."""
    for number in range(scaled(99)):
        other = Door(world, "inside", f"crowd-{number}")
        folder = world.folder / f"project{number}"
        folder.mkdir()
        world.sh("git init -q --template=", folder)
        write_many(other, [folder / f"file{n}.py" for n in range(250)])  # a file, a claim, a view and a work row each
    (world.root / "many").mkdir()
    write_many(door, [world.root / f"many/file{n}.py" for n in range(scaled(1000))])
    with closing(sqlite3.connect(world.state / "ledger.sqlite")) as ledger:
        tables = [name for (name,) in ledger.execute("SELECT name FROM sqlite_master WHERE type = 'table'")]
        print(f"({sum(ledger.execute(f'SELECT count(*) FROM {name}').fetchone()[0] for name in tables):,} rows)")


def write_many(door, paths):
    command = "echo x | tee " + " ".join(map(str, paths))
    door.call("Bash", {"command": command}, lambda: [path.write_text(path.name) for path in paths])


def ledger():
    """Everyday calls, with an empty ledger and with a crowded one."""
    with scratch() as world:
        door = Door(world, "inside")
        events = [ms for number in range(scaled(1000)) for name in EVERYDAY for ms in door.play(name, number)]
        row("ms for one event in the server", "median", "99th")
        row(f"{len(events):,} events", *spread(events))
        empty = [door.median(name, 300) for name in EVERYDAY]
        crowd(world, door)
        row("ms for all hooks of one call", "empty", "crowded", "ratio")
        for name, before in zip(EVERYDAY, empty):
            after = door.median(name, 300)
            row(name, before, after, after / before)
        paths = list(map(str, (world.root / "many").iterdir()))
        times = [timed(lambda: list(map(os.lstat, paths))) for _ in range(50)]
        row(f"{len(paths):,} stat calls", statistics.median(times))


def shared():
    """Two sessions take turns to Edit a file of 5,000 lines. The goal is under 3 ms for all hooks of one Edit."""
    with scratch() as world:
        commit_file(world, "shared.py", numbered(5000))
        pair, times = [Door(world, "server", name) for name in ("one", "two")], []
        for door in pair:
            door.read("shared.py")
        for number in range(scaled(400)):
            line = number * 997 % 5000
            times.append(sum(pair[number % 2].edit("shared.py", f"compute({line}, ", f"revised({line}, ")))
        row("ms in a shared file of 5,000 lines", "median", "99th", "goal")
        row("all hooks of one Edit", *spread(times), 3)
        for door in pair:
            door.close()


def large():
    """Files that are hard to compare. Each hook must answer within 2 seconds, and the loss must still be told."""
    texts = {"10 MB": numbered(400_000)[: 10_000_000 - 9], "100,000 identical lines": "same line\n" * 100_000}
    row("ms for the slowest hook of a call", "Read", "Edit", "peer's Edit", "halved", "reverted", "loss told")
    for title, text in texts.items():
        with scratch() as world:
            middle, path = text.index("\n", len(text) // 2) + 1, world.root / "large.txt"
            commit_file(world, path.name, f"{text[:middle]}middle\n{text[middle:]}\n")
            one, two = (Door(world, "server", name) for name in ("one", "two"))
            calls = [one.read(path.name), one.edit(path.name, "middle\n", "middle\nby one\n")]
            two.read(path.name)
            calls.append(two.edit(path.name, "middle\n", "by two\nmiddle\n"))
            for command in "sed -i '/by /!{2~2d}' large.txt", "git checkout -- large.txt":
                calls.append(two.call("Bash", {"command": command}, functools.partial(world.sh, command), insist=True))
            one.send("UserPromptSubmit", {})
            row(title, *map(max, calls), "yes" if " restore " in one.reply.notes else "NO")
            one.close()
            two.close()


def edits():
    """1,000 uncommitted edits to one file of 5,000 lines, by one session and then by two in turn."""
    row("edits to one file", "state, MB", "ms an Edit")
    for count in 1, 2:
        with scratch() as world:
            commit_file(world, "busy.py", numbered(5000))
            writers, number = [Door(world, "server", f"writer-{n}") for n in range(count)], 0
            for door in writers:
                door.read("busy.py")
            for mark in scaled(100), scaled(500), scaled(1000):
                times = []
                while number < mark:  # 200 lines, each changed again and again
                    line, turn = number % 200 * 25, number // 200
                    old, new = (f"compute({line}, {'x' * length}rate" for length in (turn, turn + 1))
                    times.append(sum(writers[(number + turn) % count].edit("busy.py", old, new)))
                    number += 1
                row(f"{mark:,} by {count}", state_size(world), statistics.median(times))
            for door in writers:
                door.close()


def held():
    """The caller holds 1,000 files with uncommitted work, and then a peer's commands would reach them all."""
    with scratch() as world:
        door = Door(world, "server")
        few = [door.median(name, 100) for name in EVERYDAY]
        (world.root / "many").mkdir()
        paths = [world.root / f"many/file{n}.py" for n in range(scaled(1000))]
        write_many(door, paths)
        row("ms for all hooks of one call", "few files", f"{len(paths):,} held")
        for name, before in zip(EVERYDAY, few):
            row(name, before, door.median(name, 100))
        row("a prompt", "", statistics.median(door.send("UserPromptSubmit", {}) for _ in range(scaled(100))))
        row("status", "", command_time(world, [LAUNCHER, "status"], scaled(5)))
        hooks_before(world, "rm -rf many", "git clean -fd", "git add -A")
        door.close()


def hooks_before(world, *commands):
    """Each round is a new session's, which has been told nothing."""
    door = Door(world, "server", "newcomer")
    row("ms for the hook before", "median", "verdict")
    for command in commands:
        results = []
        for number in range(scaled(15)):
            door.session = f"{command} {number}"
            door.send("PostToolBatch", {})
            results.append(door.before(command))
            door.send("SessionEnd", {})
        (denied,) = {denied for _, denied in results}
        row(command, statistics.median(spent for spent, _ in results), "denied" if denied else "passed")
    door.close()


def sessions():
    """50 live sessions in one checkout, each in a process of its own and with a file of its own."""
    with scratch() as world:
        door = Door(world, "server")
        few = [door.median(name, 100) for name in EVERYDAY]
        others = world.sessions(scaled(48))
        for agent in others:
            agent.write(f"src/{agent.id}.py", SOURCE)
        row("ms for all hooks of one call", "2 sessions", len(others) + 2)
        for name, before in zip(EVERYDAY, few):
            row(name, before, door.median(name, 100))
        row("a briefing", "", statistics.median(door.send("SessionStart", {"source": "compact"}) for _ in range(9)))
        row("status", "", command_time(world, [LAUNCHER, "status"], scaled(5)))
        hooks_before(world, "git stash -u")
        door.close()


def script():
    """A command whose writes its text does not tell, so that every followed file is looked at before and after it."""
    row("ms for all hooks of a script", "no change", "one file")
    with scratch() as world:
        door, count = Door(world, "server"), 0
        (world.root / "many").mkdir()
        for mark in 1, scaled(100), scaled(1000):
            write_many(door, [world.root / f"many/file{n}.py" for n in range(count, mark)])
            count, path = mark, world.root / "many/file0.py"

            def generate(path=path):
                path.write_text(f"{SOURCE}# {next(world.numbers)}\n")

            writing = [sum(door.call("Bash", {"command": "make"}, generate)) for _ in range(scaled(100))]
            row(f"{mark:,} followed", door.median("script", 100), statistics.median(writing))
        door.close()


def before():
    """The hook before a commit, a push and a kill. None of them is run."""
    with scratch() as world:
        world.sh("git init -q --bare ../remote && git remote add origin ../remote && git push -qu origin main")
        world.peer.edit(PAY)
        world.peer.bash(f"git commit -qm pay {PAY} && git push -q")
        world.sh("git reset -q --soft HEAD~")
        commits = f"git commit -m tax {TAX}", "git commit -am all", "collision-guard commit -m mine"
        hooks_before(world, *commits, "git push", "git push --force", "pkill -f no-such-program")


def grow_tree(world, count):
    for number in range(count):
        path = world.root / f"tree/d{number // 100}/f{number}.txt"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(str(number))
    time.sleep(1.1)  # or git would take each file for one that changed as it was added, and read it every time
    world.sh("git config gc.auto 0 && git add tree && git commit -qm tree")


def commit():
    """`commit` through the plugin's launcher against `git commit` of the same two files, beside a peer's work."""
    row("ms to commit two files", "guard", "git", "ratio")
    for count in 10, scaled(50_000):
        with scratch() as world:
            grow_tree(world, count)
            agent, pairs = world.session(), []
            commands = [LAUNCHER, "commit", "-m", "ours", "--session", agent.id], ["git", "commit", "-mplain", PAY, TAX]
            for number in range(scaled(15)):
                pairs.append([])
                for command in commands:
                    for name in PAY, TAX:
                        agent.edit(name, f"added {number} {len(pairs[-1])}")
                    pairs[-1].append(command_time(world, command))
                    assert world.sh("git status --porcelain").stdout == f" M {CART}\n"
            ours, theirs = map(statistics.median, zip(*pairs))
            row(f"among {count:,} files", ours, theirs, ours / theirs)


def git():
    """The hook before a sweeping git command, in a repository of 50,000 files."""
    with scratch() as world:
        grow_tree(world, scaled(50_000))
        door = Door(world, "inside")
        row(f"ms in {scaled(50_000):,} files", "guard", "git status", "ratio")
        for command in (
            "git stash",
            "git reset --hard",
            "git clean -fd",
            "git add -A && git commit -m x",
            "git stash -u",
        ):
            pairs = []
            for number in range(scaled(15)):
                door.session = f"{command} {number}"
                pairs.append((door.before(command)[0], command_time(world, ["git", "status"])))
            ours, theirs = map(statistics.median, zip(*pairs))
            row(command, ours, theirs, ours / theirs)


def memory():
    """The resident server's memory as calls go by, and its use of the processor when idle."""
    with scratch() as world:
        door = Door(world, "server")
        proc = Path(f"/proc/{door.process.pid}")

        def resident():
            return int((proc / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / MB

        row("resident server, after", "MB")
        row("its start", resident())
        calls = 0
        for mark in map(scaled, (1000, 10_000, 50_000, 100_000)):
            while calls < mark:
                door.play(EVERYDAY[calls % len(EVERYDAY)] if calls % 500 else "git sweep", calls)
                calls += 1
            row(f"{mark:,} calls", resident())
        door.play("1 MB Write", 0)
        row("a Write of 1 MB", resident())
        spent = int((proc / "schedstat").read_text().split()[0])
        time.sleep(scaled(5))
        row(f"ms of CPU in {scaled(5)} idle seconds", (int((proc / "schedstat").read_text().split()[0]) - spent) / 1e6)
        door.close()


PARTS = {
    part.__name__: part
    for part in (doors, start, shared, large, edits, held, sessions, script, before, commit, git, ledger, memory)
}

if __name__ == "__main__":
    listing = "parts:\n" + "\n".join(f"  {name:10}{part.__doc__}" for name, part in PARTS.items())
    parser = argparse.ArgumentParser(description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("parts", nargs="*", metavar="PART")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"no part is named {unknown[0]}; there are {', '.join(PARTS)}")
    QUICK = arguments.quick
    print(f"Python {platform.python_version()}, {platform.system()} {platform.machine()}, {os.cpu_count()} cores")
    for name in arguments.parts or PARTS:
        print(f"\n[{name}]", flush=True)
        PARTS[name]()
