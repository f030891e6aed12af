version: "2"
linters:
  default: standard
  enable:
    - bodyclose
    - durationcheck
    - errorlint
    - forbidigo
    - gocognit
    - gocritic
    - lll
    - misspell
    - nilerr
    - noctx
    - nolintlint
    - predeclared
    - revive
    - unconvert
    - unparam
    - usestdlibvars
    - wastedassign
  settings:
    errcheck:
      # Closing what was only read, or a lock or socket on the way out, has no error worth acting on.
      # Files that were written are closed with a check.
      exclude-functions:
        - (*os.File).Close
        - (*os.Root).Close
        - (io.ReadCloser).Close
        - (*debug/elf.File).Close
        - (net.Listener).Close
        - (*net.TCPConn).Close
        - (io.Closer).Close
        - (net.Conn).Close
        - (*net.UnixListener).Close
        - (*github.com/gofrs/flock.Flock).Close
    forbidigo:
      forbid:
        - pattern: ^time\.(Now|Since|Until|Sleep|After|Tick|NewTimer|NewTicker)$
          msg: the pure core is given the time
    gocognit:
      min-complexity: 30
    lll:
      line-length: 120
  exclusions:
    rules:
      # A test's scripts and files are raw strings, which cannot be broken.
      - linters: [lll]
        path: _test\.go
        source: '`|sh, -c|kind: program|^ +args:|urllib|^\t+(git\(\)|for command in|ls |export |touch )'
      - linters: [forbidigo]
        path-except: internal/(core|fairshare|forecast)/|member-agent/reconcile/
      - linters: [gocognit]
        path: _test\.go
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/sublet/sublet]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
run:
  allow-parallel-runners: true
  build-tags: [gpu, vm]
  relative-path-mode: gitroot
