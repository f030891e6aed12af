package notify

import "testing"

func TestOnlyAllowedHostsPass(t *testing.T) {
	s := Settings{Hosts: "Chat.example.org, *.example.edu 127.0.0.1:8080,[::1]", SMTP: "mail.example.org:25"}
	if err := CheckHosts(s.Hosts); err != nil {
		t.Fatal(err)
	}
	for address, want := range map[string]bool{
		"https://CHAT.example.org:8443/x": true, "http://a.b.example.edu": true, "http://127.0.0.1:8080/": true,
		"http://[::1]:1/": true, "mailto:a+b@cs.example.edu": true,
		"http://127.0.0.1/": false, "http://127.0.0.1:18080/": false, "https://badexample.edu": false,
		"https://chat.example.org@other.example/": false, "https://chat.example.org.other.example": false,
		"ftp://chat.example.org": false, "chat.example.org": false, "mailto:a@other.example": false,
		"mailto:a@other.example,b@cs.example.edu": false, "mailto:a@cs.example.edu\r\nBcc: b": false,
		"mailto:a%other.example@cs.example.edu": false,
	} {
		if err := s.Check(address); (err == nil) != want || (Settings{}).Check(address) == nil {
			t.Errorf("%q gives %v, or passes by default", address, err)
		}
	}
}
