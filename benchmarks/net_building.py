"""Times reading and building chains of 1,000 and 10,000 layers."""

import argparse
import json
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from ibsync.caffe.formats.netspec import load_net
from ibsync.caffe.net.net import Net

from results import Result, table

INPUT = 'layer { name: "in" type: "Input" top: "0" input_param { shape { dim: 2 dim: 8 } } }'


def build_s(layers: int) -> float:
    chain = [
        f'layer {{ name: "{n}" type: "Bias" bottom: "{n}" top: "{n + 1}" }}' for n in range(layers)
    ]
    with tempfile.NamedTemporaryFile("w", suffix=".prototxt") as file:
        print(INPUT, *chain, sep="\n", file=file, flush=True)
        began = time.perf_counter()
        Net(load_net(Path(file.name))).build(weight_copies=2).close()
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    arguments = parser.parse_args()
    result = Result("Reading and building a net", "ms a layer")
    for layers in 3 * (1000, 10_000):
        result.add(f"{layers:,} layers", 1000 * build_s(layers) / layers)
    print(table([result]))
    if arguments.json:
        arguments.json.write_text(json.dumps([asdict(result)], indent=2) + "\n")


if __name__ == "__main__":
    main()
