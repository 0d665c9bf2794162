"""A call in the background is credited with what it writes, and with nothing else."""

import os

import pytest
from world import CART, PAY, TAX, restore_id

pytestmark = pytest.mark.skipif(os.name == "nt", reason="needs shell scripts as programs")
LAUNCHES = [
    ("echo precious words > app.py; sleep 0 &", False),
    ("echo precious > app.py; echo precious words > app.py; sleep 0 &", False),
    ("echo precious words > app.py; serve", True),
]


def rescued(w):
    return "".join(path.read_text() for path in w.state.glob("rescue/*/*.saved"))


@pytest.mark.parametrize(("command", "detached"), LAUNCHES)
def test_a_file_that_it_has_written_is_watched_like_any_other(each_door, command, detached):
    a = each_door.session()
    each_door.script("serve", "exit 0")
    assert a.bash(command, run_in_background=detached).silent
    each_door.sh("rm app.py")
    each_door.guard("restore", restore_id(a.read(TAX).notes))
    assert each_door.text("app.py") == "precious words\n"


def test_a_script_that_destroys_it_is_blamed(w):
    a, b = w.sessions(2)
    w.script("wipe", "rm app.py")
    a.bash(LAUNCHES[0][0])
    assert "app.py" in b.bash("wipe").notes
    assert "precious words" in rescued(w)


@pytest.mark.parametrize("command", ["serve", "echo first > app.py; serve", "serve >> app.py"])
def test_what_may_be_a_persons_edit_is_copied_before_it_is_replaced(w, command):
    a = w.session()
    a.write("app.py", "first\n")
    a.bash(command, run=False, run_in_background=True)
    w.sh("echo by the person >> app.py")
    a.read(TAX)
    assert not a.write("app.py", "second\n").denial
    assert "by the person" in rescued(w)


@pytest.mark.parametrize(
    "command",
    [
        "while true; do echo up > state.txt; sleep 5; done &",
        "(echo one > state.txt; sleep 5; echo two > state.txt) &",
        "serve > state.txt &",
    ],
)
def test_a_file_that_it_keeps_rewriting_is_no_alarm(w, command):
    a = w.session()
    a.bash(command, run=False)
    for minute, word in enumerate(["alpha", "beta", "gamma"], 1):
        w.sh(f"echo {word} > state.txt")
        w.later(2 * minute)
        assert a.read(TAX).silent


def test_many_quiet_ones_do_not_hide_a_later_write(w):
    a, b = w.sessions(2)
    for number in range(60):
        a.bash(f"make > {number}.log", run=False, run_in_background=True)
    b.bash("sleep 5; echo precious > late.txt", run=False, run_in_background=True)
    w.sh("echo precious > late.txt")
    b.read(TAX)
    w.sh("rm late.txt")
    assert "late.txt" in b.read(TAX).notes


def test_a_later_commit_is_not_its_own(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.bash(f"make test && git commit -qm a {PAY}", run=False, run_in_background=True)
    b.edit(CART)
    command = f"git commit -qm b {CART}"
    b.call("Bash", {"command": command + " && make test"}, lambda: w.sh(command) and a.read(TAX))
    w.later(46)
    a.read(TAX)
    assert not b.bash("git commit -q --amend -m better").denial


def test_a_formatter_that_has_changed_nothing_hides_no_revert(w):
    a = w.session()
    a.edit(PAY, "precious")
    a.bash("ruff format . && serve", run=False, run_in_background=True)
    w.sh("git checkout -- .")
    assert "gone" in a.read(TAX).notes and "precious" in rescued(w)


def test_a_waiting_formatter_is_not_credited_with_a_peers_edit(w):
    a, b = w.sessions(2)
    b.read(CART)
    a.bash("ruff format . && serve", run=False, run_in_background=True)
    b.edit(CART, read=False, ends_batch=False)
    b.write(TAX)
    assert b.id in a.bash(f"git checkout -- {CART}").denial


def moved_to_the_background(agent, command, begun):
    """The host gives up waiting for a command that has done `begun` so far."""
    fields = {"tool_name": "Bash", "tool_input": {"command": command}, "tool_use_id": "slow"}
    agent.event("PreToolUse", **fields)
    agent.world.sh(begun)
    agent.event("PostToolUse", **fields, background_task="task")
    agent.event("PostToolBatch")


def test_a_log_that_it_began_before_the_host_moved_it_there_stays_its_own(each_door):
    a = each_door.session()
    moved_to_the_background(a, "serve > state.txt", "echo starting > state.txt")
    for minute, word in enumerate(["alpha", "beta", "gamma"], 1):
        each_door.sh(f"echo {word} > state.txt")
        each_door.later(2 * minute)
        assert a.read(TAX).silent


def test_what_it_writes_after_the_host_moved_it_there_is_watched(each_door):
    a = each_door.session()
    moved_to_the_background(a, f"build; echo precious >> {PAY}", "true")
    each_door.sh(f"echo precious >> {PAY}")
    assert a.read(TAX).silent
    each_door.sh(f"git checkout -- {PAY}")
    assert "gone" in a.read(TAX).notes and "precious" in rescued(each_door)


def test_a_file_that_it_was_done_with_before_the_host_moved_it_there_is_not_its_own_again(each_door):
    a = each_door.session()
    moved_to_the_background(a, f"echo mine >> {PAY} && make test", f"echo mine >> {PAY}")
    each_door.sh(f"echo typed >> {PAY}")
    a.read(TAX)
    patch = a.guard("diff").stdout
    assert "+mine" in patch and "typed" not in patch
