"""examples/channels.py, with a role on each virtual host."""

import os
import runpy
import sys
from pathlib import Path


def raw_channels_example(port):
    role = ["owner", "1", "2"][int(os.environ["NODE"])]
    sys.argv = ["channels.py", "eth0", role, f"--group={port}"]
    runpy.run_path(str(Path(__file__).parents[2] / "examples/channels.py"), run_name="__main__")
    sys.stdout.flush()
