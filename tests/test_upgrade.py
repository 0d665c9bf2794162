"""State that release 0.1.0 really made, and hooks that it wrote, under the present code. Sessions run throughout."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from mishaps import DIE_AT_A_STEP
from run import needed
from world import CART, GUARD, LINES, PAY, PROJECT, TAX, Agent, Reply, restore_id

RELEASE = "8bdc93001e0bef4e1e491d8a9e7fc20e01e51666"  # 0.1.0, whose ledger and rescues are format 1
RELEASE_FILES = ["collision_guard.py", "README.md", "hooks/hooks.json", "hooks/run.sh", "hooks/start.py"]
BINARY = bytes(range(256)) + b"\r\n\xff\0"
NOTES = "docs/release notes.md"

posix = pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals and a POSIX shell")
one_door = pytest.mark.parametrize("old", ["command"], indirect=True)
resident = pytest.mark.parametrize("old", ["server"], indirect=True)

# A host that outlives its server, as when plugins are reloaded. It runs each command in turn and prints its pid.
RELOADING_HOST = """
import json, subprocess, sys
for command in json.loads(sys.argv[1]):
    server = subprocess.Popen(command)
    print(server.pid, flush=True)
    server.wait()
"""


@pytest.fixture(scope="session")
def release(tmp_path_factory):
    """A folder that holds the old release, from the project's history."""
    folder = tmp_path_factory.mktemp("release")
    (folder / "hooks").mkdir()
    for name in RELEASE_FILES:
        shown = subprocess.run(["git", "show", f"{RELEASE}:{name}"], cwd=PROJECT, capture_output=True)
        needed(shown.returncode == 0, f"needs release 0.1.0, commit {RELEASE[:7]}: run `git fetch --unshallow`")
        (folder / name).write_bytes(shown.stdout)
    return folder


class Old:
    """Has a world run the old release until `upgrade`."""

    def __init__(self, world, release):
        self.world, self.release, self.servers = world, release, {}
        self.present, world.command = world.command, self.command

    def command(self, *words):
        return [str(self.release) if word == str(PROJECT) else word for word in self.present(*words)]

    def session(self):
        w = self.world
        if w.door != "server":
            return w.session()
        servers = json.dumps([self.command("serve"), self.present("serve")])
        words = [sys.executable, "-IS", "-c", RELOADING_HOST, servers]
        host = subprocess.Popen(words, cwd=w.root, env=w.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        w.hosts.append(host)
        agent = Agent(w, host, f"session-{next(w.numbers)}", w.root)
        self.servers[agent] = int(host.stdout.readline())
        agent.event("SessionStart", source="startup")
        return agent

    def sessions(self, count):
        return [self.session() for _ in range(count)]

    def upgrade(self, but=()):
        """From now on every hook and command is the present code, except the servers of the sessions in `but`."""
        self.world.command = self.present
        for agent in [agent for agent in self.servers if agent not in but]:
            os.kill(self.servers.pop(agent), signal.SIGTERM)
            assert agent.host.stdout.readline()

    def is_locked_out(self):
        done = subprocess.run(self.command("status"), cwd=self.world.root, env=self.world.env, capture_output=True)
        return b"newer release" in done.stderr


@pytest.fixture(params=["server", "command"])
def old(request, rough, release):
    rough.door = request.param
    yield Old(rough, release)
    assert [line for line in rough.faults() if "newer release" not in line] == []  # what an old server logs
    assert not (rough.state / "damaged").exists()


@pytest.fixture
def w(old):
    return old.world


def succeed(who, *words):
    done = who.guard(*words)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def board(w):
    return json.loads(succeed(w, "status", "--json", "--all"))


def claims(w):
    fields = "key", "since", "until", "why", "by_hand"
    return sorted(
        (session["id"], session["agent"] or "", *(claim[field] for field in fields))
        for session in board(w)["sessions"]
        for claim in session["claims"]
    )


def losses(w):
    return re.findall(r"(?m)^(\w+)  ", succeed(w, "restore"))


def news(agent):
    return Reply(agent.event("UserPromptSubmit")).notes


def denial(agent, command):
    """The command is never run."""
    return agent.bash(command, run=False).denial


def insist(agent, command):
    assert agent.bash(command).denial
    assert not agent.retry().denial


def changed_lines(w, agent):
    patch = succeed(w, "diff", "--session", agent.id)
    return sorted(line for line in patch.splitlines() if re.match(r"[-+](?![-+]{2} )", line))


# Each kind of state


def test_claims_keep_their_holders_reasons_and_times(old, w):
    a, b = old.sessions(2)
    a.edit(PAY)
    a.subagent().edit(CART)
    succeed(a, "claim", TAX, "port:3000", "--why", "new tax rates", "--for", "2h")
    before = claims(w)
    assert len(before) == 4
    old.upgrade()
    assert claims(w) == before
    assert a.edit(PAY, "more").silent
    assert a.id in b.edit(PAY).denial
    assert CART in b.edit(CART).denial
    refusal = b.guard("claim", "port:3000")
    assert refusal.returncode and "new tax rates" in refusal.stdout + refusal.stderr
    w.later(60)
    assert not w.session().edit(PAY).denial
    assert "new tax rates" in b.edit(TAX).denial
    a.end()
    succeed(b, "claim", "port:3000")


def test_the_retry_of_a_call_that_the_old_release_denied_goes_through(old):
    a, b = old.sessions(2)
    a.edit(PAY)
    assert b.edit(PAY).denial
    old.upgrade()
    assert not b.retry().denial


def test_a_message_is_delivered_once(old):
    a, b = old.sessions(2)
    succeed(b, "message", a.id, "already heard")
    assert "already heard" in news(a)
    succeed(b, "message", a.id, "leave the café page to me")
    old.upgrade()
    notes = news(a)
    assert notes.count("leave the café page to me") == 1 and b.id in notes and "already heard" not in notes
    assert (news(a), news(b)) == ("", "")


def test_the_note_of_a_loss_is_delivered_once_and_its_command_works(old, w):
    a, b = old.sessions(2)
    a.edit(PAY, "precious")
    insist(b, "git reset --hard")
    old.upgrade()
    notes = news(a)
    assert PAY in notes and notes.count(" restore ") == 1
    assert news(a) == ""
    succeed(a, "restore", restore_id(notes))
    assert w.text(PAY) == LINES + "precious\n"


def test_a_service_stays_stopped_on_purpose(old, w):
    a, b = old.sessions(2)
    a.bash("systemctl stop mailer", why="Its queue is being moved")
    a.end()
    before = board(w)["stopped_services"]
    old.upgrade()
    assert before and board(w)["stopped_services"] == before
    assert "Its queue is being moved" in denial(b, "systemctl start mailer")
    assert not b.retry().denial


def test_a_pause_lasts_for_the_rest_of_its_time(old, w):
    a, b = old.sessions(2)
    a.edit(PAY)
    a.edit(CART)
    succeed(w, "pause", "--for", "20m")
    old.upgrade()
    assert 15 * 60 < board(w)["paused_for"] <= 20 * 60
    assert not b.edit(PAY).denial
    w.later(21)
    assert a.id in b.edit(CART).denial


def test_a_stale_copy_is_still_stale_and_a_fresh_one_fresh(old):
    a, b = old.sessions(2)
    b.read(PAY)
    for name in PAY, CART, TAX:
        a.edit(name)
    b.read(CART)
    a.bash("git commit -qam work")
    a.end()
    old.upgrade()
    assert PAY in b.write(PAY).denial
    assert TAX in b.write(TAX).denial  # never read, and written since b began
    assert not b.write(CART).denial


def test_a_commit_keeps_its_maker(old):
    a, b = old.sessions(2)
    a.edit(PAY)
    a.bash("git commit -qam pay")
    old.upgrade()
    assert a.id in denial(b, "git commit --amend -m other")
    assert not a.bash("git commit --amend -m better").denial


def test_a_stash_entry_keeps_its_maker_and_its_work_comes_back_as_theirs(old):
    a, b = old.sessions(2)
    a.edit(PAY)
    a.bash("git stash")
    old.upgrade()
    assert a.id in denial(b, "git stash drop")
    assert not a.bash("git stash pop").denial
    assert a.id in denial(b, "git reset --hard")


def test_uncommitted_work_is_guarded_after_its_claim_and_committed_work_is_not(old, w):
    a, b = old.sessions(2)
    a.edit(CART)
    a.bash("git commit -qam cart")
    a.edit(PAY, "precious")
    w.later(60)
    old.upgrade()
    assert (news(a), losses(w)) == ("", [])
    said = b.bash("git reset --hard").denial
    assert a.id in said and PAY in said and CART not in said
    assert not b.retry().denial
    succeed(a, "restore", restore_id(news(a)))
    assert w.text(PAY) == LINES + "precious\n"


@pytest.mark.parametrize("when", ["before the upgrade", "after the upgrade"])
def test_work_that_the_person_reverts_can_be_restored(old, w, when):
    """Before the upgrade, the old release's copy is the only one, and no hook has seen the loss."""
    a = old.session()
    a.edit(PAY, "precious")
    a.write("art/logo.png", BINARY)
    if when == "after the upgrade":
        old.upgrade()
        assert news(a) == ""
    w.sh("git checkout -q . && git clean -fdq")
    old.upgrade()
    for loss in set(re.findall(r"collision.guard(?:\.py)?'? restore (\w+)", news(a))):
        succeed(a, "restore", loss)
    assert w.text(PAY) == LINES + "precious\n"
    assert (w.root / "art/logo.png").read_bytes() == BINARY


def test_diff_shows_each_sessions_own_lines(old, w):
    a, b = old.sessions(2)
    a.edit(TAX, "committed")
    a.bash("git commit -qam tax")
    a.read(PAY)
    a.write(PAY, LINES.replace("line 07\n", "") + "by a\n")
    a.write("src/new.py", "new by a\n")
    b.edit(CART, "by b")
    w.sh("echo by the person >> README.md")
    old.upgrade()
    assert changed_lines(w, a) == ["+by a", "+new by a", "-line 07"]
    assert changed_lines(w, b) == ["+by b"]


def test_rescues_are_listed_and_put_back(old, w):
    a, b = old.sessions(2)
    lost = {}
    for files, command in [
        ({PAY: b"precious\r\nwith no end"}, f"echo other > {PAY}"),
        ({"art/logo.png": BINARY, "art/it's é.md": b"x", "art/empty": b""}, "rm -r art"),
    ]:
        for name, content in files.items():
            a.write(name, content)
        insist(b, command)
        lost[restore_id(news(a))] = files
    before = losses(w)
    old.upgrade()
    assert sorted(losses(w)) == sorted(before) and set(before) >= set(lost)
    for loss, files in lost.items():
        succeed(a, "restore", loss)
        assert {name: (w.root / name).read_bytes() for name in files} == files


@one_door
def test_a_rescue_needs_no_ledger(old, w):
    a, b = old.sessions(2)
    a.write(PAY, "precious\n")
    insist(b, f"rm {PAY}")
    loss = restore_id(news(a))
    (w.state / "ledger.sqlite").unlink()
    old.upgrade()
    succeed(w, "restore", loss)
    assert w.text(PAY) == "precious\n"


# Calls that are under way


def edit_across_the_upgrade(old, agent, written):
    """The old release sees the Edit begin, and the present code sees its batch end."""
    path = old.world.root / PAY

    def work():
        if written == "after":
            old.upgrade()
            board(old.world)
        path.write_bytes(LINES.replace("line 20", "precious").encode())
        old.upgrade()

    agent.read(PAY)
    assert agent.call("Edit", {"file_path": str(path), "old_string": "line 20", "new_string": "precious"}, work).silent


@pytest.mark.parametrize("written", ["before", "after"])
def test_an_edit_under_way_is_credited(old, w, written):
    a, b = old.sessions(2)
    edit_across_the_upgrade(old, a, written)
    assert a.id in b.edit(PAY).denial
    w.later(60)  # so that a mere reservation would be gone
    assert a.id in denial(b, "git reset --hard")
    w.sh("git checkout -q .")
    succeed(a, "restore", restore_id(news(a)))
    assert w.text(PAY) == LINES.replace("line 20", "precious")


@one_door
@pytest.mark.parametrize("written", ["before", "after"])
def test_diff_shows_an_edit_that_was_under_way(old, w, written):
    a = old.session()
    edit_across_the_upgrade(old, a, written)
    assert changed_lines(w, a) == ["+precious", "-line 20"]


# The migration itself


def make_everything(old):
    w, (a, b, bystander) = old.world, old.sessions(3)
    b.read(TAX)
    a.edit(TAX)
    a.bash("git commit -qam tax")
    a.edit(CART)
    a.bash("git stash")
    a.write("saved.txt", "saved words\n")
    insist(b, "rm saved.txt")
    succeed(b, "release", "saved.txt")  # which is as in HEAD again, so the present code would end that claim
    loss = restore_id(news(a))
    a.edit(PAY, "precious")
    a.edit(NOTES, "also precious")
    a.bash("systemctl stop mailer", why="Its queue is being moved")
    succeed(a, "claim", "port:3000", "--why", "dev server")
    succeed(a, "message", b.id, "leave the port to me")
    return SimpleNamespace(a=a, b=b, bystander=bystander, loss=loss, claims=claims(w), losses=losses(w))


def assert_whole(w, made):
    a, b = made.a, made.b
    assert claims(w) == made.claims
    assert sorted(losses(w)) == sorted(made.losses)
    assert news(b).count("leave the port to me") == 1
    assert TAX in b.write(TAX).denial
    assert "Its queue is being moved" in denial(b, "systemctl start mailer")
    for command in "git stash drop", "git commit --amend -m other", "git reset --hard":
        assert a.id in denial(b, command)
    assert news(a) == ""
    w.sh(f"git checkout -q HEAD -- {PAY} {shlex.quote(NOTES)}")
    succeed(a, "restore", restore_id(news(a)))
    assert (w.text(PAY), w.text(NOTES)) == (LINES + "precious\n", LINES + "also precious\n")
    succeed(a, "restore", made.loss)
    assert w.text("saved.txt") == "saved words\n"


def kept(w):
    """All that is stored, less the log and the empty markers."""
    files = [path for path in w.state.rglob("*") if path.is_file() and path.stat().st_size]
    return {path: path.read_bytes() for path in files if not path.name.startswith("log.")}


@resident
def test_an_old_server_that_is_still_up_blocks_and_damages_nothing(old, w):
    made = make_everything(old)
    late = made.bystander
    late.edit("README.md", "early")
    made.claims = claims(w)
    old.upgrade(but=[late])
    assert claims(w) == made.claims
    if old.is_locked_out():
        before = kept(w)
        assert late.read(PAY).silent and late.call("Write", {"file_path": str(w.root / PAY), "content": ""}).silent
        assert late.bash("git reset --hard", run=False).silent
        w.later(8 * 24 * 60)  # when it would sweep out all that it takes for expired
        assert news(late) == ""
        w.later(0)
        assert kept(w) == before
    else:
        assert late.read(PAY).silent
    old.upgrade()
    assert claims(w) == made.claims
    assert not late.edit("README.md", "late").denial  # it is the same actor, and no peer to its old self
    assert late.id in w.session().edit("README.md").denial
    made.claims = claims(w)
    assert_whole(w, made)


def prompt_and_die(w, agent, step):
    """A hook that is killed just before that step, or with 0 not at all. Returns (it died, the steps it reached)."""
    payload = {"hook_event_name": "UserPromptSubmit", "session_id": agent.id, "cwd": str(w.root)}
    done = subprocess.run(
        [DIE_AT_A_STEP + word if word == GUARD else word for word in w.command()],
        input=json.dumps(payload).encode(),
        cwd=w.root,
        env={**w.env, "CLAUDE_PID": str(agent.host.pid), "DIE_AT": str(step)},
        capture_output=True,
        timeout=120,
    )
    assert done.returncode in (0, -9) and set(done.stderr) == set(b"."), done.stderr
    return done.returncode == -9, len(done.stderr)


@posix
@one_door
@pytest.mark.parametrize("share", [0.3, 0.6, 0.8, 0.95])
def test_a_migration_that_is_killed_is_finished_by_the_next_hook(old, w, share):
    made = make_everything(old)
    old.upgrade()
    w.guard("--version")  # so that writing the bytecode is not among the steps
    shutil.copytree(w.state, w.folder / "unmigrated")
    _, steps = prompt_and_die(w, made.bystander, 0)
    shutil.rmtree(w.state)
    (w.folder / "unmigrated").rename(w.state)
    assert prompt_and_die(w, made.bystander, max(1, int(steps * share)))[0]
    assert news(made.bystander) == ""
    assert_whole(w, made)


@posix
@one_door
def test_a_migration_that_is_killed_one_step_later_each_time_loses_nothing(old, w):
    made = make_everything(old)
    old.upgrade()
    step = 1
    while prompt_and_die(w, made.bystander, step)[0]:
        step += 1
    assert step > 1
    assert_whole(w, made)


def test_several_processes_may_race_to_migrate(old, w):
    made = make_everything(old)
    racers = old.sessions(4)
    old.upgrade()
    with ThreadPoolExecutor(6) as pool:
        boards = [pool.submit(claims, w) for _ in range(2)]
        assert list(pool.map(news, racers)) == [""] * 4
    assert [each.result() for each in boards] == [made.claims] * 2
    assert_whole(w, made)


# Hooks that the old release wrote, once the present file has taken its place


class Wired(Agent):
    """A session whose events go to the command hooks in a settings file, as Claude Code sends them."""

    def __init__(self, world, settings, env):
        super().__init__(world, world.session(start=False).host, f"wired-{next(world.numbers)}", world.root)
        self.hooks = json.loads(settings)["hooks"]
        self.env = {**world.env, "CLAUDE_PID": str(self.host.pid), **env}

    def event(self, name, **fields):
        payload = json.dumps({"hook_event_name": name, "session_id": self.id, "cwd": str(self.cwd), **fields})
        tool, text = fields.get("tool_name", ""), ""
        groups = [group for group in self.hooks.get(name, []) if re.search(group.get("matcher", ""), tool)]
        for hook in (hook for group in groups for hook in group["hooks"] if hook["type"] == "command"):
            words = ["/bin/sh", "-c", hook["command"] + "\nexit $?"]  # the shell stays, as a host would
            done = subprocess.run(words, input=payload, cwd=self.cwd, env=self.env, capture_output=True, text=True)
            assert (done.returncode, done.stderr) == (0, "")
            text += done.stdout.strip()
        return text


def put_in(w, release, folder):
    shutil.copytree(release, folder)  # with any bytecode, which must not outlive its source
    w.script("python3", f'exec {shlex.quote(sys.executable)} "$@"')
    return folder / "collision_guard.py"


def install(w, script, *words):
    subprocess.run([sys.executable, script, "install", *words], cwd=w.root, env=w.env, check=True, capture_output=True)


@posix
@one_door
@pytest.mark.parametrize("wiring", ["readme", "user", "project", "plugin"])
def test_old_hook_commands_guard_with_the_present_file(old, w, release, wiring):
    folder = (w.root if wiring == "project" else w.home) / ".claude/hooks"
    script, env = put_in(w, release, folder), {"CLAUDE_PROJECT_DIR": str(w.root)}
    if wiring == "readme":
        settings = re.search(r"```json\n(.*?)```", (release / "README.md").read_text(encoding="utf-8"), re.S)[1]
    elif wiring == "plugin":
        settings = (release / "hooks/hooks.json").read_text(encoding="utf-8")
        env.update(CLAUDE_PLUGIN_ROOT=str(folder), CLAUDE_PLUGIN_DATA=str(w.folder / "data"))
        (w.folder / "data").mkdir()
    else:
        install(w, script, "--scope", wiring)
        settings = (folder.parent / "settings.json").read_text(encoding="utf-8")
    a, b = Wired(w, settings, env), Wired(w, settings, env)
    for agent in a, b:
        agent.event("SessionStart", source="startup")
    a.edit(PAY, "before")
    shutil.copyfile(PROJECT / "collision_guard.py", script)
    old.upgrade()
    assert a.edit(CART, "after").silent
    assert a.id in b.edit(PAY).denial
    said = b.bash("git reset --hard").denial
    assert PAY in said and CART in said
    assert not b.retry().denial
    succeed(a, "restore", restore_id(a.bash("true").notes))
    assert (w.text(PAY), w.text(CART)) == (LINES + "before\n", LINES + "after\n")


PATCH = f"*** Begin Patch\n*** Delete File: {PAY}\n*** End Patch\n"


@posix
@one_door
@pytest.mark.parametrize(
    "host, settings, event, tool, given",
    [
        ("codex", ".codex/hooks.json", "PreToolUse", "apply_patch", {"command": PATCH}),
        ("gemini", ".gemini/settings.json", "BeforeTool", "write_file", {"file_path": PAY, "content": ""}),
    ],
    ids=["codex", "gemini"],
)
def test_so_do_those_for_other_hosts(old, w, release, host, settings, event, tool, given):
    script = put_in(w, release, w.home / "guard")
    install(w, script, "--host", host)
    a = old.session()
    a.edit(PAY)
    shutil.copyfile(PROJECT / "collision_guard.py", script)
    old.upgrade()
    b = Wired(w, (w.home / settings).read_text(encoding="utf-8"), {"CLAUDE_PID": ""})
    reply = b.event(event, tool_name=tool, tool_input=given, tool_use_id="call")
    assert re.search('"(deny|block)"', reply) and a.id in reply


@one_door
def test_install_replaces_the_old_hooks_and_uninstall_removes_them(old, w):
    path = w.home / ".claude/settings.json"
    succeed(w, "install")
    before = path.read_bytes()
    old.upgrade()
    succeed(w, "install")
    assert json.loads(path.read_bytes()) == json.loads(succeed(w, "install", "--print"))
    path.write_bytes(before)
    succeed(w, "uninstall")
    assert json.loads(path.read_bytes()) == {}
