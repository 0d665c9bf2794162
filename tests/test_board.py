"""`status`: the page for a person, the line for a status bar, and the JSON."""

import contextlib
import json
import os
import re
import shlex
import subprocess
import time
import unicodedata

import pytest
from world import CART, PAY, Agent

posix = pytest.mark.skipif(os.name == "nt", reason="needs a pseudo-terminal or POSIX file names")


def page(w, *words):
    done = w.guard("status", *words)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def entries(w, *words):
    return {entry["agent"] or entry["id"]: entry for entry in json.loads(page(w, "--json", *words))["sessions"]}


def too_wide(text):
    def columns(line):
        return sum(2 if unicodedata.east_asian_width(c) in "WF" else not unicodedata.combining(c) for c in line)

    return [line for line in text.splitlines() if columns(line) > 80]


def crowd(w, count):
    """Sessions in one process, each holding a file."""
    host = w.session(start=False).host
    agents = [Agent(w, host, f"worker-{number:02}", w.root) for number in range(count)]
    for agent in agents:
        agent.write(f"src/{agent.id}.py")
    return agents


def on_a_terminal(w, *words, **env):
    import pty

    ours, theirs = pty.openpty()
    subprocess.run(w.command("status", *words), stdout=theirs, env={**w.env, "TERM": "xterm", **env}, check=True)
    os.write(theirs, b"\0")
    output = b""
    with contextlib.closing(os.fdopen(ours, "rb", 0)) as terminal:
        while not output.endswith(b"\0"):
            output += terminal.read(4096)
    os.close(theirs)
    return output[:-1].decode().replace("\r\n", "\n")


def test_the_empty_board_says_what_to_do(w):
    text = page(w)
    assert "No session" in text and "selftest" in text and not too_wide(text)
    assert entries(w) == {}
    assert "0 sessions" in page(w, "--line")


def test_one_session_with_all_that_is_known_of_it(w):
    a = w.session()
    a.edit(PAY)
    a.guard("claim", "task:menu", "--why", "new prices", "--for", "3h")
    w.later(12)
    text = page(w)
    for part in (a.id, "Claude Code", "idle", "shop", "main", "12 minutes ago", PAY, "task:menu", "new prices"):
        assert part in text
    assert "1 session " in text and "--resume" not in text and not too_wide(text)


def test_each_sessions_uncommitted_lines_are_counted_until_they_are_committed(w):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05\n", "one\ntwo\n")
    b.swap(PAY, "line 30\nline 31\n", "")
    w.later(50)  # when the claims have lapsed
    path, found = (w.root / PAY).as_posix(), entries(w)
    assert found[a.id]["uncommitted"] == [{"path": path, "added": 2, "removed": 1}]
    assert found[b.id]["uncommitted"] == [{"path": path, "added": 0, "removed": 2}]
    assert re.findall(rf"{PAY} +(\S+ \S+)", page(w)) == ["+2 -1", "+0 -2"]
    w.sh("git commit -qam both")
    assert [entry["uncommitted"] for entry in entries(w).values()] == [[], []]


@pytest.mark.parametrize("count", [5, 30])
def test_a_crowd_fits_80_columns_and_a_few_lines_each(w, count):
    agents = crowd(w, count)
    text = page(w)
    assert [agent.id for agent in agents if f"src/{agent.id}.py" not in text] == []
    assert not too_wide(text) and len(text.splitlines()) <= 3 * count + 4
    (line,) = page(w, "--line").splitlines()
    assert f"{count} sessions" in line and f"{count} claims" in line and len(line) < 60


def test_long_and_wide_text_is_cut_to_fit(w):
    side = w.worktree("a-very-long-branch-name-" * 3 + "支店" * 10)
    a = w.session(cwd=side, session="名前" * 12)
    a.write("deep/" * 20 + "漢字" * 20 + "/end.py")
    a.subagent().write("other.py")
    a.guard("claim", "task:" + "x" * 100, "--why", "理由" * 100, "--for", "7d")
    a.bash("systemctl stop " + "long-name-" * 9, why="because " * 30)
    text = page(w)
    assert "end.py" in text and too_wide(text) == []


def test_a_wide_branch_name_is_cut_to_fit(w):
    w.sh("git switch -qc " + "支店" * 20)
    w.session()
    assert too_wide(page(w)) == []


def test_a_bad_setting_and_a_pause_fit_too(w):
    w.env.update(COLLISION_GUARD_TTL_MINUTES="three quarters of an hour", COLLISION_GUARD_MODE="warn")
    w.guard("pause")
    text = page(w)
    assert all(part in text for part in ("TTL_MINUTES", "paused", "warn")) and too_wide(text) == []


def test_many_claims_are_counted_and_all_shows_them(w):
    a = w.session()
    a.guard("claim", *(f"task:{number:02}" for number in range(20)))
    text = page(w)
    assert f"{20 - text.count('task:')} more" in text
    assert page(w, "--all").count("task:") == len(entries(w)[a.id]["claims"]) == 20


def test_sessions_are_grouped_by_checkout_with_this_one_first(w):
    side = w.worktree("aside")
    elsewhere, there, here = w.session(cwd=w.tools), w.session(cwd=side), w.session(cwd=w.root / "src")
    text = page(w)
    assert text.index(there.id) < text.index(elsewhere.id)
    assert text.index("on main") < text.index(here.id) < text.index("on aside") < text.index(there.id)


@pytest.mark.parametrize("how, state", [("end", "ended"), ("crash", "crashed")])
def test_a_stopped_session_comes_with_the_command_that_resumes_it(w, how, state):
    a = w.session(cwd=w.root / "docs", session="3f2b8c1e-9d4a-4e6f-8a7b-5c0d1e2f3a4b")
    a.cwd = w.root
    a.edit(PAY)
    getattr(a, how)()
    entry = entries(w)[a.id]
    assert entry["state"] == state and state in page(w) and f"claude --resume {a.id}" in page(w)
    assert shlex.split(entry["resume"]) == ["cd", (w.root / "docs").as_posix(), "&&", "claude", "--resume", a.id]
    assert "0 sessions · 0 claims" in page(w, "--line")


def test_sessions_that_stopped_long_ago_need_all(w):
    a = w.session()
    a.end()
    w.later(3 * 24 * 60)
    assert a.id not in page(w)
    assert a.id in page(w, "--all") and "3 days ago" in page(w, "--all")


def test_the_json_has_every_column(w):
    a = w.session()
    child = a.subagent()
    a.guard("claim", PAY, "--why", "cents", "--for", "2h")
    child.edit(CART)
    found = entries(w)
    entry, (claim,) = found[a.id], found[a.id]["claims"]
    expected = {"name": a.id, "host": "claude", "state": "working", "branch": "main", "resume": None}
    assert {name: entry[name] for name in expected} == expected
    assert entry["folder"] == w.root.as_posix() and entry["last_activity"] <= time.time()
    assert (claim["key"], claim["why"], claim["by_hand"]) == ((w.root / PAY).as_posix(), "cents", True)
    assert round(claim["until"] - claim["since"]) == 7200
    assert [claim["by_hand"] for claim in found[child.agent]["claims"]] == [False]
    assert "1 session · 2 claims" in page(w, "--line")
    child.end()
    assert set(entries(w)) == {a.id}


def test_looking_at_the_board_adds_nobody_to_it(w):
    page(w)
    page(w, "--session", "onlooker")
    assert entries(w, "--all") == {}


def test_the_line_ignores_what_the_host_sends_it(w):
    w.session().edit(PAY)
    assert w.guard("status", "--line", stdin='{"session_id": "x"}').stdout == page(w, "--line")


@posix
def test_colour_is_for_a_terminal_that_has_not_declined_it(w):
    w.session().edit(PAY)
    coloured = on_a_terminal(w)
    assert "\x1b[" in coloured and "\x1b" not in page(w)
    assert re.sub(r"\x1b\[\d+m", "", coloured).split() == page(w).split()
    for plain in (on_a_terminal(w, NO_COLOR="1"), on_a_terminal(w, TERM="dumb"), on_a_terminal(w, "--json")):
        assert PAY in plain and "\x1b" not in plain


@posix
def test_a_folder_or_file_name_cannot_drive_the_terminal(w):
    folder = w.folder / "odd\x1b[2J\nname"
    folder.mkdir()
    a = w.session(cwd=folder)
    a.write("bell\a.txt")
    a.crash()
    text = page(w)
    assert "bell" in text and text.replace("\n", "").isprintable() and "\nname" not in text
