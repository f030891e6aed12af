package systemd

import (
	"os"
	"path/filepath"
	"testing"
)

func TestRootsPathHasNothingThatOthersCanChange(t *testing.T) {
	open := t.TempDir()
	if err := os.Chmod(open, 0o777); err != nil {
		t.Fatal(err)
	}
	link := filepath.Join(open, "link")
	if err := os.Symlink("/usr/bin", link); err != nil {
		t.Fatal(err)
	}
	if got := rootsPath(open+":.::/usr/bin:"+link+":"+open+"/missing", "/usr/sbin:/usr/bin"); got != "/usr/bin:/usr/sbin" {
		t.Errorf("got %q", got)
	}
}

func TestOnlyProxiesAreKeptAndTheyStayText(t *testing.T) {
	got := proxyLines(map[string]string{"https_proxy": `http://u:a"$b@proxy`, "NO_PROXY": "lab", "TOKEN": "secret"})
	if want := `https_proxy="http://u:a\"\$b@proxy"` + "\n" + `NO_PROXY="lab"` + "\n"; got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
