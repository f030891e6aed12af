package actions

import (
	"bytes"
	"context"
	"io"
	"net/http"
	"net/url"
	"strings"
)

const maxAnswerBytes = 16 << 20

// transport adds the credential, the rate limits and ETags. Redirects pass through it too.
type transport struct {
	base  *url.URL
	token func(context.Context) (string, error)
	// refused may be nil, and is told when GitHub does not know the token.
	refused func()
	quota   *quota
	cache   *cache
}

type onceKey struct{}

// Once marks reads that will not be repeated, and whose answers would only push others out of the cache.
func Once(ctx context.Context) context.Context { return context.WithValue(ctx, onceKey{}, true) }

// RoundTrip reads the whole answer, up to a limit.
func (t *transport) RoundTrip(req *http.Request) (*http.Response, error) {
	ctx, address, read := req.Context(), req.URL.String(), req.Method == http.MethodGet
	if req.URL.Scheme != t.base.Scheme || req.URL.Host != t.base.Host || !strings.HasPrefix(req.URL.Path, t.base.Path) {
		return nil, permanent("%s redirects to %.100s, where the credential is not sent; correct api_url",
			t.base, req.URL.Host+req.URL.Path)
	}
	if err := t.quota.admit(ctx, routeOf(req), read); err != nil {
		return nil, err
	}
	token, err := t.token(ctx)
	if err != nil {
		return nil, err
	}
	req = req.Clone(ctx)
	req.Header.Set("Authorization", "Bearer "+token)
	kept, have := t.cache.get(address)
	if read && have {
		req.Header.Set("If-None-Match", kept.etag)
	}
	response, err := http.DefaultTransport.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, maxAnswerBytes+1))
	_ = response.Body.Close() // It was only read.
	if err != nil {
		return nil, err
	}
	if len(body) > maxAnswerBytes {
		return nil, permanent("%s answers with more than %d MiB; check api_url", t.base, maxAnswerBytes>>20)
	}
	if err := t.quota.note(routeOf(req), response, body); err != nil {
		return nil, err
	}
	switch etag := response.Header.Get("ETag"); {
	case response.StatusCode == http.StatusUnauthorized && t.refused != nil:
		t.refused()
	case read && have && response.StatusCode == http.StatusNotModified:
		response.StatusCode, body = http.StatusOK, kept.body
		response.Header.Set("Link", kept.link)
	case read && etag != "" && response.StatusCode == http.StatusOK && ctx.Value(onceKey{}) == nil:
		t.cache.put(address, answer{etag, response.Header.Get("Link"), body})
	}
	response.Body = io.NopCloser(bytes.NewReader(body))
	return response, nil
}
