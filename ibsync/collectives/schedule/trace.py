"""Runs a program's blocks in one of the orders that they allow, and notes the moves they make.

It finds deadlocks, messages that nobody takes, and steps that race. With no race, every allowed
order gives the same result, so checking this one checks all. A send never waits for its receiver.
"""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass, field

from ibsync.collectives.ir.hazards import Hazards
from ibsync.collectives.ir.moves import Collective, Move, Slot
from ibsync.collectives.schedule.program import EFFECTS, Block, Program, Step

_Route = tuple[int, int, int]  # Sender, receiver, channel.
_StepId = tuple[int, int, int]  # Rank, block, index.
_Origin = tuple[Block, int]

_IN_TRANSIT = "in transit"
_MAX_RACES = 100
_MAX_WAITS_SHOWN = 6


@dataclass
class Trace:
    """The moves that a program made, and the races and deadlocks that were found."""

    moves: list[Move] = field(default_factory=list)
    origins: list[_Origin] = field(default_factory=list)  # The step that made each move.
    problems: list[str] = field(default_factory=list)
    finished: bool = False


@dataclass(eq=False)
class _Message:
    """A send that has not been received yet."""

    origin: _Origin
    slots: list[Slot]  # Where its chunks are: at the sender, for as long as they stay unchanged.
    past: int


def trace(program: Program, collective: Collective) -> Trace:
    """Run the program's blocks symbolically, and return their moves."""
    return _Tracer(program.blocks, collective).run()


class _Tracer:
    """Steps through all blocks.

    A `past` has a bit for each step that must have run, numbered as the steps were traced.
    """

    def __init__(self, blocks: list[Block], collective: Collective) -> None:
        self._blocks, self._collective = blocks, collective
        self._trace = Trace()
        self._next = dict.fromkeys(blocks, 0)
        self._block_pasts = dict.fromkeys(blocks, 0)
        self._step_pasts: dict[_StepId, int] = {}
        self._waiters_left = Counter(
            (block.rank, *step.after) for block in blocks for step in block.steps if step.after
        )
        self._messages: defaultdict[_Route, deque[_Message]] = defaultdict(deque)
        self._unsent: defaultdict[Slot, dict[_Message, int]] = defaultdict(dict)
        self._asleep: defaultdict[object, list[Block]] = defaultdict(list)
        self._awake = deque(blocks)
        self._traced: list[_Origin] = []
        self._hazards: Hazards[int] = Hazards()
        self._temporaries = 0

    def run(self) -> Trace:
        while self._awake:
            block = self._awake.popleft()
            if self._next[block] == len(block.steps):
                continue
            if awaited := self._awaited(block):
                self._asleep[awaited].append(block)
            elif self._take_step(block):
                self._awake.append(block)
            else:
                return self._trace
        stuck = [block for block in self._blocks if self._next[block] < len(block.steps)]
        if stuck:
            self._trace.problems.append(self._describe_deadlock(stuck))
            return self._trace
        for (_, receiver, channel), left in self._messages.items():
            self._trace.problems += [
                f"{_locate(message.origin)} sends to rank {receiver} on channel {channel}, and no "
                "step receives that."
                for message in left
            ]
        self._trace.finished = True
        return self._trace

    def _awaited(self, block: Block) -> tuple[str, _StepId | _Route] | None:
        step = block.steps[self._next[block]]
        if step.after and (block.rank, *step.after) not in self._step_pasts:
            return "step", (block.rank, *step.after)
        route = block.receive, block.rank, block.channel
        if EFFECTS[step.type].receives and not self._messages[route]:
            return "message", route
        return None

    def _take_step(self, block: Block) -> bool:
        """Return whether there is any sense in going on."""
        index = self._next[block]
        origin, step = (block, index), block.steps[index]
        effect = EFFECTS[step.type]
        past = self._block_pasts[block] | self._past_of_awaited(block, step)
        message = None
        if effect.receives:
            message = self._messages[block.receive, block.rank, block.channel].popleft()
            if len(message.slots) != step.count:
                self._trace.problems.append(
                    f"{_locate(origin)} receives {step.count} chunks, but "
                    f"{_locate(message.origin)} sends it {len(message.slots)}."
                )
                return False
            past |= message.past
        sources = self._slots(block, step.source, step.count if effect.reads else 0)
        targets = self._slots(block, step.target, step.count if effect.writes else 0)
        self._look_for_races(origin, past, sources, targets)
        past |= 1 << len(self._traced)
        self._traced.append(origin)
        results = self._make_moves(origin, message, sources, targets)
        if effect.sends:
            self._send(_Message(origin, results, past))
        self._next[block] += 1
        self._block_pasts[block] = past if self._next[block] < len(block.steps) else 0
        if (name := (block.rank, block.id, index)) in self._waiters_left:
            self._step_pasts[name] = past
            self._awake += self._asleep.pop(("step", name), ())
        return True

    def _past_of_awaited(self, block: Block, step: Step) -> int:
        if not step.after:
            return 0
        name = block.rank, *step.after
        self._waiters_left[name] -= 1
        return self._step_pasts[name] if self._waiters_left[name] else self._step_pasts.pop(name)

    def _slots(self, block: Block, place: tuple[str, int], count: int) -> list[Slot]:
        buffer, start = place
        slots = (Slot(block.rank, buffer, chunk) for chunk in range(start, start + count))
        return [self._collective.canonical(slot) for slot in slots]

    def _look_for_races(
        self, origin: _Origin, past: int, sources: list[Slot], targets: list[Slot]
    ) -> None:
        block, index = origin
        effect, rank, channel = EFFECTS[block.steps[index].type], block.rank, block.channel
        # Two blocks that share a connection race for the order of its messages.
        ends = [f"rank {rank}'s channel {channel} to rank {block.send}"] * effect.sends
        ends += [f"rank {rank}'s channel {channel} from rank {block.receive}"] * effect.receives
        shared = self._hazards.add(len(self._traced), sources, [*targets, *ends])
        for earlier, place in shared.items():
            if not past >> earlier & 1 and len(self._trace.problems) < _MAX_RACES:
                self._trace.problems.append(
                    f"{_locate(self._traced[earlier])} and {_locate(origin)} race for {place}. "
                    "Make one wait for the other, with depid and deps."
                )

    def _make_moves(
        self, origin: _Origin, message: _Message | None, sources: list[Slot], targets: list[Slot]
    ) -> list[Slot]:
        """Return where the step's results are."""
        block, index = origin
        if message is None:
            for source, target in zip(sources, targets, strict=False):
                self._move(
                    origin, source, target, target if block.steps[index].type == "re" else None
                )
            return sources
        targets = targets or [self._temporary(block.rank) for _ in sources]
        for part, target in enumerate(targets):
            self._unsent[message.slots[part]].pop(message, None)
            self._move(origin, message.slots[part], target, sources[part] if sources else None)
        return targets

    def _move(self, origin: _Origin, source: Slot, target: Slot, addend: Slot | None) -> None:
        # A message is moved only when it is received, unless what it holds is about to be lost.
        for message, part in self._unsent.pop(target, {}).items():
            message.slots[part] = self._temporary(message.origin[0].send)
            self._trace.moves.append(Move(target, message.slots[part]))
            self._trace.origins.append(message.origin)
        self._trace.moves.append(Move(source, target, addend))
        self._trace.origins.append(origin)

    def _send(self, message: _Message) -> None:
        block = message.origin[0]
        for part, slot in enumerate(message.slots):
            self._unsent[slot][message] = part
        route = block.rank, block.send, block.channel
        self._messages[route].append(message)
        self._awake += self._asleep.pop(("message", route), ())

    def _temporary(self, rank: int) -> Slot:
        self._temporaries += 1
        return Slot(rank, _IN_TRANSIT, self._temporaries)

    def _describe_deadlock(self, stuck: list[Block]) -> str:
        """Follow who waits for whom, to a circle or to a message that will never be sent."""
        by_id = {(block.rank, block.id): block for block in stuck}
        senders = {
            (block.rank, block.send, block.channel): block
            for block in stuck
            if any(EFFECTS[step.type].sends for step in block.steps[self._next[block] :])
        }
        waits: dict[Block, str] = {}
        block: Block | None = stuck[0]
        while block and block not in waits:
            awaited = self._awaited(block)
            assert awaited
            kind, (rank, other, last) = awaited
            what = f"step {last} of tb {other}"
            if kind == "message":
                what = f"a message from rank {rank} on channel {last}"
            waits[block] = f"{block.locate(self._next[block])} waits for {what}"
            block = senders.get(awaited[1]) if kind == "message" else by_id[rank, other]
        if block is None:
            return f"Deadlock: {list(waits.values())[-1]}, which no step sends."
        circle = list(waits.values())[list(waits).index(block) :]
        more = f"; and {len(circle) - _MAX_WAITS_SHOWN} more" * (len(circle) > _MAX_WAITS_SHOWN)
        return f"Deadlock, in a circle: {'; '.join(circle[:_MAX_WAITS_SHOWN])}{more}."


def _locate(origin: _Origin) -> str:
    return origin[0].locate(origin[1])
