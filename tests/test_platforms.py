"""The logic for Windows and macOS, run on any system against stand-ins.

No output here was recorded on those systems: it is model-written, and was not checked against their documentation.
"""

import ctypes
import fnmatch
import json
import ntpath
import os
import re
import shutil
import subprocess
import sys
import types
import unicodedata

import pytest
from world import PAY, PWSH, Reply

import collision_guard as guard

needs_posix = pytest.mark.skipif(os.name == "nt", reason="needs a POSIX system")
PAY_KEY = "c:/users/dev/shop/src/pay.py"
SHOP = r"C:\Users\Dev\Shop"


@pytest.fixture
def windows(monkeypatch, tmp_path):
    """The guard's `os` gets Windows' paths, a drive C: that ignores case, and no `kill`, which is no probe there."""
    drives = tmp_path / "drives"
    (drives / "c/users/dev/shop/src").mkdir(parents=True)
    for name in "src/pay.py", "new.py":
        (drives / "c/users/dev/shop" / name).touch()

    def on_drives(module, *names):
        def moved(function):
            return lambda path: function(
                drives / ntpath.normpath(path).lower().replace("\\", "/").replace(":", "").lstrip("/")
            )

        return {name: moved(getattr(module, name)) for name in names}

    tests = on_drives(os.path, "exists", "lexists", "isfile", "isdir", "islink")
    path = types.SimpleNamespace(**{**vars(ntpath), **tests, "realpath": ntpath.normpath})
    names = {**vars(os), **on_drives(os, "stat", "lstat", "scandir"), "path": path, "sep": "\\"}
    del names["kill"]
    monkeypatch.setattr(guard, "os", types.SimpleNamespace(**names))
    monkeypatch.setattr(guard, "WINDOWS", True)
    monkeypatch.setattr(guard, "MACOS", False)
    monkeypatch.setattr(fnmatch, "os", guard.os)
    for name in [name for name in os.environ if name.startswith(("COLLISION_GUARD_", "CLAUDE_", "PLUGIN_"))]:
        monkeypatch.delenv(name)
    for name in "HOME", "SHELL":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("USERPROFILE", r"C:\Users\Dev")
    monkeypatch.setenv("LOCALAPPDATA", r"C:\Users\Dev\AppData\Local")


@pytest.fixture
def macos(monkeypatch):
    monkeypatch.setattr(guard, "WINDOWS", False)
    monkeypatch.setattr(guard, "MACOS", True)


def keys_written(tool, given, host="claude", cwd=SHOP, **more):
    payload = {"hook_event_name": "BeforeTool" if host == "gemini" else "PreToolUse", "session_id": "one", "cwd": cwd}
    call = guard.call_from({**payload, "tool_name": tool, "tool_input": given, **more}, host)
    plan = guard.plan_of(call, guard.Settings(), guard.Budget(60))
    assert plan.problems == []
    return {effect.key for effect in plan.effects.values()}


@pytest.mark.parametrize(
    "path",
    [
        r"C:\Users\Dev\Shop\src\pay.py",
        "c:/users/dev/SHOP/src/Pay.py",
        "/c/Users/Dev/Shop/src/pay.py",
        "/cygdrive/c/Users/Dev/Shop/src/pay.py",
        r"\\?\C:\Users\Dev\Shop\src\pay.py",
        r"\Users\Dev\Shop\src\pay.py",
        r"src\pay.py",
        r".\docs\..\src/pay.py",
        r"C:src\pay.py",
        r"~\Shop\src\pay.py",
    ],
)
def test_windows_spellings_of_a_path_have_one_key(windows, path):
    assert keys_written("Write", {"file_path": path}) == {PAY_KEY}


def test_windows_drives_are_told_apart(windows):
    assert keys_written("Write", {"file_path": "/d/Shop/pay.py"}) == {"d:/shop/pay.py"}


@pytest.mark.parametrize("path", [r"\\files\share\pay.py", "//Files/share/pay.py", r"\\?\UNC\files\share\pay.py"])
def test_windows_spellings_of_a_share_have_one_key(windows, path):
    assert keys_written("Write", {"file_path": path}) == {"//files/share/pay.py"}


@pytest.mark.parametrize(
    ("host", "tool", "command"),
    [
        ("claude", "Bash", "echo x > src/pay.py"),
        ("claude", "Bash", "cd /c/Users/Dev/Shop/src && sed -i s/a/b/ pay.py 2>/dev/null"),
        ("claude", "Bash", r"cd 'C:\Users\Dev' && rm Shop/src/pay.py"),
        ("claude", "Bash", r'cp new.py "C:\Users\Dev\Shop\src\pay.py"'),
        ("claude", "Bash", "echo x >> ~/Shop/src/pay.py"),
        ("claude", "Bash", 'echo x >> "$PWD/src/pay.py"'),
        ("claude", "PowerShell", r"Set-Content -Path .\src\pay.py -Value x 2>$null"),
        ("claude", "PowerShell", r"cd C:\Users\Dev\Shop\src; 'x' | Out-File PAY.PY"),
        ("claude", "PowerShell", r"Remove-Item $env:USERPROFILE\Shop\src\pay.py"),
        ("claude", "PowerShell", r"Remove-Item $HOME\Shop\src\pay.py"),
        ("claude", "PowerShell", r"Remove-Item src\*.PY"),
        ("claude", "PowerShell", r"cmd /c del /q SRC\pay.py"),
        ("claude", "Bash", r"cmd //c 'del src\pay.py'"),
        ("claude", "Bash", r"powershell.exe -Command 'Clear-Content src\pay.py'"),
        ("claude", "PowerShell", r"npx.cmd prettier --write src\pay.py"),
        ("claude", "PowerShell", r"NPX.CMD prettier --write src\pay.py"),
        ("claude", "Bash", 't=$(mktemp); sort src/pay.py > "$t"; mv "$t" src/pay.py'),
        ("codex", "Bash", r"Add-Content src\pay.py x"),
        ("gemini", "run_shell_command", r"del src\pay.py"),
    ],
)
def test_windows_shells_name_the_same_key(windows, host, tool, command):
    assert keys_written(tool, {"command": command}, host) == {PAY_KEY}


@pytest.mark.parametrize("command", ["make > NUL", "make 2> nul", "make > /dev/null 2> /dev/stderr"])
def test_windows_devices_are_not_files(windows, command):
    assert keys_written("Bash", {"command": command}) == set()


def test_cursor_on_windows_names_its_folder_only_as_a_workspace_root(windows):
    roots = ["/c:/Users/Dev/Shop"]
    assert keys_written("Write", {"file_path": r"src\pay.py"}, "cursor", "", workspace_roots=roots) == {PAY_KEY}


def test_the_state_folder_on_windows(windows, monkeypatch):
    assert guard.Settings().home == "C:/Users/Dev/AppData/Local/collision-guard"
    assert keys_written("Write", {"file_path": r"C:\Users\Dev\AppData\Local\collision-guard\log.txt"}) == set()
    monkeypatch.delenv("LOCALAPPDATA")
    assert guard.Settings().home == "C:/Users/Dev/AppData/Local/collision-guard"
    monkeypatch.setenv("COLLISION_GUARD_HOME", r"D:\guard state")
    assert guard.Settings().home == "D:/guard state"


def test_ignored_globs_on_windows_take_either_slash(windows, monkeypatch):
    monkeypatch.setenv("COLLISION_GUARD_IGNORE", r"build\gen, *.log")
    assert keys_written("Bash", {"command": "echo x | tee build/gen/a.py run.log src/pay.py"}) == {PAY_KEY}


def test_a_folder_on_windows_covers_what_is_beneath_it(windows):
    assert guard.is_file_key(PAY_KEY) and not guard.is_file_key("task:menu")
    assert {"c:/users/dev/shop/src", "c:/users"} <= set(guard.keys_around(PAY_KEY))


def test_the_plugin_on_windows_offers_the_command_that_is_on_the_path(windows, monkeypatch):
    """`python` is often missing there, and a restore command has to run as it is given."""
    root = r"C:\Users\Dev\.claude\plugins\cache\collision-guard"
    monkeypatch.setattr(guard, "__file__", root + r"\collision_guard.py")
    monkeypatch.setenv("CLAUDE_PLUGIN_ROOT", root)
    assert guard.guard_command() == "collision-guard"


class Kernel:
    """The process functions of kernel32 and ntdll. Each process is its exit code, parent, image and creation time."""

    RUNNING, DENIED = 259, None

    def __init__(self, processes):
        self.processes, self.open, self.error = processes, set(), 0
        self.OpenProcess = lambda _access, _inherit, pid: self.open_process(pid)  # which can take a `restype`

    def open_process(self, pid):
        if not self.processes.get(pid):
            self.error = 5 if pid in self.processes else 87
            return None
        self.open.add(pid)
        return pid

    def GetLastError(self):
        return self.error

    def GetExitCodeProcess(self, handle, code):
        code.contents.value = self.processes[handle.value][0]

    def NtQueryInformationProcess(self, handle, kind, basics, size, _length):
        assert (kind, size) == (0, 6 * ctypes.sizeof(ctypes.c_void_p))
        basics[4], basics[5] = handle.value, self.processes[handle.value][1]

    def QueryFullProcessImageNameW(self, handle, _flags, name, _size):
        name.value = self.processes[handle.value][2]

    def GetProcessTimes(self, handle, creation, _exit, _kernel, _user):
        creation.contents.value = self.processes[handle.value][3]

    def CloseHandle(self, handle):
        self.open.remove(handle.value)


@pytest.fixture
def kernel(windows, monkeypatch):
    kernel = Kernel(
        {
            4: Kernel.DENIED,
            100: (Kernel.RUNNING, 4, r"C:\Users\Dev\.local\bin\Claude.exe", 134433000000000000),
            200: (Kernel.RUNNING, 100, r"C:\Windows\py.exe", 134433000000000500),
            300: (0, 100, r"C:\Windows\System32\cmd.exe", 134433000000000900),
        }
    )
    monkeypatch.setattr(guard, "windows_library", lambda _name: kernel)
    monkeypatch.setattr(guard.os, "getppid", lambda: 200)
    yield kernel
    assert kernel.open == set()


def test_windows_liveness(kernel):
    assert vars(guard.process_of(100)) == {"pid": 100, "parent": 4, "name": "claude.exe", "birth": "134433000000000000"}
    assert guard.process_of(300) is None  # it has exited, though someone still holds a handle to it
    assert guard.process_of(400) is None
    assert guard.process_of(4).birth == ""  # access denied is no proof of death


def test_the_server_on_windows_looks_past_the_launcher_for_its_session(kernel):
    assert [process.pid for process in guard.lineage(200)] == [200, 100, 4]
    assert guard.Server().pid == 100


def test_install_on_windows_records_the_interpreter_and_gives_claude_code_no_shell(windows, monkeypatch):
    monkeypatch.setattr(sys, "executable", r"C:\Program Files\Python\python.exe")
    monkeypatch.setattr(guard, "__file__", r"C:\Users\Zoë O'Neil\collision_guard.py")
    for host in "claude", "codex", "gemini":
        hooks = [
            hook
            for groups in guard.hook_block(host, guard.__file__).values()
            for group in groups
            for hook in group["hooks"]
        ]
        assert all(sys.executable in hook["command"] and guard.is_ours(hook) for hook in hooks)
        assert all(("args" in hook) == (host == "claude") for hook in hooks)  # Codex drops `args`
    assert guard.settings_path("codex", "user").replace("\\", "/") == "C:/Users/Dev/.codex/hooks.json"


def test_the_windows_hook_has_no_double_quote_for_windows_powershell_to_drop(windows, monkeypatch):
    """Version 5.1 passes an argument's double quotes on to a program unescaped."""
    monkeypatch.setattr(sys, "executable", r"C:\Python\python.exe")
    monkeypatch.setattr(guard, "__file__", r"C:\Users\Zoë O'Neil\collision_guard.py")
    arguments = re.findall(r"""'(?:[^']|'')*'|"[^"]*"|\S+""", guard.hook_handler("gemini", guard.__file__)["command"])
    assert not any('"' in argument[1:-1] or "$" in argument for argument in arguments)


def windows_handler(w, monkeypatch, host):
    """The handler that `install` would write on Windows, for a copy of the guard."""
    script = w.folder / "Zoë O'Neil $x/collision_guard.py"
    script.parent.mkdir()
    shutil.copy(guard.__file__, script)
    with monkeypatch.context() as patch:
        patch.setattr(guard, "WINDOWS", True)
        return guard.hook_handler(host, str(script)), script


def write_to_a_held_file(w, command, event="PreToolUse", tool="Write", name=PAY, **env):
    call = {"hook_event_name": event, "session_id": "two", "cwd": str(w.root), "tool_name": tool}
    payload = json.dumps({**call, "tool_input": {"file_path": name}}, ensure_ascii=False).encode()
    done = subprocess.run(command, input=payload, env={**w.env, **env}, capture_output=True)
    assert done.returncode == 0
    return done.stdout.decode()


def test_the_windows_hook_for_claude_code_runs_and_fails_open(w, monkeypatch):
    handler, script = windows_handler(w, monkeypatch, "claude")
    w.session().edit(PAY)
    assert Reply(write_to_a_held_file(w, [handler["command"], *handler["args"]])).denial
    script.unlink()
    assert write_to_a_held_file(w, [handler["command"], *handler["args"]]) == ""


@pytest.mark.skipif(not PWSH, reason="pwsh is not on PATH, and PWSH does not name it")
def test_the_windows_hook_for_other_hosts_runs_in_powershell_and_fails_open(w, monkeypatch):
    def reply(command):
        shell = [PWSH, "-NoProfile", "-NonInteractive", "-Command", command]
        quiet = {"POWERSHELL_TELEMETRY_OPTOUT": "1", "POWERSHELL_UPDATECHECK": "Off"}
        return write_to_a_held_file(w, shell, "BeforeTool", "write_file", "docs/café.md", **quiet)

    handler, script = windows_handler(w, monkeypatch, "gemini")
    w.session().edit("docs/café.md")
    assert "café.md" in json.loads(reply(handler["command"]))["reason"]
    script.unlink()
    assert reply(handler["command"]) == ""
    assert reply(handler["command"].replace(sys.executable, str(w.folder / "no-python"))) == ""


def test_a_payload_is_read_as_utf_8_whatever_the_code_page(w):
    w.session().edit("docs/café.md")
    reply = write_to_a_held_file(w, [sys.executable, guard.__file__], name="docs/café.md", PYTHONIOENCODING="cp1252")
    assert reply.isascii() and "café.md" in Reply(reply).denial


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("  812 S+   Sat Jan  2 09:05:07 2027     claude\n", (812, "claude", "Sat Jan 2 09:05:07 2027")),
        (
            "    1 Ss   Tue Jan 12 19:05:07 2027     /Applications/My Editor.app/Contents/MacOS/Code Helper\n",
            (1, "Code Helper", "Tue Jan 12 19:05:07 2027"),
        ),
        ("  812 Z+   Sat Jan  2 09:05:07 2027     <defunct>\n", None),
        ("", (0, "", "")),  # ps timed out or may not look, which proves nothing
    ],
)
def test_macos_ps_output(line, expected):
    process = guard.parse_ps(900, line)
    assert (process and (process.parent, process.name, process.birth)) == expected


@needs_posix
@pytest.mark.skipif(not os.path.exists("/bin/ps"), reason="needs /bin/ps")
def test_macos_liveness_with_this_systems_own_ps(macos, monkeypatch):
    output_of = guard.output_of
    monkeypatch.setattr(guard, "output_of", lambda command, env, _seconds: output_of(command, env, 60))
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        first = guard.process_of(child.pid)
        monkeypatch.setenv("TZ", "Asia/Tokyo")
        assert first.parent == os.getpid() and first.birth and guard.process_of(child.pid).birth == first.birth
        child.kill()
    assert guard.process_of(child.pid) is None


@needs_posix
def test_macos_a_sandbox_that_forbids_ps_proves_no_death(macos, monkeypatch):
    def forbidden(*_, **__):
        raise PermissionError

    monkeypatch.setattr(guard, "output_of", forbidden)
    assert guard.process_of(os.getpid()).birth == ""


@needs_posix
def test_macos_unicode_forms_have_one_key(macos, tmp_path):
    keys = [
        keys_written("Write", {"file_path": unicodedata.normalize(form, "café.md")}, cwd=str(tmp_path))
        for form in ("NFC", "NFD")
    ]
    assert keys[0] == keys[1] and len(keys[0]) == 1


@needs_posix
@pytest.mark.parametrize("name", ["pay.py", "new/file.py"])
@pytest.mark.parametrize("folds", [True, False])
def test_macos_case_follows_the_volume(macos, monkeypatch, folds, name):
    inodes = {"/volumes": 1, "/volumes/shop": 2, "/volumes/shop/pay.py": 3}

    def status_of(path):
        inode = inodes.get(path.lower() if folds else path)
        return inode and types.SimpleNamespace(st_ino=inode)

    monkeypatch.setattr(guard, "status_of", status_of)
    assert (guard.key_of(f"/volumes/shop/{name}") == guard.key_of(f"/volumes/shop/{name.upper()}")) == folds


@needs_posix
def test_macos_a_symlinked_tmp_and_its_sed_name_one_key(macos, tmp_path):
    real = tmp_path.resolve() / "private/tmp"
    real.mkdir(parents=True)
    (real / "pay.py").touch()
    (tmp_path / "tmp").symlink_to(real)
    keys = keys_written("Bash", {"command": "sed -i '' s/a/b/ pay.py"}, cwd=str(tmp_path / "tmp"))
    assert keys == {guard.key_of(str(real / "pay.py"))}
