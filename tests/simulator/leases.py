"""Runs the library's leases of samples against deaths, joins, outages and loops that break off.

The real `LoopLeader` and `LeaseHolder` exchange messages, which are delayed at random, and lost
with their view. The checker knows which samples' steps are in the job's weights.
"""

import argparse
import math
import random
import sys
from collections import Counter, deque

from ibsync.library.coordination.leader import LoopLeader
from ibsync.library.coordination.leases import LeaseHolder
from ibsync.library.coordination.ledger import Ledger
from ibsync.library.library_pb2 import LoopReport, RankStatus
from simulator.checker import Violation

MOST_EVENTS = 100_000


class Rank:
    def __init__(self, number, samples, ledger, epoch, prefetch):
        self.number, self.epoch, self.prefetch = number, epoch, prefetch
        self.holder = LeaseHolder((samples, 0, 0), "")
        self.holder.restart(ledger)
        self.holder.begin(epoch)
        self.view = self.steps = self.settled = 0
        self.fetched, self.unsettled = deque(), deque()  # Batches.
        self.is_exhausted = False
        self.inbox, self.outbox = deque(), deque()


class Run:
    def __init__(self, seed):
        self.random = pick = random.Random(seed)
        self.samples, self.batch = pick.randint(1, 30), pick.randint(2, 6)
        self.epochs, self.speed = pick.randint(1, 2), pick.choice([0.02, 0.2, 0.9])  # Of settling.
        self.now, self.view, self.next_rank = 0.0, 0, 0
        self.ranks, self.faults = [], Counter()
        self.learnt = Counter()  # What is in the job's weights.
        self.excused = Counter()  # What ranks had in hand, or had not made known, as they went.
        for _ in range(pick.randint(1, 4)):
            self.add_rank(Ledger(self.samples), 0)
        self.change_view()

    def run(self):
        for _ in range(self.random.randint(0, 5)):
            for _ in range(self.random.randint(0, 20)):
                self.act(self.random.choice(self.ranks), self.epochs)
            self.random.choice([self.kill, self.kill, self.join, self.cut_off, self.break_off])()
        self.finish(self.epochs)
        self.finish(self.epochs + 1)  # This pass takes up what a death at the very end has left.
        self.check()

    def finish(self, epochs):
        for _ in range(MOST_EVENTS):
            if all(rank.epoch >= epochs for rank in self.ranks):
                break
            self.act(self.random.choice(self.ranks), epochs)
        else:
            raise Violation("The passes do not end")
        for _ in range(2):  # Leases that were on their way are given back in the second round.
            for rank in self.ranks:
                while rank.unsettled:
                    self.settle(rank)
                rank.holder.give_back()
                self.report(rank)
            while busy := [r for r in self.ranks if r.view < self.view or r.outbox or r.inbox]:
                self.deliver(busy[0])

    def check(self):
        for number in range((self.epochs + 1) * self.samples):
            count = self.learnt[number]
            if not count and number < self.epochs * self.samples:
                raise Violation(f"Sample {number} is lost")
            if count > 1 + self.excused[number]:
                raise Violation(f"Sample {number} was trained on {count} times")

    def add_rank(self, ledger, epoch):
        prefetch = self.random.choice([1, 1, 3])
        self.ranks.append(Rank(self.next_rank, self.samples, ledger, epoch, prefetch))
        self.next_rank += 1

    def change_view(self):
        self.view += 1
        self.leader = LoopLeader([each.number for each in self.ranks])
        for rank in self.ranks:
            rank.outbox.clear()
            if self.random.random() < 0.5:
                rank.inbox.clear()

    def excuse(self, survivors):
        """What is in the weights, and no survivor knows of, may be done again."""
        known = {n for rank in survivors for each in rank.holder.known().done for n in each}
        self.excused.update(self.learnt.keys() - known)

    def kill(self):
        if len(self.ranks) > 1:
            self.faults["kills"] += 1
            self.ranks.remove(self.random.choice(self.ranks))
            self.excuse(self.ranks)
            self.change_view()

    def join(self):
        self.faults["joins"] += 1
        leader = self.ranks[0]
        while leader.unsettled:  # Whether the steps that it tells of settle is `kill`'s matter.
            self.settle(leader)
        self.add_rank(leader.holder.known(), leader.epoch)
        self.change_view()

    def cut_off(self):
        """A rank is given up, and comes back with the batches that its loader had fetched."""
        if len(self.ranks) > 1:
            self.faults["outages"] += 1
            self.ranks.remove(rank := self.random.choice(self.ranks))
            self.excuse(self.ranks)
            self.excused.update(number for batch in rank.fetched for number in batch)
            while self.ranks[0].unsettled:
                self.settle(self.ranks[0])
            rank.holder.restart(self.ranks[0].holder.known())
            rank.unsettled.clear()
            rank.inbox.clear()
            rank.number, rank.settled, self.next_rank = (
                self.next_rank,
                rank.steps,
                self.next_rank + 1,
            )
            self.ranks.append(rank)
            self.change_view()

    def break_off(self):
        self.faults["breaks"] += 1
        rank = self.random.choice(self.ranks)
        rank.fetched.clear()
        rank.holder.rewind()
        rank.holder.begin(rank.epoch)
        rank.is_exhausted = False

    def act(self, rank, last_epoch):
        self.now += self.random.choice([0.001, 0.001, 0.02, 0.3])
        for action, chance in ((self.deliver, 0.9), (self.settle, self.speed), (self.report, 0.8)):
            if self.random.random() < chance:
                action(rank)
        self.advance_loop(rank, last_epoch)

    def advance_loop(self, rank, last_epoch):
        if rank.epoch >= last_epoch:
            return
        if len(rank.fetched) < rank.prefetch and not rank.is_exhausted:
            if (spans := rank.holder.take(self.batch, None, self.now)) is not None:
                rank.is_exhausted = not spans
                rank.fetched.extend([[n for each in spans for n in each]] * bool(spans))
        elif rank.fetched:
            rank.steps += 1
            rank.unsettled.append(rank.fetched.popleft())
            rank.holder.open()
            rank.holder.commit(len(rank.unsettled[-1]), rank.steps)
        else:
            rank.holder.open()
            rank.epoch, rank.is_exhausted = rank.epoch + 1, False
            rank.holder.begin(rank.epoch)

    def settle(self, rank):
        if rank.unsettled:
            rank.settled += 1
            self.learnt.update(rank.unsettled.popleft())

    def report(self, rank):
        if rank.view == self.view:
            rank.holder.tick(self.settled_steps(rank), self.now)
            if lease := rank.holder.report():
                rank.outbox.append(LoopReport(status=RankStatus(has_state=True), leases=[lease]))

    def settled_steps(self, rank):
        return rank.settled

    def deliver(self, rank):
        if rank.inbox and (rank.view < self.view or self.random.random() < 0.6):
            view, update = rank.inbox[0]
            if view == rank.view:
                for lease in rank.inbox.popleft()[1].leases:
                    rank.holder.on_update(lease, self.now)
                return
        if rank.view < self.view:
            rank.view = self.view
            rank.inbox = deque(each for each in rank.inbox if each[0] == self.view)
            rank.holder.on_view()
            self.report(rank)
        elif rank.outbox:
            self.leader.add(rank.number, rank.outbox.popleft())
            updates = self.leader.updates(to_all=self.random.random() < 0.5)
            for each in self.ranks:
                if update := updates.get(each.number):
                    each.inbox.append((self.view, update))


class CountsUnsettledSteps(Run):
    """A broken rule, which the checker must notice."""

    def settled_steps(self, rank):
        return math.inf


def main():
    parser = argparse.ArgumentParser(prog="python -m simulator.leases", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--runs", type=int, default=1)
    arguments, tally = parser.parse_args(), Counter()
    for seed in range(arguments.seed, arguments.seed + arguments.runs):
        try:
            (run := Run(seed)).run()
            tally["kept each sample once"] += 1
        except Violation as violation:
            tally["BROKE AN INVARIANT"] += 1
            print(f"{violation}. Replay: make simulate OF=leases SEED={seed} RUNS=1", flush=True)
        tally.update(run.faults)
    print("\n".join(f"{count:7} {name}" for name, count in sorted(tally.items())))
    return int("BROKE AN INVARIANT" in tally)


if __name__ == "__main__":
    sys.exit(main())
