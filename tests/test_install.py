"""`install` and `uninstall`, for each host and scope, and the hook commands that they write."""

import dis
import json
import os
import re
import shutil
import stat
import subprocess
import sys

import pytest
from claude_code import readme_settings
from world import PAY, PROJECT, PWSH

import collision_guard as guard

FILES = {"claude": ".claude/settings.json", "codex": ".codex/hooks.json", "gemini": ".gemini/settings.json"}
BEFORE = {"claude": "PreToolUse", "codex": "PreToolUse", "gemini": "BeforeTool"}
THEIRS = {"type": "command", "command": "./lint.sh"}
OTHER_SETTINGS = {
    "model": "opus",
    "env": {"GREETING": "grüß 你好 🙂", "PATTERN": '\\d+ "x"'},
    "hooks": {
        "PreToolUse": [{"matcher": "Bash", "hooks": [THEIRS]}],
        "BeforeTool": [{"hooks": [THEIRS]}],
        "Notification": [],
        "enabled": True,
    },
    "permissions": {"allow": ["Bash(ls:*)"], "deny": []},
    "statusLine": {"type": "command", "command": "collision-guard status --line"},
    "numbers": [0, 1.5, 12345678901234567890, None],
}

each_host = pytest.mark.parametrize("host", FILES)
each_command = pytest.mark.parametrize("command", ["install", "uninstall"])
posix_only = pytest.mark.skipif(os.name == "nt", reason="needs POSIX modes, symlinks and a POSIX shell")


def succeed(w, *words, **more):
    done = w.guard(*words, **more)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def refused(w, *words):
    done = w.guard(*words)
    assert (done.returncode, done.stdout) == (1, "") and "Traceback" not in done.stderr
    return done.stderr


def given(w, content, host="claude"):
    path = w.home / FILES[host]
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else as_file(content))
    return path


def as_file(value, indent=2):
    return (json.dumps(value, indent=indent, ensure_ascii=False) + "\n").encode()


def loaded(path):
    return json.loads(path.read_bytes())


def handlers(settings):
    lists = [groups for groups in settings["hooks"].values() if isinstance(groups, list)]
    return [handler for groups in lists for group in groups for handler in group["hooks"]]


def files_in(w):
    return {path for folder in (w.home, w.root) for path in folder.rglob("*") if path.is_file()}


@each_host
@pytest.mark.parametrize("scope", ["user", "project"])
def test_it_changes_one_file_can_be_run_twice_and_is_undone(w, host, scope):
    path, before = (w.home if scope == "user" else w.root) / FILES[host], files_in(w)
    words = "--host", host, "--scope", scope
    assert "not wired" in succeed(w, "uninstall", *words)
    assert not path.parent.exists()

    assert path.name in succeed(w, "install", *words, cwd=w.root / "src")
    assert files_in(w) - before == {path}
    assert list(loaded(path)) == ["hooks"]  # any other key would void Codex's file
    assert set(loaded(path)["hooks"]) == set(guard.HOSTS[host].events)

    once = path.read_bytes(), path.stat().st_mtime_ns
    assert "already" in succeed(w, "install", *words)
    assert (path.read_bytes(), path.stat().st_mtime_ns) == once

    assert "Removed" in succeed(w, "uninstall", *words)
    assert loaded(path) == {}


def test_project_scope_outside_a_checkout_is_the_current_folder(w):
    (w.folder / "plain").mkdir()
    succeed(w, "install", "--scope", "project", cwd=w.folder / "plain")
    assert "hooks" in loaded(w.folder / "plain" / FILES["claude"])


@pytest.mark.parametrize(("host", "step"), [("claude", "Restart"), ("codex", "/hooks"), ("gemini", "trusted")])
def test_the_person_is_told_the_next_step(w, host, step):
    assert step in succeed(w, "install", "--host", host)


@pytest.mark.parametrize(
    ("host", "variable", "name"),
    [
        ("claude", "CLAUDE_CONFIG_DIR", "settings.json"),
        ("codex", "CODEX_HOME", "hooks.json"),
        ("gemini", "GEMINI_CLI_HOME", ".gemini/settings.json"),
    ],
)
def test_a_moved_settings_folder_is_honoured(w, host, variable, name):
    env = {variable: str(w.folder / "my config")}
    succeed(w, "install", "--host", host, env=env)
    assert "hooks" in loaded(w.folder / "my config" / name) and not (w.home / FILES[host]).exists()
    succeed(w, "uninstall", "--host", host, env=env)
    assert loaded(w.folder / "my config" / name) == {}


@each_host
def test_every_other_setting_is_kept_in_its_order(w, host):
    path = given(w, OTHER_SETTINGS, host)
    succeed(w, "install", "--host", host)
    wired = loaded(path)
    assert list(wired) == list(OTHER_SETTINGS) and {**wired, "hooks": 0} == {**OTHER_SETTINGS, "hooks": 0}
    assert wired["hooks"][BEFORE[host]][0]["hooks"] == [THEIRS] and len(wired["hooks"][BEFORE[host]]) == 2
    succeed(w, "uninstall", "--host", host)
    assert path.read_bytes() == as_file(OTHER_SETTINGS)


@pytest.mark.parametrize(("indent", "line_end"), [(4, b"\n"), ("\t", b"\n"), (2, b"\r\n")])
def test_the_indent_and_line_ends_are_kept(w, indent, line_end):
    text = as_file(OTHER_SETTINGS, indent).replace(b"\n", line_end)
    path = given(w, text)
    succeed(w, "install")
    succeed(w, "uninstall")
    assert path.read_bytes() == text


def test_a_second_install_leaves_the_order_of_hooks_alone(w):
    """Codex remembers an approval by the hook's place in the list."""
    succeed(w, "install", "--host", "codex")
    settings = loaded(w.home / FILES["codex"])
    settings["hooks"]["PreToolUse"].append({"hooks": [THEIRS]})
    path = given(w, settings, "codex")
    succeed(w, "install", "--host", "codex")
    assert loaded(path) == settings


@pytest.mark.parametrize(
    "command",
    [
        "cd ~/src/collision-guard && make lint",
        "~/src/collision-guard/notify.sh",
        "collision-guard release",
        "python3 ~/.claude/hooks/collision_guard.py status --line >> ~/board.txt",
        "my-collision-guard",
    ],
)
def test_the_persons_own_hook_is_kept_though_it_names_the_guard(w, command):
    settings = {"hooks": {"Stop": [{"hooks": [{"type": "command", "command": command}]}]}}
    path = given(w, settings)
    succeed(w, "install")
    assert loaded(path)["hooks"].get("Stop") == settings["hooks"]["Stop"]
    succeed(w, "uninstall")
    assert loaded(path) == settings


@pytest.mark.parametrize(
    "command", ["python3 ~/.claude/hooks/collision_guard.py", 'python3 "$HOME/collision_guard.py" || true']
)
def test_only_the_guards_handler_leaves_a_shared_group(w, command):
    group = {"matcher": "Bash", "hooks": [{"type": "command", "command": command}, THEIRS]}
    path = given(w, {"hooks": {"PreToolUse": [group]}})
    succeed(w, "uninstall")
    assert loaded(path) == {"hooks": {"PreToolUse": [{"matcher": "Bash", "hooks": [THEIRS]}]}}


def test_the_readmes_block_is_replaced_and_not_doubled(w):
    path = given(w, readme_settings().encode())
    succeed(w, "install")
    assert loaded(path) == json.loads(succeed(w, "install", "--print"))


@pytest.mark.parametrize("text", [b"", b" \r\n", b"\xef\xbb\xbf", b'\xef\xbb\xbf{"model": "opus"}', b'{"hooks": {}}'])
def test_an_empty_file_or_a_byte_order_mark_is_fine(w, text):
    path = given(w, text)
    succeed(w, "install")
    assert "PreToolUse" in loaded(path)["hooks"]
    assert ("model" in loaded(path)) == (b"model" in text)


@each_command
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (b'{\n  "a": 1,\n  "b": 2\n  "c": 3\n}', "line 4"),
        (b'{\r\n  // a comment\r\n  "a": 1\r\n}', "line 2"),
        (b'\xef\xbb\xbf{\n  "a": "cut sho', "line 2"),
        (b'{"env": {"A": "1"}, "env": {"B": "2"}}', '"env" twice'),
        ('{"a": "é"}'.encode("cp1252"), "UTF-8"),
        ('{"a": 1}'.encode("utf-16"), "UTF-8"),
        (b"[]", "JSON object"),
        (b'{"hooks": []}', '"hooks"'),
    ],
)
def test_a_file_that_cannot_be_read_is_refused_and_left_alone(w, command, text, cause):
    path = given(w, text)
    message = refused(w, command)
    assert cause in message and "settings.json" in message
    assert path.read_bytes() == text and os.listdir(path.parent) == [path.name]


def test_a_value_that_json_does_not_have_is_not_called_a_repeated_key(w):
    path = given(w, b'{"days": NaN}')
    assert "twice" not in w.guard("install").stderr
    assert b'"days": NaN' in path.read_bytes()


def test_an_event_that_is_not_a_list_is_refused(w):
    path = given(w, {"hooks": {"PreToolUse": THEIRS}})
    assert "PreToolUse" in refused(w, "install")
    assert loaded(path) == {"hooks": {"PreToolUse": THEIRS}}


def test_a_folder_in_the_files_place_is_named(w):
    (w.home / FILES["claude"]).mkdir(parents=True)
    assert "settings.json" in refused(w, "install")


@each_host
def test_print_changes_nothing(w, host):
    path = given(w, {"model": "opus"}, host)
    block = json.loads(succeed(w, "install", "--host", host, "--print"))
    assert loaded(path) == {"model": "opus"}
    succeed(w, "install", "--host", host)
    assert json.loads(succeed(w, "uninstall", "--host", host, "--print")) == {"model": "opus"}
    assert loaded(path) == {"model": "opus", **block}


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_the_mode_and_a_symlink_are_kept(w, mode):
    target = w.folder / "dotfiles.json"
    target.write_text('{"model": "opus"}')
    target.chmod(mode)
    link = w.home / FILES["claude"]
    link.parent.mkdir()
    link.symlink_to("../../dotfiles.json")
    for command, keys in ("install", ["model", "hooks"]), ("uninstall", ["model"]):
        succeed(w, command)
        assert os.readlink(link) == "../../dotfiles.json" and stat.S_IMODE(target.stat().st_mode) == mode
        assert list(loaded(target)) == keys


@pytest.mark.skipif(os.name == "nt" or os.geteuid() == 0, reason="needs a POSIX user whom a file's mode binds")
def test_a_read_only_file_is_refused(w):
    path = given(w, {})
    path.chmod(0o444)
    assert "read-only" in refused(w, "install")
    assert loaded(path) == {}


@posix_only
def test_a_write_that_fails_halfway_leaves_the_old_file_whole(w):
    path = given(w, OTHER_SETTINGS)
    limited = ["/bin/sh", "-c", 'ulimit -f 2 && exec "$@"', "sh", sys.executable, PROJECT / "collision_guard.py"]
    done = subprocess.run([*limited, "install"], env=w.env, capture_output=True, text=True)
    assert done.returncode == 1 and "too large" in done.stderr
    assert path.read_bytes() == as_file(OTHER_SETTINGS) and os.listdir(path.parent) == [path.name]


def test_each_hosts_timeouts_are_in_its_own_unit(w):
    for host, unit in ("claude", 1), ("codex", 1), ("gemini", 1000):
        block = json.loads(succeed(w, "install", "--host", host, "--print"))
        assert all(guard.MAX_WAIT < handler["timeout"] / unit <= 30 for handler in handlers(block))


@pytest.mark.parametrize(
    ("host", "wanted", "unwanted"),
    [
        ("claude", "Edit Write NotebookEdit Bash PowerShell Monitor mcp__fs__write_file", "Read TodoWrite BashOutput"),
        ("codex", "apply_patch Bash mcp__my_fs__write_file", "update_plan collaborationspawn_agent"),
        ("gemini", "write_file replace run_shell_command mcp_my-fs_write_file", "read_file write_todos glob"),
    ],
)
def test_only_tools_that_may_write_wait_for_a_check(w, host, wanted, unwanted):
    (group,) = json.loads(succeed(w, "install", "--host", host, "--print"))["hooks"][BEFORE[host]]
    assert [tool for tool in f"{wanted} {unwanted}".split() if re.search(group["matcher"], tool)] == wanted.split()


class Copy:
    """The one file in a folder of its own, installed by an interpreter that can be taken away."""

    def __init__(self, w, host, folder="tools"):
        self.world, self.host = w, host
        (w.folder / folder).mkdir()
        self.script, self.python = w.folder / folder / "collision_guard.py", w.folder / folder / "python"
        shutil.copy(PROJECT / "collision_guard.py", self.script)
        self.python.symlink_to(os.path.realpath(sys.executable))
        subprocess.run([self.python, self.script, "install", "--host", host], env=w.env, check=True)

    def write_to_pay(self, event=None, session="copy"):
        """The hook's reply. No Python is on its PATH."""
        w, event = self.world, event or BEFORE[self.host]
        tool = "run_shell_command" if self.host == "gemini" else "Bash"
        payload = {"hook_event_name": event, "session_id": session, "cwd": str(w.root), "tool_name": tool}
        done = subprocess.run(
            ["/bin/sh", "-c", loaded(w.home / FILES[self.host])["hooks"][event][0]["hooks"][0]["command"]],
            input=json.dumps({**payload, "tool_input": {"command": f"echo x >> {PAY}"}}).encode(),
            cwd=w.root,
            env={**w.env, "PATH": str(w.tools)},
            capture_output=True,
        )
        assert (done.returncode, done.stderr) == (0, b"")
        return done.stdout.decode()


@posix_only
@pytest.mark.parametrize("folder", ["my tools", "it's", 'a "b" $HOME `c`', "back\\slash", "outils-été-工具"])
@pytest.mark.parametrize("host", ["claude", "gemini"])
def test_the_hook_runs_from_a_folder_of_any_name(w, host, folder):
    copy = Copy(w, host, folder)
    w.session().edit(PAY)
    assert "stopped this call" in copy.write_to_pay()
    succeed(w, "uninstall", "--host", host)
    assert loaded(w.home / FILES[host]) == {}


@posix_only
def test_the_hook_imports_nothing_from_the_project(w):
    copy = Copy(w, "claude")
    for name in "json", "sqlite3", "collision_guard":
        (w.root / f"{name}.py").write_text("raise SystemExit(2)")
    w.env["PYTHONPATH"] = str(w.root)
    w.session().edit(PAY)
    assert "stopped this call" in copy.write_to_pay()


@posix_only
@each_host
def test_the_hook_fails_open_with_the_script_damaged_or_gone_and_with_python_gone(w, host):
    copy = Copy(w, host)
    w.session().edit(PAY)
    copy.script.write_text("def broken(:")
    assert copy.write_to_pay() == ""
    copy.script.unlink()
    assert copy.write_to_pay() == ""
    copy.python.unlink()
    assert copy.write_to_pay() == ""


@posix_only
def test_installing_from_a_new_place_replaces_the_old_hooks(w):
    Copy(w, "claude", "old place"), Copy(w, "claude", "new place")
    commands = [handler["command"] for handler in handlers(loaded(w.home / FILES["claude"]))]
    assert commands and all("new place" in command for command in commands)


def test_a_renamed_file_refuses_to_wire_hooks_that_could_not_import_it(w):
    script = shutil.copy(PROJECT / "collision_guard.py", w.folder / "collision_guard (1).py")
    done = subprocess.run([sys.executable, script, "install"], env=w.env, capture_output=True, text=True)
    assert done.returncode == 1 and "must be named collision_guard.py" in done.stderr
    assert not (w.home / ".claude").exists()


@posix_only
@pytest.mark.parametrize("host", ["claude", "gemini"])
@pytest.mark.parametrize("part", ["script", "python"])
def test_the_person_is_told_at_the_start_that_the_file_or_its_python_has_gone(w, host, part):
    copy = Copy(w, host)
    assert copy.write_to_pay("SessionStart") == ""
    getattr(copy, part).unlink()
    assert "install" in json.loads(copy.write_to_pay("SessionStart"))["systemMessage"]


@posix_only
@pytest.mark.parametrize(("host", "size"), [("claude", 0), ("claude", 16), ("claude", 5000), ("gemini", 5000)])
def test_bytecode_that_was_cut_short_is_replaced_unaided(w, host, size):
    copy = Copy(w, host)
    w.session().edit(PAY)
    copy.write_to_pay()
    whole = {path: path.stat().st_size for path in copy.script.parent.glob("__pycache__/*.pyc")}
    assert len(whole) == 2  # the module, and the top of it that this hook needs
    for path in whole:
        os.truncate(path, size)
    assert "stopped this call" in copy.write_to_pay(session="second")
    assert "stopped this call" in copy.write_to_pay(session="third")
    assert {path: path.stat().st_size for path in whole} == whole


@posix_only
def test_a_hook_runs_from_the_top_that_it_saved_until_the_file_changes(w):
    copy = Copy(w, "claude")
    w.session().edit(PAY)
    copy.write_to_pay()
    (module,) = (path for path in copy.script.parent.rglob("*.pyc") if "above" not in path.name)
    module.unlink()
    assert "stopped this call" in copy.write_to_pay(session="second") and not module.exists()
    copy.script.write_bytes(copy.script.read_bytes().replace(b"stopped this call", b"checked this call"))
    for session in "third", "fourth":
        assert "checked this call" in copy.write_to_pay(session=session)


@pytest.mark.parametrize("section", ["Shell", "Wiring"])
def test_the_top_of_the_file_uses_nothing_beneath_it(section):
    top, banner, _ = (PROJECT / "collision_guard.py").read_text(encoding="utf-8").partition(f"\n# {section}:")
    module = {"__name__": "top"}
    exec(top, module)
    used, waiting = set(), [compile(top, "top", "exec")]
    for code in waiting:
        waiting += [constant for constant in code.co_consts if hasattr(constant, "co_code")]
        used.update(step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    assert banner and "handle" in used
    assert {name for name in used if name not in module and hasattr(guard, name)} <= {"__file__"}


@posix_only
@each_host
@pytest.mark.parametrize("shell", ["sh", "pwsh"])
def test_project_settings_work_in_another_clone_and_fail_open_there(w, host, shell):
    if shell == "pwsh" and not PWSH:
        pytest.skip("pwsh is not on PATH, and PWSH does not name it")
    (w.root / "our tools").mkdir()
    script = shutil.copy(PROJECT / "collision_guard.py", w.root / "our tools")
    words = [sys.executable, script, "install", "--host", host, "--scope", "project"]
    subprocess.run(words, cwd=w.root, env=w.env, check=True, capture_output=True)
    w.sh("git add . && git commit -qm guard && git clone -q . '../their clone' && rm -r 'our tools'")
    clone, event = w.folder / "their clone", BEFORE[host]
    text = (clone / FILES[host]).read_text(encoding="utf-8")
    assert str(w.root) not in text and sys.executable not in text
    w.session(clone).edit(PAY)

    def reply():
        start = ["/bin/sh", "-c"] if shell == "sh" else [PWSH, "-NoProfile", "-NonInteractive", "-Command"]
        call = {"hook_event_name": event, "session_id": "theirs", "cwd": str(clone), "tool_input": {"file_path": PAY}}
        env = {"COLLISION_GUARD_PYTHON": sys.executable, "POWERSHELL_TELEMETRY_OPTOUT": "1"}
        done = subprocess.run(
            [*start, json.loads(text)["hooks"][event][0]["hooks"][0]["command"]],
            input=json.dumps({**call, "tool_name": "write_file" if host == "gemini" else "Write"}).encode(),
            cwd=clone / "src",
            env={**w.env, **env, **({} if host == "codex" else {"CLAUDE_PROJECT_DIR": str(clone)})},
            capture_output=True,
        )
        assert (done.returncode, done.stderr) == (0, b"")
        return done.stdout

    assert b"stopped this call" in reply()
    shutil.rmtree(clone / "our tools")
    assert reply() == b""


COMMENTED = {
    "no hooks": '// mine\n{\n  // the look\n  "theme": "dark", /* or light */\n  "url": "http://x/*y*/" // last\n}\n',
    "some hooks": '{\n  "a": {"hooks": 1}, // inner\n  "hooks": { // lint\n    "BeforeTool": [] /* none */\n  }\n}\n',
    "hooks in a comment": '{\n  // "hooks": {"x": [\n  "theme": "dark"\n}\n',
    "an empty object": "{ /* nothing yet */ }\n",
    "only a comment": "// nothing yet\n",
    "a comment with no line end": '{"theme": "dark"} // end',
}


@pytest.mark.parametrize("line_end", ["\n", "\r\n"], ids=["LF", "CRLF"])
@pytest.mark.parametrize("shape", COMMENTED)
def test_the_comments_in_geminis_settings_are_kept(w, shape, line_end):
    comment = r"(?<!:)//[^\r\n]*|/\* .*? \*/"

    def parts():
        text = path.read_bytes().decode()
        assert line_end == "\n" or "\n" not in text.replace("\r\n", "") or "\n" not in COMMENTED[shape]
        value = json.loads(re.sub(comment, "", text).strip() or "{}")
        return re.findall(comment, text), value.pop("hooks", {}), value

    path = given(w, COMMENTED[shape].replace("\n", line_end).encode(), "gemini")
    comments, hooks, rest = parts()
    block = json.loads(succeed(w, "install", "--host", "gemini", "--print"))["hooks"]
    succeed(w, "install", "--host", "gemini")
    assert parts() == (comments, block, rest)
    assert "already" in succeed(w, "install", "--host", "gemini")
    succeed(w, "uninstall", "--host", "gemini")
    assert parts()[::2] == (comments, rest)
    assert not any(parts()[1].values()) and set(parts()[1]) <= set(hooks)


def test_a_mistake_among_geminis_comments_is_named_by_its_line(w):
    text = b'/* one\n two */\n{\n  "a": 1 // three\n  "b": 2\n}'
    path = given(w, text, "gemini")
    assert "line 5" in refused(w, "install", "--host", "gemini")
    assert path.read_bytes() == text
