#!/bin/sh
# Runs a command, and shows what it printed only if it fails. Usage: quietly.sh COMMAND...
output=$("$@" 2>&1) && exit 0
status=$?
printf '%s\n' "$output" >&2
exit $status
