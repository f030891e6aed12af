package dashboard

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"strings"
	"time"

	"github.com/sublet/sublet/client"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/pages"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/signin"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/viewer"
)

const (
	keyHeader = "Sublet-Key"
	// cookieLasts is the most that browsers allow. The sign-in decides when it is over.
	cookieLasts = 400 * 24 * time.Hour
)

var errSignedOut = errors.New("this browser is not signed in; run `sublet dashboard` for a link")

// cookieName differs by port, or two fleets on one host would sign each other out.
func cookieName(r *http.Request) string { return "sublet" + (&url.URL{Host: r.Host}).Port() }

func setCookie(w http.ResponseWriter, r *http.Request, value string, lasts time.Duration) {
	http.SetCookie(w, &http.Cookie{
		Name: cookieName(r), Value: value, Path: "/", MaxAge: int(lasts.Seconds()),
		HttpOnly: true, SameSite: http.SameSiteStrictMode,
		Secure: !Loopback(r.Host) || strings.HasPrefix(r.Header.Get("Origin"), "https:"),
	})
}

func credentialsOf(r *http.Request) signin.Credentials {
	c := signin.Credentials{Key: r.Header.Get(keyHeader)}
	if cookie, err := r.Cookie(cookieName(r)); err == nil {
		c.Cookie = cookie.Value
	}
	return c
}

func (d *Dashboard) signIn(w http.ResponseWriter, r *http.Request) {
	c, ok := d.signIns.Redeem(r.PostFormValue("code"))
	if !ok {
		http.Error(w, "That link has been used, or has expired.", http.StatusUnauthorized)
		return
	}
	d.signIns.End(credentialsOf(r))
	d.signIns.Save()
	setCookie(w, r, c.Cookie, cookieLasts)
	say(w, c.Key)
}

func (d *Dashboard) signOut(w http.ResponseWriter, r *http.Request) {
	if _, ok := d.signIns.Check(credentialsOf(r)); !ok {
		refuse(w, errSignedOut)
		return
	}
	d.signIns.End(credentialsOf(r))
	d.signIns.Save()
	setCookie(w, r, "", -time.Second)
}

// authenticate finds who a request is from, and has the leader confirm that they are still a user.
// Only a look may go by a recent answer.
func (d *Dashboard) authenticate(ctx context.Context, r *http.Request) (*pages.Visit, error) {
	g, ok := d.signIns.Check(credentialsOf(r))
	if !ok {
		return nil, errSignedOut
	}
	own, err := d.viewers.Of(g.Person)
	if err != nil {
		return nil, err
	}
	var caller *pb.Caller
	if r.Method == http.MethodGet {
		caller, err = viewer.Ask(ctx, own, "caller", own.WhoAmI)
	} else {
		caller, err = own.WhoAmI(ctx)
	}
	switch {
	case client.Code(err) == client.Forbidden || errors.Is(err, client.ErrRevoked) ||
		err == nil && signin.PersonOf(caller) != g.Person:
		d.signIns.End(credentialsOf(r))
		return nil, errSignedOut
	case err != nil:
		return nil, err
	}
	shared, err := d.viewers.Of(viewer.Everyone)
	return &pages.Visit{
		Own: own, Shared: shared, Request: r, Caller: caller, ReadOnly: g.ReadOnly, Now: time.Now().In(pages.ZoneOf(r)),
	}, err
}

func say(w http.ResponseWriter, text string) {
	w.Header().Set("Content-Type", "text/plain; charset=utf-8")
	_, _ = w.Write([]byte(text)) // The browser has gone.
}

func refuse(w http.ResponseWriter, err error) {
	status := client.Code(err)
	switch {
	case errors.Is(err, errSignedOut):
		status = http.StatusUnauthorized
	case status < http.StatusBadRequest || status > http.StatusNetworkAuthenticationRequired:
		status = http.StatusServiceUnavailable
	}
	http.Error(w, err.Error(), status)
}
