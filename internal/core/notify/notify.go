// Package notify says what users may be told of, and where an admin lets that go.
package notify

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"unicode"

	"github.com/sublet/sublet/internal/suggest"
)

// What a task may ask to have told. A failure is an end too.
const (
	End  = "end"
	Fail = "fail"
	Lost = "lost"
)

// Mail begins a mail address.
const Mail = "mailto:"

const maxAddressBytes, maxHostsBytes = 1000, 4000

var (
	hostPattern    = regexp.MustCompile(`^((\*\.)?[a-z0-9]([a-z0-9.-]*[a-z0-9])?|\[[0-9a-f:]+\])(:\d{1,5})?$`)
	mailboxPattern = regexp.MustCompile(`^\w[\w.+=-]*@[A-Za-z0-9][A-Za-z0-9.-]*$`)
)

// Settings are an admin's. With no hosts, nothing is sent.
type Settings struct{ Hosts, SMTP, From string }

// ParseEvents takes lists such as "end,fail", and gives each event once.
func ParseEvents(lists []string) (events []string, err error) {
	known := []string{End, Fail, Lost}
	for _, event := range fields(strings.Join(lists, ",")) {
		if !slices.Contains(known, event) {
			return nil, fmt.Errorf("there is no event %.40q; %s", event, suggest.Hint(event, "events", known))
		}
		events = append(events, event)
	}
	slices.Sort(events)
	return slices.Compact(events), nil
}

func fields(list string) []string {
	return strings.FieldsFunc(strings.ToLower(list), func(r rune) bool { return r == ',' || unicode.IsSpace(r) })
}

// CheckHosts says what is wrong with a list of hosts.
func CheckHosts(list string) error {
	if len(list) > maxHostsBytes {
		return fmt.Errorf("it is over %d bytes", maxHostsBytes)
	}
	for _, host := range fields(list) {
		if !hostPattern.MatchString(host) {
			return fmt.Errorf("%.80q is not a host; write some such as chat.example.org,*.example.edu,10.0.0.5:8080", host)
		}
	}
	return nil
}

// CheckServer says what is wrong with the address of a mail server. There may be none.
func CheckServer(address string) error {
	if m := hostPattern.FindStringSubmatch(strings.ToLower(address)); address != "" &&
		(m == nil || m[2] != "" || m[4] == "") {
		return fmt.Errorf("%.80q is not HOST:PORT; write one such as mail.example.org:25", address)
	}
	return nil
}

// CheckMailbox says what is wrong with a mail address.
func CheckMailbox(address string) error {
	if len(address) > maxAddressBytes || !mailboxPattern.MatchString(address) {
		return fmt.Errorf("%.80q is not one mail address, such as name@example.org", address)
	}
	return nil
}

// Host returns the host and port of a URL, or the domain of a mail address and no port.
func Host(address string) (host, port string, err error) {
	if mailbox, ok := strings.CutPrefix(address, Mail); ok {
		_, domain, _ := strings.Cut(mailbox, "@")
		return strings.ToLower(domain), "", CheckMailbox(mailbox)
	}
	// The errors leave the URL out, which may be a password.
	u, err := url.Parse(address)
	if err != nil || len(address) > maxAddressBytes || u.Scheme != "http" && u.Scheme != "https" || u.Hostname() == "" {
		return "", "", errors.New("that is no address; write https://HOST/PATH or mailto:NAME@DOMAIN")
	}
	if host = strings.ToLower(u.Hostname()); strings.Contains(host, ":") {
		host = "[" + host + "]"
	}
	if !hostPattern.MatchString(host) || host[0] == '*' {
		return "", "", fmt.Errorf("%.80q is not a host's name", host)
	}
	return host, cmp.Or(u.Port(), map[string]string{"http": "80", "https": "443"}[u.Scheme]), nil
}

// Check says why nothing may be sent to an address.
func (s Settings) Check(address string) error {
	host, port, err := Host(address)
	if err != nil {
		return err
	}
	allows := func(entry string) bool {
		entry = strings.TrimSuffix(entry, ":"+port)
		domain, wild := strings.CutPrefix(entry, "*")
		return entry == host || wild && strings.HasSuffix(host, domain)
	}
	switch {
	case !slices.ContainsFunc(fields(s.Hosts), allows):
		return fmt.Errorf("%s is not among the hosts that messages may go to; ask an admin to add it to the setting "+
			"notify.hosts", host)
	case port == "" && s.SMTP == "":
		return errors.New("the fleet has no mail server; ask an admin for `sublet settings set notify.smtp=HOST:PORT`")
	}
	return nil
}
