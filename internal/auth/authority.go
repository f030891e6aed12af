// Package auth makes the keys that close a fleet's bus, and the credentials of each identity on it.
//
// The keys stay in the home where the fleet was founded. Everyone else makes a key of their own and has it signed.
// A JWT holds only a name and a role; what a role may do is in the account's JWT, so it follows the release.
package auth

import (
	"crypto/hkdf"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nkeys"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/pki"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// ErrNoFleet means that a home has neither founded a fleet nor joined one.
var ErrNoFleet = errors.New("no fleet has been started")

const (
	accountSeed = "account.seed"
	secretsKey  = "secrets.key"
)

// Authority is the keys of a fleet's founding home, or the few that a server which has joined is given.
type Authority struct {
	home                      home.Home
	operator, system, account key
	CA                        *pki.CA
	// systemCreds belong to an existing cluster, whose operator has lent us a key.
	systemCreds string
	// amending is held while the account's JWT is read, changed and written.
	amending sync.Mutex
}

// Founded reports whether a fleet was founded in this home.
func Founded(h home.Home) bool {
	_, err := os.Stat(h.Auth(accountSeed))
	return err == nil
}

// Establish makes a home's keys, unless it has them. The caller must hold the store's lock.
func Establish(h home.Home) (*Authority, error) {
	if err := os.MkdirAll(h.Auth(""), 0o700); err != nil {
		return nil, err
	}
	if !Founded(h) {
		_, errOperator := keyIn(h.Auth("operator.seed"), nkeys.CreateOperator)
		_, errSystem := keyIn(h.Auth("system.seed"), nkeys.CreateAccount)
		_, errCA := pki.OpenCA(h.Auth("ca.key"), h.Auth("ca.pem"))
		if err := errors.Join(errOperator, errSystem, errCA, home.WriteFile(h.Auth(secretsKey), seal.NewKey())); err != nil {
			return nil, err
		}
		// This one comes last, since it marks the home as founded.
		if _, err := keyIn(h.Auth(accountSeed), nkeys.CreateAccount); err != nil {
			return nil, err
		}
	}
	a, err := Open(h)
	if err != nil {
		return nil, err
	}
	if _, err = os.Stat(AdminFile(h)); errors.Is(err, fs.ErrNotExist) {
		var credentials []byte
		if credentials, err = a.mint(adminRole, fleet.Admin); err == nil {
			err = home.WriteFile(AdminFile(h), credentials)
		}
	}
	return a, err
}

// Open reads a founding home's keys.
func Open(h home.Home) (*Authority, error) {
	if !Founded(h) {
		return nil, ErrNoFleet
	}
	a := &Authority{home: h}
	var errs [3]error
	a.operator, errs[0] = keyIn(h.Auth("operator.seed"), nil)
	a.system, errs[1] = keyIn(h.Auth("system.seed"), nil)
	a.account, errs[2] = keyIn(h.Auth(accountSeed), nil)
	// A CA that has gone must not be made anew: nobody who has joined would trust it.
	for _, name := range []string{"ca.key", "ca.pem"} {
		if _, err := os.Stat(h.Auth(name)); err != nil {
			return nil, fmt.Errorf("%w; put it back from a backup", err)
		}
	}
	err := errors.Join(errs[:]...)
	if err == nil {
		a.CA, err = pki.OpenCA(h.Auth("ca.key"), h.Auth("ca.pem"))
	}
	return a, err
}

// UseOperator has the account signed by an existing cluster's operator, and sent to it by a user of its system account.
func (a *Authority) UseOperator(keyFile, systemCreds string) error {
	text, err := os.ReadFile(keyFile)
	if err != nil {
		return err
	}
	if a.operator, err = newKey(nkeys.ParseDecoratedNKey(text)); err != nil ||
		!nkeys.IsValidPublicOperatorKey(a.operator.public) {
		return fmt.Errorf("%s holds no operator's seed, which starts with SO; export one of the operator's signing keys",
			keyFile)
	}
	a.systemCreds = systemCreds
	return nil
}

// Account is the public key of the fleet's account.
func (a *Authority) Account() string { return a.account.public }

// SecretsKey returns the key that opens a fleet's secrets, which every leader's home has.
func SecretsKey(h home.Home) (seal.Key, error) {
	key, err := os.ReadFile(h.Auth(secretsKey))
	if err == nil && seal.Key(key).Public() == nil {
		err = fmt.Errorf("%s is damaged", h.Auth(secretsKey))
	}
	if err != nil {
		return nil, fmt.Errorf("%w; put it back from a backup, since no secret can be opened without it", err)
	}
	return key, nil
}

// signer returns a role's signing key. Deriving them lets a release add a role without a migration.
func (a *Authority) signer(r role) (key, error) {
	raw, err := hkdf.Key(sha256.New, a.account.seed, nil, "sublet role "+string(r), 32)
	if err != nil {
		return key{}, err
	}
	return newKey(nkeys.FromRawSeed(nkeys.PrefixByteAccount, raw))
}

func (a *Authority) sign(r role, name, public string, adjust func(*jwt.UserClaims)) (string, error) {
	signer, err := a.signer(r)
	if err != nil {
		return "", err
	}
	claims := jwt.NewUserClaims(public)
	claims.Name, claims.IssuerAccount = name, a.account.public
	claims.SetScoped(r != adminRole)
	adjust(claims)
	return claims.Encode(signer)
}

// Sign returns the JWT of an identity's key.
func (a *Authority) Sign(identity *pb.Identity, public string) (string, error) {
	return a.sign(role(fleet.Word(identity.GetRole())), fleet.IdentityID(identity), public, func(*jwt.UserClaims) {})
}

// SignLeader returns the JWT under which a server's key runs a leader.
func (a *Authority) SignLeader(public string) (string, error) {
	return a.sign(fleet.Leader, fleet.Leader, public, func(*jwt.UserClaims) {})
}

// signInvitation returns a bearer JWT, whose key is thrown away.
func (a *Authority) signInvitation(id string, expires time.Time) (string, error) {
	user, err := newKey(nkeys.CreateUser())
	if err != nil {
		return "", err
	}
	return a.sign(invitationRole, id, user.public, func(claims *jwt.UserClaims) { claims.Expires = expires.Unix() })
}

// mint makes credentials for use in the founding home itself.
func (a *Authority) mint(r role, name string) ([]byte, error) {
	user, err := newKey(nkeys.CreateUser())
	if err != nil {
		return nil, err
	}
	token, err := a.sign(r, name, user.public, func(*jwt.UserClaims) {})
	if err != nil {
		return nil, err
	}
	return jwt.FormatUserConfig(token, user.seed)
}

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

// keyIn reads a seed, or makes one if there is none and create is not nil.
func keyIn(path string, create func() (nkeys.KeyPair, error)) (key, error) {
	seed, err := os.ReadFile(path)
	if errors.Is(err, fs.ErrNotExist) && create != nil {
		made, err := newKey(create())
		if err != nil {
			return key{}, err
		}
		return made, home.WriteFile(path, made.seed)
	}
	if errors.Is(err, fs.ErrPermission) {
		return key{}, err
	}
	loaded, errSeed := newKey(nkeys.FromSeed(seed))
	if errors.Join(err, errSeed) != nil {
		return key{}, fmt.Errorf("%s is missing or damaged; "+
			"put it back from a backup, since the fleet's data is filed under its keys", path)
	}
	return loaded, nil
}
