package dashboard

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"strings"
)

// policy allows no inline script or style, which is why every bar is an SVG with its size in attributes.
const policy = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; " +
	"form-action 'none'; base-uri 'none'; frame-ancestors 'none'"

const maxForm = 32 << 10

// Loopback reports whether a host, with or without a port, can only mean the machine that it is used on.
func Loopback(host string) bool {
	name := (&url.URL{Host: host}).Hostname()
	address, err := netip.ParseAddr(name)
	return strings.EqualFold(name, "localhost") || err == nil && address.IsLoopback()
}

// CheckURL returns an address for Config.URL, unless sign-ins would cross a network to it in the clear.
func CheckURL(text string) (string, error) {
	u, err := url.Parse(text)
	switch {
	case err != nil || u.Hostname() == "" || u.Scheme != "http" && u.Scheme != "https":
		return "", fmt.Errorf("%.200q is not a URL; write one such as https://sublet.example.org", text)
	case strings.Trim(u.Path, "/") != "" || u.RawQuery != "" || u.Fragment != "" || u.User != nil:
		return "", fmt.Errorf("%.200q has more than a host and port; the dashboard needs the root of its own", text)
	case u.Scheme == "http" && !Loopback(u.Host):
		return "", fmt.Errorf("sign-ins would reach %.200s in the clear; "+
			"give the https:// address of a proxy, or have users run `sublet dashboard --here`", text)
	}
	return u.Scheme + "://" + u.Host, nil
}

// LocalURL is where a browser on this machine reaches a listener over loopback, or "" if it cannot.
func LocalURL(listener string) string {
	host, port, _ := net.SplitHostPort(listener) // Then there is no listener.
	if address, err := netip.ParseAddr(host); err == nil && address.IsUnspecified() {
		host = "127.0.0.1"
	}
	if listener = net.JoinHostPort(host, port); !Loopback(listener) {
		return ""
	}
	return "http://" + listener
}

// knownHost keeps out a site that has pointed its own name at this machine, and a browser that has come over a network
// without TLS.
func (d *Dashboard) knownHost(host string) bool {
	own, err := url.Parse(d.URL)
	return Loopback(host) || err == nil && own.Host != "" &&
		strings.EqualFold(own.Hostname(), (&url.URL{Host: host}).Hostname())
}

func (d *Dashboard) guard(next http.Handler) http.Handler {
	next = http.NewCrossOriginProtection().Handler(http.MaxBytesHandler(next, maxForm))
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for name, value := range map[string]string{
			"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff", "Referrer-Policy": "no-referrer",
			"Cache-Control":              "no-store",
			"Cross-Origin-Opener-Policy": "same-origin", "Cross-Origin-Resource-Policy": "same-origin",
		} {
			w.Header().Set(name, value)
		}
		if !d.knownHost(r.Host) {
			http.Error(w, "sublet's dashboard answers only on loopback and at its --dashboard-url, "+
				"so that no sign-in crosses a network in the clear.\n"+
				"Run `sublet dashboard --here` on your own machine.", http.StatusMisdirectedRequest)
			return
		}
		next.ServeHTTP(w, r)
	})
}
