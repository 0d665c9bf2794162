"""What the guard takes an MCP tool call to read and change. The rows are model-labelled."""

import json
import random

import pytest
from reading import Project, expected, label
from world import CART, PAY

import collision_guard as guard

APP = "{root}/src/app.py"
PATCH = "*** Begin Patch\n*** Update File: src/app.py\n@@\n-a\n+b\n*** Delete File: a.txt\n*** End Patch"
REPO = {"owner": "org", "repo": "site"}

LOCAL = [
    ("fs__write_file", {"path": APP, "content": "see b.txt"}, "replace src/app.py"),
    ("fs__writeFile", {"filePath": "src/app.py", "text": "x"}, "replace src/app.py"),
    ("fs__write-file", {"path": "~/.rc", "content": "x"}, "replace ../home/.rc"),
    ("fs__write_file", {"path": "{root}/deep/er/new.py", "content": "x"}, "replace deep/er/new.py"),
    ("fs__write_file", {"path": APP, "content": "x", "mode": "append"}, "edit src/app.py"),
    ("fs__append_file", {"path": APP, "content": "x"}, "edit src/app.py"),
    ("fs__edit_file", {"path": APP, "edits": [], "dryRun": False}, "edit src/app.py"),
    ("fs__search_and_replace", {"path": APP, "search": "a", "replace": "b"}, "edit src/app.py"),
    ("fs__str_replace", {"file": "a.txt", "old_str": "b.txt", "new_str": "c"}, "edit a.txt"),
    ("fs__delete_file", {"path": APP}, "remove src/app.py"),
    ("fs__delete_files", {"paths": ["a.txt", "b.txt"]}, "remove a.txt b.txt"),
    ("fs__remove_directory", {"path": "{root}/src/gen"}, "remove src/gen/api.py"),
    ("fs__move_file", {"destination": "b.txt", "source": "a.txt"}, "move a.txt; replace b.txt"),
    ("fs__rename_file", {"old_path": "a.txt", "new_path": "b.txt"}, "move a.txt; replace b.txt"),
    ("fs__copy_file", {"source": "a.txt", "destination": "b.txt"}, "replace b.txt"),
    ("fs__write_file", {"path": "a.txt", "content": "x", "file_type": "text"}, "replace a.txt"),
    ("ide__reformat_file", {"path": "app.py", "projectPath": "{root}/src"}, "edit src/app.py"),
    ("ide__insert_before_symbol", {"name_path": "Cart/add", "relative_path": "src/db.py"}, "edit src/db.py"),
    ("ide__delete_lines", {"relative_path": "src/db.py", "start_line": 1, "end_line": 2}, "edit src/db.py"),
    ("ide__apply_patch", {"patch": PATCH}, "edit src/app.py; remove a.txt"),
    ("ide__execute_terminal_command", {"command": "rm db.py", "cwd": "src"}, "remove src/db.py"),
    ("shell__run_command", {"command": "sed -i 1d a.txt"}, "edit a.txt"),
    ("plugin_kit_fs__write_file", {"path": APP, "content": "x"}, "replace src/app.py"),
    ("browser__take_screenshot", {"filename": "home.png"}, "replace home.png"),
]

HARMLESS = [
    ("fs__list_directory", {"path": "{root}/src"}),
    ("fs__directory_tree", {"path": "{root}"}),
    ("fs__create_directory", {"path": "{root}/out"}),
    ("fs__search_files", {"path": APP, "pattern": "write"}),
    ("fs__get_file_info", {"path": APP}),
    ("fs__edit_file", {"path": APP, "edits": [], "dryRun": True}),
    ("ide__get_file_problems", {"filePath": "src/app.py"}),
    ("ide__get_symbols_overview", {"relative_path": "src/app.py"}),
    ("ide__open_file_in_editor", {"filePath": "src/app.py"}),
    ("ide__set_breakpoint", {"file": APP, "line": 3}),
    ("ide__close_file", {"path": APP}),
    ("shell__run_command", {"command": "grep -c x a.txt"}),
    ("tests__run_tests", {"path": APP}),
    ("lint__check_format", {"path": APP}),
    ("drive__upload_file", {"path": APP}),
    ("chat__post_message", {"channel_id": "C1", "text": "rm a.txt"}),
    ("docs__resolve-library-id", {"libraryName": "react"}),
    ("forge__get_file_contents", {**REPO, "path": "src/app.py"}),
    ("forge__list_workflow_runs", {**REPO, "workflow_id": 4}),
    ("forge__get_merge_request", {"project_id": 1, "merge_request_iid": 2}),
    ("forge__merge_request_list", {"project_id": 1}),
    ("forge__create_issue", {**REPO, "title": "Update a.txt"}),
    ("forge__create_merge_request", {"project_id": 1, "title": "x", "source_branch": "fix", "target_branch": "main"}),
    ("forge__add_issue_comment", {**REPO, "issue_number": 5, "body": "x"}),
    ("forge__create_pull_request_review", {**REPO, "pullNumber": 5, "path": "src/app.py"}),
    ("db__execute_sql", {"project_id": "p", "query": "  select 1"}),
    ("db__run_query", {"database_name": "p", "sql": "WITH t AS (SELECT 1) SELECT * FROM t"}),
    ("fs__write_file", {}),
    ("fs__frobnicate", {"path": APP}),
]

READS = [
    ("fs__read_text_file", {"path": APP, "head": 5}, {"src/app.py"}),
    ("fs__read_multiple_files", {"paths": [APP, "a.txt"]}, {"src/app.py", "a.txt"}),
    ("ide__get_file_text_by_path", {"pathInProject": "src/app.py"}, {"src/app.py"}),
    ("shell__run_command", {"command": "cat a.txt"}, {"a.txt"}),
    ("fs__get_file_info", {"path": APP}, set()),
    ("fs__search_files", {"path": APP}, set()),
    ("forge__get_file_contents", {**REPO, "path": "src/app.py"}, set()),
]

SAME = [
    (("t__update_issue", {"id": "A-1", "title": "x"}), ("t__close_issue", {"id": "A-1"})),
    (("t__update_issue", {**REPO, "issue_number": 5}), ("t__update_issue", {"issue_number": "5", **REPO, "body": "y"})),
    (("t__update_page", {"page_id": "p"}), ("t__delete_page", {"pageId": "p"})),
    (("t__update_card", {"card_id": "c", "name": "One title"}), ("t__update_card", {"card_id": "c", "name": "Other"})),
    (
        ("t__create_or_update_file", {**REPO, "branch": "main", "path": "src/app.py", "content": "x"}),
        ("t__delete_file", {**REPO, "branch": "main", "path": "src/app.py"}),
    ),
    (
        ("t__execute_sql", {"project_id": "p", "query": "DROP TABLE a"}),
        ("t__run_sql", {"project_id": "p", "sql": "alter"}),
    ),
]

DIFFERENT = [
    (("t__update_issue", {"id": "A-1"}), ("t__update_issue", {"id": "A-2"})),
    (("t__update_issue", {"id": "A-1"}), ("u__update_issue", {"id": "A-1"})),
    (("t__update_issue", {**REPO, "number": 5}), ("t__update_issue", {**REPO, "repo": "app", "number": 5})),
    (
        ("t__delete_file", {**REPO, "branch": "a", "path": "x"}),
        ("t__delete_file", {**REPO, "branch": "b", "path": "x"}),
    ),
    (("t__update_issue", {"project_id": 1, "issue_iid": 2}), ("t__update_issue", {"project_id": 1, "issue_iid": 3})),
    (
        ("t__delete_file", {**REPO, "path": "long/" * 20 + "a"}),
        ("t__delete_file", {**REPO, "path": "long/" * 20 + "b"}),
    ),
]


@pytest.fixture(scope="module")
def untouched(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("mcp"))


@pytest.fixture
def project(untouched, monkeypatch):
    return untouched.enter(monkeypatch)


def plan_of(project, tool, given):
    return project.plan("mcp__" + tool, json.loads(json.dumps(given).replace("{root}", project.root.as_posix())))


def keys(project, call):
    """The keys of a call that must change something, and nothing on this machine."""
    found = {effect.key for effect in plan_of(project, *call).effects.values()}
    assert found
    assert not any(map(guard.is_file_key, found))
    return found


@pytest.mark.parametrize(("tool", "given", "does"), LOCAL, ids=label)
def test_a_local_write_has_the_key_of_its_file(project, tool, given, does):
    assert project.writes(plan_of(project, tool, given)) == expected(does)


@pytest.mark.parametrize(("tool", "given"), HARMLESS, ids=label)
def test_a_call_that_overwrites_nothing_has_no_key(project, tool, given):
    assert project.writes(plan_of(project, tool, given)) == {}


@pytest.mark.parametrize(("tool", "given", "names"), READS, ids=label)
def test_only_a_call_that_shows_a_local_file_reads_it(project, tool, given, names):
    plan = plan_of(project, tool, given)
    assert (project.reads(plan), project.writes(plan)) == (names, {})


@pytest.mark.parametrize(("one", "other"), SAME)
def test_calls_on_one_remote_thing_share_a_key(project, one, other):
    assert keys(project, one) == keys(project, other)


@pytest.mark.parametrize(("one", "other"), DIFFERENT)
def test_calls_on_different_remote_things_share_none(project, one, other):
    assert keys(project, one).isdisjoint(keys(project, other))


def test_arguments_of_any_type_are_read_or_passed_unchecked(project):
    dice, rows = random.Random(0), LOCAL + HARMLESS
    values = [None, True, 0, 1.5, "", " ", "\0", "\ud800", "~\0", "x" * 9999, [], [None, [1]], {}, {"a": 1}, "a.txt"]
    faults = {}
    for _ in range(2000):
        names = [*dice.choice(rows)[1], *dice.choice(rows)[1]]
        tool, given = dice.choice(rows)[0], {name: dice.choice(values) for name in names}
        try:
            project.plan("mcp__" + tool, given)
        except Exception as error:
            faults.setdefault(repr(error)[:40], ascii((tool, given))[:300])
    assert faults == {}


def test_an_mcp_write_and_a_built_in_one_hold_the_same_file(each_door):
    w = each_door
    one, other = w.sessions(2)
    one.edit(PAY)
    assert other.call("mcp__fs__read_file", {"path": str(w.root / PAY)}).silent
    assert PAY in other.call("mcp__fs__edit_file", {"path": str(w.root / PAY), "edits": []}).denial
    other.call("mcp__fs__write_file", {"path": CART, "content": "x"}, lambda: (w.root / CART).write_text("x"))
    assert CART in one.edit(CART).denial


def test_an_mcp_read_clears_a_stale_copy(w):
    writer, reader, blind = w.sessions(3)
    writer.edit(PAY)
    writer.end()
    assert "have not read" in blind.write(PAY).denial
    reader.call("mcp__fs__read_file", {"path": PAY})
    assert not reader.write(PAY).denial


def test_a_remote_thing_is_held_and_denied_once(w):
    one, other = w.sessions(2)
    assert one.call("mcp__tracker__update_issue", {"id": "A-1", "title": "x"}).silent
    assert other.call("mcp__tracker__get_issue", {"id": "A-1"}).silent
    assert other.call("mcp__tracker__update_issue", {"id": "A-2", "title": "y"}).silent
    denial = other.call("mcp__tracker__update_issue", {"id": "A-1", "title": "y"}).denial
    assert "A-1" in denial
    assert one.id in denial
    assert not other.retry().denial


def test_a_failed_remote_call_holds_nothing(w):
    one, other = w.sessions(2)
    one.call("mcp__tracker__update_issue", {"id": "A-1"}, lambda: False)
    assert other.call("mcp__tracker__update_issue", {"id": "A-1"}).silent


def test_a_remote_file_is_not_the_local_one_of_that_name(w):
    one, other = w.sessions(2)
    one.edit(PAY)
    assert other.call("mcp__forge__create_or_update_file", {**REPO, "branch": "main", "path": PAY}).silent


def test_the_git_server_is_judged_as_git_is(w):
    one, other = w.sessions(2)
    one.edit(PAY)
    other.edit(CART)
    assert other.call("mcp__git__git_status", {"repo_path": str(w.root)}).silent
    assert other.call("mcp__git__git_add", {"repo_path": str(w.root), "files": [CART]}).silent
    assert PAY in other.call("mcp__git__git_add", {"repo_path": str(w.root), "files": ["."]}).denial
