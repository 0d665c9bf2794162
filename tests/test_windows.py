"""What only a real Windows shows: open files, its clocks, its paths and its shell. No test here needs bash."""

import json
import os
import shutil
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
from mishaps import assert_guards, assert_not_trapped, assert_sound, lose_a_version, restored
from world import CART, LINES, PAY, PROJECT, TAX, Reply, restore_id

pytestmark = pytest.mark.skipif(os.name != "nt", reason="needs Windows")
MINE, THEIRS = LINES.replace("line 05", "mine"), LINES.replace("line 30", "theirs")
BOTH = MINE.replace("line 30", "theirs")
LONG_AGO = (1_000_000_000, 1_000_000_000)
# Its small cache makes it write to the ledger itself before it would commit.
HALF_A_WRITE = """
import sqlite3, sys
ledger = sqlite3.connect(sys.argv[1], isolation_level=None)
ledger.executescript("PRAGMA cache_size=1; BEGIN; CREATE TABLE half(x); INSERT INTO half VALUES (zeroblob(900000))")
print(flush=True)
sys.stdin.read()
"""


def git(w, *words):
    return subprocess.run(["git", *words], cwd=w.root, env=w.env, capture_output=True, check=True).stdout.decode()


def ran(done):
    assert (done.returncode, done.stderr) == (0, ""), done.stdout
    return done.stdout


def news(agent):
    return agent.bash("echo", run=False).notes


def powershell(agent, command, work):
    return agent.call("PowerShell", {"command": command}, work)


def sharing(w, cwd=None, name=PAY):
    a, b = w.session(cwd), w.session(cwd)
    a.swap(name, "line 05", "mine")
    b.swap(name, "line 30", "theirs")
    return a, b


def crlf(text):
    return text.replace("\n", "\r\n")


@contextmanager
def unshared(path):
    """Open as an editor or a virus scanner may have it, so that nobody else can even read it."""
    import _winapi

    handle = _winapi.CreateFile(str(path), _winapi.GENERIC_READ, 0, 0, _winapi.OPEN_EXISTING, 0, 0)
    try:
        with pytest.raises(PermissionError):
            path.read_bytes()
        yield
    finally:
        _winapi.CloseHandle(handle)


@contextmanager
def read_only(path):
    path.chmod(stat.S_IREAD)
    try:
        yield
    finally:
        path.chmod(stat.S_IWRITE)


def test_a_killed_writer_is_recovered_from_while_idle_servers_are_up(w):
    holder, other, idle = w.sessions(3)
    holder.edit(PAY)
    idle.edit(CART)
    words = [sys.executable, "-c", HALF_A_WRITE, w.state / "ledger.sqlite"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline()
        writer.kill()
    assert (w.state / "ledger.sqlite-journal").stat().st_size
    assert other.edit(PAY).denial
    assert_guards(holder, other)
    assert_sound(w)


@pytest.mark.parametrize("door", ["server", "command"])
def test_a_damaged_ledger_is_set_aside_while_idle_servers_are_up(rough, door):
    holder, other, idle = rough.sessions(3)
    saved = lose_a_version(holder, other)
    idle.edit(CART)
    (rough.state / "ledger.sqlite").write_bytes(b"noise" * 2000)
    rough.door = door
    assert_not_trapped(holder, PAY)
    assert (rough.state / "damaged").exists()
    assert_guards(holder, other)
    assert restored(rough, saved) == "precious words\n"


@pytest.mark.parametrize("command", ['t=$(mktemp); echo x > "$t"', 'd=$(mktemp -d); echo x > "$d/out"; rm -rf "$d"'])
def test_each_mktemp_is_a_file_of_its_own(w, command):
    assert [agent.bash(command, run=False).silent for agent in w.sessions(2)] == [True, True]


def test_git_bashs_tmp_is_the_users_temporary_folder(w):
    temp = w.folder / "temp"
    temp.mkdir()
    w.env.update(TEMP=str(temp), TMP=str(temp))
    a, b = w.sessions(2)
    a.write(temp / "out.txt")
    assert b.bash("echo x > /tmp/other.txt", run=False).silent
    assert b.bash(f"echo x > {w.root.drive}/tmp/out.txt", run=False).silent
    assert "out.txt" in b.bash("echo x > /tmp/out.txt", run=False).denial


@pytest.mark.parametrize("obstacle", [open, read_only, unshared])
def test_restore_goes_on_past_a_file_that_cannot_be_replaced(w, obstacle):
    a = w.session()
    for name in CART, PAY, TAX:
        a.swap(name, "line 05", "mine")
    git(w, "checkout", ".")
    loss = restore_id(news(a))
    with obstacle(w.root / PAY):
        done = a.guard("restore", loss)
    assert [w.text(name) for name in (CART, PAY, TAX)] == [MINE, LINES, MINE]
    assert done.returncode == 1 and PAY in done.stderr and "Traceback" not in done.stderr
    assert CART in done.stdout + done.stderr and not list(w.root.rglob(".collision*"))
    ran(a.guard("restore", loss))
    assert w.text(PAY) == MINE


@pytest.mark.parametrize("saved_again", [False, True])
def test_a_file_that_is_locked_against_reading_is_not_lost(w, saved_again):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "mine")
    if saved_again:
        (w.root / PAY).write_bytes(BOTH.encode())
    with unshared(w.root / PAY):
        assert (news(b), news(a)) == ("", "")
    assert "restore" not in news(a)
    assert "+mine" in ran(a.guard("diff"))
    assert b.edit(PAY).denial


@pytest.mark.parametrize("put", [shutil.copy2, os.replace])
def test_an_old_file_put_over_a_sessions_work_is_a_loss(w, put):
    old = w.folder / "old"
    old.write_bytes(LINES.encode())
    os.utime(old, LONG_AGO)
    a = w.session()
    a.swap(PAY, "line 05", "mine 05")
    put(old, w.root / PAY)
    ran(a.guard("restore", restore_id(news(a))))
    assert "mine 05" in w.text(PAY)


@pytest.mark.parametrize("target", [PAY, "new.txt"])
@pytest.mark.parametrize("verb", ["Copy-Item", "Move-Item -Force"])
def test_a_copy_or_move_that_keeps_its_old_time_is_the_sessions_work(w, verb, target):
    old = w.folder / "old"
    old.write_bytes(MINE.encode())
    os.utime(old, LONG_AGO)
    a, b = w.sessions(2)
    a.edit(CART)
    b.edit(TAX)
    put = os.replace if verb.startswith("Move") else shutil.copy2
    assert not powershell(a, f"{verb} ..\\old {target}", lambda: put(old, w.root / target)).denial
    assert "+mine" in ran(a.guard("diff", target))


@pytest.mark.parametrize("autocrlf", ["true", "false"])
def test_commit_diff_and_undo_keep_crlf(w, autocrlf):
    git(w, "config", "core.autocrlf", autocrlf)
    (w.root / PAY).write_bytes(crlf(LINES).encode())
    git(w, "add", ".")
    git(w, "commit", "--allow-empty", "-m", "line ends")
    a, b = sharing(w)
    changed = [line for line in ran(a.guard("diff")).splitlines() if line[:1] in "+-" and line[1:2].isalpha()]
    assert changed == ["-line 05", "+mine"]
    ran(a.guard("commit", "-m", "café"))
    assert git(w, "show", f"HEAD:{PAY}") == (MINE if autocrlf == "true" else crlf(MINE))
    assert git(w, "log", "-1", "--format=%s") == "café\n"
    assert (w.root / PAY).read_bytes() == crlf(BOTH).encode()
    ran(b.guard("undo", PAY))
    assert (w.root / PAY).read_bytes() == crlf(MINE).encode()
    assert git(w, "diff", "HEAD") == ""


def test_commit_from_a_subfolder(w):
    a, _ = sharing(w, w.root / "src", "pay.py")
    ran(a.guard("commit", "-m", "work", "..\\src\\pay.py"))
    assert (git(w, "show", f"HEAD:{PAY}"), w.text(PAY)) == (MINE, BOTH)


@pytest.mark.parametrize("words", [[], ["SRC\\Pay.PY"], ["Src"]])
def test_commit_keeps_gits_spelling_of_a_path_given_in_another_case(w, words):
    a, _ = sharing(w, type(w.root)(str(w.root).upper()), PAY.upper())
    ran(a.guard("commit", "-m", "work", *words))
    assert git(w, "show", "--name-only", "--format=") == f"{PAY}\n"
    assert (git(w, "show", f"HEAD:{PAY}"), git(w, "status", "--porcelain")) == (MINE, f" M {PAY}\n")


def test_a_new_file_keeps_its_capitals_through_a_loss_and_a_commit(w):
    a = w.session()
    a.write("SRC/NewFile.py", "precious\n")
    git(w, "clean", "-f")
    ran(a.guard("restore", restore_id(news(a))))
    assert "NewFile.py" in os.listdir(w.root / "src")
    ran(a.guard("commit", "-m", "work"))
    assert git(w, "show", "--name-only", "--format=") == "src/NewFile.py\n"


def test_two_commits_at_once_both_land(w):
    with ThreadPoolExecutor() as pool:
        for done in pool.map(lambda agent: agent.guard("commit", "-m", agent.id), sharing(w)):
            ran(done)
    assert git(w, "show", f"HEAD~:{PAY}") in (MINE, THEIRS)
    assert (git(w, "show", f"HEAD:{PAY}"), git(w, "status", "--porcelain")) == (BOTH, "")


@pytest.mark.parametrize("leave", ["end", "crash"])
def test_wait_returns_when_the_holder_is_gone(w, leave):
    a, b = w.sessions(2)
    a.edit(PAY)
    assert b.guard("wait", "--for", "1s", "SRC\\pay.py").returncode == 1
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(b.guard, "wait", "--for", "30s", "SRC\\pay.py")
        getattr(a, leave)()
        ran(waiting.result())


@pytest.mark.parametrize("names_python", [True, False])
def test_the_cmd_launcher_passes_on_arguments_and_exit_codes(w, names_python):
    plugin = w.folder / "José Ng (plugins)"
    for name in "bin", "hooks":
        shutil.copytree(PROJECT / name, plugin / name)
    shutil.copy(PROJECT / "collision_guard.py", plugin)
    a, _ = sharing(w)
    env = {**w.env, "CLAUDE_PID": str(a.host.pid), "CLAUDE_CODE_SESSION_ID": a.id, "PATHEXT": ".EXE;.CMD"}
    env["PATH"] = os.pathsep.join([str(plugin / "bin"), os.path.dirname(sys.executable), env["PATH"]])
    env.update({"COLLISION_GUARD_PYTHON": sys.executable} if names_python else {})

    def cmd(line):
        return subprocess.run(line, shell=True, cwd=w.root, env=env, capture_output=True, encoding="utf-8")

    ran(cmd('collision-guard commit -m "this & that"'))
    assert (git(w, "log", "-1", "--format=%s"), git(w, "show", f"HEAD:{PAY}")) == ("this & that\n", MINE)
    assert cmd("collision-guard restore nothing").returncode == 1


def test_install_writes_a_hook_that_guards_and_selftest_finds_it(w):
    ran(w.guard("install"))
    settings = w.home / ".claude/settings.json"
    (handler,) = json.loads(settings.read_bytes())["hooks"]["PreToolUse"][0]["hooks"]
    w.session().edit(PAY)
    call = {"hook_event_name": "PreToolUse", "session_id": "two", "cwd": str(w.root), "tool_name": "Write"}
    payload = json.dumps({**call, "tool_input": {"file_path": PAY}})
    words = [handler["command"], *handler["args"]]
    assert Reply(ran(subprocess.run(words, input=payload, env=w.env, capture_output=True, text=True))).denial
    report = ran(w.guard("selftest", env={"TEMP": str(w.folder)}))
    assert "Self-test passed" in report and "settings.json" in report
    ran(w.guard("uninstall"))
    assert not settings.exists() or b"collision" not in settings.read_bytes()
