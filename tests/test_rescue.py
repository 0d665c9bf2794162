"""What is overwritten anyway can be had back."""

import os
import re
import shlex
import shutil
import stat
import sys
import time

import pytest
from world import CART, LINES, PAY, World, restore_id

from collision_guard import MAX_COPY

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes and symlinks")
BINARY = bytes(range(256)) * 3 + b"\r\n\xff\0"
DAY = 24 * 60


def news(agent):
    return agent.bash("true").notes


def insist(agent, command):
    assert agent.bash(command).denial
    assert not agent.retry().denial


def saved(w):
    return re.findall(r"^([0-9a-f]+)  ", w.guard("restore").stdout, re.MULTILINE)


def stored(w):
    """All that the files in the state folder hold."""
    return b"".join(path.read_bytes() for path in w.state.rglob("*") if path.is_file())


def lose(w, name=PAY, content="precious\n"):
    """One session's work is removed by another. Returns the first session and the ID that it is given."""
    a, b = w.sessions(2)
    a.read(name)
    a.write(name, content)
    insist(b, f"rm -- {shlex.quote(name)}")
    return a, restore_id(news(a))


@pytest.mark.parametrize(
    "name, content",
    [(PAY, b"text\r\nwith no end"), ("art/logo.png", BINARY), ("empty.txt", b""), ("docs/it's \u00e9.md", b"x")],
    ids=["tracked", "binary", "empty", "odd name"],
)
def test_the_very_bytes_come_back(w, name, content):
    a, loss = lose(w, name, content)
    done = a.guard("restore", loss)
    assert done.returncode == 0 and name in done.stdout
    assert (w.root / name).read_bytes() == content


@posix
def test_the_command_in_the_note_runs_as_it_stands(w):
    w.script("python3", f'exec {shlex.quote(sys.executable)} "$@"')
    a, _ = lose(w)
    w.sh(re.search(r"python3 .*$", a.heard)[0], cwd=w.home)
    assert w.text(PAY) == "precious\n"


@pytest.mark.parametrize("command", ["git stash -u; git stash drop", "git reset --hard; git clean -fd", "rm -rf src"])
def test_one_loss_of_many_files_is_one_id(w, command):
    a, b = w.sessions(2)
    names = [PAY, CART, *(f"src/new/{number}/file.py" for number in range(20))]
    for name in names:
        a.write(name, f"work on {name}")
    insist(b, command)
    notes = news(a)
    assert notes.count(" restore ") == 1
    assert a.guard("restore", restore_id(notes)).returncode == 0
    assert [w.text(name) for name in names] == [f"work on {name}" for name in names]
    assert news(a) == ""


def test_a_folder_removed_by_the_person_is_one_id(w):
    a = w.session()
    names = [f"new/{number}.py" for number in range(30)]
    for name in names:
        a.write(name, name)
    shutil.rmtree(w.root / "new")
    loss = restore_id(news(a))
    assert saved(w) == [loss]
    w.guard("restore", loss)
    assert [w.text(name) for name in names] == names


@posix
@pytest.mark.parametrize("by", ["peer", "person"])
def test_a_file_comes_back_with_its_mode(w, by):
    a, b = w.sessions(2)
    a.write("run.sh", "#!/bin/sh\n")
    a.bash("chmod 750 run.sh")
    if by == "peer":
        insist(b, "rm run.sh")
    else:
        (w.root / "run.sh").unlink()
    a.guard("restore", restore_id(news(a)))
    assert stat.S_IMODE((w.root / "run.sh").stat().st_mode) == 0o750


@posix
def test_a_file_written_through_a_link_comes_back_behind_the_link(w):
    (w.root / "link.py").symlink_to(PAY)
    a, b = w.sessions(2)
    a.write("link.py", "precious\n")
    insist(b, "echo other > link.py")
    a.guard("restore", restore_id(news(a)))
    assert (w.root / "link.py").is_symlink() and w.text(PAY) == "precious\n"


@posix
def test_a_link_comes_back_as_a_link(w):
    a, b = w.sessions(2)
    a.bash(f"ln -s {PAY} link.py")
    insist(b, "git clean -f")
    assert a.guard("restore", restore_id(news(a))).returncode == 0
    assert os.readlink(w.root / "link.py") == PAY and w.text(PAY) == LINES


@posix
def test_restore_does_not_write_through_a_link_that_took_the_files_place(w):
    a, loss = lose(w)
    (w.root / PAY).symlink_to("cart.py")
    assert a.guard("restore", loss).returncode == 1 and (w.root / PAY).is_symlink()
    assert a.guard("restore", loss, "--force").returncode == 0
    assert (w.text(PAY), w.text(CART)) == ("precious\n", LINES)


def test_the_copy_is_on_disk_before_the_call_is_let_through(each_door):
    a, b = each_door.sessions(2)
    a.write(PAY, "precious\n")
    seen = []

    def look():
        seen.append(stored(each_door))

    assert b.call("Bash", {"command": f"rm {PAY}"}, look).denial
    b.retry()
    assert b"precious\n" in seen[0]


def test_a_destroyer_that_crashes_mid_call_still_leaves_the_copy(w):
    a, b = w.sessions(2)
    a.write(PAY, "precious\n")
    assert b.bash(f"rm {PAY}").denial
    b.event("PreToolUse", tool_name="Bash", tool_input={"command": f"rm {PAY}"}, tool_use_id="last")
    (w.root / PAY).unlink()
    b.crash()
    a.guard("restore", restore_id(news(a)))
    assert w.text(PAY) == "precious\n"


def test_the_notes_to_both_sides_end_with_the_command(w):
    a, b = w.sessions(2)
    a.write("draft.md", "precious\n")
    assert b.write("draft.md", "other\n").denial
    notes = [b.retry().notes, news(a)]
    (loss,) = saved(w)
    assert [text.endswith(f" restore {loss}") for text in notes] == [True, True]


def test_work_of_an_ended_session_that_the_person_removes_is_listed(w):
    a = w.session()
    a.write("draft.md", "precious\n")
    a.end()
    (w.root / "draft.md").unlink()
    assert "draft.md" in w.guard("restore").stdout
    w.guard("restore", *saved(w))
    assert w.text("draft.md") == "precious\n"


@pytest.mark.parametrize("command", [f"echo other > {PAY}", "git checkout .", "rm -r src"])
def test_a_version_that_nobody_saw_is_saved_before_it_is_replaced(w, command):
    (w.root / PAY).write_bytes(b"by hand\n")
    a = w.session()
    assert not a.bash(command).denial
    w.guard("restore", *saved(w))
    assert w.text(PAY) == "by hand\n"


def test_ordinary_work_saves_no_loss(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.write(PAY, "second\n")
    a.write("new.txt")
    a.bash("rm new.txt")
    b.bash(f"false && rm {PAY}")
    b.retry()
    assert w.guard("restore").stdout.strip() == "Nothing has been saved."


def test_restore_first_saves_what_it_replaces(w):
    a, loss = lose(w)
    (w.root / PAY).write_bytes(b"newer\n")
    undo = restore_id(a.guard("restore", loss, "--force").stdout)
    assert undo != loss and w.text(PAY) == "precious\n"
    a.guard("restore", undo)
    assert w.text(PAY) == "newer\n"
    a.guard("restore", loss, "--force")
    assert w.text(PAY) == "precious\n"


def test_a_peer_whose_work_a_restore_replaces_is_told(w):
    a, b = w.sessions(2)
    a.write(PAY, "precious\n")
    insist(b, f"echo other > {PAY}")
    a.guard("restore", restore_id(news(a)))
    b.guard("restore", restore_id(news(b)))
    assert w.text(PAY) == "other\n"


def test_restore_to_another_path_leaves_the_file_alone(w):
    a, loss = lose(w)
    a.cwd = w.root / "docs"
    for target, result in ("old/copy.py", "old/copy.py"), (".", "pay.py"), ("fresh/", "fresh/pay.py"):
        assert a.guard("restore", loss, "--to", target).returncode == 0
        assert w.text("docs/" + result) == "precious\n"
    assert not (w.root / PAY).exists()


def test_several_files_keep_their_layout_beneath_the_target(w):
    a, b = w.sessions(2)
    for name in ("src/one/same.py", "src/two/same.py"):
        a.write(name, name)
    insist(b, "git clean -fd")
    a.guard("restore", restore_id(news(a)), "--to", "back")
    assert [w.text(f"back/{part}/same.py") for part in ("one", "two")] == ["src/one/same.py", "src/two/same.py"]


def test_restore_refuses_what_it_cannot_do_and_changes_nothing(w):
    a, loss = lose(w)
    (w.root / PAY).mkdir()
    for words in ([loss], ["00000000"], ["../rescue/" + loss], [loss, "--to", "README.md/inside"]):
        done = a.guard("restore", *words)
        assert done.returncode and done.stderr and "Traceback" not in done.stderr
    assert (w.root / PAY).is_dir() and w.text("README.md") == LINES


def test_a_damaged_copy_is_not_put_back(w):
    a, loss = lose(w)
    (copy,) = (path for path in (w.state / "rescue" / loss).iterdir() if path.read_bytes() == b"precious\n")
    copy.write_bytes(b"prec")
    assert a.guard("restore", loss).returncode
    assert not (w.root / PAY).exists()


def test_copies_outlive_the_ledger(w):
    a, loss = lose(w)
    for host in w.hosts:
        host.stdin.close()
        host.wait()
    (w.state / "ledger.sqlite").unlink()
    assert saved(w) == [loss]
    w.guard("restore", loss)
    assert w.text(PAY) == "precious\n"


@posix
def test_only_the_user_can_read_the_state(w):
    before = os.umask(0)
    try:
        a, _ = lose(w)
        a.write(CART)
    finally:
        os.umask(before)
    assert b"precious\n" in stored(w)
    assert [path for path in (w.state, *w.state.rglob("*")) if path.stat().st_mode & 0o077] == []


def test_a_loss_is_kept_for_seven_days_and_then_removed(w):
    a, loss = lose(w)
    for minutes in (3 * DAY, 7 * DAY - 90, 7 * DAY - 10):
        w.later(minutes)
        news(a)
    assert saved(w) == [loss]
    for minutes in (7 * DAY + 90, 7 * DAY + 180):
        w.later(minutes)
        news(a)
    assert saved(w) == [] and not any((w.state / "rescue").iterdir())
    for minutes in (28 * DAY + 90, 28 * DAY + 180):  # the weave lasts as long as the uncommitted removal is guarded
        w.later(minutes)
        news(a)
    assert b"precious\n" not in stored(w)


def test_the_copy_of_committed_work_expires_and_that_of_uncommitted_work_stays(w):
    a = w.session()
    a.write(PAY, "committed work\n")
    a.write(CART, "open work\n")
    a.bash(f"git commit -qm pay {PAY}")
    for minutes in (7 * DAY + 90, 7 * DAY + 180):
        w.later(minutes)
        news(a)
    assert b"open work\n" in stored(w) and b"committed work\n" not in stored(w)


def test_the_oldest_losses_make_room_for_the_newest(w):
    limit = "import collision_guard\ncollision_guard.MAX_RESCUED = 2500\n"
    command = w.command
    w.command = lambda *words: [word.replace("import collision_guard\n", limit) for word in command(*words)]
    a = w.session()
    losses = []
    for number in range(4):
        a.write(f"{number}.txt", str(number) * 1000)
        (w.root / f"{number}.txt").unlink()
        losses.append(restore_id(news(a)))
    w.later(61)
    news(a)
    assert sorted(saved(w)) == sorted(losses[2:])


def test_a_file_too_large_to_copy_is_said_to_be_so(w):
    a, b = w.sessions(2)
    for name, size in ("fits.bin", MAX_COPY), ("large.bin", MAX_COPY + 1):
        path = w.root / name
        a.call("Write", {"file_path": str(path)}, lambda path=path, size=size: path.write_bytes(bytes(size)))
    assert "too large" not in b.bash("rm fits.bin").denial
    b.retry()
    a.guard("restore", restore_id(news(a)))
    assert (w.root / "fits.bin").stat().st_size == MAX_COPY
    assert "too large" in b.bash("rm large.bin").denial
    assert not b.retry().denial
    notes = news(a)
    assert "large.bin" in notes and " restore " not in notes


def test_restore_does_not_replace_what_it_cannot_save(w):
    a, loss = lose(w)
    (w.root / PAY).write_bytes(bytes(MAX_COPY + 1))
    done = a.guard("restore", loss)
    assert done.returncode and "--to" in done.stderr
    assert (w.root / PAY).stat().st_size == MAX_COPY + 1


def test_what_your_own_script_or_subagent_destroyed_can_be_had_back(w):
    a = w.session()
    a.write("one.md", "first draft\n")
    a.write("two.md", "second draft\n")
    a.subagent().bash("rm one.md")
    a.call("Bash", {"command": "make clean"}, (w.root / "two.md").unlink)
    for loss in saved(w):
        w.guard("restore", loss)
    assert (w.text("one.md"), w.text("two.md")) == ("first draft\n", "second draft\n")


def test_a_background_command_that_destroys_work_later_is_found_out(w):
    a, b = w.sessions(2)
    a.write("draft.md", "precious\n")
    assert b.bash("sleep 60; rm draft.md", run=False, run_in_background=True).denial
    b.retry()
    if a.write("draft.md", "more precious\n").denial:
        a.retry()
    (w.root / "draft.md").unlink()
    w.later(2)
    a.guard("restore", restore_id(news(a)))
    assert w.text("draft.md") == "more precious\n"


def test_a_second_loss_of_a_restored_file_is_told_again(w):
    a, loss = lose(w)
    a.guard("restore", loss)
    (w.root / PAY).unlink()
    a.guard("restore", restore_id(news(a)))
    assert w.text(PAY) == "precious\n"


def test_work_in_a_removed_worktree_comes_back(w):
    side = w.worktree("side")
    a, b = w.session(cwd=side), w.session()
    a.write(PAY, "precious\n")
    insist(b, "git worktree remove --force ../side")
    a.cwd = w.root
    a.guard("restore", restore_id(news(a)))
    assert (side / PAY).read_text() == "precious\n"


def test_what_is_written_while_the_destroying_call_waits_for_permission_is_what_comes_back(w):
    a, b = w.sessions(2)
    a.write("draft.md", "precious\n")

    def wait_and_remove():
        if a.edit("draft.md", "and more").denial:
            a.retry()
        (w.root / "draft.md").unlink()

    assert b.call("Bash", {"command": "rm draft.md"}, wait_and_remove).denial
    b.retry()
    a.guard("restore", restore_id(news(a)))
    assert w.text("draft.md") == "precious\nand more\n"


@pytest.mark.parametrize("person", ["echo x >> README.md; git commit -qam other", "git commit -qm other docs"])
@pytest.mark.parametrize("packs", ["true", "git gc -q"])
def test_a_commit_of_other_files_leaves_work_protected(w, person, packs):
    a = w.session()
    a.write("docs/notes.md", "precious\n")
    w.sh(f"echo x >> 'docs/release notes.md'; export GIT_COMMITTER_DATE=@{int(time.time()) + 2}; {person}; {packs}")
    w.sh("rm docs/notes.md")
    w.guard("restore", restore_id(news(a)))
    assert w.text("docs/notes.md") == "precious\n"


def test_work_that_was_committed_and_then_packed_is_no_alarm(w):
    a = w.session()
    a.edit(PAY)
    w.sh(f"GIT_COMMITTER_DATE=@{int(time.time()) + 2} git commit -qam mine; git gc -q; git checkout -q feature")
    assert "gone" not in news(a)


def test_a_conflict_resolved_in_a_rebase_is_committed(w):
    w.sh(f"echo m >> {PAY}; git commit -qam m; git checkout -q feature; echo f >> {PAY}; git commit -qam f")
    a = w.session()
    a.bash("git rebase main")
    a.write(PAY, LINES + "m\nresolved\n")
    a.bash(f"git add {PAY} && GIT_EDITOR=true git rebase --continue")
    w.sh("git checkout -q main")
    assert "gone" not in news(a)


def test_restoring_leaves_alone_a_file_that_holds_newer_work(w):
    a, b = w.sessions(2)
    a.edit(PAY, "precious")
    b.edit(CART, "junk")
    insist(b, "git reset -q --hard")
    b.write(CART, "good new work\n")
    loss = restore_id(news(a))
    done = a.guard("restore", loss)
    assert done.returncode == 0 and CART not in done.stdout + done.stderr
    assert "precious" in w.text(PAY) and w.text(CART) == "good new work\n"
    for name in saved(w):
        a.guard("restore", name, "--to", f"../all/{name}/")
    assert any("junk" in path.read_text() for path in w.folder.glob("all/*/cart.py"))


def test_restoring_one_file_over_newer_work_tells_its_writer_who_did_it(w):
    a, b = w.sessions(2)
    a.edit(PAY, "precious")
    insist(b, f"echo first > {PAY}")
    b.write(PAY, "second try\n")
    a.guard("restore", restore_id(news(a)), "--force")
    assert "precious" in w.text(PAY)
    told = news(b)
    assert a.id in told
    b.guard("restore", restore_id(told))
    assert w.text(PAY) == "second try\n"


def test_an_edit_with_no_hook_after_it_is_kept_from_the_next_call_on(tmp_path):
    w = World(tmp_path, "command")
    try:
        a = w.session()
        a.read(PAY)
        a.event("PreToolUse", tool_name="Write", tool_input={"file_path": PAY}, tool_use_id="1")
        w.sh(f"echo precious > {PAY}")
        a.event("PreToolUse", tool_name="Bash", tool_input={"command": "sleep 60"}, tool_use_id="2")
        w.sh("git restore .")
        a.event("PostToolBatch")
        w.guard("restore", restore_id(a.heard))
        assert w.text(PAY) == "precious\n"
    finally:
        w.close()


def test_an_edit_that_waits_for_permission_is_not_credited_with_a_peers_write(w):
    a, b = w.sessions(2)
    a.edit(PAY, "precious")
    a.event("PreToolUse", tool_name="Edit", tool_input={"file_path": PAY}, tool_use_id="waits")
    assert b.write(PAY).denial
    b.write(PAY, ends_batch=False)
    b.write(CART)
    a.event("PostToolBatch")
    w.guard("restore", restore_id(a.heard))
    assert "precious" in w.text(PAY)


@pytest.mark.parametrize("tool", ["edit", "write"])
def test_a_revert_before_a_write_is_settled_is_not_taken_for_that_write(w, tool):
    a = w.session()
    a.edit(PAY, "precious")
    getattr(a, tool)(PAY, "second", ends_batch=False)
    w.sh("git checkout -- .")
    a.event("PostToolBatch")
    w.guard("restore", restore_id(a.heard))
    assert "precious" in w.text(PAY)


def test_a_persons_edit_while_a_question_is_open_is_not_taken_for_the_write_before_it(w):
    a = w.session()
    a.write(PAY, "a plan\n", ends_batch=False)
    a.event("PreToolUse", tool_name="AskUserQuestion", tool_input={}, tool_use_id="asks")
    w.sh(f"echo precious >> {PAY}")
    a.event("PostToolBatch")
    w.guard("restore", restore_id(a.write(PAY).notes))
    assert "precious" in w.text(PAY)


def test_work_destroyed_while_two_sessions_scripts_run_is_reported_and_blames_nobody(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    w.script("tidy", "git checkout -- .")
    told = a.call("Bash", {"command": "make test"}, lambda: b.bash("tidy")).notes
    assert "gone" in told and b.id not in told and not b.heard
