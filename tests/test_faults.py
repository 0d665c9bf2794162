"""Whatever happens to the guard or its state: no call is blocked, no saved copy is lost, and it recovers unaided."""

import json
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager, suppress

import pytest
from world import CART, GUARD, PAY, TAX, Reply, restore_id

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, limits and file modes")
unlocked_files = pytest.mark.skipif(os.name == "nt", reason="Windows cannot move or replace a file that is open")
DAY = 24 * 60

# Each prelude runs in the guard's process, before the guard.
WRITE_PID = """
import os, sys
with open(f"{os.path.dirname(sys.argv[2])}/child-of-{os.getppid()}", "w") as file:
    file.write(str(os.getpid()))
"""
DIE_AT_A_STEP = """
import os, sys
left = int(os.environ.get("DIE_AT", 0))
def count(frame, event, function):
    global left
    if event == "c_return" and frame.f_globals["__name__"] == "collision_guard":
        if function.__name__ in ("open", "write", "fsync", "replace", "unlink") or function.__name__ == "execute" and (
            not frame.f_locals.get("statement", "").startswith(("SELECT", "PRAGMA"))
        ):
            left -= 1
            if not left:
                os.kill(os.getpid(), 9)
if left:
    sys.setprofile(count)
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
HOLD_LOCK = """
import sqlite3, sys
ledger = sqlite3.connect(sys.argv[1], isolation_level=None)
ledger.executescript(sys.argv[2])
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture(params=["server", "command"])
def world(request, rough):
    rough.door = request.param
    return rough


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
    """The content of every file that a manifest names."""
    return [
        (manifest.parent / file["name"]).read_text()
        for manifest in world.state.glob("rescue/*/manifest.json")
        for file in json.loads(manifest.read_text())["files"]
    ]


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


# kill -9


def killed_at(step, agent, event, fields):
    """Sends the event to a command hook that dies after that many changes to the disk. False if it made fewer."""
    payload = {"hook_event_name": event, "session_id": agent.id, "cwd": str(agent.cwd), **fields}
    done = agent.world.guard(stdin=json.dumps(payload), env={"CLAUDE_PID": str(agent.host.pid), "DIE_AT": str(step)})
    assert done.returncode in (0, -signal.SIGKILL) and done.stderr == ""
    return done.returncode != 0


def write_call(world, name):
    given = {"file_path": str(world.root / name), "content": "text"}
    return {"tool_name": "Write", "tool_input": given, "tool_use_id": f"call-{next(world.numbers)}"}


@posix
@pytest.mark.parametrize("moment", ["own write", "before overwrite", "after overwrite", "finding a loss"])
def test_a_hook_killed_after_each_step_in_turn_loses_no_version(w, moment):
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
        assert text in rescued(w), f"killed after step {step}"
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
    for number in range(40):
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
    start_with(w, DIE_AT_A_STEP)
    saved = lose_a_version(*w.sessions(2))
    step, died = 0, True
    while died:
        step += 1
        (w.root / "saved.txt").write_text(f"present{step}\n")
        died = w.guard("restore", saved, env={"DIE_AT": str(step)}).returncode != 0
        assert w.text("saved.txt") in ("precious words\n", f"present{step}\n")
        assert {"precious words\n", f"present{step}\n"} <= {w.text("saved.txt"), *rescued(w)}
    print(f"{step - 1} kills")
    assert step > 5


# A damaged ledger


def overwrite(data, at, new):
    return data[:at] + new + data[at + len(new) :]


def page(data, chance):
    return chance.randrange(1, len(data) // 4096) * 4096


def flip_bits(data, chance):
    changed = bytearray(data)
    for at in chance.sample([at for at, byte in enumerate(data) if byte and at > 100], 20):
        changed[at] ^= 1 << chance.randrange(8)
    return bytes(changed)


def flip_schema_bit(data, chance):
    at = chance.randrange(data.index(b"CREATE"), 4096)
    return overwrite(data, at, bytes([data[at] ^ 1 << chance.randrange(8)]))


DAMAGE = {
    "emptied": lambda data, chance: b"",
    "cut in the header": lambda data, chance: data[: chance.randrange(1, 100)],
    "cut anywhere": lambda data, chance: data[: chance.randrange(100, len(data))],
    "cut at a page": lambda data, chance: data[: page(data, chance)],
    "all noise": lambda data, chance: chance.randbytes(len(data)),
    "all zeros": lambda data, chance: bytes(len(data)),
    "noise in the header": lambda data, chance: overwrite(data, chance.randrange(16, 96, 4), chance.randbytes(4)),
    "noise for a format number": lambda data, chance: overwrite(data, 60, b"\x11" + chance.randbytes(3)),
    "a page of noise": lambda data, chance: overwrite(data, page(data, chance), chance.randbytes(4096)),
    "a page of zeros": lambda data, chance: overwrite(data, page(data, chance), bytes(4096)),
    "a page in another's place": lambda data, chance: overwrite(
        data, page(data, chance), data[page(data, chance) :][:4096]
    ),
    "flipped bits": flip_bits,
    "a flipped bit in the schema": flip_schema_bit,
    "noise at the end": lambda data, chance: data + chance.randbytes(5000),
}
DAMAGE_SEEDS = int(os.environ.get("DAMAGE_SEEDS", 4))


def assert_recovers(holder, other):
    """Damage shows only when its page is used. If that is late, the rebuild costs the claims made until then."""
    for _ in range(2):
        for agent in (holder, other, holder):
            assert_not_trapped(agent, PAY)
            assert not agent.bash("make", run=False).denial
    was_set_aside = (holder.world.state / "damaged").exists()
    try:
        assert_guards(holder, other)
    except AssertionError:
        if was_set_aside or not (holder.world.state / "damaged").exists():
            raise
        assert_guards(holder, other)


@unlocked_files
@pytest.mark.parametrize("kind", DAMAGE)
def test_running_servers_recover_from_a_damaged_ledger(rough, kind):
    holder, other = rough.sessions(2)
    ledger = rough.state / "ledger.sqlite"
    for seed in range(DAMAGE_SEEDS):
        print("seed", seed)
        shutil.rmtree(rough.state)
        lose_a_version(holder, other)
        damaged = DAMAGE[kind](ledger.read_bytes(), random.Random(f"{kind} {seed}"))
        # With the change counter moved, a running server reads the file and not the pages that it remembers.
        ledger.write_bytes(
            overwrite(overwrite(damaged, 24, b"\1\0\0\0"), 92, b"\1\0\0\0") if damaged[100:] else damaged
        )
        assert_recovers(holder, other)
        assert "precious words\n" in rescued(rough)


@unlocked_files
@pytest.mark.parametrize("kind", DAMAGE)
def test_servers_follow_the_ledger_that_a_command_hook_rebuilt(rough, kind):
    holder, other = rough.sessions(2)
    saved, ledger = lose_a_version(holder, other), rough.state / "ledger.sqlite"
    ledger.write_bytes(DAMAGE[kind](ledger.read_bytes(), random.Random(kind)))
    assert restored(rough, saved) == "precious words\n"
    rough.door = "command"
    assert_not_trapped(holder, CART)
    rough.door = "server"
    assert_recovers(holder, other)


@unlocked_files
@pytest.mark.parametrize(
    "statement",
    [
        "DROP TABLE claims",
        "DELETE FROM state",
        "DELETE FROM actors",
        "ALTER TABLE work ADD COLUMN extra",
        "ALTER TABLE views RENAME COLUMN stamp TO stump",
        "PRAGMA user_version = 0",
        "UPDATE state SET swept = 'text'",
        "UPDATE actors SET at = NULL",
        "UPDATE flights SET due = 1, pending = '[{'",
        "UPDATE work SET path = CAST(x'ff' AS TEXT), open = 1",
    ],
)
def test_it_recovers_from_a_sound_file_with_wrong_contents(rough, statement):
    holder, other = rough.sessions(2)
    lose_a_version(holder, other)
    with closing(sqlite3.connect(rough.state / "ledger.sqlite")) as ledger:
        ledger.executescript(statement)
    assert_recovers(holder, other)
    assert "precious words\n" in rescued(rough)


@unlocked_files
@pytest.mark.parametrize("mishap", ["rm ledger.sqlite", "rm -r ./*", "yes | head -c 9000 > ledger.sqlite-journal"])
def test_it_recovers_from_a_person_in_the_state_folder(world, mishap):
    holder, other = world.sessions(2)
    holder.write(PAY)
    world.sh(mishap, world.state)
    assert_guards(holder, other)


@pytest.mark.parametrize("manifest", ["", "{", "[]", '{"at": 1e99, "cause": "", "announced": 0, "files": [1]}'])
def test_a_damaged_manifest_costs_no_other_copy(w, manifest):
    holder, other = w.sessions(2)
    saved = lose_a_version(holder, other)
    (w.state / "rescue/0badc0de").mkdir()
    (w.state / "rescue/0badc0de/manifest.json").write_text(manifest)
    w.later(120)
    holder.read(PAY)
    assert saved in w.guard("restore").stdout
    assert restored(w, saved) == "precious words\n"


def test_a_ledger_of_a_newer_format_is_left_alone(world):
    holder, other = world.sessions(2)
    saved, path = lose_a_version(holder, other), world.state / "ledger.sqlite"
    holder.write(PAY)
    with closing(sqlite3.connect(path)) as ledger:
        (current,) = ledger.execute("PRAGMA user_version").fetchone()
        ledger.executescript(f"DROP TABLE told; PRAGMA user_version = {current + 1}")
    before = path.read_bytes()
    assert other.write(PAY).silent
    status = world.guard("status")
    assert status.returncode == 1 and "newer" in status.stderr
    assert restored(world, saved) == "precious words\n"
    assert path.read_bytes() == before and not (world.state / "damaged").exists()
    assert world.faults() and all("newer" in line for line in world.faults())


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
        late = world.session()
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
    holder, other = world.sessions(2)
    assert holder.write(PAY).silent and other.write(PAY).silent
    assert world.state.read_text() == "a person's file"
    world.state.unlink()
    assert_guards(holder, other)


# A lock that is not let go


@contextmanager
def stopped_locker(world, statements):
    command = [sys.executable, "-IS", "-c", HOLD_LOCK, str(world.state / "ledger.sqlite"), statements]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as locker:
        try:
            assert locker.stdout.readline()
            locker.send_signal(signal.SIGSTOP)
            yield
        finally:
            locker.kill()


@posix
@pytest.mark.parametrize(
    "lock",
    ["BEGIN IMMEDIATE; DELETE FROM claims", "BEGIN EXCLUSIVE", "BEGIN; SELECT * FROM claims"],
    ids=["writer", "exclusive", "reader"],
)
def test_a_lock_held_by_a_stopped_process_blocks_no_call_and_is_not_taken_for_damage(world, lock):
    holder, other = world.sessions(2)
    saved = lose_a_version(holder, other)
    holder.write(PAY)
    holder.write(CART, "held all along\n")
    with stopped_locker(world, lock):
        assert not other.write(CART, "something else\n").denial
    assert world.faults() and all("busy" in line for line in world.faults())
    assert "holds" in other.write(PAY).denial
    assert_guards(holder, other)
    assert_sound(world)
    assert "held all along\n" in rescued(world)
    assert restored(world, saved) == "precious words\n"


@posix
def test_a_lock_that_is_soon_let_go_is_waited_for_even_after_one_that_was_not(rough):
    holder, other = rough.sessions(2)
    holder.write(PAY)
    with stopped_locker(rough, "BEGIN EXCLUSIVE"):
        other.event("PostToolBatch")
    assert_guards(holder, other)
    with closing(
        sqlite3.connect(rough.state / "ledger.sqlite", isolation_level=None, check_same_thread=False)
    ) as brief:
        brief.execute("BEGIN EXCLUSIVE")
        release = threading.Timer(0.4, brief.rollback)
        release.start()
        reply = Reply(other.event("PreToolUse", **write_call(rough, PAY)))
        release.join()
    assert reply.denial


# A clock that jumps


@pytest.mark.parametrize("minutes", [-20 * 365 * DAY, -30 * DAY, -60, -2, 60, 30 * DAY, 20 * 365 * DAY])
def test_a_clock_that_jumps_and_comes_back_costs_no_saved_copy(w, minutes):
    holder, other = w.sessions(2)
    saved = lose_a_version(holder, other)
    for shift in (minutes, 0, 61, 122):
        w.later(shift)
        assert_not_trapped(other, "saved.txt")
        assert_guards(holder, other)
    assert restored(w, saved) == "precious words\n"


@pytest.mark.parametrize("minutes", [-60, -30 * DAY])
def test_after_a_jump_back_a_claim_still_holds_and_still_lapses(each_door, minutes):
    holder, other = each_door.sessions(2)
    holder.edit(PAY)
    holder.edit(CART)
    each_door.later(minutes)
    assert other.edit(PAY).denial
    each_door.later(minutes + 50)
    assert not other.edit(CART).denial


def test_a_clock_that_goes_back_hides_no_change_from_a_stale_writer(w):
    reader, writer = w.sessions(2)
    reader.read(PAY)
    w.later(-DAY)
    writer.edit(PAY)
    writer.end()
    assert "have not read" in reader.write(PAY).denial


def test_a_pause_does_not_grow_when_the_clock_goes_back(w):
    holder, other = w.sessions(2)
    w.guard("pause")
    w.later(-30 * DAY)
    holder.read(PAY)
    w.later(-30 * DAY + 61)
    assert_guards(holder, other)
