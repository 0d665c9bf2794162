"""What `commit`, `undo` and `restore` make of real source text still makes sense, or else they say what comes first."""

import ast
import json
import os
import random
import time

import pytest
from test_lines import by_hand, committed, formatter, is_calm, news, owned, ran, run, take_back
from test_simulation import SEEDS
from world import restore_id

APP, PACKAGE = "app.py", "package.json"
LOAD = "def load(path):\n    with open(path) as f:\n        return f.read()\n"
TOTAL = "def total(items):\n    result = 0\n    for item in items:\n        result += item.price\n    return result\n"
SAVE = 'def save(path, text):\n    with open(path, "w") as f:\n        f.write(text)\n'
MEAN = "def mean(items):\n    n = len(items)\n    return total(items) / n\n\n\n"
RETURN = "    return total(items) / n\n"
CONFIG, TRAILING = "tsconfig.json", '{\n  "a": 1,\n}\n'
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
    a.swap(APP, "def save", MEAN + "def save")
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
def test_to_indent_a_peers_line_with_its_block_builds_on_that_line(w, two, change):
    a, b = two
    a.swap(APP, "item.price\n", "item.price\n        result += item.tax\n")
    loop = "    for item in items:\n        result += item.price\n        result += item.tax\n"
    deeper = "".join("    " + line for line in loop.splitlines(True))
    wrapped = f"    try:\n{deeper}    except TypeError:\n        pass\n"
    b.swap(APP, loop, wrapped if change == "wrapped" else "    result += item.price\n    result += item.tax\n")
    both = w.text(APP)
    assert must_wait(b) and a.guard("undo", APP).returncode == 1 and w.text(APP) == both
    assert owned(a) == ["+        result += item.tax"] and "still yours to commit" in news(a)
    commit_in_turn(w, a, b)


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


@pytest.fixture
def mean(two):
    """The first has added a function."""
    two[0].swap(APP, "def save", MEAN + "def save")
    return two


@pytest.mark.parametrize("verb", ["commit", "undo"])
@pytest.mark.parametrize(
    "change",
    [("mean(items)", "mean(items: list)"), (RETURN, f"    try:\n    {RETURN}    finally:\n        pass\n")],
    ids=["its first line", "a line of it in try"],
)
def test_a_change_to_a_peers_new_function_leaves_an_order_that_works(w, mean, change, verb):
    a, b = mean
    b.swap(APP, *change)
    if verb == "commit":
        commit_in_turn(w, a, b)
    else:
        ran(b.guard("undo", APP))
        assert MEAN in w.text(APP)
        ran(a.guard("undo", APP))
        assert w.text(APP) == in_head(w, APP)


@pytest.mark.parametrize("minutes", [0, 50], ids=["while it is held", "after the claim has lapsed"])
def test_the_offered_wait_returns_just_when_the_commit_can_be_made(w, mean, minutes):
    a, b = mean
    w.later(minutes)
    b.swap(APP, RETURN, "    print(n)\n" + RETURN)
    w.session().swap(APP, "result = 0", "result = 0.0")
    offer = b.guard("commit", "-m", "mine").stderr.rpartition("collision_guard.py ")[2].split()
    assert "must be committed first" in b.guard(*offer, "--for", "1s").stderr
    ran(a.guard("commit", "-m", "mine"))
    ran(b.guard(*offer, "--for", "1s"))
    ran(b.guard("commit", "-m", "mine"))


def test_an_elif_waits_for_the_peers_new_if(w, two):
    a, b = two
    a.swap(APP, "    result = 0\n", "    if not items:\n        return 0\n    result = 0\n")
    b.swap(APP, "        return 0\n", "        return 0\n    elif len(items) > 9:\n        raise ValueError\n")
    assert must_wait(b) and a.guard("undo", APP).returncode == 1
    commit_in_turn(w, a, b)


def test_a_line_in_a_peers_new_function_still_waits_after_the_peer_changed_it(w, mean):
    a, b = mean
    b.swap(APP, RETURN, "    print(n)\n" + RETURN)
    a.swap(APP, "print(n)", "print(n, items)")
    assert must_wait(b)
    commit_in_turn(w, a, b, a)


def test_undo_leaves_your_new_function_around_the_persons_line(w, mean):
    by_hand(w, APP, RETURN, "    print(n)\n" + RETURN)
    both = w.text(APP)
    assert mean[0].guard("undo", APP).returncode == 1 and w.text(APP) == both


@pytest.mark.parametrize(
    ("tidied", "change", "waits"),
    [
        ("    x = g(\n        one,\n    )\n    return x\n", ("one,\n", "one,\n        two,\n"), True),
        ("  x = g(one)\n  return x\n", ("  return x", "  print(x)\n  return x"), True),
        ("    x = g( one )\n    return x\n", ("    return x", "    print(x)\n    return x"), False),
        ("    x = g(\n        one,\n    )\n    return x\n", ("    return x", "    print(x)\n    return x"), False),
    ],
    ids=["in a wrapped call", "at a new indent", "after new spaces", "after a wrapped call"],
)
def test_a_line_waits_for_a_peers_formatting_only_if_it_would_not_fit_without(w, tidied, change, waits):
    committed(w, APP, "def f():\n    x = g(one)\n    return x\n")
    a, b = w.sessions(2)
    a.read(APP)
    formatter(w, APP, "def f():\n" + tidied)
    run(a, f"ruff format {APP}")
    b.swap(APP, *change)
    assert must_wait(b) == waits and "x = g(one)" in in_head(w, APP)
    ast.parse(in_head(w, APP))
    commit_in_turn(w, *([a, b] if waits else [a]))


@pytest.mark.parametrize(("line", "waits"), [("line-length = 99\n", True), ("\n[tool.mypy]\nstrict = true\n", False)])
def test_a_key_waits_for_the_peers_new_table(w, line, waits):
    committed(w, "pyproject.toml", '[project]\nname = "shop"\n')
    a, b = w.sessions(2)
    a.swap("pyproject.toml", '"shop"\n', '"shop"\n\n[tool.ruff]\nfix = true\n')
    b.swap("pyproject.toml", "true\n", "true\n" + line)
    assert must_wait(b) == waits


def test_an_item_waits_for_the_peers_line_that_it_gave_a_comma(w):
    committed(w, APP, 'LIMITS = {\n    "a": 1\n}\n')
    a, b = w.sessions(2)
    a.swap(APP, '"a": 1', '"a": 2')
    b.swap(APP, '"a": 2\n', '"a": 2,\n    "b": 3\n')
    assert must_wait(b)
    commit_in_turn(w, a, b)


def test_a_new_function_after_a_block_that_a_peer_indented_does_not_wait(w, two):
    a, b = two
    body = SAVE.partition("\n")[2]
    a.swap(APP, body, "    if text:\n" + "".join("    " + line for line in body.splitlines(True)))
    b.swap(APP, "f.write(text)\n", "f.write(text)\n\n\ndef other():\n    return 1\n")
    commit_in_turn(w, b, a)


def test_no_claim_stays_when_both_have_undone_their_json(w, two):
    a, b = two
    a.swap(PACKAGE, "^18", "^19")
    b.swap(PACKAGE, '"^19.0.0"\n', '"^19.0.0",\n    "zod": "^3.0.0"\n')
    for agent in (a, b):
        ran(agent.guard("undo", PACKAGE))
    news(a), news(b)
    assert w.text(PACKAGE) == DEPENDENCIES
    assert not w.session().edit(PACKAGE).denial


def test_undo_and_its_restore_leave_a_line_that_was_built_on_its_writers(w, mean):
    a, b = mean
    b.swap(APP, RETURN, f"    if n:\n    {RETURN}")
    news(a)
    both, a.heard = w.text(APP), ""
    ran(b.guard("restore", restore_id(ran(b.guard("undo", APP)))))
    assert w.text(APP) == both and "+" + RETURN.rstrip() in owned(a) and is_calm(a)


def applies(w, agent):
    (w.folder / "patch").write_text(ran(agent.guard("diff")))
    return w.sh("git apply --cached --check ../patch", check=False).returncode == 0


@pytest.mark.parametrize("verb", ["diff", "undo"])
@pytest.mark.parametrize(
    ("text", "change"),
    [(TRAILING, ("1,\n", '1,\n  "b": 2\n')), ('{\n  "a": 1\n  "b": 2\n}\n', ("1\n", "1,\n"))],
    ids=["trailing comma", "missing comma"],
)
def test_json_in_head_is_taken_as_it_is(w, text, change, verb):
    committed(w, CONFIG, text)
    a = w.session()
    a.swap(CONFIG, *change)
    if verb == "diff":
        assert applies(w, a)
    else:
        ran(a.guard("undo", CONFIG))
        assert w.text(CONFIG) == text


def test_commit_leaves_a_committed_trailing_comma_that_nobody_touched(w):
    committed(w, CONFIG, TRAILING)
    a, b = w.sessions(2)
    a.swap(CONFIG, "1,\n", '1,\n  "b": 2\n')
    b.swap(CONFIG, "{\n", '{\n  "z": 0,\n')
    ran(b.guard("commit", "-m", "mine"))
    assert in_head(w, CONFIG) == '{\n  "z": 0,\n  "a": 1,\n}\n'


def test_commit_does_not_take_a_peers_fix_of_an_indent_in_another_function(w):
    loops = "def f(xs):\n    for x in xs:\n        use(x)\n        done()\n\n\n"
    loops += "def g(xs):\n    for x in xs:\n        eat(x)\n        stop()\n"
    committed(w, APP, loops)
    a, b = w.sessions(2)
    a.read(APP)
    a.write(APP, loops.replace("        done", "    done").replace("        stop", "    stop"))
    b.swap(APP, "done()\n", "done()\n    log()\n")
    b.guard("commit", "-m", "mine")
    assert "        stop()" in in_head(w, APP)


def test_a_line_below_the_persons_commented_out_line_does_not_build_on_it(w):
    committed(w, APP, module(LOAD, TOTAL, SAVE))
    a = w.session()
    a.read(APP)
    by_hand(w, APP, "        f.write(text)\n", "        f.write(text)\n#        print(text)\n")
    a.swap(APP, "print(text)\n", "print(text)\n        f.flush()\n")
    ran(a.guard("commit", "-m", "mine"))


def reworked(text, chance, name):
    """The module after one change of the kinds that give lines their place."""
    lines = text.splitlines(True)
    statement = chance.choice([node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.stmt)])
    start, end, pad = statement.lineno - 1, statement.end_lineno, " " * statement.col_offset
    old = lines[start:end]
    deeper = ["    " + line if line.strip() else line for line in old]
    lines[start:end] = chance.choice(
        [
            [*old, f"{pad}{name}()\n"],
            [f"{pad}{name}()\n", *old],
            [*old, f"{pad}def {name}():\n", f"{pad}    return '{name}'\n"],
            [f"{pad}if {name}:\n", *deeper],
            [f"{pad}try:\n", *deeper, f"{pad}except {name}:\n", f"{pad}    log({name})\n"],
            [old[0].rstrip() + f"  # {name}\n", *old[1:]],
        ]
    )
    return "".join(lines)


@pytest.mark.parametrize("seed", SEEDS)
def test_three_sessions_in_one_module_all_get_to_commit_and_every_version_parses(w, seed):
    chance = random.Random(seed)
    committed(w, APP, module(LOAD, TOTAL, SAVE))
    agents = w.sessions(3)
    for step in range(12):
        agent, text, verb = chance.choice(agents), w.text(APP), chance.choices(["edit", "commit", "undo"], [9, 1, 1])[0]
        if verb == "edit":
            agent.swap(APP, text, reworked(text, chance, f"step_{step}"))
        else:
            agent.guard(*(["undo", APP] if verb == "undo" else ["commit", "-m", "mine"]))
        print(agent.id, verb, w.text(APP), sep="\n")
        ast.parse(w.text(APP))
        ast.parse(in_head(w, APP))
    while (head := in_head(w, APP)) != w.text(APP):
        assert any(agent.guard("commit", "-m", "mine").returncode == 0 for agent in agents), "they wait for each other"
        assert in_head(w, APP) != head
        ast.parse(in_head(w, APP))
