"""Faults that everyday workflows showed. Each test fails today."""

import ast
import json
import os
import time

import pytest
from test_lines import committed, is_calm, news, owned, ran, run, take_back

APP, PACKAGE = "app.py", "package.json"
LOAD = "def load(path):\n    with open(path) as f:\n        return f.read()\n"
TOTAL = "def total(items):\n    result = 0\n    for item in items:\n        result += item.price\n    return result\n"
SAVE = 'def save(path, text):\n    with open(path, "w") as f:\n        f.write(text)\n'
FLUSH = "        f.flush()\n"
DEPENDENCIES = '{\n  "dependencies": {\n    "express": "^4.0.0",\n    "react": "^18.0.0"\n  }\n}\n'


def module(*functions):
    return "\n\n".join(["from typing import Any\n", *functions])


def in_head(w, name):
    return w.sh(f"git show HEAD:{name}").stdout


@pytest.fixture
def two(w):
    committed(w, APP, module(LOAD, TOTAL, SAVE))
    committed(w, PACKAGE, DEPENDENCIES)
    return w.sessions(2)


@pytest.mark.parametrize("words", [("commit", "-m", "mine"), ("undo", PACKAGE)], ids=["commit", "undo"])
@pytest.mark.parametrize("who", [0, 1], ids=["first", "second"])
def test_two_entries_at_the_end_of_a_json_object_leave_it_valid(w, two, who, words):
    a, b = two
    a.swap(PACKAGE, '"^18.0.0"\n', '"^18.0.0",\n    "uuid": "^9.0.0"\n')
    b.swap(PACKAGE, '"^9.0.0"\n', '"^9.0.0",\n    "zod": "^3.0.0"\n')
    two[who].guard(*words)  # which may refuse
    json.loads(in_head(w, PACKAGE))
    json.loads(w.text(PACKAGE))


def test_two_sessions_that_took_turns_on_one_line_are_not_both_told_to_wait(w, two):
    a, b = two
    a.swap(APP, "import Any", "import Any, Optional")
    b.swap(APP, "Any, Optional", "Any, Optional, Union")
    a.swap(APP, "Optional, Union", "Optional, Union, cast")
    results = [agent.guard("commit", "-m", "mine") for agent in two]
    assert not all("must be committed first" in done.stderr for done in results)


def test_lines_inside_a_peers_new_function_are_not_committed_without_it(w, two):
    a, b = two
    a.swap(APP, "def save", "def mean(items):\n    n = len(items)\n    return total(items) / n\n\n\ndef save")
    b.swap(APP, "    n = len(items)\n", "    n = len(items)\n    if not n:\n        return 0\n")
    b.guard("commit", "-m", "mine")  # which may refuse
    assert "if not n" not in in_head(w, APP) or "def mean" in in_head(w, APP)


@pytest.mark.parametrize("verb", ["commit", "undo"])
def test_a_line_that_a_peer_indented_with_its_block_still_fits_without_that_change(w, two, verb):
    a, b = two
    a.swap(APP, "item.price\n", "item.price\n        result += item.tax\n")
    loop = "    for item in items:\n        result += item.price\n        result += item.tax\n"
    deeper = "".join("    " + line for line in loop.splitlines(True))
    b.swap(APP, loop, f"    try:\n{deeper}    except TypeError:\n        pass\n")
    a.guard("commit", "-m", "mine") if verb == "commit" else b.guard("undo", APP)
    ast.parse(in_head(w, APP))
    ast.parse(w.text(APP))


@pytest.mark.parametrize("verb", ["commit", "undo"])
def test_a_line_in_a_function_that_a_peer_moved_stays_in_that_function(w, two, verb):
    a, b = two
    b.swap(APP, SAVE, SAVE + FLUSH)
    a.read(APP)
    a.insist(a.write(APP, module(SAVE + FLUSH, LOAD, TOTAL)))
    b.guard("commit", "-m", "mine") if verb == "commit" else a.guard("undo", APP)
    assert all(FLUSH not in text or SAVE + FLUSH in text for text in (in_head(w, APP), w.text(APP)))


def test_restore_beside_another_last_entry_leaves_json_valid(w, two):
    a, b = two
    b.read(PACKAGE)
    a.swap(PACKAGE, '"^18.0.0"\n', '"^18.0.0",\n    "uuid": "^9.0.0"\n')
    b.insist(b.write(PACKAGE, DEPENDENCIES.replace('"^18.0.0"\n', '"^18.0.0",\n    "zod": "^3.0.0"\n')))
    take_back(a)  # which may refuse
    json.loads(w.text(PACKAGE))


def test_commit_does_not_hide_a_peers_change_from_git(w, two):
    """The peer's edit keeps the size, and falls in the second in which git last wrote that file and the index."""
    a, b = two
    then = (int(time.time()) - 10,) * 2
    w.sh("git config core.trustctime false")  # only so that this test can set the times
    os.utime(w.root / PACKAGE, then)
    w.sh("git update-index --refresh")
    b.swap(PACKAGE, "^18", "^19")
    for name in (PACKAGE, ".git/index"):
        os.utime(w.root / name, then)
    a.swap(APP, "result = 0", "result = 0.0")
    assert PACKAGE in w.sh("git --no-optional-locks status -s").stdout
    ran(a.guard("commit", "-m", "mine"))
    assert PACKAGE in w.sh("git status -s").stdout


def test_resolving_a_conflict_of_a_stash_leaves_your_other_lines_yours_to_commit(w, two):
    a, b = two
    w.sh("git worktree add -q ../up -b up && cd ../up && sed -i 's/write(text)/write(str(text))/' app.py")
    w.sh("git -C ../up commit -qam up")
    a.swap(APP, "import Any", "import Any, cast")
    b.swap(APP, SAVE, SAVE + FLUSH)
    run(a, "git rebase --autostash up")
    text = w.text(APP)
    a.swap(APP, text[text.index("<<<<<<<") :], "        f.write(str(text))\n" + FLUSH)
    run(a, "git reset -q && git stash drop")
    assert "+from typing import Any, cast" in owned(a)


def test_a_peer_that_commits_its_line_in_your_new_file_has_not_committed_yours(w, two):
    a, b = two
    a.write("new.py", "def one():\n    return 1\n")
    b.swap("new.py", "return 1\n", "return 1\n\n\ndef two():\n    return 2\n")
    ran(b.guard("commit", "-m", "mine"))
    assert "def one" not in in_head(w, "new.py")
    assert "committed your lines" not in news(a)


def test_the_offered_restore_of_a_removed_file_raises_no_new_alarm(w, two):
    a, b = two
    b.swap(APP, SAVE, SAVE + FLUSH)
    run(a, f"rm {APP}")
    ran(take_back(b))
    a.heard = ""
    assert is_calm(a)


def test_undo_of_a_git_mv_says_that_the_new_name_stays(w, two):
    a, b = two
    b.swap(APP, SAVE, SAVE + FLUSH)
    run(a, f"git mv {APP} core.py")
    done = a.guard("undo", ".")
    assert done.returncode == 1 or not (w.root / "core.py").exists()


def test_undo_of_a_new_file_takes_its_intent_to_add_out_of_the_index(w, two):
    a, _ = two
    a.write("new.py", "x = 1\n")
    run(a, "git add -N new.py")
    ran(a.guard("undo", "new.py"))
    assert w.sh("git status -s").stdout == ""
