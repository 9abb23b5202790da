#!/usr/bin/env bash
# Set everything up, then compile a real model and show what was built.
source "$(dirname "$0")/setup.sh" demo
exec python examples/demo.py "$@"
