"""What a session is told without being denied, and when it is told nothing."""

import os
import random
import time

import pytest
from world import CART, LINES, PAY, TAX, Reply, restore_id

posix = pytest.mark.skipif(os.name == "nt", reason="needs shell scripts as programs")


def news(agent):
    """What the agent hears at its next call."""
    return agent.read("README.md").notes


def person(w, command):
    """Runs a command outside every session, at a time that the disk tells apart from the calls around it."""

    def wait_for_the_disk_clock():
        probe, times = w.folder / "probe", set()
        while len(times) < 2:
            probe.write_bytes(b"x")
            times.add(probe.stat().st_mtime_ns)

    wait_for_the_disk_clock()
    w.sh(command)
    wait_for_the_disk_clock()


def test_a_new_session_hears_what_peers_in_its_project_hold(each_door):
    w = each_door
    a, far, gone = w.session(), w.session(cwd=w.home), w.session()
    a.edit(PAY)
    a.guard("claim", "task:menu", "--why", "new prices")
    far.write("diary.txt")
    far.guard("claim", "task:diary")
    gone.edit(CART)
    gone.end()
    briefing = w.session(cwd=w.root / "docs").heard
    assert all(part in briefing for part in (a.id, f"../{PAY}", "task:menu", "new prices"))
    assert not any(part in briefing for part in ("diary", CART, gone.id))


def test_with_nothing_held_there_is_no_briefing(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    b.read(CART)
    w.later(46)
    assert w.session().heard == ""


def test_the_briefing_comes_once_through_two_doors(w):
    w.session().edit(PAY)
    b = w.session()
    assert PAY in b.heard
    assert Reply(b.event("SessionStart", source="startup")).silent
    assert news(b) == ""


def test_the_briefing_names_services_stopped_on_purpose_for_a_day(w):
    a = w.session()
    a.bash("systemctl stop mailer", why="It sends duplicates")
    a.end()
    briefing = w.session().heard
    assert "mailer" in briefing and "It sends duplicates" in briefing
    w.later(25 * 60)
    assert w.session().heard == ""


def test_after_a_crash_the_next_session_there_gets_its_work_and_messages(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    b.guard("message", PAY, "keep the old signature")
    a.crash()
    assert w.session(cwd=w.home).heard == ""
    briefing = w.session().heard
    assert all(part in briefing for part in (a.id, PAY, "keep the old signature"))
    assert "keep the old signature" not in w.session().heard


def test_a_crash_whose_work_was_taken_over_is_no_news(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.crash()
    b.edit(PAY)
    b.end()
    assert w.session().heard == ""


def test_a_resumed_session_is_not_told_of_itself_and_gets_its_messages(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.crash()
    assert b.guard("message", a.id, "welcome back").returncode == 0
    heard = w.session(session=a.id).heard
    assert "welcome back" in heard and a.id not in heard


@pytest.mark.parametrize("at", ["prompt", "call"])
def test_a_peer_wrote_over_your_file(each_door, at):
    a, b = each_door.sessions(2)
    a.write(PAY, "first draft\n")
    b.write(PAY, "something else\n")
    b.retry()
    notes = Reply(a.event("UserPromptSubmit")).notes if at == "prompt" else a.bash("true").notes
    assert notes.count(PAY) == 1 and b.id in notes and "first draft" not in notes
    assert notes.endswith("restore " + restore_id(notes))
    assert news(a) == ""


def test_a_note_is_not_lost_beside_a_denial(w):
    a, b = w.sessions(2)
    a.write(PAY)
    b.write(PAY, "other\n")
    b.retry()
    assert a.write(PAY).denial
    news(a)
    assert a.heard.count("wrote over") == 1


def test_a_retry_that_fails_is_no_news(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    b.bash(f"false && rm {PAY}")
    assert b.retry().silent
    assert news(a) == ""


def test_committed_work_that_a_peer_replaces_is_no_loss(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.bash("git commit -qam pay")
    w.later(60)
    b.read(PAY)
    assert b.write(PAY).silent
    assert news(a) == ""


def test_a_note_goes_to_the_subagent_that_it_concerns_or_else_to_its_parent(w):
    parent, other = w.sessions(2)
    child = parent.subagent()
    for name in (PAY, CART):
        child.write(name)
    other.write(PAY, "other\n")
    other.retry()
    assert news(parent) == ""
    assert PAY in news(child)
    other.write(CART, "other\n")
    other.retry()
    child.end()
    assert CART in news(parent)


def test_only_a_claim_made_by_hand_is_said_to_lapse(w):
    a = w.session()
    a.edit(PAY)
    a.guard("claim", "task:menu", "--for", "2h")
    w.later(119)
    assert news(a) == ""
    w.later(121)
    notes = news(a)
    assert "task:menu" in notes and "lapsed" in notes and PAY not in notes
    assert news(a) == ""


@pytest.mark.parametrize("replace", ["Write", f"echo mine > {PAY}", f"rm {PAY}"])
def test_you_replaced_what_the_person_changed(w, replace):
    a = w.session()
    a.read(PAY)
    person(w, f"echo by hand >> {PAY}")
    reply = a.write(PAY) if replace == "Write" else a.bash(replace)
    assert not reply.denial and PAY in reply.notes
    assert w.guard("restore", restore_id(reply.notes)).returncode == 0
    assert w.text(PAY) == LINES + "by hand\n"


def test_a_change_by_the_person_that_you_saw_or_kept_is_no_news(w):
    a = w.session()
    for name in (PAY, CART, TAX):
        a.read(name)
    person(w, f"echo by hand | tee -a {PAY} {CART}; touch {TAX}")
    a.read(PAY)
    assert a.write(PAY).silent
    assert a.edit(CART, read=False).silent
    assert a.write(TAX).silent


def test_an_edit_in_between_does_not_show_you_what_the_person_changed(w):
    a = w.session()
    a.read(PAY)
    person(w, f"echo by hand >> {PAY}")
    a.edit(PAY, read=False)
    a.write(PAY)
    assert PAY in a.heard


@posix
@pytest.mark.parametrize("who", ["self", "subagent", "background"])
def test_a_scripts_output_is_your_own_only_if_you_ran_it_in_the_foreground(w, who):
    w.script("generate", f"echo generated > {PAY}")
    a = w.session()
    a.read(PAY)
    if who == "background":
        a.bash("generate", run=False, run_in_background=True)
        person(w, "generate")
    elif who == "subagent":
        child = a.subagent()
        child.bash("generate")
        child.end()
    else:
        a.bash("generate")
    reply = a.write(PAY)
    assert (PAY in reply.denial, PAY in reply.notes) == (who == "subagent", who == "background")
    assert reply.silent == (who == "self")


@pytest.mark.parametrize("command", ["git reset --hard", "git checkout -- .", "git clean -fd"])
def test_you_discarded_what_an_ended_session_left(w, command):
    a, b = w.sessions(2)
    a.edit(PAY, "left behind")
    a.write("src/new.py", "left behind\n")
    a.end()
    reply = b.bash(command)
    assert not reply.denial and "ended session" in reply.notes
    assert b.guard("restore", restore_id(reply.notes)).returncode == 0
    assert "left behind" in w.text(PAY) and "left behind" in w.text("src/new.py")


def test_going_on_with_what_an_ended_session_left_is_no_discard(w):
    a = w.session()
    a.edit(PAY, "left behind")
    a.edit(CART, "left behind")
    a.end()
    b = w.session()
    b.read(PAY)
    assert b.write(PAY, w.text(PAY) + "and more\n").silent
    assert b.edit(CART).silent
    assert b.bash("git stash && git stash pop").silent
    assert b.bash("git commit -qam all && git reset --hard").silent


@posix
@pytest.mark.parametrize("body", ["echo generated > F", "rm F", "echo generated > F; exit 1"])
def test_your_script_changed_what_a_peer_holds(w, body):
    w.script("generate", body.replace("F", PAY))
    a, b = w.sessions(2)
    a.write(PAY, "careful work\n")
    reply = b.bash("generate")
    assert not reply.denial and PAY in reply.notes and a.id in reply.notes
    notes = news(a)
    assert PAY in notes and b.id in notes and restore_id(notes) == restore_id(reply.notes)
    assert news(a) + news(b) == ""
    a.guard("restore", restore_id(notes))
    assert w.text(PAY) == "careful work\n"


@posix
def test_a_script_that_takes_no_line_from_the_holder_is_no_alarm(w):
    w.script("generate", f"echo generated > {PAY}; echo generated >> {CART}")
    a, b = w.sessions(2)
    a.guard("claim", PAY)
    a.edit(CART)
    assert b.bash("generate").silent
    assert news(a) == ""


@posix
def test_your_script_changed_a_held_file_in_another_checkout(w):
    w.script("generate", f"echo generated > {PAY}")
    a, b = w.session(), w.session(cwd=w.worktree("side"))
    a.write(PAY, "careful work\n")
    assert PAY in b.bash("cd ../shop && generate").notes


@posix
@pytest.mark.parametrize("how", ["edit", "script", "unfinished edit"])
def test_what_the_peer_itself_does_during_your_command_is_not_blamed_on_you(w, how):
    w.script("generate", f"echo generated >> {PAY}")
    a, b = w.sessions(2)
    a.edit(PAY)

    def meanwhile():
        person(w, "true")
        if how == "unfinished edit":
            a.event("PreToolUse", tool_name="Edit", tool_input={"file_path": str(w.root / PAY)}, tool_use_id="slow")
            w.sh("generate")
        elif how == "script":
            a.bash("generate")
        else:
            a.edit(PAY, "more")

    assert b.call("Bash", {"command": "make test"}, meanwhile).silent
    assert news(a) == a.heard == ""


@posix
def test_the_script_of_a_peer_that_began_before_yours_is_not_blamed_on_you(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    test_run = {"tool_name": "Bash", "tool_input": {"command": "make test"}, "tool_use_id": "slow"}

    def format_own_file():
        person(w, "true")
        b.event("PreToolUse", **test_run)
        person(w, f"echo formatted >> {PAY}")

    assert a.call("Bash", {"command": "make format"}, format_own_file).silent
    assert Reply(b.event("PostToolUse", **test_run)).silent
    assert news(a) == ""


def test_a_change_from_before_your_command_is_not_blamed_on_you(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    b.bash("make test", run=False)
    person(w, "git checkout .")
    assert b.bash("make test", run=False).silent
    notes = news(a)
    assert "gone" in notes and b.id not in notes


@pytest.mark.parametrize("command", ["git checkout .", f"rm {PAY}", "rm -r src", f"cp {CART} {PAY}"])
def test_your_work_is_gone(w, command):
    a = w.session()
    a.edit(PAY, "one")
    a.edit(PAY, "two")
    person(w, command)
    notes = news(a)
    assert PAY in notes and "gone" in notes and "ask" in notes
    assert news(a) == ""
    assert a.guard("restore", restore_id(notes)).returncode == 0
    assert w.text(PAY) == LINES + "one\ntwo\n"
    assert a.edit(PAY).silent


@pytest.mark.parametrize(
    "command",
    [
        "touch F",
        "chmod +x F",
        "echo more >> F",
        "sed 's/^/    /' F > formatted && mv formatted F",
        "sed 's/line 03/row three/' F > touched && mv touched F",
        "git stash && git stash pop",
        "git add F",
        "git commit -qam work",
        "git commit -qam work && git rm -q F",
        "git commit -qam work && git revert --no-edit HEAD",
        "git commit -qam work && git switch -q feature && git switch -q main",
        "echo more >> F && git commit -qam work && git checkout -q feature -- F",
    ],
)
def test_work_that_was_committed_or_merely_touched_is_no_alarm(w, command):
    a = w.session()
    a.edit(PAY)
    person(w, command.replace("F", PAY))
    assert news(a) == ""


def test_your_work_was_put_into_the_stash(w):
    a = w.session()
    a.edit(PAY)
    person(w, "git stash")
    notes = news(a)
    assert PAY in notes and "stash" in notes and " restore " not in notes
    assert news(a) == ""


def test_a_commit_of_other_files_does_not_hide_a_loss(w):
    a = w.session()
    a.edit(PAY)
    person(w, f"echo x >> {CART}; git commit -qm cart {CART}; git reset -q --hard")
    assert "gone" in news(a)


def test_work_that_was_only_staged_can_still_be_lost(w):
    a = w.session()
    a.edit(PAY)
    a.bash(f"git add {PAY}")
    person(w, "git reset -q --hard")
    assert "gone" in news(a)


@posix
@pytest.mark.parametrize("command", [f"rm {PAY}", "git checkout .", "git stash", "tidy", "mv src lib", "rm -r src"])
def test_what_you_undid_yourself_is_no_alarm(w, command):
    w.script("tidy", "git checkout -q .")
    a = w.session()
    a.edit(PAY)
    assert a.bash(command).silent
    assert news(a) == ""


def test_a_loss_among_many_files_is_found_at_once_if_new_and_in_rotation_if_old(w):
    a = w.session()
    for number in range(40):
        a.write(f"many/{number:02}.txt")
    person(w, "rm many/39.txt")
    assert "39.txt" in news(a)
    for name in ("00.txt", "20.txt"):
        person(w, f"rm many/{name}")
        assert "".join(news(a) for _ in range(10)).count(name) == 1


def test_a_loss_outside_any_repository_is_told_too(w):
    a = w.session(cwd=w.home)
    a.write("plan.md")
    person(w, "rm ~/plan.md")
    assert "plan.md" in a.bash("true").notes


def test_the_branch_changed_under_you(each_door):
    a, b = each_door.sessions(2)
    assert b.bash("git switch -q feature").silent
    notes = news(a)
    assert "main" in notes and "feature" in notes
    assert news(a) + news(b) == ""
    person(each_door, "git switch -q --detach")
    assert "feature" in news(b)


def test_a_new_commit_or_a_move_to_another_checkout_is_no_change_of_branch(w):
    a = w.session()
    person(w, "git commit -q --allow-empty -m more")
    assert news(a) == ""
    a.cwd = w.worktree("side")
    assert news(a) == ""
    assert a.bash("git switch -q --detach").silent
    assert a.bash("git commit -q --allow-empty -m detached").silent
    assert a.bash("git switch -qc topic").silent


@pytest.mark.parametrize("how", ["end", "crash", "release", "expiry"])
def test_a_file_that_you_were_denied_is_free(w, how):
    a, b, c = w.sessions(3)
    a.edit(PAY)
    assert b.edit(PAY).denial
    assert news(b) == ""
    {"end": a.end, "crash": a.crash, "release": lambda: a.guard("release"), "expiry": lambda: w.later(46)}[how]()
    notes = news(b)
    assert PAY in notes and "free" in notes
    assert news(b) + news(c) == ""


def test_a_file_is_not_free_while_a_second_holder_remains_or_once_you_took_it(w):
    a, b, c = w.sessions(3)
    a.edit(PAY)
    b.edit(PAY)
    b.retry()
    assert c.edit(PAY).denial
    a.end()
    assert news(b) + news(c) == ""
    b.end()
    assert "free" in news(c)


def test_the_same_file_is_being_changed_in_another_worktree(w):
    a, b = w.session(), w.session(cwd=w.worktree("side"))
    a.edit(PAY)
    assert b.edit(CART).silent
    reply = b.edit(PAY)
    assert not reply.denial and all(part in reply.notes for part in (PAY, a.id, "worktree"))
    assert b.edit(PAY).silent


def test_a_clone_an_ended_session_or_ones_own_other_worktree_is_no_news(w):
    w.sh("git clone -q . ../clone")
    side = w.worktree("side")
    a, b = w.sessions(2)
    a.edit(PAY)
    a.edit(CART)
    assert b.edit(f"../clone/{PAY}").silent
    assert a.edit(side / CART).silent
    a.end()
    assert b.edit(side / PAY).silent


def test_work_that_was_committed_and_packed_since_is_no_alarm(w):
    a = w.session()
    a.edit(PAY)
    w.env["GIT_COMMITTER_DATE"] = f"{int(time.time()) + 5} +0000"
    person(w, f"git commit -qam work && git gc -q && git checkout -q feature -- {PAY}")
    assert news(a) == ""


def test_both_writers_of_a_file_hear_that_it_is_gone(w):
    a, b = w.sessions(2)
    a.edit(PAY, "from a")
    b.edit(PAY, "from b")
    b.retry()
    news(a)
    person(w, "git checkout .")
    for agent in (a, b):
        assert "gone" in news(agent)
    for agent in (b, a):
        agent.guard("restore", restore_id(agent.heard))
    assert w.text(PAY) == LINES + "from a\nfrom b\n"


def test_a_file_that_two_sessions_agreed_to_share_is_not_news_at_every_edit(w):
    a, b = w.sessions(2)
    a.edit(PAY, "a0")
    for agent in (b, a):
        assert agent.edit(PAY).denial
        agent.retry()
    news(a), news(b)
    a.heard = b.heard = ""
    for number in range(3):
        b.edit(PAY, f"b{number}")
        a.edit(PAY, f"a{number}")
    assert "wrote over" not in a.heard + b.heard


def test_a_peer_that_commits_your_work_has_not_lost_it(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    b.bash("git commit -qam all")
    b.retry()
    person(w, f"git checkout -q feature -- {PAY}")
    notes = news(a)
    assert all(part in notes for part in (b.id, "committed", PAY)) and " restore " not in notes
    assert news(a) == ""


@posix
def test_a_formatter_that_a_peer_let_loose_is_no_news(w):
    w.script("ruff", f"sed 's/^/  /' {PAY} > tidy && mv tidy {PAY}")
    a, b = w.sessions(2)
    a.edit(PAY)
    assert b.bash("ruff format .").denial
    b.retry()
    assert w.text(PAY).endswith("  edited\n")
    assert news(a) + news(b) + b.heard == ""


def test_a_loss_while_your_server_runs_is_not_taken_for_yours(w):
    a = w.session()
    a.edit(PAY)
    a.bash("npm run dev", run=False, run_in_background=True)
    person(w, "git checkout .")
    assert "gone" in news(a)


def test_a_change_of_branch_while_your_server_runs_is_not_taken_for_yours(w):
    a = w.session()
    a.bash("npm run dev", run=False, run_in_background=True)
    person(w, "git switch -q feature")
    assert "feature" in news(a)


def test_a_peers_change_of_branch_during_your_command_is_not_taken_for_yours(w):
    a, b = w.sessions(2)
    assert "feature" in a.call("Bash", {"command": "make test"}, lambda: b.bash("git switch -q feature")).notes
    assert b.heard == ""


def test_a_long_queue_of_notes_arrives_whole(w):
    a, b = w.sessions(2)
    for number in range(14):
        b.rpc("tools/call", {"name": "message", "arguments": {"to": a.id, "text": f"<{number}>" + "x" * 900}})
    news(a), news(a)
    assert [a.heard.count(f"<{number}>") for number in range(14)] == [1] * 14


OWN_WORK = [
    "echo {n} >> {f}", "echo {n} > {f}", "rm -f {f}", "mv {f} {g}", "cp {f} {g}", "sed -i.bak s/1/{n}/ {f}", "cat {f}",
    "generate {f} {n}", "git add -- {f}", "git add -- {f} && git commit -qm {n} -- {f}", "git checkout -- {f}",
    "git checkout HEAD -- {f}", "git rm -qf {f}", "git mv {f} {g}", "git stash push -q -- {f} && git stash pop -q",
    "git clean -fq -- {f}", "chmod +x {f}", "echo {n} > {f}.new && mv {f}.new {f}",
]  # fmt: skip
WHOLE_CHECKOUT = [
    "git stash -u", "git stash pop", "git reset --hard", "git add -A && git commit -m {n}", "git reset HEAD~",
    "git switch -c topic{n}", "git switch feature", "git switch main", "git merge --no-edit feature", "git clean -fd",
    "git commit -a --amend -m {n}", "rm -r src; mkdir src", "git revert --no-edit HEAD", "git reset --hard HEAD~",
]  # fmt: skip


def work_at_random(w, seed, files, commands):
    """Takes the files of each agent. If a call draws a word from the guard, returns all calls so far and the reply."""
    w.script("generate", 'echo "$2" > "$1"')
    rng, steps = random.Random(seed), []
    for number in range(40):
        agent = rng.choice(list(files))
        f, g = rng.sample(files[agent], 2)
        step = rng.choice(["Write", "Read", *commands]).format(f=f, g=g, n=number)
        steps.append(f"{agent.id}: {step}" + f" {f}" * (" " not in step))
        if step == "Write":
            reply = agent.write(f, f"version {number}\n")
        else:
            reply = agent.read(f) if step == "Read" else agent.bash(step)
        if not reply.silent:
            return "\n".join([*steps, repr(reply)])
    return ""


@posix
@pytest.mark.parametrize("seed", range(2))
def test_whatever_a_session_does_alone_it_hears_nothing(w, seed):
    files = {w.session(): [PAY, CART, "src/new.py"]}
    assert work_at_random(w, seed, files, OWN_WORK + WHOLE_CHECKOUT) == ""


@posix
@pytest.mark.parametrize("seed", range(2))
def test_sessions_that_keep_to_their_own_files_hear_nothing(w, seed):
    files = {w.session(): [PAY, CART, "src/new.py"], w.session(): [TAX, "README.md", "src/other.py"]}
    assert work_at_random(w, seed, files, OWN_WORK) == ""


@pytest.mark.parametrize(("value", "alarm"), [("600", False), ("100", True)])
def test_a_person_who_changes_the_edited_value_again_has_destroyed_nothing(w, value, alarm):
    w.sh(f"echo 'retries = 100' >> {PAY}; echo 'timeout = 100' >> {PAY}; git commit -qam values")
    a = w.session()
    given = {"file_path": str(w.root / PAY), "old_string": "timeout = 100", "new_string": "timeout = 300"}
    a.call("Edit", given, lambda: w.sh(f"perl -pi -e 's/timeout = 100/timeout = 300/' {PAY}"))
    w.sh(f"perl -pi -e 's/300/{value}/' {PAY}; echo '# a remark' >> {PAY}")
    assert ("gone" in news(a)) == alarm


def test_what_a_formatter_hook_does_after_an_edit_is_the_editors_own(w):
    a, b = w.sessions(2)
    running = {"tool_name": "Bash", "tool_input": {"command": "make test"}, "tool_use_id": "tests"}
    b.event("PreToolUse", **running)
    a.edit(PAY, ends_batch=False)
    w.sh(f"echo >> {PAY}")
    a.event("PostToolBatch")
    assert not b.event("PostToolUse", **running)
    assert a.write(PAY).silent and not a.heard


@pytest.mark.parametrize("who", ["subagent", "background"])
def test_a_peers_script_is_not_blamed_for_what_the_owners_side_does(w, who):
    a, b = w.sessions(2)
    a.edit(PAY)
    mine = {"tool_name": "Bash", "tool_input": {"command": "tidy"}, "tool_use_id": "tidy"}
    theirs = {"tool_name": "Bash", "tool_input": {"command": "make test"}, "tool_use_id": "tests"}
    if who == "background":
        a.bash("tidy --watch", run=False, run_in_background=True)
    else:
        a.subagent().event("PreToolUse", **mine)
    b.event("PreToolUse", **theirs)
    w.sh(f"echo >> {PAY}")
    assert not b.event("PostToolUse", **theirs)
    assert not news(a)


def test_the_session_whose_command_switched_is_not_the_one_told(w):
    a, b = w.sessions(2)
    mine = {"tool_name": "Bash", "tool_input": {"command": "sleep 1; git switch feature"}, "tool_use_id": "switch"}
    theirs = {"tool_name": "Bash", "tool_input": {"command": "make test"}, "tool_use_id": "tests"}
    a.event("PreToolUse", **mine)
    b.event("PreToolUse", **theirs)
    w.sh("git switch -q feature")
    assert not a.event("PostToolUse", **mine)
    assert "branch changed" in b.event("PostToolUse", **theirs)


@pytest.mark.parametrize("reads_again", [False, True])
def test_a_parent_hears_when_its_subagent_replaces_work_that_it_has_not_seen(w, reads_again):
    parent = w.session()
    child = parent.subagent()
    child.read(PAY)
    parent.edit(PAY, "precious")
    if reads_again:
        child.read(PAY)
    reply = child.write(PAY)
    assert not reply.denial and reply.silent == reads_again
    assert ("restore" in news(parent)) != reads_again


def test_a_resumed_session_hears_that_its_work_was_discarded_meanwhile(w):
    a, b = w.sessions(2)
    a.edit(PAY, "precious")
    a.crash()
    b.bash("git reset -q --hard")
    w.guard("restore", restore_id(w.session(session=a.id).heard))
    assert "precious" in w.text(PAY)


def test_a_crash_is_no_news_once_its_work_is_committed(w):
    a = w.session()
    a.edit(PAY)
    a.crash()
    assert PAY in w.session().heard
    w.sh("git commit -qam done")
    assert not w.session().heard


def test_rewriting_what_an_ended_session_left_after_reading_it_is_no_news(w):
    a = w.session()
    a.edit(PAY)
    a.end()
    b = w.session()
    b.read(PAY)
    assert b.write(PAY).silent
