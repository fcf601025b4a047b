"""One run for each seed: random faults while the ranks train, then a healed network and the end."""

from random import Random

from simulator.checker import require
from simulator.network import MS, SECOND, Weather
from simulator.world import Shape, World

# After these alone, every rank that was not itself the victim must still be in the job.
GENTLE = ("kill", "leave", "join", "deafen")
ROUGH = ("crash", "freeze", "cut_one_way", "partition", "heal")
# Whole numbers up to 256 are exact in bf16. The other formats deliver what they hold back.
WIRES = ("bf16", "bf16", "fp32", "fp32", "fp32", "int4", "sparse", "sparse,int8,fp32,auto,bf16")


class Chaos:
    def __init__(self, seed, tamper=None, verbose=False):
        self._random = random = Random(seed)
        shape = Shape(
            ranks=random.randint(1, 6),
            chunks=random.choice((1, 3, 8, 20, 70)),
            multicast=random.random() < 0.75,
            wire=WIRES[int(random.random() * len(WIRES))],
            receive_capacity=random.choice((8, 64, 2048)),
            first_sequence=random.choice((0, 2**32 - 20)),
        )
        weather = Weather(
            loss=random.choice((0, 0.02, 0.1, 0.2)),
            repeats=random.choice((0, 0.05, 0.3)),
            delay_ns=random.choice((MS // 4, 2 * MS)),
            jitter_ns=random.choice((0, MS, 10 * MS)),
            stragglers=random.choice((0, 0.02)),
        )
        self.world = World(shape, weather, random, tamper, verbose)
        self.world.note(f"{shape}\n{weather}")
        self._kinds = random.choice((GENTLE, GENTLE[1:], GENTLE + ROUGH, GENTLE + ROUGH))
        self.faults = []

    def run(self):
        """Return how many ranks finish."""
        world, random = self.world, self._random
        for _ in range(random.randint(1, 7)):
            # Short pauses put a fault in the midst of the last one's handover.
            self._train(random.choice((MS, 10 * MS, 100 * MS, SECOND, 3 * SECOND, 6 * SECOND)))
            self._strike(random.choice(self._kinds))
        self._train(random.choice((MS, 200 * MS, 6 * SECOND)))
        self._heal(None)
        world.run(SECOND)
        require(world.run(90 * SECOND, world.agree), "the ranks do not agree on a view")
        self._train(150 * MS)
        return self._finish()

    def _finish(self):
        world = self.world
        halted = [rank for rank in world.ranks.values() if rank.state == "halted"]
        gentle = set(self.faults) <= set(GENTLE)
        require(not (gentle and halted), f"{halted} halted for no good reason")
        # Ranks that were still getting the weights when the last holder went would give up.
        if not any(rank.weights is not None for rank in world.running()):
            return 0
        world.converge()
        survivors = world.running()
        if survivors:
            only_departures = gentle and "kill" not in self.faults
            world.checker.check_end(survivors, only_departures)
        return len(survivors)

    def _train(self, duration_ns):
        """Steps bunch just before the end, so that the next fault meets deltas on their way."""
        world, random = self.world, self._random
        for rank in world.running():
            for _ in range(random.randint(0, 4)):
                before_ns = random.random() * random.choice((duration_ns, min(duration_ns, 8 * MS)))
                world.clock.after(duration_ns - before_ns, self._step, rank)
        world.run(duration_ns)

    def _step(self, rank):
        if rank.state == "running":
            rank.step()

    def _strike(self, kind):
        running = self.world.running()
        if len(running) > 1 or (running and kind == "join"):
            victim = running[0] if self._random.random() < 0.3 else self._random.choice(running)
            self.world.note(f"{kind}: {victim}")
            self.faults.append(kind)
            getattr(self, f"_{kind}")(victim)

    def _kill(self, victim):
        victim.stop("killed")

    def _crash(self, victim):
        victim.stop("crashed")

    def _leave(self, victim):
        victim.leaving_since = self.world.clock.now

    def _join(self, _):
        self.world.join()

    def _deafen(self, victim):
        self.world.datagrams.deaf.add(victim.rank)

    def _freeze(self, victim):
        victim.freeze()

    def _cut_one_way(self, victim):
        others = [rank.rank for rank in self.world.running() if rank is not victim]
        outwards = self._random.random() < 0.5
        for other in self._random.sample(others, self._random.randint(1, len(others))):
            self._cut([(victim.rank, other) if outwards else (other, victim.rank)])

    def _partition(self, victim):
        ranks = [rank.rank for rank in self.world.running()]
        side = {victim.rank, *self._random.sample(ranks, self._random.randrange(len(ranks)))}
        self._cut([(a, b) for a in ranks for b in ranks if (a in side) != (b in side)])

    def _cut(self, pairs):
        self.world.note(f"  cut {pairs}")
        self.world.datagrams.cuts.update(pairs)
        for rank in self.world.running():
            for link in rank.links.values():
                link.wake()

    def _heal(self, _):
        self.world.note("healed")
        self.world.datagrams.cuts.clear()
        for rank in self.world.running():
            rank.thaw()
