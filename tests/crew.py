"""What survives when three agents share a checkout: `python3 tests/crew.py [--seed N] [--rounds 15]`. It is not a test.

In each round, three real Claude Code sessions with a scripted model do three tasks at once, taking turns in a seeded
order. The tasks change three generated modules and a changelog. Some changes touch, but no task changes another's
lines, so a perfect guard loses nothing and lets each task be committed alone.

The agents are far clumsier than real ones. Each reads its files at the start. Seven changes in ten are Edits, which
quote the file as it is now. The rest replace the whole file from the agent's old copy: by Write, by a heredoc, or by a
script whose command does not name the file. One task in four throws a file away with `git checkout -- FILE` and redoes
its own changes to it. Each task ends with `git add` of its files or of everything, and `git commit`.

The guard takes a script that removes committed lines to mean it. So the script is not used on a file once a task has
committed to it, unless `--stale-scripts` is given, which shows what that rule costs.

After a denial, a careful agent reads the file again or runs the command that it is offered, and a hasty one repeats
the call. Both run every `restore` that a note offers, and read again when Claude Code itself refuses a write. Without
the guard nothing is denied, so the two are the same. The seed fixes the tasks, the turns and the manner of each write.

A change is lost if the working tree lacks it when the round ends. A task is clean if its commits hold all its changes
and neither add nor undo any other. A file that is not exactly its first text with some of the changes made counts as
holding none. The exit status is 1 if, with the guard, a change is lost or a careful agent's task is not clean.
"""

import argparse
import importlib.util
import itertools
import random
import re
import shlex
import subprocess
import sys
import tempfile
from collections import Counter, namedtuple
from contextlib import closing, contextmanager

import run
from world import World

CREW = 3
ROUNDS_A_SESSION = 5  # then new sessions start, so that no conversation grows long
MANNERS = ["Edit"] * 35 + ["Write"] * 7 + ["heredoc"] * 5 + ["script"] * 3
STALE_SCRIPTS = False
RUNS = [("guard, careful", True, True), ("guard, hasty", True, False), ("no guard", False, False)]
WORDS = "price total order stock basket refund rate weight parcel coupon ledger invoice".split()

Change = namedtuple("Change", "task old new")
State = namedtuple("State", "parts made")  # a file's fixed texts and Changes in order, and the Changes that are made


class Dice(random.Random):
    """Only `random()` is promised to give the same numbers in every version of Python."""

    def below(self, count):
        return int(self.random() * count)

    def pick(self, items):
        return items[self.below(len(items))]

    def shuffled(self, items):
        return sorted(items, key=lambda _: self.random())


def text_of(parts, made):
    return "".join(part if isinstance(part, str) else part.new if part in made else part.old for part in parts)


class File:
    """`states` has every text that the file can rightly have. There are several orders if insertions share a place."""

    def __init__(self, *orders):
        self.first = text_of(orders[0], ())
        self.changes = [part for part in orders[0] if isinstance(part, Change)]
        subsets = [set(some) for n in range(len(self.changes) + 1) for some in itertools.combinations(self.changes, n)]
        self.states = {text_of(parts, made): State(parts, made) for parts in orders for made in subsets}


def module(dice):
    """About 100 lines, many of them repeated as in real code, with five changes of which at least two touch."""
    parts = []
    for number in range(12):
        one, two = dice.shuffled(WORDS)[:2]
        parts += [f"def {one}_{number}({two}):\n", f"    if not {two}:\n", "        return None\n"]
        parts += [f"    {one} = {dice.pick(WORDS)}({two}, {number}, {n})\n" for n in range(2 + dice.below(3))]
        parts += [f"    return {one}\n", "\n", "\n"]
    unique = [at for at, line in enumerate(parts) if parts.count(line) == 1]
    pair = dice.pick([at for at in unique if at + 1 in unique])
    places = [pair, pair + 1, *dice.shuffled(at for at in unique if at not in (pair, pair + 1))[:3]]
    for at in sorted(places, reverse=True):
        line, task, tag = parts[at], dice.below(CREW), f"step_{at}_{dice.below(10**6)}"
        indent = re.match(" *", line)[0]
        block = f"{indent}if {tag}():\n{indent}    return None\n\n"
        old, new = dice.pick([(line, f"{line[:-1]}  # {tag}\n"), (line, block), (line, ""), ("", block)])
        parts[at : at + 1] = [Change(task, old, new)] if old else [Change(task, old, new), line]
    return File(parts)


def project(dice):
    files = {f"{word}.py": module(dice) for word in dice.shuffled(WORDS)[:3]}
    entries = [Change(task, "", f"- Change {dice.below(10**6)}, from task {task}.\n") for task in range(CREW)]
    orders = (["# Changelog\n\n", *order, "- The first release.\n"] for order in itertools.permutations(entries))
    return {**files, "CHANGELOG.md": File(*orders)}


def as_edit(state, change):
    """An Edit's strings, with as many whole lines around the change as make it unique."""
    at, whole = state.parts.index(change), text_of(*state)
    above, below = (text_of(side, state.made).splitlines(True) for side in (state.parts[:at], state.parts[at + 1 :]))
    for count in range(1, len(above) + len(below) + 1):
        head, tail = "".join(above[-count:]), "".join(below[:count])
        old = head + change.old + tail
        if old.strip() and whole.find(old) == whole.rfind(old):
            break
    return {"old_string": old, "new_string": head + change.new + tail}


class Round:
    def __init__(self, world, seed, number):
        self.world, self.name, self.seed = world, f"round{number}", f"{seed} {number}"
        self.files = {f"{self.name}/{name}": file for name, file in project(Dice(f"{self.seed} files")).items()}
        (world.root / self.name).mkdir()
        for name, file in self.files.items():
            (world.root / name).write_bytes(file.first.encode())
        world.sh("git add -A && git commit -qm base")

    def state(self, name, commit=None):
        """Of the file in the working tree or in a commit. None if it is garbled."""
        text = self.world.sh(f"git show {commit}:{name}").stdout if commit else self.world.text(name)
        return self.files[name].states.get(text)

    def made(self, name, commit=None):
        state = self.state(name, commit)
        return {(name, change) for change in state.made} if state else set()

    def steps(self, task):
        return [(name, change) for name, file in self.files.items() for change in file.changes if change.task == task]

    def is_clean(self, task):
        moved = set()
        for commit in self.world.sh(f"git log --format=%H --grep={self.name}-task{task}").stdout.split():
            for name in self.files:
                if not self.state(name, commit):
                    return False
                moved |= self.made(name, f"{commit}^") ^ self.made(name, commit)
        return moved == set(self.steps(task))

    def play(self, sessions, careful, score):
        agents = [Agent(self, task, session, careful, score) for task, session in enumerate(sessions)]
        dice, working = Dice(f"{self.seed} turns"), [agent.work() for agent in agents]
        while working:
            work = dice.pick(working)
            if next(work, "finished"):
                working.remove(work)
        for agent in agents:
            agent.look_up()
        present = set().union(*map(self.made, self.files))
        for task in range(CREW):
            steps = set(self.steps(task))
            score.update(changes=len(steps), lost=len(steps - present), tasks=1, clean=int(self.is_clean(task)))


class Agent:
    def __init__(self, round, task, session, careful, score):
        self.round, self.task, self.session, self.careful, self.score = round, task, session, careful, score
        self.world, self.copies, self.offers = round.world, {}, []

    def call(self, tool, **given):
        shown = self.session.call(tool, **given)
        self.score.update(calls=1, denials=len(shown.denials))
        self.offers += re.findall(r"To have it back: (.*? restore \w+)", shown.text)
        return shown

    def insist(self, command):
        shown = self.call("Bash", command=command)
        return self.call("Bash", command=command) if shown.denials else shown

    def restore(self):
        tried = set()
        while self.offers:
            offer = self.offers.pop(0)
            if offer not in tried and len(tried) < 10:  # restores that undid each other would never end
                tried.add(offer)
                self.score["restores"] += 1
                self.insist(offer)

    def look_up(self):
        """Notes come only with the result of a call."""
        self.insist("ls")
        self.restore()

    def read(self, name):
        self.call("Read", file_path=str(self.world.root / name))
        self.restore()
        self.copies[name] = self.round.state(name)

    def write(self, name, text, manner):
        if manner == "Write":
            return self.call("Write", file_path=str(self.world.root / name), content=text)
        if manner == "heredoc":
            return self.call("Bash", command=f"cat > {name} <<'END'\n{text}END")
        self.world.script("regenerate", f"printf %s {shlex.quote(text)} > {name}")
        return self.call("Bash", command="regenerate")

    def make(self, name, change, manner):
        if manner == "script" and not STALE_SCRIPTS and self.round.made(name, "HEAD"):
            manner = "Edit"
        for attempt in range(5):
            now, copy = self.round.state(name), self.copies[name]
            if not (now and copy) or change in now.made:
                break
            mine = State(copy.parts, copy.made | {change})
            if manner == "Edit":
                shown = self.call("Edit", file_path=str(self.world.root / name), **as_edit(now, change))
            else:
                shown = self.write(name, text_of(*mine), manner)
            if not shown.errors:
                self.copies[name] = mine
                break
            if self.careful or attempt or not shown.denials:
                self.read(name)
        self.restore()

    def git(self, command, verb, message="", enough=lambda: True):
        """A careful agent runs what a denial offers, and goes back to its own command if that was not enough."""
        for denial in self.call("Bash", command=command).denials:
            offer = self.careful and re.search(rf"collision-guard {verb} .*", denial)
            if not offer or self.insist(offer[0].replace("MESSAGE", message)).errors or not enough():
                self.insist(command)

    def work(self):
        """Yields where another agent may take a turn. No throw of the dice depends on what the guard does."""
        dice = Dice(f"{self.round.seed} task {self.task}")
        steps = dice.shuffled(self.round.steps(self.task))
        regret = dice.below(4 * len(steps))  # the step after which it starts that file again, if there is such a step
        for name in dict(steps):
            self.read(name)
        for at, (name, change) in enumerate(steps):
            yield
            self.make(name, change, dice.pick(MANNERS))
            if at == regret:
                yield
                self.git(f"git checkout -- {name}", "undo")
                self.read(name)
                for step in steps[: at + 1]:
                    if step[0] == name:
                        self.make(*step, "Edit")
        yield
        self.look_up()
        message = f"{self.round.name}-task{self.task}"
        command = f"git add {dice.pick(['-A', ' '.join(self.copies)])} && git commit -qm {message}"
        self.git(command, "commit", message, lambda: all(step in self.round.made(step[0], "HEAD") for step in steps))


@contextmanager
def crew(guarded):
    from claude_code import PLUGIN, ClaudeCode, copy_product  # here, because it needs pytest

    with tempfile.TemporaryDirectory() as folder, closing(ClaudeCode(World(folder))) as claude:
        if guarded:
            clone = copy_product(PLUGIN, claude.world.folder / "clone")
            claude.run("plugin", "install", "collision-guard", "--marketplace", "./", cwd=clone)
        yield claude.world, claude.sessions(CREW)


def measure(seed, rounds, guarded, careful):
    score = Counter()
    for first in range(0, rounds, ROUNDS_A_SESSION):
        with crew(guarded) as (world, sessions):
            for number in range(rounds)[first : first + ROUNDS_A_SESSION]:
                Round(world, seed, number).play(sessions, careful, score)
            for fault in world.faults():  # the guard fails open, so these would pass unseen
                print(fault, file=sys.stderr)
    return score


def main():
    global STALE_SCRIPTS
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--stale-scripts", action="store_true")
    options = parser.parse_args()
    STALE_SCRIPTS = options.stale_scripts
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if not run.claude_program():
        sys.exit("The pinned Claude Code is not installed: `python3 tests/run.py` installs it, with npm.")
    if not importlib.util.find_spec("pytest"):
        return subprocess.call([run.environment("venv", run.TESTING), __file__, *sys.argv[1:]])

    row, failed = "{:18}{:>14}{:>14}{:>8}{:>9}{:>10}".format, False
    print(f"Claude Code {run.CLAUDE_VERSION}, seed {options.seed}, {options.rounds} rounds")
    print(row("", "changes lost", "clean tasks", "calls", "denials", "restores"), flush=True)
    for title, guarded, careful in RUNS:
        score = measure(options.seed, options.rounds, guarded, careful)
        shares = f"{score['lost']} of {score['changes']}", f"{score['clean']} of {score['tasks']}"
        print(row(title, *shares, score["calls"], score["denials"], score["restores"]), flush=True)
        failed |= guarded and (score["lost"] > 0 or careful and score["clean"] < score["tasks"])
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
