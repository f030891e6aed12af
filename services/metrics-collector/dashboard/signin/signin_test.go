package signin

import (
	"log/slog"
	"path/filepath"
	"testing"
)

func TestOnlyALastingSignInOutlastsARestart(t *testing.T) {
	for _, grant := range []Grant{{}, {ReadOnly: true}, {ReadOnly: true, Lasting: true}} {
		file := filepath.Join(t.TempDir(), "sign-ins.json")
		before := Open(file, "http://127.0.0.1:1", slog.Default())
		code, _ := before.NewCode(grant)
		captured, ok := before.Redeem(code)
		if before.Save(); !ok {
			t.Fatalf("the link for %+v is refused", grant)
		}
		if got, ok := Open(file, "", slog.Default()).Check(captured); ok != grant.Lasting || ok && got != grant {
			t.Errorf("after a restart, %+v gives %+v and %t", grant, got, ok)
		}
	}
}
