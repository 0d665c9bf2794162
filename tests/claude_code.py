"""Real Claude Code, played one tool call at a time by a scripted model on loopback.

It is the pinned npm copy that tests/run.py installs, with a scratch HOME, a bare environment and a dummy key.
"""

import json
import os
import queue
import re
import shlex
import shutil
import subprocess
import sys
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from run import claude_program
from world import PROJECT

PATIENCE = 120  # seconds after which a session is taken to hang
PLUGIN = ["collision_guard.py", "plugin.json", ".claude-plugin", "hooks", "bin", "commands"]
PACKAGE = ["collision_guard.py", "pyproject.toml", "README.md", "LICENSE"]
GUARD_TOOL = "mcp__plugin_collision-guard_guard__"


def copy_product(names, folder):
    """Installing copies or builds in the folder that it is given, so it is never given the checkout."""
    folder.mkdir(parents=True)
    for name in names:
        if (PROJECT / name).is_dir():
            shutil.copytree(PROJECT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(PROJECT / name, folder / name)
    return folder


def readme_settings():
    blocks = re.findall(r"```json\n(.*?)```", (PROJECT / "README.md").read_text(encoding="utf-8"), re.S)
    return next(block for block in blocks if "hooks" in json.loads(block))


def texts_in(content):
    if isinstance(content, str):
        return [content]
    return [text for block in content for text in texts_in(block.get("text") or block.get("content") or [])]


class Shown:
    """All that a request adds to the conversation since the model last spoke."""

    def __init__(self, request):
        messages = request["messages"]
        spoke = max((index for index, message in enumerate(messages) if message["role"] == "assistant"), default=-1)
        contents = [message["content"] for message in messages[spoke + 1 :]]
        results = [b for c in contents if isinstance(c, list) for b in c if b["type"] == "tool_result"]
        self.tools = [tool["name"] for tool in request["tools"]]
        self.text = "\n".join(text for content in contents for text in texts_in(content))
        self.errors = ["\n".join(texts_in(result["content"])) for result in results if result.get("is_error")]
        self.denials = [error for error in self.errors if "Collision Guard stopped this call" in error]

    def __repr__(self):
        return f"Shown({self.text[-1500:]!r})"

    @property
    def silent(self):
        return not self.errors and "Collision Guard" not in self.text


def as_events(blocks):
    """An assistant message in the streaming form of the Messages API."""
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": "scripted"}
    yield "message_start", {"message": {**message, "content": [], "usage": usage}}
    for index, block in enumerate(blocks):
        if isinstance(block, str):
            start, delta = {"type": "text", "text": ""}, {"type": "text_delta", "text": block}
        else:
            start = {"type": "tool_use", "id": f"toolu_{uuid.uuid4().hex}", "name": block[0], "input": {}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(block[1])}
        yield "content_block_start", {"index": index, "content_block": start}
        yield "content_block_delta", {"index": index, "delta": delta}
        yield "content_block_stop", {"index": index}
    reason = "end_turn" if isinstance(blocks[-1], str) else "tool_use"
    yield "message_delta", {"delta": {"stop_reason": reason}, "usage": usage}
    yield "message_stop", {}


class Endpoint(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(404)

    def do_POST(self):
        if not self.path.startswith("/v1/messages"):
            return self.send_error(404)
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        is_turn = request.get("stream") and request.get("tools")  # and not a side request, such as for a title
        blocks = self.server.session.speaker_of(request).answer(request) if is_turn else ["ok"]
        events = (f"event: {name}\ndata: {json.dumps({'type': name, **data})}\n\n" for name, data in as_events(blocks))
        body = "".join(events).encode()
        try:
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
        except ConnectionError:
            pass  # the session was killed while it waited

    def log_message(self, *_):
        pass


class Api(ThreadingHTTPServer):
    """Every process is given one, so that none turns to the real API."""

    def __init__(self, session=None):
        super().__init__(("127.0.0.1", 0), Endpoint)
        self.session, self.env = session, {"ANTHROPIC_BASE_URL": f"http://127.0.0.1:{self.server_port}"}
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def close(self):
        self.shutdown()
        self.server_close()


class Speaker:
    """The model of a session or of a subagent. Each method sends one message and returns what comes back."""

    def __init__(self, cwd, output):
        self.cwd, self.output = cwd, output
        self.inbox, self.outbox = queue.Queue(), queue.Queue()

    def answer(self, request):
        self.inbox.put(request)
        return self.outbox.get()

    def listen(self):
        try:
            request = self.inbox.get(timeout=PATIENCE)
        except queue.Empty:
            request = None
        assert request, "Claude Code hung or exited. Its last output:\n" + "".join(self.output[-5:])
        return Shown(request)

    def batch(self, *calls):
        self.last = calls
        self.outbox.put(calls)
        return self.listen()

    def retry(self):
        return self.batch(*self.last)

    def call(self, tool, **given):
        return self.batch((tool, given))

    def bash(self, command):
        return self.call("Bash", command=command, description="Run a command")

    def read(self, name):
        return self.call("Read", file_path=str(self.cwd / name))

    def write(self, name, content):
        return self.call("Write", file_path=str(self.cwd / name), content=content)

    def an_edit(self, name, old, new):
        return "Edit", {"file_path": str(self.cwd / name), "old_string": old, "new_string": new}

    def edit(self, name, old, new):
        self.read(name)
        return self.batch(self.an_edit(name, old, new))


class Session(Speaker):
    """One `claude -p` process. `output` has the lines that it prints for the person."""

    def __init__(self, program, env, cwd, options, prompt):
        super().__init__(cwd, [])
        self.id, self.subagents, self.turns = str(uuid.uuid4()), {}, queue.Queue()
        self.api = Api(self)
        streaming = ["--print", "--verbose", "--input-format", "stream-json", "--output-format", "stream-json"]
        allowed = ["--permission-mode", "acceptEdits", "--allowedTools", f"Bash,Read,Edit,Write,Agent,{GUARD_TOOL}*"]
        self.process = subprocess.Popen(
            [program, *streaming, *allowed, "--session-id", self.id, *options],
            cwd=cwd,
            env={**env, **self.api.env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
        )
        threading.Thread(target=self.follow, daemon=True).start()
        self.type(prompt)

    def follow(self):
        with self.process.stdout as lines:
            for line in lines:
                self.output.append(line)
                if line.startswith("{") and json.loads(line).get("type") == "result":
                    self.turns.put(line)
        for speaker in (self, *self.subagents.values()):
            speaker.inbox.put(None)

    def speaker_of(self, request):
        task = "".join(texts_in(request["messages"][0]["content"]))
        return next((speaker for mark, speaker in self.subagents.items() if mark in task), self)

    def type(self, text):
        print(json.dumps({"type": "user", "message": {"role": "user", "content": text}}), file=self.process.stdin)
        self.process.stdin.flush()

    def end_turn(self):
        self.outbox.put(["Done."])
        self.turns.get(timeout=PATIENCE)

    def prompt(self, text):
        self.end_turn()
        self.type(text)
        return self.listen()

    def clear(self):
        self.end_turn()
        self.type("/clear")
        self.turns.get(timeout=PATIENCE)
        self.type("Go on.")
        return self.listen()

    def subagent(self, background=True):
        mark = f"task-{uuid.uuid4().hex}"
        speaker = self.subagents[mark] = Speaker(self.cwd, self.output)
        given = {"description": "Help", "prompt": mark, "subagent_type": "general-purpose"}
        self.outbox.put([("Agent", {**given, "run_in_background": background})])
        if background:
            self.listen()
        speaker.listen()
        return speaker

    def interrupt(self):
        """As the Escape key does, and then a new prompt."""
        request = {"type": "control_request", "request_id": "1", "request": {"subtype": "interrupt"}}
        print(json.dumps(request), file=self.process.stdin, flush=True)
        self.turns.get(timeout=PATIENCE)
        self.type("Go on.")
        return self.listen()

    def exit(self):
        self.end_turn()
        self.process.stdin.close()
        assert self.process.wait(PATIENCE) == 0

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        self.kill()
        self.process.stdin.close()
        for speaker in (self, *self.subagents.values()):
            speaker.outbox.put(["Done."])
        self.api.close()


class ClaudeCode:
    """Claude Code as installed on a World's machine."""

    def __init__(self, world):
        self.program = claude_program()
        if not self.program:
            reason = "the pinned Claude Code is not installed: `python3 tests/run.py` installs it, with npm"
            (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
        self.world, self.started, self.api = world, [], Api()
        self.settings = world.home / ".claude/settings.json"
        self.settings.parent.mkdir()
        scratch = world.folder / "tmp"
        scratch.mkdir()
        world.script("python3", f'exec {shlex.quote(sys.executable)} "$@"')
        self.env = {
            **world.env,
            **dict.fromkeys(["TMPDIR", "TEMP", "TMP", "CLAUDE_CODE_TMPDIR", "XDG_RUNTIME_DIR"], str(scratch)),
            **({"COLLISION_GUARD_PYTHON": sys.executable} if os.name == "nt" else {"SHELL": "/bin/bash"}),
            **self.api.env,
            "ANTHROPIC_API_KEY": "dummy",
            "ENABLE_TOOL_SEARCH": "false",  # so that a request lists every tool
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "DISABLE_AUTOUPDATER": "1",
        }

    def run(self, *words, cwd=None):
        done = subprocess.run(
            [self.program, *words],
            cwd=cwd or self.world.folder,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=PATIENCE,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def sessions(self, count, *options, prompt="Go."):
        """They start side by side. `opening` is what each one's model is shown first."""
        sessions = [Session(self.program, self.env, self.world.root, options, prompt) for _ in range(count)]
        self.started += sessions
        for session in sessions:
            session.opening = session.listen()
        return sessions

    def session(self, *options, **more):
        return self.sessions(1, *options, **more)[0]

    def close(self):
        for session in self.started:
            session.close()
        self.api.close()
