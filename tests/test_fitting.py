"""What `commit`, `undo` and `restore` make of real source text still makes sense, or else they say what comes first."""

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


def must_wait(agent):
    done = agent.guard("commit", "-m", "mine")
    return done.returncode == 1 and "must be committed first" in done.stderr


def commit_in_turn(w, *agents):
    """Every commit parses, and the last leaves nothing."""
    for agent in agents:
        ran(agent.guard("commit", "-m", "mine"))
        ast.parse(in_head(w, APP))
    assert w.sh("git status -s").stdout == ""


def packages(text):
    return list(json.loads(text)["dependencies"])[2:]


@pytest.fixture(params=["after", "before"])
def entries(request, two):
    """Each has added an entry at the end of the object."""
    a, b = two
    a.swap(PACKAGE, '"^18.0.0"\n', '"^18.0.0",\n    "uuid": "^9.0.0"\n')
    if request.param == "after":
        b.swap(PACKAGE, '"^9.0.0"\n', '"^9.0.0",\n    "zod": "^3.0.0"\n')
    else:
        b.swap(PACKAGE, '    "uuid"', '    "zod": "^3.0.0",\n    "uuid"')
    return {"uuid": a, "zod": b}


@pytest.mark.parametrize(("first", "second"), [("uuid", "zod"), ("zod", "uuid")])
def test_two_entries_at_the_end_of_a_json_object_are_committed_in_either_order(w, entries, first, second):
    both = w.text(PACKAGE)
    ran(entries[first].guard("commit", "-m", "mine"))
    assert packages(in_head(w, PACKAGE)) == [first]
    assert "committed your lines" not in news(entries[second])
    assert owned(entries[first]) == []
    ran(entries[second].guard("commit", "-m", "mine"))
    assert in_head(w, PACKAGE) == w.text(PACKAGE) == both
    assert is_calm(*entries.values())


@pytest.mark.parametrize(("first", "second"), [("uuid", "zod"), ("zod", "uuid")])
def test_and_undone_in_either_order(w, entries, first, second):
    ran(entries[first].guard("undo", PACKAGE))
    assert packages(w.text(PACKAGE)) == [second]
    ran(entries[second].guard("undo", PACKAGE))
    assert w.text(PACKAGE) == DEPENDENCIES
    assert is_calm(*entries.values())


def test_json_that_was_saved_broken_is_committed_as_it_is(w, two):
    two[0].swap(PACKAGE, '"^18.0.0"\n', '"^18.0.0",\n')
    commit_in_turn(w, two[0])


def test_restore_beside_another_last_entry_leaves_json_valid(w, two):
    a, b = two
    b.read(PACKAGE)
    a.swap(PACKAGE, '"^18.0.0"\n', '"^18.0.0",\n    "uuid": "^9.0.0"\n')
    b.insist(b.write(PACKAGE, DEPENDENCIES.replace('"^18.0.0"\n', '"^18.0.0",\n    "zod": "^3.0.0"\n')))
    for _ in range(2):
        ran(take_back(a))
        assert sorted(packages(w.text(PACKAGE))) == ["uuid", "zod"] and w.text(PACKAGE).count("uuid") == 1
    ran(a.guard("commit", "-m", "mine"))
    assert packages(in_head(w, PACKAGE)) == ["uuid"]
    commit_in_turn(w, b)


@pytest.mark.parametrize("comma", ["", ","])
def test_an_item_waits_only_if_it_needs_the_comma_that_a_peer_gave_the_line_above(w, comma):
    committed(w, APP, f"NAMES = [\n    one{comma}\n]\n")
    a, b = w.sessions(2)
    a.swap(APP, f"one{comma}\n", f"one,\n    two{comma}\n")
    b.swap(APP, f"two{comma}\n", f"two,\n    three{comma}\n")
    if not comma:
        assert must_wait(b) and a.guard("undo", APP).returncode == 1
    commit_in_turn(w, *([b, a] if comma else [a, b]))


def test_two_sessions_that_took_turns_on_one_line_commit_in_those_turns(w, two):
    a, b = two
    a.swap(APP, "import Any", "import Any, Optional")
    b.swap(APP, "Any, Optional", "Any, Optional, Union")
    a.swap(APP, "Optional, Union", "Optional, Union, cast")
    assert must_wait(b)
    assert "left for a later commit" in ran(a.guard("commit", "-m", "mine"))
    assert "import Any, Optional\n" in in_head(w, APP) and must_wait(a)
    commit_in_turn(w, b, a)


@pytest.mark.parametrize(
    "line", ["    n = len(items)\n", "    return total(items) / n\n"], ids=["inside", "at its end"]
)
def test_a_line_in_a_peers_new_function_waits_for_that_function(w, two, line):
    a, b = two
    a.swap(APP, "def save", "def mean(items):\n    n = len(items)\n    return total(items) / n\n\n\ndef save")
    b.swap(APP, line, line + "    print(n)\n")
    both = w.text(APP)
    assert must_wait(b) and a.guard("undo", APP).returncode == 1 and w.text(APP) == both
    commit_in_turn(w, a, b)


@pytest.mark.parametrize(
    ("theirs", "mine"),
    [
        (("def total(items):", "def total(items, tax):"), ("    result = 0\n", "    result = 0\n    count = 0\n")),
        (("def load(path):", "def load(path, mode):"), (LOAD.partition("\n")[2], "    return None\n")),
        (("def save", "def mean():\n    pass\n\n\ndef save"), ("def save", "def other():\n    pass\n\n\ndef save")),
        (("Any\n", "Any\nimport os\nimport sys\n"), ("import os\n", "import os\nimport re\n")),
    ],
    ids=["under a changed def", "all of its body", "after a new function", "among new imports"],
)
def test_a_line_that_is_merely_near_a_peers_does_not_wait(w, two, theirs, mine):
    a, b = two
    a.swap(APP, *theirs)
    b.swap(APP, *mine)
    commit_in_turn(w, b, a)


@pytest.mark.parametrize("change", ["wrapped", "unwrapped"])
def test_a_line_that_a_peer_indented_with_its_block_waits_for_that_change(w, two, change):
    a, b = two
    a.swap(APP, "item.price\n", "item.price\n        result += item.tax\n")
    loop = "    for item in items:\n        result += item.price\n        result += item.tax\n"
    deeper = "".join("    " + line for line in loop.splitlines(True))
    wrapped = f"    try:\n{deeper}    except TypeError:\n        pass\n"
    b.swap(APP, loop, wrapped if change == "wrapped" else "    result += item.price\n    result += item.tax\n")
    both = w.text(APP)
    assert must_wait(a) and b.guard("undo", APP).returncode == 1 and w.text(APP) == both
    commit_in_turn(w, b, a)


def test_to_change_a_line_that_a_peer_indented_in_a_whole_write_builds_on_that_write(w, two):
    a, b = two
    a.read(APP)
    wrapped = "    try:\n        result = 0\n    except TypeError:\n        pass\n"
    a.write(APP, w.text(APP).replace("    result = 0\n", wrapped))
    b.swap(APP, "result = 0", "result = 1")
    assert must_wait(b)
    commit_in_turn(w, a, b)


def test_a_line_in_a_function_that_a_peer_moved_waits_for_the_move(w, two):
    a, b = two
    b.swap(APP, SAVE, SAVE + FLUSH)
    a.read(APP)
    a.insist(a.write(APP, module(SAVE + FLUSH, LOAD, TOTAL)))
    assert must_wait(b) and a.guard("undo", APP).returncode == 1 and SAVE + FLUSH in w.text(APP)
    commit_in_turn(w, a, b)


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
    assert done.returncode == 1 and "core.py" in done.stderr


def test_undo_of_a_new_file_takes_its_intent_to_add_out_of_the_index(w, two):
    a, _ = two
    a.write("new.py", "x = 1\n")
    run(a, "git add -N new.py")
    ran(a.guard("undo", "new.py"))
    assert w.sh("git status -s").stdout == ""
