"""Everyday work raises no false alarm and gives no wrong result: formatters, renames, backups, builds and stashes."""

import pytest
from test_lines import news
from test_notes import person, posix
from world import LINES, PAY

TABLE = "| Name | Meaning |\n|---|---|\n| alpha | the first letter |\n"
ALIGNED = "| Name  | Meaning          |\n| ----- | ---------------- |\n| alpha | the first letter |\n"
PAGE = "<html>\n  <body>\n    <p>Welcome to the shop</p>\n  </body>\n</html>\n"


def at_work(w):
    """A session that has changed one line, and waits for the person."""
    a = w.session()
    a.swap(PAY, "line 05", "mine")
    news(a)
    return a


# --- False alarms -----------------------------------------------------------------------------------------------------


@posix
@pytest.mark.parametrize("command", ["rm ../out.json", "echo {} > ../out.json"])
def test_what_your_own_script_wrote_outside_the_checkout_is_not_the_persons_edit(w, command):
    w.script("report", "echo run >> ../out.json")
    a = w.session()
    a.bash("report")
    a.read("../out.json")
    a.bash("report")
    assert a.bash(command).silent


@pytest.mark.parametrize(
    ("name", "written", "formatted"),  # as prettier formats them
    [
        ("notes.md", TABLE, ALIGNED),
        ("index.html", "<!DOCTYPE html>\n" + PAGE, "<!doctype html>\n" + PAGE),
    ],
    ids=["table", "doctype"],
)
def test_format_on_save_is_no_loss_and_the_commit_has_every_line(w, name, written, formatted):
    a = w.session()
    a.write(name, written)
    news(a)
    (w.root / name).write_bytes(formatted.encode())
    notes = news(a)
    assert a.guard("commit", "-m", "Add it").returncode == 0
    assert (notes, w.sh(f"git show HEAD:{name}").stdout) == ("", formatted)


@posix
def test_a_peers_formatter_that_aligns_a_table_takes_no_work(w):
    w.script("prettier", f"printf '%s' '{ALIGNED}' > notes.md")
    a, b = w.sessions(2)
    a.write("notes.md", TABLE)
    b.insist(b.bash("prettier --write ."))
    assert "restore" not in b.heard + news(a)


@pytest.mark.parametrize(
    "then", ["git commit -qam rename", "sed -i 's/line 30/import/' src/billing.py"], ids=["commit", "edit"]
)
def test_the_persons_rename_is_no_loss_whatever_follows_it(w, then):
    a = at_work(w)
    person(w, f"git mv {PAY} src/billing.py && {then}")
    assert "mine" in w.text("src/billing.py")
    assert "restore" not in news(a)


def test_a_worktree_that_the_person_commits_merges_and_removes_is_no_loss(w):
    a, tree = w.session(), w.worktree("fix")
    a.swap(f"../fix/{PAY}", "line 05", "mine")
    news(a)
    person(w, f"git -C {tree.as_posix()} commit -qam fix && git merge fix && git worktree remove ../fix")
    assert "mine" in w.text(PAY)
    assert "restore" not in news(a)


def test_a_stash_that_the_person_pops_and_commits_on_another_branch_is_no_loss(w):
    a = at_work(w)
    person(w, "git stash")
    news(a)
    person(w, "git checkout feature && git stash pop && git commit -qam fix && git checkout main")
    assert "restore" not in news(a)


@pytest.fixture
def builders(w):
    """Two sessions that each make clean builds. One has looked at the output once."""
    w.script("build", "mkdir -p dist; echo $$ > dist/app.js")
    w.sh("echo dist > .gitignore && git add . && git commit -qm ignore")
    a, b = w.sessions(2)
    a.bash("build")
    a.bash("head dist/app.js")
    b.insist(b.bash("rm -rf dist && build"))
    a.insist(a.bash("rm -rf dist && build"))
    return a, b


@posix
def test_a_peers_build_output_is_not_the_persons_edit(builders):
    assert "outside any session" not in builders[0].heard


@posix
def test_clean_builds_in_turn_are_not_denied_as_stale_every_time(builders):
    a, b = builders
    b.insist(b.bash("rm -rf dist && build"))
    assert not a.bash("rm -rf dist && build").denial  # it has not read the file since it was told


@pytest.mark.parametrize("move", ["mv", "git mv"])
def test_a_file_that_is_moved_away_and_back_is_nobodys_work(w, move):
    a, b = w.sessions(2)
    a.bash(f"{move} {PAY} {PAY}.off")
    a.bash(f"{move} {PAY}.off {PAY}")
    assert w.sh("git status --short").stdout == ""
    assert not b.edit(PAY).denial


@posix
def test_what_else_a_peers_formatter_touches_up_stays_its_writers(w):
    w.script("prettier", "sed -i.old 's/DOCTYPE/doctype/' index.html && rm index.html.old")
    a, b = w.sessions(2)
    a.write("index.html", "<!DOCTYPE html>\n" + PAGE)
    b.insist(b.bash("prettier --write ."))
    assert "restore" not in b.heard + news(a)
    assert "+<!doctype html>" in a.guard("diff").stdout


def test_the_person_may_fill_in_a_variable(w):
    a = w.session()
    a.write(".env", "DEBUG=1\nTOKEN=fill-me-in\n")
    (w.root / ".env").write_bytes(b"DEBUG=1\nTOKEN=0123456789876543210123456789\n")
    assert news(a) == ""


# --- Their look-alikes, which are losses ------------------------------------------------------------------------------


@posix
def test_the_persons_edit_outside_the_checkout_is_told_though_a_script_ran_before_it(w):
    w.script("report", "echo run >> ../out.json")
    a = w.session()
    a.bash("report"), a.read("../out.json"), a.bash("report")
    person(w, "sleep 0.05 && echo theirs >> ../out.json")
    assert "outside any session" in a.bash("rm ../out.json").notes


@posix
@pytest.mark.parametrize(("command", "change"), [("prettier --write .", "/mine/d"), ("tidy", "s/mine/Mine/")])
def test_a_fixer_that_removes_a_line_takes_work_and_so_does_any_script_that_changes_one(w, command, change):
    w.script(command.split()[0], f"sed -i.old '{change}' README.md && rm README.md.old")
    a, b = w.sessions(2)
    a.swap("README.md", "line 05\n", "line 05\nall of this is mine\n")
    b.insist(b.bash(command))
    assert " restore " in news(a)


@pytest.mark.parametrize("command", [f"head {PAY} > part.py && rm {PAY}", f"seq 99 > other.py && rm {PAY}"])
def test_a_removed_file_is_lost_unless_a_new_one_has_most_of_it(w, command):
    a = at_work(w)
    person(w, command)
    assert f'"{PAY}" is gone' in news(a)


def test_a_removed_file_is_lost_though_an_older_copy_of_it_is_there(w):
    person(w, f"cp {PAY} copy.py && sleep 0.05")
    a = at_work(w)
    person(w, f"rm {PAY}")
    assert f'"{PAY}" is gone' in news(a)


def test_work_in_a_worktree_that_the_person_removes_uncommitted_is_lost(w):
    a, _ = w.session(), w.worktree("fix")
    a.swap(f"../fix/{PAY}", "line 05", "mine")
    person(w, "git worktree remove --force ../fix")
    assert " restore " in news(a)


# --- Commands ---------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "steps",
    [
        ["git commit -qam wip", "git checkout feature", "git checkout main", "git reset HEAD~1"],
        ["git commit -qam wip", f"git checkout HEAD~1 -- {PAY}", f"git checkout HEAD -- {PAY}", "git reset HEAD~1"],
        ["cp -r src ../backup", "rm -rf src", "mv ../backup src"],
    ],
    ids=["other branch", "old version", "folder backup"],
)
def test_work_that_comes_back_is_committed_with_its_removals(w, steps):
    a = at_work(w)
    for step in steps:
        a.bash(step)
    assert a.guard("commit", "-m", "Fix").returncode == 0
    assert w.sh(f"git show HEAD:{PAY}").stdout == LINES.replace("line 05", "mine")


def test_the_persons_stash_is_not_the_work_of_the_session_that_pops_it(w):
    person(w, f"echo theirs >> {PAY} && git stash")
    a = w.session()
    a.bash("git stash pop")
    a.guard("undo", ".")
    assert "theirs" in w.text(PAY)


def test_undo_leaves_an_ignored_file_that_was_moved_away_and_back(w):
    person(w, "echo .env > .gitignore && git add . && git commit -qm ignore && echo KEY=1 > .env")
    a = w.session()
    a.bash("mv .env .env.bak")
    a.bash("mv .env.bak .env")
    a.guard("undo", ".")
    assert (w.root / ".env").exists()


@pytest.mark.parametrize("first", ["true", "cat .env"])
def test_commit_leaves_out_the_persons_ignored_file_that_was_moved_aside(w, first):
    person(w, "echo .env > .gitignore && git add . && git commit -qm ignore && echo KEY=1 > .env")
    a = at_work(w)
    a.bash(first), a.bash("mv .env .env.bak")
    assert a.guard("commit", "-m", "Fix").returncode == 0
    assert w.sh("git status --short").stdout == "?? .env.bak\n"


@pytest.mark.parametrize("source", ["~/art/logo.svg docs/", "~/art docs/"])
@pytest.mark.parametrize("reads", [False, True])
def test_undo_does_not_delete_the_persons_file_that_was_moved_into_the_checkout(w, source, reads):
    person(w, "mkdir ~/art && echo logo > ~/art/logo.svg")
    a = w.session()
    if reads:
        a.read(w.home / "art/logo.svg")
    a.bash(f"mv {source}")
    a.guard("undo", "docs")
    assert [path.read_text() for path in (w.root / "docs").rglob("logo.svg")] == ["logo\n"]


@pytest.mark.parametrize(
    "steps",
    [
        ["echo fresh > ../draft && mv ../draft new.py"],
        ["echo fresh > ../draft", "mv ../draft new.py"],
        [f"mv {PAY} new.py && echo 'from new import *' > {PAY}"],
    ],
    ids=["at once", "later", "leaving a stub"],
)
def test_a_file_of_your_own_or_of_gits_that_you_move_is_yours_to_commit(w, steps):
    a = w.session()
    for step in steps:
        a.bash(step)
    assert a.guard("commit", "-m", "Add it").returncode == 0
    assert w.sh("git status --short").stdout == ""


def test_your_own_stash_is_yours_in_another_worktree(w):
    a, tree = at_work(w), w.worktree("fix")
    a.bash("git stash")
    a.cwd = tree
    a.bash("git stash pop")
    assert "+mine" in a.guard("diff").stdout
