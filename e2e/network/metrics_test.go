//go:build linux

package network

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func TestMetricsTakeATokenFromAnotherAddress(t *testing.T) {
	t.Parallel()
	need(t, "ip", "bash")
	const host = "192.0.2.1"
	m := newMachine(t)
	m.isolate("--net")
	m.ip("link set lo up", "address add "+host+" dev lo")
	m.up("--http", "0.0.0.0:8080")
	// Whoever asks may claim any host.
	ask := func(address, header string) string {
		request := `GET /metrics HTTP/1.0\r\nHost: localhost\r\n` + header + `\r\n\r\n`
		return m.must("bash", "-c", "exec 3<>/dev/tcp/"+address+"/8080; printf '"+request+"' >&3; cat <&3")
	}
	contains(t, ask("127.0.0.1", "Accept: */*"), "200 OK", "sublet_")
	contains(t, ask(host, "Accept: */*"), "401 Unauthorized", "metrics.token")
	token, err := os.ReadFile(filepath.Join(m.Home, "auth", "metrics.token"))
	m.Must(err)
	contains(t, ask(host, "Authorization: Bearer "+strings.TrimSpace(string(token))), "200 OK", "sublet_")
}
