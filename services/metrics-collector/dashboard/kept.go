package dashboard

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"time"

	"github.com/sublet/sublet/internal/home"
)

// kept is the file of read-only sign-ins. It has only their digests, so it signs nobody in.
type kept struct {
	URL     string              `json:"url"`
	SignIns map[string]keptPass `json:"sign_ins"`
}

type keptPass struct {
	User        string    `json:"user"`
	RevokedKeys uint32    `json:"revoked_keys"`
	Expires     time.Time `json:"expires"`
}

func readKept(file string) (k kept, err error) {
	text, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) {
		return k, nil
	}
	if err == nil {
		err = json.Unmarshal(text, &k)
	}
	return k, err
}

// Watched returns the URL at which browsers with read-only sign-ins will look for the dashboard, or "".
func Watched(file string) string {
	if k, _ := readKept(file); len(k.SignIns) > 0 { // The dashboard reports a damaged file.
		return k.URL
	}
	return ""
}

func (d *Dashboard) loadSignIns() {
	k, err := readKept(d.SignInsFile)
	if err != nil {
		d.Log.Warn("cannot read the read-only sign-ins; their browsers need new links", "file", d.SignInsFile, "error", err)
	}
	for text, p := range k.SignIns {
		if sum, _ := hex.DecodeString(text); len(sum) == sha256.Size {
			d.signIns.browsers[[sha256.Size]byte(sum)] = &pass{grant{person{p.User, p.RevokedKeys}, true}, p.Expires}
		}
	}
}

func (d *Dashboard) saveSignIns() {
	d.saving.Lock()
	defer d.saving.Unlock()
	k := kept{d.URL, map[string]keptPass{}}
	d.signIns.mu.Lock()
	for sum, p := range d.signIns.browsers {
		if p.readOnly {
			// Rounding spares the disk a write for each look.
			k.SignIns[hex.EncodeToString(sum[:])] = keptPass{p.name, p.revokedKeys, p.expires.Truncate(time.Hour).UTC()}
		}
	}
	d.signIns.mu.Unlock()
	text, err := json.Marshal(k)
	before, _ := os.ReadFile(d.SignInsFile) // Then it is written anew.
	if d.SignInsFile == "" || bytes.Equal(text, before) || len(before)+len(k.SignIns) == 0 {
		return
	}
	if err = errors.Join(err, home.WriteFile(d.SignInsFile, text)); err != nil {
		d.Log.Warn("cannot save the read-only sign-ins, so a restart would undo their latest changes", "error", err)
	}
}
