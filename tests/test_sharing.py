"""Sessions share a file: each sees and takes back its own lines, waits its turn, and is offered a way on that works."""

import json
import os
import re
import shlex
import subprocess
import sys
import time

import pytest
from world import BASH, CART, LINES, PAY, TAX, restore_id

posix = pytest.mark.skipif(os.name == "nt", reason="needs odd file names, modes or symlinks")
MINE, THEIRS = LINES.replace("line 05", "mine"), LINES.replace("line 30", "theirs")
BOTH = MINE.replace("line 30", "theirs")


def sharing(w, name=PAY):
    a, b = w.sessions(2)
    a.swap(name, "line 05", "mine")
    b.swap(name, "line 30", "theirs")
    return a, b


def shell_of(agent):
    return {**agent.world.env, "CLAUDE_PID": str(agent.host.pid), "CLAUDE_CODE_SESSION_ID": agent.id}


def run_as(agent, command):
    """A Bash call in the session's own shell. Returns the guard's reply and, if the call ran, its result."""
    results = [None]
    agent.world.script("python3", f'exec {shlex.quote(sys.executable)} "$@"')

    def work():
        options = {"stdin": subprocess.DEVNULL, "capture_output": True, "encoding": "utf-8", "timeout": 60}
        results.append(subprocess.run([BASH, "-c", command], cwd=agent.cwd, env=shell_of(agent), **options))
        return results[-1].returncode == 0

    return agent.call("Bash", {"command": command}, work), results[-1]


def offer(text, verb):
    """The offered command: from the colon before it to the end of its line."""
    found = re.search(rf"(?m): ((?:cd .* && )?(?:git|\S+ [^\n,]*?collision.guard\.py'?) {verb} .*)", text)
    assert found, text
    return found[1]


def follow(agent, text, verb):
    """Runs the offered command exactly as it was printed."""
    reply, done = run_as(agent, offer(text, verb))
    assert not reply.denial and done.returncode == 0, (text, reply, done)
    return done.stdout


def said(agent, *words):
    done = agent.guard(*words)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def changed_lines(patch):
    return re.findall(r"(?m)^[+-](?!\+\+ |-- ).*", patch)


def status(w):
    return w.sh("git status --porcelain --no-renames -uall").stdout


# diff


def test_diff_shows_each_session_its_own_lines(each_door):
    a, b = sharing(each_door)
    each_door.sh(f"echo person >> {PAY}")
    assert changed_lines(said(a, "diff")) == ["-line 05", "+mine"]
    assert changed_lines(said(b, "diff")) == ["-line 30", "+theirs"]
    assert changed_lines(each_door.guard("diff", "--session", b.id).stdout) == ["-line 30", "+theirs"]
    assert said(each_door.session(), "diff") == ""


def test_diff_takes_paths_from_the_callers_folder_and_counts_with_stat(w):
    a, _ = sharing(w)
    a.write("docs/new.md", "one\ntwo\n")
    a.bash(f"rm {TAX}")
    assert said(a, "diff", "--stat").splitlines() == ["docs/new.md | +2 -0", f"{PAY} | +1 -1", f"{TAX} | +0 -40"]
    a.cwd = w.root / "docs"
    assert changed_lines(said(a, "diff", ".")) == ["+one", "+two"]
    assert said(a, "diff", "../src/pay.py", "--stat") == f"{PAY} | +1 -1\n"
    done = a.guard("diff", "typo.md")
    assert done.returncode == 1 and "typo.md" in done.stderr


@posix
def test_the_diff_applied_to_head_is_what_commit_commits(w):
    a, _ = sharing(w)
    for name, content in {'it\'s "a b"/c d': "x", "docs/café.md": "é\r\n", "b/a/logo": b"\0\1", "a/none": ""}.items():
        a.write(name, content)
    a.edit(CART)
    a.bash(f"rm {TAX}; chmod +x {CART}; ln -s {PAY} link; mv README.md README")
    (w.folder / "patch").write_bytes(subprocess.check_output(w.command("diff"), cwd=w.root, env=shell_of(a)))
    tree = w.sh("git apply --cached ../patch && git write-tree && git reset -q").stdout
    said(a, "commit", "-m", "work")
    assert (w.sh("git rev-parse HEAD^{tree}").stdout, status(w)) == (tree, f" M {PAY}\n")


def test_diff_follows_head_through_a_peers_commit_and_a_partial_one(w):
    a, b = sharing(w)
    b.swap(PAY, "line 04\n", "line 04\nnext door\n")
    said(b, "commit", "-m", "theirs")
    w.sh(f"git add {PAY}")
    a.swap(PAY, "line 20", "later")
    assert " next door" in said(a, "diff") and said(b, "diff") == ""
    w.sh("git commit -qm partial")
    assert changed_lines(said(a, "diff")) == ["-line 20", "+later"]


# undo


def test_undo_takes_back_the_callers_lines_and_one_restore_brings_them_all_back(each_door):
    w = each_door
    a, b = sharing(w)
    a.swap(PAY, "line 29\n", "")
    a.write("src/new.py")
    a.bash(f"rm {TAX}")
    a.edit("README.md")
    b.write("src/other.py")
    before = w.text(PAY), status(w)
    text = said(a, "undo", "src")
    assert (w.text(PAY), w.text(TAX), status(w)) == (THEIRS, LINES, f" M README.md\n M {PAY}\n?? src/other.py\n")
    assert b.read(CART).silent and a.read(CART).silent and text.count(" restore ") == 1
    b.swap(PAY, "line 35", "since")
    follow(a, text, "restore")
    assert (w.text(PAY), status(w)) == (before[0].replace("line 35", "since"), before[1])
    assert changed_lines(said(a, "diff", PAY)) == ["-line 05", "+mine", "-line 29"]


def test_undo_puts_lines_back_as_the_caller_found_them(w):
    found = LINES.replace("line 05", "person")
    (w.root / PAY).write_bytes(found.encode())
    a, b = w.sessions(2)
    b.swap(PAY, "line 30", "theirs")
    a.swap(PAY, "person", "mine")
    a.swap(PAY, "mine", "mine again")
    a.swap(PAY, "theirs", "built on")
    said(a, "undo", PAY)
    assert w.text(PAY) == found.replace("line 30", "theirs")
    assert changed_lines(said(b, "diff")) == ["-line 30", "+theirs"]


def test_undo_by_a_session_alone_brings_back_the_persons_line_that_it_replaced(w):
    found = LINES.replace("line 05", "person")
    (w.root / PAY).write_bytes(found.encode())
    a = w.session()
    a.swap(PAY, "person", "mine")
    said(a, "undo", PAY)
    assert w.text(PAY) == found


def test_undo_of_a_rename_and_an_edit_leaves_a_clean_checkout(w):
    a = w.session()
    a.swap(PAY, "line 05", "mine")
    a.bash(f"mv {PAY} src/paid.py")
    a.swap("src/paid.py", "line 20", "more")
    said(a, "undo", "src")
    assert status(w) == ""


def test_undo_leaves_what_a_peer_built_on_and_says_so(w):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "mine")
    a.swap(PAY, "line 20", "more")
    b.swap(PAY, "mine", "improved")
    done = a.guard("undo", PAY)
    assert done.returncode == 1 and PAY in done.stderr
    assert w.text(PAY) == LINES.replace("line 05", "improved")


def test_undo_keeps_a_new_file_for_the_lines_that_a_peer_added_to_it(w):
    a, b = w.sessions(2)
    a.write("new.txt", "one\ntwo\n")
    b.swap("new.txt", "two\n", "two\ntheirs\n")
    a.guard("undo", "new.txt")
    assert w.text("new.txt") == "theirs\n"


def test_undo_leaves_committed_lines(w):
    a, _ = sharing(w)
    w.sh("git commit -qam both")
    assert not a.edit(PAY).denial
    said(a, "undo", PAY)
    assert w.text(PAY) == BOTH
    assert "no uncommitted" in said(a, "undo", PAY)


def test_lines_that_were_staged_and_then_undone_are_not_in_a_peers_next_commit_unannounced(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.bash(f"git add {PAY}")
    said(a, "undo", PAY)
    b.edit(CART)
    b.bash(f"git add {CART} && git commit -qm cart")
    assert w.sh(f"git show HEAD:{PAY}").stdout == LINES


@posix
def test_undo_keeps_modes_line_ends_and_binary_content(w):
    originals = {"run.sh": b"#!/bin/sh\r\necho\r\n", "logo.png": b"\0\1"}
    for name, content in originals.items():
        (w.root / name).write_bytes(content)
    w.sh("chmod 750 run.sh; git add .; git commit -qm more")
    a = w.session()
    a.edit("run.sh")
    a.write("logo.png", b"\0\2")
    said(a, "undo", ".")
    assert {name: (w.root / name).read_bytes() for name in originals} == originals
    assert (w.root / "run.sh").stat().st_mode & 0o777 == 0o750


def test_undo_of_a_rename_keeps_the_peers_lines(w):
    a, _ = sharing(w)
    a.insist(a.bash(f"mv {PAY} src/paid.py"))
    done = a.guard("undo", "src")
    assert (w.text(PAY), w.text("src/paid.py")) == (LINES, THEIRS)
    assert done.returncode == 1 and "src/paid.py" in done.stderr  # the file that it could not remove


def test_undo_works_outside_a_checkout_and_for_the_person(w):
    (w.home / "notes.txt").write_bytes(LINES.encode())
    a, _ = sharing(w, w.home / "notes.txt")
    assert w.guard("undo", "~/notes.txt", "--session", a.id).returncode == 0
    assert (w.home / "notes.txt").read_text() == THEIRS


def test_undo_ends_the_claim(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    assert b.edit(PAY).denial
    said(a, "undo", PAY)
    assert "free" in b.read(CART).notes
    assert w.session().edit(PAY).silent


@pytest.mark.parametrize(
    "words, cause", [([], "name the files"), ([PAY, "typo.py"], "typo.py"), ([PAY, "--session", "nobody"], "nobody")]
)
def test_undo_with_bad_input_changes_nothing(w, words, cause):
    done = sharing(w)[0].guard("undo", *words)
    assert done.returncode == 1 and cause in done.stderr and w.text(PAY) == BOTH


# wait


@pytest.mark.parametrize("how", ["commit", "plain commit", "undo", "release", "end", "crash", "expiry"])
def test_wait_returns_when_the_holder_lets_go(w, how):
    a, b = w.sessions(2)
    a.edit(PAY)
    with subprocess.Popen(w.command("wait", PAY, "--for", "30s"), cwd=w.root, env=shell_of(b)) as waiting:
        while "waiting" not in a.read(CART).notes:
            assert waiting.poll() is None
            time.sleep(0.05)
        assert b.id in a.heard and waiting.poll() is None
        {
            "commit": lambda: said(a, "commit", "-m", "work"),
            "plain commit": lambda: w.sh("git commit -qam work"),
            "undo": lambda: said(a, "undo", PAY),
            "release": lambda: said(a, "release", PAY),
            "end": a.end,
            "crash": a.crash,
            "expiry": lambda: w.later(46),
        }[how]()
    assert waiting.returncode == 0 and a.heard.count("waiting") == 1


def test_wait_names_the_holder_when_the_time_is_up(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    said(a, "claim", "db:dev", "docs", "--why", "migrating")
    for keys in ([PAY], ["src"], [CART, "db:dev"], ["docs/café.md"]):
        done = b.guard("wait", *keys, "--for", "0.1s")
        assert done.returncode == 1 and a.id in done.stderr, keys
    assert "migrating" in done.stderr
    assert "free" in said(b, "wait", CART, "db:test") and "free" in said(a, "wait", PAY)
    assert a.edit(CART).denial == ""  # waiting claims nothing


@pytest.mark.parametrize("words, cause", [([], "name a file"), ([PAY, "--for", "soon"], "soon")])
def test_wait_with_bad_input(w, words, cause):
    done = w.session().guard("wait", *words)
    assert done.returncode == 1 and cause in done.stderr


# The board and the notes


def uncommitted(w):
    sessions = json.loads(w.guard("status", "--json").stdout)["sessions"]
    return {
        (session["id"], os.path.basename(row["path"])): (row["added"], row["removed"])
        for session in sessions
        for row in session["uncommitted"]
    }


def test_the_board_counts_each_sessions_uncommitted_lines(w):
    w.sh("echo '*.log' > .gitignore; git add .; git commit -qm ignore")
    a, b = sharing(w)
    a.insist(a.edit(PAY))
    a.write("debug.log")
    b.write("new.py", "one\ntwo\n")
    b.bash(f"rm {TAX}")
    theirs = {(b.id, "pay.py"): (1, 1), (b.id, "new.py"): (2, 0), (b.id, "tax.py"): (0, 40)}
    assert uncommitted(w) == {(a.id, "pay.py"): (2, 1), **theirs}
    w.later(50)
    assert re.search(r"src/pay.py +\+2 -1", w.guard("status").stdout)
    said(a, "commit", "-m", "work")
    b.end()
    assert uncommitted(w) == theirs
    w.sh("git add -A; git commit -qm rest")
    assert uncommitted(w) == {}


def test_a_writer_is_told_once_that_a_peer_committed_its_lines(each_door):
    a, b = sharing(each_door)
    assert b.bash("git commit -qam all").denial and not b.retry().denial
    notes = a.read(CART).notes
    assert all(part in notes for part in (b.id, "committed", PAY, each_door.sh("git rev-parse HEAD").stdout[:7]))
    assert "restore" not in notes and a.read(CART).silent and b.read(CART).silent


def test_nobody_is_told_of_a_commit_that_left_their_lines_alone_or_that_the_person_made(w):
    a, b = sharing(w)
    said(b, "commit", "-m", "theirs")
    assert a.read(CART).silent
    w.sh("git commit -qam rest")
    assert "restore" not in a.read(CART).notes and b.id not in a.heard


# Denials

ODD_NAMES = ["src/it's $HOME; `a` (b) & [c]*.py", "docs/-dash", "docs/~", "docs/db:dev"] * (os.name != "nt")


@pytest.fixture(params=[(PAY, "."), *((name, "docs") for name in ("docs/release notes.md", *ODD_NAMES))], ids=" ".join)
def scene(request, w):
    """A file, its holder, and a caller that stands in some folder."""
    name, folder = request.param
    (w.root / name).write_bytes(LINES.encode())
    w.sh("git add . && git commit -qm more --allow-empty")
    a, b = w.session(), w.session(w.root / folder)
    a.swap(name, "line 05", "mine")
    return w.root / name, a, b


def names_the_stake(denial, *parts):
    first_line = denial.splitlines()[0]
    assert all(str(part) in first_line for part in ("nothing ran", *parts)), denial
    assert "repeat the call" in denial and "line 05" not in denial
    return denial


def editing(agent, path, old, new):
    return agent.call("Edit", {"file_path": str(path), "old_string": old, "new_string": new}, lambda: False)


def test_an_edit_of_the_holders_lines_is_offered_a_message_and_a_wait(w, scene):
    path, a, b = scene
    denial = names_the_stake(editing(b, path, "mine", "theirs").denial, path.name, a.id)
    assert "(6)" in denial
    follow(b, denial, "message")
    assert "TEXT" in a.read(CART).notes
    assert run_as(b, offer(denial, "wait") + " --for 0.1s")[1].returncode == 1
    said(a, "commit", "-m", "work")
    assert "free" in follow(b, denial, "wait")


def test_a_discard_is_offered_undo_and_a_commit_is_offered_commit(w, scene):
    path, a, b = scene
    b.swap(path, "line 30", "theirs")
    follow(b, names_the_stake(b.bash("git reset --hard").denial, path.name, a.id), "undo")
    assert path.read_text() == MINE
    b.swap(path, "line 30", "theirs")
    follow(b, names_the_stake(b.bash("git commit -am all").denial, path.name, a.id), "commit")
    assert changed_lines(w.sh("git show --format=").stdout) == ["-line 30", "+theirs"]
    assert path.read_text() == BOTH and a.read(CART).silent


@pytest.mark.parametrize("tool", ["Edit", "Write"])
def test_a_change_elsewhere_in_the_file_is_called_safe_and_is(w, tool):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "mine")
    b.read(PAY)
    denial = (b.write(PAY, BOTH) if tool == "Write" else editing(b, w.root / PAY, "line 30", "theirs")).denial
    assert "safe" in names_the_stake(denial, PAY, a.id) and " wait " not in denial
    assert not b.retry().denial and a.read(CART).silent


def test_a_stale_write_is_told_to_read_again_and_then_passes(w):
    a, b = w.sessions(2)
    b.read(PAY)
    a.edit(PAY)
    a.end()
    assert "Read it again" in names_the_stake(b.write(PAY).denial, PAY, a.id)
    b.read(PAY)
    assert not b.write(PAY, LINES + "edited\nmore\n").denial


def test_a_message_reaches_a_subagent_that_holds_the_file(w):
    child, b = w.session().subagent(), w.session()
    child.edit("docs/release notes.md")
    follow(b, names_the_stake(b.bash("rm docs/release*").denial, "release notes.md", child.id), "message")
    assert "TEXT" in child.read(CART).notes


@pytest.mark.parametrize(
    "command, undone",
    [("git checkout -- src", [PAY]), ("git restore .", [PAY, "README.md"]), ("git clean -fd src", ["src/new.py"])],
)
def test_the_offered_undo_reaches_no_further_than_the_discard_would_have(w, command, undone):
    a, b = sharing(w)
    a.write("src/held.py")
    b.edit("README.md")
    b.write("src/new.py")
    follow(b, b.bash(command).denial, "undo")
    assert set(re.findall(r"(.*) \|", said(b, "diff", "--stat"))) == {PAY, "README.md", "src/new.py"} - set(undone)


def test_the_offered_undo_of_many_files_reaches_no_further_either(w):
    a, b = w.sessions(2)
    a.write("src/held.py")
    b.edit(CART)
    b.bash("touch " + " ".join(f"src/scratch{number}" for number in range(12)))
    follow(b, b.bash("git clean -fd").denial, "undo")
    assert status(w) == f" M {CART}\n?? src/held.py\n"


@pytest.mark.parametrize("command, verb", [("commit -am all", "commit"), ("reset --hard", "undo")])
def test_the_offer_works_from_another_checkout(w, command, verb):
    w.sh('git worktree add -q "../it\'s here" -b side')
    side = w.folder / "it's here"
    a, b = sharing(w, side / PAY)
    b.edit(CART)
    follow(b, b.bash(f"git -C {shlex.quote(str(side))} {command}").denial, verb)
    assert changed_lines(w.sh("git diff", side).stdout) == ["-line 05", "+mine"]
    assert status(w) == f" M {CART}\n"


@pytest.mark.parametrize("command", ["git stash", "git switch feature", "git checkout -b topic", "gh pr checkout 7"])
def test_a_stash_or_a_switch_is_offered_a_worktree(w, command):
    a, b = w.session(), w.session(w.root / "docs")
    a.edit(PAY)
    follow(b, names_the_stake(b.bash(command, run=False).denial, a.id), "worktree")
    assert len(w.sh("git worktree list").stdout.splitlines()) == 2 and status(w) == f" M {PAY}\n"


def test_each_session_is_offered_a_worktree_that_is_not_there_yet(w):
    a, b, c = w.sessions(3)
    a.edit(PAY)
    for agent, command in (b, "git stash"), (c, "git stash"), (b, "git switch feature"):
        follow(agent, agent.bash(command).denial, "worktree")
    assert len(w.sh("git worktree list").stdout.splitlines()) == 4


def test_a_merge_into_a_held_file_is_offered_a_way_on(w):
    w.sh(f"git switch -q feature; echo x >> {PAY}; git commit -qam x; git switch -q main")
    a, b = w.sessions(2)
    said(a, "claim", PAY, "--why", "rewriting it")
    follow(b, names_the_stake(b.bash("git merge feature").denial, PAY, a.id, "rewriting it"), "worktree")
    denial = names_the_stake(b.bash("git cherry-pick feature").denial, PAY, a.id)
    said(a, "release")
    assert "free" in follow(b, denial, "wait")


def test_a_commit_that_must_come_second_is_offered_a_wait(w):
    a, b = w.session(), w.session(w.root / "src")
    a.swap("docs/release notes.md", "line 05", "mine")
    b.swap("../docs/release notes.md", "mine", "improved")
    refusal = b.guard("commit", "-m", "work").stderr
    said(a, "commit", "-m", "work")
    follow(b, refusal, "wait")
    said(b, "commit", "-m", "work")
    assert status(w) == ""


def test_the_first_line_of_a_denial_about_an_object_names_it_and_its_owner(w):
    a, b = w.session(w.worktree("side")), w.session()
    a.edit(PAY)
    a.bash("git commit -qam pay")
    a.edit(CART)
    a.bash("git stash")
    a.bash("systemctl stop queue", "Drain before the migration")
    said(a, "claim", "port:45871")
    commit = w.sh("git rev-parse side").stdout[:7]
    for command, stake in [
        ("git -C ../side commit --amend -m x", commit),
        ("git reset --soft side", commit),
        ("git update-ref refs/heads/side side~", commit),
        ("git stash drop", "stash@{0}"),
        ("git worktree remove ../side", "../side"),
        ("systemctl start queue", "Drain before the migration"),
        ("npx kill-port 45871", "45871"),
    ]:
        names_the_stake(b.bash(command, run=False).denial, stake, a.id)


def test_the_restore_command_in_a_note_works_as_printed(w, scene):
    path, a, b = scene
    b.insist(b.bash("git reset --hard"))
    notes = a.read(CART).notes
    assert restore_id(notes) == restore_id(b.heard)
    follow(a, notes, "restore")
    assert path.read_text() == MINE
