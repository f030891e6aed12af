// Package auth makes the keys that close a fleet's bus, and the credentials of each identity on it.
package auth

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nkeys"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/fleet"
	"github.com/sublet/sublet/internal/home"
)

// ErrNoFleet means that a home has never held a fleet.
var ErrNoFleet = errors.New("no fleet has been started")

// Trust is what the server needs to know in operator mode.
type Trust struct {
	Operator *jwt.OperatorClaims
	// Accounts maps each account's public key to its JWT.
	Accounts map[string]string
}

// Establish makes a home's keys, unless it has them, and returns the claims that they sign.
// The caller must hold the store's lock. Only seeds are kept, so the claims always follow this release.
func Establish(h home.Home) (*Trust, error) {
	if err := os.MkdirAll(h.Auth(), 0o700); err != nil {
		return nil, err
	}
	operator, errOperator := keyPair(h, "operator", nkeys.CreateOperator)
	system, errSystem := keyPair(h, "system", nkeys.CreateAccount)
	account, errAccount := keyPair(h, accountKey, nkeys.CreateAccount)
	if err := errors.Join(errOperator, errSystem, errAccount); err != nil {
		return nil, err
	}
	trust := &Trust{Operator: jwt.NewOperatorClaims(operator.public), Accounts: map[string]string{}}
	trust.Operator.Name, trust.Operator.SystemAccount = "sublet", system.public
	if _, err := trust.Operator.Encode(operator); err != nil {
		return nil, err
	}
	fleetClaims := jwt.NewAccountClaims(account.public)
	fleetClaims.Name = "sublet"
	fleetClaims.Limits.JetStreamLimits = jwt.JetStreamLimits{MemoryStorage: jwt.NoLimit, DiskStorage: jwt.NoLimit, Streams: jwt.NoLimit, Consumer: jwt.NoLimit}
	for _, claims := range []*jwt.AccountClaims{jwt.NewAccountClaims(system.public), fleetClaims} {
		token, err := claims.Encode(operator)
		if err != nil {
			return nil, err
		}
		trust.Accounts[claims.Subject] = token
	}
	admin, err := Issue(h, fleet.Admin)
	if err != nil {
		return nil, err
	}
	return trust, home.WriteFile(AdminFile(h), admin.Credentials)
}

// AdminFile is the credentials file with which the CLI, and the nats CLI, act as the admin.
func AdminFile(h home.Home) string { return filepath.Join(h.Auth(), "admin.creds") }

// Admin returns the admin's identity.
func Admin(h home.Home) (bus.Identity, error) {
	credentials, err := os.ReadFile(AdminFile(h))
	if errors.Is(err, fs.ErrNotExist) {
		err = ErrNoFleet
	}
	return bus.Identity{Name: fleet.Admin, Credentials: credentials, Address: h.Address}, err
}

// Issue makes credentials for the admin, a service or a member, from the keys in a home.
func Issue(h home.Home, name string) (bus.Identity, error) {
	account, err := keyPair(h, accountKey, func() (nkeys.KeyPair, error) { return nil, ErrNoFleet })
	if err != nil {
		return bus.Identity{}, err
	}
	user, err := newKey(nkeys.CreateUser())
	if err != nil {
		return bus.Identity{}, err
	}
	claims := jwt.NewUserClaims(user.public)
	claims.Name, claims.Permissions = name, permissions(name)
	token, err := claims.Encode(account)
	if err != nil {
		return bus.Identity{}, err
	}
	credentials, err := jwt.FormatUserConfig(token, user.seed)
	return bus.Identity{Name: name, Credentials: credentials, Address: h.Address}, err
}

const accountKey = "account"

type key struct {
	nkeys.KeyPair
	public string
	seed   []byte
}

func newKey(pair nkeys.KeyPair, err error) (key, error) {
	if err != nil {
		return key{}, err
	}
	public, errPublic := pair.PublicKey()
	seed, errSeed := pair.Seed()
	return key{pair, public, seed}, errors.Join(errPublic, errSeed)
}

func keyPair(h home.Home, name string, create func() (nkeys.KeyPair, error)) (key, error) {
	path := filepath.Join(h.Auth(), name+".seed")
	seed, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		made, err := newKey(create())
		if err != nil {
			return key{}, err
		}
		return made, home.WriteFile(path, made.seed)
	}
	if err != nil {
		return key{}, err
	}
	loaded, err := newKey(nkeys.FromSeed(seed))
	if err != nil {
		return key{}, fmt.Errorf("%s is damaged (%w); put it back from a backup, since the fleet's data is filed under its key", path, err)
	}
	return loaded, nil
}
