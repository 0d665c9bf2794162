"""What lets a call pass or a line be committed reaches only as far as it should, and holds up no ordinary work."""

import pytest
from test_everyday import at_work
from test_fitting import in_head
from test_lines import by_hand, is_calm, news, owned, posix, ran, run
from test_mixing import IDENTITY, start_with
from test_notes import person
from world import CART, LINES, PAY, TAX

pytestmark = posix


# --- Denials ----------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    "command",
    [
        "git commit -m One && git commit -am Two",
        "git commit -m One && git add -A && git commit -m Two",
        "yes | git add -p && git commit -m One",
        "stage && git commit -m One",
    ],
    ids=["all", "add", "patch", "script"],
)
def test_a_command_that_stages_more_than_is_staged_now_is_still_denied(w, command):
    w.script("stage", "git add -u")
    a, b = at_work(w), w.session()
    a.bash(f"git add {PAY}")
    b.swap(PAY, "line 25", "theirs")
    a.bash(command)
    assert "theirs" not in in_head(w, PAY)


def test_a_pop_onto_a_peers_newer_work_is_denied(w):
    a, b = at_work(w), w.session()
    run(b, "git stash")
    a.swap(PAY, "line 05", "written again"), a.bash(f"git add {PAY}")
    b.bash("git stash pop")
    assert "<<<<<<<" not in w.text(PAY)


# --- Losses -----------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("remover", ["person", "peer"])
def test_a_removed_file_is_not_taken_to_have_moved_into_a_bundle(w, remover):
    a, b = w.sessions(2)
    a.write("util.js", "export function pay() {\n  return 1\n}\n")
    news(a)
    person(w, f"cat util.js {CART} > bundle.js")
    w.script("tidy", "rm util.js")
    person(w, "tidy") if remover == "person" else b.bash("tidy")
    assert " restore " in news(a)


@pytest.mark.parametrize("command", ["rm .env", "echo B=2 > .env"])
def test_a_subagent_that_wipes_its_parents_ignored_file_is_told_of(w, command):
    person(w, "echo .env > .gitignore && git add . && git commit -qm ignore")
    a = w.session()
    a.write(".env", "TOKEN=precious\n")
    helper = a.subagent()
    run(helper, command)
    assert " restore " in helper.heard + news(a)


def test_values_that_a_template_is_copied_over_are_told_as_lost(w):
    start_with(w, "env.example", "DATABASE_URL=changeme\nTOKEN=changeme\n")
    a = w.session()
    a.write("app.env", "DATABASE_URL=postgres://shop@db.invalid:5432/shop\nTOKEN=sk9876543210123456789\n")
    news(a)
    person(w, "cp env.example app.env")
    assert " restore " in news(a)


def test_a_variable_that_a_hard_reset_discards_is_told_as_lost(w):
    start_with(w, "run.sh", "FLAGS=-a\nrun\n")
    person(w, "git checkout -qb next && sed -i s/-a/-b/ run.sh && git commit -qam next && git checkout -q main")
    a = w.session()
    a.swap("run.sh", "-a", "$(compute --all --with-care | sort)")
    news(a)
    person(w, "git reset -q --hard next")
    assert " restore " in news(a)


def test_the_persons_edit_outside_a_checkout_during_a_script_is_told_when_written_over(w):
    person(w, "echo one > ~/notes.txt")
    a = w.session()
    a.read(w.home / "notes.txt")
    a.call("Bash", {"command": "make test"}, lambda: person(w, "echo theirs >> ~/notes.txt"))
    assert a.bash("echo two > ~/notes.txt").denial or not is_calm(a)


# --- Owners -----------------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("away", ["git checkout feature", "git revert --no-edit HEAD"])
def test_a_change_that_is_picked_again_is_not_committed_in_half(w, away):
    a = at_work(w)
    run(a, "git commit -qam one && git tag one"), run(a, away), run(a, "git cherry-pick -n one")
    a.guard("commit", "-m", "Again")
    assert in_head(w, PAY) in (LINES, LINES.replace("line 05", "mine"))


def test_a_peers_write_gives_no_removal_to_whoever_made_it_on_another_branch(w):
    a, b = at_work(w), w.session()
    run(a, "git commit -qam one"), run(a, "git checkout feature")
    b.read(PAY), b.insist(b.write(PAY, LINES.replace("line 05", "mine")))
    assert owned(a) == []


def test_undo_brings_back_what_you_removed_though_an_empty_file_took_its_place(w):
    a = w.session()
    a.bash(f"rm {TAX}")
    person(w, f"touch {TAX}")
    news(a)
    a.guard("undo", TAX)
    assert w.text(TAX) == LINES


def test_the_persons_long_block_under_an_adjusted_line_is_not_undone(w):
    a = w.session()
    a.swap(PAY, "line 05", "server.listen(port, hostname)")
    news(a)
    by_hand(w, PAY, "hostname)", "hostname, () => {\n" + "".join(f"  theirs({n})\n" for n in range(30)) + "})")
    a.guard("undo", PAY)
    assert "theirs" in w.text(PAY)


def test_a_subagents_commit_of_a_folder_leaves_its_parents_unfinished_file(w):
    helper = at_work(w).subagent()
    helper.edit(CART)
    ran(helper.guard("commit", "--agent", helper.agent, "-m", "Cart", "src"))
    assert in_head(w, PAY) == LINES


# --- False alarms -----------------------------------------------------------------------------------------------------


@pytest.mark.parametrize(
    ("old", "new"),
    [("print(total(items, tax)", "print(total(items, taxes))"), ("Thanks for reading", "Thanks for reading :)")],
    ids=["code", "prose"],
)
def test_an_adjustment_that_adds_one_bracket_is_no_loss(w, old, new):
    a = w.session()
    a.swap(PAY, "line 05", old)
    news(a)
    by_hand(w, PAY, old, new)
    assert is_calm(a)


# --- Ordinary work ----------------------------------------------------------------------------------------------------


def test_a_subagent_can_commit_its_lines_in_its_parents_new_file(w):
    a = w.session()
    a.write("new.py", "one = 1\n")
    helper = a.subagent()
    helper.swap("new.py", "one = 1\n", "one = 1\ntwo = 2\n")
    ran(helper.guard("commit", "--agent", helper.agent, "-m", "Two"))


@pytest.mark.parametrize(
    ("name", "text", "mended"),
    [
        ("old.py", "x = 1\ny = 1\nz = 1\nprint 'x'\n", "print('x')"),
        ("tsconfig.json", '{\n"x": 1,\n"y": 1,\n// note\n"z": 1\n}\n', ""),
    ],
    ids=["python", "json"],
)
def test_your_line_in_a_file_that_did_not_parse_before_can_be_committed(w, name, text, mended):
    start_with(w, name, text)
    a, b = w.sessions(2)
    a.swap(name, "1", "2")
    b.swap(name, text.splitlines()[3], mended)
    ran(a.guard("commit", "-m", "Two"))


def test_a_link_to_another_repository_can_be_committed_by_name(w):
    person(w, "git init -q ../lib")
    a = w.session()
    a.bash("ln -s ../lib lib")
    ran(a.guard("commit", "-m", "Link", "lib"))


def test_naming_a_submodule_does_not_stop_the_other_paths(w):
    person(w, f"{IDENTITY} && git clone -q . ../lib && git -c protocol.file.allow=always submodule add ../lib lib")
    person(w, "git commit -qm lib")
    ran(at_work(w).guard("commit", "-m", "Fix", "src", "lib"))


def test_removing_a_heading_whose_block_stays_does_not_wait_for_a_peer(w):
    start_with(w, "list.md", "# Todo\n  - one\n  - two\n  - three\n")
    a, b = w.sessions(2)
    b.swap("list.md", "  - one\n", "")
    a.swap("list.md", "# Todo\n", "")
    ran(a.guard("commit", "-m", "No heading"))
