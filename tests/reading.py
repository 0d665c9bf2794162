"""A small project on disk, and what the guard takes a call to do to it, asked in process."""

import io
import os
import shlex
import tarfile
import zipfile
from pathlib import Path

import collision_guard as guard

FIX = "--- a/src/app.py\n+++ b/src/app.py\n@@ -1,2 +1,2 @@\n-old = 1\n+new = 1\n # TODO\n"
TREE = {
    "src/app.py": "old = 1\n# TODO\n",
    "src/db.py": "old = 2\n",
    "src/gen/api.py": "old = 3\n",
    "src/data.json": '{"old": 1}\n',
    "web/ui.js": "old\n",
    "web/ui.ts": "old\n",
    "web/ui.css": "old\n",
    "svc/main.go": "old\n",
    "svc/pkg/x.go": "old\n",
    "crate/Cargo.toml": "old\n",
    "crate/src/lib.rs": "old\n",
    "docs/a b.md": "old\n",
    "docs/guide.md": "old\n",
    "logs/1.log": "old\n",
    "logs/2.log": "old\n",
    "logs/.keep": "old\n",
    "new/app.py": "fresh\n",
    "a.txt": "old b\nold a\n",
    "b.txt": "old c\n",
    ".env": "old\n",
    "list": "src/app.py\nsrc/db.py\n",
    "fix.diff": FIX,
    "../home/.rc": "old\n",
}
MANIFESTS = (
    "package.json package-lock.json site/package.json site/pnpm-lock.yaml site/part/package.json admin/package.json "
    "admin/yarn.lock edge/package.json edge/bun.lock pyproject.toml uv.lock jobs/pyproject.toml jobs/poetry.lock "
    "crate/Cargo.lock svc/go.mod svc/go.sum Gemfile Gemfile.lock"
)
TREE.update(dict.fromkeys(MANIFESTS.split(), "{}\n"))
PACKED = {"src/app.py": b"packed\n", "src/db.py": b"packed\n"}


class Project:
    """The files of TREE in `root`, with a HOME beside it."""

    def __init__(self, folder):
        self.folder = Path(os.path.realpath(folder))
        self.root, self.home = self.folder / "shop", self.folder / "home"
        for name, text in TREE.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_bytes(text.encode())
        with (
            tarfile.open(self.root / "pack.tgz", "w:gz") as tar,
            zipfile.ZipFile(self.root / "pack.zip", "w") as zipped,
        ):
            for name, data in PACKED.items():
                member = tarfile.TarInfo(name)
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
                zipped.writestr(name, data)

    def enter(self, monkeypatch):
        for name in list(os.environ):
            if name.startswith("COLLISION_GUARD_") or name in ("SHELL", "CLAUDE_CODE_SHELL"):
                monkeypatch.delenv(name)
        for name in ("HOME", "USERPROFILE", "LOCALAPPDATA", "XDG_STATE_HOME"):
            monkeypatch.setenv(name, str(self.home))
        return self

    def name(self, path):
        return os.path.relpath(path, self.root).replace(os.sep, "/") if guard.is_file_key(path) else path

    def plan(self, tool, given, budget=None):
        call = guard.Call("claude", guard.BEFORE, "session", self.root.as_posix())
        call.tool, call.input = tool, given
        return guard.plan_of(call, guard.Settings(), budget or guard.Budget(3600))

    def writes(self, plan):
        """Each resource with what is done to it. A sweep stands for the files that it reaches."""
        found = {}
        for sweep in plan.sweeps:
            for name in guard.files_beneath(sweep.path, plan.budget):
                if sweep.covers(name):
                    found[self.name(f"{sweep.path}/{name}")] = sweep.how
        found.update({self.name(e.path): e.how for e in plan.effects.values() if e.rule == guard.HELD})
        return found

    def reads(self, plan):
        return {self.name(path) for path in plan.reads.values()}

    def files(self):
        paths = [Path(folder, name) for folder, _, names in os.walk(self.folder) for name in names]
        return {self.name(path.as_posix()): path for path in paths}

    def changed_by(self, work):
        """The files that were there and that `work` wrote or removed, and those that it made."""

        def stamps():
            found = self.files().items()
            return {name: (path.lstat().st_mtime_ns, path.lstat().st_ino, path.read_bytes()) for name, path in found}

        for path in self.files().values():
            os.utime(path, (10**9, 10**9))
        before = stamps()
        work()
        after = stamps()
        return {name for name in before if before[name] != after.get(name)}, set(after) - set(before)


def expected(text):
    """`edit a b; remove 'c d'` as a dictionary like that of `Project.writes`."""
    clauses = [shlex.split(clause) for clause in text.split(";") if clause]
    return {name: how for how, *names in clauses for name in names}


def is_observed(plan):
    """Whether the guard will look at the files afterwards, for writes that the text did not tell."""
    return plan.script_folder is not None or bool(plan.git)


def label(value):
    """A short test id. pytest puts the id in an environment variable, which has a limit on Windows."""
    return ascii(value)[1:-1][:70] if isinstance(value, str) else None
