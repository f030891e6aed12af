# Counts the words of Go's own source. `sublet get wordcount` fetches counts.txt.
kind: task
name: wordcount
ship: .
meta: {root: /usr/local/go/src, suffix: .go, shards: 6}
needs: {paths: [/usr/local/go/src]}
steps:
  - name: split
    command: [python3, words.py, split]
  - name: map
    plan: [python3, words.py, plan]
    command: [python3, words.py, map]
  - name: reduce
    command: [python3, words.py, reduce]
