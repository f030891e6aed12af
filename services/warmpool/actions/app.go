package actions

import (
	"context"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/golang-jwt/jwt/v5"
	"github.com/google/go-github/v93/github"
)

const (
	// GitHub takes a claim of at most ten minutes, by its own clock.
	claimBackdated, claimLasts = time.Minute, 9 * time.Minute
	renewEarly                 = 5 * time.Minute
)

// app trades an App's key for its installation's tokens.
type app struct {
	client *Client
	api    *github.Client

	mu      sync.Mutex
	token   string
	expires time.Time
}

func (c *Client) newApp(base *url.URL, credential string) (*app, error) {
	id, pem, _ := strings.Cut(credential, "\n")
	key, err := jwt.ParseRSAPrivateKeyFromPEM([]byte(pem))
	if id = strings.TrimSpace(id); err != nil || strings.Contains(id, " ") {
		return nil, c.malformed()
	}
	claim := func(context.Context) (string, error) {
		now := time.Now()
		return jwt.NewWithClaims(jwt.SigningMethodRS256, jwt.RegisteredClaims{
			Issuer: id, IssuedAt: jwt.NewNumericDate(now.Add(-claimBackdated)),
			ExpiresAt: jwt.NewNumericDate(now.Add(claimLasts)),
		}).SignedString(key)
	}
	api, err := newAPI(&transport{base: base, token: claim, quota: newQuota(), cache: newCache()})
	return &app{client: c, api: api}, err
}

// forgetToken is for one that ends early, as when the App is installed anew.
func (a *app) forgetToken() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.expires = time.Time{}
}

func (a *app) installationToken(ctx context.Context) (string, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if time.Until(a.expires) > renewEarly {
		return a.token, nil
	}
	c := a.client
	var installation *github.Installation
	var err error
	if c.Organisation() {
		installation, _, err = a.api.Apps.GetOrganizationInstallation(ctx, c.owner)
	} else {
		installation, _, err = a.api.Apps.GetRepositoryInstallation(ctx, c.owner, c.repository)
	}
	var token *github.InstallationToken
	if err == nil {
		token, _, err = a.api.Apps.CreateInstallationToken(ctx, installation.GetID(), nil)
	}
	if err != nil {
		// Its status is not that of the call which needed the token, where a 404 might mean that a runner is gone.
		err = c.explain(err, "find the App's installation on "+c.target.Name)
		return "", &Error{text: err.Error(), transient: Transient(err)}
	}
	a.token, a.expires = token.GetToken(), token.GetExpiresAt().Time
	return a.token, nil
}
