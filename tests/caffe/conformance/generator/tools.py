"""Run the command-line programs of a Caffe installation."""

import subprocess


class Tools:
    def __init__(self, folder):
        self.folder = folder

    def run(self, cwd, program, *arguments):
        """Run `program` in `cwd` and return its stdout and stderr together."""
        result = subprocess.run(
            [str(self.folder / program), *arguments],
            cwd=str(cwd),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if result.returncode != 0:
            raise RuntimeError(f"{program} failed in {cwd}:\n{result.stdout[-2500:]}")
        return result.stdout
