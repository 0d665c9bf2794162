"""The guard in real Claude Code, in every way that it can be wired."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from claude_code import GUARD_TOOL, PLUGIN, ClaudeCode, copy_product, readme_settings
from world import CART, LINES, PAY, PROJECT, TAX, restore_id

posix_only = pytest.mark.skipif(os.name == "nt", reason="the stand-in for Python is a shell script")


@pytest.fixture
def claude(w):
    claude = ClaudeCode(w)
    yield claude
    claude.close()


@pytest.fixture
def clone(w):
    return copy_product(PLUGIN, w.folder / "the clone")


def as_plugin(claude, clone):
    """With the README's own commands, so that they are known to work."""
    commands = re.findall(r"(?m)(?:^|&& )claude (plugin [^&\n]*)", (PROJECT / "README.md").read_text(encoding="utf-8"))
    assert commands
    for command in commands:
        claude.run(*shlex.split(command, comments=True), cwd=clone)


def by_hand(claude, clone, python=sys.executable):
    subprocess.run([python, clone / "collision_guard.py", "install"], env=claude.env, check=True, capture_output=True)


def both_ways(claude, clone):
    as_plugin(claude, clone)
    by_hand(claude, clone)


def from_the_readme(claude, clone):
    (claude.settings.parent / "hooks").mkdir()
    shutil.copy(clone / "collision_guard.py", claude.settings.parent / "hooks")
    claude.settings.write_text(readme_settings(), encoding="utf-8")


def board(w):
    return json.loads(w.guard("status", "--json").stdout)["sessions"]


def holders(w, key):
    return [(entry["id"], entry["agent"]) for entry in board(w) if key in [claim["key"] for claim in entry["claims"]]]


def doors_used(w):
    return set(re.findall(r"Claude Code, (\w+) hooks:", w.guard("selftest").stdout))


@pytest.mark.parametrize("wire", [as_plugin, by_hand, both_ways, from_the_readme])
def test_two_sessions_collide(w, claude, clone, wire):
    wire(claude, clone)
    one, two = claude.sessions(2)
    assert one.edit(PAY, "line 01", "by one").silent
    assert two.edit(CART, "line 01", "by two").silent

    # Held: the denial covers its whole batch, and the retry goes through.
    assert two.read(PAY).silent
    shown = two.batch(two.an_edit(PAY, "line 02", "by two"), two.an_edit(PAY, "line 03", "by two"))
    assert len(shown.denials) == 2 and PAY in shown.denials[0] and "Claude Code session" in shown.denials[0]
    assert "by two" not in w.text(PAY)
    assert not two.retry().errors
    assert w.text(PAY).count("by two") == 2

    # Git: denied once, and what the retry takes away can be had back with the command in the note.
    (denial,) = one.bash("git checkout -- src/cart.py").denials
    assert CART in denial and "by two" in w.text(CART)
    assert not one.retry().errors
    assert w.text(CART) == LINES
    (offer,) = re.findall(r"To have it back: (.* restore \w+)", two.read(TAX).text)
    assert not two.bash(offer).errors
    assert "by two" in w.text(CART)

    # Stale: what an ended session wrote is nobody's claim, but it is not replaced unread.
    assert not one.bash("echo by one >> src/tax.py; exit 0").errors
    one.exit()
    (denial,) = two.bash("echo by two > src/tax.py").denials
    assert "have not read" in denial and "holds" not in denial
    assert not two.retry().errors
    assert w.text(TAX) == "by two\n"


def changed_by(w, commit):
    patch = w.sh(f"git show --format= {commit}").stdout
    return [line for line in patch.splitlines() if re.match(r"[-+](?![-+]{2} )", line)]


def test_two_sessions_share_a_file_and_each_commits_its_own_lines(w, claude, clone):
    as_plugin(claude, clone)
    one, two = claude.sessions(2)
    assert one.edit(PAY, "line 01", "by one").silent
    (denial,) = two.edit(PAY, "line 02", "by two").denials
    assert "does not touch" in denial
    assert not two.retry().errors
    assert not two.write("src/new.py", "new by two\n").errors
    both = LINES.replace("line 01", "by one").replace("line 02", "by two")

    (denial,) = two.bash("git add -A && git commit -m 'Work of two'").denials
    assert PAY in denial and "new.py" not in denial
    (offer,) = re.findall(r"collision-guard commit .*", denial)
    assert not two.bash(offer.replace("MESSAGE", "'Work of two'")).errors
    assert changed_by(w, "HEAD") == ["+new by two", "-line 02", "+by two"]
    assert w.text(PAY) == both

    shown = one.bash("collision-guard diff")
    assert shown.silent and "+by one" in shown.text and "+by two" not in shown.text
    assert one.bash("git commit -am 'Work of one'").silent  # all that is left is its own
    assert changed_by(w, "HEAD") == ["-line 01", "+by one"]
    assert w.sh("git log --format=%s").stdout.splitlines() == ["Work of one", "Work of two", "start"]
    assert (w.text(PAY), w.sh("git status --porcelain").stdout) == (both, "")
    assert [entry for entry in board(w) if entry["claims"] or entry["uncommitted"]] == []
    assert "To have it back" not in one.read(TAX).text + two.read(TAX).text


def can_sandbox():
    """A container may have bubblewrap and still forbid the namespaces that it needs."""
    probe = ["bwrap", "--ro-bind", "/", "/", "--unshare-pid", "--unshare-net", "--proc", "/proc", "true"]
    return all(map(shutil.which, ("bwrap", "socat"))) and subprocess.run(probe, capture_output=True).returncode == 0


def test_a_restore_works_in_the_bash_sandbox(w, claude, clone):
    if not can_sandbox():
        pytest.skip("needs bubblewrap and socat")
    claude.settings.write_text(json.dumps({"sandbox": {"enabled": True}}))
    as_plugin(claude, clone)
    one, two = claude.sessions(2)
    assert one.edit(PAY, "line 01", "by one").silent
    assert "Read-only" in one.bash(f"touch {shlex.quote(str(w.state))}/probe").errors[0]

    assert two.bash(f"git checkout -- {PAY}").denials
    assert not two.retry().errors
    assert not two.edit(PAY, "line 30", "by two").errors or not two.retry().errors
    (offer,) = re.findall(r"To have it back: (.* restore \w+)", one.read(TAX).text)
    shown = one.bash(offer)
    assert not shown.errors and "Restored" in shown.text
    assert w.text(PAY) == LINES.replace("line 01", "by one").replace("line 30", "by two")

    # The command could record nothing, yet the lines are their writer's again, and what it replaced was saved.
    patch = one.bash("collision-guard diff").text
    assert "+by one" in patch and "+by two" not in patch
    assert "To have it back" not in two.read(TAX).text
    assert not one.bash(f"collision-guard restore {restore_id(shown.text)}").errors
    assert w.text(PAY) == LINES.replace("line 30", "by two")


def test_the_plugin_sends_tool_events_to_its_server_and_leaves_its_folder_alone(w, claude, clone):
    as_plugin(claude, clone)
    before = {path for start in claude.settings.parent.rglob("start.py") for path in start.parent.parent.rglob("*")}
    before |= set(clone.rglob("*"))
    session = claude.session()
    assert session.edit(PAY, "line 01", "edited").silent
    assert session.bash("collision-guard --version > /dev/null").silent
    assert doors_used(w) == {"command", "server"}
    assert "as a plugin" in w.guard("selftest").stdout
    after = {path for start in claude.settings.parent.rglob("start.py") for path in start.parent.parent.rglob("*")}
    assert after | set(clone.rglob("*")) == before


def test_with_mcp_off_a_held_file_is_still_guarded(w, claude, clone):
    as_plugin(claude, clone)
    one, two = claude.sessions(2, "--strict-mcp-config")
    assert not any(tool.startswith(GUARD_TOOL) for tool in one.opening.tools)
    assert one.edit(PAY, "line 01", "by one").silent
    (denial,) = two.edit(PAY, "line 02", "by two").denials
    assert PAY in denial and "by two" not in w.text(PAY)
    assert not two.retry().errors
    assert "by two" in w.text(PAY)
    assert doors_used(w) == {"command", "standby"}


def test_claims_outlast_a_clear_and_end_with_a_crash(w, claude, clone):
    as_plugin(claude, clone)
    one, two = claude.sessions(2)
    one.edit(PAY, "line 01", "before the clear")
    one.clear()
    assert "+before the clear" in one.bash("collision-guard diff").text
    assert one.edit(PAY, "line 03", "after the clear").silent
    assert two.edit(PAY, "line 02", "by two").denials

    assert not one.call(GUARD_TOOL + "claim", keys=[CART]).errors
    ((session, _),) = holders(w, (w.root / CART).as_posix())
    assert session not in (one.id, two.id)  # the server's environment still has the id from before the clear
    assert holders(w, (w.root / PAY).as_posix()) == [(session, None)]
    one.kill()
    assert not two.edit(CART, "line 02", "by two").errors


def test_the_plugins_tools_act_as_the_calling_session_or_subagent(w, claude, clone):
    as_plugin(claude, clone)
    one, two = claude.sessions(2)
    offered = {tool.removeprefix(GUARD_TOOL) for tool in one.opening.tools if tool.startswith(GUARD_TOOL)}
    assert offered == {"status", "claim", "release", "message"}

    assert "is yours" in one.call(GUARD_TOOL + "claim", keys=[PAY, "task:menu"], why="new menu").text
    assert holders(w, "task:menu") == [(one.id, None)]
    assert "new menu" in two.call(GUARD_TOOL + "claim", keys=["task:menu"]).errors[0]
    assert "new menu" in two.edit(PAY, "line 02", "by two").denials[0]
    assert "task:menu" in two.call(GUARD_TOOL + "status").text
    assert not two.call(GUARD_TOOL + "message", to=PAY, text="May I have it?").errors
    assert "May I have it?" in one.read(TAX).text
    assert "Released" in one.call(GUARD_TOOL + "release", keys=[PAY]).text
    assert "is now free" in two.read(TAX).text

    helper = one.subagent()
    assert not helper.call(GUARD_TOOL + "claim", keys=[CART]).errors
    ((session, agent),) = holders(w, (w.root / CART).as_posix())
    assert session == one.id and agent
    assert "subagent" in one.edit(CART, "line 01", "by the parent").denials[0]
    assert not helper.bash("collision-guard claim task:tests").errors
    assert holders(w, "task:tests") == [(one.id, agent)]


def test_the_command_is_on_the_path_of_the_bash_tool(w, claude, clone):
    as_plugin(claude, clone)
    one = claude.session()
    assert "is yours" in one.bash("cd src && collision-guard claim pay.py --why 'rounding'").text
    assert holders(w, (w.root / PAY).as_posix()) == [(one.id, None)]
    assert "Self-test passed" in one.bash("collision-guard selftest").text

    two = claude.session()
    assert "rounding" in two.opening.text  # the briefing
    two.edit(CART, "line 01", "by two")
    one.bash("echo by one > cart.py")
    one.retry()
    told = two.read(TAX).text
    assert f"To have it back: collision-guard restore {restore_id(told)}" in told


def test_the_slash_command_asks_for_a_tool_that_is_there(claude, clone):
    as_plugin(claude, clone)
    session = claude.session(prompt="/collision-guard:status")
    assert "Call the `status` tool" in session.opening.text
    command = (clone / "commands/status.md").read_text(encoding="utf-8")
    (allowed,) = re.findall(r"mcp__[\w-]+", command)
    assert allowed in session.opening.tools
    assert "1 session" in session.call(allowed).text


@pytest.mark.parametrize("target", [".", ".claude-plugin/plugin.json"], ids=["marketplace", "plugin"])
def test_the_manifests_pass_strict_validation(claude, clone, target):
    assert "Validation passed" in claude.run("plugin", "validate", "--strict", clone / target)


def works_unhindered(w, session):
    shown = [session.edit(PAY, "line 01", "edited"), session.bash("echo added >> src/pay.py")]
    return all(each.silent for each in shown) and "edited" in w.text(PAY) and "added" in w.text(PAY)


def said_to_the_person(session):
    return [line for line in session.output if "Collision Guard is off" in line]


@pytest.mark.parametrize("wire", [as_plugin, by_hand, from_the_readme])
def test_a_missing_script_fails_open(w, claude, clone, wire):
    wire(claude, clone)
    for script in list(w.folder.rglob("collision_guard.py")):
        script.unlink()
    assert works_unhindered(w, claude.session())
    assert not w.state.exists()


@posix_only
def test_a_missing_interpreter_fails_open_when_wired_by_hand(w, claude, clone):
    python = w.folder / "python"
    python.symlink_to(os.path.realpath(sys.executable))
    by_hand(claude, clone, python)
    assert str(python) in claude.settings.read_text()
    python.unlink()
    assert works_unhindered(w, claude.session())
    assert not w.state.exists()


@posix_only
def test_the_plugin_tells_the_person_once_when_it_finds_no_python(w, claude, clone):
    as_plugin(claude, clone)
    for name in "python3", "python", "py":
        w.script(name, "exit 127")
    session = claude.session()
    assert works_unhindered(w, session)
    session.exit()
    told = said_to_the_person(session)
    assert told and "COLLISION_GUARD_PYTHON" in told[0]
    assert len({json.loads(line).get("hook_id") for line in told} - {None}) == 1


@posix_only
def test_the_plugin_takes_its_python_from_the_settings(w, claude, clone):
    claude.settings.write_text(json.dumps({"env": {"COLLISION_GUARD_PYTHON": sys.executable}}))
    as_plugin(claude, clone)
    for name in "python3", "python", "py":
        w.script(name, "exit 127")
    session = claude.session()
    assert works_unhindered(w, session)
    assert not said_to_the_person(session)
    assert doors_used(w) == {"command", "server"}


@pytest.mark.parametrize("wire", [as_plugin, by_hand, from_the_readme])
def test_a_subagent_that_is_stopped_or_interrupted_is_not_in_its_parents_way(w, claude, clone, wire):
    wire(claude, clone)
    parent = claude.session()
    parent.subagent().edit(CART, "line 01", "by one that runs on")
    parent.subagent().edit(PAY, "line 01", "by one that is stopped")
    ((_, agent),) = holders(w, f"{w.root}/{PAY}")
    assert not parent.call("TaskStop", task_id=agent).errors
    assert not parent.edit(PAY, "line 02", "by the parent").errors
    assert parent.edit(CART, "line 02", "by the parent").denials

    other = claude.session()
    other.subagent(background=False).edit(TAX, "line 01", "by one that is interrupted")
    other.interrupt()
    assert not other.edit(TAX, "line 02", "by the parent").errors


@posix_only
@pytest.mark.parametrize("wire", [as_plugin, by_hand])
def test_a_command_that_outlives_its_timeout_still_claims_what_it_writes(w, claude, clone, wire):
    wire(claude, clone)
    one, two = claude.sessions(2)
    w.sh("mkfifo ../go ../done")
    w.script("build", "cat ../go")
    assert "background" in one.call("Bash", command=f"build; echo built > {PAY}; echo > ../done", timeout=1000).text
    w.sh("echo > ../go; cat ../done")
    assert two.bash(f"echo x >> {PAY}").denials
