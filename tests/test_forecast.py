"""The server answers the end of a calm batch before it records it, and all comes out as through the command door."""

import json
import os
import sqlite3
from contextlib import closing, contextmanager

import pytest
from mishaps import rescued, restored, start_with
from world import CART, LINES, PAY, TAX, Reply, restore_id

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX links and file modes")

# Runs before the guard. No forecast grows old by itself, so a slow machine changes nothing. Files in the world's folder
# steer it: `hold` stops the server just after a reply, `late` makes it two seconds later, and `full` lets no weave be
# written.
STEERED = """
import errno, os, sys, time
sys.path.append(sys.argv[1])
import collision_guard as guard
folder, emit, write_private, monotonic = os.path.dirname(sys.argv[2]), guard.emit, guard.write_private, time.monotonic
def is_on(name):
    return os.path.exists(f"{folder}/{name}")
def held(*given):
    holds = is_on("hold")
    emit(*given)
    while holds and is_on("hold"):
        time.sleep(0.001)
def limited(path, *given, **more):
    if is_on("full") and "/versions/" in path:
        raise OSError(errno.ENOSPC, "No space left on device")
    return write_private(path, *given, **more)
guard.emit, guard.write_private = held, limited
if sys.argv[3:] == ["serve"]:
    time.monotonic = lambda: 2 * is_on("late") + monotonic() / 1000
"""


@pytest.fixture(autouse=True)
def steered(rough):
    start_with(rough, STEERED)


def send(agent, name, **fields):
    """Sends an event to the server, waits for nothing, and returns the request's id."""
    payload = {"hook_event_name": name, "session_id": agent.id, "agent_id": agent.agent, "cwd": str(agent.cwd)}
    params, number = {"name": "hook", "arguments": {**payload, **fields}}, next(agent.world.numbers)
    agent.host.stdin.write(json.dumps({"id": number, "method": "tools/call", "params": params}).encode() + b"\n")
    agent.host.stdin.flush()
    return number


@contextmanager
def held_after(agent, name, **fields):
    """Gives the reply to an event. Within the block the server has yet to do what it does after that reply."""
    if agent.world.door == "command":
        yield Reply(agent.event(name, **fields))
        return
    (agent.world.folder / "hold").touch()
    try:
        send(agent, name, **fields)
        yield Reply(*(block["text"] for block in json.loads(agent.host.stdout.readline())["result"]["content"]))
    finally:
        (agent.world.folder / "hold").unlink()
    assert agent.rpc("ping", {})["result"] == {}


def end_batch(agent):
    """Returns the reply, whose `is_early` says that it came before the event was handled."""
    handled = agent.world.state / "ran/claude server batch"
    handled.unlink(missing_ok=True)
    with held_after(agent, "PostToolBatch") as reply:
        reply.is_early = not handled.exists()
    return reply


def edit_call(agent, name, old="line 05\n", new="mine\n"):
    given = {"file_path": str(agent.cwd / name), "old_string": old, "new_string": new}
    return {"tool_name": "Edit", "tool_input": given, "tool_use_id": f"call-{next(agent.world.numbers)}"}


def rows(world, table, columns="*"):
    with closing(sqlite3.connect(world.state / "ledger.sqlite")) as ledger:
        (number,) = ledger.execute("PRAGMA user_version").fetchone()
        return ledger.execute(f"SELECT {columns} FROM {table}{number}").fetchall()


def added(agent):
    """The lines that are the agent's to commit."""
    return [line[1:] for line in agent.guard("diff").stdout.splitlines() if line[:1] == "+" and line[:3] != "+++"]


# A calm batch is answered first


@pytest.mark.parametrize(
    ("before", "act"),
    [
        pytest.param(":", lambda me: me.swap(PAY, "line 05", "mine", ends_batch=False), id="edit"),
        pytest.param(":", lambda me: me.write("new.py", ends_batch=False), id="new file"),
        pytest.param(f"chmod +x {PAY}", lambda me: me.edit(PAY, "mine", ends_batch=False), id="program", marks=posix),
        pytest.param(f"ln -s {PAY} link", lambda me: me.edit("link", "mine", ends_batch=False), id="link", marks=posix),
    ],
)
def test_a_calm_write_is_answered_first_and_recorded_next(w, before, act):
    w.sh(before)
    me, peer = w.sessions(2)
    act(me)
    reply = end_batch(me)
    assert reply.is_early and reply.silent
    assert (rows(w, "OpenCall"), rows(w, "Claim", "confirmed"), added(me)) == ([], [(1,)], ["mine"])
    assert peer.write(rows(w, "Claim", "path")[0][0]).denial


def test_an_edit_that_the_host_fits_to_crlf_is_answered_first(w):
    me, text = w.session(), LINES.replace("\n", "\r\n")
    (w.root / PAY).write_bytes(text.encode())
    me.event("PreToolUse", **edit_call(me, PAY))
    (w.root / PAY).write_bytes(text.replace("line 05", "mine").encode())
    assert end_batch(me).is_early
    assert rows(w, "Work", "added, removed") == [(1, 1)]


def test_a_read_is_answered_first(w):
    me = w.session()
    me.event("PostToolBatch")
    me.call("Read", {"file_path": str(w.root / PAY)}, ends_batch=False)
    assert end_batch(me).is_early


def test_two_edits_in_turn_are_answered_first_and_both_recorded(w):
    me = w.session()
    me.edit(PAY, "one", read=False, ends_batch=False)
    me.edit(CART, "two", read=False, ends_batch=False)
    assert end_batch(me).is_early
    assert sorted(added(me)) == ["one", "two"]


def test_what_the_person_saves_after_the_reply_is_not_the_calls(w):
    me = w.session()
    me.write(PAY, LINES + "mine\n", ends_batch=False)
    with held_after(me, "PostToolBatch"):
        (w.root / PAY).write_bytes(b"the person's\n" + (w.root / PAY).read_bytes())
    assert added(me) == ["mine"]


def test_a_denial_in_a_batch_that_is_answered_first_counts_as_read(w):
    holder, me = w.sessions(2)
    holder.edit(PAY)
    me.read(PAY)
    assert me.edit(PAY, read=False, ends_batch=False).denial
    me.edit(CART, read=False, ends_batch=False)
    assert end_batch(me).is_early
    assert not me.edit(PAY, read=False).denial


def test_requests_sent_back_to_back_get_one_reply_each_in_order(w):
    me, numbers = w.session(), []
    for name in PAY, CART, TAX:
        read = {"tool_name": "Read", "tool_input": {"file_path": str(w.root / name)}}
        numbers += [send(me, "PostToolUse", **read), send(me, "PostToolBatch")]
        numbers += [send(me, "PreToolUse", **edit_call(me, name, new="line 05\n")), send(me, "PostToolBatch")]
    assert [json.loads(me.host.stdout.readline())["id"] for _ in numbers] == numbers
    assert me.rpc("ping", {})["result"] == {}


# A batch with something to tell, or that went otherwise, is recorded first


def test_a_write_over_a_peers_lines_is_told_in_its_own_batch(w):
    holder, me = w.sessions(2)
    holder.write("saved.txt", "precious words\n")
    assert me.write("saved.txt").denial
    me.write("saved.txt", ends_batch=False)
    assert restored(w, restore_id(end_batch(me).notes)) == "precious words\n"


def test_a_twin_in_another_worktree_is_told_in_its_own_batch(w):
    peer, me = w.session(w.worktree("other")), w.session()
    peer.edit(PAY)
    peer.read(PAY)  # so that no second look at it takes a tick
    me.edit(PAY, ends_batch=False)
    assert "other" in end_batch(me).notes


def test_a_message_sent_while_the_call_runs_comes_with_its_batch(w):
    me, peer = w.sessions(2)
    me.edit(PAY)
    me.edit(CART, ends_batch=False)
    assert peer.guard("message", PAY, "are you done?").returncode == 0
    assert "are you done?" in end_batch(me).notes


@pytest.mark.parametrize("is_late", [False, True], ids=["before the call", "during a long call"])
def test_work_that_the_person_took_back_is_told_in_the_same_batch(w, is_late):
    me = w.session()
    me.edit(PAY)
    if not is_late:
        (w.root / PAY).write_bytes(LINES.encode())
    me.edit(CART, read=False, ends_batch=False)
    if is_late:
        (w.root / PAY).write_bytes(LINES.encode())
        (w.folder / "late").touch()
    assert restored(w, restore_id(end_batch(me).notes)) == LINES + "edited\n"


@pytest.mark.parametrize("lines", [[], ["mine", "formatted"]], ids=["refused", "formatted"])
def test_a_file_that_is_not_as_foretold_is_recorded_as_it_is(w, lines):
    me = w.session()
    me.event("PreToolUse", **edit_call(me, PAY, "line 39\n", "line 39\nmine\n"))
    (w.root / PAY).write_bytes("\n".join([*LINES.splitlines(), *lines, ""]).encode())
    assert not end_batch(me).is_early
    assert (added(me), rows(w, "Claim", "confirmed")) == (lines, [(1,)] if lines else [])


def test_two_edits_at_once_are_recorded_first(w):
    me = w.session()
    for name in PAY, CART:
        me.event("PreToolUse", **edit_call(me, name))
    for name in PAY, CART:
        (w.root / name).write_bytes(LINES.replace("line 05", "mine").encode())
    assert not end_batch(me).is_early
    assert added(me) == ["mine", "mine"]


def test_a_subagents_forecast_does_not_answer_for_its_parent(w):
    me, peer = w.sessions(2)
    me.edit(PAY)
    peer.guard("message", PAY, "are you done?")
    me.subagent().edit(CART, ends_batch=False)
    assert "are you done?" in end_batch(me).notes


# Both doors come to the same


def test_a_subagent_that_stops_during_a_peers_edit_leaves_its_lines_to_its_parent(each_door):
    parent, me, third = each_door.sessions(3)
    child = parent.subagent()
    child.swap(PAY, "line 30", "the child's")
    assert me.edit(PAY).denial
    me.edit(PAY, read=False, ends_batch=False)
    child.end()
    me.event("PostToolBatch")
    me.end()
    assert third.bash(f"git checkout -- {PAY}", run=False).denial
    assert third.edit(PAY, read=False).denial


@pytest.mark.parametrize("free", [lambda peer: peer.end(), lambda peer: peer.guard("release")], ids=["end", "release"])
def test_a_file_that_a_peer_frees_during_the_call_is_told_in_the_same_batch(each_door, free):
    holder, me = each_door.sessions(2)
    holder.guard("claim", PAY)
    assert me.edit(PAY).denial
    me.edit(CART, ends_batch=False)
    free(holder)
    assert "free" in Reply(me.event("PostToolBatch")).notes


def test_a_file_that_is_free_is_told_even_if_the_next_edit_of_it_is_refused(each_door):
    holder, me = each_door.sessions(2)
    holder.guard("claim", PAY)
    assert me.edit(PAY).denial
    holder.guard("release")
    me.event("PreToolUse", **edit_call(me, PAY))
    me.event("PostToolBatch")
    assert "free" in me.heard


def test_an_edit_is_not_looked_at_while_it_is_half_written(each_door):
    holder, me = each_door.sessions(2)
    holder.swap(PAY, "line 30", "the holder's")
    me.swap(PAY, "line 01", "first")
    text = each_door.text(PAY)
    with held_after(me, "PreToolUse", **edit_call(me, PAY, new="second\n")):
        (each_door.root / PAY).write_bytes(b"")  # as it is between the open and the write
    (each_door.root / PAY).write_bytes(text.replace("line 05", "second").encode())
    reply = Reply(me.event("PostToolBatch"))
    assert (added(holder), added(me)) == (["the holder's"], ["first", "second"])
    assert reply.silent and holder.read(CART).silent and not rescued(each_door)


@pytest.mark.parametrize("door", ["server", "command"])
def test_a_full_disk_does_not_cost_a_second_denial(rough, door):
    rough.door = door
    holder, me = rough.sessions(2)
    holder.edit(PAY)
    me.read(PAY)
    assert me.edit(PAY, read=False, ends_batch=False).denial
    me.edit(CART, read=False, ends_batch=False)
    (rough.folder / "full").touch()
    me.event("PostToolBatch")
    assert not me.edit(PAY, read=False).denial
