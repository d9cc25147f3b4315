#!/usr/bin/env bash
# A Ray head on this machine, to try `ray job submit` against. Ctrl-C ends it.
#
#   cluster/local-head.sh [options of `ray start`]
#
# It binds the loopback, asks for a token, and contacts nothing outside the machine.
set -euo pipefail

# Ray's clients look for the token in the same file.
export RAY_AUTH_MODE=token
if [ -z "${RAY_AUTH_TOKEN:-}" ]; then
    token=${RAY_AUTH_TOKEN_PATH:-$HOME/.ray/auth_token}
    if [ ! -s "$token" ]; then
        mkdir -p "$(dirname "$token")"
        (umask 077 && od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$token")
    fi
    RAY_AUTH_TOKEN=$(cat "$token")
    export RAY_AUTH_TOKEN
    echo "The token is in $token" >&2
fi

export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 # binds the loopback, on Linux too
export RAY_worker_niceness=0               # at Ray's 15, any busy program stalls the workers
# With statistics off, a head still posts one report, unless its address is no URL.
export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=none
# Ray asks the cloud metadata address where it runs, unless this file exists.
[ -e ~/ray_bootstrap_config.yaml ] || echo '{}' >~/ray_bootstrap_config.yaml

exec ray start --head --block "$@"
