package redact

import "testing"

func TestOnlyCredentialsAreReplaced(t *testing.T) {
	for text, want := range map[string]string{
		`{"lr": 1.50, "max_tokens": 9, "tokenizer": "a<b", "token": ""}`: "",
		`"https://example.com/data?page=2"`:                              "",
		`{"apiKey": "k", "seed": 12345678901234567890, "note": "a<b"}`: `{"apiKey":"[redacted]","note":"a<b",` +
			`"seed":12345678901234567890}`,
		`{"db": {"api-key": "k", "credentials": ["a", {"b": "c"}]}}`: `{"db":{"api-key":"[redacted]",` +
			`"credentials":["[redacted]",{"b":"[redacted]"}]}}`,
		`["postgres://me:pw@db/x", "s3://b/o?secret-access-key=k", "ok"]`: `["[redacted]","[redacted]","ok"]`,
	} {
		if want == "" {
			want = text
		}
		if got := JSON(text); got != want {
			t.Errorf("%s became %s, want %s", text, got, want)
		}
	}
}
