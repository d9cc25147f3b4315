#!/usr/bin/env bash
# Print the path of a CPython interpreter: find-python.sh VERSION [INTERPRETER]
#
# With INTERPRETER, only that one is checked. Otherwise the search covers PATH, pyenv and uv.
set -euo pipefail
version=$1
explicit_interpreter=${2:-}

# Prints sys.executable, so that a pyenv shim is resolved. Ray has no free-threaded build, and
# Debian's Python lacks ensurepip unless its venv package is installed.
check_interpreter() {
    "$1" -c '
import ensurepip, sys, sysconfig
if sysconfig.get_python_version() != sys.argv[1] or sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit(1)
print(sys.executable)' "$version" 2>/dev/null </dev/null
}

list_candidates() {
    if [ -n "$explicit_interpreter" ]; then
        echo "$explicit_interpreter"
        return
    fi
    type -aP "python$version" python3 || true
    # A pyenv shim fails unless its version is selected.
    if pyenv_root=$(pyenv root 2>/dev/null); then
        printf '%s\n' "$pyenv_root/versions/$version"*/bin/python
    fi
    uv python find --system --no-project "$version" 2>/dev/null || true
}

while IFS= read -r candidate; do
    check_interpreter "$candidate" && exit
done <<<"$(list_candidates)"

problem="Python $version with venv support was not found"
if [ -n "$explicit_interpreter" ]; then
    problem="$explicit_interpreter is not Python $version with venv support"
fi
echo "$problem: install it with 'uv python install $version' or 'pyenv install $version'." >&2
exit 1
