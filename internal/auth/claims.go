package auth

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nkeys"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const accountFile = "account.jwt"

// forEver is the time up to which a revoked key's JWTs are refused, whenever they were signed.
var forEver = time.Date(2999, 1, 1, 0, 0, 0, 0, time.UTC)

// Claims returns the JWTs that a server starts from.
func (a *Authority) Claims() (*pb.Claims, error) {
	operator := jwt.NewOperatorClaims(a.operator.public)
	operator.Name, operator.SystemAccount = "sublet", a.system.public
	operatorJWT, errOperator := operator.Encode(a.operator)
	systemJWT, errSystem := a.keep("system.jwt", jwt.NewAccountClaims(a.system.public))
	accountJWT, errAccount := a.AccountJWT(nil)
	return &pb.Claims{Operator: operatorJWT, Accounts: []string{systemJWT, accountJWT}},
		errors.Join(errOperator, errSystem, errAccount)
}

// AccountJWT adds keys to those that the fleet's account refuses, and returns its JWT.
// The list is kept here as well as in the document, so that a server which starts refuses them before any leader is up.
func (a *Authority) AccountJWT(revoke *pb.RevokedKeys) (string, error) {
	a.amending.Lock()
	defer a.amending.Unlock()
	claims := jwt.NewAccountClaims(a.account.public)
	claims.Name = "sublet"
	claims.Limits.JetStreamLimits = jwt.JetStreamLimits{
		MemoryStorage: jwt.NoLimit, DiskStorage: jwt.NoLimit, Streams: jwt.NoLimit, Consumer: jwt.NoLimit,
	}
	_, kept, err := a.kept(accountFile)
	if err != nil {
		return "", err
	}
	if kept != nil {
		claims.Revocations = kept.Revocations
	}
	for _, public := range revoke.GetKeys() {
		claims.RevokeAt(public, forEver)
	}
	if err := a.addSigners(claims, roles); err != nil {
		return "", err
	}
	for _, server := range union(serversOf(kept), revoke.GetServers()) {
		claims.Tags = append(claims.Tags, serverTag+strings.ToLower(server))
		if _, revoked := claims.Revocations[server]; revoked {
			continue
		}
		standby, err := a.standby(server)
		if err == nil {
			err = standby.addSigners(claims, standbyRoles)
		}
		if err != nil {
			return "", err
		}
	}
	return a.keep(accountFile, claims)
}

// InheritRevocations has the fleet's account refuse all that another home of the same fleet knows to be revoked, and
// returns those keys. The fleet's own home knows from its keys, and any server's from what its bus was last sent.
func (a *Authority) InheritRevocations(from home.Home) (keys []string, err error) {
	revoked := &pb.RevokedKeys{}
	for _, file := range []string{from.Auth(accountFile), ServersAccountFile(from, a.Account())} {
		text, _ := os.ReadFile(file) // The home may be empty, or its damage be the reason for a restore.
		if known, err := jwt.DecodeAccountClaims(string(text)); err == nil && known.Subject == a.Account() {
			revoked.Keys = union(revoked.GetKeys(), slices.Collect(maps.Keys(known.Revocations)))
			revoked.Servers = union(revoked.GetServers(), RevokedServers(known))
		}
	}
	_, err = a.AccountJWT(revoked)
	return revoked.GetKeys(), err
}

// ServersAccountFile is where a home's server keeps the JWT of an account.
func ServersAccountFile(h home.Home, account string) string {
	return filepath.Join(h.Store("accounts"), account+".jwt")
}

func (a *Authority) addSigners(claims *jwt.AccountClaims, roles []role) error {
	for _, r := range roles {
		signer, err := a.signer(r)
		if err != nil {
			return err
		}
		if r == adminRole {
			claims.SigningKeys.Add(signer.public)
			continue
		}
		scope := jwt.NewUserScope()
		scope.Key, scope.Role, scope.Template.Permissions, scope.Template.BearerToken =
			signer.public, string(r), r.permissions(), r == invitationRole
		claims.SigningKeys.AddScopedSigner(scope)
	}
	return nil
}

// kept returns nothing for a file that is missing or damaged. The leader's list makes that good.
func (a *Authority) kept(file string) (string, *jwt.AccountClaims, error) {
	text, err := os.ReadFile(a.home.Auth(file))
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return "", nil, err
	}
	claims, _ := jwt.DecodeAccountClaims(string(text))
	return string(text), claims, nil
}

// keep signs claims anew only if they have changed.
func (a *Authority) keep(file string, claims *jwt.AccountClaims) (string, error) {
	text, old, err := a.kept(file)
	if err != nil {
		return "", err
	}
	for {
		signed, err := claims.Encode(a.operator)
		if err != nil {
			return "", err
		}
		fresh, err := jwt.DecodeAccountClaims(signed)
		switch {
		case err != nil:
			return "", err
		case old != nil && old.Issuer == fresh.Issuer && reflect.DeepEqual(old.Account, fresh.Account):
			return text, nil
		case old == nil || old.IssuedAt != fresh.IssuedAt:
			return signed, home.WriteFile(a.home.Auth(file), []byte(signed))
		}
		// Servers tell two JWTs apart by the second in which they were signed, and might keep the older of a pair.
		time.Sleep(time.Until(time.Unix(old.IssuedAt+1, 0)))
	}
}

// System returns an identity in the system account, which alone may change what servers trust.
func (a *Authority) System() (bus.Identity, error) {
	id := bus.Identity{Name: "system", Locator: homeLocator{a.home}}
	if a.systemCreds != "" {
		var err error
		id.Credentials, err = os.ReadFile(a.systemCreds)
		return id, err
	}
	user, err := newKey(nkeys.CreateUser())
	if err != nil {
		return id, err
	}
	token, err := jwt.NewUserClaims(user.public).Encode(a.system)
	if err == nil {
		id.Credentials, err = jwt.FormatUserConfig(token, user.seed)
	}
	return id, err
}

// Push gives the account's JWT to every server in reach. The others fetch it from those when they return.
func Push(ctx context.Context, system *nats.Conn, accountJWT string) error {
	return AskServers(ctx, system, "CLAIMS.UPDATE", []byte(accountJWT), nil)
}

// AskServers makes a request of the system account, and reads the first answer into reply, which may be nil.
func AskServers(ctx context.Context, system *nats.Conn, what string, body []byte, reply any) error {
	msg, err := system.RequestWithContext(ctx, "$SYS.REQ."+what, body)
	if err != nil {
		return err
	}
	var answer struct{ Error *struct{ Description string } }
	if err := json.Unmarshal(msg.Data, &answer); err != nil {
		return err
	}
	if answer.Error != nil {
		return fmt.Errorf("the server refuses: %s", answer.Error.Description)
	}
	if reply == nil {
		return nil
	}
	return json.Unmarshal(msg.Data, reply)
}
