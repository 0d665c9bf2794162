"""Random sessions in one checkout, checked at every step against models that share nothing with the guard.

`Simulation` has sessions that come, go and crash, and says when a call must be denied and when it may be. `History`
has a few writers in the same files, follows every line, and says when a loss must be told and when it may be. Between
must and may the guard is free. For a longer run:

    SIMULATION_SEEDS=0:500 pytest tests/test_simulation.py
"""

import os
import random
import re
import time

import pytest
from world import CART, PAY, TAX, Agent

NAMES = [PAY, CART, TAX, "README.md", "docs/new.txt"]
STEPS = 150
TTL = 45
SEEDS = range(*map(int, os.environ.get("SIMULATION_SEEDS", "0:6").split(":")))

ALPHABETS = [
    "abcdefghijklmnopqrstuvwxyz",
    "абвгдежзиклмнопрстуфхцчшщыэюя",
    "天地玄黄宇宙洪荒日月盈昃辰宿列张寒来暑往秋收冬藏",
]


def phrase(chance, alphabet):
    """A line that is like no other."""
    return " ".join("".join(chance.choices(alphabet, k=6)) for _ in range(3))


class Member:
    """An actor as the model sees it."""

    def __init__(self, agent, began, parent=None):
        self.agent, self.began, self.parent = agent, began, parent
        self.state = "live"  # or "crashed", or "ended"
        self.active = 0  # the minute of its last call
        self.knew = {}  # for each file, the step at which it last read or wrote it
        self.saw = {}  # and that at which it last read or replaced it
        self.told_stale = set()
        self.told_git = set()

    def __repr__(self):
        return f"{self.agent.id}/{self.agent.agent}".rstrip("/")

    @property
    def heir(self):
        """Who owns its work now."""
        return self.parent if self.parent and self.state != "live" else self


class Hold:
    def __init__(self):
        self.until = 0  # it surely lasts until this minute
        self.unsure = False  # it may last longer, as when the clock has gone back
        self.told = set()


class Simulation:
    def __init__(self, world, seed):
        self.world, self.chance = world, random.Random(seed)
        self.step = self.minute = self.shift = 0
        self.members = []
        self.tracked = NAMES[:-1]
        self.holds = {name: {} for name in NAMES}
        self.writes = {name: {} for name in NAMES}  # for each writer, the step of its last write
        self.touched = {name: set() for name in NAMES}  # by any means
        self.changed = {}  # the step at which each file last changed
        self.authors = {}  # of each uncommitted line
        self.owed = []  # lines that must be in a saved copy, with their file and writer

    # What is so

    def live(self):
        return [member for member in self.members if member.state == "live"]

    def is_peer(self, other, me):
        return other.state == "live" and other not in (me, me.parent)

    def lines(self, name):
        path = self.world.root / name
        return path.read_text().splitlines() if path.exists() else []

    def owners(self, name):
        return {self.authors[line].heir for line in self.lines(name) if line in self.authors}

    def holders(self, name, me, surely):
        return [
            hold
            for holder, hold in self.holds[name].items()
            if self.is_peer(holder, me) and (hold.until > self.minute or (hold.unsure and not surely))
        ]

    def is_stale(self, name, me):
        known = me.knew.get(name, me.began)
        return any(step > known and who.heir not in (me, me.parent) for who, step in self.writes[name].items())

    def saved(self):
        """For each line in a saved copy, the ID of its loss."""
        copies = self.world.state.glob("rescue/*/*.saved")
        return {line: copy.parent.name for copy in copies for line in copy.read_text().splitlines()}

    # Promises 1 and 2

    def meddle(self, me):
        """Sometimes a bystander's event comes between a write and the report of it, or the report never comes."""
        bystander = self.chance.choice(self.live())
        mishap = self.chance.choices(["", "bystander", "no report"], [14, 5, 1])[0]
        if mishap:
            print("     ", mishap, bystander)

        def event(name, **fields):
            if name == "PostToolUse" and mishap == "bystander" and bystander is not me:
                bystander.agent.event("PostToolBatch")
            if name == "PostToolUse" and mishap == "no report" and fields["tool_name"] in ("Write", "Edit"):
                return ""
            return Agent.event(me.agent, name, **fields)

        me.agent.event = event

    def attempt(self, me, call, must, may):
        """Returns whether the call ran."""
        self.meddle(me)
        reply = call()
        me.active = self.minute
        if not reply.silent:
            print("     ", reply)
        assert reply.denial or not must, f"step {self.step}: it was not denied, though {must}"
        assert may or not reply.denial, f"step {self.step}: it was denied with nobody in its way"
        if reply.denial and self.chance.random() < 0.7:
            again = me.agent.retry()
            print(f"      retried: {again}")
            assert not again.denial, f"step {self.step}: the retry was denied"
            return True
        return not reply.denial

    def change(self, me, name, call, replaces):
        exists = (self.world.root / name).exists()
        surely, maybe = self.holders(name, me, True), self.holders(name, me, False)
        must = "a peer holds the file" if surely and not any(me in hold.told for hold in maybe) else ""
        last_is_foreign = self.owners(name) - {me, me.parent}
        if replaces and exists and last_is_foreign and self.is_stale(name, me) and name not in me.told_stale:
            must = must or "it has not read the last version"
        may = maybe or (replaces and self.touched[name] - {me, me.parent} and not self.is_fresh(name, me))
        for hold in maybe:
            hold.told.add(me)
        if replaces and may:
            me.told_stale.add(name)
        if self.attempt(me, call, must, may):
            self.wrote(me, name)
            me.saw.update({name: self.step} if replaces else {})

    def is_fresh(self, name, me):
        return self.changed.get(name, -1) <= me.saw.get(name, (me.parent or me).began)

    def wrote(self, me, name):
        for holder in [holder for holder in self.holds[name] if holder.state == "crashed"]:
            del self.holds[name][holder]
        hold = self.holds[name].get(me)
        if not hold or (hold.until <= self.minute and not hold.unsure):
            hold = self.holds[name][me] = Hold()
        hold.until = self.minute + TTL
        me.knew[name] = self.writes[name][me] = self.step

    # Promise 3

    def account(self, me, before, hooked):
        for name in NAMES:
            now = self.lines(name)
            if now != before[name]:
                self.changed[name] = self.step
                self.touched[name] |= {me} if me else set()
            for holder, hold in self.holds[name].items():
                if holder not in self.owners(name):  # a claim may end with its holder's lines
                    hold.until, hold.unsure = 0, True
            for line in before[name]:
                author = self.authors.get(line)
                if author and line not in now:
                    del self.authors[line]
                    owner = author.heir
                    if not (me and owner in (me, me.parent)) and (hooked or owner.state == "live"):
                        self.owed.append((name, line, owner, self.step))

    def collect(self):
        """Once its writer has made a call, a lost line is in a saved copy, and `restore` brings it back."""
        for owner in {owner for _, _, owner, _ in self.owed if owner.state == "live"}:
            owner.agent.event("PostToolBatch")
        saved = self.saved() if self.owed else {}
        for name, line, owner, step in self.owed:
            assert line in saved, f"step {step}: {line!r} of {owner} in {name} is lost"
        if self.owed and self.chance.random() < 0.15:
            line = self.owed[0][1]
            target = self.world.folder / f"restored{self.step}"
            done = self.world.guard("restore", saved[line], "--to", f"{target}/")
            assert done.returncode == 0 and any(
                line in path.read_text() for path in target.rglob("*") if path.is_file()
            )
        self.owed = []

    # What can happen

    def line(self, me):
        line = phrase(self.chance, ALPHABETS[0])
        self.authors[line] = me
        return line

    def read(self, me, name):
        if self.lines(name):
            calls = [lambda: me.agent.read(name), lambda: me.agent.bash(f"cat {name}", run=False)]
            self.attempt(me, self.chance.choice(calls), "", False)
            me.knew[name] = me.saw[name] = self.step
            me.told_stale.discard(name)

    def write(self, me, name):
        line = self.line(me)
        draft = f"../draft{self.step}"
        (self.world.root / draft).write_text(line + "\n")
        command = self.chance.choice([f"echo {line} > {name}", f"cp {draft} {name}", f"mv {draft} {name}"])
        calls = [lambda: me.agent.write(name, line + "\n"), lambda: me.agent.bash(command)]
        self.change(me, name, self.chance.choice(calls), True)

    def edit(self, me, name):
        if self.lines(name):
            line = self.line(me)
            calls = [lambda: me.agent.edit(name, line, read=False), lambda: me.agent.bash(f"echo {line} >> {name}")]
            self.change(me, name, self.chance.choice(calls), False)

    def remove(self, me, name):
        if self.lines(name):
            self.change(me, name, lambda: me.agent.bash(f"rm {name}"), True)

    def script(self, me, name):
        """Its text names no file, so it cannot be denied."""
        self.world.script("generate", f"echo made{self.step} > {name}")
        self.attempt(me, lambda: me.agent.bash("generate"), "", False)
        self.writes[name].clear()

    def person(self, _, name):
        self.world.sh(self.chance.choice([f"rm -f {name}", f"echo typed{self.step} > {name}", "git checkout -q ."]))
        self.writes[name].clear()

    def git(self, me, command, names, row):
        def is_in_the_way(other):
            return self.is_peer(other, me) or (other is me.parent and row == "discard")

        at_stake = [name for name in names if any(map(is_in_the_way, self.owners(name)))]
        must = any((row, name) not in me.told_git for name in at_stake) and f"a peer has work in {at_stake}"
        may = any(is_in_the_way(who.heir) for name in names for who in self.touched[name])
        me.told_git |= {(row, name) for name in names if may}
        ran = self.attempt(me, lambda: me.agent.bash(command), must, may)
        for name in names if ran else ():
            for member in self.members:
                member.told_git -= {("discard", name), ("take", name)}
        return ran

    def discard(self, me, name):
        one = [(f"git checkout -- {name}", [name]), (f"git restore {name}", [name])] * (name in self.tracked)
        every = [
            ("git reset --hard", self.tracked),
            ("git stash", self.tracked),
            ("git clean -fd", sorted(set(NAMES) - set(self.tracked))),
        ]
        command, names = self.chance.choice(one + every)
        print("     ", command)
        before = {name: self.lines(name) for name in names}
        self.git(me, command, names, "discard")
        for name in names:
            if self.lines(name) != before[name]:
                self.holds[name].setdefault(me, Hold()).unsure = True
                self.writes[name].clear()

    def commit(self, me, _):
        adding, names = self.chance.choice([("", self.tracked), ("git add -A && ", NAMES)])
        if self.git(me, f"{adding}git commit -qam step{self.step}", names, "take"):
            self.tracked = [name for name in names if self.lines(name)]
            for name in self.tracked:
                for owner in self.owners(name):
                    self.holds[name].pop(owner, None)
                for line in self.lines(name):
                    self.authors.pop(line, None)

    def start(self, *_):
        if sum(not member.parent for member in self.live()) < 3:
            self.members.append(Member(self.world.session(), self.step))

    def delegate(self, me, _):
        if not me.parent and len(self.live()) < 5:
            child = Member(me.agent.subagent(), self.step, me)
            child.agent.event("PostToolBatch")
            child.active = self.minute
            self.members.append(child)

    def leave(self, me, state):
        for child in [member for member in self.live() if member.parent is me]:
            self.leave(child, "ended")
        me.state = state
        for holds in self.holds.values():
            hold = holds.pop(me, None) if state == "ended" else None
            if hold and me.parent:
                own = holds.setdefault(me.parent, hold)
                own.until, own.unsure, own.told = (
                    max(own.until, hold.until),
                    own.unsure or hold.unsure,
                    own.told | hold.told,
                )

    def end(self, me, _):
        me.agent.end()
        self.leave(me, "ended")

    def crash(self, me, _):
        if not me.parent:
            for child in [member for member in self.live() if member.parent is me]:
                self.end(child, None)
            me.agent.crash()
            self.leave(me, "crashed")

    def resume(self, *_):
        for member in [member for member in self.members if member.state == "crashed"][-1:]:
            member.agent, member.state = self.world.session(session=member.agent.id), "live"

    def clock(self, *_):
        """Multiples of 7 minutes, so that the time which the test takes never decides whether a claim has lapsed."""
        minutes = self.chance.choice([7, 7, 14, 28, 49, 140, -7, -140])
        print("     ", minutes)
        for member in self.live():
            if member.parent and not 0 <= minutes < TTL + member.active - self.minute:
                self.end(member, None)  # one that is silent for so long may be taken for interrupted
        for holds in self.holds.values() if minutes < 0 else ():
            for hold in holds.values():
                hold.unsure = True
        self.minute += max(minutes, 0)
        self.shift += minutes
        self.world.later(self.shift)

    def wait_for_the_disk(self):
        """File times are coarse, and the guard tells by them whose command made a change."""
        probe = self.world.folder / "probe"
        probe.touch()
        first = probe.stat().st_mtime_ns
        while probe.stat().st_mtime_ns == first:
            time.sleep(0.001)
            probe.touch()

    def run(self, weights, steps=STEPS):
        for self.step in range(1, steps + 1):
            action = self.chance.choices(list(weights), list(weights.values()))[0] if self.live() else "start"
            me, name = self.chance.choice(self.live() or [None]), self.chance.choice(NAMES)
            print(self.step, me, action, name)
            before = {name: self.lines(name) for name in NAMES}
            (self.world.root / "src").mkdir(exist_ok=True)  # git removes a folder that it has emptied
            self.wait_for_the_disk()
            getattr(self, action)(me, name)
            self.account(None if action == "person" else me, before, action != "person")
            self.collect()


ALONE = {
    "read": 10,
    "write": 14,
    "edit": 20,
    "remove": 3,
    "script": 3,
    "person": 3,
    "discard": 4,
    "commit": 2,
    "clock": 5,
}
CROWD = {**ALONE, "start": 6, "delegate": 3, "end": 2, "crash": 2, "resume": 1}


@pytest.mark.parametrize("seed", SEEDS)
def test_a_crowd_gets_all_three_promises(w, seed):
    simulation = Simulation(w, seed)
    simulation.run(CROWD)
    assert len(simulation.members) > 1


@pytest.mark.parametrize("seed", SEEDS[::6])
def test_so_does_a_crowd_behind_command_hooks(w, seed):
    w.door = "command"
    simulation = Simulation(w, seed)
    simulation.run({**CROWD, "start": 20}, steps=40)
    assert len(simulation.members) > 1


@pytest.mark.parametrize("seed", SEEDS[::6])
def test_an_agent_alone_is_never_denied(w, seed):
    Simulation(w, seed).run(ALONE)
    assert " deny " not in (w.state / "log.txt").read_text()


# A file is a list of blocks. A block is one line that is like no other, and then some that are everywhere: that keeps
# the model exact, and leaves the guard's diffs as much room to go wrong as real code does.
FILLERS = ["", "", "\n", "}\n", "    return None\n", "    return None\n}\n\n"]
SHARED = [PAY, CART]
PERSON = "the person"


class Change:
    """The last coming or going of a block. One that was a mere side effect, as of a stale copy, has no writer."""

    def __init__(self, writer, step):
        self.writer, self.step = writer, step
        self.committed = False  # it changed HEAD
        self.settled = False  # the file and HEAD agreed on the block at a commit since


class Loss:
    def __init__(self, victim, name, text):
        self.victim, self.name, self.text, self.id = victim, name, text, None
        self.owed = {}  # for each block: whether it is to be in the file, and the change that made it so
        self.may_flip = {}  # the blocks that a restore may bring or take besides, and the same


class History:
    def __init__(self, world, seed):
        self.world, self.chance, self.step = world, random.Random(seed), 0
        self.known, self.last = set(), {}
        self.touched, self.homes = {}, {}  # for each block: all who have brought or taken it, and its file
        self.head = {name: [self.block() for _ in range(14)] for name in SHARED}
        for name in SHARED:
            self.save(name, self.head[name])
        world.sh("git commit -qam blocks")
        self.agents = world.sessions(3)
        self.copies = {}  # for each writer and file, the blocks as it last saw them, and the step
        self.losses = []
        self.built_on = {}  # the writer of each uncommitted block that a peer's edit has replaced
        for writer in [*self.agents, PERSON]:
            for name in SHARED:
                self.read(writer, name)

    def block(self, replaced=""):
        """It shares no line with the one that it replaces: who wrote such a line would be a matter of opinion."""
        fillers = [filler for filler in FILLERS if set(filler.splitlines()).isdisjoint(replaced.splitlines())]
        block = phrase(self.chance, self.chance.choice(ALPHABETS)) + "\n" + self.chance.choice(fillers)
        self.known.add(block)
        return block

    def blocks(self, name):
        found = re.split(r"(?m)^(?=\w)", self.world.text(name))
        found = [block for block in found if block]
        assert set(found) <= self.known, f"step {self.step}: these blocks are torn: {set(found) - self.known}"
        assert len(set(found)) == len(found), f"step {self.step}: a block is there twice"
        return found

    def save(self, name, blocks):
        (self.world.root / name).write_bytes("".join(blocks).encode())

    def edited(self, blocks):
        """Returns the blocks with one added, replaced or removed, anywhere."""
        kinds = ["add", "add", "replace", "remove"] if len(blocks) > 10 else ["add"]
        kind, at = self.chance.choice(kinds), self.chance.randrange(len(blocks) + 1)
        at = at if kind == "add" else min(at, len(blocks) - 1)
        new = [] if kind == "remove" else [self.block(blocks[at] if kind == "replace" else "")]
        result = blocks[:at] + new + blocks[at + (kind != "add") :]
        print("     ", at, "out:", set(blocks) - set(result) or "", "in:", set(result) - set(blocks) or "")
        return result

    # The oracle

    def account(self, doer, name, before, meant, seen=None):
        """`meant` are the blocks that the doer set out to add or remove. A whole copy of a file has the step `seen`."""
        after = self.blocks(name)
        flipped, losses, suspects = set(before) ^ set(after), {}, set()
        broken = {self.last[block].step for block in flipped if block in self.last}
        for block in flipped:
            change = self.last.get(block)
            is_stale = change and seen is not None and change.step > seen
            if change and (is_stale or not change.settled):
                suspects |= self.touched[block]
                is_open = (block in before) != (block in self.head[name])
                if change.writer in self.agents and change.writer is not doer and (is_open or change.committed):
                    loss = losses.setdefault(change.writer, Loss(change.writer, name, self.world.text(name)))
                    loss.owed[block] = block in before, change
            self.last[block] = Change(doer if block in meant else None, self.step)
            self.touched.setdefault(block, set()).add(doer)
            self.homes[block] = name
        for change in self.last.values():
            if change.step in broken:  # whose the rest of a change is, once a part is gone, is open
                change.writer = None
        # Lines that were built on are still their writer's, so what happens to their successors concerns it too.
        involved = {doer}.union(*(self.touched.get(block, ()) for block in meant))
        self.touched.update({block: set(involved) for block in meant})
        # Its own change stays, unless that took the place of a lost block, or of the block that a lost one replaced.
        clashes = meant - flipped or any(block in meant for loss in losses.values() for block in loss.owed)
        clashes = clashes or any(change.step in broken for change in self.last.values())
        for loss in losses.values():
            loss.may_flip = {block: self.last[block] for block in flipped if clashes or block not in meant}
        self.listen(doer, suspects, losses)

    def listen(self, doer=None, suspects=(), losses=()):
        for agent in self.agents:
            agent.event("PostToolBatch")
            heard, agent.heard = agent.heard, ""
            offers = re.findall(r" restore (\w+)", heard)
            if heard:
                print("     ", agent.id, "heard", heard)
            may = set(suspects) - {doer} if agent is doer else agent in suspects
            assert may or not offers, f"step {self.step}: {agent.id} was offered a restore, and nothing was lost"
            if agent in losses:
                assert offers, f"step {self.step}: {agent.id} was not told that it lost {list(losses[agent].owed)}"
                losses[agent].id = offers[-1]
                self.losses.append(losses[agent])

    def restore(self, *_):
        """Of any loss so far, at once or many changes later."""
        if not self.losses:
            return
        loss = self.losses.pop(self.chance.randrange(len(self.losses)))
        name, before, is_prompt = loss.name, self.blocks(loss.name), self.world.text(loss.name) == loss.text
        done = loss.victim.guard("restore", loss.id)
        print("     ", loss.victim.id, loss.id, name, done.stdout, done.stderr)
        after = self.blocks(name)
        flipped = set(before) ^ set(after)
        if done.returncode:
            assert not is_prompt, f"step {self.step}: restore refused, though nothing has changed since"
            assert not flipped and "--force" in done.stderr
            assert loss.victim.guard("restore", loss.id, "--to", f"../saved{self.step}").returncode == 0
            after = self.blocks(f"../saved{self.step}")
        for block, (is_there, _) in loss.owed.items():
            is_untouched = done.returncode or self.last[block] is loss.may_flip[block]
            assert (block in after) == is_there or not is_untouched, f"step {self.step}: {block!r} is not as it was"
        suspects = set()
        for block in flipped:
            is_own_again = block in after and self.built_on.pop(block, None) is loss.victim
            assert block in loss.may_flip or is_own_again, f"step {self.step}: restore cost somebody {block!r}"
            suspects |= self.touched[block]
            is_there, change = loss.owed.get(block, (None, None))
            is_back = is_there == (block in after) != (block in self.head[name]) and not change.settled
            self.last[block] = Change(loss.victim if is_back else None, self.step)
            self.touched[block].add(loss.victim)
        self.listen(loss.victim, suspects)

    def check_owners(self):
        for agent in self.agents:
            patch = agent.guard("diff", *SHARED).stdout
            for name in SHARED:
                for block in set(self.blocks(name)) ^ set(self.head[name]):
                    writer, line = self.last[block].writer, block.partition("\n")[0]
                    is_listed = bool(re.search(f"(?m)^[-+]{line}$", patch))
                    if writer is agent or (writer in self.agents and agent not in self.touched[block]):
                        assert is_listed == (writer is agent), f"{agent.id} is wrong about whose {block!r} is"

    # What can happen

    def read(self, writer, name):
        if writer != PERSON:
            writer.read(name)
        self.copies[writer, name] = self.blocks(name), self.step

    def edit(self, writer, name):
        """A change to the present version."""
        self.read(writer, name)
        before = self.blocks(name)
        after = self.edited(before)
        if writer == PERSON:
            self.save(name, after)
        else:
            given = {"file_path": str(self.world.root / name), "old_string": "".join(before)}
            call = writer.call("Edit", {**given, "new_string": "".join(after)}, lambda: self.save(name, after))
            assert not writer.insist(call).denial
        self.copies[writer, name] = after, self.step
        replaced = set(before) - set(after) - set(self.head[name]) if set(after) - set(before) else ()
        self.built_on.update({block: self.last[block].writer for block in replaced})
        self.account(writer, name, before, set(before) ^ set(after))

    def write(self, writer, name):
        """A change to the version that it saw last, saved whole."""
        before, (copy, seen) = self.blocks(name), self.copies[writer, name]
        after = self.edited(copy)
        if writer == PERSON:
            self.save(name, after)
        elif self.chance.random() < 0.7:
            assert not writer.insist(writer.write(name, "".join(after))).denial
        else:
            self.save("../draft", after)
            assert not writer.insist(writer.bash(f"cp ../draft {name}")).denial
        self.copies[writer, name] = after, self.step
        commits = writer == PERSON and self.chance.random() < 0.3
        if commits:  # before any hook has seen the file
            self.world.sh(f"git commit -qm typed --allow-empty {name}")
        self.account(writer, name, before, set(copy) ^ set(after), None if writer == PERSON else seen)
        if commits:
            self.note_commit(name, after)

    def git(self, writer, command):
        if writer == PERSON:
            self.world.sh(command)
        else:
            assert not writer.insist(writer.bash(command)).denial

    def discard(self, writer, name):
        before = self.blocks(name)
        self.git(writer, f"git checkout -- {name}")
        self.account(writer, name, before, set())

    def stash(self, writer, _):
        if any(self.blocks(name) != self.head[name] for name in SHARED):
            for command in ("git stash", "git stash pop"):
                self.git(writer, command)
                self.listen()

    def note_commit(self, name, blocks):
        present, head = set(self.blocks(name)), set(self.head[name])
        for block, change in self.last.items():
            if (block in present) == (block in blocks) and self.homes[block] == name:
                change.settled = True
                change.committed = change.committed or (block in head) != (block in blocks)
        self.head[name] = blocks

    def commit(self, writer, name):
        self.git(writer, f"git commit -qm work --allow-empty {name}")
        self.note_commit(name, self.blocks(name))
        self.listen()

    def commit_part(self, _, name):
        """As with `git add -p`: the changes above some block that the file and HEAD share."""
        blocks, head = self.blocks(name), self.head[name]
        shared = [block for block in blocks if block in head]
        border = self.chance.choice(shared or [None])
        if border and shared == [block for block in head if block in blocks]:
            part = blocks[: blocks.index(border)] + head[head.index(border) :]
            self.save("../part", part)
            self.world.sh(
                f"git update-index --cacheinfo 100644,$(git hash-object -w ../part),{name}"
                " && git commit -qm part --allow-empty"
            )
            self.note_commit(name, part)
            self.listen()

    def run(self, steps=40):
        weights = {"read": 3, "edit": 12, "write": 5, "restore": 4, "discard": 1, "stash": 1, "commit": 1}
        weights["commit_part"] = 1
        for self.step in range(1, steps + 1):
            action = self.chance.choices(list(weights), list(weights.values()))[0]
            writer, name = self.chance.choice([*self.agents, PERSON]), self.chance.choices(SHARED, [3, 1])[0]
            print(self.step, getattr(writer, "id", writer), action, name)
            getattr(self, action)(writer, name)
        self.check_owners()


@pytest.mark.parametrize("seed", SEEDS)
def test_no_loss_is_missed_or_invented_and_restore_costs_nobody_a_line(w, seed):
    history = History(w, seed)
    history.run()
    assert history.last
