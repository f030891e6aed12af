// Package actions is the warm-pool service's side of GitHub's REST API, for one repository or organisation.
//
// A credential goes only to the address that it was given with, reads are conditional, and nothing is sent while GitHub
// has asked for a pause. A failure is an *Error whose text a user can act on. A Client is safe for concurrent use.
package actions

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/google/go-github/v93/github"
)

const (
	publicAPI    = "https://api.github.com"
	defaultGroup = 1
	perPage      = 100
	maxPages     = 10
	answerWithin = 20 * time.Second
)

// Target says where runners are registered, and with what.
type Target struct {
	// URL is empty for GitHub's own.
	URL string
	// Name is OWNER/REPOSITORY, or an organisation's alone.
	Name  string
	Group uint32
	// Credential is a token, or an App's id on one line and then its private key. Secret is what the user calls it.
	Credential, Secret string
}

// Client calls GitHub for one Target.
type Client struct {
	target Target
	// repository is empty for an organisation.
	owner, repository string
	host              string
	group             int64
	quota             *quota
	api               *github.Client
}

// New contacts nobody.
func New(target Target, quotas *Quotas) (*Client, error) {
	base, err := baseURL(cmp.Or(target.URL, publicAPI))
	if err != nil {
		return nil, err
	}
	c := &Client{target: target, host: base.Host, group: int64(cmp.Or(target.Group, defaultGroup))}
	c.owner, c.repository, _ = strings.Cut(target.Name, "/")
	credential := strings.TrimSpace(target.Credential)
	t := &transport{base: base, token: func(context.Context) (string, error) { return credential, nil }, cache: newCache()}
	payer := base.String() + " " + credential
	if strings.Contains(credential, "PRIVATE KEY") {
		app, err := c.newApp(base, credential)
		if err != nil {
			return nil, err
		}
		// Each installation has a quota of its own.
		t.token, t.refused, payer = app.installationToken, app.forgetToken, payer+" "+strings.ToLower(c.owner)
	} else if credential == "" || strings.ContainsFunc(credential, func(r rune) bool { return r <= ' ' || r > '~' }) {
		return nil, c.malformed()
	}
	c.quota = quotas.of(payer)
	t.quota = c.quota
	c.api, err = newAPI(t)
	return c, err
}

func (c *Client) malformed() error {
	return permanent("the secret %s is neither a token nor an App's id on one line and then its RSA key in PEM; "+
		"replace it with `sublet secret set %[1]s`", c.target.Secret)
}

func baseURL(text string) (*url.URL, error) {
	base, err := url.Parse(strings.TrimSuffix(text, "/") + "/")
	if err != nil || base.Host == "" || base.User != nil || base.RawQuery != "" {
		return nil, permanent("api_url is no plain address; write one such as https://github.example.com/api/v3")
	}
	local := base.Hostname() == "localhost" || net.ParseIP(base.Hostname()).IsLoopback()
	if base.Scheme != "https" && (base.Scheme != "http" || !local) {
		return nil, permanent("api_url %.200s would carry the credential unencrypted; use https", text)
	}
	return base, nil
}

func newAPI(t *transport) (*github.Client, error) {
	base := t.base.String()
	// The library's own check would know nothing of other clients with the same credential.
	return github.NewClient(github.WithHTTPClient(&http.Client{Transport: t, Timeout: answerWithin}),
		github.WithURLs(&base, &base), github.WithUserAgent("sublet"), github.WithDisableRateLimitCheck())
}

// Organisation reports whether the runners serve many repositories.
func (c *Client) Organisation() bool { return c.repository == "" }

// Access is whose jobs can reach the runners.
type Access struct {
	// Repositories are in lower case.
	Repositories []string
	// Public, if not empty, says how strangers' jobs could.
	Public string
}

// Public says how strangers' jobs could reach the runners, or "" if they cannot.
func (c *Client) Public(ctx context.Context) (string, error) {
	if c.Organisation() {
		group, err := c.runnerGroup(ctx)
		return c.publicGroup(group), err
	}
	repository, _, err := c.api.Repositories.Get(ctx, c.owner, c.repository)
	if err != nil || repository.GetPrivate() {
		return "", c.explain(err, "read the repository "+c.target.Name)
	}
	return c.target.Name + " is public, so strangers' pull requests would run on colleagues' machines; " +
		"make it private, or set allow_public: true", nil
}

func (c *Client) runnerGroup(ctx context.Context) (*github.RunnerGroup, error) {
	group, _, err := c.api.Actions.GetOrganizationRunnerGroup(ctx, c.owner, c.group)
	return group, c.explain(err, fmt.Sprintf("read runner group %d of the organisation %s", c.group, c.owner))
}

// publicGroup goes by the group, since GitHub gives a runner any job that its group admits,
// whichever job it was started for.
func (c *Client) publicGroup(group *github.RunnerGroup) string {
	if !group.GetAllowsPublicRepositories() {
		return ""
	}
	return fmt.Sprintf("runner group %d of %s admits public repositories, "+
		"so strangers' pull requests would run on colleagues' machines; "+
		"turn that off at GitHub, choose another runner_group, or set allow_public: true", c.group, c.owner)
}

// Access also proves that the credential works.
// A group that admits all repositories has the most recently pushed to first.
func (c *Client) Access(ctx context.Context) (access Access, err error) {
	if !c.Organisation() {
		access.Repositories = []string{strings.ToLower(c.target.Name)}
		access.Public, err = c.Public(ctx)
		return access, err
	}
	group, err := c.runnerGroup(ctx)
	if err != nil {
		return access, err
	}
	repositories, err := pages(func(page github.ListOptions) ([]*github.Repository, *github.Response, error) {
		if group.GetVisibility() != "selected" {
			return c.api.Repositories.ListByOrg(ctx, c.owner,
				&github.RepositoryListByOrgOptions{Sort: "pushed", Direction: "desc", ListOptions: page})
		}
		list, response, err := c.api.Actions.ListRepositoryAccessRunnerGroup(ctx, c.owner, c.group, &page)
		return list.GetRepositories(), response, err
	})
	for _, r := range repositories {
		if !r.GetArchived() && (r.GetPrivate() || group.GetAllowsPublicRepositories()) {
			access.Repositories = append(access.Repositories, strings.ToLower(r.GetFullName()))
		}
	}
	access.Public = c.publicGroup(group)
	return access, c.explain(err, "list the repositories of "+c.owner)
}

// pages follows the Link header by its page number, and so never to another address.
func pages[T any](get func(github.ListOptions) ([]T, *github.Response, error)) (all []T, err error) {
	page := github.ListOptions{PerPage: perPage}
	for range maxPages {
		some, response, err := get(page)
		if err != nil {
			return nil, err
		}
		if all, page.Page = append(all, some...), response.NextPage; page.Page == 0 {
			break
		}
	}
	return all, nil
}
