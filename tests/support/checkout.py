"""Builds a copy of the working tree, as a user would."""

import os
import re
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

ROOT = Path(os.path.realpath("tools/install")).parent.parent
CACHE = Path(os.environ["XDG_CACHE_HOME"], "shardtensor")
BAZEL = CACHE / "bin/bazel"
NVCC = os.environ.get("SHARDTENSOR_TEST_NVCC")
# Bazel would take itself for part of a test, and use that test's folders.
ENV = {name: value for name, value in os.environ.items() if not name.startswith("TEST_")}
# This build type neither optimises nor adds debug information, so it compiles fastest.
QUICK_BUILD = "-DCMAKE_BUILD_TYPE=None"
STRICT_FLAGS = "-Wall -Wextra -Werror"


def run(*words, cwd, errors_too=False, **env):
    """Returns the output of a command that has to succeed."""
    result = subprocess.run(
        list(map(str, words)),
        cwd=cwd,
        env={**ENV, **{name: str(value) for name, value in env.items()}},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=3300,
        check=False,
    )
    if result.returncode != 0:
        raise AssertionError(f"{words}:\n{result.stdout[-20000:]}{result.stderr[-20000:]}")
    return result.stdout + (result.stderr if errors_too else "")


def provide(*words):
    """Calls a function of tools/lib/install.sh, and skips the test if that fails."""
    try:
        run("bash", "-c", 'source tools/lib/install.sh && "$@"', "provide", *words, cwd=ROOT)
    except AssertionError as error:
        raise unittest.SkipTest(str(error)) from None


def scratch_folder(add_cleanup):
    """Makes a folder with a short path, which every user can reach."""
    folder = tempfile.TemporaryDirectory(dir="/tmp")
    add_cleanup(folder.cleanup)
    os.chmod(folder.name, 0o755)
    return Path(folder.name)


def clone_working_tree(top):
    """Makes `top`/clone, with the files that a commit of the working tree would have."""
    ignored = shutil.ignore_patterns(".git", "bazel-*", ".bazelrc.*", ".*_cache")
    shutil.copytree(ROOT, top / "origin", ignore=ignored, symlinks=True)
    for words in ("init -q", "add .", "-c user.name=test -c user.email=test commit -qm tree"):
        run("git", *words.split(), cwd=top / "origin", GIT_CONFIG_GLOBAL=os.devnull)
    run("git", "clone", "-q", (top / "origin").as_uri(), "clone", cwd=top)
    shutil.rmtree(top / "origin")
    return top / "clone"


def write_tutorial(path):
    """Writes the tutorial's program, and returns what the page says that it prints."""
    page = (ROOT / "docs/tutorial.md").read_text()
    path.write_text("".join(re.findall(r"(?s)```cpp\n(.*?)```", page)))
    (printed,) = re.findall(r"(?s)```text\n(.*?)```", page)
    return printed
