"""Time and check {name}, with the flags and the table of nccl-tests.

The exit status is 1 if any value is wrong.

examples:
  ibsync bench {name} --local 2 -b 8 -e 128M -f 2
  ibsync bench {name} 3 7000 -b 1M -e 1G -f 4 -g 8      the server of 4 machines with 8 GPUs each
  mpirun -n 16 ibsync bench {name} -b 1M -e 64M -f 2 --json
"""

import argparse

from ibsync.cli.bench_ranks import add_rank_arguments, run_ranks, size_in_bytes
from ibsync.cli.command import whole_number
from ibsync.cli.schedule import read_program
from ibsync.collectives.ir.moves import Kind
from ibsync.config.launch import MAX_RANKS, LaunchConfig
from ibsync.config.settings import GroupSettings
from ibsync.errors import InputError

KINDS: dict[str, Kind] = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "broadcast": "broadcast",
}
_OPERATIONS = ("sum", "prod", "max", "min", "avg")
_INTEGERS = ("int8", "uint8", "int32", "uint32", "int64", "uint64")
_TYPES = (*_INTEGERS, "half", "float", "double", "bfloat16")
_DEFAULT_BYTES = 32 << 20
_DEFAULT_STEP_BYTES = 1 << 20
_MAX_SIZES = 100_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("as in nccl-tests").add_argument

    def size(*flags: str, help: str) -> None:
        add(*flags, metavar="SIZE", type=size_in_bytes, help=help)

    def number(*flags: str, lowest: int, highest: int, default: int, help: str) -> None:
        add(*flags, metavar="N", type=whole_number(lowest, highest), default=default, help=help)

    size(
        "-b",
        "--minbytes",
        help=f"the first size, such as 8 or 1M (default {_DEFAULT_BYTES >> 20}M)",
    )
    size("-e", "--maxbytes", help=f"the last size (default {_DEFAULT_BYTES >> 20}M)")
    size("-i", "--stepbytes", help=f"add this each time (default {_DEFAULT_STEP_BYTES >> 20}M)")
    number("-f", "--stepfactor", lowest=1, highest=1 << 30, default=1, help="or multiply by this")
    number(
        "-n",
        "--iters",
        lowest=1,
        highest=10**9,
        default=20,
        help="timed calls (default %(default)s)",
    )
    number("-w", "--warmup_iters", lowest=0, highest=10**9, default=5, help="calls before those")
    number("-m", "--agg_iters", lowest=1, highest=10**6, default=1, help="multiplies -n")
    number(
        "-g",
        "--ngpus",
        lowest=0,
        highest=64,
        default=0,
        help="ranks in each process, each on a GPU if there are any (default: one, in host memory)",
    )
    number("-t", "--nthreads", lowest=1, highest=64, default=1, help="multiplies -g")
    number(
        "-c",
        "--check",
        lowest=0,
        highest=1000,
        default=1,
        help="checked calls (default %(default)s)",
    )
    number("-r", "--root", lowest=0, highest=MAX_RANKS - 1, default=0, help="of a broadcast")
    number(
        "-a",
        "--average",
        lowest=0,
        highest=3,
        default=1,
        help="the time is 0 rank 0's, 1 the ranks' mean (default), 2 their least, 3 their most",
    )
    number("-z", "--blocking", lowest=0, highest=1, default=0, help="no effect: every call blocks")
    add("-o", "--op", choices=(*_OPERATIONS, "all"), default="sum")
    add("-d", "--datatype", choices=(*_TYPES, "all"), default="float")
    parser.add_argument(
        "--schedule", metavar="FILE|NAME", help="MSCCL's XML, or ring, tree, pairs, doubling, dgx1"
    )
    add_rank_arguments(parser, {})


def run(arguments: argparse.Namespace) -> int:
    settings = GroupSettings.read(vars(arguments), as_flags=True)
    sizes = _sizes(arguments)

    from ibsync.bench import collective
    from ibsync.collectives.group import launch_group
    from ibsync.collectives.schedule import Schedule, builtin
    from ibsync.collectives.schedule.checked import make_schedule

    kind, named = KINDS[arguments.benchmark], arguments.schedule
    reduces = kind in ("all_reduce", "reduce_scatter")
    operations = _OPERATIONS if arguments.op == "all" else (arguments.op,)
    sweep = collective.Sweep(
        kind=kind,
        sizes=sizes,
        types=_TYPES if arguments.datatype == "all" else (arguments.datatype,),
        operations=operations if reduces else ("none",),
        root=arguments.root if kind == "broadcast" else -1,
        iterations=arguments.iters * arguments.agg_iters,
        warm_up=arguments.warmup_iters,
        checks=arguments.check,
        average=arguments.average,
    )

    def load(ranks: int | None = None) -> Schedule:
        schedule = make_schedule(read_program(named, ranks), named, None)
        if schedule.collective != kind:
            raise InputError(f"{named} is a schedule for {schedule.collective}, not for {kind}.")
        return schedule

    # A wrong file is refused before any rank is waited for.
    loaded = load() if named and named not in builtin.NAMES else None

    def work(launch: LaunchConfig, prints: bool) -> int:
        memory = collective.choose_memory(launch, bool(arguments.ngpus), sweep)
        with launch_group(launch, settings, sweep.description) as group:
            schedule = loaded or (load(group.size) if named else None)
            rows = collective.measure(group, sweep, memory, schedule)
            header = collective.TableHeader(sweep, group.size, group.transport, memory.name, named)
            show = collective.print_json if arguments.json else collective.print_table
            return int(any(row.wrong for row in (show(header, rows) if prints else list(rows))))

    return run_ranks(arguments, work, max(arguments.ngpus, 1) * arguments.nthreads)


def _sizes(arguments: argparse.Namespace) -> tuple[int, ...]:
    first, last = arguments.minbytes, arguments.maxbytes
    last = max(first or 0, _DEFAULT_BYTES) if last is None else last
    first = min(last, _DEFAULT_BYTES) if first is None else first
    if first > last:
        raise InputError(f"The first size (-b {first}) is larger than the last (-e {last}).")
    sizes = [first]
    while len(sizes) <= _MAX_SIZES:
        size = sizes[-1] + (
            _DEFAULT_STEP_BYTES if arguments.stepbytes is None else arguments.stepbytes
        )
        if arguments.stepfactor > 1:
            size = max(sizes[-1] * arguments.stepfactor, 1)
        if size > last or first == last:
            return tuple(sizes)
        sizes.append(size)
    raise InputError(f"That is over {_MAX_SIZES} sizes. Give a larger step (-i), or -f 2.")
