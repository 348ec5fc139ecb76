"""helm and promtool: the machine's own, or those that `make test` installs."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

DEPLOY = Path(__file__).parents[2] / "deploy"


def run(tool, *arguments):
    path = f"{os.environ['PATH']}:{sys.prefix}/tools/bin"
    executable = shutil.which(tool, path=path)
    assert executable, f"Install {tool}, or run `make tools`."
    return subprocess.run([executable, *map(str, arguments)], capture_output=True, text=True)
