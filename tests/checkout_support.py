"""What a new user starts with: a clone, and an empty virtual environment."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def clone(folder):
    """A repository whose one commit holds the working tree's files, changed or not."""
    listed = subprocess.check_output(["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT, text=True)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    for command in ("init", "add -A", "-c user.name=test -c user.email=test@example.org commit -m copy"):
        subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


def environment(folder, path):
    """The variables of a shell that has entered a new virtual environment, with `path` after it on the PATH."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    own = {"PATH": f"{folder / 'bin'}{os.pathsep}{path}", "REFCOMP_CACHE_DIR": str(folder / "cache")}
    return inherited | own | {"PIP_COMPILE": "0"}  # writing bytecode is most of an installation's time
