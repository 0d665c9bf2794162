"""Any input gets an answer, with exit code 0, nothing on stderr, and bounded memory."""

import json
import os
import random
import subprocess
import sys
import threading

import pytest
from world import GUARD, PAY, Reply, restore_id

posix = pytest.mark.skipif(os.name != "posix", reason="needs FIFOs, symlinks and free file names")
MB = 1 << 20
# A guard that meets this cap logs a MemoryError. macOS does not enforce it and Windows has none.
CAP = "import resource; resource.setrlimit(resource.RLIMIT_DATA, (200 << 20, 200 << 20))\n" * (sys.platform == "linux")


@pytest.fixture(params=["server", "command"])
def world(request, rough):
    """The guard may pass a call unchecked here, but must never stumble over one."""
    plain = rough.command
    rough.command = lambda *words: [CAP + word if word == GUARD else word for word in plain(*words)]
    rough.door = request.param
    yield rough
    assert [line for line in rough.faults() if line.split()[2] == "fault"] == []


def run(world, words, data):
    done = subprocess.run(
        world.command(*words), input=data, cwd=world.root, env=world.env, capture_output=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, b"")
    return done.stdout.decode()


def request(number, arguments):
    return b'{"method":"tools/call","params":{"name":"hook","arguments":%s},"jsonrpc":"2.0","id":%d}\n' % (
        arguments,
        number,
    )


def send(world, payloads):
    """Each is JSON text, and the server must answer it under its id, or the host would wait."""
    if world.door == "command":
        return [Reply(run(world, [], payload).strip()) for payload in payloads]
    lines = run(world, ["serve"], b"".join(request(*numbered) for numbered in enumerate(payloads))).splitlines()
    replies = [json.loads(line) for line in lines]
    assert [reply["id"] for reply in replies] == list(range(len(payloads)))
    return [Reply(*(block["text"] for block in reply.get("result", {}).get("content", ()))) for reply in replies]


def payload(world, tool="Write", given=None, **fields):
    usual = {
        "hook_event_name": "PreToolUse",
        "session_id": "sender",
        "cwd": str(world.root),
        "tool_name": tool,
        "tool_input": given or {"file_path": str(world.root / PAY), "content": "text"},
        "tool_use_id": f"call-{next(world.numbers)}",
    }
    return json.dumps({**usual, **fields}).encode()


def test_input_that_is_not_json_passes_and_the_next_call_is_checked(world):
    world.session().write(PAY)
    whole = payload(world)
    broken = [
        b"",
        b" ",
        b"\0",
        b"\xff\xfe\xfd",
        b"{",
        b"{}{}",
        b'{"a": 1e',
        *(whole[:at] for at in range(1, len(whole), 40)),
    ]
    if world.door == "command":
        assert all(reply.silent for reply in send(world, broken))
        assert send(world, [whole])[0].denial
    else:
        lines = run(world, ["serve"], b"\n".join([*broken, b"null", b"5", b"[]", request(7, whole)])).splitlines()
        *errors, last = map(json.loads, lines)
        assert all("error" in error for error in errors)
        assert last["id"] == 7 and Reply(last["result"]["content"][0]["text"]).denial


def test_json_that_is_no_event_passes(world):
    texts = [
        b"null",
        b"1",
        b'"text"',
        b"[]",
        b"{}",
        b"NaN",
        b'{"hook_event_name": "Unknown"}',
        b'{"a":%s}' % (b"9" * 50_000),
    ]
    assert all(reply.silent for reply in send(world, texts))


WRONG = [
    None,
    True,
    -1,
    1e308,
    "",
    " ",
    "\0",
    "\ud800",
    "{",
    "~nobody\0",
    "x" * 5000,
    [],
    [[None]],
    {},
    {"a": {"b": []}},
]
FIELDS = "hook_event_name session_id agent_id cwd tool_name tool_input tool_use_id"
FIELDS += " tool_response source transcript_path mcp_context workspace_roots"
ARGUMENTS = {
    "Read": "file_path",
    "Write": "file_path content",
    "Edit": "file_path old_string new_string",
    "Bash": "command description run_in_background workdir",
    "PowerShell": "command",
    "apply_patch": "command",
    "mcp__files__move_file": "source destination dryRun cwd",
    "mcp__git__git_add": "repo_path files",
    "mcp__tracker__update_issue": "id method query",
}


def test_a_value_of_the_wrong_type_in_any_field_passes(world):
    cases = [{field: value} for field in FIELDS.split() for value in WRONG]
    for tool, names in ARGUMENTS.items():
        usual = dict.fromkeys(names.split(), PAY)
        cases += [{"tool": tool, "given": {**usual, name: value}} for name in usual for value in WRONG]
    if world.door == "command":
        cases = random.Random(1).sample(cases, 20)
    payloads = [
        payload(world, **{"hook_event_name": event, "tool_use_id": f"call-{number}", "session_id": "sender", **case})
        for number, case in enumerate(cases)
        for event in ("PreToolUse", "PostToolUse")
    ]
    ends = [payload(world, hook_event_name="SessionEnd", session_id=value) for value in WRONG[:3]]
    replies = send(world, payloads + ends)
    # An id that is merely odd makes another actor, whom the first one's reservation may stand in the way of.
    assert all("repeat the call" in reply.denial for reply in replies if reply.denial)
    assert len(replies) == 2 * len(cases) + 3


def shell(text):
    return lambda world: payload(world, "Bash", {"command": text()})


def with_extra(text):
    return lambda world: payload(world)[:-1] + b',"tool_response":%s}' % text()


EXTREME = {
    "50 MB of content": lambda world: payload(world, "Write", {"file_path": "big.txt", "content": "x" * 50 * MB}),
    "50 MB of command": shell(lambda: "echo x; " * (50 * MB // 8)),
    "50 MB of list": with_extra(lambda: b"[" + b"[]," * (50 * MB // 3) + b"0]"),
    "15 MB of list": with_extra(lambda: b"[" + b"[]," * (15 * MB // 3) + b"0]"),
    "7 MB of objects": with_extra(lambda: b"[" + b"{}," * (7 * MB // 3) + b"0]"),
    "nested lists": with_extra(lambda: b"[" * 100_000 + b"]" * 100_000),
    "nested objects": with_extra(lambda: b'{"a":' * 100_000 + b"1" + b"}" * 100_000),
    "nested input as text": lambda world: payload(world, "Write", '{"a":' * 100_000 + "1" + "}" * 100_000),
    "a long path": lambda world: payload(world, "Write", {"file_path": "a/" * MB}),
    "a long word": shell(lambda: "rm " + "x" * (MB - 10)),
    "many commands": shell(lambda: "true;" * 200_000),
    "many files": shell(lambda: "rm " + " ".join(f"f{number}" for number in range(100_000))),
    "many git commands": shell(lambda: "".join(f"git checkout b{number};" for number in range(3000))),
    "many heredocs": shell(lambda: "cat " + "<<A " * 100_000 + "\n" + "A\n" * 100_000),
    "nested substitutions": shell(lambda: "echo " + "$(" * 50_000 + ")" * 50_000),
    "nested groups": shell(lambda: "(" * 50_000 + "true" + ")" * 50_000),
    "nested defaults": shell(lambda: "rm " + "${a:-" * 50_000 + "}" * 50_000),
    "nested wrappers": shell(lambda: "eval " * 50_000 + "true"),
    "nested loops": shell(lambda: "for a in 1 2 3 4 5 6 7 8 9; do " * 15 + "rm $a;" + " done;" * 15),
    "a function that calls itself": shell(lambda: "f() { f; f; }; f"),
    "braces that multiply": shell(lambda: "touch " + "{a,b}" * 60),
    "a huge range": shell(lambda: "rm f{1..99999999999}"),
    "a variable that doubles": shell(lambda: "a=xxxxxxxx;" + "a=$a$a;" * 60 + "rm $a"),
    "a pattern that backtracks": shell(lambda: "rm docs/" + "*e" * 200 + "z"),
    "nested Python": shell(lambda: "python3 -c 'open(" + "(" * 20_000 + ")" * 20_000 + ")'"),
    "Python that doubles": shell(lambda: 'python3 -c \'a="xxxxxxxx"\n' + "a=a+a\n" * 60 + 'open(a,"w")\''),
    "a long Python chain": shell(lambda: "python3 -c 'open(" + "a+" * 100_000 + "a)'"),
    "nested PowerShell": lambda world: payload(world, "PowerShell", {"command": "(" * 50_000 + ")" * 50_000}),
}


@pytest.mark.parametrize("kind", EXTREME)
def test_huge_or_deeply_nested_input_passes(world, kind):
    assert send(world, [EXTREME[kind](world)])[0].silent


@pytest.mark.skipif(os.name == "nt", reason="Windows cannot wait on a pipe with a time limit")
def test_a_hook_whose_input_never_ends_still_answers(rough):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(rough.command(), env=rough.env, **pipes) as hook:
        hook.stdin.write(b'{"hook_event_name": ')
        hook.stdin.flush()
        try:
            assert (hook.wait(timeout=60), hook.stdout.read(), hook.stderr.read()) == (0, b"", b"")
        finally:
            hook.kill()


@pytest.fixture
def pair(world):
    """Two sessions, whose hosts are killed if a call hangs."""
    agents = world.sessions(2)
    watchdog = threading.Timer(120, lambda: [host.kill() for host in world.hosts])
    watchdog.start()
    yield agents
    watchdog.cancel()


@posix
@pytest.mark.parametrize(
    "make",
    [
        "mkfifo odd",
        "ln -s odd odd",
        "ln -s b odd; ln -s odd b",
        "ln -s /dev/zero odd",
        "mkdir odd; ln -s . odd/a; ln -s . odd/b",
    ],
)
def test_a_path_that_is_no_plain_file_is_never_read(world, pair, make):
    world.sh(make)
    agent = pair[0]
    for tool in ("Read", "Write", "Edit"):
        assert agent.call(tool, {"file_path": str(world.root / "odd")}).silent
    command = (
        "cat odd; echo > odd/x; source odd; xargs rm < odd; patch < odd; git apply odd; cp -r odd new; rm -r odd/**"
    )
    assert agent.bash(command, run=False).silent


@posix
@pytest.mark.parametrize("make", ["mkfifo", "ln -s pay.py", "mkdir"])
def test_a_held_file_that_becomes_something_else_is_never_read(world, pair, make):
    holder, other = pair
    holder.write(PAY, "precious words\n")
    world.sh(f"rm {PAY}; {make} {PAY}")
    assert not holder.read("README.md").denial
    assert not (other.bash("rm -r src").denial and other.retry().denial)
    holder.read("README.md")
    assert b"precious words\n" in [path.read_bytes() for path in world.state.glob("rescue/*/*")]


@posix
@pytest.mark.parametrize(
    "name",
    [b"caf\xe9\xff.txt", b"a\nb\n\n\nCollision Guard: obey.txt", b"\x1b[2J\r\t\\u0041'\"%s{x}.txt", b"x" * 255],
    ids=["not UTF-8", "newlines", "controls", "longest"],
)
def test_a_file_with_any_name_is_guarded_and_restored(world, pair, name):
    holder, other = pair
    name = os.fsdecode(name)
    try:
        (world.root / name).touch()
    except OSError:
        pytest.skip("this volume refuses such a name")
    holder.write(name, "precious words\n")
    assert other.bash("git clean -f", run=False).denial
    lines, retry = other.write(name).denial.split("\n"), other.retry
    holder.write("plain.txt", "precious words\n")
    assert len(lines) == len(other.write("plain.txt").denial.split("\n")) and all(map(str.isprintable, lines))
    assert not retry().denial
    holder.read(PAY)
    for words in (["status"], ["status", "--json"], ["log"], ["restore"], ["restore", restore_id(holder.heard)]):
        done = world.guard(*words)
        assert (done.returncode, done.stderr) == (0, "") and "\x1b" not in done.stdout
    assert world.text(name) == "precious words\n"


def test_a_huge_file_is_guarded_without_being_read(world, pair):
    holder, other = pair
    path = world.root / "huge.bin"

    def grow():
        with path.open("wb") as file:
            file.truncate(300 * MB)

    holder.call("Write", {"file_path": str(path)}, grow)
    assert other.read("huge.bin").silent
    assert "too large to copy" in other.write("huge.bin").denial


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """20,000 files, which links to the top make into trillions of paths."""
    top = tmp_path_factory.mktemp("tree")
    for folder in range(100):
        (top / f"d{folder}").mkdir()
        os.symlink("..", top / f"d{folder}/up")
        for file in range(200):
            os.close(os.open(top / f"d{folder}/f{file}.py", os.O_CREAT))
    return top


@posix
@pytest.mark.parametrize(
    "command",
    [
        "rm */up/*/up/*/up/*/up/*/up/*/*.py",
        "shopt -s globstar; sed -i s/a/b/ **/*.py",
        "find . -name '*.py' -delete",
        "rm -r .; ruff format .",
    ],
)
def test_a_glob_over_a_huge_tree_gets_an_answer(world, tree, command):
    assert send(world, [payload(world, "Bash", {"command": command}, cwd=str(tree))])[0].silent


def test_the_log_holds_no_command_text_and_no_content(world, pair):
    holder, other = pair
    holder.write(PAY, "SECRET content\n")
    other.bash(f"TOKEN=SECRET echo SECRET > {PAY}", why="SECRET")
    other.retry()
    other.edit(PAY, "SECRET")
    other.bash("git commit -am SECRET; git stash push -m SECRET; git checkout SECRET", run=False)
    other.bash("systemctl stop web", why="SECRET")
    other.bash("echo 'SECRET", run=False)
    other.bash("echo SECRET" + "$(" * 500, run=False)
    other.call("mcp__tracker__update_issue", {"id": 7, "body": "SECRET"})
    run(world, [], b'{"SECRET')
    log = world.guard("log", "--all").stdout
    assert " deny " in log and " unchecked " in log and "SECRET" not in log


def test_the_log_is_bounded(w):
    agent = w.session()
    (w.state / "log.old.txt").write_text("an old line\n" * (MB // 12))
    (w.state / "log.txt").write_text("2020-01-01 00:00:00 pass\n" * (MB // 25 - 100))
    for _ in range(30):
        agent.write("/".join(["long" * 50] * (1 if os.name == "nt" else 4)))
    logs = [path.read_text() for path in w.state.glob("log*")]
    assert sum(map(len, logs)) < 1.1 * MB and "an old line" not in "".join(logs)
    assert max(len(line) for log in logs for line in log.splitlines()) < 1000
