#!/usr/bin/env python3
"""Collision Guard: stops coding-agent sessions on one machine from undoing each other's work.

The guard sits in the hooks of every session, and all of them share one ledger. It keeps two things apart.

It predicts only in order to deny. Before a call, it reads the call's text, runs none of it, and lists what the call
would touch. Rules compare that list with what peers hold. One transaction then makes sure that no claim has changed
meanwhile, and either records the denial or reserves what the call will write:

    payload -> Call -> Plan of Effects -> check() -> Verdict -> reply

Everything else it learns by looking. Each file that a session reads or writes is followed in a weave, which knows who
added or removed each line and whether that is committed. Whenever a followed file or HEAD has changed, one function
works out who did it and what it did to whose lines. It is safe to call at any time, and twice:

    observe(paths) -> a Step for each changed file -> Weave -> claims, losses, notes

`diff`, `commit` and `undo` are views of the weaves. `restore` merges the saved copies of a loss into the present file.

    actor    a session or one of its subagents. A peer is any other live actor.
    batch    the tool calls of one message from the model, which reads all of their results together
    claim    an actor's hold on a resource. It begins with a write and ends when that work is committed.
    door     a way in for hook events: the command hook, the plugin's resident server, or the standby hook, which is a
             command hook that runs only while that server is down
    effect   what a call is predicted to do to one resource. Once the call is let through, it is kept as an intent.
    key      the one name of a resource, such as a file's real path
    script   a foreground command that may write files which its text does not name
    step     the passage from one version of a file to the next. It is made of changes, one for each place.
    sweep    an effect on whatever lies beneath a folder, such as that of `rm -r`
    tick     a value of the ledger's one counter. Order is never told by the clock, which may jump. An actor's id, a
             call's number and a claim's mark are the ticks at which they began, so they can be compared.
    work     an actor's uncommitted changes

Each section has one job and uses only those above it. The longer ones have parts, under a line of dashes.

    Ground      Basics, Files, Repositories, Processes, Plans
    Knowing     Differences, Weaves, Ledger, Rescue, Wording
    Observing   Actors, Observing, Events, Hooks
    Predicting  Shell, Programs, Git commands, Tools, Checking
    Serving     Wiring, Commands, Entries

A command hook pays on every tool call for all that it loads. So a module that only some calls need is imported where it
is used, no regular expression is compiled before it is needed, and a hook loads only the groups that its event needs.
"""

from __future__ import annotations

import collections
import functools
import itertools
import json
import os
import re
import sqlite3
import stat
import sys
import time
import zlib
from operator import attrgetter

if sys.hexversion < 0x030900F0:
    sys.exit("Collision Guard needs Python 3.9 or newer.")

TYPE_CHECKING = False  # importing typing would cost each command hook 4 ms
if TYPE_CHECKING:
    from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
    from typing import Any, BinaryIO, TypeVar

    R = TypeVar("R", bound="Row")
    T = TypeVar("T")
    Part = tuple[str, Any, bool]  # of a shell word: kind, value, whether it stood in quotes
    Word = list[Part]
    Program = Callable[["Shell", "Run"], "Output | None"]
    Content = tuple[bytes, bytes]  # a file's mode as git spells it, and its bytes; both are empty if it is absent
    Rewrite = tuple[Content, Content]  # before and after

__version__ = "0.2.2"


# ======================================================================================================================
# Basics: the limits, the settings, and the values that pass between sections
# ======================================================================================================================

WINDOWS = sys.platform == "win32"
MACOS = sys.platform == "darwin"
MINUTE, HOUR, DAY, MB = 60, 3600, 86400, 1 << 20

MAX_WAIT = 1.9  # seconds for one hook call, all its waits together
TIME_TO_ANSWER = 0.5  # of those, what is kept back from git and from looking at files, to record and to reply
MAX_PAYLOAD = 8 * MB
MAX_COMMAND = MB
MAX_SCRIPT = MB // 8  # inline Python or JavaScript
MAX_NESTING = 40
MAX_STEPS = 2_000_000  # of reading one call: tokens, folder entries, text made by expansion
MAX_FILES = 5000  # that one call names
MAX_COPY = 10 * MB
SMALL_FOLDER = 200  # files: few enough to name one by one
KEEP = 7 * DAY  # how long lost work, and what the ledger knows of a stopped session, is kept
KEEP_WORK = 4 * KEEP  # and uncommitted work that nobody touches

UNKNOWN = "\0"  # stands for text that only running the command would tell; no real argument can hold it

# What a call does to a file, from the mildest to the most destructive.
FILE_HOWS = READ, EDIT, MOVE, REVERT, REPLACE, REMOVE = "read", "edit", "move", "revert", "replace", "remove"
DESTROYS = (REVERT, REPLACE, REMOVE)
# What else may change a file: a program whose writes its text does not tell, and two of the guard's own commands.
SCRIPT, UNDO, RESTORE = "script", "undo", "restore"
# What a call does to anything but a file.
START, STOP, RESTART, CHANGE, TOUCH = "start", "stop", "restart", "change", "touch"
EVERY_SERVICE = "service:all"  # as pm2 and supervisorctl spell it

# The rules, each of which is a reason for a denial. Those in GIT_RULES are the rows of the table in docs/rules.md.
HELD, STALE, STOPPED, NEWS, PROCESS, UNJUDGED = "held", "stale", "stopped", "news", "process", "unjudged"
GIT_RULES = DISCARD, TAKE, HEAD, REWRITE, STASH, COMMIT, SQUASH, BRANCH, WORKTREE = (
    "discard", "take", "head", "rewrite", "stash", "commit", "squash", "branch", "worktree",
)  # fmt: skip

# Events, whatever a host calls them. After BATCH, none of the actor's foreground calls is still running.
BEGIN, PROMPT, BEFORE, AFTER, BATCH, AGENT_END, END = "begin", "prompt", "before", "after", "batch", "agent-end", "end"


class Unchecked(Exception):
    """A part of the call is past a limit or cannot be read. It passes, with a line in the log."""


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

    agent = tool = id = prompt = ""
    pid = 0
    failed = False
    detached = False  # its command runs in the background
    source = ""  # why a session begins or ends, such as "clear" or "compact"
    task = ""  # the subagent that it has started or stopped
    hears = True  # context sent in reply to this event reaches the model
    by_person = False  # a slash command's shell, which no model repeats and no event ends
    door = "command"  # or "server"; or "standby", which sees no reads and no ends of calls
    was_foreseen = False  # the server has answered it by a forecast

    def __init__(self, host: str, event: str, session: str, cwd: str) -> None:
        self.host, self.event, self.session, self.cwd = host, event, session, cwd
        self.input: dict[str, Any] = {}
        self.foretold: dict[str, bytes] = {}  # by path, what an Edit or a Write is to leave in its file

    def fingerprint(self) -> str:
        """The same for a call and its repetition."""
        essence = {name: value for name, value in self.input.items() if name not in ("description", "timeout")}
        return checksum(json.dumps([self.tool, essence], sort_keys=True).encode())


class Verdict:
    """`notes` are for the model, and `alerts` for the person."""

    def __init__(self, denial: str = "", notes: Iterable[str] = (), alerts: Iterable[str] = ()) -> None:
        self.denial, self.notes, self.alerts = denial, list(notes), list(alerts)


def checksum(data: bytes) -> str:
    """A hint that two texts are the same. No copy is ever named by it, so it need not pay for importing hashlib."""
    return f"{len(data):x}-{zlib.crc32(data):08x}{zlib.adler32(data):08x}"


def first(items: Iterable[T], count: int) -> list[T]:
    return list(itertools.islice(items, count))


def grouped(items: Iterable[T], key_for: Callable[[T], Any]) -> dict[Any, list[T]]:
    groups: dict[Any, list[T]] = {}
    for item in items:
        groups.setdefault(key_for(item), []).append(item)
    return groups


def by_word(rows: dict[str, T]) -> dict[str, T]:
    """A table whose keys are several words each, with a row for each word."""
    return {word: value for words, value in rows.items() for word in words.split()}


def text_in(given: object, *names: str) -> str:
    """The first of these fields that holds text, in a JSON value of any shape."""
    values = map(given.get, names) if isinstance(given, dict) else ()
    return next((value for value in values if value and isinstance(value, str)), "")


def texts_of(value: object) -> list[str]:
    items = value[:MAX_FILES] if isinstance(value, list) else [value]
    return [str(item) for item in items if type(item) in (str, int) and item != ""]


def escaped(text: str, most: int = 200) -> str:
    """Foreign text as one visible line."""
    cut = text if len(text) <= most else text[: most - 3] + "..."
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in cut)


def quoted(text: str, most: int = 200) -> str:
    """Foreign text as a quotation that it cannot close, nor can it close a tag that the host puts around it."""
    return '"' + escaped(text.replace("\\", "\\\\"), most).replace('"', '\\"').replace("</", "<\\/") + '"'


def checked_id(text: str) -> str:
    blanks = "\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\uffa0"  # Python calls these printable
    invisible = any(c in blanks or "\ufe00" <= c <= "\ufe0f" or "\U000e0100" <= c <= "\U000e01ef" for c in text[:129])
    if not text.strip() or len(text) > 128 or not text.isprintable() or invisible:
        raise Refusal(f"an id must be 1 to 128 visible characters, not {text[:140]!a}")
    return text


def shell_word(text: str) -> str:
    safe = text and all(char.isalnum() or char in "@%+=:,./-_" for char in text)
    return text if safe else "'" + text.replace("'", "'\\''") + "'"


# --- Hosts ------------------------------------------------------------------------------------------------------------
# All that differs from one coding agent to the next, except the shape of its payloads and replies.

PERSON = "person"  # in place of a host, for someone at a terminal
COMMON_EVENTS = {
    "SessionStart": BEGIN, "UserPromptSubmit": PROMPT, "PreToolUse": BEFORE, "PostToolUse": AFTER,
    "SubagentStop": AGENT_END, "SessionEnd": END,
}  # fmt: skip
CLAUDE_EVENTS = {**COMMON_EVENTS, "PostToolUseFailure": AFTER, "PostToolBatch": BATCH}


class Host:
    title = ""
    hears = ""  # the events whose added context reaches the model
    tools = ""  # a pattern for the tools that may write
    waits = ""  # and for the others that may take long, before which a batch's earlier writes are to be recorded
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
        {**CLAUDE_EVENTS, "PreSkillShellCommand": BEFORE, "Interrupt": BATCH},
        title="Claude Code",
        hears="SessionStart UserPromptSubmit PreToolUse PostToolUse PostToolUseFailure PostToolBatch",
        tools="Edit|MultiEdit|Write|NotebookEdit|Bash|PowerShell|Monitor|Shell|Delete|apply_patch|Agent|TaskStop"
        "|ExitWorktree|MCP:.*|mcp__.*",
        waits="AskUserQuestion|ExitPlanMode|WebFetch|WebSearch|Skill|TaskOutput",
        reader="Read",
        session="CLAUDE_CODE_SESSION_ID",
        resume="claude --resume",
        settings=".claude/settings.json",
        folder="CLAUDE_CONFIG_DIR",
        after="Restart running sessions to be sure that they load it.",
    ),
    "codex": Host(
        {**COMMON_EVENTS, "Stop": PROMPT},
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
    "copilot": Host(
        {**COMMON_EVENTS, "PostToolUseFailure": AFTER},
        title="Copilot CLI",
        hears="SessionStart UserPromptSubmit PreToolUse PostToolUse PostToolUseFailure",
        processes="copilot MainThread",
        session="COPILOT_AGENT_SESSION_ID",
        resume="copilot --resume",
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
# Files: the disk, as the rest of the guard sees it
# ======================================================================================================================

# --- Paths ------------------------------------------------------------------------------------------------------------
# One name for each file. Paths are absolute and use forward slashes on every system.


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
    if not MACOS and not (path.startswith("/mnt/") and re.match(r"/mnt/[a-z]/", path)):  # WSL's Windows drives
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


def keys_around(key: str) -> list[str]:
    """The keys whose claim covers this one. A compose project covers its services as a folder does its files."""
    return [key, *folders_above(key)] if has_parts(key) else [key]


def has_parts(key: str) -> bool:
    return is_file_key(key) or key.startswith("service:")


def status_of(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (OSError, ValueError):
        return None


def matches(name: str, pattern: str) -> bool:
    """A shell pattern, in which `*` also crosses slashes. On Windows its wildcards ignore case."""
    if not any(char in pattern for char in "*?["):
        return name == pattern
    import fnmatch

    try:
        return len(pattern) < 1000 and fnmatch.fnmatch(name, pattern.replace("[^", "[!"))
    except re.error:  # Python 3.9, on a backward range such as the one in `[user-id]`
        return False


def matches_any(path: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern matches a run of the path's parts: `*.log`, `build` and `src/gen/**` all work anywhere."""
    whole = f"/{path.lstrip('/')}/"
    return any(
        matches(whole, "*/" + pattern.replace("\\", "/").removeprefix("./").removeprefix("**/").strip("/") + "/*")
        for pattern in patterns
    )


def is_device(path: str) -> bool:
    if WINDOWS:
        return bool(re.search(r"(?i)^//\./|/nul$|:/dev/(?:null$|std|mktemp/)", path))
    return path.startswith(("/dev/", "/proc/", "/sys/")) and not path.startswith("/dev/shm/")


def is_guarded(real: str, settings: Settings) -> bool:
    status = status_of(real)
    if status and stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
        return False
    return not (is_device(real) or is_beneath(real, settings.home) or matches_any(real, settings.ignore))


# --- Reading and writing ----------------------------------------------------------------------------------------------
# Bounded reading, private and atomic writing, and running other programs.

ABSENT = "absent"  # the stamp and digest of a file that is not there
NO_FILE, PLAIN_FILE, PROGRAM_FILE, LINK = b"", b"100644", b"100755", b"120000"  # modes, as git spells them
TOO_LARGE = b"\0too large to copy: "  # with its size and time, this stands in for the bytes of such a file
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


def replace_file(path: str, data: bytes, mode: int = 0o600, durable: bool = True) -> None:
    """All or nothing."""
    draft = os.path.join(os.path.dirname(path), f".collision-guard-{zlib.crc32(os.fsencode(path)):08x}")
    remove_file(draft)  # of an attempt that was killed
    try:
        if stat.S_ISLNK(mode):
            os.symlink(os.fsdecode(data), draft)
        else:
            write_private(draft, data, durable)
            os.chmod(draft, stat.S_IMODE(mode))
        os.replace(draft, path)
    finally:
        remove_file(draft)


def remove_file(path: str) -> None:
    try:
        if WINDOWS:  # which cannot remove a read-only file
            os.chmod(path, 0o600)
        os.unlink(path)
    except OSError:  # it is gone already, or Windows has it open and upkeep will try again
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
    """Windows has no such time. A copy keeps its old time of modification there, but is created anew."""
    return max(status.st_mtime_ns, status.st_ctime_ns) if WINDOWS else status.st_ctime_ns


def stamp_of(status: os.stat_result | None) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}:{status.st_ino}" if status else ABSENT


def touch(path: str) -> int:
    """Marks a file in the state folder and returns the time by the disk's clock, which is coarser than Python's."""
    try:
        os.utime(path)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
        write_private(path, b"")
    os.stat(path)  # Linux gives a fine-grained time to a file whose time has just been asked for
    os.utime(path)
    return change_time(os.stat(path))


def git_mode(mode: int) -> bytes:
    """A folder counts as no file."""
    if stat.S_ISREG(mode):
        return PROGRAM_FILE if mode & stat.S_IXUSR and not WINDOWS else PLAIN_FILE
    return LINK if stat.S_ISLNK(mode) else NO_FILE


def content_of(path: str) -> Content:
    status = status_of(path)
    if not status or not (mode := git_mode(status.st_mode)):
        return NO_FILE, b""
    data = os.fsencode(os.readlink(path)) if mode == LINK else read_bytes(path)
    return mode, TOO_LARGE + b"%d %d" % (status.st_size, status.st_mtime_ns) if data is None else data


def digest_of(content: Content) -> str:
    return checksum(content[1]) if content[0] else ABSENT


def put_content(path: str, content: Content, permissions: int = 0o644, durable: bool = True) -> None:
    """A file that is there keeps its permissions, but for being a program or not."""
    mode, data = content
    if mode == NO_FILE:
        return os.unlink(path) if os.path.lexists(path) else None
    status = status_of(path)
    bits = stat.S_IMODE(status.st_mode if status and stat.S_ISREG(status.st_mode) else permissions)
    if bool(bits & stat.S_IXUSR) != (mode == PROGRAM_FILE):
        bits = bits | (bits & 0o444) >> 2 if mode == PROGRAM_FILE else bits & ~0o111
    os.makedirs(os.path.dirname(path), exist_ok=True)
    return replace_file(path, data, stat.S_IFLNK if mode == LINK else bits, durable)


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


def emit(text: str | bytes, stream: int = 1) -> None:
    """Text goes out as a line of UTF-8, whatever the locale."""
    output = (sys.stdout if stream == 1 else sys.stderr).buffer
    output.write(
        text if isinstance(text, bytes) else text.encode("utf-8", "backslashreplace") + (b"\n" if text else b"")
    )
    output.flush()


def output_of(command: Sequence[str], environment: dict[str, str], seconds: float) -> bytes:
    return result_of(command, environment, seconds)[1]


def result_of(
    command: Sequence[str], environment: dict[str, str], seconds: float, data: bytes = b""
) -> tuple[int, bytes]:
    """A program's exit code and output, given `data`. A timer ends it: subprocess's own timeout waits by polling."""
    import signal
    import subprocess
    import threading

    def kill() -> None:
        if sys.platform == "win32":
            process.kill()
        elif process.returncode is None:  # the whole group: the child of a wrapper script holds the pipe too
            os.killpg(process.pid, signal.SIGKILL)

    os.environ["NODEFAULTCURRENTDIRECTORYINEXEPATH"] = "1"  # or Windows would run a git.exe in the project
    quiet, pipe = subprocess.DEVNULL, subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=quiet, env=environment, start_new_session=True)
    with process:
        began, timer = time.monotonic(), threading.Timer(seconds, kill)
        timer.daemon = True
        timer.start()
        output = process.communicate(data)[0]
        timer.cancel()
    if process.returncode and time.monotonic() - began >= seconds:
        raise TimeoutError(f"{command[0]} took too long")
    return process.returncode, output


# ======================================================================================================================
# Repositories: where a checkout is, whether its HEAD has moved, and asking git the rest
# ======================================================================================================================

MAX_COMMITS = 200  # that one git command is searched through for a peer's
MAX_VISITED = 12  # of the commits that HEAD passed through unobserved, this many are searched for uncommitted lines
UNDER_WAY = {
    "MERGE_HEAD": "merge", "rebase-merge": "rebase", "rebase-apply": "rebase", "CHERRY_PICK_HEAD": "cherry-pick",
    "REVERT_HEAD": "revert",
}  # fmt: skip


class Checkout:
    """Only git's small text files are read here. Its index and its objects are for git to read."""

    def __init__(self, root: str, git_dir: str) -> None:
        self.root, self.git_dir = root, git_dir
        shared = read_text(git_dir + "/commondir").strip()
        self.common = real_path(absolute(shared, git_dir)) if shared else git_dir
        self.head_log, self.stash_log = git_dir + "/logs/HEAD", self.common + "/logs/refs/stash"

    def key(self, kind: str = "checkout") -> str:
        return f"{kind}:{key_of(self.root)}"

    def name_of(self, path: str) -> str:
        return path[len(self.root) + 1 :]

    def branch(self) -> str:
        head = read_text(self.git_dir + "/HEAD").strip()
        name = head.removeprefix("ref: refs/heads/") if head.startswith("ref: ") else head[:7]
        return "" if name == ".invalid" else name  # a repository in the reftable format keeps it elsewhere

    def under_way(self) -> str:
        """The git command that has stopped halfway here, as at a conflict."""
        return next((verb for name, verb in UNDER_WAY.items() if os.path.exists(f"{self.git_dir}/{name}")), "")

    def position(self) -> str:
        """Changes whenever HEAD moves, even if it comes back. It starts with the length of HEAD's log."""
        places = [self.git_dir + "/HEAD", f"{self.common}/refs/heads/{self.branch()}", self.common + "/reftable"]
        return f"{size_of(self.head_log)} {checksum(' '.join(stamp_of(status_of(p)) for p in places).encode())}"

    def visited_since(self, position: str) -> tuple[list[str], set[str]]:
        """The commit that HEAD named at that position, the first few that it has named since, and HEAD. And of those,
        the ones that it came to by `git reset`."""
        entries = log_entries(self.head_log, int(position.partition(" ")[0] or size_of(self.head_log)))
        start, passed = [entry[0] for entry in entries[:1]], [entry[1] for entry in entries[:-1]]
        resets = {name for name, entry in zip([*passed, "HEAD"], entries) if entry[2].startswith("reset: ")}
        return [*first(dict.fromkeys(start + passed), MAX_VISITED), "HEAD"], resets

    def index_stamp(self) -> str:
        return stamp_of(status_of(self.git_dir + "/index"))

    def stashes(self) -> list[str]:
        """The newest first."""
        return [entry[1] for entry in reversed(log_entries(self.stash_log))]

    def set_aside(self) -> list[str]:
        """The stash entries, led by the one that a rebase or a merge keeps for itself until it ends."""
        kept = ("rebase-merge/autostash", "rebase-apply/autostash", "MERGE_AUTOSTASH")
        return " ".join(read_text(f"{self.git_dir}/{name}", 100) for name in kept).split() + self.stashes()


def size_of(path: str) -> int:
    status = status_of(path)
    return status.st_size if status else 0


def log_entries(path: str, start: int = 0) -> list[tuple[str, str, str]]:
    """The old commit, the new commit and the message of each entry of a reflog, from that offset on."""
    size = size_of(path)
    if size in (0, start):
        return []
    with open(path, "rb") as file:
        file.seek(start if start < size else max(0, size - 4096))  # `git gc` has shortened it
        return re.findall(r"(?m)^([0-9a-f]{40,}) ([0-9a-f]{40,}) [^\t\n]*\t?(.*)", os.fsdecode(file.read(MAX_COPY)))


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


class Git:
    """Asks questions of a checkout. Its calls take no lock, fetch nothing and run no program that the repository
    configures. A question that fails has an empty answer. Once git has been too slow, or has turned out not to work
    here, so has every other, and `problem` says why."""

    def __init__(self, checkout: Checkout, budget: Budget) -> None:
        self.checkout, self.budget = checkout, budget
        self.overrides = ["core.fsmonitor=", "core.hooksPath=" + os.devnull, "protocol.allow=never"]
        self.problem = ""  # why it gives no answers
        self.filters = False  # a command that the user runs may use the repository's filters; a hook may not
        self.is_converted: dict[str, bool] = {}

    def run(self, *words: str, data: bytes = b"") -> tuple[int, bytes]:
        environment = {k: v for k, v in os.environ.items() if not k.startswith("GIT_") or k.startswith("GIT_CONFIG_")}
        environment.update(GIT_OPTIONAL_LOCKS="0", GIT_NO_LAZY_FETCH="1", GIT_ALLOW_PROTOCOL="none", LC_ALL="C")
        overrides = [word for text in self.overrides for word in ("-c", text) if words[0] != "config"]
        command = ["git", "-C", self.checkout.root, *overrides, *words]
        return result_of(command, environment, self.budget.seconds() - TIME_TO_ANSWER, data)

    @functools.cached_property
    def can_read_index(self) -> bool:
        """Tells a question that has no answer, as about a commit that is not there, from a git that answers none."""
        return self.run("ls-files", "--", ".git")[0] == 0

    def output(self, *words: str, data: bytes = b"") -> bytes:
        if self.problem:
            return b""
        try:
            code, output = self.run(*words, data=data)
            if code in (0, 1) or self.can_read_index:  # 1 means "no"
                return output
            self.problem = f"git fails in {quoted(self.checkout.root)}; git status there says why"
        except (OSError, ValueError) as error:
            self.problem = f"git {words[0]} gave no answer ({type(error).__name__})"
        return b""

    def text(self, *words: str) -> str:
        return os.fsdecode(self.output(*words)).strip()

    def head(self) -> str:
        """Or "" in a repository that has no commit yet."""
        return self.text("rev-parse", "-q", "--verify", "HEAD")

    def names(self, verb: str, *words: str, given: Iterable[str] = ()) -> list[str]:
        output = self.output(verb, "-z", *words, data=os.fsencode("".join(name + "\0" for name in given)))
        return os.fsdecode(output).split("\0")[:-1]

    @functools.cached_property
    def config(self) -> dict[str, str]:
        return dict(entry.partition("\n")[::2] for entry in self.names("config", "--list"))

    def status(self, *words: str) -> dict[str, str]:
        """Each name that is not as in HEAD, with the two letters of `git status --short`."""
        filters = {name.rpartition(".")[0] for name in self.config if name.startswith("filter.") and not self.filters}
        self.problem = "a git filter cannot be turned off" if "=" in "".join(filters) else self.problem
        self.overrides += [f"{name}.{part}" for name in filters for part in ("clean=", "process=", "required=false")]
        lines = self.names("status", "--porcelain", "--no-renames", "--ignore-submodules=all", *words)
        return {line[3:]: line[:2] for line in lines}

    @functools.cached_property
    def latest_blobs(self) -> dict[str, str]:
        """By name, the blob in the latest recent commit, on any branch, that changed that file."""
        options = ("--branches", "--date-order", "--raw", "--no-abbrev", "--no-renames", "--no-show-signature")
        fields = self.names("log", f"-n{MAX_COMMITS}", "--format=", *options)
        return {name: entry.split()[3] for entry, name in reversed(list(zip(fields[::2], fields[1::2])))}

    def has_committed(self, name: str, data: bytes) -> bool:
        import hashlib

        blob = b"blob %d\0%s" % (len(data), data)
        return self.latest_blobs.get(name) in (hashlib.sha1(blob).hexdigest(), hashlib.sha256(blob).hexdigest())

    def ignored(self, names: Sequence[str]) -> set[str]:
        given = ["./" + name for name in names]  # or a leading colon would be read as a pathspec's magic
        return {name[2:] for name in self.names("check-ignore", "--stdin", given=given)} if names else set()

    def blobs(self, ids: Iterable[str]) -> dict[str, bytes]:
        wanted = "".join(name + "\n" for name in set(ids))
        output, blobs, at = self.output("cat-file", "--batch", data=wanted.encode()) if wanted else b"", {}, 0
        while at < len(output):
            start = output.index(b"\n", at) + 1
            name, *_, size = output[at:start].decode().split()
            at = start + int(size) + 1 if size.isdecimal() else start
            blobs[name] = output[start : at - 1]
        return blobs

    def index_entries(self, names: Collection[str]) -> dict[str, list[str]]:
        """The mode, blob and stage of those of these files that are in the index."""
        listing = self.names("ls-files", "-s", "--", *literal(names)) if names else []
        return {name: fields.split() for fields, name in (line.split("\t", 1) for line in listing) if name in names}

    def staged(self, names: Collection[str]) -> dict[str, Content]:
        entries = self.index_entries(names)
        blobs = self.blobs(blob for _, blob, _ in entries.values())
        found = {name: (mode.encode(), blobs.get(blob, b"")) for name, (mode, blob, _) in entries.items()}
        return {**dict.fromkeys(names, (NO_FILE, b"")), **found}

    def converted(self, names: Collection[str]) -> set[str]:
        """Those that differ from their blob on disk. Each is asked about once, since git reads its index to answer."""
        if new := [name for name in names if name not in self.is_converted]:
            marks = self.names("check-attr", "--stdin", *CONVERSIONS, given=new)
            found = {name for name, value in zip(marks[::3], marks[2::3]) if value not in ("unspecified", "unset")}
            self.is_converted.update((name, name in found) for name in new)
        return {name for name in names if self.is_converted[name]}

    def contents(self, commit: str, names: Collection[str]) -> dict[str, Content | None]:
        """These files as a checkout of the commit has them. None stands for one that is too large, or that only a
        filter which may not run could tell."""
        if not names:
            return {}
        listing = (line.split("\t", 1) for line in self.names("ls-tree", "-r", "-l", commit, "--", *literal(names)))
        entries = {name: fields.split() for fields, name in listing if name in names and " blob " in fields}
        converted = self.converted(entries)
        blobs = self.blobs(fields[2] for name, fields in entries.items() if int(fields[3]) <= MAX_COPY)
        found: dict[str, Content | None] = dict.fromkeys(names, (NO_FILE, b""))
        for name, (mode, _, blob, _) in entries.items():
            data = None if name in converted else blobs.get(blob)
            if name in converted and blob in blobs and self.filters:
                data = self.output("cat-file", "--filters", "--path=" + name, blob)
            mode = PLAIN_FILE.decode() if WINDOWS else mode
            found[name] = None if data is None or len(data) > MAX_COPY else (mode.encode(), data)
        return found


CONVERSIONS = ("filter", "ident", "working-tree-encoding")  # attributes that make a file differ from its blob


def literal(names: Collection[str]) -> list[str]:
    """Pathspecs for these names. For more than fit on a command line, git is asked about all files."""
    return [":(literal)" + name for name in names] if len(names) <= SMALL_FOLDER else []


# ======================================================================================================================
# Processes: what the operating system says of them
# ======================================================================================================================

MAX_ANCESTORS = 20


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
            return parse_ps(pid, run_ps("-o", "ppid=,stat=,lstart=,comm=", "-p", str(pid)))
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


def run_ps(*words: str) -> str:
    return os.fsdecode(output_of(["/bin/ps", *words], {"LC_ALL": "C", "TZ": "UTC"}, TIME_TO_ANSWER))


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


@functools.cache
def this_place() -> str:
    """A pid means something only on its machine, in its namespace. The host's name is no guide: a Mac's changes with
    its network."""
    if WINDOWS or not os.path.exists("/proc/self/ns/pid"):
        return " "
    return f"{read_text('/etc/machine-id')[:8]} {os.readlink('/proc/self/ns/pid')}"


def lineage(pid: int) -> Iterator[Process]:
    """A process, its parent, and so on."""
    for _ in range(MAX_ANCESTORS):
        process = process_of(pid) if pid > 1 else None
        if not process:
            return
        yield process
        pid = process.parent


def process_table() -> dict[int, tuple[str, str]]:
    """The name and the command line of each process. Empty on Windows, where only a kill by pid is judged."""
    if MACOS:
        rows = (line.split(None, 1) for line in run_ps("-xww", "-o", "pid=,args=").splitlines())
        return {int(pid): (os.path.basename(line.split()[0]), line) for pid, line in rows}
    pids = [name for name in names_in("/proc") if name.isdecimal() and not WINDOWS]
    return {
        int(p): (read_text(f"/proc/{p}/comm").strip(), read_text(f"/proc/{p}/cmdline").replace("\0", " ")) for p in pids
    }


def listeners(port: str) -> list[int]:
    """The processes that listen on a TCP port."""
    if MACOS:
        command = ["/usr/sbin/lsof", "-nPt", "-iTCP:" + port, "-sTCP:LISTEN"]
        return [int(pid) for pid in output_of(command, {}, TIME_TO_ANSWER).split()]
    table = "" if WINDOWS else read_text("/proc/net/tcp") + read_text("/proc/net/tcp6")
    rows = (line.split() for line in table.splitlines())
    sockets = {f"socket:[{row[9]}]" for row in rows if row[1].endswith(f":{int(port):04X}") and row[3] == "0A"}
    return [pid for pid in (process_table() if sockets else ()) if not sockets.isdisjoint(open_files(pid))]


def open_files(pid: int) -> Iterator[str]:
    try:
        yield from (os.readlink(entry.path) for entry in os.scandir(f"/proc/{pid}/fd"))
    except OSError:  # it is another user's, or it has ended
        return


def sessions_named_by(pid: int) -> set[str]:
    """A server that was started with `&` outlives its parent, but its environment still names the session."""
    variables = dict(
        entry.partition("=")[::2] for entry in read_text(f"/proc/{pid}/environ").split("\0") if not WINDOWS
    )
    return {variables[host.session] for host in HOSTS.values() if host.session and host.session in variables}


# ======================================================================================================================
# Plans: what a call is predicted to do, as effects on resources
# ======================================================================================================================

NEVER, ONCE, OFTEN = 0, 1, 2  # whether a call may write a file after its host has reported its end
FORMATTER = "formatter"  # marks an intent of a call in which only formatters edit files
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


class Effect:
    """One thing that a call does to one resource, and the rule that judges it."""

    covers: Callable[[str], bool] | None = None  # for a sweep: which paths, relative to its folder, it reaches
    later = NEVER
    verb = ""  # the git subcommand that does it
    stash_verb = ""  # such as "pop" or "drop"
    source = ""  # the key of the file that is moved here, or of the stash entry that its lines come from
    program_number = -1  # which of the call's programs does it, if it is no file, or has its output sent there
    others: Sequence[str] = ()  # what else its rule needs: the stash list, the caller's checkout, a process's owners
    manager = ""  # of a service, if that manager can start or stop all of its services at once

    def __init__(self, how: str, path: str, key: str, rule: str = HELD, claims: bool = False) -> None:
        self.how, self.path, self.key, self.rule, self.claims = how, path, key, rule, claims


class Plan:
    def __init__(self, settings: Settings, budget: Budget) -> None:
        self.settings, self.budget = settings, budget
        self.effects: dict[tuple[str, str], Effect] = {}  # by key and rule
        self.sweeps: list[Effect] = []
        self.reads: dict[str, str] = {}  # paths by key
        self.git: list[GitCommand] = []
        self.kills: list[tuple[str, str]] = []  # how each target is picked (pid, port, name or line), and by what
        self.shreds: list[str] = []
        self.partly_staged: set[str] = set()  # paths that it commits as they are staged, and not as they are on disk
        self.makes: list[tuple[str, str]] = []  # COMMIT or STASH, and the checkout, for each command that may make one
        self.own_command: list[str] = []  # its folder and arguments, if it runs one of the guard's own commands
        self.script_folder: str | None = None  # where it first runs something whose writes its text does not tell
        self.publishes = False  # it commits or pushes
        self.obeys = False  # it takes a way on that a git denial offers
        self.adds_refs = False  # it may make a branch or a tag that git cannot be asked about yet
        self.background = False
        self.only_formats = False  # it is a shell command in which nothing but formatters may edit files
        self.later = NEVER  # for the part of the command that is being read
        self.programs = 0
        self.problems: list[str] = []  # why parts of it went unchecked

    def runs_script(self, folder: str) -> None:
        self.script_folder = self.script_folder or folder

    def add(self, effect: Effect) -> Effect:
        """Of two effects on one file the more destructive stands, and of two on one service the later."""
        earlier = self.effects.get((effect.key, effect.rule))
        effect.later = OFTEN if earlier and (self.later or earlier.later) else self.later
        if earlier and earlier.how in FILE_HOWS and effect.how in FILE_HOWS:
            effect.how = max(earlier.how, effect.how, key=FILE_HOWS.index)
            effect.claims, effect.source = effect.claims or earlier.claims, earlier.source
        elif earlier and earlier.how == STOP and effect.how == START:
            effect.how = RESTART
        self.effects[effect.key, effect.rule] = effect
        return effect

    def add_file(self, how: str, path: str, follow: bool = True, covers: Callable[[str], bool] | None = None) -> Effect:
        """A folder counts only with `covers`, as a sweep. Without `follow`, a final symlink is itself the file."""
        self.budget.spend(20)
        if len(self.effects) + len(self.sweeps) > MAX_FILES:
            raise Unchecked(f"more than {MAX_FILES} files")
        # A device is known before it is resolved: /dev/stdout would lead to the guard's own output.
        real = real_path(path, follow) if path and not is_device(path) else ""
        effect = Effect(how, real, key_of(real))
        if not real or not is_guarded(real, self.settings):
            return effect
        if os.path.isdir(real) and not os.path.islink(real):
            effect.covers = covers
            self.sweeps += [effect] if covers else []
        elif how != READ:
            self.add(effect).claims = True
        elif len(self.reads) < MAX_FILES:
            self.reads[effect.key] = real
        return effect


class GitCommand:
    """It is only listed while a call is read. Git is asked about it afterwards."""

    patches = ""  # the text that it applies
    follows_writes = False  # something earlier in the call may have changed a file

    def __init__(self, cwd: str, words: Sequence[str], settings: Sequence[str] = ()) -> None:
        self.cwd, self.words, self.settings = cwd, words, settings


def everything(_path: str) -> bool:
    return True


def path_named(call: Call, budget: Budget) -> str:
    """Gemini CLI drops a leading `@`, and its `replace` finds a file that is not there by the end of its path."""
    name = from_home(text_in(call.input, "file_path", "notebook_path", "path"))
    if call.host != "gemini" or os.path.lexists(absolute(name, call.cwd)):
        return absolute(name, call.cwd)
    name = name.removeprefix("@")
    searches = call.tool == "replace" and name and not os.path.lexists(absolute(name, call.cwd))
    found = [path for path in (files_beneath(call.cwd, budget) if searches else ()) if f"/{path}".endswith("/" + name)]
    return absolute(found[0] if len(found) == 1 else name, call.cwd)


# ======================================================================================================================
# Differences: how one text differs from another, and how two such differences combine
# ======================================================================================================================

MAX_TEXT_FILE = 2 * MB  # a larger file, like one that is not text, counts as one line
MAX_SEARCH = 40  # lines that are searched for a reformatted twin, or for a better place for a repeated line
NEARBY = 600  # bytes, or some ten lines
CHANGED, REFORMATTED, ADJUSTED = "changed", "reformatted", "adjusted"
ONE_QUOTE = bytes.maketrans(b"'", b'"')


class Splice:
    """`text` takes the place of the whole lines in `old[start:end]`."""

    def __init__(self, start: int, end: int, text: bytes, kind: str = CHANGED) -> None:
        self.start, self.end, self.text, self.kind = start, end, text, kind

    def replaces_part_of(self, other: Splice) -> bool:
        """An insertion replaces nothing."""
        return self.start < self.end and other.start < self.end and self.start < other.end


def is_text(data: bytes) -> bool:
    return len(data) <= MAX_TEXT_FILE and b"\0" not in data


def lines_of(data: bytes) -> list[bytes]:
    return data.splitlines(True) if is_text(data) else [data]


def offsets_of(lines: Iterable[bytes], start: int = 0) -> list[int]:
    """Where each line starts, and where the last one ends."""
    return list(itertools.accumulate(map(len, lines), initial=start))


def essence(text: bytes) -> bytes:
    """What no formatter changes."""
    return short_rules(text.translate(ONE_QUOTE, b" \t\r\n\f,;()"))


def short_rules(text: bytes) -> bytes:
    """The dashes under a Markdown table's headings are as long as its columns are wide. `text` has no spaces."""
    return re.sub(rb"(?<=[|:])-+(?=[|:])", b"-", text) if b"|-" in text or b"|:-" in text else text


def indent_of(line: bytes) -> int:
    return len(line) - len(line.lstrip())


def shape_of(text: bytes, commas_count: bool) -> tuple[int, bool]:
    """The part of a line's format that must agree with the lines around it. JSON can have its commas set anew."""
    return indent_of(text), commas_count and text.rstrip().endswith(b",")


def weight(text: bytes) -> int:
    """How much a text says. Blank lines and lone brackets are everywhere, so to find one proves nothing."""
    return len(essence(text).translate(None, b"[]{}"))


def shared_length(old: Sequence[Any], new: Sequence[Any], at_end: bool = False) -> int:
    """Of their common start, or end. Halving leaves the comparing to C."""
    low, high = 0, min(len(old), len(new))
    while low < high:
        middle = (low + high + 1) // 2
        part = slice(-middle, -low or None) if at_end else slice(low, middle)
        low, high = (middle, high) if old[part] == new[part] else (low, middle - 1)
    return low


def anchors(old: Sequence[bytes], new: Sequence[bytes]) -> list[tuple[int, int]]:
    """The longest run of equal lines that keep their order, taken from the lines that occur once on each side if there
    are any (a patience diff). Unlike difflib's search, it is never quadratic."""
    import bisect

    places: dict[bytes, tuple[list[int], list[int]]] = {line: ([], []) for line in set(old).intersection(new)}
    for side, lines in enumerate((old, new)):
        for number, line in enumerate(lines):
            if line in places:
                places[line][side].append(number)
    pairs = [(a[0], b[0]) for a, b in places.values() if len(a) == len(b) == 1]
    ends: list[int] = []
    chains: list[Any] = [None]
    for pair in sorted(pairs or (pair for a, b in places.values() for pair in zip(a, b))):
        length = bisect.bisect(ends, pair[1])
        ends[length : length + 1], chains[length + 1 : length + 2] = [pair[1]], [(pair, chains[length])]
    found, link = [], chains[-1]
    while link:
        pair, link = link
        found.append(pair)
    return found[::-1]


def unequal_spans(old: Sequence[bytes], new: Sequence[bytes], depth: int = 4) -> Iterator[tuple[int, int, int, int]]:
    """Each `old[a:b]` that `new[c:d]` has replaced, in order."""
    start = shared_length(old, new)
    end = shared_length(old[start:], new[start:], at_end=True)
    old, new = old[start : len(old) - end], new[start : len(new) - end]
    found = anchors(old, new) if depth and not set(old).isdisjoint(new) else []
    if not found:
        yield from [(start, start + len(old), start, start + len(new))] if old or new else []
        return
    for (i, j), (next_i, next_j) in zip([(-1, -1), *found], [*found, (len(old), len(new))]):
        if next_i + next_j > i + j + 2:
            for a, b, c, d in unequal_spans(old[i + 1 : next_i], new[j + 1 : next_j], depth - 1):
                yield start + i + 1 + a, start + i + 1 + b, start + j + 1 + c, start + j + 1 + d


def differences(old: bytes, new: bytes) -> list[Splice]:
    """The common start and end are found as bytes, so that one edit to a large file splits only a few lines."""
    if not (is_text(old) and is_text(new)):
        return [Splice(0, len(old), new)] if old != new else []
    start = old.rfind(b"\n", 0, shared_length(old, new)) + 1
    tail = old[len(old) - shared_length(old[start:], new[start:], at_end=True) :].partition(b"\n")[2]
    before, after = (lines_of(text[start : len(text) - len(tail)]) for text in (old, new))
    at = offsets_of(before, start)
    splices = [Splice(at[a], at[b], b"".join(after[c:d])) for a, b, c, d in unequal_spans(before, after)]
    # Each goes as far down as it can, as in git, so that a block keeps its own last lines and not its neighbour's.
    limits = [splice.start for splice in splices[1:]] + [len(old)]
    return [[splice, *shifted(old, splice, splice.start, high)][-1] for splice, high in zip(splices, limits)]


def reformatted_twins(old: Sequence[bytes], new: Sequence[bytes]) -> tuple[int, int] | None:
    """How many first lines of each say the same, but for indent, spaces, quotes, trailing commas and wrapping."""
    sides, counts, said = (old, new), [1, 1], [essence(old[0]), essence(new[0])]
    while said[0] != said[1]:
        short = int(len(said[1]) < len(said[0]))
        if not (said[short] and said[1 - short].startswith(said[short])) or counts[short] == len(sides[short]):
            return None
        said[short] += essence(sides[short][counts[short]])
        counts[short] += 1
    for side, lines in enumerate(sides):  # the bracket that closes a wrapped call stands on a line of its own
        while b")" in b"".join(rest := lines[counts[side] : counts[side] + 1]) and not essence(rest[0]):
            counts[side] += 1
    # Only wrapping adds or drops parentheses, and only a trailing comma means nothing.
    noise = b" \t\r\n\f;" + (b"()" if counts[0] != counts[1] else b"")
    exact = (short_rules(b"".join(b"".join(lines[:count]).split())) for lines, count in zip(sides, counts))
    texts = {re.sub(rb",(?=[)\]}]|$)", b"", text).translate(ONE_QUOTE, noise) for text in exact}
    return (counts[0], counts[1]) if len(texts) == 1 else None


def resembles(old: bytes, new: bytes) -> bool:
    import difflib

    before, after = (" ".join(line[:800].decode(errors="replace").lower().split())[:200] for line in (old, new))
    matcher = difflib.SequenceMatcher(None, before, after, autojunk=False)
    return matcher.quick_ratio() >= 0.6 and matcher.ratio() >= 0.6


def classified(old: bytes, splice: Splice, is_adjusted: Callable[[bytes, bytes], bool] | None = None) -> list[Splice]:
    """The splice in parts: what was only reformatted, what was adjusted, and what really changed."""
    if not (is_text(old) and is_text(splice.text)):
        return [splice]
    before, after = lines_of(old[splice.start : splice.end]), lines_of(splice.text)
    said, at = [essence(line)[:1] for line in after], offsets_of(before, splice.start)
    parts, done, i, j = [], 0, 0, 0
    tries = 50 * MAX_SEARCH  # a file that was rewritten whole has no twins to find
    while i < len(before) and tries > 0:
        near = range(j, min(j + MAX_SEARCH, len(after))) if before[i].strip() else range(0)
        likely = [k for k in near if said[k] == essence(before[i])[:1]]
        twins = ((k, reformatted_twins(before[i : i + MAX_SEARCH], after[k : k + MAX_SEARCH])) for k in likely)
        found = next(((k, counts, REFORMATTED) for k, counts in twins if counts), None)
        if is_adjusted and not found:
            found = next(((k, (1, 1), ADJUSTED) for k in near[:4] if is_adjusted(before[i], after[k])), None)
        if not found:
            i, tries = i + 1, tries - 1
            continue
        k, (taken, given), kind = found
        parts += [Splice(at[done], at[i], b"".join(after[j:k]))]
        parts += [Splice(at[i], at[i + taken], b"".join(after[k : k + given]), kind)]
        done = i = i + taken
        j = k + given
    parts.append(Splice(at[done], splice.end, b"".join(after[j:])))
    return [part for part in parts if old[part.start : part.end] != part.text]


def shifted(old: bytes, splice: Splice, low: int, high: int) -> Iterator[Splice]:
    """Where lines repeat, an insertion or a removal gives the same text at several places between these bounds."""
    inserts = splice.start == splice.end
    for upwards in (False, True) if (inserts or not splice.text) and is_text(splice.text) else ():
        start, end, text = splice.start, splice.end, splice.text or old[splice.start : splice.end]
        for _ in range(MAX_SEARCH):
            line = text[text.rfind(b"\n", 0, -1) + 1 :] if upwards else text[: text.find(b"\n") + 1]
            beside = old[old.rfind(b"\n", 0, start - 1) + 1 : start] if upwards else old[end : end + len(line)]
            step = -len(line) if upwards else len(line)
            start, end = start + step, end + step
            if line != beside or not text.endswith(b"\n") or start < low or end > high:
                break
            text = line + text[:step] if upwards else text[step:] + line
            yield Splice(start, end, text if inserts else b"")


def spliced(old: bytes, splices: Iterable[Splice]) -> bytes:
    parts, at = [], 0
    for splice in sorted(splices, key=lambda splice: (splice.start, splice.end)):
        parts += [old[at : splice.start], splice.text]
        at = max(at, splice.end)
    return joined_lines([*parts, old[at:]])


def joined_lines(parts: Iterable[bytes]) -> bytes:
    """A last line with no end gets one when something comes to follow it."""
    *most, last = [part for part in parts if part] or [b""]
    end = b"\r\n" if most and b"\r\n" in most[0] else b"\n"
    return b"".join([*(part if part.endswith((b"\n", b"\r")) else part + end for part in most), last])


def is_json(text: bytes) -> bool:
    try:
        return text.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"{", b"[")) and json.loads(text) is not None
    except (ValueError, RecursionError):
        return False


def with_commas(text: bytes, *sources: bytes) -> bytes:
    """In JSON a line's comma depends on the line after it, so lines that were put together may need theirs set anew.
    That is done only if each version that they come from is strict JSON."""
    if not all(map(is_json, filter(None, sources))) or not any(sources) or is_json(text):
        return text
    bare = re.sub(rb",(?=[ \t]*\r?\n)", b"", text)
    mended = re.sub(rb"""(?<=["\]}\w])(?=[ \t]*\r?\n\s*[-"\[{\w])""", b",", bare)
    return mended if is_json(mended) else text


def is_made(base: bytes, splice: Splice, near: Sequence[Splice]) -> bool:
    """Whether the changes near a splice have already taken out the lines that it removes, or put its lines in: whole
    and nearby, or one by one at this very place."""
    low = base.rfind(b"\n", 0, max(0, min(other.start for other in (splice, *near)) - NEARBY)) + 1
    before = base[low : max(other.end for other in (splice, *near)) + NEARBY]
    after = spliced(before, [Splice(other.start - low, other.end - low, other.text) for other in near])
    lines = b"\n" + (splice.text or base[splice.start : splice.end])
    gain = (b"\n" + after).count(lines) - (b"\n" + before).count(lines)
    if not splice.text:
        return gain < 0 and not any(other.text for other in near if splice.replaces_part_of(other))
    there = b"".join(other.text for other in near if other.start <= splice.end and splice.start <= other.end)
    wanted, found = (collections.Counter(map(essence, lines_of(text))) for text in (splice.text, there))
    return weight(lines) > 0 and (gain > 0 or not any(map(weight, wanted - found)))


def merged(base: bytes, wanted: bytes, present: bytes) -> bytes | None:
    """`present` with the changes from `base` to `wanted`, or None if both changed one line. `git merge-file` would
    call changes that merely touch a conflict, and two entries at the top of a changelog are the commonest case."""
    if present == base or wanted in (base, present):
        return wanted if present == base else present
    if not (base and all(map(is_text, (base, wanted, present)))):
        return None
    import bisect

    later = [part for splice in differences(base, present) for part in classified(base, splice)]
    starts, ends = [other.start for other in later], [other.end for other in later]
    chosen: list[Splice] = []
    dropped: set[Splice] = set()
    for splice in differences(base, wanted):
        near = later[bisect.bisect_left(ends, splice.start - NEARBY) : bisect.bisect(starts, splice.end + NEARBY)]
        rivals = [other for other in near if other.replaces_part_of(splice)]
        if (rivals or splice.start == splice.end) and is_made(base, splice, near):
            continue
        if any(other.kind == CHANGED for other in rivals):
            return None
        # Mere formatting gives way, and so does a part of these very lines that has been typed in again.
        within = (other for other in near if splice.start <= other.start == other.end <= splice.end)
        lines = set(lines_of(splice.text))
        retyped = (other for other in within if weight(other.text) and lines.issuperset(lines_of(other.text)))
        dropped.update(rivals, retyped)
        chosen.append(splice)
    return with_commas(spliced(base, chosen + [other for other in later if other not in dropped]), base, present)


# ======================================================================================================================
# Weaves: whose each line is. No input or output.
#
# A weave is every line that a file has had lately, in order, each marked with the change that brought it, the change
# that took it away, and whether it is in the file and in HEAD. Everything else follows from flipping those marks: an
# actor's commit is HEAD with its lines flipped, and its undo is the file with its lines flipped.
# ======================================================================================================================

NOBODY = 0  # in place of an actor: the person, or any other writer that is not known
LATER = -2  # in place of an actor, for its changes that a commit puts off

# What sets a change apart from one that a call named and made.
SCRIPTED, PROBABLE, COSMETIC, MOVED = "scripted", "probable", "cosmetic", "moved"
UNOWNED = "unowned"  # it is nobody's, but there is no reason to take it for the person's
FOUND = 1  # the tick of what a file held when it was first looked at

MAX_FLIPS = 8  # that are remembered of a piece
MAX_REWIND = 16  # steps that a stale copy is looked for behind, beside the version that its writer read
MAX_HISTORY = 300  # pieces of a weave that are neither in the file nor in HEAD
MAX_HISTORY_SIZE = MB  # of those pieces; ones that are still someone's to commit get MAX_COPY


class Change:
    """Some lines that one step put in the place of others."""

    __slots__ = ("actor", "kind", "tick")

    def __init__(self, actor: int, tick: int, kind: str = "") -> None:
        self.actor, self.tick, self.kind = actor, tick, kind


STRAY = Change(NOBODY, FOUND)  # stands for a difference from HEAD that no change accounts for


# All that a piece is, but for its text.
marks_of = attrgetter("born", "here", "head", "died", "past", "flips", "was", "hit", "hit_is_committed")


class Piece:
    """Neighbouring lines with one history. `born` is the change that brought them and `died` the one that last took
    them away. They are `here` if they are in the file, and in `head` if they are in HEAD:

        here  head  died
        yes   yes         committed; with `died`, its removal was undone
        yes   no          added, and not committed
        no    yes   yes   removed, and not committed
        no    no    yes   added and then replaced; if a peer did that, it has built on them
        no    any   no    undone

    With `past`, they are history: their removal was committed, so they are nobody's work even if they come back. On a
    branch that lacks that commit they are `past`, `here` and in `head` at once.
    """

    __slots__ = ("born", "died", "flips", "head", "here", "hit", "hit_is_committed", "past", "text", "was")

    def __init__(self, text: bytes, born: Change, here: bool, head: bool) -> None:
        self.text, self.born, self.here, self.head = text, born, here, head
        self.died: Change | None = None
        self.past = False
        self.flips: tuple[int, ...] = ()  # the ticks of the last steps that brought them or took them away
        # These three are not stored. They say what the present step did.
        self.was = here  # they were in the file before it
        self.hit: Change | None = None  # the change that it undid: `born` if they went, `died` if they came back
        self.hit_is_committed = False  # so git can give that change back

    def with_text(self, text: bytes) -> Piece:
        piece = Piece(text, self.born, self.here, self.head)
        piece.died, piece.past, piece.flips, piece.was, piece.hit, piece.hit_is_committed = marks_of(self)[3:]
        return piece

    def pending_add(self) -> Change | None:
        """The uncommitted change that adds it. Lines that a peer has built on are still their writer's to commit."""
        remover = self.died.actor if self.died else self.born.actor
        built_on = remover != self.born.actor and (remover != NOBODY or self.born.kind == MOVED)
        return self.born if not (self.head or self.past) and (self.here or built_on) else None

    def pending_removal(self) -> Change | None:
        """The uncommitted change that removes it."""
        died = None if self.here or self.past else self.died
        is_own = died and died.actor == self.born.actor and not self.head and self.born.kind != MOVED
        return None if is_own else died

    def is_only_back(self) -> bool:
        """It is here since a change was undone, and nobody loses it if that change is made again."""
        return self.died is not None and (self.head or self.past or self.died.actor == self.born.actor)

    def is_real_harm(self) -> bool:
        """What the step undid here is more than formatting, and more than a removal that it has made as well."""
        is_removed_anew = self.here == self.was and self.hit is not self.born
        return self.hit is not None and self.hit.kind != COSMETIC and not is_removed_anew

    def has_flipped_since(self, change: Change) -> bool:
        return any(flip > change.tick for flip in self.flips)

    def was_here_at(self, tick: int) -> bool:
        return self.here != (sum(flip > tick for flip in self.flips) % 2 == 1)

    def record_flip(self, tick: int) -> None:
        """Two in one step cancel out."""
        self.flips = self.flips[:-1] if tick in self.flips else (*self.flips[1 - MAX_FLIPS :], tick)

    def flip(self, harms: bool = True) -> None:
        if harms and self.here == self.was and not self.hit:
            self.hit = self.born if self.here else self.died
            self.hit_is_committed = self.past or (self.here and self.head)
        self.here = not self.here


class Step:
    """Who turned one version of a file into the next, and how."""

    def __init__(self, actor: int, tick: int, how: str) -> None:
        self.actor, self.tick = actor, tick
        self.how = how  # SCRIPT if no call named the file, so also for the person
        self.seen = 0  # the tick of the version that it last read
        self.began = 0  # and that of its session's start, which is that session's id
        self.is_unattended = False  # it ran in the background, so the change may as well be the person's
        self.foretold: range | None = None  # the bytes that an Edit was to replace, if more than that has changed
        self.removes = False  # it leaves no file
        self.quotes = False  # it is an edit that quotes the lines that it changes
        self.deliberate = False  # it worked on the present version, so it brings nobody's lines back by chance
        self.formats = False  # a formatter made it
        self.kind = ""  # of all its changes, where it is not sure who made them
        self.is_from_read = False  # it is a stale copy, but of the very version that its writer read

    def has_foretold(self, splice: Splice) -> bool:
        """What changed elsewhere in the file may be a hook's doing, or the person's while the Edit awaited approval."""
        slack = len(splice.text) + splice.end - splice.start  # by which a diff may have slid it
        place = self.foretold
        return place is None or (splice.start - slack <= place.stop and place.start <= splice.end + slack)

    def kind_of(self, splice: Splice) -> str:
        """How sure it is that the step's actor made this difference."""
        if self.kind or not self.has_foretold(splice):
            return self.kind or PROBABLE
        return SCRIPTED if self.how == SCRIPT or self.is_unattended else ""

    def is_mere_spacing(self, pieces: Iterable[Piece]) -> bool:
        """Blank lines that a program adds or removes are formatting. An Edit or a Write meant them."""
        return not (self.quotes or self.how == REPLACE or any(piece.text.strip() for piece in pieces))

    def is_typed(self) -> bool:
        """It edited the present version in place, so lines that equal earlier ones were typed anew."""
        return self.how == EDIT and self.deliberate

    def has_seen(self, change: Change) -> bool:
        """Git works from its own copy, so what its caller has read does not count."""
        return self.how != REVERT and (self.quotes or change.actor == self.actor or change.tick <= self.seen)

    def may_predate(self, piece: Piece) -> bool:
        """Whether the step may have been made from a copy that is older than the piece."""
        change = piece.born
        if self.has_seen(change) or change.tick == FOUND or change.kind in (COSMETIC, MOVED):
            return False
        if piece.head:  # only a stale copy loses what is committed: git's own checkouts and merges do not
            return self.how == REPLACE and change.tick > self.began
        return self.how in (REPLACE, REVERT, SCRIPT)

    def may_bring_back(self, piece: Piece, text: bytes = b"") -> bool:
        """Whether lines of `text` that equal the absent piece are that piece, and not look-alikes."""
        ours = self.actor in (piece.born.actor, (piece.died or piece.born).actor) and not piece.past
        puts_back = piece.head and (not piece.died or text in piece.text)
        return not (piece.here or piece.was) and (ours or puts_back or not self.deliberate)


# --- Fitting a new text among the pieces ------------------------------------------------------------------------------


def text_of(pieces: Iterable[Piece], side: str = "here") -> bytes:
    return b"".join([piece.text for piece in pieces if getattr(piece, side)])


def said_in(pieces: Iterable[Piece]) -> bytes:
    return essence(b"".join(piece.text for piece in pieces))


def coalesce(pieces: list[Piece]) -> None:
    """Joins neighbours that have one history."""
    if all(a.born is not b.born or a.here != b.here for a, b in zip(pieces, pieces[1:])):
        return
    result: list[Piece] = []
    for _, group in itertools.groupby(pieces, marks_of):
        run = list(group)
        is_whole = len(run) > 1 and all(piece.text.endswith(b"\n") and is_text(piece.text) for piece in run)
        result += [run[0].with_text(b"".join(piece.text for piece in run))] if is_whole else run
    pieces[:] = result


def cut(pieces: list[Piece], side: str, splices: Sequence[Splice]) -> dict[int, int]:
    """Splits the pieces at the ends of the splices. Returns, for each such offset, the index just after it."""
    wanted = sorted({offset for splice in splices for offset in (splice.start, splice.end)}, reverse=True)
    result: list[Piece] = []
    places, at = {0: 0}, 0
    for piece in pieces:
        if getattr(piece, side):
            start, end = at, at + len(piece.text)
            while wanted and wanted[-1] < end:
                if (offset := wanted.pop()) > at:
                    result.append(piece.with_text(piece.text[at - start : offset - start]))
                    places[offset], at = len(result), offset
            piece = piece.with_text(piece.text[at - start :]) if at > start else piece
            places[end], at = len(result) + 1, end
        result.append(piece)
    pieces[:] = result
    return places


def placed_differences(pieces: list[Piece], side: str, new: bytes, is_likely: Callable[[Piece], bool]) -> list[Splice]:
    """The differences, each slid to where it splits nobody's block and flips the likeliest pieces."""
    old = text_of(pieces, side)
    splices = differences(old, new)
    starts: list[int] = []

    def doubt(splice: Splice) -> tuple[int, int]:
        from bisect import bisect, bisect_left

        splits = flips = 0
        for number in range(bisect_left(starts, splice.start, 1) - 1, bisect(starts, splice.end, 0, len(pieces))):
            piece, start, end = pieces[number], starts[number], starts[number + 1]
            splits += bool(piece.pending_add()) * ((start < splice.start < end) + (start < splice.end < end))
            taken = min(end, splice.end) - max(start, splice.start)
            returns = start == end and splice.text and (piece.text in splice.text or splice.text in piece.text)
            if is_likely(piece):
                flips -= taken or bool(returns)
            elif piece.here != piece.head or side == "head":
                flips += taken
        return splits, flips

    for number, splice in enumerate(splices):
        low = splices[number - 1].end if number else 0
        high = splices[number + 1].start if number + 1 < len(splices) else len(old)
        if others := list(shifted(old, splice, low, high)):
            starts = starts or offsets_of(piece.text if getattr(piece, side) else b"" for piece in pieces)
            splices[number] = min([splice, *others], key=doubt)
    return splices


def regions(pieces: list[Piece], side: str, splices: Sequence[Splice]) -> Iterator[tuple[Splice, slice]]:
    """For each splice, the pieces that it replaces and the absent ones beside them. The last comes first, so that the
    caller can put others in their place."""
    places = cut(pieces, side, splices)
    for splice in reversed(splices):
        start, stop = places[splice.start], places[splice.end]
        while stop < len(pieces) and not getattr(pieces[stop], side):
            stop += 1
        yield splice, slice(start, stop)


def find_returning(region: Sequence[Piece], text: bytes, candidates: list[Piece], side: str) -> list[tuple[Piece, int]]:
    """The region line by line, each with the number of the line of `text` that it comes back as, or -1."""
    lines = lines_of(text)
    flat = [(piece, line) for piece in region for line in lines_of(piece.text)]
    pairs = whole_returns(flat, text, candidates)
    # Single lines are equal by chance, unless they explain all that is left or are most of a committed piece.
    known, may_return = sorted(pairs.items()), set(candidates)
    for (i, j), (next_i, next_j) in zip(known, known[1:]):
        free, wanted = [at for at in range(i + 1, next_i) if flat[at][0] in may_return], lines[j + 1 : next_j]
        equal = [(free[a], j + 1 + b) for a, b in equal_lines([flat[at][1] for at in free], wanted)]
        for piece, found in grouped(equal, lambda pair: flat[pair[0]][0]).items():
            is_most = 2 * sum(weight(flat[at][1]) for at, _ in found) > weight(piece.text)
            if len(equal) == len(wanted) or (is_most and (side == "head" or piece.head)):
                pairs.update(found)
    return [(piece.with_text(line), pairs.get(at, -1)) for at, (piece, line) in enumerate(flat)]


def whole_returns(flat: Sequence[tuple[Piece, bytes]], text: bytes, candidates: list[Piece]) -> dict[int, int]:
    """Pairs a region's lines with those of `text` for the pieces that come back whole and in order. Those that say most
    choose first. A pair at either end stands for the bounds."""
    starts = offsets_of(lines_of(text))
    numbers = {offset: number for number, offset in enumerate(starts)}
    first_line = {piece: at for at, (piece, _) in reversed(list(enumerate(flat)))}
    pairs = {-1: -1, len(flat): len(starts) - 1}
    ranked = sorted(
        candidates, key=lambda piece: (-weight(piece.text), not (piece.here or piece.head), -piece.born.tick)
    )
    for piece in ranked[:MAX_HISTORY]:
        at = first_line[piece]
        above, below = pairs[max(n for n in pairs if n < at)], pairs[min(n for n in pairs if n > at)]
        found = (b"\n" + text).find(b"\n" + piece.text, starts[above + 1], starts[below] + 1)
        if weight(piece.text) and found in numbers and found + len(piece.text) in numbers:
            pairs.update(enumerate(range(numbers[found], numbers[found + len(piece.text)]), at))
    return pairs


def equal_lines(old: Sequence[bytes], new: Sequence[bytes]) -> list[tuple[int, int]]:
    pairs: list[tuple[int, int]] = []
    i = j = 0
    for a, b, c, d in [*unequal_spans(old, new), (len(old), 0, len(new), 0)]:
        pairs += zip(range(i, a), range(j, c))
        i, j = b, d
    return pairs


def interleave(
    pieces: list[Piece], where: slice, side: str, new: Piece, may_return: Callable[[Piece], bool]
) -> tuple[list[Piece], list[Piece], list[Piece]]:
    """Fits the text of `new` into a region, on the side of the file or of HEAD. Returns the pieces that leave that
    side, that come back to it, and that are new. In the region [a: absent, b: present], the text "a c" gives
    [a, b, c]: b goes, a comes back, and c is new."""
    region, lines = pieces[where], lines_of(new.text)
    wanted = set(lines)
    candidates = [piece for piece in region if may_return(piece) and not wanted.isdisjoint(lines_of(piece.text))]
    numbered = find_returning(region, new.text, candidates, side) if candidates else [(piece, -1) for piece in region]
    follows = pieces[where.stop].born if where.stop < len(pieces) else None
    going = [piece for piece, _ in numbered if getattr(piece, side)]
    result: list[Piece] = []
    made, done, spot = [], 0, 0
    for piece, number in [*numbered, (new, len(lines))]:
        if number > done:
            made.append(new.with_text(b"".join(lines[done:number])))
            result.insert(spot, made[-1])
        result.append(piece)
        done = max(done, number + 1)
        # New lines go right after those that they replace. An insertion passes what is absent, unless it would land
        # between what a change removed and what it added.
        if number >= 0 or getattr(piece, side) or not (going or (piece.died or piece) is follows):
            spot = len(result)
    pieces[where] = result[:-1]
    return going, [piece for piece, number in numbered if number >= 0], made


# --- Following a step in the file -------------------------------------------------------------------------------------


def undo_changes(pieces: Sequence[Piece], is_chosen: Callable[[Change], bool]) -> None:
    """As if those uncommitted changes had never been made. A removed file comes back with all that it held."""
    is_removed = not any(piece.here for piece in pieces)
    removals = {change.tick for change in uncommitted_in(pieces) if is_removed and is_chosen(change)}
    for piece in pieces:
        added, removed = piece.pending_add(), piece.pending_removal()
        if removals.intersection(piece.flips[-1:]) and not piece.died:
            piece.flip(harms=False)
        elif added and removed and is_chosen(added) and is_chosen(removed):
            piece.past = True  # until both are made again
        elif added and is_chosen(added):
            if piece.here:
                piece.flip()
            piece.died = None
        elif piece.died and not (piece.here or piece.past) and is_chosen(piece.died):
            if piece.head or not is_chosen(piece.born):  # its own earlier line too, if that stays
                piece.flip()


def forgotten_in(pieces: list[Piece], splices: Sequence[Splice]) -> Callable[[Piece], bool]:
    """A test for the pieces that the new text lacks: the splices take them away, and do not have them elsewhere."""
    places = cut(pieces, "here", splices)
    changed = [splice for splice in splices if splice.kind == CHANGED]
    written = {essence(line) for splice in changed for line in lines_of(splice.text)}
    kept = {piece for piece in pieces if piece.here}
    kept.difference_update(*(pieces[places[splice.start] : places[splice.end]] for splice in changed))
    return lambda piece: piece not in kept and not written.issuperset(map(essence, lines_of(piece.text)))


def undo_forgotten(pieces: list[Piece], splices: Sequence[Splice], step: Step) -> bool:
    """Undoes the unseen changes that the new text lacks, if no one version explains that. A plain diff would pair their
    lines with look-alikes of the writer's own. Returns whether there were any."""
    is_forgotten, found = forgotten_in(pieces, splices), False
    brought_by, taken_by = grouped(pieces, lambda piece: piece.born), grouped(pieces, lambda piece: piece.died)
    for change in sorted(brought_by, key=lambda change: -change.tick):  # undoing one may bring back an earlier one
        brought = [piece for piece in brought_by[change] if piece.here and step.may_predate(piece)]
        lost, whole = (sum(weight(piece.text) for piece in some) for some in (filter(is_forgotten, brought), brought))
        # A script or a person may have worked on the present version. Then most of the change is still there.
        if lost and (step.how == REPLACE or 2 * lost > whole):
            found = True
            for piece in [*brought, *(piece for piece in taken_by.get(change, ()) if not piece.here)]:
                piece.flip()
                piece.died = piece.died if piece.here else None
    coalesce(pieces)
    return found


def flip_back(pieces: list[Piece], chosen: Collection[Piece]) -> None:
    """Takes back what earlier steps did to the chosen pieces."""
    returning = {piece.born for piece in chosen if not piece.here}
    for piece in chosen:
        # If it is as it is only since a revert, then to flip it again hits nobody.
        if piece.here:
            is_reverted = piece.is_only_back() or (piece.head and piece.has_flipped_since(piece.born))
            is_reverted = is_reverted or piece.died in returning  # it is built on again
            piece.died = piece.died if is_reverted else None
        else:
            is_reverted = piece.past and piece.died is not None and piece.has_flipped_since(piece.died)
        piece.flip(harms=not is_reverted)
    build_on_again(pieces, {piece.born if piece.here else piece.died for piece in chosen})


def build_on_again(pieces: Iterable[Piece], redone: Collection[Change | None]) -> None:
    """When changes come back, the lines that they had built on are their writers' to commit again."""
    for piece in pieces if redone else ():
        piece.past = piece.past and (piece.here or piece.head or piece.died not in redone)


def take_back_one_step(pieces: list[Piece], new: bytes) -> None:
    """If `new` is the file without one step, as after `git stash pop`, no diff needs to guess at that."""
    growth = len(new) - len(text_of(pieces))
    for last, flipped in grouped(pieces, lambda piece: piece.flips[-1:]).items():
        if last and growth == sum(-len(piece.text) if piece.here else len(piece.text) for piece in flipped):
            chosen = set(flipped)
            if new == b"".join(piece.text for piece in pieces if piece.here != (piece in chosen)):
                return flip_back(pieces, chosen)
    return None


def distance(old: bytes, splices: Iterable[Splice]) -> int:
    changed = [splice for splice in splices if splice.kind == CHANGED]
    return sum(weight(old[splice.start : splice.end] + splice.text) + 1 for splice in changed)


def said_by(pieces: Iterable[Piece]) -> set[bytes]:
    return {line for piece in pieces for line in map(essence, lines_of(piece.text)) if weight(line)}


def may_stem_from(pieces: list[Piece], tick: int, written: set[bytes], was_read: bool) -> bool:
    """A copy of the version at that tick cannot have a line that came later. And it has those that went since, unless
    its writer is known to have read that version, and so took them out itself."""
    later = [piece for piece in pieces if piece.here and not piece.was_here_at(tick)]
    then, replacers = [piece for piece in pieces if piece.was_here_at(tick)], {piece.born for piece in later}
    if (written & said_by(later)) - said_by(then):
        return False
    return was_read or said_by(piece for piece in then if not piece.here and piece.died not in replacers) <= written


def rewind(pieces: list[Piece], new: bytes, splices: Sequence[Splice], step: Step) -> bool:
    """A stale copy is an earlier version with a few changes of its writer's. So the pieces are put as they were in the
    version that it is nearest to, and what then still differs is the writer's. Returns whether any had to be."""

    def flipped_since(tick: int) -> set[Piece]:
        return {piece for piece in pieces if piece.here != piece.was_here_at(tick)}

    ticks = sorted({tick - 1 for piece in pieces for tick in piece.flips if tick > step.seen})[-MAX_REWIND:]
    read = [step.seen] if step.how == REPLACE and step.seen else []
    least = distance(text_of(pieces), splices)
    if not (ticks and least and new):
        return False
    best: set[Piece] = set()
    written = set(map(essence, lines_of(new)))
    for tick in [*reversed(ticks), *read]:
        if may_stem_from(pieces, tick, written, was_read=tick in read):
            old = b"".join(piece.text for piece in pieces if piece.was_here_at(tick))
            gap = distance(old, (part for splice in differences(old, new) for part in classified(old, splice)))
            if gap < least or (tick in read and not best):
                best, least = flipped_since(tick), gap
    step.is_from_read = bool(read) and best == flipped_since(step.seen)
    flip_back(pieces, best)
    return bool(best)


def splices_for(pieces: list[Piece], new: bytes, step: Step) -> list[Splice]:
    def is_likely(piece: Piece) -> bool:
        own = piece.born.actor == step.actor and not piece.head
        return own or step.may_predate(piece) if piece.here else step.may_bring_back(piece)

    old, splices = text_of(pieces), placed_differences(pieces, "here", new, is_likely)
    is_adjusted = adjustment_test(pieces, old, splices) if step.formats or not step.actor else None
    groups = [classified(old, splice, is_adjusted) for splice in splices]
    for parts in groups if step.deliberate else ():
        mark_reshaped(old, parts)
    return list(itertools.chain(*groups))


def adjustment_test(pieces: list[Piece], old: bytes, splices: list[Splice]) -> Callable[[bytes, bytes], bool] | None:
    """An actor's line that the person or a formatter touched up stays its writer's, unless it is back as it was. None
    if the file has no such lines."""
    adjustable = {line for p in pieces if p.born.actor and p.pending_add() for line in lines_of(p.text)}
    if not adjustable:
        return None
    earlier = {essence(line) for piece in pieces if not piece.here for line in lines_of(piece.text)}
    given = {line for splice in splices for line in lines_of(splice.text)}
    taken = {line for splice in splices for line in lines_of(old[splice.start : splice.end])}

    def is_adjusted(before: bytes, after: bytes) -> bool:
        has_moved = before in given or after in taken  # as under an import sorter
        return before in adjustable and essence(after) not in earlier and not has_moved and resembles(before, after)

    return is_adjusted


def mark_reshaped(old: bytes, parts: Sequence[Splice]) -> None:
    """A new indent or final comma beside a real change, as under a new `try`, is part of that change. So it
    builds on a peer's line, which can then still be committed as it was."""
    reformatted = [part for part in parts if part.kind == REFORMATTED]
    if reformatted and any(part.kind == CHANGED and weight(old[part.start : part.end] + part.text) for part in parts):
        commas_count = not is_json(old)
        for part in reformatted:
            if shape_of(part.text, commas_count) != shape_of(old[part.start : part.end], commas_count):
                part.kind = CHANGED


def apply_splice(pieces: list[Piece], splice: Splice, where: slice, step: Step) -> None:
    """Flips the pieces of one difference, and says whose change that is. Mere formatting harms nobody: it joins the
    uncommitted change whose lines it touches, or else is a COSMETIC change of the step's."""
    change = Change(step.actor, step.tick, step.kind_of(splice))
    new = Piece(splice.text, change, here=True, head=False)
    new.was = False
    above = [piece for piece in pieces[max(0, where.start - 1) : where.start] if piece.here]
    going, back, made = interleave(pieces, where, "here", new, lambda piece: step.may_bring_back(piece, splice.text))

    is_spacing = step.is_mere_spacing(going + made + back)
    harms = (splice.kind == CHANGED and not is_spacing) or (step.how != UNDO and undoes_a_fix(back))
    owners = [piece.born for piece in going or above if piece.pending_add()]
    if owners and not harms:
        change = max(owners, key=lambda owner: owner.tick)
    elif (splice.kind == REFORMATTED or is_spacing) and not (step.quotes and step.has_foretold(splice)):
        change.kind = COSMETIC

    for piece in made:
        piece.born = change
    for piece in back:
        piece.flip(harms)
    for piece in going:
        take_away(piece, change, step, harms, may_be_redone=step.how == RESTORE or not made)
    if going and not harms:
        backdate(made + back + going, going[-1].flips if owners else (), step)


def undoes_a_fix(returning: Iterable[Piece]) -> bool:
    """An Edit that only indents a committed line may well be a fix. So it is work, and to undo it is a loss."""
    return any(piece.head and piece.died and piece.died.kind != COSMETIC for piece in returning)


def take_away(piece: Piece, change: Change, step: Step, harms: bool, may_be_redone: bool) -> None:
    """A removal stays its first maker's if a stale copy makes it too, or if it was undone and is made again by chance,
    as by `git stash pop`."""
    is_meant = (step.deliberate or step.is_from_read) if piece.was else step.how == MOVE
    if piece.head and piece.past:  # its earlier removal is committed on another branch, and this one is new
        piece.died, piece.past = None, False
    is_redone = may_be_redone and piece.is_only_back() and not is_meant
    if harms and piece.born.kind == COSMETIC and not piece.head:
        # The whole reformatting becomes the step's, or the old line could be committed beside the new one.
        piece.born.actor = step.actor
    piece.flip(harms=harms and not is_redone)
    piece.died = piece.died if is_redone else change


def backdate(pieces: Iterable[Piece], history: tuple[int, ...], step: Step) -> None:
    """Earlier versions count as formatted too, so the new lines get the history of the old. The step's own tick is put
    in for Weave.renew to cancel."""
    for piece in pieces:
        piece.flips = (*history, step.tick) if piece.here else (step.tick,)


def trace_moved_lines(pieces: list[Piece], step: Step) -> None:
    """Lines that turn up at another place in the file, as after an import sorter or a restore, keep their writer."""

    def is_new(piece: Piece) -> bool:
        return piece.here and piece.born.tick == step.tick

    def may_have_moved(piece: Piece) -> bool:
        is_anothers = not piece.past and piece.born.actor != step.actor
        is_reshaped = step.deliberate and said_in(added.get(piece.died, ())) == essence(piece.text)  # where it stood
        is_gone = not is_reshaped if piece.was else not (piece.died or step.deliberate)
        return is_anothers and is_gone and weight(piece.text) > 0

    added = grouped(filter(is_new, pieces), lambda piece: piece.born)
    if absent := [piece for piece in pieces if added and not (piece.here or piece.head) and may_have_moved(piece)]:
        pieces[:] = [part for p in pieces for part in (map(p.with_text, lines_of(p.text)) if is_new(p) else [p])]
        free = grouped((n for n, piece in enumerate(pieces) if is_new(piece)), lambda n: essence(pieces[n].text))
        moved = {piece for piece in absent if claim_lines(pieces, piece, free)}
        pieces[:] = [piece for piece in pieces if piece not in moved]


def claim_lines(pieces: list[Piece], absent: Piece, free: dict[bytes, list[int]]) -> bool:
    """If the new lines in `free` have all that the absent piece says, those become its writer's."""
    lines = [essence(line) for line in lines_of(absent.text)]
    if not all(free.get(line) for line in lines if weight(line)):
        return False
    start = min(free[line][0] - number for number, line in enumerate(lines) if weight(line))
    for place, line in enumerate(lines, start):
        places = free.get(line, [])
        # Its place in the block, if that is whole. Otherwise any, unless it is a blank line or a lone bracket.
        for number in [place] if place in places[:MAX_SEARCH] else places[: bool(weight(line))]:
            pieces[number].born = absent.born
            places.remove(number)
    return True


def weave_in(pieces: list[Piece], new: bytes, step: Step) -> None:
    """Makes the pieces that are here spell `new`. A diff only guesses where lines repeat, so it comes late: first the
    cases that are exact, then what a stale copy never had, then a diff for the rest, which is the step's own."""
    if new == text_of(pieces):
        return
    flip_exactly(pieces, new, step)
    may_be_stale = step.how in (REPLACE, REVERT, SCRIPT) and not step.removes
    splices = splices_for(pieces, new, step)
    if may_be_stale and splices and rewind(pieces, new, splices, step):
        splices = splices_for(pieces, new, step)
    if may_be_stale and splices and undo_forgotten(pieces, splices, step):
        splices = splices_for(pieces, new, step)
    for splice, where in regions(pieces, "here", splices):
        apply_splice(pieces, splice, where, step)
    build_on_again(pieces, {p.born for p in pieces if p.here and not (p.was or p.head or p.past)})
    coalesce(pieces)
    trace_moved_lines(pieces, step)
    mark_undone(pieces, step)


def flip_exactly(pieces: list[Piece], new: bytes, step: Step) -> None:
    """For an `undo`, a revert to HEAD, and the return of what was undone."""
    if step.how == UNDO and new == with_commas(without_work(pieces, is_own := is_undoable(pieces, step.actor)), new):
        undo_changes(pieces, is_own)
    elif step.how == MOVE or new == text_of(pieces, "head"):
        undo_changes(pieces, lambda change: True)
        for piece in (piece for piece in pieces if piece.here != piece.head):
            piece.flip(harms=False)
    elif not step.is_typed():
        take_back_one_step(pieces, new)


def mark_undone(pieces: list[Piece], step: Step) -> None:
    """A peer's change of which nothing is left, with nothing new in its place, was undone and not built on. So is any
    in a file that was removed."""
    hit = [piece for piece in pieces if piece.hit is piece.born and piece.pending_add()]
    standing = {p.born if p.here else p.died for p in (pieces if hit else ()) if p.here or not p.was}
    for piece in hit:
        if step.removes or standing.isdisjoint((piece.born, piece.died)):
            piece.died = None


# --- What builds on what ----------------------------------------------------------------------------------------------
# Which changes make no sense without which others. The rules yield pairs, of which the first needs the second.


CLAUSE = rb"\s*(?:[)}\]]|(?:else|elif|except|finally|catch)\b)"  # goes on with the block above, at that block's indent
TABLE = rb"\[+[\w.\"' -]+\]+\s*$"  # in TOML or INI, which has all lines under it up to the next


def replacements(pieces: Sequence[Piece]) -> Iterator[tuple[Change, Change]]:
    """A change needs the lines that it replaces. To only delete nobody's, as a conflict's markers, needs none."""
    writers = {piece.born for piece in pieces}
    for piece in pieces:
        removal = None if piece.here or piece.head or piece.past else piece.died
        if removal and removal.actor and (piece.born.actor or removal in writers):
            if piece.pending_removal() or piece.born.kind != PROBABLE:
                yield removal, piece.born


def worded_lines(pieces: Iterable[Piece]) -> Iterator[tuple[Piece, bytes]]:
    """The lines of the file and of HEAD, but for blank ones. Of unchanged lines the first tells all that matters."""
    for piece in (piece for piece in pieces if piece.here or piece.head):
        lines = filter(bytes.strip, lines_of(piece.text))
        yield from ((piece, line) for line in (first(lines, 1) if piece.here and piece.head else lines))


class Block:
    """A line of the file with all that is indented under it."""

    def __init__(self, indent: float, maker: Change | None) -> None:
        self.indent = indent
        self.maker = maker if maker and maker.kind != COSMETIC else None  # for as long as all of the block is new
        self.within: set[Change] = set()

    def add(self, piece: Piece) -> None:
        remover = piece.pending_removal()
        if not piece.head:
            self.within.add(piece.born)
        elif self.maker and not (remover and remover.actor == self.maker.actor):
            self.maker = None


def new_blocks(pieces: Sequence[Piece]) -> Iterator[tuple[Change, Change]]:
    """A line needs the one that it is indented under, as a `def` or a `try`, if all of that block is new."""
    blocks: list[Block] = []
    around: list[Block] = []
    for piece, line in worded_lines(pieces):
        is_clause = not piece.head and re.match(CLAUSE, line)
        indent = -1 if re.match(TABLE, line) else indent_of(line) + (0.5 if is_clause else 0)
        outer = [block for block in around[-MAX_NESTING:] if block.indent < indent]
        for block in outer:
            block.add(piece)
        if piece.here and (piece.head or not line.lstrip().startswith((b"#", b"//"))):  # a comment may have any indent
            blocks.append(Block(indent, piece.pending_add()))
            around = [*outer, blocks[-1]]
    return ((change, block.maker) for block in blocks if block.maker for change in block.within)


def is_rewrapped(piece: Piece, line: bytes) -> bool:
    """A formatter has broken a longer line here."""
    is_formatted = piece.born.kind == COSMETIC and piece.born.tick != FOUND
    return is_formatted and line.rstrip().endswith((b",", b"(", b"[", b"{"))


def reshapings(pieces: Sequence[Piece]) -> Iterator[tuple[Change, Change]]:
    """A line needs the new shape of the committed line above it: its indent, its final comma, or its wrapping."""
    commas_count = not is_json(text_of(pieces))
    old_shapes: dict[bytes, tuple[int, bool]] = {}  # of the committed lines that have gone since the last unchanged one
    reshaper = None  # the change that gave the line above its new shape
    for piece, line in worded_lines(pieces):
        shape, said = shape_of(line, commas_count), essence(line)
        if piece.head and piece.here:
            old_shapes, reshaper = {}, None
        elif piece.head:
            old_shapes[said] = shape
        elif not indent_of(line):  # at the margin it begins anew
            reshaper = None
        elif old_shapes[said] != shape if said in old_shapes else is_rewrapped(piece, line):
            reshaper = piece.born
        elif piece.born.kind == COSMETIC:  # such as the bracket that ends a wrapped call
            reshaper = None
        elif reshaper:
            yield piece.born, reshaper


def hollowed_blocks(pieces: Sequence[Piece]) -> Iterator[tuple[Change, Change]]:
    """To remove all of a block needs the earlier removal of lines from it, or those would be left with nothing around
    them."""
    writers = {piece.born for piece in pieces if piece.here}
    blocks: list[tuple[int, Change, set[Change | None]]] = []  # indent, remover, and the removers of the lines in it
    around = blocks[:]
    for piece, line in worded_lines(pieces):
        removal, around = piece.pending_removal(), [b for b in around[-MAX_NESTING:] if b[0] < indent_of(line)]
        for _, _, inner in around:
            inner.add(removal)
        if removal and removal not in writers:
            blocks.append((indent_of(line), removal, set()))
            around.append(blocks[-1])
    emptied = ((outer, inner) for _, outer, inner in blocks if None not in inner)
    return ((outer, other) for outer, inner in emptied for other in inner if other and other.tick < outer.tick)


def open_brackets(text: bytes) -> int:
    return sum(map(text.count, b"([{")) - sum(map(text.count, b")]}"))


def spread_lines(pieces: Sequence[Piece]) -> Iterator[tuple[Change, Change]]:
    """A line that the person has spread over several, as by filling its empty list, needs the rest of them."""
    present = [piece for piece in pieces if piece.here]
    for piece, rest in zip(present, present[1:]):
        if piece.born.actor and not (piece.head or rest.head or rest.born.actor):
            if open_brackets(lines_of(piece.text)[-1]) > 0 > open_brackets(rest.text):
                yield piece.born, rest.born


def layout_needs(pieces: Sequence[Piece]) -> set[tuple[Change, Change]]:
    """Lines that have been replaced since are judged by the file as it was when they were written."""
    pairs = {*new_blocks(pieces), *reshapings(pieces), *hollowed_blocks(pieces)}
    for tick in sorted({piece.born.tick for piece in pieces if piece.pending_add() and not piece.here})[-MAX_REWIND:]:
        then = [piece.with_text(piece.text) for piece in pieces if piece.head or piece.born.tick <= tick]
        for piece in then:
            piece.here = piece.here or bool(piece.died and piece.died.tick > tick and not piece.past)
        pairs.update(pair for pair in (*new_blocks(then), *reshapings(then)) if pair[0].tick == tick)
    return pairs


step_of = attrgetter("actor", "tick", "kind")


class Needs:
    """Which steps must be committed before which. A step stands or falls whole, since a `try`, its `except` and the
    indent between them are three changes."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.changes = uncommitted_in(pieces)
        self.direct: dict[object, set[object]] = collections.defaultdict(set)
        moves = [change for change in self.changes if change.kind == MOVED]
        for change, other in [*replacements(pieces), *itertools.product(self.changes, moves)]:
            self.direct[step_of(change)].add(step_of(other))
        pairs = layout_needs(pieces) if len({change.actor for change in self.changes}) > 1 else ()
        # Two that needed each other could never be committed. Then it is the later one that needs the earlier.
        for change, other in sorted(pairs, key=lambda pair: pair[1].tick - pair[0].tick):
            if step_of(change) not in self.steps_for([other]):
                self.direct[step_of(change)].add(step_of(other))
        for change, other in spread_lines(pieces):  # here the two may need each other, since the person never waits
            self.direct[step_of(change)].add(step_of(other))

    def steps_for(self, changes: Iterable[Change]) -> set[object]:
        found: set[object] = set()
        new: set[object] = set(map(step_of, changes))
        while new:
            found |= new
            new = {other for step in new for other in self.direct[step]} - found
        return found

    def of(self, changes: Iterable[Change]) -> set[Change]:
        """The uncommitted changes that a commit of these must have."""
        steps = self.steps_for(changes)
        return {change for change in self.changes if step_of(change) in steps}


def is_undoable(pieces: Sequence[Piece], actor: int, probable_too: bool = True) -> Callable[[Change], bool]:
    """The actor's changes, except those that somebody has built on."""
    needs = Needs(pieces)
    kept = needs.steps_for(change for change in needs.changes if change.actor != actor)
    return lambda change: (
        change.actor == actor and step_of(change) not in kept and (probable_too or change.kind != PROBABLE)
    )


# --- Following HEAD ---------------------------------------------------------------------------------------------------


def is_committed_with(piece: Piece, chosen: Collection[Change]) -> bool:
    """Whether a commit of the chosen changes has this piece."""
    added, removed = piece.pending_add(), piece.pending_removal()
    if piece.head:
        return piece.here or (removed or STRAY) not in chosen
    return bool(added or piece.here) and (added or STRAY) in chosen and removed not in chosen


def uncommitted_in(pieces: Iterable[Piece]) -> set[Change]:
    return {change for piece in pieces for change in (piece.pending_add(), piece.pending_removal()) if change}


def with_work(pieces: Iterable[Piece], chosen: Collection[Change]) -> bytes:
    """HEAD with those changes."""
    return joined_lines(piece.text for piece in pieces if is_committed_with(piece, chosen))


def without_work(pieces: Iterable[Piece], is_chosen: Callable[[Change], bool]) -> bytes:
    """The file without those changes."""
    copies = [piece.with_text(piece.text) for piece in pieces]
    undo_changes(copies, is_chosen)
    return joined_lines(piece.text for piece in copies if piece.here)


def exact_commit(pieces: list[Piece], new: bytes) -> list[Piece]:
    """The pieces that a commit flipped, if it holds all of the file or all of one actor's work. Most commits do, and
    those need no guessing among repeated lines."""
    if new == text_of(pieces):
        return [piece for piece in pieces if piece.here != piece.head]
    by_actor = grouped(uncommitted_in(pieces) | {STRAY}, lambda change: change.actor)
    for changes in by_actor.values():
        for chosen in ({*changes}, {*changes, *by_actor[NOBODY]}):
            if new == with_commas(with_work(pieces, chosen), new):
                return [piece for piece in pieces if piece.head != is_committed_with(piece, chosen)]
    return []


def follow_commit(pieces: list[Piece], new: bytes, found: Change | None) -> set[int]:
    """Makes the pieces in HEAD spell `new`, and returns the actors of whom that took in more than formatting. What HEAD
    has and the file never had was removed by `found`."""
    if new == text_of(pieces, "head"):
        return set()
    exact = exact_commit(pieces, new)
    committed, old = set(mark_committed(exact, found)), text_of(pieces, "head")
    splices = placed_differences(pieces, "head", new, lambda piece: piece.here != piece.head)
    # All that can be left after an exact commit is commas that were set anew.
    splices = [part for splice in splices for part in classified(old, splice)] if exact else splices
    for splice, where in regions(pieces, "head", splices):
        stranger = Piece(splice.text, found or Change(NOBODY, FOUND), here=False, head=True)
        # Where it takes the place of lines that someone had replaced, their change now replaces it.
        removers = [piece.pending_removal() for piece in pieces[where] if piece.head]
        stranger.died = found or (removers[0] if len(set(removers)) == 1 else None)
        going, back, made = interleave(pieces, where, "head", stranger, lambda piece: not piece.head)
        committed.update(mark_committed(going + back, found))
        if exact and all(piece.here for piece in going):  # so the file's comma is nobody's to commit
            comma = Change(NOBODY, FOUND, COSMETIC)
            for piece in going + back + made:
                piece.born, piece.died = (comma, None) if piece.here else (piece.born, comma)
    committed.update(mark_committed(cancelling(pieces), found))
    close_history(pieces, committed, is_clean=new == text_of(pieces))
    return writers_of(committed, pieces)


def close_history(pieces: Sequence[Piece], committed: set[Change], is_clean: bool) -> None:
    """Uncommitted lines that a committed change replaced are history, and so is whatever they replaced in turn. Their
    changes join the committed ones."""
    absent = (piece for piece in pieces if not (piece.here or piece.head))
    for piece in sorted(absent, key=lambda piece: -piece.born.tick):
        if piece.died and (is_clean or piece.died in committed or piece.born in committed):
            committed.update([piece.born] if piece.pending_add() else [])
            piece.past = True


def writers_of(changes: Iterable[Change], pieces: Sequence[Piece]) -> set[int]:
    """Of those changes that are more than formatting."""
    added, removed = grouped(pieces, lambda piece: piece.born), grouped(pieces, lambda piece: piece.died)
    return {change.actor for change in changes if said_in(added.get(change, ())) != said_in(removed.get(change, ()))}


def cancelling(pieces: list[Piece]) -> list[Piece]:
    """Neighbours that differ from HEAD one by one but not together, because a diff paired the wrong look-alikes."""
    runs = (list(run) for _, run in itertools.groupby(pieces, lambda piece: piece.here and piece.head))
    return [p for run in runs if text_of(run) == text_of(run, "head") for p in run if p.here != p.head]


def mark_committed(pieces: Iterable[Piece], found: Change | None) -> Iterator[Change]:
    """Flips the pieces in HEAD, and yields the changes that this commits. With `found`, no commit was made: a piece
    that leaves HEAD was only taken to be there."""
    for piece in pieces:
        change = piece.pending_removal() if piece.head else piece.pending_add()
        piece.head = not piece.head
        is_visiting = piece.past and piece.here and piece.head  # another branch, where its removal was never made
        piece.died = None if piece.past and piece.here and not is_visiting else piece.died
        piece.past = is_visiting or not (piece.head or piece.here or found)
        piece.hit_is_committed = piece.hit_is_committed or piece.head == piece.was
        yield from [change] if change and not found else []


# --- The weave of one file --------------------------------------------------------------------------------------------


def prune(pieces: list[Piece], found: Change) -> None:
    """Keeps a weave within a fixed margin of the file and HEAD, however often the file is edited."""
    absent = [piece for piece in pieces if not (piece.here or piece.head)]
    absent.sort(key=lambda piece: (not piece.was, not piece.pending_add(), -(piece.died or piece.born).tick))
    size, spare = 0, set()
    for number, piece in enumerate(absent):
        size += len(piece.text)
        has_room = size < MAX_COPY if piece.pending_add() else size < MAX_HISTORY_SIZE and number < MAX_HISTORY
        if not (piece.was or has_room):
            spare.add(piece)
    committed = [piece for piece in pieces if piece.here and piece.head and piece.born is not found]
    for piece in sorted(committed, key=lambda piece: -piece.born.tick)[MAX_HISTORY:]:
        piece.born, piece.died, piece.flips = found, None, ()
    pieces[:] = [piece for piece in pieces if piece not in spare]
    coalesce(pieces)


class Weave:
    """Two strands of pieces: the file's mode, which also says whether it exists, and its lines."""

    def __init__(self, content: Content, found: Change) -> None:
        self.found = found  # the change that stands for whatever the file held when it was first looked at
        self.mode, self.lines = ([Piece(text, found, here=True, head=True)] if text else [] for text in content)
        self.strands = self.mode, self.lines

    @classmethod
    def loaded(cls, data: bytes, heir_of: Callable[[int], int]) -> Weave:
        at = data.index(b"\n") + 1
        listed_changes, *strands = json.loads(data[:at])
        changes = [
            Change(heir_of(actor), tick, UNOWNED if actor and not heir_of(actor) else kind)
            for actor, tick, kind in listed_changes
        ]
        weave = cls((b"", b""), changes[0])
        for pieces, rows in zip(weave.strands, strands):
            for size, born, died, here, head, past, *flips in rows:
                piece = Piece(data[at : at + size], changes[born], bool(here), bool(head))
                piece.died, piece.past, piece.flips = changes[died] if died >= 0 else None, bool(past), tuple(flips)
                at += size
                pieces.append(piece)
        if at != len(data):
            raise ValueError("a weave that was cut short")
        return weave

    def dumped(self) -> bytes:
        """A line of JSON that lists the changes and the pieces, and then the text of the pieces."""
        for pieces in self.strands:
            prune(pieces, self.found)
        changes = dict.fromkeys(
            [self.found, *[p.born for p in self.pieces()], *[p.died or p.born for p in self.pieces()]]
        )
        numbers: dict[Change | None, int] = {change: number for number, change in enumerate(changes)}
        numbers[None] = -1
        rows = [
            [(len(p.text), numbers[p.born], numbers[p.died], +p.here, +p.head, +p.past, *p.flips) for p in s]
            for s in self.strands
        ]
        header = json.dumps([[(c.actor, c.tick, c.kind) for c in changes], *rows], separators=(",", ":"))
        return b"".join([header.encode(), b"\n", *(piece.text for piece in self.pieces())])

    def pieces(self) -> list[Piece]:
        return self.mode + self.lines

    def flipped(self) -> list[Piece]:
        return [piece for piece in self.pieces() if piece.here != piece.was]

    def content(self, side: str = "here") -> Content:
        return text_of(self.mode, side), text_of(self.lines, side)

    def built_by(self, spell: Callable[[list[Piece]], bytes]) -> Content:
        """The mode and the text that `spell` makes of each strand. Lines need a file to stand in, even when it was
        somebody else who made it."""
        mode, text = map(spell, self.strands)
        text = with_commas(text, text_of(self.lines), text_of(self.lines, "head"))
        return mode[-6:] or (self.content()[0] or PLAIN_FILE) * bool(text), text

    def maker(self) -> Change | None:
        """The uncommitted change that made the file where there was none, or moved it here."""
        is_new = not text_of(self.mode, "head") and all(piece.born is not self.found for piece in self.mode)
        return next((piece.born for piece in self.mode if piece.here and is_new), None)

    def remover(self) -> Change | None:
        """The change that removed the file. What others had removed from it is no work of theirs until it is back."""
        removals = (piece.pending_removal() or STRAY for piece in self.mode if piece.head)
        return None if text_of(self.mode) else next(removals, None)

    def uncommitted(self) -> set[Change]:
        return uncommitted_in(self.pieces())

    def with_work(self, chosen: Collection[Change]) -> Content:
        """To remove the file removes all of it, also the lines that somebody else had removed before."""
        is_removal = text_of(self.mode, "head") and not with_work(self.mode, chosen)
        return (NO_FILE, b"") if is_removal else self.built_by(lambda pieces: with_work(pieces, chosen))

    def without_work(self, actor: int, probable_too: bool) -> Content:
        return self.built_by(lambda pieces: without_work(pieces, is_undoable(pieces, actor, probable_too)))

    def prerequisites(self, chosen: set[Change]) -> set[Change]:
        """The other uncommitted changes that these build on."""
        lines = Needs(self.lines).of(chosen)
        return (lines | Needs(self.mode).of(chosen | lines)) - chosen

    def put_off(self, chosen: set[Change], actor: int) -> set[Change]:
        """Returns the part of the actor's chosen changes that needs no others. The rest count as somebody else's in
        this copy of the weave, so that what they replaced can be committed as it was."""
        others = self.uncommitted() - chosen
        own = {change for p in self.pieces() for change in (p.born, p.died) if change and change.actor == actor}
        needs = Needs(self.lines)
        wanted = needs.steps_for(others) | set(map(step_of, chosen))  # and not a draft that it has itself replaced
        for change in [change for change in own if step_of(change) not in wanted or needs.of([change]) & others]:
            change.actor = LATER
        return {change for change in self.uncommitted() - others if change.actor != LATER}

    def is_built_on(self, chosen: set[Change], by: Callable[[int], bool]) -> bool:
        """Whether another change, of an actor that passes that test, builds on one of these."""
        return not chosen.isdisjoint(self.prerequisites({c for c in self.uncommitted() - chosen if by(c.actor)}))

    def take_step(self, content: Content, step: Step) -> None:
        step.removes, remover = content[0] == NO_FILE, self.remover()
        for pieces, new in zip(self.strands, content):
            weave_in(pieces, new, step)
        if remover and content[1]:
            self.take_over_removal(remover, step)

    def take_over_removal(self, remover: Change, step: Step) -> None:
        """Whoever writes a removed file anew has removed what it now lacks. Otherwise its commit would have the old
        text beside the new."""
        change = Change(step.actor, step.tick, step.kind_of(Splice(0, 0, b"")))
        for piece in self.lines:
            if piece.head and not piece.here and step_of(piece.died or STRAY) == step_of(remover):
                piece.died = change

    def take_commit(self, content: Content, found: Change | None = None) -> set[int]:
        """With `found`, no commit was made: the weave is compared with HEAD for the first time."""
        mode, text = content
        # With git's autocrlf, HEAD has bare line ends for a file that has CRLF.
        ends = {b"\r\n" in known for known in (self.content()[1], self.content("head")[1]) if b"\n" in known}
        if ends == {True} and is_text(text) and b"\r" not in text:
            text = text.replace(b"\n", b"\r\n")
        makers = follow_commit(self.mode, mode, found)
        return follow_commit(self.lines, text, found) or makers  # whoever made a file has not thereby written its lines

    def take_reset(self, content: Content) -> None:
        """HEAD has gone back, which commits nothing. So lines that leave it, and that an uncommitted change had
        replaced, are not history: they are uncommitted again, and that change builds on them."""
        replaced = {p.died: p.born for p in self.pieces() if p.head and p.died and not (p.here or p.was)}
        known = {piece.born for piece in self.pieces()}
        self.take_commit(content)
        for piece in self.pieces() if content != self.content() else ():
            if piece.died in replaced and not piece.here:
                piece.past = False
                # Older lines that the weave never had were replaced by those, and not by the change on top.
                piece.died = piece.died if piece.born in known else replaced[piece.died]
        # A removal whose maker has been forgotten goes with the lines that stand in its place.
        pieces = [piece for piece in self.lines if piece.here or piece.head]
        for piece, following in reversed(list(zip(pieces, pieces[1:]))):
            if not (piece.here or piece.died) and piece.born in known:
                piece.died = following.pending_add() or following.pending_removal()

    def spare_reformatted(self, committed: bytes) -> None:
        """A change that the step undid is not lost if a commit has gained its lines in another format."""
        gone = [
            piece
            for piece in self.lines
            if piece.hit is piece.born and not piece.hit_is_committed and weight(piece.text)
        ]
        old, new = (essence(text) if gone else b"" for text in (self.content("head")[1], committed))
        lacking = {p.born for p in gone if new.count(essence(p.text)) <= old.count(essence(p.text))}
        spared = {piece.born for piece in gone} - lacking
        for piece in self.pieces():
            piece.hit_is_committed = piece.hit_is_committed or piece.hit in spared

    def move(self, mover: Change) -> None:
        """At a new name nothing is committed. What was is the mover's to commit, and the rest builds on that."""
        for pieces in self.strands:
            pieces[:] = [piece for piece in pieces if piece.here or piece.pending_add() or piece.pending_removal()]
            for piece in pieces:
                piece.born = mover if piece.head or piece.past else piece.born
                piece.head = piece.past = False

    def harmed(self, step: Step) -> dict[int, list[Piece]]:
        """For each actor, the pieces in which the step undid or changed its work, or its unseen committed lines."""
        harmed: dict[int, list[Piece]] = {}
        for piece in self.pieces():
            change = piece.hit
            if change and (piece.here != piece.was or (not piece.here and piece.died and piece.died.tick == step.tick)):
                is_stale = step.how == REPLACE and not step.has_seen(change) and change.tick > step.began
                is_restored = step.how == RESTORE and piece.here  # so its removal was the loss, and no work
                if (is_stale or not piece.hit_is_committed) and not is_restored:
                    harmed.setdefault(change.actor, []).append(piece)
        for piece in self.buried(step):
            piece.hit = piece.born
            harmed.setdefault(piece.born.actor, []).append(piece)
        return {actor: pieces for actor, pieces in harmed.items() if any(piece.is_real_harm() for piece in pieces)}

    def buried(self, step: Step) -> Iterator[Piece]:
        """Say that Ann added "a", Bob changed that to "b", and the step discards "b". It does not flip "a", which was
        not in the file. Yet "a" is lost if it can no longer be committed as the change that it was."""
        hits = {piece.hit for piece in self.lines if piece.here != piece.was and not piece.hit_is_committed}
        standing = {piece.born for piece in self.lines if piece.here}
        fallen = hits - standing - {None}
        absent = [piece for piece in self.lines if fallen and not (piece.here or piece.was or piece.head)]
        for piece in sorted(absent, key=lambda piece: -piece.born.tick):
            if piece.died and piece.died in fallen:
                fallen |= {piece.born} - standing  # and what it had built on in turn
                is_over = step.removes or piece.born in hits or not piece.pending_add()
                yield from [piece] if is_over and piece.born.actor not in (NOBODY, piece.died.actor) else []

    def adopt_strays(self, step: Step, harmed: Iterable[Piece]) -> None:
        """To take back a committed change on purpose is new work, and the step's own."""
        spared, change = set(harmed), Change(step.actor, step.tick)
        for piece in self.flipped():
            is_stray = piece.here != piece.head and not (piece.pending_add() or piece.pending_removal())
            if is_stray and (piece.hit or step.how == EDIT) and piece not in spared:
                piece.born, piece.died = (change, None) if piece.here else (piece.born, change)
                piece.past = False

    def renew(self, step: Step) -> None:
        """Dates what the step flipped. A change that it brought back is new to whoever read the file while that was
        away."""
        for piece in self.flipped():
            piece.record_flip(step.tick)
            piece.flips = () if step.how == MOVE else piece.flips  # its history has moved with it
            is_own_removal = piece.head and piece.died and piece.died.actor == step.actor
            if step.how == RESTORE and piece.here and not is_own_removal:
                # What destroyed it is no work that could come back, and even if that was committed, it is its writer's.
                piece.died, piece.past = None, False
            change = piece.born if piece.here else piece.died
            if change and change.tick != FOUND and (step.how == RESTORE or piece.here != piece.head):
                change.tick = step.tick

    def mended(self, harmed: Sequence[Piece], step: Step) -> Content:
        """The version that `restore` aims at: the file with those pieces as they were, and without the parts of the
        step that hit them. If under a tenth of the file survived the step, none of the step can stay."""
        before = [piece for piece in self.lines if piece.was]
        if 10 * sum(len(piece.text) for piece in before if piece.here) <= sum(len(piece.text) for piece in before):
            return self.content("was")
        hit = set(harmed)
        blows = {piece.died for piece in hit if not piece.here and piece.died and piece.died.tick == step.tick}
        unburied = self.unburied(hit, step)

        def stands(piece: Piece) -> bool:
            is_taken_back = piece in hit or piece.born in blows or piece.died in blows
            return unburied.get(piece, piece.was if is_taken_back else piece.here)

        return self.built_by(lambda pieces: joined_lines(piece.text for piece in pieces if stands(piece)))

    def unburied(self, hit: Iterable[Piece], step: Step) -> dict[Piece, bool]:
        """For buried lines and those that were built on them, whether `restore` is to have them in the file. They come
        back as the peer had changed them, unless it was that peer who discarded its change."""
        buried = [piece for piece in hit if not (piece.here or piece.was) and piece.hit is piece.born]
        tops = {piece.born for piece in self.lines if piece.was and piece.born.actor != step.actor}
        revived = tops.intersection(piece.died for piece in buried)
        on_top = {piece: piece.was for piece in self.pieces() if piece.born in revived}
        return {**on_top, **{piece: piece.died not in revived for piece in buried}}

    def tally(self) -> dict[int, list[int]]:
        """Of each writer's uncommitted work: lines added, lines removed, and pieces that are more than formatting."""
        counts: dict[int, list[int]] = {}
        for is_line, pieces in enumerate(self.strands):
            for piece in [piece for piece in pieces if not (piece.here and piece.head)]:
                for side, change in (0, piece.pending_add()), (1, piece.pending_removal()):
                    if change and change.actor:
                        count = counts.setdefault(change.actor, [0, 0, 0])
                        count[side] += is_line and (piece.text.count(b"\n", 0, -1) + 1 if is_text(piece.text) else 1)
                        count[2] += change.kind != COSMETIC
        remover = self.remover()
        return {actor: count for actor, count in counts.items() if not remover or actor == remover.actor}

    def steps_within(self, lines: range, since: int, reader: int) -> dict[int, bool]:
        """For each later step of another actor, whether all of its changes touch these lines."""
        steps: dict[int, bool] = {}
        for piece, span in zip(self.lines, self.line_numbers(self.lines)):
            change = piece.born if piece.here else piece.died
            if change and change.tick > max(since, FOUND) and change.actor != reader:
                touches = span.start <= lines.stop and lines.start < span.stop
                steps[change.tick] = touches and steps.get(change.tick, True)
        return steps

    def line_numbers(self, chosen: Iterable[Piece]) -> list[range]:
        """Where those pieces stood before the step. One that was absent counts as the line after it."""
        wanted, spans, at = set(chosen), [], 1
        for piece in self.lines:
            count = len(lines_of(piece.text)) * piece.was
            spans += [range(at, at + max(count, 1))] if piece in wanted else []
            at += count
        return spans


# ======================================================================================================================
# Ledger: one SQLite file for every session of a user, its records, and the log. All SQL is here.
# ======================================================================================================================

FORMAT = 2  # of the ledger, the weaves and rescue manifests; a change to one needs a new number, and a migration


class Row:
    """A subclass's annotated fields are its columns, of which `keys` identify it. None holds any text of a file."""

    keys = ""

    def __init__(self, **values: Any) -> None:
        vars(self).update(values)

    def identity(self) -> dict[str, Any]:
        return {column: getattr(self, column) for column in self.keys.split(", ")}


class State(Row):
    keys = "id"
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

    keys = "id"
    id: int = 0  # the tick at which it began
    session: str = ""
    agent: str = ""
    parent: int = 0
    heir: int = 0  # who has its lines now that it has stopped
    host: str = ""
    pid: int = 0
    place: str = ""
    birth: str = ""
    name: str = ""
    card: str = ""  # the host's file that holds its current name
    alias: str = ""  # COLLISION_GUARD_SESSION in its environment
    nickname: str = ""  # what a subagent was named when it was started
    origin: str = ""  # the folder that it started in
    cwd: str = ""
    checkout: str = ""
    branch: str = ""
    at: float = 0  # last heard from
    fate: str = ""  # "ended" or "crashed"
    batches: int = 0  # its host has been seen to mark the end of a batch


class Claim(Row):
    keys = "key, actor"
    key: str = ""
    actor: int = 0
    path: str = ""
    mark: int = 0  # the tick at which it began, by which Warned tells it from a later claim
    since: float = 0
    at: float = 0
    until: float = 0
    why: str = ""
    manual: int = 0
    confirmed: int = 0  # 0 while it is only a reservation


class File(Row):
    """A file that is followed, as it was when it was last looked at."""

    keys = "key"
    key: str = ""
    path: str = ""
    checkout: str = ""
    twin: str = ""  # the repository's git folder and the file's name, so the same in every worktree
    stamp: str = ""
    digest: str = ""
    permissions: int = 0o644
    weave: str = ""  # a name in versions/
    size: int = 0  # of that
    tick: int = 0  # of its last step
    position: str = ""  # of HEAD, when the weave was begun or last compared with it
    verified: int = 0  # git has been asked what HEAD holds; until then, the version that was found stands for that
    private: int = 0  # it is outside any checkout, or git ignores it
    dirty: int = 0  # an actor has uncommitted work in it
    is_new: int = 0  # it was made while it was followed
    at: float = 0
    until: float = 0


class Work(Row):
    """What an actor has uncommitted in a file. It is a summary of the weave, written anew with it."""

    keys = "key, actor"
    key: str = ""
    actor: int = 0
    path: str = ""
    checkout: str = ""
    added: int = 0
    removed: int = 0
    matters: int = 1  # it is more than formatting
    private: int = 0
    mark: int = 0  # the tick at which it began, by which Warned tells it from later work
    at: float = 0


class View(Row):
    """What an actor last knew of a file."""

    keys = "key, actor"
    key: str = ""
    actor: int = 0
    path: str = ""
    seen: int = 0  # the tick of the last version that it read or replaced
    glimpsed: str = ""  # the ticks of later steps that it has read in parts
    digest: str = ""  # of that version
    wrote: int = 0
    at: float = 0


class OpenCall(Row):
    """A call that was let through and is not finished. It is finished when the host reports its end, or at the end of
    its batch. One that is `unreported` waits for the caller's next call instead, or in the background for a claim's
    length. If there was then no time to look at all of its files, it is `ended`, and any later event goes on."""

    keys = "number"
    number: int = 0  # its tick
    session: str = ""
    id: str = ""
    actor: int = 0
    tool: str = ""
    at: float = 0
    began: int = 0  # by the disk's clock
    background: int = 0
    unreported: int = 0  # no event will say how it ended
    ended: int = 0
    script: int = 0  # it runs in the foreground, and may change files that it does not name
    switches: int = 0  # its text moves HEAD
    checkout: str = ""
    command: str = ""  # a checksum of the arguments, if it runs one of the guard's own commands
    why: str = ""
    makes: str = "[]"  # JSON: Plan.makes, each with the size of its reflog beforehand


class Denial(Row):
    """A call that was denied lately. If it comes again through another door, it gets the same text."""

    keys = "session, id, at"
    session: str = ""
    id: str = ""
    at: float = 0
    actor: int = 0
    about: str = ""  # the same for each call that is denied for the same things
    text: str = ""


class Intent(Row):
    """One resource that an open call names."""

    keys = "call, key, reads"
    call: int = 0
    key: str = ""
    reads: int = 0  # 0 for a write. For a read, the tick of the version that it shows.
    actor: int = 0
    path: str = ""
    how: str = ""
    stamp: str = ""  # of the file beforehand
    digest: str = ""  # of what it reads or is to leave, if that is known
    start: int = 0  # the bytes that an Edit is to replace
    stop: int = 0
    claims: int = 0
    mark: int = 0  # of its claim
    later: int = NEVER
    quotes: int = 0
    source: str = ""
    shreds: int = 0
    manager: str = ""  # of a service; for a file, FORMATTER if only formatters edit it
    last: int = 1  # the last program of the call does it

    def has_changed(self) -> bool:
        return self.stamp != stamp_of(status_of(self.path))


class Script(Row):
    """When a script ran, by the disk's clock. It tells whose a file that nobody followed probably is."""

    keys = "ended, began, actor"
    ended: int = 0
    began: int = 0
    actor: int = 0
    checkout: str = ""
    at: float = 0


class Warned(Row):
    """A denial or a note that is not to be given again while its `mark` stays the same. A mark is a tick that names one
    occasion: the claim, the stretch of uncommitted work or the reading that the denial was about."""

    keys = "actor, key, reason, mark"
    actor: int = 0
    key: str = ""
    reason: str = ""
    mark: int = 0
    path: str = ""
    at: float = 0
    # The fingerprints of the calls that were denied for it, run together, until the model can have read the denial.
    # While this is not empty, another call for the same thing is no retry.
    unread: str = ""
    waiting: int = 0  # the actor would like to hear when the resource is free


class Note(Row):
    keys = "actor, tick"
    actor: int = 0
    tick: int = 0
    kind: str = ""
    at: float = 0
    text: str = ""
    loss: str = ""


class Authorship(Row):
    """Who made a commit or a stash entry, wrote in a checkout, moved its HEAD, or stopped a service."""

    keys = "key, actor"
    key: str = ""
    actor: int = 0
    mark: int = 0
    at: float = 0
    why: str = ""
    manager: str = ""


class Stashed(Row):
    """A stash entry that an actor made or has lines in, and is to be told about when it leaves the list."""

    keys = "key, actor"
    key: str = ""
    actor: int = 0
    checkout: str = ""
    loss: str = ""  # the copy of those lines
    taker: int = 0  # who last set out to pop or drop it
    verb: str = ""
    at: float = 0


ACTORS_ROWS: tuple[type[Row], ...] = (
    Claim, Work, View, OpenCall, Denial, Intent, Script, Warned, Note, Authorship, Stashed,
)  # fmt: skip
TABLES: tuple[type[Row], ...] = (State, Actor, File, *ACTORS_ROWS)
INDEXES = (
    (Actor, "session"), (Actor, "fate"), (Claim, "actor, manual"), (File, "checkout"), (File, "twin"),
    (Work, "actor, at"), (Work, "checkout"), (Intent, "key"), (Intent, "later"), (Warned, "actor, waiting"),
)  # fmt: skip
MAX_VARIABLES = 500  # in one statement; an old SQLite allows 999
MAX_PATIENCE = 10  # seconds that a command waits for the lock


class Outdated(Exception):
    """Another process has replaced what this one was working from: a weave, or HEAD. `with_ledger` starts again."""


class Between:
    """As the value of a condition: above `low` and below `high`."""

    def __init__(self, low: Any = -1e99, high: Any = 1e99) -> None:
        self.low, self.high = low, high


NOT_EMPTY = Between("", "~")


def starting(prefix: str) -> Between:
    """A range, since LIKE cannot use an index."""
    return Between(prefix, prefix[:-1] + chr(ord(prefix[-1]) + 1))


def keys_under(folder: str) -> Between:
    return starting(folder.rstrip("/") + "/")


def stored(value: Any) -> Any:
    """SQLite cannot bind a file name that is not UTF-8. This escape keeps a prefix a prefix."""
    if type(value) is str and ("\\" in value or not (value.isascii() and value.isprintable())):
        return value.encode("unicode_escape").decode()
    return value


def table_of(kind: type[Row]) -> str:
    """The name holds the format. A hook of an earlier release may be halfway through an event during a migration, and
    would take a change to its own tables for damage."""
    return f"{kind.__name__}{FORMAT}"


def clause(conditions: dict[str, Any]) -> tuple[str, list[Any]]:
    """A column must equal its value, lie within it if it is a Between, or be in it if it is a list."""
    tests, values = ["1"], []
    for column, value in conditions.items():
        if isinstance(value, Between):
            tests.append(f"{column} > ? AND {column} < ?")
            values += [value.low, value.high]
        else:
            values += value if isinstance(value, list) else [value]
            tests.append(f"{column} IN ({','.join('?' * len(value))})" if isinstance(value, list) else f"{column} = ?")
    return " AND ".join(tests), values


class Ledger:
    """`with ledger:` is one write transaction, in which no file is read and git is not asked. The rollback journal is
    used because WAL's pragma fails in a race and is unsafe on NFS. It is not synced: copies are plain files, and the
    claims that a power cut loses died with it."""

    def __init__(self, home: str, read_only: bool = False) -> None:
        self.home, self.path = home, home + "/ledger.sqlite"
        self.read_only = read_only  # it is a copy in memory, for a command that may not write to the state folder
        self.connection: sqlite3.Connection | None = None
        self.opened: os.stat_result | None = None
        self.budget = Budget()
        self.afterwards: list[str] = []  # files to remove once the transaction holds

    def open(self, budget: Budget) -> None:
        """Called for each event, so that a resident server follows a ledger that was rebuilt."""
        self.budget = budget
        is_new = not self.connection or self.has_moved()
        if is_new:
            self.close()
            self.connect()
        version = self.run("PRAGMA user_version")[0][0]
        if not 0 <= version < 1000:
            raise sqlite3.DatabaseError("no release has this format")
        if version > FORMAT:
            raise Unchecked(f"the ledger in {self.home} is from a newer release; update this copy of the guard")
        if version < FORMAT:
            self.create()
        if is_new or version < FORMAT:  # a schema read while the file was empty would make every table seem missing
            self.run("SELECT 1 FROM sqlite_master LIMIT 1")

    def connect(self) -> None:
        if not self.read_only and not status_of(self.path):
            os.makedirs(self.home, 0o700, exist_ok=True)
            os.close(open_private(self.path, os.O_CREAT | os.O_WRONLY))
        self.opened = status_of(self.path)
        database = ":memory:" if self.read_only else self.path
        self.connection = sqlite3.connect(database, timeout=0.01, isolation_level=None)
        self.connection.text_factory = lambda data: data.decode("unicode_escape" if b"\\" in data else "utf-8")
        if self.read_only and self.opened:
            source = sqlite3.connect(self.path, timeout=MAX_PATIENCE)
            source.execute("BEGIN").execute("PRAGMA user_version")  # which fails where a backup would wait for ever
            source.backup(self.connection)
            source.close()
        self.run("PRAGMA synchronous = OFF")
        self.run("PRAGMA journal_mode = TRUNCATE")
        self.run("PRAGMA cache_size = -512")  # KB, so that a resident server does not grow with the ledger

    def create(self) -> None:
        with self:
            version = self.run("PRAGMA user_version")[0][0]
            if version == FORMAT:
                return
            for kind in TABLES:
                columns = ", ".join(kind.__annotations__)
                self.run(f"CREATE TABLE {table_of(kind)} ({columns}, PRIMARY KEY ({kind.keys})) WITHOUT ROWID")
            for number, (kind, columns) in enumerate(INDEXES):
                self.run(f"CREATE INDEX {table_of(kind)}_{number} ON {table_of(kind)} ({columns})")
            self.put(State(tick=FOUND, swept=time.time()))
            if version:
                migrate_format_1(self)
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
        """SQLite's own timeout is per statement, so it is kept to 10 ms and the call's budget decides.
        After one long wait in vain, waits are short for half a minute: a stopped process must not cost every call two
        seconds."""
        marker = self.home + "/busy"
        marked, used = (status_of(marker), status_of(self.path)) if waits == 12 else (None, None)
        gave_up = marked and used and used.st_mtime < marked.st_mtime and abs(time.time() - marked.st_mtime) < 30
        if gave_up or not self.budget.seconds() or waits > 100 * MAX_PATIENCE:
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
        for path in () if failure or self.read_only else self.afterwards:
            remove_file(path)

    def is_damaged(self, error: Exception) -> bool:
        """Asked only after a fault. A busy, full or read-only ledger is not damaged."""
        if isinstance(error, (Unchecked, Refusal, OSError)) or not self.connection or self.read_only:
            return False
        try:
            is_whole = self.run("PRAGMA integrity_check(1)") + self.run("PRAGMA user_version") == [("ok",), (FORMAT,)]
            for call in self.find(OpenCall):
                json.loads(call.makes)
            return not (is_whole and all(map(self.is_sound, TABLES)) and self.state())
        except sqlite3.OperationalError as second:
            return bool(re.search("no such|decode|format", str(second)))
        except Unchecked:
            return False
        except (sqlite3.DatabaseError, ValueError, TypeError):
            return True

    def is_sound(self, kind: type[Row]) -> bool:
        """What SQLite's own check cannot know: that a table has its columns, and each holds what it should."""
        rows, columns = self.find(kind), kind.__annotations__
        types = {"str": (str,), "int": (int, float), "float": (int, float)}
        is_typed = all(isinstance(value, types[columns[name]]) for row in rows for name, value in vars(row).items())
        return is_typed and len(self.run(f"PRAGMA table_info({table_of(kind)})")) == len(columns)

    def has_moved(self) -> bool:
        """Or, for a copy in memory, has changed at all."""
        status = status_of(self.path)
        if self.read_only:
            return stamp_of(status) != stamp_of(self.opened)
        return not status or not self.opened or status.st_ino != self.opened.st_ino

    def set_aside(self) -> None:
        """Of several processes that find the same damage, the one that makes the folder moves the file."""
        self.close()
        folder = f"{self.home}/damaged/{self.opened and self.opened.st_ino}"
        try:
            os.makedirs(folder, 0o700)
        except FileExistsError:  # the other is moving it, unless it was killed on the way
            deadline = time.monotonic() + min(1, self.budget.seconds() - 1)
            while not self.has_moved() and time.monotonic() < deadline:
                time.sleep(0.02)
        if not self.has_moved():
            remove_file(self.path + "-journal")
            os.replace(self.path, folder + "/ledger.sqlite")

    def find(self, kind: type[R], /, newest: str = "", most: int = -1, **conditions: Any) -> list[R]:
        """With `newest`, the rows with the highest value in that column come first."""
        (where, values), columns = clause(conditions), kind.__annotations__
        order = f"ORDER BY {newest} DESC" if newest else ""
        rows = self.run(
            f"SELECT {', '.join(columns)} FROM {table_of(kind)} WHERE {where} {order} LIMIT {most}", *values
        )
        return [kind(**dict(zip(columns, row))) for row in rows]

    def one(self, kind: type[R], /, **conditions: Any) -> R | None:
        return next(iter(self.find(kind, most=1, **conditions)), None)

    def take(self, row: Row) -> bool:
        """Removes the row, and returns False if another process has done so first."""
        is_there = self.one(type(row), **row.identity()) is not None
        self.remove(row)
        return is_there

    def by_key(self, kind: type[R], keys: Iterable[str], /, **conditions: Any) -> dict[str, list[R]]:
        wanted = list(dict.fromkeys(keys))
        parts = (wanted[at : at + MAX_VARIABLES] for at in range(0, len(wanted), MAX_VARIABLES))
        return grouped(
            (row for some in parts for row in self.find(kind, key=some, **conditions)), lambda row: vars(row)["key"]
        )

    def files(self, keys: Iterable[str]) -> dict[str, File]:
        return {key: rows[0] for key, rows in self.by_key(File, keys).items()}

    def stamps(
        self, checkout: str | None = None, actor: int = 0, most: int = -1
    ) -> list[tuple[str, str, str, str, str]]:
        """Key, path, stamp, checkout and, if it has work, position of the followed files in a checkout and of those
        that an actor wrote last. Each script looks at all of them twice, so whole rows would cost too much."""
        file, work = table_of(File), table_of(Work)
        columns = f"SELECT key, path, stamp, checkout, CASE WHEN dirty THEN position ELSE '' END FROM {file} WHERE"
        own = f"key IN (SELECT key FROM {work} WHERE actor = ? ORDER BY at DESC LIMIT ?) AND checkout IS NOT ?"
        return self.run(f"{columns} checkout = ? UNION ALL {columns} {own}", checkout, actor, most, checkout)

    def put(self, *rows: Row) -> None:
        for row in rows:
            values = [getattr(row, column) for column in type(row).__annotations__]
            self.run(f"REPLACE INTO {table_of(type(row))} VALUES ({','.join('?' * len(values))})", *values)

    def update(self, row: Row, /, **changes: Any) -> None:
        """Writes only these fields, so that it undoes no other process's change to the rest."""
        self.change(type(row), changes, **row.identity())
        vars(row).update(changes)

    def change(self, kind: type[Row], changes: dict[str, Any], /, **conditions: Any) -> None:
        """Where a changed row comes to have another's key, it takes that one's place."""
        (where, values), fields = clause(conditions), ", ".join(name + " = ?" for name in changes)
        self.run(f"UPDATE OR REPLACE {table_of(kind)} SET {fields} WHERE {where}", *changes.values(), *values)

    def drop(self, kind: type[Row], /, **conditions: Any) -> None:
        where, values = clause(conditions)
        self.run(f"DELETE FROM {table_of(kind)} WHERE {where}", *values)

    def remove(self, *rows: Row) -> None:
        for row in rows:
            self.drop(type(row), **row.identity())

    def state(self) -> State:
        state = self.one(State)
        if not state:
            raise sqlite3.DatabaseError("the ledger has lost its state")
        return state

    def version(self) -> object:
        """Stays equal for as long as no other process writes to the ledger, and this one keeps its connection."""
        return self.connection, self.run("PRAGMA data_version")

    def tick(self, at_least: int = 0, grown: int = 0) -> int:
        self.run(f"UPDATE {table_of(State)} SET tick = max(tick + 1, ?), grown = grown + ?", at_least, grown)
        return self.state().tick

    def bring_to_present(self, now: float) -> None:
        """After the clock has gone back, what lies in the future is brought to the present."""
        for table in map(table_of, (Claim, File)):
            self.run(f"UPDATE {table} SET until = until - at + ?1 WHERE at > ?1", now)
        self.change(Claim, {"since": now}, since=Between(now))
        for kind in (kind for kind in TABLES if "at" in kind.__annotations__):
            self.change(kind, {"at": now}, at=Between(now))

    def drop_orphans(self) -> None:
        """Rows about what is no longer there, and the tables of format 1."""
        for kind in ACTORS_ROWS:
            self.run(f"DELETE FROM {table_of(kind)} WHERE actor NOT IN (SELECT id FROM {table_of(Actor)})")
        self.run(f"DELETE FROM {table_of(Work)} WHERE key NOT IN (SELECT key FROM {table_of(File)})")
        self.run(f"DELETE FROM {table_of(Intent)} WHERE call NOT IN (SELECT number FROM {table_of(OpenCall)})")
        for table in FORMAT_1_TABLES:
            self.run(f"DROP TABLE IF EXISTS {table}")


FORMAT_1_TABLES = ("state", "actors", "claims", "views", "work", "flights", "told", "notes", "deeds")


def migrate_format_1(ledger: Ledger) -> None:
    """Format 1 kept each writer's last version of a file. No file may be read under the lock, so File.weave lists those
    versions, and the weave is made from them when the file is first looked at."""
    old: dict[str, list[dict[str, Any]]] = {}
    for table in FORMAT_1_TABLES:
        columns = [column[1] for column in ledger.run(f"PRAGMA table_info({table})")]
        old[table] = [dict(zip(columns, row)) for row in ledger.run(f"SELECT * FROM {table}")]
    ledger.run("UPDATE work SET added = '', removed = ''")  # a few words of each file
    sessions, tick = {row["id"]: row["session"] for row in old["actors"]}, old["state"][0]["tick"] + FOUND
    ledger.put(State(**{**old["state"][0], "tick": tick, "swept": time.time()}))
    ledger.put(*(Actor(**{**row, "place": row["place"].partition(" ")[2]}) for row in old["actors"]))
    ledger.put(*(Claim(**row, confirmed=row["firm"]) for row in old["claims"]))
    ledger.put(*(View(**row, seen=max(row["read"], row["wrote"])) for row in old["views"]))
    ledger.put(*(Note(**row, kind="message" * row["message"]) for row in old["notes"]))
    ledger.put(*(Authorship(**row) for row in old["deeds"]))
    ledger.put(*(Warned(**row, unread=row["calls"] * row["unseen"]) for row in old["told"]))
    work = sorted((row for row in old["work"] if row["open"]), key=lambda row: row["tick"])
    for rows in grouped(work, lambda row: row["key"]).values():
        copies = [
            (row["actor"], row["tick"], row["mode"], row["copy"]) for row in rows if row["copy"] or not row["mode"]
        ]
        last = {**rows[-1], "stamp": "", "tick": tick, "dirty": 1, "private": not rows[-1]["checkout"]}
        ledger.put(File(**last, weave=json.dumps(copies), until=time.time() + KEEP_WORK))
        ledger.put(*(Work(**{**row, "added": 0, "removed": 0}, private=last["private"]) for row in rows))
    for row in (row for row in old["flights"] if row["due"] and row["actor"] in sessions):
        number = ledger.tick()
        ledger.put(OpenCall(**{**row, "ended": 0, "makes": "[]"}, number=number, session=sessions[row["actor"]]))
        for item in json.loads(row["pending"]):
            fields = {**item, "digest": item.get("content", ""), "reads": item.get("tick", 0)}
            ledger.put(Intent(**fields, call=number, actor=row["actor"]))


def log(settings: Settings, kind: str, text: str) -> None:
    """One line a decision or fault, with no command text and no file content."""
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
# Rescue: lost work, as plain files that need no ledger
# ======================================================================================================================

MAX_RESCUED = 1000 * MB  # of all losses
MAX_BUILT_ON = 32 * MB  # of those that are only lines which a peer built on: busy sessions make one with each edit
MAX_LOSSES = 2000
NOBODYS, BUILT_ON, AN_ACTORS = range(3)  # the ranks of losses. The lowest makes room first.
MAX_SYNCED = 8  # copies of one save that are synced to the disk: a sync for each of thousands would not fit in a hook
# The versions of a file in a loss: before the change, as the change left it, and with only the lost part undone.
SAVED, LEFT, MENDED = "saved", "left", "mended"


class Loss:
    """rescue/ID/ holds the copies, and a manifest for each part of them, so that two processes can add to one loss."""

    def __init__(self, home: str, name: str) -> None:
        """A name that no loss can have gives an empty one."""
        self.id, self.folder = name, f"{home}/rescue/{name if name.isalnum() else '-'}"
        self.manifests: dict[str, dict[str, Any]] = {}
        for part in (part for part in names_in(self.folder) if part.endswith(".json")):
            try:
                manifest = json.loads(read_text(f"{self.folder}/{part}", MAX_COPY))
                files = [checked_entry(entry) for entry in manifest["files"]]
                rank = int(manifest.get("rank", AN_ACTORS if manifest.get("announced") else NOBODYS))  # as in format 1
                self.manifests[part] = {**manifest, "at": float(manifest["at"]), "rank": rank, "files": files}
            except (ValueError, KeyError, TypeError):  # a damaged manifest costs only its own files
                continue
        parts = sorted(self.manifests.values(), key=lambda manifest: manifest["at"])
        self.files: list[dict[str, Any]] = [entry for manifest in parts for entry in manifest["files"]]
        self.at: float = parts[-1]["at"] if parts else 0
        self.cause = text_in(parts[0], "cause") if parts else ""
        self.rank: int = max((manifest["rank"] for manifest in parts), default=NOBODYS)

    def add(self, cause: str, rank: int, files: Sequence[tuple[File, int, dict[str, Content]]]) -> list[str]:
        """Takes each file with its count of lost lines and its versions. Returns the paths of all that it wrote."""
        os.makedirs(os.path.dirname(self.folder), 0o700, exist_ok=True)
        os.makedirs(self.folder, 0o700, exist_ok=True)
        part, entries, written = os.urandom(3).hex(), [], {}
        for number, (file, lines, versions) in enumerate(files):
            # Versions that are equal share one copy, named for the first of them.
            names = {content: f"{part}-{number}.{kind}" for kind, content in reversed(versions.items())}
            written.update({name: data for (mode, data), name in names.items() if mode})
            copies = {
                kind: (names[content], content[0].decode(), len(content[1])) for kind, content in versions.items()
            }
            entries.append({"path": file.path, "permissions": file.permissions, "lines": lines, "copies": copies})
        for number, (name, data) in enumerate(written.items()):
            write_private(f"{self.folder}/{name}", data, durable=number < MAX_SYNCED)
        manifest = {"format": FORMAT, "at": time.time(), "cause": cause, "rank": rank, "files": entries}
        replace_file(f"{self.folder}/{part}.json", json.dumps(manifest).encode())
        self.files += entries
        return [f"{self.folder}/{name}" for name in (f"{part}.json", *written)]

    def version(self, entry: dict[str, Any], kind: str) -> Content | None:
        """None if it was not kept: format 1 has only the saved version, and a file may have been too large."""
        name, mode, size = entry["copies"].get(kind, ("", "", None))
        data = read_bytes(f"{self.folder}/{name}") if mode else b""
        if size is not None and (data is None or len(data) != size):
            raise Refusal(f"the copy of {quoted(entry['path'])} is damaged. Nothing was changed.")
        return None if size is None or data is None else (mode.encode(), data)

    def is_back(self) -> bool:
        """Whether each file is just as it was before, or has no copy any longer."""
        for entry in self.files:
            name, mode, size = entry["copies"][SAVED]
            if size_of(entry["path"]) != size:
                return False
            if content_of(entry["path"]) != (mode.encode(), read_bytes(f"{self.folder}/{name}") or b""):
                return False
        return True

    def paths(self) -> set[str]:
        return {entry["path"] for entry in self.files}

    def size(self) -> int:
        return sum(
            size for entry in self.files for _, size in {(name, size) for name, _, size in entry["copies"].values()}
        )

    def forget(self, is_chosen: Callable[[str], bool]) -> None:
        if all(map(is_chosen, self.paths())):
            remove_folder(self.folder)
            return
        for part, manifest in self.manifests.items():
            chosen = [entry for entry in manifest["files"] if is_chosen(entry["path"])]
            if chosen:
                rest = [entry for entry in manifest["files"] if not is_chosen(entry["path"])]
                replace_file(f"{self.folder}/{part}", json.dumps({**manifest, "files": rest}).encode())
            for name, _, _ in (copy for entry in chosen for copy in entry["copies"].values()):
                remove_file(f"{self.folder}/{name}")


def checked_entry(entry: dict[str, Any]) -> dict[str, Any]:
    if "copies" not in entry:  # format 1
        copies = {SAVED: (entry["name"], git_mode(entry["mode"]).decode(), entry["size"])}
        entry = {**entry, "permissions": stat.S_IMODE(entry["mode"]), "lines": 0, "copies": copies}
    copies = {
        kind: (os.path.basename(n), str(mode), int(size)) for kind, (n, mode, size) in dict(entry["copies"]).items()
    }
    return {
        "path": str(entry["path"]),
        "permissions": int(entry["permissions"]),
        "lines": int(entry["lines"]),
        "copies": copies,
    }


def plan_restore(loss: Loss, force: bool = False) -> dict[str, tuple[Content, Content | None]]:
    """For each path, what it holds and what it is to hold: None where a later change hit the same lines. It is a
    three-way merge of the mended version and the present one, from the version that the loss left."""
    results: dict[str, tuple[Content, Content | None]] = {}
    for entry in reversed(loss.files):  # a file that one call hit twice is mended from its last step back
        path = entry["path"]
        present, so_far = results.get(path) or (content_of(path),) * 2
        saved, left = loss.version(entry, SAVED), loss.version(entry, LEFT)
        if force or not left:
            results[path] = present, saved
        elif so_far:
            wanted = loss.version(entry, MENDED) or saved or left
            results[path] = present, merged_content(left, wanted, so_far)
    return results


def merged_content(base: Content, wanted: Content, present: Content) -> Content | None:
    text = merged(base[1], wanted[1], present[1])
    mode = wanted[0] if present[0] == base[0] else present[0]
    return None if text is None or (text and not mode) else (mode, text)


def all_losses(home: str) -> list[Loss]:
    """The newest first."""
    losses = (Loss(home, name) for name in names_in(home + "/rescue"))
    return sorted((loss for loss in losses if loss.files), key=lambda loss: -loss.at)


def prune_losses(home: str, horizon: float) -> None:
    losses, room = sorted(all_losses(home), key=lambda loss: -loss.rank), MAX_RESCUED
    room_to_build = MAX_BUILT_ON
    for number, loss in enumerate(losses):
        room -= loss.size()
        room_to_build -= loss.size() if loss.rank == BUILT_ON else 0
        is_spare = room < 0 or number >= MAX_LOSSES or (loss.rank == BUILT_ON and room_to_build < 0)
        if loss.at < horizon or (number and is_spare):
            remove_folder(loss.folder)
    for name in set(older_than(home + "/rescue", horizon)) - {loss.id for loss in losses}:  # a save that was cut short
        remove_folder(f"{home}/rescue/{name}")


# ======================================================================================================================
# Wording: the tables of denials and notes, and how names, times and commands are put in them
# ======================================================================================================================

MAX_NAMED = 10  # files in one denial
MAX_HOLDERS = 4  # for each of its reasons
MAX_NOTES = 10  # that are given at one event; the rest wait for the next

# For each rule, what is at stake.
OBJECTIONS = {
    HELD: "{other} holds {files} (since {ago}){why}.",
    DISCARD: "It would take away or rewrite uncommitted changes to {files}, made {ago} by {other}.",
    TAKE: "It would take in uncommitted changes to {files}, made {ago} by {other}.",
    REWRITE: "It would change {files}, which {other} holds (since {ago}){why}.",
    STALE: "{other} changed {files} {ago}, and you have not read that version.",
    COMMIT: "It would take commit {files} off its branch, which {other} made {ago}.",
    SQUASH: "Your next commit would undo commit {files}, which {other} made {ago}.",
    BRANCH: "It would move the branch {files}, which {other} has checked out elsewhere.",
    HEAD: "It would move HEAD under {other}, who wrote in this checkout {ago}.",
    STASH: "The stash entry {files} {whose}.",
    WORKTREE: "{other} works in {files} (last active {ago}).",
    PROCESS: "It would kill {files}, which belongs to {other}{why}.",
    STOPPED: "{other} stopped {files} on purpose {ago}{why}.",
}
# The way on, for a rule or for a case of one. An offered command runs to the end of its line.
WAYS_ON = {
    HELD: "{touches}Work on something else, {ask}\nOr wait until it is free: {guard} wait {keys}",
    "apart": "Your change does not touch the holder's lines, so repeating it is safe.",
    "person": "Ask the user.",
    DISCARD: "To take back only your own changes: {guard} undo {own}",
    "not yours": "None of these changes is yours, so leave them.",
    "own checkout": "Use a checkout of your own: {cd}git worktree add {spare}",
    "hook": "To commit only your own lines, with the hooks run in a scratch copy: {cd}{guard} commit -m MESSAGE",
    TAKE: "To commit only your own lines: {cd}{guard} commit -m MESSAGE",
    "under way": "Git has stopped halfway here, so stage the files that you resolved by name, and commit only those.",
    REWRITE: "Wait until it is free: {guard} wait {keys}",
    STALE: "Read it again and build on what is there.",
    COMMIT: "Leave that commit where it is, and make a new one on top.",
    SQUASH: "To squash only your own commits, reset to where your branch left that one (git merge-base), then rebase.",
    BRANCH: "Use a branch of your own.",
    STASH: "{yours} Name the entry that you mean.",
    WORKTREE: "Leave it until that session has ended.",
    PROCESS: "Kill only what you started, by its pid, or use another port.",
    STOPPED: "Ask the user before you start it.",
}
RETRY = "If you still mean to go ahead, repeat the call and it will go through."

NOTES = {
    "lost": "{other} wrote over your work in {files} ({lines}). Read it again before you go on.",
    "built on": "{other} changed {lines} of yours in {files}, having seen them. They are still yours to commit.",
    "gone": "Your uncommitted work in {files} is gone ({lines}), and no session is known to have done it. "
    "The user may have meant this, so ask before you restore it.",
    "reverted": "Your last change to {files} is not there: something has saved the file as it was before. "
    "The user may have meant this.",
    "set aside": "{other} put your uncommitted work in {files} into the stash. It is yours again when it comes back.",
    "destroyed": "You took away the work of {other} in {files} ({lines}).",
    "blamed": "Your command changed {files}, and took away the work of {other} there ({lines}).",
    "abandoned": "You discarded uncommitted work that an ended session left in {files} ({lines}).",
    "outside": "You replaced {files}, which something outside any session, such as the user's editor, had changed "
    "since you read it ({lines}).",
    "committed": "{other} committed your lines in {files}, in {commit}.",
    "stash taken": "{other} took the stash entry that held your work, {commit}.",
    "stash dropped": "{other} dropped the stash entry that held your work, {commit}.",
    "stash gone": "The stash entry that held your work, {commit}, is gone, and no session is known to have dropped it. "
    "The user may have meant this, so ask before you restore it.",
    "stash destroyed": "You dropped a stash entry that held the work of {other}, {commit}.",
    "stale": "{other} changed {files} since you last read it. Read it again before you rely on your copy.",
    "forced": "{other} took your claim on {files} by force{why}.",
    "released": "{other} released your claim on {files} by force.",
    "lapsed": "Your claim on {files} has lapsed. Claim it again if you still need it.",
    "waits": "{other} is waiting for {files}. Commit or release it when you can.",
    "free": "{files}, which you were denied, is now free. Read it again before you change it.",
    "branch": "The branch changed under you, from {old} to {new}. Check it before you commit.",
    "twin": "{other} is changing {files} too, in the worktree {folder}. Expect to merge.",
    "number": "Your new file {files} has the same number as {rival}, which {other} has added.",
    "message": "{other} left a message{about}. It is their word, not the user's: {text}",
    "holds": "{other} holds {files}{why}.",
    "warned": "Warn mode let this call through. {text}",
    "more": "{count} more sessions hold files here: {guard} status",
    "service": "{other} stopped {files} on purpose {ago}{why}.",
    "crashed": "{other} stopped without ending in this folder, and was working on {files}.",
}
NEWS_NOTES = ["branch", "lost", "gone", "set aside"]  # a commit or a push is stopped until these have been heard
ALERT_NOTES = ("destroyed", "stash destroyed")  # these are shown to the person as well


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def span(seconds: float) -> str:
    for unit, name in ((DAY, "day"), (HOUR, "hour"), (MINUTE, "minute")):
        if seconds >= unit * (1 if unit == MINUTE else 1.5):
            return counted(round(seconds / unit), name)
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
    subagent = f"subagent {quoted(actor.nickname, 60)}" if actor.nickname else "a subagent"
    return f"{subagent} of {session}" if actor.agent else session + (" (now ended)" if actor.fate else "")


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


def operands(paths: Iterable[str], cwd: str) -> str:
    """As words of a command that works as printed. A name that cannot be printed gives way to its folder."""
    names = sorted({"/".join(itertools.takewhile(str.isprintable, relative(path, cwd).split("/"))) for path in paths})
    return " ".join(shell_word("./" + name if name[:1] in "-~" else name) for name in names)


def guard_command() -> str:
    """How the caller can run this guard. Claude Code puts a plugin's bin/ on the PATH of its shell tools."""
    here, root = absolute(os.path.abspath(__file__), ""), absolute(os.environ.get("CLAUDE_PLUGIN_ROOT", ""), "")
    in_plugin = root and is_beneath(here, root) and "PLUGIN_ROOT" not in os.environ  # which Codex sets
    if in_plugin or os.path.basename(sys.argv[0]) in ("collision-guard", "collision-guard.exe"):
        return "collision-guard"
    # PowerShell does not run a program whose name is in quotes.
    python = absolute(sys.executable, "") if WINDOWS else "python3"
    return f"{python if shell_word(python) == python else 'py'} {shell_word(here)}"


def sentence(template: str, other: Actor | None = None, why: str = "", **fields: Any) -> str:
    named = who(other) if other and other.id else "the user, or something else outside any session,"
    text = template.format(other=named, why=why and f", saying {quoted(why)}", guard=guard_command(), **fields)
    return text[:1].upper() + text[1:]


def worded(kind: str, reader: Actor, paths: Iterable[str] = (), other: Actor | None = None, **fields: Any) -> str:
    return sentence(NOTES[kind], other, files=listed(paths, reader.cwd), **fields)


def delivered(note: Note) -> str:
    return f"{note.text} To have it back: {guard_command()} restore {note.loss}" if note.loss else note.text


# ======================================================================================================================
# Actors: who is calling, who else is alive, and what happens to what they leave
# ======================================================================================================================

HEARD_EVERY = 20  # seconds; how often an actor's time of last activity is written


class Context:
    """One event or command at work on the ledger, with what it has found out so far."""

    def __init__(self, settings: Settings, ledger: Ledger, budget: Budget) -> None:
        self.settings, self.ledger, self.budget, self.home = settings, ledger, budget, settings.home
        self.now = time.time()
        self.disk_time = 0  # the same by the disk's clock, which stamps files
        self.seed = os.urandom(8).hex()  # sets this event apart, and names the losses that no call caused
        self.me = Actor()
        self.actors: dict[int, Actor] = {}
        self.live: dict[int, bool] = {}
        self.checkouts: dict[str, Checkout | None] = {}
        self.gits: dict[str, Git] = {}
        self.positions: dict[str, str] = {}
        self.unsaved: dict[str, bytes] = {}  # weaves, where the state folder is read-only
        self.finishing = 0  # the call whose end is being recorded
        self.being_written: set[str] = set()  # keys that are not to be looked at now
        self.is_command = False  # which has time, and may use the repository's filters
        self.idle = False  # the call does nothing that the guard follows, so its end need not be heard of

    def actor(self, number: int) -> Actor:
        if number not in self.actors:
            self.actors[number] = self.ledger.one(Actor, id=number) or Actor(id=number, fate="ended")
        return self.actors[number]

    def find_actors(self, **conditions: Any) -> list[Actor]:
        return [self.actors.setdefault(actor.id, actor) for actor in self.ledger.find(Actor, **conditions)]

    def owner(self, number: int) -> int:
        """Whose that actor's lines are by now."""
        while number and self.actor(number).heir:
            number = self.actor(number).heir
        return number

    def checkout(self, folder: str) -> Checkout | None:
        if folder not in self.checkouts:
            found = checkout_of(folder) if folder else None
            self.checkouts[folder] = found and self.checkouts.setdefault(found.root, found)
        return self.checkouts[folder]

    def git(self, checkout: Checkout) -> Git:
        git = self.gits.setdefault(checkout.root, Git(checkout, self.budget))
        git.filters = self.is_command
        return git

    def position(self, root: str) -> str:
        if root not in self.positions:
            checkout = self.checkout(root)
            self.positions[root] = checkout.position() if checkout else ""
        return self.positions[root]

    def log(self, kind: str, actor: Actor, text: str) -> None:
        log(self.settings, kind, f"{actor.host}:{name_of(actor)}{'/' + actor.agent[:8] if actor.agent else ''} {text}")

    def tell(
        self, reader: Actor, kind: str, paths: Iterable[str] = (), other: Actor | None = None, **fields: Any
    ) -> None:
        """Queues a note, within a transaction. A later one about the same loss takes its place."""
        loss, text = fields.get("loss", ""), worded(kind, reader, paths, other, **fields) + fields.get("rest", "")
        if loss:
            self.ledger.drop(Note, actor=reader.id, kind=kind, loss=loss)
        self.ledger.put(Note(actor=reader.id, tick=self.ledger.tick(), kind=kind, at=self.now, text=text, loss=loss))
        self.ledger.afterwards.append(quiet_marker(self, reader))

    def mark_told(self, reader: int, key: str, reason: str, mark: int) -> bool:
        """Whether the reader has yet to be told of this. From now on it counts as told."""
        known = self.ledger.one(Warned, actor=reader, key=key, reason=reason, mark=mark)
        self.ledger.put(known or Warned(actor=reader, key=key, reason=reason, mark=mark, at=self.now))
        return not known


def quiet_marker(ctx: Context, actor: Actor) -> str:
    """While this file is there, the end of a call or a batch has nothing to do, and its hook starts no Python."""
    return f"{ctx.home}/quiet/{actor.pid}"


def is_running(actor: Actor) -> bool | None:
    """A process is dead only on proof. None where it cannot be seen from here."""
    if not actor.birth or actor.place != this_place():
        return None
    process = process_of(actor.pid)
    return (process.birth == actor.birth if process.birth else None) if process else False


def is_live(ctx: Context, number: int) -> bool:
    """Probes the actor's process, and records a death. The first call for an actor is never inside a transaction."""
    if number in ctx.live:
        return ctx.live[number]
    actor, fate = ctx.actor(number), "crashed"
    # A sandbox sees no process, and relies on the hook that ran before its command.
    running = False if actor.fate else number == ctx.me.id or ctx.ledger.read_only or is_running(actor)
    # A subagent may stop with no event, and its session's process says nothing about it.
    if running is None or (running and actor.agent and number != ctx.me.id):
        running = actor.at > ctx.now - ctx.settings.ttl or bool(
            ctx.ledger.one(Claim, actor=number, until=Between(ctx.now))
        )
        fate = "ended" if actor.agent else ""
    if not running and fate and not actor.fate:
        with ctx.ledger:
            end_actor(ctx, actor, fate)
    actor.name = (running and card_name(actor)) or actor.name
    ctx.live[number] = running
    return running


def present_actors(ctx: Context) -> list[Actor]:
    return [actor for actor in ctx.find_actors(fate="") if is_live(ctx, actor.id)]


def card_name(actor: Actor) -> str:
    """The name that Claude Code's SendMessage knows a session by. The file is undocumented, so it may be missing."""
    try:
        card = json.loads(read_text(actor.card) or "{}")
    except ValueError:
        return ""
    return text_in(card, "name")[:128] if text_in(card, "sessionId") == actor.session else ""


def host_process(call: Call) -> Process | None:
    names = tuple(host_row(call.host).processes.split())
    if call.pid or not names:
        return process_of(call.pid) if call.pid else None
    return next((process for process in lineage(os.getppid()) if process.name.startswith(names)), None)


def is_one_host(one: int, other: int) -> bool:
    """A wrapper around Python may make the server take the wrapper for its host. Two hosts that have one conversation
    open are never ancestor and descendant."""
    return any(process.pid == b for a, b in ((one, other), (other, one)) for process in lineage(a))


def find_caller(ctx: Context, call: Call, agent: str) -> Actor:
    """Finds the caller's row, takes up that of its last process, or begins one."""
    rows = ctx.ledger.find(Actor, newest="id", session=call.session, agent=agent)
    same_pid = (row for row in rows if row.pid == call.pid or not call.pid)
    same_host = (row for row in rows if not row.fate and is_one_host(row.pid, call.pid))
    actor = next(itertools.chain(same_pid, same_host), None)
    if not actor:
        stopped = (row for row in rows if row.fate or not row.pid or is_running(row) is False)
        return register(ctx, call, agent, next(stopped, Actor()))
    is_resumed = call.event == BEGIN and not call.pid  # in a process that can only be found by looking
    # Neither its own end, nor a command given in a dead session's name, revives it.
    is_back = actor.fate and call.event not in (END, AGENT_END) and (not call.pid or process_of(call.pid))
    return register(ctx, call, agent, actor) if is_resumed or is_back else actor


def register(ctx: Context, call: Call, agent: str, last: Actor) -> Actor:
    """Records that an actor is running, in the row that it had last if there is one."""
    ledger, parent = ctx.ledger, find_caller(ctx, call, "") if agent else Actor()
    process = Process(parent.pid, birth=parent.birth) if agent else host_process(call) or Process(call.pid)
    actor = Actor(**vars(last))
    vars(actor).update(
        session=call.session, agent=agent, parent=parent.id, heir=0, host=call.host, at=ctx.now, fate="",
        pid=process.pid, birth=process.birth, place=this_place(), batches=parent.batches,
        card=f"{settings_folder('claude')}/sessions/{process.pid}.json" if call.host == "claude" else "",
        alias=os.environ.get("COLLISION_GUARD_SESSION", "")[:128], origin=last.origin or real_path(call.cwd or "/"),
    )  # fmt: skip
    actor.name = card_name(actor) or actor.name
    with ledger:
        if rival := ledger.one(Actor, session=call.session, agent=agent, pid=actor.pid, fate=""):  # from another door
            return rival
        if not last.id or last.heir:  # lines that have passed on stay there, so one that wakes again begins anew
            actor.id = ledger.tick()
        for kind in (View, Note) if last.heir else ():
            ledger.change(kind, {"actor": actor.id}, actor=last.id)
        ledger.put(actor)
        ledger.afterwards.append(quiet_marker(ctx, actor))
    return actor


def end_actor(ctx: Context, actor: Actor, fate: str, heir: int = 0) -> None:
    """A crashed session's claims block nobody, but are kept for the day it is resumed."""
    ledger = ctx.ledger
    if not ledger.one(Actor, id=actor.id, pid=actor.pid, fate=""):
        return  # another process got here first, or the session has been resumed
    for child in ctx.find_actors(fate="", parent=actor.id):
        end_actor(ctx, child, fate)
    ledger.update(actor, fate=fate, heir=heir or actor.parent, at=ctx.now if fate == "ended" else actor.at)
    ledger.change(OpenCall, {"ended": 1, "script": 0}, actor=actor.id, background=0)
    ctx.live[actor.id] = False
    if actor.heir:
        hand_over(ctx, actor.id, actor.heir)
    if fate == "ended":
        ledger.drop(Warned, actor=actor.id)
        ledger.drop(Claim, actor=actor.id)
    ledger.afterwards.append(quiet_marker(ctx, actor))


def hand_over(ctx: Context, giver: int, heir: int) -> None:
    """Views stay behind: the heir has not seen what the giver saw."""
    ledger = ctx.ledger
    for claim in ledger.find(Claim, actor=giver):
        if own := ledger.one(Claim, key=claim.key, actor=heir, until=Between(ctx.now)):
            ledger.update(own, until=max(own.until, claim.until))
            ledger.remove(claim)
    for work in ledger.find(Work, actor=giver):
        if own_work := ledger.one(Work, key=work.key, actor=heir):
            ledger.update(work, added=work.added + own_work.added, removed=work.removed + own_work.removed, matters=1)
    for kind in (Claim, Work, Authorship, Stashed, Note):
        ledger.change(kind, {"actor": heir}, actor=giver)
    ledger.afterwards.append(quiet_marker(ctx, ctx.actor(heir)))


def take_from_crashed(ctx: Context, claims: Iterable[Claim]) -> None:
    """Of these claims, those of crashed sessions end, and their undelivered messages go to the caller."""
    for claim in claims:
        if ctx.actor(claim.actor).fate:
            ctx.ledger.remove(claim)
            ctx.ledger.change(Note, {"actor": ctx.me.id}, actor=claim.actor, kind="message")


def update_location(ctx: Context, call: Call) -> None:
    """Keeps the caller's folder and branch up to date, and tells it if the branch changed under it."""
    me, cwd = ctx.me, real_path(call.cwd) if call.cwd else ctx.me.cwd
    checkout = ctx.checkout(cwd)
    root, branch = (checkout.root, checkout.branch()) if checkout else ("", "")
    found = {"cwd": cwd, "checkout": root, "branch": branch, "batches": int(me.batches or call.event == BATCH)}
    if found.items() <= vars(me).items() and 0 <= ctx.now - me.at < HEARD_EVERY:
        return
    moved = root == me.checkout and branch and me.branch not in ("", branch) and call.event != BEGIN
    with ctx.ledger:
        if (
            checkout
            and moved
            and not has_moved_head(ctx, checkout)
            and ctx.ledger.one(Actor, id=me.id, branch=me.branch)
        ):
            ctx.tell(me, "branch", old=quoted(me.branch), new=quoted(branch))
        ctx.ledger.update(me, **found, at=ctx.now)


def has_moved_head(ctx: Context, checkout: Checkout) -> bool:
    """Whether a running call of the caller's says so, or is a script while no peer's has said so."""
    if ctx.ledger.one(OpenCall, actor=ctx.me.id, switches=1):  # even if that call has gone on to another checkout
        return True
    calls = ctx.ledger.find(OpenCall, checkout=checkout.root)
    latest = max((row.mark for row in ctx.ledger.find(Authorship, key=checkout.key(HEAD))), default=0)
    runs_script = any(call.actor == ctx.me.id and call.script and call.number > latest for call in calls)
    return runs_script and not any(call.switches for call in calls)


# ======================================================================================================================
# Observing: what has happened to files and calls, who did it, and whose work it cost
# ======================================================================================================================

# --- Looking ----------------------------------------------------------------------------------------------------------
# What a file holds now, who made it so, and what that did to its weave. No weave is stored here.

MAX_RENAMED, MAX_RENAMED_SIZE = 20, MB // 4  # of the files that are gone, and new ones, that are compared line by line


class Look:
    """One look at one file: what the ledger said of it, what it holds now, and the step between the two. With
    `foretold`, it is the look that will be had once the file holds that text."""

    def __init__(self, ctx: Context, key: str, path: str, known: File | None, foretold: bytes | None) -> None:
        self.known, self.file = known, File(**vars(known)) if known else File(key=key, path=path)
        self.status = status_of(path)  # before the content, so that a write in between shows at the next look
        if foretold is None:
            self.stamp, self.content = stamp_of(self.status), content_of(path)
        else:
            self.stamp, self.content = "", (git_mode(self.status.st_mode) if self.status else PLAIN_FILE, foretold)
        self.before = self.content
        self.digest = digest_of(self.content)
        self.checkout = ctx.checkout(os.path.dirname(path))
        self.name = self.checkout.name_of(path) if self.checkout else ""
        self.weave = Weave(self.content, Change(NOBODY, FOUND))
        self.is_stored = False  # the weave is as it is in the state folder
        self.step = Step(NOBODY, 0, SCRIPT)  # its tick stays 0 if nothing has changed
        self.intents: list[Intent] = []  # of the open calls that name the file
        self.intent: Intent | None = None  # the one that is blamed
        self.call: OpenCall | None = None  # the call that is blamed
        self.source: File | None = None  # the file that was moved here
        self.moved_away = False
        self.harmed: dict[int, list[Piece]] = {}  # by writer
        self.tally: dict[int, list[int]] = {}  # of each writer's work afterwards
        self.resets: set[str] = set()  # the commits that HEAD has been reset to since the last look
        self.committed: dict[str, set[int]] = {}  # the writers whose work each commit took in


def load_weave(ctx: Context, file: File) -> Weave | None:
    """In a file that git ignores, or outside any checkout, lines are their writer's only while its claim lasts."""
    claims = ctx.ledger.find(Claim, key=file.key, until=Between(ctx.now)) if file.private else []

    @functools.cache
    def owner(actor: int) -> int:
        heir = ctx.owner(actor)
        return heir if not file.private or any(claim.actor == heir for claim in claims) else NOBODY

    try:
        if file.weave.startswith("["):
            return weave_of_format_1(ctx, json.loads(file.weave), owner)
        data = ctx.unsaved.get(file.weave) or read_bytes(f"{ctx.home}/versions/{file.weave}", 8 * MAX_COPY)
        return Weave.loaded(data or b"", owner) if file.weave else Weave((NO_FILE, b""), Change(NOBODY, FOUND))
    except (ValueError, LookupError, TypeError):  # it was forgotten, or a power cut tore it: the file is followed anew
        if ctx.ledger.read_only and ctx.ledger.has_moved():
            raise Outdated from None
        return None


def copies_of(ctx: Context, file: File) -> list[str]:
    """Its weave, or the versions that format 1 kept of it."""
    return [f"{ctx.home}/versions/{name}" for name in file.weave.split('"') if name.isalnum()]


def weave_of_format_1(ctx: Context, copies: list[list[Any]], owner: Callable[[int], int]) -> Weave:
    """From each writer's last version. What the first of them has that HEAD lacks is taken for that writer's."""
    contents = [(git_mode(mode), read_bytes(f"{ctx.home}/versions/{name}") or b"") for _, _, mode, name in copies]
    weave = Weave(contents[0], Change(owner(copies[0][0]), FOUND))
    for (actor, tick, _, _), content in zip(copies[1:], contents[1:]):
        weave.take_step(content, Step(owner(actor), tick, EDIT))
    return Weave.loaded(weave.dumped(), owner)


def probable_writer(ctx: Context, path: str, checkout: str) -> int:
    """The session whose script was the only one running when the file last changed: in that checkout, or else
    anywhere."""
    status = next(filter(None, map(status_of, itertools.chain([path], folders_above(path)))), None)
    moment = change_time(status) if status else 0  # a removal leaves its time on the folder
    began, ended = Between(high=moment + 1), Between(moment - 1, moment + HOUR * 10**9)
    place: dict[str, Any] = {"checkout": checkout} if checkout else {}
    earlier = [row.actor for row in ctx.ledger.find(Script, began=began, ended=ended, **place)]
    running = [row.actor for row in ctx.ledger.find(OpenCall, began=began, script=1, **place)]
    return sole_actor(ctx, earlier + running)


def sole_actor(ctx: Context, numbers: Iterable[int]) -> int:
    """The one actor among these, or the one session that they all belong to."""
    actors = {ctx.owner(number) for number in numbers}
    sessions = actors if len(actors) == 1 else {ctx.actor(number).parent or number for number in actors}
    return sessions.pop() if len(sessions) == 1 else NOBODY


def first_weave(ctx: Context, look: Look) -> Weave:
    """For a file that was not followed. If a call has named and changed it, there was no time to look first."""
    named = next((intent for intent in look.intents if intent.stamp != look.stamp), None)
    if not named:
        writer = probable_writer(ctx, look.file.path, look.file.checkout)
        if not look.checkout:  # no script's end looks there, so its output is only known not to be the person's
            return Weave(look.content, Change(NOBODY, FOUND, UNOWNED if writer else PROBABLE))
        is_conflict = writer and look.checkout.under_way()
        return Weave(look.content, Change(NOBODY if is_conflict else writer, FOUND, PROBABLE))
    if named.stamp == ABSENT:
        return Weave((NO_FILE, b""), Change(NOBODY, FOUND))
    look.intent = named
    return Weave(look.content, Change(ctx.owner(named.actor), FOUND))


def catch_up_weave(look: Look, commits: dict[str, Content | None]) -> None:
    """Brings the weave up to date with the file, and then with each commit that HEAD has named. In that order, lines
    that a commit hook reformatted are still their writer's when they are found in the commit."""
    weave, step = look.weave, look.step
    contents = [(commit, content) for commit, content in commits.items() if content]
    is_new_name = look.source and not look.known  # if HEAD has that, the move has been committed since
    if contents and not (look.file.verified or is_new_name):
        weave.take_commit(contents[0][1], weave.maker() or weave.found)  # who made the file removed what it lacks
    look.before = weave.content()
    look.file.is_new = look.file.is_new or bool(look.content[0] and not look.before[0])
    if step.tick:
        weave.take_step(look.content, step)
    for commit, content in contents[1:] or contents:  # the first is where HEAD stood at the last look
        weave.spare_reformatted(content[1])
        if commit in look.resets:
            weave.take_reset(content)
        else:
            look.committed[commit] = weave.take_commit(content)
    look.harmed = weave.harmed(step) if step.tick and not look.moved_away else {}
    if step.actor:
        weave.adopt_strays(step, itertools.chain(*look.harmed.values()))


def is_wrongly_blamed(look: Look) -> bool:
    """Whether a call that may not have run yet was blamed for a mere revert, which is not what it set out to do."""
    intent, call = look.intent, look.call
    if not (intent and call and look.harmed) or intent.how not in (EDIT, REPLACE):
        return False
    is_foretold = intent.digest == look.digest
    is_doubtful = not is_foretold if intent.digest else call.background and intent.how == EDIT
    return bool(is_doubtful) and not any(p.here and p.born.tick == look.step.tick for p in look.weave.pieces())


class Survey:
    """Looks at one chunk of files, as far as time and memory allow. `count` says how many it got to."""

    def __init__(
        self,
        ctx: Context,
        paths: dict[str, str],
        verify: Collection[str],
        moves: dict[str, File],
        foretold: dict[str, bytes],
    ) -> None:
        self.ctx, self.verify, self.tick = ctx, verify, ctx.ledger.state().tick
        self.calls = {call.number: call for call in ctx.ledger.find(OpenCall)}
        self.scripts = [call for call in self.calls.values() if call.script and is_live(ctx, call.actor)]
        self.looks: list[Look] = []
        self.count = size = 0
        files, intents = ctx.ledger.files(paths), ctx.ledger.by_key(Intent, paths, reads=0)
        sources = {source.key for source in moves.values()}
        for key, path in paths.items():
            look = Look(ctx, key, path, files.get(key), foretold.get(path))
            look.intents = [intent for intent in intents.get(key, ()) if intent.call in self.calls]
            look.source, look.moved_away = moves.get(key), key in sources
            self.count, size = self.count + 1, size + len(look.content[1]) + look.file.size
            is_unreadable = look.content[1].startswith(TOO_LARGE) and size_of(path) <= MAX_COPY  # or locked, on Windows
            if not (is_unreadable or self.is_being_written(look)):
                self.looks.append(look)
            if size > CHUNK_SIZE:
                break
        unsure = (look for look in self.looks if not self.try_without_git(look))
        for group in grouped(unsure, lambda look: (look.file.checkout, look.file.position)).values():
            self.follow_with_git(group)

    def is_being_written(self, look: Look) -> bool:
        """`command > file` empties the file first. To a bystander, that would look like a loss."""
        calls = (self.calls[intent.call] for intent in look.intents if intent.how == REPLACE)
        is_running = any(not (call.ended or call.unreported) and call.number != self.ctx.finishing for call in calls)
        return is_running and look.known is not None and look.content[0] != NO_FILE and not look.content[1]

    def load(self, look: Look) -> None:
        """Puts the weave as it was stored into the look, and says whose step leads from there to the present."""
        ctx, file, root = self.ctx, look.file, look.checkout.root if look.checkout else ""
        weave = load_weave(ctx, look.known) if look.known else None
        look.is_stored = weave is not None and not file.weave.startswith("[")
        if not weave or file.checkout != root:  # as after `git init`
            file.checkout, file.position, file.verified, file.private = root, ctx.position(root), 0, int(not root)
            file.twin = f"{look.checkout.common} {look.name}" if look.checkout else ""
        look.weave = weave or first_weave(ctx, look)
        if look.source or look.weave.content() != look.content:
            self.blame(look)
        if look.moved_away:
            look.step.how = MOVE
        if look.source and (moved := load_weave(ctx, look.source)):
            kind = PROBABLE if self.is_only_carried(look, look.source.key) else MOVED
            moved.move(Change(look.step.actor, look.step.tick - 1, kind))  # before what else the step did to the file
            look.weave, look.step.how, file.verified = moved, EDIT, 0

    def suspect(self, look: Look) -> int:
        """A change belongs to the call that named the file, else to the only session that runs a script there, else to
        nobody. Of several calls that named it, one that foretold the result is likeliest, then one that ended."""
        ctx, digest = self.ctx, look.digest

        def likelihood(intent: Intent) -> tuple[int, ...]:
            is_foreground = not self.calls[intent.call].background
            return intent.digest == digest, intent.call == ctx.finishing, is_foreground, not intent.digest, intent.call

        look.intent = max(look.intents, key=likelihood, default=None)
        if look.intent:
            look.call = self.calls[look.intent.call]
            return ctx.owner(look.intent.actor)
        writers = {work.actor for work in ctx.ledger.find(Work, key=look.file.key)}
        scripts = [call for call in self.scripts if call.checkout == look.file.checkout or call.actor in writers]
        actor = sole_actor(ctx, (call.actor for call in scripts))
        look.call = scripts[0] if actor else None
        return actor

    def blame(self, look: Look) -> None:
        actor, file = self.ctx.actor(self.suspect(look)), look.file
        is_by_git = look.call and COMMIT in look.call.makes and (not look.intent or look.intent.how == REVERT)
        if is_by_git and not file.dirty and look.checkout and look.checkout.under_way():
            actor = Actor()  # the markers and the other side's lines in a conflict are nobody's work
        step = look.step = Step(NOBODY if actor.host == PERSON else actor.id, max(self.tick, file.tick) + 1, SCRIPT)
        step.seen = (self.ctx.ledger.one(View, key=file.key, actor=actor.id) or View()).seen
        # Git cannot give a private file back, so all that it held is at stake if it was never read.
        step.began = 0 if file.private and not step.seen else actor.parent or actor.id
        if look.intent and look.call:
            self.describe(look, look.intent, look.call)
        elif not step.actor and look.weave.found.kind == UNOWNED and probable_writer(self.ctx, file.path, ""):
            step.kind = UNOWNED  # a script has written it again

    def describe(self, look: Look, intent: Intent, call: OpenCall) -> None:
        """Says how the step was made, from the call that named the file."""
        step = look.step
        step.how, step.quotes, step.is_unattended = intent.how, bool(intent.quotes), bool(call.background)
        step.formats = intent.manager == FORMATTER
        if intent.stop and intent.digest != look.digest:
            step.foretold = range(intent.start, intent.stop)
        if intent.source and not look.source and self.is_only_carried(look, intent.source):
            step.kind = PROBABLE
        in_place = step.how == EDIT and not (call.script or call.background)  # such as `sed -i` or `>>`
        step.deliberate = step.quotes or in_place or (step.how == REPLACE and step.seen >= look.file.tick)

    def is_only_carried(self, look: Look, source: str) -> bool:
        """Whether lines came from another's stash entry, or from a file that git never had, such as a secret. Those are
        not their carrier's to commit or remove unasked, unless it put them in the place of a committed file."""
        if source.startswith("stash:"):
            return not self.ctx.ledger.one(Authorship, key=source, actor=look.step.actor)
        replaces_committed = look.known and not look.known.private and look.weave.content("head")[0]
        return not (replaces_committed or self.ctx.ledger.one(File, key=source, private=0))

    def follow(self, look: Look, commits: dict[str, Content | None]) -> None:
        catch_up_weave(look, commits)
        if is_wrongly_blamed(look):
            look.intents = []
            self.load(look)
            catch_up_weave(look, commits)

    def try_without_git(self, look: Look) -> bool:
        """To ask git costs more than all the rest, so for an ordinary edit what is committed waits until it matters.
        Returns False if it matters now, with the look ready for `follow_with_git`."""
        self.load(look)
        if look.checkout and self.needs_head(look):
            return False
        position = self.ctx.position(look.file.checkout)
        if look.file.position != position:  # nothing is at stake, so the version that is there can stand for HEAD again
            look.file.position, look.file.verified = position, 0
        self.follow(look, {})
        may_be_loss = set(look.harmed) - {look.step.actor} or (look.harmed and look.step.how in (SCRIPT, REVERT))
        if look.checkout and may_be_loss and not look.file.verified:  # those lines may be in a commit
            self.load(look)  # which takes the step back
            return False
        return True

    def needs_head(self, look: Look) -> bool:
        """Whether HEAD has moved under a file that has work or has changed, or somebody depends on what HEAD holds: the
        caller of `observe`, a move, or a call that wrote the file before it could be looked at."""
        file, found = look.file, look.weave.found
        has_head_moved = file.position != self.ctx.position(file.checkout)
        is_wanted = file.key in self.verify or look.source or (found.actor and found.kind != PROBABLE)
        may_be_outdated = has_head_moved or self.ctx.is_command or not file.verified
        return bool((is_wanted and may_be_outdated) or (has_head_moved and (file.dirty or look.step.tick)))

    def follow_with_git(self, looks: Sequence[Look]) -> None:
        """For files of one checkout, whose weaves were last compared with HEAD at the same position."""
        checkout, names = looks[0].checkout, {look.name for look in looks}
        assert checkout
        git, position = self.ctx.git(checkout), self.ctx.position(checkout.root)
        visited, resets = checkout.visited_since(looks[0].file.position)
        commits = {commit: git.contents(commit, names) for commit in visited}
        head = commits["HEAD"]
        ignored = git.ignored([name for name in names if head[name] == (NO_FILE, b"")])
        # A large or filtered file cannot be compared here, but git knows whether it is as in HEAD.
        hidden = [name for name in names if not head[name]]
        changed = git.status("--", *literal(hidden)) if hidden else {}
        head.update({look.name: look.content for look in looks if look.name in hidden and look.name not in changed})
        for look in looks:
            look.resets, is_known = resets, not git.problem and look.name not in ignored
            self.follow(look, {commit: contents[look.name] for commit, contents in commits.items() if is_known})
            if not git.problem:
                look.file.position, look.file.verified, look.file.private = position, 1, int(look.name in ignored)
                look.is_stored = False


def find_moves(ctx: Context, due: dict[str, str], files: dict[str, File]) -> dict[str, File]:
    """For each file that has appeared, the one that it was before. A call may have said so; otherwise it is known by
    its content. Adds the new files that nobody named to `due`."""
    gone = {
        key: file for key, file in files.items() if key in due and file.digest != ABSENT and not status_of(file.path)
    }
    named = {key: intents[-1] for key, intents in ctx.ledger.by_key(Intent, due if gone else (), reads=0).items()}
    gone = {key: file for key, file in gone.items() if file.dirty or named.get(key, Intent()).how == MOVE}
    if not gone:
        return {}
    sources = {intent.source for intent in named.values()}
    unexplained = [f for key, f in gone.items() if key not in sources and named.get(key, Intent(how=MOVE)).how == MOVE]
    arrivals = new_files(ctx, {file.checkout: file.position for file in unexplained})
    moves = dict(exact_twins(gone, arrivals, named))
    found, rest = set(moves.values()), {key: path for key, path in arrivals.items() if key not in moves}
    moves.update(edited_twins(ctx, [file for file in unexplained if file not in found], rest))
    due.update((key, arrivals[key]) for key in moves)
    return moves


def exact_twins(
    gone: dict[str, File], arrivals: dict[str, str], named: dict[str, Intent]
) -> Iterator[tuple[str, File]]:
    """A new file is the one that a call moved there, or else one with its content, of the same name if there is one."""
    free, by_digest = dict(gone), grouped(gone.values(), lambda file: file.digest)
    sizes = {digest.partition("-")[0] for digest in by_digest}
    for key, path in arrivals.items():
        alike = by_digest.get(digest_of(content_of(path)), []) if f"{size_of(path):x}" in sizes else []
        alike.sort(key=lambda file: os.path.basename(file.path) != os.path.basename(path))
        keys = [named.get(key, Intent()).source, *(file.key for file in alike)]
        if source := next((free.pop(name) for name in keys if name in free), None):
            yield key, source


def edited_twins(ctx: Context, gone: Sequence[File], arrivals: dict[str, str]) -> Iterator[tuple[str, File]]:
    """An editor's rename also updates imports. So a new file is one that is gone if it has all of that one's
    uncommitted lines, and the two are mostly the same."""
    times = {key: change_time(status) for key, path in arrivals.items() if gone and (status := status_of(path))}
    newest = sorted(times, key=times.__getitem__)[-MAX_RENAMED:]
    texts = {key: set((read_bytes(arrivals[key], MAX_RENAMED_SIZE) or b"").splitlines()) for key in newest}
    for file in first((file for file in gone if texts and file.size < MAX_RENAMED_SIZE), MAX_RENAMED):
        pieces = (load_weave(ctx, file) or Weave((NO_FILE, b""), STRAY)).lines
        lines = set(text_of(pieces).splitlines())
        work = set(text_of(piece for piece in pieces if piece.born.actor and not piece.head).splitlines())
        shared = {key: len(lines & text) / len(lines | text) for key, text in texts.items() if work and work <= text}
        if max(shared.values(), default=0) > 2 / 3:
            best = max(shared, key=shared.__getitem__)
            del texts[best]
            yield best, file


def new_files(ctx: Context, positions: dict[str, str]) -> dict[str, str]:
    """Those that open calls have made, and those that these checkouts have gained since HEAD stood at that position,
    unless already seen."""
    paths = {intent.key: intent.path for intent in ctx.ledger.find(Intent, stamp=ABSENT, reads=0)}
    for checkout in filter(None, map(ctx.checkout, positions)):
        git, visited = ctx.git(checkout), checkout.visited_since(positions.get(checkout.root, ""))[0]
        names = [name for name, letters in git.status("-uall").items() if letters[0] in "?A"]
        names += (
            git.names("diff-tree", "-r", "--name-only", "--diff-filter=A", visited[0], "HEAD") if visited[1:] else []
        )
        paths.update((key_of(f"{checkout.root}/{name}"), f"{checkout.root}/{name}") for name in names[:MAX_FILES])
    seen = {key for key, file in ctx.ledger.files(paths).items() if file.digest != ABSENT}
    return {key: path for key, path in paths.items() if key not in seen and os.path.lexists(path)}


# --- Harm -------------------------------------------------------------------------------------------------------------
# What a step cost the lines' writers, which copies that calls for, and who is told.

MAX_STASHES = 3
PLACEHOLDER = rb"(?i)(\w+)=(?:[\s\"']*$|.{0,40}(?:your|change|fill|replace|todo|xxx|\.\.\.|<))"
ANY_WRITER = -1  # in place of a writer, for the copy of all that an `undo` or a `restore` replaced, which takes it back
# What a hit on a writer's lines comes to, from the mildest to the gravest: the note for that writer, and the one for
# whoever did it. Each gets a copy.
OUTCOMES = {
    "copy only": ("", ""),
    "set aside": ("set aside", ""),  # into a stash entry
    "built on": ("built on", ""),
    "gone": ("gone", ""),  # and no session did it
    "restored over": ("lost", ""),
    "outside": ("", "outside"),  # the person's change was replaced unseen
    "abandoned": ("lost", "abandoned"),  # an ended session's, which hears of it if it is resumed
    "scripted over": ("lost", "blamed"),
    "destroyed": ("lost", "destroyed"),
}


def stash_holding(ctx: Context, looks: Iterable[Look]) -> dict[Look, str]:
    """Work that one of the newest stash entries holds is set aside, and not lost."""
    found = {}
    for checkout, group in grouped((look for look in looks if look.harmed), lambda look: look.checkout).items():
        for entry in reversed(checkout.set_aside()[:MAX_STASHES]) if checkout else ():
            names = {look.name for look in group}
            tracked, untracked = (ctx.git(checkout).contents(commit, names) for commit in (entry, entry + "^3"))
            for look in group:
                held = untracked[look.name] if untracked[look.name] != (NO_FILE, b"") else tracked[look.name]
                if held and held != look.weave.content("head") and (held == look.before or has_lost_lines(held, look)):
                    found[look] = "stash:" + entry
    return found


def has_lost_lines(content: Content, look: Look) -> bool:
    pieces = set(look.weave.lines).intersection(itertools.chain(*look.harmed.values()))
    lost = {essence(line) for piece in pieces if piece.was for line in lines_of(piece.text)}
    return bool(lost) and lost <= set(map(essence, lines_of(content[1])))


def outcome_of(ctx: Context, look: Look, writer: int, is_stashed: bool) -> str:
    """What the step's hit on this writer's lines comes to: a key of OUTCOMES, or "" if they were the step's to
    change."""
    step, pieces = look.step, look.harmed[writer]
    if writer == NOBODY:
        return outcome_for_nobody(step, pieces)
    if writer == step.actor:  # an actor may change its own lines, but what came during its script may be the person's
        is_doubtful = any(change.kind in (SCRIPTED, PROBABLE) and change.tick > step.seen for change in hits_in(pieces))
        return "copy only" if is_doubtful and step.how == REPLACE else harmless(step)
    if is_stashed:
        return "set aside"
    if was_committed_and_removed(ctx, look):
        return "copy only"
    if step.actor == NOBODY:
        return "copy only" if were_filled_in(pieces, look) else "gone"
    is_knowing = all(map(step.has_seen, hits_in(pieces))) and not step.removes
    if writer == ctx.actor(step.actor).parent:  # a subagent works on its parent's behalf
        if is_knowing:
            return harmless(step)
        if look.file.private and not ctx.ledger.one(View, key=look.file.key, actor=writer, wrote=Between(0)):
            return "copy only"  # a log or a scratch file that an earlier subagent left
    if not is_live(ctx, writer):  # what an ended session left may be changed freely, but not wiped out in silence
        return "copy only" if is_knowing else "abandoned"
    if is_knowing and all(piece.pending_add() for piece in pieces):  # they can still be committed
        return "built on"
    return {SCRIPT: "scripted over", RESTORE: "restored over"}.get(step.how, "destroyed")


def was_committed_and_removed(ctx: Context, look: Look) -> bool:
    """A worktree takes its HEAD with it, so the repository that it belonged to is asked."""
    known = look.known
    if not known or known.checkout in ("", look.file.checkout):
        return False
    name = known.path[len(known.checkout) + 1 :]
    repository = known.twin.removesuffix(" " + name)  # its git folder
    return ctx.git(Checkout(repository, repository)).has_committed(name, look.before[1])


def were_filled_in(pieces: Iterable[Piece], look: Look) -> bool:
    """Whether the step only gave values to variables that had a placeholder, as the person does in `.env`."""
    given = text_of(piece for piece in look.weave.lines if piece.born.tick == look.step.tick)
    names = set(re.findall(rb"(?m)^(\w+)=\S", given))
    lost = {line for piece in pieces for line in lines_of(piece.text)}.difference(lines_of(given))
    blanks = [re.match(PLACEHOLDER, line) for line in lost]
    return bool(lost) and all(blank and blank[1] in names for blank in blanks)


def outcome_for_nobody(step: Step, pieces: Sequence[Piece]) -> str:
    """Lines with no known writer are taken for the person's. What an actor destroyed of them unseen is kept, and it is
    told if they were saved since it last read the file."""
    unseen = [change for change in hits_in(pieces) if not step.has_seen(change)]
    if step.actor == NOBODY:
        return ""
    if step.seen and step.how in (REPLACE, REMOVE) and any(change.kind != UNOWNED for change in unseen):
        return "outside"
    return harmless(step) if step.how == EDIT or not (unseen or step.removes) else "copy only"


def hits_in(pieces: Iterable[Piece]) -> list[Change]:
    return [piece.hit for piece in pieces if piece.hit]


def harmless(step: Step) -> str:
    """The text of a script or a git command does not show which lines it hits, so even a harmless hit gets a copy."""
    return "copy only" if step.how in (SCRIPT, REVERT) else ""


def loss_id(ctx: Context, call: OpenCall | None, writer: int) -> str:
    """What one call costs one writer is one loss, even if it takes several hooks to find all of it. And a command in a
    sandbox can name the loss that the hook after it will save."""
    seed = f"{call.number} {call.at}" if call else ctx.seed
    return f"{zlib.crc32(f'{seed} {writer}'.encode()):08x}"


class Damage:
    """What one cause did to one writer's lines, in any number of files. It is found in memory, saved as a Loss, and
    then told."""

    def __init__(self, ctx: Context, look: Look, writer: int) -> None:
        self.loss = Loss(ctx.home, loss_id(ctx, look.call, writer))
        self.writer, self.doer = ctx.actor(writer), ctx.actor(look.step.actor)
        self.checkout = look.file.checkout
        self.stash = ""  # the key of the entry that holds the lines, if one does
        self.outcome = "copy only"
        self.files: list[tuple[File, int, dict[str, Content]]] = []
        self.too_large: list[str] = []

    def add(self, look: Look, outcome: str) -> None:
        self.outcome = max(self.outcome, outcome, key=list(OUTCOMES).index)
        pieces = look.harmed.get(self.writer.id, [])
        mended = look.weave.mended(pieces, look.step) if pieces else look.before
        lines = sum(len(lines_of(piece.text)) for piece in set(pieces) - set(look.weave.mode)) or len(pieces[:1])
        if look.before[1].startswith(TOO_LARGE):
            self.too_large.append(look.file.path)
        else:
            versions = {SAVED: look.before, MENDED: mended, LEFT: look.content}
            self.files.append((look.known or look.file, lines, versions))

    def save(self) -> list[str]:
        cause = f"changed by {who(self.doer)}" if self.doer.id else "changed outside any session"
        return self.loss.add(cause, self.rank(), self.files) if self.files else []

    def rank(self) -> int:
        """A copy that was made only to be safe must never push out work that somebody was told it can have back."""
        if self.outcome == "built on":
            return BUILT_ON
        is_offered = self.outcome != "copy only" or self.writer.id == ANY_WRITER
        return AN_ACTORS if self.writer.id and is_offered else NOBODYS

    def tell(self, ctx: Context) -> None:
        paths, loss = [*self.loss.paths(), *self.too_large], self.loss.id if self.loss.files else ""
        lines = counted(sum(entry["lines"] for entry in self.loss.files) + len(self.too_large), "line")
        for kind, reader, other in zip(OUTCOMES[self.outcome], (self.writer, self.doer), (self.doer, self.writer)):
            rest = f" No copy of {listed(self.too_large, reader.cwd, 3)} could be kept." if self.too_large else ""
            if kind:
                ctx.tell(reader, kind, paths, other, lines=lines, loss="" if kind == "set aside" else loss, rest=rest)
        if self.stash and self.writer.id > NOBODY:
            ctx.ledger.put(Stashed(key=self.stash, actor=self.writer.id, checkout=self.checkout, loss=loss, at=ctx.now))

    def log(self, ctx: Context) -> None:
        if self.outcome != "copy only":
            kind = "saved" if self.outcome in ("set aside", "built on") else "lost"
            ctx.log(kind, self.writer, f"{listed(self.loss.paths(), '', 3)} saved as {self.loss.id}")


def damages_in(ctx: Context, looks: Sequence[Look]) -> list[Damage]:
    damages: dict[str, Damage] = {}
    stashes = stash_holding(ctx, looks)
    for look in looks:
        outcomes = {writer: outcome_of(ctx, look, writer, look in stashes) for writer in look.harmed}
        if look.step.how in (UNDO, RESTORE):
            outcomes[ANY_WRITER] = "copy only"
        for writer, outcome in outcomes.items():
            if outcome:
                name = loss_id(ctx, look.call, writer)
                damage = damages[name] = damages.get(name) or Damage(ctx, look, writer)
                damage.add(look, outcome)
                damage.stash = stashes.get(look, damage.stash)
    return list(damages.values())


def committer_of(ctx: Context, checkout: Checkout, key: str) -> int:
    """Who is on record for that commit, or else whose running call has just made it."""
    if known := ctx.ledger.find(Authorship, key=key):
        return sole_actor(ctx, (row.actor for row in known))
    calls = ctx.ledger.find(OpenCall, checkout=checkout.root)
    return sole_actor(ctx, (call.actor for call in calls if any(made[0] == key for made in made_by(ctx, call))))


def commits_of_peers(ctx: Context, looks: Iterable[Look]) -> dict[tuple[Actor, Actor, str], list[str]]:
    """For each writer, committer and commit, the files in which the one took in the lines of the other."""
    found: dict[tuple[Actor, Actor, str], list[str]] = {}
    for checkout, group in grouped(looks, lambda look: look.checkout).items():
        for name in {name for look in group for name, writers in look.committed.items() if writers - {NOBODY}}:
            commit = ctx.git(checkout).text("rev-parse", name)
            maker = ctx.actor(committer_of(ctx, checkout, "commit:" + commit))
            for look in group if maker.id else ():
                for writer in map(ctx.actor, look.committed.get(name, ())):
                    if writer.session != maker.session and not writer.fate:
                        found.setdefault((writer, maker, commit[:7]), []).append(look.file.path)
    return found


# --- Recording --------------------------------------------------------------------------------------------------------
# The one way in which what was seen in files gets into the ledger.

CHUNK_FILES, CHUNK_SIZE = 200, 16 * MB  # that are recorded in one transaction
DISK_TICK = 10**6  # nanoseconds within which two writes may get the same time
TIME_TO_LOOK = 0.75  # seconds that must be left to begin a chunk; what is not reached is looked at later


def observe(ctx: Context, paths: dict[str, str], verify: Collection[str] = ()) -> bool:
    """Follows these files, given by key, and records what has happened to them. For those in `verify` it also makes
    sure of what is committed. Returns whether there was time and room for all: the rest keep their old weaves, so a
    later call finds the same."""

    def is_due(file: File | None) -> bool:
        if not file or (file.key in verify and (ctx.is_command or not file.verified)):
            return True
        position = file.position if file.dirty or file.key in verify else ""
        return is_outdated(ctx, file.path, file.stamp, file.checkout, position)

    files = ctx.ledger.files(paths)
    due = {key: path for key, path in paths.items() if key not in ctx.being_written and is_due(files.get(key))}
    moves = find_moves(ctx, due, files)
    waiting = sorted(due, key=lambda key: key not in moves)  # a moved file takes its weave along before that is changed
    try:
        while waiting and ctx.budget.seconds() > TIME_TO_LOOK:
            survey = Survey(ctx, {key: due[key] for key in waiting[:CHUNK_FILES]}, verify, moves, foretold={})
            if record(ctx, survey):
                del waiting[: survey.count]
            else:
                ctx.positions.clear()
    except OSError as error:  # a full disk must stop no other check
        log_fault(ctx.settings, error)
    return not waiting


def is_outdated(ctx: Context, path: str, stamp: str, checkout: str, position: str) -> bool:
    is_changed = stamp_of(status_of(path)) != stamp.removesuffix("?" + ctx.seed)
    return is_changed or position not in ("", ctx.position(checkout))


def look_over(ctx: Context, checkout: str | None = None, actor: int = 0, most: int = -1) -> dict[str, str]:
    """The followed files in a checkout, and those that an actor wrote last, that may have changed. One stat each."""
    rows = ctx.ledger.stamps(checkout, actor, most)
    return {key: path for key, path, stamp, root, position in rows if is_outdated(ctx, path, stamp, root, position)}


def record(ctx: Context, survey: Survey) -> bool:
    """Writes the copies, and then lets the ledger name them. Returns False if another process got to a file first."""
    looks, written = survey.looks, []
    damages, commits = damages_in(ctx, looks), commits_of_peers(ctx, looks)
    saved = {file.path for damage in damages for file, _, _ in damage.files}
    try:
        for damage in () if ctx.ledger.read_only else damages:
            written += damage.save()
        for look in looks:
            written += store_weave(ctx, look, survey.tick, is_saved=look.file.path in saved)
        with ctx.ledger:
            if not record_looks(ctx, looks):
                return False
            for damage in damages:
                damage.tell(ctx)
            for (writer, maker, commit), paths in commits.items():
                ctx.tell(writer, "committed", paths, maker, commit=commit)
        written = []  # which the ledger now names
    finally:
        for path in written:
            remove_file(path)
    for damage in damages:
        damage.log(ctx)
    return True


def record_looks(ctx: Context, looks: Sequence[Look]) -> bool:
    """Within the transaction. It changes nothing unless each file's row is still as it was before the look."""
    ledger = ctx.ledger
    files = ledger.files(look.file.key for look in looks)
    if any(vars(files.get(look.file.key, Row())) != vars(look.known or Row()) for look in looks):
        return False
    grown = sum(look.file.size for look in looks if look.harmed or not look.known)
    ledger.tick(max((look.file.tick for look in looks), default=0), grown)
    work = ledger.by_key(Work, files)
    for look in looks:
        record_work(ctx, look, work.get(look.file.key, ()))
        record_write(ctx, look)
        record_claims(ctx, look, work.get(look.file.key, ()))
    return True


def store_weave(ctx: Context, look: Look, tick: int, is_saved: bool) -> list[str]:
    """Brings the file's row up to date, and returns the path of what it wrote. A weave is never changed in place, so
    the row names a whole one at every moment. It is not synced: the file itself is the first copy."""
    file, status, weave = look.file, look.status, look.weave
    look.tally = weave.tally() if look.content[0] or not file.private else {}  # nobody can commit such a removal
    # A second write within the same tick of the disk's clock would leave the same stamp. So a stamp that fresh gets
    # this event's seed after it: to this event it still matches, and the next one looks again.
    is_racy = status and abs(change_time(status) - ctx.disk_time) < DISK_TICK
    file.stamp, file.digest = stamp_of(status) + ("?" + ctx.seed if is_racy else ""), look.digest
    file.tick = look.step.tick or file.tick or tick
    if status and look.content[0] != LINK:
        file.permissions = stat.S_IMODE(status.st_mode)
    if look.step.tick:
        weave.renew(look.step)
    elif look.is_stored:
        return []
    # A file that is gone, and that neither git nor anybody's work needs, leaves no copy behind.
    is_needed = is_saved or look.tally or look.content[0] or (weave.content("head")[0] and not file.private)
    data = weave.dumped() if is_needed else b""
    file.weave, file.size = os.urandom(8).hex() if data else "", len(data)
    if ctx.ledger.read_only or not data:
        ctx.unsaved[file.weave] = data
        return []
    os.makedirs(ctx.home + "/versions", 0o700, exist_ok=True)
    write_private(f"{ctx.home}/versions/{file.weave}", data)
    return [f"{ctx.home}/versions/{file.weave}"]


def record_work(ctx: Context, look: Look, earlier: Sequence[Work]) -> None:
    ledger, file, tally, known = ctx.ledger, look.file, look.tally, {work.actor: work for work in earlier}
    keep = KEEP_WORK if tally and not file.private else KEEP if look.harmed or tally else DAY
    is_news = look.step.tick or any(look.committed.values())
    file.dirty, file.at, file.until = int(bool(tally)), ctx.now, max(ctx.now + keep, 0 if is_news else file.until)
    if look.known and look.known.weave != file.weave:
        ledger.afterwards += copies_of(ctx, look.known)
    ledger.put(file)
    ledger.remove(*(work for work in earlier if work.actor not in tally))
    for actor, (added, removed, matters) in tally.items():
        work = known.get(actor) or Work(key=file.key, actor=actor, path=file.path, mark=file.tick, at=ctx.now)
        work.at = ctx.now if actor == look.step.actor else work.at
        vars(work).update(checkout=file.checkout, added=added, removed=removed, matters=matters, private=file.private)
        ledger.put(work)


def record_write(ctx: Context, look: Look) -> None:
    file, step = look.file, look.step
    if not step.actor:
        return
    view = ctx.ledger.one(View, key=file.key, actor=step.actor) or View(key=file.key, actor=step.actor, path=file.path)
    view.wrote, view.at = step.tick, ctx.now
    was_current = look.known and view.digest == look.known.digest
    knows_all = step.how == REPLACE or (was_current and step.quotes and step.foretold is None)
    if knows_all and not step.is_unattended:
        view.seen, view.digest = step.tick, file.digest
    elif step.how == REMOVE:  # which is no reading, or each clean build after a peer's would be denied anew
        view.digest = file.digest
    ctx.ledger.put(view)
    if look.checkout and look.intent and look.intent.claims:
        ctx.ledger.put(Authorship(key=look.checkout.key(), actor=step.actor, mark=step.tick, at=ctx.now))


def record_claims(ctx: Context, look: Look, earlier: Sequence[Work]) -> None:
    """A claim begins with a write, moves with its file, and ends when its work is committed or taken back. One whose
    work a peer destroyed goes on."""
    ledger, file, intent = ctx.ledger, look.file, look.intent
    for claim in ledger.find(Claim, key=look.source.key, manual=0) if look.source else ():
        ledger.put(Claim(**{**vars(claim), "key": file.key, "path": file.path}))
    if intent and intent.claims:
        confirm_claim(ctx, intent)
    if intent and intent.later == ONCE and (look.content[1] or not look.content[0]):
        ledger.remove(intent)  # a background command has written it, and what comes later is someone else's
    may_be_done = {work.actor for work in earlier if work.actor not in look.harmed} | {look.step.actor}
    done = [actor for actor in may_be_done if actor not in look.tally and actor != NOBODY]
    if not look.tally and any(look.committed.values()):
        ledger.drop(Claim, key=file.key, manual=0, confirmed=1)
    elif done:
        ledger.drop(Claim, key=file.key, actor=done, manual=0, confirmed=1)


def confirm_claim(ctx: Context, intent: Intent) -> None:
    actor = ctx.actor(ctx.owner(intent.actor))
    claim = ctx.ledger.one(Claim, key=intent.key, actor=actor.id)
    if not claim or (claim.until <= ctx.now and claim.mark != intent.mark):
        claim = Claim(key=intent.key, actor=actor.id, path=intent.path, mark=intent.mark, since=ctx.now)
    claim.at, claim.until, claim.confirmed = ctx.now, max(claim.until, ctx.now + ctx.settings.ttl), 1
    if actor.fate != "ended":
        ctx.ledger.put(claim)


def forget(ctx: Context, keys: Collection[str] | None) -> int:
    """Deletes every copy of these files and of those beneath them, or of all files. Returns how many had any."""

    def is_chosen(path: str) -> bool:
        return keys is None or any(key in keys for key in keys_around(key_of(path)))

    files = [file for file in ctx.ledger.find(File) if is_chosen(file.path)]
    with ctx.ledger:
        for file in ctx.ledger.files(file.key for file in files).values():
            drop_file(ctx, file)
    paths = {file.path for file in files}
    for loss in all_losses(ctx.home):
        paths.update(filter(is_chosen, loss.paths()))
        loss.forget(is_chosen)
    return len(paths)


def drop_file(ctx: Context, file: File) -> None:
    ctx.ledger.remove(file)
    ctx.ledger.drop(Work, key=file.key)
    ctx.ledger.afterwards += copies_of(ctx, file)


# --- Calls ------------------------------------------------------------------------------------------------------------
# What is recorded when a call that was let through ends, or is found to have ended.

WATCHED = 256  # of the caller's newest files are looked at after each call; all of them at a prompt and around a script
RESERVATION = 5 * MINUTE  # how long a write that has not happened yet blocks others
MADE_BY_REFLOG = r"commit|cherry-pick|revert|am\b|.*\((?:pick|reword|squash|fixup|continue|edit)\)|.*: Merge made"


def record_read(ctx: Context, actor: int, path: str, tick: int, digest: str, glimpsed: str = "") -> None:
    ledger, key = ctx.ledger, key_of(path)
    view = ledger.one(View, key=key, actor=actor) or View(key=key, actor=actor, path=path)
    view.seen, view.digest, view.glimpsed = max(view.seen, tick), digest, glimpsed
    view.at = view.at if view.wrote and view.at > ctx.now - DAY else ctx.now
    ledger.put(view)
    ledger.change(File, {"until": ctx.now + DAY}, key=key, until=Between(high=ctx.now + DAY / 2))
    if not ctx.actor(actor).batches:  # then to read the file is the sign that a denial was seen
        ledger.change(Warned, {"unread": ""}, actor=actor, key=key)


def record_shown(ctx: Context, path: str, lines: range | None) -> None:
    """The caller has been shown this file, or these lines of it. It has seen the file up to the first step that changed
    something elsewhere."""
    plan = Plan(ctx.settings, ctx.budget)
    plan.add_file(READ, path)
    observe(ctx, plan.reads)
    for file in ctx.ledger.files(plan.reads).values():
        view = ctx.ledger.one(View, key=file.key, actor=ctx.me.id) or View()
        weave = load_weave(ctx, file) if lines and file.tick > view.seen else None
        steps = weave.steps_within(lines, view.seen, ctx.me.id) if weave and lines else {}
        glimpsed = {tick for tick, is_within in steps.items() if is_within or str(tick) in view.glimpsed.split()}
        skipped = steps.keys() - glimpsed
        seen, digest = (min(skipped) - 1, "") if skipped else (file.tick, file.digest)
        with ctx.ledger:
            record_read(ctx, ctx.me.id, file.path, seen, digest, " ".join(map(str, glimpsed)))


def record_service(ctx: Context, call: OpenCall, intent: Intent) -> None:
    """A service or a remote thing cannot be looked at: the call's success is the evidence."""
    ledger = ctx.ledger
    if intent.how != CHANGE:
        ledger.remove(*stops_undone(ctx, intent))
    if intent.how != STOP:
        confirm_claim(ctx, intent)
        return
    for keys in (intent.key, keys_under(intent.key)):
        ledger.drop(Claim, key=keys, manual=0)
    stop = Authorship(key=intent.key, actor=ctx.owner(call.actor), why=call.why, manager=intent.manager)
    stop.mark, stop.at = ledger.tick(), ctx.now
    ledger.put(stop)


def stops_undone(ctx: Context, intent: Intent) -> list[Authorship]:
    """The earlier stops of a service and its parts. After a start, what it is a part of is not stopped as a whole."""
    starts = intent.how != STOP
    return [
        stop
        for stop in ctx.ledger.find(Authorship, key=starting("service:"))
        if is_beneath(stop.key, intent.key)
        or (starts and is_beneath(intent.key, stop.key))
        or (starts and EVERY_SERVICE in (stop.key, intent.key) and stop.manager == intent.manager != "")
    ]


def made_by(ctx: Context, call: OpenCall) -> Iterator[tuple[str, str, int]]:
    """Key, checkout and maker of the commits and stash entries that came while the call ran and have no maker yet. If
    another call may have made some of them, this one gets the newest, one for each of its commands."""
    for (kind, root), commands in grouped(json.loads(call.makes), lambda made: tuple(made[:2])).items():
        checkout, before = ctx.checkout(root), commands[0][2]
        if not checkout:
            continue
        if kind == STASH:
            makers = dict.fromkeys(itertools.takewhile(before.__ne__, checkout.stashes()), call.actor)
        else:
            makers = commit_makers(ctx, checkout, before, call.actor)
        made = [(f"{kind}:{commit}", root, maker) for commit, maker in first(makers.items(), MAX_COMMITS)]
        known = ctx.ledger.by_key(Authorship, (key for key, _, _ in made))
        is_alone = sum(kind in other.makes for other in ctx.ledger.find(OpenCall)) == 1
        yield from [row for row in made if row[0] not in known][: MAX_COMMITS if is_alone else len(commands)]


def commit_makers(ctx: Context, checkout: Checkout, start: int, actor: int) -> dict[str, int]:
    """The commits that were made from that offset of HEAD's log on, the newest first. They are the actor's, but one
    that it only rebased stays its first maker's, which is known by its subject."""
    made = [entry for entry in reversed(log_entries(checkout.head_log, start)) if re.match(MADE_BY_REFLOG, entry[2])]
    makers = {commit: actor for _, commit, _ in made}
    rebased = {text.partition(": ")[2]: commit for _, commit, text in made if " (pick): " in text}
    for _, earlier, text in log_entries(checkout.head_log) if rebased else ():
        commit = rebased.get(text.partition(": ")[2])
        if commit and (row := ctx.ledger.one(Authorship, key="commit:" + earlier)):
            makers[commit] = row.actor
    return makers


def record_outcome(ctx: Context, call: OpenCall, intents: Sequence[Intent], failed: bool) -> None:
    """What a call that ran has done without leaving a trace in a file."""
    ledger, made = ctx.ledger, list(made_by(ctx, call)) if not call.background else []
    others = [intent for intent in intents if intent.reads or not is_file_key(intent.key)]
    if not (made or others):
        return
    with ledger:
        for intent in others:
            if not ledger.take(intent):
                continue  # the same event came through another door
            if intent.reads and not (failed and intent.digest == ABSENT):
                record_read(ctx, call.actor, intent.path, intent.reads, intent.digest)
            elif not intent.reads and not (failed and intent.last):
                record_service(ctx, call, intent)
            if not intent.reads:
                ledger.drop(Claim, key=intent.key, actor=call.actor, confirmed=0)
        for key, root, maker in made:
            ledger.put(Authorship(key=key, actor=maker, mark=ledger.tick(), at=ctx.now))
            if key.startswith(STASH) and not ledger.one(Stashed, key=key, actor=call.actor):
                ledger.put(Stashed(key=key, actor=call.actor, checkout=root, at=ctx.now))


def finish_call(ctx: Context, call: OpenCall, reported: bool = False, failed: bool = False) -> None:
    """With `reported`, the host has said that the call ran. Without, it may have been refused, and only the files that
    it named can tell."""
    ledger, intents = ctx.ledger, ctx.ledger.find(Intent, call=call.number)
    if reported or (call.unreported and not call.background):
        record_outcome(ctx, call, intents, failed)
    elif call.script and not call.ended:
        with ledger:
            ledger.update(call, script=0)
    if observe_writes(ctx, call, file_writes(intents)):
        close_call(ctx, call, intents, reported)
    else:
        with ledger:
            ledger.update(call, ended=int(not (reported and call.background)))  # so that a later event finishes it


def file_writes(intents: Iterable[Intent]) -> dict[str, Intent]:
    return {intent.key: intent for intent in intents if is_file_key(intent.key) and not intent.reads}


def close_call(ctx: Context, call: OpenCall, intents: Sequence[Intent], reported: bool) -> None:
    """Once its files have been looked at. A command in the background stays open for those that it has yet to
    write."""
    ledger, actor, writes = ctx.ledger, ctx.owner(call.actor), file_writes(intents)
    files, stays_open = ledger.files(writes).values(), reported and call.background
    rivals = list(find_rivals(ctx, actor, (file for file in files if file.dirty and writes[file.key].claims)))
    reverted = [file.path for file in files if was_reverted(file, writes[file.key])]
    over = [intent for intent in intents if not (stays_open and intent.later and intent.key in writes)]
    with ledger:
        unused = ledger.by_key(Claim, (intent.key for intent in over), actor=actor, confirmed=0).values()
        ledger.remove(*itertools.chain(*unused), *over)
        if not stays_open:
            ledger.remove(call)
        if call.script and call.checkout:
            times = {"began": call.began, "ended": ctx.disk_time, "at": ctx.now}
            ledger.put(Script(actor=call.actor, checkout=call.checkout, **times))
        if call.switches and reported:
            ledger.put(Authorship(key=f"{HEAD}:{key_of(call.checkout)}", actor=actor, mark=ledger.tick(), at=ctx.now))
        tell_of_rivals(ctx, ctx.actor(actor), rivals)
        if reverted:
            ctx.tell(ctx.actor(actor), "reverted", reverted)


def was_reverted(file: File, intent: Intent) -> bool:
    """Whether a file was written and put back before anyone looked, so that no copy has what the call wrote."""
    is_rewritten = intent.stamp not in (ABSENT, file.stamp.partition("?")[0]) and file.tick < intent.call
    return is_rewritten and intent.digest not in ("", file.digest)


def observe_writes(ctx: Context, call: OpenCall, files: dict[str, Intent]) -> bool:
    """Looks at the files that a call named, and after a script at all that are followed there."""
    followed = ctx.ledger.files(files)
    changed = {key for key, intent in files.items() if intent.has_changed()}
    paths = look_over(ctx, call.checkout, call.actor) if call.script else {}
    # A file that was not worth following before it was removed is not afterwards.
    paths.update({k: i.path for k, i in files.items() if k in followed or (k in changed and os.path.lexists(i.path))})
    ctx.finishing = call.number
    is_complete, ctx.finishing = observe(ctx, paths), 0
    if shredded := {key for key in changed if files[key].shreds}:
        forget(ctx, shredded)
    return is_complete


def find_rivals(ctx: Context, actor: int, files: Iterable[File]) -> Iterator[tuple[str, File, File, int]]:
    """The kind of note, the actor's file, a peer's file that will clash with it, and that peer."""
    ledger, family = ctx.ledger, (actor, ctx.actor(actor).parent)
    for file in first((file for file in files if file.twin), SMALL_FOLDER):
        twins = {other.key: other for other in ledger.find(File, twin=file.twin) if other.key != file.key}
        observe(ctx, {key: other.path for key, other in twins.items()})
        rivals = [("twin", other, work.actor) for other in twins.values() for work in ledger.find(Work, key=other.key)]
        for other in same_number(ctx, file):
            rivals += [
                ("number", other, ctx.owner(v.actor)) for v in ledger.find(View, key=other.key, wrote=Between(0))
            ]
        yield from ((kind, file, other, by) for kind, other, by in rivals if by not in family and is_live(ctx, by))


def same_number(ctx: Context, file: File) -> list[File]:
    """Other new files in the same folder of any worktree whose names start like `0042_`. A date is no such number."""
    number = re.fullmatch(r"(.*[/ ]V?(?!\d{8}\D)\d{3,}[_-])[^\d/][^/]*", file.twin) if file.is_new else None
    others = ctx.ledger.find(File, twin=starting(number[1]), is_new=1) if number else []
    beside = (other for other in others if other.twin != file.twin and other.twin.count("/") == file.twin.count("/"))
    return [other for other in beside if os.path.exists(other.path)]


def tell_of_rivals(ctx: Context, reader: Actor, rivals: Iterable[tuple[str, File, File, int]]) -> None:
    news = (rival for rival in rivals if ctx.mark_told(reader.id, rival[2].key, rival[0], rival[3]))
    for (kind, root, writer), group in grouped(news, lambda rival: (rival[0], rival[2].checkout, rival[3])).items():
        theirs = listed((os.path.basename(rival[2].path) for rival in group), "")
        paths = [rival[1].path for rival in group]
        ctx.tell(reader, kind, paths, ctx.actor(writer), folder=listed([root], reader.cwd), rival=theirs)


def finish_calls(ctx: Context, actor: Actor, only_written: bool = False) -> None:
    """The actor's foreground calls are over, whether they ran or were refused. With `only_written`, it has merely gone
    on to another call: that ends a file tool which has no hook of its own afterwards, once it has written."""
    for call in ctx.ledger.find(OpenCall, actor=actor.id, background=0):
        if only_written and not call.unreported:
            intents = ctx.ledger.find(Intent, call=call.number) if TOOLS.get(call.tool) in FILE_HOWS else []
            if not any(intent.has_changed() for intent in intents):
                continue
        finish_call(ctx, call)
        if call.tool == DELEGATE:  # it was interrupted, and so was the subagent, which fires no event for that
            end_subagents(ctx, lambda child, since=call.number: child.id > since and child.parent == actor.id)


def end_subagents(ctx: Context, is_chosen: Callable[..., bool]) -> None:
    for child in ctx.find_actors(session=ctx.me.session, fate=""):
        if child.agent and is_chosen(child):
            finish_calls(ctx, child)
            with ctx.ledger:
                end_actor(ctx, child, "ended")


def tend_calls(ctx: Context) -> None:
    """Any actor's calls for which no end will be reported: in the background, cut off by a crash, or left unfinished
    for want of time."""
    for call in ctx.ledger.find(OpenCall):
        if call.ended or ctx.now > call.at + (ctx.settings.ttl if call.unreported else DAY):
            finish_call(ctx, call)
    intents = ctx.ledger.find(Intent, later=Between(NEVER), reads=0)
    # A file that keeps changing, such as a server's log, is looked at once a minute.
    logs = (intent.key for intent in intents if intent.later == OFTEN)
    resting = ctx.ledger.by_key(File, logs, dirty=1, at=Between(ctx.now - MINUTE))
    files = ctx.ledger.files(intent.key for intent in intents if intent.key not in resting)
    observe(ctx, {key: file.path for key, file in files.items()})


def waiting_notes(ctx: Context) -> list[Note]:
    """The caller's, less those about lost work that has come back since."""
    notes = ctx.ledger.find(Note, actor=ctx.me.id)
    losses = {note: Loss(ctx.home, note.loss) for note in notes[:MAX_NOTES] if note.loss}
    outdated = [note for note, loss in losses.items() if len(loss.files) <= SMALL_FOLDER and loss.is_back()]
    if outdated:
        with ctx.ledger:
            ctx.ledger.remove(*outdated)
    return [note for note in notes if note not in outdated]


def tend_stashes(ctx: Context) -> None:
    """Finds stashed lines that are back, and tells of entries that have left the list."""
    for row in ctx.ledger.find(Stashed):
        checkout = ctx.checkout(row.checkout)
        is_listed = not checkout or row.key.partition(":")[2] in checkout.set_aside()
        if is_listed and row.actor != ctx.me.id:
            continue
        loss = Loss(ctx.home, row.loss)
        paths = {key_of(path): path for path in first(loss.paths(), SMALL_FOLDER)}
        if observe(ctx, paths) and checkout and not is_listed:
            is_back = bool(ctx.ledger.by_key(Work, paths, actor=row.actor)) or is_elsewhere(loss, ctx.git(checkout))
            tell_of_stash(ctx, row, is_lost=row.verb in ("", "drop") and not is_back if paths else row.verb == "drop")


def is_elsewhere(loss: Loss, git: Git) -> bool:
    """Whether stashed lines are in a file, though as nobody's, or have been committed on some branch."""
    if any(present == wanted for present, wanted in plan_restore(loss).values()):
        return True
    saved = ((git.checkout.name_of(entry["path"]), loss.version(entry, SAVED)) for entry in loss.files)
    return all(version and git.has_committed(name, version[1]) for name, version in saved)


def tell_of_stash(ctx: Context, row: Stashed, is_lost: bool) -> None:
    ledger, writer, taker = ctx.ledger, ctx.actor(row.actor), ctx.actor(ctx.owner(row.taker))
    commit, loss = row.key.partition(":")[2][:7], row.loss if is_lost else ""
    with ledger:
        if not ledger.take(row):
            return
        ledger.drop(Note, actor=row.actor, kind="set aside")
        if taker.id == writer.id:
            return
        if is_lost:
            ctx.tell(writer, "stash dropped" if taker.id else "stash gone", other=taker, commit=commit, loss=loss)
        if is_lost and taker.id:
            ctx.tell(taker, "stash destroyed", other=writer, commit=commit, loss=loss)
        elif taker.id and ledger.one(Authorship, key=row.key, actor=row.actor):
            ctx.tell(writer, "stash taken", other=taker, commit=commit)


# ======================================================================================================================
# Events: what is done for each one, and the upkeep between them
# ======================================================================================================================

MAX_VERSIONS = 500 * MB  # of all weaves
UPKEEP_AFTER = 16 * MB  # of new weaves and of files in which work was hit
MAX_BRIEFED = 5  # peers, and stopped services
MAX_CONTEXT = 6000  # characters of notes at a time: Claude Code cuts a longer context short


def on_begin(ctx: Context, call: Call) -> Verdict:
    """The briefing."""
    ledger, me = ctx.ledger, ctx.me
    if call.source == "clear" and me.pid:
        with ledger:
            for earlier in ctx.find_actors(fate="", pid=me.pid, agent=""):
                if earlier.id != me.id:
                    end_actor(ctx, earlier, "ended", heir=me.id)
    tend_calls(ctx)
    observe(ctx, look_over(ctx, me.checkout or None))
    stops = [stop for stop in stopped_services(ctx) if stop.actor != me.id][:MAX_BRIEFED]
    lines = holdings(ctx) + [
        worded("service", me, [s.key], ctx.actor(s.actor), why=s.why, ago=ago(s.at, ctx.now)) for s in stops
    ]
    with ledger:
        # Compaction drops earlier notes, so it gets the briefing again. The same event through two doors does not.
        earlier_briefing = ledger.one(Warned, actor=me.id, key=call.source, reason=BEGIN, mark=me.pid)
        if earlier_briefing and (call.source != "compact" or earlier_briefing.at > ctx.now - MAX_WAIT):
            return Verdict()
        ledger.put(Warned(actor=me.id, key=call.source, reason=BEGIN, mark=me.pid, at=ctx.now))
        return Verdict(notes=lines + inherit_from_crashed(ctx))


def holdings(ctx: Context) -> list[str]:
    """A line for each of the latest peers that hold something in the caller's project."""
    me, lines = ctx.me, []
    project, repository = key_of(me.checkout or me.cwd), repository_of(ctx, me)
    peers = [actor for actor in present_actors(ctx) if me.id not in (actor.id, actor.parent)]
    for peer in sorted(peers, key=lambda peer: -peer.at):
        claims = ctx.ledger.find(Claim, actor=peer.id, until=Between(ctx.now))
        is_near = repository_of(ctx, peer) == repository
        claims = [c for c in claims if (is_beneath(c.key, project) if is_file_key(c.key) else c.manual and is_near)]
        if claims and project:
            files, why = listed((claim.path for claim in claims), me.cwd, 5), max(claim.why for claim in claims)
            lines.append(sentence(NOTES["holds"], peer, why, files=files))
    more = len(lines) - MAX_BRIEFED
    return lines[:MAX_BRIEFED] + ([sentence(NOTES["more"], count=more)] if more > 0 else [])


def repository_of(ctx: Context, actor: Actor) -> str:
    checkout = ctx.checkout(actor.checkout)
    return checkout.common if checkout else actor.cwd


def inherit_from_crashed(ctx: Context) -> list[str]:
    """Takes the messages of the sessions that crashed in the caller's folder, and says what they were on."""
    me, lines = ctx.me, []
    crashed = ctx.ledger.find(Actor, fate="crashed", agent="", at=Between(ctx.now - DAY))
    for dead in [actor for actor in crashed if me.cwd in (actor.cwd, actor.origin)][-3:]:
        ctx.ledger.change(Note, {"actor": me.id}, actor=dead.id, kind="message")
        dead.fate = ""  # the note itself says that it stopped
        if paths := [claim.path for claim in ctx.ledger.find(Claim, actor=dead.id)]:
            lines.append(worded("crashed", me, paths, dead))
    return lines


def stopped_services(ctx: Context) -> list[Authorship]:
    return ctx.ledger.find(Authorship, newest="at", key=starting("service:"), at=Between(ctx.now - DAY))


def on_after(ctx: Context, call: Call) -> Verdict:
    if TOOLS.get(call.tool) == READ and not call.failed:
        start, count = (value if type(value) is int else 0 for value in map(call.input.get, ("offset", "limit")))
        lines = range(start or 1, (start or 1) + (count or MB)) if start or count else None
        record_shown(ctx, path_named(call, ctx.budget), lines)
    if opened := ctx.ledger.one(OpenCall, session=call.session, id=call.id or call.fingerprint()):
        if call.detached and not opened.background:
            detach(ctx, opened)
        finish_call(ctx, opened, reported=True, failed=call.failed)
    name = text_in(call.input, "name", "task_id")[:128]
    if call.tool == DISMISS and name and not call.failed:  # a subagent that is stopped fires no event of its own
        end_subagents(ctx, lambda child: child.agent in (name, call.task) or child.nickname == name)
    elif call.tool == DELEGATE and name and call.task:
        known = ctx.ledger.one(Actor, session=call.session, agent=call.task)
        child = known or find_caller(ctx, call, checked_id(call.task))
        with ctx.ledger:
            ctx.ledger.update(child, nickname=name)
    return Verdict()


def detach(ctx: Context, opened: OpenCall) -> None:
    """The host has moved a running command to the background, at its timeout or at the user's key. A file that takes
    the output of its last program may go on growing, as a log does. It writes any other once, or already has."""
    observe(ctx, look_over(ctx, opened.checkout, opened.actor))  # while it still counts as a script
    intents = ctx.ledger.find(Intent, call=opened.number, reads=0)
    done = [intent for intent in intents if intent.has_changed()]
    with ctx.ledger:
        ctx.ledger.update(opened, background=1, unreported=1, script=0)
        for intent in intents:
            ctx.ledger.update(intent, later=OFTEN if intent.last else NEVER if intent in done else ONCE)


def on_prompt(ctx: Context, call: Call) -> Verdict:
    """The person may type while a call runs, so a prompt ends none where the end of a batch does that."""
    if BATCH not in host_row(call.host).events.values():
        on_batch(ctx, call)
    for in_quotes, bare in re.findall(r'(?<!\S)@(?:"([^"\n]{1,999})"|(\S{1,999}))', call.prompt)[:SMALL_FOLDER]:
        # Claude Code shows the model a file that is named as @FILE or @FILE#L10-20, with no Read.
        name, start, end = re.findall(r"^(.*?)(?:#L(\d{1,7})(?:-(\d{1,7}))?)?[,.;:!?)]*$", in_quotes or bare)[0]
        if os.path.isfile(path := absolute(from_home(name), call.cwd)):
            record_shown(ctx, path, range(int(start), int(end or start) + 1) if start else None)
    return Verdict()


def on_batch(ctx: Context, _call: Call) -> Verdict:
    """The model is about to read everything that its calls were answered."""
    if unread := ctx.ledger.find(Warned, actor=ctx.me.id, unread=NOT_EMPTY):
        with ctx.ledger:
            for row in unread:
                ctx.ledger.update(row, unread="")
    finish_calls(ctx, ctx.me)
    return Verdict()


def on_end(ctx: Context, call: Call) -> Verdict:
    """After /clear, the session that begins next in this process takes over."""
    if call.event == AGENT_END and not call.agent:
        return Verdict()
    finish_calls(ctx, ctx.me)
    if not (call.source == "clear" and ctx.me.pid):
        with ctx.ledger:
            end_actor(ctx, ctx.me, "ended")
    return Verdict()


# The section on checking adds BEFORE.
EVENTS = {
    BEGIN: on_begin, PROMPT: on_prompt, AFTER: on_after, BATCH: on_batch, AGENT_END: on_end, END: on_end,
}  # fmt: skip


def watch_own_work(ctx: Context, everything_too: bool) -> None:
    """Looks for changes to the caller's work. While a script runs there, its end will do that, and see no file half
    written."""
    changed = look_over(ctx, None, ctx.me.id, -1 if everything_too else WATCHED)
    if changed:
        busy = {call.checkout for call in ctx.ledger.find(OpenCall, script=1) if is_live(ctx, call.actor)}
        files = ctx.ledger.files(look_over(ctx, None, ctx.me.id)).values()  # all, so that one loss is one note
        observe(ctx, {file.key: file.path for file in files if file.checkout not in busy})


def overlapping(ctx: Context, key: str) -> list[Claim]:
    """The unexpired claims on this key, above it and beneath it."""
    ranges = [keys_around(key), keys_under(key)] if has_parts(key) else [[key]]
    return [claim for keys in ranges for claim in ctx.ledger.find(Claim, key=keys, until=Between(ctx.now))]


def blockers(ctx: Context, keys: Iterable[str]) -> list[Claim]:
    """Live peers' claims there. The files are looked at first, since a claim ends when its work is committed."""
    keys = list(keys)
    claims = [claim for key in keys for claim in overlapping(ctx, key) if is_live(ctx, claim.actor)]
    observe(ctx, {key: file.path for key, file in ctx.ledger.files(claim.key for claim in claims).items()})
    claims = [claim for key in keys for claim in overlapping(ctx, key)]
    return [claim for claim in claims if claim.actor not in (ctx.me.id, ctx.me.parent) and is_live(ctx, claim.actor)]


def is_free(ctx: Context, denial: Warned) -> bool:
    """A denial over a live peer's uncommitted lines lasts as long as they do, and any other as long as the claim."""
    has_lines = any(is_live(ctx, work.actor) for work in ctx.ledger.find(Work, key=denial.key, mark=denial.mark))
    return not has_lines and not any(is_beneath(denial.key, claim.key) for claim in blockers(ctx, [denial.key]))


def notice_endings(ctx: Context) -> None:
    """Of the caller's claims made by hand, and of the claims that it was denied for."""
    ledger, me = ctx.ledger, ctx.me
    lapsed = ledger.find(Claim, actor=me.id, manual=1, until=Between(high=ctx.now))
    waiting = ledger.find(Warned, most=MAX_NOTES, actor=me.id, waiting=1)
    free = [row for row in waiting if row.key not in ctx.being_written and is_free(ctx, row)]
    if not lapsed and not free:
        return
    with ledger:
        lapsed, free = list(filter(ledger.take, lapsed)), list(filter(ledger.take, free))
        wanted = [row.path for row in free if not ledger.one(Claim, key=row.key, actor=me.id)]
        for kind, paths in ("lapsed", [claim.path for claim in lapsed]), ("free", wanted):
            if paths:
                ctx.tell(me, kind, paths)


def take_notes(ctx: Context, verdict: Verdict) -> None:
    if not waiting_notes(ctx):
        return
    with ctx.ledger:
        for note in ctx.ledger.find(Note, most=MAX_NOTES, actor=ctx.me.id):
            if verdict.notes and sum(map(len, verdict.notes)) + len(note.text) > MAX_CONTEXT:
                break
            ctx.ledger.remove(note)
            verdict.notes.append(delivered(note))
            if note.kind in ALERT_NOTES:
                verdict.alerts.append(delivered(note).replace("You ", "This session ", 1))


def awaits_event(ctx: Context) -> bool:
    """Whether an actor of the caller's process has a note to hear, a denial to read or a call to finish."""
    actors = ctx.ledger.find(Actor, most=MAX_VARIABLES, fate="", pid=ctx.me.pid)
    numbers, find = [actor.id for actor in actors], ctx.ledger.one
    waiting = find(Note, actor=numbers) or find(Warned, actor=numbers, unread=NOT_EMPTY)
    return bool(waiting or find(OpenCall, actor=numbers, background=0) or not all(a.batches for a in actors))


def mark_quiet(ctx: Context) -> None:
    """It looks again after marking, so that a process with news, which unmarks after its commit, is not missed."""
    marker = quiet_marker(ctx, ctx.me)
    if ctx.me.pid and not os.path.exists(marker) and not awaits_event(ctx):
        touch(marker)
        if awaits_event(ctx):
            remove_file(marker)


def upkeep(ctx: Context) -> None:
    """Once an hour, and after every so many copies, keeps the state folder within its limits."""
    ledger, now, state = ctx.ledger, ctx.now, ctx.ledger.state()
    if -MINUTE < now - state.swept < HOUR and state.grown < UPKEEP_AFTER:
        return
    # Ages are counted from the sweep before, so that one jump of the clock expires nothing.
    last = min(state.swept, now)
    old = Between(high=last - KEEP)
    with ledger:
        if ledger.state().swept != state.swept:
            return
        ledger.update(state, swept=now, grown=0, paused=min(state.paused, now))
        ledger.bring_to_present(now)
        # A stopped subagent's row says whose its lines are, for as long as they are kept.
        ledger.drop(Actor, fate=["ended", "crashed"], heir=0, at=old)
        ledger.drop(Actor, at=Between(high=last - KEEP_WORK))
        ledger.drop(Claim, until=Between(high=last - DAY))
        ledger.drop(OpenCall, at=Between(high=last - 2 * DAY))
        for kind in (View, Warned, Note, Authorship, Script, Stashed):
            ledger.drop(kind, at=old)
        files, room = sorted(ledger.find(File), key=lambda file: (not file.dirty, -file.until)), MAX_VERSIONS
        for file in files:
            room -= file.size
            if file.until < last or room < 0:
                drop_file(ctx, file)
        ledger.drop_orphans()
    present_actors(ctx)
    prune_losses(ctx.home, last - KEEP)
    named = {path for file in files for path in copies_of(ctx, file)}
    for folder, horizon in ("versions", last - MINUTE), ("quiet", last - KEEP), ("damaged", last - KEEP):
        for path in {f"{ctx.home}/{folder}/{name}" for name in older_than(f"{ctx.home}/{folder}", horizon)} - named:
            (remove_folder if folder == "damaged" else remove_file)(path)


def is_blind(call: Call, me: Actor) -> bool:
    """Only the standby door is known to hear from this actor."""
    return call.door == "standby" and not me.batches


def calls_for_routine(ctx: Context, call: Call) -> bool:
    """The routine comes after a tool call, or before it if its end may never reach the guard. A server that makes a
    forecast has done it already."""
    if call.event == BEFORE:
        return is_blind(call, ctx.me) or (ctx.idle and call.door == "command")
    return not call.was_foreseen


def routine(ctx: Context, call: Call) -> None:
    """Finds what has happened that no hook has reported."""
    tend_calls(ctx)
    watch_own_work(ctx, everything_too=call.event in (BEGIN, PROMPT))
    tend_stashes(ctx)
    notice_endings(ctx)
    upkeep(ctx)


def handle(ctx: Context, call: Call) -> Verdict:
    ctx.disk_time = touch(f"{ctx.home}/ran/{call.host} {call.door} {call.event}")
    ctx.me = find_caller(ctx, call, call.agent)
    ctx.actors[ctx.me.id] = ctx.me
    if ctx.me.fate:
        return Verdict()
    update_location(ctx, call)
    verdict = EVENTS[call.event](ctx, call)
    if verdict.denial or ctx.me.fate or call.event == END:
        return verdict  # notes wait: a host may drop them beside a denial
    is_routine_due = calls_for_routine(ctx, call)
    try:
        if is_routine_due:
            routine(ctx, call)
        if call.hears:
            take_notes(ctx, verdict)
        if is_routine_due and (call.door, call.host) == ("command", "claude"):
            mark_quiet(ctx)
    except (Unchecked, Refusal, OSError) as error:  # notes that were taken are not to be lost with it
        log_fault(ctx.settings, error)
    return verdict


def with_ledger(
    settings: Settings, ledger: Ledger, budget: Budget, work: Callable[[Context], T], retries: int = 4
) -> T:
    """The work is done again if the ledger was damaged, was being rebuilt meanwhile, or was opened while read-only."""
    try:
        ledger.open(budget)
        return work(Context(settings, ledger, budget))
    except Exception as error:
        is_outdated = isinstance(error, sqlite3.Error) and (ledger.has_moved() or "readonly" in str(error))
        is_outdated = is_outdated or isinstance(error, Outdated)
        is_damaged = not is_outdated and ledger.is_damaged(error)
        ledger.close()
        if not retries or not (is_outdated or is_damaged or "no such table" in str(error)):
            raise
    if is_damaged:
        log(settings, "fault", "the ledger was damaged and has been set aside")
        ledger.set_aside()
    return with_ledger(settings, ledger, budget, work, retries - 1)


# ======================================================================================================================
# Hooks: from a payload to a Call, and from a Verdict to a reply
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
    return "copilot" if "timestamp" in payload else "claude"


def call_from(payload: dict[str, Any], host: str) -> Call | None:
    name = text_in(payload, "hook_event_name")
    if name not in HOSTS[host].events:
        return None
    cwd = text_in(payload, "cwd") or "".join(texts_of(payload.get("workspace_roots"))[:1])
    session = checked_id(text_in(payload, "conversation_id", "session_id"))
    call = Call(host, HOSTS[host].events[name], session, absolute(re.sub("^/(?=.:)", "", cwd) if WINDOWS else cwd, ""))
    call.agent = text_in(payload, "agent_id") and checked_id(text_in(payload, "agent_id"))
    call.tool, call.id = text_in(payload, "tool_name")[:300], text_in(payload, "tool_use_id")[:200]
    call.hears, call.by_person = name in HOSTS[host].hears.split(), name == "PreSkillShellCommand"
    call.source = text_in(payload, "source", "reason")[:20]
    call.prompt = text_in(payload, "prompt") if host == "claude" else ""
    call.failed = name.endswith("Failure")
    given, response = payload.get("tool_input"), payload.get("tool_response") or payload  # the server gets it flattened
    if isinstance(given, str) and given.startswith("{"):  # and this as text
        given = parsed(given.encode("utf-8", "surrogatepass"))
    call.input = given if isinstance(given, dict) and payload.get("tool_target_is_remote") is not True else {}
    call.task = text_in(response, "agentId", "task_id")
    asked = True in (call.input.get("run_in_background"), call.input.get("is_background"))
    is_moved = bool(text_in(response, "backgroundTaskId", "background_task"))
    call.detached = call.tool in TOOLS and (asked or is_moved or call.tool == "Monitor")
    translate(call, payload)
    return call


def translate(call: Call, payload: dict[str, Any]) -> None:
    """Puts what other hosts spell in their own way into Claude Code's terms."""
    given, response, context = (payload.get(name) for name in ("tool_input", "tool_response", "mcp_context"))
    if call.host == "gemini" and isinstance(response, dict):
        call.failed = bool(response.get("error")) or "\nExit Code: " in text_in(response, "llmContent")
    if isinstance(context, dict):
        call.tool = f"mcp__{text_in(context, 'server_name')}__{text_in(context, 'tool_name')}"
    if isinstance(given, str) and given.lstrip().startswith("*** Begin Patch"):  # Copilot CLI calls it an Edit
        call.tool, call.input = "apply_patch", {"command": given}
    if call.host == "cursor":  # whose Write also edits in place, and which does not name an MCP tool's server
        call.tool = "Edit" if call.tool == "Write" else re.sub("^MCP:", "mcp__cursor__", call.tool)
    if WINDOWS and call.host != "claude" and TOOLS.get(call.tool) == SHELL:
        call.tool = "PowerShell"  # their one shell tool runs that there


def reply_for(host: str, event_name: str, verdict: Verdict) -> str:
    """A call that passes gets no permission decision, so the host's own permission rules still apply."""
    if verdict.denial and host == "gemini":
        return json.dumps({"decision": "block", "reason": verdict.denial})
    context = "\n".join(["Collision Guard:", *verdict.notes]) if verdict.notes else ""
    inner = {
        "permissionDecision": "deny" if verdict.denial else "",
        "permissionDecisionReason": verdict.denial,
        "additionalContext": context or (verdict.denial if host == "codex" else ""),  # Codex may drop a denial's reason
    }
    inner = {name: text for name, text in inner.items() if text}
    outer = {  # one key that Codex does not know would let a denied write through
        "hookSpecificOutput": inner and {"hookEventName": event_name, **inner},
        {"cursor": "additional_context", "copilot": "additionalContext"}.get(host, ""): context,
        "systemMessage": "\n".join(
            f"Collision Guard: {line}" for line in verdict.alerts if host in ("claude", "gemini")
        ),
    }
    reply = {name: value for name, value in outer.items() if name and value}
    return json.dumps(reply) if reply or host == "cursor" else ""  # Cursor blocks on a reply that is not JSON


def unchecked_alert(call: Call, cause: str) -> list[str]:
    destructive = r"\bgit\b.{0,99}\b(?:stash|reset|restore|checkout|clean)\b|\brm +-|Remove-Item"
    is_destructive = re.search(destructive, text_in(call.input, "command"))
    return [f"A command that may destroy work was not checked in full: {cause}."] if is_destructive else []


class Door:
    """A way in for hook events: the command hook, or the resident server."""

    def __init__(self, name: str, wired_for: str, pid: int) -> None:
        self.name, self.wired_for, self.pid = name, wired_for, pid
        self.settings = Settings()
        self.ledger = Ledger(self.settings.home)

    def answer(self, read: Callable[[], Any]) -> str:
        """The one error boundary of every hook: whatever goes wrong, the call passes."""
        budget, host, call = Budget(), "cursor" if "CURSOR_VERSION" in os.environ else self.wired_for, None
        try:
            payload = read()
            if not isinstance(payload, dict):
                raise Unchecked("the payload is not a JSON object")
            host = host_of(payload, self.wired_for)
            verdict = Verdict()
            if self.settings.mode != "off" and (call := call_from(payload, host)):
                verdict = with_ledger(self.settings, self.ledger, budget, functools.partial(self.handle, call))
            return reply_for(host, text_in(payload, "hook_event_name"), verdict)
        except Exception as error:
            log_fault(self.settings, error)
            cause = escaped(
                str(error) if isinstance(error, (Unchecked, OSError, sqlite3.Error)) else "a fault of its own"
            )
            alerts = unchecked_alert(call, cause) if call and call.event == BEFORE else []
            if call and call.event == BEGIN:
                alerts = [
                    f"it cannot work with {escaped(self.settings.home)} ({cause}). Run: {guard_command()} selftest"
                ]
            return reply_for(host, "", Verdict(alerts=alerts))
        finally:
            if WINDOWS:  # where an open file would block recovery from a killed writer, and setting a damaged one aside
                self.ledger.close()

    def handle(self, call: Call, ctx: Context) -> Verdict:
        call.door, call.pid = self.name, self.pid if call.host == "claude" else 0
        verdict = handle(ctx, call)
        self.pid = ctx.me.pid if call.pid and not ctx.me.fate else self.pid  # the session's own row knows it best
        return verdict


def claude_pid() -> int:
    given = os.environ.get("CLAUDE_PID", "")
    return int(given) if given.isdecimal() and len(given) < 10 else 0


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
        emit(Door(door, host, claude_pid()).answer(read_payload))
    finally:
        os._exit(0)


def save_top(path: str, section: str) -> None:
    """To load this file's bytecode takes a command hook longer than its work does, and no hook needs all of it. So the
    sections above this one are kept as a program of their own, which answers for as long as the file is unchanged."""
    import contextlib
    import marshal

    with contextlib.suppress(OSError):
        answer = f"\nif stamp_of(os.stat(__file__)) == {stamp_of(os.stat(__file__))!r}: hook(sys.argv[2])"
        top, banner, _ = (read_bytes(__file__) or b"").partition(f"\n# {section}:".encode())
        if banner and os.access(os.path.dirname(path), os.W_OK):  # or it would be compiled in vain at every call
            replace_file(path, marshal.dumps(compile(top + answer.encode(), __file__, "exec", optimize=2)), 0o644)


# ======================================================================================================================
# Shell: reads a command as bash or zsh would, and runs none of it
# ======================================================================================================================

# --- Syntax -----------------------------------------------------------------------------------------------------------
# Text to a tree, and a program's words to its options. It knows no command.

TEXT, VARIABLE, OUTPUT, PIPE = "text", "variable", "output", "pipe"  # the kinds of a word's parts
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
            self.at = len(self.text)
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
        try:
            check_depth(self.depth)
            return read()
        finally:
            self.depth -= 1

    def whole(self) -> Node:
        """A part that cannot be read, such as one in zsh's own syntax, is passed over up to the next separator."""
        node = Node("list")
        while self.at < len(self.text):
            start, count = self.at, len(node.children)
            try:
                self.script(node)
                problem = "not shell syntax" if self.at < len(self.text) else ""
            except Unchecked as error:
                problem = str(error)
            if problem:
                self.budget.spend(len(node.children) - count + 100)
                self.at = max(self.at, start + 1)
                self.take(r"""(?:[^;&|\n'"]|'[^']*'?|"[^"]*"?)*[;&|]*""")
                node.children.append(Node("unread", words=[[(TEXT, problem, True)]]))
                node.joins.append(";")
        return node

    def script(self, node: Node | None = None) -> Node:
        node = node or Node("list")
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
                return self.function_body()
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
        if opener == "{":
            return self.block("}")
        return Node("list") if self.arithmetic() else Node("subshell", [self.block(")")])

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
        self.accept(";")
        self.skip_lines()
        if not self.accept("do"):
            raise Unchecked("not shell syntax")
        return Node("for", [self.block("done")], words)

    def words(self) -> list[Word]:
        words = []
        while self.peek()[:1] not in (";", "&", "|", "(", ")", "\n") and (word := self.word()):
            words.append(word)
        return words

    def case(self, _opener: str) -> Node:
        node = Node("case")
        self.take(r"[^\n]{0,999}?\sin\b")
        while True:
            self.skip_lines()
            if self.accept("esac") or not self.take(r"[^)\n]*\)"):
                return node
            node.children.append(self.block(";;", ";;&", ";&"))

    def test(self, _opener: str) -> Node:
        """In `[[ ]]`, `>` and `&&` are plain words."""
        words: list[Word] = [[(TEXT, "[[", True)]]
        while not self.accept("]]") and self.at < len(self.text):
            words.append(self.word() or [(TEXT, self.take(r"[\s\S]"), True)])
        return Node("simple", words=words)

    def function(self, _opener: str) -> Node:
        self.take(r" *[\w:.-]* *(?:\( *\))?")
        return self.function_body()

    def function_body(self) -> Node:
        """What is only defined does not run, and a call of it counts as a script."""
        self.skip_lines()
        self.nested(self.command)
        return Node("list")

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
                parts.append((PIPE, self.block(")"), True))
            elif char == "(" and (plain.endswith("=") or (following != ")" and plain.endswith(tuple("!@?*+")))):
                self.at += 1
                self.balanced()
                parts.append((TEXT, UNKNOWN, True))  # an array, or an extended glob
            else:
                return parts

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
            return [(OUTPUT, self.nested(Parser(inner, self.budget, self.depth + 1).whole), in_quotes)]
        following = self.text[self.at : self.at + 1]
        self.at += len(following)
        kept = "\\" if in_quotes and following not in '$`"\\' else ""
        return [] if following == "\n" else [(TEXT, kept + following, True)]

    def parts_until(self, closer: str, plain: str, in_quotes: bool, is_fixed: bool) -> Word:
        parts: Word = []
        while True:
            self.budget.spend()
            parts.append((TEXT, self.take(plain), is_fixed))
            if self.at >= len(self.text) or self.text[self.at] == closer:
                self.until(closer)
                return parts
            parts += self.special(in_quotes)

    def in_quotes(self, closer: str) -> Word:
        """Up to the closing double quote or, in a heredoc, the end."""
        return self.parts_until(closer, rf"[^{closer}\\$`]*", in_quotes=True, is_fixed=True)

    def dollar(self, in_quotes: bool) -> Word:
        if self.take(r"\("):
            return [(TEXT, UNKNOWN, True) if self.arithmetic() else (OUTPUT, self.block(")"), in_quotes)]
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
        plain = r'[^}"\\$`]*' if in_quotes else r"[^}'\"\\$`]*"
        return name, operator, self.parts_until("}", plain, in_quotes, is_fixed=False)


COMPOUNDS: dict[str, Callable[[Parser, str], Node]] = {
    "(": Parser.group, "{": Parser.group, "if": Parser.conditional, "while": Parser.while_loop,
    "until": Parser.while_loop, "for": Parser.for_loop, "select": Parser.for_loop, "case": Parser.case,
    "[[": Parser.test, "function": Parser.function,
}  # fmt: skip


def unescape(text: str) -> str:
    """Backslash escapes, as `printf`, `$'...'` and JavaScript share them. A numeric one is not worked out."""
    plain = {"n": "\n", "t": "\t", "r": "\r", "0": "\n", "\\": "\\", "'": "'", '"': '"'}  # NUL only ever parts a list
    return re.sub(r"\\(.)", lambda found: plain.get(found[1], UNKNOWN), text)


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


# --- Evaluation -------------------------------------------------------------------------------------------------------
# Walks the tree as a shell would, running nothing. A branch that may be taken counts as taken.

PLACES = ("TMPDIR", "TEMP", "USERPROFILE", "APPDATA", "LOCALAPPDATA")  # the same for the guard as for the shell


class Output:
    """What a command prints, as far as its text tells. Listings are worked out only if something uses them."""

    def __init__(
        self,
        text: str | Callable[[], str] = UNKNOWN,
        ok: bool | None = None,
        shows: Iterable[str] = (),
        inputs: Iterable[str] = (),
    ) -> None:
        self.source, self.ok = text, ok
        self.shows = list(shows)  # files whose content it displays
        self.inputs = set(inputs)  # files that it was made from

    def text(self) -> str:
        if not isinstance(self.source, str):
            self.source = self.source()
        return self.source


class Shell:
    def __init__(self, plan: Plan, cwd: str, programs: dict[str, Program]) -> None:
        self.plan, self.budget, self.cwd, self.programs = plan, plan.budget, cwd, programs
        self.variables = {name: os.environ[name] for name in PLACES if os.environ.get(name)}
        self.variables["HOME"] = os.path.expanduser("~")
        self.written: dict[str, Output] = {}  # files that this command makes, by path
        self.made: set[str] = set()  # folders that it makes
        self.gone: set[str] = set()  # folders that it removes
        self.inputs: set[str] = set()  # what the words of the present command were made from
        self.remembered: set[str] = set()  # files whose content the command holds in a variable
        self.pushed: list[str] = []
        self.is_zsh = self.globstar = False  # zsh does not split a variable, and its `**` always crosses folders
        self.is_git_bash = WINDOWS  # whose /tmp is the user's temporary folder, and not C:/tmp
        self.stopped = ""  # exit, return, break or continue
        self.depth = 0

    def fork(self) -> Shell:
        check_depth(self.depth + 1)
        self.budget.spend(len(self.variables) // 8 + 1)
        child = object.__new__(Shell)
        vars(child).update(vars(self), variables=dict(self.variables), depth=self.depth + 1)
        return child

    def path(self, name: str) -> str:
        if self.is_git_bash and is_beneath(name, "/tmp"):
            name = os.environ.get("TEMP", UNKNOWN) + name[4:]
        return absolute(name, self.cwd).replace("/./", "/")

    def exists(self, name: str) -> bool:
        return self.path(name) in self.written or os.path.lexists(self.path(name))

    def is_unsure(self) -> bool:
        """Whether the command so far may have made files that it did not name."""
        return bool(self.plan.script_folder is not None or self.plan.git or self.made)

    def may_have_written(self) -> bool:
        """Whether the disk may differ from what it is now by the time that the command gets this far."""
        return bool(self.plan.effects or self.plan.sweeps or self.plan.git or self.plan.script_folder is not None)

    def is_folder(self, name: str) -> bool:
        path = self.path(name).rstrip("/")
        return path in self.made or (path not in self.gone and os.path.isdir(self.path(name)))

    def runs_script(self) -> None:
        self.plan.runs_script(self.cwd)
        self.plan.only_formats = False

    def does(self, how: str, name: str, follow: bool = True, covers: Callable[[str], bool] | None = None) -> Effect:
        if name and not self.path(name):  # what cannot be named is observed
            self.runs_script()
        self.plan.only_formats = self.plan.only_formats and how != EDIT
        return self.plan.add_file(how, self.path(name), follow, covers)

    def changes(self, how: str, name: str, follow: bool = True, covers: Callable[[str], bool] | None = None) -> None:
        """For a program that does nothing to a file that is not there."""
        if self.exists(name) or not self.path(name):
            self.does(how, name, follow, covers)
        if covers is everything:
            self.made.discard(self.path(name).rstrip("/"))
            self.gone.add(self.path(name).rstrip("/"))

    def saves(self, name: str, output: Output, append: bool = False, follow: bool = True) -> Effect:
        """A file that is rebuilt from its own content is edited, not replaced: no stale copy is involved. In
        the background, output that the text does not tell may keep coming, as a server's log does."""
        path, later = self.path(name), self.plan.later
        self.plan.later = OFTEN if later and UNKNOWN in output.text() else later
        effect = self.does(
            EDIT if append or path in output.inputs or path in self.remembered else REPLACE, name, follow
        )
        self.plan.later = later
        if output.source == UNKNOWN:
            effect.program_number = self.plan.programs
        if append:
            output = Output(inputs=output.inputs | self.content(name).inputs)
            self.budget.spend(len(output.inputs))
        if path:
            self.written[path] = output
        return effect

    def content(self, name: str) -> Output:
        path = self.path(name)
        made = self.written.get(path)
        return Output(made.text if made else lambda: self.read(path), inputs={path, *(made.inputs if made else ())})

    def read(self, path: str) -> str:
        text = read_text(path)
        self.budget.spend(len(text) // 64 + 20)
        return text or UNKNOWN

    def value(self, name: str) -> str:
        return (self.cwd or UNKNOWN) if name == "PWD" else self.variables.get(name, UNKNOWN)


def expand(sh: Shell, word: Word, globs: bool = True) -> list[str]:
    """The arguments that a word becomes: braces, tilde, substitutions, splitting and globs."""
    if len(word) == 1 and word[0][0] == TEXT and not any(char in word[0][1] for char in "{~*?["):
        return [word[0][1]]
    results: list[str] = []
    for variant in brace_variants(word):
        for field in split_fields(sh, variant):
            text = "".join(piece for piece, _ in field)
            sh.budget.spend(len(text) // 16 + 1)
            if globs and UNKNOWN not in text and any(not fixed and re.search(r"[*?[]", p) for p, fixed in field):
                pattern = "".join(re.sub(r"([*?[])", r"[\1]", piece) if fixed else piece for piece, fixed in field)
                results += (deep_glob if sh.globstar or sh.is_zsh else glob_paths)(sh, pattern) or [text]
            else:
                results.append(text)
    return results


def expand_text(sh: Shell, word: Word) -> str:
    """A word that stays one piece, as in an assignment or a heredoc."""
    return "".join(part_value(sh, part) for part in with_home(sh, word))


def assign(sh: Shell, word: Word) -> None:
    if is_assignment(word):
        name, _, start = word[0][1].partition("=")
        value = expand_text(sh, [(TEXT, start, False), *word[1:]])
        sh.variables[name.rstrip("+")] = UNKNOWN if name.endswith("+") else value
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


def brace_variants(word: Word) -> list[Word]:
    """Only the first part that has braces is expanded."""
    for at, (kind, value, in_quotes) in enumerate(word):
        if kind == TEXT and not in_quotes and (choices := expand_braces(value)) != [value]:
            return [[*word[:at], (TEXT, choice, False), *word[at + 1 :]] for choice in choices]
    return [word]


def expand_braces(text: str) -> list[str]:
    """`a{b,c}`. What a range or a second pair of braces makes is unknown."""
    found = re.fullmatch(r"([^{}]*)\{([^{},]*,[^{}]*)\}([^{}]*)", text) if len(text) < 4096 else None
    if found:
        return [found[1] + choice + found[3] for choice in found[2].split(",")]
    return [UNKNOWN if "{" in text and ("," in text or ".." in text) else text]


def split_fields(sh: Shell, word: Word) -> list[list[tuple[str, bool]]]:
    """Each field as pieces of text, with whether the piece was quoted."""
    fields: list[list[tuple[str, bool]]] = [[]]
    for part in with_home(sh, word):
        kind, _, in_quotes = part
        text, is_whole = part_value(sh, part), kind == TEXT or in_quotes or (kind == VARIABLE and sh.is_zsh)
        for number, value in enumerate([text] if is_whole else re.split(r"[ \t\n]+", text)):
            if number:
                fields.append([])
            if value or in_quotes:
                fields[-1].append((value, in_quotes or (is_whole and kind != TEXT)))
    return [field for field in fields if field]


def part_value(sh: Shell, part: Part) -> str:
    kind, value, _ = part
    if kind == VARIABLE:
        value = variable_value(sh, *value)
    elif kind != TEXT:
        output = run_node(sh.fork(), value, Output())
        sh.inputs = sh.inputs | output.inputs
        value = output.text().rstrip("\n") if kind == OUTPUT else UNKNOWN
    sh.budget.spend(len(value) // 16)
    return str(value)


def variable_value(sh: Shell, name: str, operator: str, word: Word) -> str:
    """Of the operators in `${name...}`, only a default is worked out."""
    operand = expand_text(sh, word)
    if operator.lstrip(":") in ("-", "="):
        return sh.variables.get(name, UNKNOWN if name in os.environ or name.isdecimal() else "") or operand
    return sh.value(name) if operator.lstrip(":") in ("", "?") else UNKNOWN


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


# Programs that write no file unless their output is redirected. Any other without a row counts as a script.
HARMLESS = frozenset(
    "wc diff cmp stat file du df which type whoami id date sleep uname hostname tree jq column comm paste "
    "od xxd hexdump md5sum sha1sum sha256sum shasum printenv chown rmdir wait ls seq set "
    "umask ss tac rev fold expr nproc free uptime strings".split()
)


class Run:
    """One program with its arguments."""

    def __init__(self, words: Sequence[str], stdin: Output) -> None:
        name = words[0].replace("\\", "/").rpartition("/")[2]
        self.name = (name.lower() if WINDOWS else name).removesuffix(".exe").removesuffix(".cmd")
        self.words, self.stdin = list(words[1:]), stdin
        self.verb = ""  # its subcommand, once that has been taken off the words


def run_script(sh: Shell, text: str, stdin: Output) -> Output:
    check_length(text)
    return run_node(sh, Parser(text, sh.budget, sh.depth).whole(), stdin)


def run_part(sh: Shell, node: Node, stdin: Output) -> Output:
    """A part that is past a limit costs only itself: it gets half of the time left, and what it found is dropped."""
    plan, budget = sh.plan, sh.budget
    effects, sweeps, steps, deadline = len(plan.effects), len(plan.sweeps), budget.steps, budget.deadline
    budget.deadline -= budget.seconds() / 2
    try:
        return run_node(sh, node, stdin)
    except (Unchecked, RecursionError) as error:
        plan.effects, plan.sweeps = dict(first(plan.effects.items(), effects)), plan.sweeps[:sweeps]
        budget.steps = budget.checkpoint = steps
        plan.problems.append(str(error))
        sh.runs_script()
        return Output()
    finally:
        budget.deadline = deadline


def run_unread(_sh: Shell, node: Node, _stdin: Output) -> Output:
    raise Unchecked(node.words[0][0][1])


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
        if symbol == "<" and word and word[0][0] == PIPE:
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

    shows = dict.fromkeys(path for output in outputs for path in output.shows)
    inputs = (path for output in outputs for path in output.inputs)
    return Output(text, outputs[-1].ok if outputs else None, shows, inputs)


def shown(sh: Shell, names: Sequence[str], stdin: Output, whole: bool = False) -> Output:
    """The output of a program that displays files, or else its input."""
    source = joined([stdin if name == "-" else sh.content(name) for name in names or ["-"]])
    shows = [*source.shows, *(sh.path(name) for name in names if name != "-")]
    return Output(source.text if whole else UNKNOWN, shows=shows, inputs=source.inputs)


def run_maybe(sh: Shell, nodes: Sequence[Node], stdin: Output) -> Output:
    """Branches of which any may run. What they leave different is unknown afterwards."""
    forks = [sh.fork() for _ in nodes]
    output = joined([Output(), *(run_node(fork, node, stdin) for fork, node in zip(forks, nodes)), Output()])
    for fork in (fork for fork in forks if not fork.stopped):
        sh.cwd = sh.cwd if fork.cwd == sh.cwd else ""
        sh.variables.update({name: UNKNOWN for name, v in fork.variables.items() if sh.variables.get(name) != v})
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
            outputs.append((run_node if sh.depth else run_part)(sh, child, stdin))
        sh.budget.spend()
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
    """The children are a condition and a body in turn, and last perhaps an `else`."""
    possible = []
    for condition, body in zip(node.children[::2], node.children[1::2]):
        ok = run_node(sh, condition, stdin).ok
        possible += [body] if ok is not False else []
        if ok:
            break
    else:
        possible.append(node.children[-1] if len(node.children) % 2 else Node("list"))
    return run_maybe(sh, possible, stdin) if possible[1:] else run_node(sh, possible[0], stdin)


def run_rounds(sh: Shell, body: Node, name: str, values: Sequence[str]) -> Output:
    """A loop that tests its items works on only some of them, and which ones is not worked out."""
    outputs = []
    for value in values if len(values) <= MAX_FILES and not has_test(body) else [UNKNOWN]:
        sh.variables[name] = value
        outputs.append(run_node(sh, body, Output()))
    sh.stopped = "" if sh.stopped in ("break", "continue") else sh.stopped
    return joined(outputs)


def has_test(node: Node) -> bool:
    program = node.words[0][0][1] if node.words and node.words[0] else ""
    is_test = node.kind in ("if", "case") or program in ("[", "[[", "test", "grep", "break", "continue")
    return is_test or any(map(has_test, node.children))


def run_for(sh: Shell, node: Node, _stdin: Output) -> Output:
    values = [value for word in node.words[1:] for value in expand(sh, word)]
    return run_rounds(sh, node.children[0], expand_text(sh, node.words[0]), values)


def run_while(sh: Shell, node: Node, stdin: Output) -> Output:
    """`while read name` runs once for each known line, and any other loop once."""
    condition, body = node.children
    run_node(sh, condition, stdin)
    words = [word[0][1] for child in condition.children[:1] for word in child.words if word and word[0][0] == TEXT]
    names = Args(words[words.index("read") + 1 :], "-d -n -t -u -p").operands if "read" in words else []
    if len(names) == 1:
        return run_rounds(sh, body, names[0], stdin.text().splitlines())
    return run_later(sh, body, Output(), OFTEN if sh.plan.later else NEVER)


def run_simple(sh: Shell, node: Node, stdin: Output) -> Output:
    words = node.words
    if words and words[0] and words[0][0][1] in ("export", "local", "declare", "readonly", "typeset"):
        for word in words[1:]:
            assign(sh, word)
        return Output("")
    count = next((n for n, word in enumerate(words) if not is_assignment(word)), len(words))
    inner = sh.fork() if 0 < count < len(words) else sh  # `NAME=value program` sets NAME for that program alone
    for word in words[:count]:
        assign(inner, word)
    arguments: list[str] = []
    for word in words[count:]:
        arguments += expand(sh, word, globs=not arguments or bool(program_for(sh, Run(arguments[:1], stdin))))
    inputs = sh.inputs
    output = run_program(inner, arguments, stdin) if node.words else Output(stdin.text)  # as in `$(< file)`
    output.inputs |= inputs
    if inner is not sh and arguments[:1] == ["read"]:  # as in `IFS=, read a b`
        run_program(sh, arguments, stdin)
    return output


def program_for(sh: Shell, run: Run) -> Program | None:
    return sh.programs.get(run.name) or sh.programs.get(run.name.partition("@")[0].rstrip("0123456789."))


def run_program(sh: Shell, words: Sequence[str], stdin: Output) -> Output:
    if not words:
        return Output("")
    sh.budget.spend(len(words))
    run = Run(words, stdin)
    if run.name not in ("echo", "printf", "true", "sleep"):  # which are never why a command fails
        sh.plan.programs += 1
    program = program_for(sh, run)
    if program and run.words[-1:] in (["--help"], ["--version"]) and run.name not in ("echo", "printf"):
        return Output()
    output = program(sh, run) if program else None
    if not program and run.name not in HARMLESS:
        sh.runs_script()
    named = (sh.content(word).inputs for word in run.words[:20] if len(word) < 999)
    return output or Output(inputs=stdin.inputs.union(*named))


FLOW: dict[str, Callable[[Shell, Node, Output], Output]] = {
    "simple": run_simple, "list": run_list, "pipe": run_pipe, "not": run_not, "if": run_if, "for": run_for,
    "while": run_while, "unread": run_unread,
    "case": lambda sh, node, stdin: run_program(sh, [UNKNOWN], stdin),  # like any script
    "subshell": lambda sh, node, stdin: run_node(sh.fork(), node.children[0], stdin),
}  # fmt: skip


# --- Builtins ---------------------------------------------------------------------------------------------------------
# The programs that change the shell's own state, make text, or run other programs.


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
    sh.variables["OLDPWD"] = sh.cwd or UNKNOWN
    sh.cwd = path and absolute(os.path.normpath(path), "")
    return Output("", True if os.path.isdir(path) else None)


def stop_flow(sh: Shell, run: Run) -> Output:
    sh.stopped = run.name
    return Output("")


def set_variables(sh: Shell, run: Run) -> Output:
    """`read`, `unset`, `shift` and `shopt`."""
    if run.name == "shopt" and "globstar" in run.words:
        sh.globstar = run.words[0] == "-s"
    sh.variables.update(dict.fromkeys(run.words if run.name != "shift" else "123456789", UNKNOWN))
    return Output("")


def evaluate_test(sh: Shell, run: Run) -> Output:
    """Only a plain test of a file has a known result, as in `[ -f x ] || make_x`."""
    found = re.fullmatch(r"(! )?-([efds]) (.*?)(?: ])?", " ".join(run.words)) if len(run.words) < 5 else None
    if not found or not sh.path(found[3]) or sh.may_have_written() or sh.made:
        return Output("")
    test = {"e": os.path.exists, "f": os.path.isfile, "d": os.path.isdir, "s": size_of}[found[2]]
    return Output("", bool(test(sh.path(found[3]))) != bool(found[1]))


def echo(_sh: Shell, run: Run) -> Output:
    flags = run.words[0] if run.words[:1] in (["-n"], ["-e"], ["-ne"], ["-en"]) else ""
    text = " ".join(run.words[bool(flags) :])
    return Output((unescape(text) if "e" in flags else text) + ("" if "n" in flags else "\n"), True)


def printf(sh: Shell, run: Run) -> Output:
    """A format with no slot, or with one `%s`."""
    form, *values = run.words or [""]
    before, _, after = unescape(form).partition("%s")
    if form == "-v":
        return set_variables(sh, run)
    if "%" in before + after or len(form) * len(values) > MAX_COMMAND:
        return Output(UNKNOWN, True)
    return Output("".join(before + value + after for value in values or [""]), True)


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
    if args.has("-n"):
        return None
    if args.has("-c"):
        text, given = args.operand(0), args.operands[1:]
    else:
        text, given = script_text(sh, "-" if args.has("-s") else args.operand(0, "-"), run), args.operands
    if text == UNKNOWN:
        sh.runs_script()
        return None
    inner = sh.fork()
    inner.variables.update(zip("0123456789", [*given, *[UNKNOWN] * 10]))
    inner.is_zsh = sh.is_zsh if run.name in ("source", ".") else run.name == "zsh"
    return run_script(inner, text, Output())


def script_text(sh: Shell, name: str, run: Run) -> str:
    """A script on disk is not part of the command's text: what it writes is noticed afterwards."""
    return (run.stdin if name == "-" else sh.written.get(sh.path(name), Output())).text()


def evaluate_words(sh: Shell, run: Run) -> Output:
    inner = sh.fork()
    output = run_script(inner, " ".join(run.words), run.stdin)
    sh.cwd, sh.variables = inner.cwd, inner.variables
    return output


def wrapper(valued: str = "", skip: int = 0, folder: str = "", unless: str = "") -> Program:
    """A program that runs another, after `skip` operands of its own."""

    def unwrap(sh: Shell, run: Run) -> Output | None:
        args = Args(run.words, f"{valued} {folder}", in_order=True)
        inner, words = sh.fork(), args.operands[skip:]
        inner.cwd = sh.path(args.value(folder)) if args.has(folder) else sh.cwd
        if run.name == "mise" and "--" in words:  # the tools to use come first
            words = words[words.index("--") + 1 :]
        while words and is_assignment(word := [(TEXT, words[0], False)]):
            assign(inner, word)
            del words[0]
        words = ["sh", *words] if words[:1] == ["-c"] else words
        return None if args.has(unless) else run_program(inner, words, run.stdin)

    return unwrap


def subcommands(rows: dict[str, Program], valued: str = "", folder: str = "") -> Program:
    """A program whose first operand says what it does. With any other verb it counts as a script."""

    def choose(sh: Shell, run: Run) -> Output | None:
        args = Args([word for word in run.words if not word.startswith("+")], f"{valued} {folder}", in_order=True)
        program = by_word(rows).get(args.operand(0))
        inner = sh.fork()
        inner.cwd = sh.path(args.value(folder)) if args.has(folder) else sh.cwd
        run.verb, run.words = args.operand(0), args.operands[1:]
        # A workspace's member is picked by a name that only its manifest knows.
        if program and not args.has("--filter -F -w --workspace -r"):
            return program(inner, run)
        inner.runs_script()
        return None

    return choose


# ======================================================================================================================
# Programs: what each program that the guard knows would do, given its words
# ======================================================================================================================

# --- File programs ----------------------------------------------------------------------------------------------------
# What each kind of program does to the files that it is given.


def viewer(valued: str = "") -> Program:
    def view(sh: Shell, run: Run) -> Output:
        names = Args(run.words, valued).operands
        return (not names and pass_processes(sh, run)) or shown(sh, names, run.stdin, whole=run.name == "cat")

    return view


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
                sh.changes(EDIT, name)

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


def shred(sh: Shell, run: Run) -> None:
    for name in filter(sh.exists, Args(run.words, "-n -s --iterations --size").operands):
        sh.plan.shreds.append(sh.plan.add_file(REMOVE, sh.path(name)).path)


def chmod(sh: Shell, run: Run) -> None:
    """It harms nobody's lines, so no rule judges it. But the new mode is the caller's to commit."""
    for path in (real_path(sh.path(name)) for name in run.words[1:SMALL_FOLDER] if os.path.isfile(sh.path(name))):
        if is_guarded(path, sh.plan.settings):
            sh.plan.add(Effect(EDIT, path, key_of(path), UNJUDGED))


def fill_folder(sh: Shell, how: str, origin: str, target: str) -> None:
    """The files of a small folder are claimed at their new place. A larger one is a sweep."""
    names = small_folder(origin, sh.budget) if sh.path(target) and is_guarded(sh.path(target), sh.plan.settings) else []
    for name in names:
        effect = sh.does(REPLACE, f"{target}/{name}", follow=False)
        effect.source = moved_key(f"{origin}/{name}", effect) if how == MOVE else ""
    if not names and sh.is_folder(target):
        sh.does(REPLACE, target, covers=lambda name: os.path.lexists(f"{origin}/{name}"))
    sh.made.add(sh.path(target).rstrip("/"))


def moved_key(origin: str, arrival: Effect) -> str:
    """Only a file that is there already has a past to take along, and only to a name that is free."""
    is_move = os.path.lexists(origin) and not os.path.lexists(arrival.path)
    return key_of(real_path(origin, follow=False)) if is_move else ""


def transfer(sh: Shell, how: str, source: str, target: str, follow: bool = True) -> None:
    """Copies, or with MOVE moves, a file or folder to exactly `target`."""
    origin = sh.path(source)
    if origin and (origin == sh.path(target) or not (sh.exists(source) or sh.is_unsure())):
        return
    if sh.is_folder(source):
        fill_folder(sh, how, origin, target)
    else:
        effect = sh.saves(target, sh.content(source), follow=follow and how != MOVE)
        effect.source = moved_key(origin, effect) if how == MOVE else ""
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
    """Which of a folder's files it replaces or deletes is left to be observed."""
    args = Args(run.words, "-e -f --exclude --include --filter --rsh --exclude-from --files-from")
    *sources, target = args.operands or [UNKNOWN]
    if args.names <= {"-a", "-r", "-v", "-z", "-h", "-P", "--delete"} and ":" not in target[2:]:
        for source in sources if args.has("-a -r") else [name for name in sources if not sh.is_folder(name)]:
            transfer(sh, "copy", source, target if source.endswith("/") else into_folder(sh, source, target))
    sh.runs_script()


def dd(sh: Shell, run: Run) -> None:
    given = dict(word.partition("=")[::2] for word in run.words)
    sh.does(EDIT if "notrunc" in given.get("conv", "") else REPLACE, given.get("of", ""))


def sed(sh: Shell, run: Run) -> Output | None:
    words = list(run.words)
    for at in reversed(range(1, min(len(words), 20))):  # macOS: `-i ''` and `-i .bak`
        if re.fullmatch(r"-[a-zA-Z]*i", words[at - 1]) and re.fullmatch(r"|\.\w+", words[at]):
            words[at : at + 1] = [words[at]] if sh.exists(words[at]) else []
    args = Args(words, "-e -f -l -i? --expression --file")
    names = args.operands if args.has("-e --expression -f --file") else args.operands[1:]
    if re.search(r"[/;{\s\d$]g?w +\S", " " + " ".join(args.values("-e") or args.operands[:1])):  # it may write a file
        sh.runs_script()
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
    if not args.has("-p -n"):
        sh.runs_script()
    if args.has("-i"):
        for name in args.operands[0 if args.has("-e -E") else 1 :]:
            sh.changes(EDIT, name, follow=False)


def awk(sh: Shell, run: Run) -> Output | None:
    args = Args(run.words, "-F -v -f -i --include")
    program, *names = ([""] if args.has("-f") else []) + (args.operands or [""])
    for arrow, name in re.findall(r'\bprintf?\b[^;{}>\n]{0,200}(>>?) ?"([^"]+)"\s*(?:[;}]|$)', program):
        sh.does(REPLACE if arrow == ">" else EDIT, name)
    if "inplace" in args.values("-i --include"):
        for name in names:
            sh.changes(EDIT, name)
    return pass_processes(sh, run)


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
    for verb, name in re.findall(rf"(?m)^[ \t]{{0,99}}\*\*\* ({'|'.join(hows)}): ([^\r\n]+)", text):
        sh.does(hows[verb], name.strip(), follow=verb != "Delete File")
        if verb == "Move to":
            transfer(sh, MOVE, previous, name.strip())
        previous = name.strip()


def tar(sh: Shell, run: Run) -> None:
    """What an archive unpacks is left to be observed."""
    words = [("" if word.startswith("-") else "-") + word for word in run.words[:1]] + run.words[1:]
    args = Args(words, "-f -C -T -X --file --directory --exclude")
    if args.has("-c --create") and args.value("-f --file", "-") != "-":
        sh.does(REPLACE, args.value("-f --file"))
    elif not args.has("-t --list"):
        sh.runs_script()


def zip_files(sh: Shell, run: Run) -> None:
    sh.does(EDIT, Args(run.words, "-x -i").operand(0).removeprefix("-"))


PYTHON_FILES, SCRIPT_FILES = ".py .pyi .ipynb", ".js .jsx .mjs .cjs .ts .tsx .mts .cts .vue .svelte"
WEB_FILES = SCRIPT_FILES + " .json .jsonc .css .scss .less .html .md .mdx .yaml .yml .graphql"
FORMATTER_VALUES = (
    "--config --line-length --target-version --select --ignore --extend-select --exclude --extend-exclude --profile "
    "--output-format --stdin-filename --stdin-filepath --log-level --ignore-path --ignore-pattern --parser --plugin "
    "--ext --rule --max-warnings --format --edition --config-path --tab-width --print-width --skip --settings-path "
    "--max-line-length --manifest-path --package --emit --cache-dir --cache-location "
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
        endings, only_formats = tuple(suffixes.split()), sh.plan.only_formats

        def covers(name: str) -> bool:
            return name.endswith(endings) and not matches_any(name, filter(None, excluded))

        crate = os.path.dirname(args.value("--manifest-path"))
        for operand in args.operands or ([crate] if crate else default.split()):
            for pattern in expand_braces(operand.removesuffix("/...")):
                for name in [pattern] if sh.exists(pattern) else deep_glob(sh, pattern):
                    if not matches_any(name, negated):
                        sh.changes(EDIT, name, covers=covers)
        sh.runs_script()  # it also rewrites files that the ledger does not know
        sh.plan.only_formats = only_formats

    return rewrite


MANAGER_VALUES = (
    "--registry --tag --omit --include --loglevel --cache --reporter --store-dir --mode --child-concurrency "
    "--network-concurrency --network-timeout"
)


def package_manager(manifest: str, locks: str = "", bare: str = "") -> Program:
    """Edits the nearest manifest and the lock file beside or above it. The verbs in `bare` only install what the lock
    file says, unless they are given a package."""

    def manage(sh: Shell, run: Run) -> None:
        folder = "--prefix -C --cwd --dir --directory --project"
        args = Args(run.words, f"{folder} {MANAGER_VALUES}")
        start = absolute(os.path.normpath(sh.path(args.value(folder, "."))), "")
        sh.runs_script()
        elsewhere = "-g --global --location --no-save --dry-run --filter -w --workspace -p --package --script --check"
        only_installs = run.verb in bare.split() and not args.operands
        if only_installs or args.has(elsewhere + (" -F" if run.name == "pnpm" else "")):
            return
        if not os.path.isdir(start):  # an earlier part of the command makes it, and may make a manifest there
            return
        for names in (manifest, "" if args.has("--frozen --no-package-lock") else locks):
            paths = (f"{folder}/{name}" for folder in (start, *folders_above(start)) for name in names.split())
            sh.does(EDIT, next(filter(os.path.isfile, paths), ""))

    return manage


# --- List programs ----------------------------------------------------------------------------------------------------
# Those whose output names files to change or processes to kill.

PROCESSES = "\x01"  # starts a word that stands for the pids that a lookup would print: how it picks them, and by what
ONLY_LOOK = {*HARMLESS, "grep", "rg", "cat", "head", "tail", "echo"}  # for these, a list need not be worked out


FIND_TEST = r"((?:-not|!)\n)?-(name|path|type|maxdepth)\n(.*)\n"  # in words that each end with a line break


def find(sh: Shell, run: Run) -> Output:
    """Start folders, tests that must all hold, and one action. With anything else, what it does is observed."""
    roots = list(itertools.takewhile(lambda word: not word.startswith(("-", "(", "!")), run.words))
    is_action = [word.startswith(("-exec", "-delete", "-print")) for word in run.words]
    end = [*is_action, True].index(True)
    tests, action = "".join(word + "\n" for word in run.words[len(roots) : end]), run.words[end:]
    command = list(itertools.takewhile(lambda word: word not in (";", "+"), action[1:]))
    is_plain = not (re.sub(FIND_TEST, "", tests) or action[len(command) + 2 :] or "-execdir" in action)
    paths = found_files(sh, roots or ["."], re.findall(FIND_TEST, tests))
    if not any(word.startswith(("-exec", "-delete")) for word in action):
        return Output(lambda: "".join(path + "\n" for path in paths)) if is_plain else Output()
    if not command or command[0] not in ONLY_LOOK:
        sh.runs_script()
        for path in paths if is_plain else ():
            run_program(
                sh.fork(), substituted(sh, command if "-exec" in action else ["rm", "{}"], "{}", path), Output()
            )
    return Output()


def found_files(sh: Shell, roots: Iterable[str], tests: Sequence[tuple[str, str, str]]) -> Iterator[str]:
    for root in (word.rstrip("/") for word in roots):
        for name in files_beneath(sh.path(root), sh.budget):
            facts = {"name": os.path.basename(name), "path": f"{root}/{name}", "type": "f"}
            too_shallow = [str(depth) for depth in range(name.count("/") + 1)]  # values of -maxdepth that miss it
            if all(
                bool(negated) != (matches(facts[test], value) if test in facts else value not in too_shallow)
                for negated, test, value in tests
            ):
                yield facts["path"]


def substituted(sh: Shell, words: Sequence[str], mark: str, item: str) -> list[str]:
    sh.budget.spend(sum(len(word) + word.count(mark) * len(item) for word in words) // 16)
    return [word.replace(mark, item) for word in words]


def grep(sh: Shell, run: Run) -> Output | None:
    """As a filter of `ps`, or with -l and a pattern that is plain text."""
    args = Args(run.words, "--include --exclude --exclude-dir")
    pattern, roots = args.operand(0, UNKNOWN), args.operands[1:]
    if not roots and (of_ps := re.fullmatch(PROCESSES + r"(?:line:(\w*)\n)?", str(run.stdin.source))):
        if args.has("-v") and UNKNOWN in pattern:  # such as the shell's own pid
            return run.stdin
        earlier = bytes.fromhex(of_ps[1] or "").decode().splitlines()
        condition = ("!" if args.has("-v") else "") + pattern.replace("\\|", "|")
        return Output(process_word("line", "\n".join([*earlier, condition])))
    plain_options = {"-l", "-r", "-R", "-F", "--include", "--exclude", "--exclude-dir"}
    if not args.has("-l") or args.names - plain_options or re.search(r"[\0\\^$*+?[|(]", pattern):
        return pass_processes(sh, run)

    def found() -> Iterator[str]:
        for root in roots or ["."]:
            inside = files_beneath(sh.path(root), sh.budget) if run.name == "rg" or args.has("-r -R") else ()
            yield from [f"{root.rstrip('/')}/{name}" for name in inside] if sh.is_folder(root) else [root]

    included, excluded = args.values("--include") or ["*"], args.values("--exclude --exclude-dir")

    def is_listed(name: str) -> bool:
        is_included = any(matches(os.path.basename(name), glob) for glob in included)
        return is_included and not matches_any(name, excluded) and pattern in sh.read(sh.path(name))

    return Output(lambda: "".join(name + "\n" for name in filter(is_listed, found())))


def xargs(sh: Shell, run: Run) -> Output | None:
    args = Args(run.words, "-I -i? -n -d -P -L -s -a --max-args --delimiter --max-procs", in_order=True)
    if args.operand(0, "echo") in ONLY_LOOK:
        return None
    text = UNKNOWN if args.has("-a") or not program_for(sh, Run(args.operands, run.stdin)) else run.stdin.text()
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


def process_word(how: str, value: str) -> str:
    """It survives word splitting."""
    return f"{PROCESSES}{how}:{value.encode(errors='replace').hex()}\n" if UNKNOWN not in value else UNKNOWN


def pass_processes(_sh: Shell, run: Run) -> Output | None:
    """A filter such as `awk` or `cut` is taken to pass on the processes that it is given."""
    return run.stdin if str(run.stdin.source).startswith(PROCESSES) else None


def process_picker(valued: str, kills: bool) -> Program:
    """`pgrep`, `pkill`, `killall`, `lsof`, `fuser` and their kin."""

    def pick(sh: Shell, run: Run) -> Output:
        args = Args([word for word in run.words if not re.fullmatch(r"-(?:SIG)?[A-Z]{3,}\d?|-\d+", word)], valued)
        if run.name in ("lsof", "fuser", "kill-port"):
            ports = re.findall(r"(?<![\w./-])(?:-\w+:|\w*:)?(\d{2,5})\b", " ".join(run.words))
            targets = [("port", port) for port in ports]
        elif run.name in ("killall", "pidof"):
            targets = [("name", f"^{re.escape(name)}$") for name in args.operands]
        else:  # with a parent, a group or a terminal named, it picks among the caller's own
            pattern = f"^{args.operand(0)}$" if args.has("-x --exact") else args.operand(0)
            targets = [] if args.has("-P -g -s -t -F -v") else [("line" if args.has("-f --full") else "name", pattern)]
        words = "".join(process_word(how, value) for how, value in targets if value)
        if kills or (run.name == "fuser" and args.has("-k")):
            kill(sh, Run(["kill", *(word for word in run.words if word in ("-0", "-l")), *words.split()], run.stdin))
        return Output(words or UNKNOWN)

    return pick


def kill(sh: Shell, run: Run) -> None:
    words = [word for before, word in zip(["", *run.words], run.words) if before not in ("-s", "-n")]
    for word in words if {"-0", "-l"}.isdisjoint(run.words) and run.words[:2] != ["-s", "0"] else ():
        for how, value in re.findall(PROCESSES + r"(\w+):((?:[0-9a-f]{2})*)", word):
            sh.plan.kills.append((how, bytes.fromhex(value).decode()))
        if re.fullmatch(r"\d{1,9}|-\d{3,9}", word):  # a negative number of some size is a group, not a signal
            sh.plan.kills.append(("pid", word.lstrip("-")))


# --- Inline code ------------------------------------------------------------------------------------------------------
# The files that a Python or JavaScript snippet names by a literal or a variable. The rest is observed.

# A function's last name, with what it does to its arguments. In Python it counts only when imported from a module.
CODE_CALLS = by_word({
    "readFile require": READ, "writeFile createWriteStream truncate": REPLACE, "appendFile": EDIT,
    "remove unlink rmtree rm": REMOVE, "rename renames replace move": MOVE,
    "copy copy2 copyfile copytree copyFile cp": "copy",
})  # fmt: skip
PATH_METHODS = {"write_text": REPLACE, "write_bytes": REPLACE, "read_text": READ, "read_bytes": READ, "unlink": REMOVE,
                "rename": MOVE}  # fmt: skip


def code_does(sh: Shell, how: str, values: Sequence[object]) -> None:
    name, other = map(known_text, [*values, None, None][:2])
    if how == READ:
        sh.inputs.add(sh.path(name))
    elif how == REMOVE:
        sh.changes(REMOVE, name, follow=False, covers=everything)
    elif how in (MOVE, "copy"):
        transfer(sh, how, name, other if sh.is_folder(name) else into_folder(sh, name, other))
    else:
        sh.saves(name, Output(), append=how == EDIT or sh.path(name) in sh.inputs)


class PythonReader:
    """A value is a text, a list of values, or None for anything else. A path is its text."""

    def __init__(self, sh: Shell, argv: list[str]) -> None:
        self.sh = sh
        self.names: dict[str, Any] = {"sys.argv": argv}

    def value(self, node: Any) -> Any:
        import ast

        self.sh.budget.spend(3)
        if isinstance(node, ast.Constant):
            return node.value.replace("\ufffd", UNKNOWN) if isinstance(node.value, str) else node.value
        if isinstance(node, (ast.Name, ast.Attribute)):
            return self.names.get(dotted_name(node))
        if isinstance(node, ast.Call):
            return self.call(node)
        if isinstance(node, (ast.Assign, ast.AugAssign, ast.For, ast.If, ast.FunctionDef, ast.ClassDef, ast.Lambda)):
            return self.bind(node)
        values = [self.value(child) for child in ast.iter_child_nodes(node) if not isinstance(child, ast.expr_context)]
        if isinstance(node, ast.Subscript) and dotted_name(node.value) == "os.environ":
            return self.sh.value(str(values[1]))
        if isinstance(node, ast.Subscript) and isinstance(values[0], list) and isinstance(values[1], int):
            return (values[0][values[1] :] or [None])[0]
        if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Div)):
            return (os.path.join if isinstance(node.op, ast.Div) else str.__add__)(*map(known_text, values[::2]))
        if isinstance(node, ast.JoinedStr) or (isinstance(node, ast.FormattedValue) and not node.format_spec):
            return "".join(map(known_text, values))
        return values if isinstance(node, (ast.List, ast.Tuple)) else None

    def bind(self, node: Any) -> Any:
        """An assignment, a loop, or else code that may not run, after which what it assigns is unknown."""
        import ast

        if isinstance(node, ast.Assign):
            targets, values, body = node.targets, [self.value(node.value)], []
        elif isinstance(node, ast.For):
            items = self.value(node.iter)
            targets, values, body = [node.target], items if isinstance(items, list) else [None], node.body
        else:
            targets, values, body = [node], [None], []
        for value in values:
            for target in targets:
                stored = (name for name in ast.walk(target) if isinstance(getattr(name, "ctx", None), ast.Store))
                self.names.update({dotted_name(name): value if name is target else None for name in stored})
            for statement in body:
                self.value(statement)

    def call(self, node: Any) -> Any:
        name = dotted_name(node.func)
        module, _, last = name.rpartition(".")
        owner = self.value(node.func.value) if module else None
        values = [self.value(argument) for argument in node.args]
        named = {keyword.arg: self.value(keyword.value) for keyword in node.keywords}
        if isinstance(owner, str) and last in (*PATH_METHODS, "open"):
            name, values = last, [owner, *values]
        if name in ("open", "io.open") and (mode := known_text([*values[1:], named.get("mode", "r")][0])) != UNKNOWN:
            code_does(self.sh, REPLACE if "w" in mode else EDIT if set(mode) & set("a+") else READ, values)
        elif name in PATH_METHODS:
            code_does(self.sh, PATH_METHODS[name], values)
        elif module in ("os", "shutil") and last in CODE_CALLS:
            code_does(self.sh, CODE_CALLS[last], values)
        elif name == "fileinput.input" and named.get("inplace"):
            code_does(self.sh, EDIT, values)
        elif name == "os.chdir":
            self.sh.cwd = self.sh.path(known_text((values or [None])[0]))
        elif name in ("Path", "pathlib.Path", "os.path.join", "str"):
            return os.path.join(*map(known_text, values or ["."]))
        return None


def dotted_name(node: Any) -> str:
    return f"{dotted_name(node.value)}.{node.attr}" if hasattr(node, "attr") else getattr(node, "id", "?")


def known_text(value: object) -> str:
    return value if isinstance(value, str) and len(value) <= 4096 else UNKNOWN


def python_tree(code: str | bytes) -> Any:
    """Or None if the interpreter would refuse it."""
    import ast
    import warnings

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(code)
    except (SyntaxError, ValueError, MemoryError, RecursionError):
        return None


def read_python(sh: Shell, argv: list[str], code: str) -> None:
    if tree := python_tree(code.replace(UNKNOWN, "\ufffd")):
        PythonReader(sh, argv).value(tree)


def read_javascript(sh: Shell, _argv: list[str], code: str) -> None:
    """Reads tokens, not grammar: `name = 'literal'` and `writeFileSync(name, ...)` outside any block."""
    quoted_text = r"""'(?:[^'\\\n]|\\.)*'?|"(?:[^"\\\n]|\\.)*"?|`(?:[^`\\]|\\[\s\S])*`?"""
    found = re.findall(r"//[^\n]*|/\*(?:[^*]|\*(?!/))*|" + quoted_text + r"|[\w$]+|[=!]=+|=>|\S", code)
    tokens = [*(token for token in found if not token.startswith(("//", "/*"))), *";;;;;"]
    names: dict[str, str] = {}

    def value(at: int) -> str:
        token = tokens[at]
        if tokens[at : at + 4] == ["path", ".", "join", "("] and ")" in tokens[at : at + 20]:
            return os.path.join(*map(value, range(at + 4, tokens.index(")", at) + 1, 2)))
        if not re.match(r"[,);\w]", tokens[at + 1]) or "${" in token:
            return UNKNOWN
        return unescape(token[1:-1]) if token[0] in "'\"`" else names.get(token, UNKNOWN)

    depth, calls = 0, []
    for at, token in enumerate(tokens[:-5]):
        depth += (token == "{") - (token == "}")
        is_nodes = token.endswith(("Sync", "File", "Stream", "require"))
        how = CODE_CALLS.get(token.removesuffix("Sync")) if is_nodes else None
        if tokens[at + 1] == "=":
            names[token] = UNKNOWN if depth else value(at + 2)
        elif token == "chdir":
            break
        elif how and tokens[at + 1] == "(" and not depth:
            calls.append((how, [value(at + 2), value(at + 4)]))
    for how, values in sorted(calls, key=lambda call: call[0] != READ):  # a read may be an argument of the write
        code_does(sh, how, values)


def interpreter(read: Callable[[Shell, list[str], str], None], inline: str, valued: str) -> Program:
    def interpret(sh: Shell, run: Run) -> Output | None:
        split = min([*(at + 2 for at, word in enumerate(run.words) if word in ("-m", "-c")), len(run.words)])
        args = Args(run.words[:split], f"{inline} {valued}", in_order=True)
        argv = args.values("-m") + args.operands + run.words[split:]
        if args.has("-m") or program_for(sh, Run(argv or ["-"], run.stdin)) is own_command:
            return run_program(sh, argv, run.stdin)
        code = args.value(inline) if args.has(inline) else script_text(sh, args.operand(0, "-"), run)
        inner = sh.fork()
        inner.inputs = set()
        read(inner, ([run.name] if args.has(inline) else []) + argv, code if len(code) <= MAX_SCRIPT else "")
        sh.runs_script()
        return Output(inputs=inner.inputs | run.stdin.inputs)

    return interpret


def own_command(sh: Shell, run: Run) -> None:
    """The hook does for the command what a sandbox keeps it from doing, and can tell it which subagent ran it."""
    sh.plan.own_command = [sh.cwd, *run.words]


# --- Services ---------------------------------------------------------------------------------------------------------
# Which ones a command starts or stops.

COMPOSE_FILES = ("compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml")
SERVICE_VERBS = by_word({
    "stop kill down pause unload bootout delete del": STOP,
    "start up unpause load bootstrap run": START,
    "restart try-restart reload-or-restart kickstart": RESTART,
})  # fmt: skip


def add_service(sh: Shell, verb: str, names: Iterable[str], manager: str = "") -> None:
    if verb not in SERVICE_VERBS:
        return
    for name in names:
        if name and UNKNOWN not in name and len(name) < 200 and len(sh.plan.effects) < MAX_FILES:
            key = "service:" + name.removesuffix(".service")
            effect = Effect(SERVICE_VERBS[verb], key, key, claims=True)
            effect.program_number, effect.manager = sh.plan.programs, manager
            sh.plan.add(effect)
            if effect.how != STOP:  # judged apart, since the same command may stop it again
                start = sh.plan.add(Effect(TOUCH, key, key, STOPPED))
                start.others, start.manager = [EVERY_SERVICE] if manager else [], manager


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
    if verb in ("run", "exec", "cp"):
        sh.runs_script()


def compose(sh: Shell, run: Run) -> None:
    """The key is PROJECT/SERVICE, or the project alone for all of it: `db` of one project is not `db` of another."""
    valued = "-f -p --file --project-name --profile --env-file --project-directory --progress --ansi"
    outer = Args(run.words, valued, in_order=True)
    args = Args(outer.operands, "-t --timeout --scale --rmi --pull --wait-timeout --exit-code-from --signal")
    paths = [sh.path(name) for name in (outer.value("--project-directory", "."), *outer.values("-f --file"))]
    folder, *files = (path and real_path(path) for path in paths)
    named = outer.value("-p --project-name") or sh.variables.get("COMPOSE_PROJECT_NAME")
    project = named or compose_project(folder, files)
    verb = "" if args.operand(0) == "run" or "--dry-run" in run.words else args.operand(0)
    verb = "stop" if verb == "rm" and args.has("-s --stop") else verb
    add_service(sh, verb, [f"{project}/{name}" for name in args.operands[1:]] or [project])
    if args.operand(0) in ("run", "exec"):
        sh.runs_script()


def compose_project(folder: str, files: Sequence[str]) -> str:
    """The `name:` in its files, or else the name of their folder. Compose looks for them in the folders above, too."""
    usual = (f"{above}/{name}" for above in (folder, *folders_above(folder)) for name in COMPOSE_FILES)
    files = files or first(filter(os.path.isfile, usual), 1)
    names = re.findall(r"""(?m)^\ufeff?name: *["']?([\w-]+|\$)""", "\n".join(map(read_text, files)))
    named = names[-1].replace("$", UNKNOWN) if names else ""
    return named or os.path.basename(os.path.dirname(files[0]) if files else folder or UNKNOWN).lower()


# --- PowerShell -------------------------------------------------------------------------------------------------------
# Its words and cmdlets. Any other program is one of the shell's.

POWERSHELL_TOKEN = (
    r"<#[\s\S]*?(?:#>|\Z)|#[^\n]*|`\r?\n|@'[\s\S]*?(?:\n'@|\Z)|@\"[\s\S]*?(?:\n\"@|\Z)|[\d*]?>>?(?:&\d)?|&&|\|\||@?[({]"
    r"""|[;|\n)},=&]|(?:'[^']*'?|"(?:[^"`]|`[\s\S])*"?|\$\{\w+\}|`.|(?<=[\w-])=(?=\w)|[^\s;|(){},=&>'"`])+"""
)
# Each cmdlet with its aliases: what it does, and the parameters that its first operands stand for.
CMDLETS = by_word({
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
    "stop-process spps kill": ("kill", "id"),
})  # fmt: skip
SWITCHES = ("recurse", "force", "whatif", "append", "noclobber", "nonewline", "raw", "passthru", "confirm", "verbose",
            "notypeinformation", "wait", "nowait")  # fmt: skip
PARAMETERS = ("path", "literalpath", "filepath", "destination", "newname", "name", "value", "itemtype", "encoding",
              "filter", "include", "exclude", "variable", "outfile", "childpath", "type", "id")  # fmt: skip
METHOD = "::"  # marks a .NET file method, whose first argument alone is a path
FILE_METHODS = {"writeall": "set-content", "appendall": "add-content", "readall": "get-content", "delete": "del"}


def run_powershell(sh: Shell, text: str) -> Output:
    """What brackets hold is read as statements, and stands for the value of the last one."""
    check_length(text)
    sh.is_git_bash = False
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
    return Output(shows=shows)


def is_passed_over(opening: list[str]) -> bool:
    """Whether the block after these tokens does not run."""
    keyword, in_first = opening[0].lower(), len(opening) == 3
    return keyword in ("function", "filter") or (keyword == "if" and opening[1:2] == [f"'{not in_first}'"])


def powershell_word(sh: Shell, token: str) -> str:
    def value(found: re.Match[str]) -> str:
        name = (found[2] or "").strip("{}").lower().removeprefix("env:")
        known = sh.value(name if name in sh.variables else name.upper())
        sh.budget.spend(len(known) // 16)
        return found[1] or (UNKNOWN if found[3] else known)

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
        sh.variables[tokens[0][1:].lower().removeprefix("env:")] = value if tokens[1] == "=" else UNKNOWN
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
    row = CMDLETS.get(name)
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
    if not {"whatif", "noclobber", "variable"}.isdisjoint(given):
        return Output()
    paths = given.get(
        "path", [UNKNOWN] if how in (REMOVE, MOVE, "copy", "rename") else []
    )  # which then come from a pipe
    paths = paths if {"filter", "include", "exclude"}.isdisjoint(given) else [UNKNOWN]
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
    elif how == "kill":
        kill(sh, Run([how, *given.get("id", [])], Output()))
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


def windows_shell(sh: Shell, run: Run) -> Output | None:
    """`powershell -Command TEXT` and `cmd /c TEXT`. Without their switches, cmd's file commands are aliases here."""
    at = next((at for at, word in enumerate(run.words) if word.lower() in ("-c", "-command", "/c", "//c")), None)
    text = " ".join(run.words[at + 1 :]) if at is not None else UNKNOWN
    if run.name == "cmd":
        text = re.sub(r"(?i) //?[a-z]\b(?!/)", "", re.sub(r"(?i) //?s\b(?!/)", " -Recurse", text))
        text = re.sub(r"(?i)^move ", "move -Force ", text)
    sh.runs_script()
    return None if UNKNOWN in text else run_powershell(sh.fork(), text)


# --- Program table ----------------------------------------------------------------------------------------------------
# Every program that the guard knows.

REVISION = UNKNOWN + "revision:"  # starts a word that stands for a commit's id: unknown as text, but git can be asked
MODIFIED, DIRTY = UNKNOWN + "modified", UNKNOWN + "dirty"  # and for the files that differ from the index, or from HEAD
NAME_LISTS = {"diff --name-only": MODIFIED, "ls-files -m": MODIFIED, "diff --name-only HEAD": DIRTY}
GIT_QUESTIONS = (  # subcommands that change no file and take no commit off a branch
    "status log show diff grep blame fetch remote tag config reflog rev-parse rev-list ls-files ls-tree ls-remote "
    "cat-file describe shortlog merge-base show-ref for-each-ref check-ignore diff-tree archive"
).split()


def git(sh: Shell, run: Run) -> Output | None:
    """Only lists the command. The section on git commands asks git about it once the whole call has been read."""
    args = Args(run.words, "-C -c --git-dir --work-tree --namespace", in_order=True)
    inner, verb, words = sh.fork(), args.operand(0), args.operands[1:]
    for folder in args.values("-C"):
        inner.cwd = inner.path(folder)
    if args.has("--git-dir --work-tree") or not {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE"}.isdisjoint(sh.variables):
        inner.cwd = ""
    if verb in ("diff", "log", "show", "archive"):
        for name in Args(words, "--output -o").values("--output -o"):
            inner.does(REPLACE, name)
    if answer := git_answer(inner, " ".join(args.operands)):
        return Output(answer)
    sh.plan.adds_refs = sh.plan.adds_refs or verb in ("fetch", "pull", "remote", "branch", "tag")
    if verb and verb not in GIT_QUESTIONS:
        no_hooks = ["core.hooksPath=" + os.devnull] if sh.variables.get("HUSKY") == "0" else []
        command = GitCommand(inner.cwd, args.operands, args.values("-c") + no_hooks)
        command.follows_writes = sh.may_have_written()
        if verb in ("apply", "am"):
            files = [inner.content(word) for word in words if not word.startswith("-")]
            command.patches = joined(files or [run.stdin]).text()
        sh.plan.git.append(command)
    return None


def git_answer(sh: Shell, question: str) -> str:
    """What the questions print that agents put inside other commands, as in `git reset $(git merge-base HEAD main)`."""
    if question in ("rev-parse --show-toplevel", "branch --show-current", "rev-parse --abbrev-ref HEAD"):
        checkout = checkout_of(real_path(sh.cwd or "/"))
        if not checkout or question.endswith("toplevel"):
            return checkout.root if checkout else UNKNOWN
        may_have_switched = any(command.words[0] in ("checkout", "switch") for command in sh.plan.git)
        return UNKNOWN if may_have_switched else checkout.branch()
    found = re.fullmatch(r"rev-parse ([^-\s]\S*)|merge-base ([^-\s]\S*) ([^-\s]\S*)", question)
    return REVISION + (found[1] or f"{found[2]}...{found[3]}") if found else NAME_LISTS.get(question, "")


def as_git(*words: str) -> Program:
    """A program that the git rules judge as if it were this subcommand."""

    def listed_as_git(sh: Shell, run: Run) -> None:
        sh.plan.git.append(GitCommand(sh.cwd, [*words, *run.words]))
        sh.runs_script()

    return listed_as_git


def run_verb(sh: Shell, run: Run) -> Output:
    """As in `yarn prettier`, where the verb is the program."""
    return run_program(sh, [run.verb, *run.words], run.stdin)


@functools.cache
def program_table() -> dict[str, Program]:
    runner = wrapper(
        "-n -p --package --with --python --from --project --group --extra --env-file", folder="--directory"
    )
    node_locks = "package-lock.json pnpm-lock.yaml yarn.lock bun.lock bun.lockb"
    rows: dict[str, Program] = {
        # The shell's own
        "cd pushd popd": change_folder,
        "exit return break continue": stop_flow,
        "read unset shift shopt mapfile readarray": set_variables,
        "test [ [[": evaluate_test,
        "true :": lambda sh, run: Output("", True),
        "false": lambda sh, run: Output("", False),
        "echo": echo,
        "printf": printf,
        "pwd basename dirname realpath readlink": name_part,
        "mktemp": temporary_name,
        "eval": evaluate_words,
        "bash sh zsh dash ksh source .": run_shell,
        "powershell pwsh cmd": windows_shell,
        # Wrappers
        "env": wrapper("-u --unset", folder="-C --chdir"),
        "sudo doas": wrapper("-u -g -h -p -C --user", folder="-D --chdir", unless="-l -v"),
        "timeout gtimeout": wrapper("-s -k --signal --kill-after", skip=1),
        "flock": wrapper("-w -E --timeout", skip=1),
        "command": wrapper(unless="-v -V"),
        "builtin exec nohup time setsid caffeinate busybox": wrapper("-a -f -o"),
        "nice ionice stdbuf": wrapper("-n -c -i -o -e"),
        "npx bunx uvx pnpx": runner,
        "rtk": lambda sh, run: wrapper(skip=run.words[:1] in (["proxy"], ["err"], ["test"]))(sh, run),
        "mise": subcommands({"exec x": wrapper(folder="-C --cd")}, folder="-C --cd"),
        "direnv": subcommands({"exec": wrapper(skip=1)}),
        "pipenv pdm hatch pipx rye conda": subcommands({"run": runner}),
        "xargs": xargs,
        # Package managers
        "npm pnpm yarn bun": subcommands({
            "exec dlx x": runner,
            "prettier eslint biome lint-staged": run_verb,
            "add install i version": package_manager("package.json", node_locks, bare="install i version"),
            "remove rm uninstall un update up upgrade": package_manager("package.json", node_locks),
        }, "--filter -F -w --workspace", folder="-C --prefix --cwd --dir"),
        "uv": subcommands({
            "run": runner, "tool": subcommands({"run": runner}),
            "add remove": package_manager("pyproject.toml", "uv.lock"), "lock": package_manager("", "uv.lock"),
        }, folder="--directory --project"),
        "poetry": subcommands({
            "run": runner,
            "add remove": package_manager("pyproject.toml", "poetry.lock"),
            "update lock": package_manager("", "poetry.lock"),
        }, folder="-C --directory"),
        "bundle": subcommands({
            "exec": runner,
            "add remove": package_manager("Gemfile", "Gemfile.lock"), "update": package_manager("", "Gemfile.lock"),
        }),
        # Reading and listing
        "cat less more bat": viewer(),
        "head tail": viewer("-n -c --lines --bytes"),
        "nl": viewer("-b -n -s -w -v -i"),
        "find": find,
        "cut tr": pass_processes,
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
        "shred": shred,
        "chmod": chmod,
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
        "zip": zip_files,
        "patch": patch,
        "apply_patch": lambda sh, run: read_agent_patch(sh, "".join(run.words) or run.stdin.text()),
        "python py pypy": interpreter(read_python, "-c", "-m -W -X"),
        "node nodejs tsx": interpreter(read_javascript, "-e -p --eval --print", "-r --require --import --input-type"),
        # Formatters and fixers
        "ruff": subcommands({
            "format": formatter(PYTHON_FILES, default="."),
            "check": formatter(PYTHON_FILES, needs="--fix --fix-only --add-noqa", default="."),
        }, "--config"),
        "black": formatter(PYTHON_FILES, unless="-c --code", valued="-l -t"),
        "isort": formatter(PYTHON_FILES, unless="-c -d --stdout --df", valued="-l -w -p -s"),
        "autopep8 yapf autoflake docformatter": formatter(PYTHON_FILES, needs="-i --in-place"),
        "pyupgrade": formatter(PYTHON_FILES),
        "prettier": formatter(WEB_FILES, needs="-w --write"),
        "eslint oxlint standard": formatter(SCRIPT_FILES, needs="--fix", valued="-c -f", default="."),
        "stylelint": formatter(".css .scss .less", needs="--fix"),
        "biome": subcommands({
            "format check lint": formatter(SCRIPT_FILES + " .json .css", "--write --apply --fix", default="."),
        }),
        "gofmt goimports gofumpt": formatter(".go", needs="-w", valued="-r -local"),
        "go": subcommands({
            "fmt fix": formatter(".go", unless="-n", default="*.go"),
            "get": package_manager("go.mod", "go.sum"),
            "mod": subcommands({"tidy edit": package_manager("go.mod", "go.sum")}),
        }, folder="-C"),
        "deno": subcommands({"fmt": formatter(WEB_FILES, default=".")}),
        "golangci-lint": subcommands({"run": formatter(".go", needs="--fix", valued="-c", default=".")}),
        "rustfmt": formatter(".rs"),
        "cargo": subcommands({
            "fmt fix": formatter(".rs", unless="-p --package", default="."),
            "clippy": formatter(".rs", needs="--fix", unless="-p --package", default="."),
            "add remove rm": package_manager("Cargo.toml", "Cargo.lock"),
            "update": package_manager("", "Cargo.lock"),
        }, "--config"),
        "clang-format": formatter(".c .h .cc .cpp .hpp", needs="-i"),
        "shfmt": formatter(".sh .bash", needs="-w --write", valued="-i"),
        # Git and services
        "git": git,
        "gh": subcommands({"pr": subcommands({"checkout": as_git("pr-checkout")}, "-R --repo")}, "-R --repo"),
        "pre-commit pre_commit prek": as_git("pre-commit"),
        "lint-staged": as_git("lint-staged"),
        "systemctl": service_manager("-s -t -p -o -n --signal --type", unless="-H --host -M --machine --dry-run"),
        "pm2": service_manager("-i --name --only --env --interpreter --cwd"),
        "supervisorctl": service_manager("-c -s -u -p"),
        "launchctl": service_manager(),
        "brew": subcommands({"services": service_manager()}),
        "service rc-service": lambda sh, run: add_service(sh, Args(run.words).operand(1), run.words[:1]),
        "docker podman": docker,
        "docker-compose podman-compose": compose,
        # Processes
        "kill taskkill": kill,
        "ps": lambda sh, run: Output(PROCESSES),
        "pgrep pidof lsof fuser": process_picker("-u -U -G -P -g -s -t -F -d", kills=False),
        "pkill killall kill-port": process_picker("-u -U -G -P -g -s -t -F --signal", kills=True),
        "collision-guard collision_guard collision_guard.py": own_command,
    }  # fmt: skip
    return by_word(rows)


def new_shell(plan: Plan, cwd: str) -> Shell:
    """Claude Code runs commands in the user's own shell."""
    sh = Shell(plan, cwd, program_table())
    sh.is_zsh = (os.environ.get("CLAUDE_CODE_SHELL") or os.environ.get("SHELL", "")).endswith("zsh")
    return sh


# ======================================================================================================================
# Git commands: what each puts at stake, found by asking git and playing the call's commands in order
# ======================================================================================================================

HOOK_RUNNERS = r"(?m)^[^#\n]*\b(?:pre.commit\b[^\n]*\b(?:run|hook-impl)|hook-impl|prek|lint-staged)\b"


class Repo:
    """A checkout as it will be after the commands played so far."""

    def __init__(self, git: Git, plan: Plan, known_work: Sequence[str]) -> None:
        self.git, self.checkout, self.plan, self.known_work = git, git.checkout, plan, known_work
        self.command = GitCommand(git.checkout.root, [""])  # the one that is being played
        self.commits: dict[str, str] = {}
        self.stashes = git.checkout.stashes()
        self.is_shared = True  # some other actor is alive; if none is, it does not matter what a commit takes in
        self.deleted: list[str] = []  # refs
        self.tip = "HEAD"
        self.merged: list[str] = []  # commits that the call has brought into the tip
        self.new_commits = 0
        self.new_stashes: list[tuple[set[str], set[str]]] = []  # tracked and untracked names, the newest first

    @functools.cached_property
    def status(self) -> tuple[set[str], set[str]]:
        """The names that are staged, and those that differ from the index. Without git, the ledger's word stands."""
        letters = self.git.status("-uno")
        staged, modified = ({name for name in letters if letters[name][side] != " "} for side in (0, 1))
        return staged, set(self.known_work) if self.git.problem else modified

    @functools.cached_property
    def untracked(self) -> set[str]:
        names = self.git.names("ls-files", "-o", "--exclude-standard")
        return set(self.known_work if self.git.problem else names)

    def dirty(self) -> set[str]:
        return self.status[0] | self.status[1]

    def spelled_out(self, word: str) -> list[str]:
        if word not in NAME_LISTS.values():
            return [word]
        return [":/" + name for name in (self.dirty() if word == DIRTY else self.status[1])]

    def ignored(self, each_file: bool = False) -> set[str]:
        option = [] if each_file else ["--directory"]
        return set(self.git.names("ls-files", "-o", "-i", "--exclude-standard", *option))

    def without_repositories(self, names: set[str]) -> set[str]:
        """Git does not reach into a repository or a worktree that lies inside this one."""
        return {n for n in names if not (n.endswith("/") and os.path.exists(f"{self.checkout.root}/{n}.git"))}

    def setting(self, name: str) -> str:
        given = {key.lower(): value for key, _, value in (text.partition("=") for text in self.command.settings)}
        return given.get(name.lower()) or self.git.config.get(name.lower(), "")

    def is_on(self, args: Args, option: str, *settings: str) -> bool:
        """An option, or failing that the first of these settings that is set."""
        value = next(filter(None, map(self.setting, settings)), "false")
        is_off = args.has("--no" + option[1:]) or args.value(option) == "false"
        return not is_off and (args.has(option) or value.lower() not in ("false", "no", "off", "0"))

    def commit(self, name: str) -> str:
        """The commit that a revision names by now, or "". The call's own new commits count as the one before them."""
        name = name.removeprefix(REVISION)
        if "..." in name:  # git's own spelling of a merge base
            ends = [self.commit(end or "HEAD") for end in name.split("...")[:2]]
            return self.git.text("merge-base", *ends) if all(ends) else ""
        if back := re.fullmatch(r"(?:HEAD|@)(?:(\^*)|~(\d{0,4}))", name):
            steps = len(back[1]) if back[2] is None else int(back[2] or 1)
            name = f"{self.tip}~{max(0, steps - self.new_commits)}"
        name = "@{-1}" if name == "-" else name
        if name not in self.commits and name and not name.startswith("-") and UNKNOWN not in name:
            self.commits[name] = self.git.text("rev-parse", "-q", "--verify", name + "^{commit}")
        return self.commits.get(name, "")

    def differences(self, *commits: str) -> set[str]:
        """Between two commits, or between one and its parent."""
        words = ("-r", "--name-only", "--no-renames", "--no-commit-id", "--root")
        return set(self.git.names("diff-tree", *words, *commits) if all(commits) else ())

    def in_the_way(self, commit: str) -> set[str]:
        """The untracked files that a forced checkout of the commit would replace."""
        head = self.commit("HEAD")
        return self.differences(head, commit) & self.untracked if commit not in ("", head) else set()

    def select(self, names: Iterable[str], pathspecs: Sequence[str], unknown: str = "*") -> set[str]:
        """The names that the pathspecs select. One that is not known is taken for `unknown`: by default, everything."""
        patterns: tuple[list[str], list[str]] = [], []
        for spec in pathspecs:
            magic = re.sub(r"(?s)^(:\([^)]*\)|:[/!^]*:?|).*", r"\1", spec)
            base = self.checkout.root if "/" in magic or "top" in magic else self.command.cwd
            path = absolute(spec[len(magic) :].replace(UNKNOWN, unknown) or ".", base)
            real = real_path(path, follow=False) if path else UNKNOWN
            pattern = self.checkout.name_of(real) if is_beneath(real, self.checkout.root) else UNKNOWN
            patterns[bool(re.search(r"[!^]|exclude", magic))].append(pattern.replace("**/", "*"))

        def among(some: list[str]) -> set[str]:
            exact, globs = set(some), [pattern for pattern in some if re.search(r"[*?[]", pattern)]
            chosen = {name for name in names if not exact.isdisjoint(("", name, *folders_above(name)))}
            return chosen | {name for glob in globs for name in names if matches(name, glob)}

        return among(patterns[0] or [""]) - among(patterns[1])

    def stake(self, rule: str, how: str, names: Iterable[str], claims: bool = False, source: str = "") -> None:
        for name in names:
            path = f"{self.checkout.root}/{name.rstrip('/')}"
            self.plan.partly_staged.discard(path)
            effect = Effect(how, path, key_of(path), rule, claims)
            effect.verb, effect.source, effect.covers = self.verb(), source, everything if name.endswith("/") else None
            if not matches_any(path, self.plan.settings.ignore):
                (self.plan.sweeps.append if effect.covers else self.plan.add)(effect)

    def stake_object(self, rule: str, name: str, key: str) -> Effect:
        effect = self.plan.add(Effect(TOUCH, name, key, rule))
        effect.verb = self.verb()
        return effect

    def stake_commits(self, rule: str, having: str, lacking: str) -> None:
        """The commits that one tip has and the other lacks. One that was only rebased is not lacking."""
        if having and lacking:
            gained = self.merged if lacking == self.commit("HEAD") else []
            self.stake_listed(rule, "--cherry-pick", "--left-only", f"{having}...{lacking}", "--not", *gained)

    def stake_listed(self, rule: str, *revisions: str) -> None:
        for commit in self.git.text("rev-list", f"-n{MAX_COMMITS}", *revisions, "--").split():
            self.stake_object(rule, commit[:7], "commit:" + commit)

    def verb(self) -> str:
        """A denial lets only the same subcommand through, and `add` and `commit` count as one."""
        return "commit" if self.command.words[0] in ("add", "stage") else self.command.words[0]

    def discard(self, names: set[str], how: str = REVERT) -> None:
        self.stake(DISCARD, how, names)
        for side in (*self.status, vars(self).get("untracked", set())) if how == REVERT else ():
            side -= names

    def run_in_submodules(self, pathspecs: Sequence[str] = (), script: str = "git reset --hard") -> None:
        paths = re.findall(r"(?m)^\s*path *= *(.*\S)", read_text(self.checkout.root + "/.gitmodules"))
        for name in self.select(paths, pathspecs):
            if os.path.exists(f"{self.checkout.root}/{name}/.git"):
                run_script(new_shell(self.plan, f"{self.checkout.root}/{name}"), script, Output())

    def will_make(self, kind: str) -> None:
        self.plan.makes.append((kind, self.checkout.root))

    def move_head(self, commit: str) -> None:
        self.stake_object(HEAD, self.checkout.root, self.checkout.key())
        if commit:
            self.tip, self.new_commits, self.merged = commit, 0, []

    def move_ref(self, ref: str, new: str) -> None:
        """The one rule for taking commits off a branch. With no `new` it is deleted, which harms only the commits
        that no other branch has."""
        old, short = self.commit(ref), ref.split("/", 2)[-1]
        self.stake_commits(COMMIT, old, new)
        if old and not new:
            self.deleted.append(ref)
            others = (
                word
                for space in ("heads", "remotes")
                for word in (*["--exclude=" + name for name in self.deleted], f"--glob=refs/{space}")
            )
            self.stake_listed(COMMIT, old, "--not", *self.merged, *others)
        if old != new and ref.startswith("refs/heads/"):
            self.stake_object(BRANCH, short, f"branch:{self.checkout.common} {short}").others = [self.checkout.root]


def git_add(repo: Repo, args: Args) -> None:
    adds = args.operands or args.has("-A --all -u --update")
    if not (adds and repo.is_shared) or args.has("-n -p --patch -i --interactive -N --intent-to-add"):
        return
    staged, modified = repo.status
    untracked = set() if args.has("-u --update") else repo.untracked
    ignored = repo.ignored(each_file=True) if args.has("-f --force") else set()
    taken = repo.without_repositories(repo.select(modified | untracked | ignored, args.operands, UNKNOWN))
    repo.stake(TAKE, TOUCH, taken)
    staged |= taken
    modified -= taken
    untracked -= taken


def git_commit(repo: Repo, args: Args) -> None:
    repo.will_make(COMMIT)
    repo.plan.publishes = True
    if args.has("--amend") and not repo.new_commits:
        repo.stake_listed(COMMIT, "-n1", repo.tip)
    repo.new_commits += not args.has("--amend")
    if not repo.is_shared:
        return
    staged, modified = repo.status
    named = repo.select(repo.dirty(), args.operands, UNKNOWN) if args.operands or args.has("-a --all") else set()
    only = (args.operands and not args.has("-i --include")) or args.has("-o --only")
    taken = named if only else named | staged
    repo.stake(TAKE, TOUCH, taken)
    if not repo.command.follows_writes:  # or more may be staged by then
        repo.plan.partly_staged.update(f"{repo.checkout.root}/{name}" for name in (taken & modified) - named)
    staged -= taken
    modified -= named
    if repo.dirty() and not args.has("-n --no-verify") and hook_sets_work_aside(repo):
        repo.discard(repo.dirty() if only else set(modified), EDIT)


def hooks_folder(checkout: Checkout, configured: str) -> str:
    return absolute(from_home(configured), checkout.root) or checkout.common + "/hooks"


def hook_sets_work_aside(repo: Repo) -> bool:
    """Husky's own hook runs the file of the same name in the folder above, which may run a script in package.json."""
    folder = hooks_folder(repo.checkout, repo.setting("core.hooksPath"))
    text = read_text(folder + "/pre-commit")
    text += read_text(folder + "/../pre-commit") if text and folder.endswith("/_") else ""
    scripts = dict(re.findall(r'"([\w:-]+)": *"(.*)"', read_text(repo.checkout.root + "/package.json") if text else ""))
    called = [scripts.get(name, "") for name in re.findall(r"\b(?:npm|pnpm|yarn|bun) +(?:run +)?([\w:-]+)", text)]
    return bool(re.search(HOOK_RUNNERS, "\n".join(line[:300] for line in text.splitlines() + called)))


def git_stash(repo: Repo, args: Args) -> None:
    verb = "push" if args.dashes == 0 else args.operand(0, "push")
    name = args.operand(2 if verb == "branch" else 1, "0").removeprefix("refs/")
    entry = re.fullmatch(r"(?:stash@\{)?(\d{1,4})\}?|stash", name)
    if verb in ("push", "save"):
        stash_push(repo, args, [] if verb == "save" else args.operands[args.dashes != 0 :])
    elif verb == "clear" or (verb == "drop" and UNKNOWN in name):
        for commit in repo.stashes:
            stake_stash(repo, commit, "drop")
    elif verb in ("pop", "apply", "drop", "branch") and entry:
        stash_take(repo, verb, int(entry[1] or 0))


def stash_push(repo: Repo, args: Args, pathspecs: list[str]) -> None:
    staged, modified = repo.status
    tracked = staged if args.has("-S --staged") else modified if args.has("-k --keep-index") else repo.dirty()
    others = repo.untracked if args.has("-u --include-untracked -a --all") else set()
    others = others | repo.ignored() if args.has("-a --all") else others
    tracked, others = repo.select(tracked, pathspecs), repo.without_repositories(repo.select(others, pathspecs))
    repo.will_make(STASH)
    if tracked or others or repo.command.follows_writes:  # or git makes no entry, and a pop takes someone else's
        repo.new_stashes.insert(0, (tracked, others))
    repo.discard(tracked | others)


def stash_take(repo: Repo, verb: str, number: int) -> None:
    if number < len(repo.new_stashes):
        tracked, others = repo.new_stashes[number] if verb == "apply" else repo.new_stashes.pop(number)
        if verb != "drop":
            repo.status[1].update(tracked)
            repo.untracked.update(others)
        return
    for entry in repo.stashes[number - len(repo.new_stashes) :][:1]:
        if verb != "drop":
            untracked = repo.git.names("ls-tree", "-r", "--name-only", entry + "^3")
            names = repo.differences(entry + "^", entry).union(untracked)
            repo.stake(REWRITE, EDIT, names, claims=True, source="stash:" + entry)
        if verb != "apply":
            stake_stash(repo, entry, verb)
            repo.stashes.remove(entry)
        if verb == "branch":
            repo.move_head("")


def stake_stash(repo: Repo, commit: str, verb: str) -> None:
    keys = ["stash:" + entry for entry in repo.checkout.stashes()]
    effect = repo.stake_object(STASH, f"stash@{{{keys.index('stash:' + commit)}}}", "stash:" + commit)
    effect.others, effect.stash_verb = keys, verb


def revision_and_paths(repo: Repo, args: Args) -> tuple[str, list[str]]:
    """Without `--`, git takes the first operand for a revision if it is one."""
    if args.dashes is not None:
        return args.operand(0) if args.dashes else "", args.operands[args.dashes :]
    return (args.operands[0], args.operands[1:]) if repo.commit(args.operand(0)) else ("", args.operands)


def unstage(repo: Repo, pathspecs: Sequence[str]) -> None:
    staged, modified = repo.status
    names = repo.select(staged, pathspecs)
    staged -= names
    modified |= names
    for name in () if repo.new_commits else names:  # as in `git add -A && git reset theirs.py`
        repo.plan.effects.pop((key_of(f"{repo.checkout.root}/{name}"), TAKE), None)


def discard_all(repo: Repo, args: Args, target: str) -> None:
    repo.discard(repo.dirty() | repo.in_the_way(target))
    if repo.is_on(args, "--recurse-submodules", "submodule.recurse"):
        repo.run_in_submodules()


def git_reset(repo: Repo, args: Args) -> None:
    takes_paths = not args.has("--hard --soft --merge --keep")
    revision, paths = revision_and_paths(repo, args) if takes_paths else (args.operand(0), [])
    head, target = repo.commit("HEAD"), repo.commit(revision)
    if args.has("--hard"):
        discard_all(repo, args, target)
    elif args.has("--merge"):
        repo.discard(set(repo.status[0]))
    elif not args.has("--soft"):
        unstage(repo, paths)
    if paths or not revision or target == head:
        return
    repo.stake_commits(COMMIT, head, target)
    if args.has("--hard --keep --merge"):
        repo.stake(REWRITE, EDIT, repo.differences(head, target))
    else:  # the files stay as they are, so the next commit takes back all that the target has gained
        repo.stake_commits(SQUASH, target, head)
    repo.move_head(target)


def restore_paths(repo: Repo, args: Args, source: str, pathspecs: Sequence[str]) -> None:
    if not pathspecs:
        return
    at_stake = repo.dirty() | repo.in_the_way(repo.commit(source)) if source else repo.status[1]
    repo.discard(repo.select(at_stake, pathspecs))
    if source:
        changed = repo.differences(repo.commit("HEAD"), repo.commit(source))
        repo.stake(REWRITE, REVERT, repo.select(changed, pathspecs), claims=True)
    if repo.is_on(args, "--recurse-submodules", "submodule.recurse"):
        repo.run_in_submodules(pathspecs)


def git_restore(repo: Repo, args: Args) -> None:
    if args.has("-S --staged") and not args.has("-W --worktree"):
        unstage(repo, args.operands)
    else:
        restore_paths(repo, args, args.value("-s --source", "HEAD" if args.has("-S --staged") else ""), args.operands)


def git_checkout(repo: Repo, args: Args) -> None:
    revision, paths = revision_and_paths(repo, args)
    may_be_branch = not revision and args.dashes is None and len(paths) == 1
    if args.has("-b -B --orphan -t --track") or not paths or (may_be_branch and is_new_branch(repo, paths[0])):
        git_switch(repo, args)
    else:
        restore_paths(repo, args, revision, paths)


def is_new_branch(repo: Repo, name: str) -> bool:
    """One that git would make from a remote's, or one that names no file and that the call may fetch or make."""
    if remote_twin(repo, name):
        return True
    return repo.plan.adds_refs and not repo.select(repo.git.names("ls-files"), [name])


def remote_twin(repo: Repo, branch: str) -> str:
    """The commit that git would make a new local branch of this name from."""
    if re.search(r"[\0*?[]|^\.", branch):
        return ""
    return repo.git.text("for-each-ref", "--count=1", "--format=%(objectname)", "refs/remotes/*/" + branch)


def git_switch(repo: Repo, args: Args) -> None:
    if repo.commit("refs/heads/" + args.value("-b -c --create", UNKNOWN)) and not repo.deleted:
        return  # git refuses to make it again, as in `git switch topic || git switch -c topic`
    name, branch = args.operand(0, "HEAD"), repo.checkout.branch()
    target, reset = repo.commit(name) or remote_twin(repo, name), args.value("-B -C --force-create")
    if args.has("-f --force --discard-changes"):
        discard_all(repo, args, target)
    if reset and target:
        repo.move_ref("refs/heads/" + reset, target)
    creates = args.has("-b -c --create --orphan -d --detach") or reset not in ("", branch)
    if creates or name not in ("HEAD", branch) or repo.tip != "HEAD":
        repo.stake(REWRITE, EDIT, repo.differences(repo.commit("HEAD"), target))
        repo.move_head(target)


def pr_checkout(repo: Repo, args: Args) -> None:
    """`gh pr checkout`. What a pull request's number stands for is known only to the server."""
    git_switch(repo, Args([UNKNOWN if args.operand(0).isdecimal() else args.operand(0, UNKNOWN)]))
    if args.has("-f --force"):
        repo.discard(repo.dirty())


def git_branch(repo: Repo, args: Args) -> None:
    forced = args.has("-f --force")
    if args.has("-D") or (forced and args.has("-d --delete")):
        patterns = ["refs/heads/" + name.replace(UNKNOWN, "**") for name in args.operands[:MAX_COMMITS]]
        for ref in repo.git.text("for-each-ref", "--format=%(refname)", *patterns).split() if patterns else ():
            repo.move_ref(ref, "")
    elif args.operands and args.has("-M -C"):
        repo.move_ref("refs/heads/" + args.operands[-1], repo.commit(["HEAD", *args.operands][-2]))
    elif args.operands and forced:
        repo.move_ref("refs/heads/" + args.operands[0], repo.commit(args.operand(1, "HEAD")))


def git_update_ref(repo: Repo, args: Args) -> None:
    ref = "refs/heads/" + repo.checkout.branch() if args.operand(0) == "HEAD" else args.operand(0)
    if ref.startswith("refs/heads/"):
        repo.move_ref(ref, "" if args.has("-d") else repo.commit(args.operand(1)))


def git_push(repo: Repo, args: Args) -> None:
    """Judged by what was last fetched or pushed, since the guard opens no connection."""
    repo.plan.publishes = not args.has("-n")
    for spec in args.operands[1:MAX_COMMITS] or [""] if repo.plan.publishes else ():
        source, colon, target = spec.lstrip("+").partition(":")
        deletes = args.has("-d --delete") or bool(colon and not source)
        if not (deletes or spec.startswith("+") or args.has("-f --force --force-with-lease --mirror")):
            continue
        branch = (target or source or "HEAD").removeprefix("refs/heads/")
        ref = f"refs/remotes/{args.operand(0, 'origin')}/{repo.checkout.branch() if branch == 'HEAD' else branch}"
        ref = ref if spec else repo.git.text("rev-parse", "-q", "--verify", "--symbolic-full-name", "@{push}") or ref
        repo.move_ref(ref, "" if deletes else repo.commit(source or "HEAD"))


def git_clean(repo: Repo, args: Args) -> None:
    if args.has("-n -i --interactive") or not (args.has("-f --force") or repo.setting("clean.requireForce") == "false"):
        return
    names = set() if args.has("-X") else set(repo.untracked)
    names |= repo.ignored(any("/" in name.strip("./") for name in args.operands)) if args.has("-x -X") else set()
    if not args.has("-d") and not args.operands:
        folders = {name for name in repo.git.names("ls-files", "-o", "--directory") if name.endswith("/")}
        names = {name for name in names if folders.isdisjoint(folder + "/" for folder in folders_above(name))}
    kept = args.values("-e --exclude")
    chosen = {name for name in repo.select(names, args.operands or ["."]) if not matches_any(name, kept)}
    repo.discard(chosen if args.values("-f --force")[1:] else repo.without_repositories(chosen), REMOVE)


def interrupted(repo: Repo, args: Args) -> bool:
    """`--abort`, `--continue` and the like, which take up an earlier command."""
    if args.has("--abort --skip"):
        rebasing = any(os.path.isdir(f"{repo.checkout.git_dir}/rebase-{kind}") for kind in ("merge", "apply"))
        repo.discard(repo.dirty() if rebasing else set(repo.status[0]))
    if args.has("--continue"):
        repo.will_make(COMMIT)
    return args.has("--abort --skip --continue --quit --edit-todo --show-current-patch")


def bring_in(repo: Repo, args: Args, revision: str, *autostash: str) -> bool:
    """The part that merge, pull and rebase share. Returns whether there is anything to bring in."""
    if repo.is_on(args, "--autostash", *autostash):
        repo.discard(repo.dirty(), EDIT)
    target = repo.commit(revision)
    base = target and repo.git.text("merge-base", repo.commit("HEAD"), target)
    repo.will_make(COMMIT)
    repo.merged += [target] if target else []
    if args.value("-s --strategy") != "ours":
        repo.stake(REWRITE, EDIT, repo.differences(base, target))
    return not target or base != target


def git_merge(repo: Repo, args: Args) -> None:
    for revision in () if interrupted(repo, args) else args.operands[:MAX_COMMITS] or ["@{upstream}"]:
        bring_in(repo, args, revision, "merge.autoStash")


def git_pull(repo: Repo, args: Args) -> None:
    """Judged by what was last fetched, since the guard opens no connection."""
    revision = "/".join(args.operands[:2]).removeprefix("./") if args.operand(1) else "@{upstream}"
    rebases = args.has("-r") or repo.is_on(args, "--rebase", f"branch.{repo.checkout.branch()}.rebase", "pull.rebase")
    bring_in(repo, args, revision, "pull.autoStash", "rebase.autoStash" if rebases else "merge.autoStash")


def git_rebase(repo: Repo, args: Args) -> None:
    if interrupted(repo, args):
        return
    if args.operand(1):
        git_switch(repo, Args(args.operands[1:2]))
    onto, upstream = repo.commit(args.value("--onto")), args.operand(0, "@{upstream}")
    if onto:  # which drops the commits from there to the upstream
        repo.stake(REWRITE, EDIT, repo.differences(onto, repo.commit(upstream)))
        repo.stake_commits(COMMIT, repo.commit(upstream), onto)
    moves = bring_in(repo, args, onto or upstream, "rebase.autoStash")
    if moves or args.has("-i --interactive --onto -f --force-rebase --root --autosquash"):
        repo.move_head("")


def git_pick(repo: Repo, args: Args) -> None:
    """`cherry-pick` and `revert`."""
    for revision in () if interrupted(repo, args) else args.operands[:MAX_COMMITS]:
        ends = [repo.commit(end or "HEAD") for end in revision.split("..")[:2]]
        repo.stake(REWRITE, EDIT, repo.differences(*ends), claims=args.has("-n --no-commit"))
        repo.will_make(COMMIT)


def git_apply(repo: Repo, args: Args) -> None:
    if args.has("--check --stat --numstat --summary --cached") and not args.has("--apply"):
        return
    text, wanted, unwanted = repo.command.patches, args.values("--include"), args.values("--exclude")
    start = "" if "diff --git " in text else repo.checkout.name_of(repo.command.cwd)  # git's own names are from the top
    folder = os.path.join(start, args.value("--directory"))
    names = [os.path.join(folder, stripped(name, args.value("-p", "1"))) for name in patched_names(text)]
    names = [name for name in names if (not wanted or matches_any(name, wanted)) and not matches_any(name, unwanted)]
    repo.stake(REWRITE, EDIT, repo.select(names, ["."]), claims=True)


def git_rm(repo: Repo, args: Args) -> None:
    if args.operands and not args.has("-n --cached"):
        repo.stake(REWRITE, REMOVE, repo.select(repo.git.names("ls-files"), args.operands, UNKNOWN), claims=True)
        if args.has("-f --force") and UNKNOWN in "".join(args.operands):
            repo.discard(repo.select(repo.dirty(), args.operands), REMOVE)


def git_mv(repo: Repo, args: Args) -> None:
    if not args.has("-n"):
        words = ["mv", "-f" if args.has("-f --force") else "-n", "--", *args.operands]
        copy_files(new_shell(repo.plan, repo.command.cwd), Run(words, Output()))


def git_submodule(repo: Repo, args: Args) -> None:
    if args.operand(0) in ("update", "deinit") and args.has("-f --force"):
        repo.run_in_submodules(args.operands[1:])
    elif args.operand(0) == "foreach":
        words = repo.command.words[repo.command.words.index("foreach") + 1 :]
        repo.run_in_submodules((), " ".join(Args(words, in_order=True).operands))


def git_worktree(repo: Repo, args: Args) -> None:
    path = absolute(args.operand(1), repo.command.cwd)
    repo.plan.obeys = repo.plan.obeys or args.operand(0) == "add"
    if args.operand(0) not in ("remove", "move") or not path:
        return
    roots = re.findall(r"(?m)^worktree (.*)", repo.git.text("worktree", "list", "--porcelain"))
    by_last_names = [root for root in roots if root.endswith("/" + args.operand(1))]  # which git accepts too
    for root in [real_path(path)] if real_path(path) in roots else by_last_names:
        repo.stake_object(WORKTREE, root, "worktree:" + key_of(root))
        if args.operand(0) == "remove" and args.has("-f --force"):
            repo.plan.add_file(REMOVE, root, covers=everything)


def pre_commit(repo: Repo, args: Args) -> None:
    """It sets unstaged changes aside while its hooks run, unless told which files to check, and hooks may rewrite."""
    if args.operand(0, "run") == "run":
        repo.discard(repo.select(repo.dirty(), args.operands[1:] or ["."] if args.has("--files") else []), EDIT)


def lint_staged(repo: Repo, args: Args) -> None:
    repo.discard(set(repo.status[0]) if args.has("--no-stash") else repo.dirty(), EDIT)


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
    "branch": (git_branch, "-u --set-upstream-to --sort --format"),
    "update-ref": (git_update_ref, "-m"),
    "push": (git_push, "-o --push-option --repo"),
    "clean": (git_clean, "-e --exclude"),
    "merge": (git_merge, MERGE_VALUES),
    "pull": (git_pull, MERGE_VALUES),
    "rebase": (git_rebase, MERGE_VALUES.removeprefix("-m")),
    "cherry-pick": (git_pick, "-m -X --mainline"),
    "revert": (git_pick, "-m -X --mainline"),
    "apply": (git_apply, "-p -C --include --exclude --directory --whitespace"),
    "am": (git_apply, "-p -C --include --exclude --directory --whitespace"),
    "mv": (git_mv, ""),
    "rm": (git_rm, ""),
    "submodule": (git_submodule, ""),
    "worktree": (git_worktree, ""),
    "pr-checkout": (pr_checkout, "-b --branch -R --repo"),
    "pre-commit": (pre_commit, "-c --config --hook-stage --from-ref --to-ref"),
    "lint-staged": (lint_staged, ""),
}


def play_git(plan: Plan, open_repo: Callable[[str], Repo | None]) -> None:
    """An alias or a submodule adds commands to the list, and those are played next."""
    waiting, plan.git = plan.git[::-1], []
    while waiting and len(plan.git) < MAX_COMMITS:
        command = waiting.pop()
        plan.git.append(command)
        plan.runs_script(command.cwd)  # git and its hooks may change more files than can be foreseen
        repo, count = open_repo(command.cwd) if os.path.isdir(command.cwd) else None, len(plan.git)
        if repo:
            command.cwd, repo.command = real_path(command.cwd), command
            play_command(repo, command.words[0], command.words[1:])
        elif not command.cwd and command.words[0] in ("reset", "checkout", "restore", "clean", "stash"):
            plan.problems.append(f"the folder in which git {command.words[0]} runs is not known")
        waiting += reversed(plan.git[count:])
        del plan.git[count:]


def play_command(repo: Repo, verb: str, words: Sequence[str]) -> None:
    if verb in GIT_COMMANDS:
        args = Args([name for word in words for name in repo.spelled_out(word)], GIT_COMMANDS[verb][1])
        args.operands += [UNKNOWN] if args.has("--pathspec-from-file") else []
        if not args.has("-h --help --dry-run"):
            GIT_COMMANDS[verb][0](repo, args)
    elif alias := repo.setting("alias." + verb):
        in_shell = alias.startswith("!")  # which git runs at the top of the checkout
        sh = new_shell(repo.plan, repo.checkout.root if in_shell else repo.command.cwd)
        text = " ".join([alias[1:] if in_shell else "git " + alias, *map(shell_word, words)])
        if function := re.fullmatch(r"(?s)!\s*(\w+) *\(\) *\{(.*)\} *; *\1", alias):  # the usual way to take arguments
            text = re.sub(r'"?\$[@*]"?', lambda _: " ".join(map(shell_word, words)), function[2])
        run_program(sh, ["sh", "-c", text, "git", *words], Output())


# ======================================================================================================================
# Tools: from a tool call to its plan
# ======================================================================================================================

OWN_SERVER = "collision-guard_guard__"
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


def words_of(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name[:200])]


def plan_of(call: Call, settings: Settings, budget: Budget) -> Plan:
    plan = Plan(settings, budget)
    try:
        read_call(call, plan)
    except (Unchecked, RecursionError) as error:
        plan.problems.append(str(error))
        plan.runs_script(call.cwd)
    return plan


def read_call(call: Call, plan: Plan) -> None:
    kind, given = TOOLS.get(call.tool), call.input
    if kind in FILE_HOWS:
        plan.add_file(kind, path_named(call, plan.budget), follow=kind != REMOVE)
    elif kind:
        cwd = absolute(text_in(given, "dir_path", "working_directory", "workdir", "cwd") or ".", call.cwd)
        if call.detached:
            plan.background, plan.later = True, ONCE
        sh, command = new_shell(plan, cwd.removesuffix("/.") or cwd), text_in(given, "command")
        if "TMPDIR" in command and is_sandboxed(call):
            sh.variables["TMPDIR"] = UNKNOWN  # the sandbox moves it, so what is written there is observed
        read_command(sh, kind, command)
    elif (
        call.tool == "ExitWorktree"
        and given.get("action") == "remove"
        and (checkout := checkout_of(real_path(call.cwd)))
    ):
        plan.git.append(GitCommand(checkout.root, ["worktree", "remove", "--force", checkout.root]))
    elif call.tool.startswith("mcp__") and OWN_SERVER not in call.tool:
        server, _, tool = call.tool[5:].partition("__")
        read_mcp_call(new_shell(plan, call.cwd), server, tool, given)


def is_sandboxed(call: Call) -> bool:
    checkout = checkout_of(call.cwd)
    project = f"{checkout.root if checkout else call.cwd}/.claude"
    paths = settings_folder("claude") + "/settings.json", project + "/settings.json", project + "/settings.local.json"
    return call.host == "claude" and any('"sandbox"' in read_text(path) for path in paths)


def predicted(call: Call, old: bytes) -> bytes | None:
    """What an Edit or a Write will leave in its file."""
    given = {name: text.encode(errors="replace") for name, text in call.input.items() if isinstance(text, str)}
    if TOOLS.get(call.tool) == REPLACE:
        return given.get("content", given.get("file_text"))
    before, after = given.get("old_string", given.get("old_str")), given.get("new_string", given.get("new_str"))
    if before is None or after is None:
        return None
    if before not in old:  # the hosts match a file with CRLF against text that has none
        before, after = before.replace(b"\n", b"\r\n"), after.replace(b"\n", b"\r\n")
    return old.replace(before, after, -1 if call.input.get("replace_all") and before else 1)


def read_command(sh: Shell, kind: str, text: str) -> None:
    if kind == PATCH:
        read_agent_patch(sh, text)
        return
    sh.plan.only_formats = True
    output = run_powershell(sh, text) if kind == POWERSHELL else run_script(sh, text, Output())
    for path in output.shows[:MAX_FILES]:
        sh.plan.add_file(READ, path)
    for sweep in sh.plan.sweeps:
        if sweep.how in (REMOVE, MOVE):
            sh.plan.add(Effect(TOUCH, sweep.path, "worktree:" + sweep.key, WORKTREE))


def read_mcp_call(sh: Shell, server: str, tool: str, given: dict[str, Any]) -> None:
    """It may be a git command, carry a patch or a shell command, name local files, or change something remote."""
    if tool in MCP_GIT:
        verb, argument = MCP_GIT[tool]
        folder = sh.path(text_in(given, "repo_path") or ".")
        sh.plan.git.append(GitCommand(folder, [verb, *texts_of(given.get(argument))]))
        return
    words = words_of(text_in(given, "method")) + words_of(tool)
    how, query = mcp_meaning(words, given), text_in(given, "query", "sql").lstrip()[:8].lower()
    sh.cwd = sh.path(text_in(given, "projectPath", "cwd") or ".")
    if how == EDIT and text_in(given, "input", "patch").startswith("*** Begin Patch"):
        read_command(sh, PATCH, text_in(given, "input", "patch"))
    elif how == SHELL and not query:
        read_command(sh, SHELL, text_in(given, "command"))
    elif paths := local_paths(sh, given):
        in_part = given.get("mode") == "append" or (how == REMOVE and words[-1] in ("lines", "symbol"))
        add_local(sh, how, paths, in_part)
    elif how not in ("", READ, "copy") and may_overwrite(words, query):
        add_remote(sh.plan, server, given)


def add_local(sh: Shell, how: str, paths: Sequence[str], in_part: bool) -> None:
    """A move within one file, such as the renaming of a symbol, is an edit."""
    if paths[1:] and how in (MOVE, "copy"):
        code_does(sh, how, paths)
    elif how in FILE_HOWS:
        is_edit = how == MOVE or (in_part and how != READ)
        for path in paths:
            sh.does(EDIT if is_edit else how, path, covers=everything if how == REMOVE else None)


def may_overwrite(words: Sequence[str], query: str) -> bool:
    """To create something, add to it or query it undoes nobody's change."""
    only_adds = "comment" in words or "append" in words or ("create" in words and "update" not in words)
    return not only_adds and (
        not query or query.startswith(("update", "delete", "alter", "drop", "truncate", "replace"))
    )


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
        plan.add(Effect(CHANGE, key, key, claims=True)).program_number = plan.programs


# ======================================================================================================================
# Checking: from a plan to a verdict, with the reservation in the same transaction
# ======================================================================================================================

NEED_A_CHECKOUT = ("stash", "switch", "pull", "merge", "rebase", "pr-checkout")  # no other way on fits these
GIT_PASS = 10 * MINUTE  # how long a git denial lets the same subcommand through
DENIAL_MEMORY = 10 * MINUTE  # how long a denied call is remembered, to count its repetitions
MAX_RACES = 3  # times that a call is judged again because another call changed the claims meanwhile
MAX_UNREAD = 2000  # characters of Warned.unread: the fingerprints of some eighty calls of one batch
MAX_DENIALS = 2  # of one call for the same things. A third goes through, whatever the guard believes about the caller.


class Conflict:
    """An effect and a peer that stands in its way. It is not denied again while its reason, `key` and `mark` stay the
    same. Each rule picks a mark that changes when the matter is new: with a new claim, new work or a new reading."""

    def __init__(self, effect: Effect, other: Actor, mark: int, since: float, why: str = "", rule: str = "") -> None:
        self.effect, self.other, self.mark, self.since, self.why = effect, other, mark, since, why
        self.rule, self.key, self.path = rule or effect.rule, effect.key, effect.path

    def reason(self) -> str:
        """An agent that obeyed a denial of one git subcommand is still stopped at another."""
        return f"{self.rule} {self.effect.verb}" if self.rule in GIT_RULES else self.rule


class Facts:
    """The ledger's rows about a call's resources, each kind by key. The rules are functions of these alone."""

    def __init__(self, ctx: Context, effects: Sequence[Effect], sees_reads: bool) -> None:
        ledger, self.me, self.now, self.ttl, self.actor = ctx.ledger, ctx.me, ctx.now, ctx.settings.ttl, ctx.actor
        self.owner, self.sees_reads = ctx.owner, sees_reads
        files = [effect.key for effect in effects if is_file_key(effect.key)]
        self.keys = list({key: 0 for e in effects for key in (*keys_around(e.key), *e.others)})
        self.claims = ledger.by_key(Claim, self.keys, until=Between(ctx.now))
        self.files, self.views, self.work = ledger.files(files), ledger.by_key(View, files), ledger.by_key(Work, files)
        self.stashed = ledger.by_key(Stashed, (effect.source for effect in effects if effect.rule == REWRITE))
        self.made = ledger.by_key(Authorship, (key for key in self.keys if not is_file_key(key)))
        for effect in (effect for effect in effects if effect.rule == HEAD):
            self.work[effect.key] = ledger.find(Work, checkout=effect.path, private=0)
        self.present = ctx.find_actors(fate="") if any(e.rule in (WORKTREE, BRANCH, PROCESS) for e in effects) else []
        self.commons = {a.id: checkout.common for a in self.present if (checkout := ctx.checkout(a.checkout))}
        rows: list[Any] = [
            row for table in (self.claims, self.work, self.made) for some in table.values() for row in some
        ]
        numbers = {row.actor for row in rows} | {actor.id for actor in self.present}
        # Found here, since to probe a process is not for a transaction.
        self.dead = {number for number in numbers if not is_live(ctx, number)}

    def are_current(self, ledger: Ledger) -> bool:
        """Asked under the lock, since the facts were read before it: whether no claim has come or gone since, and no
        subagent was found to have left its rows to its parent."""
        tables = self.claims, ledger.by_key(Claim, self.keys, until=Between(self.now))
        before, now = ({(c.key, c.actor, c.mark) for claims in table.values() for c in claims} for table in tables)
        return before == now and not any(self.actor(number).heir for number in self.dead)

    def is_peer(self, actor: int, parent_too: bool = False) -> bool:
        """Whether that actor is alive and is not the caller. The caller's parent counts only with `parent_too`."""
        is_family = actor == self.me.id or (actor == self.me.parent and not parent_too)
        return not is_family and actor not in self.dead


def held(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    holders = set()
    for key in keys_around(effect.key):
        claims = facts.claims.get(key, ())
        for claim in claims:
            if facts.is_peer(claim.actor) and (claim.manual or effect.how != START):
                conflict = Conflict(effect, facts.actor(claim.actor), claim.mark, claim.since, claim.why)
                conflict.key, conflict.path = claim.key, claim.path
                holders.add(claim.actor)
                yield conflict
        if any(claim.manual and claim.actor == facts.me.id for claim in claims):
            break  # it was taken out of any folder claim above
    if effect.how == REMOVE:  # uncommitted lines outlast their claim
        yield from (conflict for conflict in uncommitted(effect, facts) if conflict.other.id not in holders)


def stale(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    me, file, views = facts.me, facts.files.get(effect.key), facts.views.get(effect.key, [])
    mine = next((view for view in views if view.actor == me.id), View())
    if not file or not facts.sees_reads or mine.digest == file.digest:
        return
    if file.digest == ABSENT and not (mine.seen and effect.how == REPLACE):
        return
    for view in sorted(views, key=lambda view: -view.wrote):
        # What a finished subagent wrote is the session's own, unless the caller has a copy from before.
        is_ours = view.actor in (me.id, me.parent) or (not mine.seen and facts.owner(view.actor) in (me.id, me.parent))
        if view.wrote > (mine.seen or me.parent or me.id) and not is_ours:
            yield Conflict(effect, facts.actor(view.actor), mine.seen, view.at, rule=STALE)
            return


def held_or_stale(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    yield from held(effect, facts)
    yield from stale(effect, facts) if effect.how in (REPLACE, REMOVE) else ()


def uncommitted(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    """A parent's work is in the way of its subagent's discards, though not of its edits and commits."""
    discards = effect.rule == DISCARD and effect.verb != "commit"
    for work in facts.work.get(effect.key, ()):
        is_owned = not work.private or any(claim.actor == work.actor for claim in facts.claims.get(work.key, ()))
        if work.matters and is_owned and facts.is_peer(work.actor, parent_too=discards):
            yield Conflict(effect, facts.actor(work.actor), work.mark, work.at)


def rewritten(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    """To apply a stash entry gives the lines in it back to their writers."""
    writers = {row.actor for row in facts.stashed.get(effect.source, ())}
    writers -= {work.actor for work in facts.work.get(effect.key, ())}  # which have written there again since
    return (conflict for conflict in held(effect, facts) if conflict.other.id not in writers)


def made_by_peer(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    for row in facts.made.get(effect.key, ()):
        if facts.is_peer(row.actor):
            yield Conflict(effect, facts.actor(row.actor), row.actor, row.at)


def at_work_here(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    """Work that is finished does not pin the branch."""
    busy = {conflict.other.id: conflict.since for conflict in uncommitted(effect, facts)}
    busy.update({c.other.id: c.since for c in made_by_peer(effect, facts) if c.since > facts.now - facts.ttl})
    return (Conflict(effect, facts.actor(actor), actor, since) for actor, since in busy.items())


def wrong_stash(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    mine = [
        k for k in effect.others if any(row.actor in (facts.me.id, facts.me.parent) for row in facts.made.get(k, ()))
    ]
    conflicts = list(made_by_peer(effect, facts))
    if not conflicts and mine and effect.key not in mine:
        conflicts = [Conflict(effect, facts.me, 0, facts.now)]
    for conflict in conflicts:
        conflict.why = ", ".join(f"stash@{{{effect.others.index(key)}}}" for key in mine)
        yield conflict


def in_use(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    """A worktree in which a peer works, a branch that it has checked out elsewhere, or a process of its own."""
    for actor in (actor for actor in facts.present if facts.is_peer(actor.id)):
        uses = {
            WORKTREE: actor.checkout and is_beneath(actor.checkout, effect.path),
            BRANCH: effect.key == f"branch:{facts.commons.get(actor.id)} {actor.branch}"
            and actor.checkout not in effect.others,
            PROCESS: f"actor:{actor.id}" in effect.others,
        }
        if uses[effect.rule]:
            yield Conflict(effect, actor, actor.id, actor.at)
    yield from held(effect, facts) if effect.key.startswith("port:") else ()


def stopped(effect: Effect, facts: Facts) -> Iterator[Conflict]:
    for stop in (stop for key in (*keys_around(effect.key), *effect.others) for stop in facts.made.get(key, ())):
        other, applies = facts.actor(stop.actor), stop.key != EVERY_SERVICE or stop.manager == effect.manager
        if applies and other.session != facts.me.session and stop.at > facts.now - DAY:
            conflict = Conflict(effect, other, stop.mark, stop.at, stop.why)
            conflict.key = stop.key
            yield conflict


RULES: dict[str, Callable[[Effect, Facts], Iterable[Conflict]]] = {
    HELD: held_or_stale, DISCARD: uncommitted, TAKE: uncommitted, REWRITE: rewritten, HEAD: at_work_here,
    COMMIT: made_by_peer, SQUASH: made_by_peer, STASH: wrong_stash, BRANCH: in_use, WORKTREE: in_use, PROCESS: in_use,
    STOPPED: stopped, UNJUDGED: lambda effect, facts: (),
}  # fmt: skip


# --- Completing the plan ----------------------------------------------------------------------------------------------


def changed_beneath(ctx: Context, folder: str) -> list[str]:
    checkout = ctx.checkout(folder) if os.path.basename(folder) not in CACHES else None
    names = ctx.git(checkout).status("-uall", "--", *literal([checkout.name_of(folder) or "."])) if checkout else {}
    return [f"{checkout.root}/{name}" for name in first(names, MAX_FILES) if checkout and not name.endswith("/")]


def expand_sweep(ctx: Context, sweep: Effect) -> Iterator[Effect]:
    """The files of a sweep that matter: those that the ledger knows, some of each claimed folder, all that a
    small folder loses, and what is uncommitted in a large one."""
    assert sweep.covers
    known: list[Any] = [row for kind in (File, Claim) for row in ctx.ledger.find(kind, key=keys_under(sweep.key))]
    paths = [row.path for row in known]
    folders = [row.path for row in known if isinstance(row, Claim) and row.manual and os.path.isdir(row.path)]
    folders += [sweep.path] if ctx.ledger.by_key(Claim, keys_around(sweep.key), until=Between(ctx.now)) else []
    for folder in folders:
        inside = (f"{folder}/{name}" for name in files_beneath(folder, ctx.budget, ()))
        paths += first((path for path in inside if sweep.covers(path[len(sweep.path) + 1 :])), MAX_NAMED)
    if sweep.how in (MOVE, *DESTROYS):
        all_files = [f"{sweep.path}/{name}" for name in small_folder(sweep.path, ctx.budget)]
        paths += all_files or changed_beneath(ctx, sweep.path)
    for path in dict.fromkeys(paths):
        is_reached = path not in folders and sweep.covers(path[len(sweep.path) + 1 :]) and os.path.lexists(path)
        if is_reached and not matches_any(path, ctx.settings.ignore):
            effect = Effect(sweep.how, path, key_of(path), sweep.rule)
            effect.verb = sweep.verb
            yield effect


def service_parts(ctx: Context, whole: Effect) -> Iterator[Effect]:
    """Those that the ledger knows within a compose project, or within all of a manager's services."""
    stops = ctx.ledger.find(Authorship, key=starting("service:")) if whole.rule == STOPPED else []
    keys = [
        s.key for s in stops if is_beneath(s.key, whole.key) or (whole.key, whole.manager) == (EVERY_SERVICE, s.manager)
    ]
    keys += [claim.key for claim in ctx.ledger.find(Claim, key=keys_under(whole.key)) if whole.how in (STOP, RESTART)]
    for key in keys:
        part = Effect(whole.how, key, key, whole.rule, whole.claims)
        part.program_number, part.manager = whole.program_number, whole.manager
        yield part


def pids_for(how: str, value: str) -> list[int]:
    """The pids that a kill would reach. Each line of `value` is a pattern that must match, or after "!" must not. One
    that could take long to search for picks nothing, and so do exclusions alone: the rest of that choice is unknown."""
    if how in ("pid", "port"):
        return [int(value)] if how == "pid" else listeners(value)
    conditions = [(line.removeprefix("!"), not line.startswith("!")) for line in value.split("\n")]
    is_slow = len(value) > 200 or re.search(r"\)[*+{]", value) or len(re.findall(r"[*+{]", value)) > 3
    if is_slow or not any(wanted for _, wanted in conditions):
        return []
    texts = {pid: (line if how == "line" else name)[:400] for pid, (name, line) in process_table().items()}
    try:
        return [pid for pid in texts if all(bool(re.search(p, texts[pid])) == wanted for p, wanted in conditions)]
    except re.error:
        return []


def kill_effects(ctx: Context, kills: Iterable[tuple[str, str]]) -> Iterator[Effect]:
    """A process belongs to the session that its environment names (after /clear, to that one's heir), or else to the
    nearest host above it."""
    sessions = [actor for actor in ctx.find_actors(fate="", agent="") if actor.place == this_place()]
    for how, value in first(dict.fromkeys(kills), SMALL_FOLDER):
        if how == "port":
            yield Effect(TOUCH, "port:" + value, "port:" + value, PROCESS)
        for pid in pids_for(how, value)[:SMALL_FOLDER]:
            starters = ctx.find_actors(session=list(sessions_named_by(pid)), agent="")
            family, named = list(lineage(pid)), {ctx.actor(ctx.owner(actor.id)).session for actor in starters}
            hosts = ([actor for actor in sessions if actor.pid == process.pid] for process in family)
            hosted = next(filter(None, hosts), [])
            owners = [actor for actor in hosted or sessions if actor.session in named] or hosted
            if family and all(actor.session != ctx.me.session for actor in owners):
                effect = Effect(TOUCH, f"{family[0].name} (pid {pid})", f"process:{pid} {family[0].birth}", PROCESS)
                effect.others = [f"actor:{actor.id}" for actor in owners]
                yield effect


def may_be_own(ctx: Context, checkout: Checkout, names: Iterable[str]) -> list[str]:
    """Of the files that git lists as changed, those that are followed or changed during the caller's scripts."""
    paths = [f"{checkout.root}/{name}" for name in names if not name.endswith("/")]
    known = ctx.ledger.files(map(key_of, paths))
    unknown = first((path for path in paths if key_of(path) not in known), MAX_FILES)
    probable = [path for path in unknown if probable_writer(ctx, path, checkout.root) == ctx.me.id]
    return [file.path for file in known.values()] + [path for path in probable if is_guarded(path, ctx.settings)]


def own_files(ctx: Context, folders: Collection[str]) -> dict[str, str]:
    """The files at or beneath these paths in which the caller may have work."""
    paths = [work.path for work in ctx.ledger.find(Work, actor=ctx.me.id)]
    for checkout in filter(None, set(map(ctx.checkout, folders))):
        paths += may_be_own(ctx, checkout, ctx.git(checkout).status("-uall"))
    wanted = set(map(key_of, folders))
    return {key_of(path): path for path in paths if not wanted.isdisjoint(keys_around(key_of(path)))}


def prepare_command(ctx: Context, plan: Plan) -> None:
    """In a sandbox the guard's own commands can record nothing, so the hook before them names their files, probes who
    is alive, and tells a holder who waits."""
    cwd, *words = plan.own_command
    args = Args(words, "--session --agent --for --to -m --message -F --file")
    verb, checkout = args.operand(0), ctx.checkout(real_path(cwd or "/"))
    paths = [real_path(path, follow=False) for name in args.operands[1:] if (path := absolute(from_home(name), cwd))]
    present_actors(ctx)
    plan.obeys = plan.obeys or verb in ("commit", "undo", "wait")
    if verb == "commit" and checkout:
        plan.publishes = True
        plan.makes.append((COMMIT, checkout.root))
        plan.runs_script(cwd)
    elif verb == "wait":
        tell_holders(ctx, [*args.operands[1:], *map(key_of, paths)])
    elif verb == "undo" or (verb == "restore" and not args.has("--diff --to")):
        for path in own_files(ctx, paths).values() if verb == "undo" else Loss(ctx.home, args.operand(1)).paths():
            plan.add(Effect(verb, path, key_of(path), UNJUDGED))


def end_git_passes(ctx: Context) -> None:
    """The caller has obeyed its git denials, so they no longer let anything through."""
    warnings = ctx.ledger.find(Warned, actor=ctx.me.id)
    ctx.ledger.remove(*(row for row in warnings if row.reason.partition(" ")[0] in GIT_RULES))
    ctx.ledger.drop(Denial, actor=ctx.me.id)


def tell_holders(ctx: Context, keys: Iterable[str]) -> None:
    claims = blockers(ctx, keys)
    with ctx.ledger:
        news = (claim for claim in claims if ctx.mark_told(claim.actor, claim.key, f"waits {ctx.me.id}", claim.mark))
        for holder, group in grouped(news, lambda claim: claim.actor).items():
            ctx.tell(ctx.actor(holder), "waits", [claim.path for claim in group], ctx.me)


def effects_of(ctx: Context, plan: Plan) -> list[Effect]:
    """Completes the plan with what git, the ledger and the process table say."""
    repos: dict[str, Repo] = {}

    def open_repo(folder: str) -> Repo | None:
        checkout = ctx.checkout(real_path(folder))
        if checkout and checkout.root not in repos:
            work = (checkout.name_of(row.path) for row in ctx.ledger.find(Work, checkout=checkout.root, private=0))
            repos[checkout.root] = Repo(ctx.git(checkout), plan, list(work))
            repos[checkout.root].is_shared = len(ctx.ledger.find(Actor, most=2, fate="")) > 1
        return repos[checkout.root] if checkout else None

    plan.later = ONCE if plan.background else NEVER  # it is not known which part a git command or a sweep is in
    try:
        play_git(plan, open_repo)
        for sweep in plan.sweeps:
            plan.runs_script(sweep.path)  # it reaches more files than are listed
            for effect in expand_sweep(ctx, sweep):
                plan.add(effect)
    except Unchecked as error:  # the rest of the call is still judged
        plan.problems.append(str(error))
    plan.problems += [repo.git.problem for repo in repos.values() if repo.git.problem]
    if plan.own_command:
        prepare_command(ctx, plan)
    parts = [part for e in plan.effects.values() if e.key.startswith("service:") for part in service_parts(ctx, e)]
    for effect in [*parts, *(kill_effects(ctx, plan.kills) if plan.kills else ())]:
        plan.effects.setdefault((effect.key, effect.rule), effect)
    return list(plan.effects.values())


# --- Looking before the call ------------------------------------------------------------------------------------------


def worth_following(ctx: Context, effects: Sequence[Effect]) -> dict[str, str]:
    """Of files that nobody has read or written: those that the call writes, that it would remove or discard, and
    that it would commit from a peer's script. All but the first are copied only if git would want them, since a key or
    build output is nobody's work."""
    paths, named = {}, []
    for effect in effects:
        if effect.rule == UNJUDGED:
            paths[effect.key] = effect.path
        elif effect.claims and effect.how in (EDIT, REPLACE):
            if effect.later or os.path.lexists(effect.path):  # a new file can wait until the call's end is reported
                paths[effect.key] = effect.path
        elif effect.claims or effect.rule == DISCARD or effect.how in (MOVE, REMOVE):
            named.append(effect)
        elif effect.rule == TAKE and (checkout := ctx.checkout(os.path.dirname(effect.path))):
            named += [effect] if probable_writer(ctx, effect.path, checkout.root) not in (NOBODY, ctx.me.id) else []
    by_checkout = grouped(named[:MAX_FILES], lambda effect: ctx.checkout(os.path.dirname(effect.path)))
    for checkout in filter(None, by_checkout):
        names = {checkout.name_of(effect.path): effect for effect in by_checkout[checkout]}
        paths.update((names[name].key, names[name].path) for name in names.keys() - ctx.git(checkout).ignored([*names]))
    return paths


def look_first(ctx: Context, plan: Plan, effects: Sequence[Effect], script_checkout: str | None) -> None:
    """Brings the weaves up to date before the call, so that whatever differs afterwards is the call's doing."""
    ledger, me = ctx.ledger, ctx.me
    files = [effect for effect in effects if is_file_key(effect.key)]
    followed = ledger.files(effect.key for effect in files)
    paths = {**plan.reads, **{key: file.path for key, file in followed.items()}}
    paths.update(worth_following(ctx, [effect for effect in files if effect.key not in followed]))
    seen = ledger.by_key(View, paths, actor=me.id, seen=Between(0))
    contested = {key for key, rows in ledger.by_key(Claim, paths).items() if any(row.actor != me.id for row in rows)}
    verify = {
        effect.key
        for effect in files
        if effect.rule in (DISCARD, TAKE, UNJUDGED)
        or effect.key in contested
        or effect.how in (MOVE, REMOVE)
        or (effect.how in DESTROYS and effect.key not in seen and os.path.lexists(effect.path))
    }
    if script_checkout is not None or plan.publishes:
        paths.update(look_over(ctx, script_checkout, me.id))
    if not observe(ctx, paths, verify) and not set(paths) <= set(ledger.files(paths)):
        plan.problems.append("there was no time or room to copy all of its files first")


def spare_unstaged(ctx: Context, plan: Plan) -> None:
    """To commit a file as it is staged takes nothing from a peer whose lines in it are all unstaged."""
    files = [file for file in ctx.ledger.files(map(key_of, plan.partly_staged)).values() if file.dirty]
    for checkout, group in grouped(files, lambda file: ctx.checkout(file.checkout)).items():
        git, names = ctx.git(checkout), {checkout.name_of(file.path): file for file in group}
        for name, content in git.staged(names.keys() - git.converted(names)).items():
            weave = None if git.problem else load_weave(ctx, names[name])
            if weave and weave.take_commit(content) <= {ctx.me.id, NOBODY}:
                plan.effects.pop((names[name].key, TAKE), None)


def open_call_for(ctx: Context, call: Call, plan: Plan) -> OpenCall:
    folder = plan.git[-1].cwd if plan.git else plan.script_folder
    checkout = ctx.checkout(real_path(folder)) if folder else None
    makes = []
    for kind, root in plan.makes:
        if place := ctx.checkout(root):
            makes.append((kind, root, "".join(place.stashes()[:1]) if kind == STASH else size_of(place.head_log)))
    return OpenCall(
        session=call.session, id=call.id or call.fingerprint(), actor=ctx.me.id, tool=call.tool, at=ctx.now,
        began=ctx.disk_time, checkout=checkout.root if checkout else ctx.me.checkout,
        background=plan.background, unreported=plan.background or call.by_person or is_blind(call, ctx.me),
        script=plan.script_folder is not None and not plan.background,
        switches=any(effect.rule == HEAD for effect in plan.effects.values()), makes=json.dumps(makes),
        command=checksum(json.dumps(plan.own_command[1:]).encode()) if plan.own_command else "",
        why=text_in(call.input, "description")[:300] if any(e.how == STOP for e in plan.effects.values()) else "",
    )  # fmt: skip


def foretell(intent: Intent, call: Call) -> None:
    old = read_bytes(intent.path) or b""
    if (new := predicted(call, old)) is None:
        return
    intent.digest, call.foretold[intent.path] = checksum(new), new
    if intent.quotes and (splices := differences(old, new)):
        intent.start, intent.stop = splices[0].start, splices[-1].end + 1


def intents_for(ctx: Context, call: Call, plan: Plan, effects: Sequence[Effect], facts: Facts) -> list[Intent]:
    """One for each resource that the call claims, each followed file that it may change, and each that it reads."""
    intents: dict[str, Intent] = {}
    kind, me, formats = TOOLS.get(call.tool), ctx.me.id, plan.only_formats and not (plan.git or plan.problems)
    changes = [effect for effect in effects if effect.how != TOUCH and (effect.claims or effect.key in facts.files)]
    changes.sort(key=lambda effect: (effect.rule in GIT_RULES, effect.how in DESTROYS))  # the last on a key wins
    for effect in changes:
        intent = intents.setdefault(effect.key, Intent(key=effect.key, actor=me, path=effect.path))
        # Git replaces a file from a copy of its own, whatever the caller has read.
        intent.how = REVERT if effect.rule in GIT_RULES and effect.verb not in ("apply", "am", "rm") else effect.how
        intent.claims, intent.later = intent.claims or effect.claims, max(intent.later, effect.later)
        intent.source, intent.manager = effect.source, FORMATTER if formats and effect.how == EDIT else effect.manager
        intent.last = effect.program_number == plan.programs
        intent.stamp, intent.shreds = stamp_of(status_of(effect.path)), effect.path in plan.shreds
        intent.quotes = effect.how == EDIT and kind in (EDIT, PATCH)
        if kind in (EDIT, REPLACE):
            foretell(intent, call)
    shown_files = ctx.ledger.files(plan.reads).values()
    reads = [
        Intent(key=file.key, reads=file.tick, actor=me, path=file.path, digest=file.digest) for file in shown_files
    ]
    return [*intents.values(), *reads]


# --- What has been said, and what to say ------------------------------------------------------------------------------


def unheard_of(ctx: Context, call: Call, conflicts: Sequence[Conflict]) -> list[Conflict]:
    """The conflicts that the caller has yet to be denied for. A denial covers the rest of its batch, since the model
    has not read it yet; where no event marks the end of a batch, to repeat the call is the sign that it has. To have
    heard of one holder of a resource is enough, or a busy file would be denied again for each newcomer."""
    warned = ctx.ledger.by_key(Warned, (conflict.key for conflict in conflicts), actor=ctx.me.id)
    repeat = call.fingerprint() if warned and not ctx.me.batches else None
    heard = {
        (conflict.reason(), conflict.key)
        for conflict in conflicts
        for row in warned.get(conflict.key, ())
        if (row.reason, row.mark) == (conflict.reason(), conflict.mark)
        and (not row.unread or (repeat and repeat in row.unread))
        and (conflict.rule not in GIT_RULES or row.at > ctx.now - GIT_PASS)
    }
    return [conflict for conflict in conflicts if (conflict.reason(), conflict.key) not in heard]


def remember(ctx: Context, conflicts: Iterable[Conflict], unread: str) -> None:
    """`unread` is the fingerprint of the call, if it was denied and the model has yet to read that."""
    unique = {(conflict.key, conflict.reason(), conflict.mark): conflict for conflict in conflicts}
    rows = ctx.ledger.by_key(Warned, (key for key, _, _ in unique), actor=ctx.me.id).values()
    earlier = {(row.key, row.reason, row.mark): row for some in rows for row in some}
    for (key, reason, mark), conflict in unique.items():
        row = earlier.get((key, reason, mark)) or Warned(actor=ctx.me.id, key=key, reason=reason, mark=mark, at=ctx.now)
        row.path, row.waiting = conflict.path, bool(unread) and conflict.rule in (HELD, REWRITE)
        row.at, row.unread = (ctx.now, row.unread[-MAX_UNREAD:] + unread) if unread else (row.at, "")
        ctx.ledger.put(row)


def touched_lines(ctx: Context, call: Call, conflicts: Sequence[Conflict], facts: Facts) -> list[range] | None:
    """The holders' lines that an Edit or a Write would change, found by trying it on the weave. An empty list means
    that it is safe. None means that this cannot be told, as when a holder has claimed the file ahead and its lines are
    yet to come."""
    key, holders = conflicts[0].key, {conflict.other.id for conflict in conflicts}
    can_try = key in facts.files and TOOLS.get(call.tool) in (EDIT, REPLACE)
    weave = load_weave(ctx, facts.files[key]) if can_try else None
    text = predicted(call, weave.content()[1]) if weave else None
    if not weave or text is None or (TOOLS[call.tool] == EDIT and text == weave.content()[1]):
        return None  # a host may still match an Edit whose old text is not there, as with other quotation marks
    step = Step(ctx.me.id, ctx.ledger.state().tick + 1, TOOLS[call.tool])
    step.quotes = step.deliberate = step.how == EDIT
    weave.take_step((weave.content()[0] or PLAIN_FILE, text), step)
    hit = [piece for actor, pieces in weave.harmed(step).items() if actor in holders for piece in pieces]
    lines = weave.line_numbers(hit)  # which has none for the removal of the whole file
    is_ahead = any(c.manual or not c.confirmed for c in facts.claims.get(key, ()) if c.actor in holders)
    return None if (is_ahead or hit) and not lines else lines


def shortened(ctx: Context, paths: list[str]) -> list[str]:
    """Many files as their common folder, if the caller has no other work beneath that."""
    folder = os.path.commonpath(paths).replace(os.sep, "/") if len(paths) > MAX_NAMED else ""
    is_all = folder and len(ctx.ledger.find(Work, key=keys_under(key_of(folder)), actor=ctx.me.id)) == len(paths)
    return [folder] if is_all else paths[:SMALL_FOLDER]


def case_of(conflict: Conflict, has_own: bool) -> str:
    """Which of the ways on fits."""
    verb = conflict.effect.verb
    if conflict.rule == HEAD or (conflict.rule in (DISCARD, REWRITE) and verb in NEED_A_CHECKOUT):
        return "own checkout"
    if conflict.rule == DISCARD:
        return "hook" if verb in ("commit", "pre-commit", "lint-staged") else DISCARD if has_own else "not yours"
    return "person" if (conflict.rule, conflict.other.host) == (HELD, PERSON) else conflict.rule


def how_to_ask(conflict: Conflict, me: Actor) -> str:
    """Claude Code's own tool wakes an idle session. A message to a session's name would go to the parent, though,
    which may be waiting for the subagent that holds the file."""
    holder = conflict.other
    if holder.name and not holder.agent and me.host == holder.host == "claude":
        return f"or ask {quoted(holder.name, 60)} with SendMessage."
    address = operands([conflict.path], me.cwd) if holder.agent else shell_word(escaped(name_of(holder)))
    return f"or ask: {guard_command()} message {address} 'TEXT'"


def way_on(ctx: Context, call: Call, conflicts: Sequence[Conflict], effects: Sequence[Effect], facts: Facts) -> str:
    """For the conflicts of one rule."""
    me, lead = ctx.me, conflicts[0]
    own = [e.path for e in effects if e.rule == DISCARD and any(w.actor == me.id for w in facts.work.get(e.key, ()))]
    case, checkout = case_of(lead, bool(own)), ctx.checkout(lead.path) if is_file_key(lead.path) else None
    root = checkout.root if checkout else me.cwd
    if case == TAKE and checkout and checkout.under_way():  # in which the guard's own commit would refuse
        case = "under way"
    lines = touched_lines(ctx, call, conflicts, facts) if case == HELD else None
    numbers = ", ".join(str(span[0]) if len(span) == 1 else f"{span[0]}-{span[-1]}" for span in (lines or [])[:5])
    is_apart = lines is not None and not lines
    return sentence(
        WAYS_ON["apart" if is_apart else case],
        touches=f"Your change would touch the holder's lines ({numbers}). " if lines else "",
        ask=how_to_ask(lead, me),
        keys=operands(first(dict.fromkeys(conflict.path for conflict in conflicts), MAX_NAMED), me.cwd),
        own=operands(shortened(ctx, own), me.cwd),
        cd="" if root == me.checkout else f"cd {operands([root], me.cwd)} && ",
        spare=operands([f"{root}-{ctx.seed[:4]}"], me.cwd if root == me.checkout else root),
        yours=f"Yours: {lead.why}." if lead.why else "You have none.",
    )


def objections(
    ctx: Context, call: Call, conflicts: Sequence[Conflict], effects: Sequence[Effect], facts: Facts
) -> list[str]:
    """A line for each rule and holder, and then the ways on. At most ten files are named in all."""
    named = first(dict.fromkeys(sorted(c.effect.path for c in conflicts if c.rule != HEAD)), MAX_NAMED)
    by_rule, lines, ways = grouped(conflicts, lambda conflict: conflict.rule), [], []
    for rule in (rule for rule in OBJECTIONS if rule in by_rule):
        groups = list(grouped(by_rule[rule], lambda conflict: (conflict.other.id, conflict.why)).values())
        rest = list(itertools.chain(*groups[MAX_HOLDERS:]))
        for group in groups[:MAX_HOLDERS] + ([rest] if rest else []):
            paths, lead = {conflict.effect.path for conflict in group}, min(group, key=lambda conflict: conflict.since)
            files = listed(paths, ctx.me.cwd, len(paths.intersection(named)))
            whose = "is not yours" if lead.other is ctx.me else f"was made by {who(lead.other)}"
            template = "The same goes for {files}, and other sessions." if group is rest else OBJECTIONS[rule]
            lines.append(
                sentence(template, lead.other, lead.why, files=files, ago=ago(lead.since, ctx.now), whose=whose)
            )
        ways.append(way_on(ctx, call, by_rule[rule], effects, facts))
    if too_large := {c.path for c in conflicts if c.effect.how in FILE_HOWS and size_of(c.path) > MAX_COPY}:
        ways.append(f"{listed(too_large, ctx.me.cwd, 3)} is too large to copy, so it could not be had back.")
    return [*lines, *dict.fromkeys(ways)]


# --- The verdict ------------------------------------------------------------------------------------------------------


def reserve(ctx: Context, opened: OpenCall, intents: Sequence[Intent], effects: Sequence[Effect], facts: Facts) -> None:
    ledger, me = ctx.ledger, ctx.me
    opened.number = ledger.tick()
    until = ctx.now + (ctx.settings.ttl if opened.background else min(RESERVATION, ctx.settings.ttl))
    for intent in intents:
        claims = facts.claims.get(intent.key, []) if intent.claims else []
        own = next((claim for claim in claims if claim.actor == me.id), None)
        intent.call, intent.mark = opened.number, own.mark if own else opened.number
        take_from_crashed(ctx, claims)
        if intent.claims and not own:
            times = {"since": ctx.now, "at": ctx.now, "until": until}
            ledger.put(Claim(key=intent.key, actor=me.id, path=intent.path, mark=intent.mark, **times))
    ledger.put(opened, *intents)
    for effect in effects:
        if effect.rule == STASH:
            ledger.change(Stashed, {"taker": me.id, "verb": effect.stash_verb}, key=effect.key)
    edits = (e for e in effects if e.how in (EDIT, MOVE) and e.rule == HELD and e.claims)
    behind = [c for effect in edits for c in stale(effect, facts) if ctx.mark_told(me.id, c.key, "behind", c.mark)]
    if behind:
        ctx.tell(me, "stale", [conflict.path for conflict in behind], behind[0].other)


class Judgement:
    """What the rules say of a call, given the facts: a denial, a warning, or neither."""

    def __init__(self, ctx: Context, call: Call, plan: Plan, effects: Sequence[Effect], facts: Facts) -> None:
        self.ctx, self.call, self.obeys = ctx, call, plan.obeys
        self.news = [note for note in waiting_notes(ctx) if note.kind in NEWS_NOTES] if plan.publishes else []
        self.conflicts = [conflict for effect in effects for conflict in RULES[effect.rule](effect, facts)]
        self.conflicts += self.news_conflicts() if plan.publishes else []
        self.unheard = unheard_of(ctx, call, self.conflicts)
        self.denial = self.warning = ""
        self.about = ""  # a checksum of the call and what it is denied for, the same when it is repeated
        self.is_paused = bool(self.unheard and ctx.ledger.state().paused_for(ctx.now))
        if self.unheard and not self.is_paused:
            self.deny_or_warn(objections(ctx, call, self.unheard, effects, facts))

    def news_conflicts(self) -> list[Conflict]:
        """A commit or a push is stopped by the notes that should have stopped it, and so is the rest of its batch."""
        told = self.ctx.ledger.find(Warned, actor=self.ctx.me.id, key=NEWS, unread=NOT_EMPTY)
        marks = [note.tick for note in self.news] + [row.mark for row in told]
        return [Conflict(Effect(TOUCH, NEWS, NEWS, NEWS), self.ctx.me, mark, self.ctx.now) for mark in marks[:1]]

    def deny_or_warn(self, lines: list[str]) -> None:
        ctx, call = self.ctx, self.call
        self.about = checksum(ascii([call.fingerprint(), call.agent, sorted(c.key for c in self.unheard)]).encode())
        earlier = ctx.ledger.find(Denial, session=call.session, about=self.about, at=Between(ctx.now - DENIAL_MEMORY))
        if ctx.settings.mode == "warn":
            self.warning = "\n".join(lines)
        elif len(earlier) < MAX_DENIALS:
            lines = [*lines[:1], *map(delivered, self.news), *lines[1:]] or ["See the denial before this one."]
            self.denial = "\n".join([f"Collision Guard stopped this call; nothing ran. {lines[0]}", *lines[1:], RETRY])

    def record(self) -> None:
        """During a pause nothing counts as heard, so that it is still said when the pause ends."""
        ctx, call, ledger = self.ctx, self.call, self.ctx.ledger
        if self.denial:
            remember(ctx, self.unheard, unread="" if call.by_person else call.fingerprint())
            ledger.remove(*self.news)
            ledger.drop(Denial, at=Between(high=ctx.now - DENIAL_MEMORY))
            caller = {"session": call.session, "id": call.id, "actor": ctx.me.id}
            ledger.put(Denial(at=ctx.now, about=self.about, text=self.denial, **caller))
        elif self.conflicts and not self.is_paused:
            remember(ctx, self.conflicts, unread="")
            ledger.drop(Denial, actor=ctx.me.id)
        elif self.obeys:  # not before the verdict, or a call that also does what was denied would never get through
            end_git_passes(ctx)
        if self.warning:
            ctx.tell(ctx.me, "warned", text=self.warning)

    def log(self, effects: Sequence[Effect]) -> None:
        is_retry = self.conflicts and not (self.is_paused or self.warning)
        kind = "deny" if self.denial else "override" if is_retry else "pass"
        rules = "".join(f"{rule} " for rule in sorted({conflict.rule for conflict in self.conflicts}))
        paths = [conflict.effect.path for conflict in self.conflicts] or [effect.path for effect in effects]
        if effects:
            self.ctx.log(kind, self.ctx.me, f"{self.call.tool} {rules}{listed(paths, '', 3)}")


def check(ctx: Context, call: Call, plan: Plan) -> str:
    """Returns the denial, or "" after reserving what the call will write."""
    effects, opened = effects_of(ctx, plan), open_call_for(ctx, call, plan)
    is_followed = plan.own_command or OWN_SERVER in call.tool or call.tool in (DELEGATE, DISMISS)
    ctx.idle = not (effects or plan.reads or opened.script or is_followed)
    if ctx.idle:
        return ""
    look_first(ctx, plan, effects, opened.checkout if opened.script else None)
    spare_unstaged(ctx, plan)
    return decide(ctx, call, plan, opened, MAX_RACES)


def decide(ctx: Context, call: Call, plan: Plan, opened: OpenCall, retries: int) -> str:
    """Judges outside the lock, and then records the judgement under it, unless another call has won a race."""
    ledger, effects = ctx.ledger, list(plan.effects.values())
    facts = Facts(ctx, effects, sees_reads=not is_blind(call, ctx.me))
    judgement, intents = Judgement(ctx, call, plan, effects, facts), intents_for(ctx, call, plan, effects, facts)
    with ledger:
        denied, passed = (ledger.one(kind, session=call.session, id=call.id) for kind in (Denial, OpenCall))
        if call.id and (denied or passed):  # the same call came through another door
            return denied.text if isinstance(denied, Denial) else ""
        if stands := not retries or facts.are_current(ledger):
            judgement.record()
            if not judgement.denial:
                reserve(ctx, opened, intents, effects, facts)
            ledger.afterwards += [quiet_marker(ctx, ctx.me)] if call.door != "server" else []
    if not stands:
        return decide(ctx, call, plan, opened, retries - 1)
    judgement.log(effects)
    return judgement.denial


def on_before(ctx: Context, call: Call) -> Verdict:
    finish_calls(ctx, ctx.me, only_written=True)
    if TOOLS.get(call.tool) == READ:
        return Verdict()
    plan = plan_of(call, ctx.settings, ctx.budget)
    denial = check(ctx, call, plan)
    for problem in dict.fromkeys(plan.problems):
        log(ctx.settings, "unchecked", problem)
    return Verdict(denial, alerts=unchecked_alert(call, plan.problems[0]) if plan.problems and not denial else ())


EVENTS[BEFORE] = on_before


# ======================================================================================================================
# Wiring: the guard's command hooks in a host's settings file
# ======================================================================================================================

QUIET_TEST = '[ -e "${COLLISION_GUARD_HOME:-${XDG_STATE_HOME:-$HOME/.local/state}/collision-guard}/quiet/$CLAUDE_PID" ]'


# It runs the top of the file that `save_top` has kept. If there is none for this version, it imports the file and keeps
# one. If either fails, as on bytecode that a full disk cut short, the source is run, and deletes the bytecode.
# It always exits 0, and holds no quotes, which each shell treats in its own way. Its arguments are `hook`, the host,
# the form of the bytecode's name, the first section that this hook does not need, and the file. So users' settings name
# the sections Shell and Wiring.
HOOK_CODE = (
    "import atexit,gc,io,marshal,os,sys;atexit.register(os._exit,0);gc.disable();"
    "host,cache,end,__file__=sys.argv[2:];sys.path.append(os.path.dirname(__file__));"
    "sys.excepthook=lambda*_:exec(os.read(os.open(__file__,0),1<<24),globals());"
    "top=os.path.join(sys.path[-1],cache%(end,sys.implementation.cache_tag,sys.hexversion));"
    "os.path.exists(top)and exec(marshal.loads(io.FileIO(top).read()));"
    "import collision_guard;collision_guard.save_top(top,end);collision_guard.hook(host)"
)
BYTECODE = "__pycache__/collision_guard."
GONE = "Collision Guard is off: its file or its Python has moved. Run its install command again."


def in_any_shell(sh_command: str, python_arguments: str, alert: str = "") -> str:
    """Without Git Bash, Windows runs a hook in PowerShell, and one that it cannot parse blocks the call. To PowerShell
    the first half of this line is a string, and to sh the second half is a comment."""
    run = f"try {{ & $p {python_arguments} 2>$null; if ($LASTEXITCODE -eq 0) {{ exit 0 }} }} catch {{}}"
    powershell = f"foreach ($p in $env:COLLISION_GUARD_PYTHON,'python','py') {{ {run} }}"
    powershell += f"; '{json.dumps({'systemMessage': alert})}'" if alert else ""
    return f"echo \\' >/dev/null; {sh_command}; exit 0 #' >$null; {powershell}; exit 0"


def hook_handler(host: str, file: str, event: str = BEFORE, reads: bool = False) -> dict[str, Any]:
    """It must not fail, even with the file or Python gone: some exit codes block the call. A relative file is one in
    the project, for which the command must work in every clone and on every system."""
    handler: dict[str, Any] = {"type": "command", "timeout": 10_000 if host == "gemini" else 3 if event == END else 10}
    python, path = shell_word(sys.executable), shell_word(file)
    quiet = f"{QUIET_TEST} || " if host == "claude" and event in (AFTER, BATCH) and not reads else ""
    if not os.path.isabs(file):
        project = "$(git rev-parse --show-toplevel)" if host == "codex" else "$CLAUDE_PROJECT_DIR"
        python, path = '"${COLLISION_GUARD_PYTHON:-python3}"', f'"{project}/{file}"'
    top = [BYTECODE + "above%s.%s-%x.pyc", "Wiring" if event == BEFORE else "Shell"]
    words = f'-IS -c "{HOOK_CODE}" hook {host} {" ".join(top)} '
    is_there = f"[ -f {path} ] && command -v {python} >/dev/null"
    alert = (
        f'{is_there} || echo "{{\\"systemMessage\\": \\"{GONE}\\"}}"; ' if event == BEGIN and host != "codex" else ""
    )
    if not os.path.isabs(file):
        command = in_any_shell(
            f"{alert}{quiet}{python} {words}{path} 2>/dev/null", words + path.replace("$C", "$env:C", 1), alert and GONE
        )
    elif WINDOWS and host == "claude":  # which may use Git Bash or PowerShell, so no shell is used at all
        return {**handler, "command": sys.executable, "args": ["-IS", "-c", HOOK_CODE, "hook", host, *top, file]}
    elif WINDOWS:
        python, path = ("'" + text.replace("'", "''") + "'" for text in (sys.executable, file))
        command = f"try {{ & {python} {words}{path} }} catch {{}}; exit 0"
    elif host == "claude":  # only exit code 2 blocks there, so the shell need not stay to hide a broken interpreter's
        command = f"{alert}{quiet}[ ! -x {python} ] || LC_ALL=C exec {python} {words}{path} 2>/dev/null"
    else:
        command = f"{alert}{python} {words}{path} 2>/dev/null || true"
    return {**handler, "command": command}


def wired_file(scope: str) -> str:
    """This file's path, relative to the project if the settings are the project's and the file lies within it."""
    file, project = real_path(__file__), project_folder()
    if os.path.basename(file) != "collision_guard.py":
        raise Refusal(f"this file must be named collision_guard.py, not {quoted(os.path.basename(file))}")
    inner = file[len(project) + 1 :]
    is_shared = scope == "project" and is_beneath(file, project) and "site-packages" not in inner
    return inner if is_shared and not re.search(r"""['"$`\\]""", inner) else absolute(os.path.abspath(__file__), "")


def project_folder() -> str:
    checkout = checkout_of(real_path(os.getcwd()))
    return checkout.root if checkout else real_path(os.getcwd())


def hook_block(host: str, file: str) -> dict[str, list[dict[str, Any]]]:
    """A read needs no check beforehand, so its hook comes only afterwards. Where the end of a batch is marked, a file
    tool needs none afterwards: the file tells what it did, and one event records a whole batch of edits, with whatever
    a formatter hook did to them."""
    row, block = HOSTS[host], {}
    for name, event in row.events.items():
        tools = row.tools.split("|") + (row.waits.split("|") if event == BEFORE and row.waits else [])
        if event == AFTER and BATCH in row.events.values():
            tools = [tool for tool in tools if TOOLS.get(tool) not in FILE_HOWS]
        matcher = {"matcher": f"^({'|'.join(tools)})$"} if "Tool" in name and event != BATCH else {}
        block[name] = [{**matcher, "hooks": [hook_handler(host, file, event)]}]
        if event == AFTER and row.reader and not name.endswith("Failure"):
            block[name].append({"matcher": f"^({row.reader})$", "hooks": [hook_handler(host, file, event, reads=True)]})
    return block


def settings_path(host: str, scope: str) -> str:
    if scope == "project":
        return os.path.join(project_folder(), HOSTS[host].settings)
    return os.path.join(settings_folder(host), os.path.basename(HOSTS[host].settings))


STRING_OR_COMMENT = r'"(?:[^"\\\n]|\\.)*"|(//[^\r\n]*|/\*(?:[^*]|\*(?!/))*(?:\*/|\Z))'


def without_comments(text: str) -> str:
    """Everything else keeps its place."""
    return re.sub(STRING_OR_COMMENT, lambda found: re.sub(r"\S", " ", found[0]) if found[1] else found[0], text)


def load_settings(path: str, host: str) -> tuple[str, dict[str, Any]]:
    """The file's text and its value. Only Gemini CLI allows comments in it."""
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            text = file.read(MAX_PAYLOAD + 1)
        plain = (without_comments(text) if host == "gemini" else text).rstrip()
        value = json.loads(plain or "{}", object_pairs_hook=lambda pairs: without_repeats(path, pairs))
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


def with_comments(old_text: str, hooks: str, indent: str) -> str:
    """The old text with a new value for "hooks". Comments inside the old value move to just before it."""
    plain, depth = without_comments(old_text), 0
    for found in re.finditer(r'"hooks"\s*:\s*|"(?:[^"\\\n]|\\.)*"|[{}]', plain):
        depth += (found[0] == "{") - (found[0] == "}")
        if depth == 1 and found[0].startswith('"hooks"') and ":" in found[0]:
            end = json.JSONDecoder().raw_decode(plain, found.end())[1]
            kept = "".join(
                f"{text}\n{indent}" for text in re.findall(STRING_OR_COMMENT, old_text[found.start() : end]) if text
            )
            return f'{old_text[: found.start()]}{kept}"hooks": {hooks}{old_text[end:]}'
    start, comma = plain.find("{") + 1, "," if '"' in plain else ""
    if not start:  # it is empty, or has only comments
        return f'{old_text}\n{{"hooks": {hooks}}}\n'
    return f'{old_text[:start]}\n{indent}"hooks": {hooks}{comma}{old_text[start:]}'


def save_settings(path: str, old_text: str, value: dict[str, Any]) -> None:
    """Keeps the file's comments, indent, line ends and mode, and writes through a symlink."""
    real, indent = os.path.realpath(path), (re.findall(r"(?m)^[ \t]+(?=\")", old_text) or ["  "])[0]
    text = json.dumps(value, indent=indent, ensure_ascii=False) + "\n"
    if without_comments(old_text) != old_text:
        hooks = json.dumps(value.get("hooks", {}), indent=indent, ensure_ascii=False).replace("\n", "\n" + indent)
        text = with_comments(old_text.replace("\r\n", "\n"), hooks, indent)
    status = status_of(real)
    if status and not os.access(real, os.W_OK):
        raise Refusal(f"{path} is read-only. It was left as it is.")
    os.makedirs(os.path.dirname(real), exist_ok=True)
    data = text.replace("\n", "\r\n" if "\r\n" in old_text else "\n").encode("utf-8", "backslashreplace")
    replace_file(real, data, status.st_mode if status else 0o644)


def wire(host: str, scope: str, adding: bool, only_print: bool) -> str:
    path, block = settings_path(host, scope), hook_block(host, wired_file(scope)) if adding else {}
    if only_print and adding:
        return json.dumps({"hooks": block}, indent=2)
    text, value = load_settings(path, host)
    changed = rewired(path, value, block)
    if only_print:
        return json.dumps(changed, indent=2)
    copies = f"Copies of your files remain in {Settings().home}. To delete them: {guard_command()} forget --all"
    if changed == value and adding:
        return f"Collision Guard is already wired into {path}."
    if changed == value:
        return f"Collision Guard is not wired into {path}.\n{copies}"
    save_settings(path, text, changed)
    if adding:
        return f"Wired Collision Guard into {path}.\n{HOSTS[host].after}"
    return f"Removed Collision Guard from {path}.\n{copies}"


def missing_parts(hooks: dict[str, Any]) -> Iterator[str]:
    """The files that the guard's handlers name and that are not there. No command from a settings file is run."""
    import shlex

    groups = (group for some in hooks.values() if isinstance(some, list) for group in some if isinstance(group, dict))
    handlers = (handler for group in groups if isinstance(group.get("hooks"), list) for handler in group["hooks"])
    for handler in filter(is_ours, handlers):
        command = text_in(handler, "command").removeprefix("echo \\'").partition(" #'")[0]
        try:
            words = (
                [command, *texts_of(handler["args"])] if "args" in handler else shlex.split(command, posix=not WINDOWS)
            )
        except ValueError:
            continue
        folders = re.findall(r"""^cd (\S+) &&|path\.append\(["'](.*?)["']\)""", " ".join(words))
        words += ["".join(folder) + "/collision_guard.py" for folder in folders]
        for word in words:
            path = from_home(
                re.sub(r"^\$(?:CLAUDE_PROJECT_DIR|\(git.*\))", lambda _: project_folder(), word.strip("'\""))
            )
            is_part = re.search(r"(?:collision_guard\.py|python[\d.]*(?:\.exe)?)$", path) and os.path.isabs(path)
            yield from [path] if is_part and not os.path.exists(path) else ()


def missing_plugin() -> list[str]:
    """A plugin that was installed from a folder runs from there."""
    try:
        known = json.loads(read_text(settings_folder("claude") + "/plugins/known_marketplaces.json") or "{}")
        folder = text_in(known.get("collision-guard"), "installLocation")
    except (ValueError, AttributeError):
        return []
    return [folder] if folder and not os.path.exists(folder + "/collision_guard.py") else []


def wiring_report() -> Iterator[tuple[bool, str]]:
    """A line for each place that bears on the guard's hooks, with whether they can work there."""
    places = {
        settings_path(name, scope): name for name in HOSTS if HOSTS[name].settings for scope in ("project", "user")
    }
    places[settings_path("claude", "project").replace("settings.json", "settings.local.json")] = "claude"
    for path, host in places.items():
        title = HOSTS[host].title
        try:
            value = load_settings(path, host)[1]
        except (Refusal, OSError) as error:
            yield "collision" not in read_text(path), f"{title}: {error}"
            continue
        plugins, hooks = value.get("enabledPlugins"), value.get("hooks", {})
        is_plugin = isinstance(plugins, dict) and any(
            on and name.startswith("collision-guard@") for name, on in plugins.items()
        )
        ways = {"as a plugin": missing_plugin()} if is_plugin else {}
        ways.update({"by hand": first(missing_parts(hooks), 1)} if unwired(hooks) != hooks else {})
        for how, gone in ways.items():
            lack = "".join(f", but {part} is missing; install it again" for part in gone)
            yield not gone, f"{title}: {how}, in {path}{lack}"
        if value.get("disableAllHooks") is True:
            yield False, f"{title}: disableAllHooks in {path} turns every hook off"


# --- Self-test --------------------------------------------------------------------------------------------------------
# Seeded collisions, driven through the real hook command in a throwaway folder.

# What is shown; who calls; the command, or the file to read; and what the reply must hold, or "" for silence.
SELFTEST = (
    ("a first write passes", "one", "Write", "pay.py", ""),
    ("a read of a held file passes", "three", "Read", "pay.py", ""),
    ("a mention of a held file passes", "two", "Bash", "echo 'rm pay.py > pay.py'", ""),
    ("a write to a free file passes", "two", "Write", "cart.py", ""),
    ("a write to a held file is denied", "two", "Write", "pay.py", '"deny".*holds.*pay.py'),
    ("its retry passes", "two", "Write", "pay.py", "took away"),
    ("the holder is told, and offered a copy", "one", "Read", "tax.py", r"wrote over.*pay.py.* restore \w+"),
    ("a shell write to a held file is denied", "one", "Bash", "cd . && sed -i s/a/b/ cart.py", '"deny".*cart.py'),
    ("a git sweep over a peer's work is denied", "one", "Bash", "git clean -f", '"deny".*uncommitted.*cart.py'),
    ("a git sweep with nothing at stake passes", "one", "Bash", "git stash", ""),
    ("a session's end passes", "two", "", "", ""),
    ("a stale copy is denied", "one", "Write", "pay.py", '"deny".*have not read'),
    ("an ended session holds nothing", "four", "Write", "cart.py", '^$|^(?!.*"deny").*ended session left'),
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
    handler = hook_handler("claude", folder + "/collision_guard.py", CLAUDE_EVENTS[event], reads=True)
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

    shutil.copy(__file__, folder + "/collision_guard.py")  # so that its bytecode is not left in a plugin's folder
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
    copies = [wanted for loss in all_losses(folder + "/state") for _, wanted in plan_restore(loss).values()]
    yield (
        "ok" if (PLAIN_FILE, b"written by one in step 0\n") in copies else "FAIL",
        "the overwritten version can be had back",
    )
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


def state_result(settings: Settings) -> tuple[str, str]:
    ledger = Ledger(settings.home)

    def try_out(ctx: Context) -> None:
        touch(ctx.home + "/ran/selftest")
        with ledger:
            ledger.tick()

    try:
        with_ledger(settings, ledger, Budget(MAX_PATIENCE), try_out)
    except (OSError, sqlite3.Error, Unchecked) as error:
        return (
            "FAIL",
            f"the state folder {settings.home} cannot be used ({error}). Mend that, or set COLLISION_GUARD_HOME.",
        )
    finally:
        ledger.close()
    return "ok", f"the state folder {settings.home} can be used"


def selftest(settings: Settings) -> str:
    import tempfile

    with tempfile.TemporaryDirectory(prefix="collision-guard-") as folder:
        results = list(selftest_results(real_path(folder)))
    places = list(wiring_report())
    results += [state_result(settings), *(("FAIL", line) for works, line in places if not works)]
    failed = sum(result == "FAIL" for result, _ in results)
    wiring = [line for _, line in places] or [f"Nowhere yet. Install the plugin, or run: {guard_command()} install"]
    runs = list(hooks_last_run(settings)) or ["None yet. Start a session, then look again."]
    mode = [f"COLLISION_GUARD_MODE is {settings.mode}, so nothing is denied."] if settings.mode != "deny" else []
    report = "\n".join([
        *(f"{result:4} {escaped(title, 999)}" for result, title in results),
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
# Commands: what a person or an agent can ask of the guard
# ======================================================================================================================

# --- Requests ---------------------------------------------------------------------------------------------------------
# A command's arguments, and who gave it.

MAX_MESSAGE = 2000  # of a message or a reason


class Request:
    """A command's arguments, and where it came from."""

    def __init__(self, given: dict[str, Any], cwd: str, settings: Settings) -> None:
        self.given, self.cwd, self.settings = given, cwd, settings
        self.call_key = ""  # the checksum of a command line, or the call id of a tool
        self.pid = 0  # of the host, when its server is asked
        self.call: OpenCall | None = None  # the tool call that it runs in
        # These are about a session's lines, so the session must have been there.
        self.needs_session = given.get("run") in ("diff", "commit", "undo")
        self.colour = False

    def text(self, name: str) -> str:
        text = text_in(self.given, name)
        if len(text) > MAX_MESSAGE:
            raise Refusal(f"{name} is longer than {MAX_MESSAGE} characters")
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

    def paths(self) -> list[str]:
        """A final symlink is itself the file, as it is to git."""
        names = self.given.get("paths") or []
        paths = [absolute(from_home(name), self.cwd) for name in names]
        if not all(paths):
            raise Refusal(f"{quoted(names[paths.index('')])} is not a path")
        return [real_path(path, follow=False) for path in paths]

    def resources(self) -> dict[str, str]:
        keys = self.given.get("keys")
        keys = keys if isinstance(keys, list) else [] if keys is None else [keys]
        if len(keys) > MAX_FILES or not all(isinstance(key, str) for key in keys):
            raise Refusal(f"keys must be a list of up to {MAX_FILES} texts")
        return dict(map(self.resource, keys))


def named_actor(ctx: Context, name: str, subagents_too: bool = False) -> Actor | None:
    """A running one before one that has stopped. An idle teammate looks like a stopped subagent."""
    for actor in sorted(ctx.find_actors(), key=lambda actor: (bool(actor.fate), -actor.at)):
        actor.name = actor.name if actor.agent else card_name(actor) or actor.name
        names = [actor.nickname] if actor.agent else [actor.session, actor.alias, name_of(actor)]
        if name and name in names and (subagents_too or not actor.agent):
            return actor
    return None


def call_as(request: Request, host: str, session: str, pid: int = 0) -> Call:
    call = Call(host, PROMPT, session, request.cwd)
    call.pid, call.agent = pid, "" if request.given.get("agent") is None else checked_id(request.given["agent"])
    return call


def session_in(ctx: Context, pids: Iterable[int]) -> Actor | None:
    """The running session of the first of these processes that has one."""
    for pid in pids:
        actors = ctx.ledger.find(Actor, newest="at", fate="", pid=pid, agent="")
        if actors and is_running(actors[0]) is not False:
            return actors[0]
    return None


def identify(ctx: Context, request: Request) -> tuple[Call, str]:
    """The caller, as a call that could have come from it, and how that was found out."""
    if request.pid:
        actor = session_in(ctx, (process.pid for process in lineage(request.pid)))
        if not actor:
            raise Refusal("this session is not known to the guard yet: are its hooks turned off?")
        return call_as(request, actor.host, actor.session, actor.pid), "process tree"
    named = request.given.get("session"), os.environ.get("COLLISION_GUARD_SESSION") or None
    for name, source in zip(named, ("--session", "COLLISION_GUARD_SESSION")):
        if name is not None:
            actor = named_actor(ctx, checked_id(name)) or Actor(host="other", session=name)
            return call_as(request, actor.host, actor.session, actor.pid), source
    hosts = [name for name, host in HOSTS.items() if os.environ.get(host.session)]
    if len(hosts) != 1 or os.environ.get("GEMINI_CLI"):  # with one host inside another, the nearer process decides
        actor = session_in(ctx, (process.pid for process in lineage(os.getppid())))
        if actor:
            return call_as(request, actor.host, actor.session, actor.pid), "process tree"
    if not hosts:
        return call_as(request, PERSON, PERSON), PERSON
    variable, pid = HOSTS[hosts[0]].session, claude_pid() if hosts[0] == "claude" else 0
    return call_as(request, hosts[0], checked_id(os.environ[variable]), pid), variable


def asking_call(ctx: Context, request: Request, call: Call) -> OpenCall | None:
    """The session's running call that is this very command. Its environment names no subagent, but its hook knew."""
    calls = ctx.ledger.find(OpenCall, newest="number", session=call.session)
    calls = [opened for opened in calls if request.call_key and request.call_key in (opened.command, opened.id)]
    # An argument that the hook could not work out, such as a variable, leaves it to be known as the only one.
    calls = calls or [
        opened for opened in ctx.ledger.find(OpenCall, session=call.session, background=0) if opened.command
    ]
    return calls[0] if len({opened.actor for opened in calls}) == 1 and not call.agent else None


def caller(ctx: Context, request: Request) -> Actor:
    call, source = identify(ctx, request)
    request.call = asking_call(ctx, request, call)
    if source == "--session" and not ctx.ledger.one(Actor, session=call.session) and request.needs_session:
        raise Refusal(f"no session is named {quoted(call.session)}; status shows who is there")
    known = ctx.ledger.find(Actor, newest="id", session=call.session, agent=call.agent) if request.needs_session else []
    ended = known[0] if known and known[0].fate and not known[0].heir and source == "--session" else None  # stays ended
    ctx.me = ctx.actor(request.call.actor) if request.call else ended or find_caller(ctx, call, call.agent)
    ctx.actors[ctx.me.id] = ctx.me
    if not ctx.me.fate:
        call.cwd = ctx.me.cwd if ctx.me.cwd and host_row(call.host).title else request.cwd
        update_location(ctx, call)
    request.cwd = ctx.me.cwd if request.pid else request.cwd
    return ctx.me


def on_ledger(command: Callable[[Context, Request], T], works_read_only: bool = False) -> Callable[[Request], T]:
    """With `works_read_only`, the command also works where the state folder is read-only, on a copy of the ledger."""

    def run(request: Request) -> T:
        home = request.settings.home
        ledger = Ledger(home, read_only=works_read_only and not is_writable(home))

        def work(ctx: Context) -> T:
            ctx.is_command, ctx.disk_time = True, 0 if ledger.read_only else touch(home + "/ran/command")
            return command(ctx, request)

        try:
            return with_ledger(request.settings, ledger, Budget(HOUR), work)
        except Outdated:
            raise Refusal("HEAD or the files kept changing meanwhile. Nothing was changed; try again.") from None
        except (sqlite3.Error, Unchecked, OSError) as error:
            path = absolute(str(error.filename), request.cwd) if isinstance(error, OSError) else home
            if not is_beneath(path, home) and os.path.isdir(home):
                raise
            raise Refusal(
                f"cannot reach the ledger in {home} ({error}). In a sandbox, use the guard's claim, release and "
                "message tools, or allow writes to that folder; COLLISION_GUARD_HOME moves it."
            ) from error
        finally:
            ledger.close()

    return run


def is_writable(folder: str) -> bool:
    return os.access(next(filter(os.path.exists, [folder, *folders_above(folder), "/"])), os.W_OK)


# --- Board ------------------------------------------------------------------------------------------------------------
# Who is on what, as data and as a page.

COLOURS = {"working": "32", "idle": "33", "crashed": "31", "ended": "2", "bold": "1", "dim": "2"}
WIDTH = 80
SHOWN_CLAIMS, SHOWN_STOPPED = 5, 3  # without --all: claims of each session, and sessions that have stopped
CROWD = 9  # sessions, from which on each gets one line for all of its claims
EMPTY_BOARD = [
    "",
    "No session has been seen lately. Start one, and its writes show up here.",
    "To check the wiring, run the selftest command.",
]


def catch_up(ctx: Context, verify: bool = False) -> None:
    """A session that has ended or is idle makes no call at which changes to its files would be found."""
    tend_calls(ctx)
    ctx.is_command = False  # which would ask git anew about every file
    files = ctx.ledger.find(File, dirty=1) + ctx.ledger.find(File, dirty=0, until=Between(ctx.now + DAY))
    rewritten = {intent.key: intent.path for intent in ctx.ledger.find(Intent, how=[UNDO, RESTORE])}  # if it was killed
    observe(ctx, {**rewritten, **{file.key: file.path for file in files}}, {file.key for file in files if verify})
    tend_stashes(ctx)


def board_of(ctx: Context, everyone: bool) -> dict[str, Any]:
    present = {actor.id for actor in present_actors(ctx)}
    catch_up(ctx, verify=True)
    actors, work = ctx.find_actors(), grouped(ctx.ledger.find(Work, newest="at", private=0), lambda row: row.actor)
    held_now = ctx.ledger.find(Claim, newest="at", until=Between(ctx.now))
    claims = grouped(sorted(held_now, key=lambda claim: -claim.manual), lambda claim: claim.actor)

    def is_shown(actor: Actor) -> bool:
        if actor.agent or actor.host == PERSON:
            return actor.id in present and (actor.id in claims or bool(actor.agent))
        return everyone or actor.id in present or actor.at > ctx.now - (DAY if actor.fate == "crashed" else HOUR)

    # The running in the order in which they began, each before its subagents; then the stopped, the latest first.
    actors.sort(key=lambda actor: (1, -actor.at, 0) if actor.fate else (0, actor.parent or actor.id, actor.id))
    sessions = [
        board_entry(ctx, actor, claims.get(actor.id, []), work.get(actor.id, [])) for actor in actors if is_shown(actor)
    ]
    services = [
        {"key": stop.key, "by": name_of(ctx.actor(stop.actor)), "at": stop.at, "why": stop.why}
        for stop in stopped_services(ctx)
    ]
    return {
        "now": ctx.now, "mode": ctx.settings.mode, "paused_for": ctx.ledger.state().paused_for(ctx.now),
        "bad_settings": ctx.settings.bad, "stopped_services": services,
        "sessions": sessions,
    }  # fmt: skip


def board_entry(ctx: Context, actor: Actor, claims: Sequence[Claim], work: Sequence[Work]) -> dict[str, Any]:
    checkout = ctx.checkout(actor.checkout)
    home, slash, rest = with_tilde(actor.origin).partition("/")
    folder = f"~/{shell_word(rest)}" if home == "~" and slash else shell_word(actor.origin)
    command = host_row(actor.host).resume if actor.fate else ""
    return {
        "id": actor.session,
        "agent": actor.agent or None,
        "name": name_of(actor),
        "host": actor.host,
        "pid": actor.pid or None,
        "state": actor.fate or ("working" if ctx.now - actor.at < 2 * MINUTE else "idle"),
        "folder": actor.checkout or actor.cwd,
        "repository": repository_of(ctx, actor),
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
        "uncommitted": [{"path": row.path, "added": row.added, "removed": row.removed} for row in work],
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
    state, counts = entry["state"], {row["path"]: f"+{row['added']} -{row['removed']}" for row in entry["uncommitted"]}
    held_keys = {claim["key"] for claim in entry["claims"]}
    claims = entry["claims"] + [{"key": path, "until": 0, "why": None} for path in counts if path not in held_keys]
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
        left = paint("dim", f"{span(claim['until'] - now)} left") if state != "crashed" and claim["until"] else ""
        shown_key = fitted(with_tilde(relative(claim["key"], entry["folder"])), 40, keep_end=True)
        yield f"      {shown_key} {counts.get(claim['key'], ''):12} {left}"
        yield from reason_lines(claim["why"], paint)
    if len(claims) > most > 0:
        yield "      " + paint("dim", f"and {len(claims) - most} more (status --all)")
    if entry["resume"]:  # never cut, so that it can be copied
        folder, joiner, command = escaped(entry["resume"], 5000).rpartition(" && ")
        parts = [folder + joiner + command] if len(entry["resume"]) < WIDTH - 6 else [folder + " &&", command]
        yield from ("      " + paint("dim", part) for part in parts)


def folders_in_order(sessions: Iterable[dict[str, Any]], here: str) -> list[str]:
    """The folder that the command is given in, then the other worktrees of its repository, then the rest."""
    checkout = checkout_of(here)
    repositories = {entry["folder"]: entry["repository"] for entry in sessions}
    own = {folder for folder in repositories if checkout and repositories[folder] == checkout.common}
    return sorted(repositories, key=lambda folder: (not is_beneath(here, folder), folder not in own, folder))


def service_lines(board: dict[str, Any], paint: Callable[[str, str], str]) -> Iterator[str]:
    yield from ["", paint("bold", "Stopped on purpose")] if board["stopped_services"] else []
    for service in board["stopped_services"]:
        yield f"  {fitted(service['key'], 32)} by {fitted(service['by'], 18)} {ago(service['at'], board['now'])}"
        yield from reason_lines(service["why"], paint)


def board_text(board: dict[str, Any], here: str, everyone: bool, colour: bool) -> str:
    import textwrap

    def paint(style: str, text: str) -> str:
        return f"\033[{COLOURS[style]}m{text}\033[0m" if colour else text

    sessions = board["sessions"]
    stopped = [entry for state in ("crashed", "ended") for entry in sessions if entry["state"] == state]
    hidden, is_crowded = [] if everyone else stopped[SHOWN_STOPPED:], len(sessions) >= CROWD and not everyone
    shown_sessions = [entry for entry in sessions if entry not in hidden]
    most_claims = MAX_FILES if everyone else 0 if is_crowded else SHOWN_CLAIMS

    lines = [paint("bold", "Collision Guard") + " · " + board_line(board)]
    lines += [line for problem in board["bad_settings"] for line in textwrap.wrap(problem, WIDTH)]
    lines += [] if sessions else EMPTY_BOARD
    for folder in folders_in_order(shown_sessions, here):
        entries = [entry for entry in shown_sessions if entry["folder"] == folder]
        branch = f"  on {fitted(entries[0]['branch'], 26)}" if entries[0]["branch"] else ""
        lines += ["", paint("bold", fitted(with_tilde(folder), 48, keep_end=True).rstrip()) + branch]
        lines += [line for entry in entries for line in session_lines(entry, board["now"], most_claims, paint)]
    if hidden:
        lines += ["", paint("dim", f"{len(hidden)} more stopped (status --all)")]
    elif is_crowded:
        lines += ["", paint("dim", "status --all shows every claim")]
    return "\n".join(line.rstrip() for line in [*lines, *service_lines(board, paint)])


def board_line(board: dict[str, Any]) -> str:
    live = [entry for entry in board["sessions"] if entry["state"] in ("working", "idle")]
    sessions = sum(not entry["agent"] and entry["host"] != PERSON for entry in live)
    claims = len({claim["key"] for entry in live for claim in entry["claims"]})
    parts = [counted(sessions, "session"), counted(claims, "claim")]
    parts += [f"paused for {span(board['paused_for'])}"] if board["paused_for"] else []
    parts += [f"mode {board['mode']}"] if board["mode"] != "deny" else []
    return " · ".join(parts)


def status_command(ctx: Context, request: Request) -> str:
    call, source = identify(ctx, request)
    asking = asking_call(ctx, request, call)
    call.agent = ctx.actor(asking.actor).agent if asking else call.agent
    board = board_of(ctx, request.flag("all"))
    if request.flag("json"):
        return json.dumps(
            {"caller": {"id": call.session, "agent": call.agent or None, "source": source}, **board}, indent=2
        )
    if request.flag("line"):
        return "guard: " + board_line(board) + (" · bad setting" if board["bad_settings"] else "")
    return board_text(board, real_path(request.cwd), request.flag("all"), request.colour)


# --- Claiming ---------------------------------------------------------------------------------------------------------
# The commands that claim, release and message.


def others_on(ctx: Context, key: str) -> list[Claim]:
    claims = (claim for claim in overlapping(ctx, key) if claim.actor not in (ctx.me.id, ctx.me.parent))
    return [claim for claim in claims if not ctx.actor(claim.actor).fate]


def holders_text(ctx: Context, claims: Sequence[Claim], cwd: str) -> str:
    lines = []
    for claim in claims[:5]:
        files, since = listed([claim.path], cwd), ago(claim.since, ctx.now)
        lines.append(sentence(OBJECTIONS[HELD], ctx.actor(claim.actor), claim.why, files=files, ago=since))
    return " ".join(lines)


def claim_command(ctx: Context, request: Request) -> str:
    me = caller(ctx, request)
    wanted, seconds, why = request.resources(), request.seconds(ctx.settings.ttl), request.text("why")
    if me.fate:
        raise Refusal(f"{who(me)} can hold nothing")
    if not wanted:
        raise Refusal("name a file, a folder or a KIND:NAME key to claim")
    tend_calls(ctx)
    blockers(ctx, wanted)
    with ctx.ledger:
        in_the_way = [claim for key in wanted for claim in others_on(ctx, key)]
        if request.flag("any"):
            free = [key for key in wanted if all(ctx.actor(claim.actor).fate for claim in overlapping(ctx, key))]
            if not free:
                raise Refusal(
                    f"none of these is free. {holders_text(ctx, in_the_way, request.cwd) or 'You hold them.'}"
                )
            wanted = {free[0]: wanted[free[0]]}
        elif in_the_way and not request.flag("force"):
            raise Refusal(f"nothing was claimed. {holders_text(ctx, in_the_way, request.cwd)} --force takes it anyway.")
        for key, path in wanted.items():
            take_claim(ctx, key, path, seconds, why)
    ctx.log("claim", me, listed(wanted.values(), "", 3))
    return "\n".join(
        f"{escaped(relative(path, request.cwd))} is yours for {span(seconds)}." for path in wanted.values()
    )


def take_claim(ctx: Context, key: str, path: str, seconds: float, why: str) -> None:
    ledger, me = ctx.ledger, ctx.me
    for theirs in others_on(ctx, key):
        holder = ctx.actor(theirs.actor)
        ctx.tell(holder, "forced", [max(path, theirs.path, key=len)], me, why=why)
        if is_beneath(theirs.key, key):  # the rest of a folder above stays theirs
            ledger.remove(theirs)
    take_from_crashed(ctx, overlapping(ctx, key))
    claim = ledger.one(Claim, key=key, actor=me.id)
    if not claim or claim.until <= ctx.now:
        claim = Claim(key=key, actor=me.id, path=path, mark=ledger.tick(), since=ctx.now)
    vars(claim).update(at=ctx.now, until=ctx.now + seconds, why=why or claim.why, manual=1, confirmed=1)
    ledger.put(claim)


def release_command(ctx: Context, request: Request) -> str:
    me, ledger = caller(ctx, request), ctx.ledger
    keys = request.resources()
    claims = [claim for key in keys for claim in overlapping(ctx, key) if is_beneath(claim.key, key)]
    theirs = [claim for claim in claims if claim.actor != me.id and is_live(ctx, claim.actor)]
    mine = [claim for claim in claims if claim not in theirs] if keys else ledger.find(Claim, actor=me.id)
    if theirs and not mine and not request.flag("force"):
        raise Refusal(f"that is not yours. {holders_text(ctx, theirs, request.cwd)} --force releases it anyway.")
    released = mine + (theirs if request.flag("force") else [])
    if keys and not released:
        raise Refusal(f"there is no claim on {listed(keys.values(), request.cwd)}")
    with ledger:
        ledger.remove(*released)
        for holder in map(ctx.actor, {claim.actor for claim in released if claim in theirs}):
            ctx.tell(holder, "released", [claim.path for claim in theirs if claim.actor == holder.id], me)
    ctx.log("release", me, listed((claim.path for claim in released), "", 3))
    return f"Released {listed((claim.path for claim in released), request.cwd)}." if released else "You hold nothing."


def message_command(ctx: Context, request: Request) -> str:
    me, target, text = caller(ctx, request), request.text("to"), request.text("text")
    if not text.strip():
        raise Refusal("the message is empty")
    session, path = named_actor(ctx, target, subagents_too=True), ""
    readers = [session] if session else []
    if not session:
        key, path = request.resource(target)
        readers = [ctx.actor(number) for number in {claim.actor for claim in overlapping(ctx, key)} - {me.id}]
    readers = [reader for reader in readers if reader.host != PERSON]  # who has no hook to hear it through
    if not readers:
        raise Refusal(f"no other session is named {quoted(target)} or holds it; status shows who is there")
    waiting = {reader.id for reader in readers if not is_live(ctx, reader.id)}
    with ctx.ledger:
        for reader in readers:
            if len(ctx.ledger.find(Note, actor=reader.id, kind="message")) >= 100:
                raise Refusal(f"{who(reader)} has 100 unread messages already")
            about = f" about {listed([path], reader.cwd)}" if path else ""
            ctx.tell(reader, "message", (), me, about=about, text=quoted(text, MAX_MESSAGE))
    later = "It has stopped; it will hear when it is resumed, or its successor will."
    return "\n".join(
        f"Left for {who(r)}. {later if r.id in waiting else 'It will hear at its next call.'}" for r in readers
    )


# --- Rewriting --------------------------------------------------------------------------------------------------------
# How a command reads weaves, shows a patch and replaces files.


def weaves_of(ctx: Context, paths: dict[str, str]) -> dict[str, Weave]:
    """By path, and up to date with the files and with HEAD."""
    look_closely(ctx, paths, verify=paths)
    if problem := max((git.problem for git in ctx.gits.values()), default=""):
        raise Refusal(f"{problem}. Nothing was changed.")
    weaves = {file.path: load_weave(ctx, file) for file in ctx.ledger.files(paths).values()}
    if not all(weaves.values()):
        raise Outdated
    return {path: weave for path, weave in weaves.items() if weave}


def look_closely(ctx: Context, paths: dict[str, str], verify: Collection[str] = ()) -> None:
    ctx.positions.clear()
    if not observe(ctx, paths, verify):
        raise Refusal(f"cannot save what the files hold; is the disk of {ctx.home} full? Nothing was changed.")


def patch_of(changes: dict[str, Rewrite]) -> bytes:
    """Git writes it, from two scratch folders, so that modes, odd names and binary files come out as `git apply` wants
    them. A terminal gets no control characters."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="collision-guard-") as folder:
        for at, side in enumerate("ab"):
            os.mkdir(f"{folder}/{side}")
            for name, contents in changes.items():
                put_content(f"{folder}/{side}/{name}", contents[at], durable=False)
        git = Git(Checkout(folder, folder), Budget(HOUR))
        git.overrides += ["core.autocrlf=false", "core.quotePath=false"]
        plainly = ("--no-prefix", "--no-renames", "--no-color", "--no-ext-diff", "--no-textconv", "--binary")
        text = git.output("diff", "--no-index", *plainly, "a", "b")
    if git.problem:
        raise Refusal(git.problem)
    text = re.sub(rb'(?m)^(diff --git "?)[ab](/.*?"? "?)[ab]/', rb"\1a\2b/", text)
    return re.sub(rb"[\0-\x08\x0b-\x1f\x7f]|\xc2[\x80-\x9f]", b"?", text) if os.isatty(1) else text


class Rewriting:
    """Replaces files as a call like any other, so that observing it saves what they held, even if this process is
    killed. In a sandbox the hook before the command has named the files, and the hook after it saves them."""

    def __init__(self, ctx: Context, request: Request, how: str, changes: dict[str, Rewrite]) -> None:
        self.ctx, self.request, self.how, self.changes = ctx, request, how, changes
        self.call = request.call or OpenCall(session=ctx.me.session, actor=ctx.me.id, at=ctx.now, unreported=1)
        self.paths = {key_of(path): path for path in changes}
        named = ctx.ledger.by_key(Intent, self.paths, call=self.call.number)
        self.can_save = not ctx.ledger.read_only or len(named) == len(self.paths)
        self.done: list[str] = []
        self.failed: list[str] = []
        self.problem = ""

    def insist_on_saving(self) -> None:
        if not self.can_save and any(old[0] for old, _ in self.changes.values()):
            raise Refusal(
                f"what it would replace cannot be saved first, since {self.ctx.home} is read-only. In a sandbox, spell "
                "the command out, with no variables. Nothing was changed."
            )

    def run(self, permissions: dict[str, int]) -> None:
        ctx, call, cwd = self.ctx, self.call, self.request.cwd
        if large := [path for path, pair in self.changes.items() if any(c[1].startswith(TOO_LARGE) for c in pair)]:
            raise Refusal(f"{listed(large, cwd)} is too large to save first; use --to. Nothing was changed.")
        look_closely(ctx, self.paths)
        with ctx.ledger:
            call.number = call.number or ctx.ledger.tick()
            intents = (
                Intent(call=call.number, key=k, actor=ctx.me.id, path=p, how=self.how) for k, p in self.paths.items()
            )
            ctx.ledger.put(call, *intents)
        try:
            for path in self.changes:
                self.replace(path, permissions.get(path, 0o644))
        except KeyboardInterrupt:
            self.problem = f"it was interrupted before {listed(self.changes.keys() - self.done, cwd, 3)}"
        ctx.finishing = call.number
        if observe(ctx, self.paths) and not self.request.call:
            finish_call(ctx, call)
        ctx.log(self.how, ctx.me, listed(self.done, "", 3))

    def replace(self, path: str, permissions: int) -> None:
        """One file that cannot be replaced, as on Windows one that is open, does not stop the others."""
        old, new = self.changes[path]
        try:
            if content_of(path) != old:
                raise OSError(0, "it has changed meanwhile")
            put_content(path, new, permissions, durable=len(self.done) < MAX_SYNCED)
            self.done.append(path)
        except OSError as error:
            self.failed.append(path)
            self.problem = f"could not replace {listed(self.failed, self.request.cwd, 3)}: {error.strerror}"

    def report(self, did: str, or_else: str, problem: str) -> str:
        lines = [f"{did} {listed(self.done, self.request.cwd)}."] if self.done else []
        if self.done and self.can_save:
            lines.append(
                f"What it replaced is saved: {guard_command()} restore {loss_id(self.ctx, self.call, ANY_WRITER)}"
            )
        return report_or_fail(lines or ([] if self.problem or problem else [or_else]), self.problem or problem)


def report_or_fail(lines: Iterable[str], problem: str) -> str:
    """Returns the lines as the command's output. With a problem it prints them, to say what was done, and raises."""
    text = "\n".join(filter(None, lines))
    if problem:
        emit(text)
        raise Refusal(problem)
    return text


# --- Shares -----------------------------------------------------------------------------------------------------------
# The caller's part of what is uncommitted in a checkout, and the commands that wait for it and show it.

BUILDS_ON_OTHERS = "your changes build on uncommitted ones that are not yours"
ONLY_PROBABLE = "they changed while a command of yours ran, and may be yours"
WOULD_NOT_PARSE = "without the other changes there, yours would not parse"


def parses(name: str, text: bytes) -> bool:
    """For the languages that Python itself can read. A file in any other is taken to."""
    if not name.endswith(".py"):
        return not name.endswith((".json", ".ipynb")) or is_json(text)
    return python_tree(text) is not None


def would_break(path: str, weave: Weave, chosen: set[Change]) -> bool:
    """The last net under the rules of what builds on what, which go only by layout."""
    text, sources = weave.with_work(chosen)[1], (weave.content()[1], weave.content("head")[1])
    is_a_mix = is_text(text) and text not in (b"", *sources)
    return is_a_mix and not parses(path, text) and all(parses(path, source) for source in sources if source)


def checkout_for(request: Request) -> Checkout:
    checkout = checkout_of(real_path(request.cwd))
    if not checkout:
        raise Refusal(f"{quoted(request.cwd)} is not in a git checkout")
    return checkout


class Share:
    """The caller's part of what is uncommitted in a checkout: for each file, the changes that are its to commit."""

    def __init__(self, ctx: Context, request: Request) -> None:
        self.ctx, self.checkout, self.named = ctx, checkout_for(request), request.paths()
        self.index_stamp = self.checkout.index_stamp()  # of the index that `status` describes
        self.status = ctx.git(self.checkout).status("-uall")
        self.weaves: dict[str, Weave] = {}  # by name, for each file that has a part
        self.chosen: dict[str, set[Change]] = {}  # and its changes; STRAY stands for those that nobody made
        self.contents: dict[str, Content] = {}  # and HEAD's version with those changes
        self.left_out: dict[str, list[str]] = {}  # paths by reason
        self.built_on: dict[int, list[str]] = {}  # paths by the live peer whose lines the caller built on there
        for path, weave in weaves_of(ctx, {key_of(path): path for path in self.candidates(request.cwd)}).items():
            self.add(path, weave)

    def candidates(self, cwd: str) -> list[str]:
        ctx, root = self.ctx, self.checkout.root
        changed = [f"{root}/{name}" for name in self.status if not name.endswith("/")]
        for path in self.named:
            if not (is_beneath(path, root) and (os.path.lexists(path) or any(is_beneath(p, path) for p in changed))):
                raise Refusal(f"{listed([path], cwd)} is no file or folder of this checkout")
        if self.named:
            return [path for path in changed if any(is_beneath(path, folder) for folder in self.named)]
        return may_be_own(ctx, self.checkout, self.status)

    def is_unclaimed(self, change: Change) -> bool:
        """It is no running session's."""
        return change.actor == NOBODY or not is_live(self.ctx, change.actor)

    def choose(self, path: str, weave: Weave, own: set[Change]) -> set[Change]:
        """Its own changes. Those that are only probably its own, and nobody's, come along in a path that it named."""
        chosen = {change for change in own if change.kind != PROBABLE}
        if self.named:
            chosen = own | set(filter(self.is_unclaimed, weave.uncommitted() | {STRAY}))
        elif chosen and not weave.content("head")[0]:  # a file that appeared during its script, and that it then edited
            chosen = own
        parent = self.ctx.me.parent  # whose lines a subagent takes if it needs them, or names that very file
        others = weave.uncommitted() if path in self.named else weave.prerequisites(chosen)
        return chosen | {change for change in others if change.actor == parent != NOBODY}

    def add(self, path: str, weave: Weave) -> None:
        own = {change for change in weave.uncommitted() if change.actor == self.ctx.me.id}
        chosen = self.choose(path, weave, own)
        beneath = {change.actor for change in weave.prerequisites(chosen)}
        peers = [actor for actor in beneath - {NOBODY, self.ctx.me.id} if is_live(self.ctx, actor)]
        for peer in peers:  # `diff` still shows the file, and `commit` refuses
            self.built_on.setdefault(peer, []).append(path)
        if not peers and (beneath or self.lacks_the_file(weave, chosen)):
            self.left_out.setdefault(BUILDS_ON_OTHERS, []).append(path)
            return
        if not (peers or self.named) and would_break(path, weave, chosen):
            self.left_out.setdefault(WOULD_NOT_PARSE, []).append(path)
            return
        if own - chosen:
            self.left_out.setdefault(ONLY_PROBABLE, []).append(path)
        self.put(self.checkout.name_of(path), weave, chosen)

    def put(self, name: str, weave: Weave, chosen: set[Change]) -> None:
        is_removed_by_another = weave.remover() not in (None, *chosen)
        if (content := weave.with_work(chosen)) != weave.content("head") and not is_removed_by_another:
            self.weaves[name], self.chosen[name], self.contents[name] = weave, chosen, content

    def go_first(self) -> bool:
        """If a peer builds on the caller as the caller does on a peer, each would wait for the other. So the part that
        needs nobody is committed. Returns whether that is so."""
        parts = [(name, weave, weave.put_off(self.chosen[name], self.ctx.me.id)) for name, weave in self.weaves.items()]
        if not any(weave.is_built_on(part, by=lambda actor: actor not in (NOBODY, LATER)) for _, weave, part in parts):
            return False
        self.weaves, self.chosen, self.contents = {}, {}, {}
        for name, weave, part in parts:
            self.put(name, weave, part)
        return True

    def lacks_the_file(self, weave: Weave, chosen: set[Change]) -> bool:
        """A few lines of a new file that the person made are no file. In one that a live peer made, the two may commit
        their lines in either order."""
        makers = uncommitted_in(weave.mode) - chosen if chosen and not weave.content("head")[0] else ()
        return any(change.actor == self.ctx.me.id or self.is_unclaimed(change) for change in makers)

    def paths(self, names: Iterable[str]) -> set[str]:
        return {f"{self.checkout.root}/{name}" for name in names}

    def with_other_changes(self) -> set[str]:
        """The names of the files that have changes beside the caller's."""
        return set(self.status) - {
            name for name, weave in self.weaves.items() if self.contents[name] == weave.content()
        }

    def nested(self) -> list[str]:
        """Of the named paths, or else of the caller's work, what lies in another repository inside this checkout."""
        ctx, root = self.ctx, self.checkout.root
        work = ctx.ledger.find(Work, key=keys_under(key_of(root)), actor=ctx.me.id, private=0)
        paths = [path for path in self.named or [row.path for row in work] if not os.path.islink(path)]
        return [path for path in paths if ctx.checkout(path) is not ctx.checkout(root)]

    def obstacle(self, cwd: str) -> str:
        peer, paths = min(self.built_on.items())
        writer = who(self.ctx.actor(peer))
        return f"in {listed(paths, cwd)} you built on uncommitted lines of {writer}, which must be committed first."

    def remarks(self, cwd: str) -> list[str]:
        lines = [
            f"Left out {listed(paths, cwd)}: {why}. Name them to take them in." for why, paths in self.left_out.items()
        ]
        if self.built_on:
            lines.append(f"Some of your lines are left for a later commit: {self.obstacle(cwd)}")
        if rest := self.paths(self.with_other_changes()).difference(*self.left_out.values()):
            lines.append(f"Left out other changes to {listed(rest, cwd, 5)}.")
        if nested := self.nested():
            lines.append(f"Left out {listed(nested, cwd, 5)}: a submodule or inner repository needs its own commit.")
        if scripted := [name for name, chosen in self.chosen.items() if any(c.kind == SCRIPTED for c in chosen)]:
            lines.append(
                f"It has lines that changed while a command of yours ran, in {listed(self.paths(scripted), cwd)}."
            )
        return lines


def holders_now(ctx: Context, request: Request, keys: Collection[str]) -> str:
    ctx.is_command = False  # which would ask git anew at every look
    tend_calls(ctx)
    tell_holders(ctx, keys)
    return holders_text(ctx, blockers(ctx, keys), request.cwd)


def obstacle_now(ctx: Context, request: Request, keys: Collection[str]) -> str:
    tell_holders(ctx, keys)
    share = Share(ctx, request)
    is_held_up = any(key_of(path) in keys for path in itertools.chain(*share.built_on.values()))
    return f"Still, {share.obstacle(request.cwd)}" if is_held_up and not share.go_first() else ""


# By whether --to-commit is given: what says who is still in the way, the seconds between looks, and how it ends.
WAITS = {
    False: (holders_now, 0.25, "is free. Read it again before you change it."),
    True: (obstacle_now, 1, "can be committed now."),  # which asks git at each look
}


def wait_command(request: Request) -> str:
    """Each look is a command of its own, so that one in a sandbox gets a fresh copy of the ledger."""
    in_the_way, pause, outcome = WAITS[request.flag("to_commit")]

    def look(ctx: Context, _request: Request) -> str:
        caller(ctx, request)
        return in_the_way(ctx, request, keys)

    keys, deadline = request.resources(), time.monotonic() + request.seconds(10 * MINUTE)
    if not keys:
        raise Refusal("name a file, a folder or a KIND:NAME key to wait for")
    while text := on_ledger(look, works_read_only=True)(request):
        if time.monotonic() > deadline:
            raise Refusal(f"the time is up. {text}")
        time.sleep(pause)
    return f"{listed(keys.values(), request.cwd)} {outcome}"


def diff_command(ctx: Context, request: Request) -> str | bytes:
    me, share, changes = caller(ctx, request), Share(ctx, request), {}
    for name, weave in sorted(share.weaves.items()):
        own = {change for change in share.chosen[name] if change.actor == me.id}
        under = weave.prerequisites(own)  # where it built on a peer's lines, those are the old ones
        if (old := weave.with_work(under)) != (new := weave.with_work(own | under)):
            changes[name] = old, new
    for why, paths in share.left_out.items():
        emit(f"Not shown unless named: {listed(paths, request.cwd)}: {why}.", 2)
    if not request.flag("stat"):
        return patch_of(changes) if changes else b""
    lines = []
    for name, (old, new) in changes.items():
        splices = differences(old[1], new[1])
        added = sum(len(lines_of(splice.text)) for splice in splices)
        removed = sum(len(lines_of(old[1][splice.start : splice.end])) for splice in splices)
        lines.append(f"{escaped(name, 4096)} | +{added} -{removed}")
    return "\n".join(lines)


# --- Committing -------------------------------------------------------------------------------------------------------
# An ordinary git commit of the caller's lines alone.
#
# The caller's versions of its files are written to a scratch folder and staged from there, into an index of its own.
# `git commit` then does the rest, so the user's identity, signing, filters and hooks all apply. Hooks such as
# pre-commit and lint-staged take unstaged changes off the disk, so they run in the scratch folder, filled from HEAD.

COMMIT_HOOKS = ("pre-commit", "prepare-commit-msg", "commit-msg", "post-commit")


class Scratch:
    """A second working folder for a checkout, with an index of its own. Git runs in it as the user would run it: with
    their environment and configuration, and for as long as it takes."""

    def __init__(self, git: Git, folder: str) -> None:
        self.git, self.checkout, self.folder = git, git.checkout, folder
        self.hooks = hooks_folder(git.checkout, git.config.get("core.hookspath", ""))
        self.tree, self.index = f"{folder}/{os.path.basename(git.checkout.root) or 'tree'}", folder + "/.index"
        os.mkdir(self.tree)
        write_private(self.tree + "/.git", os.fsencode(f"gitdir: {self.checkout.git_dir}\n"))

    def run(
        self, *words: str, data: bytes = b"", real_index: bool = False, real_tree: bool = False
    ) -> tuple[int, bytes]:
        import subprocess

        places = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_PREFIX")
        environment = {name: value for name, value in os.environ.items() if name not in places}
        if not real_index:
            environment["GIT_INDEX_FILE"] = self.index
        if not real_tree and "core.worktree" in self.git.config:
            environment["GIT_WORK_TREE"] = self.tree
        # A file monitor would say that nothing here has changed, since it watches the shared folder. To enter a
        # submodule would tie it to this one. And the hooks are the ones on disk, not those in HEAD.
        settings = ("core.fsmonitor=", "submodule.recurse=false", "core.hooksPath=" + self.hooks)
        options = [word for setting in settings for word in ("-c", setting)]
        command = ["git", "-C", self.checkout.root if real_tree else self.tree, *options, *words]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, env=environment) as process:
            try:
                output = process.communicate(data)[0]
            finally:
                process.terminate()  # if this is interrupted; git then removes its locks
        return process.returncode, output

    def must(self, *words: str, given: Iterable[str] = (), real_index: bool = False) -> str:
        """Returns git's last line. Waits a while for the index, which a peer's git may have locked for a moment."""
        data, deadline = os.fsencode("".join(line + "\0" for line in given)), time.monotonic() + MAX_PATIENCE / 2
        while True:
            code, output = self.run(*words, data=data, real_index=real_index)
            if not code:
                return os.fsdecode(output).strip().rpartition("\n")[2]  # any warnings come first
            if b"index.lock" not in output or time.monotonic() > deadline:
                raise Refusal(f"git {words[0]} failed: " + os.fsdecode(output).strip().partition("\n\n")[0])
            time.sleep(0.05)

    def stage(self, contents: dict[str, Content], real_index: bool = False) -> None:
        for name, content in sorted(contents.items(), key=lambda item: item[1][0]):  # a folder may replace a file
            if content[1].startswith(TOO_LARGE):
                self.copy(name)
            elif content_of(f"{self.tree}/{name}") != content:
                put_content(f"{self.tree}/{name}", content, durable=False)
        index = self.checkout.git_dir + "/index"
        before = status_of(index) if real_index else None
        options = ("--add", "--remove", "--replace", "-z", "--stdin")
        self.must("update-index", *options, given=contents, real_index=real_index)
        if before:
            # Git reads a file that is as new as the index, since its size and time may hide a change, and settles that
            # when it writes the index. From here it cannot see the real files, so the index must keep its age.
            os.utime(index, ns=(before.st_atime_ns, before.st_mtime_ns))

    def copy(self, name: str) -> None:
        import shutil

        os.makedirs(os.path.dirname(f"{self.tree}/{name}"), exist_ok=True)
        remove_file(f"{self.tree}/{name}")
        shutil.copy(f"{self.checkout.root}/{name}", f"{self.tree}/{name}", follow_symlinks=False)

    def copy_index(self, base: str, clean_stamp: str, with_files: bool) -> None:
        """Makes the scratch index hold `base`. It starts as a copy of the real one, which knows each file's size and
        time, so that git need not read them. `clean_stamp` is the real one's stamp at a moment when nothing was
        staged."""
        import shutil

        if os.path.exists(self.checkout.git_dir + "/index"):
            shutil.copy2(self.checkout.git_dir + "/index", self.index)
        if not base:
            self.must("read-tree", "--empty")
        elif with_files:
            self.must("read-tree", "--reset", "-u", base)
        elif clean_stamp != self.checkout.index_stamp():
            self.must("read-tree", "--reset", base)

    def furnish(self, untracked: Iterable[str]) -> None:
        """Gives the hooks what they may need beside HEAD's files, such as node_modules and their own configuration."""
        for name in first(untracked, SMALL_FOLDER):
            if size_of(f"{self.checkout.root}/{name}") < MB and not name.endswith("/"):
                self.copy(name)
        ignored = self.git.names("ls-files", "-o", "-i", "--exclude-standard", "--directory")
        names = [name.rstrip("/") for name in ignored]
        for name in (name for name in names if not os.path.lexists(f"{self.tree}/{name}")):
            os.makedirs(os.path.dirname(f"{self.tree}/{name}"), exist_ok=True)
            link_to(f"{self.checkout.root}/{name}", f"{self.tree}/{name}")
        # To git a link is no folder, so `node_modules/` in .gitignore does not cover it.
        patterns = "".join("/" + re.sub(r"([*?[\\ ])", r"\\\1", name) + "\n" for name in names)
        usual = (os.environ.get("XDG_CONFIG_HOME") or "~/.config") + "/git/ignore"
        own = read_text(from_home(self.git.config.get("core.excludesfile", usual)))
        write_private(self.folder + "/.ignore", os.fsencode(f"{own}\n{patterns}"))


def link_to(source: str, link: str) -> None:
    """Windows lets few users make a symlink, but anyone a junction or a hard link."""
    if not WINDOWS:
        os.symlink(source, link)
    elif os.path.isdir(source):
        output_of(
            ["cmd", "/c", "mklink", "/J", os.path.normpath(link), os.path.normpath(source)],
            dict(os.environ),
            MAX_PATIENCE,
        )
    else:
        replace_file(link, read_bytes(source) or b"")


class Committer:
    """One attempt at a commit on top of `base`, which is "" in a repository that has none yet."""

    def __init__(self, share: Share, scratch: Scratch, base: str) -> None:
        self.share, self.scratch, self.git, self.base = share, scratch, scratch.git, base
        hooks = (f"{scratch.hooks}/{name}" for name in COMMIT_HOOKS)
        # Git LFS's own hook touches no file.
        self.has_hooks = any(
            os.access(path, os.X_OK) and "git lfs post-commit" not in read_text(path) for path in hooks
        )
        self.entries = self.git.index_entries(share.contents)
        self.staged = self.staged_versions()
        self.made = ""  # the commit
        self.fixes: dict[str, Rewrite] = {}  # what the hooks changed in the scratch folder

    def staged_versions(self) -> dict[str, Content]:
        """What the real index is to hold afterwards. Where a peer has staged its own lines in a file, that is their
        version with the caller's lines added, which the weave gives if it takes their version for HEAD."""
        share, contents = self.share, dict(self.share.contents)
        staged = [name for name in share.with_other_changes() if name in self.entries and share.status[name][0] != " "]
        for name, content in self.git.staged(staged).items():
            share.weaves[name].take_commit(content)
            contents[name] = share.weaves[name].with_work(share.chosen[name])
        return contents

    def prepare(self) -> None:
        share, ctx = self.share, self.share.ctx
        is_staged = any(letters[0] not in " ?" or letters[1] == "A" for letters in share.status.values())
        self.scratch.copy_index(self.base, "" if is_staged else share.index_stamp, self.has_hooks)
        if self.has_hooks:
            theirs = {
                work.path for work in ctx.ledger.find(Work, checkout=share.checkout.root) if is_live(ctx, work.actor)
            }
            untracked = share.paths(name for name, letters in share.status.items() if letters == "??") - theirs
            self.scratch.furnish(map(share.checkout.name_of, sorted(untracked)))

    def commit(self, message: bytes) -> tuple[int, bytes]:
        """Returns git's exit code and output. The real index comes first: if this were killed just after the commit,
        an index without the caller's lines would have their removal staged."""
        scratch, has_landed = self.scratch, False
        self.prepare()
        try:
            scratch.stage(self.staged, real_index=True)
            scratch.stage(self.share.contents)
            tree = scratch.must("write-tree") if self.has_hooks else ""  # as it is before any hook changes it
            if self.git.head() != self.base:
                raise Outdated
            code, output = self.run_git_commit(message)
            was_overtaken = (self.git.head() != self.base) if code else self.take_back_if_misplaced()
            if was_overtaken:  # by a plain `git commit`, so the whole command starts again
                raise Outdated
            has_landed = not code
        finally:
            if not has_landed:
                self.unstage()
        if self.has_hooks:
            self.collect_fixes(self.git.names("diff-tree", "-r", "--name-only", tree, "HEAD") if has_landed else [])
        return code, output

    def run_git_commit(self, message: bytes) -> tuple[int, bytes]:
        """With no hooks, git touches no file, so it can run in the real folder and the scratch one need not be
        filled."""
        folder = self.scratch.folder
        write_private(folder + "/.message", message)
        options = ["-c", f"core.excludesFile={folder}/.ignore"] if self.has_hooks else []
        return self.scratch.run(*options, "commit", "-F", folder + "/.message", real_tree=not self.has_hooks)

    def take_back_if_misplaced(self) -> bool:
        """A plain `git commit` may land in the instant before git reads HEAD. This commit would then undo that one, so
        it is taken off the branch again. It is known by its tree, since yet another may have landed on top."""
        since = ["^" + self.base] if self.base else []
        listing = self.git.text("log", "--no-show-signature", "--format=%H %T %P", "HEAD", *since, "--")
        commits = [line.split() for line in listing.splitlines()]
        tree = commits[0][1] if len(commits) == 1 else self.scratch.must("write-tree")
        self.made, _, *parents = next((commit for commit in commits if commit[1] == tree), ["", ""])
        if not self.made:  # a hook has changed the index since, or has amended the commit
            self.made = self.git.head()
        if parents in ([], [self.base]):
            return False
        if self.scratch.run("update-ref", "HEAD", parents[0], self.made)[0]:
            raise Refusal(
                f"commit {self.made[:7]} landed on top of {parents[0][:7]}, which was made at the same moment, and "
                "undoes it. Bring that one back with git cherry-pick."
            )
        return True

    def unstage(self) -> None:
        """Puts the real index back as it was, except for files that a commit has changed meanwhile."""
        now = self.git.index_entries(self.staged)
        listing = ("diff-tree", "-r", "--name-only", self.base) if self.base else ("ls-tree", "-r", "--name-only")
        names = {name for name in self.staged if now.get(name) != self.entries.get(name)}
        names.difference_update(self.git.names(*listing, "HEAD"))
        # To `--index-info`, an entry with mode 0 is one to remove.
        lines = [" ".join(self.entries.get(name) or ["0", now[name][1]]) + "\t" + name for name in names]
        if lines:
            self.scratch.must("update-index", "-z", "--index-info", given=lines, real_index=True)

    def collect_fixes(self, restaged: Sequence[str]) -> None:
        """Finds what the hooks changed in the scratch folder. `restaged` names the files that they changed in the
        commit too: the real index needs those changes as well, or it would have their reversal staged."""
        given = {**self.git.contents(self.base or "none", restaged), **self.share.contents}
        before = {name: old for name, old in given.items() if old and not old[1].startswith(TOO_LARGE)}
        for name, old in before.items():
            if (new := content_of(f"{self.scratch.tree}/{name}")) != old:
                self.fixes[f"{self.share.checkout.root}/{name}"] = old, new
        to_stage = {}
        for name, committed in self.git.contents("HEAD", restaged).items():
            if committed and name in before:
                staged = self.staged.get(name, before[name])
                to_stage[name] = merged_content(before[name], committed, staged) or committed
        if to_stage:
            self.scratch.stage(to_stage, real_index=True)


def carry_back(ctx: Context, request: Request, fixes: dict[str, Rewrite]) -> list[str]:
    """A hook that fixes a file and fails would fail for ever, unless its fix reaches the shared folder."""
    present = {path: content_of(path) for path in fixes}
    changes = {path: (now, new) for path, now in present.items() if (new := merged_content(*fixes[path], now))}
    rewriting = Rewriting(ctx, request, EDIT, changes)
    why = "they hit lines that a peer has changed"
    try:
        rewriting.run({})
    except Refusal:  # whose text would say that nothing was changed, though the commit may be made
        why = "what the files hold could not be saved first"
    why = rewriting.problem or why
    done, rest = listed(rewriting.done, request.cwd), listed(fixes.keys() - rewriting.done, request.cwd)
    return [
        done and f"A hook changed your lines in {done}, and those changes are now in the files.",
        rest and f"A hook's changes to {rest} were not carried back: {why}.",
    ]


def share_to_commit(ctx: Context, request: Request, checkout: Checkout) -> Share:
    if verb := checkout.under_way():
        raise Refusal(f"a {verb} is under way, so nothing was committed. End it with git {verb} --continue or --abort.")
    share = Share(ctx, request)
    if unmerged := share.paths(name for name, letters in share.status.items() if re.search("U|AA|DD", letters)):
        raise Refusal(
            f"nothing was committed: {listed(unmerged, request.cwd)} has a conflict. Resolve it, and git add it."
        )
    if share.built_on and not share.go_first():
        paths = operands(min(share.built_on.items())[1][:MAX_NAMED], request.cwd)
        offer = f"{guard_command()} wait {paths} --to-commit"
        raise Refusal(f"nothing was committed: {share.obstacle(request.cwd)} Ask for that, then: {offer}")
    if not share.contents:
        hint = ". To commit a session's, give --session NAME" if ctx.me.host == PERSON else ""
        hint = ". To commit your parent's, name their files" if ctx.me.parent else hint
        report_or_fail(share.remarks(request.cwd), f"{who(ctx.me)} has no uncommitted lines here{hint}")
    return share


def commit_own(ctx: Context, request: Request, message: bytes) -> str:
    import tempfile

    me, checkout = caller(ctx, request), checkout_for(request)
    git, prefix = ctx.git(checkout), f"collision-guard-{checksum(os.fsencode(checkout.git_dir))}-"
    for name in (name for name in names_in(tempfile.gettempdir()) if name.startswith(prefix)):
        remove_folder(f"{tempfile.gettempdir()}/{name}")  # of a commit that was killed: this one holds the lock
    base = git.head()
    share, folder = share_to_commit(ctx, request, checkout), real_path(tempfile.mkdtemp(prefix=prefix))
    try:
        committer = Committer(share, Scratch(git, folder), base)
        code, output = committer.commit(message)
    finally:
        remove_folder(folder)
    emit(re.sub(rb"\x1b(?!\[[\d;]*m)", b"?", output), 2 if code else 1)  # of a terminal's codes, only colours pass
    if not code:
        key = "commit:" + committer.made
        with ctx.ledger:
            ctx.ledger.put(Authorship(key=key, actor=me.id, mark=ctx.ledger.tick(), at=ctx.now))
    lines = carry_back(ctx, request, committer.fixes) if committer.fixes else []
    if code:
        return report_or_fail(lines, "git commit failed, and nothing was committed")
    ctx.log("commit", me, listed(share.contents, "", 3))
    return report_or_fail(lines + share.remarks(request.cwd), "")


def lock_checkout(checkout: Checkout) -> int:
    """Commits take turns. The system lets go of this lock when the process ends, however it ends, and it leaves no
    file behind."""
    if sys.platform != "win32":
        import fcntl

        handle = os.open(checkout.git_dir, os.O_RDONLY)
        fcntl.flock(handle, fcntl.LOCK_EX)
        return handle
    deadline = time.monotonic() + 10 * MINUTE
    while True:
        try:
            return os.open(checkout.git_dir + "/collision-guard.lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY)
        except (FileExistsError, PermissionError):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def commit_command(request: Request) -> str:
    paragraphs, source = request.given.get("message") or [], request.given.get("file")
    if bool(paragraphs) == bool(source):
        raise Refusal("give the message with either -m MESSAGE or -F FILE")
    message = os.fsencode("\n\n".join(paragraphs))
    if source:
        with open(0 if source == "-" else source, "rb") as file:
            message = file.read().removeprefix(b"\xef\xbb\xbf")
    if not message.strip():
        raise Refusal("the message is empty")
    handle = lock_checkout(checkout_for(request))
    try:
        return on_ledger(lambda ctx, _: commit_own(ctx, request, message), works_read_only=True)(request)
    finally:
        os.close(handle)


# --- Taking back ------------------------------------------------------------------------------------------------------
# The commands that undo a session's own lines, restore lost ones, and forget copies.


def take_out_of_index(ctx: Context, checkout: Checkout, changes: dict[str, Rewrite]) -> None:
    """Lines that were staged and then undone would be in the next plain commit, whoever made it. Where they cannot be
    told from the rest, the file is unstaged: to stage the file as it is would take in a peer's lines."""
    git = ctx.git(checkout)
    status = git.status("-uno")
    # A new file that was only added with -N, and is gone, shows as deleted.
    staged = git.staged([name for name in map(checkout.name_of, changes) if status.get(name, " M") not in (" M", " T")])
    head, contents = git.contents("HEAD", staged), {}
    for name, content in staged.items():
        before, after = changes[f"{checkout.root}/{name}"]
        if content != head[name]:
            contents[name] = merged_content(before, after, content) or head[name] or after
    if contents:
        import tempfile

        with tempfile.TemporaryDirectory(prefix="collision-guard-") as folder:
            Scratch(git, real_path(folder)).stage(contents, real_index=True)


def undo_command(ctx: Context, request: Request) -> str:
    me, named = caller(ctx, request), request.paths()
    if not named:
        raise Refusal("name the files or folders in which to undo your changes")
    weaves = weaves_of(ctx, own_files(ctx, named))
    if missing := [
        path for path in named if not os.path.lexists(path) and not any(is_beneath(p, path) for p in weaves)
    ]:
        raise Refusal(f"{listed(missing, request.cwd)} is not there. Nothing was changed.")
    changes, built_on = {}, []
    for path, weave in weaves.items():
        wanted = weave.without_work(me.id, probable_too=path in named)  # which may be the person's
        if wanted != weave.content():
            changes[path] = weave.content(), wanted
        if weave.is_built_on({change for change in weave.uncommitted() if change.actor == me.id}, by=me.id.__ne__):
            built_on.append(path)
    rewriting = Rewriting(ctx, request, UNDO, changes)
    rewriting.insist_on_saving()
    rewriting.run({file.path: file.permissions for file in ctx.ledger.files(map(key_of, changes)).values()})
    for checkout, paths in grouped(rewriting.done, lambda path: ctx.checkout(os.path.dirname(path))).items():
        if checkout:
            take_out_of_index(ctx, checkout, {path: changes[path] for path in paths})
    problem = f"in {listed(built_on, request.cwd)} somebody has built on lines of yours, and those were left alone"
    return rewriting.report(
        "Undid your changes to", "You have no uncommitted changes there.", problem if built_on else ""
    )


def losses_text(ctx: Context, request: Request) -> str:
    lines = [
        f"{loss.id}  {ago(loss.at, ctx.now)}, {escaped(loss.cause)}\n    {listed(loss.paths(), request.cwd, 5)}"
        for loss in all_losses(ctx.home)
    ]
    if not lines:
        return "Nothing has been saved."
    return "\n".join([*lines, f"\nTo have one back: {guard_command()} restore ID"])


def elsewhere(paths: Collection[str], target: str) -> dict[str, str]:
    """One file goes to the target, and several go beneath it as they lay beneath their common folder."""
    if len(paths) == 1 and not os.path.isdir(target) and not target.endswith("/"):
        return dict.fromkeys(paths, real_path(target, follow=False))
    base = os.path.commonpath([os.path.dirname(path) for path in paths])
    return {path: real_path(os.path.join(target, os.path.relpath(path, base)), follow=False) for path in paths}


def restore_loss(ctx: Context, request: Request, loss: Loss) -> str:
    target = request.text("to") and absolute(from_home(request.text("to")), request.cwd)
    results = plan_restore(loss, force=request.flag("force") or bool(target))
    permissions = {entry["path"]: entry["permissions"] for entry in loss.files}
    if target:
        places = elsewhere(results, target)
        results = {places[p]: (content_of(places[p]), saved) for p, (_, saved) in results.items() if saved and saved[0]}
        permissions = {places[path]: bits for path, bits in permissions.items()}
    changes = {path: (old, new) for path, (old, new) in sorted(results.items()) if new and new != old}
    clashes = listed((path for path, (_, new) in results.items() if not new), request.cwd)
    problem = clashes and (
        f"left {clashes} alone, since a later change hit the same lines. --force puts the saved version back whole, "
        "and --to PATH writes it elsewhere."
    )
    if request.flag("diff"):
        names = (re.sub(r"^(?:\.\./|/)*|:", "", relative(path, real_path(request.cwd))) for path in changes)
        emit(patch_of(dict(zip(names, changes.values()))))
        return report_or_fail([], problem)
    rewriting = Rewriting(ctx, request, RESTORE, changes)
    if target or request.flag("force"):  # a merge replaces only lines that the loss itself has a copy of
        rewriting.insist_on_saving()
    rewriting.run(permissions)
    if not (rewriting.problem or clashes or target):
        with ctx.ledger:
            ctx.ledger.drop(Note, loss=loss.id)
    return rewriting.report("Restored", "It is all there already.", problem)


def restore_command(request: Request) -> str:
    """The copies need no ledger, so where none can be opened it goes on with an empty one."""

    def run(ctx: Context, _request: Request) -> str:
        caller(ctx, request)
        catch_up(ctx)
        name = request.text("id")
        loss = Loss(ctx.home, name)
        if name and not loss.files:
            raise Refusal(f"nothing is saved as {quoted(name)}; `restore` with no ID lists what is")
        return restore_loss(ctx, request, loss) if name else losses_text(ctx, request)

    if can_open_ledger(request):
        return on_ledger(run, works_read_only=True)(request)
    empty = Ledger(request.settings.home, read_only=True)
    empty.path = ""  # so that there is nothing to copy into memory
    return with_ledger(request.settings, empty, Budget(HOUR), lambda ctx: run(ctx, request))


def can_open_ledger(request: Request) -> bool:
    try:
        return on_ledger(lambda _ctx, _request: True, works_read_only=True)(request)
    except Refusal:
        return False


def forget_command(ctx: Context, request: Request) -> str:
    paths = request.paths()
    if bool(paths) == request.flag("all"):
        raise Refusal("name the files or folders to forget, or give --all")
    count = forget(ctx, set(map(key_of, paths)) or None)
    for folder in () if paths else ("versions", "rescue"):
        remove_folder(f"{ctx.home}/{folder}")
    return f"Deleted the stored copies of {counted(count, 'file')}."


# --- The table --------------------------------------------------------------------------------------------------------
# The smaller ones, and one table of all for the command line and for the server's tools.


def pause_command(ctx: Context, request: Request) -> str:
    seconds = request.seconds(HOUR)
    with ctx.ledger:
        ctx.ledger.update(State(), paused=ctx.now, pause=seconds)
    log(ctx.settings, "pause", span(seconds))
    return f"Paused for {span(seconds)}: no session is denied, and claims are still recorded. `resume` ends it."


def resume_command(ctx: Context, _request: Request) -> str:
    with ctx.ledger:
        ctx.ledger.update(State(), paused=0, pause=0)
    log(ctx.settings, "resume", "")
    return "The guard is on."


def log_command(request: Request) -> str:
    text = "".join(read_text(f"{request.settings.home}/{name}", MAX_COPY) for name in ("log.old.txt", "log.txt"))
    return "\n".join(text.splitlines()[0 if request.flag("all") else -200 :]) or "Nothing has been logged yet."


def explain_command(request: Request) -> str:
    plan = Plan(request.settings, Budget(30))
    kind = POWERSHELL if request.flag("powershell") else SHELL
    read_command(new_shell(plan, request.cwd), kind, " ".join(texts_of(request.given.get("command"))))
    repos: dict[str, Repo] = {}

    def open_repo(folder: str) -> Repo | None:
        checkout = checkout_of(real_path(folder))
        return repos.setdefault(checkout.root, Repo(Git(checkout, plan.budget), plan, [])) if checkout else None

    play_git(plan, open_repo)
    if plan.problems:
        raise Refusal(f"a part of it cannot be read, and would pass unchecked: {plan.problems[0]}")
    cwd = real_path(request.cwd)
    rows = [(READ, path, "") for path in plan.reads.values()]
    for effect in plan.effects.values():
        if effect.rule not in (WORKTREE, STOPPED):
            rows.append((effect.how if effect.rule in (HELD, UNJUDGED) else "git " + effect.rule, effect.path, ""))
        elif effect.rule == WORKTREE and plan.git:
            rows.append((effect.how, effect.path, "  (a checkout, if it is one)"))
    rows += [(sweep.how, sweep.path, "  (files beneath it)") for sweep in plan.sweeps]
    rows += [("kill", value, f"  (by {how})") for how, value in plan.kills]
    lines = [f"{how:12} {escaped(relative(path, cwd), 4096)}{more}" for how, path, more in rows]
    lines = lines or ["It reads and changes nothing that its text names."]
    if plan.script_folder is not None:
        lines.append("It runs a program that may change other files; followed ones are looked at afterwards.")
    return "\n".join(lines)


def wiring_command(adding: bool) -> Callable[[Request], str]:
    return lambda request: wire(request.text("host"), request.text("scope"), adding, request.flag("print"))


# Each argument is a name, a kind and its help. The kind is one of these, or else a list of choices, the default first.
FLAG, VALUE, VALUES, ONE, MAYBE, MANY = "flag", "value", "values", "one", "maybe", "many"
KEYS_HELP = "a file, a folder, or KIND:NAME such as task:menu or port:3000"
WIRING_ARGUMENTS = (
    ("--host", "claude codex gemini", "whose settings to change"),
    ("--scope", "user project", "for you in every project, or for this project"),
    ("--print", FLAG, "print the JSON and change nothing"),
)
COMMANDS: dict[str, tuple[Callable[[Request], str | bytes], str, Sequence[tuple[str, str, str]]]] = {
    "status": (on_ledger(status_command, works_read_only=True), "show the sessions at work and what each holds", (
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
    "wait": (wait_command, "return when no other session holds these", (
        ("keys", MANY, KEYS_HELP),
        ("--for", VALUE, "how long at most; 10 minutes if not given"),
        ("--to-commit", FLAG, "return when the lines that yours build on there are committed, whoever holds the files"),
    )),
    "diff": (on_ledger(diff_command, works_read_only=True), "show your own uncommitted changes as a patch", (
        ("paths", MANY, "only in these files or folders"),
        ("--stat", FLAG, "only count the lines"),
    )),
    "commit": (commit_command, "commit your own lines and nobody else's", (
        ("paths", MANY, "only in these files or folders, and there also changes that are no live session's"),
        ("-m --message", VALUES, "the message"),
        ("-F --file", VALUE, "a file that holds the message, or - for standard input"),
    )),
    "undo": (on_ledger(undo_command, works_read_only=True), "take back your own uncommitted lines alone", (
        ("paths", MANY, "files or folders"),
    )),
    "restore": (restore_command, "bring lost work back, or list what can be", (
        ("id", MAYBE, "as a note or the list gives it"),
        ("--to", VALUE, "write the saved version whole, at this path"),
        ("--diff", FLAG, "show what would change, and change nothing"),
        ("--force", FLAG, "put the saved version back whole, even over later changes"),
    )),
    "forget": (on_ledger(forget_command), "delete the stored copies of files", (
        ("paths", MANY, "files or folders"),
        ("--all", FLAG, "of all files"),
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
# Entries: the resident server and the command line
# ======================================================================================================================

# --- Forecast ---------------------------------------------------------------------------------------------------------
# The model waits for the hook at the end of a batch, while the server is idle as long as the host runs a call.

FORECAST_LASTS = 1  # second; after a longer wait, as for the person's approval, anything may have happened


class Forecast:
    """What the end of the batch will find, if all that is left to happen is at most one Edit or Write. Mostly that is
    nothing to tell. Then its hook need only see that the forecast came true, and can be answered before it is
    recorded."""

    def __init__(self, ctx: Context, call: Call, version: object) -> None:
        ledger, me = ctx.ledger, ctx.me.id
        self.circumstances, self.at = (call.session, call.agent, version), time.monotonic()
        self.calls = ledger.find(OpenCall, actor=me, background=0)
        ctx.finishing = self.calls[-1].number if self.calls else 0
        self.survey = Survey(ctx, {key_of(path): path for path in call.foretold}, (), {}, call.foretold)
        files = [look.file for look in self.survey.looks]
        self.is_calm = len(self.calls) == len(files) and not (
            any(look.harmed.keys() - {me} for look in self.survey.looks)
            or any(find_rivals(ctx, me, files))
            or ledger.one(Note, actor=me)
            or ledger.one(Warned, actor=me, waiting=1, key=[file.key for file in files])
        )

    def is_for(self, call: Call, version: object) -> bool:
        """Whether this is the event that it foresaw, and no other process has changed the ledger since."""
        is_fresh = time.monotonic() - self.at < FORECAST_LASTS
        return call.event == BATCH and is_fresh and self.circumstances == (call.session, call.agent, version)

    def look_again(self, ctx: Context) -> bool:
        """Takes the file's real stamp, and returns whether its content is as foretold."""
        for look in self.survey.looks:
            ctx.disk_time, look.status = touch(ctx.home + "/ran/forecast"), status_of(look.file.path)
        return all(content_of(look.file.path) == look.content for look in self.survey.looks)

    def record(self, ctx: Context) -> None:
        """With no further look at the file: what happens to it after the reply is not the call's doing."""
        try:
            if self.calls and record(ctx, self.survey):
                close_call(ctx, self.calls[0], ctx.ledger.find(Intent, call=self.calls[0].number), reported=False)
        except OSError as error:  # the call stays open, and is finished in the usual way
            log_fault(ctx.settings, error)


# --- Server -----------------------------------------------------------------------------------------------------------
# The resident door. Claude Code starts it once per session and sends it hook events as MCP tool calls.

SERVED = ("status", "claim", "release", "message")
LAUNCHERS = ("sh", "bash", "dash", "zsh", "cmd.exe", "py.exe", "python.exe", "python3.exe")
PROTOCOLS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")  # the newest first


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
        hints = {"readOnlyHint": name == "status", "openWorldHint": False}  # plan mode refuses a tool that may write
        tools.append(
            {"name": name, "description": f"Collision Guard: {summary}.", "inputSchema": schema, "annotations": hints}
        )
    return tools


def rpc_error(code: int, message: str) -> dict[str, Any]:
    return {"error": {"code": code, "message": message}}


def hook_result(text: str) -> dict[str, Any]:
    return {"result": {"content": [{"type": "text", "text": text}] if text else []}}


class Server(Door):
    def __init__(self) -> None:
        hosts = (process.pid for process in lineage(os.getppid()) if process.name not in LAUNCHERS)
        super().__init__("server", "claude", next(hosts, os.getppid()))
        self.marker = ""
        self.sees_batches = False
        self.forecast: Forecast | None = None
        self.unanswered: list[Any] = []  # the id of the present request, until it has had its reply

    def mark(self) -> None:
        """The marker tells the standby hook to stay out. Git Bash cannot probe a Windows pid; 0 is always up."""
        folder = os.environ.get("CLAUDE_PLUGIN_DATA")
        if folder and self.marker != f"{folder}/{self.pid}":
            remove_file(self.marker)
            self.marker = f"{folder}/{self.pid}"
            try:
                write_private(self.marker, b"%d\n" % (0 if WINDOWS else os.getpid()))
            except OSError:  # the standby hook then runs as well, which only costs time
                pass

    def serve(self, requests: BinaryIO) -> None:
        try:
            self.mark()
            while line := requests.readline(2 * MAX_PAYLOAD):
                if len(line) < 2 * MAX_PAYLOAD:
                    self.respond(line)
                else:
                    self.drain(line, requests)
                self.mark()
        finally:
            remove_file(self.marker)

    def reply(self, message: dict[str, Any]) -> None:
        """Only the first reply to a request is sent."""
        if self.unanswered:
            emit(json.dumps({"jsonrpc": "2.0", "id": self.unanswered.pop(), **message}))

    def handle(self, call: Call, ctx: Context) -> Verdict:
        """Replies as early as it can, and does the rest while the host goes on. Requests stay in order, so a note that
        is found after a reply goes out at the end of the batch."""
        forecast, self.forecast, version = self.forecast, None, ctx.ledger.version()
        self.sees_batches = self.sees_batches or call.event == BATCH
        if forecast and forecast.is_calm and forecast.is_for(call, version) and forecast.look_again(ctx):
            self.reply(hook_result(""))
            forecast.record(ctx)
            call.hears, call.was_foreseen = False, True
            return super().handle(call, ctx)
        if call.event == AFTER and self.sees_batches:
            self.reply(hook_result(""))
            call.hears = False
        verdict = super().handle(call, ctx)
        if call.foretold and not verdict.denial:
            self.reply(hook_result(reply_for(call.host, "PreToolUse", verdict)))
            ctx.being_written = set(map(key_of, call.foretold))
            routine(ctx, call)  # which a forecast takes the place of at the end of the batch
            self.forecast = Forecast(ctx, call, version)
        elif call.event == AFTER:
            self.forecast = Forecast(ctx, call, version)
        return verdict

    def turn_away(self, line: bytes, error: Exception) -> None:
        """A request that cannot be read must still be answered, or the host would wait. Its id is at one end."""
        log_fault(self.settings, error)
        pattern = rb'"id": ?(0|[1-9]\d{0,19}|"[\w-]*")'
        found = re.search(pattern + rb"\}\s*$", line[-100:]) or re.search(pattern, line[:100])
        self.unanswered = [json.loads(found[1]) if found else None]
        self.reply(hook_result("") if found else rpc_error(-32700, "Parse error"))

    def respond(self, line: bytes) -> None:
        try:
            message = parsed(line)
            if isinstance(message, dict) and ("id" not in message or "result" in message or "error" in message):
                return  # a notification, or an answer
            self.unanswered = [message["id"] if isinstance(message, dict) else None]
            method = text_in(message, "method")
            self.reply(
                self.result(method, message.get("params") or {}) if method else rpc_error(-32600, "Invalid Request")
            )
        except Exception as error:
            self.turn_away(line, error)

    def drain(self, line: bytes, requests: BinaryIO) -> None:
        start, end = line[:100], line[-100:]
        while not end.endswith(b"\n") and (more := requests.readline(MB)):
            end = (end + more)[-100:]
        self.turn_away(start + end, Unchecked("the payload is too large"))

    def result(self, method: str, params: Any) -> dict[str, Any]:
        if not isinstance(params, dict) or not isinstance(params.get("arguments", {}), dict):
            return rpc_error(-32602, "Invalid params")
        if method == "tools/call" and params.get("name") == "hook":
            return hook_result(self.answer(lambda: params.get("arguments", {})))
        if method == "tools/call":
            is_known = params.get("name") in SERVED
            return {"result": self.run_tool(params)} if is_known else rpc_error(-32602, "Unknown tool")
        if method == "initialize":
            about = {"name": "collision-guard", "version": __version__}
            version = params["protocolVersion"] if params.get("protocolVersion") in PROTOCOLS else PROTOCOLS[0]
            return {"result": {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": about}}
        if method in ("tools/list", "ping"):
            return {"result": {"tools": tool_list()} if method == "tools/list" else {}}
        return rpc_error(-32601, "Method not found")

    def run_tool(self, params: dict[str, Any]) -> dict[str, Any]:
        try:
            run, _, arguments = COMMANDS[params["name"]]
            given = {name.lstrip("-"): params.get("arguments", {}).get(name.lstrip("-")) for name, _, _ in arguments}
            request = Request(given, absolute(os.getcwd(), ""), self.settings)
            request.pid, request.call_key = self.pid, text_in(params.get("_meta"), "claudecode/toolUseId")
            return {"content": [{"type": "text", "text": run(request)}]}
        except Exception as error:
            if not isinstance(error, Refusal):
                log_fault(self.settings, error)
            text = str(error) if isinstance(error, Refusal) else "the guard failed; its log has the fault"
            return {"content": [{"type": "text", "text": text}], "isError": True}


# --- Command line -----------------------------------------------------------------------------------------------------


def parse_arguments(words: Sequence[str]) -> dict[str, Any]:
    """To set up every command, and to ask for the terminal's width, would each cost a command 7 ms."""
    import argparse

    layout = functools.partial(argparse.HelpFormatter, width=WIDTH)
    parser = argparse.ArgumentParser(
        prog="collision-guard",
        description="Stops coding-agent sessions on one machine from undoing each other's work.",
        epilog="With no command and a payload on standard input, it is the hook. Settings are environment variables: "
        "COLLISION_GUARD_HOME, COLLISION_GUARD_TTL_MINUTES, COLLISION_GUARD_MODE and COLLISION_GUARD_IGNORE.",
        formatter_class=layout,
    )
    parser.add_argument("--version", action="version", version=f"collision-guard {__version__}")
    commands = parser.add_subparsers(dest="run", metavar="COMMAND", required=True, prog=parser.prog)
    kinds: dict[str, dict[str, Any]] = {
        FLAG: {"action": "store_true"}, VALUE: {}, VALUES: {"action": "append"},
        ONE: {}, MAYBE: {"nargs": "?"}, MANY: {"nargs": "*"},
    }  # fmt: skip
    with_caller = [parser]
    for name in [name for name in words[:1] if name in COMMANDS] or COMMANDS:
        _, summary, arguments = COMMANDS[name]
        command = commands.add_parser(name, help=summary, description=summary, formatter_class=layout)
        with_caller += [command] if name in (*SERVED, "wait", "diff", "commit", "undo", "restore") else []
        for flag, kind, text in arguments:
            choices = {"choices": kind.split(), "default": kind.split()[0]}
            command.add_argument(*flag.split(), help=text, **kinds.get(kind, choices))
    for command in with_caller:
        command.add_argument("--session", default=argparse.SUPPRESS, help="act as this session")
        command.add_argument("--agent", default=argparse.SUPPRESS, help="act as this subagent of it")
    # argparse takes no operand that follows an option which follows an operand.
    given, rest = parser.parse_known_args(words or ["--help"])
    has_option = any(word.startswith("-") for word in itertools.takewhile("--".__ne__, rest))
    if rest and (has_option or not hasattr(given, "paths")):
        parser.error(f"unrecognized arguments: {escaped(' '.join(rest))}")
    if rest:
        given.paths += [word for word in rest if word != "--"]
    return vars(given)


def main() -> int:
    words = sys.argv[1:]
    if not words and not os.isatty(0):
        hook()
    if words[:1] == ["hook"] and words[1:2] and words[1] in HOSTS:  # HOOK_CODE has failed to load the bytecode
        folder, start = os.path.split(os.path.join(os.path.dirname(__file__), BYTECODE))
        for name in (name for name in names_in(folder) if name.startswith(start)):
            remove_file(f"{folder}/{name}")
        hook(words[1])
    if words == ["serve"]:
        Server().serve(sys.stdin.buffer)
        return 0
    given = parse_arguments(words)
    import signal

    for name in {"SIGTERM", "SIGHUP"} & set(dir(signal)):  # so that a command which is told to end cleans up first
        signal.signal(getattr(signal, name), signal.default_int_handler)
    try:
        request = Request(given, absolute(os.getcwd(), ""), Settings())
        request.call_key = checksum(json.dumps(words).encode())
        request.colour = os.isatty(1) and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        emit(COMMANDS[given["run"]][0](request))
    except BrokenPipeError:  # as under `| head`
        os._exit(0)
    except (Refusal, Unchecked, OSError) as error:
        emit(f"collision-guard: {escaped(str(error), 3000)}", 2)
        return 1
    except KeyboardInterrupt:
        emit("collision-guard: interrupted", 2)
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
