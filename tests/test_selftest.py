"""`selftest` passes for a sound guard, fails for a broken one, and says how the guard is wired."""

import json
import os
import shutil
import sqlite3
import subprocess
import sys

import pytest
from world import PAY, PROJECT

import collision_guard as guard

# A name in the guard, what is put in its place, and the check that must then fail.
BREAKAGES = {
    "silent": ("reply_for", "lambda *_: ''", "a write to a held file is denied"),
    "denies all": ("check", "lambda *_: 'no'", "a first write passes"),
    "crashes": ("handle", "lambda *_: 1 / 0", "ZeroDivisionError"),
    "exits 2": ("hook", "lambda *_: os._exit(2)", "exit code 2"),
    "reads no shell": ("read_command", "lambda *_: None", "a shell write to a held file is denied"),
    "asks no git": ("play_git", "lambda *_, **__: None", "a git sweep over a peer's work is denied"),
    "drops notes": ("take_notes", "lambda *_: []", "the holder is told"),
    "never lets go": ("end_actor", "lambda *_: None", "an ended session holds nothing"),
    "loses copies": ("all_losses", "lambda *_: []", "can be had back"),
}


def alone(w, name="", stand_in=""):
    """The one file, with nothing beside it, and with the stand-in in place of that function."""
    source = (PROJECT / "collision_guard.py").read_text(encoding="utf-8")
    assert not name or source.count(f"\ndef {name}(") == 1
    script = w.folder / "on its own/collision_guard.py"
    script.parent.mkdir()
    script.write_text(source.replace(f"\ndef {name}(", f"\n{name} = {stand_in}\ndef unused("), encoding="utf-8")
    return script


def selftest(w, script=PROJECT / "collision_guard.py", **env):
    command = [sys.executable, script, "selftest"]
    return subprocess.run(command, cwd=w.root, env={**w.env, **env}, capture_output=True, encoding="utf-8")


def failures(done):
    return [line for line in done.stdout.splitlines() if line.startswith("FAIL")]


def test_it_passes_with_the_file_copied_alone_and_leaves_nothing_behind(w):
    scratch = w.folder / "tmp"
    scratch.mkdir()
    done = selftest(w, alone(w), TMPDIR=str(scratch))
    assert (done.returncode, done.stderr) == (0, "")
    assert "Self-test passed" in done.stdout and "FAIL" not in done.stdout and "skip" not in done.stdout
    assert "Nowhere yet" in done.stdout and "None yet" in done.stdout
    assert os.listdir(scratch) == []
    assert all(w.state in path.parents for path in w.home.rglob("*") if path.is_file())
    assert json.loads(w.guard("status", "--json", "--all").stdout)["sessions"] == []
    assert w.sh("git status --porcelain").stdout == ""


@pytest.mark.parametrize("breakage", BREAKAGES)
def test_it_fails_when_the_guard_is_broken(w, breakage):
    name, stand_in, check = BREAKAGES[breakage]
    assert callable(getattr(guard, name))
    done = selftest(w, alone(w, name, stand_in))
    assert done.returncode == 1 and "FAILED" in done.stdout and "Self-test passed" not in done.stdout
    assert any(check in line for line in failures(done)), done.stdout


def test_the_persons_settings_do_not_sway_it_but_are_named(w):
    assert w.guard("pause").returncode == 0
    done = selftest(w, COLLISION_GUARD_MODE="off", COLLISION_GUARD_IGNORE="*.py", COLLISION_GUARD_TTL_MINUTES="soon")
    assert done.returncode == 0
    assert "COLLISION_GUARD_MODE is off" in done.stdout and 'COLLISION_GUARD_TTL_MINUTES is "soon"' in done.stdout


def test_it_keeps_to_its_own_repository_inside_a_git_hook(w):
    w.sh("echo changed >> src/pay.py")
    done = selftest(w, GIT_DIR=str(w.root / ".git"), GIT_INDEX_FILE=str(w.root / ".git/index"))
    assert done.returncode == 0, done.stdout
    assert w.sh("git status --porcelain").stdout == " M src/pay.py\n"


@pytest.mark.skipif(os.name == "nt", reason="needs a PATH with nothing on it")
def test_without_git_it_skips_the_git_checks(w):
    assert not shutil.which("git", path=str(w.tools))
    done = selftest(w, PATH=str(w.tools))
    assert done.returncode == 0 and "git is not installed" in done.stdout


def test_it_says_how_the_guard_is_wired_and_when_each_hook_last_ran(w):
    w.guard("install", "--host", "codex"), w.guard("install", "--host", "gemini", "--scope", "project")
    for folder, text in (
        (w.home, json.dumps({"enabledPlugins": {"collision-guard@collision-guard": True}, "disableAllHooks": True})),
        (w.root, "{\n\nnot JSON"),
    ):
        (folder / ".claude").mkdir()
        (folder / ".claude/settings.json").write_text(text)
    w.session().edit(PAY)
    w.later(20)
    done = w.guard("selftest")
    wired, _, ran = done.stdout.partition("Wired:")[2].partition("Real hooks last ran:")
    assert done.returncode == 1 and ["disableAllHooks" in line for line in failures(done)] == [True]
    for words in "Claude Code: as a plugin", "Codex: by hand", "Gemini CLI: by hand", "disableAllHooks", "line 3":
        assert words in wired
    assert "Claude Code, server hooks" in ran and "before" in ran and "minutes ago" in ran and "Codex" not in ran


def test_a_disabled_plugin_is_not_called_wired(w):
    (w.home / ".claude").mkdir()
    (w.home / ".claude/settings.json").write_text('{"enabledPlugins": {"collision-guard@collision-guard": false}}')
    assert "Nowhere yet" in selftest(w).stdout


def only_failure(done):
    assert done.returncode == 1 and "Traceback" not in done.stderr
    (line,) = failures(done)
    return line


def test_it_fails_when_the_state_folder_cannot_be_used(w):
    line = only_failure(selftest(w, COLLISION_GUARD_HOME=str(w.root / "README.md/state")))
    assert "README.md/state" in line and "COLLISION_GUARD_HOME" in line


def test_it_fails_for_the_ledger_of_a_newer_release_and_leaves_it_alone(w):
    assert w.guard("claim", PAY).returncode == 0
    (path,) = (path for path in w.state.iterdir() if path.is_file() and path.read_bytes().startswith(b"SQLite"))
    ledger = sqlite3.connect(path)
    ledger.execute("PRAGMA user_version = 999")
    ledger.close()
    before = path.read_bytes()
    assert "newer release" in only_failure(selftest(w))
    assert path.read_bytes() == before


@pytest.mark.parametrize(("host", "scope"), [("claude", "user"), ("codex", "user"), ("gemini", "project")])
def test_it_fails_when_the_wired_file_has_moved(w, host, scope):
    script = alone(w)
    words = [sys.executable, script, "install", "--host", host, "--scope", scope]
    subprocess.run(words, cwd=w.root, env=w.env, check=True, capture_output=True)
    moved = script.parent.rename(w.folder / "moved") / script.name
    line = only_failure(selftest(w, moved))
    assert "on its own" in line and "install" in line


def test_it_fails_when_the_plugins_folder_has_moved(w):
    script = alone(w)
    (w.home / ".claude/plugins").mkdir(parents=True)
    (w.home / ".claude/settings.json").write_text('{"enabledPlugins": {"collision-guard@collision-guard": true}}')
    known = {"collision-guard": {"installLocation": str(script.parent)}}
    (w.home / ".claude/plugins/known_marketplaces.json").write_text(json.dumps(known))
    assert selftest(w, script).returncode == 0
    moved = script.parent.rename(w.folder / "moved") / script.name
    assert "on its own" in only_failure(selftest(w, moved))
