#!/usr/bin/env bash
# Create .venv with the Python in .python-version: create-venv.sh [INTERPRETER]
#
# Run it from the repository root. An existing .venv is kept if it has that version.
set -euo pipefail
version=$(<.python-version)
find_python=$(dirname "$0")/find-python.sh

if "$find_python" "$version" .venv/bin/python >/dev/null 2>&1; then
    # An environment that uv created has no pip.
    .venv/bin/python -c 'import pip' 2>/dev/null || .venv/bin/python -m ensurepip >/dev/null
    exit
fi
interpreter=$("$find_python" "$version" "${1:-}")
if [ -e .venv ]; then
    echo "Replacing .venv, which does not have Python $version." >&2
fi
"$interpreter" -m venv --clear .venv
