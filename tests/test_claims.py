"""Who holds a file, for how long, and what the next writer is told."""

import json
import os
import re
import unicodedata
from concurrent.futures import ThreadPoolExecutor

import pytest
from mishaps import alter_ledger
from world import CART, LINES, PAY, TAX, Agent, Reply, restore_id

posix = pytest.mark.skipif(os.name == "nt", reason="needs symlinks, devices or POSIX processes")


def fields(tool, number, **given):
    return {"tool_name": tool, "tool_input": given, "tool_use_id": f"by-hand-{number}"}


def begin_write(agent, name):
    """Sends only the event that comes before a Write."""
    given = fields("Write", next(agent.world.numbers), file_path=str(agent.cwd / name), content="new\n")
    return Reply(agent.event("PreToolUse", **given))


def stranger(agent):
    """A new session in the same process, which is cheap to make and has been told nothing."""
    return Agent(agent.world, agent.host, f"stranger-{next(agent.world.numbers)}", agent.cwd)


def test_a_session_alone_hears_nothing(each_door):
    alone = each_door.session()
    replies = [alone.edit(PAY), alone.write(PAY), alone.write("src/new.py"), alone.bash(f"rm {CART}; echo x > {TAX}")]
    assert [reply for reply in replies if not reply.silent] == []
    assert alone.heard == ""


def test_a_held_file_is_denied_once_and_other_files_are_not(each_door):
    a, b = each_door.sessions(2)
    a.edit(PAY, "from a")
    assert b.edit(CART).silent
    assert PAY in b.edit(PAY, "from b").denial
    assert each_door.text(PAY) == LINES + "from a\n"
    assert not b.retry().denial
    assert each_door.text(PAY) == LINES + "from a\nfrom b\n"


def test_what_a_denial_says(w):
    a, b = w.session(), w.session(cwd=w.root / "docs")
    a.write(PAY, "API_TOKEN = 'hunter2'\n")
    a.edit(CART)
    w.later(7)
    denial = b.bash(f"echo distinctive_word >> ../{PAY}; echo more >> ../{TAX}").denial
    for part in ("nothing ran", f'"../{PAY}"', "Claude Code", a.id, "7 minutes", "message", "repeat the call"):
        assert part in denial
    for part in ("hunter2", "distinctive_word", "cart.py", "tax.py", str(w.root)):
        assert part not in denial
    assert len(denial) < 600


def test_a_denial_names_ten_files_and_one_retry_covers_all(w):
    a, b = w.sessions(2)
    names = " ".join(f"part{number:02}.txt" for number in range(14))
    a.bash(f"echo a | tee {names}")
    denial = b.bash(f"echo b | tee {names}").denial
    assert len(set(re.findall(r"part\d\d", denial))) == 10
    assert "4 more" in denial
    assert not b.retry().denial


def test_one_denial_names_every_holder(w):
    a, b, c = w.sessions(3)
    a.edit(PAY)
    b.edit(CART)
    denial = c.bash(f"echo x | tee -a {PAY} {CART}").denial
    assert all(part in denial for part in (a.id, b.id, PAY, CART))
    assert not c.retry().denial


def test_the_holder_is_named_as_the_host_names_it(w):
    a, b = w.sessions(2)
    card = w.home / f".claude/sessions/{a.host.pid}.json"
    card.parent.mkdir(parents=True)
    a.edit(PAY)
    card.write_text(json.dumps({"name": "payments-fix", "sessionId": a.id}))
    assert "payments-fix" in b.edit(PAY).denial
    card.write_text(json.dumps({"name": "somebody-else", "sessionId": "another"}))
    assert "somebody-else" not in stranger(b).edit(PAY).denial


def test_every_kind_of_write_meets_the_claim(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    path = str(w.root / PAY)
    commands = ["echo x > F", "echo x >> F", "sed -i s/a/b/ F", "rm F", "mv F moved.py", "cp README.md F", "rm 'F'"]
    calls = [("Bash", {"command": text.replace("F", PAY)}) for text in [*commands, "rm -rf src", "ruff format ."]]
    calls += [
        ("Write", {"file_path": path, "content": ""}),
        ("MultiEdit", {"file_path": path, "edits": []}),
        ("NotebookEdit", {"notebook_path": path}),
        ("Monitor", {"command": f"date >> {PAY}"}),
        ("mcp__files__write_file", {"path": path, "content": ""}),
    ]
    assert [call for call in calls if PAY not in stranger(b).call(*call).denial] == []


def test_reading_or_mentioning_a_held_file_passes_and_claims_nothing(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    commands = ["cat F", "head F", "sed -n 1p F", "wc F", "grep x F", "ls F", "echo 'rm F'", "cp F copy.py", "# rm F"]
    for name in (PAY, CART):
        assert [text for text in commands if not b.bash(text.replace("F", name)).silent] == []
        assert b.read(name).silent
        assert b.call("mcp__files__read_file", {"path": str(w.root / name)}).silent
    assert a.edit(CART).silent


def test_a_sweep_does_not_claim_its_folder(w):
    a, b = w.sessions(2)
    a.edit("README.md")
    assert b.bash("ruff format src", run=False).silent
    assert a.edit(PAY).silent
    assert a.write("src/new.py").silent


def test_a_name_that_begins_like_a_folder_is_not_in_it(w):
    a, b = w.sessions(2)
    a.write("src-old/pay.py")
    a.write("src.txt")
    assert b.bash("rm -rf src").silent


def test_a_remote_thing_is_held_by_what_identifies_it(w):
    a, b = w.sessions(2)
    a.call("mcp__tracker__update_ticket", {"ticket_id": "T-1", "title": "one"})
    assert b.call("mcp__tracker__get_ticket", {"ticket_id": "T-1"}).silent
    assert b.call("mcp__tracker__update_ticket", {"ticket_id": "T-2", "title": "one"}).silent
    assert b.call("mcp__wiki__update_ticket", {"ticket_id": "T-1", "title": "one"}).silent
    assert "T-1" in b.call("mcp__tracker__update_ticket", {"ticket_id": "T-1", "title": "two"}).denial
    assert not b.retry().denial


def test_a_failed_remote_change_claims_nothing(w):
    a, b = w.sessions(2)
    a.call("mcp__tracker__update_ticket", {"ticket_id": "T-1"}, work=lambda: False)
    assert b.call("mcp__tracker__update_ticket", {"ticket_id": "T-1"}).silent


def test_the_target_is_judged_and_not_the_folder_of_the_session(w):
    a, b = w.session(), w.session(cwd=w.home)
    for path in (w.root / PAY, w.home / ".claude/CLAUDE.md", w.folder / "scratch.txt"):
        a.write(path)
        assert path.name in b.write(path).denial
    assert b.write(PAY).silent


@posix
def test_every_way_to_a_file_is_one_key(w):
    a, b = w.sessions(2)
    w.sh(f"ln -s {PAY} link.py; ln -s src code; ln -s shop ../mirror")
    a.edit("link.py")
    names = [PAY, "code/pay.py", f"../mirror/{PAY}", f"docs/../{PAY}", "src//./pay.py"]
    assert [name for name in names if not stranger(b).bash(f"echo x >> {name}").denial] == []


@posix
def test_removing_a_link_leaves_its_target_to_the_holder(w):
    a, b = w.sessions(2)
    w.sh(f"ln -s {PAY} link.py; ln -s src code")
    a.edit(PAY)
    assert b.bash("rm link.py; rm -rf code").silent
    assert a.edit(PAY).silent


@pytest.mark.parametrize("other", ["docs/CAFÉ.md", unicodedata.normalize("NFD", "docs/café.md")], ids=["case", "form"])
def test_two_spellings_are_one_key_only_where_the_volume_says_so(w, other):
    a, b = w.sessions(2)
    same = (w.root / other).exists()
    a.edit("docs/café.md")
    assert bool(b.write(other).denial) == same


@posix
def test_devices_and_the_state_folder_are_not_guarded(w):
    a, b = w.sessions(2)
    command = f"echo $$ > /dev/null; echo $$ > /dev/stderr; echo $$ >> {w.state}/scratch"
    assert a.bash(command).silent
    assert b.bash(command).silent


def test_a_race_has_one_winner(w):
    agents = w.sessions(4)
    with ThreadPoolExecutor(len(agents)) as pool:
        for number in range(5):
            replies = list(pool.map(begin_write, agents, [f"race{number}.txt"] * len(agents)))
            assert sum(not reply.denial for reply in replies) == 1


def test_a_denied_call_reserves_nothing(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    assert b.call("Bash", {"command": f"echo x | tee -a {PAY} {CART}"}, ends_batch=False).denial
    assert a.edit(CART).silent
    assert a.edit(PAY).silent


def test_a_command_that_fails_holds_what_it_wrote_and_no_more(each_door):
    a, b = each_door.sessions(2)
    a.bash(f"echo x >> {PAY} && false && echo x >> {CART}")
    assert b.edit(CART).silent
    assert b.edit(PAY).denial


def test_a_call_that_leaves_its_file_unchanged_holds_nothing(w):
    a, b = w.sessions(2)
    a.call("Edit", {"file_path": str(w.root / PAY)}, work=lambda: False)
    a.bash(f"false && rm {CART}; true")
    assert b.edit(PAY).silent
    assert b.edit(CART).silent


@pytest.mark.parametrize("event", ["PostToolBatch", "Interrupt"])
def test_a_call_that_was_refused_permission_lets_go(w, event):
    a, b = w.sessions(2)
    begin_write(a, PAY)
    a.event(event)
    assert b.edit(PAY).silent


def test_a_prompt_typed_while_a_call_runs_does_not_end_it(w):
    a, b = w.sessions(2)
    begin_write(a, PAY)
    a.event("UserPromptSubmit")
    assert stranger(b).edit(PAY).denial
    w.sh(f"echo new > {PAY}")
    a.event("PostToolBatch")
    w.later(20)
    assert a.id in b.edit(PAY).denial
    assert a.heard == ""


def test_a_reservation_that_is_never_settled_does_not_last(w):
    a, b = w.sessions(2)
    begin_write(a, PAY)
    assert stranger(b).edit(PAY).denial
    w.later(46)
    assert b.edit(PAY).silent


def test_a_write_with_no_closing_event_is_settled_by_the_file(w):
    a, b = w.sessions(2)
    begin_write(a, PAY)
    w.sh(f"echo new > {PAY}")
    w.later(20)
    assert a.id in b.edit(PAY).denial


def test_a_background_command_holds_what_it_writes_later(each_door):
    a, b = each_door.sessions(2)
    a.bash("sleep 60; date > report.txt", run=False, run_in_background=True)
    each_door.sh("date > report.txt")
    each_door.later(10)
    assert a.id in b.edit("report.txt").denial
    assert "gone" not in a.read(CART).notes


def test_a_claim_lasts_45_minutes_from_the_last_write_to_that_file(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.edit(CART)
    a.event("Stop")
    a.event("UserPromptSubmit")
    w.later(44)
    assert stranger(b).edit(PAY).denial
    a.edit(CART)
    a.read(PAY)
    w.later(46)
    assert b.edit(PAY).silent
    w.later(88)
    assert stranger(b).edit(CART).denial
    w.later(90)
    assert b.edit(CART).silent


@pytest.mark.parametrize("command", ["git commit -qam work", f"git checkout -- {PAY} {CART}"], ids=["commit", "revert"])
def test_a_claim_ends_with_its_work_unless_it_was_made_by_hand(w, command):
    a, b = w.sessions(2)
    a.guard("claim", CART)
    a.edit(PAY)
    a.edit(CART)
    assert a.bash(command).silent
    assert b.edit(PAY).silent
    assert a.id in b.edit(CART).denial


def test_a_claim_ends_with_its_session(each_door):
    a, b = each_door.sessions(2)
    a.edit(PAY)
    a.end()
    assert b.edit(PAY).silent


def test_after_a_retry_both_hold_the_file_and_neither_is_denied_twice(w):
    a, b, c = w.sessions(3)
    a.edit(PAY)
    assert b.edit(PAY).denial
    b.retry()
    assert b.id in a.edit(PAY).denial
    a.retry()
    assert [agent.edit(PAY).denial for agent in (a, b, a, b)] == [""] * 4
    denial = c.edit(PAY).denial
    assert a.id in denial and b.id in denial


def test_a_denial_is_remembered_for_one_file_and_one_claim(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.edit(CART)
    assert b.edit(PAY).denial
    assert b.edit(CART).denial
    w.later(50)
    a.edit(PAY)
    assert b.edit(PAY).denial


def test_a_busy_file_is_not_denied_again_however_long_its_claim_is_renewed(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    assert b.edit(PAY).denial
    for minutes in (30, 60, 90):
        w.later(minutes)
        a.edit(PAY)
    assert not b.edit(PAY).denial


def test_a_denial_covers_the_rest_of_its_batch(each_door):
    a, b = each_door.sessions(2)
    a.edit(PAY)
    b.read(PAY)
    assert b.edit(PAY, "first", read=False, ends_batch=False).denial
    b.call("Read", {"file_path": str(each_door.root / PAY)}, ends_batch=False)
    assert b.edit(PAY, "second", read=False, ends_batch=False).denial
    assert not b.edit(TAX, read=False).denial
    assert not b.edit(PAY, "third", read=False).denial


@pytest.mark.parametrize("sign", ["repeat", "read"])
def test_where_no_event_ends_a_batch_other_signs_count(w, sign):
    a, b = w.sessions(2)
    a.edit(PAY)
    assert b.edit(PAY, "first", read=False, ends_batch=False).denial
    assert b.edit(PAY, "second", read=False, ends_batch=False).denial
    if sign == "read":
        b.call("Read", {"file_path": str(w.root / PAY)}, ends_batch=False)
    assert not b.edit(PAY, "first" if sign == "repeat" else "third", read=False, ends_batch=False).denial


def test_a_prompt_typed_during_a_batch_is_no_sign_that_its_denial_was_read(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    b.read(PAY)
    assert b.edit(PAY, "first", read=False, ends_batch=False).denial
    b.event("UserPromptSubmit")
    assert b.edit(PAY, "second", read=False).denial
    assert not b.retry().denial


def test_nobody_is_trapped_when_the_end_of_a_batch_stops_coming(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    b.read(PAY)
    denials = [bool(b.edit(PAY, read=False, ends_batch=False).denial) for _ in range(3)]
    assert denials[0] and not denials[-1]


@pytest.mark.parametrize("batches", [True, False])
def test_a_call_through_two_doors_gets_one_verdict_and_one_note(w, batches):
    a, b = w.sessions(2)

    def twice(event, **given):
        replies = []
        for w.door in ("server", "command"):
            replies.append(Reply(b.event(event, **given)))
        w.door = "server"
        return replies

    b.call("Read", {"file_path": str(w.root / PAY)}, ends_batch=batches)
    a.edit(PAY)
    first, retry = (fields("Edit", number, file_path=str(w.root / PAY)) for number in (1, 2))
    one, two = twice("PreToolUse", **first)
    assert one.denial and one.denial == two.denial
    if batches:
        twice("PostToolBatch")
    assert [reply.denial for reply in twice("PreToolUse", **retry)] == ["", ""]
    assert b.heard.count(PAY) == 1  # that its copy is stale
    (w.root / PAY).write_bytes(LINES.encode())
    twice("PostToolUse", **retry)
    assert b.heard.count(" restore ") == 1
    assert a.read(CART).notes.count(PAY) == 1


def test_a_dead_holder_blocks_nobody(each_door):
    a, b = each_door.sessions(2)
    a.edit(PAY)
    a.crash()
    assert b.edit(PAY).silent


@pytest.mark.skipif(not hasattr(os, "waitid"), reason="needs waitid to leave a zombie")
def test_a_zombie_blocks_nobody(w):
    w.forks = False  # only a parent can leave a zombie
    a, b = w.sessions(2)
    a.edit(PAY)
    a.host.kill()
    os.waitid(os.P_PID, a.host.pid, os.WEXITED | os.WNOWAIT)
    assert b.edit(PAY).silent


def rewrite_actor(w, agent, column):
    alter_ledger(w, f"UPDATE {{Actor}} SET {column} = 'another' WHERE session = '{agent.id}'")


def test_a_pid_with_another_start_time_is_a_dead_holder(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    rewrite_actor(w, a, "birth")
    assert b.edit(PAY).silent


def test_a_holder_that_cannot_be_seen_is_live_until_its_claim_expires(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    rewrite_actor(w, a, "place")
    a.crash()
    assert stranger(b).edit(PAY).denial
    w.later(46)
    assert b.edit(PAY).silent


def test_sessions_of_one_process_are_peers_and_end_apart(w):
    a = w.session()
    b = stranger(a)
    a.edit(PAY)
    b.edit(CART)
    assert b.edit(PAY).denial
    a.end()
    assert b.id in w.session().edit(CART).denial


def test_a_session_begins_at_its_first_event(w):
    a, b = w.session(start=False), w.session(start=False)
    a.write(PAY)
    assert a.id in b.edit(PAY).denial


def test_a_resumed_session_keeps_its_claims(each_door):
    a, b = each_door.sessions(2)
    a.edit(PAY)
    a.edit(CART)
    a.crash()
    assert b.edit(CART).silent
    again = each_door.session(session=a.id)
    assert again.write(PAY).silent
    assert a.id in b.edit(PAY).denial
    assert b.edit(CART).silent
    assert b.id in again.edit(CART).denial


def test_a_session_resumed_after_a_clean_end_holds_nothing(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.end()
    a.crash()
    w.session(session=a.id)
    assert b.edit(PAY).silent


@pytest.mark.parametrize("ends", [True, False])
def test_clear_passes_the_claims_to_the_new_session(w, ends):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.edit(CART)
    if ends:
        a.event("SessionEnd", reason="clear")
    cleared = stranger(a)
    assert Reply(cleared.event("SessionStart", source="clear")).silent
    assert cleared.edit(PAY).silent
    denial = b.edit(CART).denial
    assert cleared.id in denial and a.id not in denial
    cleared.end()
    assert b.edit(PAY).silent


def test_compaction_keeps_the_claims(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    a.event("SessionStart", source="compact")
    assert a.write(PAY).silent
    assert b.edit(PAY).denial


def test_one_conversation_in_two_processes_is_two_actors(each_door):
    first = each_door.session()
    first.edit(PAY)
    second = each_door.session(session=first.id)
    second.edit(CART)
    assert second.edit(PAY).denial
    assert first.edit(CART).denial
    second.end()
    assert each_door.session().edit(PAY).denial


def test_a_subagent_may_write_what_its_parent_holds(each_door):
    parent = each_door.session()
    parent.edit(PAY)
    parent.edit(CART)
    child = parent.subagent()
    assert child.edit(PAY).silent
    child.read(CART)
    assert child.write(CART, LINES + "reworded\n").silent
    child.end()
    assert parent.edit(PAY).silent
    assert parent.heard == ""


def test_a_subagent_that_replaces_its_parents_lines_unread_is_not_denied_and_they_are_kept(w):
    parent = w.session()
    parent.edit(CART)
    assert not parent.subagent().write(CART).denial
    assert parent.guard("restore", restore_id(parent.read(PAY).notes)).returncode == 0
    assert w.text(CART) == LINES + "edited\n"


def test_a_running_subagent_is_a_peer_to_its_siblings_and_its_parent(w):
    parent = w.session()
    one, two = parent.subagent(), parent.subagent()
    one.edit(PAY)
    assert "subagent" in two.edit(PAY).denial
    assert "subagent" in parent.edit(PAY).denial


def test_the_claims_of_a_stopped_subagent_pass_to_its_parent(w):
    parent, other = w.sessions(2)
    child = parent.subagent()
    for name in (PAY, CART, TAX):
        child.edit(name)
    child.end()
    assert parent.edit(PAY).silent
    assert parent.subagent().edit(CART).silent
    denial = other.edit(TAX).denial
    assert parent.id in denial and "subagent" not in denial


def test_a_denial_is_not_repeated_when_the_claim_passes_to_the_parent(w):
    parent, other = w.sessions(2)
    child = parent.subagent()
    child.edit(PAY)
    assert other.edit(PAY).denial
    child.end()
    assert not other.retry().denial


def test_a_subagent_has_not_heard_what_its_parent_was_told(w):
    a, b = w.sessions(2)
    a.edit(PAY)
    assert b.edit(PAY).denial
    assert b.subagent().edit(PAY).denial


@pytest.mark.parametrize("how", ["end", "crash"])
def test_a_running_subagent_goes_with_its_session(w, how):
    parent, other = w.sessions(2)
    parent.subagent().edit(PAY)
    getattr(parent, how)()
    assert other.edit(PAY).silent


def test_a_denial_names_the_files_of_every_holder(w):
    *holders, caller = w.sessions(7)
    for number, holder in enumerate(holders):
        holder.write(f"part{number}.txt")
    denial = caller.bash("sed -i s/a/b/ part*.txt", run=False).denial
    assert all(f"part{number}.txt" in denial for number in range(6))


def test_what_a_stopped_subagents_command_had_written_passes_to_its_parent(w):
    parent, peer = w.sessions(2)
    child = parent.subagent()
    command = f"echo x >> {PAY} && make test && echo y >> {TAX}"
    child.event("PreToolUse", tool_name="Bash", tool_input={"command": command}, tool_use_id="long")
    w.sh(f"echo x >> {PAY}")
    parent.call("TaskStop", {"task_id": child.agent})
    assert parent.id in peer.bash(f"git checkout -- {PAY}").denial
    assert peer.edit(TAX).silent
