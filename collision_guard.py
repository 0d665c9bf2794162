#!/usr/bin/env python3
"""Collision Guard: stops coding-agent sessions on one machine from undoing each other's work.

    payload -> Call -> Plan of Effects -> one transaction around decide() -> Verdict -> reply

Each section has one job and uses only those above it.

Ground     Types, Keys, Files, Checkouts
Reading    Shell syntax, Arguments, Shell words, Shell flow, Inline code, File programs, List programs, Services,
           Program table, PowerShell, Git, Tool meaning
Deciding   Liveness, Records, Rules, Ledger, Log, Rescue, Wording
Acting     Actors, Settling, Watching, Checking, Upkeep, Events
Doors      Hosts, Wiring, Board, Self-test, Commands, Server, Entry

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
MAX_SCRIPT = MB // 4  # inline Python or JavaScript
MAX_NESTING = 40
MAX_STEPS = 2_000_000  # of reading one call: tokens, folder entries, text made by expansion
MAX_FILES = 5000  # that one call names
MAX_COPY = 10 * MB

UNKNOWN = "\0"  # stands for text that only running the command would tell; no real argument can hold it

# What a call does to a file, from the mildest to the most destructive, and to anything else.
FILE_HOWS = READ, EDIT, MOVE, REVERT, REPLACE, REMOVE = "read", "edit", "move", "revert", "replace", "remove"
START, STOP, RESTART, CHANGE, TOUCH = "start", "stop", "restart", "change", "touch"

# Why a call is denied. Those from DISCARD on are the rows of the git table in docs/rules.md.
HELD, STALE, STOPPED = "held", "stale", "stopped"
DISCARD, TAKE, HEAD, REWRITE, STASH, COMMIT, WORKTREE = (
    "discard", "take", "head", "rewrite", "stash", "commit", "worktree",
)  # fmt: skip

# Events, whatever a host calls them.
BEGIN, PROMPT, BEFORE, AFTER, BATCH, AGENT_END, END = "begin", "prompt", "before", "after", "batch", "agent-end", "end"


class Unchecked(Exception):
    """The call is past a limit or cannot be read. It passes, with a line in the log."""


class Refusal(Exception):
    """A command cannot do what was asked. The text names the cause."""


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
        self.home = os.path.expanduser(home) or default_home()
        self.ttl = MINUTE * float(self.read("TTL_MINUTES", "45", is_minutes, "a number above 0"))
        self.mode = self.read("MODE", "deny", lambda v: v.lower() in ("deny", "warn", "off"), "deny, warn or off").lower()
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
    cleared = False  # the session takes the place of its process's earlier ones
    hears = True  # context sent in reply to this event reaches the model
    blind = False  # this door sees no reads and no ends of calls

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
    swept = False  # the call did not name this file
    decides_exit = True  # if the call fails, this did not happen
    others: Sequence[str] = ()  # for a stash entry: the whole stash list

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
        self.asks = ""  # it runs one of the guard's own commands: a checksum of the arguments


class Verdict:
    def __init__(self, denial: str = "", notes: Iterable[str] = ()) -> None:
        self.denial, self.notes = denial, list(notes)


def checksum(data: bytes) -> str:
    """Tells versions of one file apart. It is never a name or a proof, so it need not pay for importing hashlib."""
    return f"{len(data):x}-{zlib.crc32(data):08x}{zlib.adler32(data):08x}"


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
# Keys: one name for each resource. Paths are absolute and use forward slashes on every system.
# ======================================================================================================================


def absolute(path: str, cwd: str) -> str:
    """`path` as seen from `cwd`, or "" if that cannot be known. `..` stays, since a symlink may come before it."""
    if WINDOWS:
        import ntpath

        path = re.sub(r"^(?:/cygdrive)?/([a-zA-Z])(?:/|$)", r"\1:/", path.replace("\\", "/").removeprefix("//?/"))
        path = path and ntpath.join(cwd, path).replace("\\", "/")
    elif path and not path.startswith("/"):
        path = f"{cwd.rstrip('/')}/{path}" if cwd else ""
    return path if is_file_key(path) and UNKNOWN not in path and len(path) <= 4096 else ""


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

    return len(pattern) < 1000 and fnmatch.fnmatchcase(name, pattern.replace("[^", "[!"))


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
    return not is_beneath(real, real_path(settings.home)) and not matches_any(real, settings.ignore)


def add_effect(plan: Plan, effect: Effect) -> None:
    """Of two effects on one file the more destructive stands, and of two on one service the later."""
    earlier = plan.effects.get((effect.key, effect.row))
    if earlier and earlier.how in FILE_HOWS and effect.how in FILE_HOWS:
        effect.how = max(earlier.how, effect.how, key=FILE_HOWS.index)
        effect.claims = effect.claims or earlier.claims
    elif earlier and earlier.how == STOP and effect.how == START:
        effect.how = RESTART
    plan.effects[effect.key, effect.row] = effect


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


def write_private(path: str, data: bytes, durable: bool = False) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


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


def first(items: Iterable[T], count: int) -> list[T]:
    return [item for _, item in zip(range(count), items)]


# ======================================================================================================================
# Checkouts: what can be read from a git folder without starting git
# ======================================================================================================================


class Checkout:
    def __init__(self, root: str, git_dir: str) -> None:
        self.root, self.git_dir = root, git_dir
        shared = read_text(git_dir + "/commondir").strip()
        self.common = real_path(absolute(shared, git_dir)) if shared else git_dir
        self.objects: dict[str, bytes] = {}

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
            tree, label = self.loose(name), b" " + part + b"\0"
            if not tree:
                return ""
            at = tree.find(label)
            if at < 0:
                return ABSENT
            name = tree[at + len(label) :][: len(commit) // 2].hex()
        return name

    def has_committed(self, path: str, written: int, removed: bool) -> bool:
        """Whether a commit made here took in the path as it was at or after the disk time `written`."""
        log = status_of(self.git_dir + "/logs/HEAD")
        if not log or log.st_mtime_ns < written:
            return False
        for line in reversed(read_text(self.git_dir + "/logs/HEAD", MAX_COPY).rsplit("\n", 500)[-500:]):
            fields, _, action = line.partition("\t")
            if not action.startswith("commit"):
                continue
            commit, moment = fields.split()[1], int(fields.split()[-2])
            if not self.loose(commit):  # packed since, so the time is all there is to go by
                return moment > written // 10**9
            if not self.stored_since(commit, written):
                return False
            blob = self.blob_in(commit, path)
            if blob == ABSENT if removed else self.stored_since(blob, written) and len(blob) == len(commit):
                return True
        return False

    def had_before(self, data: bytes, written: int) -> bool:
        """Whether this content is in the index from before the disk time `written`, as after `git restore`."""
        import hashlib

        name = hashlib.sha1(b"blob %d\0" % len(data) + data, usedforsecurity=False)
        index = read_bytes(self.git_dir + "/index", 64 * MB) or b""
        return name.digest() in index and not self.stored_since(name.hexdigest(), written)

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
            lines = []
            while self.at < len(self.text):
                end = self.text.find("\n", self.at) % (len(self.text) + 1)
                line = self.text[self.at : end].lstrip("\t" if strips else "")
                self.at = min(end + 1, len(self.text))
                if line == delimiter:
                    break
                lines.append(line + "\n")
            text = "".join(lines)
            body += Parser(text, self.budget, self.depth + 1).in_quotes("") if expands else [(TEXT, text, True)]

    def nested(self, read: Callable[[], T]) -> T:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise Unchecked(f"nested deeper than {MAX_NESTING}")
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
        words: list[Word] = [[(TEXT, "test", False)]]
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
        return bool(self.values(names))

    def value(self, names: str, default: str = "") -> str:
        return (self.values(names) or [default])[-1]

    def operand(self, number: int, default: str = "") -> str:
        return self.operands[number] if number < len(self.operands) else default


# ======================================================================================================================
# Shell words: the state of a shell, and what a word becomes in it
# ======================================================================================================================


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
        self.variables = {name: [os.environ[name]] for name in ("HOME", "TMPDIR", "TEMP") if os.environ.get(name)}
        self.variables["@"] = [UNKNOWN]
        self.functions: dict[str, Node] = {}
        self.written: dict[str, Output] = {}  # files that this command makes, by path
        self.made: set[str] = set()  # folders that it makes
        self.inputs: set[str] = set()  # what the words of the present command were made from
        self.pushed: list[str] = []
        self.stopped = ""  # exit, return, break or continue
        self.depth = 0

    def fork(self) -> Shell:
        if self.depth >= MAX_NESTING:
            raise Unchecked(f"nested deeper than {MAX_NESTING}")
        self.budget.spend(len(self.variables) // 8 + 1)
        child = object.__new__(Shell)
        vars(child).update(vars(self), variables=dict(self.variables), depth=self.depth + 1)
        return child

    def path(self, name: str) -> str:
        return absolute(name, self.cwd).replace("/./", "/")

    def exists(self, name: str) -> bool:
        return self.path(name) in self.written or os.path.lexists(self.path(name))

    def is_folder(self, name: str) -> bool:
        return self.path(name).rstrip("/") in self.made or os.path.isdir(self.path(name))

    def does(self, how: str, name: str, follow: bool = True, covers: Callable[[str], bool] | None = None) -> None:
        add_file(self.plan, how, self.path(name), follow, covers)

    def changes(self, how: str, name: str, follow: bool = True, covers: Callable[[str], bool] | None = None) -> None:
        """For a program that does nothing to a file that is not there."""
        if self.exists(name):
            self.does(how, name, follow, covers)

    def saves(self, name: str, output: Output, append: bool = False, follow: bool = True) -> None:
        """A file that is rebuilt from its own content is edited, not replaced: no stale copy is involved."""
        path = self.path(name)
        self.does(EDIT if append or path in output.inputs else REPLACE, name, follow)
        if path:
            self.written[path] = Output() if append else output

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
                results += glob_paths(sh, pattern) or [text]
            else:
                results.append(text)
    return results


def expand_text(sh: Shell, word: Word) -> str:
    """A word that stays one piece, as in an assignment or a heredoc."""
    return "".join(" ".join(part_values(sh, part)) for part in with_home(sh, word))


def with_home(sh: Shell, word: Word) -> Word:
    if not word or word[0][0] != TEXT or word[0][2] or not word[0][1].startswith("~"):
        return word
    user, slash, rest = word[0][1][1:].partition("/")
    home = UNKNOWN if user else (sh.lookup("HOME") or [os.path.expanduser("~")])[0]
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
        choices = found[1].split(",") if found[1] else [f"{n:0{width}}" for n in range(int(found[2]), int(found[3]) + 1)]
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


# ======================================================================================================================
# Shell flow: walks the tree as a shell would, running nothing. A branch that may be taken counts as taken.
# ======================================================================================================================

# Programs that write no file unless their output is redirected. Any other without a row makes the call opaque.
HARMLESS = frozenset(
    "ls wc diff cmp stat file du df ps which type whoami id date sleep uname hostname tree jq cut tr column comm paste "
    "od xxd hexdump md5sum sha1sum sha256sum shasum seq printenv chmod chown rmdir kill pkill pgrep wait set shopt "
    "trap umask lsof ss tac rev fold expr nproc free uptime strings".split()
)


class Run:
    """One program with its arguments."""

    def __init__(self, words: Sequence[str], stdin: Output) -> None:
        self.name = words[0].replace("\\", "/").rpartition("/")[2].removesuffix(".exe")
        self.words, self.stdin = list(words[1:]), stdin


def run_script(sh: Shell, text: str, stdin: Output) -> Output:
    if len(text) > MAX_COMMAND:
        raise Unchecked(f"a command longer than {MAX_COMMAND // MB} MB")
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
        names = expand(before, word)
        name = names[0] if len(names) == 1 else UNKNOWN
        if symbol == "<":
            stdin = sh.content(name) if operator in ("<", "0<") else stdin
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
    whole = Output(lambda: "".join(output.text() for output in outputs), outputs[-1].ok if outputs else None)
    whole.shows = list(dict.fromkeys(path for output in outputs for path in output.shows))
    whole.inputs = {path for output in outputs for path in output.inputs}
    return whole


def run_maybe(sh: Shell, nodes: Sequence[Node], stdin: Output) -> Output:
    """Branches of which any may run. What they leave different is unknown afterwards."""
    forks = [sh.fork() for _ in nodes]
    output = joined([Output(), *(run_node(fork, node, stdin) for fork, node in zip(forks, nodes)), Output()])
    for fork in (fork for fork in forks if not fork.stopped):
        sh.cwd = sh.cwd if fork.cwd == sh.cwd else ""
        sh.variables.update({name: [UNKNOWN] for name, v in fork.variables.items() if sh.variables.get(name) != v})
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
            outputs.append(run_node(sh.fork(), child, stdin))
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
    possible = []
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


def run_rounds(sh: Shell, body: Node, name: str, values: Sequence[str]) -> Output:
    outputs = []
    for value in values if len(values) <= MAX_FILES else [UNKNOWN]:
        sh.variables[name] = [value]
        outputs.append(run_node(sh, body, Output()))
        stopped, sh.stopped = sh.stopped, "" if sh.stopped in ("break", "continue") else sh.stopped
        if stopped not in ("", "continue"):
            break
    return joined(outputs)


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
    return run_maybe(sh, [body], Output())


def define_function(sh: Shell, node: Node, _stdin: Output) -> Output:
    sh.functions[expand_text(sh, node.words[0])] = node.children[0]
    return Output("")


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
        known = not arguments or program_for(sh, Run(arguments[:1], stdin)) or arguments[0] in sh.functions
        arguments += expand(sh, word, globs=bool(known))
    inputs = sh.inputs
    output = run_program(inner, arguments, stdin)
    output.inputs |= inputs
    if inner is not sh and arguments[:1] == ["read"]:
        run_program(sh, arguments, stdin)
    return output


def is_assignment(word: Word) -> bool:
    if not word or word[0][0] != TEXT or word[0][2] or "=" not in word[0][1]:
        return False
    return bool(word[0][1].partition("=")[0].rstrip("+").isidentifier())


def program_for(sh: Shell, run: Run) -> Program | None:
    return sh.programs.get(run.name) or sh.programs.get(run.name.partition("@")[0].rstrip("0123456789."))


def run_program(sh: Shell, words: Sequence[str], stdin: Output) -> Output:
    if not words:
        return Output("")
    sh.budget.spend(len(words))
    if words[0] in sh.functions:
        return call_function(sh, words, stdin)
    run = Run(words, stdin)
    program = program_for(sh, run)
    if program and run.words[-1:] in (["--help"], ["--version"]) and run.name not in ("echo", "printf"):
        return Output()
    output = program(sh, run) if program else None
    if not program and run.name not in HARMLESS:
        sh.plan.opaque = True
    if output is None:
        output = Output()
        output.inputs = stdin.inputs.union(*(sh.content(word).inputs for word in run.words[:20] if len(word) < 999))
    return output


def call_function(sh: Shell, words: Sequence[str], stdin: Output) -> Output:
    inner = sh.fork()
    inner.variables["@"] = list(words[1:])
    inner.functions = {name: body for name, body in sh.functions.items() if name != words[0]}  # no recursion
    sh.budget.spend(len(sh.functions))
    output = run_node(inner, sh.functions[words[0]], stdin)
    sh.cwd, sh.variables = inner.cwd, {**inner.variables, "@": sh.variables["@"]}
    return output


FLOW: dict[str, Callable[[Shell, Node, Output], Output]] = {
    "simple": run_simple, "list": run_list, "pipe": run_pipe, "not": run_not, "if": run_if, "case": run_case,
    "for": run_for, "while": run_while, "function": define_function,
    "words": lambda sh, node, stdin: Output(""),
    "group": lambda sh, node, stdin: run_node(sh, node.children[0], stdin),
    "subshell": lambda sh, node, stdin: run_node(sh.fork(), node.children[0], stdin),
}  # fmt: skip


def change_folder(sh: Shell, run: Run) -> Output:
    name = Args(run.words).operand(0, (sh.lookup("HOME") or [UNKNOWN])[0])
    if run.name == "popd":
        name, sh.pushed = (sh.pushed or [UNKNOWN])[-1], sh.pushed[:-1]
    elif name == "-":
        name = (sh.lookup("OLDPWD") or [UNKNOWN])[0]
    path = sh.path(name)
    if path and not sh.is_folder(name) and not (sh.plan.opaque or sh.plan.git or sh.plan.effects or sh.made):
        return Output("", False)  # nothing earlier in the command can have made it
    if run.name == "pushd":
        sh.pushed = [*sh.pushed[-MAX_NESTING:], sh.cwd or UNKNOWN]
    sh.variables["OLDPWD"] = [sh.cwd or UNKNOWN]
    sh.cwd = path and absolute(os.path.normpath(path), "")
    return Output("", True if os.path.isdir(path) else None)


def stop_flow(sh: Shell, run: Run) -> Output:
    sh.stopped = run.name
    return Output("")


def forget_variables(sh: Shell, run: Run) -> Output:
    """`read`, `unset`, `shift` and the like."""
    for name in ["@"] if run.name in ("shift", "set") else run.words:
        sh.variables[name] = ["" if run.name == "unset" else UNKNOWN]
    return Output("")


def evaluate_test(sh: Shell, run: Run) -> Output:
    """Only a plain test of a file or of two known strings has a known result."""
    words = run.words[:-1] if run.name == "[" else run.words
    negated = words[:1] == ["!"]
    words = words[negated:]
    if UNKNOWN in "".join(words):
        return Output("")
    if len(words) == 3 and words[1] in ("=", "==", "!=") and not re.search(r"[*?[]", words[2]):
        return Output("", ((words[0] == words[2]) != (words[1] == "!=")) != negated)
    check = {"-e": os.path.exists, "-f": os.path.isfile, "-d": os.path.isdir}.get(words[0]) if len(words) == 2 else None
    changed = sh.plan.opaque or sh.plan.git or sh.plan.sweeps or sh.made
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
        return forget_variables(sh, Run(["read", *values[:1]], run.stdin))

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


def temporary_name(sh: Shell, _run: Run) -> Output:
    """A name of its own under /dev, where nothing is guarded, so that what is written there can be followed."""
    return Output(f"/dev/mktemp/{sh.budget.steps}\n")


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
        args = Args(run.words, valued, in_order=True)
        options = args.options
        if verbs and args.operand(0) not in verbs.split():
            if args.operand(0) not in ("prettier", "eslint", "biome", "lint-staged"):  # yarn and pnpm need no verb
                sh.plan.opaque = True
                return None
        elif verbs:
            args = Args(args.operands[1:], valued, in_order=True)
            args.options += options
        if args.has(unless):
            return None
        inner, words = sh.fork(), args.operands[skip:]
        if args.has(folder):
            inner.cwd = sh.path(args.value(folder))
        while words and run.name in ("env", "sudo") and "=" in words[0]:
            assign(inner, [(TEXT, words.pop(0), False)])
        return run_program(inner, words, run.stdin)

    return unwrap


