//go:build linux

package supervisor

import (
	"encoding/base64"
	"strings"
	"testing"
)

func masked(values []string, writes ...string) string {
	var raw [][]byte
	for _, value := range values {
		raw = append(raw, []byte(value))
	}
	m, shown := newMask(raw), ""
	for _, write := range writes {
		shown += string(m.pass([]byte(write), false))
	}
	return shown + string(m.pass(nil, true))
}

func TestMaskingDoesNotDependOnHowOutputIsDivided(t *testing.T) {
	const key = "first-line-of-the-key\nend\nsecond-line-of-the-key\n"
	for _, c := range []struct {
		name         string
		values       []string
		output, want string
	}{
		{"none", nil, "plain", "plain"},
		{"twice", []string{"hunter2"}, "a hunter2 b hunter2", "a *** b ***"},
		{"a false start", []string{"hunter2"}, "hunhunter2 hunter3", "hun*** hunter3"},
		{"a start at the end", []string{"hunter2"}, "a hunt", "a hunt"},
		{"one begins another", []string{"abcd", "abcdefgh"}, "<abcdefgh> <abcd>", "<***> <***>"},
		{"one lies in another", []string{"cdef", "abcdefgh"}, "<abcdefgh>", "<***>"},
		{"two overlap", []string{"abcdef", "efghij"}, "<abcdefghij>", "<***>"},
		{"one overlaps itself", []string{"abab"}, "<ababab>", "<***>"},
		{"stars", []string{"****", "word"}, "word*", "****"},
		{"a line end from a file", []string{"hunter2\n"}, "<hunter2>", "<***>"},
		{"too short", []string{"abc", " \n"}, "abc \n", "abc \n"},
		{"many lines", []string{key}, key, "***\n"},
		{"many lines, joined by a shell", []string{key}, strings.Join(strings.Fields(key), " "), "*** end ***"},
	} {
		t.Run(c.name, func(t *testing.T) {
			divisions := [][]string{strings.Split(c.output, "")}
			for i := range len(c.output) + 1 {
				for j := range i + 1 {
					divisions = append(divisions, []string{c.output[:j], c.output[j:i], c.output[i:]})
				}
			}
			for _, writes := range divisions {
				if got := masked(c.values, writes...); got != c.want {
					t.Fatalf("%q: got %q, want %q", writes, got, c.want)
				}
			}
		})
	}
}

func TestOnlyThePossibleStartOfASecretIsHeldBack(t *testing.T) {
	m := newMask([][]byte{[]byte("hunter2")})
	for _, step := range [][2]string{
		{"50% done\n", "50% done\n"}, {"a hun", "a "}, {"dred", "hundred"}, {"hunter2", "***"},
	} {
		// The spool reads into one buffer again and again.
		buffer := []byte(step[0])
		if got := string(m.pass(buffer, false)); got != step[1] {
			t.Errorf("%q: got %q, want %q", step[0], got, step[1])
		}
		clear(buffer)
	}
}

func TestEncodedSecretsAreMasked(t *testing.T) {
	const secret = `p@ss "word"/42`
	encode := func(text string) string { return base64.StdEncoding.EncodeToString([]byte(text)) }
	for output, want := range map[string]string{
		"https://ann:p%40ss+%22word%22%2F42@host": "https://ann:***@host",
		"/p@ss%20%22word%22%2F42/":                "/***/",
		`{"key": "p@ss \"word\"/42"}`:             `{"key": "***"}`,
		encode("ab:" + secret):                    "YWI6***I=",
		encode("ann:" + secret):                   "YW5uOn***",
		encode("anna:" + secret + "\n"):           "YW5uYTp***go=",
		encode("anna:another"):                    encode("anna:another"),
	} {
		if got := newMask(withEncodings([][]byte{[]byte(secret)})).pass([]byte(output), true); string(got) != want {
			t.Errorf("%s: got %s, want %s", output, got, want)
		}
	}
}
