//go:build linux

package github

import (
	"cmp"
	"crypto"
	"crypto/rsa"
	"crypto/sha256"
	"encoding/base64"
	"encoding/json"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"
)

const (
	apiPath     = "/api/v3"
	hourlyQuota = 5000
)

type object = map[string]any

// call is one request of the API. scope is its repository or organisation.
type call struct {
	*http.Request
	scope  string
	header http.Header
}

func (c call) id() int64 {
	n, _ := strconv.ParseInt(c.PathValue("id"), 10, 64) // Nothing has the id 0.
	return n
}

func refuse(status int, message string) (int, any) {
	return status, object{"message": message, "status": fmt.Sprint(status)}
}

func notFound() (int, any) { return refuse(http.StatusNotFound, "Not Found") }

// restAPI is the side of the server that sublet calls. Tests and runners use the rest.
type restAPI struct{ *Server }

func (s restAPI) mount(mux *http.ServeMux) {
	route := func(method, path string, handle func(call) (int, any)) {
		mux.HandleFunc(method+" "+apiPath+path,
			func(w http.ResponseWriter, r *http.Request) { s.locked(func() { s.answer(w, r, handle) }) })
	}
	const repository, organisation = "/repos/{owner}/{repo}", "/orgs/{owner}"
	for _, scope := range []string{repository, organisation} {
		route("GET", scope+"/installation", func(call) (int, any) { return http.StatusOK, object{"id": 7} })
		route("GET", scope+"/actions/runners", s.listRunners)
		route("GET", scope+"/actions/runners/downloads", s.listDownloads)
		route("POST", scope+"/actions/runners/generate-jitconfig", s.generateConfig)
		route("DELETE", scope+"/actions/runners/{id}", s.deleteRunner)
	}
	route("POST", "/app/installations/7/access_tokens", func(call) (int, any) {
		return http.StatusCreated, object{"token": s.installationToken(), "expires_at": stamp(time.Now().Add(time.Hour))}
	})
	route("GET", repository, func(c call) (int, any) { return http.StatusOK, s.repositoryJSON(c.scope) })
	route("GET", repository+"/actions/runs", s.listRuns)
	route("GET", repository+"/actions/runs/{id}", s.getRun)
	route("GET", repository+"/actions/runs/{id}/jobs", s.listJobs)
	route("POST", repository+"/actions/jobs/{id}/rerun", s.rerunJob)
	route("GET", organisation+"/repos", func(c call) (int, any) {
		var all []object
		for _, name := range s.repositoriesOf(c.scope) {
			all = append(all, s.repositoryJSON(name))
		}
		return http.StatusOK, s.page(c, all)
	})
	route("GET", organisation+"/actions/runner-groups/{id}", func(c call) (int, any) {
		if c.id() != 1 {
			return notFound()
		}
		return http.StatusOK, object{
			"id": 1, "name": "Default", "default": true, "visibility": "all", "allows_public_repositories": s.publicGroups,
		}
	})
}

func (s restAPI) repositoriesOf(scope string) []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.public)),
		func(name string) bool { return name != scope && !strings.HasPrefix(name, scope+"/") })
}

func (s *Server) repositoryJSON(name string) object {
	return object{"full_name": name, "private": !s.public[name], "archived": false}
}

func (s restAPI) answer(w http.ResponseWriter, r *http.Request, handle func(call) (int, any)) {
	c := call{r, strings.ToLower(strings.TrimSuffix(r.PathValue("owner")+"/"+r.PathValue("repo"), "/")), w.Header()}
	s.counts.Requests++
	var status int
	var body any
	switch {
	case s.fault != nil:
		s.counts.Faults++
		status, body = refuse(s.fault.Status, s.fault.Message)
	case !s.authorised(r):
		status, body = refuse(http.StatusUnauthorized, "Bad credentials")
	case c.scope != "" && len(s.repositoriesOf(c.scope)) == 0:
		status, body = notFound()
	default:
		status, body = handle(c)
	}
	data, _ := json.Marshal(body) // It is all plain values.
	if r.Method == http.MethodGet && status == http.StatusOK {
		etag := fmt.Sprintf(`W/"%x"`, sha256.Sum256(data))
		if c.header.Set("ETag", etag); r.Header.Get("If-None-Match") == etag {
			status = http.StatusNotModified
			s.counts.NotModified++
			s.used--
			c.header.Del("Link")
		}
	}
	s.used++
	c.header.Set("Content-Type", "application/json; charset=utf-8")
	c.header.Set("X-RateLimit-Limit", fmt.Sprint(hourlyQuota))
	c.header.Set("X-RateLimit-Remaining", fmt.Sprint(max(hourlyQuota-s.used, 0)))
	c.header.Set("X-RateLimit-Reset", fmt.Sprint(s.reset.Unix()))
	if s.fault != nil {
		for name, value := range s.fault.Header {
			c.header.Set(name, value)
		}
	}
	w.WriteHeader(status)
	_, _ = w.Write(data) // A 204 and a 304 take no body.
}

func (s restAPI) authorised(r *http.Request) bool {
	bearer, ok := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	if !strings.HasSuffix(r.URL.Path, "/installation") && !strings.HasSuffix(r.URL.Path, "/access_tokens") {
		return ok && (bearer == Token || bearer == s.installationToken())
	}
	parts := strings.Split(bearer, ".")
	if len(parts) != 3 || s.options.AppKey == nil {
		return false
	}
	payload, _ := base64.RawURLEncoding.DecodeString(parts[1]) // What is damaged fails below.
	signature, _ := base64.RawURLEncoding.DecodeString(parts[2])
	var claims struct {
		Iss      string
		Iat, Exp int64
	}
	sum, now := sha256.Sum256([]byte(parts[0]+"."+parts[1])), time.Now().Unix()
	return json.Unmarshal(payload, &claims) == nil &&
		rsa.VerifyPKCS1v15(s.options.AppKey, crypto.SHA256, sum[:], signature) == nil &&
		claims.Iss == AppID && claims.Iat <= now && now < claims.Exp && claims.Exp <= now+600
}

func (s restAPI) page(c call, all []object) []object {
	query := c.URL.Query()
	size, _ := strconv.Atoi(query.Get("per_page")) // Each has a default.
	page, _ := strconv.Atoi(query.Get("page"))
	size, page = min(cmp.Or(size, 30), cmp.Or(s.options.PageSize, 100)), max(page, 1)
	if page > 1 {
		s.counts.LaterPages++
	}
	if page*size < len(all) {
		query.Set("page", fmt.Sprint(page+1))
		c.header.Set("Link", fmt.Sprintf(`<%s%s?%s>; rel="next"`, s.http.URL, c.URL.Path, query.Encode()))
	}
	return append([]object{}, all[min((page-1)*size, len(all)):min(page*size, len(all))]...)
}

func (s restAPI) list(c call, key string, all []object) (int, any) {
	return http.StatusOK, object{"total_count": len(all), key: s.page(c, all)}
}

// stamp is in whole seconds, as GitHub's times are.
func stamp(t time.Time) any {
	if t.IsZero() {
		return nil
	}
	return t.UTC().Format(time.RFC3339)
}

func (s *Server) installationToken() string {
	return "stand-in-installation-token-" + strconv.FormatInt(s.revocations.Load(), 10)
}

// RevokeAppTokens ends the tokens that the App has been given so far.
func (s *Server) RevokeAppTokens() { s.revocations.Add(1) }
