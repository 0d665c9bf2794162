"""A hook is killed, or the disk is full or read-only: no call is blocked, no copy is lost, and it recovers unaided."""

import json
import os
import random
import shutil
import signal
import sys
import threading
from contextlib import suppress

import pytest
from mishaps import (
    DIE_AT_A_STEP,
    assert_guards,
    assert_not_trapped,
    assert_sound,
    lose_a_version,
    rescued,
    restored,
    start_with,
    write_call,
)
from world import CART, PAY, TAX, restore_id

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, limits and file modes")

# Each prelude runs in the guard's process, before the guard.
WRITE_PID = """
import os, sys
with open(f"{os.path.dirname(sys.argv[2])}/child-of-{os.getppid()}", "w") as file:
    file.write(str(os.getpid()))
"""
# The limit follows a file, so that the disk can fill up and be emptied under a running server.
LIMITED_DISK = """
import os, resource, sys, time
room, monotonic = os.path.dirname(sys.argv[2]) + "/room", time.monotonic
def limited():
    most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    with open(room) as file:
        resource.setrlimit(resource.RLIMIT_FSIZE, (int(file.read() or most), most))
    return monotonic()
time.monotonic = limited
"""
# Without its capabilities, root is bound by file modes like any owner.
BOUND_BY_MODES = """
import ctypes, os
if os.getuid() == 0:
    assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
"""


@pytest.fixture(params=["server", "command"])
def world(request, rough):
    rough.door = request.param
    return rough


# kill -9


def killed_at(step, agent, event, fields):
    """Sends the event to a command hook that dies before that change to the disk. False if it made fewer."""
    payload = {"hook_event_name": event, "session_id": agent.id, "cwd": str(agent.cwd), **fields}
    done = agent.world.guard(stdin=json.dumps(payload), env={"CLAUDE_PID": str(agent.host.pid), "DIE_AT": str(step)})
    assert done.returncode in (0, -signal.SIGKILL) and not done.stderr.strip(".")
    return done.returncode != 0


@posix
@pytest.mark.parametrize("moment", ["own write", "before overwrite", "after overwrite", "finding a loss"])
def test_a_hook_killed_at_each_step_in_turn_loses_no_version(w, moment):
    start_with(w, DIE_AT_A_STEP)
    holder, other = w.sessions(2)
    step, died = 0, True
    while died:
        step += 1
        name, text = f"file{step}.txt", f"precious{step} words{step}\n"
        path, fields = w.root / name, write_call(w, name)
        if moment == "own write":
            holder.event("PreToolUse", **fields)
            path.write_text(text)
            died = killed_at(step, holder, "PostToolUse", fields)
            holder.event("PostToolBatch")
        else:
            holder.write(name, text)
        assert other.write(name, "something else\n").denial
        if moment == "own write":
            assert not other.retry().denial
        elif moment == "finding a loss":
            path.unlink()
            died = killed_at(step, holder, "PostToolBatch", {})
        elif moment == "before overwrite":
            died = killed_at(step, other, "PreToolUse", fields)
            path.write_text("something else\n")
            other.event("PostToolUse", **fields)
        else:
            other.event("PreToolUse", **fields)
            path.write_text("something else\n")
            died = killed_at(step, other, "PostToolUse", fields)
        other.event("PostToolBatch")
        holder.read("README.md")
        assert text in rescued(w), f"killed at step {step}"
    print(f"{step - 1} kills")
    assert step > 5
    assert_sound(w)


@posix
def test_a_hook_killed_at_each_step_of_making_the_ledger_leaves_one_that_works(w):
    start_with(w, DIE_AT_A_STEP)
    holder, other = w.sessions(2)
    step, died = 0, True
    while died:
        step += 1
        shutil.rmtree(w.state)
        died = killed_at(step, holder, "PreToolUse", write_call(w, PAY))
        assert_guards(holder, other)
        assert w.faults() == []
    print(f"{step - 1} kills")
    assert step > 5


@posix
def test_servers_killed_at_random_moments_leave_the_ledger_sound(w):
    start_with(w, WRITE_PID)
    holder, other = w.sessions(2)
    saved, chance = lose_a_version(holder, other), random.Random(1)
    for number in range(15):
        victim = w.session(start=False)
        victim.write(f"victim{number}.txt")
        server = int((w.folder / f"child-of-{victim.host.pid}").read_text())
        killer = threading.Timer(chance.uniform(0, 0.03), os.kill, (server, signal.SIGKILL))
        killer.start()
        with pytest.raises((json.JSONDecodeError, BrokenPipeError)):
            while True:
                victim.write(f"shared{next(w.numbers) % 3}.txt", f"text {next(w.numbers)}\n")
        killer.join()
        victim.host.wait()
        with suppress(BrokenPipeError):
            victim.host.stdin.close()
        assert not other.edit(f"victim{number}.txt").denial
        assert_guards(holder, other)
    assert_sound(w)
    assert restored(w, saved) == "precious words\n"


@posix
def test_a_restore_killed_at_each_step_keeps_both_versions(w):
    """What it replaces is the person's, in a file in which no session has work."""
    start_with(w, DIE_AT_A_STEP)
    saved = lose_a_version(*w.sessions(2))
    step, died = 0, True
    while died:
        step += 1
        w.sh(f"echo {step} > saved.txt && git add . && git commit -qm {step}")
        w.guard("status")
        (w.root / "saved.txt").write_text(f"present{step}\n")
        done = w.guard("restore", saved, "--force", env={"DIE_AT": str(step)})
        assert done.returncode in (0, -signal.SIGKILL), done.stderr
        died = done.returncode != 0
        assert w.text("saved.txt") in ("precious words\n", f"present{step}\n")
        assert saved in w.guard("restore").stdout  # as the person would look for it
        assert {"precious words\n", f"present{step}\n"} <= {w.text("saved.txt"), *rescued(w)}
    print(f"{step - 1} kills")
    assert step > 5


# A full disk, and a folder that cannot be written


@posix
@pytest.mark.parametrize("room", [0, 600, 20_000, 70_000])
def test_a_full_disk_traps_nobody_and_costs_no_saved_copy(world, room):
    start_with(world, LIMITED_DISK)
    (world.folder / "room").write_text("")
    holder, other = world.sessions(2)
    saved = lose_a_version(holder, other)
    holder.write(CART, "large " * 30_000)
    (world.folder / "room").write_text(str(room))
    assert_not_trapped(other, CART)
    assert_not_trapped(holder, TAX)
    (world.folder / "room").write_text("")
    assert_guards(holder, other)
    assert_sound(world)
    assert restored(world, saved) == "precious words\n"


@posix
def test_a_version_that_was_overwritten_while_the_disk_was_full_can_be_had_back(rough):
    start_with(rough, LIMITED_DISK)
    (rough.folder / "room").write_text("")
    holder, other = rough.sessions(2)
    holder.write(CART, "large " * 100_000)
    (rough.folder / "room").write_text("300000")  # enough for the ledger and not for a second copy
    assert other.write(CART).denial and not other.retry().denial
    (rough.folder / "room").write_text("")
    other.read(PAY)
    holder.read(PAY)
    assert restored(rough, restore_id(holder.heard)) == "large " * 100_000


@posix
def test_a_copy_that_cannot_be_made_yet_stops_no_other_check(rough):
    start_with(rough, LIMITED_DISK)
    (rough.folder / "room").write_text("")
    holder, other, third = rough.sessions(3)
    holder.write(PAY)
    holder.write(CART, "large " * 100_000)
    (rough.folder / "room").write_text("300000")
    assert other.write(CART).denial and not other.retry().denial
    rough.later(10)
    assert third.write(PAY).denial
    assert not [path for path in rough.state.glob("rescue/*/*") if path.stat().st_size == 300_000]


@posix
def test_a_restore_onto_a_full_disk_changes_nothing(rough):
    start_with(rough, LIMITED_DISK)
    (rough.folder / "room").write_text("")
    saved = lose_a_version(*rough.sessions(2))
    for room in (0, 12, 100):
        (rough.folder / "room").write_text(str(room))
        done = rough.guard("restore", saved)
        assert done.returncode == 1 and "Traceback" not in done.stderr
        assert rough.text("saved.txt") == "other text\n" and not list(rough.root.glob(".collision*"))


def begin(world):
    """A new session, and the line that its start shows the person."""
    agent = world.session(start=False)
    payload = {"hook_event_name": "SessionStart", "session_id": agent.id, "cwd": str(world.root), "source": "startup"}
    done = world.guard(stdin=json.dumps(payload), env={"CLAUDE_PID": str(agent.host.pid)})
    assert (done.returncode, done.stderr) == (0, "")
    return agent, json.loads(done.stdout or "{}").get("systemMessage", "")


@posix
@pytest.mark.parametrize("what", ["-R .", ".", "ledger.sqlite", "-R rescue versions", "-R ran", "log.txt"])
def test_a_read_only_state_folder_traps_nobody_and_costs_no_saved_copy(world, what):
    if os.getuid() == 0 and sys.platform != "linux":
        pytest.skip("root ignores file modes, and only Linux lets it give that up")
    start_with(world, BOUND_BY_MODES)
    holder, other = world.sessions(2)
    saved = lose_a_version(holder, other)
    holder.write(CART)
    flags, _, names = what.partition(" ") if what.startswith("-") else ("", "", what)
    world.sh(f"chmod {flags} a-w {names}", world.state)
    try:
        late, alert = begin(world)
        assert ("cannot work" in alert) == (what in ("-R .", "ledger.sqlite"))
        assert_not_trapped(late, CART)
        assert_not_trapped(other, CART)
    finally:
        world.sh("chmod -R u+w .", world.state)
    assert_guards(late, other)
    assert_sound(world)
    assert restored(world, saved) == "precious words\n"


def test_a_file_in_the_place_of_the_state_folder_blocks_nothing(world):
    world.state.parent.mkdir(parents=True)
    world.state.write_text("a person's file")
    (holder, alert), (other, _) = begin(world), begin(world)
    assert "cannot work" in alert and "selftest" in alert
    assert holder.write(PAY).silent and other.write(PAY).silent
    assert world.state.read_text() == "a person's file"
    world.state.unlink()
    assert_guards(holder, other)
