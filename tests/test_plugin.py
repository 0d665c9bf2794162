"""The plugin's manifests, launchers and server, without Claude Code."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from claude_code import GUARD_TOOL, PLUGIN, copy_product, readme_settings
from world import PAY, PROJECT, PWSH, Reply

import collision_guard as guard

CLAUDE = guard.HOSTS["claude"]
TOOLS = [*CLAUDE.tools.replace(".*", "fs__write_file").split("|"), "Read", "Grep", "TodoWrite", "BashOutput"]
HOOK_FILES = ["./hooks/hooks.json", "./hooks/newer.json"]
NEWER = {"PreSkillShellCommand", "Interrupt"}  # in an older Claude Code, an unknown event voids its whole file
posix_only = pytest.mark.skipif(os.name == "nt", reason="the stand-ins for Python are shell scripts")


def manifest(name):
    return json.loads((PROJECT / name).read_text(encoding="utf-8"))


def plugin_hooks():
    return {event: groups for name in HOOK_FILES for event, groups in manifest(name)["hooks"].items()}


def handlers(event, kind):
    return [hook for group in plugin_hooks()[event] for hook in group["hooks"] if hook["type"] == kind]


def matched(groups):
    return {tool for tool in TOOLS for group in groups if re.search(group["matcher"], tool)}


def test_the_manifests_agree_with_each_other_and_with_the_code():
    top, inner = manifest("plugin.json"), manifest(".claude-plugin/plugin.json")
    market = manifest(".claude-plugin/marketplace.json")
    (listed,) = market["plugins"]
    assert top == {name: value for name, value in inner.items() if name not in ("mcpServers", "hooks")}
    assert inner["hooks"] == HOOK_FILES
    assert "$schema" not in top  # which would turn the hooks off in Codex
    assert top["version"] == guard.__version__ == listed.get("version", top["version"])
    assert top["name"] == listed["name"] == market["name"] == "collision-guard"
    assert (listed["description"], listed["source"]) == (top["description"], "./")
    package = (PROJECT / "pyproject.toml").read_text(encoding="utf-8")
    assert all(f'\n{field} = "{top[field]}"\n' in package for field in ("name", "description", "license"))
    assert f"\n## {guard.__version__}" in (PROJECT / "CHANGELOG.md").read_text(encoding="utf-8")


def test_the_hooks_file_has_no_key_that_would_void_it_in_codex():
    assert all(set(manifest(name)) <= {"hooks", "description"} for name in HOOK_FILES)
    assert not any("args" in hook for event in plugin_hooks() for hook in handlers(event, "command"))


def test_the_newer_events_have_a_file_of_their_own():
    usual, newer = (set(manifest(name)["hooks"]) for name in HOOK_FILES)
    assert newer == NEWER and usual.isdisjoint(NEWER)


def test_the_plugins_events_and_matchers_are_those_of_the_host_table(w):
    by_hand = json.loads(w.guard("install", "--print").stdout)["hooks"]
    hooks, writers = plugin_hooks(), matched([{"matcher": f"^({CLAUDE.tools})$"}])
    assert set(hooks) == set(CLAUDE.events)
    assert hooks["PreToolUse"][0]["matcher"] == by_hand["PreToolUse"][0]["matcher"]
    for event in "PostToolUse", "PostToolUseFailure":
        assert matched(hooks[event]) == matched(by_hand[event])
    known = (*guard.TOOLS, "Agent", "TaskStop", "ExitWorktree")
    assert all(tool in known or tool.startswith(("mcp__", "MCP:")) for tool in writers)


def test_the_readmes_block_has_every_event_and_checks_each_of_claude_codes_writing_tools():
    hooks = json.loads(readme_settings())["hooks"]
    assert set(hooks) | NEWER == set(CLAUDE.events)
    assert matched(hooks["PreToolUse"]) >= {"Edit", "Write", "NotebookEdit", "Bash", "PowerShell", "Monitor"}
    assert "mcp__fs__write_file" in matched(hooks["PreToolUse"]) and "Read" in matched(hooks["PostToolUse"])


@pytest.mark.parametrize("event", CLAUDE.events)
def test_each_event_that_can_goes_to_the_declared_server_with_its_fields(event):
    if event in ("SessionStart", "SessionEnd"):
        assert handlers(event, "command") and not handlers(event, "mcp_tool")
        return
    (server,) = manifest(".claude-plugin/plugin.json")["mcpServers"]
    (hook,) = handlers(event, "mcp_tool")
    fields = ["hook_event_name", "session_id", "agent_id", "cwd"]
    fields += ["tool_name", "tool_use_id", "tool_input"] if re.search("ToolUse|Shell", event) else []
    fields += ["prompt"] if event == "UserPromptSubmit" else []
    assert (hook["server"], hook["tool"]) == (f"plugin:collision-guard:{server}", "hook")
    assert hook["input"].items() >= {name: f"${{{name}}}" for name in fields}.items()
    assert hook["timeout"] > guard.MAX_WAIT
    assert GUARD_TOOL == f"mcp__plugin_collision-guard_{server}__"


@pytest.mark.skipif(not (PROJECT / ".git").exists(), reason="needs the project's git checkout")
def test_the_launchers_survive_a_checkout_on_any_system():
    def git(*words):
        return subprocess.check_output(["git", *words], cwd=PROJECT, text=True)

    assert git("ls-files", "--stage", "bin/collision-guard").startswith("100755")
    assert "120000 " not in git("ls-files", "--stage")  # a symlink would void Codex's approval of the plugin
    for script in "bin/collision-guard", "hooks/run.sh":
        assert git("check-attr", "eol", script).split()[-1] == "lf"  # sh cannot run a script with CRLF


class Plugin:
    """A copy of the plugin, with only the Pythons that a test gives it. This process stands for Claude Code."""

    def __init__(self, w):
        self.world, self.data = w, w.folder / "plugin data"
        self.root = copy_product(PLUGIN, w.folder / "the plugin")
        self.data.mkdir()
        self.env = {**w.env, "CLAUDE_PLUGIN_ROOT": str(self.root), "CLAUDE_PLUGIN_DATA": str(self.data)}
        self.pythons("python3")

    def pythons(self, *working):
        """The others act as the Windows Store's placeholder does, and lie where it does."""
        store = self.world.folder / "WindowsApps"
        store.mkdir(exist_ok=True)
        self.env["PATH"] = f"{store}{os.pathsep}{self.world.env['PATH']}"
        for name in "python3", "python", "py":
            body = f'exec {shlex.quote(sys.executable)} "$@"' if name in working else "echo Not found >&2; exit 49"
            self.world.script(name, body)
            (self.world.tools / name).replace(store / name)

    def hook(self, event, shell=("/bin/sh", "-c"), **fields):
        (hook,) = handlers(event, "command")
        done = subprocess.run(
            [*shell, hook["command"]],
            cwd=self.world.root,
            input=json.dumps({"hook_event_name": event, "session_id": "mine", "cwd": str(self.world.root), **fields}),
            env={**self.env, "CLAUDE_PID": str(os.getpid())},
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def write_to_pay(self, **more):
        return self.hook("PreToolUse", **more, tool_name="Write", tool_input={"file_path": PAY}, tool_use_id="1")

    def command(self, *words):
        program = self.root / "bin/collision-guard"
        return subprocess.run([program, *words], cwd=self.world.root, env=self.env, capture_output=True, text=True)

    def server(self, *wrapper):
        (declared,) = manifest(".claude-plugin/plugin.json")["mcpServers"].values()
        words = [word.replace("${CLAUDE_PLUGIN_ROOT}", str(self.root)) for word in declared["args"]]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [*wrapper, sys.executable, *words]
        return subprocess.Popen(command, cwd=self.world.root, env=self.env, text=True, **pipes)


def ask(server, method, **params):
    print(json.dumps({"jsonrpc": "2.0", "id": 7, "method": method, "params": params}), file=server.stdin, flush=True)
    reply = json.loads(server.stdout.readline())
    assert (reply["jsonrpc"], reply["id"]) == ("2.0", 7)
    return reply


@pytest.fixture
def plugin(w):
    return Plugin(w)


@posix_only
@pytest.mark.parametrize("name", ["python3", "python", "py"])
def test_the_launchers_take_the_first_python_that_works(w, plugin, name):
    plugin.pythons(name)
    w.session().edit(PAY)
    assert PAY in Reply(plugin.hook("SessionStart")).notes
    assert "collision-guard message" in Reply(plugin.write_to_pay()).denial
    assert plugin.command("--version").stdout == f"collision-guard {guard.__version__}\n"


@posix_only
def test_with_no_python_only_the_start_of_a_session_says_so(w, plugin):
    plugin.pythons()
    w.session().edit(PAY)
    assert "COLLISION_GUARD_PYTHON" in json.loads(plugin.hook("SessionStart"))["systemMessage"]
    assert plugin.write_to_pay() == plugin.hook("SubagentStop") == plugin.hook("SessionEnd") == ""
    done = plugin.command("status")
    assert done.returncode == 1 and "COLLISION_GUARD_PYTHON" in done.stderr


@posix_only
@pytest.mark.parametrize("name", ["collision_guard.py", "hooks/start.py", "hooks/run.sh"])
def test_the_hooks_fail_open_with_a_file_of_the_plugin_gone(w, plugin, name):
    w.session().edit(PAY)
    (plugin.root / name).unlink()
    (hook,) = handlers("PreToolUse", "command")
    done = subprocess.run(["/bin/sh", "-c", hook["command"]], input=b"{}", env=plugin.env, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b"")


@posix_only
def test_the_standby_hook_starts_python_only_while_no_server_is_up(w, plugin):
    w.session().edit(PAY)
    with plugin.server() as server:
        ask(server, "ping")
        assert plugin.write_to_pay() == ""
        server.kill()  # which leaves its marker behind
    assert Reply(plugin.write_to_pay()).denial


@posix_only
def test_nothing_is_written_into_the_plugins_folder(plugin):
    before = set(plugin.root.rglob("*"))
    plugin.hook("SessionStart"), plugin.write_to_pay()
    with plugin.server() as server:
        ask(server, "ping")
    del plugin.env["CLAUDE_PLUGIN_DATA"]  # as in the Bash tool
    assert plugin.command("status").returncode == plugin.command("selftest").returncode == 0
    assert set(plugin.root.rglob("*")) == before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_server_that_had_to_compile_the_guard_does_not_keep_that_memory(plugin):
    with plugin.server() as server:
        ask(server, "ping")
        with open(f"/proc/{server.pid}/status") as status:
            assert int(re.search(r"VmRSS:\s*(\d+) kB", status.read())[1]) < 25 * 1024


def test_the_server_speaks_mcp_and_ends_with_its_input(plugin):
    with plugin.server() as server:
        assert ask(server, "server/discover")["error"]["code"] == -32601
        hello = ask(server, "initialize", protocolVersion="2025-06-18")["result"]
        assert (hello["protocolVersion"], hello["serverInfo"]["version"]) == ("2025-06-18", guard.__version__)
        print(json.dumps({"jsonrpc": "2.0", "method": "notifications/initialized"}), file=server.stdin)
        tools = {tool["name"]: tool["inputSchema"] for tool in ask(server, "tools/list")["result"]["tools"]}
        assert set(tools) == {"status", "claim", "release", "message"}
        assert tools["message"]["required"] == ["to", "text"]
        assert tools["claim"]["properties"]["keys"]["type"] == "array"
        assert ask(server, "tools/call", name="install", arguments={})["error"]["code"] == -32602
        assert ask(server, "tools/call", name="claim", arguments=[])["error"]["code"] == -32602
    assert server.returncode == 0
    assert not [path for path in plugin.data.iterdir() if path.name.isdecimal()]


@pytest.mark.parametrize("asked", ["2024-11-05", "2025-03-26", "2025-11-25", "2099-01-01", "", None, 5, ["2025-06-18"]])
def test_the_server_agrees_to_a_version_that_it_knows_and_else_offers_its_newest(w, asked):
    offered = w.session(start=False).rpc("initialize", {"protocolVersion": asked})["result"]["protocolVersion"]
    assert offered == (asked if asked in ("2024-11-05", "2025-03-26") else "2025-11-25")


def test_only_status_is_marked_read_only(w):
    tools = w.session(start=False).rpc("tools/list", {})["result"]["tools"]
    assert [tool["name"] for tool in tools if tool["annotations"]["readOnlyHint"]] == ["status"]


def test_a_request_that_is_wrong_gets_the_error_that_json_rpc_names(rough):
    requests = {
        '{"jsonrpc": "2.0", "method"': (None, -32700),
        "[]": (None, -32600),
        '{"jsonrpc": "2.0", "id": 1}': (1, -32600),
        '{"jsonrpc": "2.0", "id": 2, "method": 5}': (2, -32600),
        '{"jsonrpc": "2.0", "id": "three", "method": "resources/list"}': ("three", -32601),
        '{"jsonrpc": "2.0", "id": 0, "method": "tools/call", "params": {}}': (0, -32602),
        '{"jsonrpc": "2.0", "id": 5, "method": "tools/call", "params": {"name": "commit"}}': (5, -32602),
        '{"jsonrpc": "2.0", "id": 6, "method": "tools/call", "params": "status"}': (6, -32602),
        '{"jsonrpc": "2.0", "method": "notifications/cancelled"}': None,
        '{"jsonrpc": "2.0", "id": 7, "result": {}}': None,
    }
    replies = map(json.loads, rough.guard("serve", stdin="\n".join(requests) + "\n").stdout.splitlines())
    assert [(reply["id"], reply["error"]["code"]) for reply in replies] == list(filter(None, requests.values()))


def test_a_tool_that_refuses_says_why_in_its_result(w):
    holder, other = w.sessions(2)
    holder.edit(PAY)
    for arguments, cause in ({"keys": [PAY]}, holder.id), ({"keys": [5]}, "keys"), ({"keys": "a", "for": "x"}, "--for"):
        result = other.rpc("tools/call", {"name": "claim", "arguments": arguments})["result"]
        assert result["isError"] and cause in result["content"][0]["text"]


@posix_only
@pytest.mark.parametrize("size", [0, 10, 16, 5000])
def test_bytecode_that_was_cut_short_is_replaced_unaided(w, plugin, size):
    w.session().edit(PAY)
    plugin.hook("SessionStart")
    (bytecode,) = plugin.data.rglob("collision_guard.*.pyc")
    whole = bytecode.stat().st_size
    os.truncate(bytecode, size)
    assert Reply(plugin.write_to_pay()).denial
    plugin.hook("SessionEnd")
    assert bytecode.stat().st_size == whole
    os.truncate(bytecode, size)
    with plugin.server() as server:
        assert ask(server, "ping")["result"] == {}


@posix_only
def test_the_standby_hook_stays_out_behind_a_python_wrapper_that_does_not_exec(w, plugin):
    w.session().edit(PAY)
    plugin.hook("SessionStart")
    with plugin.server(sys.executable, "-c", "import subprocess, sys; subprocess.call(sys.argv[1:])") as server:
        prompt = {"hook_event_name": "UserPromptSubmit", "session_id": "mine", "cwd": str(w.root)}
        ask(server, "tools/call", name="hook", arguments=prompt)
        ask(server, "ping")
        assert plugin.write_to_pay() == ""


@posix_only
@pytest.mark.parametrize("name", ["sh", "dash", "bash", "zsh", "pwsh"])
def test_the_hooks_work_and_fail_open_in_every_shell(w, plugin, name):
    """Without Git Bash, Windows runs them in PowerShell, where a line that cannot be parsed blocks the call."""
    program = PWSH if name == "pwsh" else shutil.which(name)
    if not program:
        pytest.skip(f"{name} is not installed")
    shell = [program, "-NoProfile", "-NonInteractive", "-Command"] if name == "pwsh" else [program, "-c"]
    plugin.env.update(POWERSHELL_TELEMETRY_OPTOUT="1", POWERSHELL_UPDATECHECK="Off")
    plugin.pythons("py")
    w.session().edit(PAY)
    assert PAY in Reply(plugin.hook("SessionStart", shell)).notes
    assert PAY in Reply(plugin.write_to_pay(shell=shell)).denial
    assert plugin.hook("SessionEnd", shell) == ""
    plugin.pythons()
    assert plugin.write_to_pay(shell=shell) == ""
    assert "Collision Guard is off" in json.loads(plugin.hook("SessionStart", shell) or "{}").get("systemMessage", "")
    assert w.sh("git status --porcelain").stdout == f" M {PAY}\n"


def test_every_event_that_stands_by_has_the_same_command_line():
    events = set(plugin_hooks()) - {"SessionStart", "SessionEnd"}
    assert len({hook["command"] for event in events for hook in handlers(event, "command")}) == 1
