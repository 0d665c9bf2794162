"""Random sessions in one checkout, checked at every step against a model of the three promises.

The model shares nothing with the guard. It says when a call must be denied and when it may be; between the two, the
guard is free. Every line that is written is unique, so a lost one names its writer. For a longer run:

    SIMULATION_SEEDS=0:500 pytest tests/test_simulation.py
"""

import json
import os
import random
import time

import pytest
from world import CART, PAY, TAX, Agent

NAMES = [PAY, CART, TAX, "README.md", "docs/new.txt"]
STEPS = 150
TTL = 45
SEEDS = range(*map(int, os.environ.get("SIMULATION_SEEDS", "0:6").split(":")))


class Member:
    """An actor as the model sees it."""

    def __init__(self, agent, began, parent=None):
        self.agent, self.began, self.parent = agent, began, parent
        self.state = "live"  # or "crashed", or "ended"
        self.active = 0  # the minute of its last call
        self.knew = {}  # for each file, the step at which it last read or wrote it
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
        self.makers = {name: set() for name in NAMES}  # who has made the file from nothing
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
        found = {}
        for manifest in self.world.state.glob("rescue/*/manifest.json"):
            for file in json.loads(manifest.read_text())["files"]:
                for line in (manifest.parent / file["name"]).read_text().splitlines():
                    found[file["path"], line] = manifest.parent.name
        return found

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

    def is_fresh(self, name, me):
        return self.changed.get(name, -1) <= me.knew.get(name, (me.parent or me).began)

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
            if me and now and not before[name]:
                self.makers[name].add(me)
            if me in self.holds[name] and before[name] and not now and me in {who.heir for who in self.makers[name]}:
                hold = self.holds[name][me]  # a file that its maker removed need not stay held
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
            assert (str(self.world.root / name), line) in saved, f"step {step}: {line!r} of {owner} in {name} is lost"
        if self.owed and self.chance.random() < 0.15:
            name, line, _, _ = self.owed[0]
            target = self.world.folder / f"restored{self.step}"
            done = self.world.guard("restore", saved[str(self.world.root / name), line], "--to", f"{target}/")
            assert done.returncode == 0 and any(
                line in path.read_text() for path in target.rglob("*") if path.is_file()
            )
        self.owed = []

    # What can happen

    def line(self, me):
        line = f"alpha{self.step} beta{self.step}"
        self.authors[line] = me
        return line

    def read(self, me, name):
        if self.lines(name):
            calls = [lambda: me.agent.read(name), lambda: me.agent.bash(f"cat {name}", run=False)]
            self.attempt(me, self.chance.choice(calls), "", False)
            me.knew[name] = self.step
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
        at_stake = [name for name in names if any(self.is_peer(owner, me) for owner in self.owners(name))]
        must = any((row, name) not in me.told_git for name in at_stake) and f"a peer has work in {at_stake}"
        may = any(self.is_peer(who.heir, me) for name in names for who in self.touched[name])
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
