#!/bin/sh
# Runs start.py with the first Python that works, and never fails: some exit codes would block the call.
# `run.sh start` is the start of a session, the one moment at which the person is told of a missing Python.
here=${0%[/\\]*}
if [ "$1" = start ]; then
    set -- hook
    asks=yes
fi
for python in "${COLLISION_GUARD_PYTHON:-python3}" python py; do
    # The Windows Store's placeholder is on the PATH but exits with an error, and leaves the payload unread.
    if "$python" -IS "$here/start.py" "$@" 2>/dev/null; then
        exit 0
    fi
done
if [ -n "${asks:-}" ]; then
    echo '{"systemMessage": "Collision Guard is off: it found no Python 3.9 or newer. Install one, or set COLLISION_GUARD_PYTHON to its path in the env block of settings.json, then restart."}'
fi
exit 0
