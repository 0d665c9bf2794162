"""Whose each line is, what counts as lost, how it comes back, and when a claim ends."""

import os
import re
import shlex

import pytest
from world import CART, LINES, PAY, TAX, Agent, Reply, restore_id

posix = pytest.mark.skipif(os.name == "nt", reason="needs shell scripts as programs")
MINE = ["+precious", "-line 05"]
THEIRS = ["+second", "-line 30"]
BOTH = LINES.replace("line 05", "precious").replace("line 30", "second")


def news(agent):
    return Reply(agent.event("UserPromptSubmit", prompt="go on")).notes


def run(agent, command):
    return agent.insist(agent.bash(command))


def ran(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def owned(agent, *paths):
    """The lines that its `diff` adds and removes."""
    return sorted(re.findall(r"^(?!\+\+\+|---)[-+].*", ran(agent.guard("diff", *paths)), re.MULTILINE))


def is_calm(*agents):
    """Whether none of them has been offered anything back."""
    for agent in agents:
        news(agent)
    return not any(" restore " in agent.heard for agent in agents)


def take_back(agent, *options):
    news(agent)
    return agent.guard("restore", restore_id(agent.heard), *options)


def committed(w, name, content):
    (w.root / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    w.sh(f"git add {name} && git commit -qm base")


def by_hand(w, name, old, new):
    path = w.root / name
    assert old.encode() in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def formatter(w, name, text):
    """A `ruff`, and a `tidy` that the guard cannot know, which both put this text into the file."""
    (w.folder / "formatted").write_bytes(text.encode())
    for program in ("ruff", "tidy"):
        w.script(program, f"cat {shlex.quote(str(w.folder / 'formatted'))} > {name}")


def holds(w, secret):
    return any(secret.encode() in path.read_bytes() for path in w.state.rglob("*") if path.is_file())


def with_setup(w, code, agent, *words):
    """Runs a command of the guard on a machine that behaves as `code` makes it."""
    command = w.command
    w.command = lambda *words: [
        word.replace("import sys, time\n", f"import os, sys, time\n{code}\n") for word in command(*words)
    ]
    try:
        return agent.guard(*words)
    finally:
        w.command = command


@pytest.fixture
def pair(w):
    """Two sessions with one change each in one file."""
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "precious")
    b.swap(PAY, "line 30", "second")
    return a, b


@pytest.fixture
def clobbered(w):
    """The second session has written its stale copy over the first one's change."""
    a, b = w.sessions(2)
    b.read(PAY)
    a.swap(PAY, "line 05", "precious")
    b.insist(b.write(PAY, LINES.replace("line 30", "second")))
    return a, b


# Whose a line is


def test_each_session_owns_what_it_added_and_removed(w, pair):
    a, b = pair
    a.swap(PAY, "line 10\n", "")
    by_hand(w, PAY, "line 20", "typed")
    assert (owned(a), owned(b)) == ([*MINE, "-line 10"], THEIRS)
    assert is_calm(a, b)


def test_equal_lines_at_different_places_have_different_owners(w):
    committed(w, PAY, "def f():\n    pass\n\n" * 3)
    a, b = w.sessions(2)
    a.swap(PAY, "def f():\n", "def a():\n    pass\n\ndef f():\n")
    b.swap(PAY, "def f():\n", "def b():\n    pass\n\ndef f():\n")
    assert (owned(a), owned(b)) == (["+", "+    pass", "+def a():"], ["+", "+    pass", "+def b():"])
    ran(a.guard("undo", PAY))
    assert w.text(PAY) == "def b():\n    pass\n\n" + "def f():\n    pass\n\n" * 3


@posix
@pytest.mark.parametrize("by", ["ruff format .", "tidy", "person"])
@pytest.mark.parametrize(
    "tidied",
    [
        "    total = add(price, 'tax')\n",
        "total=add( price,'tax' )\n",
        'total = add(price, "tax")\n',
        "total = add(\n    price,\n    'tax',\n)\n",
    ],
    ids=["indent", "spaces", "quotes", "wrapping"],
)
def test_a_formatter_changes_no_owner(w, by, tidied):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05\n", "line 05\ntotal = add(price, 'tax')\n")
    formatter(w, PAY, LINES.replace("line 05\n", "line 05\n" + tidied))
    w.sh("tidy") if by == "person" else run(b, by)
    assert is_calm(a, b)
    assert (owned(a), owned(b)) == (sorted("+" + line for line in tidied.splitlines()), [])


@posix
def test_a_reformatted_committed_line_is_its_reformatters_but_no_loss(w):
    a, b = w.sessions(2)
    formatter(w, PAY, LINES.replace("line 05", "line  05"))
    a.bash(f"ruff format {PAY}")
    assert owned(a) == ["+line  05", "-line 05"]
    run(b, f"git checkout -- {PAY}")
    assert is_calm(a, b)


@posix
@pytest.mark.parametrize("by", ["ruff check --fix .", "tidy", "person"])
def test_an_import_sorter_changes_no_owner(w, by):
    committed(w, PAY, "import json\nimport os\nimport sys\n\n" + LINES)
    a, b = w.sessions(2)
    a.swap(PAY, "import sys\n", "import sys\nimport abc\n")
    b.swap(PAY, "import json\n", "import zlib\nimport json\n")
    formatter(w, PAY, "import abc\nimport json\nimport os\nimport sys\nimport zlib\n\n" + LINES)
    w.sh("tidy") if by == "person" else run(b, by)
    assert is_calm(a, b)
    assert (owned(a), owned(b)) == (["+import abc"], ["+import zlib"])


MOVES = [
    (f"mv {PAY} src/bill.py", "src/bill.py"),
    (f"git mv {PAY} src/bill.py", "src/bill.py"),
    (f"mv {PAY} docs/", "docs/pay.py"),
    ("mv src lib", "lib/pay.py"),
    ("git mv src lib", "lib/pay.py"),
]


@pytest.mark.parametrize("by", ["peer", "person"])
@pytest.mark.parametrize(("command", "name"), MOVES)
def test_a_move_changes_no_owner(w, by, command, name):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "precious")
    w.sh(command) if by == "person" else run(b, command)
    assert is_calm(a, b)
    assert a.id in w.session().bash(f"rm {name}").denial
    by_hand(w, name, "precious", "line 05")
    ran(take_back(a))
    assert w.text(name) == LINES.replace("line 05", "precious") and not (w.root / PAY).exists()


@pytest.mark.parametrize("command", [f"cp -p ../old {PAY}", f"mv ../old {PAY}"])
@pytest.mark.parametrize("by", ["peer", "person"])
def test_a_copy_of_the_same_size_with_the_old_time_is_a_change(w, by, command):
    if os.name == "nt" and command.startswith("cp"):
        pytest.skip("Windows has no time of change that a copy cannot set; see docs/limits.md")
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "my line")
    w.sh(f"git show HEAD:{PAY} > ../old && touch -r {PAY} ../old")
    w.sh(command) if by == "person" else run(b, command)
    ran(take_back(a))
    assert w.text(PAY) == LINES.replace("line 05", "my line")


def test_a_file_copied_in_with_an_old_time_is_the_copiers(w):
    a = w.session()
    w.sh("echo precious > ../old && touch -t 200101010000 ../old")
    a.bash("cp -p ../old new.txt")
    assert owned(a) == ["+precious"]


def test_after_clear_the_new_session_has_the_lines_and_the_claims(w, pair):
    a, b = pair
    a.event("SessionEnd", reason="clear")
    heir = Agent(w, a.host, "after-clear", a.cwd)
    heir.event("SessionStart", source="clear")
    assert (owned(heir), owned(b)) == (MINE, THEIRS)
    assert heir.id in w.session().edit(PAY).denial
    run(b, "git checkout .")
    ran(take_back(heir))
    assert "precious" in w.text(PAY)


def test_a_subagents_lines_pass_to_its_parent_when_it_stops(w):
    parent, other = w.sessions(2)
    child = parent.subagent()
    child.swap(PAY, "line 05", "precious")
    assert owned(parent) == []
    child.end()
    assert owned(parent) == MINE
    run(other, "git checkout .")
    ran(take_back(parent))
    assert owned(parent) == MINE


# Scripts


@posix
def test_a_script_owns_its_change_to_a_followed_file(w):
    w.script("generate", f"echo generated >> {PAY}")
    a = w.session()
    a.read(PAY)
    a.bash("generate")
    assert owned(a) == ["+generated"]


@pytest.mark.parametrize("meanwhile", ["two scripts", "background"])
def test_a_change_has_no_owner_unless_just_one_script_runs(w, meanwhile):
    a, b = w.sessions(2)
    a.read(PAY)
    if meanwhile == "background":
        a.bash("npm run dev", run=False, run_in_background=True)
        by_hand(w, PAY, "line 05", "typed")
    else:
        script = {"command": "make test"}
        a.call("Bash", script, lambda: b.call("Bash", script, lambda: by_hand(w, PAY, "line 05", "typed")))
    assert owned(a) == owned(b) == []


@posix
def test_a_file_that_is_probably_a_sessions_is_guarded_but_committed_only_when_named(w):
    w.script("generate", f"echo generated >> {TAX}")
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "precious")
    a.bash("generate")
    assert TAX in b.bash(f"git checkout -- {TAX}").denial
    assert TAX in ran(a.guard("commit", "-m", "mine"))
    assert w.sh("git status --porcelain").stdout == f" M {TAX}\n"
    ran(a.guard("commit", "-m", "generated", TAX))
    assert w.sh("git status --porcelain").stdout == ""


def test_what_the_person_changed_before_a_script_is_not_probably_the_sessions(w):
    by_hand(w, TAX, "line 05", "typed")
    a, b = w.sessions(2)
    a.bash("make test", run=False)
    assert not b.bash(f"git checkout -- {TAX}").denial


# Commits and stashes


def test_a_partial_commit_leaves_the_rest_uncommitted(w):
    a = w.session()
    a.swap(PAY, "line 05", "precious")
    a.swap(PAY, "line 30", "second")
    w.sh(f"printf 'y\\nn\\n' | git add -p {PAY} && git commit -qm part")
    assert is_calm(a) and owned(a) == THEIRS
    w.sh("git checkout .")
    ran(take_back(a))
    assert w.text(PAY) == BOTH


def test_a_partial_commit_and_a_discard_at_once_lose_the_rest(w, pair):
    a, b = pair
    w.sh(f"printf 'y\\nn\\n' | git add -p {PAY} && git commit -qm part && git checkout .")
    assert is_calm(a)
    ran(take_back(b))
    assert w.text(PAY) == BOTH


def test_a_stale_buffer_that_the_person_commits_is_a_loss(w):
    a = w.session()
    a.swap(PAY, "line 05", "precious")
    (w.root / PAY).write_bytes(LINES.replace("line 30", "second").encode())
    w.sh("git commit -qam typed")
    ran(take_back(a))
    assert w.text(PAY) == BOTH and owned(a) == MINE


@pytest.mark.parametrize("by", ["self", "peer", "person"])
@pytest.mark.parametrize(
    "command",
    [
        "git commit -qam work && git switch -q feature",
        "git switch -qc topic && git commit -qam work && git switch -q main",
        "git commit -qam work && git revert --no-edit HEAD",
    ],
)
def test_work_that_is_committed_and_left_in_one_command_is_no_loss(w, by, command):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "precious")
    w.sh(command) if by == "person" else run(a if by == "self" else b, command)
    assert w.text(PAY) == LINES
    assert is_calm(a, b) and owned(a) == owned(b) == []


@pytest.mark.parametrize("reset", ["git reset -q --soft HEAD~", "git reset -q HEAD~"])
def test_work_is_its_writers_again_when_its_commit_is_taken_back(w, pair, reset):
    a, b = pair
    w.sh("git commit -qam both")
    assert owned(a) == []
    w.sh(reset)
    assert (owned(a), owned(b)) == (MINE, THEIRS)
    assert is_calm(a, b)


@pytest.mark.parametrize("has_seen", [False, True])
def test_a_committed_change_is_lost_only_to_a_copy_that_never_had_it(w, has_seen):
    a, b = w.sessions(2)
    b.read(PAY)
    a.swap(PAY, "line 05", "precious")
    a.bash("git commit -qam mine")
    if has_seen:
        b.read(PAY)
    b.insist(b.write(PAY, LINES.replace("line 30", "second")))
    assert is_calm(a) == has_seen
    if not has_seen:
        ran(take_back(a))
        assert w.text(PAY) == BOTH


def test_an_edit_in_place_does_not_show_the_rest_of_the_file(w):
    a, b = w.sessions(2)
    b.read(PAY)
    a.swap(PAY, "line 05", "precious")
    a.bash("git commit -qam mine")
    b.swap(PAY, "line 30", "second", read=False)
    b.insist(b.write(PAY, LINES.replace("line 30", "second")))
    ran(take_back(a))
    assert w.text(PAY) == BOTH


def stash_as(w, pair, by):
    return w.sh if by == "person" else lambda command: run(pair[by == "peer"], command)


@pytest.mark.parametrize("back", ["git stash pop", "git stash apply && git stash drop"])
@pytest.mark.parametrize("by", ["self", "peer", "person"])
def test_stashed_work_is_its_writers_again_when_it_comes_back(w, pair, by, back):
    a, b = pair
    a.write("new.txt", "fresh\n")
    a.swap(CART, "line 10\n", "")
    stash_as(w, pair, by)("git stash -u")
    assert is_calm(a, b) and owned(a) == []
    stash_as(w, pair, by)(back)
    assert is_calm(a, b)
    assert (owned(a), owned(b)) == (["+fresh", *MINE, "-line 10"], THEIRS)


def test_a_stash_and_a_pop_change_no_owner_where_a_removed_and_a_new_block_end_alike(w):
    committed(w, PAY, "def old():\n    return\n}\n" + LINES)
    a, b = w.sessions(2)
    a.swap(PAY, "def old():\n    return\n}\n", "precious\n")
    b.swap(PAY, "line 00\n", "def new():\n    return\nline 00\n")
    before = owned(a), owned(b)
    run(b, "git stash")
    run(b, "git stash pop")
    assert (owned(a), owned(b)) == before


def test_a_stash_and_a_pop_change_no_owner_where_lines_were_built_on(w):
    committed(w, PAY, "def old():\n    return\n}\n" + LINES)
    a, b = w.sessions(2)
    a.swap(PAY, "def old():\n    return\n}\n", "total = 1\n")
    b.swap(PAY, "total = 1\n", "total = 2\n")
    a.swap(PAY, "line 00\n", "def new():\n    return\n}\nline 00\n")
    before = owned(a), owned(b)
    w.sh("git stash")
    news(a)
    w.sh("git stash pop")
    assert (owned(a), owned(b)) == before


def test_to_stash_and_pop_a_stale_copy_makes_none_of_it_yours(w):
    old, new, between = "def old():\n    return\n}\n", "def new():\n    return\n}\n", "one\ntwo\n"
    committed(w, PAY, between + old + LINES)
    a, b = w.sessions(2)
    b.read(PAY)
    a.swap(PAY, between + old, new + between)
    a.bash("git commit -qam mine")
    b.insist(b.write(PAY, between + old + LINES.replace("line 30", "second")))
    stasher = w.session()
    run(stasher, "git stash")
    run(stasher, "git stash pop")
    assert (owned(stasher), owned(b)) == ([], THEIRS)


def test_stashed_work_comes_back_to_its_writer_over_a_new_commit(w, pair):
    a, b = pair
    run(b, "git stash")
    by_hand(w, PAY, "line 18", "typed")
    w.sh("git commit -qam typed")
    run(b, "git stash pop")
    assert is_calm(a, b) and (owned(a), owned(b)) == (MINE, THEIRS)


@pytest.mark.parametrize("drop", ["git stash drop", "git stash clear"])
@pytest.mark.parametrize(("by", "dropper"), [("self", "peer"), ("peer", "peer"), ("person", "person")])
def test_a_stash_entry_that_another_drops_is_lost(w, by, dropper, drop):
    pair = a, _ = w.sessions(2)
    a.swap(PAY, "line 05", "precious")
    stash_as(w, pair, by)("git stash")
    assert is_calm(a)
    stash_as(w, pair, dropper)(drop)
    ran(take_back(a))
    assert owned(a) == MINE


@pytest.mark.parametrize("stash", ["git stash -u", f"git stash -q -- {PAY} && git stash -u"])
def test_work_in_several_files_comes_back_from_dropped_stash_entries(w, stash):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "precious"), a.swap(CART, "line 06", "dear"), a.write("new.py", "fresh\n")
    mine = owned(a)
    run(b, stash)
    assert is_calm(a)
    run(b, "git stash clear")
    ran(take_back(a))
    assert owned(a) == mine


def test_to_drop_your_own_stash_entry_is_no_loss(w):
    a = w.session()
    a.swap(PAY, "line 05", "precious")
    assert a.bash("git stash").silent and a.bash("git stash drop").silent
    assert news(a) == ""


def test_an_old_stash_entry_does_not_hide_a_loss(w):
    a = w.session()
    a.swap(PAY, "line 05", "precious")
    w.sh("git stash && git stash apply")
    a.swap(PAY, "line 30", "second")
    w.sh("git checkout .")
    ran(take_back(a))
    assert w.text(PAY) == BOTH


# What counts as lost

SMALL_CHANGES = {
    "one character": ("if a > b:\n", "if a >= b:\n"),
    "russian": ("привет\n", "до свидания\n"),
    "chinese": ("你好\n", "再见\n"),
    "punctuation": ("x = [1]\n", "x = {1}\n"),
    "precedence": ("x = a + b * c\n", "x = (a + b) * c\n"),
    "removal": ("debug()\n", ""),
    "repeated line": ("retry()\n", "retry()\nretry()\n"),
    "bracket": ("end\n", "end\n}\n"),
    "order": ("lock()\nread()\n", "read()\nlock()\n"),
}


@pytest.mark.parametrize("by", ["peer", "person"])
@pytest.mark.parametrize("kind", SMALL_CHANGES)
def test_the_smallest_change_is_lost_to_a_stale_copy_and_comes_back(w, kind, by):
    old, new = SMALL_CHANGES[kind]
    base = LINES.replace("line 05\n", old)
    committed(w, PAY, base)
    a, b = w.sessions(2)
    b.read(PAY)
    a.swap(PAY, old, new)
    stale = base.replace("line 30", "second")
    (w.root / PAY).write_bytes(stale.encode()) if by == "person" else b.insist(b.write(PAY, stale))
    ran(take_back(a))
    assert w.text(PAY) == stale.replace(old, new)


def test_a_removal_is_lost_though_the_stale_copy_removes_the_block_beside_it(w):
    one, two = "def one():\n    return\n", "def two():\n    return\n"
    committed(w, PAY, one + two + LINES)
    a, b = w.sessions(2)
    b.read(PAY)
    a.swap(PAY, two, "")
    b.insist(b.write(PAY, two + LINES))
    ran(take_back(a))
    assert w.text(PAY) == LINES


ENCODINGS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "no final newline": lambda text: text.rstrip().encode(),
    "latin-1": lambda text: text.replace("line 20", "café").encode("latin-1"),
}


@pytest.mark.parametrize("kind", ENCODINGS)
def test_the_first_and_last_lines_are_followed_in_any_encoding(w, kind):
    encode = ENCODINGS[kind]
    committed(w, PAY, encode(LINES))
    a, b = w.sessions(2)
    b.read(PAY)
    a.swap(PAY, "line 00", "first")
    a.swap(PAY, "line 39", "last")
    stale = LINES.replace("line 30", "second")
    b.insist(b.write(PAY, encode(stale)))
    ran(take_back(a))
    assert (w.root / PAY).read_bytes() == encode(stale.replace("line 00", "first").replace("line 39", "last"))
    ran(a.guard("undo", PAY))
    assert (w.root / PAY).read_bytes() == encode(stale)


def test_adding_a_line_after_one_with_no_end_takes_nothing_from_its_writer(w):
    a, b = w.sessions(2)
    a.swap(PAY, "line 39\n", "line 39\nprecious")
    b.swap(PAY, "precious", "precious\nsecond")
    assert is_calm(a, b) and (owned(a), owned(b)) == (["+precious"], ["+second"])


@pytest.mark.parametrize("setup", ["git config core.autocrlf true", "echo '*.py eol=crlf' > .gitattributes"])
def test_line_ends_that_git_converts_are_nobodys_change(w, setup):
    w.sh(f"{setup} && rm {PAY} && git checkout -q -- {PAY}")
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "precious")
    b.swap(PAY, "line 30", "second")
    assert (owned(a), owned(b)) == (MINE, THEIRS)
    ran(a.guard("commit", "-m", "mine"))
    w.sh("git checkout .")
    assert is_calm(a)
    ran(take_back(b))
    assert (w.root / PAY).read_bytes() == BOTH.replace("\n", "\r\n").encode()


def test_an_editor_that_changes_all_line_ends_takes_nothing(w, pair):
    by_hand(w, PAY, "\n", "\r\n")
    assert is_calm(*pair)
    w.sh("git checkout .")
    ran(take_back(pair[0]))
    assert "precious" in w.text(PAY)


def test_a_file_that_is_not_text_counts_as_one_line(w):
    committed(w, "logo.png", b"\0one\ntwo\n")
    a, b = w.sessions(2)
    a.write("logo.png", b"\0uno\ntwo\n")
    b.insist(b.write("logo.png", b"\0one\ndos\n"))
    ran(take_back(a))
    assert (w.root / "logo.png").read_bytes() == b"\0uno\ntwo\n"


def test_a_removed_file_that_a_peer_brings_back_is_a_loss(w):
    a, b = w.sessions(2)
    a.bash(f"rm {PAY}")
    run(b, "git checkout .")
    ran(take_back(a))
    assert not (w.root / PAY).exists()


def test_the_note_counts_the_lines(w):
    a = w.session()
    a.swap(PAY, "line 05\n", "line 05\none\ntwo\nthree\n")
    w.sh("git checkout .")
    assert "(3 lines)" in news(a)


def test_lines_that_a_peer_built_on_are_no_loss_and_come_first(w):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "total = 1")
    assert " restore " not in b.swap(PAY, "total = 1", "total = 2").notes
    assert b.id in news(a) and "wrote over" not in a.heard
    assert b.guard("commit", "-m", "too early").returncode
    ran(a.guard("commit", "-m", "first"))
    assert w.sh(f"git show HEAD:{PAY}").stdout == LINES.replace("line 05", "total = 1")
    assert owned(b) == ["+total = 2", "-total = 1"]


def test_lines_that_a_peer_built_on_can_be_had_back(w):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "total = 1")
    b.swap(PAY, "total = 1", "total = 2")
    b.swap(PAY, "line 30", "second")
    ran(take_back(a))
    assert w.text(PAY) == BOTH.replace("precious", "total = 1")


@pytest.mark.parametrize(("typed", "is_loss"), [("timeout = 600", False), ("timeout = 100", True), ("pass", True)])
def test_a_line_that_the_person_adjusted_stays_the_actors(w, typed, is_loss):
    committed(w, PAY, LINES.replace("line 05", "timeout = 100"))
    a = w.session()
    a.swap(PAY, "timeout = 100", "timeout = 300")
    by_hand(w, PAY, "timeout = 300", typed)
    assert is_calm(a) != is_loss
    assert ("+" + typed in owned(a)) != is_loss


def test_two_lines_do_not_resemble_each_other_by_their_alphabet_alone(w):
    a, mine, typed = w.session(), "налог", "вагон"
    a.swap(PAY, "line 05", mine)
    by_hand(w, PAY, mine, typed)
    ran(take_back(a))
    assert mine in w.text(PAY)


@pytest.mark.parametrize("name", ["local.env", "../notes.txt"])
@pytest.mark.parametrize("minutes", [10, 50])
def test_outside_gits_care_lines_are_the_writers_only_while_its_claim_lasts(w, name, minutes):
    committed(w, ".gitignore", "*.env\n")
    a, b = w.sessions(2)
    a.write(name, "precious\n")
    w.later(minutes)
    b.read(name)
    assert bool(b.bash(f"rm {name}").denial) == (minutes < 45)
    w.sh(f"rm -f {name}")
    assert is_calm(a) == (minutes > 45)


# Restore


def test_restore_keeps_the_rest_of_the_change_and_all_since(w, clobbered):
    a, b = clobbered
    b.swap(PAY, "line 04", "touches above")
    by_hand(w, PAY, "line 06", "touches below")
    ran(take_back(a))
    assert w.text(PAY) == BOTH.replace("line 04", "touches above").replace("line 06", "touches below")
    assert (owned(a), owned(b)) == (MINE, ["+second", "+touches above", "-line 04", "-line 30"])
    assert "wrote over" not in news(b)


def test_two_entries_at_the_top_of_a_list_both_stay(w):
    a, b = w.sessions(2)
    b.read(PAY)
    a.swap(PAY, "line 00\n", "fixed the cart\nline 00\n")
    b.insist(b.write(PAY, "added a tax\n" + LINES))
    ran(take_back(a))
    assert sorted(w.text(PAY).splitlines()[:2]) == ["added a tax", "fixed the cart"]
    assert (owned(a), owned(b)) == (["+fixed the cart"], ["+added a tax"])


def test_restore_twice_or_after_retyping_adds_nothing_twice(w):
    a = w.session()
    a.swap(PAY, "line 05\n", "line 05\nprecious\n")
    a.swap(PAY, "line 30\n", "line 30\nsecond\n")
    wanted = w.text(PAY)
    w.sh("git checkout .")
    a.swap(PAY, "line 05\n", "line 05\nprecious\n")
    for _ in range(2):
        ran(take_back(a))
        assert w.text(PAY) == wanted


def test_restore_does_not_double_the_part_of_a_lost_block_that_is_back(w):
    a = w.session()
    a.swap(PAY, "line 05\n", "line 05\nprecious\nsecond\n")
    w.sh("git checkout .")
    a.swap(PAY, "line 05\n", "line 05\nsecond\n")
    take_back(a)
    assert w.text(PAY).count("second") == 1


def test_restoring_a_removal_takes_the_same_block_where_blocks_end_alike(w):
    one, two, three = (f"def {name}():\n    return\n\n" for name in ("one", "two", "three"))
    committed(w, PAY, LINES + one + two + three)
    a = w.session()
    a.swap(PAY, two, "")
    a.swap(PAY, "line 05", "precious")
    w.sh("git checkout .")
    news(a)
    by_hand(w, PAY, two, "def typed():\n    pass\n\n" + two)
    ran(take_back(a))
    assert w.text(PAY) == LINES.replace("line 05", "precious") + one + "def typed():\n    pass\n\n" + three


def test_each_writer_restores_only_its_own_lines(w, pair):
    a, b = pair
    w.sh("git checkout .")
    ran(take_back(b))
    assert w.text(PAY) == LINES.replace("line 30", "second")
    ran(take_back(a))
    assert w.text(PAY) == BOTH and (owned(a), owned(b)) == (MINE, THEIRS)


def test_both_writers_have_a_removed_file_back(w, pair):
    a, b = pair
    w.sh(f"rm {PAY}")
    offers = {agent: restore_id(news(agent)) for agent in pair}
    for agent, loss in offers.items():
        ran(agent.guard("restore", loss))
    assert w.text(PAY) == BOTH and (owned(a), owned(b)) == (MINE, THEIRS)


def test_lines_that_the_person_restores_are_their_writers_again(w, clobbered):
    a, b = clobbered
    ran(w.guard("restore", restore_id(news(a))))
    assert (owned(a), owned(b)) == (MINE, THEIRS)


def test_diff_shows_what_restore_would_change_and_changes_nothing(w, clobbered):
    before = w.text(PAY)
    (w.folder / "patch").write_bytes(ran(take_back(clobbered[0], "--diff")).encode())
    assert w.text(PAY) == before
    w.sh("git apply ../patch")
    assert w.text(PAY) == BOTH


def test_to_writes_the_saved_version_whole(w, clobbered):
    ran(take_back(clobbered[0], "--to", "../saved.py"))
    assert (w.text("../saved.py"), w.text(PAY)) == (
        LINES.replace("line 05", "precious"),
        LINES.replace("line 30", "second"),
    )


def test_a_file_whose_lost_lines_were_changed_again_is_left_alone_until_forced(w):
    a, b = w.sessions(2)
    for name in (PAY, CART):
        a.swap(name, "line 05", "precious")
    run(b, "git checkout .")
    b.swap(PAY, "line 05", "rival")
    done = take_back(a)
    assert done.returncode == 1 and PAY in done.stderr and "--force" in done.stderr
    assert "rival" in w.text(PAY) and "precious" in w.text(CART)
    undo = restore_id(ran(take_back(a, "--force")))
    assert w.text(PAY) == LINES.replace("line 05", "precious")
    assert a.id in news(b)
    ran(a.guard("restore", undo))
    assert w.text(PAY) == LINES.replace("line 05", "rival")


def test_restore_works_where_the_state_folder_is_read_only(w, clobbered):
    a, b = clobbered
    loss = restore_id(news(a))

    def state():
        return {path: path.read_bytes() for path in w.state.rglob("*") if path.is_file() and path.name != "log.txt"}

    def sandboxed():
        before = state()
        read_only = "os.access = lambda path, mode, real=os.access: real(path, mode) and 'state' not in path[-22:]"
        ran(with_setup(w, read_only, a, "restore", loss))
        assert state() == before

    a.call("Bash", {"command": f"collision-guard restore {loss}"}, sandboxed)
    assert w.text(PAY) == BOTH and (owned(a), owned(b)) == (MINE, THEIRS)


@pytest.mark.parametrize("fault", ["KeyboardInterrupt", "PermissionError(13, 'Permission denied')"])
def test_a_restore_that_is_cut_short_says_what_it_did_and_can_be_undone_or_finished(w, fault):
    a = w.session()
    for name in (CART, PAY, TAX):
        a.swap(name, "line 05", "precious")
    w.sh("git checkout .")
    loss = restore_id(news(a))
    failing = (
        "def replace(old, new, real=os.replace):\n"
        f"    if new.endswith('pay.py'): raise {fault}\n"
        "    real(old, new)\n"
        "os.replace = replace"
    )
    done = with_setup(w, failing, a, "restore", loss)
    assert done.returncode and CART in done.stdout and PAY in done.stderr and "Traceback" not in done.stderr
    restored = [name for name in (CART, PAY, TAX) if "precious" in w.text(name)]
    assert restored == [name for name in (CART, TAX) if name in done.stdout]
    ran(a.guard("restore", restore_id(done.stdout)))
    assert w.sh("git status --porcelain").stdout == ""
    ran(a.guard("restore", loss))
    assert owned(a) == sorted(MINE * 3)


# Claims


@pytest.mark.parametrize("how", ["git", "guard", "person", "undo", "edit back", "checkout"])
def test_a_claim_ends_when_its_work_is_committed_or_taken_back(w, how):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "precious")
    {
        "git": lambda: a.bash("git commit -qam mine"),
        "guard": lambda: ran(a.guard("commit", "-m", "mine")),
        "person": lambda: w.sh("git commit -qam all"),
        "undo": lambda: ran(a.guard("undo", PAY)),
        "edit back": lambda: a.swap(PAY, "precious", "line 05"),
        "checkout": lambda: a.bash("git checkout ."),
    }[how]()
    assert b.edit(PAY).silent


def test_what_a_peer_stages_while_a_commit_is_prepared_stays_out_of_it(w, pair):
    a, b = pair
    b.write("theirs.py")
    staging = (
        "import subprocess, tempfile\n"
        "def mkdtemp(real=tempfile.mkdtemp, **options):\n"
        "    subprocess.check_call(['git', 'add', 'theirs.py'])\n"
        "    return real(**options)\n"
        "tempfile.mkdtemp = mkdtemp"
    )
    ran(with_setup(w, staging, a, "commit", "-m", "mine"))
    assert w.sh("git show --format= --name-only").stdout.split() == [PAY]
    assert w.sh("git diff --cached --name-only").stdout == "theirs.py\n"


def test_a_note_is_not_lost_with_a_reply_that_the_server_sent_ahead(w, pair):
    a, b = pair
    given = {"file_path": str(w.root / CART)}
    b.insist(b.bash(f"git checkout -- {PAY}"))
    a.event("PostToolUse", tool_name="Read", tool_input=given, tool_use_id="late")
    assert not a.heard.count(" restore ")
    a.event("PostToolBatch")
    assert a.heard.count(" restore ") == 1


def test_a_claim_outlasts_a_partial_commit_and_one_made_by_hand_outlasts_any(w):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "precious")
    a.swap(PAY, "line 30", "second")
    ran(a.guard("claim", CART))
    a.edit(CART)
    w.sh(f"printf 'y\\nn\\n' | git add -p {PAY} && git add {CART} && git commit -qm part")
    assert b.edit(PAY).denial and b.edit(CART).denial


def test_only_the_committers_claim_on_a_shared_file_ends(w, pair):
    a, b = pair
    ran(a.guard("commit", "-m", "mine"))
    denial = w.session().edit(PAY).denial
    assert b.id in denial and a.id not in denial


@pytest.mark.parametrize("command", [f"echo precious > {PAY}", "make format"])
def test_a_prompt_does_not_end_a_running_call(each_door, command):
    w = each_door
    a, b = w.sessions(2)
    a.edit(PAY)

    def work():
        news(a)
        w.sh(f"echo precious > {PAY}")

    assert a.call("Bash", {"command": command}, work).silent
    assert is_calm(a) and "+precious" in owned(a)
    assert b.edit(PAY).denial


# What is stored


@pytest.mark.parametrize("command", ["rm ~/id_key", "rm local.env", "git clean -fdx", "rm -r out"])
def test_a_private_file_that_no_actor_read_or_wrote_is_not_copied(w, command):
    committed(w, ".gitignore", "*.env\nout/\n")
    w.sh("mkdir out; echo top secret | tee ~/id_key local.env out/bundle.js")
    assert w.session().bash(command).silent
    assert not holds(w, "top secret")


@posix
@pytest.mark.parametrize("command", ["shred -u key.pem", "shred key.pem"])
def test_shredding_a_file_removes_its_copies(w, command):
    w.script("shred", 'if [ "$1" = -u ]; then rm "$2"; else echo noise > "$1"; fi')
    a = w.session()
    a.write("key.pem", "top secret\n")
    w.sh("rm key.pem")
    ran(take_back(a))
    assert holds(w, "top secret")
    a.bash(command)
    assert not holds(w, "top secret")


@pytest.mark.parametrize(("words", "other_stays"), [(["keys/a.pem"], True), (["keys"], True), (["--all"], False)])
def test_forget_deletes_the_copies_that_it_is_told_to(w, words, other_stays):
    a = w.session()
    a.write("keys/a.pem", "top secret\n")
    a.write("draft.md", "precious\n")
    w.sh("git clean -fd")
    loss = restore_id(news(a))
    ran(w.guard("forget", *words))
    assert (holds(w, "top secret"), holds(w, "precious")) == (False, other_stays)
    a.guard("restore", loss)
    assert (w.root / "draft.md").exists() == other_stays and not (w.root / "keys").exists()


def test_the_ledger_and_the_log_hold_no_text_of_a_file(w, clobbered):
    news(clobbered[0])
    assert holds(w, "precious")
    assert not any(b"precious" in path.read_bytes() for path in w.state.iterdir() if path.is_file())


def test_a_loss_of_thousands_of_files_is_kept_whole(rough):
    w, names = rough, [f"many/{number}.txt" for number in range(2000)]
    a, b = w.sessions(2)
    (w.root / "many").mkdir()
    for start in range(0, len(names), 100):
        a.bash("; ".join(f"echo work on {name} > {name}" for name in names[start : start + 100]))
    run(b, "git clean -fdq")
    for _ in range(10):  # what does not fit in one hook is finished in later ones
        news(b), news(a)
    assert len(set(re.findall(r" restore (\w+)", a.heard))) == 1
    ran(take_back(a))
    assert [name for name in names if not (w.root / name).exists() or w.text(name) != f"work on {name}\n"] == []


def test_a_thousand_edits_keep_the_state_folder_bounded(w):
    a, sizes = w.session(), []
    a.swap(PAY, "line 05", "version 0 " + "x" * 200)
    for number in range(1000):
        a.swap(PAY, f"version {number} ", f"version {number + 1} ", read=False)
        if number in (499, 999):
            files = [path for path in w.state.rglob("*") if path.is_file() and path.name != "log.txt"]
            sizes.append((len(files), sum(path.stat().st_size for path in files)))
    assert sizes[1][0] <= sizes[0][0] and sizes[1][1] < min(sizes[0][1] + 20_000, 1_000_000)
    assert owned(a) == ["+version 1000 " + "x" * 200, "-line 05"]


def test_lines_that_a_reset_uncommits_are_still_under_the_change_that_replaced_them(w):
    a, b = w.sessions(2)
    a.write("new.py", "one\ntwo\n")
    ran(a.guard("commit", "-m", "Add it"))
    b.swap("new.py", "two", "three")
    run(a, "git reset -q HEAD~")
    assert owned(a) == ["+one", "+two"]
    ran(b.guard("undo", "new.py"))
    assert w.text("new.py") == "one\ntwo\n"


def test_an_undo_after_the_person_reset_their_commit_gives_their_line_back(w):
    by_hand(w, PAY, "line 05", "the person's")
    w.sh("git commit -qam mine")
    a = w.session()
    a.swap(PAY, "the person's", "the agent's")
    w.sh("git reset -q --soft HEAD~")
    ran(a.guard("undo", PAY))
    assert w.text(PAY) == LINES.replace("line 05", "the person's")


@pytest.mark.parametrize(
    "command, theirs", [(f"sed -i.bak 's/line 05/precious/' {PAY}", MINE), ("git cherry-pick -n topic", [])]
)
def test_a_change_committed_on_another_branch_is_no_work_of_its_writer_when_a_peer_repeats_it(w, command, theirs):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "precious")
    run(a, "git switch -qc topic && git commit -qam topic")
    run(a, "git switch -q main")
    run(b, command)
    assert (owned(a), owned(b, PAY)) == ([], theirs)


def test_a_line_that_its_writer_gave_up_belongs_to_whoever_appends_it_again(w):
    a, b = w.sessions(2)
    run(a, f"echo dist/ >> {PAY}")
    ran(a.guard("undo", PAY))
    run(b, f"echo dist/ >> {PAY}")
    assert (owned(a), owned(b)) == ([], ["+dist/"])


def test_an_undo_of_lines_that_were_staged_and_changed_again_stages_none_of_a_peers(w):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "first")
    run(a, f"git add {PAY}")
    a.swap(PAY, "first", "again")
    b.swap(PAY, "line 30", "second")
    ran(a.guard("undo", PAY))
    assert w.sh("git diff --cached").stdout == ""
    assert owned(b) == THEIRS


def test_a_damaged_copy_keeps_no_note_from_being_heard(w):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "line 5!")
    run(b, "git checkout .")
    for copy in (w.state / "rescue").rglob("*.saved"):
        copy.write_bytes(b"cut short")
    assert "wrote over your work" in a.read(CART).notes


def test_an_edit_whose_old_text_is_not_there_is_not_called_safe(w):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "say \u201chello\u201d")
    given = {"file_path": str(w.root / PAY), "old_string": 'say "hello"', "new_string": "say nothing"}
    denial = b.call("Edit", given).denial
    assert "holds" in denial and "safe" not in denial


def test_an_edit_that_is_reverted_before_the_next_hook_is_told_of(w):
    a = w.session()
    a.swap(PAY, "line 05", "precious", ends_batch=False)
    (w.root / PAY).write_bytes(LINES.encode())
    a.event("PostToolBatch")
    assert "is not there" in a.heard


def test_the_markers_of_a_conflict_in_a_followed_file_are_nobodys_work(w):
    w.sh(f"git switch -q feature && echo one >> {CART} && git commit -qam one && git switch -q main")
    w.sh(f"echo two >> {CART} && git commit -qam two")
    a, b = w.sessions(2)
    a.read(CART)
    a.bash("git merge feature")
    assert "<<<<<<<" in w.text(CART) and owned(a) == []
    assert b.bash("git merge --abort", run=False).silent
    a.swap(CART, "line 05", "precious")
    assert a.id in b.bash("git merge --abort", run=False).denial


def test_a_weave_that_was_cut_short_is_begun_again_and_the_file_stays_guarded(w):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "precious")
    for weave in (w.state / "versions").iterdir():
        weave.write_bytes(weave.read_bytes()[:-20])
    a.swap(PAY, "line 06", "first")
    a.swap(PAY, "line 07", "second")
    assert "+second" in owned(a) and b.edit(PAY).denial


def test_a_change_to_a_line_that_a_peer_reformatted_is_committed_in_place_of_the_old_one(w):
    committed(w, PAY, "x = 'a'\ny = 'b'\n")
    a, b = w.sessions(2)
    formatter(w, PAY, 'x = "a"\ny = "b"\n')
    run(a, f"ruff format {PAY}")
    b.swap(PAY, '"b"', '"c"')
    ran(b.guard("commit", "-m", "b"))
    assert w.sh(f"git show HEAD:{PAY}").stdout == "x = 'a'\ny = \"c\"\n"


def test_a_committed_line_whose_loss_was_committed_too_is_its_writers_again_once_restored(w):
    a, b = w.sessions(2)
    b.read(PAY)
    a.swap(PAY, "line 05\n", "line 05\nprecious\n")
    ran(a.guard("commit", "-m", "a"))
    b.insist(b.write(PAY, LINES.replace("line 30", "second")))
    run(b, "git commit -qam b")
    ran(take_back(a))
    assert (owned(a), owned(b)) == (["+precious"], [])


@pytest.mark.parametrize("committer", ["writer", "nobody"])
def test_a_change_that_the_same_stale_copy_undoes_twice_is_restored_whole_twice(w, committer):
    a, b = w.sessions(2)
    b.read(PAY)
    a.swap(PAY, "line 05", "precious")
    if committer == "writer":
        run(a, "git commit -qam a")
    copy = LINES
    for line in "line 20", "line 30":
        copy = copy.replace(line, line.upper())
        b.insist(b.write(PAY, copy))
        ran(b.guard("restore", restore_id(b.heard)))
        assert w.text(PAY) == copy.replace("line 05", "precious")


def test_a_committed_removal_that_its_writer_saved_twice_is_restored_after_a_stale_copy(w):
    a, b = w.sessions(2)
    a.read(PAY)
    b.swap(PAY, "line 30", "second")
    a.swap(PAY, "line 10\n", "", read=False)
    a.insist(a.write(PAY, LINES.replace("line 10\n", "").replace("line 05", "precious")))
    ran(a.guard("restore", restore_id(a.heard)))
    run(a, "git commit -qam all")
    whole = w.text(PAY)
    b.insist(b.write(PAY, LINES.replace("line 30", "second") + "more\n"))
    ran(b.guard("restore", restore_id(b.heard)))
    assert w.text(PAY) == whole + "more\n"


def test_what_a_stale_copy_removes_on_purpose_is_its_writers_though_a_peer_once_removed_it_too(w):
    a, b = w.sessions(2)
    b.swap(PAY, "line 10\n", "")
    ran(b.guard("undo", PAY))
    a.read(PAY)
    b.swap(PAY, "line 30", "second")
    a.insist(a.write(PAY, LINES.replace("line 10\n", "")))
    assert (owned(a), owned(b)) == (["-line 10"], [])


def test_a_removal_that_a_stale_copy_makes_too_stays_its_first_makers(w):
    a, b = w.sessions(2)
    a.read(PAY)
    b.swap(PAY, "line 10\n", "")
    a.insist(a.write(PAY, LINES.replace("line 10\n", "").replace("line 05", "precious")))
    assert (owned(a), owned(b)) == (MINE, ["-line 10"])
    assert is_calm(a, b)


@pytest.mark.parametrize(
    ("retyped", "result"),
    [
        ("first lost\nin between\nsecond lost\n", "first lost\nin between\nsecond lost\n"),
        ("first lost\n", "first lost\nsecond lost\n"),
        ("something else\n", "first lost\nsecond lost\nsomething else\n"),
    ],
)
def test_restore_brings_back_only_lines_that_were_not_typed_in_again(w, retyped, result):
    a, b = w.sessions(2)
    b.read(PAY)
    a.swap(PAY, "line 05\n", "first lost\nsecond lost\nline 05\n")
    b.insist(b.write(PAY, LINES))
    a.swap(PAY, "line 05\n", retyped + "line 05\n")
    ran(take_back(a))
    assert w.text(PAY) == LINES.replace("line 05\n", result + "line 05\n")


def test_restore_is_not_misled_by_look_alikes_that_are_scattered_nearby(w):
    a, b = w.sessions(2)
    b.read(PAY)
    a.swap(PAY, "line 05\n", "if not ok:\n    return None\nline 05\n")
    b.insist(b.write(PAY, LINES))
    b.swap(PAY, "line 08\nline 09\n", "if not ok:\nline 08\n    return None\nline 09\n")
    ran(take_back(a))
    assert "if not ok:\n    return None\nline 05\n" in w.text(PAY)


def build_on(w, replaces):
    """Two sessions, of which the second has changed a line of the first's. Also what the first owns."""
    a, b = w.sessions(2)
    a.swap(PAY, "line 05\n", "precious words\n" if replaces else "line 05\nprecious words\n")
    b.swap(PAY, "precious words", "other words")
    assert "still yours to commit" in news(a)
    a.heard = ""
    return a, b, ["+precious words", "-line 05"] if replaces else ["+precious words"]


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("command", ["git checkout .", "git show HEAD:src/pay.py > src/pay.py", "rm src/pay.py"])
def test_lines_that_were_built_on_are_lost_with_what_was_built_on_them(w, command, replaces):
    a, b, mine = build_on(w, replaces)
    assert "You took away" in run(b, command).notes
    ran(take_back(a))
    assert owned(a) == mine
    assert ("other words" if command.startswith("rm") else "precious words") in w.text(PAY)


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize("order", [1, -1])
def test_both_writers_may_restore_a_line_that_one_built_on_and_it_comes_back_once(w, replaces, order):
    a, b, mine = build_on(w, replaces)
    before = w.text(PAY)
    w.sh("git checkout .")
    news(a), news(b)
    for agent in (a, b)[::order]:
        ran(take_back(agent))
    assert w.text(PAY) == before
    assert "+other words" in owned(b)
    assert owned(a) == mine


@pytest.mark.parametrize("replaces", [False, True])
@pytest.mark.parametrize(
    "command",
    ["git stash && git status && git stash pop", "git commit -qam all && git checkout -q feature", "edit", "undo"],
)
def test_lines_that_were_built_on_are_not_lost_while_they_can_be_or_have_been_committed(w, command, replaces):
    a, b, mine = build_on(w, replaces)
    if command == "edit":
        b.swap(PAY, "other words", "third words")
    elif command == "undo":
        ran(b.guard("undo", PAY))
    else:
        run(b, command)
    assert is_calm(a)
    assert owned(a) == ([] if "commit" in command else mine)
