package signin

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"time"

	"github.com/sublet/sublet/internal/home"
)

// savedFile is the file of lasting sign-ins. It has only their digests, so it signs nobody in.
type savedFile struct {
	URL     string                  `json:"url"`
	SignIns map[string]savedSession `json:"sign_ins"`
}

type savedSession struct {
	User        string    `json:"user"`
	RevokedKeys uint32    `json:"revoked_keys"`
	Expires     time.Time `json:"expires"`
}

func readFile(file string) (k savedFile, err error) {
	text, err := os.ReadFile(file)
	if errors.Is(err, fs.ErrNotExist) {
		return k, nil
	}
	if err == nil {
		err = json.Unmarshal(text, &k)
	}
	return k, err
}

// Watched returns the URL at which browsers with lasting sign-ins will look for the dashboard, or "".
func Watched(file string) string {
	if k, _ := readFile(file); len(k.SignIns) > 0 { // The dashboard reports a damaged file.
		return k.URL
	}
	return ""
}

// Open starts with the lasting sign-ins that a file has.
func Open(file, url string, log *slog.Logger) *Store {
	s := &Store{file: file, url: url, log: log, links: sessions{}, browsers: sessions{}, streams: map[string]int{}}
	k, err := readFile(file)
	if err != nil {
		log.Warn("cannot read the lasting sign-ins; their browsers need new links", "file", file, "error", err)
	}
	for text, p := range k.SignIns {
		if sum, _ := hex.DecodeString(text); len(sum) == sha256.Size {
			s.browsers[[sha256.Size]byte(sum)] = &session{Grant{Person{p.User, p.RevokedKeys}, true, true}, p.Expires}
		}
	}
	return s
}

// Save writes the lasting sign-ins, if they have changed.
func (s *Store) Save() {
	s.saving.Lock()
	defer s.saving.Unlock()
	k := savedFile{s.url, map[string]savedSession{}}
	s.mu.Lock()
	for sum, p := range s.browsers {
		if p.Lasting {
			// Rounding spares the disk a write for each look.
			k.SignIns[hex.EncodeToString(sum[:])] = savedSession{p.Name, p.revokedKeys, p.expires.Truncate(time.Hour).UTC()}
		}
	}
	s.mu.Unlock()
	text, err := json.Marshal(k)
	before, _ := os.ReadFile(s.file) // Then it is written anew.
	if s.file == "" || bytes.Equal(text, before) || len(before)+len(k.SignIns) == 0 {
		return
	}
	if err = errors.Join(err, home.WriteFile(s.file, text)); err != nil {
		s.log.Warn("cannot save the lasting sign-ins, so a restart would undo their latest changes", "error", err)
	}
}
