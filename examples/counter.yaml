# A shell loop that saves its count on SIGTERM and picks it up again, wherever it is started next.
kind: program
name: counter
prefer: [member=m1]
command:
  - sh
  - -c
  - |
    n=$(cat count 2>/dev/null || echo 0)
    trap 'echo $n > count; exit' TERM
    while :; do n=$((n + 1)); echo "$n on $SUBLET_MEMBER"; sleep 1 & wait; done
