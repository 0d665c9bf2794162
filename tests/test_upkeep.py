"""The state folder stays bounded over a month of heavy use.

The guard runs in this process, under a patched clock. UPKEEP_ROUNDS=40 makes the days busier, and -s shows the sizes.
"""

import itertools
import json
import os
import random
import re
import sqlite3
import time
from contextlib import closing

import pytest
from world import CART, PAY, TAX, restore_id

import collision_guard as guard

ROUNDS = int(os.environ.get("UPKEEP_ROUNDS", 1))  # for each short session
HOUR, DAY = 3600, 86400


class Machine:
    """Sends events straight to the server's code."""

    def __init__(self, world, monkeypatch):
        self.world, self.numbers, self.sh = world, itertools.count(), world.sh
        self.now = time.time()
        for name, value in world.env.items():
            monkeypatch.setenv(name, value)
        for name in [name for name in os.environ if name.startswith(("COLLISION_GUARD", "CLAUDE", "XDG", "GIT_DIR"))]:
            monkeypatch.delenv(name)
        monkeypatch.setattr(time, "time", lambda: self.now)
        monkeypatch.setattr(os, "fsync", lambda handle: None)
        self.server = guard.Server()

    def send(self, session, event, **fields):
        payload = {"hook_event_name": event, "session_id": session[0], "agent_id": session[1], **fields}
        reply = self.server.result(
            "tools/call", {"name": "hook", "arguments": {"cwd": str(self.world.root), **payload}}
        )
        return json.dumps(reply)

    def call(self, session, tool, given, work=lambda: None, insist=True):
        fields = {"tool_name": tool, "tool_input": given, "tool_use_id": f"call-{next(self.numbers)}"}
        denied = "permissionDecision" in self.send(session, "PreToolUse", **fields)
        if not denied:
            work()
            self.send(session, "PostToolUse", **fields)
        self.send(session, "PostToolBatch")
        if denied and insist:
            self.call(session, tool, given, work, False)

    def write(self, session, path, size=4000, insist=True):
        text = f"word{next(self.numbers)} ".ljust(20) * (size // 20)
        self.call(session, "Write", {"file_path": str(path)}, lambda: path.write_text(text), insist)

    def sizes(self):
        """Bytes of each part of the state folder, and rows of each table."""
        state, sizes = self.world.state, {}
        for part in state.iterdir():
            files = [path for path in (part, *part.rglob("*")) if path.is_file()]
            name = "log" if part.name.startswith("log") else part.name
            sizes[name] = sizes.get(name, 0) + sum(path.stat().st_size for path in files)
        with closing(sqlite3.connect(state / "ledger.sqlite")) as ledger:
            for (table,) in ledger.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall():
                name = re.sub(r"\d+$", "", table)  # less its format number
                (sizes[f"{name} rows"],) = ledger.execute(f"SELECT count(*) FROM {table}").fetchone()
        return sizes


@pytest.fixture
def machine(w, monkeypatch):
    machine = Machine(w, monkeypatch)
    yield machine
    machine.server.ledger.close()


def live_a_day(machine, day, chance):
    """Four short sessions, each with a subagent, beside one that never ends. One of the four never says goodbye."""
    root, scratch, veteran = machine.world.root, machine.world.folder / "scratch", ("veteran", "")
    scratch.mkdir(exist_ok=True)
    for shift in range(4):
        session = (f"day{day}-shift{shift}", "")
        helper = (session[0], "helper")
        machine.send(session, "SessionStart")
        for _ in range(ROUNDS):
            shared, number = root / f"src/module{chance.randrange(50)}.py", next(machine.numbers)
            machine.call(veteran, "Read", {"file_path": str(shared)})
            machine.write(session, shared)
            machine.write(veteran, shared)
            machine.write(helper, root / f"src/made{number}.py")
            machine.write(veteran, root / f"src/made{number}.py", insist=False)
            machine.write(veteran, scratch / f"output{number}.txt")
            machine.call(session, "Bash", {"command": "make test"})
            machine.call(veteran, "mcp__tracker__update_issue", {"id": number})
            machine.now += 2 * HOUR / ROUNDS
        machine.send(helper, "SubagentStop")
        if shift:
            machine.send(session, "SessionEnd")
    machine.call(
        veteran,
        "Bash",
        {"command": "git add -A; git commit -m day"},
        lambda: machine.sh("git add -A; git commit -qm day"),
    )
    machine.now += 16 * HOUR


def test_the_state_folder_stops_growing_though_one_session_lives_all_month(machine):
    chance, weeks = random.Random(1), []
    for day in range(35):
        live_a_day(machine, day, chance)
        if day % 7 == 6:
            weeks.append(machine.sizes())
    for name in sorted(weeks[-1]):
        print(f"{name:24}", *(f"{week.get(name, 0):>11,}" for week in weeks))
    assert weeks[0]["rescue"] > 0
    # A stopped subagent's row says whose its lines are, so it lasts as long as they may: four weeks.
    earlier, last = {**weeks[2], "Actor rows": weeks[3]["Actor rows"]}, weeks[-1]
    assert last["Actor rows"] < earlier["Actor rows"] + 10
    grown = {name: (earlier[name], size) for name, size in last.items() if size > 1.2 * earlier[name] + 10}
    assert set(grown) <= {"log"}, grown
    assert last["log"] < 2.1 * guard.MB


def test_a_month_of_silence_leaves_next_to_nothing(machine):
    live_a_day(machine, 0, random.Random(1))
    machine.send(("veteran", ""), "SessionEnd")
    machine.send(("day0-shift0", ""), "SessionEnd")
    for days in 10, 10, 9, 1:
        machine.now += days * DAY
        machine.send(("newcomer", ""), "UserPromptSubmit")
    sizes = machine.sizes()
    assert sizes["rescue"] == sizes["versions"] == 0
    assert {name: size for name, size in sizes.items() if name.endswith("rows") and size} == {
        "State rows": 1,
        "Actor rows": 1,
    }


def test_copies_keep_to_their_total_sizes_and_the_newest_stay(machine, monkeypatch):
    monkeypatch.setattr(guard, "MAX_RESCUED", 500_000)
    monkeypatch.setattr(guard, "MAX_VERSIONS", 500_000)
    for number in range(30):
        machine.write(("one", ""), machine.world.root / f"file{number}.txt", 100_000)
        last = machine.world.text(f"file{number}.txt")
        machine.write(("two", ""), machine.world.root / f"file{number}.txt", 100_000)
        machine.now += 1
    machine.now += 2 * HOUR
    saved = restore_id(machine.send(("one", ""), "UserPromptSubmit"))
    sizes = machine.sizes()
    assert 0 < sizes["rescue"] < 510_000 and 0 < sizes["versions"] <= 500_000
    assert machine.world.guard("restore", saved).returncode == 0
    assert machine.world.text("file29.txt") == last


@pytest.mark.parametrize("room", [1, 2, 3])
def test_lost_work_is_the_last_to_make_room_and_lines_that_were_built_on_come_next(w, monkeypatch, room):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "precious"), a.swap(CART, "line 05", "dear")
    (w.root / TAX).write_text("the person's\n")
    b.insist(b.bash(f"git checkout {PAY}"))  # the oldest, which would otherwise go first
    b.swap(CART, "dear", "dearer")
    b.insist(b.bash(f"git checkout {TAX}"))
    monkeypatch.setattr(guard, "MAX_LOSSES", room)
    guard.prune_losses(w.state.as_posix(), 0)
    kept = {path for loss in guard.all_losses(w.state.as_posix()) for path in loss.paths()}
    assert kept == {(w.root / name).as_posix() for name in (PAY, CART, TAX)[:room]}


def test_a_saved_copy_lasts_seven_days_and_not_much_longer(w):
    holder, other = w.sessions(2)
    holder.write(PAY, "precious words\n")
    assert other.write(PAY).denial and not other.retry().denial
    saved = restore_id(holder.read("README.md").notes)
    for hours, is_kept in ((100, True), (165, True), (167, True), (170, None), (172, False)):
        w.later(hours * 60)
        holder.read("README.md")
        assert is_kept in (None, saved in w.guard("restore").stdout)


def test_what_an_interrupted_save_left_is_cleared_after_a_week(w):
    a = w.session()
    litter = [w.state / "rescue/cafe0123/1-0.saved", w.state / "versions/0123456789abcdef"]
    for path in litter:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("half")
    a.read("README.md")
    assert all(path.exists() for path in litter)
    for days in 8, 9:
        w.later(days * 24 * 60)
        a.read("README.md")
    assert not any(path.exists() for path in litter)
