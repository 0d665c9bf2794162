"""Ways to make the guard's own process or state fail, and what must hold afterwards."""

import json
import re
import sqlite3
from contextlib import closing

from world import GUARD, restore_id

# Runs before the guard, and kills it just before the step that DIE_AT numbers. It prints a dot for each step reached.
# A step is a change to a file, or the start or the end of a transaction, whichever code makes it.
DIE_AT_A_STEP = """
import os, sqlite3, sys
steps, connect = 0, sqlite3.connect
def step():
    global steps
    steps += 1
    os.write(2, b".")
    if steps == int(os.environ["DIE_AT"]):
        os.kill(os.getpid(), 9)
def traced(*given, **more):
    connection = connect(*given, **more)
    def trace(text):
        verb = text.split()[0].upper()
        if verb == "COMMIT" or not (connection.in_transaction or verb in ("SELECT", "PRAGMA")):
            step()
    connection.set_trace_callback(trace)
    return connection
def until_written(frame, event, function):
    if event == "c_call" and function.__name__ == "write" and function is not os.write:
        sys.setprofile(None)
        step()
def audit(event, given):
    writes = event == "open" and given[2] & (os.O_WRONLY | os.O_RDWR) and given[0] != os.devnull
    if writes and isinstance(given[0], str):
        step()
        sys.setprofile(until_written)
    elif event in ("os.rename", "os.remove", "os.link", "os.mkdir", "os.rmdir"):
        step()
if "DIE_AT" in os.environ:
    sqlite3.connect = traced
    sys.addaudithook(audit)
"""


def alter_ledger(world, statement):
    """Runs SQL in which a table is named without its format number, as in `DELETE FROM {Claim}`."""
    with closing(sqlite3.connect(world.state / "ledger.sqlite")) as ledger:
        (number,) = ledger.execute("PRAGMA user_version").fetchone()
        ledger.executescript(re.sub(r"\{(\w+)\}", rf"\g<1>{number}", statement))


def write_call(world, name):
    given = {"file_path": str(world.root / name), "content": "text"}
    return {"tool_name": "Write", "tool_input": given, "tool_use_id": f"call-{next(world.numbers)}"}


def start_with(world, prelude):
    plain = world.command
    world.command = lambda *words: [prelude + word if word == GUARD else word for word in plain(*words)]


def lose_a_version(holder, other):
    """Returns the ID that it is saved as."""
    holder.write("saved.txt", "precious words\n")
    assert other.write("saved.txt", "other text\n").denial
    assert not other.retry().denial
    holder.read("README.md")
    return restore_id(holder.heard)


def restored(world, name):
    target = world.folder / f"restored-{next(world.numbers)}"
    done = world.guard("restore", name, "--to", target)
    assert (done.returncode, done.stderr) == (0, "")
    return target.read_text()


def rescued(world):
    """The saved version of every file that a manifest names."""
    copies = [
        (manifest.parent, file["copies"]["saved"])
        for manifest in world.state.glob("rescue/*/*.json")
        for file in json.loads(manifest.read_text())["files"]
    ]
    return [(folder / name).read_text() for folder, (name, mode, _) in copies if mode]


def assert_guards(holder, other):
    """All three promises hold for a new file, with no fault on the way."""
    world, name = holder.world, f"new-{next(holder.world.numbers)}.txt"
    faults = world.faults()
    assert not holder.write(name, f"kept {name}\n").denial
    assert name in other.write(name, "something else entirely\n").denial
    assert not other.retry().denial
    holder.read("README.md")
    assert f"kept {name}\n" in rescued(world)
    assert world.faults() == faults


def assert_not_trapped(agent, name):
    assert not (agent.write(name, f"version {next(agent.world.numbers)}\n").denial and agent.retry().denial)


def assert_sound(world):
    with closing(sqlite3.connect(world.state / "ledger.sqlite")) as ledger:
        assert ledger.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    assert not (world.state / "damaged").exists()
