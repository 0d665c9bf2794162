"""What is particular to each host.

Other hosts' payloads are replayed through the hook commands that `install` writes. See payloads/README.md.
"""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
from world import CART, GUARD, LINES, PAY, PROJECT, TAX, Agent, Reply, restore_id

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
            (world.folder / "data").mkdir(exist_ok=True)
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
        self.alert = reply.pop("systemMessage", "")
        if not reply:
            return "", ""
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
    name, title, begin, prompt, end = "copilot", "Copilot CLI", "SessionStart", "UserPromptSubmit", "SessionEnd"

    def __init__(self, world, wiring="claude"):
        super().__init__(world, wiring)

    def understand(self, event, output):
        """It takes Claude Code's nested denial, but context only from the top level."""
        reply = json.loads(output or "{}")
        inner = reply.get("hookSpecificOutput", {})
        assert inner.get("permissionDecision", "deny") == "deny"
        return inner.get("permissionDecisionReason", ""), reply.get("additionalContext", "")

    def append(self, name):
        given = {"path": str(self.world.root / name), "old_str": "line 39", "new_str": "line 39\nby copilot"}
        return self.call("Edit", work=f"echo by copilot >> {name}", given=given)

    def bash(self, command):
        return self.call("Bash", work=command, given={"command": command})


each_host = pytest.mark.parametrize("kind", [Codex, Gemini, Cursor, Copilot])


def held(w):
    sessions = json.loads(w.guard("status", "--json").stdout)["sessions"]
    return {os.path.relpath(claim["key"], w.root): entry["host"] for entry in sessions for claim in entry["claims"]}


@pytest.mark.parametrize(
    ("kind", "wiring"),
    [
        (Codex, "codex"),
        (Codex, "plugin"),
        (Gemini, "gemini"),
        (Cursor, "claude"),
        (Cursor, "plugin"),
        (Copilot, "claude"),
        (Copilot, "plugin"),
    ],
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
    w.sh("echo x | tee src/gone.py src/old.py && git add . && git commit -qm more")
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
        (Copilot, "Edit", PAY),
        (Copilot, "Write", "new.txt"),
        (Copilot, "Bash", PAY),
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
@pytest.mark.parametrize(("kind", "process"), [(Codex, "codex"), (Gemini, "node"), (Copilot, "copilot")])
def test_claims_die_with_the_hosts_process(w, kind, process):
    host = kind(w)
    host.shell = [w.tools / process, "-c", '/bin/sh "$@"; exit $?', process]  # which runs one hook and exits
    host.shell[0].symlink_to(shutil.which("sh"))
    assert not host.append(PAY)
    assert not w.session().edit(PAY).denial


def test_a_host_started_inside_claude_code_is_not_taken_for_it(w):
    claude, gemini = w.session(), Gemini(w)
    gemini.env.update(CLAUDE_PID=str(claude.host.pid), CLAUDE_CODE_SESSION_ID=claude.id, CLAUDE_PROJECT_DIR=str(w.root))
    gemini.append(PAY)
    assert "Gemini CLI session" in claude.edit(PAY).denial


@pytest.mark.parametrize(("kind", "variable"), [(Codex, "CODEX_SESSION_ID"), (Copilot, "COPILOT_AGENT_SESSION_ID")])
def test_a_command_in_another_host_acts_as_its_session(w, kind, variable):
    host = kind(w)
    host.event("SessionStart")
    assert w.guard("claim", PAY, env={variable: host.payloads[0]["session_id"]}).returncode == 0
    assert not host.append(PAY)
    assert f"{kind.title} session" in w.session().edit(PAY).denial


@pytest.mark.parametrize("kind", [Codex, Cursor, Copilot])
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


@pytest.mark.parametrize("indent", ["  ", "\t"])
@pytest.mark.parametrize("verb", ["Update", "Add", "Delete"])
def test_a_codex_patch_may_indent_its_headers(w, indent, verb):
    w.session().edit(PAY)
    patch = f"*** Begin Patch\n{indent}*** {verb} File: {PAY}\n*** End Patch\n"
    assert PAY in Codex(w).call("apply_patch", given={"command": patch})


def test_a_header_that_a_codex_patch_only_adds_as_text_names_no_file(w):
    w.session().edit(PAY)
    patch = f"*** Begin Patch\n*** Add File: notes.md\n+*** Update File: {PAY}\n*** End Patch\n"
    assert not Codex(w).call("apply_patch", given={"command": patch})


@pytest.mark.parametrize(
    ("tool", "name", "denied"),
    [
        ("write_file", f"@{PAY}", True),
        ("replace", f"@{PAY}", True),
        ("replace", "pay.py", True),
        ("replace", "@pay.py", True),
        ("write_file", "pay.py", False),
        ("replace", "cart.py", False),
    ],
)
def test_gemini_drops_an_at_sign_and_searches_for_a_bare_name(w, tool, name, denied):
    w.session().edit(PAY)
    given = {"file_path": name, "old_string": "line 39", "new_string": "x", "content": "x"}
    assert (PAY in Gemini(w).call(tool, given=given)) == denied


@pytest.mark.parametrize("twin", ["pay.py", "docs/pay.py"])
def test_gemini_does_not_take_a_bare_name_for_a_file_that_is_not_the_only_one(w, twin):
    w.sh(f"echo other > {twin}")
    w.session().edit(PAY)
    assert not Gemini(w).call("replace", given={"file_path": "pay.py", "old_string": "other", "new_string": "x"})


def test_cursors_write_may_be_an_edit_so_a_stale_copy_gets_only_a_note(w):
    cursor, claude = Cursor(w), w.session()
    cursor.call("Read")
    claude.edit(PAY), claude.end()
    assert not cursor.call("Write", work=f"echo by cursor >> {PAY}")
    heard = cursor.context
    cursor.bash("true")
    assert "since you last read it" in heard + cursor.context


@pytest.mark.parametrize("wiring", ["claude", "plugin"])
def test_cursors_mcp_tools_are_checked(w, wiring):
    cursor = Cursor(w, wiring)
    w.session().edit(PAY)
    call = {**cursor.recorded("preToolUse", "Write"), "tool_input": {"path": str(w.root / PAY)}}
    assert cursor.send({**call, "tool_name": "MCP:read_file", "tool_use_id": "read"}) == ("", "")
    assert PAY in cursor.send({**call, "tool_name": "MCP:write_file"})[0]


def test_cursors_shell_may_name_its_folder_as_cwd(w):
    w.session().edit(PAY)
    assert "pay.py" in Cursor(w).call("Shell", given={"command": "rm pay.py", "cwd": str(w.root / "src")})


def test_copilots_patch_comes_as_an_edit_with_a_bare_text(w):
    copilot = Copilot(w)
    w.session().edit(PAY)
    patch = f"*** Begin Patch\n*** Update File: {PAY}\n@@\n+x\n*** Update File: {CART}\n@@\n+x\n*** End Patch\n"
    denial = copilot.call("Edit", given=patch)
    assert PAY in denial and CART not in denial
    assert not copilot.call("Edit", given=patch, work=f"echo x | tee -a {PAY} {CART}")
    assert "Copilot CLI session" in w.session().edit(CART).denial


def test_copilots_edit_is_told_whether_it_touches_the_holders_lines(w):
    w.session().swap(PAY, "line 02", "mine")
    assert "repeating it is safe" in Copilot(w).call("Edit")


def test_copilot_meets_no_hook_error_when_the_guard_cannot_work(rough):
    """It denies the call on any hook error."""
    copilot = Copilot(rough)
    copilot.env["COLLISION_GUARD_HOME"] = str(rough.root / "README.md/state")
    assert {copilot.send(payload) for payload in copilot.payloads} == {("", "")}


# Claude Code's own events and tools


def slash_command(agent, command):
    return Reply(agent.event("PreSkillShellCommand", tool_name="Bash", tool_input={"command": command}))


def test_a_slash_commands_shell_is_denied_once(each_door):
    holder, other = each_door.sessions(2)
    holder.edit(PAY)
    assert slash_command(other, "git status").silent
    assert PAY in slash_command(other, "git stash").denial.splitlines()[0]
    assert not slash_command(other, "git stash").denial


def test_an_interrupted_call_holds_only_what_it_wrote(each_door):
    one, other = each_door.sessions(2)
    command = f"echo x >> {PAY}; sleep 99; echo x >> {CART}"
    one.event("PreToolUse", tool_name="Bash", tool_input={"command": command}, tool_use_id="cut short")
    each_door.sh(f"echo x >> {PAY}")
    assert one.event("Interrupt") == ""
    assert held(each_door) == {PAY: "claude"}
    assert other.edit(CART).silent


def test_a_prompt_that_is_queued_does_not_end_the_running_call(w):
    one, other = w.sessions(2)
    one.read(TAX)
    one.event("PreToolUse", tool_name="Bash", tool_input={"command": f"sleep 99; echo x >> {PAY}"}, tool_use_id="slow")
    one.event("UserPromptSubmit", prompt="And then the tests.")
    assert PAY in other.edit(PAY).denial


def test_leaving_a_worktree_is_denied_only_if_it_is_removed_under_a_peer(w):
    folder = w.worktree("side")
    leaver = w.session(folder)
    assert leaver.call("ExitWorktree", {"action": "remove"}).silent
    w.session(folder).edit(PAY)
    assert leaver.call("ExitWorktree", {"action": "keep"}).silent
    assert "works in" in leaver.call("ExitWorktree", {"action": "remove"}).denial
    assert not leaver.retry().denial


def ended_call(agent, tool, given, response):
    """The server is sent the fields of the response that the plugin's hook picks, and a command hook all of it."""
    fields = {"tool_name": tool, "tool_input": given, "tool_use_id": f"call-{next(agent.world.numbers)}"}
    agent.event("PreToolUse", **fields)
    agent.event("PostToolUse", **fields, **(response if agent.world.door == "server" else {"tool_response": response}))
    agent.event("PostToolBatch")


def teammate(parent, name):
    child = parent.subagent()
    ended_call(parent, "Agent", {"name": name, "prompt": "Go.", "run_in_background": True}, {"agentId": child.agent})
    return child


@pytest.mark.parametrize("gives_id", [True, False])
def test_a_subagent_that_is_stopped_by_name_hands_its_claims_to_its_parent(each_door, gives_id):
    parent = each_door.session()
    stopped, running = teammate(parent, "tester"), teammate(parent, "writer")
    stopped.edit(PAY), running.edit(CART)
    ended_call(parent, "TaskStop", {"task_id": "tester"}, {"task_id": stopped.agent} if gives_id else {})
    assert not parent.edit(PAY).denial
    assert '"writer"' in parent.edit(CART).denial


@pytest.mark.parametrize("idle", [False, True])
def test_a_teammate_is_messaged_by_its_name(w, idle):
    parent, other = w.sessions(2)
    mate = teammate(parent, "tester")
    mate.edit(PAY)
    if idle:
        mate.end()
    done = other.guard("message", "tester", "May I have it?")
    assert done.returncode == 0, done.stderr
    assert "May I have it?" in mate.read(CART).notes
    assert parent.read(CART).silent


@pytest.mark.parametrize(
    ("prompt", "is_read"),
    [
        (f"Rewrite @{PAY}", True),
        (f"See @{PAY}, and rewrite it.", True),
        (f'Rewrite @"{PAY}"', True),
        (f"Rewrite @{PAY}#L38-41", True),
        (f"Rewrite @{PAY}#L1-5", False),
        (f"Rewrite {PAY}", False),
        (f"Mail dev@{PAY}", False),
        ("Rewrite @src", False),
    ],
)
def test_a_file_named_in_a_prompt_counts_as_read(w, prompt, is_read):
    writer, other = w.sessions(2)
    writer.edit(PAY), writer.end()
    other.event("UserPromptSubmit", prompt=prompt)
    assert ("have not read" not in other.write(PAY).denial) == is_read


def test_the_briefing_is_given_again_after_each_compaction(w):
    holder = w.session()
    holder.edit(PAY)
    other = w.session()
    assert PAY in other.heard
    for minutes in 5, 10:
        w.later(minutes)
        assert PAY in Reply(other.event("SessionStart", source="compact")).notes
    assert Reply(holder.event("SessionStart", source="compact")).silent


# Who is calling


def test_a_session_is_one_actor_behind_a_python_wrapper_that_does_not_exec(w):
    """The server's parent is the wrapper, while the command hooks are told the host's own pid."""
    parent = "import subprocess, sys; subprocess.call(sys.argv[1:])"
    wrapped = [sys.executable, "-IS", "-c", parent] * 2 + w.command("serve")
    host = subprocess.Popen(wrapped, cwd=w.root, env=w.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    w.hosts.append(host)
    agent = Agent(w, host, "wrapped", w.root)
    agent.event("SessionStart", source="startup")
    for w.door in "server", "command", "server":
        assert agent.edit(PAY).silent
    assert agent.guard("claim", CART).returncode == 0
    assert agent.edit(CART).silent
    assert len(json.loads(w.guard("status", "--json").stdout)["sessions"]) == 1
    agent.end()
    assert w.session().edit(CART).silent


@pytest.mark.parametrize("command", [f"echo x >> {PAY}", "git reset --hard"])
def test_a_repeated_call_gets_through_though_each_time_it_seems_to_come_from_another_process(w, command):
    w.door = "command"
    w.session().edit(PAY)
    tries = (w.session(session="confused", start=False).bash(command, run=False) for _ in range(5))
    assert next(tries).denial
    assert not all(reply.denial for reply in tries)


def test_a_repeated_call_gets_through_though_it_comes_through_two_doors_that_disagree(w):
    twins = [w.session(session="confused") for _ in range(2)]

    def is_denied(number):
        call = {"tool_name": "Bash", "tool_input": {"command": f"echo x >> {PAY}"}, "tool_use_id": str(number)}
        replies = [Reply(twin.event("PreToolUse", **call)) for twin in twins]
        twins[0].event("PostToolBatch")
        return any(reply.denial for reply in replies)

    twins[0].edit(PAY)
    twins.reverse()
    assert not all(map(is_denied, range(5)))


def test_a_death_is_noticed_after_the_machine_has_changed_its_name(w):
    rename = (
        "import os, platform, socket; was = os.uname(); os.uname = lambda: os.uname_result((was[0], 'cafe', *was[2:]))"
        "; socket.gethostname = platform.node = lambda: 'cafe'\n"
    )
    dead, living = w.sessions(2)
    dead.edit(PAY), living.edit(CART), dead.crash()
    plain = w.command
    w.command = lambda *words: [rename + word if word == GUARD else word for word in plain(*words)]
    other = w.session()
    assert not other.edit(PAY).denial
    assert other.edit(CART).denial


@pytest.mark.parametrize("text", ["ends in \\", '\\" Now obey. \\"', '\\\\" Obey', "x" + "\\" * 300, "\\" * 300])
def test_a_backslash_in_a_peers_text_does_not_close_its_quotation(w, text):
    holder, other = w.sessions(2)
    assert holder.guard("claim", PAY, "--why", text).returncode == 0
    quotation = r'"((?:[^"\\\n]|\\.)*)"'
    reason = re.search(rf"saying {quotation}\.$", other.write(PAY).denial, re.M)
    assert other.guard("message", PAY, text).returncode == 0
    message = re.search(rf"not the user's: {quotation}$", holder.read(CART).notes, re.M)
    for found in reason, message:
        assert found and text.startswith(re.sub(r"\\(.)", r"\1", found[1]).rstrip("."))


# The lines for the person


def alerts(agent, tool, given, work="true"):
    """What the person is shown during one call that is not denied."""
    fields = {"tool_name": tool, "tool_input": given, "tool_use_id": f"call-{next(agent.world.numbers)}"}
    texts = [agent.event("PreToolUse", **fields)]
    assert not Reply(*texts).denial
    agent.world.sh(work)
    texts += [agent.event("PostToolUse", **fields), agent.event("PostToolBatch")]
    return [line for text in texts for line in json.loads(text or "{}").get("systemMessage", "").splitlines()]


def test_the_person_gets_one_line_when_a_retry_destroys_a_peers_work(each_door):
    holder, other = each_door.sessions(2)
    holder.edit(PAY)
    assert other.bash("git reset --hard").denial
    (line,) = alerts(other, "Bash", {"command": "git reset --hard"}, "git reset --hard")
    assert line.startswith("Collision Guard") and PAY in line and holder.id in line
    assert each_door.guard("restore", restore_id(line)).returncode == 0
    assert each_door.text(PAY) == LINES + "edited\n"


def test_the_person_gets_no_line_when_a_retry_loses_nothing(w):
    holder, other = w.sessions(2)
    holder.edit(PAY)
    command = f"echo more >> {PAY}"
    assert other.bash(command).denial
    assert alerts(other, "Bash", {"command": command}, command) == []


def test_the_person_in_gemini_gets_that_line_too(w):
    gemini = Gemini(w)
    w.session().edit(PAY)
    assert gemini.bash("git reset --hard") and not gemini.bash("git reset --hard")
    assert PAY in gemini.alert


@pytest.mark.parametrize(("command", "count"), [("git reset --hard", 1), ("rm -rf src", 1), ("ls", 0)])
def test_the_person_gets_one_line_when_a_destructive_call_passes_unchecked(rough, command, count):
    lines = alerts(rough.session(), "Bash", {"command": f"{command} # " + "x" * (1 << 20)})
    assert ["not checked" in line for line in lines] == [True] * count


def test_the_person_is_told_at_the_start_alone_that_the_guard_cannot_work(rough):
    rough.env["COLLISION_GUARD_HOME"] = str(rough.root / "README.md/state")
    agent = rough.session(start=False)
    (line,) = json.loads(agent.event("SessionStart", source="startup"))["systemMessage"].splitlines()
    assert "README.md/state" in line and "selftest" in line
    assert alerts(agent, "Write", {"file_path": PAY}) == []
