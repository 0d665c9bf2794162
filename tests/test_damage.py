"""The ledger is damaged or locked, or the clock jumps: no call is blocked, no copy is lost, and it recovers unaided."""

import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import pytest
from mishaps import (
    alter_ledger,
    assert_guards,
    assert_not_trapped,
    assert_sound,
    lose_a_version,
    rescued,
    restored,
    write_call,
)
from world import CART, PAY, Reply

posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
unlocked_files = pytest.mark.skipif(os.name == "nt", reason="Windows cannot move or replace a file that is open")
DAY = 24 * 60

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
DAMAGE_SEEDS = int(os.environ.get("DAMAGE_SEEDS", 2))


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
        "DROP TABLE {Claim}",
        "DROP TABLE {File}",
        "DELETE FROM {State}",
        "DELETE FROM {Actor}",
        "DELETE FROM {File}",
        "ALTER TABLE {Work} ADD COLUMN extra",
        "ALTER TABLE {View} RENAME COLUMN digest TO digress",
        "PRAGMA user_version = 0",
        "PRAGMA user_version = 1",
        "UPDATE {State} SET swept = 'text'",
        "UPDATE {Actor} SET at = NULL",
        "UPDATE {OpenCall} SET ended = 1, unreported = 1, makes = '[{'",
        "UPDATE {File} SET weave = '[{', stamp = ''",
        "UPDATE {Work} SET path = CAST(x'ff' AS TEXT)",
    ],
)
def test_it_recovers_from_a_sound_file_with_wrong_contents(rough, statement):
    holder, other = rough.sessions(2)
    lose_a_version(holder, other)
    holder.write(PAY, "held\n")
    assert other.write(PAY).denial  # which leaves a row in the table of calls
    alter_ledger(rough, statement)
    assert_recovers(holder, other)
    assert "precious words\n" in rescued(rough)


@unlocked_files
@pytest.mark.parametrize(
    "mishap", ["rm ledger.sqlite", "rm -r ./*", "rm -r versions", "yes | head -c 9000 > ledger.sqlite-journal"]
)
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
    alter_ledger(world, f"DROP TABLE {{Warned}}; PRAGMA user_version = {current + 1}")
    before = path.read_bytes()
    assert other.write(PAY).silent
    status = world.guard("status")
    assert status.returncode == 1 and "newer" in status.stderr
    assert restored(world, saved) == "precious words\n"
    assert path.read_bytes() == before and not (world.state / "damaged").exists()
    assert world.faults() and all("newer" in line for line in world.faults())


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
    ["BEGIN IMMEDIATE; CREATE TABLE unfinished (one)", "BEGIN EXCLUSIVE", "BEGIN; SELECT * FROM sqlite_master"],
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
