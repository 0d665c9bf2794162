"""Many processes want one thing at the same moment: one gets it, and every one of them is checked."""

import json
import os
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from world import PAY, Reply, restore_id

import collision_guard as guard

RACERS = 32
ROUNDS = int(os.environ.get("RACE_ROUNDS", 15))  # 100 after a change to how the ledger is opened or locked


def together(racers, act):
    gate = threading.Barrier(len(racers))

    def run(racer):
        gate.wait(timeout=120)
        return act(racer)

    with ThreadPoolExecutor(len(racers)) as pool:
        return list(pool.map(run, racers))


def warm(world, count):
    """Sessions whose servers are up and have yet to touch the ledger."""
    agents = [world.session(start=False) for _ in range(count)]
    for agent in agents:
        agent.rpc("ping", {})
    return agents


def wish_to_write(world, name):
    given = {"file_path": str(world.root / name), "content": "mine\n"}
    return {"tool_name": "Write", "tool_input": given, "tool_use_id": f"call-{next(world.numbers)}"}


def race(agents, name):
    """Returns those that were let through."""
    replies = together(agents, lambda agent: Reply(agent.event("PreToolUse", **wish_to_write(agent.world, name))))
    return [agent for agent, reply in zip(agents, replies) if not reply.denial]


def test_one_of_32_servers_wins_each_round_from_no_ledger(w):
    agents = warm(w, RACERS)
    for number in range(ROUNDS):
        shutil.rmtree(w.state, ignore_errors=True)
        winners = race(agents, PAY)
        assert (number, len(winners), w.faults()) == (number, 1, [])


def test_one_of_32_servers_wins_each_round_on_a_ledger_in_use(w):
    agents = warm(w, RACERS)
    for number in range(ROUNDS // 2):
        winners = race(agents, f"new{number}.py")
        assert (number, len(winners)) == (number, 1)


def test_one_of_32_fresh_command_hooks_wins_each_round_from_no_ledger(w):
    w.door = "command"
    agents = [w.session(start=False) for _ in range(RACERS)]
    # Each says when it has loaded, so that they meet at the ledger and not in the interpreter's start-up.
    command = [
        word.replace("sys.exit(", "print(flush=True); sys.stdin.buffer.raw.read(1); sys.exit(") for word in w.command()
    ]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}

    def run(pair):
        agent, process = pair
        payload = {"hook_event_name": "PreToolUse", "session_id": agent.id, "cwd": str(w.root), **wish_to_write(w, PAY)}
        out, errors = process.communicate(b"!" + json.dumps(payload).encode(), timeout=120)
        assert (process.returncode, errors) == (0, b"")
        return Reply(out.decode().strip())

    for number in range(3):
        shutil.rmtree(w.state, ignore_errors=True)
        hooks = [subprocess.Popen(command, env={**w.env, "CLAUDE_PID": str(a.host.pid)}, **pipes) for a in agents]
        for hook in hooks:
            hook.stdout.readline()
        replies = together(list(zip(agents, hooks)), run)
        assert (number, sum(not reply.denial for reply in replies), w.faults()) == (number, 1, [])


def test_one_racer_takes_over_from_a_crashed_holder(w):
    agents = warm(w, 12)
    for number in range(5):
        holder = w.session()
        holder.write(f"left{number}.py")
        holder.crash()
        for agent in agents:
            agent.read(f"left{number}.py")
        assert len(race(agents, f"left{number}.py")) == 1


def test_one_sibling_subagent_wins(w):
    w.door = "command"
    parent = w.session()
    assert len(race([parent.subagent() for _ in range(8)], PAY)) == 1


def test_racers_for_two_files_in_either_order_get_both_or_neither(w):
    agents = warm(w, 12)
    for number in range(10):
        names = [f"a{number}.txt", f"b{number}.txt"]

        def act(agent, names=names):
            command = "echo x | tee " + " ".join(names[:: 1 if agents.index(agent) % 2 else -1])
            fields = {"tool_name": "Bash", "tool_input": {"command": command}, "tool_use_id": names[0]}
            return Reply(agent.event("PreToolUse", **fields))

        assert sum(not reply.denial for reply in together(agents, act)) == 1


def test_claim_any_gives_each_racer_a_key_of_its_own(w):
    agents, keys = w.sessions(8), [f"port:300{number}" for number in range(6)]
    results = together(agents, lambda agent: agent.guard("claim", "--any", *keys))
    assert sorted(done.stdout.split()[0] for done in results if done.returncode == 0) == keys


def test_a_call_that_comes_through_both_doors_at_once_gets_one_verdict(w):
    holder, agent = w.sessions(2)
    for number in range(10):
        holder.write(f"held{number}.py")
        fields = wish_to_write(w, f"held{number}.py")
        payload = json.dumps({"hook_event_name": "PreToolUse", "session_id": agent.id, "cwd": str(w.root), **fields})
        doors = [
            lambda fields=fields: agent.event("PreToolUse", **fields),
            lambda payload=payload: w.guard(stdin=payload, env={"CLAUDE_PID": str(agent.host.pid)}).stdout.strip(),
        ]
        served, hooked = together(doors, lambda door: Reply(door()).denial)
        assert served == hooked != ""


def test_racers_that_all_notice_one_loss_tell_its_owner_once(w):
    owner, agents = w.session(), warm(w, 8)
    owner.write(PAY, "precious words\n")
    (w.root / PAY).unlink()
    race(agents, PAY)
    owner.read("README.md")
    assert owner.heard.count(" restore " + restore_id(owner.heard)) == owner.heard.count("is gone") == 1
    assert w.guard("restore", restore_id(owner.heard)).returncode == 0
    assert w.text(PAY) == "precious words\n"


@pytest.mark.parametrize(
    "damage", [b"not a database" * 500, b"SQLite format 3\0" + b"\xff" * 5000], ids=["text", "header"]
)
def test_racers_that_all_find_the_ledger_damaged_rebuild_one_and_one_wins(rough, damage):
    agents = warm(rough, 16)
    rough.state.mkdir(parents=True)
    for number in range(ROUNDS // 2):
        (rough.state / "ledger.sqlite").write_bytes(damage)
        winners = race(agents, PAY)
        others = [line for line in rough.faults() if "set aside" not in line]
        assert (number, len(winners), others) == (number, 1, [])


def test_a_table_that_seems_missing_while_the_ledger_is_rebuilt_is_tried_again(tmp_path, monkeypatch):
    monkeypatch.setenv("COLLISION_GUARD_HOME", str(tmp_path))
    settings, tables = guard.Settings(), ["(SELECT 1)", "not_made_yet"]
    ledger = guard.Ledger(settings.home)
    rows = guard.with_ledger(settings, ledger, guard.Budget(), lambda _: ledger.run(f"SELECT 1 FROM {tables.pop()}"))
    ledger.close()
    assert rows == [(1,)] and not (tmp_path / "damaged").exists()
