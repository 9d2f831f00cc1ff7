"""Client libraries that need an environment of their own, kept under `.servers/clients/`.

Each has a folder here with its pinned packages and a program that prints what it saw as JSON.
"""

import fcntl
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
INSTALLED = HERE.parents[1] / ".servers" / "clients"
OFFLINE = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_VERSION_CHECK": "1",
}


def run_client(name, home, *arguments):
    """Runs with a scratch home and none of the caller's variables, so that it finds no real key."""
    if (HERE / name / "package.json").exists():
        folder = _installed(name, "package-lock.json", _npm_install)
        # Node looks for packages beside the program.
        shutil.copy(HERE / name / "program.mjs", home)
        (home / "node_modules").symlink_to(folder / "node_modules")
        command = ["node", home / "program.mjs"]
    else:
        folder = _installed(name, "requirements.txt", _pip_install)
        command = [folder / "bin" / "python", HERE / name / "program.py"]
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), **OFFLINE}
    done = subprocess.run(
        [*command, *arguments], env=environment, cwd=home, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def _installed(name, lock_file, install):
    folder, pins = INSTALLED / name, (HERE / name / lock_file).read_bytes()
    stamp = folder / "installed"
    INSTALLED.mkdir(parents=True, exist_ok=True)
    with (INSTALLED / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not stamp.exists() or stamp.read_bytes() != pins:
            shutil.rmtree(folder, ignore_errors=True)
            install(HERE / name, folder)
            stamp.write_bytes(pins)
    return folder


def _pip_install(source, folder):
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    python = folder / "bin" / "python"
    if shutil.which("uv"):
        install = ["uv", "pip", "install", "--python", python]
    else:
        # Compiling on first use is quicker, since a client imports little of what it installs.
        install = [python, "-m", "pip", "install", "--no-compile"]
    subprocess.run([*install, "--quiet", "-r", source / "requirements.txt"], check=True)


def _npm_install(source, folder):
    folder.mkdir()
    for name in ("package.json", "package-lock.json"):
        shutil.copy(source / name, folder)
    options = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    subprocess.run(["npm", "ci", *options], cwd=folder, check=True)
