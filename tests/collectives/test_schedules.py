"""The schedule language, the checker and the XML, and schedules on real buffers."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
from collectives import battery
from collectives.threads import run_ranks

from ibsync import ClusterError, InputError, Schedule
from ibsync.cli.main import main
from ibsync.collectives import topologies
from ibsync.collectives.language import (
    XML,
    AllGather,
    AllReduce,
    AllToAll,
    Buffer,
    Check,
    Chunk,
    Collective,
    MSCCLProgram,
    ReduceChunk,
    ReduceScatter,
    chunk,
)
from ibsync.collectives.schedule import builtin, xml_in

PUBLISHED = Path(__file__).parents[3] / "shared" / "msccl"
published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason=f"{PUBLISHED} is absent")
IN, OUT = Buffer.input, Buffer.output


def run(schedule, counts=(0, 1, 13, 70001), machines=None):
    """Each count is of one block, and is tried out of place and in place."""

    def work(group):
        rank, size, call = group.rank, group.size, getattr(group, schedule.collective)
        for count in counts:
            shared_out = schedule.collective in ("reduce_scatter", "all_to_all")
            rows = battery.inputs(size, count * (size if shared_out else 1), "float32")
            expected = {
                "all_reduce": lambda rows=rows: rows.sum(0),
                "all_gather": lambda rows=rows: rows,
                "reduce_scatter": lambda rows=rows: np.split(rows.sum(0), size)[rank],
                "all_to_all": lambda rows=rows: np.split(rows, size, 1)[rank].ravel(),
            }[schedule.collective]()
            mine = rows[rank].copy()
            battery.same(call(mine, out=np.ones_like(expected), schedule=schedule), expected)
            battery.same(mine, rows[rank])
            battery.same(call(mine, schedule=schedule), expected)
            if schedule.collective == "all_reduce":
                mean = call(rows[rank].copy(), "mean", schedule=schedule)
                battery.same(mean, battery.reduced(rows, "mean"))

    run_ranks(machines or schedule.ranks, work)


def program(collective, topology=None, instances=1):
    topology = topology or topologies.fully_connected(collective.num_ranks)
    return MSCCLProgram("mine", topology, collective, instances)


@published
@pytest.mark.parametrize("name", ["ring_8_1", "ap_1", "ag_hier_4_Simple"])
def test_a_published_schedule_passes_and_runs(name, capsys):
    path = PUBLISHED / f"{name}.xml"
    assert main(["schedule", "check", str(path)]) == 0
    assert "is right" in capsys.readouterr().out
    schedule = Schedule.load(path)
    run(schedule)
    assert Schedule.from_xml(schedule.to_xml())._result.digest == schedule._result.digest


@published
def test_the_wrong_published_schedule_is_refused(capsys):
    assert main(["schedule", "check", str(PUBLISHED / "ar_1.xml")]) == 2
    said = capsys.readouterr().err
    assert "32 of its 64 slots" in said
    assert "rank 0 input[5] is missing the contribution of ranks 4, 5, 6, 7" in said


def test_two_dgx1s_in_the_older_dialect_run_on_16_ranks(capsys):
    topology = topologies.distributed_fully_connected(topologies.dgx1(), 2, 1)
    rings = [[first + gpu for gpu in (1, 3, 2, 6, 7, 5, 4, 0)] for first in (0, 8)]
    with program(AllReduce(16, 1, True), topology):
        sums = []
        for first, *rest in rings:
            total = chunk(first, IN, 0)
            for rank in rest:
                total = total.reduce(rank, IN, 0)
            sums.append(total)
        arrived = [sums[1].send(1, IN, 0), sums[0].send(9, IN, 0)]
        for each, ring in zip(arrived, rings, strict=True):
            total = each.reduce(ring[-1], buffer=IN, index=0)
            for rank in ring[-2::-1]:
                total = total.send(rank, IN, 0)
        XML()
        assert Check()
    run(Schedule.from_xml(capsys.readouterr().out, topology), (1, 40009), "a" * 8 + "b" * 8)


def test_three_dgx1s_run_on_24_ranks():
    run(Schedule.builtin("dgx1", 24), (1, 40009))


@pytest.mark.parametrize("machines", range(1, 8))
def test_dgx1_keeps_to_its_links_on_any_number_of_machines(machines, capsys):
    assert main(["schedule", "check", f"dgx1:{8 * machines}", "--topology", "dgx1"]) == 0
    assert "different orders" not in capsys.readouterr().out


@pytest.mark.parametrize("name", sorted(set(builtin.NAMES) - {"dgx1"}))
def test_the_built_in_all_reduces_pass_the_checker(name):
    for ranks in (*range(1, 12), 33):
        again = Schedule.from_xml(Schedule.builtin(name, ranks).to_xml())
        assert not again._result.notes
    run(Schedule.builtin(name, 3))


@pytest.mark.parametrize("inplace", [False, True])
def test_the_newer_dialect_with_scratch_groups_and_instances(inplace):
    with program(ReduceScatter(3, 2, inplace), instances=2) as made:
        for owner in range(3):
            low, high = chunk(owner, IN, 2 * owner, 2).split(2)
            total = high.group(low).copy(owner, OUT, 0)
            for other in {0, 1, 2} - {owner}:
                total.reduce(chunk(other, IN, 2 * owner, 2).copy(owner, "inbox", ch=1))
    run(made.schedule())


@pytest.mark.parametrize("inplace", [False, True])
def test_all_gather_and_all_to_all(inplace):
    with program(AllGather(3, 1, inplace), topologies.ring(3)) as gather:
        for rank in range(3):
            place = (IN, 0) if inplace else (OUT, rank)
            chunk(rank, IN, 0).copy(rank, *place).copy((rank + 1) % 3, *place).copy((rank + 2) % 3)
    run(gather.schedule())
    with program(AllToAll(3, 1, inplace)) as swap:
        parts = [chunk(rank, IN, index) for rank in range(3) for index in range(3)]
        for part in [each.copy(each.get_dst_rank(), "held") for each in parts]:
            part.copy(part.rank, OUT, part.get_dst_index())
    run(swap.schedule())


@pytest.mark.parametrize("seed", range(3))
def test_a_random_right_program_runs(seed):
    choose = random.Random(seed)
    with program(AllReduce(4, 3, bool(seed % 2)), instances=1 + seed % 2) as made:
        for index in range(3):
            parts = [chunk(rank, IN, index) for rank in range(4)]
            while len(parts) > 1:
                choose.shuffle(parts)
                moved = parts.pop().copy(choose.randrange(4), "way", ch=choose.randrange(3))
                parts[0].reduce(moved, ch=choose.randrange(3))
            for rank in choose.sample(range(4), 4):
                parts.append(choose.choice(parts).copy(rank, OUT, index))
    run(Schedule.from_xml(made.generate_xml()), (300007,), "aabb")


def test_a_collective_of_ones_own_is_checked_printed_and_run():
    class SumAtOne(Collective):
        def init_buffers(self):
            return [{IN: [Chunk(rank, 0)], OUT: [None]} for rank in range(2)]

        def check(self, prog):
            newer = ReduceChunk(-1, []).reduce(-1, Chunk(0, 0)).reduce(-1, Chunk(1, 0))
            return (
                prog.buffers[1][OUT][0] == newer == ReduceChunk([Chunk(1, 0)]).reduce(Chunk(0, 0))
            )

    with program(SumAtOne(2, 1, False)) as made:
        total = chunk(0, IN, 0).copy(1, OUT, 0)
        assert not Check()
        with pytest.raises(InputError, match="fails the check of SumAtOne"):
            made.schedule()
        total.reduce(chunk(1, IN, 0))
        assert Check()
    with pytest.raises(InputError, match="coll='custom', and so does not say"):
        Schedule.from_xml(made.generate_xml())
    schedule = made.schedule()

    def work(group):
        mine = np.array([1, 5]) + 2 * group.rank
        return [group.custom(mine, op, schedule=schedule).tolist() for op in ("sum", "max")]

    assert run_ranks(2, work) == [[[0, 0], [0, 0]], [[4, 12], [3, 7]]]


class Unchecked(Collective):
    """Two chunks of input, and three of output."""

    def init_buffers(self):
        return [
            {IN: [Chunk(rank, 0), Chunk(rank, 1)], OUT: [None] * 3}
            for rank in range(self.num_ranks)
        ]

    def check(self, prog):
        return True


@pytest.mark.parametrize("inplace", [False, True])
def test_a_custom_collective_keeps_what_it_does_not_write(inplace):
    with program(Unchecked(4, 1, inplace), instances=3) as made:
        for rank in range(2):  # Rank 3 takes no part.
            chunk(rank, IN, 0, 2).copy(rank + 1, "way").copy(rank + 1, OUT, 1)
    schedule = made.schedule()

    def work(group):
        for count in (0, 1, 70001):
            rows = battery.inputs(4, 2 * count, "float32")
            expected = np.full(3 * count, 9, np.float32)
            if group.rank in (1, 2):
                expected[count:] = rows[group.rank - 1]
            out = np.full(6 * count, 9, np.float32)[::2]
            battery.same(group.custom(rows[group.rank], out=out, schedule=schedule), expected)
        with pytest.raises(InputError, match="multiple of 2"):
            group.custom(np.ones(3), schedule=schedule)
        with pytest.raises(InputError, match="no mean"):
            group.custom(np.ones(2), "mean", schedule=schedule)

    run_ranks("aabb", work)


def test_a_custom_collective_in_place_ends_in_its_input():
    with program(Unchecked(2, 1, True)) as made:
        chunk(1, IN, 0).reduce(chunk(0, IN, 1))
    schedule = made.schedule()

    def work(group):
        data = np.array([1, 2]) + 10 * group.rank
        anew = group.custom(data, schedule=schedule)
        battery.same(group.custom(data, out=data, schedule=schedule), anew)
        return data.tolist()

    assert run_ranks(2, work) == [[1, 2], [13, 12]]
    with program(Unchecked(2, 1, False)) as made:
        chunk(0, "empty", 0).copy(1, OUT, 0)
    with pytest.raises(InputError, match=r"test_schedules.py:\d+ uses .* nothing has written"):
        made.schedule()


@pytest.mark.parametrize(
    ("times", "fault"), [(0, "is missing the contribution of rank 1"), (2, "of rank 1 doubled")]
)
def test_a_wrong_program_is_told_its_line(times, fault, capsys):
    with program(AllReduce(2, 1, True)) as made:
        for _ in range(times):
            chunk(0, IN, 0).reduce(chunk(1, IN, 0))
        chunk(0, IN, 0).copy(1)
        assert not Check()
    assert re.search(
        rf"rank 1 input\[0\] .*{fault}.*test_schedules.py:\d+", capsys.readouterr().err
    )
    with pytest.raises(InputError, match=fault):
        made.schedule()


BAD_STEPS = {
    r"test_schedules.py:\d+: dgx1 has no link from rank 0 to rank 5": lambda c: c.copy(5),
    "no rank 8": lambda c: c.copy(8),
    "which has 2 chunks": lambda c: c.copy(1, IN, 1),
    "differ in size": lambda c: c.reduce(chunk(1, IN, 0)),
    "3 equal parts": lambda c: c.split(3),
    "whole numbers": lambda c: c.copy(0.5),
}


@pytest.mark.parametrize("message", BAD_STEPS)
def test_a_bad_step_is_refused_at_once(message):
    with (
        program(AllReduce(8, 2, True), topologies.dgx1()),
        pytest.raises(InputError, match=message),
    ):
        BAD_STEPS[message](chunk(0, IN, 0, 2))


def pair(*ranks, scratch=1):
    """Two ranks' XML. A rank is a list of blocks, and a block is its steps as `type src dst`."""
    text = '<algo name="pair" nchunksperloop="1" ngpus="2" coll="allreduce" inplace="1">\n'
    for rank, blocks in enumerate(ranks):
        text += f'<gpu id="{rank}" i_chunks="1" o_chunks="0" s_chunks="{scratch}">\n'
        for number, block in enumerate(blocks):
            text += f'<tb id="{number}" send="{1 - rank}" recv="{1 - rank}" chan="0">\n'
            for index, step in enumerate(block.split(", ")):
                kind, source, target, depid, deps = (*step.split(), -1, -1)[:5]
                text += (
                    f'<step s="{index}" type="{kind}" srcbuf="{source}" srcoff="0" cnt="1" '
                    f'dstbuf="{target}" dstoff="0" depid="{depid}" deps="{deps}" hasdep="1"/>\n'
                )
            text += "</tb>\n"
        text += "</gpu>\n"
    return text + "</algo>"


SWAP = pair(["s i i, rrc i i"], ["s i i, rrc i i"])


@pytest.mark.parametrize(
    "text",
    [
        SWAP,
        pair(["s i i, r i i"], ["rrcs i i"]),
        pair(["s i i, rcs i i"], ["rrs i i, r i i"]),
        pair(["s i i, r s s", "nop i i 0 1, re s i"], ["cpy i s, rrc i i, s s i"]),
    ],
)
def test_every_type_of_step_runs_with_more_data_than_a_link_holds(text):
    run(Schedule.from_xml(text), (1, 2_000_003))


WRONG = {
    r"Deadlock, in a circle: rank 0 tb 0 step 0 \(line 4\) waits for a message from rank 1": pair(
        ["rrc i i, s i i"], ["rrc i i, s i i"]
    ),
    "Deadlock.* waits for step 0 of tb 1.* waits for step 0 of tb 0": pair(
        ["nop i i 1 0", "nop i i 0 0"], []
    ),
    "rank 1 tb 0 step 0 .* which no step sends": pair([], ["r i i"]),
    "no step receives that": pair(["s i i, r i i, s i i"], ["rrcs i i"]),
    r"race for rank 0 scratch\[0\]": pair(["s i i, r s s", "re s i"], ["s i i, rrc i i"]),
    r"uses rank 0 scratch\[0\], which nothing has written": pair(["re s i"], []),
    "contribution of rank 0 doubled": pair(["s i i, rrc i i"], ["rrcs i i"]),
    "With outofplace=1": SWAP.replace('inplace="1"', 'inplace="1" outofplace="1"'),
    "XML:1: this is not well-formed": "",
    r"XML:\d+: this is not well-formed": SWAP[:-30],
    "undefined entity": SWAP.replace("pair", "&pair;"),
    "no DOCTYPE and no entities": f'<!DOCTYPE algo [<!ENTITY a "b"><!ENTITY c "&a;&a;">]>{SWAP}',
    "larger than 16 MiB": SWAP + " " * xml_in.MAX_FILE_BYTES,
    "<html> does not belong": "<html/>",
    "ngpus='99999999'": SWAP.replace('ngpus="2"', 'ngpus="99999999"'),
    "no <gpu> 2": SWAP.replace('ngpus="2"', 'ngpus="3"'),
    "nchunksperloop='999999999'": SWAP.replace('loop="1"', 'loop="999999999"'),
    "XML:4: <step> has cnt='many'": SWAP.replace('cnt="1"', 'cnt="many"'),
    "type='add'": SWAP.replace("rrc", "add"),
    "has no coll": SWAP.replace("coll=", "call="),
    "which has 0 chunks": pair(["cpy i s"], [], scratch=0),
    "which this <gpu> lacks": pair(["nop i i 0 7"], []),
    "has send=-1": SWAP.replace('send="1"', 'send="-1"'),
}


@pytest.mark.parametrize("message", WRONG)
def test_wrong_xml_is_refused_with_its_place(message):
    with pytest.raises(InputError, match=message):
        Schedule.from_xml(WRONG[message])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "a.xml").write_bytes(SWAP.replace("\n", "\r\n").encode(encoding))
    assert Schedule.load(tmp_path / "a.xml").ranks == 2


def test_a_transfer_needs_a_link(capsys):
    assert main(["schedule", "check", "ring:4", "--topology", "line"]) == 2
    assert "line(4) has no link from 3 to 0" in capsys.readouterr().err


def test_show_draws_each_round(tmp_path, capsys):
    (tmp_path / "a.xml").write_text(pair(["s i i, r i i"], ["rrcs i i"]))
    assert main(["schedule", "show", str(tmp_path / "a.xml")]) == 0
    picture = "round  0   1\n    1  o---+   input[0]\n    2  <---o   input[0]\n"
    assert picture in capsys.readouterr().out


@pytest.mark.parametrize("action", ["check", "show", "xml"])
def test_a_schedules_name_stays_text(action, tmp_path, capsys):
    xml = Schedule.builtin("ring", 2).to_xml().replace("allreduce_ring", "a&#10;forged&#155;2J")
    (path := tmp_path / "b\x1b.xml").write_text(xml)
    assert main(["schedule", action, str(path)]) == 0
    output = capsys.readouterr().out
    assert output.replace("\n", "").isprintable() and "\nforged" not in output
    assert action != "xml" or Schedule.from_xml(output).name == "a\nforged\x9b2J"


@pytest.mark.parametrize("text", ["<algo", Schedule.builtin("ring", 4).to_xml()], ids=len)
def test_a_files_name_forges_no_line_of_an_error(text, tmp_path, capsys):
    (path := tmp_path / "a\nforged").write_text(text)
    assert main(["schedule", "check", str(path), "--topology", "line"]) == 2
    assert r"a\nforged" in capsys.readouterr().err


def test_ranks_must_use_the_same_schedule_for_its_own_purpose():
    def work(group):
        with pytest.raises(InputError, match="all_reduce on 3 ranks, and this is all_reduce on 2"):
            group.all_reduce(np.ones(4), schedule=Schedule.builtin("ring", 3))
        with pytest.raises(InputError, match="this is all_gather"):
            group.all_gather(np.ones(4), schedule=Schedule.builtin("ring", 2))
        with pytest.raises(ClusterError, match="calls do not match"):
            group.all_reduce(
                np.ones(4), schedule=Schedule.builtin(["ring", "doubling"][group.rank], 2)
            )

    run_ranks(2, work)
