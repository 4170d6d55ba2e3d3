#!/bin/sh
# Starts a stage with the Python that has infocensor, whether or not its environment is active.
home=${DVC_ROOT:-.}
recorded=$(cat "$home/.infocensor/python" 2>/dev/null)
for python in "${INFOCENSOR_PYTHON:-}" "$recorded" "$home/.venv/bin/python" python3; do
    [ -x "$python" ] && break
done
# `dvc exp run --temp` must run the experiment's copy of the source, not the workspace's.
if [ -d src/infocensor ]; then
    export PYTHONPATH="$PWD/src${PYTHONPATH:+:$PYTHONPATH}"
fi
exec "$python" -P -m infocensor stage "$@"
