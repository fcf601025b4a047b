"""One run for each seed: random faults and restarts, and then all must come together again."""

from itertools import combinations
from random import Random

from ibsync.cluster.control_pb2 import View
from ibsync.cluster.rendezvous.presence import PAUSE_S
from simulator.checker import require
from simulator.outages.machines import PORT, Network
from simulator.outages.process import Process

DEATHS = ("kill", "kill", "leave", "kill_all", "restart", "restart", "restart_all")
OUTAGES = ("crash", "freeze", "cut_link", "partition", "partition", "outage", "heal", "heal")


class Outages:
    """The job has `peers`, or else a server that waits for `clients`.

    They may not name every machine. Then only its ranks' memories and its leader's calls lead to
    the job, and some machines come late. With `forgets` the job has always grown, and a
    restarted process has no memory. There may then be two jobs, but not in the end.
    """

    def __init__(self, seed, verbose=False, forgets=False):
        self._random = random = Random(seed)
        self._verbose, self._forgets = verbose, forgets
        count = random.randint(2, 5)
        self.network = Network(count, random)
        named = count if random.random() < 0.5 and not forgets else random.randint(1, count - 1)
        self._kinds = DEATHS + OUTAGES + ("turn_over",) * 3 * (named < count)
        first = count if forgets else random.randint(named, max(named, count - 1))
        self._first = self.network.machines[:first]
        self.peers, self.clients = (
            [(each.host, PORT) for each in self.network.machines][:named],
            None,
        )
        if random.random() < 0.5:
            self.peers, self.clients = [], named - 1
        self.note(f"{count} machines, peers {self.peers}, clients {self.clients}")
        self.processes = {}  # By number, dead or alive.
        self.faults, self.jobs = [], 0
        self.has_changed = self.has_given_way = False

    def run(self):
        """Return how many jobs ranks have begun to form."""
        random = self._random
        for machine in self._first:
            self._start(machine)
        self._pass(random.choice((0.5, 20, 20, 20)))
        for _ in range(random.randint(2, 7)):
            kind = random.choice(self._kinds)
            self.faults.append(kind)
            self.note(kind)
            getattr(self, f"_{kind}")()
            # Short pauses put a fault in the midst of what the last one began.
            self._pass(random.choice((0.001, 0.05, 0.4, 1, 3, 7, 10)))
        self._heal()
        self._restart_all()
        self._pass(120)
        require(self._is_whole(), "the ranks do not come together again")
        require(self._forgets or not self.has_given_way, "a job gives way though there is no other")
        return self.jobs

    def note(self, text):
        if self._verbose:
            print(f"{self.network.now:8.3f} {text}")

    def note_forming(self, source, group):
        """Return the new job's number."""
        self.note(f"{source} forms a job of {[each.process for each in group]}")
        best = max(each.progress[0] for each in group)
        require(group[0].progress[0] == best, "a job forms from an older state than a rank brought")
        self.jobs += 1
        return self.jobs

    def note_view(self, process):
        self.has_changed = True
        if self._verbose:
            self.note(
                f"{process} installs {process.place}: {[m.process for m in process.view.members]}"
            )
        if process.can_train() and not self._forgets:
            for other in self._alive():
                is_apart = other.can_train() and other.place != process.place
                require(not is_apart, f"there are two jobs, of {process} and of {other}")

    def refuses(self, machine, member):
        """Whether a probe finds that a member's process has gone."""
        process = machine.process
        if not process:
            return True
        answers = not process.is_frozen and process.state != "forming"
        return answers and process.own.process != member.process

    def _alive(self):
        return [machine.process for machine in self.network.machines if machine.process]

    def _is_whole(self):
        process = self.network.machines[0].process
        if not (process and process.can_train()):
            return False
        return len(process.view.members) == len(self.network.machines)

    def _pass(self, duration_s):
        """Let time go by, but little of it once a job has all the machines and nothing is amiss."""
        network = self.network
        is_calm = not any(each.unreachable or not each.is_up for each in network.machines)
        is_calm = is_calm and not any(each.is_frozen for each in self._alive())

        def is_done():
            changed, self.has_changed = self.has_changed, False
            return changed and is_calm and self._is_whole()

        end, self.has_changed = network.now + duration_s, True
        if network.advance(end, is_done) and duration_s < 100:
            network.advance(min(end, network.now + 0.7), lambda: False)

    def _victim(self):
        alive = self._alive()
        leaders = [
            each
            for each in alive
            if each.state == "member" and each.view.members[0].rank == each.rank
        ]
        victims = leaders if leaders and self._random.random() < 0.3 else alive
        chosen = self._random.sample(victims, min(1, len(victims)))
        self.note(f"  {chosen}")
        return chosen

    def _kill(self):
        for victim in self._victim():
            victim.die()

    def _leave(self):
        for victim in self._victim():
            victim.die("" if victim.is_frozen else "it left.")

    def _kill_all(self):
        for victim in self._alive():
            victim.die()

    def _crash(self):
        for victim in self._victim():
            victim.machine.is_up = False
            victim.die()

    def _freeze(self):
        for victim in self._victim():
            victim.is_frozen = True

    def _turn_over(self):
        """The listed ranks die, a machine joins, and older ones die. The dead may restart apart."""
        for victim in [each for each in self._alive() if each.own.HasField("place")]:
            victim.die()
        self._pass(self._random.choice((0.001, 3)))
        older, idle = self._alive(), [m for m in self.network.machines if not m.process]
        if older and idle:
            self._start(idle[-1], older[0].machine)
            self._pass(self._random.choice((0.4, 3, 3)))
        for victim in older:
            if victim.state != "dead" and self._random.random() < 0.8:
                victim.die()
                self._pass(self._random.choice((0.001, 1)))
        if self._random.random() < 0.6:
            side = [each.machine for each in self._alive()]
            self._cut((a, b) for a in side for b in self.network.machines if b not in side)
            self._restart_all()

    def _restart(self):
        idle = [machine for machine in self.network.machines if not machine.process]
        for machine in self._random.sample(idle, min(1, len(idle))):
            self._start(machine)

    def _restart_all(self):
        for machine in self.network.machines:
            if not machine.process:
                self._start(machine)

    def _start(self, machine, contact=None):
        if self._forgets:
            machine.memory = View()
        self.start(machine, contact)

    def start(self, machine, contact=None):
        """A `contact` is a live machine at which the user points the new process too."""
        machine.is_up, number = True, self._random.getrandbits(16) << 8 | len(self.processes) + 1
        self.processes[number] = Process(self, machine, number, contact)
        self.note(f"  {machine.process} starts")
        self.network.after(PAUSE_S, self._call_lost_addresses)

    def _call_lost_addresses(self):
        for process in self._alive():
            process.call_lost_addresses()

    def _cut(self, pairs):
        for one, other in pairs:
            self.note(f"  {one.host} from {other.host}")
            one.unreachable.add(other), other.unreachable.add(one)

    def _cut_link(self):
        self._cut([self._random.sample(self.network.machines, 2)])

    def _partition(self):
        machines = self.network.machines
        side = self._random.sample(machines, self._random.randrange(1, len(machines)))
        self._cut((a, b) for a, b in combinations(machines, 2) if (a in side) != (b in side))

    def _outage(self):
        self._cut(combinations(self.network.machines, 2))

    def _heal(self):
        for machine in self.network.machines:
            machine.unreachable.clear()
        for process in self._alive():
            process.is_frozen = False
