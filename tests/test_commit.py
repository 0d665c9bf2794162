"""`commit` is an ordinary git commit that holds the caller's lines and nobody else's. Real git is the judge."""

import itertools
import json
import os
import random
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
from run import husky_program, lint_staged_program, needed, pre_commit_program
from world import CART, GUARD, LINES, PAY, TAX

posix = pytest.mark.skipif(os.name == "nt", reason="needs shell scripts as programs, modes or signals")
MINE, THEIRS = LINES.replace("line 05", "mine"), LINES.replace("line 30", "theirs")
BOTH = MINE.replace("line 30", "theirs")

# Each prelude runs in the guard's process, before the guard.
DIE_AT_A_STEP = """
import os, sys
left = int(os.environ.get("DIE_AT", 0))
def count(event, arguments):
    global left
    if event in os.environ["DIE_ON"].split():
        left -= 1
        if not left:
            os.kill(os.getpid(), 9)
if left:
    sys.addaudithook(count)
"""
LIMITED_DISK = """
import os, resource
if "ROOM" in os.environ:
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(os.environ["ROOM"]),) * 2)
"""
# Without its capabilities, root is bound by file modes like any owner.
BOUND_BY_MODES = """
import ctypes, os
if os.getuid() == 0:
    assert ctypes.CDLL(None).capset((ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()) == 0
"""


@pytest.fixture(autouse=True)
def own_temp_folder(rough):
    (rough.folder / "temp").mkdir()
    rough.env.update(dict.fromkeys(("TMPDIR", "TEMP"), str(rough.folder / "temp")))


def start_with(w, prelude):
    plain = w.command
    w.command = lambda *words: [prelude + word if word == GUARD else word for word in plain(*words)]


def git(w, *words, cwd=None):
    """Git's output, with its line ends as they are."""
    done = subprocess.run(["git", *words], cwd=cwd or w.root, env=w.env, capture_output=True, check=True)
    return done.stdout.decode(errors="surrogateescape")


def head(w, name=PAY, cwd=None):
    return git(w, "cat-file", "blob", f"HEAD:{name}", cwd=cwd)


def in_last_commit(w):
    return set(git(w, "show", "-z", "--no-renames", "--name-only", "--format=").split("\0")) - {""}


def status(w):
    return git(w, "status", "--porcelain", "--no-renames", "-uall")


def disk(root):
    """With times and inodes, so that a file which was taken away and put back counts as touched."""
    paths = (path for path in root.rglob("*") if ".git" not in path.relative_to(root).parts and not path.is_dir())
    return {path: (path.lstat().st_ino, path.lstat().st_mtime_ns, path.lstat().st_mode) for path in paths}


def everything(w):
    return git(w, "for-each-ref"), git(w, "ls-files", "-s"), disk(w.root)


def litter(w):
    inside = [path for path in (w.root / ".git").rglob("*") if path.suffix == ".lock" or "collision" in path.name]
    return inside + list(w.root.rglob(".collision*")) + list((w.folder / "temp").glob("collision*"))


def commit(agent, *words):
    """Commits, and checks that no file in the shared folder was touched."""
    before = disk(agent.world.root)
    done = agent.guard("commit", *(words if "-F" in words else ("-m", "work", *words)))
    assert done.returncode == 0, done.stdout + done.stderr
    assert disk(agent.world.root) == before and not litter(agent.world)
    return done.stdout


def refused(agent, *words):
    before = everything(agent.world)
    done = agent.guard("commit", *words)
    assert done.returncode in (1, 2) and "Traceback" not in done.stderr, done.stdout + done.stderr
    assert everything(agent.world) == before and not litter(agent.world)
    return done.stderr


def sharing(w, name=PAY, cwd=None):
    a, b = w.session(cwd), w.session(cwd)
    a.swap(name, "line 05", "mine")
    b.swap(name, "line 30", "theirs")
    return a, b


def hook(w, name, body):
    path = w.root / ".git/hooks" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def start(agent, *words, env=None):
    w, pipe = agent.world, subprocess.PIPE
    env = {**w.env, "CLAUDE_PID": str(agent.host.pid), "CLAUDE_CODE_SESSION_ID": agent.id, **(env or {})}
    return subprocess.Popen(
        w.command(*words), cwd=agent.cwd, env=env, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    )


def finish(process):
    with process:
        error = process.communicate(timeout=120)[1]
    assert "Traceback" not in error
    return process.returncode, error


# An ordinary commit


def test_two_sessions_in_one_file_make_two_clean_commits(each_door):
    w = each_door
    a, b = sharing(w)
    assert PAY in commit(a)
    assert (head(w), status(w)) == (MINE, f" M {PAY}\n")
    commit(b)
    assert (head(w), status(w)) == (BOTH, "")
    assert git(w, "log", "--format=%s") == "work\nwork\nstart\n"


def test_the_users_identity_applies(w):
    a, b = sharing(w)
    commit(a)
    assert git(w, "log", "-1", "--format=%an %ae %cn") == "Dev dev@example.invalid Dev\n"
    w.env.update(GIT_AUTHOR_NAME="Ada", GIT_AUTHOR_DATE="@1000000000 +0000")
    commit(b)
    assert git(w, "log", "-1", "--format=%an %at %cn") == "Ada 1000000000 Dev\n"


@posix
@pytest.mark.parametrize("hooked", [False, True])
def test_an_identity_that_depends_on_the_folder_applies(w, hooked):
    (w.home / "work").write_text("[user]\nname = At Work\n")
    (w.home / ".gitconfig").write_text(f'[includeIf "gitdir:{w.root}/"]\npath = work\n')
    w.sh("git config --unset user.name")
    if hooked:
        hook(w, "pre-commit", "exit 0")
    commit(sharing(w)[0])
    assert git(w, "log", "-1", "--format=%an") == "At Work\n"


@posix
def test_it_is_signed_with_ssh(w):
    needed(shutil.which("ssh-keygen", path=w.env["PATH"]), "needs ssh-keygen")
    w.sh("""set -e
        ssh-keygen -q -t ed25519 -N '' -f ~/key; echo "dev@example.invalid $(cat ~/key.pub)" > ~/signers
        git config gpg.format ssh; git config user.signingKey ~/key; git config commit.gpgSign true
        git config gpg.ssh.allowedSignersFile ~/signers
    """)
    commit(sharing(w)[0])
    assert git(w, "log", "-1", "--format=%G?") == "G\n"


@posix
def test_a_signature_that_fails_commits_nothing(w):
    w.script("signer", "cat > /dev/null; exit 1")
    w.sh("git config gpg.program signer; git config commit.gpgSign true")
    assert "sign" in refused(sharing(w)[0], "-m", "work")


def test_the_message_comes_from_a_file_standard_input_or_several_options(w):
    a, text = w.session(w.root / "src"), "Café: “it's $5”\n\n#12 stays\n"
    (w.folder / "the message").write_bytes(text.encode())
    for words in (["-F", "../../the message"], ["-F", "-"], ["-m", text.split("\n")[0], "-m", "#12 stays"]):
        a.edit("pay.py")
        assert w.guard("commit", "--session", a.id, *words, stdin=text, cwd=a.cwd).returncode == 0
        assert git(w, "log", "-1", "--format=%B") == text + "\n"


@pytest.mark.parametrize(
    "setting",
    [
        "git config core.autocrlf true",
        "echo '*.py text eol=crlf' > .gitattributes",
        "echo '*.py text eol=crlf' > src/.gitattributes",
        "echo '* text=auto' > .gitattributes; git config core.eol crlf",
    ],
)
def test_line_ends_are_converted_as_git_would(w, setting):
    w.sh(f"{setting}; git add .; git commit -qm setting; rm {PAY}; git checkout -q .")
    assert b"\r\n" in (w.root / PAY).read_bytes()
    a, b = sharing(w)
    a.write("src/new.py", "new\r\n")
    commit(a)
    assert (head(w), head(w, "src/new.py")) == (MINE, "new\n")
    commit(b)
    assert (head(w), status(w)) == (BOTH, "")


@pytest.mark.parametrize("text", [LINES.replace("\n", "\r\n"), LINES.rstrip(), "\ufeff" + LINES], ids=range(3))
def test_bytes_that_git_does_not_convert_are_kept(w, text):
    (w.root / PAY).write_bytes(text.encode())
    w.sh("git commit -qam odd")
    commit(sharing(w)[0])
    assert head(w) == text.replace("line 05", "mine")


@pytest.fixture
def pointers(w):
    """Like Git LFS: the repository holds a pointer, and the content is kept elsewhere."""
    store = shlex.quote(str(w.home))
    w.script("to-pointer", f'cat > {store}/$$; id=$(cksum < {store}/$$); mv {store}/$$ {store}/"$id"; echo "$id"')
    w.script("from-pointer", f'read -r id; cat {store}/"$id"')
    w.sh(f"""set -e
        git config filter.big.clean to-pointer; git config filter.big.smudge from-pointer
        git config filter.big.required true; echo '*.big filter=big -text' > .gitattributes
        cp {PAY} table.big; git add .; git commit -qm big
    """)
    return w


@posix
@pytest.mark.parametrize("hooked", [False, True])
def test_a_clean_filter_applies(pointers, hooked):
    w = pointers
    if hooked:
        hook(w, "pre-commit", "exit 0")
    a, _ = sharing(w)
    a.swap("table.big", "line 05", "mine")
    a.write("new.big", b"\0\1\2")
    commit(a)
    assert (w.home / head(w, "table.big").strip()).read_text() == MINE
    assert (w.home / head(w, "new.big").strip()).read_bytes() == b"\0\1\2"
    assert status(w) == f" M {PAY}\n"


@posix
def test_a_filtered_file_is_shared_by_line(pointers):
    a, b = sharing(pointers, "table.big")
    commit(a)
    assert git(pointers, "cat-file", "--filters", "HEAD:table.big") == MINE
    commit(b)
    assert (git(pointers, "cat-file", "--filters", "HEAD:table.big"), status(pointers)) == (BOTH, "")


@posix
def test_modes_are_kept_and_a_change_of_mode_is_committed(w):
    w.sh(f"chmod +x {PAY}; git commit -qam executable")
    a, _ = sharing(w)
    a.write("run.sh", "#!/bin/sh\n")
    a.edit(CART)
    a.bash(f"chmod +x run.sh {CART}")
    commit(a)
    assert [line[:6] for line in git(w, "ls-tree", "HEAD", PAY, CART, "run.sh").splitlines()] == ["100755"] * 3
    assert status(w) == f" M {PAY}\n"


def test_a_mode_is_kept_where_git_does_not_trust_the_disk(w):
    w.sh(f"git config core.fileMode false; git update-index --chmod=+x {PAY}; git commit -qm executable")
    commit(sharing(w)[0])
    assert git(w, "ls-tree", "HEAD", PAY).startswith("100755") and head(w) == MINE


@posix
def test_a_symlink_is_committed_as_one_and_an_edit_through_one_as_its_target(w):
    w.sh(f"ln -s {CART} cart; ln -s {TAX} old; git add .; git commit -qm links")
    a, _ = sharing(w)
    a.bash(f"ln -s {PAY} pay; ln -s nowhere dangling; rm old")
    a.edit("cart")
    commit(a)
    assert in_last_commit(w) == {PAY, CART, "pay", "dangling", "old"}
    assert git(w, "ls-tree", "HEAD", "pay").startswith("120000") and head(w, "pay") == PAY
    assert status(w) == f" M {PAY}\n"


def test_binary_empty_and_large_files(w):
    a, b = sharing(w)
    files = {"logo.png": bytes(range(256)), "empty": b"", "latin.txt": b"caf\xe9\n", "large.txt": b"row\n" * 3_000_000}
    for name, content in files.items():
        a.call("Bash", {"command": f"make-it > {name}"}, lambda n=name, c=content: (w.root / n).write_bytes(c))
    b.write("other.png", b"\0")
    commit(a)
    assert in_last_commit(w) == {PAY, *files}
    assert status(w) == f" M {PAY}\n?? other.png\n"


@posix
@pytest.mark.parametrize("named", [False, True])
def test_odd_names(w, named):
    names = [
        "it's $new",
        'a "b"',
        "-dash",
        "src/[p]ay.py",
        "*",
        ":(top)x",
        "tab\there",
        "line\nbreak",
        "日本語",
        "a\\b",
    ]
    a, b = w.sessions(2)
    b.edit(PAY)
    for name in names:
        a.write(name)
    commit(a, *["--", *names] * named)
    assert (in_last_commit(w), status(w)) == (set(names), f" M {PAY}\n")


def test_from_a_subfolder_it_takes_all_of_the_checkout_or_what_is_named(w):
    a, _ = sharing(w)
    for name in (CART, "README.md", "docs/café.md"):
        a.edit(name)
    a.cwd = w.root / "docs"
    commit(a, ".")
    assert in_last_commit(w) == {"docs/café.md"}
    commit(a, "../src/pay.py")
    assert (in_last_commit(w), head(w)) == ({PAY}, MINE)
    commit(a)
    assert in_last_commit(w) == {CART, "README.md"}


@posix
@pytest.mark.parametrize("hooked", [False, True])
def test_in_a_worktree_it_commits_to_that_branch_alone(w, hooked):
    side = w.worktree("side")
    if hooked:
        hook(w, "commit-msg", 'git branch --show-current > "$1"')
    a, _ = sharing(w, cwd=side)
    a.edit(w.root / CART)
    commit(a)
    assert (head(w, cwd=side), head(w), status(w)) == (MINE, LINES, f" M {CART}\n")
    assert git(w, "log", "-1", "--format=%s", "side") == ("side\n" if hooked else "work\n")


def test_on_a_detached_head(w):
    w.sh("git switch -q --detach")
    commit(sharing(w)[0])
    assert (head(w), git(w, "show", f"main:{PAY}")) == (MINE, LINES)


@posix
@pytest.mark.parametrize("hooked", [False, True])
def test_the_first_commit_of_a_repository(w, hooked):
    w.sh("git switch -q --orphan empty")
    if hooked:
        hook(w, "pre-commit", "exit 0")
    a, b = w.sessions(2)
    a.write("a.txt")
    b.write("b.txt")
    b.bash("git add b.txt")
    commit(a)
    assert (git(w, "ls-tree", "--name-only", "HEAD"), status(w)) == ("a.txt\n", "A  b.txt\n")


def test_new_and_removed_files_are_in_and_ignored_ones_never(w):
    w.sh("echo '*.log' > .gitignore; git add .; git commit -qm ignore")
    a, b = w.sessions(2)
    a.write("deep/er/new.py")
    a.write("debug.log")
    a.bash(f"rm {CART}")
    b.bash(f"rm {TAX}")
    commit(a, ".", "debug.log")
    assert (in_last_commit(w), status(w)) == ({"deep/er/new.py", CART}, f" D {TAX}\n")


def test_a_folder_may_replace_a_file_and_a_file_a_folder(w):
    a, _ = sharing(w)
    a.bash("rm -r README.md docs")
    a.write("README.md/index.md")
    a.write("docs")
    commit(a)
    assert (head(w, "docs"), head(w, "README.md/index.md"), status(w)) == ("mine\n", "mine\n", f" M {PAY}\n")


@pytest.mark.parametrize("move", ["mv", "git mv"])
def test_a_rename_is_committed_without_the_peers_lines_that_moved_with_it(w, move):
    a, b = sharing(w)
    a.insist(a.bash(f"{move} {PAY} src/paid.py"))
    commit(a)
    assert (in_last_commit(w), head(w, "src/paid.py")) == ({PAY, "src/paid.py"}, MINE)
    commit(b)
    assert (head(w, "src/paid.py"), status(w)) == (BOTH, "")


def test_what_a_peer_staged_stays_staged(w):
    a, b = w.sessions(2)
    b.swap(PAY, "line 30", "theirs")
    b.edit(CART)
    b.write("new.py")
    b.bash(f"git add . && git rm -q {TAX}")
    b.swap(PAY, "line 35", "unstaged")
    a.swap(PAY, "line 05", "mine")
    commit(a)
    assert (in_last_commit(w), head(w), git(w, "show", f":{PAY}")) == ({PAY}, MINE, BOTH)
    assert status(w) == f"A  new.py\nM  {CART}\nMM {PAY}\nD  {TAX}\n"


def test_a_peers_staged_lines_stay_staged_where_line_ends_are_converted(w):
    w.sh(f"git config core.autocrlf true; rm {PAY}; git checkout -q .")
    a, b = w.sessions(2)
    b.swap(PAY, "line 30", "theirs")
    b.bash(f"git add {PAY}")
    a.swap(PAY, "line 05", "mine")
    commit(a)
    assert (head(w), git(w, "show", f":{PAY}"), status(w)) == (MINE, BOTH, f"M  {PAY}\n")


def test_what_the_caller_staged_earlier_gives_way_to_its_present_lines(w):
    a = w.session()
    a.swap(PAY, "line 05", "draft")
    a.bash(f"git add {PAY}")
    a.swap(PAY, "draft", "mine")
    w.session().swap(PAY, "line 30", "theirs")
    commit(a)
    assert (head(w), status(w)) == (MINE, f" M {PAY}\n")


def test_changes_that_are_no_live_peers_are_taken_only_from_a_named_path(w):
    (w.root / PAY).write_bytes(LINES.replace("line 15", "person").encode())
    gone = w.session()
    gone.swap(PAY, "line 20", "left")
    gone.end()
    a, _ = sharing(w)
    assert PAY in commit(a)
    assert head(w) == MINE
    commit(a, PAY)
    assert head(w) == MINE.replace("line 15", "person").replace("line 20", "left")


def test_a_file_in_which_the_caller_built_on_the_persons_lines_is_left_out_unless_named(w):
    (w.root / PAY).write_bytes(LINES.replace("line 05", "person").encode())
    a = w.session()
    a.swap(PAY, "person", "mine")
    a.edit(CART)
    assert PAY in commit(a) and in_last_commit(w) == {CART}
    commit(a, PAY)
    assert head(w) == MINE


@posix
def test_what_a_script_probably_wrote_is_listed_and_committed_only_when_named(w):
    w.script("generate", f"echo generated >> {PAY}; echo generated >> {TAX}")
    a = w.session()
    a.edit(PAY)
    a.bash("generate")
    said = commit(a)
    assert (in_last_commit(w), head(w)) == ({PAY}, LINES + "edited\ngenerated\n")
    assert f'"{TAX}"' in said and f'"{PAY}"' in said
    commit(a, TAX)
    assert status(w) == ""


def test_lines_that_the_caller_built_on_come_first(w):
    a, b = w.sessions(2)
    a.swap(PAY, "line 05", "mine")
    b.swap(PAY, "mine", "mine, improved")
    b.edit(CART)
    said = refused(b, "-m", "work")
    assert a.id in said and PAY in said and " wait " in said
    commit(a)
    assert head(w) == MINE
    commit(b)
    assert (head(w), status(w)) == (MINE.replace("mine", "mine, improved"), "")


@pytest.mark.parametrize("seed", range(6))
def test_each_commit_holds_exactly_its_actors_changes_in_any_order(w, seed):
    """The model is a list of rows for each file: the text, who added it and who removed it."""
    rng, actors = random.Random(seed), w.sessions(3)
    files = {name: [[line, None, None] for line in LINES.splitlines(True)[:8]] for name in (PAY, CART)}
    for name in files:
        (w.root / name).write_bytes(LINES[:64].encode())
    w.sh("git commit -qam short")

    def text(name, authors):
        return "".join(line for line, by, gone in files[name] if by in (None, *authors) and gone not in authors)

    def change(actor, number):
        name, kind = rng.choice(list(files)), rng.choice(["add", "add", "remove", "replace"])
        rows, before = files[name], text(name, actors)
        row = rng.choice([row for row in rows if row[1] in (None, actor) and not row[2]])
        new = [f"{rng.getrandbits(64):x} {number}\n" for _ in range(rng.randint(1, 2) * (kind != "remove"))]
        rows[rows.index(row) + 1 : rows.index(row) + 1] = [[line, actor, None] for line in new]
        row[2] = None if kind == "add" else actor
        if rng.random() < 0.7:
            actor.swap(name, row[0], row[0] * (kind == "add") + "".join(new))
        else:
            actor.read(name)
            actor.insist(actor.write(name, text(name, actors)))
        assert before != w.text(name) == text(name, actors)

    for turn in range(2):
        for number in range(9):
            change(actors[number % 3], f"{turn}.{number}")
        for actor in rng.sample(actors, 3):
            if all(text(name, [actor]) == text(name, [0]) for name in files):
                continue
            commit(actor)
            for name, rows in files.items():
                # Beside a line that is gone from the file, the place of a new one is a matter of taste.
                committed, present = head(w, name).splitlines(), w.text(name).splitlines()
                assert sorted(committed) == sorted(text(name, [actor]).splitlines())
                assert [line for line in committed if line in present] == [
                    line for line in present if line in committed
                ]
                rows[:] = [[line, None if by is actor else by, gone] for line, by, gone in rows if gone is not actor]
        assert status(w) == ""


@posix
@pytest.mark.parametrize("hooked", [False, True])
def test_commits_made_at_the_same_moment_all_land(w, hooked):
    if hooked:
        hook(w, "pre-commit", "exit 0")
    actors = w.sessions(4)
    for actor in actors:
        actor.swap(PAY, "line 00\n", f"line 00\n{actor.id}\n")
    running = [start(actor, "commit", "-m", actor.id) for actor in actors]
    assert [finish(process) for process in running] == [(0, "")] * 4
    for back in range(4):
        subject, *lines = git(w, "show", "-U0", "--format=%s", f"HEAD~{back}").splitlines()
        assert [line for line in lines if line[:1] in ("+", "-")][2:] == ["+" + subject]
    assert status(w) == "" and not litter(w)


@posix
@pytest.mark.parametrize("moment", ["before", "during"])
def test_a_plain_commit_that_lands_meanwhile_is_not_undone(w, moment):
    real, once = shlex.quote(shutil.which("git")), shlex.quote(str(w.folder / "once"))
    plain = f"(unset GIT_INDEX_FILE GIT_DIR; cd {shlex.quote(str(w.root))}; {real} commit -qnm person {TAX})"
    a, _ = sharing(w)
    w.sh(f"echo person >> {TAX}")
    if moment == "before":
        w.script("git", f'case " $* " in *" commit "*) mkdir {once} 2> /dev/null && {plain};; esac; exec {real} "$@"')
    else:
        hook(w, "pre-commit", f"mkdir {once} 2> /dev/null && {plain}; exit 0")
    commit(a)
    assert git(w, "log", "--format=%s") == "work\nperson\nstart\n"
    assert (head(w), head(w, TAX), status(w)) == (MINE, LINES + "person\n", f" M {PAY}\n")


@posix
def test_a_plain_commit_that_lands_just_afterwards_is_not_taken_for_the_callers(w):
    real = shlex.quote(shutil.which("git"))
    plain = f"(unset GIT_INDEX_FILE GIT_DIR; cd {shlex.quote(str(w.root))}; {real} commit -qnm person {TAX})"
    a, b = sharing(w)
    w.sh(f"echo person >> {TAX}")
    w.script("git", f'case " $* " in *" commit "*) {real} "$@" && {plain};; *) exec {real} "$@";; esac')
    commit(a)
    assert git(w, "log", "--format=%s") == "person\nwork\nstart\n"
    assert not b.bash(f"git commit --amend -m better --only {TAX}", run=False).denial
    assert git(w, "rev-parse", "HEAD~")[:7] in b.bash("git reset --soft HEAD~2", run=False).denial


# Hooks


@posix
def test_every_commit_hook_runs_and_sees_only_the_callers_lines(w):
    seen = shlex.quote(str(w.folder / "seen"))
    for name in ("pre-commit", "prepare-commit-msg", "post-commit"):
        hook(w, name, f"echo {name} $(grep -hE 'mine|theirs' {PAY}) $(ls src) >> {seen}")
    hook(w, "commit-msg", 'printf "\\nTicket: 7\\n" >> "$1"')
    a, b = sharing(w)
    b.write("src/half_done.py")
    commit(a)
    lines = [f"{name} mine cart.py pay.py tax.py" for name in ("pre-commit", "prepare-commit-msg", "post-commit")]
    assert (w.folder / "seen").read_text().splitlines() == lines
    assert git(w, "log", "-1", "--format=%B") == "work\n\nTicket: 7\n\n"


@posix
def test_a_hook_that_wipes_its_folder_costs_nobody_anything(w):
    hook(w, "pre-commit", "git checkout -q -- .; git clean -qfd")
    a, b = sharing(w)
    b.write("new.py")
    w.sh("echo person > notes.txt")
    commit(a)
    assert (head(w), w.text(PAY)) == (MINE, BOTH)


@posix
def test_a_hook_finds_ignored_tools_and_cannot_commit_them(w):
    w.sh("echo tools/ > .gitignore; git add .; git commit -qm ignore; mkdir tools; echo 'git add -A' > tools/check")
    hook(w, "pre-commit", "sh tools/check")
    commit(sharing(w)[0])
    assert in_last_commit(w) == {PAY}


@posix
def test_the_users_global_ignore_file_applies_in_a_hook(w):
    w.sh("echo '*.cache' > ~/ignore; git config core.excludesFile ~/ignore")
    hook(w, "pre-commit", "echo x > lint.cache; git add -A")
    a, _ = sharing(w)
    assert a.guard("commit", "-m", "work").returncode == 0
    assert in_last_commit(w) == {PAY}


@posix
@pytest.mark.parametrize("shared", [False, True])
def test_a_fix_that_a_hook_stages_is_committed_and_carried_back(w, shared):
    hook(w, "pre-commit", f"sed s/mine/fixed/ {PAY} > fix && mv fix {PAY} && git add {PAY}")
    a = sharing(w)[0] if shared else w.session()
    if not shared:
        a.swap(PAY, "line 05", "mine")
    assert a.guard("commit", "-m", "work").returncode == 0
    assert (head(w), w.text(PAY)) == (
        MINE.replace("mine", "fixed"),
        (BOTH if shared else MINE).replace("mine", "fixed"),
    )
    assert status(w) == f" M {PAY}\n" * shared
    assert a.guard("diff").stdout == "" and a.read(TAX).silent


@posix
def test_a_file_that_a_hook_adds_to_the_commit_is_in_the_folder_too(w):
    hook(w, "pre-commit", f"echo built > built.txt; echo bumped >> {TAX}; git add built.txt {TAX}")
    a, _ = sharing(w)
    assert a.guard("commit", "-m", "work").returncode == 0
    assert (in_last_commit(w), status(w)) == ({PAY, TAX, "built.txt"}, f" M {PAY}\n")


@posix
def test_a_fix_of_a_line_that_a_peer_has_changed_is_committed_and_the_peers_line_stays(w):
    hook(w, "pre-commit", f"sed 's/line 30/fixed/' {PAY} > fix && mv fix {PAY} && git add {PAY}")
    a, b = sharing(w)
    assert "not carried back" in commit(a)
    assert (head(w), w.text(PAY)) == (MINE.replace("line 30", "fixed"), BOTH)
    hook(w, "pre-commit", "exit 0")
    commit(b)
    assert (head(w), status(w)) == (BOTH, "")


@posix
def test_a_hooks_folder_in_the_checkout_is_used_as_it_is_on_disk(w):
    w.sh(
        "mkdir hooks; printf '#!/bin/sh\\nexit 0\\n' > hooks/pre-commit; chmod +x hooks/*; git add .; git commit -qm h"
    )
    w.sh("git config core.hooksPath hooks; printf '#!/bin/sh\\necho stricter; exit 1\\n' > hooks/pre-commit")
    assert "stricter" in refused(sharing(w)[0], "-m", "work")


@posix
def test_a_hook_that_writes_to_an_ignored_tool_folder_leaves_it_whole(w):
    w.sh("echo tools/ > .gitignore; git add .; git commit -qm ignore; mkdir tools; echo x > tools/check")
    hook(w, "pre-commit", "echo x > tools/cache")
    assert sharing(w)[0].guard("commit", "-m", "work").returncode == 0
    assert w.text("tools/check") == "x\n"


@posix
def test_a_hook_leaves_a_submodule_and_a_sparse_checkout_as_they_are(w):
    w.sh("""set -e; git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib src/lib
        git commit -qm lib; git sparse-checkout set src; git config submodule.recurse true""")
    hook(w, "pre-commit", "git add -u")
    commit(sharing(w)[0])
    assert (in_last_commit(w), status(w)) == ({PAY}, f" M {PAY}\n")
    assert git(w, "rev-parse", "--show-toplevel", cwd=w.root / "src/lib") == f"{w.root}/src/lib\n"


@posix
def test_an_edit_that_a_peer_makes_while_the_hook_runs_survives(w):
    os.mkfifo(w.folder / "gate")
    gate = shlex.quote(str(w.folder / "gate"))
    hook(w, "pre-commit", f"cat {gate}; sed s/mine/fixed/ {PAY} > fix && mv fix {PAY} && git add {PAY}")
    a, b = sharing(w)
    running = start(a, "commit", "-m", "work")
    with open(w.folder / "gate", "w"):
        b.swap(PAY, "line 35", "meanwhile")
    assert finish(running) == (0, "")
    assert w.text(PAY) == BOTH.replace("mine", "fixed").replace("line 35", "meanwhile")
    assert "+meanwhile" in b.guard("diff").stdout and b.read(TAX).silent


@pytest.fixture(params=["pre-commit", "lint-staged"])
def linted(request, w):
    """The real tool, with a check that turns `untidy` into `tidy` and refuses `broken`."""
    w.script("tidy", 'for f; do sed s/untidy/tidy/ "$f" > "$f.new" && mv "$f.new" "$f"; done; ! grep broken "$@"')
    if request.param == "pre-commit":
        (w.tools / "pre-commit").symlink_to(needed(pre_commit_program(), "needs pre-commit"))
        check = {"id": "tidy", "name": "tidy", "entry": "tidy", "language": "system", "files": "py$"}
        (w.root / ".pre-commit-config.yaml").write_text(json.dumps({"repos": [{"repo": "local", "hooks": [check]}]}))
        w.sh("git add . && git commit -qm hooks && pre-commit install")
    else:
        (w.tools / "node").symlink_to(needed(shutil.which("node"), "needs node"))
        (w.root / "node_modules/.bin").mkdir(parents=True)
        for program in (needed(husky_program(), "needs husky"), needed(lint_staged_program(), "needs lint-staged")):
            (w.root / "node_modules/.bin" / program.name).symlink_to(program)
        (w.root / "package.json").write_text(json.dumps({"lint-staged": {"*.py": "tidy"}}))
        w.sh("""set -e; echo node_modules/ > .gitignore; node_modules/.bin/husky; echo lint-staged > .husky/pre-commit
            git add .; git commit -qnm hooks""")
    return request.param


@posix
def test_real_hook_runners_refuse_fix_and_pass_without_touching_a_peers_lines(w, linted):
    a, b = w.sessions(2)
    b.swap(PAY, "line 30", "broken and untidy")
    b.write("src/new.py", "broken\n")
    theirs = w.text(PAY)
    a.edit(CART)
    assert "commit -m MESSAGE" in a.bash(f"git commit -qm work {CART}").denial
    a.swap(PAY, "line 05", "broken")
    assert "broken" in refused(a, "-m", "work")
    a.swap(PAY, "broken", "untidy")
    if linted == "pre-commit":  # which fails a commit that it has fixed
        assert a.guard("commit", "-m", "work").returncode == 1
    done = a.guard("commit", "-m", "work")
    assert done.returncode == 0, done.stderr
    assert (head(w), w.text(PAY)) == (LINES.replace("line 05", "tidy"), theirs.replace("line 05", "tidy"))
    assert (status(w), git(w, "stash", "list")) == (f" M {PAY}\n?? src/new.py\n", "")
    assert b.read(TAX).silent and not litter(w)


# Failures


@posix
@pytest.mark.parametrize("name", ["pre-commit", "commit-msg"])
def test_a_refusing_hook_changes_nothing_and_is_quoted(w, name):
    a, b = sharing(w)
    a.write("new.py")
    a.bash(f"rm {TAX}")
    b.edit(CART)
    b.bash(f"git add {CART}")
    hook(w, name, "echo not on a Friday; exit 1")
    assert "not on a Friday" in refused(a, "-m", "work")
    hook(w, name, "exit 0")
    commit(a)
    assert (in_last_commit(w), head(w)) == ({PAY, TAX, "new.py"}, MINE)


@pytest.mark.parametrize("lock", ["index.lock", "refs/heads/main.lock"])
def test_a_held_lock_is_named_and_left_alone(w, lock):
    a, _ = sharing(w)
    before = everything(w)
    (w.root / ".git" / lock).touch()
    done = a.guard("commit", "-m", "work")
    assert done.returncode == 1 and lock in done.stderr
    assert (everything(w), litter(w)) == (before, [w.root / ".git" / lock])
    (w.root / ".git" / lock).unlink()
    commit(a)
    assert head(w) == MINE


@pytest.mark.parametrize("verb", ["merge", "rebase", "cherry-pick"])
def test_nothing_is_committed_in_the_middle_of(w, verb):
    w.sh(f"""git switch -q feature; echo x >> {TAX}; git commit -qam x; git switch -q main
        echo y >> {TAX}; git commit -qam y; ! git {verb} feature""")
    assert f"git {verb} --continue" in refused(sharing(w)[0], "-m", "work")


def test_bad_input_names_its_cause(w):
    a, _ = sharing(w)
    for words, cause in [
        ([], "-m"),
        (["-m", " "], "empty"),
        (["-m", "work", "-F", "README.md"], "either"),
        (["-F", "missing.txt"], "missing.txt"),
        (["-F", "docs"], "docs"),
        (["-m", "work", "src/typo.py"], "src/typo.py"),
        (["-m", "work", str(w.home)], "home"),
        (["-m", "work", TAX], "no uncommitted"),
        (["-m", "work", "--amend"], "--amend"),
        (["-m", "work", "--session", "nobody"], "nobody"),
    ]:
        assert cause in refused(a, *words), words
    assert "no uncommitted" in refused(w.session(), "-m", "work")
    assert "git checkout" in refused(w.session(w.home), "-m", "work")
    w.sh("git config --unset user.email; git config user.useConfigOnly true")
    assert "email" in refused(a, "-m", "work")


@posix
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, 9], ids=["term", "int", "kill"])
def test_stopped_while_a_hook_runs_it_loses_nothing(w, number):
    os.mkfifo(w.folder / "gate")
    hook(w, "pre-commit", f"cat {shlex.quote(str(w.folder / 'gate'))}")
    a, _ = sharing(w)
    before = everything(w)
    running = start(a, "commit", "-m", "work")
    with open(w.folder / "gate", "w"):
        os.killpg(running.pid, number)
        assert finish(running)[0] != 0
    assert (head(w), disk(w.root)) == (LINES, before[2])
    if number != 9:
        assert everything(w) == before and not litter(w)
    hook(w, "pre-commit", "exit 0")
    commit(a)
    assert (head(w), status(w)) == (MINE, f" M {PAY}\n")


@posix
@pytest.mark.parametrize("hooked", [False, True])
def test_killed_before_any_git_call_or_rename_it_loses_nothing(w, hooked):
    start_with(w, DIE_AT_A_STEP)
    if hooked:
        hook(w, "pre-commit", "exit 0")
    a, b = sharing(w)
    for step in itertools.count(1):
        base, mine = git(w, "rev-parse", "HEAD"), w.text(PAY).replace("theirs", "line 30")
        before = disk(w.root)
        dying = {"DIE_AT": str(step), "DIE_ON": "subprocess.Popen os.rename"}
        code = finish(start(a, "commit", "-m", "work", env=dying))[0]
        assert code in (0, -9) and disk(w.root) == before, step
        if git(w, "rev-parse", "HEAD") == base:
            commit(a)
        assert (head(w), status(w)) == (mine, f" M {PAY}\n"), step
        if code == 0:
            break
        a.swap(PAY, "mine", f"mine {step}")
    commit(b)
    assert step > 4 and status(w) == "" and "restore" not in a.heard + b.heard


@posix
def test_undo_killed_at_any_step_loses_nothing(w):
    start_with(w, DIE_AT_A_STEP)
    a, b = sharing(w)
    for step in itertools.count(1):
        dying = {"DIE_AT": str(step), "DIE_ON": "subprocess.Popen os.rename os.remove os.chmod"}
        code = finish(start(a, "undo", PAY, env=dying))[0]
        assert code in (0, -9) and w.text(PAY) in (BOTH, THEIRS), step
        assert a.guard("undo", PAY).returncode == 0
        assert (w.text(PAY), status(w), litter(w)) == (THEIRS, f" M {PAY}\n", []), step
        if code == 0:
            break
        a.swap(PAY, "line 05", "mine")
    commit(b)
    assert step > 2 and head(w) == THEIRS


@posix
@pytest.mark.parametrize("verb", [["commit", "-m", "work"], ["undo"]], ids=["commit", "undo"])
def test_a_full_disk_loses_nothing(rough, verb):
    w = rough
    start_with(w, LIMITED_DISK)
    a, b = sharing(w)
    before = everything(w)
    for room in (0, 100, 400, 5000):
        code, error = finish(start(a, *verb, PAY, env={"ROOM": str(room)}))
        assert not litter(w), room
        if code == 0:
            break
        assert code == 1 and "collision-guard: " in error and everything(w) == before, room
    else:
        assert a.guard(*verb, PAY).returncode == 0
    assert room > 0 and (head(w), w.text(PAY)) == ((MINE, BOTH) if "commit" in verb else (LINES, THEIRS))
    commit(b)
    assert status(w) == ""


# Who is calling


def test_the_person_commits_for_a_session_by_name_even_after_it_has_ended(w):
    a, b = sharing(w)
    done = w.guard("commit", "-m", "work")
    assert done.returncode == 1 and "--session" in done.stderr and head(w) == LINES
    b.end()
    assert w.guard("commit", "-m", "work", "--session", b.id).returncode == 0
    assert head(w) == THEIRS
    assert w.guard("--session", a.id, "commit", "-m", "work").returncode == 0
    assert (head(w), status(w)) == (BOTH, "")
    states = {row["id"]: row["state"] for row in json.loads(w.guard("status", "--json").stdout)["sessions"]}
    assert states[b.id] == "ended"


def through_bash(agent, *words, locked=False):
    """As a Bash call, with the hooks around it. With `locked`, the command finds the state folder read-only."""
    w, results = agent.world, []

    def work():
        w.sh(f"chmod -R {'a-w' if locked else 'u+w'} .", w.state)
        results.append(agent.guard(*words))
        w.sh("chmod -R u+w .", w.state)
        return results[0].returncode == 0

    assert not agent.call("Bash", {"command": shlex.join(["collision-guard", *words])}, work).denial
    assert results[0].returncode == 0, results[0].stderr
    return results[0].stdout


@pytest.fixture
def sandboxed(w):
    if os.name == "nt" or (os.getuid() == 0 and sys.platform != "linux"):
        pytest.skip("needs file modes that bind this user")
    start_with(w, BOUND_BY_MODES)
    return w


@pytest.mark.parametrize("locked", [False, True])
def test_a_subagent_commits_its_own_lines(sandboxed, locked):
    w, parent = sandboxed, sandboxed.session()
    a, b = parent.subagent(), parent.subagent()
    a.swap(PAY, "line 05", "mine")
    b.swap(PAY, "line 30", "theirs")
    through_bash(a, "commit", "-m", "work", locked=locked)
    assert head(w) == MINE
    b.end()
    through_bash(parent, "commit", "-m", "work", locked=locked)
    assert head(w) == BOTH


def test_with_a_read_only_state_folder_a_commit_is_still_made_and_credited(sandboxed):
    w = sandboxed
    hook(w, "pre-commit", f"sed s/mine/fixed/ {PAY} > fix && mv fix {PAY} && git add {PAY}")
    a, b = sharing(w)
    assert "+mine" in through_bash(a, "diff", locked=True)
    through_bash(a, "commit", "-m", "work", locked=True)
    assert (head(w), w.text(PAY)) == (MINE.replace("mine", "fixed"), BOTH.replace("mine", "fixed"))
    assert "free" in through_bash(b, "wait", PAY, "--for", "1s", locked=True)
    assert a.id in b.bash("git commit --amend -m better", run=False).denial
    assert "restore" not in a.heard + b.heard and not litter(w)


def test_with_a_read_only_state_folder_undo_can_still_be_taken_back(sandboxed):
    w = sandboxed
    a, b = sharing(w)
    said = through_bash(a, "undo", PAY, locked=True)
    assert w.text(PAY) == THEIRS
    through_bash(a, "restore", said.split()[-1], locked=True)
    assert w.text(PAY) == BOTH and b.read(TAX).silent
    through_bash(a, "commit", "-m", "work", locked=True)
    assert head(w) == MINE


def test_a_conflict_from_a_stash_is_named_and_nothing_is_committed(w):
    w.sh(f"echo one >> {TAX} && git stash -q && echo two >> {TAX} && git commit -qam two && ! git stash pop")
    a = w.session()
    a.swap(PAY, "line 05", "mine")
    done = a.guard("commit", "-m", "work")
    assert done.returncode == 1 and TAX in done.stderr and "conflict" in done.stderr
    assert head(w) == LINES


def test_paths_may_stand_on_both_sides_of_the_message(w):
    a = w.session()
    for name in PAY, TAX, "README.md":
        a.swap(name, "line 05", "mine")
    assert a.guard("commit", PAY, "-m", "work", TAX).returncode == 0
    assert status(w) == " M README.md\n"


@posix
def test_a_head_that_never_stands_still_is_named_and_costs_no_line(w):
    real = shlex.quote(shutil.which("git"))
    plain = f"(unset GIT_INDEX_FILE; cd {shlex.quote(str(w.root))}; {real} commit -qnm person --allow-empty --only)"
    a, _ = sharing(w)
    before = w.text(PAY)
    w.script("git", f'case " $* " in *" --add "*) {plain};; esac; exec {real} "$@"')
    done = a.guard("commit", "-m", "work")
    assert done.returncode == 1 and "kept changing" in done.stderr
    assert (head(w), w.text(PAY), status(w)) == (LINES, before, f" M {PAY}\n")


@posix
def test_hooks_run_in_the_scratch_copy_though_the_work_tree_is_configured(w):
    a, _ = sharing(w)
    git(w, "config", "core.worktree", str(w.root))
    hook(w, "pre-commit", "git checkout -q -- .")
    before = w.text(PAY)
    commit(a)
    assert (head(w), w.text(PAY)) == (MINE, before)
