"""Runs `python -c CODE WORD...` as a fork of a Python that has already imported the guard.

The suite starts the guard thousands of times, and to start Python takes several times as long as a hook's work.
A fork is still a process of its own, with its own folder, environment and streams, and it enters by `main`.
Tests of the wiring, of the package and in real Claude Code start Python itself, as all do if TEST_NO_FORKS is set.
"""

import atexit
import functools
import json
import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import suppress

FORKS = sys.platform == "linux" and not os.environ.get("TEST_NO_FORKS")
PATIENCE = 120  # seconds
READ_AT_START = ("LANG", "LC_ALL", "LC_CTYPE", "TZ", "LD_LIBRARY_PATH")  # each set of values needs an origin of its own

# The origin forks a process for each request, and reports its pid and later how it ended. A host runs the code in a
# child of its own or, given none, waits for the end of its input. What each fork would set up anew is set up once.
ORIGIN = """
import ast, bisect, contextlib, difflib, fcntl, fnmatch, gc, json, os, select, shlex, shutil, signal, socket
import subprocess, sys, tempfile, textwrap, threading, unicodedata
sys.path.append(sys.argv[1])
import collision_guard as guard
guard.parse_arguments(["status"]), guard.Parser('a "$b" >c', guard.Budget()).whole(), guard.program_table()
gc.freeze()
requests, reports = socket.socket(fileno=os.dup(0)), {}
def reap():
    for pid in list(reports):
        ended, status = os.waitpid(pid, os.WNOHANG)
        if ended:
            with contextlib.suppress(BrokenPipeError), open(reports.pop(pid), "w") as file:
                print(os.waitstatus_to_exitcode(status), file=file)
endings, wakeup = socket.socketpair()
wakeup.setblocking(False)
signal.set_wakeup_fd(wakeup.fileno())
signal.signal(signal.SIGCHLD, lambda *_: None)
while True:
    if endings in select.select([requests, endings], [], [])[0]:
        endings.recv(1000)
        reap()
        continue
    request, streams, *_ = socket.recv_fds(requests, 1 << 16, 5)
    if not request:
        os._exit(0)
    *standard, details, report = streams
    if not (pid := os.fork()):
        break
    reports[pid] = report
    os.write(report, b"%d\\n" % pid)
    for stream in *standard, details:
        os.close(stream)
signal.set_wakeup_fd(-1)
signal.signal(signal.SIGCHLD, signal.SIG_DFL)
for number, stream in enumerate(standard):
    os.dup2(stream, number)
with open(details) as file:
    words, cwd, env, is_host = json.load(file)
for stream in requests.detach(), endings.detach(), wakeup.detach(), report, *standard, *reports.values():
    os.close(stream)
os.chdir(cwd)
os.environ.clear()
os.environ.update(env)
if not words:
    sys.stdin.read()
    os._exit(0)
if is_host and os.fork():
    os.wait()
    os._exit(0)
sys.argv = ["-c", *words[1:]]
try:
    exec(words[0], {"__name__": "__main__"})
except SystemExit as end:
    if not isinstance(end.code, int):
        raise
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(end.code)
"""


@functools.cache
def origin(python, options, folder, variables):
    """The socket of a process that has imported the guard in that folder. It ends when this process does."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs, tempfile.TemporaryFile() as output:  # so that its streams are set up as for files, and not a terminal
        command = [python, options, "-c", ORIGIN, folder]
        process = subprocess.Popen(command, stdin=theirs, stdout=output, stderr=output, env=dict(variables))
    atexit.register(lambda: (ours.close(), process.wait()))
    return ours


class Fork:
    """Like a Popen for that command, which is `World.command`'s, or for its host. An `idle` host does not run it."""

    def __init__(self, command, cwd, env, streams, is_host=False, idle=False):
        python, options, _, code, folder, *words = command
        variables = tuple((name, env[name]) for name in READ_AT_START if name in env)
        ours, theirs = os.pipe()
        with tempfile.TemporaryFile("w+") as details:
            json.dump([[] if idle else [code, folder, *words], str(cwd), env, is_host], details)
            details.seek(0)
            socket.send_fds(origin(python, options, folder, variables), [b"."], [*streams, details.fileno(), theirs])
        os.close(theirs)
        self.report = open(ours, "rb", buffering=0)
        self.pid, self.returncode = int(self.report.readline()), None

    def kill(self):
        if not self.report.closed:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGKILL)

    def wait(self, timeout=PATIENCE):
        if not self.report.closed:
            assert select.select([self.report], [], [], timeout)[0], "the guard hangs"
            with self.report:
                self.returncode = int(self.report.readline())
        return self.returncode


def forked_host(command, cwd, env, idle):
    """With pipes to and from its child."""
    (reads, stdin), (stdout, writes) = os.pipe(), os.pipe()
    host = Fork(command, cwd, env, [reads, writes, 2], True, idle)
    os.close(reads)
    os.close(writes)
    host.stdin, host.stdout = open(stdin, "wb"), open(stdout, "rb")
    return host


def forked_run(command, cwd, env, text):
    """Like subprocess.run with text in and out. The output goes through pipes, which no full disk stops."""
    (out, child_out), (err, child_err) = os.pipe(), os.pipe()
    with tempfile.TemporaryFile("w+", encoding="utf-8") as stdin:
        stdin.write(text)
        stdin.seek(0)
        process = Fork(command, cwd, env, [stdin.fileno(), child_out, child_err])
    os.close(child_out)
    os.close(child_err)
    received, unfinished = {out: b"", err: b""}, [out, err]
    while unfinished:
        ready = select.select(unfinished, [], [], PATIENCE)[0]
        assert ready, "the guard hangs"
        received[ready[0]] += (data := os.read(ready[0], 1 << 20))
        if not data:
            unfinished.remove(ready[0])
            os.close(ready[0])
    texts = (data.decode().replace("\r\n", "\n") for data in received.values())
    return subprocess.CompletedProcess(command, process.wait(), *texts)
