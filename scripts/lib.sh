# shellcheck shell=bash
# What the scripts share. Sourcing it moves to the root of the checkout.
# It keeps to Bash 3.2, which macOS ships.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

say() { printf '%s\n' "$*" >&2; }

fail() {
    say "error: $*"
    exit 1
}

has() { command -v "$1" >/dev/null; }

find_python() {
    local candidate
    for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
        if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    fail "Python 3.11 or later is needed. Install it, or name it: PYTHON=/path/to/python3 $0"
}

# once STAMP FINGERPRINT COMMAND...: runs the command unless it has succeeded with this fingerprint.
once() {
    local stamp=$1 fingerprint=$2
    shift 2
    if [[ ! -f $stamp || $(cat "$stamp") != "$fingerprint" ]]; then
        "$@"
        echo "$fingerprint" >"$stamp"
    fi
}

# Environments hold absolute paths, so a checkout that has moved counts as a change.
fingerprint() { { pwd && cat "$@"; } | cksum; }

make_venv() {
    local folder=$1 python
    "$folder/bin/python" -c 'import pip' 2>/dev/null && return
    python=$(find_python)
    say "Making $folder"
    "$python" -m venv "$folder" ||
        fail "$python cannot make an environment. On Debian and Ubuntu: apt-get install python3-venv"
}

pip_install() {
    local folder=$1
    shift
    say "Installing into $folder: $*"
    "$folder/bin/python" -m pip install --quiet --disable-pip-version-check "$@"
}

# install_pinned FOLDER NAME: installs requirements/NAME.txt, which lists every dependency.
install_pinned() {
    local folder=$1 pins=requirements/$2.txt
    once "$folder/.installed-$2" "$(fingerprint "$pins")" \
        pip_install "$folder" --no-deps --requirement "$pins"
}

# project_venv NAME: brings .venv up to date with the gateway and requirements/NAME.txt.
project_venv() {
    make_venv .venv
    install_pinned .venv "$1"
    once .venv/.installed-project "$(fingerprint pyproject.toml)" \
        pip_install .venv --no-deps --editable .
}

# as_root COMMAND...: never asks for a password.
as_root() {
    if [[ $EUID == 0 ]]; then "$@"; else has sudo && sudo --non-interactive "$@" 2>/dev/null; fi
}

# need_program COMMAND DEBIAN_PACKAGE HOMEBREW_FORMULA: installs it where it can, else says how.
need_program() {
    local program=$1 package=$2 formula=$3
    has "$program" && return
    say "Installing $program"
    if has apt-get; then
        as_root apt-get update -qq >&2 &&
            as_root env DEBIAN_FRONTEND=noninteractive \
                apt-get -o DPkg::Lock::Timeout=120 install -qq --no-install-recommends \
                "$package" >/dev/null ||
            true
    elif has brew; then
        brew install "$formula" >&2 || true
    fi
    has "$program" || fail "$program is needed, and could not be installed. Put it on PATH:
  Debian, Ubuntu:  sudo apt-get install $package
  macOS:           brew install $formula"
}
