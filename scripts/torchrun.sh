#!/bin/sh
# Runs one machine's part of a job under torchrun. Call it on each machine, with INDEX from 0.
set -eu
if [ $# -lt 4 ]; then
  echo "Usage: scripts/torchrun.sh MACHINES INDEX FIRST_HOST:PORT CONFIG [key=value ...]" >&2
  exit 2
fi
machines=$1 index=$2 first=$3
shift 3
root=$(dirname "$(dirname "$(readlink -f "$0")")")
set -- --nnodes="$machines" --node-rank="$index" --nproc-per-node=1 \
  --master-addr="${first%:*}" --master-port="${first##*:}" \
  --no-python "${COHORT:-$root/scripts/cohort}" train "$@"
if [ -n "${TORCHRUN:-}" ]; then exec "$TORCHRUN" "$@"; fi
# Builds first, so that no machine keeps the others waiting.
environment=$(python3 "$root/scripts/bootstrap.py" cohort)
exec "$environment/bin/python" -m torch.distributed.run "$@"
