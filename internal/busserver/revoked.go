package busserver

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/nats-io/jwt/v2"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/pki"
	"github.com/sublet/sublet/internal/wake"
)

// followRevocations learns of revoked servers from the account's JWT, which the server keeps. It ends the bus if this
// one is among them, and otherwise raises cut, since only by starting again can a server drop a peer.
func (s *site) followRevocations(ctx context.Context, c *certificate, cut wake.Signal) error {
	site, err := s.Home.Site()
	if err != nil {
		return err
	}
	file, known := filepath.Join(s.Home.Store("accounts"), site.GetAccount()+".jwt"), site.GetRevokedServers()
	for bus.Pause(ctx, accountsEvery) {
		text, _ := os.ReadFile(file) // One that is being replaced is read at the next look.
		account, _ := jwt.DecodeAccountClaims(string(text))
		revoked := auth.RevokedServers(account)
		if slices.Contains(revoked, pki.ServersIn(c.Load().Leaf).Own) {
			return fmt.Errorf("the server %s has been revoked; to bring this machine back, set %s to a new directory "+
				"and `sublet join` with a new token", s.name, home.Env)
		}
		if len(revoked) <= len(known) {
			continue
		}
		if err := auth.Distrust(s.Home, revoked); err != nil {
			return err
		}
		// Clients then see the new certificate as they connect again.
		if err := c.renew(ctx); err != nil {
			s.Log.Warn("cannot yet get a certificate that names the revoked server", "error", err)
		}
		if known = revoked; replicas(s.record) > 1 {
			cut.Raise()
		}
	}
	return nil
}
