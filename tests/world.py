"""A scratch machine with stand-in sessions that talk to the real guard through its real doors."""

import atexit
import ctypes
import functools
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from forks import FORKS, forked_host, forked_run

PROJECT = Path(__file__).resolve().parent.parent
FILES = ["src/pay.py", "src/cart.py", "src/tax.py", "docs/release notes.md", "docs/café.md", "README.md"]
PAY, CART, TAX = FILES[:3]
PWSH = os.environ.get("PWSH") or shutil.which("pwsh")
BASH = shutil.which("bash") or "bash"
if os.name == "nt" and shutil.which("git"):  # where a bare `bash` may be the stub for WSL
    beside_git = (folder / "bin/bash.exe" for folder in Path(shutil.which("git")).parents if folder.name != "usr")
    BASH = str(next((path for path in beside_git if path.is_file()), BASH))
WINE = os.name == "nt" and hasattr(ctypes.windll.ntdll, "wine_get_version")
LINES = "".join(f"line {number:02}\n" for number in range(40))

# The guard's own entry point, under a clock that a test can move. What a later Python will refuse is a fault today.
GUARD = """
import sys, time
sys.path.append(sys.argv.pop(1))
clock, real = sys.argv.pop(1), time.time
def shifted():
    with open(clock) as file:
        return real() + float(file.read())
time.time = shifted
import collision_guard
sys.exit(collision_guard.main())
"""
# Stands for the host's process: the parent of the resident server, and the pid that the guard probes.
HOST = "import subprocess, sys; subprocess.call(sys.argv[1:]) if sys.argv[1:] else sys.stdin.read()"


class NoBash(os.PathLike):
    """Skips the test that tries to start it."""

    def __fspath__(self):
        raise unittest.SkipTest("needs Git Bash, which is not installed or cannot fork under Wine")


if WINE or (os.name == "nt" and Path(BASH).parent.name.lower() in ("", "system32", "windowsapps")):
    BASH = NoBash()


def outside_wine(path):
    """The name that Linux has for a Windows path, without the drive's colon, which would split a PATH."""
    name_of = ctypes.cdll.kernel32.wine_get_unix_file_name
    name_of.restype = ctypes.c_char_p
    name = name_of(str(path)).decode().replace("/dosdevices/c:", "/drive_c").rpartition("/dosdevices/z:")[2]
    assert ":" not in name
    return name


class Reply:
    """What the model is shown for one call."""

    def __init__(self, *texts):
        outputs = [json.loads(text).get("hookSpecificOutput", {}) for text in texts if text]
        assert all(output.get("permissionDecision", "deny") == "deny" for output in outputs)
        self.denial = "".join(output.get("permissionDecisionReason", "") for output in outputs)
        self.notes = "\n".join(output["additionalContext"] for output in outputs if "additionalContext" in output)

    def __repr__(self):
        return f"Reply(denial={self.denial!r}, notes={self.notes!r})"

    @property
    def silent(self):
        return not self.denial and not self.notes


def restore_id(notes):
    return re.findall(r"collision.guard(?:\.py)?'? restore (\w+)", notes)[-1]


class Agent:
    """A session or a subagent. Each tool method sends the events of one batch and, unless denied, does the work."""

    def __init__(self, world, host, session, cwd, agent=""):
        self.world, self.host, self.id, self.cwd, self.agent = world, host, session, cwd, agent
        self.heard = ""

    def rpc(self, method, params):
        request = {"method": method, "params": params, "jsonrpc": "2.0", "id": next(self.world.numbers)}
        self.host.stdin.write(json.dumps(request).encode() + b"\n")
        self.host.stdin.flush()
        return json.loads(self.host.stdout.readline())

    def event(self, name, **fields):
        """Sends one event and returns the guard's raw reply."""
        payload = {"hook_event_name": name, "session_id": self.id, "cwd": str(self.cwd), **fields}
        payload.update({"agent_id": self.agent} if self.agent else {})
        if self.world.door == "server" and name not in ("SessionStart", "SessionEnd"):
            arguments = {key: value if isinstance(value, str) else json.dumps(value) for key, value in payload.items()}
            content = self.rpc("tools/call", {"name": "hook", "arguments": arguments})["result"]["content"]
            text = "".join(block["text"] for block in content)
            self.rpc("ping", {})  # which is answered once the server has done what it does after a reply
        else:
            done = self.world.guard(stdin=json.dumps(payload), env={"CLAUDE_PID": str(self.host.pid)})
            assert (done.returncode, done.stderr) == (0, "")
            text = done.stdout.strip()
        self.heard += Reply(text).notes
        return text

    def call(self, tool, tool_input, work=lambda: True, ends_batch=True):
        """`work` does what the tool would, and returns False if it failed."""
        self.retry = lambda: self.call(tool, tool_input, work, ends_batch)
        fields = {"tool_name": tool, "tool_input": tool_input, "tool_use_id": f"call-{next(self.world.numbers)}"}
        texts = [self.event("PreToolUse", **fields)]
        if not Reply(*texts).denial:
            event = "PostToolUseFailure" if work() is False else "PostToolUse"
            if tool not in ("Edit", "Write", "NotebookEdit"):  # which no wiring hooks afterwards
                texts.append(self.event(event, **fields))
        return Reply(*texts, self.event("PostToolBatch") if ends_batch else "")

    def read(self, name):
        return self.call("Read", {"file_path": str(self.cwd / name)})

    def write(self, name, content="mine\n", **more):
        path = self.cwd / name

        def work():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())

        return self.call("Write", {"file_path": str(path), "content": str(content)}, work, **more)

    def edit(self, name, text="edited", read=True, **more):
        """Reads the file and then adds a line to it."""
        path = self.cwd / name
        if read:
            self.read(name)
        old = path.read_bytes().decode(errors="replace") if path.is_file() else ""
        given = {"file_path": str(path), "old_string": old, "new_string": f"{old}{text}\n"}
        return self.call("Edit", given, lambda: path.write_bytes(path.read_bytes() + f"{text}\n".encode()), **more)

    def swap(self, name, old, new, read=True, **more):
        """An Edit that puts `new` in the place of the first `old`, repeated if it is denied."""
        path = self.cwd / name
        if read:
            self.read(name)

        def work():
            assert old.encode() in path.read_bytes()
            path.write_bytes(path.read_bytes().replace(old.encode(), new.encode(), 1))

        return self.insist(
            self.call("Edit", {"file_path": str(path), "old_string": old, "new_string": new}, work, **more)
        )

    def insist(self, reply):
        return self.retry() if reply.denial else reply

    def bash(self, command, why="Run a command", run=True, **more):
        def work():
            return not run or self.world.sh(command, self.cwd, check=False).returncode == 0

        return self.call("Bash", {"command": command, "description": why, **more}, work)

    def guard(self, *words):
        """A command of the guard, as run from this session's shell."""
        env = {"CLAUDE_PID": str(self.host.pid), "CLAUDE_CODE_SESSION_ID": self.id}
        return self.world.guard(*words, env=env, cwd=self.cwd)

    def subagent(self):
        return Agent(self.world, self.host, self.id, self.cwd, f"agent{next(self.world.numbers)}")

    def end(self):
        self.event("SubagentStop" if self.agent else "SessionEnd")

    def crash(self):
        self.host.kill()
        self.host.stdin.close()
        self.host.wait()


@functools.cache
def first_commit():
    """The project as every world begins with it. To copy it is several times faster than to have git make it."""
    root = Path(tempfile.mkdtemp(prefix="first-commit-"))
    atexit.register(shutil.rmtree, root, ignore_errors=True)
    for name in FILES:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(LINES.encode())
    env = {name: os.environ[name] for name in ("PATH", "SYSTEMROOT") if name in os.environ}
    steps = ["init -q -b main --template=", "config user.name Dev", "config user.email dev@example.invalid"]
    for step in [*steps, "add .", "commit -qm start", "branch feature"]:
        subprocess.run(["git", *step.split()], cwd=root, env={**env, "GIT_CONFIG_NOSYSTEM": "1"}, check=True)
    root.chmod(0o755)
    return root


class World:
    """A git project in `root`, with a scratch HOME and a bare environment. `door` is "server" or "command"."""

    forks = FORKS

    def __init__(self, folder, door="server"):
        self.folder, self.door = Path(os.path.realpath(folder)), door
        self.root, self.home, self.tools = self.folder / "shop", self.folder / "home", self.folder / "bin"
        self.state = self.home / ".local/state/collision-guard"
        self.numbers, self.hosts = itertools.count(1), []
        self.env = {
            **{name: os.environ[name] for name in ("SYSTEMROOT", "LD_LIBRARY_PATH") if name in os.environ},
            "HOME": str(self.home),
            "USERPROFILE": str(self.home),
            "LOCALAPPDATA": str(self.state.parent),
            "PATH": os.pathsep.join([str(self.tools), os.environ["PATH"] if os.name == "nt" else os.defpath]),
            "LANG": "C.UTF-8",
            "GIT_CONFIG_NOSYSTEM": "1",
        }
        self.home.mkdir()
        self.tools.mkdir()
        for name in "sudo systemctl service docker podman brew launchctl pm2 supervisorctl".split():
            self.script(name, "exit 0")  # no real service is ever touched
        self.later(0)
        shutil.copytree(first_commit(), self.root)

    def script(self, name, body):
        body = self.for_linux(body) if WINE else body
        (self.tools / name).write_bytes(f"#!/bin/{'bash' if WINE else 'sh'}\n{body}\n".encode())
        (self.tools / name).chmod(0o755)

    def sh(self, command, cwd=None, check=True):
        """Runs a command as the person would, outside every session."""
        if WINE:
            return self.sh_outside_wine(command, cwd or self.root, check)
        return subprocess.run(
            [BASH, "-c", command],
            cwd=cwd or self.root,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=check,
            encoding="utf-8",
            errors="replace",
        )

    def for_linux(self, command):
        """Respells the world's paths, and has Wine run the Windows Python."""
        if str(self.folder) in command:
            inside, outside = re.escape(str(self.folder)) + r"([^'\"\s]*)", outside_wine(self.folder)
            command = re.sub(inside, lambda found: outside + found[1].replace("\\", "/"), command)
        python = shlex.quote(sys.executable)  # which cannot start with a file for its stderr
        return command.replace(python, f'"$WINELOADER" {python} 2> >(cat >&2)')

    def sh_outside_wine(self, command, cwd, check):
        """Git Bash cannot fork under Wine, so Linux's bash stands in for it. Its `git` is still git.exe."""
        folder, bridge = outside_wine(self.folder), Path(tempfile.mkdtemp())
        own = outside_wine(bridge)
        git = f"""
            cat >{own}/$$.in  # git.exe crashes on a Linux pipe
            "$WINELOADER" {shlex.quote(shutil.which("git"))} "${{@//"$OUTSIDE"/"$INSIDE"}}" <{own}/$$.in >{own}/$$.out
            code=$?; cat {own}/$$.out; exit $code
        """
        env = {name: value for name, value in os.environ.items() if re.match("WINE(PREF|DEBUG|DLLO)", name)}
        env.update(self.env, WINELOADER=os.environ["WINELOADER"], OUTSIDE=folder, INSIDE=self.folder.as_posix())
        env.update(HOME=f"{folder}/home", WINEHOME=str(self.home), PATH=f"{folder}/bin:{own}:/usr/bin:/bin")
        env["WINEPATH"] = os.environ["PATH"]  # where git.exe finds itself
        env.pop("TMPDIR", None)  # in which Wine would look for its server
        words = ["env", "-i", *map("=".join, env.items()), "bash", "-c", self.for_linux(command)]
        script = f"""
            cd {shlex.quote(own)} && chmod +x git {shlex.quote(folder)}/bin/* && exec </dev/null >>out 2>>err
            cd {shlex.quote(outside_wine(cwd))} && set -o pipefail
            timeout 120 {shlex.join(words)} | cat
        """
        (bridge / "git").write_bytes(f"#!/bin/bash\n{git}\n".encode())
        (bridge / "script").write_bytes(script.encode(errors="surrogateescape"))
        spawn = getattr(ctypes.windll.ntdll, "__wine_unix_spawnvp")
        code = spawn((ctypes.c_char_p * 3)(b"/bin/bash", f"{own}/script".encode(), None), True)
        out, err = ((bridge / name).read_text(encoding="utf-8", errors="replace") for name in ("out", "err"))
        shutil.rmtree(bridge)
        done = subprocess.CompletedProcess(command, code, out, err)
        if check:
            done.check_returncode()
        return done

    def command(self, *words):
        python = [sys.executable, "-ISWerror::DeprecationWarning"]
        return [*python, "-c", GUARD, str(PROJECT), str(self.folder / "clock"), *map(str, words)]

    def guard(self, *words, stdin="", env=None, cwd=None):
        command, cwd, env = self.command(*words), cwd or self.root, {**self.env, **(env or {})}
        if self.forks:
            return forked_run(command, cwd, env, stdin)
        return subprocess.run(
            command, input=stdin, cwd=cwd, env=env, capture_output=True, encoding="utf-8", timeout=120
        )

    def later(self, minutes):
        """Sets the guard's clock to this many minutes after the real time."""
        (self.folder / "clock.new").write_text(str(minutes * 60))
        os.replace(self.folder / "clock.new", self.folder / "clock")

    def host(self, cwd):
        server, pipe = self.command("serve"), subprocess.PIPE
        if self.forks:
            return forked_host(server, cwd, self.env, idle=self.door != "server")
        words = [sys.executable, "-IS", "-c", HOST, *(server if self.door == "server" else [])]
        return subprocess.Popen(words, cwd=cwd, env=self.env, stdin=pipe, stdout=pipe)

    def session(self, cwd=None, session=None, start=True):
        host = self.host(cwd or self.root)
        self.hosts.append(host)
        agent = Agent(self, host, session or f"session-{next(self.numbers)}", cwd or self.root)
        if start:
            agent.event("SessionStart", source="resume" if session else "startup")
        return agent

    def sessions(self, count):
        return [self.session() for _ in range(count)]

    def worktree(self, name):
        self.sh(f"git worktree add -q ../{name} -b {name}")
        return self.folder / name

    def text(self, name):
        return (self.root / name).read_text(encoding="utf-8")

    def faults(self):
        """The log's lines about calls that passed without a check."""
        log = self.state / "log.txt"
        lines = log.read_text(encoding="utf-8").splitlines() if log.is_file() else []
        return [line for line in lines if line.split()[2] in ("fault", "unchecked")]

    def close(self):
        for host in self.hosts:
            host.stdin.close()
            host.stdout.close()
            host.kill()
            host.wait()
