"""Sessions and the person mix the guard's commands with plain git, and each commit holds a version that makes sense."""

import ast
import json

import pytest
from test_everyday import at_work
from test_fitting import in_head
from test_lines import news
from test_notes import person, posix
from world import CART, LINES, PAY, TAX

SHOP = "def one():\n    return 1\n\n\ndef two():\n    first()\n    second()\n    third()\n"
IDENTITY = "git config --global user.name Dev && git config --global user.email dev@example.invalid"


def start_with(w, name, text):
    (w.root / name).write_bytes(text.encode())
    person(w, f"git add {name} && git commit -qm add")


def teammate_pushes(w, command):
    person(w, f"{IDENTITY} && git init -q --bare -b main ../origin.git && git remote add origin ../origin.git")
    person(w, "git push -qu origin main && git clone -q ../origin.git ../mate")
    person(w, f"cd ../mate && {command} && git commit -qam theirs && git push -q")


# --- What is committed ------------------------------------------------------------------------------------------------


@pytest.mark.parametrize("move", [f"git mv {TAX} lib.py", f"mv {TAX} lib.py"])
def test_a_rename_does_not_commit_the_removal_of_lines_that_the_person_changed(w, move):
    person(w, f"sed -i 's/line 10/theirs/' {TAX}")
    a = w.session()
    a.bash(move)
    assert a.guard("commit", "-m", "Rename").returncode == 0
    assert in_head(w, "lib.py") == LINES


@pytest.mark.parametrize(
    ("written", "extended"),
    [
        ('HOSTS = {\n    "allowed": [],\n}\n', 'HOSTS = {\n    "allowed": [\n        "a.example",\n    ],\n}\n'),
        ("send_receipt(order, customer)\n", "send_receipt(order, customer,\n             retries=3)\n"),
    ],
    ids=["list", "argument"],
)
def test_a_line_that_the_person_spreads_over_several_is_not_committed_in_half(w, written, extended):
    a = at_work(w)
    a.write("new.py", written)
    news(a)
    (w.root / "new.py").write_bytes(extended.encode())
    assert 'Left out "new.py"' in a.guard("commit", "-m", "Add it").stdout
    assert a.guard("commit", "-m", "Add it", "new.py").returncode == 0
    assert in_head(w, "new.py") == extended


def test_a_notebook_that_the_person_has_run_is_committed_as_valid_json(w):
    def notebook(*sources, outputs=()):
        cells = [{"cell_type": "code", "id": s[0], "outputs": [*outputs], "source": [s]} for s in sources]
        return json.dumps({"cells": cells, "nbformat": 4}, indent=1) + "\n"

    start_with(w, "n.ipynb", notebook("import os"))
    a, path = w.session(), w.root / "n.ipynb"
    a.read("n.ipynb")
    given = {"notebook_path": str(path), "cell_id": "i", "edit_mode": "insert", "new_source": "print(1)"}
    a.call("NotebookEdit", given, lambda: path.write_bytes(notebook("import os", "print(1)").encode()))
    news(a)
    path.write_bytes(notebook("import os", "print(1)", outputs=[{"text": "1"}]).encode())
    assert 'Left out "n.ipynb"' in a.guard("commit", "-m", "Add a cell").stdout
    assert a.guard("commit", "-m", "Add a cell", "n.ipynb").returncode == 0
    assert [cell["source"] for cell in json.loads(in_head(w, "n.ipynb"))["cells"]] == [["import os"], ["print(1)"]]


def test_lines_that_would_not_parse_without_the_persons_are_left_out_unless_named(w):
    start_with(w, "shop.py", "total = (one +\n         two)\n")
    a = w.session()
    a.swap("shop.py", "two)", "two))"), a.edit(CART)
    person(w, "sed -i 's/= (one/= round((one/' shop.py")
    assert "would not parse" in a.guard("commit", "-m", "Round").stdout
    assert w.sh("git status --short").stdout == " M shop.py\n"
    assert a.guard("commit", "-m", "Round", "shop.py").returncode == 0
    ast.parse(in_head(w, "shop.py"))


@pytest.mark.parametrize("remover", ["peer", "person"])
def test_removing_a_function_from_which_another_took_a_line_commits_no_orphan(w, remover):
    start_with(w, "shop.py", SHOP)
    a, b = w.sessions(2)
    if remover == "peer":
        b.swap("shop.py", "    second()\n", "")
    else:
        person(w, "sed -i '/second/d' shop.py")
    a.swap("shop.py", "\n\ndef two():\n    first()\n    third()\n", "")
    a.guard("commit", "-m", "Remove two")
    assert in_head(w, "shop.py") in (SHOP, "def one():\n    return 1\n")


@pytest.mark.parametrize("remover", ["peer", "person"])
def test_a_file_that_is_written_anew_after_anothers_removal_is_not_committed_with_its_old_text(w, remover):
    a, b = w.sessions(2)
    b.bash(f"rm {TAX}") if remover == "peer" else person(w, f"rm {TAX}")
    a.insist(a.write(TAX, "fresh\n"))
    a.guard("commit", "-m", "Start afresh")
    assert in_head(w, TAX) in (LINES, "fresh\n")


@posix
@pytest.mark.parametrize("maker", ["watcher", "peer"])
def test_a_removed_file_that_is_generated_again_is_not_committed_with_a_hole(w, maker):
    old = "const version = 1\nconst routes = []\nexport default routes\n"
    new = old.replace("[]", "[pay]")
    start_with(w, "gen.ts", old)
    w.script("generate", f"printf '%s' '{new}' > gen.ts")
    a, b = at_work(w), w.session()
    a.bash("rm gen.ts")
    b.bash("generate") if maker == "peer" else person(w, "generate")
    news(a)
    assert a.guard("commit", "-m", "Fix").returncode == 0
    assert in_head(w, "gen.ts") in (old, new)


# --- What is kept -----------------------------------------------------------------------------------------------------


def test_the_persons_new_file_that_you_read_and_removed_can_be_had_back(w):
    person(w, "echo theirs > notes.txt")
    a = w.session()
    a.read("notes.txt"), a.bash("rm notes.txt")
    assert a.guard("restore", a.guard("restore").stdout.split()[0]).returncode == 0
    assert w.text("notes.txt") == "theirs\n"


# --- False alarms -----------------------------------------------------------------------------------------------------


def test_a_commit_of_only_your_own_staged_lines_is_not_denied(w):
    a, b = at_work(w), w.session()
    a.bash(f"git add {PAY}")
    b.swap(PAY, "line 25", "theirs")
    assert "theirs" not in w.sh("git diff --cached").stdout
    assert not a.bash("git commit -m Fix").denial


@pytest.mark.parametrize("command", ["git commit -m Fix", "git commit -am Fix", f"git add {PAY} && git commit -m Fix"])
def test_a_commit_of_a_partly_staged_file_is_denied_if_it_would_have_a_peers_line(w, command):
    a, b = at_work(w), w.session()
    a.bash(f"git add {PAY}")
    b.swap(PAY, "line 25", "theirs")
    if command == "git commit -m Fix":
        person(w, f"git add {PAY}")
        a.swap(PAY, "line 35", "more")
    assert a.bash(command).denial


@pytest.mark.parametrize("puller", ["peer", "person"])
def test_work_in_the_autostash_of_a_rebase_that_stopped_is_no_loss(w, puller):
    teammate_pushes(w, f"sed -i 's/line 05/theirs/' {CART}")
    person(w, f"sed -i 's/line 05/ours/' {CART} && git commit -qam ours")
    a, b, pull = at_work(w), w.session(), "git pull --rebase --autostash"
    b.insist(b.bash(pull)) if puller == "peer" else person(w, f"! {pull}")
    assert (w.root / ".git/rebase-merge/autostash").exists()
    assert " restore " not in news(a)


def test_the_pop_that_gives_a_peer_its_work_back_is_not_denied(w):
    at_work(w)
    b = w.session()
    b.insist(b.bash("git stash"))
    assert not b.bash("git stash pop").denial


def test_a_subagent_may_write_the_log_that_a_finished_one_wrote(w):
    a = w.session()
    for run in range(2):
        helper = a.subagent()
        helper.bash(f"echo {run} > ../test.log")
        helper.end()
    assert " restore " not in helper.heard + news(a)


def test_a_pull_of_a_teammates_commit_is_not_told_as_a_commit_of_your_lines(w):
    teammate_pushes(w, f"sed -i 's/line 05/theirs/' {PAY}")
    a, b = at_work(w), w.session()
    b.insist(b.bash("git stash && git pull && git stash pop"))
    assert "mine" not in in_head(w, PAY)
    assert "committed your lines" not in news(a)


def test_a_write_over_a_peers_removal_is_not_called_safe_and_then_a_loss(w):
    a, b = w.sessions(2)
    a.bash(f"rm {TAX}")
    denial = b.write(TAX, "fresh\n").denial
    assert not ("repeating it is safe" in denial and "took away" in b.retry().notes)


# --- Subagents and submodules -----------------------------------------------------------------------------------------


def test_the_commit_that_is_offered_to_a_subagent_commits_its_parents_work(w):
    a, b = at_work(w), w.session()
    b.edit(CART)
    helper = a.subagent()
    assert "commit -m MESSAGE" in helper.bash("git commit -am Fix").denial
    assert helper.guard("commit", "--agent", helper.agent, "-m", "Fix", PAY).returncode == 0


def test_a_subagent_that_committed_everything_is_not_told_of_lines_left_for_later(w):
    a = w.session()
    a.write("new.py", "def f():\n    return 1\n")
    helper = a.subagent()
    helper.swap("new.py", "    return", "    check()\n    return")
    done = helper.guard("commit", "--agent", helper.agent, "-m", "Add it")
    assert (done.returncode, w.sh("git status --short").stdout) == (0, "")
    assert "left for a later commit" not in done.stdout


@pytest.fixture
def in_submodule(w):
    """A session with a line in a submodule."""
    person(w, f"{IDENTITY} && git clone -q . ../lib && git -c protocol.file.allow=always submodule add ../lib lib")
    person(w, "git commit -qm lib")
    a = w.session()
    a.swap(f"lib/{PAY}", "line 05", "mine")
    return a


def test_commit_says_that_it_left_out_your_lines_in_a_submodule(in_submodule):
    in_submodule.edit(CART)
    assert "lib" in in_submodule.guard("commit", "-m", "Fix").stdout


def test_commit_takes_a_named_submodule_or_says_why_not(w, in_submodule):
    in_submodule.bash("git -C lib commit -am Fix")
    done = in_submodule.guard("commit", "-m", "Bump", "lib")
    assert done.returncode == 0 or "submodule" in done.stdout + done.stderr
