"""Replacing a file that somebody else has written since the caller last saw it."""

import pytest
from world import CART, LINES, PAY, Agent, restore_id


@pytest.fixture
def behind(w):
    """A session whose copy of a file is out of date. The writer has ended, so nobody holds the file."""
    reader, writer = w.sessions(2)
    reader.read(PAY)
    writer.edit(PAY, "newer")
    writer.end()
    return reader


def visit(agent, name, text):
    """Another session edits the file and ends."""
    other = Agent(agent.world, agent.host, f"visitor-{next(agent.world.numbers)}", agent.cwd)
    assert not other.edit(name, text).denial or not other.retry().denial
    other.end()


def test_a_stale_write_is_denied_once(each_door):
    a, b = each_door.sessions(2)
    a.read(PAY)
    b.edit(PAY, "secret line")
    b.end()
    denial = a.write(PAY).denial
    assert PAY in denial and b.id in denial and "Read it again" in denial and "secret" not in denial
    assert not a.retry().denial
    assert a.write(PAY, "again\n").silent


@pytest.mark.parametrize("command", ["echo x > F", "rm F", "cp README.md F", "mv README.md F", "rm -r src"])
def test_a_command_that_replaces_a_stale_file_is_denied(behind, command):
    assert PAY in behind.bash(command.replace("F", PAY)).denial
    assert not behind.retry().denial


def test_an_edit_in_place_gets_one_note(behind):
    reply = behind.edit(PAY, read=False)
    assert not reply.denial and reply.notes.count(PAY) == 1
    assert behind.edit(PAY, read=False).silent


@pytest.mark.parametrize("command", ["echo x >> F", "sed -i.bak s/line/row/ F", "mv F moved.py"])
def test_a_command_that_edits_in_place_gets_a_note(behind, command):
    reply = behind.bash(command.replace("F", PAY))
    assert not reply.denial and PAY in reply.notes


@pytest.mark.parametrize("how", ["Read", "mcp__files__read_file", "cat F", "head F", "tail -n 3 F", "sed -n 1,99p F"])
def test_reading_again_clears_it(behind, how):
    if " " in how:
        behind.bash(how.replace("F", PAY))
    else:
        behind.call(how, {"file_path" if how == "Read" else "path": str(behind.cwd / PAY)})
    assert not behind.write(PAY).denial


@pytest.mark.parametrize(("offset", "limit", "is_stale"), [(1, 10, True), (35, 10, False), (35, None, False)])
def test_reading_a_part_clears_it_only_if_that_has_the_change(behind, offset, limit, is_stale):
    behind.call("Read", {"file_path": str(behind.cwd / PAY), "offset": offset, "limit": limit})
    assert bool(behind.write(PAY).denial) == is_stale


def test_counting_listing_and_searching_are_not_reading(behind):
    for command in ("wc -l F", "ls -l F", "grep newer F", "echo cat F", "cat F > /dev/null"):
        behind.bash(command.replace("F", PAY))
    behind.call("Read", {"file_path": str(behind.cwd / PAY)}, work=lambda: False)
    assert behind.write(PAY).denial


def test_what_a_subagent_read_its_parent_has_not_seen(behind):
    child = behind.subagent()
    child.read(PAY)
    child.end()
    assert behind.write(PAY).denial


def test_a_file_never_read_is_stale_only_if_written_since_the_session_began(w):
    early, writer = w.sessions(2)
    writer.write("plan.md", "theirs\n")
    writer.end()
    assert early.write("plan.md").denial
    assert not w.session().write("plan.md").denial


def test_for_a_subagent_that_never_read_it_the_session_is_what_began(w):
    parent, writer = w.sessions(2)
    writer.write("plan.md", "theirs\n")
    writer.end()
    assert parent.subagent().write("plan.md").denial


def test_own_writes_count_as_seen(w):
    a = w.session()
    a.write(PAY, "one\n")
    assert a.write(PAY, "two\n").silent
    visit(a, PAY, "three")
    assert a.write(PAY, "four\n").denial


def test_it_is_said_again_only_after_a_new_read_and_a_new_version(behind):
    assert behind.write(PAY).denial
    behind.read(PAY)
    visit(behind, PAY, "newer still")
    assert behind.write(PAY).denial
    visit(behind, PAY, "newest")
    assert not behind.retry().denial


def test_it_outlasts_the_claim_of_a_live_writer(w):
    a, b = w.sessions(2)
    a.read(PAY)
    b.edit(PAY)
    w.later(300)
    denial = a.write(PAY).denial
    assert "not read" in denial and "holds" not in denial


def test_a_crashed_writer_counts(w):
    a, b = w.sessions(2)
    a.read(PAY)
    b.edit(PAY)
    b.crash()
    assert a.write(PAY).denial


def test_held_and_stale_come_in_one_denial(w):
    a, b = w.sessions(2)
    a.read(PAY)
    b.edit(PAY)
    denial = a.write(PAY).denial
    assert "holds" in denial and "not read" in denial
    assert not a.retry().denial


def test_stale_is_remembered_apart_from_held(w):
    a, b = w.sessions(2)
    b.edit(PAY)
    assert "holds" in a.edit(PAY).denial
    b.edit(PAY, "more")
    denial = a.write(PAY).denial
    assert "not read" in denial and "holds" not in denial


def test_a_change_that_was_undone_leaves_nothing_stale(w):
    a, b = w.sessions(2)
    a.read(PAY)
    b.edit(PAY)
    b.write(PAY, LINES)
    b.end()
    assert a.write(PAY).silent


def test_a_write_that_never_happened_leaves_nothing_stale(w):
    a, b = w.sessions(2)
    a.read(PAY)
    b.call("Edit", {"file_path": str(w.root / PAY)}, work=lambda: False)
    assert a.write(PAY).silent


def test_a_scratch_file_that_another_made_and_removed_is_free(w):
    a, b = w.sessions(2)
    b.write("scratch.txt")
    b.bash("rm scratch.txt")
    assert a.write("scratch.txt").silent


def test_other_files_are_not_stale(behind):
    assert behind.write(CART).silent


def test_a_resumed_session_remembers_what_it_had_read(w, behind):
    behind.crash()
    assert w.session(session=behind.id).write(PAY).denial


def test_a_parent_that_read_before_its_subagent_wrote_is_behind(w):
    parent = w.session()
    parent.read(PAY)
    child = parent.subagent()
    child.edit(PAY)
    child.end()
    reply = parent.write(PAY)
    assert PAY in reply.denial + reply.notes
    assert not parent.retry().denial


def test_a_change_by_the_person_is_never_a_denial(w):
    a = w.session()
    a.read(PAY)
    w.sh(f"echo theirs >> {PAY}")
    assert not a.write(PAY).denial


def test_a_large_file_that_was_read_is_not_stale(w):
    a, b = w.sessions(2)
    path = w.root / "data.csv"
    b.call("Write", {"file_path": str(path)}, lambda: path.write_bytes(b"row\n" * 500_000))
    b.bash("git add . && git commit -qm data")
    b.end()
    a.read("data.csv")
    assert a.write("data.csv").silent


def test_a_read_that_began_before_the_write_does_not_clear_it(w):
    a, b = w.sessions(2)
    a.call("Bash", {"command": f"cat {PAY}; make test"}, lambda: b.edit(PAY))
    b.end()
    assert a.write(PAY).denial


def test_a_read_in_the_command_that_replaces_the_file_comes_too_late(behind):
    assert behind.bash(f"cat {PAY} && echo x > {PAY}").denial


def test_what_a_script_of_a_peer_did_to_its_own_file_is_stale_too(w):
    a, b = w.sessions(2)
    b.edit(PAY)
    a.read(PAY)
    b.call("Bash", {"command": "make"}, lambda: w.sh(f"echo generated >> {PAY}"))
    b.end()
    assert a.write(PAY).denial


def test_a_subagent_may_replace_what_a_stopped_sibling_made_before_it_began(w):
    parent = w.session()
    first = parent.subagent()
    first.write("report.md", "first\n")
    first.end()
    reply = parent.subagent().write("report.md", "second\n")
    assert not reply.denial
    parent.guard("restore", restore_id(reply.notes))
    assert w.text("report.md") == "first\n"


def test_a_stale_file_that_the_caller_has_since_reset_is_not_stale(behind):
    behind.bash("git checkout .")
    assert behind.write(PAY).silent
