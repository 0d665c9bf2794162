"""Commits, branches, stash entries and processes are guarded too, and one's own pass in silence."""

import os
import shlex
import subprocess
import sys

import pytest
from test_git import ask, named
from test_sharing import follow, run_as, shell_of
from world import CART, LINES, PAY, TAX, Agent, World, restore_id

posix = pytest.mark.skipif(os.name == "nt", reason="needs shell scripts as programs, or the process table")


def commands(text):
    return pytest.mark.parametrize("command", [line.strip() for line in text.strip().splitlines()])


def short(w, revision):
    return w.sh(f"git rev-parse {revision}").stdout[:7]


def commits(agent, name, then="true"):
    agent.edit(name)
    reply, done = run_as(agent, f"git commit -qm work {name} && {then}")
    assert not reply.denial and done.returncode == 0, (reply, done)


def with_remote(w):
    w.sh("git init -q --bare ../origin && git remote add origin ../origin && git push -qu origin main")


# Commits and branches


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The caller and a peer each have a worktree. The peer made `merged`, which is in main, then `parked`, and then
    `theirs`, which it has checked out. The caller's `mine` forked before all that. All but `parked` is pushed."""
    w = World(tmp_path_factory.mktemp("history"))
    with_remote(w)
    me, peer = w.session(w.worktree("mine")), w.session(w.worktree("merged"))
    commits(me, CART, "git branch old")
    commits(me, CART, "git push -qu origin mine old")
    commits(peer, PAY, "git switch -qc parked")
    w.sh("git merge -q merged && git push -q origin main merged")
    commits(peer, TAX, "git switch -qc theirs main")
    commits(peer, "README.md", "git push -q origin theirs")
    w.later(60)
    me.read(CART)
    yield me, peer
    w.close()
    assert w.faults() == []


@pytest.mark.parametrize(
    "command, branch",
    [
        ("git branch -D parked", "parked"),
        ("git branch --delete --force old parked", "parked"),
        ("git branch -D $(git branch --list 'p*')", "parked"),
        ("git branch -f parked main", "parked"),
        ("git branch -M old parked", "parked"),
        ("git checkout -B parked", "parked"),
        ("git switch -C parked main", "parked"),
        ("git update-ref refs/heads/parked main", "parked"),
        ("git update-ref -d refs/heads/parked", "parked"),
        ("git push -f origin HEAD:main", "main"),
        ("git push --force-with-lease origin mine:theirs", "theirs"),
        ("git push --force-with-lease=theirs origin mine:theirs", "theirs"),
        ("git push origin +mine:refs/heads/theirs", "theirs"),
        ("git -C ../shop reset --hard HEAD~", "main"),
        ("cd ../shop && git commit --amend -m better", "main"),
        ("git -C ../merged reset --keep main", "theirs"),
        ("git reset --soft origin/main && git commit -m squashed", "main"),
        ("git reset main", "main"),
        ("cd ../shop && git reset --soft $(git merge-base HEAD mine)", "main"),
        ("cd ../shop && git reset --hard $(git rev-parse HEAD~1)", "main"),
        ("git merge parked && git -C ../shop reset --hard HEAD~", "main"),
        ("git switch -q --detach main && git merge old && git reset --hard HEAD~", "main"),
        ("rtk git branch -D parked", "parked"),
    ],
)
def test_losing_a_peers_commit_is_denied_once_from_any_worktree(history, command, branch):
    me, peer = history
    caller = me.subagent()
    denial = caller.bash(command, run=False).denial
    assert peer.id in denial and short(me.world, branch) in denial
    assert not caller.retry().denial
    caller.end()


@commands("""
    git commit --amend -m better
    git reset --hard HEAD~2
    git reset --soft HEAD~2 && git commit -m squashed
    git reset --soft $(git merge-base HEAD main) && git commit -m squashed
    git reset --hard origin/main
    git rebase main && git push --force-with-lease
    git rebase -i HEAD~2
    git merge main
    git merge parked && git branch -D parked
    git rebase origin/main && git push -f origin HEAD:main
    git merge main && git reset --soft main && git commit -m squashed
    git push -f origin $(git branch --show-current)
    git push -f
    git push -f origin old:mine
    git push origin HEAD:main
    git push -f --dry-run origin HEAD:main
    git push origin --delete old
    git push origin --delete merged
    git branch -D old
    git branch -D merged
    git branch -d parked
    git branch -f merged parked
    git branch -f old main
    git branch -m old older
    git checkout -B old
    git update-ref refs/heads/new parked
    git update-ref refs/notes/x main
""")
def test_ones_own_history_and_merged_branches_pass_in_silence(history, command):
    caller = history[0].subagent()
    assert caller.bash(command, run=False).silent
    caller.end()


@commands("""
    git update-ref refs/heads/side main
    git checkout -B side main
    git update-ref -d refs/heads/side
""")
def test_a_branch_that_a_peer_has_checked_out_elsewhere_is_not_moved(w, command):
    a, b = w.session(w.worktree("side")), w.session()
    w.sh("git commit -q --allow-empty -m later")
    denial = ask(b, command).denial
    assert a.id in denial and '"side"' in denial
    a.end()
    assert ask(b, command).silent


def test_a_forced_push_is_denied_until_the_peers_commit_is_in_it(w):
    with_remote(w)
    a, b = w.session(w.worktree("a")), w.session(w.worktree("b"))
    commits(a, PAY, "git push -q origin HEAD:main")
    commits(b, CART)
    assert short(w, "a") in b.bash("git push -f origin HEAD:main").denial
    assert b.bash("git rebase -q origin/main").silent
    assert ask(b, "git push -f origin HEAD:main").silent


def test_a_branch_may_go_while_one_copy_of_it_is_left(w):
    with_remote(w)
    a, b = w.session(w.worktree("topic")), w.session()
    commits(a, PAY, "git push -q origin topic && git switch -q --detach")
    assert ask(b, "git branch -D topic").silent and ask(b, "git push origin :topic").silent
    w.sh("git branch -D topic")
    assert a.id in ask(b, "git push origin --delete topic").denial
    w.sh("git branch topic origin/topic")
    assert a.id in ask(b, "git push origin :topic && git branch -D topic").denial


def test_a_peers_commit_is_still_its_own_after_it_rebased_it(w):
    a, b = w.session(w.worktree("side")), w.session()
    commits(a, PAY)
    w.sh("git commit -q --allow-empty -m later")
    a.bash("git rebase -q main && git switch -q --detach")
    assert a.id in b.bash("git branch -D side").denial


def test_a_commit_that_a_peer_rebased_stays_its_makers(w):
    w.sh(f"git switch -q feature && echo more >> {TAX} && git commit -qam more && git switch -q main")
    a, b = w.sessions(2)
    commits(a, PAY)
    b.insist(b.bash("git pull -q --rebase . feature"))
    assert a.id in b.bash("git commit --amend -m better", run=False).denial
    assert not a.bash("git commit --amend -m better", run=False).denial


def test_a_forced_push_of_the_branch_that_git_names_is_judged(w):
    with_remote(w)
    a, b = w.session(w.worktree("side")), w.session()
    commits(a, PAY, "git push -q origin HEAD:main")
    assert a.id in ask(b, "git push -f origin $(git branch --show-current)").denial


@pytest.mark.parametrize(
    "command, denied",
    [
        ("git fetch origin pull/7/head:pr7 && git checkout pr7", True),
        ("git branch topic && git checkout topic", True),
        ("git fetch && git checkout FETCH_HEAD", True),
        ("gh -R dev/shop pr checkout 7", True),
        ("direnv exec . git stash", True),
        ('git rm -rf "$FOLDER"', True),
        ("git add -A && git reset docs && git commit -m all", True),
        (f"git fetch && git checkout {CART}", False),
        ("git switch main || git switch -c main", False),
        ('git checkout "$(git branch --show-current)"', False),
        (f"git add -A && git reset {PAY} && git commit -m mine", False),
    ],
)
def test_a_git_command_is_judged_after_those_before_it(w, command, denied):
    a = w.session()
    a.edit(PAY)
    assert bool(ask(a, command).denial) == denied


def test_a_worktree_inside_the_checkout_is_out_of_reach_of_its_stash(w):
    w.sh("git worktree add -q .claude/worktrees/side -b side")
    a, b = w.session(w.root / ".claude/worktrees/side"), w.session()
    a.edit(PAY)
    assert ask(b, "git stash -u").silent and ask(b, "git add -A").silent
    assert a.id in ask(b, "git clean -ffd").denial


def test_ones_own_switch_is_no_news_though_the_call_went_on_elsewhere(w):
    w.worktree("side")
    assert w.session().bash("git switch -q feature && git -C ../side stash").silent


def test_a_squash_onto_a_commit_of_nobodys_passes(w):
    a, b = w.session(), w.session(w.worktree("side"))
    a.read(PAY)
    w.sh(f"echo person >> {TAX}; git commit -qam person")
    commits(b, CART)
    assert b.bash("git reset --soft main").silent


@pytest.mark.parametrize("minutes, uncommitted, denied", [(40, False, True), (50, False, False), (600, True, True)])
def test_finished_work_does_not_pin_the_branch(w, minutes, uncommitted, denied):
    a, b = w.sessions(2)
    a.edit(PAY) if uncommitted else commits(a, PAY)
    w.later(minutes)
    a.read(CART)
    assert bool(b.bash("git switch feature").denial) == denied


def test_exit_worktree_does_not_remove_one_in_which_a_peer_works(w):
    side = w.worktree("side")
    a, b = w.session(side), w.session(side)
    a.read(PAY)
    assert b.call("ExitWorktree", {"action": "keep"}).silent
    assert a.id in b.call("ExitWorktree", {"action": "remove"}).denial


# News


@commands("""
    git commit -qam work
    git push -q origin HEAD
    collision-guard commit -m work
""")
def test_a_change_of_branch_stops_the_next_commit_or_push_once(each_door, command):
    a = each_door.session()
    a.edit(PAY)
    each_door.sh("git switch -q feature")
    reply = a.bash(command, run=False)
    assert all(part in reply.denial.splitlines()[0] for part in ("nothing ran", '"main"', '"feature"'))
    assert not reply.notes and a.retry().silent


def test_news_that_was_heard_or_is_ones_own_doing_stops_nothing(w):
    a = w.session()
    a.edit(PAY)
    w.sh("git switch -q feature")
    assert "branch" in a.read(CART).notes
    assert a.bash("git commit -qam work").silent
    assert a.bash("git switch -qc topic").silent
    assert a.bash("git commit -q --allow-empty -m more").silent
    w.sh("git commit -q --allow-empty -m person")
    assert a.bash("git commit -q --allow-empty -m more").silent


def test_a_loss_stops_the_commit_that_would_lack_the_work(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.edit(CART)
    b.insist(b.bash(f"git checkout -- {PAY}"))
    denial = a.bash("git commit -qam work").denial
    assert PAY in denial.splitlines()[0] and b.id in denial
    follow(a, denial, "restore")
    assert a.bash("git commit -qam work").silent
    assert w.sh(f"git show HEAD:{PAY}").stdout == LINES + "edited\n"


def test_news_covers_the_rest_of_its_batch_and_comes_with_the_other_reasons(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    b.edit(CART)
    w.sh("git switch -q feature")
    denial = b.call("Bash", {"command": "git commit -am all"}, ends_batch=False).denial
    assert PAY in denial and '"feature"' in denial
    assert b.bash("git push", run=False).denial
    assert not b.bash("git commit -am all && git push", run=False).denial


# What a denial lets through


@commands("""
    git stash && git worktree add ../side -b side && cd ../side && git stash pop
    collision-guard commit -m mine && git switch feature
    collision-guard undo src/cart.py && git stash
    collision-guard wait src/tax.py; git commit -am all
""")
def test_the_retry_goes_through_though_the_call_also_takes_a_way_on(w, command):
    a, b = w.sessions(2)
    a.edit(PAY)
    b.edit(CART)
    assert b.bash(command, run=False).denial
    assert not b.retry().denial


def test_the_offered_worktree_is_made_from_outside_the_checkout_too(w):
    a, b = w.session(), w.session(w.folder)
    a.edit(PAY)
    follow(b, b.bash("cd shop && git stash").denial, "worktree")
    assert len(list(w.folder.glob("shop-*/.git"))) == 1


def test_during_a_merge_no_commit_is_offered_that_would_refuse(w):
    w.sh(f"git switch -q feature && echo one >> {CART} && git commit -qam one && git switch -q main")
    w.sh(f"echo two >> {CART} && git commit -qam two")
    a, b = w.sessions(2)
    a.edit(PAY)
    b.bash("git merge feature")
    denial = b.bash("git add -A && git commit --no-edit").denial
    assert "by name" in denial and "commit -m" not in denial


def test_a_file_that_a_git_command_was_denied_is_said_to_be_free(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    assert b.bash(f"git rm -f {PAY}").denial
    a.bash("git commit -qam done")
    assert "now free" in b.read(CART).notes


@commands("""
    HUSKY=0 git commit -m mine src/cart.py
    git -c core.hooksPath=/dev/null commit -m mine src/cart.py
""")
def test_a_commit_with_its_hooks_turned_off_sets_nothing_aside(w, command):
    w.sh("mkdir .git/hooks && echo 'npx lint-staged' > .git/hooks/pre-commit")
    a, b = w.sessions(2)
    a.edit(PAY)
    b.edit(CART)
    assert b.bash(command, run=False).silent
    assert b.bash("git commit -m mine src/cart.py", run=False).denial


def test_a_denial_lets_only_the_same_subcommand_through(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    for command in ("git stash", "git reset --hard", "git checkout -- .", "git restore src", "git add -A"):
        assert PAY in b.bash(command, run=False).denial
    assert not b.bash("git commit -am all", run=False).denial
    assert not b.bash("git stash push -m aside", run=False).denial


@pytest.mark.parametrize("minutes, denied", [(9, False), (11, True)])
def test_a_denial_lets_it_through_for_ten_minutes(w, minutes, denied):
    a, b = w.sessions(2)
    a.edit(PAY)
    assert b.bash("git reset --hard").denial
    w.later(minutes)
    assert bool(b.bash("git reset --hard", run=False).denial) == denied
    assert not b.retry().denial


@pytest.mark.parametrize(
    "command, verb", [("git commit -am all", "commit"), ("git reset --hard", "undo"), ("git stash", "worktree")]
)
def test_an_agent_that_takes_the_way_on_is_still_guarded(w, command, verb):
    a, b = w.sessions(2)
    a.edit(PAY)
    for _ in range(3):
        b.edit(CART)
        denial = b.bash(command).denial
        assert PAY in denial
        follow(b, denial, verb)
    assert b.bash(command, run=False).denial and not b.retry().denial


@commands("""
    git stash
    git reset --hard
    git checkout -- .
    git clean -fd
""")
def test_a_subagents_discard_is_checked_against_its_parents_work(w, command):
    parent = w.session()
    parent.edit(PAY)
    parent.write("new.py")
    child = parent.subagent()
    child.edit(CART)
    assert named(child.bash(command).denial, [PAY, CART, "new.py"]) == ["new.py" if "clean" in command else PAY]
    assert child.bash(f"git checkout -- {CART}").silent


# Configuration and wrappers


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    """A peer has changed one file. The upstream branch has changed another."""
    w = World(tmp_path_factory.mktemp("configured"))
    w.sh(f"""set -e
        git switch -q feature; echo x >> {TAX}; git commit -qam tax; git switch -q main; git branch -qu feature
        git config alias.nuke 'reset --hard'; git config alias.co checkout; git config alias.again nuke
        git config --global alias.wip '!git add -A && git commit -m wip'; git config alias.st status
        git config alias.drop '!f() {{ git checkout -- "$@"; }}; f'; git config alias.loop loop
        git config alias.log 'reset --hard'; git config alias.up 'pull --rebase'; git config rebase.autoStash true
    """)
    peer = w.session()
    peer.edit(PAY)
    yield peer
    w.close()
    assert w.faults() == []


@commands("""
    git nuke
    git again
    git co -- src
    git wip
    git drop src/pay.py
    git -C docs drop src/pay.py
    git -c alias.x=stash x
    git up
    git pull -r
    git -c pull.rebase=true pull
    git -c pull.rebase=merges pull
    git -c merge.autoStash=true merge
    git -c merge.autoStash=true pull --no-rebase
    git rebase
    rtk git stash
    rtk proxy git reset --hard
    mise exec -- git reset --hard
    mise x node@22 -- git commit -am all
    gh pr checkout 7 --force
    prek run
    pnpm exec lint-staged
    git checkout -- "$(cat list)"
    git restore $UNKNOWN
""")
def test_aliases_settings_and_wrappers_are_seen_through(configured, command):
    assert PAY in ask(configured, command).denial


@commands("""
    git st
    git log
    git loop
    git co -- docs
    git drop docs
    git unknown
    git pull
    git merge
    git pull --rebase --no-autostash
    git -c rebase.autoStash=false pull -r
    rtk git status
    rtk gain
    mise exec -- git diff
    gh pr view 7
    gh pr diff 7
    pre-commit install
    pre-commit run --files README.md
""")
def test_harmless_ones_pass_in_silence(configured, command):
    assert ask(configured, command).silent


@commands("""
    gh pr checkout 7
    gh pr checkout feature
    gh pr checkout https://example.invalid/shop/pull/7 -b review
    rtk gh pr checkout 7
    git co feature
""")
def test_checking_out_a_pull_request_moves_head(configured, command):
    assert "HEAD" in ask(configured, command).denial


@posix
@pytest.mark.parametrize(
    "text, option, denied",
    [
        ("npx lint-staged", "", True),
        ("npm run staged", "", True),
        ("exec pre-commit run", "", True),
        ("npx lint-staged", "--no-verify", False),
        ("# npx lint-staged\\nnpm test", "", False),
    ],
)
def test_a_commit_whose_hook_sets_changes_aside_is_denied(w, text, option, denied):
    (w.root / "package.json").write_text('{"scripts": {\n"staged": "lint-staged",\n"test": "jest"\n}}')
    w.sh(f"git add .; git commit -qm scripts; mkdir .git/hooks; printf '#!/bin/sh\\n{text}\\n' > .git/hooks/pre-commit")
    w.sh("chmod +x .git/hooks/pre-commit")
    a, b = w.sessions(2)
    b.edit(CART)
    assert b.bash(f"git commit -m cart {CART}", run=False).silent
    a.edit(PAY)
    assert (PAY in b.bash(f"git commit {option} -m cart {CART}", run=False).denial) == denied


def test_work_in_a_submodule_is_at_stake_only_when_git_goes_into_it(w):
    w.sh("git clone -q . ../lib; git -c protocol.file.allow=always submodule -q add ../lib 'the lib'")
    w.sh("git commit -qm lib")
    a = w.session()
    a.edit(f"the lib/{PAY}")
    for command, denied in [
        ("git submodule update --init --force", True),
        ("git submodule deinit -f 'the lib'", True),
        ("git reset --hard --recurse-submodules", True),
        ("git -c submodule.recurse=true checkout .", True),
        ("git -C 'the lib' stash", True),
        ("git submodule update --init", False),
        ("git submodule update --force docs", False),
        ("git submodule foreach git status", False),
        ("git reset --hard", False),
        ("git -c submodule.recurse=true reset --hard --no-recurse-submodules", False),
        ("git commit -am all", False),
        ("git submodule foreach git reset --hard", True),
        ("git submodule foreach --recursive 'git clean -fd && git checkout .'", True),
    ]:
        assert ("pay.py" in ask(a, command).denial) == denied, command


def test_a_compose_project_goes_by_the_name_in_its_file(w):
    side, other = w.worktree("side"), w.worktree("other")
    for folder, name in (w.root, "store"), (side, '"store"  # shared'), (other, "elsewhere"):
        (folder / "compose.yaml").write_text(f"services:\n  db:\n    name: inner\nname: {name}\n")
    a, b, c = w.session(), w.session(side), w.session(other)
    a.bash("docker compose stop db", "Restoring a dump", run=False)
    assert c.bash("docker compose up -d", run=False).silent
    assert b.bash("docker compose -p own up -d", run=False).silent
    assert "Restoring a dump" in b.bash("docker compose up -d", run=False).denial


# Sequence numbers


@pytest.mark.parametrize("apart", [False, True], ids=["one checkout", "two worktrees"])
def test_a_new_file_with_the_number_of_a_peers_new_file_gets_one_note(w, apart):
    a, b = w.session(), w.session(w.worktree("side") if apart else None)
    a.write("db/0042_orders.sql")
    reply = b.write("db/0042_users.sql")
    assert not reply.denial and all(part in reply.notes for part in ("0042_users.sql", "0042_orders.sql", a.id))
    assert b.edit("db/0042_users.sql").silent
    for name in ("db/0043_tax.sql", "docs/0042_users.md", "db/old/0042_users.sql"):
        assert b.write(name).silent
    assert a.write("db/0044_up.sql").silent and a.write("db/0044_down.sql").silent


def test_a_number_clashes_with_what_a_peer_committed_on_its_own_branch(w):
    a, b = w.session(), w.session(w.worktree("side"))
    a.write("db/0042_orders.sql")
    a.bash("git add db && git commit -qm orders")
    assert "0042_orders.sql" in b.write("db/0042_users.sql").notes


def test_a_date_is_no_sequence_number(w):
    a, b = w.sessions(2)
    for prefix in ("2025-01-31-", "20250131_"):
        a.write(f"posts/{prefix}one.md")
        assert b.write(f"posts/{prefix}two.md").silent


# Stash entries


@pytest.fixture
def stashed(w):
    a, b = w.session(), w.session(w.worktree("side"))
    a.edit(PAY, "precious")
    assert a.bash("git stash -q").silent
    return a, b


@commands("""
    git stash pop stash
    git stash drop refs/stash@{0}
    git stash && make test; git stash pop
""")
def test_a_peers_entry_is_guarded_under_any_name_and_after_a_stash_of_nothing(stashed, command):
    assert stashed[0].id in stashed[1].bash(command, run=False).denial


def test_a_pop_after_a_stash_of_what_a_script_changed_is_ones_own(stashed):
    assert stashed[1].bash("make && git stash && git stash pop", run=False).silent


def test_a_writer_is_told_that_a_peer_took_its_stash_entry(w, stashed):
    a, b = stashed
    assert b.bash("git stash pop").denial and not b.retry().denial
    notes = a.read(CART).notes
    assert b.id in notes and "stash" in notes and a.read(CART).silent


@commands("""
    git stash drop
    git stash clear
""")
def test_a_stash_entry_that_a_peer_dropped_can_be_had_back(w, stashed, command):
    a, b = stashed
    assert b.bash(command).denial and not b.retry().denial
    notes = a.read(CART).notes
    assert b.id in notes and restore_id(notes) == restore_id(b.heard)
    w.sh("git gc -q --prune=now")
    follow(a, notes, "restore")
    assert w.text(PAY) == LINES + "precious\n" and "+precious" in a.guard("diff").stdout


@commands("""
    git stash pop
    git stash drop
    git stash apply && git stash drop
""")
def test_a_writer_that_takes_its_own_entry_is_told_nothing(stashed, command):
    a, b = stashed
    assert a.bash(command).silent and a.read(CART).silent and b.read(CART).silent


def test_an_entry_that_the_person_dropped_is_to_be_asked_about(w, stashed):
    w.sh("git stash drop")
    notes = stashed[0].read(CART).notes
    assert "ask" in notes and restore_id(notes)


# Processes. No kill here is ever run: the guard is only asked about it.

SERVER = "import socket; s = socket.create_server(('127.0.0.1', 0)); print(s.getsockname()[1], flush=True); input()"


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    """A peer, and the pid, port and name of a server that was started from its shell."""
    w = World(tmp_path_factory.mktemp("serving"))
    peer, name, pipe = w.session(), f"srv{os.getpid()}", subprocess.PIPE
    (w.tools / name).symlink_to(os.path.realpath(sys.executable))
    words = [w.tools / name, "-IS", "-c", SERVER, f"--site=shop{os.getpid()}"]
    with subprocess.Popen(words, env=shell_of(peer), stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as server:
        port = int(server.stdout.readline())
        yield peer, {"pid": server.pid, "port": port, "name": name, "site": f"shop{os.getpid()}"}
        assert server.poll() is None
    w.close()
    assert w.faults() == []


linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows whose an orphaned process is")


@linux
@commands("""
    kill {pid}
    kill -9 {pid} 2> /dev/null || true
    kill -s TERM {pid}
    PID={pid}; kill $PID
    pkill {name}
    pkill -9 -f 'site={site}'
    killall -KILL {name}
    kill $(pgrep -f {site})
    pgrep {name} | xargs kill
    ps aux | grep {site} | grep -v grep | awk '{{print $2}}' | xargs kill -9
    kill -9 $(lsof -ti:{port})
    lsof -t -i :{port} | xargs -r kill
    for p in $(lsof -ti tcp:{port} -sTCP:LISTEN); do kill $p; done
    fuser -k {port}/tcp
    npx kill-port {port}
    lsof -ti :{port} | head -1 | xargs kill
    PID=$(lsof -ti:{port} || true); [ -n "$PID" ] && kill -9 "$PID"
    ps -ef | grep -v grep | grep '{site}\\|none' | tr -s ' ' | cut -d' ' -f2 | xargs kill
""")
def test_a_kill_that_would_reach_a_peers_process_is_denied_once(serving, command):
    peer, server = serving
    caller = peer.world.session()
    first_line = caller.bash(command.format(**server), run=False).denial.partition("\n")[0]
    assert peer.id in first_line and str(server["pid"]) in first_line
    assert not caller.retry().denial and not caller.bash(f"kill {server['pid']}", run=False).denial
    caller.end()


@linux
@commands("""
    kill -0 {pid}
    kill -l
    kill %1
    kill $!
    pkill {site}
    pkill -x srv
    pkill -f {site}-other
    pkill -P $$ {name}
    killall {name}x
    pgrep {name}
    lsof -ti:{port}
    fuser {port}/tcp
    echo kill {pid}
    ps aux | grep {name} | grep none{site} | awk '{{print $2}}' | xargs kill
    ps aux | grep {name} | grep -v {site} | awk '{{print $2}}' | xargs kill
    ps aux | grep -v grep | awk '/none{site}/ {{print $2}}' | xargs kill
""")
def test_a_command_that_kills_nothing_of_a_peers_passes_in_silence(serving, command):
    peer, server = serving
    assert ask(peer, command.format(**server)).silent


@linux
def test_ones_own_process_and_one_of_nobodys_may_be_killed(serving):
    peer, server = serving
    assert peer.bash(f"kill {server['pid']}", run=False).silent
    assert peer.subagent().bash(f"pkill {server['name']}", run=False).silent
    with subprocess.Popen([sys.executable, "-c", "open(0).read()"], env=peer.world.env, stdin=subprocess.PIPE) as other:
        assert ask(peer, f"kill {other.pid}").silent


@linux
def test_each_process_is_denied_apart_and_none_after_its_session_has_ended(w):
    a, b = w.sessions(2)
    for ended in (False, False, True):
        with subprocess.Popen(["cat"], env=shell_of(a), stdin=subprocess.PIPE) as process:
            if ended:
                a.end()
            assert bool(b.bash(f"kill {process.pid}", run=False).denial) != ended


@posix
def test_a_peers_host_and_a_port_that_it_claimed_are_guarded_without_running_the_command(w):
    for name in ("lsof", "fuser", "pgrep", "pkill", "npx"):
        w.script(name, f"touch {shlex.quote(str(w.folder / 'ran'))}")
    a, b = w.sessions(2)
    a.guard("claim", "port:45872", "--why", "the demo")
    assert a.id in b.bash(f"kill {a.host.pid}", run=False).denial
    assert "the demo" in b.bash("kill $(lsof -ti:45872)", run=False).denial
    assert a.bash("fuser -k 45872/tcp", run=False).silent
    assert not (w.folder / "ran").exists()


# A slow git


@posix
def test_when_git_does_not_answer_a_discard_is_judged_from_the_ledger(rough):
    a, b = rough.sessions(2)
    a.edit(PAY)
    rough.script("git", "exec sleep 60")
    assert PAY in b.bash("git reset --hard", run=False).denial
    (rough.tools / "git").unlink()
    assert not b.bash("git reset --hard").denial
    assert a.guard("restore", restore_id(a.read(CART).notes)).returncode == 0
    assert rough.text(PAY) == LINES + "edited\n"


@posix
def test_when_git_fails_at_once_a_discard_is_judged_from_the_ledger(rough):
    a, b = rough.sessions(2)
    a.edit(PAY)
    (rough.root / ".git/index").write_bytes(b"not an index")
    assert a.id in b.bash("git reset --hard", run=False).denial
    done = a.guard("commit", "-m", "mine")
    assert done.returncode == 1 and "git fails" in done.stderr


@linux
def test_a_process_that_was_started_before_a_clear_is_the_new_sessions(w):
    a, b = w.sessions(2)
    with subprocess.Popen(["cat"], env=shell_of(a), stdin=subprocess.PIPE) as process:
        a.event("SessionEnd", reason="clear")
        heir = Agent(w, a.host, "after-clear", a.cwd)
        heir.event("SessionStart", source="clear")
        assert heir.id in b.bash(f"kill {process.pid}", run=False).denial
        assert heir.bash(f"kill {process.pid}", run=False).silent


@commands("""
    npm create vite web && cd web && npm install axios
    npm install --location=global prettier
    yarn install --mode skip-build
    ruff check --fix --cache-dir src docs
""")
def test_a_command_that_leaves_the_manifest_and_the_source_alone_passes(w, command):
    a = w.session()
    a.write("package.json", "{}")
    a.edit(PAY)
    assert ask(a, command).silent
    assert ask(a, "npm install axios").denial


def test_a_branch_that_only_the_remote_has_is_known_as_one(w):
    with_remote(w)
    w.sh("git push -q origin main:topic")
    a = w.session()
    a.edit(PAY)
    assert "move HEAD" in ask(a, "git checkout topic").denial
    assert ask(a, "git checkout no-such-thing").silent


@commands("""
    git diff --output=src/pay.py
    cd docs && rm "$(git rev-parse --show-toplevel)/src/pay.py"
    cp -r large/. src
""")
def test_a_held_file_is_found_behind_git_and_in_a_large_copy(w, command):
    (w.root / "large").mkdir()
    for name in ["pay.py", *map(str, range(250))]:
        (w.root / "large" / name).write_text("old")
    a = w.session()
    a.edit(PAY)
    assert a.id in ask(a, command).denial


def test_a_patch_that_spells_an_accent_in_octal_names_the_file(w):
    a = w.session()
    a.edit("docs/café.md")
    w.sh("git diff > ../change.patch")
    assert "\\303" in (w.folder / "change.patch").read_text()
    assert a.id in ask(a, "git apply -R ../change.patch").denial


def test_a_discard_in_a_folder_that_cannot_be_told_is_logged_as_unchecked(rough):
    a = rough.session()
    a.edit(PAY)
    assert not ask(a, "git --git-dir=../other/.git reset --hard").denial
    assert "is not known" in "".join(rough.faults())


def test_in_the_sandbox_tmpdir_is_not_taken_for_the_guards(w):
    w.env["TMPDIR"] = str(w.root / "src")
    a = w.session()
    a.edit(PAY)
    assert ask(a, 'echo x > "$TMPDIR/pay.py"').denial
    (w.root / ".claude").mkdir()
    (w.root / ".claude/settings.json").write_text('{"sandbox": {"enabled": true}}')
    assert ask(a, 'echo x > "$TMPDIR/pay.py"').silent


@linux
def test_a_kill_by_a_pattern_that_is_none_passes_and_powershell_kills_by_pid(serving):
    peer, server = serving
    assert ask(peer, "pkill -f '['").silent
    assert ask(peer, f"ps aux | grep {server['site']} | grep -v $$ | cut -c1-9 | xargs kill").denial
    assert peer.world.session().call("PowerShell", {"command": f"Stop-Process -Id {server['pid']}"}).denial
