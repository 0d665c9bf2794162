"""Other hosts' payloads, replayed through the hook commands that `install` writes. See payloads/README.md."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from world import CART, LINES, PAY, PROJECT, TAX, restore_id

pytestmark = pytest.mark.skipif(os.name == "nt", reason="the payloads and the shell that runs the hooks are POSIX")

SETTINGS = {"claude": ".claude/settings.json", "codex": ".codex/hooks.json", "gemini": ".gemini/settings.json"}
CLAUDE_NAMES = {"beforeSubmitPrompt": "UserPromptSubmit"}


class Host:
    """Runs the hooks whose event and matcher fit a payload, as a host does, and checks the shape of each reply."""

    before, after = "PreToolUse", "PostToolUse"

    def __init__(self, world, wiring=None, recording=None):
        self.world, self.shell = world, ["/bin/sh"]
        self.env = {**world.env, "COLLISION_GUARD_PYTHON": sys.executable}
        text = (PROJECT / f"tests/payloads/{recording or self.name}.jsonl").read_text(encoding="utf-8")
        self.payloads = [json.loads(line) for line in text.replace("/home/dev", str(world.folder)).splitlines()]
        if wiring == "plugin":
            settings = PROJECT / "hooks/hooks.json"
            self.env.update(CLAUDE_PLUGIN_ROOT=str(PROJECT), CLAUDE_PLUGIN_DATA=str(world.folder / "data"))
        else:
            assert world.guard("install", "--host", wiring or self.name).returncode == 0
            settings = world.home / SETTINGS[wiring or self.name]
        self.hooks = json.loads(settings.read_text(encoding="utf-8"))["hooks"]

    def recorded(self, event, tool=None, holding=""):
        return next(
            payload
            for payload in self.payloads
            if (payload["hook_event_name"], payload.get("tool_name")) == (event, tool)
            and holding in json.dumps(payload)
        )

    def send(self, payload, prefix=b""):
        """The denial and the context that would reach the model."""
        event = payload.get("hook_event_name", "PreToolUse")
        groups = self.hooks.get(CLAUDE_NAMES.get(event, event[0].upper() + event[1:]), [])
        groups = [group for group in groups if re.search(group.get("matcher", ""), payload.get("tool_name", "Bash"))]
        denial = context = ""
        for hook in (hook for group in groups for hook in group["hooks"] if hook["type"] == "command"):
            done = subprocess.run(
                [*self.shell, "-c", hook["command"] + "\nexit $?"],
                input=prefix + json.dumps(payload, ensure_ascii=False).encode(),
                cwd=self.world.root,
                env=self.env,
                capture_output=True,
            )
            assert (done.returncode, done.stderr) == (0, b"")
            said = self.understand(event, done.stdout)
            denial, context = denial + said[0], context + said[1]
        return denial, context

    def call(self, tool, holding="", work="true", given=None, **fields):
        """A recorded call under a new id. Unless it is denied, `work` is done for it and its end is sent."""
        fields.update({"tool_input": given} if given else {})
        if "tool_use_id" in self.recorded(self.before, tool, holding):
            fields["tool_use_id"] = f"call-{next(self.world.numbers)}"
        self.denial, context = self.send({**self.recorded(self.before, tool, holding), **fields})
        if not self.denial:
            self.world.sh(work)
            context += self.send({**self.recorded(self.after, tool, holding), **fields})[1]
        self.context = context
        return self.denial

    def event(self, name):
        return self.send(self.recorded(name))[1]


class Codex(Host):
    name, title, begin, prompt, end = "codex", "Codex", "SessionStart", "UserPromptSubmit", "SessionEnd"

    def understand(self, event, output):
        """One unknown key would let the write through, and a denial's reason alone may never be shown."""
        if not output:
            return "", ""
        reply = json.loads(output)
        assert list(reply) == ["hookSpecificOutput"] and event not in ("Stop", "SubagentStop", "SessionEnd")
        inner = reply["hookSpecificOutput"]
        assert inner.pop("hookEventName") == event
        context = inner.pop("additionalContext")
        assert inner in ({}, {"permissionDecision": "deny", "permissionDecisionReason": context})
        return (context, "") if inner else ("", context)

    def append(self, name):
        patch = f"*** Begin Patch\n*** Update File: {name}\n@@\n line 39\n+by codex\n*** End Patch\n"
        return self.call("apply_patch", work=f"echo by codex >> {name}", given={"command": patch})

    def bash(self, command):
        return self.call("Bash", work=command, given={"command": command}, cwd=str(self.world.root))


class Gemini(Host):
    name, title, begin, prompt, end = "gemini", "Gemini CLI", "SessionStart", "BeforeAgent", "SessionEnd"
    before, after = "BeforeTool", "AfterTool"

    def understand(self, event, output):
        """It ignores Claude Code's nested denial, and drops context from BeforeTool."""
        if not output:
            return "", ""
        reply = json.loads(output)
        if event == "BeforeTool":
            assert set(reply) == {"decision", "reason"} and reply["decision"] == "block"
            return reply["reason"], ""
        assert list(reply) == ["hookSpecificOutput"] and reply["hookSpecificOutput"]["hookEventName"] == event
        return "", reply["hookSpecificOutput"]["additionalContext"]

    def append(self, name):
        given = {"file_path": name, "old_string": "line 39", "new_string": "line 39\nby gemini"}
        return self.call("replace", work=f"echo by gemini >> {name}", given=given)

    def bash(self, command):
        return self.call("run_shell_command", work=command, given={"command": command})


class Cursor(Host):
    name, title, begin, prompt, end = "cursor", "Cursor", "sessionStart", "beforeSubmitPrompt", "sessionEnd"
    before, after = "preToolUse", "postToolUse"

    def __init__(self, world, wiring="claude"):
        super().__init__(world, wiring)

    def understand(self, event, output):
        """It blocks on a reply that is not JSON, even an empty one."""
        reply = json.loads(output)
        inner = reply.get("hookSpecificOutput", {})
        assert inner.get("permissionDecision", "deny") == "deny"
        return inner.get("permissionDecisionReason", ""), reply.get("additional_context", "")

    def append(self, name):
        return self.bash(f"echo by cursor >> {name}")

    def bash(self, command):
        return self.call("Shell", work=command, given={"command": command})


class Copilot(Host):
    name = "copilot"

    def understand(self, event, output):
        assert output == b""
        return "", ""


each_host = pytest.mark.parametrize("kind", [Codex, Gemini, Cursor])


def held(w):
    sessions = json.loads(w.guard("status", "--json").stdout)["sessions"]
    return {os.path.relpath(claim["key"], w.root): entry["host"] for entry in sessions for claim in entry["claims"]}


@pytest.mark.parametrize(
    ("kind", "wiring"),
    [(Codex, "codex"), (Codex, "plugin"), (Gemini, "gemini"), (Cursor, "claude"), (Cursor, "plugin")],
)
def test_a_whole_session_alone_hears_nothing(w, kind, wiring):
    host = kind(w, wiring)
    assert {host.send(payload) for payload in host.payloads} == {("", "")}
    (session,) = json.loads(w.guard("status", "--json").stdout)["sessions"]
    assert (session["host"], session["state"], session["claims"]) == (kind.name, "ended", [])


@each_host
def test_claims_hold_in_both_directions(w, kind):
    host, claude = kind(w), w.session()
    claude.edit(PAY)
    denial = host.append(PAY)
    assert PAY in denial and "Claude Code session" in denial and "repeat the call" in denial
    assert not host.append(PAY)
    assert not host.append(CART)
    assert f"{kind.title} session" in claude.edit(CART).denial
    assert not host.append(TAX)
    host.event(host.end)
    assert not claude.edit(TAX).denial


def test_claims_hold_between_codex_and_gemini(w):
    codex, gemini = Codex(w), Gemini(w)
    assert not codex.append(PAY) and not gemini.append(CART)
    assert "Codex session" in gemini.append(PAY)
    assert "Gemini CLI session" in codex.bash("git stash")


@each_host
def test_notes_reach_the_model_once(w, kind):
    host, claude = kind(w), w.session()
    claude.edit(CART)
    assert CART in host.event(host.begin)

    host.append(PAY)
    assert claude.write(PAY).denial and not claude.retry().denial
    host.bash("true")
    assert "wrote over" in host.context
    assert w.guard("restore", restore_id(host.context), "--to", w.folder / "back").returncode == 0
    assert (w.folder / "back").read_text() == f"{LINES}by {kind.name}\n"
    host.bash("true")
    assert host.context == ""


@each_host
def test_a_message_waits_for_an_event_whose_context_is_shown(w, kind):
    host, claude = kind(w), w.session()
    host.append(PAY)
    assert claude.guard("message", PAY, "May I have it?").returncode == 0
    heard = host.event("Stop") if kind is Codex else ""
    heard += host.event(host.prompt)
    host.bash("true")
    assert (heard + host.context).count("May I have it?") == 1


@each_host
def test_a_stale_copy_is_denied_and_a_read_clears_it(w, kind):
    host, claude = kind(w), w.session()
    host.event(host.begin)
    claude.edit(PAY), claude.edit(CART), claude.end()
    assert "have not read" in host.bash("echo new > src/cart.py")
    host.bash("cat src/pay.py") if kind is Codex else host.call("read_file" if kind is Gemini else "Read")
    assert not host.bash("echo new > src/pay.py")


@pytest.mark.parametrize("name", ["pay", "new", "gone", "old", "moved"])
def test_a_codex_patch_is_checked_for_each_file_that_it_updates_adds_deletes_or_moves(w, name):
    w.sh("touch src/gone.py src/old.py")
    claude = w.session()
    claude.write(f"src/{name}.py"), claude.edit(CART)
    denial = Codex(w).call("apply_patch", "Move to")
    assert set(re.findall(r'"(src/\w+\.py)"', denial)) == {f"src/{name}.py"}


def test_a_codex_patch_claims_what_it_changed(w):
    w.sh("touch src/gone.py src/old.py")
    work = "cd src && echo 2 >> pay.py && touch new.py && rm gone.py && mv old.py moved.py"
    assert not Codex(w).call("apply_patch", "Move to", work)
    assert held(w) == {f"src/{name}.py": "codex" for name in ("pay", "new", "gone", "old", "moved")}


def test_a_codex_patch_that_fails_without_an_end_holds_nothing_after_the_turn(w):
    codex = Codex(w)
    assert codex.send(codex.recorded("PreToolUse", "apply_patch", "no such line")) == ("", "")
    codex.event("Stop")
    assert not w.session().edit(PAY).denial


def test_a_codex_patch_in_a_heredoc_is_denied_once_though_it_is_announced_twice(w):
    codex = Codex(w)
    w.session().write("src/heredoc.txt")
    outer, inner = (codex.recorded("PreToolUse", tool, "heredoc.txt") for tool in ("Bash", "apply_patch"))
    assert "heredoc.txt" in codex.send(outer)[0]
    assert codex.send({**outer, "tool_use_id": "retry"})[0] == ""
    assert codex.send({**inner, "parent_tool_use_id": "retry"})[0] == ""


def test_a_codex_patch_of_a_remote_target_is_not_a_local_write(w):
    w.session().edit(PAY)
    assert not Codex(w).call("apply_patch", "Move to", tool_target_is_remote=True)


def test_a_codex_subagent_is_an_actor_whose_claims_pass_to_its_parent(w):
    parent, child = Codex(w), Codex(w, recording="codex-subagent")
    assert not child.call("apply_patch", work="echo hello > child.txt")
    session = child.recorded("SubagentStop")["session_id"]
    command = "echo more >> child.txt"
    assert "subagent of" in parent.call("Bash", given={"command": command}, session_id=session, cwd=str(w.root))
    child.event("SubagentStop")
    denial = w.session().edit("child.txt").denial
    assert "Codex session" in denial and "subagent" not in denial


@pytest.mark.parametrize(
    ("kind", "tool", "name"),
    [
        (Codex, "Bash", "src/in_workdir.txt"),
        (Codex, "mcp__my_fs__write_file", PAY),
        (Gemini, "replace", PAY),
        (Gemini, "write_file", "src/new.txt"),
        (Gemini, "run_shell_command", "src/in_dir.txt"),
        (Gemini, "mcp_my-fs_write_file", PAY),
        (Cursor, "Write", PAY),
        (Cursor, "Shell", PAY),
        (Cursor, "Delete", PAY),
    ],
)
def test_each_writing_tool_is_denied_once_and_then_claims(w, kind, tool, name):
    host, claude = kind(w), w.session()
    claude.write(name)
    assert os.path.basename(name) in host.call(tool)
    assert not host.call(tool, work=f"echo theirs > {name}")
    claude.end()
    assert f"{kind.title} session" in w.session().edit(name).denial


@pytest.mark.parametrize(("tool", "holding"), [("replace", "missing.py"), ("run_shell_command", "exit 3")])
def test_a_failed_gemini_call_that_changed_nothing_claims_nothing(w, tool, holding):
    assert not Gemini(w).call(tool, holding)
    assert held(w) == {}


@pytest.mark.skipif(sys.platform != "linux", reason="a process takes the name of its symlink on Linux")
@pytest.mark.parametrize(("kind", "process"), [(Codex, "codex"), (Gemini, "node")])
def test_claims_die_with_the_hosts_process(w, kind, process):
    host = kind(w)
    host.shell = [w.tools / process]  # which runs one hook and exits
    host.shell[0].symlink_to(shutil.which("sh"))
    assert not host.append(PAY)
    assert not w.session().edit(PAY).denial


def test_a_host_started_inside_claude_code_is_not_taken_for_it(w):
    claude, gemini = w.session(), Gemini(w)
    gemini.env.update(CLAUDE_PID=str(claude.host.pid), CLAUDE_CODE_SESSION_ID=claude.id, CLAUDE_PROJECT_DIR=str(w.root))
    gemini.append(PAY)
    assert "Gemini CLI session" in claude.edit(PAY).denial


def test_a_command_in_codex_acts_as_its_session(w):
    codex = Codex(w)
    codex.event("SessionStart")
    assert w.guard("claim", PAY, env={"CODEX_SESSION_ID": codex.payloads[0]["session_id"]}).returncode == 0
    assert not codex.append(PAY)
    assert "Codex session" in w.session().edit(PAY).denial


@pytest.mark.parametrize("kind", [Codex, Cursor])
def test_a_host_that_loads_the_plugin_unasked_is_guarded_in_its_own_shape(w, kind):
    host = kind(w, "plugin")
    w.session().edit(PAY)
    assert PAY in host.append(PAY)
    assert not host.append(PAY)


def test_codex_gets_one_verdict_from_the_plugin_and_its_own_hooks_together(w):
    wirings = Codex(w), Codex(w, "plugin")
    w.session().edit(PAY)
    call = wirings[0].recorded("PreToolUse", "apply_patch", "no such line")
    assert all(host.send(call)[0] for host in wirings)
    assert not any(host.send({**call, "tool_use_id": "retry"})[0] for host in wirings)


def test_cursors_payload_may_have_a_byte_order_mark_and_no_cwd(w):
    cursor = Cursor(w)
    w.session().edit("docs/café.md")
    call = {**cursor.recorded("preToolUse", "Shell"), "cwd": "", "tool_input": {"command": "rm docs/café.md"}}
    assert "café.md" in cursor.send(call, prefix=b"\xef\xbb\xbf")[0]


def test_cursor_gets_json_even_on_a_fault_or_with_the_guard_off(rough):
    cursor = Cursor(rough)
    call = cursor.recorded("preToolUse", "Write")
    assert cursor.send({**call, "conversation_id": " "}) == ("", "")
    cursor.env["CURSOR_VERSION"] = call["cursor_version"]
    assert cursor.send(call, prefix=b"not JSON") == ("", "")
    assert len(rough.faults()) == 2
    cursor.env["COLLISION_GUARD_MODE"] = "off"
    assert cursor.send(call) == ("", "")


@pytest.mark.parametrize("wiring", ["claude", "plugin"])
def test_copilot_meets_no_error_and_no_reply(w, wiring):
    """It denies the call on any hook error."""
    copilot = Copilot(w, wiring)
    w.session().edit(PAY)
    assert {copilot.send(payload) for payload in copilot.payloads} == {("", "")}
    assert held(w) == {PAY: "claude"}
