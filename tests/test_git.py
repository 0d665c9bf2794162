"""Git commands are denied for what they really put at stake, and for nothing else."""

import os
import random
import re
import shlex
import shutil

import pytest
from test_sharing import offer, run_as
from world import CART, LINES, PAY, TAX, Agent, World, restore_id

posix = pytest.mark.skipif(os.name == "nt", reason="needs shell scripts as programs")
NOTES, NEW, DEEP, IGNORED = "docs/release notes.md", "src/new.py", "fresh/deep/file.py", "debug.log"
THEIRS = [PAY, NOTES, NEW, DEEP, IGNORED, "out/bundle.js"]


def stranger(agent, folder="."):
    """A new session in the same process, which is cheap to make and has been told nothing."""
    return Agent(agent.world, agent.host, f"stranger-{next(agent.world.numbers)}", (agent.cwd / folder).resolve())


def ask(agent, command, folder="."):
    """What a new session would be told. The command is not run."""
    return stranger(agent, folder).bash(command, run=False)


def named(denial, names):
    return sorted(name for name in names if f'{os.path.basename(name)}"' in denial)


def contents(root, names):
    return {name: (root / name).read_bytes() if (root / name).exists() else None for name in names}


def rehearse(w, folder, command, tmp_path):
    """Runs the command with real git in a copy of the project, and returns the copy."""
    copy = tmp_path / "shop"
    shutil.copytree(w.root, copy, symlinks=True)
    done = w.sh(f"git update-index -q --refresh; {command}", copy / folder, check=False)
    assert "usage" not in done.stderr
    return copy


def changed_by(w, folder, command, tmp_path, names):
    before, after = contents(w.root, names), contents(rehearse(w, folder, command, tmp_path), names)
    return sorted(name for name in names if before[name] != after[name])


def rows(text):
    """A row is a command, with `FOLDER: ` before it if it is run from a subfolder."""
    found = [re.fullmatch(r"(?:(\w+): )?(.*)", line.strip()) for line in text.strip().splitlines()]
    return pytest.mark.parametrize("folder, command", [(row[1] or ".", row[2]) for row in found])


@pytest.fixture(scope="module")
def dirty(tmp_path_factory):
    """A peer with a modified, a staged, two untracked and two ignored files. One more change is nobody's."""
    w = World(tmp_path_factory.mktemp("dirty"))
    w.sh("printf '*.log\\nout/\\n' > .gitignore && git add . && git commit -qm ignore && echo person >> README.md")
    peer = w.session()
    for name in THEIRS:
        peer.write(name, f"work on {name}\n")
    peer.bash(f"git add '{NOTES}'")
    yield peer
    w.close()
    assert w.faults() == []


@rows("""
    git stash
    git stash -u
    git stash --all
    git stash push -m 'src/pay.py' -- README.md
    git stash push src
    git stash -- docs
    git stash push -u -- fresh
    git stash --keep-index
    git stash --staged
    git stash save 'some words'
    git stash list
    git stash show
    git stash create
    docs: git stash
    docs: git stash push .
    git reset --hard
    git reset --hard HEAD
    docs: git reset -q --hard
    git reset
    git reset --soft HEAD
    git reset HEAD docs
    git restore .
    git restore README.md
    git restore src/cart.py
    git restore --staged .
    git restore --staged --worktree .
    git restore -SW docs
    git restore --source=HEAD docs
    git restore '*.py'
    git restore . ':!src'
    git restore . ':(exclude)README.md'
    docs: git restore .
    docs: git restore :/
    docs: git restore ../src/pay.py
    src: git restore pay.py
    git checkout -- .
    git checkout .
    git checkout src/pay.py
    git checkout HEAD -- docs
    git checkout -- docs
    git checkout -f
    git checkout -f main
    git checkout main
    git switch main
    git switch --discard-changes main
    git -C src checkout -- .
    git -C docs checkout -- .
    git -C docs -C ../src restore .
    docs: git -C .. restore src
    cd src && git restore .
    (cd docs; git status); git restore src
    git -c core.quotepath=off --no-pager reset --hard
    git clean -f
    git clean -fd
    git clean -fdx
    git clean -fX
    git clean -nfd
    git clean -d
    git clean -fd -e new.py
    git clean -fd -e fresh
    git clean -fd -e fresh/
    git clean -f fresh
    docs: git clean -fd
    src: git clean -fd
    git clean -xdf -- '*.py'
    git clean -fx
    git clean -fdx -e out
    git clean -fdx -e '*.log'
    git clean -fdx out/bundle.js
    out: git clean -fdx
    git stash -q -m words -- src
    git stash push --include-untracked src
    git stash -a -- out
    git reset --merge
    git reset --keep
    git checkout -- 'src/*'
    git restore ':(glob)**/*.py'
    git restore ':(glob)*.md'
    git restore ':(literal)src/pay.py'
    git restore src/
    git restore "$PWD/src"
    git checkout -B main
    git checkout -fb topic
    git checkout -m feature -- README.md
    for name in src docs; do git checkout HEAD -- $name; done
    git diff --name-only | xargs git checkout --
    git rm -f src/pay.py
    git rm -rf docs
    git rm --cached src/pay.py
    git rm src/cart.py
    git mv src/pay.py src/paid.py
    git mv src lib
    git mv -f src/cart.py src/pay.py
    git mv src/cart.py src/basket.py
    git status; git diff; git log; git branch other; git tag v1; git show HEAD:src/pay.py
    git worktree add -q ../elsewhere -b elsewhere
    echo git reset --hard
""")
def test_a_denial_names_the_work_that_real_git_takes_away(dirty, folder, command, tmp_path):
    lost = changed_by(dirty.world, folder, command, tmp_path, THEIRS)
    reply = ask(dirty, command, folder)
    assert named(reply.denial, [*THEIRS, "README.md", CART]) == lost
    assert lost or reply.silent


@rows("""
    git commit -m message
    git commit -am message
    git commit -m message README.md
    git commit -m src/pay.py -- README.md
    git commit -m message --only src
    git commit -m message --include README.md
    git commit --dry-run -a
    git add -A && git commit -m message
    git add -u && git commit -m message
    git add $(git diff --name-only) && git commit -m message
    git diff --name-only | xargs git add && git commit -m message
    git commit -m message $(git ls-files -m)
    git add . && git commit -m message
    git add README.md && git commit -m message
    git add README.md && git commit -m message -- README.md
    git add '*.py' && git commit -m message
    git add -f debug.log && git commit -m message debug.log
    git add -f out && git commit -m message out
    git add -Av && git commit --message=src -q
    git commit -m "$(echo git add -A)" README.md
    git commit -a -mmessage
    git commit --amend --no-edit
    git commit --amend --only -m better
    git commit --allow-empty -m message --only
    git commit -C HEAD README.md
    git commit --author 'A <a@example.invalid>' -m message README.md
    git commit --cleanup strip -am message
    git commit --cleanup strip -m message
    git rm -q --cached src/pay.py && git commit -m message README.md
    git add -n . && git commit -m message README.md
    git add . ':!src' ':!fresh' && git commit -m message
    git reset -q && git add README.md && git commit -m message
    git restore --staged docs && git commit -m message README.md
    src: git add . && git commit -m message .
    docs: git add -A && git commit -m message
    docs: git commit -am message
    git -C fresh add . && git -C fresh commit -m message .
""")
def test_a_denial_names_the_work_that_real_git_commits(dirty, folder, command, tmp_path):
    copy = rehearse(dirty.world, folder, f"git tag before; {command}", tmp_path)
    committed = dirty.world.sh("git diff -z --name-only before HEAD", copy).stdout.split("\0")
    taken = sorted(set(THEIRS) & set(committed))
    reply = ask(dirty, command, folder)
    assert named(reply.denial, [*THEIRS, "README.md"]) == taken
    assert taken or reply.silent


@rows("""
    git pull --rebase --autostash
    git rebase --autostash feature
    git merge --autostash feature
    pre-commit run --all-files
    src: uv run pre-commit run
    npx lint-staged
""")
def test_commands_that_set_changes_aside_are_denied(dirty, folder, command):
    assert PAY[4:] in ask(dirty, command, folder).denial


@pytest.fixture(scope="module")
def holding(tmp_path_factory):
    """A peer holds three clean files. `feature`, a stash entry and a patch each change some of them."""
    w = World(tmp_path_factory.mktemp("holding"))
    w.sh(f"""set -e
        echo main >> {TAX}; git commit -qam tax; git branch same; git branch -f feature; git switch -q feature
        echo one >> {PAY}; git commit -qam pay; echo two >> README.md; git commit -qam readme
        git switch -qc harmless main; echo three >> README.md; git commit -qam readme; git switch -q main
        git remote add origin .; git fetch -q; git branch -qu origin/feature
        echo patch >> {CART}; git diff > cart.patch; git stash -q
    """)
    peer = w.session()
    assert peer.guard("claim", PAY, CART, TAX, "--for", "1d").returncode == 0
    yield peer
    w.close()
    assert w.faults() == []


@rows("""
    git switch feature
    git checkout feature
    git checkout harmless
    git switch same
    git checkout -b topic
    git checkout -b topic feature
    git switch --detach HEAD~
    docs: git switch feature
    git checkout feature -- .
    git checkout feature -- README.md
    git restore --source feature .
    git restore --source=feature README.md
    src: git restore -s HEAD~1 .
    git reset --hard feature
    git reset --hard HEAD~
    git reset --hard
    git reset --soft feature
    git merge feature
    git merge --no-ff -m message feature
    git merge --squash feature
    git merge harmless
    git merge same
    git pull --ff-only
    git pull --ff-only origin harmless
    git pull --rebase origin feature
    git rebase feature
    git rebase harmless
    git cherry-pick feature
    git cherry-pick feature~
    git cherry-pick main..feature
    git revert --no-edit HEAD
    docs: git revert -n HEAD
    git apply cart.patch
    git apply < cart.patch
    cat cart.patch | git apply
    git apply --check cart.patch
    git apply --cached cart.patch
    git -C src apply ../cart.patch
    git stash pop
    git stash apply
    git stash apply 'stash@{0}'
    git stash branch topic
    git stash drop
    git rm -r src
    git rm README.md
    git mv src/tax.py docs
    git fetch
    git switch -c topic origin/feature
    git checkout -t origin/harmless -b topic
    git merge --no-edit harmless feature
    git pull
    git pull --no-rebase origin
    git rebase
    git rebase main feature
    git rebase --onto HEAD~ HEAD
    git cherry-pick -x feature~ feature
    git switch feature && git switch main && git merge feature
    git apply --exclude=src/cart.py cart.patch
    git apply --stat cart.patch
    git diff main feature | git apply --check
    git stash pop --index 0
    src: git rm '*.py'
""")
def test_a_denial_names_the_held_files_that_real_git_changes(holding, folder, command, tmp_path):
    changed = changed_by(holding.world, folder, command, tmp_path, [PAY, CART, TAX])
    denial = ask(holding, command, folder).denial
    assert named(denial, [PAY, CART, TAX, "README.md"]) == changed
    assert changed or not denial


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A peer has written in this checkout and made its last commit. No claim is left."""
    w = World(tmp_path_factory.mktemp("finished"))
    w.sh("git switch -q feature; echo x >> README.md; git commit -qam readme; git switch -q main")
    w.worktree("side")
    peer = w.session()
    peer.edit(PAY)
    peer.bash("git commit -qam pay")
    yield peer
    w.close()
    assert w.faults() == []


@pytest.fixture
def committed(finished):
    """That was an hour ago."""
    finished.world.later(60)
    return finished


@rows("""
    git switch feature
    git switch -
    git switch -c topic
    git checkout feature
    git checkout -b topic
    git checkout HEAD~1
    git rebase feature
    git reset feature
    git reset --soft HEAD~
    src: git checkout feature
    git -C docs switch feature
    cd ../side && git -C ../shop switch feature
""")
def test_moving_head_under_a_peer_is_denied_and_a_worktree_suggested(finished, folder, command):
    finished.world.later(40)
    denial = ask(finished, command, folder).denial
    assert "HEAD" in denial and finished.id in denial and "git worktree add" in denial


@rows("""
    git commit --amend --no-edit
    git reset HEAD~
    git reset --hard HEAD^
    src: git reset --soft HEAD~1
    git -C docs commit --amend -m better
""")
def test_rewriting_the_commit_of_a_peer_is_denied(committed, folder, command):
    assert committed.world.sh("git rev-parse HEAD").stdout[:7] in ask(committed, command, folder).denial


@rows("""
    git switch main
    git checkout main
    git switch feature
    git checkout -b topic
    git rebase main
    git rebase HEAD~
    git reset HEAD
    git reset --hard
    git reset HEAD~ -- README.md
    git checkout -- .
    git stash
    git add -A && git commit -m more
    git commit --allow-empty -m mine && git commit --amend -m better
    git merge feature
    git branch topic
    git switch --help
    git checkout no-such-branch
    git -C ../side switch -c topic
    cd ../side && git commit --amend --no-edit
    pre-commit run --all-files
""")
def test_with_nothing_of_a_peer_at_stake_it_passes_in_silence(committed, folder, command):
    assert ask(committed, command, folder).silent


def test_a_session_alone_may_do_anything(w):
    a = w.session()
    for command in (
        "git stash && git stash pop",
        "git add -A && git commit -qm one",
        "git commit -qa --amend -m two",
        "git reset -q HEAD~",
        "git switch -qc topic",
        "git stash -q",
        "git stash drop",
        "git checkout -- .",
        "git checkout -qf feature",
        "git reset --hard && git clean -fd",
    ):
        assert a.edit(PAY).silent
        assert a.bash(command).silent, command
    assert a.read(PAY).silent


def test_a_peer_that_only_read_is_in_nobodys_way(w):
    a, b = w.sessions(2)
    a.read(PAY)
    b.edit(PAY)
    assert b.bash("git stash && git switch feature && git stash pop && git commit -am mine").silent


def test_uncommitted_work_stays_its_writers_after_the_claim_expires(each_door):
    a, b = each_door.sessions(2)
    a.edit(PAY)
    each_door.later(600)
    for command in ("git commit -am all", "git reset --hard"):
        assert PAY in b.bash(command).denial
    assert not b.retry().denial
    assert each_door.text(PAY) == LINES


@pytest.mark.parametrize("how", ["end", "crash"])
def test_work_left_by_a_session_that_is_gone_is_free(w, how):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.edit(CART)
    getattr(a, how)()
    assert b.bash(f"git commit -qm pay {PAY}").silent
    assert not b.bash("git reset --hard && git switch feature").denial


def test_work_that_the_person_committed_is_no_longer_the_peers(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    w.sh(f"git commit -qam pay; echo person >> {PAY}")
    w.later(60)
    assert b.bash("git commit -qam more").silent


def test_a_file_that_a_peer_removed_is_its_work_too(w):
    a, b = w.sessions(2)
    a.bash(f"rm {PAY}")
    assert PAY in b.bash("git commit -am all").denial
    assert PAY in b.bash("git checkout .").denial


def test_a_subagent_may_commit_for_its_parent_and_the_parent_for_a_stopped_subagent(w):
    parent = w.session()
    parent.edit(PAY)
    child = parent.subagent()
    assert child.bash("git commit -qam pay").silent
    child.edit(CART)
    assert CART in parent.bash("git stash").denial
    child.end()
    assert not parent.bash("git commit -qa --amend -m both && git switch -qc topic").denial


def test_each_row_and_each_file_is_remembered_apart(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    assert b.edit(PAY).denial
    for command in ("git add -A", "git reset --hard", "git switch feature"):
        assert b.bash(command, run=False).denial
        assert not b.retry().denial
    assert not b.bash("git reset -q --hard", run=False).denial
    a.edit(CART)
    assert named(b.bash("git reset --hard", run=False).denial, [PAY, CART]) == [CART]


def test_a_git_denial_does_not_cover_an_edit(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    assert b.bash("git stash").denial
    assert b.edit(PAY).denial


def test_one_denial_gives_every_row(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.bash("git commit -qam pay")
    a.guard("claim", PAY)
    a.edit(CART)
    denial = b.bash("git reset --hard HEAD~").denial
    assert all(part in denial for part in (PAY, CART, "HEAD", "commit "))
    assert not b.retry().denial


@pytest.mark.parametrize("folder", [".", "docs"])
def test_the_offered_command_commits_just_the_callers_files(w, folder):
    w.sh("echo '*.log' > .gitignore && git add . && git commit -qm ignore")
    a, b = w.sessions(2)
    a.edit(PAY)
    a.bash(f"git add {PAY}")
    written = [CART, NOTES, "docs/café.md", "new/it's $new.py", "-dash.txt", "src/[p]ay.py"]
    for name in (*written, IGNORED, "scratch.txt"):
        b.write(name)
    b.bash(f"rm {TAX} scratch.txt; git mv README.md README.txt")
    b.cwd = w.root / folder
    reply, done = run_as(b, offer(b.bash("git add -A && git commit -m all").denial, "commit"))
    assert reply.silent and done.returncode == 0
    names = w.sh("git show -z --no-renames --name-only --format=").stdout.split("\0")
    assert set(names) - {""} == {*written, TAX, "README.md", "README.txt"}
    assert w.sh("git status --porcelain").stdout == f"M  {PAY}\n"


def test_the_stash_entry_of_a_peer_is_guarded_and_ones_own_is_named(w):
    a, b = w.session(), w.session(cwd=w.worktree("side"))
    b.edit(CART)
    assert b.bash("git stash").silent
    a.edit(PAY)
    assert a.bash("git stash").silent
    for command in ("git stash pop", "git stash drop", "git stash clear", "git stash drop stash@{0}"):
        assert a.id in ask(b, command).denial
    assert "Yours: stash@{1}" in b.bash("git stash pop").denial
    assert b.bash("git stash pop 'stash@{1}'").silent
    assert a.bash("git stash pop").silent


def test_an_entry_of_nobodys_is_denied_only_to_a_caller_that_has_another(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.bash("git stash")
    w.sh(f"echo person >> {CART}; git stash")
    assert b.bash("git stash drop", run=False).silent
    assert "stash@{1}" in a.bash("git stash pop").denial
    assert not a.retry().denial


def test_a_session_alone_may_clear_its_stash_or_pop_an_older_entry_of_its_own(w):
    w.sh(f"echo person >> {TAX}; git stash")
    a = w.session()
    for name in (PAY, CART):
        a.edit(name)
        a.bash("git stash")
    assert a.bash("git stash pop stash@{1}").silent
    assert a.bash("git stash drop").silent
    assert a.bash("git stash clear").silent


def test_a_pop_after_a_push_is_ones_own_unless_the_push_saved_nothing(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.bash("git stash")
    assert a.id in ask(b, "git stash && git stash pop").denial
    b.edit(CART)
    assert b.bash("git stash && git log -1 && git stash pop").silent


def test_the_commit_and_stash_of_an_ended_session_are_free(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.bash("git commit -qam pay")
    a.edit(CART)
    a.bash("git stash")
    a.end()
    assert not b.bash("git stash drop && git commit --amend -m better").denial


def test_a_commit_that_failed_does_not_make_the_last_one_the_callers(w):
    a, b = w.sessions(2)
    a.bash("git commit -m nothing")
    assert b.bash("git commit --amend -m better").silent


def test_ones_own_commit_on_top_of_a_peers_may_be_amended(w):
    a, b = w.sessions(2)
    for agent, name in (a, PAY), (b, CART):
        agent.edit(name)
        assert agent.bash("git commit -qam work").silent
    assert b.bash("git commit --amend -m better").silent
    assert b.id in a.bash("git commit --amend -m better").denial


def test_a_worktree_in_which_a_peer_works_is_not_removed(w):
    side = w.worktree("side")
    w.worktree("side2")
    a, b = w.session(), w.session(cwd=side / "src")
    b.read("pay.py")
    for command in ("git worktree remove ../side", "git worktree remove --force side", "rm -rf ../side"):
        assert b.id in ask(a, command).denial
    assert b.id in ask(a, "git -C .. worktree remove ../side", "src").denial
    assert ask(a, "git worktree remove ../side2").silent
    assert ask(a, "rm -rf ../side/docs").silent
    assert b.bash("git worktree remove ../../side", run=False).silent
    b.end()
    assert a.bash("git worktree remove ../side").silent


def test_a_peer_that_writes_into_a_worktree_from_outside_works_in_it(w):
    side = w.worktree("side")
    a, b = w.sessions(2)
    b.edit(side / PAY)
    w.later(60)
    assert b.id in a.bash("git worktree remove --force ../side").denial


def test_each_worktree_is_judged_by_its_own_files(w):
    side = w.worktree("side")
    a, b = w.session(), w.session(cwd=side)
    a.edit(PAY)
    b.edit(CART)
    assert b.bash("git add -A && git commit -qm cart && git reset --hard && git switch -qc topic").silent
    for command in ("git -C ../shop stash", "cd ../shop/docs && git reset --hard", "git -C ../shop commit -am all"):
        assert "pay.py" in ask(b, command).denial


def test_outside_a_repository_and_before_the_first_commit(w):
    w.sh("git init -q ../empty")
    a, b = w.session(cwd=w.folder / "empty"), w.session(cwd=w.home)
    a.write("first.py")
    assert b.bash("git stash", run=False).silent
    assert "first.py" in b.bash("git -C ../empty add -A").denial
    assert a.bash("git add -A").silent
    assert "first.py" in ask(a, "git commit -m first").denial


def test_work_that_was_stashed_and_popped_is_still_its_writers(w):
    a, b = w.sessions(2)
    a.edit(PAY, "precious")
    assert b.bash("git stash && git stash pop").denial
    assert b.retry().silent
    assert a.read(CART).silent
    assert a.id in ask(b, "git reset --hard").denial


def test_a_reset_that_goes_through_can_be_undone(w):
    a, b = w.sessions(2)
    a.edit(PAY, "precious")
    b.bash("git reset --hard")
    b.retry()
    assert a.guard("restore", restore_id(a.read(CART).notes)).returncode == 0
    assert w.text(PAY) == LINES + "precious\n"


@posix
def test_git_is_started_only_for_the_commands_that_need_it(w):
    calls = w.folder / "git-calls"
    w.script("git", f'echo "$*" >> {shlex.quote(str(calls))}; exec {shlex.quote(shutil.which("git"))} "$@"')
    a, b = w.sessions(2)
    a.edit(PAY)
    b.edit(CART)
    assert not calls.exists()
    b.edit(PAY)  # whether the holder's lines are committed is a question for git
    calls.unlink(missing_ok=True)
    b.retry()
    for command in ("make", "git status", "git diff", "git log", "git push", "echo git stash"):
        b.bash(command, run=False)
    a.event("UserPromptSubmit")
    a.end()
    assert not calls.exists()
    b.bash("git stash", run=False)
    assert calls.exists()


@posix
def test_the_guard_runs_no_configured_program_and_leaves_the_index_alone(w):
    ran = w.folder / "ran"
    w.script("spy", f'echo "$0 $*" >> {shlex.quote(str(ran))}; cat')
    a, b = w.sessions(2)
    a.edit(PAY)
    settings = "core.fsmonitor core.pager diff.external diff.spy.textconv filter.spy.clean filter.spy.smudge"
    w.sh(f"""set -e
        echo person >> {TAX}; git stash -q -- {TAX}
        for name in {settings} filter.Other.process gpg.program; do git config $name spy; done
        printf '*.py filter=spy diff=spy\\n*.md filter=Other\\n' > .gitattributes
        mkdir .git/hooks; cp ../bin/spy .git/hooks/post-index-change; cp ../bin/spy .git/hooks/reference-transaction
        touch -t 200101010000 {CART} README.md
    """)
    index = (w.root / ".git/index").read_bytes()
    for verb in ("stash -u", "commit -am x", "add .", "reset --hard feature", "clean -fdx", "stash pop", "rm -r src"):
        ask(b, "git " + verb)
    assert PAY in ask(b, "git pull --autostash && git rebase feature && git revert HEAD").denial
    assert not ran.exists()
    assert (w.root / ".git/index").read_bytes() == index


def test_a_locked_index_does_not_blind_the_guard(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    (w.root / ".git/index.lock").touch()
    assert PAY in b.bash("git stash").denial


@pytest.mark.parametrize(
    "command",
    [
        "git stash; git stash pop",
        "git commit -qam work; git reset -q HEAD~",
        "git commit -qam work; git reset -q --soft HEAD~",
        "git add -A; git commit --no-such-option",
        f"git add -A; echo second thoughts >> {PAY}; git checkout -- {PAY}",
        "git switch -qc topic",
        "git gc -q",
    ],
)
def test_work_that_its_writer_has_shuffled_about_is_still_its_own(w, command):
    a, b = w.sessions(2)
    a.edit(PAY)
    for step in command.split("; "):
        assert a.bash(step).silent
    assert PAY in b.bash("git reset --hard").denial


@pytest.mark.parametrize("command", ["mv draft final", "cp -r draft final", "git add draft && git mv draft final"])
def test_work_follows_the_folder_that_its_writer_moved_or_copied(w, command):
    a, b = w.sessions(2)
    a.write("draft/plan.md")
    assert a.bash(command).silent
    assert "final/plan.md" in b.bash("git stash -u").denial


def test_work_that_the_person_stashed_and_brought_back_is_still_its_writers(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    w.sh("git stash")
    assert "into the stash" in a.read(CART).notes
    w.sh("git stash pop")
    assert PAY in b.bash("git reset --hard").denial


def test_a_commit_of_an_earlier_version_leaves_the_later_one_at_stake(w):
    a, b = w.sessions(2)
    a.edit(PAY, "first")
    a.bash(f"git add {PAY}")
    a.edit(PAY, "second")
    a.bash("git commit -qm first")
    assert PAY in b.bash("git checkout .").denial


def test_the_work_of_a_subagent_that_fell_silent_is_still_its_sessions(w):
    a, b = w.sessions(2)
    a.subagent().edit(PAY)
    w.later(50)
    assert PAY in b.bash("git reset --hard").denial


@pytest.mark.parametrize("command", ["git reset --hard feature", "git checkout -f feature", "git checkout feature ."])
def test_an_untracked_file_that_another_branch_would_replace_is_at_stake(w, command):
    w.sh(f"git switch -q feature; echo old > {NEW}; git add .; git commit -qm new; git switch -q main")
    a, b = w.sessions(2)
    a.write(NEW)
    w.later(60)
    assert NEW in b.bash(command).denial


@pytest.mark.parametrize(
    "command", ["git merge --no-ff -m merge feature", "git cherry-pick feature", "git revert --no-edit HEAD"]
)
def test_a_commit_is_the_peers_whichever_command_made_it(w, command):
    w.sh(f"""git switch -q feature; echo x >> {TAX}; git commit -qam tax
        git switch -q main; echo x >> {CART}; git commit -qam cart""")
    a, b = w.sessions(2)
    assert a.bash(command).silent
    assert a.id in b.bash("git commit --amend -m better").denial


def test_one_file_of_a_peer_is_found_among_hundreds(w):
    w.sh("mkdir data; for n in $(seq 400); do echo $n > data/$n; done")
    a, b = w.sessions(2)
    a.write("data/zz")
    for command in ("git add .", "git clean -fd"):
        assert "data/zz" in b.bash(command).denial


def test_a_claimed_folder_is_held_against_a_merge(w):
    w.sh(f"git switch -q feature; echo x | tee -a {TAX} README.md; git commit -qam tax; git switch -q main")
    a, b = w.sessions(2)
    a.guard("claim", "src")
    assert named(b.bash("git merge feature").denial, [PAY, TAX, "README.md"]) == [TAX]


def test_a_repository_inside_another_is_a_checkout_of_its_own(w):
    w.sh("git clone -q . inner")
    a, b = w.sessions(2)
    a.edit(f"inner/{PAY}")
    assert b.bash("git reset --hard && git clean -fd && git switch feature").silent
    assert PAY in b.bash("git -C inner stash").denial
    assert PAY in ask(b, "git clean -ffd").denial


def test_a_configured_autostash_counts(w):
    a, b = w.sessions(2)
    w.sh(f"git switch -q feature; echo x >> {TAX}; git commit -qam tax; git switch -q main")
    w.sh("git config merge.autoStash true")
    a.edit(PAY)
    assert ask(b, "git merge --no-autostash feature").silent
    assert PAY in ask(b, "git merge feature").denial


HISTORY = [
    "echo {n} >> {f}", "echo {n} > {f}", "echo {n} > {f}", "rm -f {f}", "mv {f} {g}", "cp {f} {g}", "git add {f}",
    "git add -A", "git commit -m {n}", "git commit -am {n}", "git commit -m {n} {f}", "git checkout -- {f}",
    "git rm -f {f}", "git mv {f} {g}", "git stash && git stash pop", "git reset", "git reset --hard", "git clean -f",
]  # fmt: skip


@pytest.mark.parametrize("seed", range(3))
def test_after_any_history_the_work_at_stake_is_what_git_calls_changed(w, seed):
    a, rng, names, steps = w.session(), random.Random(seed), [PAY, CART, NEW], []
    for number in range(15):
        f, g = rng.sample(names, 2)
        steps.append(rng.choice(HISTORY).format(f=f, g=g, n=number))
        a.bash(steps[-1])
        changed = {line[3:] for line in w.sh("git status --porcelain --no-renames -uall").stdout.splitlines()}
        present = [name for name in changed if (w.root / name).exists()]
        unsaved = {name for name in present if w.text(name) != w.sh(f"git show HEAD:{name}", check=False).stdout}
        assert unsaved <= set(named(ask(a, "git stash -u").denial, names)) <= changed, "; ".join(steps)


@pytest.mark.parametrize("ending", ["PostToolBatch", "PostToolUse"])
def test_a_commit_made_while_another_call_waits_is_not_that_calls(w, ending):
    a, b = w.sessions(2)
    a.edit(PAY)
    b.edit(CART)
    call = {"tool_name": "Bash", "tool_input": {"command": f"git commit -qm a {PAY}"}, "tool_use_id": "waits"}
    a.event("PreToolUse", **call)
    b.bash(f"git commit -qm b {CART}")
    a.event(ending, **call)
    assert b.id in a.bash("git commit --amend -m x", run=False).denial
    assert not b.bash("git commit -q --amend -m better").denial


def test_a_commit_before_a_switch_is_credited_and_the_other_branchs_tip_is_not(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.bash(f"git commit -qm a {PAY} && git checkout -q feature")
    assert not ask(b, "git commit --amend -m x").denial
    w.sh("git checkout -q main")
    assert a.id in ask(b, "git commit --amend -m x").denial


@pytest.mark.parametrize("words", ["HEAD~1 HEAD", "feature", "feature...HEAD", f"HEAD -- {CART}"])
def test_a_list_that_only_git_can_make_is_not_taken_for_an_empty_one(w, words):
    a, b = w.sessions(2)
    w.sh(f"echo x >> {CART}; git commit -qam cart; echo y >> {CART}; git add {CART}")
    a.write("src/new.py")
    assert not b.bash(f"ruff format $(git diff --name-only {words})", run=False).denial


@posix
def test_a_git_that_never_answers_costs_only_the_git_rules(tmp_path):
    w = World(tmp_path)
    try:
        a, b = w.sessions(2)
        a.edit(PAY)
        w.script("git", "sleep 600; exit")  # a wrapper, whose child keeps the pipe open
        assert PAY in b.bash(f"echo x > {PAY} && git add {PAY}", run=False).denial
        assert "gave no answer" in w.faults()[0]
    finally:
        w.close()


def test_stashes_made_while_each_others_calls_run_go_to_their_makers(w):
    a, b = w.session(), w.session(w.worktree("two"))
    a.edit(PAY)
    b.edit(CART)
    a.call("Bash", {"command": "git stash && make"}, lambda: w.sh("git stash") and b.bash("git stash"))
    assert "Yours: stash@{1}." in a.bash("git stash pop", run=False).denial
    assert not b.bash("git stash pop").denial
