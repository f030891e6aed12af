// Package redact tells credentials from other text, by the name that they go under or by their form.
package redact

import (
	"bytes"
	"encoding/json"
	"regexp"
	"strings"
)

// Mark stands where a credential has been.
const Mark = "[redacted]"

var (
	secretName = regexp.MustCompile(
		`(?i)(token|secret|password|passwd|passphrase|credential|apikey)s?(_|$)|` +
			`(^|_)(key|pass|pwd|pat|auth|cookie|dsn|webhook)(_|$)`)
	secretValue = regexp.MustCompile(
		`://[^/\s]*@|://\S*[?&][\w-]*(?i:signature|sig|token|secret|key|password)=|PRIVATE KEY|` +
			`^(hf_|gh[pousr]_|github_pat_|glpat-|sk-|xox.-|AKIA)[\w-]{12}`)
)

// IsName reports whether a name is one that credentials are given, such as HF_TOKEN or api-key.
func IsName(name string) bool { return secretName.MatchString(strings.ReplaceAll(name, "-", "_")) }

// IsValue reports whether text has the form of a credential, as an address with a password in it does.
func IsValue(text string) bool { return secretValue.MatchString(text) }

// JSON replaces the strings that look like credentials. A document that has none comes back byte for byte.
func JSON(text string) string {
	decoder := json.NewDecoder(strings.NewReader(text))
	decoder.UseNumber()
	var document any
	if decoder.Decode(&document) != nil {
		return text
	}
	found := false
	if document = within(document, false, &found); !found {
		return text
	}
	var out bytes.Buffer
	encoder := json.NewEncoder(&out)
	encoder.SetEscapeHTML(false)
	_ = encoder.Encode(document) // What was decoded can be encoded.
	return strings.TrimSpace(out.String())
}

// within is told whether a value lies under a credential's name. Numbers stay, since max_tokens is no secret.
func within(value any, named bool, found *bool) any {
	switch value := value.(type) {
	case map[string]any:
		for name, field := range value {
			value[name] = within(field, named || IsName(name), found)
		}
	case []any:
		for i, item := range value {
			value[i] = within(item, named, found)
		}
	case string:
		if named && value != "" || IsValue(value) {
			*found = true
			return Mark
		}
	}
	return value
}
