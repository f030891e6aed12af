# The same as `sublet run --each rates.txt -- python3 trial.py '${SUBLET_ITEM}'` in this directory.
kind: task
name: sweep
ship: .
each: rates.txt
command: [python3, trial.py, "${SUBLET_ITEM}"]
retries: 1
