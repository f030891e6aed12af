package actions

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"net/http"
	"strings"

	"github.com/google/go-github/v93/github"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Registration is a runner as GitHub knows it.
type Registration struct {
	ID           int64
	Name         string
	Online, Busy bool
}

// Registrations lists everyone's, or with a name only that one.
func (c *Client) Registrations(ctx context.Context, name string) (all []Registration, err error) {
	found, err := pages(func(page github.ListOptions) (_ []*github.Runner, response *github.Response, err error) {
		options := &github.ListRunnersOptions{ListOptions: page}
		if name != "" {
			options.Name = &name
		}
		var list *github.Runners
		if c.Organisation() {
			list, response, err = c.api.Actions.ListOrganizationRunners(ctx, c.owner, options)
		} else {
			list, response, err = c.api.Actions.ListRunners(ctx, c.owner, c.repository, options)
		}
		return list.GetRunners(), response, err
	})
	for _, r := range found {
		// A server that ignored the filter must not have another's runner removed.
		if name == "" || r.GetName() == name {
			all = append(all, Registration{r.GetID(), r.GetName(), r.GetStatus() == "online", r.GetBusy()})
		}
	}
	return all, c.explain(err, "list the runners of "+c.target.Name)
}

// Register returns a new runner's id and its secret configuration.
// An idle registration of the same name, whose configuration was lost on its way, is replaced.
func (c *Client) Register(ctx context.Context, name string, labels []string) (id int64, config string, err error) {
	create := func() (made *github.JITRunnerConfig, err error) {
		request := github.CreateJITConfigRequest{Name: name, RunnerGroupID: c.group, Labels: labels}
		if c.Organisation() {
			made, _, err = c.api.Actions.CreateOrgJITConfig(ctx, c.owner, request)
		} else {
			made, _, err = c.api.Actions.CreateRepoJITConfig(ctx, c.owner, c.repository, request)
		}
		return made, c.explain(err, "register a runner with "+c.target.Name)
	}
	made, err := create()
	if status(err) == http.StatusConflict {
		if _, err = c.Deregister(ctx, 0, name); err == nil {
			made, err = create()
		}
	}
	if id, config = made.GetRunner().GetID(), made.GetEncodedJITConfig(); err == nil && (id == 0 || config == "") {
		err = permanent("%s registered a runner without giving its id and configuration; check api_url", c.host)
	}
	return id, config, err
}

// ErrBusy means that GitHub keeps a registration because it has a job.
var ErrBusy = errors.New("the runner has a job")

// Deregister goes by the name if id is 0. Once it has succeeded, no job can reach the runner.
func (c *Client) Deregister(ctx context.Context, id int64, name string) (found bool, err error) {
	if ctx = Urgent(ctx); id == 0 {
		named, err := c.Registrations(Once(ctx), name)
		if len(named) == 0 {
			return false, err
		}
		id = named[0].ID
	}
	if c.Organisation() {
		_, err = c.api.Actions.RemoveOrganizationRunner(ctx, c.owner, id)
	} else {
		_, err = c.api.Actions.RemoveRunner(ctx, c.owner, c.repository, id)
	}
	switch err = c.explain(err, "remove a runner from "+c.target.Name); status(err) {
	case http.StatusUnprocessableEntity:
		return true, ErrBusy
	case http.StatusNotFound:
		// A credential that has lost its access is told the same, of a runner that may well have a job.
		_, err = c.Registrations(ctx, "")
		return false, err
	}
	return err == nil, err
}

// Downloads lists GitHub's runner program for Linux, leaving out any that could not be checked.
func (c *Client) Downloads(ctx context.Context) (downloads []*pb.RunnerDownload, err error) {
	var all []*github.RunnerApplicationDownload
	if c.Organisation() {
		all, _, err = c.api.Actions.ListOrganizationRunnerApplicationDownloads(ctx, c.owner)
	} else {
		all, _, err = c.api.Actions.ListRunnerApplicationDownloads(ctx, c.owner, c.repository)
	}
	if err != nil {
		return nil, c.explain(err, "list the runner program's downloads for "+c.target.Name)
	}
	for _, d := range all {
		if sum, err := hex.DecodeString(d.GetSHA256Checksum()); d.GetOS() == "linux" && err == nil &&
			len(sum) == sha256.Size {
			downloads = append(downloads, &pb.RunnerDownload{
				Architecture: d.GetArchitecture(), Url: d.GetDownloadURL(), Sha256: strings.ToLower(d.GetSHA256Checksum()),
				Token: d.GetTempDownloadToken(),
			})
		}
	}
	if len(downloads) == 0 {
		return nil, permanent("%s offers no runner program for Linux with a checksum; give the pool a command", c.host)
	}
	return downloads, nil
}
