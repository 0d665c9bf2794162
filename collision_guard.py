#!/usr/bin/env python3
"""Collision Guard: stops coding-agent sessions on one machine from undoing each other's work.

    payload -> Call -> Plan of Effects -> one transaction around decide() -> Verdict -> reply

Each section has one job and uses only those above it. The one exception is `$(...)`, for which Shell words calls
Shell flow.

Ground     Types, Hosts, Keys, Files, Streams, Checkouts
Reading    Shell syntax, Arguments, Shell words, Shell flow, Shell builtins, File programs, Patches and archives,
           Formatters, Inline code, List programs, Services, Program table, PowerShell, Git, Tool meaning
Deciding   Liveness, Records, Rules, Ledger, Log, Rescue, Wording
Acting     Actors, Settling, Watching, Checking, Upkeep, Events
Doors      Payloads, Wiring, Board, Self-test, Requests, Sharing, Restoring, Commands, Server, Entry

A command hook pays for every import on every tool call, so a module that only some calls need is imported where it
is used, and no regular expression is compiled before it is needed.
"""

from __future__ import annotations

import json
import os
import re
import sqlite3
import stat
import sys
import time
import zlib

if sys.hexversion < 0x030900F0:
    sys.exit("Collision Guard needs Python 3.9 or newer.")

TYPE_CHECKING = False  # importing typing would cost each command hook 4 ms
if TYPE_CHECKING:
    import ast
    from collections.abc import Callable, Iterable, Iterator, Sequence
    from typing import Any, BinaryIO, TypeVar

    R = TypeVar("R", bound="Row")
    T = TypeVar("T")
    Part = tuple[str, Any, bool]  # kind, value, whether it stood in quotes
    Word = list[Part]
    Program = Callable[["Shell", "Run"], "Output | None"]

__version__ = "0.1.0"

# ======================================================================================================================
# Types: the limits, the settings, and the values that pass between sections
# ======================================================================================================================

WINDOWS = sys.platform == "win32"
MACOS = sys.platform == "darwin"
MINUTE, HOUR, DAY, MB = 60, 3600, 86400, 1 << 20

MAX_WAIT = 1.9  # seconds for one hook call, all its waits together
MAX_PAYLOAD = 8 * MB
MAX_COMMAND = MB
MAX_SCRIPT = MB // 8  # inline Python or JavaScript
MAX_NESTING = 40
MAX_STEPS = 2_000_000  # of reading one call: tokens, folder entries, text made by expansion
MAX_FILES = 5000  # that one call names
MAX_COPY = 10 * MB
SMALL_FOLDER = 200  # files
MAX_UNKNOWN = 200  # files that one git command is followed in, beside those that the ledger knows

UNKNOWN = "\0"  # stands for text that only running the command would tell; no real argument can hold it

# What a call does to a file, from the mildest to the most destructive, and to anything else.
FILE_HOWS = READ, EDIT, MOVE, REVERT, REPLACE, REMOVE = "read", "edit", "move", "revert", "replace", "remove"
START, STOP, RESTART, CHANGE, TOUCH = "start", "stop", "restart", "change", "touch"

# Why a call is denied. Those from DISCARD on are the rows of the git table in docs/rules.md.
HELD, STALE, STOPPED = "held", "stale", "stopped"
DISCARD, TAKE, HEAD, REWRITE, STASH, COMMIT, WORKTREE = (
    "discard", "take", "head", "rewrite", "stash", "commit", "worktree",
)  # fmt: skip

# Whether a call may write a file after its host has reported its end.
NEVER, ONCE, OFTEN = 0, 1, 2

# Events, whatever a host calls them.
BEGIN, PROMPT, BEFORE, AFTER, BATCH, AGENT_END, END = "begin", "prompt", "before", "after", "batch", "agent-end", "end"


class Unchecked(Exception):
    """The call is past a limit or cannot be read. It passes, with a line in the log."""


class Refusal(Exception):
    """A command cannot do what was asked. The text names the cause."""


def check_length(command: str) -> None:
    if len(command) > MAX_COMMAND:
        raise Unchecked(f"a command longer than {MAX_COMMAND // MB} MB")


def check_depth(depth: int) -> None:
    if depth > MAX_NESTING:
        raise Unchecked(f"nested deeper than {MAX_NESTING}")


class Budget:
    """The time and work that one call may still use."""

    def __init__(self, seconds: float = MAX_WAIT) -> None:
        self.deadline = time.monotonic() + seconds
        self.steps = 0
        self.checkpoint = 1000

    def seconds(self) -> float:
        return max(0.0, self.deadline - time.monotonic())

    def spend(self, steps: int = 1) -> None:
        self.steps += steps
        if self.steps > self.checkpoint:
            self.checkpoint = self.steps + 1000
            if self.steps > MAX_STEPS or not self.seconds():
                raise Unchecked("too much to read")


class Settings:
    """The COLLISION_GUARD_* variables. `bad` names each one whose value gave way to the default."""

    def __init__(self) -> None:
        self.bad: list[str] = []
        home = self.read("HOME", "", lambda value: os.path.isabs(os.path.expanduser(value)), "an absolute path")
        self.home = os.path.realpath(os.path.expanduser(home) or default_home()).replace(os.sep, "/")
        self.ttl = MINUTE * float(self.read("TTL_MINUTES", "45", is_minutes, "a number above 0"))
        self.mode = self.read(
            "MODE", "deny", lambda v: v.lower() in ("deny", "warn", "off"), "deny, warn or off"
        ).lower()
        globs = os.environ.get("COLLISION_GUARD_IGNORE", "").split(",")
        self.ignore = [os.path.expanduser(glob.strip()) for glob in globs if glob.strip()]

    def read(self, name: str, default: str, is_good: Callable[[str], bool], wanted: str) -> str:
        value = os.environ.get("COLLISION_GUARD_" + name, "").strip()
        if value and not is_good(value):
            self.bad.append(f"COLLISION_GUARD_{name} is {quoted(value)}, not {wanted}; the default is in use.")
            return default
        return value or default


def is_minutes(text: str) -> bool:
    return len(text) < 9 and text.replace(".", "", 1).isdecimal() and float(text) > 0


def default_home() -> str:
    base = os.environ.get("LOCALAPPDATA" if WINDOWS else "XDG_STATE_HOME", "")
    if not os.path.isabs(base):
        base = os.path.expanduser("~/AppData/Local" if WINDOWS else "~/.local/state")
    return os.path.join(base, "collision-guard")


class Call:
    """One hook event, in terms that every host shares."""

    agent = tool = id = ""
    pid = 0
    failed = False
    detached = False  # its command runs in the background
    cleared = False  # the session takes the place of its process's earlier ones
    hears = True  # context sent in reply to this event reaches the model
    door = "command"  # or "server"; or "standby", which sees no reads and no ends of calls

    def __init__(self, host: str, event: str, session: str, cwd: str) -> None:
        self.host, self.event, self.session, self.cwd = host, event, session, cwd
        self.input: dict[str, Any] = {}

    def fingerprint(self) -> str:
        """The same for a call and its repetition."""
        essence = {name: value for name, value in self.input.items() if name not in ("description", "timeout")}
        return checksum(json.dumps([self.tool, essence], sort_keys=True).encode())


class Effect:
    """One thing that a call does to one resource."""

    row = HELD  # the rule that judges it
    claims = True
    covers: Callable[[str], bool] | None = None  # for a sweep: which paths, relative to its folder, it reaches
    later = NEVER
    swept = False  # the call did not name this file
    position = 0  # which of the command's programs does it; only the last one decides the exit status
    others: Sequence[str] = ()  # more keys that bear on it, such as the whole stash list
    manager = ""  # of a service, if that manager can start or stop all of its services at once

    def __init__(self, how: str, path: str, key: str) -> None:
        self.how, self.path, self.key = how, path, key


class Plan:
    """Everything that a call is taken to do."""

    def __init__(self, settings: Settings, budget: Budget) -> None:
        self.settings, self.budget = settings, budget
        self.effects: dict[tuple[str, str], Effect] = {}
        self.sweeps: list[Effect] = []
        self.reads: dict[str, str] = {}
        self.git: list[tuple[str, list[str], str]] = []  # folder, arguments, standard input
        self.opaque = False  # it runs something that may write files which its text does not name
        self.background = False
        self.later = NEVER  # for the part of the command that is being read
        self.programs = 0
        self.folder = ""  # where its first opaque program runs
        self.makes: list[tuple[str, str]] = []  # COMMIT or STASH, and the checkout, for each command that may make one
        self.asks = ""  # a tool that matters though it changes no file, or a checksum of a guard command's arguments


class Verdict:
    def __init__(self, denial: str = "", notes: Iterable[str] = ()) -> None:
        self.denial, self.notes = denial, list(notes)


def checksum(data: bytes) -> str:
    """Tells versions of one file apart. It is never a name or a proof, so it need not pay for importing hashlib."""
    return f"{len(data):x}-{zlib.crc32(data):08x}{zlib.adler32(data):08x}"


def first(items: Iterable[T], count: int) -> list[T]:
    return [item for _, item in zip(range(count), items)]


def escaped(text: str, most: int = 200) -> str:
    """Foreign text as one visible line."""
    cut = text if len(text) <= most else text[: most - 3] + "..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in cut)


def quoted(text: str, most: int = 200) -> str:
    """Foreign text as a quotation that it cannot close, nor can it close a tag that the host puts around it."""
    return '"' + escaped(text, most).replace('"', '\\"').replace("</", "<\\/") + '"'


def checked_id(text: str) -> str:
    blanks = "\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\uffa0"  # Python calls these printable
    invisible = any(c in blanks or "\ufe00" <= c <= "\ufe0f" or "\U000e0100" <= c <= "\U000e01ef" for c in text[:129])
    if not text.strip() or len(text) > 128 or not text.isprintable() or invisible:
        raise Refusal(f"an id must be 1 to 128 visible characters, not {text[:140]!a}")
    return text


# ======================================================================================================================
# Hosts: all that differs from one coding agent to the next, except the shape of its payloads and replies
# ======================================================================================================================

PERSON = "person"  # in place of a host, for someone at a terminal
CLAUDE_EVENTS = {
    "SessionStart": BEGIN, "UserPromptSubmit": PROMPT, "PreToolUse": BEFORE, "PostToolUse": AFTER,
    "PostToolUseFailure": AFTER, "PostToolBatch": BATCH, "SubagentStop": AGENT_END, "SessionEnd": END,
}  # fmt: skip


class Host:
    title = ""
    hears = ""  # the events whose added context reaches the model
    tools = ""  # a pattern for the tools that may write
    waits = ""  # and for the others that may take long, before which a batch's earlier writes are to be settled
    reader = ""  # its tool for reading a file
    processes = ""  # what its process may be named, where it does not give its pid
    session = ""  # the variable that names the session in its shell commands
    resume = ""  # the command that takes up a stopped session
    settings = ""  # the file that `install` changes
    folder = ""  # the variable that moves that file's folder
    home = ""  # the variable that takes the place of the home folder
    after = ""  # what the person must do after `install`

    def __init__(self, events: dict[str, str], **columns: str) -> None:
        self.events = events
        vars(self).update(columns)


HOSTS = {
    "claude": Host(
        CLAUDE_EVENTS,
        title="Claude Code",
        hears="SessionStart UserPromptSubmit PreToolUse PostToolUse PostToolUseFailure PostToolBatch",
        tools="Edit|MultiEdit|Write|NotebookEdit|Bash|PowerShell|Monitor|Shell|Delete|apply_patch|Agent|TaskStop|mcp__.*",
        waits="AskUserQuestion|ExitPlanMode|WebFetch|WebSearch|Skill|TaskOutput",
        reader="Read",
        session="CLAUDE_CODE_SESSION_ID",
        resume="claude --resume",
        settings=".claude/settings.json",
        folder="CLAUDE_CONFIG_DIR",
        after="Restart running sessions to be sure that they load it.",
    ),
    "codex": Host(
        {"SessionStart": BEGIN, "UserPromptSubmit": PROMPT, "PreToolUse": BEFORE, "PostToolUse": AFTER,
         "Stop": PROMPT, "SubagentStop": AGENT_END, "SessionEnd": END},
        title="Codex",
        hears="SessionStart UserPromptSubmit PreToolUse PostToolUse",
        tools="apply_patch|Bash|mcp__.*",
        processes="codex",
        session="CODEX_SESSION_ID",
        resume="codex resume",
        settings=".codex/hooks.json",
        folder="CODEX_HOME",
        after="Codex runs a hook only once you approve it: start Codex, type /hooks, and approve these.",
    ),
    "gemini": Host(
        {"SessionStart": BEGIN, "BeforeAgent": PROMPT, "BeforeTool": BEFORE, "AfterTool": AFTER, "SessionEnd": END},
        title="Gemini CLI",
        hears="SessionStart BeforeAgent AfterTool",
        tools="write_file|replace|run_shell_command|mcp_.*",
        reader="read_file",
        processes="node gemini MainThread",
        resume="gemini --resume",
        settings=".gemini/settings.json",
        home="GEMINI_CLI_HOME",
        after="Restart Gemini CLI. It loads a project's hooks only in a folder that you have trusted.",
    ),
    "cursor": Host(
        {**CLAUDE_EVENTS, **{name[0].lower() + name[1:]: event for name, event in CLAUDE_EVENTS.items()},
         "beforeSubmitPrompt": PROMPT},
        title="Cursor",
        hears="sessionStart SessionStart postToolUse PostToolUse",
    ),
    "other": Host({}),  # one that loaded Claude Code's hooks unasked, and whose contract is not known
}  # fmt: skip


def host_row(name: str) -> Host:
    """The ledger may name a person, or a host that only a later release knows."""
    return HOSTS.get(name, HOSTS["other"])


def settings_folder(name: str) -> str:
    host = HOSTS[name]
    usual = os.path.join(os.environ.get(host.home) or "~", os.path.dirname(host.settings))
    return os.path.expanduser(os.environ.get(host.folder) or usual)


# ======================================================================================================================
# Keys: one name for each resource. Paths are absolute and use forward slashes on every system.
# ======================================================================================================================


def absolute(path: str, cwd: str) -> str:
    """`path` as seen from `cwd`, or "" if that cannot be known. `..` stays, since a symlink may come before it."""
    if WINDOWS:
        import ntpath

        path = re.sub(
            r"^(?:/cygdrive)?/([a-zA-Z])(?:/|$)",
            r"\1:/",
            path.replace("\\", "/").replace("//?/UNC/", "//").removeprefix("//?/"),
        )
        path = path and ntpath.join(cwd, path).replace("\\", "/")
    elif path and not path.startswith("/"):
        path = f"{cwd.rstrip('/')}/{path}" if cwd else ""
    possible = len(path) <= 4096 and (path.isprintable() or not re.search("[\0\ud800-\udc7f\udd00-\udfff]", path))
    return path if possible and is_file_key(path) else ""


def from_home(path: str) -> str:
    return os.path.expanduser("~") + path[1:] if path[:2] in ("~", "~/", "~\\") else path


def real_path(path: str, follow: bool = True) -> str:
    """Without `follow`, a final symlink is itself the file, as it is to `rm`."""
    if not follow and os.path.islink(path):
        return f"{real_path(os.path.dirname(path)).rstrip('/')}/{os.path.basename(path)}"
    real = os.path.realpath(path)
    return real.replace("\\", "/") if WINDOWS else real


def ignores_case(path: str) -> bool:
    """Asks the volume, by respelling the nearest part of the path that exists."""
    if WINDOWS:
        return True
    if not MACOS and not re.match(r"/mnt/[a-z]/", path):  # WSL mounts the Windows drives there
        return False
    for known in (path, *folders_above(path)):
        folder, name = os.path.split(known)
        status = status_of(known)
        if status and name != name.swapcase():
            other = status_of(os.path.join(folder, name.swapcase()))
            return other is not None and other.st_ino == status.st_ino
    return False


def key_of(real: str) -> str:
    if MACOS and not real.isascii():
        import unicodedata

        real = unicodedata.normalize("NFC", real)
    return real.lower() if ignores_case(real) else real


def is_file_key(key: str) -> bool:
    return key.startswith("/") or (WINDOWS and key[1:3] == ":/")


def is_beneath(key: str, folder: str) -> bool:
    return key == folder or key.startswith(folder.rstrip("/") + "/")


def folders_above(key: str) -> list[str]:
    """Nearest first."""
    folders = []
    while key := key.rpartition("/")[0]:
        folders.append(key)
    return folders


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (OSError, ValueError):
        return None


def matches(name: str, pattern: str) -> bool:
    """A shell pattern, in which `*` also crosses slashes."""
    if not any(char in pattern for char in "*?["):
        return name == pattern
    import fnmatch

    try:
        return len(pattern) < 1000 and fnmatch.fnmatchcase(name, pattern.replace("[^", "[!"))
    except re.error:  # Python 3.9, on a backward range such as the one in `[user-id]`
        return False


def matches_any(path: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern matches a run of the path's parts: `*.log`, `build` and `src/gen/**` all work anywhere."""
    whole = f"/{path.lstrip('/')}/"
    return any(
        matches(whole, "*/" + pattern.replace("\\", "/").removeprefix("./").removeprefix("**/").strip("/") + "/*")
        for pattern in patterns
    )


def is_guarded(real: str, settings: Settings) -> bool:
    if real.startswith(("/dev/", "/proc/", "/sys/", "//./")) and not real.startswith("/dev/shm/"):
        return False
    if WINDOWS and real.lower().endswith(("/nul", ":/dev/null", ":/dev/stdout", ":/dev/stderr")):
        return False
    status = status_of(real)
    if status and stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
        return False
    return not is_beneath(real, settings.home) and not matches_any(real, settings.ignore)


def add_effect(plan: Plan, effect: Effect) -> None:
    """Of two effects on one file the more destructive stands, and of two on one service the later."""
    earlier = plan.effects.get((effect.key, effect.row))
    effect.later = OFTEN if earlier and (plan.later or earlier.later) else plan.later
    if earlier and earlier.how in FILE_HOWS and effect.how in FILE_HOWS:
        effect.how = max(earlier.how, effect.how, key=FILE_HOWS.index)
        effect.claims = effect.claims or earlier.claims
    elif earlier and earlier.how == STOP and effect.how == START:
        effect.how = RESTART
    plan.effects[effect.key, effect.row] = effect


def add_object(plan: Plan, row: str, name: str, key: str, others: Sequence[str] = ()) -> Effect:
    """Something that a rule must judge, though nothing is claimed or changed in it."""
    effect = Effect(TOUCH, name, key)
    effect.row, effect.claims, effect.others = row, False, others
    add_effect(plan, effect)
    return effect


def add_file(plan: Plan, how: str, path: str, follow: bool = True, covers: Callable[[str], bool] | None = None) -> None:
    """Notes what a call does to a path. A folder counts only with `covers`, as a sweep."""
    if not path:
        return
    plan.budget.spend(20)
    if len(plan.effects) + len(plan.sweeps) > MAX_FILES:
        raise Unchecked(f"more than {MAX_FILES} files")
    if path.startswith(("/dev/", "/proc/")) and not is_guarded(path, plan.settings):
        return  # before it is resolved: /dev/stdout would lead to the guard's own output
    real = real_path(path, follow)
    if not is_guarded(real, plan.settings):
        return
    effect = Effect(how, real, key_of(real))
    if os.path.isdir(real) and not os.path.islink(real):
        if covers:
            effect.covers, effect.claims = covers, False
            plan.sweeps.append(effect)
    elif how != READ:
        add_effect(plan, effect)
    elif len(plan.reads) < MAX_FILES:
        plan.reads[effect.key] = real


def everything(_path: str) -> bool:
    return True


# ======================================================================================================================
# Files: bounded reading, private and atomic writing, and telling that a file changed
# ======================================================================================================================

ABSENT = "absent"  # the stamp and digest of a file that is not there
CACHES = (".git", ".hg", "node_modules", "__pycache__", ".venv", ".tox", ".mypy_cache", ".pytest_cache", ".ruff_cache")


def read_bytes(path: str, most: int = MAX_COPY) -> bytes | None:
    """The content of a regular file of at most `most` bytes. A FIFO is never opened."""
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_size > most:
            return None
        with open(path, "rb", buffering=0) as file:
            return file.read()
    except (OSError, ValueError):
        return None


def read_text(path: str, most: int = MAX_COMMAND) -> str:
    return (read_bytes(path, most) or b"").decode("utf-8", "surrogateescape")


def open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def write_private(path: str, data: bytes, durable: bool = False) -> None:
    """Leaves no part of a file behind on a full disk."""
    try:
        with open(path, "wb", opener=open_private) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
    except OSError:
        remove_file(path)
        raise


def replace_file(path: str, data: bytes, mode: int = 0o600) -> None:
    """All or nothing, and on disk when it returns."""
    draft = os.path.join(os.path.dirname(path), f".collision-guard-{os.urandom(4).hex()}")
    try:
        if stat.S_ISLNK(mode):
            os.symlink(os.fsdecode(data), draft)
        else:
            write_private(draft, data, durable=True)
            os.chmod(draft, stat.S_IMODE(mode))
        os.replace(draft, path)
    finally:
        remove_file(draft)
    sync_folder(os.path.dirname(path))


def sync_folder(folder: str) -> None:
    if not WINDOWS:  # which cannot open a folder
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def remove_file(path: str) -> None:
    try:
        os.unlink(path)
    except FileNotFoundError:
        pass


def remove_folder(folder: str) -> None:
    import shutil

    shutil.rmtree(folder, ignore_errors=True)


def names_in(folder: str) -> list[str]:
    return os.listdir(folder) if os.path.isdir(folder) else []


def older_than(folder: str, horizon: float) -> list[str]:
    states = ((name, status_of(f"{folder}/{name}")) for name in names_in(folder))
    return [name for name, status in states if status and status.st_mtime < horizon]


def change_time(status: os.stat_result) -> int:
    return status.st_mtime_ns if WINDOWS else status.st_ctime_ns


def stamp_of(status: os.stat_result | None) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}" if status else ABSENT


def touch(path: str) -> int:
    """Marks a file in the state folder and returns the time by the disk's clock, which is coarser than Python's."""
    try:
        os.utime(path)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        write_private(path, b"")
    return change_time(os.stat(path))


class Version:
    """A file as it is now. Past `most` bytes it has no `data`, and its stamp stands in for the digest."""

    def __init__(self, path: str, most: int = MAX_COPY) -> None:
        status = status_of(path)
        self.path, self.stamp = path, stamp_of(status)
        self.size, self.mode = (status.st_size, status.st_mode) if status else (0, 0)
        self.data = os.fsencode(os.readlink(path)) if stat.S_ISLNK(self.mode) else read_bytes(path, most)
        self.digest = self.stamp if self.data is None else checksum(self.data)
        self.exists = status is not None
        # A removal leaves its time on the nearest folder that is still there.
        timed = status or next(filter(None, map(status_of, folders_above(path))), None)
        self.changed = change_time(timed) if timed else 0

    def differs(self, stamp: str, digest: str) -> bool:
        comparable = self.data is not None and digest != stamp
        return self.digest != digest if comparable else self.stamp != stamp


def entries_of(folder: str, budget: Budget) -> list[os.DirEntry[str]]:
    entries = []
    try:
        with os.scandir(folder) as found:
            for entry in found:
                budget.spend(10)
                entries.append(entry)
    except (OSError, ValueError):
        pass
    return sorted(entries, key=lambda entry: entry.name)


def files_beneath(folder: str, budget: Budget, skip: Sequence[str] = CACHES) -> Iterator[str]:
    """Paths relative to `folder`. Symlinks are listed and never followed."""
    waiting = [""]
    while waiting:
        inner = waiting.pop()
        for entry in entries_of(f"{folder}/{inner}", budget):
            if not entry.is_dir(follow_symlinks=False):
                yield inner + entry.name
            elif entry.name not in skip:
                waiting.append(f"{inner}{entry.name}/")


def small_folder(folder: str, budget: Budget) -> list[str]:
    """Its files, unless there are too many to follow one by one or it is a cache."""
    names = first(files_beneath(folder, budget), SMALL_FOLDER + 1) if os.path.basename(folder) not in CACHES else []
    return names if len(names) <= SMALL_FOLDER else []


# ======================================================================================================================
# Streams: what this process prints, and what another one does
# ======================================================================================================================


def emit(text: str, stream: int = 1) -> None:
    """As UTF-8 bytes, whatever the locale."""
    output = (sys.stdout if stream == 1 else sys.stderr).buffer
    output.write(text.encode("utf-8", "backslashreplace") + b"\n" if text else b"")
    output.flush()


def output_of(command: Sequence[str], environment: dict[str, str], seconds: float) -> str:
    """What a program prints, or "" if it fails. A timer ends it: subprocess's own timeout waits by polling."""
    import signal
    import subprocess
    import threading

    def kill() -> None:
        if sys.platform == "win32":
            process.kill()
        elif process.returncode is None:  # the whole group: the child of a wrapper script holds the pipe too
            os.killpg(process.pid, signal.SIGKILL)

    quiet, pipe = subprocess.DEVNULL, subprocess.PIPE
    process = subprocess.Popen(command, stdin=quiet, stdout=pipe, stderr=quiet, env=environment, start_new_session=True)
    with process:
        began, timer = time.monotonic(), threading.Timer(seconds, kill)
        timer.start()
        data = process.communicate()[0]
        timer.cancel()
    if process.returncode and time.monotonic() - began >= seconds:
        raise TimeoutError(f"{command[0]} took too long")
    return "" if process.returncode else os.fsdecode(data)


# ======================================================================================================================
# Checkouts: what can be read from a git folder without starting git
# ======================================================================================================================


class Checkout:
    def __init__(self, root: str, git_dir: str) -> None:
        self.root, self.git_dir = root, git_dir
        shared = read_text(git_dir + "/commondir").strip()
        self.common = real_path(absolute(shared, git_dir)) if shared else git_dir
        self.objects: dict[str, bytes] = {}
        self.made: list[tuple[str, int]] | None = None

    def key(self) -> str:
        return "checkout:" + key_of(self.root)

    def branch(self) -> str:
        head = read_text(self.git_dir + "/HEAD").strip()
        name = head.removeprefix("ref: refs/heads/") if head.startswith("ref: ") else head[:7]
        return "" if name == ".invalid" else name  # a repository in the reftable format keeps it elsewhere

    def name_of(self, path: str) -> str:
        return path[len(self.root) + 1 :]

    def object_path(self, name: str) -> str:
        return f"{self.common}/objects/{name[:2]}/{name[2:]}"

    def stored_since(self, name: str, moment: int) -> bool:
        """Git writes a new object as a loose file, and renews that file's time when it is added again."""
        status = status_of(self.object_path(name))
        return status is not None and status.st_mtime_ns >= moment

    def loose(self, name: str) -> bytes:
        if name not in self.objects:
            packed = read_bytes(self.object_path(name)) or b""
            self.objects[name] = zlib.decompressobj().decompress(packed, MAX_COPY).partition(b"\0")[2]
        return self.objects[name]

    def blob_in(self, commit: str, path: str) -> str:
        """The path's object in a loose commit; ABSENT if it has none; "" if the way there is packed, and so old."""
        name = self.loose(commit)[5 : 5 + len(commit)].decode("ascii", "replace")
        for part in os.fsencode(self.name_of(path)).split(b"/"):
            tree = self.loose(name)
            if not tree:
                return ""
            labels = (b"%s %s\0" % (mode, part) for mode in (b"100644", b"100755", b"120000", b"40000"))
            label = next((label for label in labels if label in tree), None)
            if not label:
                return ABSENT
            name = tree.partition(label)[2][: len(commit) // 2].hex()
        return name

    def commits(self) -> list[tuple[str, int]]:
        """The latest commits made in this checkout, each with its time, the newest first."""
        if self.made is None:
            lines = read_text(self.git_dir + "/logs/HEAD", MAX_COPY).rsplit("\n", 500)[-500:]
            made = (line for line in reversed(lines) if "\tcommit" in line or "(continue): " in line)
            entries = [line.partition("\t")[0].split() for line in made]
            self.made = [(fields[1], int(fields[-2])) for fields in entries]
        return self.made

    def has_committed(self, path: str, written: int, removed: bool, content: Callable[[], bytes | None]) -> bool:
        """Whether a commit made here took in the path as it was at or after the disk time `written`."""
        log = status_of(self.git_dir + "/logs/HEAD")
        if not log or log.st_mtime_ns < written:
            return False
        for commit, moment in self.commits():
            if not self.loose(commit):  # packed since, as by `git gc`
                return moment > written // 10**9 and self.has_packed(content(), len(commit), written)
            if not self.stored_since(commit, written):
                return False
            blob = self.blob_in(commit, path)
            took_it = blob == ABSENT if removed else len(blob) == len(commit) and self.stored_since(blob, written)
            if took_it:
                return True
        return False

    def has_packed(self, data: bytes | None, digits: int, written: int) -> bool:
        """Whether a pack made since the disk time `written` lists this content. With none to look for, it may."""
        if data is None:
            return True
        name, folder = blob_name(data, digits), self.common + "/objects/pack"
        for pack in set(names_in(folder)) - set(older_than(folder, written / 10**9)):
            if pack.endswith(".idx") and pack not in self.objects:
                self.objects[pack] = read_bytes(f"{folder}/{pack}", 64 * MB) or b""
            if name in self.objects.get(pack, b""):
                return True
        return False

    def had_before(self, data: bytes, written: int) -> bool:
        """Whether this content is in the index from before the disk time `written`, as after `git restore`."""
        name, index = blob_name(data), read_bytes(self.git_dir + "/index", 64 * MB) or b""
        return name in index and not self.stored_since(name.hex(), written)

    def index(self, budget: Budget) -> dict[str, tuple[int, int]]:
        """Each tracked name with the size and time that git last saw, from index versions 2 and 3 (gitformat-index)."""
        data = read_bytes(self.git_dir + "/index", 64 * MB) or b""
        if data[:7] != b"DIRC\0\0\0" or data[7] > 3 or "sha256" in read_text(self.common + "/config"):
            return {}
        entries, at = {}, 12
        for _ in range(int.from_bytes(data[8:12], "big")):
            budget.spend(5)
            start = at + (64 if data[at + 60] & 0x40 else 62)
            end = data.index(b"\0", start)
            size, moment = data[at + 36 : at + 40], data[at + 8 : at + 12]
            entries[os.fsdecode(data[start:end])] = int.from_bytes(size, "big"), int.from_bytes(moment, "big")
            at += (end - at + 8) // 8 * 8
        return entries


def blob_name(data: bytes, digits: int = 40) -> bytes:
    import hashlib

    return hashlib.new(
        "sha1" if digits == 40 else "sha256", b"blob %d\0" % len(data) + data, usedforsecurity=False
    ).digest()


def checkout_of(path: str) -> Checkout | None:
    for folder in (path, *folders_above(path)):
        marker = folder + "/.git"
        if not os.access(marker, os.F_OK):
            continue
        pointer = read_text(marker, 4096)
        git_dir = absolute(pointer[8:].strip(), folder) if pointer.startswith("gitdir: ") else marker
        if os.access(git_dir + "/HEAD", os.F_OK):
            return Checkout(folder, git_dir)
    return None


def select_paths(names: Iterable[str], pathspecs: Sequence[str], checkout: Checkout, cwd: str) -> list[str]:
    """The names, relative to the checkout, that git pathspecs given in `cwd` select."""
    wanted: list[str] = []
    unwanted: list[str] = []
    for spec in pathspecs:
        magic = re.match(r":\([^)]*\)|:[/!^]*:?|", spec)
        words = magic.group() if magic else ""
        base = checkout.root if "/" in words or "top" in words else cwd
        path = absolute(spec[len(words) :] or ".", base)
        real = real_path(path, follow=False) if path else UNKNOWN
        pattern = checkout.name_of(real).replace("**/", "*") if is_beneath(real, checkout.root) else UNKNOWN
        (unwanted if "!" in words or "^" in words or "exclude" in words else wanted).append(pattern)

    def among(patterns: list[str]) -> Callable[[str], bool]:
        exact, globs = set(patterns), [pattern for pattern in patterns if re.search(r"[*?[]", pattern)]
        return lambda name: (
            "" in exact or not exact.isdisjoint((name, *folders_above(name))) or any(matches(name, g) for g in globs)
        )

    is_wanted, is_unwanted = among(wanted or [""]), among(unwanted)
    return [name for name in names if is_wanted(name) and not (unwanted and is_unwanted(name))]


# ======================================================================================================================
# Shell syntax: text to a tree. It knows no command.
# ======================================================================================================================

TEXT, VARIABLE, COMMAND, PROCESS, ARRAY = "text", "variable", "command", "process", "array"
TOKEN = (
    r";;&?|;&|&&|\|\||\|&|&>>?|\d{0,3}(?:<<[<-]?|<[>&]|>[&>|]|[<>](?!\())|[;&|()\n]"
    r"|[a-z{}!\[\]]{1,8}(?=[ \t\n;&|()]|$)|"
)
CLOSERS = (")", "}", ";;", ";;&", ";&", "then", "elif", "else", "fi", "do", "done", "esac")


class Node:
    """`joins[n]` is the operator after `children[n]` in a list."""

    def __init__(self, kind: str, children: Iterable[Node] = (), words: Iterable[Word] = ()) -> None:
        self.kind, self.children, self.words = kind, list(children), list(words)
        self.redirects: list[tuple[str, Word]] = []
        self.joins: list[str] = []


class Parser:
    """Recursive descent in one pass. It forgives a missing keyword, but not a quote that never closes."""

    def __init__(self, text: str, budget: Budget, depth: int = 0) -> None:
        self.text, self.budget, self.depth, self.at = text, budget, depth, 0
        self.heredocs: list[tuple[Word, str, bool, bool]] = []  # body to fill, delimiter, strips tabs, expands

    def take(self, pattern: str) -> str:
        found = re.compile(pattern).match(self.text, self.at)
        self.at = found.end() if found else self.at
        return found.group() if found else ""

    def until(self, closer: str) -> str:
        end = self.text.find(closer, self.at)
        if end < 0:
            raise Unchecked("a quote never closes")
        text, self.at = self.text[self.at : end], end + len(closer)
        return text

    def peek(self) -> str:
        """The operator or possible keyword that comes next, past blanks and a comment."""
        self.budget.spend()
        while self.text.startswith((" ", "\t", "\\\n", "#"), self.at):
            self.take(r"[ \t]+|\\\n|#[^\n]*")
        token = self.take(TOKEN)
        self.at -= len(token)
        return token

    def accept(self, *tokens: str) -> str:
        token = self.peek()
        if token not in tokens:
            return ""
        self.at += len(token)
        if token == "\n":
            self.read_heredocs()
        return token

    def skip_lines(self) -> None:
        while self.accept("\n"):
            pass

    def read_heredocs(self) -> None:
        waiting, self.heredocs = self.heredocs, []
        for body, delimiter, strips, expands in waiting:
            self.budget.spend(len(delimiter) + 20)
            closer = re.compile("\n" + ("\t*" if strips else "") + re.escape(delimiter[:1000]) + r"(?:\n|\Z)")
            end = closer.search(self.text, self.at - 1)  # from the line break before the body
            text = self.text[self.at : end.start() + 1 if end else None]
            text = re.sub(r"(?m)^\t+", "", text) if strips else text
            self.at = end.end() if end else len(self.text)
            body += Parser(text, self.budget, self.depth + 1).in_quotes("") if expands else [(TEXT, text, True)]

    def nested(self, read: Callable[[], T]) -> T:
        self.depth += 1
        check_depth(self.depth)
        result = read()
        self.depth -= 1
        return result

    def whole(self) -> Node:
        node = self.script()
        if self.at < len(self.text):
            raise Unchecked("not shell syntax")
        return node

    def script(self) -> Node:
        node = Node("list")
        while True:
            self.skip_lines()
            if self.peek() in CLOSERS or self.at >= len(self.text):
                return node
            node.children.append(self.pipeline())
            node.joins.append(self.accept("&&", "||", ";", "&") or ";")

    def block(self, *closers: str) -> Node:
        node = self.nested(self.script)
        self.accept(*closers)
        return node

    def pipeline(self) -> Node:
        negated = self.accept("!")
        if self.accept("time"):
            self.take(r" +-p\b")
        commands = [self.command()]
        while self.accept("|", "|&"):
            self.skip_lines()
            commands.append(self.command())
        node = Node("pipe", commands) if len(commands) > 1 else commands[0]
        return Node("not", [node]) if negated else node

    def command(self) -> Node:
        opener = self.accept(*COMPOUNDS)
        node = self.nested(lambda: COMPOUNDS[opener](self, opener)) if opener else Node("simple")
        while True:
            token = self.peek()
            if "<" in token or ">" in token:
                self.redirect(node, token)
            elif token == "(" and len(node.words) == 1 and self.take(r"\( *\)"):
                return self.function_body(node.words[0])
            elif token == "(":
                raise Unchecked("not shell syntax")
            elif opener or token[:1] in (";", "&", "|", ")", "\n") or self.at >= len(self.text):
                return node
            else:
                node.words.append(self.word())

    def redirect(self, node: Node, operator: str) -> None:
        self.at += len(operator)
        self.peek()
        word = self.word()
        if operator.lstrip("0123456789") in ("<<", "<<-"):
            delimiter = "".join(value for kind, value, _ in word if kind == TEXT)
            expands, word = not any(in_quotes for _, _, in_quotes in word), []
            self.heredocs.append((word, delimiter, operator.endswith("-"), expands))
        node.redirects.append((operator, word))

    def group(self, opener: str) -> Node:
        if opener == "(" and self.arithmetic():
            return Node("words")
        return Node("subshell" if opener == "(" else "group", [self.block(")" if opener == "(" else "}")])

    def arithmetic(self) -> bool:
        """Steps over `(...))` if that is what follows an opening parenthesis."""
        start = self.at
        if self.take(r"\(") and self.balanced() and self.take(r"\)"):
            return True
        self.at = start
        return False

    def balanced(self) -> bool:
        level = 1
        while level and (passed := self.take(r"[^()]*[()]")):
            self.budget.spend()
            level += 1 if passed[-1] == "(" else -1
        return not level

    def conditional(self, _opener: str) -> Node:
        children = [self.block("then"), self.block()]
        while self.accept("elif"):
            children += [self.block("then"), self.block()]
        if self.accept("else"):
            children.append(self.block())
        self.accept("fi")
        return Node("if", children)

    def while_loop(self, _opener: str) -> Node:
        return Node("while", [self.block("do"), self.block("done")])

    def for_loop(self, _opener: str) -> Node:
        words: list[Word] = [[], [(TEXT, UNKNOWN, True)]]
        if not (self.accept("(") and self.arithmetic()):
            words = [self.word()]
            self.skip_lines()
            words += self.words() if self.accept("in") else [[(VARIABLE, ("@", "", []), True)]]
        self.block("do")
        return Node("for", [self.block("done")], words)

    def words(self) -> list[Word]:
        words = []
        while self.peek()[:1] not in (";", "&", "|", "(", ")", "\n") and (word := self.word()):
            words.append(word)
        return words

    def case(self, _opener: str) -> Node:
        self.peek()
        node = Node("case", words=[self.word()])
        self.skip_lines()
        self.accept("in")
        while True:
            self.skip_lines()
            if self.accept("esac") or self.at >= len(self.text):
                return node
            self.accept("(")
            patterns = self.words()
            while self.accept("|"):
                patterns += self.words()
            if not self.accept(")"):
                raise Unchecked("not shell syntax")
            node.children.append(Node("arm", [self.block(";;", ";;&", ";&")], patterns))

    def test(self, _opener: str) -> Node:
        """In `[[ ]]`, `>` and `&&` are plain words."""
        words: list[Word] = [[(TEXT, "[[", True)]]
        while not self.accept("]]") and self.at < len(self.text):
            words.append(self.word() or [(TEXT, self.take(r"[\s\S]"), True)])
        return Node("simple", words=words)

    def function(self, _opener: str) -> Node:
        self.peek()
        name = self.word()
        self.take(r" *\( *\)")
        return self.function_body(name)

    def function_body(self, name: Word) -> Node:
        self.skip_lines()
        return Node("function", [self.nested(self.command)], [name])

    def word(self) -> Word:
        parts: Word = []
        while True:
            self.budget.spend()
            plain = self.take(r"[^ \t\n;&|()<>'\"\\$`]*")
            if plain:
                parts.append((TEXT, plain, False))
            char, following = self.text[self.at : self.at + 1], self.text[self.at + 1 : self.at + 2]
            if char and char in "'\"\\$`":
                parts += self.special(False)
            elif char in ("<", ">") and following == "(":
                self.at += 2
                parts.append((PROCESS, self.block(")"), True))
            elif char == "(" and plain.endswith("="):
                parts.append((ARRAY, self.nested(self.array), True))
            elif char == "(" and following != ")" and plain.endswith(("!", "@", "?", "*", "+")):
                self.at += 1
                self.balanced()
                parts.append((TEXT, UNKNOWN, True))  # an extended glob
            else:
                return parts

    def array(self) -> list[Word]:
        self.at += 1
        words = self.words()
        while self.accept("\n"):
            words += self.words()
        self.accept(")")
        return words

    def special(self, in_quotes: bool) -> Word:
        """Reads what starts at a quote, a backslash, a backtick or a dollar."""
        char = self.text[self.at]
        self.at += 1
        if char == "'":
            return [(TEXT, self.until("'"), True)]
        if char == '"':
            return [(TEXT, "", True), *self.nested(lambda: self.in_quotes('"'))]
        if char == "$":
            return self.dollar(in_quotes)
        if char == "`":
            inner = re.sub(r"\\([`\\$])", r"\1", self.take(r"[^`\\]*(?:\\[\s\S][^`\\]*)*"))
            self.until("`")
            return [(COMMAND, self.nested(Parser(inner, self.budget, self.depth + 1).whole), in_quotes)]
        following = self.text[self.at : self.at + 1]
        self.at += len(following)
        kept = "\\" if in_quotes and following not in '$`"\\' else ""
        return [] if following == "\n" else [(TEXT, kept + following, True)]

    def in_quotes(self, closer: str) -> Word:
        """Up to the closing double quote or, in a heredoc, the end."""
        parts: Word = []
        while True:
            self.budget.spend()
            parts.append((TEXT, self.take(r'[^"\\$`]*' if closer else r"[^\\$`]*"), True))
            if self.at >= len(self.text) or self.text[self.at] == closer:
                self.until(closer)
                return parts
            parts += self.special(True)

    def dollar(self, in_quotes: bool) -> Word:
        if self.take(r"\("):
            return [(TEXT, UNKNOWN, True) if self.arithmetic() else (COMMAND, self.block(")"), in_quotes)]
        if self.take(r"\{"):
            return [(VARIABLE, self.nested(lambda: self.braced(in_quotes)), in_quotes)]
        if not in_quotes and self.take("'"):
            text = unescape(self.take(r"[^'\\]*(?:\\[\s\S][^'\\]*)*"))
            self.until("'")
            return [(TEXT, text, True)]
        name = self.take(r"[A-Za-z_]\w*|[\d@*#?$!-]")
        return [(VARIABLE, (name, "", []), in_quotes) if name else (TEXT, "$", True)]

    def braced(self, in_quotes: bool) -> tuple[str, str, Word]:
        """`${name operator word}`"""
        name = self.take(r"[#!]?\w+(?:\[[^\]}]{0,99}\])?|[@*#?$!-]")
        operator = self.take(r":?[-=?+]|##?|%%?|//?|[^}$]")
        parts: Word = []
        while True:
            self.budget.spend()
            parts.append((TEXT, self.take(r'[^}"\\$`]*' if in_quotes else r"[^}'\"\\$`]*"), False))
            if self.at >= len(self.text) or self.text[self.at] == "}":
                self.until("}")
                return name, operator, parts
            parts += self.special(in_quotes)


COMPOUNDS: dict[str, Callable[[Parser, str], Node]] = {
    "(": Parser.group, "{": Parser.group, "if": Parser.conditional, "while": Parser.while_loop,
    "until": Parser.while_loop, "for": Parser.for_loop, "select": Parser.for_loop, "case": Parser.case,
    "[[": Parser.test, "function": Parser.function,
}  # fmt: skip


def unescape(text: str) -> str:
    """Backslash escapes, as `printf`, `$'...'` and JavaScript share them. A numeric one is not worked out."""
    plain = {"n": "\n", "t": "\t", "r": "\r", "0": "\n", "\\": "\\", "'": "'", '"': '"'}  # NUL only ever parts a list
    return re.sub(r"\\(.)", lambda found: plain.get(found[1], UNKNOWN), text)


# ======================================================================================================================
# Arguments: one splitter for every program's options and operands
# ======================================================================================================================


class Args:
    """Options are named with spaces between: "-o --output". Those in `valued` take a value; one written `-i?` takes
    only a value that is attached. With `in_order`, the first operand ends the options, as it does for a wrapper."""

    def __init__(self, words: Sequence[str], valued: str = "", in_order: bool = False) -> None:
        self.options: list[tuple[str, str]] = []
        self.operands: list[str] = []
        self.dashes: int | None = None  # how many operands came before `--`
        takers, rest = valued.split(), iter(words)
        for word in rest:
            if word == "--":
                self.dashes = len(self.operands)
                self.operands += rest
            elif word == "-" or not word.startswith("-"):
                self.operands += [word, *rest] if in_order else [word]
            elif word.startswith("--") or word in takers:
                name, equals, value = word.partition("=")
                self.options.append((name, next(rest, "") if name in takers and not equals else value))
            else:
                self.cluster(word, takers, rest)
        self.names = {name for name, _ in self.options}

    def cluster(self, word: str, takers: list[str], rest: Iterator[str]) -> None:
        for at, letter in enumerate(word[1:64], 2):
            name = "-" + letter
            if name in takers or name + "?" in takers:
                self.options.append((name, word[at:] or (next(rest, "") if name in takers else "")))
                return
            self.options.append((name, ""))

    def values(self, names: str) -> list[str]:
        wanted = names.split()
        return [value for name, value in self.options if name in wanted]

    def has(self, names: str) -> bool:
        return not self.names.isdisjoint(names.split())

    def value(self, names: str, default: str = "") -> str:
        return (self.values(names) or [default])[-1]

    def operand(self, number: int, default: str = "") -> str:
        return self.operands[number] if number < len(self.operands) else default


# ======================================================================================================================
# Shell words: the state of a shell, and what a word becomes in it
# ======================================================================================================================


PLACES = ("TMPDIR", "TEMP", "USERPROFILE", "APPDATA", "LOCALAPPDATA")  # the same for the guard as for the shell


class Output:
    """What a command prints, as far as its text tells. Listings are worked out only if something uses them."""

    def __init__(self, text: str | Callable[[], str] = UNKNOWN, ok: bool | None = None) -> None:
        self.source, self.ok = text, ok
        self.shows: list[str] = []  # files whose content it displays
        self.inputs: set[str] = set()  # files that it was made from

    def text(self) -> str:
        if not isinstance(self.source, str):
            self.source = self.source()
        return self.source


class Shell:
    def __init__(self, plan: Plan, cwd: str, programs: dict[str, Program]) -> None:
        self.plan, self.budget, self.cwd, self.programs = plan, plan.budget, cwd, programs
        self.variables = {name: [os.environ[name]] for name in PLACES if os.environ.get(name)}
        self.variables.update({"@": [UNKNOWN], "HOME": [os.path.expanduser("~")]})
        self.functions: dict[str, Node] = {}
        self.written: dict[str, Output] = {}  # files that this command makes, by path
        self.made: set[str] = set()  # folders that it makes
        self.gone: set[str] = set()  # folders that it removes
        self.inputs: set[str] = set()  # what the words of the present command were made from
        self.remembered: set[str] = set()  # files whose content the command holds in a variable
        self.locals: set[str] = set()
        self.pushed: list[str] = []
        self.globstar = False
        self.stopped = ""  # exit, return, break or continue
        self.depth = 0

    def fork(self) -> Shell:
        check_depth(self.depth + 1)
        self.budget.spend(len(self.variables) // 8 + 1)
        child = object.__new__(Shell)
        vars(child).update(vars(self), variables=dict(self.variables), depth=self.depth + 1)
        return child

    def path(self, name: str) -> str:
        return absolute(name, self.cwd).replace("/./", "/")

    def exists(self, name: str) -> bool:
        return self.path(name) in self.written or os.path.lexists(self.path(name))

    def is_unsure(self) -> bool:
        """Whether the command so far may have made files that it did not name."""
        return bool(self.plan.opaque or self.plan.git or self.made)

    def is_folder(self, name: str) -> bool:
        path = self.path(name).rstrip("/")
        return path in self.made or (path not in self.gone and os.path.isdir(self.path(name)))

    def does(self, how: str, name: str, follow: bool = True, covers: Callable[[str], bool] | None = None) -> None:
        add_file(self.plan, how, self.path(name), follow, covers)

    def changes(self, how: str, name: str, follow: bool = True, covers: Callable[[str], bool] | None = None) -> None:
        """For a program that does nothing to a file that is not there."""
        if self.exists(name):
            self.does(how, name, follow, covers)
        if covers is everything:
            self.gone.add(self.path(name).rstrip("/"))

    def saves(self, name: str, output: Output, append: bool = False, follow: bool = True) -> None:
        """A file that is rebuilt from its own content is edited, not replaced: no stale copy is involved. In
        the background, output that the text does not tell may keep coming, as a server's log does."""
        path, later = self.path(name), self.plan.later
        self.plan.later = OFTEN if later and UNKNOWN in output.text() else later
        self.does(EDIT if append or path in output.inputs or path in self.remembered else REPLACE, name, follow)
        self.plan.later = later
        if append:
            inputs, output = output.inputs | self.content(name).inputs, Output()
            self.budget.spend(len(inputs))
            output.inputs = inputs
        if path:
            self.written[path] = output

    def content(self, name: str) -> Output:
        path = self.path(name)
        made = self.written.get(path)
        output = Output(made.text if made else lambda: self.read(path))
        output.inputs = {path, *(made.inputs if made else ())}
        return output

    def read(self, path: str) -> str:
        text = read_text(path)
        self.budget.spend(len(text) // 64 + 20)
        return text or UNKNOWN

    def value(self, name: str) -> str:
        return (self.lookup(name) or [UNKNOWN])[0]

    def lookup(self, name: str) -> list[str] | None:
        base, _, index = name.rstrip("]").partition("[")
        if name == "PWD":
            return [self.cwd or UNKNOWN]
        if name in ("@", "*") or index in ("@", "*"):
            return self.variables.get(base.replace("*", "@"))
        if name.isdecimal() and name != "0" and len(name) < 9:
            given = self.variables["@"]
            return [UNKNOWN] if given == [UNKNOWN] else given[int(name) - 1 : int(name)] or [""]
        if index and not (index.isdecimal() and len(index) < 9):
            return None
        return self.variables.get(base, [])[int(index or 0) :][:1] or None


def expand(sh: Shell, word: Word, globs: bool = True) -> list[str]:
    """The arguments that a word becomes: braces, tilde, substitutions, splitting and globs."""
    if len(word) == 1 and word[0][0] == TEXT and not any(char in word[0][1] for char in "{~*?["):
        return [word[0][1]]
    results: list[str] = []
    for variant in brace_variants(word, sh.budget):
        for field in split_fields(sh, variant):
            text = "".join(piece for piece, _ in field)
            sh.budget.spend(len(text) // 16 + 1)
            if globs and UNKNOWN not in text and any(not fixed and re.search(r"[*?[]", p) for p, fixed in field):
                pattern = "".join(re.sub(r"([*?[])", r"[\1]", piece) if fixed else piece for piece, fixed in field)
                results += (deep_glob if sh.globstar else glob_paths)(sh, pattern) or [text]
            else:
                results.append(text)
    return results


def expand_text(sh: Shell, word: Word) -> str:
    """A word that stays one piece, as in an assignment or a heredoc."""
    return "".join(" ".join(part_values(sh, part)) for part in with_home(sh, word))


def assign(sh: Shell, word: Word) -> None:
    if not is_assignment(word):
        return
    target, _, start = word[0][1].partition("=")
    name, value = target.rstrip("+"), [(TEXT, start, False), *word[1:]]
    earlier = sh.variables.get(name, [UNKNOWN]) if target.endswith("+") else []
    sh.budget.spend(sum(len(text) // 16 + 1 for text in earlier))
    if word[-1][0] == ARRAY:
        sh.variables[name] = earlier + part_values(sh, word[-1])
    else:
        sh.variables[name] = ["".join(earlier) + expand_text(sh, value)]
    sh.remembered |= sh.inputs


def is_assignment(word: Word) -> bool:
    if not word or word[0][0] != TEXT or word[0][2] or "=" not in word[0][1]:
        return False
    return bool(word[0][1].partition("=")[0].rstrip("+").isidentifier())


def with_home(sh: Shell, word: Word) -> Word:
    if not word or word[0][0] != TEXT or word[0][2] or not word[0][1].startswith("~"):
        return word
    user, slash, rest = word[0][1][1:].partition("/")
    home = UNKNOWN if user else sh.value("HOME")
    return [(TEXT, home, True), (TEXT, slash + rest, False), *word[1:]]


def brace_variants(word: Word, budget: Budget) -> list[Word]:
    variants: list[Word] = [[]]
    for kind, value, in_quotes in word:
        choices = expand_braces(value, budget) if kind == TEXT and not in_quotes else [value]
        if len(choices) == 1 or len(variants) * len(choices) > MAX_FILES:
            budget.spend(len(variants))
            for variant in variants:
                variant.append((kind, choices[0] if len(choices) == 1 else UNKNOWN, in_quotes))
        else:
            budget.spend(len(variants) * len(choices) * len(word))
            variants = [[*variant, (kind, choice, in_quotes)] for variant in variants for choice in choices]
    return variants


def expand_braces(text: str, budget: Budget) -> list[str]:
    done, waiting = [], [text]
    while waiting:
        text = waiting.pop()
        if "{" not in text:
            done.append(text)
            continue
        budget.spend(len(text) // 16 + 1)
        found = re.search(r"\{(?:([^{},]*,[^{}]*)|(\d{1,4})\.\.(\d{1,4}))\}", text)
        if len(text) > 4096 or len(done) + len(waiting) > MAX_FILES:
            return [UNKNOWN]
        if not found:
            done.append(text)
            continue
        width = len(found[2]) if (found[2] or "").startswith("0") else 0
        choices = (
            found[1].split(",") if found[1] else [f"{n:0{width}}" for n in range(int(found[2]), int(found[3]) + 1)]
        )
        waiting += [text[: found.start()] + choice + text[found.end() :] for choice in reversed(choices or [UNKNOWN])]
    return list(dict.fromkeys(done))


def split_fields(sh: Shell, word: Word) -> list[list[tuple[str, bool]]]:
    """Each field as pieces of text, with whether the piece was quoted."""
    fields: list[list[tuple[str, bool]]] = [[]]
    for part in with_home(sh, word):
        kind, _, in_quotes = part
        values = part_values(sh, part)
        if kind != TEXT and not in_quotes:
            values = re.split(r"[ \t\n]+", " ".join(values))
        for number, value in enumerate(values):
            if number:
                fields.append([])
            if value or in_quotes:
                fields[-1].append((value, in_quotes))
    return [field for field in fields if field]


def part_values(sh: Shell, part: Part) -> list[str]:
    kind, value, _ = part
    if kind == TEXT:
        return [value]
    if kind == VARIABLE:
        values = variable_values(sh, *value)
    elif kind == ARRAY:
        values = [text for word in value for text in expand(sh, word)]
    else:
        output = run_node(sh.fork(), value, Output())
        sh.inputs = sh.inputs | output.inputs
        values = [output.text().rstrip("\n") if kind == COMMAND else UNKNOWN]
    sh.budget.spend(sum(len(text) // 16 + 1 for text in values))
    return values


def variable_values(sh: Shell, name: str, operator: str, word: Word) -> list[str]:
    values = sh.lookup(name)
    if not operator:
        return [UNKNOWN] if values is None else values
    operand = expand_text(sh, word)
    if operator.lstrip(":") in ("-", "="):
        if values is None:
            return [UNKNOWN if name in os.environ else operand]
        return values if any(values) else [operand]
    if values is None or UNKNOWN in operand:
        return [UNKNOWN]
    return values if operator.endswith("?") else [trimmed(value, operator, operand, sh.budget) for value in values]


def trimmed(value: str, operator: str, pattern: str, budget: Budget) -> str:
    """`${value#pattern}` and its kin."""
    if len(value) + len(pattern) > 1000 or UNKNOWN in value:
        return UNKNOWN
    budget.spend(len(value))
    if operator[0] in "#%":
        cuts = range(len(value) + 1)
        for cut in reversed(cuts) if operator in ("##", "%") else cuts:
            if matches(value[:cut] if operator[0] == "#" else value[cut:], pattern):
                return value[cut:] if operator[0] == "#" else value[:cut]
        return value
    old, _, new = pattern.partition("/")
    if operator[0] == "/" and old and not re.search(r"[*?[]|^[#%]", old):
        return value.replace(old, new, -1 if operator == "//" else 1)
    return UNKNOWN


def glob_paths(sh: Shell, pattern: str) -> list[str]:
    """As bash expands it by default: `**` is `*`, and a dot file needs its dot."""
    found = [""]
    segments = pattern.split("/")
    for number, segment in enumerate(segments, 1):
        slash = "/" if number < len(segments) else ""
        if not re.search(r"[*?[]", segment):
            sh.budget.spend(len(found))
            found = [base + segment + slash for base in found]
            continue
        found = [
            base + entry.name + slash
            for base in found
            for entry in entries_of(sh.path(base or "."), sh.budget)
            if matches(entry.name, segment) and (segment.startswith(".") or not entry.name.startswith("."))
        ]
    return [name for name in found if os.path.lexists(sh.path(name))]


def deep_glob(sh: Shell, pattern: str) -> list[str]:
    """A glob as programs expand it, where `**` crosses folders."""
    folder, deep, rest = pattern.partition("**/")
    if UNKNOWN in pattern or not deep:
        return glob_paths(sh, pattern)
    return [
        base + name
        for base in (glob_paths(sh, folder) if folder else [""])
        for name in files_beneath(sh.path(base or "."), sh.budget)
        if matches("/" + name, "*/" + rest)
    ]


# ======================================================================================================================
# Shell flow: walks the tree as a shell would, running nothing. A branch that may be taken counts as taken.
# ======================================================================================================================

# Programs that write no file unless their output is redirected. Any other without a row makes the call opaque.
HARMLESS = frozenset(
    "wc diff cmp stat file du df ps which type whoami id date sleep uname hostname tree jq cut tr column comm paste "
    "od xxd hexdump md5sum sha1sum sha256sum shasum printenv chmod chown rmdir kill pkill pgrep wait "
    "umask lsof ss tac rev fold expr nproc free uptime strings".split()
)


class Run:
    """One program with its arguments."""

    def __init__(self, words: Sequence[str], stdin: Output) -> None:
        self.name = words[0].replace("\\", "/").rpartition("/")[2].removesuffix(".exe")
        self.words, self.stdin = list(words[1:]), stdin


def run_script(sh: Shell, text: str, stdin: Output) -> Output:
    check_length(text)
    return run_node(sh, Parser(text, sh.budget, sh.depth).whole(), stdin)


def run_node(sh: Shell, node: Node, stdin: Output) -> Output:
    sh.budget.spend()
    sh.inputs = set()
    before = sh.fork() if node.redirects else sh  # targets are opened before the command can change the folder
    targets = []
    for operator, word in node.redirects:
        symbol = operator.lstrip("0123456789")
        if symbol.startswith("<<"):
            stdin = Output(expand_text(before, word) + ("\n" if symbol == "<<<" else ""))
            continue
        if symbol == "<" and word and word[0][0] == PROCESS:
            stdin = run_node(before.fork(), word[0][1], Output())
            continue
        names = expand(before, word)
        name = names[0] if len(names) == 1 else UNKNOWN
        if symbol == "<":
            stdin = shown(sh, [name], stdin, whole=True) if operator in ("<", "0<") else stdin
        elif symbol != "<&" and not (symbol == ">&" and (name.isdecimal() or name == "-")):
            targets.append((operator, name))
    output = FLOW[node.kind](sh, node, stdin)
    for operator, name in targets:
        takes_output = operator.lstrip("1&").startswith(">")
        before.saves(name, output if takes_output else Output(), append=operator.endswith((">>", "<>")))
        if takes_output:
            output = Output("", output.ok)
    return output


def joined(outputs: Sequence[Output]) -> Output:
    if len(outputs) == 1:
        return outputs[0]

    def text() -> str:
        size = 0
        for output in outputs:
            size += len(output.text())
            if size > MAX_COMMAND:
                return UNKNOWN
        return "".join(output.text() for output in outputs)

    whole = Output(text, outputs[-1].ok if outputs else None)
    whole.shows = list(dict.fromkeys(path for output in outputs for path in output.shows))
    whole.inputs = {path for output in outputs for path in output.inputs}
    return whole


def shown(sh: Shell, names: Sequence[str], stdin: Output, whole: bool = False) -> Output:
    """The output of a program that displays files, or else its input."""
    sources = [stdin if name == "-" else sh.content(name) for name in names or ["-"]]
    source = joined(sources)
    output = Output(source.text if whole else UNKNOWN)
    output.inputs = set(source.inputs)
    output.shows = [*source.shows, *(sh.path(name) for name in names if name != "-")]
    return output


def run_maybe(sh: Shell, nodes: Sequence[Node], stdin: Output) -> Output:
    """Branches of which any may run. What they leave different is unknown afterwards."""
    forks = [sh.fork() for _ in nodes]
    output = joined([Output(), *(run_node(fork, node, stdin) for fork, node in zip(forks, nodes)), Output()])
    for fork in (fork for fork in forks if not fork.stopped):
        sh.cwd = sh.cwd if fork.cwd == sh.cwd else ""
        sh.variables.update({name: [UNKNOWN] for name, v in fork.variables.items() if sh.variables.get(name) != v})
    return output


def run_later(sh: Shell, node: Node, stdin: Output, later: int) -> Output:
    outer, sh.plan.later = sh.plan.later, later
    output = run_maybe(sh, [node], stdin)
    sh.plan.later = outer
    return output


def run_list(sh: Shell, node: Node, stdin: Output) -> Output:
    outputs: list[Output] = []
    ok: bool | None = True
    for before, child, after in zip([";", *node.joins], node.children, node.joins):
        if sh.stopped:
            break
        if (before, ok) in (("&&", False), ("||", True)):
            continue
        doubtful = before in ("&&", "||") and ok is None
        if after == "&":
            sh.plan.background = True
            outputs.append(run_later(sh.fork(), child, stdin, max(sh.plan.later, ONCE)))
        elif doubtful and before == "||":
            outputs.append(run_maybe(sh, [child], stdin))
        else:
            outputs.append(run_node(sh, child, stdin))
        ok = None if doubtful else outputs[-1].ok
        sh.stopped = "" if doubtful else sh.stopped
    return joined([*outputs, Output("", ok)])


def run_pipe(sh: Shell, node: Node, stdin: Output) -> Output:
    for child in node.children:
        stdin = run_node(sh.fork(), child, stdin)
    return stdin


def run_not(sh: Shell, node: Node, stdin: Output) -> Output:
    output = run_node(sh, node.children[0], stdin)
    return joined([output, Output("", None if output.ok is None else not output.ok)])


def run_if(sh: Shell, node: Node, stdin: Output) -> Output:
    possible: list[Node] = []
    for at in range(0, len(node.children), 2):
        condition, body = node.children[at], node.children[at + 1 : at + 2]
        ok = run_node(sh, condition, stdin).ok if body else True
        if ok and not possible:
            return run_node(sh, (body or [condition])[0], stdin)
        if ok is not False:
            possible += body or [condition]
        if ok:
            break
    return run_maybe(sh, possible, stdin)


def run_case(sh: Shell, node: Node, stdin: Output) -> Output:
    subject = expand_text(sh, node.words[0])
    for arm in node.children:
        patterns = [expand_text(sh, word) for word in arm.words]
        if UNKNOWN in subject + "".join(patterns):
            return run_maybe(sh, [arm.children[0] for arm in node.children], stdin)
        if any(matches(subject, pattern) for pattern in patterns):
            return run_node(sh, arm.children[0], stdin)
    return Output("")


def run_rounds(sh: Shell, body: Node, names: Sequence[str], rounds: Sequence[list[str]]) -> Output:
    outputs = []
    for values in rounds if len(rounds) <= MAX_FILES else [[]]:
        sh.budget.spend(len(names))
        sh.variables.update({name: values[at : at + 1] or [UNKNOWN] for at, name in enumerate(names)})
        outputs.append(run_node(sh, body, Output()))
        stopped, sh.stopped = sh.stopped, "" if sh.stopped in ("break", "continue") else sh.stopped
        if stopped not in ("", "continue"):
            break
    return joined(outputs)


def run_for(sh: Shell, node: Node, _stdin: Output) -> Output:
    rounds = [[value] for word in node.words[1:] for value in expand(sh, word)]
    return run_rounds(sh, node.children[0], [expand_text(sh, node.words[0])], rounds)


def run_while(sh: Shell, node: Node, stdin: Output) -> Output:
    """`while read name` runs once for each known line, and any other loop once."""
    condition, body = node.children
    run_node(sh, condition, stdin)
    words = [word[0][1] for child in condition.children[:1] for word in child.words if word and word[0][0] == TEXT]
    names = Args(words[words.index("read") + 1 :], "-d -n -t -u -p").operands if "read" in words else []
    if len(names) == 1 or (names and not any(word.startswith("IFS=") for word in words)):
        lines = stdin.text().splitlines()
        return run_rounds(
            sh, body, names, [line.split(None, len(names) - 1) if names[1:] else [line] for line in lines]
        )
    return run_later(sh, body, Output(), OFTEN if sh.plan.later else NEVER)


def define_function(sh: Shell, node: Node, _stdin: Output) -> Output:
    sh.functions[expand_text(sh, node.words[0])] = node.children[0]
    return Output("")


def run_simple(sh: Shell, node: Node, stdin: Output) -> Output:
    words = node.words
    if words and words[0] and words[0][0][1] in ("export", "local", "declare", "readonly", "typeset"):
        for word in words[1:]:
            assign(sh, word)
            if words[0][0][1] == "local" and word and word[0][0] == TEXT:
                sh.locals.add(word[0][1].partition("=")[0])
        return Output("")
    count = next((n for n, word in enumerate(words) if not is_assignment(word)), len(words))
    inner = sh.fork() if 0 < count < len(words) else sh  # `NAME=value program` sets NAME for that program alone
    for word in words[:count]:
        assign(inner, word)
    arguments: list[str] = []
    for word in words[count:]:
        known = not arguments or program_for(sh, Run(arguments[:1], stdin)) or arguments[0] in sh.functions
        own_globs = arguments[:1] in (["ls"], ["[["])  # `ls` expands its own, if need be
        arguments += expand(sh, word, globs=bool(known) and not own_globs)
    inputs = sh.inputs
    output = run_program(inner, arguments, stdin) if node.words else Output(stdin.text)  # as in `$(< file)`
    output.inputs |= inputs
    if inner is not sh and arguments[:1] == ["read"]:
        run_program(sh, arguments, stdin)
    return output


def program_for(sh: Shell, run: Run) -> Program | None:
    return sh.programs.get(run.name) or sh.programs.get(run.name.partition("@")[0].rstrip("0123456789."))


def run_program(sh: Shell, words: Sequence[str], stdin: Output) -> Output:
    if not words:
        return Output("")
    sh.budget.spend(len(words))
    if "/" in words[0] and sh.path(words[0]) in sh.written:  # a script that this same command wrote
        line = sh.written[sh.path(words[0])].text()[:200].partition("\n")[0]
        return run_program(sh.fork(), [*(line[2:].split() if line.startswith("#!") else ["sh"]), *words], stdin)
    if words[0] in sh.functions:
        return call_function(sh, words, stdin)
    run = Run(words, stdin)
    if run.name not in ("echo", "printf", "true", "sleep"):  # which are never why a command fails
        sh.plan.programs += 1
    program = program_for(sh, run)
    if program and run.words[-1:] in (["--help"], ["--version"]) and run.name not in ("echo", "printf"):
        return Output()
    output = program(sh, run) if program else None
    if not program and run.name not in HARMLESS:
        sh.plan.opaque = True
    if sh.plan.opaque and not sh.plan.folder:
        sh.plan.folder = sh.cwd
    if output is None:
        output = Output()
        output.inputs = stdin.inputs.union(*(sh.content(word).inputs for word in run.words[:20] if len(word) < 999))
    return output


def call_function(sh: Shell, words: Sequence[str], stdin: Output) -> Output:
    inner = sh.fork()
    inner.variables["@"], inner.locals = list(words[1:]), {"@"}
    inner.functions = {name: body for name, body in sh.functions.items() if name != words[0]}  # no recursion
    sh.budget.spend(len(sh.functions))
    output = run_node(inner, sh.functions[words[0]], stdin)
    sh.cwd = inner.cwd
    sh.variables.update({name: value for name, value in inner.variables.items() if name not in inner.locals})
    return output


FLOW: dict[str, Callable[[Shell, Node, Output], Output]] = {
    "simple": run_simple, "list": run_list, "pipe": run_pipe, "not": run_not, "if": run_if, "case": run_case,
    "for": run_for, "while": run_while, "function": define_function,
    "words": lambda sh, node, stdin: Output(""),
    "group": lambda sh, node, stdin: run_node(sh, node.children[0], stdin),
    "subshell": lambda sh, node, stdin: run_node(sh.fork(), node.children[0], stdin),
}  # fmt: skip


# ======================================================================================================================
# Shell builtins: the programs that change the shell's own state, make text, or run other programs
# ======================================================================================================================


def change_folder(sh: Shell, run: Run) -> Output:
    name = Args(run.words).operand(0, sh.value("HOME"))
    if run.name == "popd":
        name, sh.pushed = (sh.pushed or [UNKNOWN])[-1], sh.pushed[:-1]
    elif name == "-":
        name = sh.value("OLDPWD")
    path = sh.path(name)
    if path and not sh.is_folder(name) and not (sh.is_unsure() or sh.plan.effects):
        return Output("", False)  # nothing earlier in the command can have made it
    if run.name == "pushd":
        sh.pushed = [*sh.pushed[-MAX_NESTING:], sh.cwd or UNKNOWN]
    sh.variables["OLDPWD"] = [sh.cwd or UNKNOWN]
    sh.cwd = path and absolute(os.path.normpath(path), "")
    return Output("", True if os.path.isdir(path) else None)


def stop_flow(sh: Shell, run: Run) -> Output:
    sh.stopped = run.name
    return Output("")


def set_variables(sh: Shell, run: Run) -> Output:
    """`read`, `unset`, `shift`, `set` and the like."""
    if run.name == "shopt":
        sh.globstar = run.words[:1] == ["-s"] if "globstar" in run.words else sh.globstar
    elif run.name == "set" and Args(run.words, "-o").operands and not run.words[0].startswith("+"):
        sh.variables["@"] = run.words[1:] if run.words[0] == "--" else [UNKNOWN]
    elif run.name in ("mapfile", "readarray") and run.words:
        sh.variables[run.words[-1]] = run.stdin.text().splitlines()[: MAX_FILES + 1]
    elif run.name != "set":
        for name in ["@"] if run.name == "shift" else run.words:
            sh.variables[name] = ["" if run.name == "unset" else UNKNOWN]
    return Output("")


FILE_TESTS: dict[str, Callable[[str], bool]] = {
    "-e": os.path.exists, "-r": os.path.exists, "-f": os.path.isfile, "-d": os.path.isdir, "-L": os.path.islink,
    "-s": lambda path: os.path.exists(path) and os.path.getsize(path) > 0,
}  # fmt: skip


def evaluate_test(sh: Shell, run: Run) -> Output:
    """Only a plain test of a file or of two known strings has a known result."""
    words = run.words[:-1] if run.name == "[" else run.words
    negated = words[:1] == ["!"]
    words = words[negated:]
    if UNKNOWN in "".join(words):
        return Output("")
    if len(words) == 3 and words[1] in ("=", "==", "!="):
        return Output("", (matches(words[0], words[2]) != (words[1] == "!=")) != negated)
    if len(words) == 2 and words[0] in ("-z", "-n"):
        return Output("", (bool(words[1]) == (words[0] == "-n")) != negated)
    check = FILE_TESTS.get(words[0]) if len(words) == 2 else None
    changed = sh.is_unsure() or sh.plan.sweeps
    path = sh.path(words[1]) if check else ""
    if not check or not path or changed or (key_of(real_path(path)), HELD) in sh.plan.effects:
        return Output("")
    return Output("", check(path) != negated)


def echo(_sh: Shell, run: Run) -> Output:
    flags = run.words[0] if run.words[:1] in (["-n"], ["-e"], ["-ne"], ["-en"]) else ""
    text = " ".join(run.words[bool(flags) :])
    return Output((unescape(text) if "e" in flags else text) + ("" if "n" in flags else "\n"), True)


def printf(sh: Shell, run: Run) -> Output:
    form, *values = (run.words[1:] if run.words[:1] == ["--"] else run.words) or [""]
    if form == "-v":
        return set_variables(sh, Run(["read", *values[:1]], run.stdin))

    def text() -> str:
        pieces = unescape(form).split("%s")
        slots = len(pieces) - 1
        sh.budget.spend((len(form) // 16 + 1) * (len(values) + 1))
        if any("%" in piece for piece in pieces):
            return UNKNOWN
        rounds = [values[at : at + slots] for at in range(0, len(values), slots)] if slots and values else [[]]
        return "".join(piece + value for given in rounds for piece, value in zip(pieces, given + [""] * len(pieces)))

    return Output(text, True)


def name_part(sh: Shell, run: Run) -> Output:
    """`pwd`, `basename`, `dirname` and `realpath`."""
    args = Args(run.words)
    name = args.operand(0, "." if run.name == "pwd" else UNKNOWN).rstrip("/")
    if UNKNOWN in name or (run.name == "readlink" and not args.has("-f -e -m")):
        return Output()
    if run.name == "basename":
        return Output(os.path.basename(name).removesuffix(args.operand(1)) + "\n")
    if run.name == "dirname":
        return Output((os.path.dirname(name) or ".") + "\n")
    return Output(real_path(sh.path(name)) + "\n" if sh.path(name) else UNKNOWN)


def temporary_name(sh: Shell, run: Run) -> Output:
    """A name of its own under /dev, where nothing is guarded, so that what is written there can be followed."""
    name = f"/dev/mktemp/{sh.budget.steps}"
    if Args(run.words).has("-d --directory"):
        sh.made.add(name)
    return Output(name + "\n")


def run_shell(sh: Shell, run: Run) -> Output | None:
    """`bash -c TEXT`, `bash < TEXT`, or a script that this same command wrote."""
    args = Args(run.words, "-o -O --rcfile", in_order=True)
    inner = sh if run.name in ("source", ".") else sh.fork()
    if args.has("-n"):
        return None
    if args.has("-c"):
        text, given = args.operand(0), args.operands[2:]
        inner.variables["0"] = [args.operand(1, UNKNOWN)]
    else:
        text, given = script_text(sh, "-" if args.has("-s") else args.operand(0, "-"), run), args.operands[1:]
    if text == UNKNOWN:
        sh.plan.opaque = True
        return None
    inner = inner.fork()
    inner.variables["@"] = given
    return run_script(inner, text, Output())


def script_text(sh: Shell, name: str, run: Run) -> str:
    """A script on disk is not part of the command's text: what it writes is noticed afterwards."""
    return (run.stdin if name == "-" else sh.written.get(sh.path(name), Output())).text()


def evaluate_words(sh: Shell, run: Run) -> Output:
    inner = sh.fork()
    output = run_script(inner, " ".join(run.words), run.stdin)
    sh.cwd, sh.variables = inner.cwd, inner.variables
    return output


def wrapper(valued: str = "", skip: int = 0, verbs: str = "", folder: str = "", unless: str = "") -> Program:
    """A program that runs another. It may need one of `verbs` first, and takes `skip` operands of its own."""

    def unwrap(sh: Shell, run: Run) -> Output | None:
        args = outer = Args(run.words, valued, in_order=True)
        if verbs and args.operand(0) not in verbs.split():
            if args.operand(0) not in ("prettier", "eslint", "biome", "lint-staged"):  # yarn and pnpm need no verb
                sh.plan.opaque = True
                return None
        elif verbs:
            args = Args(args.operands[1 + (args.operands[:2] == ["tool", "run"]) :], valued, in_order=True)
            args.options += outer.options
            args.names |= outer.names
        if args.has(unless):
            return None
        inner, words = sh.fork(), args.operands[skip:]
        if args.has(folder):
            inner.cwd = sh.path(args.value(folder))
        words = ["sh", *words] if run.name == "flock" and words[:1] == ["-c"] else words
        count = next((at for at, word in enumerate(words) if "=" not in word or run.name not in ("env", "sudo")), 0)
        for word in words[:count]:
            assign(inner, [(TEXT, word, False)])
        return run_program(inner, words[count:], run.stdin)

    return unwrap


# ======================================================================================================================
# File programs: what each kind of program does to the files that it is given
# ======================================================================================================================


def viewer(valued: str = "") -> Program:
    return lambda sh, run: shown(sh, Args(run.words, valued).operands, run.stdin, whole=run.name == "cat")


def file_tool(
    how: str, valued: str = "", needs: str = "", unless: str = "", skip: int = 0, output: str = ""
) -> Program:
    """Changes its operands after the first `skip`, or else the value of its `output` option."""

    def change(sh: Shell, run: Run) -> None:
        args = Args(run.words, f"{valued} {output}")
        if args.has(unless) or (needs and not args.has(needs)):
            return
        result = shown(sh, args.operands if output else args.operands[:skip], run.stdin)
        for name in args.values(output) if output else args.operands[skip:]:
            if name == "-":
                continue
            if how == REPLACE:
                sh.saves(name, result)
            else:
                sh.changes(how, name, follow=how == EDIT)

    return change


def tee(sh: Shell, run: Run) -> Output:
    args = Args(run.words)
    for name in args.operands:
        sh.saves(name, run.stdin, append=args.has("-a --append"))
    return run.stdin


def touch_files(sh: Shell, run: Run) -> None:
    args = Args(run.words, "-d -r -t --date --reference")
    for name in args.operands:
        if not sh.exists(name) and not args.has("-c --no-create"):
            sh.saves(name, Output(""), append=True)


def make_folders(sh: Shell, run: Run) -> None:
    for path in map(sh.path, Args(run.words, "-m --mode").operands):
        sh.budget.spend(len(path) * path.count("/") // 32)
        sh.made.update([path.rstrip("/"), *folders_above(path)])


def remove_files(sh: Shell, run: Run) -> None:
    args = Args(run.words)
    deep = args.has("-r -R --recursive") or run.name in ("rimraf", "trash")
    for name in args.operands:
        sh.changes(REMOVE, name, follow=name.endswith("/"), covers=everything if deep else None)


def fill_folder(sh: Shell, origin: str, target: str) -> None:
    """The files of a small folder are claimed at their new place. A larger one is a sweep."""
    names = small_folder(origin, sh.budget) if sh.path(target) and is_guarded(sh.path(target), sh.plan.settings) else []
    for name in names:
        sh.does(REPLACE, f"{target}/{name}", follow=False)
    if not names and sh.is_folder(target):
        sh.does(REPLACE, target, covers=lambda name: os.path.lexists(f"{origin}/{name}"))
    sh.made.add(sh.path(target).rstrip("/"))


def transfer(sh: Shell, how: str, source: str, target: str, follow: bool = True) -> None:
    """Copies, or with MOVE moves, a file or folder to exactly `target`."""
    origin = sh.path(source)
    if origin and (origin == sh.path(target) or not (sh.exists(source) or sh.is_unsure())):
        return
    if not sh.is_folder(source):
        sh.saves(target, sh.content(source), follow=follow and how != MOVE)
    else:
        fill_folder(sh, origin, target)
    if how == MOVE:
        sh.changes(MOVE, source, follow=False, covers=everything)


def into_folder(sh: Shell, source: str, target: str) -> str:
    inside = target.endswith("/") or sh.is_folder(target)
    return f"{target.rstrip('/')}/{os.path.basename(source.rstrip('/'))}" if inside else target


def copy_files(sh: Shell, run: Run) -> None:
    """`cp`, `mv`, `install` and `ln`."""
    valued = "-t --target-directory -S --suffix" + (" -m -o -g --mode --owner --group" if run.name == "install" else "")
    args = Args(run.words, valued)
    folder = args.value("-t --target-directory")
    sources, target = (args.operands, folder + "/") if folder else (args.operands[:-1], "".join(args.operands[-1:]))
    keeps = (
        args.has("-n --no-clobber")
        or (args.has("-i") and not args.has("-f"))
        or args.value("--update").startswith("none")
        or (run.name == "ln" and not args.has("-f --force"))
    )
    deep = run.name == "mv" or (run.name == "cp" and args.has("-r -R -a --recursive --archive"))
    exact = args.has("-T --no-target-directory") or (run.name == "ln" and args.has("-n"))
    for source in sources:
        goal = target if exact else into_folder(sh, source, target)
        if keeps and sh.exists(goal):
            continue
        if run.name == "ln":
            sh.does(REPLACE, goal, follow=False)
        elif deep or not sh.is_folder(source):
            transfer(sh, MOVE if run.name == "mv" else "copy", source, goal, follow=run.name == "cp")


def rsync(sh: Shell, run: Run) -> None:
    args = Args(run.words, "-e -f --exclude --include --filter --rsh --exclude-from --files-from")
    *sources, target = args.operands or [UNKNOWN]
    narrowed = "-n --dry-run --list-only --ignore-existing -f --filter --include --exclude-from --files-from"
    if args.has(narrowed) or ":" in target[2:]:
        return
    for source in sources:
        if not sh.is_folder(source):
            transfer(sh, "copy", source, into_folder(sh, source, target))
        elif args.has("-a -r --archive --recursive"):
            goal = target if source.endswith("/") else into_folder(sh, source, target + "/")
            sh.changes(REPLACE, goal, covers=synced(sh.path(source), args))


def synced(origin: str, args: Args) -> Callable[[str], bool]:
    deletes = any(name.startswith("--delete") for name in args.names)
    excluded = args.values("--exclude")
    return lambda name: (deletes or os.path.lexists(f"{origin}/{name}")) and not matches_any(name, excluded)


def dd(sh: Shell, run: Run) -> None:
    given = dict(word.partition("=")[::2] for word in run.words)
    sh.does(EDIT if "notrunc" in given.get("conv", "") else REPLACE, given.get("of", ""))


def sed(sh: Shell, run: Run) -> Output | None:
    words = list(run.words)
    for at in reversed(range(1, min(len(words), 20))):  # macOS: `-i ''` and `-i .bak`
        if re.fullmatch(r"-[a-zA-Z]*i", words[at - 1]) and re.fullmatch(r"|\.\w+", words[at]):
            words[at : at + 1] = [words[at]] if sh.exists(words[at]) else []
    args = Args(words, "-e -f -l -i? --expression --file")
    scripts = args.values("-e --expression")
    names = args.operands if scripts or args.has("-f --file") else args.operands[1:]
    for script in scripts or args.operands[:1]:
        for name in re.findall(r"(?m)^(?:[\d,$]*|/[^/\n]*/|s/[^/\n]*/[^/\n]*/g?)w (.+)$", script):
            sh.does(REPLACE, name)
    if not args.has("-i --in-place"):
        output = shown(sh, names, run.stdin)
        output.shows = output.shows if args.has("-n --quiet") else []
        return output
    for name in names:
        sh.changes(EDIT, name, follow=args.has("--follow-symlinks"))
    return None


def perl(sh: Shell, run: Run) -> None:
    """And ruby, which spells it the same."""
    args = Args(run.words, "-e -E -i? -I -M? -m? -F? -r -C? -x?", in_order=True)
    sh.plan.opaque = sh.plan.opaque or not args.has("-p -n")
    if args.has("-i"):
        for name in args.operands[0 if args.has("-e -E") else 1 :]:
            sh.changes(EDIT, name, follow=False)


def awk(sh: Shell, run: Run) -> None:
    args = Args(run.words, "-F -v -f -i --include")
    program, *names = ([""] if args.has("-f") else []) + (args.operands or [""])
    for arrow, name in re.findall(r'\bprintf?\b[^;{}>\n]{0,200}(>>?) ?"([^"]+)"\s*(?:[;}]|$)', program):
        sh.does(REPLACE if arrow == ">" else EDIT, name)
    if "inplace" in args.values("-i --include"):
        for name in names:
            sh.changes(EDIT, name)


def line_editor(sh: Shell, run: Run) -> None:
    """`ed`, `ex` and `vim`, when their commands are in sight and one of them writes."""
    args = Args(run.words, "-c -p -u --cmd")
    names = [name for name in args.operands if not name.startswith("+")]
    commands = "\n".join([*args.values("-c"), *(name[1:] for name in args.operands if name.startswith("+"))])
    if re.search(r"(?m)(?:^|\|) ?:?(?:wq?|x)!?$", f"{commands}\n{run.stdin.text()}"):
        for name in names:
            sh.does(EDIT, name)


def compress(sh: Shell, run: Run) -> None:
    args = Args(run.words, "-S -T --suffix")
    suffix = {"g": ".gz", "b": ".bz2"}.get(run.name[0], ".xz")
    expands = "un" in run.name or args.has("-d --decompress")
    if args.has("-c --stdout -l --list -t --test"):
        return
    for name in args.operands:
        goal = name.removesuffix(suffix) if expands else name + suffix
        if args.has("-f --force") or not sh.exists(goal):
            sh.does(REPLACE, goal)
            if not args.has("-k --keep"):
                sh.changes(MOVE, name, follow=False)


# ======================================================================================================================
# Patches and archives: programs whose input names the files that they change
# ======================================================================================================================


def stripped(name: str, count: str) -> str:
    return "/".join(name.split("/")[int(count) if count.isdecimal() and len(count) < 4 else 0 :])


def patched_names(patch: str) -> list[str]:
    """The names in a unified diff's headers, as written."""
    pairs = re.findall(r"(?m)^--- ([^\t\r\n]+)(?:[\t\r][^\n]*)?\n\+\+\+ ([^\t\r\n]+)", patch)
    names = [old if new == "/dev/null" else new for old, new in pairs]
    names += ["a/" + name for name in re.findall(r"(?m)^rename (?:from|to) ([^\r\n]+)", patch)]
    return [unquote_name(name) for name in names]


def unquote_name(name: str) -> str:
    """Git puts a name with accents in quotes, with octal escapes."""
    if not name.startswith('"'):
        return name
    return os.fsdecode(re.sub(rb"\\([0-3][0-7]{2})", lambda found: bytes([int(found[1], 8)]), os.fsencode(name[1:-1])))


def patch(sh: Shell, run: Run) -> None:
    args = Args(run.words, "-p -i -o -d -r -z -B -F --strip --input --output --directory")
    if args.has("--dry-run --check -C"):
        return
    source = args.value("-i --input") or args.operand(1)
    count = args.value("-p --strip")
    names = args.values("-o --output") or args.operands[:1]
    for name in names or patched_names((sh.content(source) if source else run.stdin).text()):
        name = name if names else stripped(name, count) if count else os.path.basename(name)
        sh.does(EDIT, os.path.join(args.value("-d --directory"), name))


def read_agent_patch(sh: Shell, text: str) -> None:
    """The `*** Begin Patch` format of Codex."""
    hows = {"Add File": REPLACE, "Update File": EDIT, "Delete File": REMOVE, "Move to": REPLACE}
    previous = ""
    for verb, name in re.findall(r"(?m)^\*\*\* (Add File|Update File|Delete File|Move to): ([^\r\n]+)", text):
        if verb == "Move to":
            sh.does(MOVE, previous, follow=False)
        previous = name.strip()
        sh.does(hows[verb], previous, follow=verb != "Delete File")


def archive_names(sh: Shell, name: str) -> list[str]:
    import io
    import tarfile
    import zipfile

    data = read_bytes(sh.path(name)) or b""
    sh.budget.spend(len(data) // 64)
    names = []
    try:
        if data.startswith(b"PK"):
            return zipfile.ZipFile(io.BytesIO(data)).namelist()
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            for member in archive:
                sh.budget.spend(member.size // 256 + 50)  # before it is unpacked to reach the next
                names.append(member.name)
    except (tarfile.TarError, zipfile.BadZipFile, OSError, EOFError, zlib.error):
        pass
    return names


def extract(sh: Shell, archive: str, wanted: list[str], unwanted: list[str], place: Callable[[str], str]) -> None:
    """Only files that are there already count: an archive may hold thousands that nobody works on."""
    for name in archive_names(sh, archive):
        sh.budget.spend(len(wanted) + len(unwanted))
        if (not wanted or matches_any(name, wanted)) and not matches_any(name, unwanted):
            sh.changes(REPLACE, place(name), follow=False)


def tar(sh: Shell, run: Run) -> None:
    words = [("" if word.startswith("-") else "-") + word for word in run.words[:1]] + run.words[1:]
    args = Args(words, "-f -C -T -X --file --directory --exclude --strip-components")
    archive, folder = args.value("-f --file", "-"), args.value("-C --directory")
    if args.has("-c --create -r --append -u --update") and archive != "-":
        sh.does(REPLACE if args.has("-c --create") else EDIT, archive)
    elif args.has("-x --extract") and not args.has("-O --to-stdout -k --keep-old-files --skip-old-files"):
        count = args.value("--strip-components")
        extract(
            sh, archive, args.operands, args.values("--exclude"), lambda n: os.path.join(folder, stripped(n, count))
        )


def unzip(sh: Shell, run: Run) -> None:
    args = Args(run.words, "-d -x -P")
    if args.has("-o") and not args.has("-l -p -t -c -v -Z"):
        flatten = os.path.basename if args.has("-j") else str
        extract(sh, args.operand(0), args.operands[1:], args.values("-x"),
                lambda name: os.path.join(args.value("-d"), flatten(name)))  # fmt: skip


# ======================================================================================================================
# Formatters: programs that rewrite every file of a kind
# ======================================================================================================================

PYTHON_FILES, SCRIPT_FILES = ".py .pyi .ipynb", ".js .jsx .mjs .cjs .ts .tsx .mts .cts .vue .svelte"
WEB_FILES = SCRIPT_FILES + " .json .jsonc .css .scss .less .html .md .mdx .yaml .yml .graphql"
FORMATTER_VALUES = (
    "--config --line-length --target-version --select --ignore --extend-select --exclude --extend-exclude --profile "
    "--output-format --stdin-filename --stdin-filepath --log-level --ignore-path --ignore-pattern --parser --plugin "
    "--ext --rule --max-warnings --format --edition --config-path --tab-width --print-width --skip --settings-path "
    "--max-line-length --manifest-path --package --emit "
)
CHECK_ONLY = (
    "-h --check --check-only --diff --stdin-filename --stdin-filepath --stdin --no-fix --fix-dry-run --dry-run "
)


def formatter(suffixes: str, needs: str = "", unless: str = "", valued: str = "", default: str = "") -> Program:
    """Rewrites the files that it is given, and those with its suffixes in the folders that it is given."""

    def rewrite(sh: Shell, run: Run) -> None:
        args = Args(run.words[: run.words.index("--")] if run.name == "cargo" and "--" in run.words else run.words,
                    FORMATTER_VALUES + valued)  # fmt: skip
        checks = args.has(CHECK_ONLY + unless) or "--check" in run.words or "stdout" in args.values("--emit")
        if (checks and not args.has("--write")) or (needs and not args.has(needs)):
            return
        excluded = [*CACHES, *",".join(args.values("--exclude --extend-exclude --skip --ignore-pattern")).split(",")]
        negated = [operand[1:] for operand in args.operands[:100] if operand.startswith("!")]
        excluded += negated + [os.path.basename(name) for name in negated if sh.exists(name)]
        endings = tuple(suffixes.split())

        def covers(name: str) -> bool:
            return name.endswith(endings) and not matches_any(name, filter(None, excluded))

        crate = os.path.dirname(args.value("--manifest-path"))
        for operand in args.operands or ([crate] if crate else default.split()):
            for pattern in expand_braces(operand.removesuffix("/..."), sh.budget):
                for name in [pattern] if sh.exists(pattern) else deep_glob(sh, pattern):
                    if not matches_any(name, negated):
                        sh.changes(EDIT, name, covers=covers)
        sh.plan.opaque = True  # it also rewrites files that the ledger does not know

    return rewrite


def subcommands(**programs: Program) -> Program:
    def choose(sh: Shell, run: Run) -> Output | None:
        verb = Args([word for word in run.words if not word.startswith("+")], "--config", in_order=True).operand(0)
        if verb not in programs:
            sh.plan.opaque = True
            return None
        run.words = run.words[run.words.index(verb) + 1 :]
        return programs[verb](sh, run)

    return choose


# ======================================================================================================================
# Inline code: the files that a Python or JavaScript snippet names, followed through its variables
# ======================================================================================================================

# A function's last name, with what it does to its arguments. In Python it counts only when imported from a module.
CODE_CALLS = {
    name: how
    for how, names in {
        READ: "readFile require",
        REPLACE: "writeFile createWriteStream truncate",
        EDIT: "appendFile",
        REMOVE: "remove unlink rmtree rm",
        MOVE: "rename renames replace move",
        "copy": "copy copy2 copyfile copytree copyFile cp",
    }.items()
    for name in names.split()
}
PATH_METHODS = {"write_text": REPLACE, "write_bytes": REPLACE, "read_text": READ, "read_bytes": READ, "unlink": REMOVE,
                "rename": MOVE, "replace": MOVE}  # fmt: skip


def code_does(sh: Shell, how: str, values: Sequence[object]) -> None:
    name, other = (value if isinstance(value, str) else UNKNOWN for value in [*values, None, None][:2])
    if how == READ:
        sh.inputs.add(sh.path(name))
    elif how == REMOVE:
        sh.changes(REMOVE, name, follow=False, covers=everything)
    elif how in (MOVE, "copy"):
        transfer(sh, how, name, other if sh.is_folder(name) else into_folder(sh, name, other))
    else:
        sh.saves(name, Output(), append=how == EDIT or sh.path(name) in sh.inputs)


def text_of(value: object) -> str:
    return str(value) if isinstance(value, (str, int)) else UNKNOWN


def filled(form: str, slot: str, values: Sequence[object]) -> str | None:
    """A format string that has only plain slots, with its values in them."""
    pieces = re.split(slot, form)
    if len(pieces) != len(values) + 1 or re.search("[%{]", "".join(pieces)):
        return None
    return "".join(piece[:5000] + text_of(value)[:5000] for piece, value in zip(pieces, [*values, ""]))


class PathValue(str):
    """The text of a `pathlib.Path`."""


class PythonReader:
    """Values are strings, paths, whole numbers, truth values, lists and dicts of values, or None for anything else."""

    def __init__(self, sh: Shell, argv: list[str]) -> None:
        self.sh = sh
        self.names: dict[str, Any] = {"sys.argv": argv}
        self.imports = {name: name for name in ("os", "shutil", "sys", "pathlib")}
        self.functions: dict[str, ast.FunctionDef] = {}
        self.found: set[str] = set()  # the files that a glob or a listing gave
        self.picking = False  # inside a loop over files found by a glob
        self.skipping = False  # the rest of this round of the loop does not run

    def read(self, code: str) -> None:
        import ast
        import warnings

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse(code.replace(UNKNOWN, "\ufffd"))
        except (SyntaxError, ValueError, MemoryError):  # the interpreter would refuse it too
            return
        self.value(tree)

    def value(self, node: Any) -> Any:
        self.sh.budget.spend(3)
        visit = getattr(self, "visit_" + type(node).__name__.lower(), self.visit_children)
        result = visit(node)
        self.sh.budget.spend(len(result) // 16 if isinstance(result, (str, list)) else 0)
        return result

    def visit_children(self, node: Any) -> None:
        import ast

        for child in ast.iter_child_nodes(node):
            self.value(child)

    def visit_constant(self, node: Any) -> Any:
        if isinstance(node.value, str):
            return node.value.replace("\ufffd", UNKNOWN)
        return node.value if isinstance(node.value, int) and abs(node.value) < MB else None

    def visit_name(self, node: Any) -> Any:
        return self.names.get(node.id)

    def visit_list(self, node: Any) -> Any:
        return [self.value(item) for item in node.elts]

    visit_tuple = visit_set = visit_list

    def visit_dict(self, node: Any) -> Any:
        pairs = [(key and self.value(key), self.value(item)) for key, item in zip(node.keys, node.values)]
        return {key: item for key, item in pairs if isinstance(key, str)}

    def visit_joinedstr(self, node: Any) -> Any:
        pieces = [
            self.value(piece.value if hasattr(piece, "conversion") and not piece.format_spec else piece)
            for piece in node.values
        ]
        return "".join(map(text_of, pieces))

    def visit_binop(self, node: Any) -> Any:
        left, right, operator = self.value(node.left), self.value(node.right), type(node.op).__name__
        if isinstance(left, str) and operator == "Mod":
            return filled(left, "%[sd]", right if isinstance(right, list) else [right])
        if not isinstance(left, str) or not isinstance(right, str):
            return None
        return {"Add": left + right, "Div": PathValue(os.path.join(left, right))}.get(operator)

    def visit_attribute(self, node: Any) -> Any:
        owner = self.value(node.value)
        if isinstance(owner, PathValue):
            folder, name = os.path.split(owner)
            stem, suffix = os.path.splitext(name)
            return {"parent": PathValue(folder or "."), "name": name, "stem": stem, "suffix": suffix}.get(node.attr)
        return self.names.get(self.dotted(node))

    def visit_subscript(self, node: Any) -> Any:
        owner, index = self.value(node.value), getattr(node.slice, "value", None)
        if self.dotted(node.value) == "os.environ" and isinstance(index, str):
            return self.sh.value(index)
        if isinstance(owner, list) and isinstance(index, int):
            return owner[index] if index < len(owner) else None
        start = getattr(getattr(node.slice, "lower", None), "value", None)
        return owner[start:] if isinstance(owner, list) and isinstance(start, int) and not node.slice.upper else None

    def visit_lambda(self, node: Any) -> None:
        """What is only defined does not run."""

    visit_classdef = visit_asyncfunctiondef = visit_lambda

    def visit_functiondef(self, node: Any) -> None:
        self.functions[node.name] = node

    def visit_import(self, node: Any) -> None:
        module = getattr(node, "module", None)
        for alias in node.names:
            self.imports[alias.asname or alias.name] = f"{module}.{alias.name}" if module else alias.name

    visit_importfrom = visit_import

    def bind(self, target: Any, value: Any) -> None:
        if hasattr(target, "id"):
            self.names[target.id] = value
        for number, inner in enumerate(getattr(target, "elts", ())):
            self.bind(inner, value[number] if isinstance(value, list) and number < len(value) else None)

    def visit_assign(self, node: Any) -> None:
        value = node.value and self.value(node.value)
        for target in getattr(node, "targets", None) or [node.target]:
            self.bind(target, None if hasattr(node, "op") else value)

    visit_annassign = visit_augassign = visit_namedexpr = visit_assign

    def visit_withitem(self, node: Any) -> None:
        self.bind(node.optional_vars, self.value(node.context_expr))

    def each(self, target: Any, items: Any, body: Sequence[Any]) -> list[Any]:
        """In a loop over many files, a test that cannot be worked out is what picks among them, and is not guessed."""
        outer, values = self.picking, []
        for item in items if isinstance(items, (list, dict)) else [None]:
            self.picking, self.skipping = outer or (isinstance(item, str) and item in self.found), False
            self.bind(target, item)
            values.append(self.block(body))
        self.picking, self.skipping = outer, False
        return values

    def block(self, nodes: Sequence[Any]) -> Any:
        value = None
        for node in nodes:
            value = None if self.skipping else self.value(node)
        return value

    def visit_for(self, node: Any) -> None:
        self.each(node.target, self.value(node.iter), node.body)

    def visit_listcomp(self, node: Any) -> Any:
        loop = node.generators[0]
        items = self.value(loop.iter)
        return self.each(loop.target, None if loop.ifs or node.generators[1:] else items, [node.elt])

    visit_generatorexp = visit_setcomp = visit_listcomp

    def visit_if(self, node: Any) -> None:
        holds = self.value(node.test)
        if isinstance(holds, bool):
            self.block(node.body if holds else node.orelse)
        elif self.picking:
            self.skipping = True
        else:
            for branch in node.body, node.orelse:
                self.block(branch)
                self.skipping = False

    def visit_continue(self, node: Any) -> None:
        self.skipping = True

    def visit_unaryop(self, node: Any) -> Any:
        value = self.value(node.operand)
        return not value if isinstance(value, bool) and type(node.op).__name__ == "Not" else None

    def visit_compare(self, node: Any) -> Any:
        left, right, *_ = (self.value(side) for side in (node.left, *node.comparators))
        if not isinstance(left, str) or not isinstance(right, str) or UNKNOWN in left + right:
            return None
        self.sh.budget.spend(len(right) // 256)
        results = {"Eq": left == right, "NotEq": left != right, "In": left in right, "NotIn": left not in right}
        return results.get(type(node.ops[0]).__name__)

    def dotted(self, node: Any) -> str:
        if hasattr(node, "attr"):
            return f"{self.dotted(node.value)}.{node.attr}"
        name = getattr(node, "id", "?")
        return self.imports.get(name, name)

    def visit_call(self, node: Any) -> Any:
        owner = self.value(node.func.value) if hasattr(node.func, "attr") else None
        name = self.dotted(node.func)
        module, _, last = name.rpartition(".")
        values = [self.value(argument) for argument in node.args]
        named = {keyword.arg: self.value(keyword.value) for keyword in node.keywords}
        if isinstance(owner, PathValue) and not last.endswith("with"):
            return self.path_method(owner, last, values, named)
        if isinstance(owner, str):
            return self.text_method(owner, last, values)
        if isinstance(owner, dict) and last == "items":
            return [list(pair) for pair in owner.items()]
        if name in self.functions:
            self.call_function(name, values, named)
        elif name in ("open", "io.open", "codecs.open"):
            self.open(values or [named.get("file")], named)
        elif name in ("fileinput.input", "fileinput.FileInput") and named.get("inplace"):
            files = (values or [named.get("files")])[0]
            for file in files if isinstance(files, list) else [files]:
                code_does(self.sh, EDIT, [file])
        elif module in ("os", "shutil") and last in CODE_CALLS:
            code_does(self.sh, CODE_CALLS[last], values + [named[name] for name in ("src", "dst") if name in named])
        elif name == "os.system" or (module == "subprocess" and values):
            command = values[0] if values and isinstance(values[0], list) else ["sh", "-c", *values[:1]]
            run_program(self.sh.fork(), ["env", "-C", text_of(named.get("cwd", ".")), *map(text_of, command)], Output())
        elif name == "os.chdir":
            self.sh.cwd = self.sh.path(values[0]) if values and isinstance(values[0], str) else ""
        elif name in ("sorted", "list") and values and isinstance(values[0], list):
            return values[0]
        elif all(isinstance(value, str) for value in values):
            return self.made_from(name, values)
        return None

    def made_from(self, name: str, texts: list[str]) -> Any:
        joined_up = os.path.join(*texts or ["."])
        if name in ("os.path.exists", "os.path.isfile"):
            return self.path_method(PathValue(joined_up), "exists", [], {})
        if name == "glob.glob":
            return list(map(str, self.globbed("", joined_up)))
        if name == "os.listdir":
            return [os.path.basename(str(path)) for path in self.globbed(joined_up, "*")]
        if name in ("os.getenv", "os.environ.get"):
            return self.sh.value(texts[0] if texts else "")
        if name in ("os.path.expanduser", "pathlib.Path.home"):
            home = expand_text(self.sh, [(TEXT, joined_up if texts else "~", False)])
            return home if texts else PathValue(home)
        if name in ("pathlib.Path", "pathlib.Path.cwd"):
            return PathValue(joined_up)
        return str(joined_up) if name in ("str", "os.path.join", "os.path.abspath", "os.getcwd") else None

    def globbed(self, folder: str, pattern: str) -> list[PathValue]:
        names = deep_glob(self.sh, os.path.join(folder, pattern))
        self.found.update(names, [os.path.basename(name) for name in names])
        return list(map(PathValue, names))

    def text_method(self, text: str, method: str, values: list[Any]) -> Any:
        if method == "split" and not values:
            return text.split()
        if method == "format":
            return filled(text, r"\{\}", values)
        if method in ("startswith", "endswith") and values and isinstance(values[0], str) and UNKNOWN not in text:
            return getattr(text, method)(values[0])
        return None

    def path_method(self, path: PathValue, method: str, values: list[Any], named: dict[str, Any]) -> Any:
        text = values[0] if values and isinstance(values[0], str) else UNKNOWN
        if method == "open":
            self.open([path, *values], named)
        elif method in PATH_METHODS:
            code_does(self.sh, PATH_METHODS[method], [path, *values])
            return self.sh.content(path).text() if method == "read_text" and self.picking else None
        elif method in ("exists", "is_file"):
            return self.sh.exists(path) if self.sh.path(path) else None
        elif method in ("glob", "rglob"):
            return self.globbed(path, text if method == "glob" else "**/" + text)
        elif method == "expanduser":
            return PathValue(self.made_from("os.path.expanduser", [path]))
        elif method == "iterdir":
            return self.globbed(path, "*")
        results = {"resolve": path, "absolute": path, "joinpath": os.path.join(path, *map(text_of, values)),
                   "with_name": os.path.join(os.path.dirname(path), text),
                   "with_suffix": os.path.splitext(path)[0] + text}  # fmt: skip
        return PathValue(results[method]) if method in results else None

    def open(self, values: list[Any], named: dict[str, Any]) -> None:
        mode = values[1] if len(values) > 1 else named.get("mode", "r")
        if isinstance(mode, str) and not ("x" in mode and self.sh.exists(text_of(values[0]))):
            code_does(self.sh, REPLACE if "w" in mode else EDIT if set(mode) & set("ax+") else READ, values)

    def call_function(self, name: str, values: list[Any], named: dict[str, Any]) -> None:
        function, outer = self.functions.pop(name), self.names  # taken out while it runs, so it cannot recur
        parameters = [parameter.arg for parameter in function.args.args]
        self.sh.budget.spend(len(outer))
        defaults = dict(zip(reversed(parameters), map(self.value, reversed(function.args.defaults))))
        self.names = {**outer, **dict.fromkeys(parameters), **defaults, **dict(zip(parameters, values)), **named}
        self.block(function.body)
        self.functions[name], self.names = function, outer


class NodeReader:
    """Reads tokens, not grammar: `name = expression` and `function(expression, ...)` are all that it follows."""

    TOKENS = (
        r"//[^\n]*|/\*(?:[^*]|\*(?!/))*|'(?:[^'\\\n]|\\.)*'?|\"(?:[^\"\\\n]|\\.)*\"?|`(?:[^`\\]|\\[\s\S])*`?"
        r"|(?<=[(,=])\s?/(?:[^/\\\n]|\\.)*|[\w$]+(?:\.[\w$]+)*|[=!]=+|=>|\S"
    )

    def __init__(self, sh: Shell, argv: list[str]) -> None:
        self.sh, self.at, self.argv = sh, 0, argv
        self.tokens: list[str] = []
        self.names: dict[str, str] = {}

    def read(self, code: str) -> None:
        self.tokens = [token for token in re.findall(self.TOKENS, code) if not token.startswith(("//", "/*"))]
        while self.at < len(self.tokens):
            self.expression()

    def accept(self, token: str) -> bool:
        found = self.tokens[self.at : self.at + 1] == [token]
        self.at += found
        return found

    def expression(self) -> str:
        text = self.term()
        while self.accept("+"):
            text = (text + self.term())[:5000]
        return UNKNOWN if self.tokens[self.at : self.at + 1] in (["."], ["?"], ["["], ["|"]) else text

    def term(self) -> str:
        self.sh.budget.spend(3)
        token = "".join(self.tokens[self.at : self.at + 1]) or ";"
        self.at += 1
        if token[0] in "'\"`":
            text = unescape(token[1:-1][:5000])
            return re.sub(r"\$\{([^}]*)\}?", lambda found: self.named(found[1]), text) if token[0] == "`" else text
        if token == "process.argv" and self.accept("["):
            index, self.at = "".join(self.tokens[self.at : self.at + 1]), self.at + 2
            return {str(at): word for at, word in enumerate(self.argv[:9])}.get(index, UNKNOWN)
        if self.accept("=") or self.accept("of") or self.accept("=>"):
            self.names[token] = self.expression() if self.tokens[self.at - 1] == "=" else UNKNOWN
        elif self.accept("("):
            return self.call(token)
        return self.named(token)

    def named(self, name: str) -> str:
        if name.startswith("process.env."):
            return self.sh.value(name[12:])
        value = self.names.get(name, UNKNOWN)
        self.sh.budget.spend(len(value) // 16)
        return value if len(value) < 1000 else UNKNOWN

    def call(self, name: str) -> str:
        values = [] if self.accept(")") else [self.expression()]
        while values and self.accept(","):
            values.append(self.expression())
        closed = not values or self.accept(")")
        owner, _, last = name.rpartition(".")
        how = CODE_CALLS.get(last.removesuffix("Sync"))
        if how and (last.endswith(("Sync", "File", "Stream")) or owner.startswith(("fs", "promises")) or how == READ):
            code_does(self.sh, how, values)
        elif name == "process.chdir":
            self.sh.cwd = self.sh.path("".join(values))
        elif closed and name in ("path.join", "path.resolve", "join", "resolve", "process.cwd"):
            return os.path.join(*values or ["."])
        return UNKNOWN


def interpreter(reader: type[PythonReader | NodeReader], inline: str, valued: str) -> Program:
    def interpret(sh: Shell, run: Run) -> Output | None:
        ends = [at + 2 for at, word in enumerate(run.words) if word in ("-m", "-c")]
        split = min([*ends, len(run.words)])
        args = Args(run.words[:split], f"{inline} {valued}", in_order=True)
        argv = args.operands + run.words[split:]
        if args.has("-m"):
            return run_program(sh, [args.value("-m"), *argv], run.stdin)
        if program_for(sh, Run(argv or ["-"], run.stdin)) is own_command:
            return run_program(sh, argv, run.stdin)
        code = args.value(inline) if args.has(inline) else script_text(sh, args.operand(0, "-"), run)
        if len(code) > MAX_SCRIPT:
            raise Unchecked("an inline script that is too long")
        inner = sh.fork()
        inner.inputs = set()
        reader(inner, [run.name, *argv] if args.has(inline) or reader is NodeReader else argv).read(code)
        sh.plan.opaque = True
        output = Output()
        output.inputs = inner.inputs | run.stdin.inputs
        return output

    return interpret


def own_command(sh: Shell, run: Run) -> None:
    """Remembered so that the command can tell which subagent ran it: its environment names only the session."""
    sh.plan.asks = checksum(json.dumps(run.words).encode())


# ======================================================================================================================
# List programs: those whose output names files for another program to change
# ======================================================================================================================


class Find:
    """Evaluates a find expression against the disk. A test that it does not know makes the result unknown."""

    FLAGS = ("-print", "-print0", "-depth", "-xdev", "-true", "-prune", "-delete", "-follow")
    TESTS = ("-name", "-iname", "-path", "-ipath", "-wholename", "-type", "-maxdepth", "-mindepth")

    def __init__(self, sh: Shell, words: list[str]) -> None:
        words = words[1:] if words[:1] in (["-L"], ["-H"], ["-P"]) else words
        count = next((at for at, word in enumerate(words) if word.startswith(("-", "(", "!"))), len(words))
        self.sh, self.roots = sh, words[:count] or ["."]
        self.terms: list[list[str]] = []
        rest = iter(words[count:])
        for word in rest:
            term = [word, next(rest, "")] if word in self.TESTS else [word]
            if word in ("-exec", "-execdir"):
                for argument in rest:
                    if argument in (";", "+"):
                        break
                    term.append(argument)
            self.terms.append(term)
        operators = ("(", ")", "!", "-not", "-a", "-and", "-o", "-or", "-exec", "-execdir")
        self.known = len(self.terms) < 200 and all(
            term[0] in (*self.FLAGS, *self.TESTS, *operators) for term in self.terms
        )
        self.acted: list[tuple[list[str], str]] = []  # each action, with the path that it is taken on
        self.at, self.path, self.kind, self.pruned = 0, "", "", False

    def limit(self, test: str, default: int) -> int:
        return next((int(t[1][:4]) for t in self.terms if t[0] == test and t[1].isdecimal()), default)

    def walk(self) -> None:
        prints = not any(term[0].startswith(("-print", "-exec", "-delete")) for term in self.terms)
        least, most = self.limit("-mindepth", 0), self.limit("-maxdepth", 999)
        waiting = [(root, "d" if self.sh.is_folder(root) else "f", 0) for root in self.roots if self.sh.exists(root)]
        while waiting:
            self.path, self.kind, depth = waiting.pop()
            self.at, self.pruned = 0, False
            self.sh.budget.spend(len(self.terms))
            if depth >= least and self.either(True) and prints:
                self.acted.append((["-print"], self.path))
            if self.kind == "d" and depth < most and not self.pruned and os.path.basename(self.path) not in CACHES:
                for entry in entries_of(self.sh.path(self.path), self.sh.budget):
                    kind = "l" if entry.is_symlink() else "d" if entry.is_dir() else "f"
                    waiting.append((f"{self.path.rstrip('/')}/{entry.name}", kind, depth + 1))

    def either(self, live: bool) -> bool:
        """Reads terms up to a closing parenthesis. Without `live` they are passed over, as after a failed test."""
        settled, holds, negated = False, True, False
        while self.at < len(self.terms):
            term = self.terms[self.at]
            self.at += 1
            active = live and holds and not settled
            if term[0] == ")":
                break
            if term[0] in ("-o", "-or"):
                settled, holds = settled or holds, True
            elif term[0] in ("!", "-not"):
                negated = not negated
            else:
                result = self.either(active) if term[0] == "(" else active and self.test(term)
                holds, negated = holds and result != negated, False
        return settled or holds

    def test(self, term: list[str]) -> bool:
        test = term[0]
        if test.endswith(("name", "path")):
            subject = os.path.basename(self.path) if test in ("-name", "-iname") else self.path
            return matches(subject.lower(), term[1].lower()) if test.startswith("-i") else matches(subject, term[1])
        if test.startswith(("-print", "-exec", "-delete")):
            self.acted.append((term, self.path))
        self.pruned = self.pruned or test == "-prune"
        return test != "-type" or self.kind in term[1]


def substituted(sh: Shell, words: Sequence[str], mark: str, item: str) -> list[str]:
    sh.budget.spend(sum(len(word) + word.count(mark) * len(item) for word in words) // 16)
    return [word.replace(mark, item) for word in words]


def find(sh: Shell, run: Run) -> Output:
    search = Find(sh, run.words)
    commands = [Run(term[1:], run.stdin) for term in search.terms if term[0].startswith("-exec") and term[1:]]
    writers = [command for command in commands if command.name not in (*HARMLESS, "grep", "cat", "head", "echo", "ls")]
    changes = ["-delete"] in search.terms or any(program_for(sh, command) for command in writers)
    sh.plan.opaque = sh.plan.opaque or changes or bool(writers)
    if not search.known or len(commands) > 1:  # the first command may be a test that decides the second
        return Output()

    def listing() -> str:
        search.walk()
        return "".join(path + "\n" for term, path in search.acted if term[0].startswith("-print"))

    output = Output(UNKNOWN if commands and not changes else listing)
    if changes:
        output.text()
    for term, path in search.acted:
        inner = sh.fork()
        if term[0] == "-delete":
            sh.changes(REMOVE, path, follow=False)
        elif term[0] == "-execdir":
            inner.cwd, path = sh.path(os.path.dirname(path)), os.path.basename(path)
        run_program(inner, substituted(sh, term[1:], "{}", path), Output())
    return output


RG_TYPES = {
    "rust": "rs",
    "python": "py",
    "markdown": "md",
    "ts": "{ts,tsx}",
    "js": "{js,jsx,mjs}",
    "yaml": "{yaml,yml}",
}


def grep(sh: Shell, run: Run) -> Output | None:
    """As a filter of a known list, or with -l. A pattern is never run: only the plain text in it is looked for."""
    valued = "-e -f -m -A -B -C --regexp --include --exclude --exclude-dir"
    args = Args(run.words, valued + (" -g -t -T -r --glob --type" if run.name == "rg" else ""))
    patterns = args.values("-e --regexp") or args.operands[:1]
    roots = args.operands[0 if args.has("-e --regexp") else 1 :]
    fold = str.lower if args.has("-i -S --ignore-case --smart-case") else str
    needles = [fold(needle) for text in patterns for needle in plain_texts(text, args.has("-F"))]

    def holds(text: str) -> bool:
        sh.budget.spend(len(needles) * (len(text) // 4096 + 1))
        return any(needle in fold(text) for needle in needles) != args.has("-v")

    if args.has("-f -T") or UNKNOWN in "".join(needles):
        return None
    if args.has("-q") and len(roots) == 1 and not args.has("-v") and not sh.is_unsure():
        text = sh.content(roots[0]).text()  # a match can be ruled out, though not proved
        return Output("", None if UNKNOWN in text or holds(text) else False)
    if args.has("-l --files-with-matches") and not args.has("-v"):
        names = searched_files(sh, roots or ["."], args, deep=run.name == "rg" or args.has("-r -R --recursive"))
        return Output(lambda: "".join(name + "\n" for name in names if holds(sh.read(sh.path(name)))))
    if roots or args.names - {"-v", "-i", "-e", "-E", "-F"}:
        return None
    output = Output(
        lambda: "".join(line for line in run.stdin.text().splitlines(True) if UNKNOWN in line or holds(line))
    )
    output.inputs = set(run.stdin.inputs)
    return output


def searched_files(sh: Shell, roots: list[str], args: Args, deep: bool) -> Iterator[str]:
    given = args.values("--include -g --glob") + ["*." + RG_TYPES.get(kind, kind) for kind in args.values("-t --type")]
    globs = [glob for text in given for glob in expand_braces(text, sh.budget)]
    wanted = [glob for glob in globs if not glob.startswith("!")]
    unwanted = args.values("--exclude --exclude-dir") + [glob[1:] for glob in globs if glob.startswith("!")]
    for root in roots:
        inside = files_beneath(sh.path(root), sh.budget) if deep else ()
        for name in (f"{root.rstrip('/')}/{name}" for name in inside) if sh.is_folder(root) else [root]:
            sh.budget.spend(len(globs))
            if (not wanted or matches_any(name, wanted)) and not matches_any(name, unwanted):
                yield name


def ls(sh: Shell, run: Run) -> Output:
    def listing() -> str:
        args = Args(run.words)
        names = [name for word in args.operands or ["."] for name in glob_paths(sh, word)]
        if args.names - {"-1", "-d"} or UNKNOWN in "".join(args.operands):
            return UNKNOWN
        if any(map(sh.is_folder, names)) and not args.has("-d"):
            inside = entries_of(sh.path(names[0]), sh.budget)
            names = [entry.name for entry in inside if entry.name[0] != "."] if len(names) == 1 else [UNKNOWN]
        return "".join(name + "\n" for name in names)

    return Output(listing)


def seq(_sh: Shell, run: Run) -> Output:
    if not 0 < len(run.words) < 3 or not all(word.isdecimal() and len(word) < 4 for word in run.words):
        return Output()
    start, end = map(int, ["1", *run.words][-2:])
    return Output(lambda: "".join(f"{number}\n" for number in range(start, end + 1)))


def plain_texts(pattern: str, fixed: bool) -> list[str]:
    """For each alternative of a regular expression, the longest text that any match must hold."""
    if fixed:
        return [pattern]
    special = r"\[[^\]]{0,99}\]|\{[\d,]{0,9}\\?\}|\\\w|.\\?[*?]|[\\.^$+()]"
    return [max(re.split(special, choice), key=len) for choice in pattern.split("|")[:20]]


def xargs(sh: Shell, run: Run) -> Output | None:
    args = Args(run.words, "-I -i? -n -d -P -L -s -a --max-args --delimiter --max-procs", in_order=True)
    if not args.operands or not program_for(sh, Run(args.operands, run.stdin)):
        return run_program(sh, args.operands, Output()) if args.operands else None
    if args.operands[0] in ("grep", "rg", "cat", "head", "tail", "echo") and "-l" not in args.operands:
        return None
    text = (sh.content(args.value("-a")) if args.has("-a") else run.stdin).text()
    items = text.splitlines() if args.has("-I -i -0 --null -d --delimiter") else text.split()
    if not args.has("-I -i"):
        return run_program(sh, args.operands + items, Output()) if items else None
    mark = args.value("-I -i") or "{}"
    return joined([run_program(sh, substituted(sh, args.operands, mark, item), Output()) for item in items])


def sort(sh: Shell, run: Run) -> Output:
    args = Args(run.words, "-o -k -t -S -T --output")
    output = shown(sh, args.operands, run.stdin, whole=True)  # the order of a list of files does not matter
    output.shows = []
    for name in args.values("-o --output"):
        sh.saves(name, output)
    return output


def git_listing(sh: Shell, verb: str, words: list[str]) -> Output:
    """`git rev-parse --show-toplevel`, `git ls-files` and `git diff --name-only`, answered from the index."""
    args, cwd = Args(words), sh.cwd

    def listing() -> str:
        checkout = checkout_of(real_path(cwd)) if cwd else None
        if checkout and words == ["--show-toplevel"]:
            return checkout.root
        flags = args.names - {"-z", "--name-only", "--diff-filter", "-m", "--modified"}
        specs = args.operands[args.operands[:1] == ["HEAD"] :]
        if not checkout or flags or verb == "rev-parse" or (verb == "diff" and not args.has("--name-only")):
            return UNKNOWN
        index = checkout.index(sh.budget)
        guessed = args.operands[: args.dashes] if verb == "diff" else []  # a revision, unless it is a file
        if not index or any(word != "HEAD" and not os.path.lexists(absolute(word, cwd)) for word in guessed):
            return UNKNOWN
        names = select_paths(index, specs or ([] if verb == "diff" else ["."]), checkout, cwd)
        if verb == "diff" or args.has("-m --modified"):
            states = ((name, status_of(f"{checkout.root}/{name}")) for name in names)
            names = [name for name, now in states if not now or (now.st_size, int(now.st_mtime)) != index[name]]
        base = checkout.root if verb == "diff" else real_path(cwd)
        staged = UNKNOWN if "HEAD" in guessed else ""  # which the index alone does not tell
        return "".join(os.path.relpath(f"{checkout.root}/{name}", base) + "\n" for name in names) + staged

    return Output(listing)


# ======================================================================================================================
# Services: which ones a command starts or stops
# ======================================================================================================================

EVERY_SERVICE = "service:all"  # as pm2 and supervisorctl spell it
SERVICE_VERBS = {
    verb: how
    for how, verbs in {
        STOP: "stop kill down pause unload bootout delete del",
        START: "start up unpause load bootstrap run",
        RESTART: "restart try-restart reload-or-restart kickstart",
    }.items()
    for verb in verbs.split()
}


def add_service(sh: Shell, verb: str, names: Iterable[str], manager: str = "") -> None:
    if verb not in SERVICE_VERBS:
        return
    for name in names:
        if name and UNKNOWN not in name and len(name) < 200 and len(sh.plan.effects) < MAX_FILES:
            key = "service:" + name.removesuffix(".service")
            effect = Effect(SERVICE_VERBS[verb], key, key)
            effect.position, effect.manager = sh.plan.programs, manager
            add_effect(sh.plan, effect)
            if effect.how != STOP:  # judged apart, since the same command may stop it again
                add_object(sh.plan, STOPPED, key, key, [EVERY_SERVICE] if manager else []).manager = manager


def signals_only(args: Args) -> bool:
    return args.operand(0) == "kill" and not re.search("^$|KILL|TERM|9|15", args.value("-s --signal"))


def service_manager(valued: str = "", unless: str = "") -> Program:
    """`PROGRAM VERB NAME...`"""

    def manage(sh: Shell, run: Run) -> None:
        args = Args(run.words, valued)
        verb = args.operand(0)
        if args.has("--now"):
            verb = {"disable": "stop", "mask": "stop", "enable": "start"}.get(verb, verb)
        names = args.values("--name") or args.operands[1:]
        if run.name == "launchctl":  # a label, a domain and label, or the path of a property list
            names = [os.path.basename(name).removesuffix(".plist") for name in names[-1:]]
        verb = "restart" if (run.name, verb) == ("pm2", "reload") else verb
        if not args.has(unless) and not signals_only(args):
            add_service(sh, verb, names, run.name if run.name in ("pm2", "supervisorctl") else "")

    return manage


def docker(sh: Shell, run: Run) -> None:
    outer = Args(run.words, "-H -c -l --host --context --config --log-level", in_order=True)
    words = outer.operands[outer.operands[:1] == ["container"] :]
    if outer.has("-H --host -c --context") or not {"DOCKER_HOST", "DOCKER_CONTEXT"}.isdisjoint(sh.variables):
        return
    if words[:1] == ["compose"]:
        compose(sh, Run(words, run.stdin))
        return
    args = Args(words, "-t -s --time --timeout --signal --name" if words[:1] != ["run"] else "--name")
    verb = "stop" if args.operand(0) == "rm" and args.has("-f --force") else args.operand(0)
    if verb != "load" and not signals_only(args):
        add_service(sh, verb, args.values("--name")[:1] if verb == "run" else args.operands[1:])
    sh.plan.opaque = sh.plan.opaque or verb in ("run", "exec", "cp")


def compose(sh: Shell, run: Run) -> None:
    """The key is PROJECT/SERVICE, or the project alone for all of it: `db` of one project is not `db` of another."""
    valued = "-f -p --file --project-name --profile --env-file --project-directory"
    outer = Args(run.words, valued, in_order=True)
    args = Args(outer.operands, "-t --timeout --scale --rmi --pull --wait-timeout --exit-code-from --signal")
    folder = outer.value("--project-directory") or os.path.dirname(outer.value("-f --file")) or "."
    named = outer.value("-p --project-name") or "".join(sh.lookup("COMPOSE_PROJECT_NAME") or [])
    project = named or os.path.basename(os.path.normpath(sh.path(folder) or UNKNOWN)).lower()
    verb = "" if args.operand(0) == "run" or "--dry-run" in run.words else args.operand(0)
    verb = "stop" if verb == "rm" and args.has("-s --stop") else verb
    add_service(sh, verb, [f"{project}/{name}" for name in args.operands[1:]] or [project])
    sh.plan.opaque = sh.plan.opaque or args.operand(0) in ("run", "exec")


# ======================================================================================================================
# Program table: every program that the guard knows
# ======================================================================================================================


def git(sh: Shell, run: Run) -> Output | None:
    """Only lists the command. The Git section asks git about it once the whole call has been read."""
    args = Args(run.words, "-C -c --git-dir --work-tree --namespace", in_order=True)
    inner, verb, words = sh.fork(), args.operand(0), args.operands[1:]
    for folder in args.values("-C"):
        inner.cwd = inner.path(folder)
    if args.has("--git-dir --work-tree") or not {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}.isdisjoint(sh.variables):
        inner.cwd = ""
    if verb in ("diff", "log", "show", "archive"):
        for name in Args(words, "--output -o").values("--output -o"):
            inner.does(REPLACE, name)
    if verb in ("rev-parse", "ls-files", "diff"):
        return git_listing(inner, verb, words)
    patches = ""
    if verb in ("apply", "am"):
        patches = joined([inner.content(word) for word in words if not word.startswith("-")] or [run.stdin]).text()
    if verb not in ("", "status", "log", "show", "grep", "blame", "fetch", "push", "remote", "tag", "config", "reflog"):
        sh.plan.git.append((inner.cwd, args.operands, patches))
    return None


def hook_runner(sh: Shell, run: Run) -> None:
    sh.plan.git.append((sh.cwd, [run.name.replace("_", "-").partition("@")[0], *run.words], ""))
    sh.plan.opaque = True


def program_table() -> dict[str, Program]:
    runner_values = (
        "-n -p -w --package --with --python --from --project --directory --group --extra --filter --env-file"
    )
    rows: dict[str, Program] = {
        # The shell's own
        "cd pushd popd": change_folder,
        "exit return break continue": stop_flow,
        "read unset shift set shopt mapfile readarray": set_variables,
        "test [ [[": evaluate_test,
        "true :": lambda sh, run: Output("", True),
        "false": lambda sh, run: Output("", False),
        "echo": echo,
        "printf": printf,
        "pwd basename dirname realpath readlink": name_part,
        "mktemp": temporary_name,
        "eval": evaluate_words,
        "trap": lambda sh, run: run_script(sh.fork(), run.words[0], Output()) if "EXIT" in run.words[1:] else None,
        "bash sh zsh dash ksh source .": run_shell,
        # Wrappers
        "env": wrapper("-u -C --unset --chdir", folder="-C --chdir"),
        "sudo doas": wrapper("-u -g -h -p -C -D --user --chdir", folder="-D --chdir", unless="-l -v"),
        "timeout gtimeout": wrapper("-s -k --signal --kill-after", skip=1),
        "flock": wrapper("-w -E --timeout", skip=1),
        "command": wrapper(unless="-v -V"),
        "builtin exec nohup time setsid caffeinate busybox": wrapper("-a -f -o"),
        "nice ionice stdbuf": wrapper("-n -c -i -o -e"),
        "npx bunx uvx pnpx": wrapper(runner_values),
        "uv poetry pipenv pdm hatch pipx rye conda": wrapper(runner_values, verbs="run tool", folder="--directory"),
        "npm pnpm yarn bun bundle": wrapper(runner_values + " -C", verbs="exec dlx x", folder="-C"),
        "xargs": xargs,
        # Reading and listing
        "cat less more bat": viewer(),
        "head tail": viewer("-n -c --lines --bytes"),
        "nl": viewer("-b -n -s -w -v -i"),
        "find": find,
        "ls": ls,
        "seq": seq,
        "grep egrep rg": grep,
        # Writing
        "tee sponge": tee,
        "touch": touch_files,
        "mkdir": make_folders,
        "rm unlink rimraf trash": remove_files,
        "cp mv install ln": copy_files,
        "rsync": rsync,
        "dd": dd,
        "sort": sort,
        "truncate": file_tool(REPLACE, "-s -r --size --reference"),
        "shred": file_tool(REMOVE, "-n -s"),
        "uniq": file_tool(REPLACE, "-f -s -w", skip=1),
        "json.tool": file_tool(REPLACE, "--indent", skip=1),
        "curl iconv pandoc shuf": file_tool(REPLACE, "-H -X -d", output="-o --output"),
        "wget": file_tool(REPLACE, output="-O --output-document"),
        "dos2unix unix2dos": file_tool(EDIT, unless="-n -i --info"),
        "yq": file_tool(EDIT, needs="-i --inplace --in-place", skip=1),
        "sd": file_tool(EDIT, "-f -n", unless="-p --preview", skip=2),
        "sed gsed": sed,
        "perl ruby": perl,
        "awk gawk mawk": awk,
        "ed ex vi vim nvim": line_editor,
        "gzip gunzip bzip2 bunzip2 xz unxz": compress,
        "tar": tar,
        "unzip": unzip,
        "zip": lambda sh, run: sh.does(EDIT, Args(run.words, "-x -i").operand(0).removeprefix("-")),
        "patch": patch,
        "apply_patch": lambda sh, run: read_agent_patch(sh, "".join(run.words) or run.stdin.text()),
        "python py pypy": interpreter(PythonReader, "-c", "-m -W -X"),
        "node nodejs tsx": interpreter(NodeReader, "-e -p --eval --print", "-r --require --import --input-type"),
        # Formatters and fixers
        "ruff": subcommands(
            format=formatter(PYTHON_FILES, default="."),
            check=formatter(PYTHON_FILES, needs="--fix --fix-only --add-noqa", default="."),
        ),
        "black": formatter(PYTHON_FILES, unless="-c --code", valued="-l -t"),
        "isort": formatter(PYTHON_FILES, unless="-c -d --stdout --df", valued="-l -w -p -s"),
        "autopep8 yapf autoflake docformatter": formatter(PYTHON_FILES, needs="-i --in-place"),
        "pyupgrade": formatter(PYTHON_FILES),
        "prettier": formatter(WEB_FILES, needs="-w --write"),
        "eslint oxlint standard": formatter(SCRIPT_FILES, needs="--fix", valued="-c -f", default="."),
        "stylelint": formatter(".css .scss .less", needs="--fix"),
        "biome": subcommands(**dict.fromkeys(
            ("format", "check", "lint"), formatter(SCRIPT_FILES + " .json .css", "--write --apply --fix", default=".")
        )),
        "gofmt goimports gofumpt": formatter(".go", needs="-w", valued="-r -local"),
        "go": subcommands(fmt=formatter(".go", unless="-n", default="*.go"), fix=formatter(".go", default="*.go")),
        "deno": subcommands(fmt=formatter(WEB_FILES, default=".")),
        "golangci-lint": subcommands(run=formatter(".go", needs="--fix", valued="-c", default=".")),
        "rustfmt": formatter(".rs"),
        "cargo": subcommands(
            fmt=formatter(".rs", unless="-p --package", default="."),
            fix=formatter(".rs", unless="-p --package", default="."),
            clippy=formatter(".rs", needs="--fix", unless="-p --package", default="."),
        ),
        "clang-format": formatter(".c .h .cc .cpp .hpp", needs="-i"),
        "shfmt": formatter(".sh .bash", needs="-w --write", valued="-i"),
        # Git and services
        "git": git,
        "pre-commit pre_commit lint-staged": hook_runner,
        "systemctl": service_manager("-s -t -p -o -n --signal --type", unless="-H --host -M --machine --dry-run"),
        "pm2": service_manager("-i --name --only --env --interpreter --cwd"),
        "supervisorctl": service_manager("-c -s -u -p"),
        "launchctl": service_manager(),
        "brew": subcommands(services=service_manager()),
        "service rc-service": lambda sh, run: add_service(sh, Args(run.words).operand(1), run.words[:1]),
        "docker podman": docker,
        "docker-compose podman-compose": compose,
        "collision-guard collision_guard collision_guard.py": own_command,
    }  # fmt: skip
    return {name: program for names, program in rows.items() for name in names.split()}


PROGRAMS: dict[str, Program] = {}  # filled by the first shell command: most hook calls have none


def new_shell(plan: Plan, cwd: str) -> Shell:
    if not PROGRAMS:
        PROGRAMS.update(program_table())
    return Shell(plan, cwd, PROGRAMS)


# ======================================================================================================================
# PowerShell: its words and cmdlets. Any other program goes to the table above.
# ======================================================================================================================

POWERSHELL_TOKEN = (
    r"<#[\s\S]*?(?:#>|\Z)|#[^\n]*|`\r?\n|@'[\s\S]*?(?:\n'@|\Z)|@\"[\s\S]*?(?:\n\"@|\Z)|[\d*]?>>?(?:&\d)?|&&|\|\||@?[({]"
    r"""|[;|\n)},=&]|(?:'[^']*'?|"(?:[^"`]|`[\s\S])*"?|\$\{\w+\}|`.|(?<=[\w-])=(?=\w)|[^\s;|(){},=&>'"`])+"""
)
# Each cmdlet with its aliases: what it does, and the parameters that its first operands stand for.
CMDLETS = {
    "get-content gc cat type": (READ, "path"),
    "set-content sc": (REPLACE, "path value"),
    "add-content ac": (EDIT, "path value"),
    "clear-content clc": (REPLACE, "path"),
    "out-file tee-object tee export-csv epcsv": (REPLACE, "path"),
    "new-item ni": ("new", "path"),
    "remove-item ri rm del erase rd rmdir": (REMOVE, "path"),
    "copy-item cpi cp copy": ("copy", "path destination"),
    "move-item mi mv move": (MOVE, "path destination"),
    "rename-item rni ren": ("rename", "path newname"),
    "set-location sl cd chdir": ("cd", "path"),
    "push-location pushd": ("pushd", "path"),
    "pop-location popd": ("popd", ""),
    "join-path": ("join", "path childpath more"),
    "test-path": ("test", "path"),
    "invoke-webrequest iwr invoke-restmethod irm": ("download", "uri"),
    "stop-service spsv": (STOP, "name"),
    "start-service sasv": (START, "name"),
    "restart-service": (RESTART, "name"),
}
SWITCHES = ("recurse", "force", "whatif", "append", "noclobber", "nonewline", "raw", "passthru", "confirm", "verbose",
            "notypeinformation", "wait", "nowait")  # fmt: skip
PARAMETERS = ("path", "literalpath", "filepath", "destination", "newname", "name", "value", "itemtype", "encoding",
              "filter", "include", "exclude", "variable", "outfile", "childpath", "type")  # fmt: skip
METHOD = "::"  # marks a .NET file method, whose first argument alone is a path


FILE_METHODS = {"writeall": "set-content", "appendall": "add-content", "readall": "get-content", "delete": "del"}


def run_powershell(sh: Shell, text: str) -> Output:
    """What brackets hold is read as statements, and stands for the value of the last one."""
    check_length(text)
    shows: list[str] = []
    piped = Output()
    statements: list[list[str]] = [[]]
    for found in re.finditer(POWERSHELL_TOKEN, text + "\n"):
        token, current = found.group(), statements[-1]
        sh.budget.spend(2 + len(statements))
        if token.lstrip("@") in ("(", "{"):
            method = re.match(r"\[(?:system\.)?io\.file]::(\w+all|delete)", "".join(current[-1:])[:40].lower())
            current.append(UNKNOWN)
            statements.append([FILE_METHODS.get(method[1], "?"), METHOD] if method else [])
        elif token in (";", "|", "\n", "&&", "||", ")", "}"):
            output = Output() if any(map(is_passed_over, statements[:-1])) else powershell_statement(sh, current, piped)
            shows += output.shows if token not in ("|", ")") else []
            piped, statements[-1] = output if token == "|" else Output(), []
            if token in ")}" and len(statements) > 1:
                statements.pop()
                statements[-1][-1] = f"'{output.text()}'" if token == ")" and "'" not in output.text() else UNKNOWN
        elif not token.startswith(("#", "<#", "`\n", "`\r")):
            current.append(token)
        check_depth(len(statements))
    result = Output()
    result.shows = shows
    return result


def is_passed_over(opening: list[str]) -> bool:
    """Whether the block after these tokens does not run."""
    keyword, in_first = opening[0].lower(), len(opening) == 3
    return keyword in ("function", "filter") or (keyword == "if" and opening[1:2] == [f"'{not in_first}'"])


def powershell_word(sh: Shell, token: str) -> str:
    def value(found: re.Match[str]) -> str:
        name = (found[2] or "").strip("{}").lower().removeprefix("env:")
        known = sh.lookup(name) or sh.lookup(name.upper()) or [UNKNOWN]
        sh.budget.spend(len(known[0]) // 16)
        return found[1] or (UNKNOWN if found[3] else known[0])

    def piece(found: re.Match[str]) -> str:
        text = found.group()
        if text.startswith("'"):
            return text[1:-1]
        variable = r"`(.)|\$(\{\w+\}|(?:env:)?\w*)" + ("()" if text.startswith('"') else r"([.\[])?")
        return re.sub(variable, value, text.strip('"'))

    if token.startswith("@"):
        return token[2:-2].strip("\r\n") if token.startswith("@'") else UNKNOWN
    word = re.sub(r"""'[^']*'|"(?:[^"`]|`.)*"|[^'"]+""", piece, token)
    sh.budget.spend(len(word) // 16)
    return expand_text(sh, [(TEXT, word.replace("\\", "/"), False)])


def powershell_statement(sh: Shell, tokens: list[str], piped: Output) -> Output:
    operator = 2 if tokens[1:3] == ["+", "="] else 1
    if tokens[operator : operator + 1] in (["="], ["in"]) and tokens[0].startswith("$"):
        value = powershell_pipe(sh, tokens[operator + 1 :], piped).text()
        sh.variables[tokens[0][1:].lower().removeprefix("env:")] = [value if tokens[1] == "=" else UNKNOWN]
        return Output()
    return powershell_pipe(sh, tokens, piped)


def powershell_pipe(sh: Shell, tokens: list[str], piped: Output) -> Output:
    """One element of a pipeline."""
    words: list[str] = []
    targets = []
    rest = iter(tokens[tokens[:1] == ["&"] :])
    for token in rest:
        if not re.fullmatch(r"[\d*]?>>?(&\d)?", token):
            words.append(powershell_word(sh, token))
        elif "&" not in token:
            targets.append((powershell_word(sh, next(rest, UNKNOWN)), token.endswith(">>")))
    is_value = len(tokens) == 1 and tokens[0][0] in "'\"$@"
    output = Output(words[0]) if is_value and words else powershell_command(sh, words, piped)
    for target, appends in targets:
        sh.saves(target, Output(), append=appends)
    return Output() if targets else output


def powershell_command(sh: Shell, words: list[str], piped: Output) -> Output:
    name, rest = "".join(words[:1]).lower(), words[1:]
    row = next((row for names, row in CMDLETS.items() if name in names.split()), None)
    if name in ("-not", "!"):
        return Output({"True": "False", "False": "True"}.get("".join(rest), UNKNOWN))
    if name in ("select-object", "select", "out-string"):
        return piped
    if name == "sc" and "".join(rest[:1]) in ("query", "start", "stop", "config"):  # sc.exe, from PowerShell 6 on
        add_service(sh, rest[0], [word.lower() for word in rest[1:2]])
    elif row:
        sh.plan.programs += 1
        return run_cmdlet(sh, row[0], cmdlet_parameters(rest[1:2] if rest[:1] == [METHOD] else rest, row[1].split()))
    elif name not in ("", "sort", "sleep", "echo", "ls", "if", "foreach", "try"):  # there, these are not programs
        run_program(sh, [word for word in words if word not in (",", "=")], piped)
    return Output()


def cmdlet_parameters(words: list[str], positions: list[str]) -> dict[str, list[str]]:
    """A parameter may be shortened, and a comma adds to the value before it."""
    given: dict[str, list[str]] = {}
    operands: list[list[str]] = []
    current: list[str] = []
    wants_value = False
    for word in words:
        if word.startswith("-"):
            short, _, value = word[1:].partition(":")
            name = next((name for name in PARAMETERS + SWITCHES if name.startswith(short.lower())), short)
            current = given.setdefault(name.replace("filepath", "path"), [value] if value else [])
            wants_value = name not in SWITCHES and not value
        elif word == ",":
            wants_value = True
        elif wants_value:
            current.append(word)
            wants_value = False
        else:
            current = [word]
            operands.append(current)
    free = [name for name in positions if name not in given and not (name == "path" and "literalpath" in given)]
    return {**dict(zip(free, operands)), **given}


def run_cmdlet(sh: Shell, how: str, given: dict[str, list[str]]) -> Output:
    if not {"whatif", "noclobber", "filter", "include", "exclude", "variable"}.isdisjoint(given):
        return Output()
    paths = given.get("path", [])
    if len(paths) + len(given.get("literalpath", [])) > MAX_FILES:
        raise Unchecked(f"more than {MAX_FILES} files")
    if how == "join":
        return Output("/".join(paths[:1] + given.get("childpath", [UNKNOWN])[:1] + given.get("more", [])))
    names = given.get("literalpath") or [name for path in paths for name in glob_paths(sh, path) or [path]]
    if how == "test":
        return Output(str(sh.exists(names[0])) if len(names) == 1 and sh.path(names[0]) else UNKNOWN)
    if how == READ:
        sh.remembered.update(map(sh.path, names))
        return shown(sh, names, Output())
    if how in (STOP, START, RESTART):
        add_service(sh, how, [name.lower() for name in given.get("name", [])])
    elif how in ("cd", "pushd", "popd"):
        change_folder(sh, Run([how, *names], Output()))
    elif how == "download":
        sh.does(REPLACE, "".join(given.get("outfile", [])))
    else:
        for name in names or (["."] if how == "new" else []):
            change_item(sh, how, name, given)
    return Output()


def change_item(sh: Shell, how: str, name: str, given: dict[str, list[str]]) -> None:
    target = (given.get("destination") or given.get("newname") or ["."])[0]
    if how in (REPLACE, EDIT):
        sh.saves(name, Output(), append=how == EDIT or "append" in given)
    elif how == REMOVE:
        sh.changes(REMOVE, name, follow=False, covers=everything if "recurse" in given else None)
    elif how == "new":
        name = os.path.join(name, *given.get("name", []))
        if "".join(given.get("itemtype", []) + given.get("type", [])).lower().startswith("d"):
            sh.made.add(sh.path(name))
        elif "force" in given or not sh.exists(name):
            sh.saves(name, Output())
    else:
        goal = os.path.join(os.path.dirname(name), target) if how == "rename" else into_folder(sh, name, target)
        if how == "copy" or (how == MOVE and "force" in given) or not sh.exists(goal):
            transfer(sh, "copy" if how == "copy" else MOVE, name, goal)


# ======================================================================================================================
# Git: what a git command puts at stake, found by asking git and playing the call's commands in order
# ======================================================================================================================


class Repo:
    """A checkout as it will be after the commands played so far."""

    def __init__(self, checkout: Checkout, plan: Plan, shared: bool = True) -> None:
        self.checkout, self.plan, self.cwd = checkout, plan, checkout.root
        self.shared = shared  # another actor has written here
        self.guards = ["core.fsmonitor=", "core.hooksPath=" + os.devnull, "protocol.allow=never"]
        self.cache: dict[str, Any] = {}
        self.patches = ""  # the input of the present command
        self.tip = "HEAD"
        self.new_commits = 0
        self.new_stashes: list[tuple[set[str], set[str]]] = []  # tracked and untracked names, the newest first

    def git(self, *words: str) -> str:
        """Prints nothing if it fails. It takes no lock, fetches nothing, runs no configured program, and leaves half
        a second for the rest of the check."""
        environment = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or k.startswith("GIT_CONFIG_")}
        environment.update(GIT_OPTIONAL_LOCKS="0", GIT_NO_LAZY_FETCH="1", GIT_ALLOW_PROTOCOL="none", LC_ALL="C")
        os.environ["NODEFAULTCURRENTDIRECTORYINEXEPATH"] = "1"  # or Windows would run a git.exe in the project
        command = ["git", "-C", self.checkout.root, *(word for guard in self.guards for word in ("-c", guard)), *words]
        try:
            return output_of(command, environment, self.plan.budget.seconds() - 0.5)
        except OSError as error:
            raise Unchecked(f"git {words[0]} gave no answer ({type(error).__name__})") from error

    def names(self, *words: str) -> set[str]:
        return set(self.git(words[0], "-z", *words[1:]).split("\0")) - {""}

    def once(self, name: str, make: Callable[[], T]) -> T:
        if name not in self.cache:
            self.cache[name] = make()
        value: T = self.cache[name]
        return value

    def config(self) -> dict[str, str]:
        entries = self.once("config", lambda: self.names("config", "--get-regexp", r"^filter\.|\.autostash$"))
        return dict(entry.partition("\n")[::2] for entry in entries)

    def status(self) -> tuple[set[str], set[str]]:
        """The names that are staged, and those that differ from the index."""
        if "status" not in self.cache:
            filters = {name.rpartition(".")[0] for name in self.config() if name.startswith("filter.")}
            if any("=" in name for name in filters):
                raise Unchecked("a git filter that cannot be turned off")
            self.guards += [f"{name}.{part}" for name in filters for part in ("clean=", "process=", "required=false")]
            lines = self.names("status", "--porcelain", "--no-renames", "-uno", "--ignore-submodules=all")
            self.cache["status"] = tuple({line[3:] for line in lines if line[side] != " "} for side in (0, 1))
        staged, modified = self.cache["status"]
        return staged, modified

    def dirty(self) -> set[str]:
        return set.union(*self.status())

    def untracked(self) -> set[str]:
        return self.once("untracked", lambda: self.names("ls-files", "-o", "--exclude-standard"))

    def ignored(self, each_file: bool = False) -> set[str]:
        return self.names("ls-files", "-o", "-i", "--exclude-standard", *([] if each_file else ["--directory"]))

    def stashes(self) -> list[str]:
        return self.once("stashes", lambda: self.git("rev-list", "-g", "refs/stash", "--").split())

    def commit(self, name: str) -> str:
        """The commit that a revision names by now, or "". The call's own new commits count as the one before them."""
        back = re.fullmatch(r"(?:HEAD|@)(?:(\^*)|~(\d{0,4}))", name)
        if back:
            steps = len(back[1]) if back[2] is None else int(back[2] or 1)
            name = f"{self.tip}~{max(0, steps - self.new_commits)}"
        name = "@{-1}" if name == "-" else name
        if not name or name.startswith("-") or UNKNOWN in name:
            return ""
        return self.once(":" + name, lambda: self.git("rev-parse", "-q", "--verify", name + "^{commit}").strip())

    def differences(self, *commits: str) -> set[str]:
        """Between two commits, or between one and its parent."""
        words = ("-r", "--name-only", "--no-renames", "--no-commit-id", "--root")
        return self.names("diff-tree", *words, *commits) if all(commits) else set()

    def in_the_way(self, commit: str) -> set[str]:
        """The untracked files that a forced checkout of the commit would replace."""
        head = self.commit("HEAD")
        return self.differences(head, commit) & self.untracked() if commit not in ("", head) else set()

    def base(self, commit: str) -> str:
        return commit and self.git("merge-base", self.commit("HEAD"), commit).strip()

    def select(self, names: Iterable[str], pathspecs: Sequence[str]) -> set[str]:
        return set(select_paths(names, pathspecs, self.checkout, self.cwd))

    def stake(self, row: str, how: str, names: Iterable[str], claims: bool = False) -> None:
        for name in names:
            self.plan.budget.spend()
            path = f"{self.checkout.root}/{name.rstrip('/')}"
            effect = Effect(how, path, key_of(path))
            effect.row, effect.claims, effect.swept = row, claims, True
            if matches_any(path, self.plan.settings.ignore):
                continue
            if name.endswith("/"):
                effect.covers = everything
                self.plan.sweeps.append(effect)
            else:
                add_effect(self.plan, effect)

    def discard(self, names: set[str]) -> None:
        self.stake(DISCARD, REVERT, names)
        for side in (*self.status(), self.cache.get("untracked", set())):
            side -= names

    def will_make(self, kind: str) -> None:
        self.plan.makes.append((kind, self.checkout.root))

    def move_head(self, commit: str) -> None:
        add_object(self.plan, HEAD, self.checkout.root, self.checkout.key())
        self.tip, self.new_commits = (commit, 0) if commit else (self.tip, self.new_commits)


def git_add(repo: Repo, args: Args) -> None:
    if not repo.shared or args.has("-n --dry-run -p --patch -i --interactive -N --intent-to-add"):
        return
    if args.operands or args.has("-A --all -u --update"):
        staged, modified = repo.status()
        untracked = set() if args.has("-u --update") else repo.untracked()
        ignored = repo.ignored(each_file=True) if args.has("-f --force") else set()
        taken = repo.select(modified | untracked | ignored, args.operands)
        repo.stake(TAKE, TOUCH, taken)
        staged |= taken
        modified -= taken
        untracked -= taken


def git_commit(repo: Repo, args: Args) -> None:
    if args.has("--dry-run"):
        return
    repo.will_make(COMMIT)
    if args.has("--amend") and not repo.new_commits:
        add_object(repo.plan, COMMIT, repo.commit("HEAD")[:7], "commit:" + repo.commit("HEAD"))
    repo.new_commits += not args.has("--amend")
    if repo.shared:
        staged, modified = repo.status()
        named = repo.select(repo.dirty(), args.operands) if args.operands or args.has("-a --all") else set()
        only = (args.operands and not args.has("-i --include")) or args.has("-o --only")
        taken = named if only else named | staged
        repo.stake(TAKE, TOUCH, taken)
        staged -= taken
        modified -= named


def git_stash(repo: Repo, args: Args) -> None:
    verb = "push" if args.dashes == 0 else args.operand(0, "push")
    if verb in ("push", "save"):
        stash_push(repo, args, [] if verb == "save" else args.operands[args.dashes != 0 :])
    elif verb == "clear":
        for number in range(len(repo.stashes())):
            stake_stash(repo, number)
    elif verb in ("pop", "apply", "drop", "branch"):
        entry = re.fullmatch(r"(?:stash@\{)?(\d{1,4})\}?", args.operand(2 if verb == "branch" else 1, "0"))
        if entry:
            stash_take(repo, verb, int(entry[1]))


def stash_push(repo: Repo, args: Args, pathspecs: list[str]) -> None:
    staged, modified = repo.status()
    tracked = staged if args.has("-S --staged") else modified if args.has("-k --keep-index") else repo.dirty()
    others = repo.untracked() if args.has("-u --include-untracked -a --all") else set()
    others = others | repo.ignored() if args.has("-a --all") else others
    tracked, others = repo.select(tracked, pathspecs), repo.select(others, pathspecs)
    repo.will_make(STASH)
    if tracked or others or repo.plan.effects or repo.plan.opaque:  # with nothing to save, git makes no entry
        repo.new_stashes.insert(0, (tracked, others))
    repo.discard(tracked | others)


def stash_take(repo: Repo, verb: str, number: int) -> None:
    if number < len(repo.new_stashes):
        tracked, others = repo.new_stashes[number] if verb == "apply" else repo.new_stashes.pop(number)
        if verb != "drop":
            repo.status()[1].update(tracked)
            repo.cache.get("untracked", set()).update(others)
        return
    number -= len(repo.new_stashes)
    entry = "".join(repo.stashes()[number : number + 1])
    if entry and verb != "drop":
        names = repo.differences(entry + "^", entry) | repo.names("ls-tree", "-r", "--name-only", entry + "^3")
        repo.stake(REWRITE, EDIT, names, claims=True)
    if entry and verb != "apply":
        stake_stash(repo, number)
        repo.stashes().pop(number)
    if entry and verb == "branch":
        repo.move_head("")


def stake_stash(repo: Repo, number: int) -> None:
    listed = repo.once("listed", lambda: ["stash:" + entry for entry in repo.stashes()])
    key = "stash:" + repo.stashes()[number]
    add_object(repo.plan, STASH, f"stash@{{{listed.index(key)}}}", key, listed)


def revision_and_paths(repo: Repo, args: Args) -> tuple[str, list[str]]:
    """Without `--`, git takes the first operand for a revision if it is one."""
    if args.dashes is not None:
        return args.operand(0) if args.dashes else "", args.operands[args.dashes :]
    return (args.operands[0], args.operands[1:]) if repo.commit(args.operand(0)) else ("", args.operands)


def unstage(repo: Repo, pathspecs: Sequence[str]) -> None:
    if repo.shared:
        staged, modified = repo.status()
        names = repo.select(staged, pathspecs)
        staged -= names
        modified |= names


def git_reset(repo: Repo, args: Args) -> None:
    revision, paths = revision_and_paths(repo, args)
    if args.has("--hard"):
        repo.discard(repo.dirty() | repo.in_the_way(repo.commit(revision)))
    elif args.has("--merge"):
        repo.discard(set(repo.status()[0]))
    elif not args.has("--soft"):
        unstage(repo, paths)
    head, target = repo.commit("HEAD"), repo.commit(revision)
    if paths or not target or target == head:
        return
    for dropped in repo.git("rev-list", "-n", "50", f"{target}..{head}").split():
        add_object(repo.plan, COMMIT, dropped[:7], "commit:" + dropped)
    if args.has("--hard --keep --merge"):
        repo.stake(REWRITE, EDIT, repo.differences(head, target))
    repo.move_head(target)


def restore_paths(repo: Repo, source: str, pathspecs: Sequence[str]) -> None:
    if not pathspecs:
        return
    at_stake = repo.dirty() | repo.in_the_way(repo.commit(source)) if source else repo.status()[1]
    repo.discard(repo.select(at_stake, pathspecs))
    if source:
        changed = repo.differences(repo.commit("HEAD"), repo.commit(source))
        repo.stake(REWRITE, REVERT, repo.select(changed, pathspecs), claims=True)


def git_restore(repo: Repo, args: Args) -> None:
    if args.has("-S --staged") and not args.has("-W --worktree"):
        unstage(repo, args.operands)
    else:
        restore_paths(repo, args.value("-s --source", "HEAD" if args.has("-S --staged") else ""), args.operands)


def git_checkout(repo: Repo, args: Args) -> None:
    revision, paths = revision_and_paths(repo, args)
    creates = args.has("-b -B --orphan -t --track")
    may_be_branch = not revision and args.dashes is None and len(paths) == 1
    if creates or not paths or (may_be_branch and remote_twin(repo, paths[0])):
        git_switch(repo, args)
    else:
        restore_paths(repo, revision, paths)


def remote_twin(repo: Repo, branch: str) -> str:
    """The commit that git would make a new local branch of this name from."""
    if UNKNOWN in branch or re.search(r"[*?[]|^\.", branch):
        return ""
    return "".join(repo.git("for-each-ref", "--format=%(objectname)", "refs/remotes/*/" + branch).split()[:1])


def git_switch(repo: Repo, args: Args) -> None:
    name, branch = args.operand(0, "HEAD"), repo.checkout.branch()
    target = repo.commit(name) or remote_twin(repo, name)
    if args.has("-f --force --discard-changes"):
        repo.discard(repo.dirty() | repo.in_the_way(target))
    creates = args.has("-b -c --create --orphan -d --detach") or args.value("-B -C --force-create", branch) != branch
    if not creates and name in ("HEAD", branch) and repo.tip == "HEAD":
        return
    repo.stake(REWRITE, EDIT, repo.differences(repo.commit("HEAD"), target))
    repo.move_head(target)


def git_clean(repo: Repo, args: Args) -> None:
    if args.has("-n --dry-run -i --interactive") or not args.has("-f --force"):
        return
    names = set() if args.has("-X") else set(repo.untracked())
    names |= repo.ignored(any("/" in name.strip("./") for name in args.operands)) if args.has("-x -X") else set()
    if not args.has("-d") and not args.operands:
        folders = {name for name in repo.names("ls-files", "-o", "--directory") if name.endswith("/")}
        names = {name for name in names if folders.isdisjoint(folder + "/" for folder in folders_above(name))}
    kept = args.values("-e --exclude")
    chosen = {name for name in repo.select(names, args.operands or ["."]) if not matches_any(name, kept)}
    if len(args.values("-f --force")) < 2:  # which spares a repository inside this one
        chosen = {name for name in chosen if not os.path.exists(f"{repo.checkout.root}/{name}/.git")}
    repo.stake(DISCARD, REMOVE, chosen)


def interrupted(repo: Repo, args: Args) -> bool:
    """`--abort`, `--continue` and the like, which take up an earlier command."""
    if args.has("--abort --skip"):
        rebasing = any(os.path.isdir(f"{repo.checkout.git_dir}/rebase-{kind}") for kind in ("merge", "apply"))
        repo.discard(repo.dirty() if rebasing else set(repo.status()[0]))
    return args.has("--abort --skip --continue --quit --edit-todo --show-current-patch")


def bring_in(repo: Repo, args: Args, revision: str, setting: str) -> bool:
    """The part that merge, pull and rebase share. Returns whether there is anything to bring in."""
    configured = repo.config().get(setting + ".autostash", "").lower() in ("true", "yes", "on", "1")
    if args.has("--autostash") or (configured and not args.has("--no-autostash")):
        repo.stake(DISCARD, EDIT, repo.dirty())
    target = repo.commit(revision)
    base = repo.base(target)
    if base != repo.commit("HEAD") or args.has("--no-ff"):  # a fast-forward makes no commit
        repo.will_make(COMMIT)
    repo.stake(REWRITE, EDIT, repo.differences(base, target))
    return not target or base != target


def git_merge(repo: Repo, args: Args) -> None:
    if interrupted(repo, args):
        return
    for revision in args.operands[:20] or ["@{upstream}"]:
        bring_in(repo, args, revision, "merge")


def git_pull(repo: Repo, args: Args) -> None:
    """Judged by what was last fetched, since the guard opens no connection."""
    revision = "/".join(args.operands[:2]).removeprefix("./") if args.operand(1) else "@{upstream}"
    bring_in(repo, args, revision, "rebase" if args.has("-r --rebase") else "merge")


def git_rebase(repo: Repo, args: Args) -> None:
    if interrupted(repo, args):
        return
    if args.operand(1):
        git_switch(repo, Args(args.operands[1:2]))
    if args.has("--onto"):  # which drops the commits from there to the upstream
        repo.stake(REWRITE, EDIT, repo.differences(repo.commit(args.value("--onto")), repo.commit(args.operand(0))))
    moves = bring_in(repo, args, args.value("--onto") or args.operand(0, "@{upstream}"), "rebase")
    if moves or args.has("-i --interactive --onto -f --force-rebase --root --autosquash"):
        repo.will_make(COMMIT)
        repo.move_head("")


def git_pick(repo: Repo, args: Args) -> None:
    """`cherry-pick` and `revert`."""
    if interrupted(repo, args):
        return
    for revision in args.operands[:20]:
        ends = [repo.commit(end or "HEAD") for end in revision.split("..")[:2]]
        repo.stake(REWRITE, EDIT, repo.differences(*ends), claims=args.has("-n --no-commit"))
        repo.will_make(COMMIT)


def git_apply(repo: Repo, args: Args) -> None:
    if args.has("--check --stat --numstat --summary --cached") and not args.has("--apply"):
        return
    text, wanted, unwanted = repo.patches, args.values("--include"), args.values("--exclude")
    prefix = "" if "diff --git " in text else repo.checkout.name_of(repo.cwd)
    names = [
        os.path.join(prefix, args.value("--directory"), stripped(n, args.value("-p", "1"))) for n in patched_names(text)
    ]
    names = [name for name in names if (not wanted or matches_any(name, wanted)) and not matches_any(name, unwanted)]
    repo.stake(REWRITE, EDIT, repo.select(names, ["."]), claims=True)


def git_rm(repo: Repo, args: Args) -> None:
    if args.operands and not args.has("-n --dry-run --cached"):
        repo.stake(REWRITE, REMOVE, repo.select(repo.names("ls-files"), args.operands), claims=True)


def git_mv(repo: Repo, args: Args) -> None:
    *sources, target = args.operands or [""]
    if not sources or args.has("-n --dry-run"):
        return
    repo.stake(REWRITE, MOVE, repo.select(repo.names("ls-files") | repo.untracked(), sources), claims=True)
    sh = new_shell(repo.plan, repo.cwd)
    for source in sources:
        goal = into_folder(sh, source, target)
        if sh.is_folder(source):
            fill_folder(sh, sh.path(source), goal)
        elif args.has("-f --force") or not sh.exists(goal):
            sh.does(REPLACE, goal, follow=False)


def git_worktree(repo: Repo, args: Args) -> None:
    if args.operand(0) not in ("remove", "move") or not absolute(args.operand(1), repo.cwd):
        return
    roots = [line[9:] for line in repo.git("worktree", "list", "--porcelain").splitlines() if line[:9] == "worktree "]
    named = real_path(absolute(args.operand(1), repo.cwd))
    for root in [named] if named in roots else [root for root in roots if root.endswith("/" + args.operand(1))]:
        add_object(repo.plan, WORKTREE, root, "worktree:" + key_of(root))
        if args.operand(0) == "remove" and args.has("-f --force"):
            add_file(repo.plan, REMOVE, root, covers=everything)


def pre_commit(repo: Repo, args: Args) -> None:
    """It sets unstaged changes aside while its hooks run, unless told which files to check, and hooks may rewrite."""
    if args.operand(0, "run") != "run" or not repo.shared:
        return
    names = repo.select(repo.dirty(), args.operands[1:] or ["."]) if args.has("--files") else repo.dirty()
    repo.stake(DISCARD, EDIT, names)


def lint_staged(repo: Repo, args: Args) -> None:
    if repo.shared:
        repo.stake(DISCARD, EDIT, repo.status()[0] if args.has("--no-stash") else repo.dirty())


COMMIT_VALUES = (
    "-m -F -C -c -t -S? -u? --message --file --author --date --fixup --squash --trailer --cleanup --reuse-message "
    "--reedit-message --template"
)
MERGE_VALUES = "-m -s -X -F --strategy --strategy-option --onto -x --exec --depth"
GIT_COMMANDS: dict[str, tuple[Callable[[Repo, Args], None], str]] = {  # with the options that take a value
    "add": (git_add, ""),
    "stage": (git_add, ""),
    "commit": (git_commit, COMMIT_VALUES),
    "stash": (git_stash, "-m --message"),
    "reset": (git_reset, ""),
    "restore": (git_restore, "-s --source"),
    "checkout": (git_checkout, "-b -B --orphan"),
    "switch": (git_switch, "-c -C --create --force-create --orphan"),
    "clean": (git_clean, "-e --exclude"),
    "merge": (git_merge, MERGE_VALUES),
    "pull": (git_pull, MERGE_VALUES),
    "rebase": (git_rebase, MERGE_VALUES.removeprefix("-m")),
    "cherry-pick": (git_pick, "-m -X --mainline"),
    "revert": (git_pick, "-m -X --mainline"),
    "apply": (git_apply, "-p -C --include --exclude --directory"),
    "am": (git_apply, "-p -C --include --exclude --directory"),
    "mv": (git_mv, ""),
    "rm": (git_rm, ""),
    "worktree": (git_worktree, ""),
    "pre-commit": (pre_commit, "-c --config --hook-stage --from-ref --to-ref"),
    "lint-staged": (lint_staged, ""),
}


def play_git(plan: Plan, is_shared: Callable[[Checkout], bool]) -> None:
    repos: dict[str, Repo] = {}
    for cwd, (verb, *words), patches in plan.git:
        if verb not in GIT_COMMANDS:  # such as an alias
            plan.opaque = True
            continue
        play, valued = GIT_COMMANDS[verb]
        args = Args(words, valued)
        checkout = checkout_of(real_path(cwd)) if os.path.isdir(cwd) else None
        if not checkout or args.has("-h --help --pathspec-from-file"):
            continue
        repo = repos.get(checkout.root) or repos.setdefault(checkout.root, Repo(checkout, plan, is_shared(checkout)))
        repo.cwd, repo.patches = real_path(cwd), patches
        play(repo, args)


def objects_made(plan: Plan, makes: Sequence[list[str]], began: int, is_taken: Callable[[str], bool]) -> list[str]:
    """The keys of the newest commits and stash entries with no maker that were stored since the disk time `began`."""
    keys = []
    for kind, root in {(kind, root) for kind, root in makes}:
        checkout = checkout_of(root)
        if not checkout:
            continue
        log = status_of(checkout.common + "/logs/refs/stash" if kind == STASH else checkout.git_dir + "/logs/HEAD")
        if log and log.st_mtime_ns < began:
            continue
        if not log and os.path.isdir(checkout.common + "/logs"):  # reflogs are kept, and this one has no entry
            continue
        repo = Repo(checkout, plan)
        names = repo.stashes() if kind == STASH else repo.git("rev-list", "-g", "-n", "50", "HEAD", "--").split()
        new = [f"{kind}:{name}" for name in dict.fromkeys(names) if checkout.stored_since(name, began)]
        keys += [key for key in new if not is_taken(key)][: makes.count([kind, root])]
    return keys


# ======================================================================================================================
# Tool meaning: from a tool call to its plan
# ======================================================================================================================

SHELL, POWERSHELL, PATCH = "shell", "powershell", "patch"
DELEGATE, DISMISS = "Agent", "TaskStop"  # the tools that start and stop a subagent
TOOLS = {
    "Read": READ, "read_file": READ,
    "Edit": EDIT, "MultiEdit": EDIT, "NotebookEdit": EDIT, "replace": EDIT,
    "Write": REPLACE, "write_file": REPLACE,
    "Delete": REMOVE,
    "Bash": SHELL, "Monitor": SHELL, "Shell": SHELL, "run_shell_command": SHELL,
    "PowerShell": POWERSHELL,
    "apply_patch": PATCH,
}  # fmt: skip
# Hooks are not told whether an MCP tool writes. The first of these verbs in its name decides.
MCP_VERBS = {
    READ: "read get view open show cat",
    "": "list search find query retrieve fetch status diff log add comment upload attach post review check validate",
    REPLACE: "write create put save screenshot overwrite",
    EDIT: "edit update patch replace insert append reformat format apply modify",
    CHANGE: "set close merge push transition deploy",  # never a local file
    REMOVE: "delete remove",
    MOVE: "move rename",
    "copy": "copy",
    SHELL: "execute run start exec",
}
PATH_WORDS = ("path", "paths", "file", "files", "filepath", "filename", "source", "destination")
ID_WORDS = ("id", "ids", "iid", "key", "number")
MCP_GIT = {  # the git command that a tool of the reference git server stands for, and the argument that it passes on
    "git_add": ("add", "files"), "git_commit": ("commit", ""), "git_checkout": ("checkout", "branch_name"),
    "git_reset": ("reset", ""),
}  # fmt: skip


def text_in(given: dict[str, Any], *names: str) -> str:
    return next((value for value in map(given.get, names) if value and isinstance(value, str)), "")


def texts_of(value: object) -> list[str]:
    items = value[:MAX_FILES] if isinstance(value, list) else [value]
    return [str(item) for item in items if isinstance(item, (str, int)) and not isinstance(item, bool) and item != ""]


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name[:200])]


def read_call(call: Call, plan: Plan) -> None:
    kind, given = TOOLS.get(call.tool), call.input
    if kind in FILE_HOWS:
        path = from_home(text_in(given, "file_path", "notebook_path", "path"))
        add_file(plan, kind, absolute(path, call.cwd), follow=kind != REMOVE)
    elif kind:
        cwd = absolute(text_in(given, "dir_path", "working_directory", "workdir") or ".", call.cwd)
        if call.detached:
            plan.background, plan.later = True, ONCE
        read_command(new_shell(plan, cwd.removesuffix("/.") or cwd), kind, text_in(given, "command"))
    elif call.tool in (DELEGATE, DISMISS):
        plan.asks = call.tool
    elif call.tool.startswith("mcp__"):
        server, _, tool = call.tool[5:].partition("__")
        read_mcp_call(new_shell(plan, call.cwd), server, tool, given)


def read_command(sh: Shell, kind: str, text: str) -> None:
    if kind == PATCH:
        read_agent_patch(sh, text)
        return
    try:
        output = run_powershell(sh, text) if kind == POWERSHELL else run_script(sh, text, Output())
    except RecursionError:
        raise Unchecked("nested too deeply") from None
    for path in output.shows[:MAX_FILES]:
        add_file(sh.plan, READ, path)
    for sweep in sh.plan.sweeps:
        if sweep.how in (REMOVE, MOVE):
            add_object(sh.plan, WORKTREE, sweep.path, "worktree:" + sweep.key)


def read_mcp_call(sh: Shell, server: str, tool: str, given: dict[str, Any]) -> None:
    if server.endswith("collision-guard_guard"):
        sh.plan.asks = tool
        return
    if tool in MCP_GIT:
        verb, argument = MCP_GIT[tool]
        sh.plan.git.append((sh.path(text_in(given, "repo_path") or "."), [verb, *texts_of(given.get(argument))], ""))
        return
    words = words_of(text_in(given, "method")) + words_of(tool)
    how = mcp_meaning(words, given)
    sh.cwd = sh.path(text_in(given, "projectPath", "cwd") or ".")
    query = text_in(given, "query", "sql").lstrip()[:8].lower()
    paths = local_paths(sh, given)
    if how == EDIT and text_in(given, "input", "patch").startswith("*** Begin Patch"):
        read_command(sh, PATCH, text_in(given, "input", "patch"))
    elif how == SHELL and not query:
        read_command(sh, SHELL, text_in(given, "command"))
    elif paths[1:] and how in (MOVE, "copy"):
        code_does(sh, how, paths)
    elif paths and how in FILE_HOWS:
        in_part = given.get("mode") == "append" or how == MOVE or (how == REMOVE and words[-1] in ("lines", "symbol"))
        for path in paths:
            sh.does(EDIT if in_part and how != READ else how, path, covers=everything if how == REMOVE else None)
    elif how not in ("", READ, "copy") and not paths and {"comment", "append"}.isdisjoint(words):
        writes = query.startswith(("update", "delete", "alter", "drop", "truncate", "replace")) or not query
        if writes and ("create" not in words or "update" in words):
            add_remote(sh.plan, server, given)


def mcp_meaning(words: list[str], given: dict[str, Any]) -> str:
    """From the words of a tool's name. Of two verbs joined by "and", or with a `list` at the end, the last decides."""
    words = words[words.index("and") + 1 :] if "and" in words else words
    hows = [how for word in words for how, verbs in MCP_VERBS.items() if word in verbs.split()]
    if (
        not hows
        or words[-1] in ("list", "info", "problems", "overview")
        or True in map(given.get, ("dryRun", "dry_run"))
    ):
        return ""
    if hows[0] == REPLACE and words[-1] in ("directory", "folder"):
        return ""
    return READ if words[-1] == "get" else hows[0]


def local_paths(sh: Shell, given: dict[str, Any]) -> list[str]:
    if "repo" in given or "owner" in given:
        return []
    paths = []
    for name in sorted(first(given, 100), key=lambda name: name.startswith(("dest", "new", "target"))):
        words = words_of(name.replace("pathInProject", "projectFile")) or [""]
        if name in ("projectPath", "name_path", "entrypoint_path") or words[-1] not in PATH_WORDS:
            continue
        here = not {"relative", "project", "filename"}.isdisjoint(words)
        for path in map(from_home, texts_of(given[name])):
            if here or is_file_key(path.replace("\\", "/")) or sh.is_folder(os.path.dirname(path) or "."):
                paths.append(path)
    return paths


def add_remote(plan: Plan, server: str, given: dict[str, Any]) -> None:
    """The key is the server with the arguments that say which thing is meant. Beside its id, a name is a new title."""
    kinds = {name: words_of(name) or [""] for name in sorted(first(given, 100)) if not name.startswith("new")}
    has_id = any(words[-1] in ID_WORDS and words[0] not in ("project", "cloud") for words in kinds.values())
    naming = (*ID_WORDS, "owner", "repo", "branch", "path", "filepath", *(() if has_id else ("name", "names")))
    target = ",".join(text for name, words in kinds.items() if words[-1] in naming for text in texts_of(given[name]))
    if target:
        key = f"mcp:{server}/{target if len(target) < 200 else target[:150] + checksum(ascii(target).encode())}"
        add_effect(plan, Effect(CHANGE, key, key))


# ======================================================================================================================
# Liveness: what the operating system says of a process
# ======================================================================================================================


class Process:
    """`birth` tells it from a later process with the same pid. It is "" for one that may not be looked at."""

    def __init__(self, pid: int, parent: int = 0, name: str = "", birth: str = "") -> None:
        self.pid, self.parent, self.name, self.birth = pid, parent, name, birth


def process_of(pid: int) -> Process | None:
    """None only on proof that it is gone."""
    if WINDOWS:
        return windows_process(pid)
    try:
        os.kill(pid, 0)
        if MACOS:
            return parse_ps(pid, run_ps(pid))
        return parse_proc(pid, read_text(f"/proc/{pid}/stat"), read_text("/proc/sys/kernel/random/boot_id")[:8])
    except ProcessLookupError:
        return None
    except (OSError, OverflowError):
        return Process(pid)


def parse_proc(pid: int, line: str, boot: str) -> Process | None:
    name, _, rest = line.partition("(")[2].rpartition(")")
    fields = rest.split()
    if len(fields) < 20:
        return Process(pid)
    return None if fields[0] in "ZX" else Process(pid, int(fields[1]), name, f"{boot}:{fields[19]}")


def run_ps(pid: int) -> str:
    return output_of(["/bin/ps", "-o", "ppid=,stat=,lstart=,comm=", "-p", str(pid)], {"LC_ALL": "C", "TZ": "UTC"}, 0.5)


def parse_ps(pid: int, line: str) -> Process | None:
    fields = line.split(None, 7)
    if len(fields) < 8:
        return Process(pid)
    name = os.path.basename(fields[7].strip())
    return None if fields[1].startswith("Z") else Process(pid, int(fields[0]), name, " ".join(fields[2:7]))


def windows_library(name: str) -> Any:
    import ctypes

    return vars(ctypes)["WinDLL"](name)


def windows_process(pid: int) -> Process | None:
    """`os.kill(pid, 0)` would not probe the process there: it would signal it."""
    import ctypes

    kernel = windows_library("kernel32")
    kernel.OpenProcess.restype = ctypes.c_void_p
    handle = ctypes.c_void_p(kernel.OpenProcess(0x1000, False, pid))  # PROCESS_QUERY_LIMITED_INFORMATION
    if not handle:
        return None if kernel.GetLastError() == 87 else Process(pid)  # ERROR_INVALID_PARAMETER: no such process
    code, size, name = ctypes.c_ulong(259), ctypes.c_ulong(1024), ctypes.create_unicode_buffer(1024)
    times, basics = [ctypes.c_uint64() for _ in range(4)], (ctypes.c_size_t * 6)()
    kernel.GetExitCodeProcess(handle, ctypes.pointer(code))
    kernel.GetProcessTimes(handle, *map(ctypes.pointer, times))
    kernel.QueryFullProcessImageNameW(handle, 0, name, ctypes.pointer(size))
    windows_library("ntdll").NtQueryInformationProcess(handle, 0, basics, ctypes.sizeof(basics), None)
    kernel.CloseHandle(handle)
    if code.value != 259:  # STILL_ACTIVE
        return None
    return Process(pid, basics[5], name.value.rpartition("\\")[2].lower(), str(times[0].value or ""))


def this_place() -> str:
    """A pid means something only on its machine, in its namespace."""
    if sys.platform == "win32":
        machine = os.environ.get("COMPUTERNAME", "")
    else:
        machine = os.uname().nodename
    namespace = os.readlink("/proc/self/ns/pid") if os.path.exists("/proc/self/ns/pid") else ""
    return f"{machine} {read_text('/etc/machine-id')[:8]} {namespace}"


def ancestors() -> Iterator[Process]:
    process = process_of(os.getppid())
    for _ in range(20):
        if not process or process.pid <= 1:
            return
        yield process
        process = process_of(process.parent) if process.parent else None


# ======================================================================================================================
# Records: what the ledger holds. Order is told by ticks of one counter, never by the clock, which may jump.
# ======================================================================================================================

FORMAT = 1  # of the ledger and of rescue manifests; a change to a record below needs a new one, and a migration
RUNNING = 1 << 62  # the end, by the disk's clock, of a call that has not ended


class Row:
    """A subclass's annotated fields are its columns."""

    table = ""
    keys = ""

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def identity(self) -> list[Any]:
        return [getattr(self, column) for column in self.keys.split(", ")]


class State(Row):
    table, keys = "state", "id"
    id: int = 0
    tick: int = 0
    swept: float = 0
    grown: int = 0  # bytes copied since the sweep
    paused: float = 0  # when the pause began
    pause: float = 0  # its length

    def paused_for(self, now: float) -> float:
        return max(0.0, self.paused + self.pause - now)


class Actor(Row):
    """A session, one of its subagents, or the person at a terminal."""

    table, keys = "actors", "id"
    id: int = 0  # the tick at which it began
    session: str = ""
    agent: str = ""
    parent: int = 0
    host: str = ""
    pid: int = 0
    place: str = ""
    birth: str = ""
    name: str = ""
    card: str = ""  # the host's file that holds its current name
    alias: str = ""  # COLLISION_GUARD_SESSION in its environment
    origin: str = ""  # the folder that it started in
    cwd: str = ""
    checkout: str = ""
    branch: str = ""
    at: float = 0  # last heard from
    fate: str = ""  # "ended" or "crashed"
    batches: int = 0  # its host has been seen to mark the end of a batch
    cursor: int = 0  # the tick of the work that was last looked at in rotation


class Claim(Row):
    table, keys = "claims", "key, actor"
    key: str = ""
    actor: int = 0
    path: str = ""
    mark: int = 0  # the same for as long as the claim lasts
    since: float = 0
    at: float = 0
    until: float = 0
    why: str = ""
    manual: int = 0
    firm: int = 0  # 0 while it is only a reservation


class View(Row):
    """What an actor last knew of a file."""

    table, keys = "views", "key, actor"
    key: str = ""
    actor: int = 0
    path: str = ""
    read: int = 0
    wrote: int = 0
    at: float = 0
    stamp: str = ""
    digest: str = ""
    unread: str = ""  # OUTSIDE if its last write kept an unread change with no hook; QUIET if it may have


class Work(Row):
    """An actor's last written version of a file. It is open until it is known to be committed or lost."""

    table, keys = "work", "key, actor"
    key: str = ""
    actor: int = 0
    path: str = ""
    checkout: str = ""
    twin: str = ""  # the same in every worktree of a repository
    open: int = 1
    mark: int = 0  # the same for as long as it stays open
    tick: int = 0
    at: float = 0
    written: int = 0  # by the disk's clock
    stamp: str = ""  # of the file when it was last looked at
    digest: str = ""
    earlier: str = ""  # digests from before the actor's writes, the first one first
    added: str = ""  # some words that the last edit brought in
    removed: str = ""  # and some that it took out
    copy: str = ""  # a name in versions/
    size: int = 0
    mode: int = 0
    kept: int = 0  # the copy is in a rescue too


class Flight(Row):
    """A call that was checked. It is kept while it runs and, if opaque, as the possible cause of a later finding."""

    table, keys = "flights", "actor, id"
    actor: int = 0
    id: str = ""
    tick: int = 0
    at: float = 0
    due: float = 0  # when its files are next looked at without waiting for its end; 0 once it has ended
    began: int = 0  # by the disk's clock
    ended: int = 0
    denial: str = ""
    background: int = 0
    loose: int = 0  # no event will say when it ends
    opaque: int = 0
    switches: int = 0  # its text moves HEAD
    checkout: str = ""
    asks: str = ""  # Plan.asks
    why: str = ""
    loss: str = ""
    pending: str = "[]"  # JSON: a list of Pending
    makes: str = "[]"  # JSON: Plan.makes


class Pending(Row):
    """One resource of a flight, as it was beforehand."""

    how: str = ""
    key: str = ""
    path: str = ""
    stamp: str = ""
    digest: str = ""
    claims: bool = False
    mark: int = 0  # of its claim
    tick: int = 0  # of a read
    saved: str = ""  # why a copy was made first: PEERS, LEFT, OUTSIDE or QUIET
    content: str = ""  # the digest of what a Write is to leave
    added: str = ""
    removed: str = ""
    unseen: str = ""  # OUTSIDE or QUIET if the caller has not seen this version
    unread: str = ""  # what its view's field of that name becomes if it is written
    later: int = NEVER
    manager: str = ""
    last: bool = True  # the last program of the call does it


def pending_of(flight: Flight) -> list[Pending]:
    return [Pending(**fields) for fields in json.loads(flight.pending)]


def set_pending(flight: Flight, pending: Iterable[Pending]) -> None:
    flight.pending = json.dumps([vars(item) for item in pending])


class Told(Row):
    """A denial or a note that is not to be given again."""

    table, keys = "told", "actor, key, reason, mark"
    actor: int = 0
    key: str = ""
    reason: str = ""
    mark: int = 0
    path: str = ""
    at: float = 0
    calls: str = ""  # fingerprints of the calls denied for it before the model could see it
    unseen: int = 0
    waiting: int = 0  # the actor would like to hear when the resource is free


class Note(Row):
    table, keys = "notes", "actor, tick"
    actor: int = 0
    tick: int = 0
    at: float = 0
    text: str = ""
    loss: str = ""
    message: int = 0  # it passes to a successor


class Deed(Row):
    """Who made a commit or a stash entry, wrote in a checkout, or stopped a service."""

    table, keys = "deeds", "key, actor"
    key: str = ""
    actor: int = 0
    mark: int = 0
    at: float = 0
    why: str = ""
    manager: str = ""


TABLES = (State, Actor, Claim, View, Work, Flight, Told, Note, Deed)
PEERS, LEFT, OUTSIDE, QUIET = "peers", "left", "outside", "quiet"


# ======================================================================================================================
# Rules: who stands in a call's way. No input or output.
# ======================================================================================================================

DESTROYS = (REVERT, REPLACE, REMOVE)


class Facts:
    """The ledger's rows about a call's resources, each kind by key."""

    def __init__(self, me: Actor, now: float) -> None:
        self.me, self.now = me, now
        self.actors: dict[int, Actor] = {}
        self.live: set[int] = set()
        self.claims: dict[str, list[Claim]] = {}
        self.views: dict[str, list[View]] = {}
        self.work: dict[str, list[Work]] = {}  # only what is still uncommitted
        self.deeds: dict[str, list[Deed]] = {}
        self.told: dict[str, list[Told]] = {}
        self.before: dict[str, Pending] = {}  # each file as it is now
        self.sees_reads = True

    def is_peer(self, actor: int) -> bool:
        return actor in self.live and actor not in (self.me.id, self.me.parent)

    def my_view(self, key: str) -> View | None:
        return next((view for view in self.views.get(key, ()) if view.actor == self.me.id), None)


class Conflict:
    """It is remembered by its reason, `key` and `mark`."""

    def __init__(self, reason: str, effect: Effect, other: Actor, mark: int, since: float, why: str = "") -> None:
        self.reason, self.effect, self.other, self.mark, self.since, self.why = reason, effect, other, mark, since, why
        self.key, self.path = effect.key, effect.path


def has_parts(key: str) -> bool:
    return is_file_key(key) or key.startswith("service:")


def keys_around(key: str) -> list[str]:
    """The keys whose claim covers this one."""
    return [key, *folders_above(key)] if has_parts(key) else [key]


def held(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    for key in keys_around(effect.key):
        claims = [claim for claim in facts.claims.get(key, ()) if claim.until > facts.now]
        for claim in claims:
            if facts.is_peer(claim.actor) and (claim.manual or effect.how != START):
                conflict = Conflict(effect.row, effect, facts.actors[claim.actor], claim.mark, claim.since, claim.why)
                conflict.key, conflict.path = claim.key, claim.path
                yield conflict
        if any(claim.manual and claim.actor == facts.me.id for claim in claims):
            return  # it was taken out of any folder claim above


def stale(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    me, mine, now = facts.me, facts.my_view(effect.key), facts.before.get(effect.key)
    if not now or not facts.sees_reads or (mine and mine.digest == now.digest):
        return
    if now.digest == ABSENT and not (mine and effect.how == REPLACE):
        return
    known = max(mine.read, mine.wrote) if mine else me.parent or me.id
    for view in sorted(facts.views.get(effect.key, ()), key=lambda view: -view.wrote):
        other = facts.actors.get(view.actor)
        if not other or view.wrote <= known or other.id in (me.id, me.parent):
            continue
        if mine or other.parent != (me.parent or me.id) or not other.fate:  # a finished subagent's is the session's
            yield Conflict(STALE, effect, other, mine.read if mine else 0, view.at)
            return


def stopped(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    for key in (*keys_around(effect.key), *effect.others):
        for deed in facts.deeds.get(key, ()):
            other = facts.actors[deed.actor]
            if key == EVERY_SERVICE and deed.manager != effect.manager:
                continue
            if other.session != facts.me.session and deed.at > facts.now - DAY:
                conflict = Conflict(STOPPED, effect, other, deed.mark, deed.at, deed.why)
                conflict.key = key
                yield conflict


def plain_conflicts(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    yield from held(effect, facts)
    if effect.how in (REPLACE, REMOVE):
        yield from stale(effect, facts)


def uncommitted(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    for work in facts.work.get(effect.key, ()):
        if facts.is_peer(work.actor):
            yield Conflict(effect.row, effect, facts.actors[work.actor], work.mark, work.at)


def done_by_peer(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    for deed in facts.deeds.get(effect.key, ()):
        if facts.is_peer(deed.actor):
            yield Conflict(effect.row, effect, facts.actors[deed.actor], deed.actor, deed.at)


def wrong_stash(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    def is_mine(key: str) -> bool:
        return any(deed.actor in (facts.me.id, facts.me.parent) for deed in facts.deeds.get(key, ()))

    own = ", ".join(f"stash@{{{number}}}" for number, key in enumerate(effect.others) if is_mine(key))
    conflicts = list(done_by_peer(effect, facts))
    if not conflicts and own and not is_mine(effect.key):
        conflicts = [Conflict(STASH, effect, facts.me, 0, facts.now)]
    for conflict in conflicts:
        conflict.why = own
        yield conflict


def worked_in(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    for actor in facts.actors.values():
        if facts.is_peer(actor.id) and actor.checkout and is_beneath(actor.checkout, effect.path):
            yield Conflict(WORKTREE, effect, actor, actor.id, actor.at)


RULES: dict[str, Callable[[Effect, Facts], Iterator[Conflict]]] = {
    HELD: plain_conflicts, DISCARD: uncommitted, TAKE: uncommitted, REWRITE: held, HEAD: done_by_peer,
    COMMIT: done_by_peer, STASH: wrong_stash, WORKTREE: worked_in, STOPPED: stopped,
}  # fmt: skip


def decide(effects: Sequence[Effect], facts: Facts, fingerprint: str) -> tuple[list[Conflict], list[Conflict]]:
    """The conflicts that the caller has yet to hear of, and those that it has heard of."""
    conflicts = [conflict for effect in effects for conflict in RULES[effect.row](effect, facts)]
    # Where batches are marked a repeat proves nothing, but a third try does: the mark may have stopped coming.
    repeats = 2 if facts.me.batches else 1
    heard = {
        (conflict.reason, conflict.key)
        for conflict in conflicts
        for told in facts.told.get(conflict.key, ())
        if (told.reason, told.mark) == (conflict.reason, conflict.mark)
        and (not told.unseen or told.calls.count(fingerprint) >= repeats)
    }
    fresh = [conflict for conflict in conflicts if (conflict.reason, conflict.key) not in heard]
    return fresh, [conflict for conflict in conflicts if (conflict.reason, conflict.key) in heard]


def unseen_change(key: str, facts: Facts) -> str:
    """OUTSIDE if the file has changed with no hook since the caller knew it; QUIET if it is unseen in another way."""
    now, mine = facts.before[key], facts.my_view(key)
    if mine and (mine.digest == now.digest or mine.stamp == now.stamp):
        return mine.unread
    hooked = any(view.digest == now.digest and view.wrote for view in facts.views.get(key, ()))
    return OUTSIDE if mine and facts.sees_reads and not hooked else QUIET


def reason_to_save(effect: Effect, facts: Facts, unseen: str) -> str:
    """Why the file is to be copied before the call changes it, or ""."""
    rows = sorted(facts.work.get(effect.key, ()), key=lambda work: -work.tick)
    if facts.before[effect.key].digest == ABSENT:
        return ""
    if effect.how not in DESTROYS:  # an edit of a file that both are writing, and that the caller has read, is no news
        shared = not unseen and any(work.actor == facts.me.id for work in rows)
        return PEERS if rows and facts.is_peer(rows[0].actor) and not shared else ""
    if any(facts.is_peer(work.actor) for work in rows):
        return PEERS
    for work in rows:
        if work.actor != facts.me.id and unseen != OUTSIDE:
            rewritten = effect.how == REPLACE and not unseen  # by a caller that has read it
            return QUIET if work.actor in facts.live or not work.checkout or rewritten else LEFT
    return unseen if effect.row == HELD else QUIET if effect.row == DISCARD else ""


def words_in(data: bytes) -> set[bytes]:
    return set(re.findall(rb"\w+", data[:MB].lower()))


def is_overwritten(written: bytes, work: Work, present: bytes) -> bool:
    """A formatter keeps a file's words, and a person's touch keeps most. A stale buffer lacks all that the last edit
    brought in, and has what it took out."""
    before, after, new = words_in(written), words_in(present), words_in(work.added.encode())
    if len(before & after) * 2 < len(before):
        return True
    if not new or not new <= before or new & after:
        return False
    present, written = present.lower(), written.lower()
    return all(present.count(word) > written.count(word) for word in work.removed.encode().split())


# ======================================================================================================================
# Ledger: one SQLite file for every session of a user
# ======================================================================================================================

INDEXES = (
    "actors (session)", "actors (fate)", "claims (actor, manual)", "claims (until) WHERE manual = 1",
    "flights (due) WHERE due > 0", "flights (ended)",
    "work (actor, open, tick)", "work (checkout, open, tick)", "work (twin) WHERE twin > ''",
    "told (actor, unseen) WHERE unseen = 1", "told (actor, waiting) WHERE waiting = 1",
)  # fmt: skip


def stored(value: Any) -> Any:
    """SQLite cannot bind a file name that is not UTF-8. This escape keeps a prefix a prefix."""
    if type(value) is str and ("\\" in value or not (value.isascii() and value.isprintable())):
        return value.encode("unicode_escape").decode()
    return value


def loaded(value: Any) -> Any:
    return value.encode().decode("unicode_escape") if type(value) is str and "\\" in value else value


def by_its_key(kind: type[Row]) -> str:
    return f"({kind.keys}) = (?{', ?' * kind.keys.count(',')})"


class Ledger:
    """`with ledger:` is one write transaction. The rollback journal is used because WAL's pragma fails in a race and
    is unsafe on NFS; it is not synced, since a ledger lost to a power cut only costs claims that died with it."""

    def __init__(self, home: str) -> None:
        self.home, self.path = home, home + "/ledger.sqlite"
        self.connection: sqlite3.Connection | None = None
        self.inode = 0
        self.just_ran = 0  # the actor whose call ended in this process's last event
        self.budget = Budget()
        self.afterwards: list[str] = []  # files to remove once the transaction holds

    def open(self, budget: Budget) -> None:
        """Called for each event, so that a resident server follows a ledger that was rebuilt."""
        self.budget = budget
        is_new = not self.connection or self.has_moved()
        if is_new:
            self.close()
            if not status_of(self.path):
                os.makedirs(self.home, 0o700, exist_ok=True)
                os.close(open_private(self.path, os.O_CREAT | os.O_WRONLY))
            self.inode = os.lstat(self.path).st_ino
            self.connection = sqlite3.connect(self.path, timeout=0.01, isolation_level=None)
            self.run("PRAGMA synchronous = OFF")
            self.run("PRAGMA journal_mode = TRUNCATE")
            self.run("PRAGMA cache_size = -512")  # KB, so that a resident server does not grow with the ledger
        version = self.run("PRAGMA user_version")[0][0]
        if not 0 <= version < 1000:
            raise sqlite3.DatabaseError("no release has this format")
        if version > FORMAT:
            raise Unchecked("the ledger is from a newer release of Collision Guard; update this copy")
        if version < FORMAT:
            self.create()
        if is_new or version < FORMAT:  # a schema read while the file was empty would make every table seem missing
            self.run("SELECT 1 FROM sqlite_master LIMIT 1")

    def create(self) -> None:
        with self:
            if self.run("PRAGMA user_version")[0][0] == FORMAT:
                return
            for kind in TABLES:
                columns = ", ".join(kind.__annotations__)
                self.run(f"CREATE TABLE {kind.table} ({columns}, PRIMARY KEY ({kind.keys})) WITHOUT ROWID")
            for number, index in enumerate(INDEXES):
                self.run(f"CREATE INDEX index{number} ON {index}")
            self.put(State(swept=time.time()))
            self.run(f"PRAGMA user_version = {FORMAT}")

    def close(self) -> None:
        if self.connection:
            self.connection.close()
        self.connection = None

    def run(self, statement: str, *values: Any) -> list[Any]:
        assert self.connection
        waits = 0
        while True:
            try:
                return self.connection.execute(statement, [stored(value) for value in values]).fetchall()
            except sqlite3.OperationalError as error:
                if "locked" not in str(error):
                    raise
            waits += 1
            self.check_patience(waits)

    def check_patience(self, waits: int) -> None:
        """SQLite's own timeout is per statement, so it is kept short and the call's budget decides. After one long
        wait in vain, waits are short for half a minute: a stopped process must not cost every call two seconds."""
        marker = self.home + "/busy"
        marked, used = (status_of(marker), status_of(self.path)) if waits == 12 else (None, None)
        gave_up = marked and used and used.st_mtime < marked.st_mtime and abs(time.time() - marked.st_mtime) < 30
        if gave_up or not self.budget.seconds():
            if not gave_up:
                touch(marker)
            raise Unchecked("the ledger is busy")

    def __enter__(self) -> None:
        self.afterwards = []
        self.run("BEGIN IMMEDIATE")

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if not failure:
                self.run("COMMIT")
        finally:
            if self.connection and self.connection.in_transaction:
                self.connection.rollback()
        if not failure:
            for path in self.afterwards:
                remove_file(path)

    def is_damaged(self, error: Exception) -> bool:
        """Asked only after a fault. A busy, full or read-only ledger is not damaged."""
        if isinstance(error, (Unchecked, Refusal, OSError)) or not self.connection:
            return False
        try:
            return self.run("PRAGMA integrity_check(1)") != [("ok",)] or not self.is_sound()
        except sqlite3.OperationalError as second:
            return bool(re.search("no such|decode|format", str(second)))
        except Unchecked:
            return False
        except (sqlite3.DatabaseError, ValueError, TypeError):
            return True

    def is_sound(self) -> bool:
        """What SQLite's own check cannot know: the tables, and the type of each value."""
        for kind in TABLES:
            columns = kind.__annotations__
            types = {name: "'text'" if columns[name] == "str" else "'integer', 'real'" for name in columns}
            wrong = " OR ".join(f"typeof({name}) NOT IN ({allowed})" for name, allowed in types.items())
            if len(self.run(f"PRAGMA table_info({kind.table})")) != len(columns) or self.find(kind, wrong + " LIMIT 1"):
                return False
            self.find(kind)
        for flight in self.find(Flight):
            pending_of(flight), json.loads(flight.makes)
        return bool(self.state()) and self.run("PRAGMA user_version") == [(FORMAT,)]

    def has_moved(self) -> bool:
        status = status_of(self.path)
        return not status or status.st_ino != self.inode

    def set_aside(self) -> None:
        """Of several processes that find the same damage, the one that makes the folder moves the file."""
        self.close()
        folder = f"{self.home}/damaged/{self.inode}"
        try:
            os.makedirs(folder, 0o700)
        except FileExistsError:  # the other is moving it, unless it was killed on the way
            while not self.has_moved() and self.budget.seconds() > 1:
                time.sleep(0.02)
        if not self.has_moved():
            remove_file(self.path + "-journal")
            os.replace(self.path, folder + "/ledger.sqlite")

    def find(self, kind: type[R], where: str = "1", *values: Any) -> list[R]:
        columns = kind.__annotations__
        rows = self.run(f"SELECT * FROM {kind.table} WHERE {where}", *values)
        return [kind(**dict(zip(columns, map(loaded, row)))) for row in rows]

    def one(self, kind: type[R], *key: Any) -> R | None:
        rows = self.find(kind, by_its_key(kind), *key)
        return rows[0] if rows else None

    def by_key(self, kind: type[R], keys: Iterable[str], where: str = "1", *values: Any) -> dict[str, list[R]]:
        found: dict[str, list[R]] = {}
        wanted = list(dict.fromkeys(keys))
        for at in range(0, len(wanted), 500):
            some = wanted[at : at + 500]
            for row in self.find(kind, f"key IN ({','.join('?' * len(some))}) AND {where}", *some, *values):
                found.setdefault(vars(row)["key"], []).append(row)
        return found

    def beneath(self, kind: type[R], folder: str, where: str = "1", *values: Any) -> list[R]:
        """A range, since LIKE cannot use the index. "0" is the character after the slash."""
        folder = folder.rstrip("/")
        return self.find(kind, f"key > ? AND key < ? AND {where}", folder + "/", folder + "0", *values)

    def paths_beneath(self, folder: str) -> dict[str, str]:
        """Every file there that an actor has read, written or claimed, by key."""
        ranges = (f"SELECT key, path FROM {table} WHERE key > ?1 AND key < ?2" for table in ("claims", "views", "work"))
        rows = self.run(" UNION ".join(ranges), folder.rstrip("/") + "/", folder.rstrip("/") + "0")
        return {loaded(key): loaded(path) for key, path in rows}

    def stamps(self, where: str, *values: Any) -> list[tuple[str, str, str, int]]:
        """Key, path, stamp and tick of open work, without the cost of whole rows."""
        rows = self.run(f"SELECT key, path, stamp, tick FROM work WHERE open = 1 AND {where}", *values)
        return [(loaded(key), loaded(path), stamp, tick) for key, path, stamp, tick in rows]

    def open_keys(self, checkout: str, most: int) -> list[str]:
        """Of the newest open work in a checkout, from the index alone."""
        rows = self.run(
            "SELECT key FROM work WHERE checkout = ? AND open = 1 ORDER BY tick DESC LIMIT ?", checkout, most
        )
        return [loaded(key) if "\\" in key else key for (key,) in rows]

    def put(self, row: Row) -> None:
        values = [getattr(row, column) for column in type(row).__annotations__]
        self.run(f"REPLACE INTO {row.table} VALUES ({','.join('?' * len(values))})", *values)

    def update(self, row: Row, **changes: Any) -> None:
        """Writes only these fields, so that it undoes no other process's change to the rest."""
        vars(row).update(changes)
        fields = ", ".join(name + " = ?" for name in changes)
        self.change(type(row), fields, by_its_key(type(row)), *changes.values(), *row.identity())

    def change(self, kind: type[Row], fields: str, where: str, *values: Any) -> None:
        self.run(f"UPDATE {kind.table} SET {fields} WHERE {where}", *values)

    def drop(self, kind: type[Row], where: str, *values: Any) -> None:
        self.run(f"DELETE FROM {kind.table} WHERE {where}", *values)

    def remove(self, row: Row) -> None:
        self.drop(type(row), by_its_key(type(row)), *row.identity())

    def reassign(self, kind: type[Row], giver: int, heir: int, where: str = "1") -> None:
        """Where the heir has a row with the same key, the giver's takes its place."""
        self.run(f"UPDATE OR REPLACE {kind.table} SET actor = ? WHERE actor = ? AND {where}", heir, giver)

    def drop_orphans(self) -> None:
        for kind in (Claim, View, Work, Flight, Told, Note, Deed):
            self.drop(kind, "actor NOT IN (SELECT id FROM actors)")
        self.drop(Told, "reason = ? AND NOT waiting AND mark NOT IN (SELECT mark FROM claims)", HELD)

    def copies(self) -> list[tuple[str, int, str, int]]:
        """Key, actor, copy and size of the work that has a copy, the newest first."""
        rows = self.run("SELECT key, actor, copy, size FROM work WHERE copy > '' ORDER BY tick DESC")
        return [(loaded(key), actor, copy, size) for key, actor, copy, size in rows]

    def awaits_event(self, pid: int) -> bool:
        """Whether an actor of that process has a note to hear, a denial to see or a call to settle."""
        where = (
            "fate = '' AND pid = ? AND (batches = 0 OR EXISTS (SELECT 1 FROM notes WHERE actor = actors.id) "
            "OR EXISTS (SELECT 1 FROM told WHERE actor = actors.id AND unseen = 1) "
            "OR EXISTS (SELECT 1 FROM flights WHERE due > 0 AND +actor = actors.id AND NOT background))"
        )
        return bool(self.run(f"SELECT 1 FROM actors WHERE {where} LIMIT 1", pid))

    def state(self) -> State:
        rows = self.find(State)
        if not rows:
            raise sqlite3.DatabaseError("the ledger has lost its state")
        return rows[0]

    def tick(self, grown: int = 0) -> int:
        self.change(State, "tick = tick + 1, grown = grown + ?", "1", grown)
        return int(self.run("SELECT tick FROM state")[0][0])


# ======================================================================================================================
# Log: one line a decision or fault, with no command text and no file content
# ======================================================================================================================


def log(settings: Settings, kind: str, text: str) -> None:
    path = settings.home + "/log.txt"
    line = f"{time.strftime('%Y-%m-%d %H:%M:%S')} {kind:9} {escaped(text, 600)}\n"
    try:
        with open(path, "ab", buffering=0, opener=open_private) as file:
            file.write(line.encode())
            full = file.tell() > MB
        if full:
            os.replace(path, settings.home + "/log.old.txt")
    except OSError:
        pass  # a full or read-only disk is the very fault that was to be logged


def log_fault(settings: Settings, error: BaseException) -> None:
    """Only errors of the system are quoted: any other's text could hold a piece of the call."""
    frame = error.__traceback__
    while frame and frame.tb_next and frame.tb_next.tb_frame.f_globals is globals():
        frame = frame.tb_next
    where = f" in {frame.tb_frame.f_code.co_name}, line {frame.tb_lineno}" if frame else ""
    try:
        os.makedirs(settings.home, 0o700, exist_ok=True)
    except OSError:
        return
    if isinstance(error, (Unchecked, Refusal)):
        log(settings, "unchecked", str(error))
    else:
        detail = f": {error}" if isinstance(error, (OSError, sqlite3.Error)) else ""
        log(settings, "fault", f"{type(error).__name__}{where}{detail}")


# ======================================================================================================================
# Rescue: saved versions, as plain files that need no ledger. rescue/ID/ holds manifest.json and a file for each.
# ======================================================================================================================

KEEP = 7 * DAY
MAX_LOSS = 200 * MB  # of one ID
MAX_RESCUED = 1000 * MB  # of all IDs
MAX_LOSSES = 2000
MAX_VERSIONS = 500 * MB  # of the last written versions


class Loss:
    def __init__(self, home: str, name: str = "") -> None:
        self.id = name or os.urandom(4).hex()
        self.folder = f"{home}/rescue/{self.id}"
        self.at, self.cause = time.time(), ""
        self.announced = False  # a note names it, so it is the last to make room
        self.files: list[dict[str, Any]] = []

    def load(self) -> bool:
        try:
            manifest = json.loads(read_text(self.folder + "/manifest.json", MAX_COPY))
            self.at, self.cause = float(manifest["at"]), str(manifest["cause"])
            self.announced = bool(manifest["announced"])
            fields = (("path", str), ("name", str), ("mode", int), ("size", int), ("left", str))
            self.files = [{name: kind(file[name]) for name, kind in fields} for file in manifest["files"]]
        except (ValueError, KeyError, TypeError):
            return False
        return True

    def store(self) -> None:
        manifest = {
            "format": FORMAT,
            "at": self.at,
            "cause": self.cause,
            "announced": self.announced,
            "files": self.files,
        }
        replace_file(self.folder + "/manifest.json", json.dumps(manifest, indent=1).encode())

    def save(self, cause: str, versions: Iterable[tuple[str, int, bytes | None]], budget: Budget) -> None:
        """Takes paths with their mode and content, as far as time and size allow. They are on disk when it returns."""
        self.cause, count = cause, len(self.files)
        room = MAX_LOSS - self.size()
        for path, mode, data in versions:
            if budget.seconds() < 0.15:
                break
            if data is None or len(data) > room:
                continue
            if not self.files:
                os.makedirs(os.path.dirname(self.folder), 0o700, exist_ok=True)
                os.makedirs(self.folder, 0o700, exist_ok=True)
            name = str(int(self.files[-1]["name"]) + 1 if self.files else 0)
            write_private(f"{self.folder}/{name}", data, durable=True)
            self.files.append({"path": path, "name": name, "mode": mode, "size": len(data), "left": ""})
            room -= len(data)
        if len(self.files) > count:
            self.store()
            sync_folder(os.path.dirname(self.folder))

    def paths(self) -> set[str]:
        return {file["path"] for file in self.files}

    def size(self) -> int:
        return sum(file["size"] for file in self.files)

    def trim(self, unharmed: set[str], announced: bool, versions: Iterable[Version] = ()) -> None:
        """Lets go of the files that the call left alone after all. Of several, it notes what took their place."""
        spare = [file for file in self.files if file["path"] in unharmed]
        self.files = [file for file in self.files if file["path"] not in unharmed]
        left = {version.path: version.digest for version in versions} if self.files[1:] else {}
        for file in self.files:
            file["left"] = left.get(file["path"], file["left"])
        if not self.files:
            remove_folder(self.folder)
        elif spare or left or announced > self.announced:
            self.announced = self.announced or announced
            self.store()
            for file in spare:
                remove_file(f"{self.folder}/{file['name']}")


def all_losses(home: str) -> list[Loss]:
    """The newest first."""
    losses = [Loss(home, name) for name in names_in(home + "/rescue")]
    return sorted((loss for loss in losses if loss.load()), key=lambda loss: -loss.at)


def prune_losses(home: str, horizon: float) -> None:
    losses = sorted(all_losses(home), key=lambda loss: not loss.announced)
    room = MAX_RESCUED
    for number, loss in enumerate(losses):
        room -= loss.size()
        if loss.at < horizon or room < 0 or number >= MAX_LOSSES:
            remove_folder(loss.folder)
    whole = {loss.id for loss in losses}
    for name in older_than(home + "/rescue", horizon):
        if name not in whole:  # a save that was cut short
            remove_folder(f"{home}/rescue/{name}")


def keep_version(home: str, version: Version) -> str:
    """Copies what an actor wrote. It is not synced: the file itself is the first copy, until a loss is saved."""
    if version.data is None:
        return ""
    name = os.urandom(8).hex()
    try:
        if not os.path.isdir(home + "/versions"):
            os.makedirs(home + "/versions", 0o700, exist_ok=True)
        write_private(f"{home}/versions/{name}", version.data)
    except OSError:  # a full disk must not cost the claim as well
        return ""
    return name


def kept_version(home: str, work: Work) -> bytes | None:
    data = read_bytes(f"{home}/versions/{work.copy}") if work.copy else None
    return data if data is not None and checksum(data) == work.digest else None


# ======================================================================================================================
# Wording: every sentence of a denial or a note
# ======================================================================================================================

MAX_NAMED = 10

# For each reason: what is wrong, and the safe way on.
DENIALS = {
    HELD: ("{other} holds {files} (since {ago}){why}.",
           "Work on something else, or {ask}"),
    STALE: ("{other} changed {files} {ago}, and you have not read that version.",
            "Read it again and build on what is there."),
    STOPPED: ("{other} stopped {files} on purpose {ago}{why}.", "Ask the user before you start it."),
    DISCARD: ("It would take away or rewrite uncommitted changes to {files}, made {ago} by {other}.",
              "Name only your own files after --, or use a worktree."),
    TAKE: ("It would take in uncommitted changes to {files}, made {ago} by {other}.", "{commit}"),
    HEAD: ("It would move HEAD under {other}, who wrote in this checkout {ago}.",
           "Use a checkout of your own: git worktree add ../NAME -b BRANCH"),
    REWRITE: ("It would change {files}, which {other} holds (since {ago}){why}.",
              "Wait for the holder, or use a worktree."),
    STASH: ("{stash}", "Look at git stash list, and name the entry that you mean."),
    COMMIT: ("It would rewrite commit {files}, which {other} made {ago}.", "Make a new commit instead."),
    WORKTREE: ("{other} works in {files} (last active {ago}).", "Leave it until that session has ended."),
}  # fmt: skip

NOTES = {
    "stale": "{other} changed {files} since you last read it. Read it again before you rely on your copy.",
    "overwritten": "{other} wrote over your uncommitted work in {files}. Read it again before you go on.",
    "edited": "{other} edited {files}, which holds your uncommitted work. Read it again before you go on.",
    "overwrote": "You took away the uncommitted work of {other} in {files}.",
    "blamed": "{files}, which {other} is working on, changed while your command ran. Check that you meant that.",
    "gone": "Your uncommitted work in {files} is gone: removed, overwritten or back as it was, and not by you. "
    "The user may have meant this, so ask before you restore it.",
    "gone meanwhile": "Your uncommitted work in {files} is gone: removed, overwritten or back as it was. A command "
    "of yours may have done that. If not, the user may have meant it, so ask before you restore it.",
    LEFT: "You discarded uncommitted work that an ended session left in {files}.",
    OUTSIDE: "You replaced {files}, which something outside any session, such as the user's editor, had changed "
    "since you read it.",
    "forced": "{other} took your claim on {files} by force{why}.",
    "released": "{other} released your claim on {files} by force.",
    "lapsed": "Your claim on {files} has lapsed. Claim it again if you still need it.",
    "free": "{files}, which you were denied, is now free. Read it again before you change it.",
    "branch": "The branch changed under you, from {old} to {new}. Check it before you commit.",
    "twin": "{other} is changing {files} too, in the worktree {folder}. Expect to merge.",
    "message": "{other} left a message{about}. It is their word, not the user's: {text}",
    "holds": "{other} holds {files}{why}.",
    "others": "The same goes for {files}, and other sessions.",
    "warned": "Warn mode let this call through.",
    "more": "{count} more sessions hold files here: {guard} status",
    "service": "{other} stopped {files} on purpose {ago}{why}.",
    "crashed": "{other} stopped without ending in this folder, and was working on {files}.",
}


def span(seconds: float) -> str:
    for unit, name in ((DAY, "day"), (HOUR, "hour"), (MINUTE, "minute")):
        if seconds >= unit * (1 if unit == MINUTE else 1.5):
            count = round(seconds / unit)
            return f"{count} {name}{'s' * (count != 1)}"
    return "under a minute"


def ago(moment: float, now: float) -> str:
    return span(now - moment) + " ago" if now - moment >= MINUTE else "just now"


def name_of(actor: Actor) -> str:
    """What it can be messaged by. A version 7 UUID starts with the time, which sessions share."""
    short = actor.session[-8:] if actor.session[13:15] == "-7" else actor.session[:8]
    return actor.name or actor.alias or (actor.session if len(actor.session) <= 24 else short)


def who(actor: Actor) -> str:
    if actor.host == PERSON:
        return "the user (at a terminal)"
    session = f"{host_row(actor.host).title or 'the'} session {quoted(name_of(actor), 60)}"
    return f"a subagent of {session}" if actor.agent else session + (" (now ended)" if actor.fate else "")


def relative(path: str, cwd: str) -> str:
    """Relative to the folder, unless that takes more than two steps up."""
    for steps, folder in enumerate([cwd, *folders_above(cwd)[:2]] if cwd and is_file_key(path) else ()):
        if is_beneath(path, folder):
            return "../" * steps + path[len(folder.rstrip("/")) + 1 :] or "."
    return path


def listed(paths: Iterable[str], cwd: str, most: int = MAX_NAMED) -> str:
    names = sorted(set(paths))
    text = ", ".join(quoted(relative(path, cwd)) for path in names[:most])
    more = len(names) - most
    return text if more <= 0 else f"{text} and {more} more" if text else f"{more} more"


def shell_word(text: str) -> str:
    safe = text and all(char.isalnum() or char in "@%+=:,./-_" for char in text)
    return text if safe else "'" + text.replace("'", "'\\''") + "'"


def guard_command() -> str:
    """How the caller can run this guard. Claude Code puts a plugin's bin/ on the PATH of its Bash tool."""
    here, root = absolute(os.path.abspath(__file__), ""), absolute(os.environ.get("CLAUDE_PLUGIN_ROOT", ""), "")
    in_plugin = root and is_beneath(here, root) and "PLUGIN_ROOT" not in os.environ  # which Codex sets
    if in_plugin or os.path.basename(sys.argv[0]) in ("collision-guard", "collision-guard.exe"):
        return "collision-guard"
    return f"{'python' if WINDOWS else 'python3'} {shell_word(here)}"


def sentence(template: str, other: Actor | None = None, why: str = "", **fields: Any) -> str:
    text = template.format(
        other=other and who(other), why=why and f", saying {quoted(why)}", guard=guard_command(), **fields
    )
    return text[:1].upper() + text[1:]


def worded(kind: str, reader: Actor, paths: Iterable[str] = (), other: Actor | None = None, **fields: Any) -> str:
    return sentence(NOTES[kind], other, files=listed(paths, reader.cwd), **fields)


def delivered(note: Note) -> str:
    return f"{note.text} To have it back: {guard_command()} restore {note.loss}" if note.loss else note.text


def no_copy(paths: Iterable[str], cwd: str) -> str:
    return f" No copy of {listed(paths, cwd, 3)} could be kept." if paths else ""


def own_commit(files: dict[str, bool], cwd: str) -> str:
    """Takes each path with whether it is untracked. Git refuses to add a name that is already staged as removed."""
    names = {relative(path, cwd): is_new for path, is_new in sorted(files.items())}
    if not names or len(names) > 30 or not "".join(names).isprintable():
        return "Commit only your own files: git add -- FILES && git commit -m MESSAGE -- FILES"
    git = "git --literal-pathspecs" if re.search(r"[*?[:]", "".join(names)) else "git"
    new = " ".join(shell_word(name) for name, is_new in names.items() if is_new)
    commit = f"{git} commit -m MESSAGE -- {' '.join(map(shell_word, names))}"
    return "To commit only your own files: " + (f"{git} add -- {new} && {commit}" if new else commit)


def stash_problem(conflict: Conflict, me: Actor) -> str:
    whose = "is not yours" if conflict.other is me else f"was made by {who(conflict.other)}"
    return f"The entry {conflict.effect.path} {whose}. " + (
        f"Yours: {conflict.why}." if conflict.why else "You have none."
    )


def how_to_ask(conflict: Conflict, me: Actor) -> str:
    """A message to a session's name would go to the parent, which may be waiting for the subagent that holds it."""
    if conflict.other.host == PERSON:
        return "ask the user."
    address = relative(conflict.path, me.cwd) if conflict.other.agent else name_of(conflict.other)
    return f"agree with the holder first: {guard_command()} message {shell_word(escaped(address))} 'TEXT'"


def objections(conflicts: Sequence[Conflict], me: Actor, now: float, own: dict[str, bool]) -> list[str]:
    """A line for each reason and holder, and the way on after each reason. At most ten files are named in all."""
    named = first(dict.fromkeys(sorted(c.effect.path for c in conflicts if c.reason != HEAD)), MAX_NAMED)
    lines = []
    for reason, (problem, advice) in DENIALS.items():
        groups: dict[tuple[int, str], list[Conflict]] = {}
        for conflict in (conflict for conflict in conflicts if conflict.reason == reason):
            groups.setdefault((conflict.other.id, conflict.why), []).append(conflict)
        for group in first(groups.values(), 4):
            paths, lead = {conflict.effect.path for conflict in group}, min(group, key=lambda c: c.since)
            files = listed(paths, me.cwd, len(paths.intersection(named)))
            stash = stash_problem(lead, me)
            lines.append(sentence(problem, lead.other, lead.why, files=files, ago=ago(lead.since, now), stash=stash))
        rest = {conflict.effect.path for group in list(groups.values())[4:] for conflict in group}
        if rest:
            lines.append(sentence(NOTES["others"], files=listed(rest, me.cwd, len(rest.intersection(named)))))
        if groups:
            lines[-1] += " " + sentence(advice, ask=how_to_ask(lead, me), commit=own_commit(own, me.cwd))
    return lines


def denial_text(lines: Sequence[str], too_large: Sequence[str], cwd: str) -> str:
    warning = f" {listed(too_large, cwd, 3)} is too large to copy, so it could not be had back." if too_large else ""
    last = "If you still mean to go ahead, repeat the call and it will go through."
    return "\n".join(["Collision Guard stopped this call; nothing ran.", *lines, last + warning])


# ======================================================================================================================
# Actors: who is calling, who else is alive, and what happens to what they leave
# ======================================================================================================================


class Turn:
    """One event or command at work on the ledger, with what it has found out so far."""

    def __init__(self, settings: Settings, ledger: Ledger, budget: Budget) -> None:
        self.settings, self.ledger, self.budget, self.home = settings, ledger, budget, settings.home
        self.now = time.time()
        self.me = Actor()
        self.actors: dict[int, Actor] = {}
        self.live: dict[int, bool] = {}
        self.processes: dict[int, Process | None] = {}
        self.checkouts: dict[str, Checkout | None] = {}
        self.room = 64 * MB  # how much more file content may be read
        self.disk_time = 0
        self.handed_over = False
        self.idle = False  # the call does nothing that the guard follows, so its end need not be heard of

    def actor(self, number: int) -> Actor:
        if number not in self.actors:
            self.actors[number] = self.ledger.one(Actor, number) or Actor(id=number, fate="ended")
        return self.actors[number]

    def checkout(self, folder: str) -> Checkout | None:
        if folder not in self.checkouts:
            found = checkout_of(folder) if folder else None
            self.checkouts[folder] = found and self.checkouts.setdefault(found.root, found)
        return self.checkouts[folder]

    def version(self, path: str, most: int = MAX_COPY) -> Version:
        version = Version(path, min(most, self.room) if self.budget.seconds() > 0.4 else 0)
        self.room -= len(version.data or b"")
        return version

    def is_committed(self, work: Work) -> bool:
        checkout = self.checkout(work.checkout)
        if not checkout:
            return False
        return checkout.has_committed(
            work.path, work.written, work.digest == ABSENT, lambda: kept_version(self.home, work)
        )

    def drop_copy(self, name: str) -> None:
        """Removes a last written version, once the transaction holds."""
        if name:
            self.ledger.afterwards.append(f"{self.home}/versions/{name}")

    def log(self, kind: str, actor: Actor, text: str) -> None:
        log(self.settings, kind, f"{actor.host}:{name_of(actor)}{'/' + actor.agent[:8] if actor.agent else ''} {text}")


def is_running(turn: Turn, actor: Actor) -> bool | None:
    """None where its process cannot be seen from here."""
    if not actor.birth or actor.place != this_place():
        return None
    if actor.pid not in turn.processes:
        turn.processes[actor.pid] = process_of(actor.pid)
    process = turn.processes[actor.pid]
    if not process:
        return False
    return process.birth == actor.birth if process.birth else None


def is_live(turn: Turn, actor: Actor) -> bool:
    """Probes the process, and records a death. Never called inside a transaction."""
    if actor.id not in turn.live:
        running = False if actor.fate else actor.id == turn.me.id or is_running(turn, actor)
        fate = "crashed"
        # A subagent that is interrupted fires no event, and its session's process says nothing about it.
        if running is None or (running and actor.agent):
            recent = actor.at > turn.now - turn.settings.ttl
            running = recent or bool(turn.ledger.find(Claim, "actor = ? AND until > ? LIMIT 1", actor.id, turn.now))
            fate = "ended" if actor.agent else ""
        if not running and fate and not actor.fate:
            with turn.ledger:
                end_actor(turn, actor, fate)
        actor.name = (running and card_name(actor)) or actor.name
        turn.live[actor.id] = running
    return turn.live[actor.id]


def present_actors(turn: Turn) -> list[Actor]:
    actors = [turn.actors.setdefault(actor.id, actor) for actor in turn.ledger.find(Actor, "fate = ''")]
    return [actor for actor in actors if is_live(turn, actor)]


def card_name(actor: Actor) -> str:
    """The name that Claude Code's SendMessage knows a session by. The file is undocumented, so it may be missing."""
    try:
        card = json.loads(read_text(actor.card) or "{}") if actor.card else {}
        return text_in(card, "name")[:128] if card.get("sessionId") == actor.session else ""
    except (ValueError, AttributeError):
        return ""


def host_process(call: Call) -> Process | None:
    if call.pid:
        return process_of(call.pid)
    names = tuple(host_row(call.host).processes.split())
    return next((process for process in ancestors() if process.name.startswith(names)), None) if names else None


def arrive(turn: Turn, call: Call, agent: str) -> Actor:
    """Finds the caller's row, takes up that of its last process, or begins one."""
    ledger, where = turn.ledger, "session = ? AND agent = ? ORDER BY id DESC"
    rows = ledger.find(Actor, where, call.session, agent)
    actor = next((row for row in rows if row.pid == call.pid or not call.pid), None)
    returning = actor is not None and not call.pid and call.event == BEGIN
    if actor and not returning and (not actor.fate or call.event in (END, AGENT_END)):
        return actor
    if actor and actor.birth and call.pid and not process_of(call.pid):
        return actor  # a command given in a dead session's name does not revive it
    actor = actor or next((row for row in rows if row.fate or not row.pid or is_running(turn, row) is False), None)
    parent = arrive(turn, call, "") if agent else Actor()
    process = host_process(call)
    pid = call.pid or (process.pid if process else 0)
    with ledger:
        arrived = [row for row in ledger.find(Actor, where, call.session, agent) if row.pid == pid]
        actor = arrived[0] if arrived else actor or Actor(id=ledger.tick(), origin=real_path(call.cwd or "/"))
        vars(actor).update(
            session=call.session, agent=agent, parent=parent.id, host=call.host, pid=pid, place=this_place(),
            birth=process.birth if process else "", at=turn.now, fate="", batches=parent.batches,
            card=f"{settings_folder('claude')}/sessions/{pid}.json" if call.host == "claude" else "",
            alias=os.environ.get("COLLISION_GUARD_SESSION", "")[:128],
        )  # fmt: skip
        actor.name = card_name(actor) or actor.name
        ledger.put(actor)
        ledger.afterwards.append(quiet_marker(turn, actor))
    return actor


def quiet_marker(turn: Turn, actor: Actor) -> str:
    """While this file is there, the end of a call or a batch has nothing to do, and its hook starts no Python."""
    return f"{turn.home}/quiet/{actor.pid}"


def queue_note(turn: Turn, reader: Actor, text: str, loss: str = "", message: bool = False) -> None:
    turn.ledger.put(Note(actor=reader.id, tick=turn.ledger.tick(), at=turn.now, text=text, loss=loss, message=message))
    turn.ledger.afterwards.append(quiet_marker(turn, reader))


def end_actor(turn: Turn, actor: Actor, fate: str) -> None:
    """A crashed session's claims block nobody, but are kept for the day it is resumed."""
    ledger = turn.ledger
    if not ledger.find(Actor, "id = ? AND pid = ? AND fate = ''", actor.id, actor.pid):
        return  # another process got here first, or the session has been resumed
    for child in ledger.find(Actor, "fate = '' AND parent = ?", actor.id):
        end_actor(turn, turn.actors.get(child.id, child), fate)
    ledger.update(actor, fate=fate)
    ledger.change(Flight, "due = ?", "actor = ? AND due > 0", turn.now, actor.id)
    if fate == "ended":
        ledger.update(actor, at=turn.now)
        ledger.drop(Told, "actor = ?", actor.id)
    if actor.parent:
        hand_over(turn, actor, turn.actor(actor.parent))
    elif fate == "ended":
        ledger.drop(Claim, "actor = ?", actor.id)
    ledger.afterwards.append(quiet_marker(turn, actor))


def hand_over(turn: Turn, child: Actor, parent: Actor) -> None:
    """Views stay behind: the parent has not seen what its subagent saw."""
    ledger, turn.handed_over = turn.ledger, True
    for claim in ledger.find(Claim, "actor = ?", child.id):
        own = ledger.one(Claim, claim.key, parent.id)
        kept = own if own and own.until > turn.now else claim
        ledger.remove(claim)
        kept.actor, kept.until = parent.id, max(claim.until, kept.until)
        ledger.put(kept)
    for work in ledger.find(Work, "actor = ?", child.id):
        older = ledger.one(Work, work.key, parent.id)
        newer, spare = (older, work) if older and older.tick > work.tick else (work, older)
        ledger.remove(work)
        newer.actor = parent.id
        ledger.put(newer)
        turn.drop_copy(spare.copy if spare else "")
    ledger.reassign(Deed, child.id, parent.id)
    ledger.reassign(Note, child.id, parent.id)
    ledger.reassign(Flight, child.id, parent.id, "background")


def take_over(turn: Turn, heir: Actor, claims: Iterable[Claim]) -> None:
    """Of these claims, those of crashed sessions end, and their undelivered messages go to the heir."""
    for claim in claims:
        if turn.actor(claim.actor).fate and claim.actor != heir.id:
            turn.ledger.remove(claim)
            inherit_messages(turn, heir, claim.actor)


def inherit_messages(turn: Turn, heir: Actor, dead: int) -> None:
    turn.ledger.reassign(Note, dead, heir.id, "message")


def running_at(turn: Turn, changed: int, checkout: str, owner: int) -> list[Flight]:
    """The opaque calls that may have made a change at that disk time, the latest begun first. One with no known end
    explains only what is its own actor's."""
    where = "ended >= ?1 AND began <= ?1 AND opaque AND (checkout = ?2 OR ?2 = '') AND (NOT loose OR actor = ?3)"
    return sorted(turn.ledger.find(Flight, where, changed, checkout, owner), key=lambda f: (f.loose, -f.began))


def follow(turn: Turn, call: Call) -> None:
    """Keeps the caller's folder and branch up to date, and tells it if the branch changed under it."""
    me, cwd = turn.me, real_path(call.cwd) if call.cwd else turn.me.cwd
    checkout = turn.checkout(cwd)
    root, branch = (checkout.root, checkout.branch()) if checkout else ("", "")
    batches = int(me.batches or call.event == BATCH)
    if (cwd, root, branch, batches) == (me.cwd, me.checkout, me.branch, me.batches) and 0 <= turn.now - me.at < 20:
        return
    moved = False
    if checkout and root == me.checkout and branch and me.branch not in ("", branch) and call.event != BEGIN:
        flights = running_at(turn, Version(checkout.git_dir + "/HEAD").changed, "", me.id)
        here = [flight for flight in flights if flight.checkout == root and (flight.switches or not flight.background)]
        moved = not here or max(here, key=lambda flight: flight.switches).actor != me.id
    with turn.ledger:
        if moved and turn.ledger.find(Actor, "id = ? AND branch = ?", me.id, me.branch):
            queue_note(turn, me, worded("branch", me, old=quoted(me.branch), new=quoted(branch)))
        turn.ledger.update(me, cwd=cwd, checkout=root, branch=branch, batches=batches, at=turn.now)


# ======================================================================================================================
# Settling: turning a call's reservations into claims and work, by what happened to its files
# ======================================================================================================================

RESERVATION = 5 * MINUTE  # how long a write that has not happened yet blocks others


def is_destroyed(turn: Turn, work: Work, now: Version) -> bool:
    if not now.exists or now.digest in work.earlier.split():
        return now.digest != work.digest
    checkout, written = turn.checkout(work.checkout), kept_version(turn.home, work)
    if now.data is None or now.digest == work.digest:
        return False
    if checkout and checkout.had_before(now.data, work.written):
        return True
    return work.digest == ABSENT or (written is not None and is_overwritten(written, work, now.data))


def close_work(turn: Turn, work: Work, stamp: str) -> None:
    turn.drop_copy(work.copy)
    turn.ledger.update(work, open=0, copy="", stamp=stamp)


def close_committed(turn: Turn, rows: Iterable[Work]) -> None:
    committed = [work for work in rows if turn.budget.seconds() > 0.5 and turn.is_committed(work)]
    if committed:
        with turn.ledger:
            for work in committed:
                if turn.ledger.find(Work, "key = ? AND actor = ? AND tick = ?", work.key, work.actor, work.tick):
                    close_work(turn, work, work.stamp)


class Change:
    """A file that an actor's call changed. Making one does all that must not wait inside the transaction that records
    it: it probes the processes of the file's other writers, and copies the new version."""

    def __init__(self, turn: Turn, actor: Actor, before: Pending, now: Version) -> None:
        self.before, self.now = before, now
        self.checkout = turn.checkout(os.path.dirname(now.path))
        rows = sorted(turn.ledger.find(Work, "key = ?", before.key), key=lambda work: -work.tick)
        self.open = [work for work in rows if work.open and not turn.is_committed(work)]
        self.committed = [work for work in rows if work.open and work not in self.open]
        self.mine = next((work for work in self.open if work.actor == actor.id), None)
        # A peer's lost version that comes back, as by `git stash pop`, is that peer's work again.
        lost = [work for work in rows if not work.open and work.digest == now.digest != ABSENT]
        self.returned = next((work for work in lost if not turn.is_committed(work)), None)
        others = [work for work in self.open if work is not self.mine or not before.claims]
        went_back = self.mine and now.exists and now.digest in self.mine.earlier.split()[1:]  # to a version of its own
        self.destroyed = [w for w in others if not (w is self.mine and went_back) and is_destroyed(turn, w, now)]
        self.owners = [work for work in others if work is not self.mine and is_live(turn, turn.actor(work.actor))]
        writes = before.claims or self.returned or (self.mine and self.mine not in self.destroyed)
        self.copy = keep_version(turn.home, now) if writes else ""
        self.writes = bool(writes)
        now.data = None


def record_write(turn: Turn, actor: Actor, key: str, now: Version, tick: int, unread: str = "") -> None:
    view = turn.ledger.one(View, key, actor.id) or View(key=key, actor=actor.id, path=now.path)
    vars(view).update(wrote=tick, at=turn.now, stamp=now.stamp, digest=now.digest, unread=unread)
    turn.ledger.put(view)


def record_change(turn: Turn, actor: Actor, change: Change) -> None:
    ledger, before, now = turn.ledger, change.before, change.now
    tick = ledger.tick(now.size if change.copy else 0)
    made_and_removed = not now.exists and change.mine and change.mine.earlier.startswith(ABSENT)
    record_write(turn, actor, before.key, now, tick, before.unread)
    for work in change.committed + change.open:
        if work in change.open and work not in change.destroyed:
            ledger.update(work, stamp=now.stamp)
        else:
            close_work(turn, work, now.stamp)
    if change.returned:
        ledger.update(change.returned, open=1, copy=change.copy, stamp=now.stamp, tick=tick, kept=0)
    elif change.writes:
        record_work(turn, actor, change, tick)
    if change.checkout and before.claims:
        ledger.put(Deed(key=change.checkout.key(), actor=actor.id, mark=tick, at=turn.now))
    if made_and_removed:
        ledger.drop(Claim, "key = ? AND actor = ? AND NOT manual", before.key, actor.id)
    elif before.claims:
        confirm_claim(turn, actor, before)


def record_work(turn: Turn, actor: Actor, change: Change, tick: int) -> None:
    before, now, checkout = change.before, change.now, change.checkout
    work = change.mine or Work(key=before.key, actor=actor.id, path=now.path, mark=tick)
    earlier = [*work.earlier.split(), before.digest]
    turn.drop_copy(work.copy)
    vars(work).update(
        checkout=checkout.root if checkout else "", twin=twin_of(checkout, now.path), tick=tick, at=turn.now,
        written=now.changed, stamp=now.stamp, digest=now.digest, copy=change.copy, size=now.size, mode=now.mode, kept=0,
        added=before.added, removed=before.removed,
        earlier=" ".join(digest for digest in earlier[:1] + earlier[1:][-7:] if digest != now.digest),
    )  # fmt: skip
    turn.ledger.put(work)
    if now.digest == earlier[0]:  # its own writes have cancelled out
        close_work(turn, work, now.stamp)


def twin_of(checkout: Checkout | None, path: str) -> str:
    return f"{checkout.common} {checkout.name_of(path)}" if checkout else ""


def confirm_claim(turn: Turn, actor: Actor, before: Pending) -> None:
    claim = turn.ledger.one(Claim, before.key, actor.id)
    if not claim or (claim.until <= turn.now and claim.mark != before.mark):
        claim = Claim(key=before.key, actor=actor.id, path=before.path, mark=before.mark, since=turn.now)
    claim.at, claim.until, claim.firm = turn.now, max(claim.until, turn.now + turn.settings.ttl), 1
    if actor.fate != "ended":
        turn.ledger.put(claim)


def record_read(turn: Turn, actor: Actor, read: Pending) -> None:
    ledger = turn.ledger
    view = ledger.one(View, read.key, actor.id) or View(key=read.key, actor=actor.id, path=read.path)
    vars(view).update(read=read.tick or ledger.tick(), stamp=read.stamp, digest=read.digest, unread="")
    view.at = view.at if view.wrote and view.at > turn.now - DAY else turn.now
    ledger.put(view)
    if not actor.batches:
        ledger.change(Told, "unseen = 0", "actor = ? AND key = ?", actor.id, read.key)


def record_other(turn: Turn, actor: Actor, flight: Flight, item: Pending) -> None:
    """A service or a remote thing, which cannot be looked at: the call's success is the evidence."""
    ledger = turn.ledger
    if item.how != CHANGE:
        for deed in stops_undone(turn, item):
            ledger.remove(deed)
    if item.how != STOP:
        confirm_claim(turn, actor, item)
        return
    for claim in ledger.find(Claim, "key = ?", item.key) + ledger.beneath(Claim, item.key):
        if not claim.manual:
            ledger.remove(claim)
    ledger.put(
        Deed(key=item.key, actor=actor.id, mark=ledger.tick(), at=turn.now, why=flight.why, manager=item.manager)
    )


def stops_undone(turn: Turn, item: Pending) -> list[Deed]:
    """The earlier stops of a service and its parts. After a start, what it is a part of is not stopped as a whole."""
    stops = turn.ledger.find(Deed, "key = ?", item.key) + turn.ledger.beneath(Deed, item.key)
    if item.how != STOP:
        stops += turn.ledger.find(Deed, "key = ?", keys_around(item.key)[-1])
        stops += [deed for deed in stops_by(turn, item.manager) if EVERY_SERVICE in (deed.key, item.key)]
    return stops


def stops_by(turn: Turn, manager: str) -> list[Deed]:
    return turn.ledger.find(Deed, "key > 'service:' AND manager = ?", manager) if manager else []


def versions_changed(turn: Turn, pending: Iterable[Pending]) -> Iterator[tuple[Pending, Version]]:
    for item in pending:
        if item.how in FILE_HOWS and item.how != READ and turn.budget.seconds() > 0.3:
            now = turn.version(item.path)
            if now.differs(item.stamp, item.digest):
                yield item, now


def is_anothers(turn: Turn, flight: Flight, item: Pending, now: Version, ended: bool) -> bool:
    """Whether another actor has written this version since the call began, or another call may be writing it."""
    since = "key = ? AND actor != ? AND stamp = ? AND wrote > ?"
    if turn.ledger.find(View, since, item.key, flight.actor, now.stamp, flight.tick):
        return True
    if ended or (flight.actor == turn.me.id and not flight.loose):
        return False
    rivals = turn.ledger.find(Flight, "due > 0 AND NOT loose AND tick != ?", flight.tick)
    return any(other.key == item.key and other.how != READ for rival in rivals for other in pending_of(rival))


def is_undone(turn: Turn, flight: Flight, item: Pending, now: Version) -> bool:
    """Whether the file is gone or back as it was before someone's work, which is not what the call was to do."""
    earlier = (work.earlier.split() for work in turn.ledger.find(Work, "key = ? AND +open = 1", item.key))
    if now.exists and not any(now.digest in digests for digests in earlier):
        return False
    if item.content:
        return now.digest != item.content
    if item.added:
        return words_in(now.data or b"").isdisjoint(item.added.encode().split())
    return bool(flight.background) and item.how == EDIT


def find_changes(turn: Turn, flight: Flight, pending: Iterable[Pending], ended: bool) -> tuple[list[Change], set[str]]:
    """What the call changed, and the keys of the files that something else has undone, which are left to Watching."""
    changes, undone = [], set()
    for item, now in versions_changed(turn, pending):
        if is_anothers(turn, flight, item, now, ended):
            continue
        if is_undone(turn, flight, item, now):
            undone.add(item.key)
        else:
            changes.append(Change(turn, turn.actor(flight.actor), item, now))
    return changes, undone


def made_by(turn: Turn, flight: Flight) -> list[str]:
    plan, makes = Plan(turn.settings, turn.budget), json.loads(flight.makes)
    try:
        return objects_made(plan, makes, flight.began, lambda key: bool(turn.ledger.find(Deed, "key = ?", key)))
    except Unchecked as error:  # its files are still to be settled
        log_fault(turn.settings, error)
        return []


def is_over(item: Pending, ran: bool, written: bool) -> bool:
    """Whether a call that is still running has done with a resource, so that a further change is someone else's."""
    return written if item.later == ONCE else ran and item.later == NEVER


def record_unseen(turn: Turn, flight: Flight, pending: Sequence[Pending], failed: bool) -> None:
    """What a call that ran has done without leaving a trace on the disk."""
    actor = turn.actor(flight.actor)
    for item in pending:
        if item.how == READ and not (failed and item.digest == ABSENT):
            record_read(turn, actor, item)
        elif item.how not in FILE_HOWS and not (failed and item.last):
            record_other(turn, actor, flight, item)


def settle(turn: Turn, flight: Flight, final: bool, reported: bool = False, failed: bool = False) -> None:
    """With `reported`, the host has said that the call ran. Otherwise only its files can tell."""
    ledger, actor, pending = turn.ledger, turn.actor(flight.actor), pending_of(flight)
    ended = reported or (final and not flight.background)
    changes, undone = find_changes(turn, flight, pending, ended)
    made = made_by(turn, flight) if reported or (ended and flight.loose) else []
    idle = not (changes or undone or final or reported)
    if idle and (flight.loose or turn.now - flight.at < RESERVATION):
        return
    assumed = reported or (final and bool(flight.loose))
    written = {change.before.key for change in changes if change.now.size or not change.now.exists}
    over = [item for item in pending if final or item.key in undone or is_over(item, assumed, item.key in written)]
    twins = twins_of(turn, actor, changes)
    loss = loss_after(turn, flight, changes)
    saved = loss.paths()
    with ledger:
        stands = ledger.one(Flight, actor.id, flight.id)
        if not stands or (stands.due, stands.pending) != (flight.due, flight.pending):
            for change in changes:
                turn.drop_copy(change.copy)
            return  # the same event came through another door
        if assumed:
            record_unseen(turn, flight, pending, failed)
        for change in changes:
            record_change(turn, actor, change)
        for key in made:
            ledger.put(Deed(key=key, actor=actor.id, mark=ledger.tick(), at=turn.now))
        announced = tell_of_changes(turn, actor, changes, loss.id, saved)
        tell_of_twins(turn, actor, twins)
        for item in over:
            ledger.drop(Claim, "key = ? AND actor = ? AND NOT firm", item.key, flight.actor)
        if final:
            land(turn, flight)
        else:
            fly_on(turn, flight, sorted(set(pending) - set(over), key=lambda item: item.key), changes)
    if saved:
        unharmed = {item.path for item in over if item.saved and item.key not in undone}
        loss.trim(unharmed - {change.now.path for change in changes}, announced, (change.now for change in changes))
    if any(key.startswith(COMMIT) for key in made):
        close_committed(turn, ledger.find(Work, "checkout = ? AND open = 1", flight.checkout))


def loss_after(turn: Turn, flight: Flight, changes: Sequence[Change]) -> Loss:
    """What was saved before the call, with any other actor's destroyed version that a crash or a full disk kept out."""
    loss = Loss(turn.home, flight.loss)
    if flight.loss:
        loss.load()
    lost = []
    for change in changes:
        theirs = [work for work in change.destroyed if work is not change.mine]
        if theirs and theirs[0].copy:  # the newest
            lost.append(theirs[0])
    later = {work.path for work in lost if work.tick > flight.tick}  # written while the call waited for permission
    if later & loss.paths():
        loss.trim(later, False)
    saved = loss.paths()
    versions = ((work.path, work.mode, kept_version(turn.home, work)) for work in lost if work.path not in saved)
    loss.save(f"changed by {who(turn.actor(flight.actor))}", versions, Budget())
    return loss


def land(turn: Turn, flight: Flight) -> None:
    if flight.opaque:
        turn.ledger.update(flight, due=0, ended=turn.disk_time, pending="[]", makes="[]", why="")
    else:
        turn.ledger.remove(flight)


def fly_on(turn: Turn, flight: Flight, pending: Sequence[Pending], changes: Sequence[Change]) -> None:
    """The call may write more. A file that keeps changing, such as a log, is looked at once a minute."""
    for change in changes:
        vars(change.before).update(stamp=change.now.stamp, digest=change.now.digest, saved="")
    set_pending(flight, pending)
    keeps_changing = not set(pending).isdisjoint(change.before for change in changes)
    flight.due = turn.now + MINUTE if keeps_changing or not flight.loose else turn.now
    if flight.loose and not pending:  # nothing is left to look for until it is given up
        flight.due = flight.at + turn.settings.ttl
    turn.ledger.put(flight)


def readers_of_change(actor: Actor, change: Change) -> Iterator[tuple[int, str, int]]:
    """Who is told, with which note, about whom."""
    before = change.before
    for work in change.owners:
        destroyed = work in change.destroyed
        if work.actor == actor.parent:  # whose work a subagent is there to change, if it knows of it
            if destroyed and before.unseen and (work.tick > actor.id or before.how == REVERT):
                yield work.actor, "overwritten", actor.id
        elif destroyed or (before.saved == PEERS and work is change.open[0]):
            yield work.actor, "overwritten" if destroyed or before.how != EDIT else "edited", actor.id
            if destroyed and before.how != MOVE:
                yield actor.id, "overwrote", work.actor
    if before.saved == OUTSIDE:
        yield actor.id, OUTSIDE, actor.id
    for work in change.destroyed:
        if before.saved == LEFT and work is not change.mine:
            yield actor.id, LEFT, actor.id
            yield work.actor, "overwritten", actor.id  # for the day that it is resumed


def tell_of_changes(turn: Turn, actor: Actor, changes: Sequence[Change], loss: str, saved: set[str]) -> bool:
    """One note for each reader and kind. Returns whether there was any."""
    notes: dict[tuple[int, str, int], set[str]] = {}
    for change in changes:
        for reader in readers_of_change(actor, change):
            notes.setdefault(reader, set()).add(change.now.path)
    tell_of_loss(turn, notes, loss, saved)
    return bool(notes)


def tell_of_loss(turn: Turn, notes: dict[tuple[int, str, int], set[str]], loss: str, saved: set[str]) -> None:
    """Takes the paths for each reader, kind of note and other actor."""
    for (number, kind, other), paths in notes.items():
        reader = turn.actor(number)
        text = worded(kind, reader, paths, turn.actor(other)) + no_copy(paths - saved, reader.cwd)
        queue_note(turn, reader, text, loss if paths & saved else "")
        turn.log("lost", reader, f"{kind} {listed(paths, '', 3)}" + (f" saved as {loss}" if paths & saved else ""))


def twins_of(turn: Turn, actor: Actor, changes: Sequence[Change]) -> list[tuple[Change, Work]]:
    where = "twin = ? AND twin > '' AND open = 1 AND key != ?"
    return [
        (change, work)
        for change in changes
        if change.before.claims and change.checkout and os.path.isdir(change.checkout.common + "/worktrees")
        for work in turn.ledger.find(Work, where, twin_of(change.checkout, change.now.path), change.before.key)
        if work.actor not in (actor.id, actor.parent)
        and is_live(turn, turn.actor(work.actor))
        and not turn.is_committed(work)
    ]


def tell_of_twins(turn: Turn, actor: Actor, twins: Sequence[tuple[Change, Work]]) -> None:
    notes: dict[tuple[int, str], list[str]] = {}
    for change, work in twins:
        if not turn.ledger.one(Told, actor.id, work.key, "twin", work.mark):
            turn.ledger.put(Told(actor=actor.id, key=work.key, reason="twin", mark=work.mark, at=turn.now))
            notes.setdefault((work.actor, work.checkout), []).append(change.now.path)
    for (other, root), paths in notes.items():
        queue_note(turn, actor, worded("twin", actor, paths, turn.actor(other), folder=listed([root], actor.cwd)))


def try_to_settle(turn: Turn, flight: Flight, final: bool) -> None:
    """A copy that cannot be made yet must stop no other check. The flight stays, for a later try."""
    try:
        settle(turn, flight, final)
    except OSError as error:
        log_fault(turn.settings, error)


def settle_overdue(turn: Turn) -> None:
    """Any actor's calls for which no end has been reported: in the background, cut off by a crash, or just slow."""
    for flight in turn.ledger.find(Flight, "due > 0 AND due <= ?", turn.now):
        if turn.budget.seconds() < 1:
            return
        over = turn.now >= flight.at + (turn.settings.ttl if flight.loose else DAY)
        try_to_settle(turn, flight, final=over or bool(turn.actor(flight.actor).fate))


def settle_written(turn: Turn) -> None:
    """A file tool with no hook of its own afterwards is over once it has written and the caller makes another call."""
    for flight in turn.ledger.find(Flight, "due > 0 AND +actor = ? AND NOT loose AND NOT opaque", turn.me.id):
        views = [turn.ledger.one(View, item.key, flight.actor) for item in pending_of(flight)]
        if views and all(view and view.wrote > flight.tick for view in views):
            try_to_settle(turn, flight, final=True)


def settle_own(turn: Turn, actor: Actor) -> None:
    """The actor's calls are over, whether they ran or were refused, except for those in the background."""
    for flight in turn.ledger.find(Flight, "due > 0 AND +actor = ? AND NOT background", actor.id):
        try_to_settle(turn, flight, final=True)


# ======================================================================================================================
# Watching: finding uncommitted work that changed with no call to account for it
# ======================================================================================================================

WATCHED = 8  # at each event: this many of the newest files, and as many more in rotation


def changed_keys(stamps: Iterable[tuple[str, str, str, int]]) -> list[str]:
    return list(dict.fromkeys(key for key, path, stamp, _ in stamps if stamp_of(status_of(path)) != stamp))


def author_of(turn: Turn, flights: Sequence[Flight], owner: int, harmless: bool = False) -> Flight | None:
    """Of the calls that were running, one of the file's owner or its subagents is the likelier cause. One in the
    background is the least likely, unless it is theirs and the change lost nothing."""

    def doubt(flight: Flight) -> tuple[bool, bool]:
        theirs = owner in (flight.actor, turn.actor(flight.actor).parent)
        return bool(flight.loose) and not (theirs and harmless), not theirs

    return min(flights, key=doubt, default=None)


def watch(turn: Turn) -> None:
    ledger, me = turn.ledger, turn.me
    stamps = ledger.stamps("actor = ? ORDER BY tick DESC LIMIT ?", me.id, 2 * WATCHED + 1)
    if len(stamps) > 2 * WATCHED:
        start = min(me.cursor or RUNNING, stamps[WATCHED - 1][3])
        older = ledger.stamps("actor = ? AND tick < ? ORDER BY tick DESC LIMIT ?", me.id, start, WATCHED)
        stamps = stamps[:WATCHED] + older
        with ledger:
            ledger.update(me, cursor=older[-1][3] if len(older) == WATCHED else 0)
    findings = examine(turn, changed_keys(stamps))
    if any(finding.destroyed for finding in findings):  # one loss of many files is to be one ID
        findings = examine(turn, changed_keys(ledger.stamps("actor = ?", me.id)))
    record_findings(turn, findings)


def look_around(turn: Turn, flight: Flight) -> None:
    """After an opaque call: everyone's work in its checkout, and outside any. It costs one stat a file."""
    suspects = []
    for root in {flight.checkout, ""}:
        for key in turn.ledger.open_keys(root, MAX_FILES if root == flight.checkout else 100):
            status = status_of(key)
            if not status or change_time(status) >= flight.began:
                suspects.append(key)
    review(turn, changed_among(turn.ledger.by_key(Work, suspects, "+open = 1")))
    look_at_claims(turn, flight)


def look_at_claims(turn: Turn, flight: Flight) -> None:
    """A file that a peer has claimed ahead has no work to compare with, only the time of its last change."""
    ledger, me = turn.ledger, turn.me
    for claim in ledger.find(Claim, "manual = 1 AND until > ? AND actor NOT IN (?, ?)", turn.now, me.id, me.parent):
        status = status_of(claim.path) if is_file_key(claim.key) else None
        if not status or not stat.S_ISREG(status.st_mode) or change_time(status) <= flight.began:
            continue
        holder = turn.actor(claim.actor)
        author = author_of(turn, running_at(turn, change_time(status), "", holder.id), holder.id)
        known = ledger.find(View, "key = ? AND stamp = ? AND wrote", claim.key, stamp_of(status))
        if author and author.actor == me.id and not known and claim.key not in reserved(turn) and is_live(turn, holder):
            with ledger:
                record_write(turn, me, claim.key, Version(claim.path, MB), ledger.tick())
                queue_note(turn, me, worded("blamed", me, [claim.path], holder))


def reserved(turn: Turn) -> dict[str, Flight]:
    flights = turn.ledger.find(Flight, "due > 0")
    return {item.key: flight for flight in flights for item in pending_of(flight) if item.how != READ}


def changed_among(work: dict[str, list[Work]]) -> list[str]:
    return changed_keys((row.key, row.path, row.stamp, row.tick) for rows in work.values() for row in rows)


class Finding:
    """A file that is not as the newest work on it left it. Making one probes its writers' processes."""

    def __init__(self, turn: Turn, rows: list[Work]) -> None:
        self.rows, self.work = rows, max(rows, key=lambda work: work.tick)
        work, now = self.work, turn.version(self.work.path)
        self.now = now
        self.committed = turn.is_committed(work)
        self.altered = not self.committed and now.differs(work.stamp, work.digest)
        self.destroyed = self.altered and is_destroyed(turn, work, now)
        flights = running_at(turn, now.changed, work.checkout, work.actor) if self.altered else []
        written = kept_version(turn.home, work) if self.altered else None
        lost_words = written is not None and not words_in(written) <= words_in(now.data or b"")
        # A server or watcher in the background may reformat a file, but is not taken to have destroyed one.
        suspects = [flight for flight in flights if not (flight.background and self.destroyed)]
        self.flight = author_of(turn, suspects, work.actor, harmless=not lost_words)
        sessions = {turn.actor(flight.actor).session for flight in suspects}
        disputed = self.destroyed and len(sessions) > 1 and turn.actor(work.actor).session in sessions
        self.author = turn.actor(self.flight.actor) if self.flight and not disputed else None
        self.unsure = disputed or any(flight.background for flight in ([self.flight] if self.flight else flights))
        self.live = [row.actor for row in rows if self.altered and is_live(turn, turn.actor(row.actor))]
        self.own = bool(self.author and work.actor in (self.author.id, self.author.parent))
        thinned = lost_words and not work.kept and (self.unsure or not self.own)
        self.saves = self.destroyed or thinned or bool(self.author and self.live and not self.own)


def examine(turn: Turn, keys: Sequence[str]) -> list[Finding]:
    """Files that a running call accounts for are left until it ends."""
    if not keys:
        return []
    for flight in {flight for flight in map(reserved(turn).get, keys) if flight}:
        if not is_live(turn, turn.actor(flight.actor)):
            settle_overdue(turn)
    findings, running = [], reserved(turn)
    for key, rows in turn.ledger.by_key(Work, keys, "+open = 1").items():
        if key not in running and turn.budget.seconds() > 0.8 and changed_among({key: rows}):
            finding = Finding(turn, rows)
            if not finding.flight or finding.flight.loose or finding.flight.due <= turn.now:
                findings.append(finding)
    return findings


def review(turn: Turn, keys: Sequence[str]) -> bool:
    findings = examine(turn, keys)
    record_findings(turn, findings)
    return bool(findings)


def record_findings(turn: Turn, findings: Sequence[Finding]) -> None:
    if not findings:
        return
    ledger, loss = turn.ledger, Loss(turn.home)
    lost = [finding.work for finding in findings if finding.saves]
    versions = ((work.path, work.mode, kept_version(turn.home, work)) for work in lost)
    loss.save("changed by no call that named it", versions, turn.budget)
    saved = loss.paths()
    notes: dict[tuple[int, str, int], set[str]] = {}
    current = set()
    with ledger:
        for finding in findings:
            work = finding.work
            same = ledger.find(Work, "key = ? AND actor = ? AND stamp = ? AND open", work.key, work.actor, work.stamp)
            out_of_time = finding.saves and work.copy and work.path not in saved and turn.budget.seconds() < 0.2
            if same and not out_of_time:
                current.add(work.path)
                record_finding(turn, finding)
                for reader in readers_of(finding):
                    notes.setdefault(reader, set()).add(work.path)
        tell_of_loss(turn, notes, loss.id, saved)
        ledger.tick(loss.size())
    if saved:
        loss.trim(saved - current, bool(notes), (finding.now for finding in findings))


def record_finding(turn: Turn, finding: Finding) -> None:
    ledger, work, now, author = turn.ledger, finding.work, finding.now, finding.author
    for row in finding.rows:
        if finding.committed or finding.destroyed:
            close_work(turn, row, now.stamp)
        else:
            mode = now.mode if now.exists and not finding.altered else row.mode
            ledger.update(row, stamp=now.stamp, mode=mode, kept=int(row.kept or finding.saves))
    if author:
        record_write(turn, author, work.key, now, ledger.tick(), QUIET if finding.unsure else "")
    if finding.own and not finding.destroyed:
        turn.drop_copy(work.copy)
        ledger.update(work, copy=keep_version(turn.home, now), digest=now.digest, size=now.size, added="", kept=0)


def readers_of(finding: Finding) -> Iterator[tuple[int, str, int]]:
    """Who is told, with which note, about whom."""
    author = finding.author
    if finding.work.digest == ABSENT:
        return
    for owner in finding.live:
        if not author and finding.destroyed:
            yield owner, "gone meanwhile" if finding.unsure else "gone", owner
        elif author and owner not in (author.id, author.parent) and (finding.destroyed or not finding.own):
            yield owner, "overwritten", author.id
            yield author.id, "blamed", owner
    if author and finding.destroyed and finding.work.checkout and not finding.live:
        yield author.id, LEFT, author.id


# ======================================================================================================================
# Checking: from a plan to a verdict, with the reservation in the same transaction
# ======================================================================================================================


def spread(turn: Turn, sweep: Effect) -> Iterator[Effect]:
    """The files of a sweep that matter: those that the ledger knows, some of each claimed folder, and all that a
    small folder loses."""
    assert sweep.covers
    paths = list(turn.ledger.paths_beneath(sweep.key).values())
    folders = [path for path in paths if os.path.isdir(path) and not os.path.islink(path)]
    if turn.ledger.by_key(Claim, keys_around(sweep.key), "until > ?", turn.now):
        folders.append(sweep.path)
    for folder in folders:
        inside = (f"{folder}/{name}" for name in files_beneath(folder, turn.budget, ()))
        paths += first((path for path in inside if sweep.covers(path[len(sweep.path) + 1 :])), MAX_NAMED)
    if sweep.how in DESTROYS:
        paths += [f"{sweep.path}/{name}" for name in small_folder(sweep.path, turn.budget)]
    for path in dict.fromkeys(paths):
        turn.budget.spend(5)
        if path not in folders and sweep.covers(path[len(sweep.path) + 1 :]) and os.path.lexists(path):
            effect = Effect(sweep.how, path, key_of(path))
            effect.row, effect.claims, effect.swept = sweep.row, False, True
            if not matches_any(path, turn.settings.ignore):
                yield effect


def service_parts(turn: Turn, whole: Effect) -> list[str]:
    """The keys that the ledger knows within a compose project, or within all of a manager's services."""
    if whole.row == STOPPED:
        managed = stops_by(turn, whole.manager) if whole.key == EVERY_SERVICE else []
        return [deed.key for deed in turn.ledger.beneath(Deed, whole.key) + managed]
    return [claim.key for claim in turn.ledger.beneath(Claim, whole.key)] if whole.how in (STOP, RESTART) else []


def most_relevant(turn: Turn, effects: list[Effect]) -> list[Effect]:
    """Of the many files that git may change, those that somebody knows come first, and few others are kept."""
    keys = [effect.key for effect in effects]
    known = {*turn.ledger.by_key(View, keys), *turn.ledger.by_key(Work, keys)}
    claimed = {claim.key for claim in turn.ledger.find(Claim, "manual = 1 AND until > ?", turn.now)}
    effects.sort(key=lambda effect: effect.key not in known and claimed.isdisjoint(keys_around(effect.key)))
    return [effect for at, effect in enumerate(effects) if at < MAX_UNKNOWN or effect.key in known or not effect.swept]


def effects_of(turn: Turn, plan: Plan) -> list[Effect]:
    def is_shared(checkout: Checkout) -> bool:
        deeds = turn.ledger.find(Deed, "key = ? AND actor != ?", checkout.key(), turn.me.id)
        writers = (turn.actor(deed.actor) for deed in deeds)
        return any(is_live(turn, turn.actor(writer.parent or writer.id)) for writer in writers)

    plan.later = ONCE if plan.background else NEVER  # it is not known which part a git command or a sweep is in
    try:
        play_git(plan, is_shared)
    except Unchecked as error:  # the rest of the call is still judged
        log_fault(turn.settings, error)
    for sweep in plan.sweeps:
        for effect in spread(turn, sweep):
            add_effect(plan, effect)
    for whole in [effect for effect in plan.effects.values() if effect.key.startswith("service:")]:
        for key in service_parts(turn, whole):
            part = plan.effects.setdefault((key, whole.row), Effect(whole.how, key, key))
            part.row, part.position, part.manager = whole.row, whole.position, whole.manager
    effects = list(plan.effects.values())
    return most_relevant(turn, effects) if len(effects) > MAX_UNKNOWN else effects


def writes_file(effect: Effect) -> bool:
    return effect.how in FILE_HOWS


def reopen(turn: Turn, effects: Sequence[Effect]) -> None:
    """Work that was committed or lost is uncommitted again if git says so, as after `reset HEAD~` or `stash pop`."""
    dirty = [effect.key for effect in effects if effect.row in (DISCARD, TAKE)]
    for rows in turn.ledger.by_key(Work, dirty).values():
        work = max(rows, key=lambda row: row.tick)
        if (not work.open or turn.is_committed(work)) and is_live(turn, turn.actor(work.actor)):
            now = turn.version(work.path)
            if now.digest == work.digest != work.earlier.partition(" ")[0]:
                copy = work.copy or keep_version(turn.home, now)
                with turn.ledger:
                    mark = turn.ledger.tick()
                    turn.ledger.update(work, open=1, copy=copy, stamp=now.stamp, written=turn.disk_time, mark=mark)


def gather(turn: Turn, effects: Sequence[Effect]) -> Facts:
    """Everything that takes a look at the disk or at a process, before the transaction."""
    ledger, facts = turn.ledger, Facts(turn.me, turn.now)
    files = {effect.key: effect.path for effect in effects if is_file_key(effect.key)}
    reopen(turn, effects)
    work = ledger.by_key(Work, files, "+open = 1")
    if review(turn, changed_among(work)):
        work = ledger.by_key(Work, files, "+open = 1")
    facts.work = {key: [row for row in rows if not turn.is_committed(row)] for key, rows in work.items()}
    facts.views = ledger.by_key(View, files)
    objects = [key for e in effects if e.key not in files for key in (*keys_around(e.key), *e.others)]
    facts.deeds = ledger.by_key(Deed, objects)
    facts.claims = ledger.by_key(Claim, (key for effect in effects for key in keys_around(effect.key)))
    for effect in filter(writes_file, effects):
        now = turn.version(effect.path)
        facts.before[effect.key] = Pending(key=effect.key, path=effect.path, stamp=now.stamp, digest=now.digest)
    numbers = {work.actor for rows in facts.work.values() for work in rows}
    numbers |= {deed.actor for deeds in facts.deeds.values() for deed in deeds}
    numbers |= {claim.actor for claims in facts.claims.values() for claim in claims}
    if any(effect.row == WORKTREE for effect in effects):
        roots = tuple(effect.path for effect in effects if effect.row == WORKTREE)
        numbers |= {actor.id for actor in ledger.find(Actor, "fate = ''") if actor.checkout.startswith(roots)}
    facts.live = {number for number in numbers if is_live(turn, turn.actor(number))}
    for views in facts.views.values():
        for view in sorted(views, key=lambda view: -view.wrote)[:3]:
            turn.actor(view.actor)
    facts.actors = turn.actors
    return facts


def refresh(turn: Turn, facts: Facts, effects: Sequence[Effect]) -> None:
    """What a race can change, read again inside the transaction. A holder that has only just appeared is alive."""
    keys = [key for effect in effects for key in (*keys_around(effect.key), *effect.others)]
    facts.claims = turn.ledger.by_key(Claim, keys)
    facts.told = turn.ledger.by_key(Told, keys, "actor = ?", turn.me.id)
    holders = {claim.actor for claims in facts.claims.values() for claim in claims}
    facts.live |= {number for number in holders if turn.live.get(number, not turn.actor(number).fate)}


def pending_for(turn: Turn, call: Call, plan: Plan, effects: Sequence[Effect], facts: Facts) -> list[Pending]:
    pending: dict[str, Pending] = {}
    for effect in sorted((e for e in effects if e.how != TOUCH), key=lambda e: e.how in DESTROYS):
        item = pending.setdefault(effect.key, facts.before.get(effect.key) or Pending(key=effect.key, path=effect.path))
        item.how, item.claims = effect.how, item.claims or effect.claims
        if writes_file(effect):
            unseen = item.unseen = unseen_in(turn, effect, facts)
            item.saved, item.later = reason_to_save(effect, facts, unseen) or item.saved, max(item.later, effect.later)
            item.unread = OUTSIDE if (unseen, effect.how) == (OUTSIDE, EDIT) else QUIET if item.later else ""
        else:
            item.last, item.manager = effect.position == plan.programs, effect.manager
        if TOOLS.get(call.tool) == REPLACE:
            item.content = checksum(text_in(call.input, "content").encode(errors="replace"))
        if "new_string" in call.input or "old_string" in call.input:
            item.added, item.removed = words_exchanged(call)
    return [*pending.values(), *reads_of(turn, plan)]


def words_exchanged(call: Call) -> tuple[str, str]:
    """The longest few words that an Edit brings in, and those that it takes out."""

    def longest(words: set[bytes]) -> str:
        return b" ".join(word[:99] for word in sorted(words, key=len)[-8:]).decode()

    new, old = (text_in(call.input, name)[:9999].encode(errors="replace") for name in ("new_string", "old_string"))
    brought, taken = words_in(new), words_in(old)
    return longest(brought - taken), longest(taken - brought)


def unseen_in(turn: Turn, effect: Effect, facts: Facts) -> str:
    """A change is no news if the session's own command made it. Beside one in the background, so may an editor have."""
    unseen = unseen_change(effect.key, facts) if facts.before[effect.key].digest != ABSENT else ""
    flights = running_at(turn, Version(effect.path, 0).changed, "", turn.me.id) if unseen else []
    own = [flight for flight in flights if turn.actor(flight.actor).session == turn.me.session]
    if not own:
        return unseen
    return QUIET if all(flight.background for flight in own) else ""


def reads_of(turn: Turn, plan: Plan) -> Iterator[Pending]:
    for key, path in plan.reads.items():
        now = turn.version(path, MB)
        yield Pending(how=READ, key=key, path=path, stamp=now.stamp, digest=now.digest)


def remember(turn: Turn, conflicts: Iterable[Conflict], fingerprint: str) -> None:
    """With a fingerprint it is a denial, which the model has yet to see."""
    for (reason, key, mark), conflict in {(c.reason, c.key, c.mark): c for c in conflicts}.items():
        told = turn.ledger.one(Told, turn.me.id, key, reason, mark) if fingerprint else None
        told = told or Told(actor=turn.me.id, key=key, reason=reason, mark=mark, path=conflict.path, at=turn.now)
        told.calls = f"{told.calls[-2000:]} {fingerprint}"
        told.unseen, told.waiting = int(bool(fingerprint)), int(bool(fingerprint) and reason == HELD)
        turn.ledger.put(told)


def reserve(turn: Turn, flight: Flight, pending: Sequence[Pending], facts: Facts) -> None:
    ledger, me = turn.ledger, turn.me
    tick = flight.tick = ledger.tick() if pending or flight.asks else 0
    until = turn.now + (turn.settings.ttl if flight.background else min(RESERVATION, turn.settings.ttl))
    for item in pending:
        claims = facts.claims.get(item.key, [])
        own = next((claim for claim in claims if claim.actor == me.id and claim.until > turn.now), None)
        if item.how == READ:
            item.tick = tick
        elif item.claims:
            item.mark = own.mark if own else tick
            take_over(turn, me, claims)
            if not own:
                times = {"since": turn.now, "at": turn.now, "until": until}
                ledger.put(Claim(key=item.key, actor=me.id, path=item.path, mark=tick, **times))
    set_pending(flight, pending)
    ledger.put(flight)


def own_files(turn: Turn, conflicts: Iterable[Conflict]) -> dict[str, bool]:
    """The caller's uncommitted files in the checkout where it would commit a peer's, with whether each is untracked."""
    taken = [conflict.effect.path for conflict in conflicts if conflict.reason == TAKE]
    checkout = turn.checkout(os.path.dirname(taken[0])) if taken else None
    rows = checkout and turn.ledger.find(Work, "actor = ? AND open = 1 AND +checkout = ?", turn.me.id, checkout.root)
    if not checkout or not rows:
        return {}
    repo = Repo(checkout, Plan(turn.settings, turn.budget))
    try:
        changed = {**dict.fromkeys(repo.dirty(), False), **dict.fromkeys(repo.untracked(), True)}
    except Unchecked:  # the denial does without the list
        return {}
    names = {work.path: checkout.name_of(work.path) for work in rows if work.path not in taken}
    return {path: changed[name] for path, name in names.items() if name in changed}


def flight_for(turn: Turn, call: Call, plan: Plan, pending: Sequence[Pending]) -> Flight:
    folder = plan.git[-1][0] if plan.git else plan.folder
    scope = turn.checkout(real_path(folder)) if folder and folder != call.cwd else None
    loose = plan.background or is_blind(call, turn.me)
    watched = loose or TOOLS.get(call.tool) in FILE_HOWS  # its end may be heard of late
    return Flight(
        actor=turn.me.id, id=call.id or call.fingerprint(), at=turn.now, due=turn.now + (0 if watched else RESERVATION),
        began=turn.disk_time, ended=RUNNING, background=plan.background, loose=loose, opaque=is_opaque(plan),
        asks=plan.asks, checkout=scope.root if scope else turn.me.checkout, makes=json.dumps(plan.makes),
        why=text_in(call.input, "description")[:300] if any(item.how == STOP for item in pending) else "",
        switches=any(effect.row == HEAD for effect in plan.effects.values()),
        loss=Loss(turn.home).id if any(item.saved for item in pending) else "",
    )  # fmt: skip


def is_opaque(plan: Plan) -> bool:
    """Git and sweeps, like scripts, may change more files than the plan names."""
    return plan.opaque or bool(plan.git or plan.sweeps)


def check(turn: Turn, call: Call, plan: Plan) -> Verdict:
    ledger, me = turn.ledger, turn.me
    effects = effects_of(turn, plan)
    if not (effects or plan.reads or is_opaque(plan) or plan.asks):
        turn.idle = True
        return Verdict()
    facts = gather(turn, effects)
    if turn.handed_over:  # a subagent was found to have stopped, and its rows are now its parent's
        facts = gather(turn, effects)
    facts.sees_reads = not is_blind(call, me)
    pending = pending_for(turn, call, plan, effects, facts)
    own = own_files(turn, (c for effect in effects if effect.row == TAKE for c in uncommitted(effect, facts)))
    flight = flight_for(turn, call, plan, pending)
    with ledger:
        twin = ledger.one(Flight, me.id, call.id) if call.id else None
        if twin and (twin.denial or twin.due):
            return Verdict(twin.denial)  # the same call came through another door
        refresh(turn, facts, effects)
        verdict, conflicts = judge(turn, call, effects, facts, own)
        if verdict.denial:
            ledger.put(Flight(actor=me.id, id=flight.id, at=turn.now, denial=verdict.denial))
        else:
            reserve(turn, flight, pending, facts)
        if call.door != "server":
            ledger.afterwards.append(quiet_marker(turn, me))
    if effects:
        kind = "deny" if verdict.denial else "override" if conflicts else "pass"
        reasons = "".join(f"{reason} " for reason in sorted({conflict.reason for conflict in conflicts}))
        paths = [conflict.effect.path for conflict in conflicts] or [effect.path for effect in effects]
        turn.log(kind, me, f"{call.tool} {reasons}{listed(paths, '', 3)}")
    if flight.loss and not verdict.denial:
        save_first(turn, flight, pending)
    return verdict


def is_blind(call: Call, me: Actor) -> bool:
    """Only the standby door is known to hear from this actor."""
    return call.door == "standby" and not me.batches


def judge(
    turn: Turn, call: Call, effects: Sequence[Effect], facts: Facts, own: dict[str, bool]
) -> tuple[Verdict, list[Conflict]]:
    """The verdict, and the conflicts that it denies or lets through."""
    me = turn.me
    fingerprint = call.fingerprint() if facts.told else ""
    fresh, heard = decide(effects, facts, fingerprint)
    if fresh and turn.ledger.state().paused_for(turn.now):
        return Verdict(), fresh + heard
    if fresh and turn.settings.mode == "deny":
        remember(turn, fresh, call.fingerprint())
        at_risk = [c.effect.path for c in fresh if writes_file(c.effect) and Version(c.effect.path, 0).size > MAX_COPY]
        return Verdict(denial_text(objections(fresh, me, turn.now, own), at_risk, me.cwd)), fresh
    remember(turn, fresh + heard, "")
    if fresh:
        queue_note(turn, me, " ".join([NOTES["warned"], *objections(fresh, me, turn.now, own)]))
    edits = [effect for effect in effects if effect.how in (EDIT, MOVE) and effect.row == HELD and effect.claims]
    behind = [conflict for effect in edits for conflict in stale(effect, facts)]
    if behind:
        queue_note(turn, me, worded("stale", me, [conflict.path for conflict in behind], behind[0].other))
    return Verdict(), fresh + heard


def save_first(turn: Turn, flight: Flight, pending: Sequence[Pending]) -> None:
    order = (PEERS, LEFT, OUTSIDE, QUIET)
    items = sorted((item for item in pending if item.saved), key=lambda item: order.index(item.saved))
    loss = Loss(turn.home, flight.loss)
    versions = (Version(item.path) for item in items)
    loss.save(f"changed by {who(turn.me)}", ((now.path, now.mode, now.data) for now in versions), turn.budget)
    with turn.ledger:
        turn.ledger.tick(loss.size())


# ======================================================================================================================
# Upkeep: once an hour, keeps the state folder within its limits
# ======================================================================================================================


def upkeep(turn: Turn) -> None:
    ledger, now = turn.ledger, turn.now
    state = ledger.state()
    if -MINUTE < now - state.swept < HOUR and state.grown < 100 * MB:
        return
    horizon = min(state.swept, now) - KEEP  # by the sweep before, so that one jump of the clock expires nothing
    with ledger:
        if ledger.state().swept != state.swept:
            return
        ledger.update(state, swept=now, grown=0, paused=min(state.paused, now))
        rewind(turn)
        forget(turn, horizon)
    for actor in ledger.find(Actor, "fate = ''"):
        gone = not is_live(turn, actor) and actor.at < horizon
        if not actor.fate and (gone or actor.at < horizon - 3 * KEEP):
            with ledger:
                end_actor(turn, actor, "ended")
    close_committed(turn, ledger.find(Work, "open = 1 AND checkout > '' ORDER BY tick DESC LIMIT ?", MAX_FILES))
    prune_versions(turn, horizon)
    prune_losses(turn.home, horizon)
    for name in older_than(turn.home + "/damaged", horizon):
        remove_folder(f"{turn.home}/damaged/{name}")
    for name in older_than(turn.home + "/quiet", horizon):
        remove_file(f"{turn.home}/quiet/{name}")


def rewind(turn: Turn) -> None:
    """After the clock has gone back, what lies in the future is brought to the present."""
    turn.ledger.change(Claim, "until = until - at + ?1, since = min(since, ?1), at = ?1", "at > ?1", turn.now)
    turn.ledger.change(Flight, "due = min(due, ?1), at = ?1", "at > ?1", turn.now)
    for kind in (Actor, View, Work, Told, Note, Deed):
        turn.ledger.change(kind, "at = ?1", "at > ?1", turn.now)


def forget(turn: Turn, horizon: float) -> None:
    ledger = turn.ledger
    ledger.drop(Actor, "fate != '' AND at < ?", horizon)
    ledger.drop(Claim, "until < ?", horizon + KEEP - DAY)
    ledger.drop(Flight, "at < ? AND due = 0", horizon + KEEP - DAY)
    ledger.drop(Work, "at < ? AND (open = 0 OR checkout = '' OR at < ?)", horizon, horizon - 3 * KEEP)
    for kind in (View, Told, Note, Deed):
        ledger.drop(kind, "at < ?", horizon)
    ledger.drop_orphans()


def prune_versions(turn: Turn, horizon: float) -> None:
    ledger, room, kept = turn.ledger, MAX_VERSIONS, set()
    with ledger:
        for key, actor, copy, size in ledger.copies():
            room -= size
            kept.add(copy)
            if room < 0:
                ledger.update(Work(key=key, actor=actor), copy="")
                turn.drop_copy(copy)
    for name in set(names_in(turn.home + "/versions")) - kept:
        status = status_of(f"{turn.home}/versions/{name}")
        if status and status.st_mtime < horizon + KEEP - MINUTE and turn.budget.seconds() > 0.2:
            remove_file(f"{turn.home}/versions/{name}")  # not one that a call is recording at this moment


# ======================================================================================================================
# Events: what is done for each one
# ======================================================================================================================


def on_begin(turn: Turn, call: Call) -> Verdict:
    """The briefing."""
    ledger, me = turn.ledger, turn.me
    if call.cleared and me.pid:
        with ledger:
            for earlier in ledger.find(Actor, "fate = '' AND pid = ? AND session != ?", me.pid, me.session):
                end_actor(turn, earlier, "ended")
    lines = holdings(turn)
    for deed in stopped_services(turn)[:5]:
        if deed.actor != me.id:
            other, when = turn.actor(deed.actor), ago(deed.at, turn.now)
            lines.append(worded("service", me, [deed.key], other, why=deed.why, ago=when))
    with ledger:
        if ledger.one(Told, me.id, "", BEGIN, me.pid):
            return Verdict()
        ledger.put(Told(actor=me.id, reason=BEGIN, mark=me.pid, at=turn.now))
        return Verdict(notes=lines + succeed_crashed(turn))


def holdings(turn: Turn) -> list[str]:
    """A line for each of the five latest peers that hold something in the caller's project."""
    ledger, me = turn.ledger, turn.me
    peers = [actor for actor in present_actors(turn) if actor.session != me.session or actor.pid != me.pid]
    project = me.checkout or me.cwd
    claims = ledger.beneath(Claim, key_of(project), "until > ?", turn.now) if project else []
    for claim in ledger.find(Claim, "manual = 1 AND until > ?", turn.now):
        if claim.path == project or (not is_file_key(claim.key) and same_project(turn, turn.actor(claim.actor))):
            claims.append(claim)
    lines = []
    for peer in sorted(peers, key=lambda peer: -peer.at):
        theirs = [claim for claim in claims if claim.actor == peer.id]
        if theirs:
            files, why = listed((claim.path for claim in theirs), me.cwd, 5), max(claim.why for claim in theirs)
            lines.append(sentence(NOTES["holds"], peer, why, files=files))
    return lines if len(lines) <= 5 else [*lines[:5], sentence(NOTES["more"], count=len(lines) - 5)]


def succeed_crashed(turn: Turn) -> list[str]:
    """Takes the messages of the sessions that crashed in the caller's folder, and says what they were on."""
    me, lines = turn.me, []
    here = "fate = 'crashed' AND agent = '' AND ? IN (cwd, origin) AND at > ?"
    for dead in turn.ledger.find(Actor, here, me.cwd, turn.now - DAY)[-3:]:
        inherit_messages(turn, me, dead.id)
        done = {w.key for w in turn.ledger.find(Work, "actor = ?", dead.id) if not w.open or turn.is_committed(w)}
        paths = [c.path for c in turn.ledger.find(Claim, "actor = ?", dead.id) if c.manual or c.key not in done]
        if paths:
            dead.fate = ""  # the note itself says that it stopped
            lines.append(worded("crashed", me, paths, dead))
    return lines


def same_project(turn: Turn, other: Actor) -> bool:
    mine, theirs = turn.checkout(turn.me.checkout), turn.checkout(other.checkout)
    return mine.common == theirs.common if mine and theirs else other.cwd == turn.me.cwd


def stopped_services(turn: Turn) -> list[Deed]:
    return turn.ledger.find(Deed, "key > 'service:' AND key < 'service;' AND at > ? ORDER BY at DESC", turn.now - DAY)


def plan_for(turn: Turn, call: Call) -> Plan:
    plan = Plan(turn.settings, Budget(turn.budget.seconds() * 0.7))
    try:
        read_call(call, plan)
    except Unchecked as error:
        log_fault(turn.settings, error)
        plan = Plan(turn.settings, turn.budget)
        plan.opaque = True
    plan.budget = turn.budget
    return plan


def on_before(turn: Turn, call: Call) -> Verdict:
    if is_blind(call, turn.me):
        settle_own(turn, turn.me)
    else:
        settle_written(turn)
    return Verdict() if TOOLS.get(call.tool) == READ else check(turn, call, plan_for(turn, call))


def on_after(turn: Turn, call: Call) -> Verdict:
    if TOOLS.get(call.tool) == READ:
        reads = [] if call.failed else list(reads_of(turn, plan_for(turn, call)))
        with turn.ledger:
            for read in reads:
                record_read(turn, turn.me, read)
        return Verdict()
    flight = turn.ledger.one(Flight, turn.me.id, call.id or call.fingerprint())
    if flight and flight.due:
        if call.detached and not flight.background:
            detach(turn, call, flight)
        settle(turn, flight, final=not flight.background, reported=True, failed=call.failed)
        if flight.opaque:
            look_around(turn, flight)
    if call.tool == DISMISS and not call.failed:
        end_subagents(turn, "agent = ? AND agent != ''", text_in(call.input, "task_id"))
    return Verdict()


def detach(turn: Turn, call: Call, flight: Flight) -> None:
    """The host has moved a running command to the background, at its timeout or at the user's key."""
    later = {effect.key: effect.later for effect in plan_for(turn, call).effects.values()}
    pending = pending_of(flight)
    for item in pending:
        if item.how in FILE_HOWS and item.how != READ:
            item.later = later.get(item.key, ONCE)
    set_pending(flight, pending)
    with turn.ledger:
        turn.ledger.update(flight, background=1, loose=1, pending=flight.pending)


def end_subagents(turn: Turn, where: str, value: object) -> None:
    """One that is stopped or interrupted fires no event of its own."""
    for child in turn.ledger.find(Actor, f"session = ? AND fate = '' AND {where}", turn.me.session, value):
        settle_own(turn, child)
        with turn.ledger:
            end_actor(turn, turn.actor(child.id), "ended")


def on_prompt(turn: Turn, call: Call) -> Verdict:
    """A call that started a subagent and has not ended by now was interrupted."""
    for flight in turn.ledger.find(Flight, "due > 0 AND +actor = ? AND asks = ?", turn.me.id, DELEGATE):
        end_subagents(turn, "agent != '' AND id > ?", flight.tick)
    return on_batch(turn, call)


def on_batch(turn: Turn, _call: Call) -> Verdict:
    """The model is about to read everything that its calls were answered."""
    if turn.ledger.find(Told, "actor = ? AND unseen = 1 LIMIT 1", turn.me.id):
        with turn.ledger:
            turn.ledger.change(Told, "unseen = 0, calls = ''", "actor = ? AND unseen = 1", turn.me.id)
    settle_own(turn, turn.me)
    return Verdict()


def on_end(turn: Turn, call: Call) -> Verdict:
    if call.event == END or call.agent:
        settle_own(turn, turn.me)
        with turn.ledger:
            end_actor(turn, turn.me, "ended")
    return Verdict()


EVENTS = {
    BEGIN: on_begin,
    PROMPT: on_prompt,
    BEFORE: on_before,
    AFTER: on_after,
    BATCH: on_batch,
    AGENT_END: on_end,
    END: on_end,
}


def notice_endings(turn: Turn) -> None:
    """Of the caller's claims made by hand, and of the claims that it was denied for."""
    ledger, me = turn.ledger, turn.me
    lapsed = ledger.find(Claim, "actor = ? AND manual = 1 AND until <= ?", me.id, turn.now)
    waiting = ledger.find(Told, "actor = ? AND waiting = 1 LIMIT 50", me.id)
    claims = ledger.by_key(Claim, (key for told in waiting for key in keys_around(told.key)), "until > ?", turn.now)
    holders = {key: {claim.actor for claim in rows} - {me.id, me.parent} for key, rows in claims.items()}
    taken = {key for key, numbers in holders.items() if any(is_live(turn, turn.actor(number)) for number in numbers)}
    free = [told for told in waiting if taken.isdisjoint(keys_around(told.key))]
    if not lapsed and not free:
        return
    with ledger:
        lapsed = [claim for claim in lapsed if ledger.one(Claim, claim.key, me.id)]
        free = [told for told in free if ledger.one(Told, me.id, told.key, told.reason, told.mark)]
        for row in (*lapsed, *free):
            ledger.remove(row)
        mine = {key for key, rows in claims.items() if any(claim.actor == me.id for claim in rows)}
        for kind, paths in ("lapsed", [c.path for c in lapsed]), ("free", [t.path for t in free if t.key not in mine]):
            if paths:
                queue_note(turn, me, worded(kind, me, paths))


def take_notes(turn: Turn) -> list[str]:
    """Ten at a time: Claude Code cuts a longer context short."""
    where = "actor = ? ORDER BY tick LIMIT 10"
    if not turn.ledger.find(Note, where, turn.me.id):
        return []
    texts: list[str] = []
    with turn.ledger:
        for note in turn.ledger.find(Note, where, turn.me.id):
            if texts and sum(map(len, texts)) + len(note.text) > 6000:
                break
            turn.ledger.remove(note)
            texts.append(delivered(note))
    return texts


def mark_quiet(turn: Turn) -> None:
    """It looks again after marking, so that a process with news, which unmarks after its commit, is not missed."""
    marker, pid = quiet_marker(turn, turn.me), turn.me.pid
    if pid and not os.path.exists(marker) and not turn.ledger.awaits_event(pid):
        touch(marker)
        if turn.ledger.awaits_event(pid):
            remove_file(marker)


def look_out(turn: Turn) -> None:
    """What is done once a call, whatever the call."""
    settle_overdue(turn)
    upkeep(turn)
    watch(turn)
    notice_endings(turn)


def handle(turn: Turn, call: Call) -> Verdict:
    turn.disk_time = touch(f"{turn.home}/ran/{call.host} {call.door} {call.event}")
    turn.me = arrive(turn, call, call.agent)
    turn.actors[turn.me.id] = turn.me
    if turn.me.fate:
        return Verdict()
    looked = call.event == BATCH and turn.ledger.just_ran == turn.me.id  # a moment ago, in a resident server
    turn.ledger.just_ran = turn.me.id if call.event == AFTER else 0
    if not (looked and turn.me.batches):
        follow(turn, call)
    if call.event in (BEGIN, BEFORE):
        settle_overdue(turn)
    verdict = EVENTS[call.event](turn, call)
    if verdict.denial or turn.me.fate:
        return verdict  # notes wait: a host may drop them beside a denial
    try:
        may_be_last = call.event != BEFORE or (turn.idle and call.door == "command")  # of the call's events
        if (may_be_last or is_blind(call, turn.me)) and not looked:
            look_out(turn)
        verdict.notes += take_notes(turn) if call.hears else []
        if call.door == "command" and call.host == "claude" and may_be_last:
            mark_quiet(turn)
    except (Unchecked, OSError) as error:  # notes that were taken are not to be lost with it
        log_fault(turn.settings, error)
    return verdict


def with_ledger(settings: Settings, ledger: Ledger, budget: Budget, work: Callable[[Turn], T], retries: int = 2) -> T:
    """The work is done again if the ledger was damaged, was being rebuilt meanwhile, or was opened while read-only."""
    try:
        ledger.open(budget)
        return work(Turn(settings, ledger, budget))
    except Exception as error:
        outdated = isinstance(error, sqlite3.Error) and (ledger.has_moved() or "readonly" in str(error))
        damaged = not outdated and ledger.is_damaged(error)
        ledger.close()
        if not retries or not (outdated or damaged or "no such table" in str(error)):
            raise
    if damaged:
        log(settings, "fault", "the ledger was damaged and has been set aside")
        ledger.set_aside()
    return with_ledger(settings, ledger, budget, work, retries - 1)


# ======================================================================================================================
# Payloads: from a payload to a Call, and from a Verdict to a reply
# ======================================================================================================================


def parsed(data: bytes) -> Any:
    if len(data) > MB and data.count(b"{") + data.count(b"[") > 500_000:  # it would take hundreds of MB
        raise Unchecked("the payload has too many parts")
    try:
        return json.loads(data)
    except (ValueError, RecursionError):
        raise Unchecked("the payload is not valid JSON") from None


def host_of(payload: dict[str, Any], wired_for: str) -> str:
    """Other hosts load Claude Code's hooks, so a hook wired for Claude Code must look at who is really calling."""
    transcript = text_in(payload, "transcript_path").replace("\\", "/")
    if wired_for != "claude":
        return wired_for
    if "conversation_id" in payload or "cursor_version" in payload:
        return "cursor"
    if "turn_id" in payload or "/rollout-" in transcript:
        return "codex"
    if "/.gemini/" in transcript or text_in(payload, "hook_event_name").startswith(("Before", "After")):
        return "gemini"
    return "other" if "timestamp" in payload else "claude"


def call_from(payload: dict[str, Any], host: str) -> Call | None:
    name = text_in(payload, "hook_event_name")
    if name not in HOSTS[host].events:
        return None
    cwd = text_in(payload, "cwd") or "".join(texts_of(payload.get("workspace_roots"))[:1])
    session = checked_id(text_in(payload, "conversation_id", "session_id"))
    call = Call(host, HOSTS[host].events[name], session, absolute(re.sub("^/(?=.:)", "", cwd) if WINDOWS else cwd, ""))
    call.agent = text_in(payload, "agent_id") and checked_id(text_in(payload, "agent_id"))
    call.tool, call.id = text_in(payload, "tool_name")[:300], text_in(payload, "tool_use_id")[:200]
    call.hears, call.cleared = name in HOSTS[host].hears.split(), payload.get("source") == "clear"
    given, response, context = payload.get("tool_input"), payload.get("tool_response"), payload.get("mcp_context")
    if isinstance(given, str) and given.startswith("{"):  # as the server gets it
        given = parsed(given.encode("utf-8", "surrogatepass"))
    call.input = given if isinstance(given, dict) and payload.get("tool_target_is_remote") is not True else {}
    call.failed = name.endswith("Failure")
    if host == "gemini" and isinstance(response, dict):
        call.failed = bool(response.get("error")) or "\nExit Code: " in text_in(response, "llmContent")
    task = text_in(response, "backgroundTaskId") if isinstance(response, dict) else text_in(payload, "background_task")
    asked = True in (call.input.get("run_in_background"), call.input.get("is_background"))
    call.detached = call.tool in TOOLS and (asked or bool(task) or call.tool == "Monitor")
    if isinstance(context, dict):
        call.tool = f"mcp__{text_in(context, 'server_name')}__{text_in(context, 'tool_name')}"
    if WINDOWS and host != "claude" and TOOLS.get(call.tool) == SHELL:
        call.tool = "PowerShell"  # their one shell tool runs that there
    return call


def reply_for(host: str, event_name: str, verdict: Verdict) -> str:
    """A call that passes gets no permission decision, so the host's own permission rules still apply."""
    context = "\n".join(["Collision Guard:", *verdict.notes]) if verdict.notes else ""
    inner = {"hookEventName": event_name, **({"additionalContext": context} if context else {})}
    if verdict.denial and host == "gemini":
        return json.dumps({"decision": "block", "reason": verdict.denial})
    if verdict.denial:
        inner.update(permissionDecision="deny", permissionDecisionReason=verdict.denial)
        inner.update({"additionalContext": verdict.denial} if host == "codex" else {})  # which may drop the reason
    if len(inner) == 1:
        return "{}" if host == "cursor" else ""  # Cursor blocks on a reply that is not JSON
    return json.dumps(
        {"hookSpecificOutput": inner, **({"additional_context": context} if context and host == "cursor" else {})}
    )


def answer(read: Callable[[], Any], settings: Settings, ledger: Ledger, door: str, wired_for: str, pid: int) -> str:
    """The one error boundary of every hook: whatever goes wrong, the call passes."""
    budget, host = Budget(), "cursor" if "CURSOR_VERSION" in os.environ else wired_for
    try:
        payload = read()
        if not isinstance(payload, dict):
            raise Unchecked("the payload is not a JSON object")
        host = host_of(payload, wired_for)
        call = call_from(payload, host) if settings.mode != "off" else None
        if call:
            call.door, call.pid = door, pid if host == "claude" else 0
            verdict = with_ledger(settings, ledger, budget, lambda turn: handle(turn, call))
            return reply_for(host, payload["hook_event_name"], verdict)
    except Exception as error:
        log_fault(settings, error)
    return reply_for(host, "", Verdict())


def claude_pid() -> int:
    given = os.environ.get("CLAUDE_PID", "")
    return int(given) if given.isdecimal() and len(given) < 10 else 0


# ======================================================================================================================
# Wiring: the guard's command hooks in a host's settings file
# ======================================================================================================================

QUIET_TEST = '[ -e "${COLLISION_GUARD_HOME:-${XDG_STATE_HOME:-$HOME/.local/state}/collision-guard}/quiet/$CLAUDE_PID" ]'


def hook_code(host: str, copy: str = "") -> str:
    """Imported, the file is compiled once. Run as a script, it would be compiled for every call. Once glibc has seen a
    large block freed, it reuses the memory that held the bytecode, which saves half a millisecond of page faults."""
    folder, name = os.path.split(os.path.abspath(__file__))
    if name != "collision_guard.py":
        raise Refusal(f"this file must be named collision_guard.py, not {quoted(name)}")
    text = (copy or folder).replace(os.sep, "/").encode("unicode_escape").decode()
    path = "'" + text.replace("'", "\\x27").replace('"', "\\x22") + "'"  # Windows PowerShell drops double quotes
    prepare = f"import gc,sys;gc.disable();bytes(1<<21);sys.excepthook=lambda*_:sys.exit();sys.path.append({path})"
    return f"{prepare};import collision_guard;collision_guard.hook('{host}')"


def hook_handler(host: str, event: str = "", reads: bool = False, copy: str = "") -> dict[str, Any]:
    """It must not fail, even with the file or Python gone: some exit codes block the call."""
    code = hook_code(host, copy)
    handler: dict[str, Any] = {"type": "command", "timeout": 10_000 if host == "gemini" else 3 if event == END else 10}
    if WINDOWS and host == "claude":  # which may use Git Bash or PowerShell, so no shell is used at all
        return {**handler, "command": sys.executable, "args": ["-IS", "-c", code]}
    if WINDOWS:
        python, script = (text.replace("'", "''") for text in (sys.executable, code))
        return {**handler, "command": f"try {{ & '{python}' -IS -c '{script}' }} catch {{}}; exit 0"}
    script = shell_word(code.replace("'", '"'))
    python = shell_word(sys.executable)
    command = f"{python} -IS -c {script} 2>/dev/null || true"
    if host == "claude":  # only exit code 2 blocks there, so the shell need not stay to hide a broken interpreter's
        # In the C locale Python loads no locale files, and takes file names as UTF-8, which is how the host sends them.
        command = f"[ ! -x {python} ] || LC_ALL=C exec {python} -IS -c {script} 2>/dev/null"
        command = f"{QUIET_TEST} || {command}" if event in (AFTER, BATCH) and not reads else command
    return {**handler, "command": command}


def hook_block(host: str) -> dict[str, list[dict[str, Any]]]:
    """A read needs no check beforehand, so its hook comes only afterwards. Where the end of a batch is marked, a file
    tool needs none afterwards: the file tells what it did, and one event settles a whole batch of edits, with whatever
    a formatter hook did to them."""
    row, block = HOSTS[host], {}
    for name, event in row.events.items():
        tools = row.tools.split("|") + (row.waits.split("|") if event == BEFORE and row.waits else [])
        if event == AFTER and BATCH in row.events.values():
            tools = [tool for tool in tools if TOOLS.get(tool) not in FILE_HOWS]
        matcher = {"matcher": f"^({'|'.join(tools)})$"} if event in (BEFORE, AFTER) else {}
        block[name] = [{**matcher, "hooks": [hook_handler(host, event)]}]
        if event == AFTER and row.reader and not name.endswith("Failure"):
            block[name].append({"matcher": f"^({row.reader})$", "hooks": [hook_handler(host, event, reads=True)]})
    return block


def settings_path(host: str, scope: str) -> str:
    if scope == "project":
        checkout = checkout_of(real_path(os.getcwd()))
        return os.path.join(checkout.root if checkout else os.getcwd(), HOSTS[host].settings)
    return os.path.join(settings_folder(host), os.path.basename(HOSTS[host].settings))


def load_settings(path: str) -> tuple[str, dict[str, Any]]:
    """The file's text and its value."""
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            text = file.read(MAX_PAYLOAD + 1)
        value = json.loads(text, object_pairs_hook=lambda pairs: without_repeats(path, pairs)) if text.strip() else {}
    except FileNotFoundError:
        return "", {}
    except json.JSONDecodeError as error:
        raise Refusal(f"{path} is not valid JSON at line {error.lineno}: {error.msg}. It was left as it is.") from None
    except UnicodeError:
        raise Refusal(f"{path} is not UTF-8 text. Save it as UTF-8; it was left as it is.") from None
    hooks = value.get("hooks", {}) if isinstance(value, dict) else None
    if not isinstance(hooks, dict):
        raise Refusal(f'{path} must hold a JSON object, and "hooks" in it an object. It was left as it is.')
    return text, value


def without_repeats(path: str, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    value: dict[str, Any] = {}
    for name, item in pairs:
        if name in value and value[name] != item:
            raise Refusal(f"{path} has the key {quoted(name)} twice, and one would be lost. It was left as it is.")
        value[name] = item
    return value


def is_ours(handler: object) -> bool:
    """The guard run as a hook, with no command after it. The person's own hook may run one, or mention its folder."""
    words = texts_of(handler.get("command")) + texts_of(handler.get("args")) if isinstance(handler, dict) else []
    as_hook = r"""(?:collision_guard(?:\.py)?|(?:^|bin/)collision-guard)["']?\s*(?:$|\|\||2>)"""
    return bool(re.search(r"collision_guard\.hook\(|(?<![\w-])" + as_hook, " ".join(words)))


def unwired(hooks: dict[str, Any]) -> dict[str, Any]:
    """Without the guard's handlers, and without the groups and events that held nothing else."""
    result = {}
    for event, groups in hooks.items():
        kept = []
        for group in groups if isinstance(groups, list) else ():
            handlers = group.get("hooks") if isinstance(group, dict) else None
            if not isinstance(handlers, list) or not any(map(is_ours, handlers)):
                kept.append(group)
            elif not all(map(is_ours, handlers)):
                kept.append({**group, "hooks": [handler for handler in handlers if not is_ours(handler)]})
        if kept or not groups or not isinstance(groups, list):
            result[event] = kept or groups
    return result


def rewired(path: str, value: dict[str, Any], block: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    before = value.get("hooks", {})
    hooks = unwired(before)
    for event, groups in block.items():
        if not isinstance(hooks.setdefault(event, []), list):
            raise Refusal(f'{path}: "{event}" under "hooks" must be a list. It was left as it is.')
        # Codex remembers an approval by the hook's position, so what is already right keeps its order.
        present = before.get(event, [])
        is_right = all(group in present for group in groups) and len(present) == len(hooks[event]) + len(groups)
        hooks[event] = present if is_right else hooks[event] + groups
    if hooks == before:
        return value
    return {name: item for name, item in {**value, "hooks": hooks}.items() if name != "hooks" or hooks}


def save_settings(path: str, old_text: str, value: dict[str, Any]) -> None:
    """Keeps the file's indent, line ends and mode, and writes through a symlink."""
    real, indent = os.path.realpath(path), re.search(r"(?m)^[ \t]+(?=\")", old_text)
    text = json.dumps(value, indent=indent.group() if indent else 2, ensure_ascii=False) + "\n"
    status = status_of(real)
    if status and not os.access(real, os.W_OK):
        raise Refusal(f"{path} is read-only. It was left as it is.")
    os.makedirs(os.path.dirname(real), exist_ok=True)
    data = text.replace("\n", "\r\n" if "\r\n" in old_text else "\n").encode("utf-8", "backslashreplace")
    replace_file(real, data, status.st_mode if status else 0o644)


def wire(host: str, scope: str, adding: bool, only_print: bool) -> str:
    path, block = settings_path(host, scope), hook_block(host) if adding else {}
    if only_print and adding:
        return json.dumps({"hooks": block}, indent=2)
    text, value = load_settings(path)
    changed = rewired(path, value, block)
    if only_print:
        return json.dumps(changed, indent=2)
    if changed == value:
        return f"Collision Guard is {'already' if adding else 'not'} wired into {path}."
    save_settings(path, text, changed)
    if adding:
        return f"Wired Collision Guard into {path}.\n{HOSTS[host].after}"
    return f"Removed Collision Guard from {path}."


def wiring_report() -> Iterator[str]:
    places = {
        settings_path(host, scope): host for host in HOSTS if HOSTS[host].settings for scope in ("project", "user")
    }
    places[settings_path("claude", "project").replace("settings.json", "settings.local.json")] = "claude"
    for path, host in places.items():
        try:
            value = load_settings(path)[1]
        except (Refusal, OSError) as error:
            yield f"{HOSTS[host].title}: {error}"
            continue
        plugins = value.get("enabledPlugins")
        if isinstance(plugins, dict) and any(
            on and name.startswith("collision-guard@") for name, on in plugins.items()
        ):
            yield f"{HOSTS[host].title}: as a plugin, in {path}"
        if unwired(value.get("hooks", {})) != value.get("hooks", {}):
            yield f"{HOSTS[host].title}: by hand, in {path}"
        if value.get("disableAllHooks") is True:
            yield f"{HOSTS[host].title}: disableAllHooks in {path} turns every hook off"


# ======================================================================================================================
# Board: who is on what, as data and as a page
# ======================================================================================================================

COLOURS = {"working": "32", "idle": "33", "crashed": "31", "ended": "2", "bold": "1", "dim": "2"}
WIDTH = 80


def board_of(turn: Turn, everyone: bool) -> dict[str, Any]:
    settle_overdue(turn)
    present = {actor.id for actor in present_actors(turn)}
    actors = [turn.actors.get(actor.id, actor) for actor in turn.ledger.find(Actor)]
    claims: dict[int, list[Claim]] = {}
    for claim in turn.ledger.find(Claim, "until > ? ORDER BY manual DESC, at DESC", turn.now):
        claims.setdefault(claim.actor, []).append(claim)

    def is_shown(actor: Actor) -> bool:
        if actor.agent or actor.host == PERSON:
            return actor.id in present and (actor.id in claims or bool(actor.agent))
        return everyone or actor.id in present or actor.at > turn.now - (DAY if actor.fate == "crashed" else HOUR)

    # The running in the order in which they began, each before its subagents; then the stopped, the latest first.
    actors.sort(key=lambda actor: (1, -actor.at, 0) if actor.fate else (0, actor.parent or actor.id, actor.id))
    sessions = [board_entry(turn, actor, claims.get(actor.id, [])) for actor in actors if is_shown(actor)]
    services = [
        {"key": deed.key, "by": name_of(turn.actor(deed.actor)), "at": deed.at, "why": deed.why}
        for deed in stopped_services(turn)
    ]
    return {
        "now": turn.now, "mode": turn.settings.mode, "paused_for": turn.ledger.state().paused_for(turn.now),
        "bad_settings": turn.settings.bad, "stopped_services": services,
        "sessions": sessions,
    }  # fmt: skip


def board_entry(turn: Turn, actor: Actor, claims: Sequence[Claim]) -> dict[str, Any]:
    checkout = turn.checkout(actor.checkout)
    home, slash, rest = with_tilde(actor.origin).partition("/")
    folder = f"~/{shell_word(rest)}" if home == "~" and slash else shell_word(actor.origin)
    command = host_row(actor.host).resume if actor.fate else ""
    return {
        "id": actor.session,
        "agent": actor.agent or None,
        "name": name_of(actor),
        "host": actor.host,
        "pid": actor.pid or None,
        "state": actor.fate or ("working" if turn.now - actor.at < 2 * MINUTE else "idle"),
        "folder": actor.checkout or actor.cwd,
        "branch": (checkout.branch() if checkout else "") or None,
        "last_activity": actor.at,
        "resume": f"cd {folder} && {command} {shell_word(actor.session)}" if command else None,
        "claims": [
            {
                "key": claim.path,
                "since": claim.since,
                "until": claim.until,
                "why": claim.why or None,
                "by_hand": bool(claim.manual),
            }
            for claim in claims
        ],
    }


def fitted(text: str, width: int, keep_end: bool = False) -> str:
    """Escaped, and cut or padded to this many columns. A wide character takes two and an accent none."""
    import unicodedata

    def columns(part: str) -> int:
        return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in part)

    text = escaped(text[-300:] if keep_end else text, 300)
    if columns(text) > width:
        while columns(text) >= width:
            text = text[1:] if keep_end else text[:-1]
        text = "…" + text if keep_end else text + "…"
    return text + " " * (width - columns(text))


def with_tilde(path: str) -> str:
    home = real_path(os.path.expanduser("~"))
    return "~" + path[len(home) :] if len(home) > 1 and is_beneath(path, home) else path


def reason_lines(why: str | None, paint: Callable[[str, str], str]) -> list[str]:
    return ["        " + paint("dim", fitted(quoted(why), WIDTH - 8).rstrip())] if why else []


def session_lines(entry: dict[str, Any], now: float, most: int, paint: Callable[[str, str], str]) -> Iterator[str]:
    state, claims = entry["state"], entry["claims"]
    name = "you, at a terminal" if entry["host"] == PERSON else entry["name"]
    name = f"{name} › {entry['agent'][:8]}" if entry["agent"] else name
    host = "subagent" if entry["agent"] else host_row(entry["host"]).title
    mark = paint(state, "●" if state in ("working", "idle") else "○")
    active = ago(entry["last_activity"], now)
    yield f"  {mark} {paint('bold', fitted(name, 30))} {host:12} {paint(state, f'{state:8}')} {active}"
    if not most and claims:  # on a crowded board, one line for all of them
        more = f" and {len(claims) - 2} more" if len(claims) > 2 else ""
        names = (fitted(with_tilde(relative(claim["key"], entry["folder"])), 28, True).rstrip() for claim in claims[:2])
        yield "      " + ", ".join(names) + paint("dim", more)
    for claim in claims[:most]:
        left = paint("dim", f"{span(claim['until'] - now)} left") if state != "crashed" else ""
        yield f"      {fitted(with_tilde(relative(claim['key'], entry['folder'])), 50, keep_end=True)} {left}"
        yield from reason_lines(claim["why"], paint)
    if len(claims) > most > 0:
        yield "      " + paint("dim", f"and {len(claims) - most} more (status --all)")
    if entry["resume"]:  # never cut, so that it can be copied
        folder, joiner, command = escaped(entry["resume"], 5000).rpartition(" && ")
        parts = [folder + joiner + command] if len(entry["resume"]) < WIDTH - 6 else [folder + " &&", command]
        yield from ("      " + paint("dim", part) for part in parts)


def board_text(board: dict[str, Any], here: str, everyone: bool, colour: bool) -> str:
    import textwrap

    def paint(style: str, text: str) -> str:
        return f"\033[{COLOURS[style]}m{text}\033[0m" if colour else text

    sessions, now = board["sessions"], board["now"]
    gone = [entry for entry in sessions if entry["state"] in ("ended", "crashed")]
    hidden = [] if everyone else sorted(gone, key=lambda entry: entry["state"] != "crashed")[3:]
    lines = [paint("bold", "Collision Guard") + " · " + board_line(board)]
    lines += [line for problem in board["bad_settings"] for line in textwrap.wrap(problem, WIDTH)]
    if not sessions:
        lines += ["", "No session has been seen lately. Start one, and its writes show up here.",
                  "To check the wiring, run the selftest command."]  # fmt: skip
    folders = sorted(
        {entry["folder"] for entry in sessions if entry not in hidden}, key=lambda f: (not is_beneath(here, f), f)
    )
    for folder in folders:
        entries = [entry for entry in sessions if entry["folder"] == folder and entry not in hidden]
        branch = f"  on {fitted(entries[0]['branch'], 26)}" if entries[0]["branch"] else ""
        lines += ["", paint("bold", fitted(with_tilde(folder), 48, keep_end=True).rstrip()) + branch]
        for entry in entries:
            lines += session_lines(entry, now, MAX_FILES if everyone else 5 if len(sessions) < 9 else 0, paint)
    if len(sessions) >= 9 and not everyone and not hidden:
        lines += ["", paint("dim", "status --all shows every claim")]
    if hidden:
        lines += ["", paint("dim", f"{len(hidden)} more stopped (status --all)")]
    if board["stopped_services"]:
        lines += ["", paint("bold", "Stopped on purpose")]
    for service in board["stopped_services"]:
        lines.append(f"  {fitted(service['key'], 32)} by {fitted(service['by'], 18)} {ago(service['at'], now)}")
        lines += reason_lines(service["why"], paint)
    return "\n".join(line.rstrip() for line in lines)


def board_line(board: dict[str, Any]) -> str:
    live = [entry for entry in board["sessions"] if entry["state"] in ("working", "idle")]
    sessions = sum(not entry["agent"] and entry["host"] != PERSON for entry in live)
    claims = len({claim["key"] for entry in live for claim in entry["claims"]})
    parts = [f"{sessions} session{'s' * (sessions != 1)}", f"{claims} claim{'s' * (claims != 1)}"]
    parts += [f"paused for {span(board['paused_for'])}"] if board["paused_for"] else []
    parts += [f"mode {board['mode']}"] if board["mode"] != "deny" else []
    return " · ".join(parts)


# ======================================================================================================================
# Self-test: seeded collisions, driven through the real hook command in a throwaway folder
# ======================================================================================================================

# What is shown; who calls; the command, or the file to read; and what the reply must hold, or "" for silence.
SELFTEST = (
    ("a first write passes", "one", "Write", "pay.py", ""),
    ("a read of a held file passes", "two", "Read", "pay.py", ""),
    ("a mention of a held file passes", "two", "Bash", "echo 'rm pay.py > pay.py'", ""),
    ("a write to a free file passes", "two", "Write", "cart.py", ""),
    ("a write to a held file is denied", "two", "Write", "pay.py", '"deny".*holds.*pay.py'),
    ("its retry passes", "two", "Write", "pay.py", ""),
    ("the holder is told, and offered a copy", "one", "Read", "tax.py", r"wrote over.*pay.py.* restore \w+"),
    ("a shell write to a held file is denied", "one", "Bash", "cd . && sed -i s/a/b/ cart.py", '"deny".*cart.py'),
    ("a git sweep over a peer's work is denied", "one", "Bash", "git clean -f", '"deny".*uncommitted.*cart.py'),
    ("a git sweep with nothing at stake passes", "one", "Bash", "git stash", ""),
    ("a session's end passes", "two", "", "", ""),
    ("a stale copy is denied", "one", "Write", "pay.py", '"deny".*have not read'),
    ("an ended session holds nothing", "three", "Write", "cart.py", ""),
)


def drive(folder: str, session: str, event: str, tool: str, target: str, number: int) -> str:
    import subprocess

    given = {"command": target} if tool == "Bash" else {"file_path": f"{folder}/shop/{target}"}
    payload = {"hook_event_name": event, "session_id": session, "cwd": folder + "/shop", "tool_name": tool,
               "tool_input": given, "tool_use_id": str(number)}  # fmt: skip
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(("COLLISION_GUARD_", "CURSOR_"))
    }
    environment.update(COLLISION_GUARD_HOME=folder + "/state", CLAUDE_PID=str(os.getpid()))
    handler = hook_handler("claude", copy=folder)
    command = [handler["command"], *handler["args"]] if "args" in handler else ["/bin/sh", "-c", handler["command"]]
    done = subprocess.run(
        command, input=json.dumps(payload).encode(), env=environment, capture_output=True, check=False
    )
    return done.stdout.decode() if done.returncode == 0 else f"exit code {done.returncode}"


def selftest_step(folder: str, number: int, session: str, tool: str, target: str) -> str:
    """Plays the host: only a Write is really carried out."""
    if not tool:
        return drive(folder, session, "SessionEnd", "", "", number)
    reply = drive(folder, session, "PreToolUse", tool, target, number)
    if '"deny"' not in reply:
        if tool == "Write":
            write_private(f"{folder}/shop/{target}", f"written by {session} in step {number}\n".encode())
        reply += drive(folder, session, "PostToolUse", tool, target, number)
    return reply + drive(folder, session, "PostToolBatch", "", "", number)


def selftest_results(folder: str) -> Iterator[tuple[str, str]]:
    import shutil
    import subprocess

    shutil.copy(__file__, folder)  # so that its bytecode is not left in a plugin's folder
    os.mkdir(folder + "/shop")
    has_git = bool(shutil.which("git"))
    if has_git:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
        subprocess.run(["git", "init", "-q", folder + "/shop"], env=environment, capture_output=True, check=False)
    for number, (title, session, tool, target, expected) in enumerate(SELFTEST):
        if target.startswith("git") and not has_git:
            yield "skip", f"{title} (git is not installed)"
            continue
        reply = selftest_step(folder, number, session, tool, target)
        holds = re.search(expected, reply) if expected else not reply
        yield ("ok", title) if holds else ("FAIL", f"{title}: got {escaped(reply, 300) or 'no reply'}")
    copies = [
        read_text(f"{loss.folder}/{file['name']}") for loss in all_losses(folder + "/state") for file in loss.files
    ]
    yield "ok" if "written by one in step 0\n" in copies else "FAIL", "the overwritten version can be had back"
    for line in read_text(folder + "/state/log.txt").splitlines():
        if line.split()[2] in ("fault", "unchecked"):
            yield "FAIL", line


def hooks_last_run(settings: Settings) -> Iterator[str]:
    runs: dict[str, list[str]] = {}
    for name in sorted(names_in(settings.home + "/ran")):
        host, _, rest = name.partition(" ")
        door, _, event = rest.partition(" ")
        if event:
            moment = os.stat(f"{settings.home}/ran/{name}").st_mtime
            title = f"{host_row(host).title or host}, {door} hooks:"
            runs.setdefault(title, []).append(f"  {event:10} {ago(moment, time.time())}")
    for title, lines in runs.items():
        yield from (title, *lines)


def selftest(settings: Settings) -> str:
    import tempfile

    with tempfile.TemporaryDirectory(prefix="collision-guard-") as folder:
        results = list(selftest_results(real_path(folder)))
    failed = sum(result == "FAIL" for result, _ in results)
    wiring = list(wiring_report()) or [f"Nowhere yet. Install the plugin, or run: {guard_command()} install"]
    runs = list(hooks_last_run(settings)) or ["None yet. Start a session, then look again."]
    mode = [f"COLLISION_GUARD_MODE is {settings.mode}, so nothing is denied."] if settings.mode != "deny" else []
    report = "\n".join([
        *(f"{result:4} {title}" for result, title in results),
        "", "Wired:", *(f"  {escaped(line, 500)}" for line in wiring),
        "Real hooks last ran:", *(f"  {line}" for line in runs),
        *settings.bad, *mode, "",
        f"{failed} of {len(results)} checks FAILED." if failed else f"Self-test passed: {len(results)} checks.",
    ])  # fmt: skip
    if failed:
        emit(report)
        raise Refusal("the self-test failed")
    return report


# ======================================================================================================================
# Requests: a command's arguments, and who gave it
# ======================================================================================================================

MAX_TEXT = 2000  # of a message or a reason


class Request:
    """A command's arguments, and where it came from."""

    def __init__(self, given: dict[str, Any], cwd: str, settings: Settings) -> None:
        self.given, self.cwd, self.settings = given, cwd, settings
        self.asks = ""  # the checksum of a command line, or the call id of a tool
        self.pid = 0  # of the host, when its server is asked
        self.colour = False

    def text(self, name: str) -> str:
        text = text_in(self.given, name)
        if len(text) > MAX_TEXT:
            raise Refusal(f"{name} is longer than {MAX_TEXT} characters")
        return text

    def flag(self, name: str) -> bool:
        return self.given.get(name) is True

    def seconds(self, default: float) -> float:
        text = self.text("for").replace(" ", "").lower()
        units = {"s": 1, "m": MINUTE, "min": MINUTE, "h": HOUR, "d": DAY}
        parts = re.findall(r"(\d{1,6}(?:\.\d+)?)(min|[smhd])", text)
        seconds = sum(float(number) * units[unit] for number, unit in parts)
        if text and ("".join(map("".join, parts)) != text or not 0 < seconds <= KEEP):
            raise Refusal(f"--for takes a time of up to 7 days, such as 30m, 2h or 1h30m, not {quoted(text)}")
        return seconds or default

    def resource(self, text: str) -> tuple[str, str]:
        """Its key and the name that is shown."""
        if re.match(r"[A-Za-z][\w-]+:.", text) and not os.path.lexists(absolute(text, self.cwd)):
            key = checked_id(text).removesuffix(".service") if text.startswith("service:") else checked_id(text)
            return key, key
        path = absolute(from_home(text), self.cwd)
        if not text.strip() or not path or not is_guarded(real_path(path), self.settings):
            raise Refusal(f"{quoted(text)} is neither a guarded file or folder nor a KIND:NAME key")
        return key_of(real_path(path)), real_path(path)

    def resources(self) -> dict[str, str]:
        keys = self.given.get("keys")
        keys = keys if isinstance(keys, list) else [] if keys is None else [keys]
        if len(keys) > MAX_FILES or not all(isinstance(key, str) for key in keys):
            raise Refusal(f"keys must be a list of up to {MAX_FILES} texts")
        return dict(map(self.resource, keys))


def named_session(turn: Turn, name: str, agent: str = "") -> Actor | None:
    actors = turn.ledger.find(Actor, "agent = ? ORDER BY fate != '', at DESC", agent)
    for actor in actors:
        actor.name = card_name(actor) or actor.name
    return next((actor for actor in actors if name in (actor.session, actor.alias, name_of(actor))), None)


def call_as(request: Request, host: str, session: str, pid: int = 0) -> Call:
    call = Call(host, PROMPT, session, request.cwd)
    call.pid, call.agent = pid, "" if request.given.get("agent") is None else checked_id(request.given["agent"])
    return call


def session_in(turn: Turn, pids: Iterable[int]) -> Actor | None:
    """The running session of the first of these processes that has one."""
    for pid in pids:
        actors = turn.ledger.find(Actor, "fate = '' AND pid = ? AND agent = '' ORDER BY at DESC", pid)
        if actors and is_running(turn, actors[0]) is not False:
            return actors[0]
    return None


def identify(turn: Turn, request: Request) -> tuple[Call, str]:
    """The caller, as a call that could have come from it, and how that was found out."""
    if request.pid:
        actor = session_in(turn, [request.pid])
        if not actor:
            raise Refusal("this session is not known to the guard yet: are its hooks turned off?")
        return call_as(request, actor.host, actor.session, actor.pid), "process tree"
    named = request.given.get("session"), os.environ.get("COLLISION_GUARD_SESSION") or None
    for name, source in zip(named, ("--session", "COLLISION_GUARD_SESSION")):
        if name is not None:
            actor = named_session(turn, checked_id(name)) or Actor(host="other", session=name)
            return call_as(request, actor.host, actor.session, actor.pid), source
    hosts = [name for name, host in HOSTS.items() if os.environ.get(host.session)]
    if len(hosts) != 1 or os.environ.get("GEMINI_CLI"):  # with one host inside another, the nearer process decides
        actor = session_in(turn, (process.pid for process in ancestors()))
        if actor:
            return call_as(request, actor.host, actor.session, actor.pid), "process tree"
    if not hosts:
        return call_as(request, PERSON, PERSON), PERSON
    variable, pid = HOSTS[hosts[0]].session, claude_pid() if hosts[0] == "claude" else 0
    return call_as(request, hosts[0], checked_id(os.environ[variable]), pid), variable


def asker(turn: Turn, request: Request, call: Call) -> Actor | None:
    """The session's actor whose running call is this very command."""
    asking = turn.ledger.find(Flight, "due > 0 AND asks != '' AND ? IN (asks, +id)", request.asks)
    actors = [actor for actor in map(turn.actor, {flight.actor for flight in asking}) if actor.session == call.session]
    return actors[0] if len(actors) == 1 and not call.agent else None


def caller(turn: Turn, request: Request) -> Actor:
    call = identify(turn, request)[0]
    turn.me = asker(turn, request, call) or arrive(turn, call, call.agent)
    turn.actors[turn.me.id] = turn.me
    call.cwd = turn.me.cwd if turn.me.cwd and host_row(call.host).title else request.cwd
    follow(turn, call)
    request.cwd = turn.me.cwd if request.pid else request.cwd
    return turn.me


def on_ledger(command: Callable[[Turn, Request], T]) -> Callable[[Request], T]:
    def run(request: Request) -> T:
        ledger = Ledger(request.settings.home)

        def work(turn: Turn) -> T:
            turn.disk_time = touch(turn.home + "/ran/command")
            return command(turn, request)

        try:
            return with_ledger(request.settings, ledger, Budget(10), work)
        except (OSError, sqlite3.Error, Unchecked) as error:
            raise Refusal(
                f"cannot reach the ledger in {request.settings.home} ({error}). In a sandbox, use the guard's status, "
                "claim, release and message tools, or allow writes to that folder; COLLISION_GUARD_HOME moves it."
            ) from error
        finally:
            ledger.close()

    return run


# ======================================================================================================================
# Sharing: the commands that claim, release and message
# ======================================================================================================================


def overlapping(turn: Turn, key: str) -> list[Claim]:
    """The unexpired claims on this key, above it and beneath it."""
    around = turn.ledger.by_key(Claim, keys_around(key), "until > ?", turn.now)
    beneath = turn.ledger.beneath(Claim, key, "until > ?", turn.now) if has_parts(key) else []
    return [*(claim for claims in around.values() for claim in claims), *beneath]


def others_on(turn: Turn, key: str) -> list[Claim]:
    claims = (claim for claim in overlapping(turn, key) if claim.actor not in (turn.me.id, turn.me.parent))
    return [claim for claim in claims if not turn.actor(claim.actor).fate]


def holders_text(turn: Turn, claims: Sequence[Claim], cwd: str) -> str:
    lines = []
    for claim in claims[:5]:
        files, since = listed([claim.path], cwd), ago(claim.since, turn.now)
        lines.append(sentence(DENIALS[HELD][0], turn.actor(claim.actor), claim.why, files=files, ago=since))
    return " ".join(lines)


def claim_command(turn: Turn, request: Request) -> str:
    me = caller(turn, request)
    wanted, seconds, why = request.resources(), request.seconds(turn.settings.ttl), request.text("why")
    if me.fate:
        raise Refusal(f"{who(me)} can hold nothing")
    if not wanted:
        raise Refusal("name a file, a folder or a KIND:NAME key to claim")
    settle_overdue(turn)
    for claim in (claim for key in wanted for claim in overlapping(turn, key)):
        is_live(turn, turn.actor(claim.actor))
    with turn.ledger:
        blockers = [claim for key in wanted for claim in others_on(turn, key)]
        if request.flag("any"):
            free = [key for key in wanted if all(turn.actor(claim.actor).fate for claim in overlapping(turn, key))]
            if not free:
                raise Refusal(f"none of these is free. {holders_text(turn, blockers, request.cwd) or 'You hold them.'}")
            wanted = {free[0]: wanted[free[0]]}
        elif blockers and not request.flag("force"):
            raise Refusal(f"nothing was claimed. {holders_text(turn, blockers, request.cwd)} --force takes it anyway.")
        for key, path in wanted.items():
            take_claim(turn, key, path, seconds, why)
    turn.log("claim", me, listed(wanted.values(), "", 3))
    return "\n".join(
        f"{escaped(relative(path, request.cwd))} is yours for {span(seconds)}." for path in wanted.values()
    )


def take_claim(turn: Turn, key: str, path: str, seconds: float, why: str) -> None:
    ledger, me = turn.ledger, turn.me
    for theirs in others_on(turn, key):
        holder = turn.actor(theirs.actor)
        queue_note(turn, holder, worded("forced", holder, [max(path, theirs.path, key=len)], me, why=why))
        if is_beneath(theirs.key, key):  # the rest of a folder above stays theirs
            ledger.remove(theirs)
    take_over(turn, me, overlapping(turn, key))
    claim = ledger.one(Claim, key, me.id)
    if not claim or claim.until <= turn.now:
        claim = Claim(key=key, actor=me.id, path=path, mark=ledger.tick(), since=turn.now)
    vars(claim).update(at=turn.now, until=turn.now + seconds, why=why or claim.why, manual=1, firm=1)
    ledger.put(claim)


def release_command(turn: Turn, request: Request) -> str:
    me, ledger = caller(turn, request), turn.ledger
    keys = request.resources()
    claims = [claim for key in keys for claim in overlapping(turn, key) if is_beneath(claim.key, key)]
    theirs = [claim for claim in claims if claim.actor != me.id and is_live(turn, turn.actor(claim.actor))]
    mine = [claim for claim in claims if claim not in theirs] if keys else ledger.find(Claim, "actor = ?", me.id)
    if theirs and not mine and not request.flag("force"):
        raise Refusal(f"that is not yours. {holders_text(turn, theirs, request.cwd)} --force releases it anyway.")
    released = mine + (theirs if request.flag("force") else [])
    if keys and not released:
        raise Refusal(f"there is no claim on {listed(keys.values(), request.cwd)}")
    with ledger:
        for claim in released:
            ledger.remove(claim)
        for holder in map(turn.actor, {claim.actor for claim in released if claim in theirs}):
            queue_note(turn, holder, worded("released", holder, [c.path for c in theirs if c.actor == holder.id], me))
    turn.log("release", me, listed((claim.path for claim in released), "", 3))
    return f"Released {listed((claim.path for claim in released), request.cwd)}." if released else "You hold nothing."


def message_command(turn: Turn, request: Request) -> str:
    me, target, text = caller(turn, request), request.text("to"), request.text("text")
    if not text.strip():
        raise Refusal("the message is empty")
    session, path = named_session(turn, target), ""
    readers = [session] if session else []
    if not session:
        key, path = request.resource(target)
        readers = [turn.actor(number) for number in {claim.actor for claim in overlapping(turn, key)} - {me.id}]
    readers = [reader for reader in readers if reader.host != PERSON]  # who has no hook to hear it through
    if not readers:
        raise Refusal(f"no other session is named {quoted(target)} or holds it; status shows who is there")
    waiting = {reader.id for reader in readers if not is_live(turn, reader)}
    with turn.ledger:
        for reader in readers:
            if len(turn.ledger.find(Note, "actor = ? AND message", reader.id)) >= 100:
                raise Refusal(f"{who(reader)} has 100 unread messages already")
            about = f" about {listed([path], reader.cwd)}" if path else ""
            note = worded("message", reader, (), me, about=about, text=quoted(text, MAX_TEXT))
            queue_note(turn, reader, note, message=True)
    later = "It has stopped; it will hear when it is resumed, or its successor will."
    return "\n".join(
        f"Left for {who(r)}. {later if r.id in waiting else 'It will hear at its next call.'}" for r in readers
    )


# ======================================================================================================================
# Restoring: the command that lists saved versions and puts them back
# ======================================================================================================================


def losses_text(request: Request) -> str:
    """It looks for losses first: a session that has ended or is idle makes no call at which its own would be found."""
    if_reachable(request, lambda turn: review(turn, changed_keys(turn.ledger.stamps("1"))))
    lines = [
        f"{loss.id}  {ago(loss.at, time.time())}, {escaped(loss.cause)}\n    {listed(loss.paths(), request.cwd, 5)}"
        for loss in all_losses(request.settings.home)
    ]
    return (
        "\n".join([*lines, f"\nTo have one back: {guard_command()} restore ID"]) if lines else "Nothing has been saved."
    )


def restore_targets(loss: Loss, target: str) -> dict[str, dict[str, Any]]:
    """With a target, one file goes there, and several go beneath it as they lay beneath their common folder."""
    if not target:
        return {file["path"]: file for file in loss.files}
    if len(loss.files) == 1 and not os.path.isdir(target) and not target.endswith("/"):
        return {target: loss.files[0]}
    base = os.path.commonpath([os.path.dirname(path) for path in loss.paths()])
    return {os.path.join(target, os.path.relpath(file["path"], base)): file for file in loss.files}


def written_since(turn: Turn, loss: Loss) -> set[str]:
    """The loss's files that hold a version which a session wrote afterwards."""
    files = {key_of(file["path"]): file for file in loss.files}
    review(turn, list(files))
    newer = set()
    for key, views in turn.ledger.by_key(View, files, "wrote AND at > ?", loss.at).items():
        file = files[key]
        now, saved = Version(file["path"]).digest, Version(f"{loss.folder}/{file['name']}").digest
        if now not in (saved, file["left"], ABSENT) and any(view.digest == now for view in views):
            newer.add(file["path"])
    return newer


def if_reachable(request: Request, command: Callable[[Turn], T]) -> T | None:
    """The copies need no ledger, so restoring goes on without it."""
    try:
        return on_ledger(lambda turn, _: command(turn))(request)
    except Refusal:
        return None


def put_back(request: Request, loss: Loss, files: dict[str, dict[str, Any]]) -> Loss:
    """Returns what it replaced."""
    for path, file in files.items():
        if Version(f"{loss.folder}/{file['name']}", 0).size != file["size"] or os.path.isdir(path):
            problem = "a folder is in its place; use --to" if os.path.isdir(path) else "its copy is damaged"
            raise Refusal(f"cannot restore {quoted(path)}: {problem}. Nothing was changed.")
    present = [path for path in files if os.path.lexists(path)]
    undo = Loss(request.settings.home)
    undo.announced = True
    undo.save(f"replaced by restore {loss.id}", ((v.path, v.mode, v.data) for v in map(Version, present)), Budget(HOUR))
    unsaved = listed(set(present) - undo.paths(), request.cwd)
    if unsaved:
        raise Refusal(f"{unsaved} is too large to save first; use --to. Nothing was changed.")
    for path, file in files.items():
        os.makedirs(os.path.dirname(path), exist_ok=True)
        replace_file(path, read_bytes(f"{loss.folder}/{file['name']}") or b"", file["mode"])
    return undo


def restore_command(request: Request) -> str:
    """Of a loss of several files, those that hold newer work are left alone, unless all of them do."""
    name = request.text("id")
    if not name:
        return losses_text(request)
    loss = Loss(request.settings.home, name)
    if not name.isalnum() or not loss.load():
        raise Refusal(f"nothing is saved as {quoted(name)}; `restore` with no ID lists what is")
    files = restore_targets(loss, request.text("to") and absolute(from_home(request.text("to")), request.cwd))
    newer = if_reachable(request, lambda turn: written_since(turn, loss)) or set()
    chosen = {path: file for path, file in files.items() if path not in newer} or files
    undo = put_back(request, loss, chosen)
    if_reachable(request, lambda turn: record_restore(turn, request, chosen, undo))
    lines = [f"Restored {listed(chosen, request.cwd)}."]
    if chosen != files:
        left = listed(files.keys() - chosen.keys(), request.cwd)
        lines.append(f"Left alone, as written again since: {left}. With --to FOLDER you get every saved file there.")
    if undo.files:
        lines.append(f"What it replaced is saved: {guard_command()} restore {undo.id}")
    return "\n".join(lines)


def record_restore(turn: Turn, request: Request, paths: Iterable[str], undo: Loss) -> None:
    """It is a write like any other: the version is its writer's work again, and whoever loses one is told."""
    me = caller(turn, request)
    pending = [Pending(how=REPLACE, key=key_of(real_path(path, False)), path=real_path(path, False)) for path in paths]
    changes = [Change(turn, me, item, now) for item, now in versions_changed(turn, pending)]
    notes: dict[tuple[int, str, int], set[str]] = {}
    with turn.ledger:
        for change in changes:
            record_change(turn, me, change)
            for work in set(change.owners).intersection(change.destroyed):
                notes.setdefault((work.actor, "overwritten", me.id), set()).add(work.path)
        tell_of_loss(turn, notes, undo.id, {real_path(path, False) for path in undo.paths()})
    turn.log("restore", me, listed(paths, "", 3))


# ======================================================================================================================
# Commands: the smaller ones, and one table of all for the command line and for the server's tools
# ======================================================================================================================


def status_command(turn: Turn, request: Request) -> str:
    call, source = identify(turn, request)
    call.agent = (asker(turn, request, call) or call).agent
    board = board_of(turn, request.flag("all"))
    if request.flag("json"):
        return json.dumps(
            {"caller": {"id": call.session, "agent": call.agent or None, "source": source}, **board}, indent=2
        )
    if request.flag("line"):
        return "guard: " + board_line(board) + (" · bad setting" if board["bad_settings"] else "")
    return board_text(board, real_path(request.cwd), request.flag("all"), request.colour)


def pause_command(turn: Turn, request: Request) -> str:
    seconds = request.seconds(HOUR)
    with turn.ledger:
        turn.ledger.update(State(), paused=turn.now, pause=seconds)
    log(turn.settings, "pause", span(seconds))
    return f"Paused for {span(seconds)}: no session is denied, and claims are still recorded. `resume` ends it."


def resume_command(turn: Turn, _request: Request) -> str:
    with turn.ledger:
        turn.ledger.update(State(), paused=0, pause=0)
    log(turn.settings, "resume", "")
    return "The guard is on."


def log_command(request: Request) -> str:
    text = "".join(read_text(f"{request.settings.home}/{name}", MAX_COPY) for name in ("log.old.txt", "log.txt"))
    return "\n".join(text.splitlines()[0 if request.flag("all") else -200 :]) or "Nothing has been logged yet."


def explain_command(request: Request) -> str:
    plan = Plan(request.settings, Budget(30))
    kind = POWERSHELL if request.flag("powershell") else SHELL
    read_command(new_shell(plan, request.cwd), kind, " ".join(texts_of(request.given.get("command"))))
    play_git(plan, lambda checkout: True)
    cwd = real_path(request.cwd)
    rows = [(READ, path, "") for path in plan.reads.values()]
    for effect in plan.effects.values():
        if effect.row not in (WORKTREE, STOPPED):
            rows.append((effect.how if effect.row == HELD else "git " + effect.row, effect.path, ""))
        elif effect.row == WORKTREE and plan.git:
            rows.append((effect.how, effect.path, "  (a checkout, if it is one)"))
    rows += [(sweep.how, sweep.path, "  (files beneath it)") for sweep in plan.sweeps]
    lines = [f"{how:12} {escaped(relative(path, cwd), 4096)}{more}" for how, path, more in rows]
    lines = lines or ["It reads and changes nothing that its text names."]
    if plan.opaque:
        lines.append("It runs a program that may change other files; held ones are looked at afterwards.")
    return "\n".join(lines)


def wiring_command(adding: bool) -> Callable[[Request], str]:
    return lambda request: wire(request.text("host"), request.text("scope"), adding, request.flag("print"))


# Each argument is a name, a kind and its help. The kind is one of these, or else a list of choices, the default first.
FLAG, VALUE, ONE, MAYBE, MANY = "flag", "value", "one", "maybe", "many"
KEYS_HELP = "a file, a folder, or KIND:NAME such as task:menu or port:3000"
WIRING_ARGUMENTS = (
    ("--host", "claude codex gemini", "whose settings to change"),
    ("--scope", "user project", "for you in every project, or for this project"),
    ("--print", FLAG, "print the JSON and change nothing"),
)
COMMANDS: dict[str, tuple[Callable[[Request], str], str, Sequence[tuple[str, str, str]]]] = {
    "status": (on_ledger(status_command), "show which sessions are at work and what each one holds", (
        ("--all", FLAG, "every claim, and every session of the last 7 days"),
        ("--json", FLAG, "as JSON"),
        ("--line", FLAG, "as one line, for a status line"),
    )),
    "claim": (on_ledger(claim_command), "claim files, folders or named things ahead, so that other sessions keep off", (
        ("keys", MANY, KEYS_HELP),
        ("--why", VALUE, "the reason that others are shown"),
        ("--for", VALUE, "how long, such as 30m or 2h"),
        ("--force", FLAG, "take it from its holder, who is told"),
        ("--any", FLAG, "take only the first key that nobody holds, and name it"),
    )),
    "release": (on_ledger(release_command), "let go of claims; of all your own if none is named", (
        ("keys", MANY, KEYS_HELP),
        ("--force", FLAG, "release another session's claim"),
    )),
    "message": (on_ledger(message_command), "leave a message for another session", (
        ("to", ONE, "a session's name or id, or a file or key that it holds"),
        ("text", ONE, "what to say"),
    )),
    "restore": (restore_command, "put a saved version back, or list them", (
        ("id", MAYBE, "as a note or the list gives it"),
        ("--to", VALUE, "put it at this path instead"),
    )),
    "pause": (on_ledger(pause_command), "stop denials in every session for a while", (
        ("--for", VALUE, "how long; an hour if not given"),
    )),
    "resume": (on_ledger(resume_command), "end a pause", ()),
    "explain": (explain_command, "show what a shell command is taken to read and change, without running it", (
        ("command", MANY, "the command, in quotes"),
        ("--powershell", FLAG, "read it as PowerShell"),
    )),
    "log": (log_command, "show the latest decisions and faults", (("--all", FLAG, "all that are kept"),)),
    "selftest": (lambda request: selftest(request.settings), "check that the guard works, and say how it is wired", ()),
    "install": (wiring_command(True), "wire command hooks into a host's settings", WIRING_ARGUMENTS),
    "uninstall": (wiring_command(False), "take those hooks out again", WIRING_ARGUMENTS),
}  # fmt: skip


# ======================================================================================================================
# Server: the resident door. Claude Code starts it once per session and sends it hook events as MCP tool calls.
# ======================================================================================================================

SERVED = ("status", "claim", "release", "message")
LAUNCHERS = ("sh", "bash", "dash", "zsh", "cmd.exe", "py.exe", "python.exe", "python3.exe")


def tool_list() -> list[dict[str, Any]]:
    """The hook tool is not listed, so the model never sees it."""
    types: dict[str, dict[str, Any]] = {FLAG: {"type": "boolean"}, MANY: {"type": "array", "items": {"type": "string"}}}
    tools = []
    for name in SERVED:
        _, summary, arguments = COMMANDS[name]
        properties = {
            n.lstrip("-"): {**types.get(k, {"type": "string"}), "description": text} for n, k, text in arguments
        }
        schema = {
            "type": "object",
            "properties": properties,
            "required": [n for n, kind, _ in arguments if kind == ONE],
        }
        tools.append({"name": name, "description": f"Collision Guard: {summary}.", "inputSchema": schema})
    return tools


class Server:
    def __init__(self) -> None:
        self.settings = Settings()
        self.ledger = Ledger(self.settings.home)
        self.pid = next((process.pid for process in ancestors() if process.name not in LAUNCHERS), os.getppid())

    def serve(self, requests: BinaryIO) -> None:
        """The marker tells the standby hook to stay out. Git Bash cannot probe a Windows pid; 0 is always up."""
        folder = os.environ.get("CLAUDE_PLUGIN_DATA")
        marker = f"{folder}/{self.pid}" if folder and os.access(folder, os.W_OK) else ""
        try:
            if marker:
                write_private(marker, b"%d\n" % (0 if WINDOWS else os.getpid()))
        except OSError as error:
            log_fault(self.settings, error)
        try:
            while line := requests.readline(2 * MAX_PAYLOAD):
                emit(self.respond(line) if len(line) < 2 * MAX_PAYLOAD else self.drain(line, requests))
        finally:
            if marker:
                remove_file(marker)

    def turn_away(self, line: bytes, error: Exception) -> str:
        """A request that cannot be read must still be answered, or the host would wait. Its id is at one end."""
        log_fault(self.settings, error)
        pattern = rb'"id": ?(0|[1-9]\d{0,19}|"[\w-]*")'
        found = re.search(pattern + rb"\}\s*$", line[-100:]) or re.search(pattern, line[:100])
        if not found:
            return json.dumps({"jsonrpc": "2.0", "id": None, "error": {"code": -32700, "message": "Parse error"}})
        return json.dumps({"jsonrpc": "2.0", "id": json.loads(found[1]), "result": {"content": []}})

    def respond(self, line: bytes) -> str:
        try:
            message = parsed(line)
            if not isinstance(message, dict):
                raise Unchecked("the request is not a JSON object")
            if "id" not in message or "method" not in message:
                return ""
            reply = self.result(message["method"], message.get("params") or {})
            return json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply})
        except Exception as error:
            return self.turn_away(line, error)

    def drain(self, line: bytes, requests: BinaryIO) -> str:
        start, end = line[:100], line[-100:]
        while not end.endswith(b"\n") and (more := requests.readline(MB)):
            end = (end + more)[-100:]
        return self.turn_away(start + end, Unchecked("the payload is too large"))

    def result(self, method: str, params: Any) -> dict[str, Any]:
        if not isinstance(params, dict) or not isinstance(params.get("arguments", {}), dict):
            return {"error": {"code": -32602, "message": "Invalid params"}}
        if method == "tools/call" and params.get("name") == "hook":
            text = answer(lambda: params.get("arguments"), self.settings, self.ledger, "server", "claude", self.pid)
            return {"result": {"content": [{"type": "text", "text": text}] if text else []}}
        if method == "tools/call":
            return {"result": self.run_tool(params)}
        if method == "initialize":
            about = {"name": "collision-guard", "version": __version__}
            version = text_in(params, "protocolVersion") or "2025-06-18"
            return {"result": {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": about}}
        if method in ("tools/list", "ping"):
            return {"result": {"tools": tool_list()} if method == "tools/list" else {}}
        return {"error": {"code": -32601, "message": "Method not found"}}

    def run_tool(self, params: dict[str, Any]) -> dict[str, Any]:
        try:
            if params.get("name") not in SERVED:
                raise Refusal("there is no such tool")
            run, _, arguments = COMMANDS[params["name"]]
            given = {name.lstrip("-"): params.get("arguments", {}).get(name.lstrip("-")) for name, _, _ in arguments}
            request = Request(given, absolute(os.getcwd(), ""), self.settings)
            request.pid, request.asks = self.pid, text_in(params.get("_meta") or {}, "claudecode/toolUseId")
            return {"content": [{"type": "text", "text": run(request)}]}
        except Exception as error:
            if not isinstance(error, Refusal):
                log_fault(self.settings, error)
            text = str(error) if isinstance(error, Refusal) else "the guard failed; its log has the fault"
            return {"content": [{"type": "text", "text": text}], "isError": True}


# ======================================================================================================================
# Entry: the command hook and the command line
# ======================================================================================================================


def read_payload() -> Any:
    """As bytes: on Windows, text would come in the local code page. Input past the limit is drained and dropped."""
    chunks, size, deadline = [], 0, time.monotonic() + 1
    if sys.platform != "win32":
        os.set_blocking(0, False)  # a host that never closes the pipe must not hold up its own call
    while time.monotonic() < deadline:
        try:
            chunk = os.read(0, 1 << 16)
        except BlockingIOError:
            import select

            select.select([0], [], [], 0.05)
            continue
        if not chunk:
            break
        size += len(chunk)
        chunks += [chunk] if size <= MAX_PAYLOAD else []
    if size > MAX_PAYLOAD:
        raise Unchecked("the payload is too large")
    return parsed(b"".join(chunks))


def hook(host: str = "claude", door: str = "command") -> None:
    """Answers one event and ends the process, without the interpreter's clean-up, which takes longer than the check."""
    try:
        settings = Settings()
        emit(answer(read_payload, settings, Ledger(settings.home), door, host, claude_pid()))
    finally:
        os._exit(0)


def parse_arguments(words: Sequence[str]) -> dict[str, Any]:
    import argparse

    parser = argparse.ArgumentParser(
        prog="collision-guard",
        description="Stops coding-agent sessions on one machine from undoing each other's work.",
        epilog="With no command and a payload on standard input, it is the hook. Settings are environment variables: "
        "COLLISION_GUARD_HOME, COLLISION_GUARD_TTL_MINUTES, COLLISION_GUARD_MODE and COLLISION_GUARD_IGNORE.",
    )
    parser.add_argument("--version", action="version", version=f"collision-guard {__version__}")
    commands = parser.add_subparsers(dest="run", metavar="COMMAND", required=True)
    parsers = [parser]
    for name, (_, summary, arguments) in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        parsers += [command] if name in (*SERVED, "restore") else []
        for flag, kind, text in arguments:
            kinds: dict[str, dict[str, Any]] = {
                FLAG: {"action": "store_true"}, VALUE: {}, ONE: {}, MAYBE: {"nargs": "?"}, MANY: {"nargs": "*"},
            }  # fmt: skip
            command.add_argument(
                flag, help=text, **kinds.get(kind, {"choices": kind.split(), "default": kind.split()[0]})
            )
    for command in parsers:
        command.add_argument("--session", default=argparse.SUPPRESS, help="act as this session")
        command.add_argument("--agent", default=argparse.SUPPRESS, help="act as this subagent of it")
    return vars(parser.parse_args(words or ["--help"]))


def main() -> int:
    words = sys.argv[1:]
    if not words and not os.isatty(0):
        hook()
    if words == ["serve"]:
        Server().serve(sys.stdin.buffer)
        return 0
    given = parse_arguments(words)
    try:
        request = Request(given, absolute(os.getcwd(), ""), Settings())
        request.asks = checksum(json.dumps(words).encode())
        request.colour = os.isatty(1) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        emit(COMMANDS[given["run"]][0](request))
    except BrokenPipeError:  # as under `| head`
        os._exit(0)
    except (Refusal, Unchecked, OSError) as error:
        emit(f"collision-guard: {escaped(str(error), 3000)}", 2)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
