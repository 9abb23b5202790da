#!/usr/bin/env bash
# Set everything up, then run the tests. Arguments go to pytest.
source "$(dirname "$0")/setup.sh" test
exec python -m pytest --numprocesses=logical --maxprocesses=4 --dist=loadfile -q "$@"
