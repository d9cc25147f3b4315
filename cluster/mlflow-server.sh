#!/usr/bin/env bash
# An MLflow server for a cluster's runs: cluster/mlflow-server.sh FOLDER [options of `mlflow server`]
#
# FOLDER, on a local disk, gets the database and the artifacts. For PostgreSQL, set
# MLFLOW_BACKEND_STORE_URI. The server has no login, and listens on the loopback: run it on Ray's
# head, the only node that talks to it, and reach its pages through an SSH tunnel.
set -euo pipefail
mkdir -p "${1:?Give a folder for the database and the artifacts.}"
folder=$(cd "$1" && pwd)

export MLFLOW_BACKEND_STORE_URI=${MLFLOW_BACKEND_STORE_URI:-sqlite:///$folder/mlflow.db}
export MLFLOW_DISABLE_TELEMETRY=true DO_NOT_TRACK=true MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false
exec mlflow server --host 127.0.0.1 --port 5000 --workers 1 \
    --artifacts-destination "$folder/artifacts" "${@:2}"
