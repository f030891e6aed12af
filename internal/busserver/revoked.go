package busserver

import (
	"context"
	"fmt"
	"os"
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
	file, known := auth.ServersAccountFile(s.Home, site.GetAccount()), site.GetRevokedServers()
	for seen := ""; bus.Pause(ctx, accountsEvery); {
		text, _ := os.ReadFile(file) // One that is being replaced is read at the next look.
		if string(text) == seen {
			continue
		}
		seen = string(text)
		account, _ := jwt.DecodeAccountClaims(seen)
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
		// That has made the certificate due. It is renewed first, so that clients see the new one as they connect again.
		c.lookNow(ctx)
		if known = revoked; replicas(s.record) > 1 {
			cut.Raise()
		}
	}
	return nil
}
