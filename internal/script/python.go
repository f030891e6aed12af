package script

import (
	"regexp"
	"strings"
)

var (
	// pythonToken matches a comment, or a string and its prefix.
	pythonToken = regexp.MustCompile(`(?s)#[^\n]*|(\b[a-zA-Z]{1,2})?` +
		`(?:"""(?:\\.|[^\\])*?"""|'''(?:\\.|[^\\])*?'''|"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*')`)
	pythonEscapes = strings.NewReplacer(`\`, `\\`, `"`, `\x22`, `'`, `\x27`, "{", `\x7b`, "}", `\x7d`, "\n", `\n`,
		"\r", `\r`)
)

// fillPython escapes a value inside a string. Anywhere else, it must be a number or a name.
func fillPython(script string, vars map[string]string) (string, error) {
	tokens := pythonToken.FindAllStringSubmatchIndex(script, -1)
	return replace(script, func(name string, at int) (string, error) {
		for _, t := range tokens {
			if at < t[0] || at >= t[1] {
				continue
			}
			before, prefix := script[t[0]:at], strings.ToLower(script[max(t[2], 0):max(t[3], 0)])
			fields := strings.ReplaceAll(strings.ReplaceAll(before, "{{", ""), "}}", "")
			switch {
			case before[0] == '#':
				return name, nil
			case strings.ContainsAny(prefix, "ft") && strings.Count(fields, "{") > strings.Count(fields, "}"):
			case strings.Contains(prefix, "r") || (len(before)-len(strings.TrimRight(before, `\`)))%2 == 1:
				return asItIs(name, vars, plainText)
			default:
				return pythonEscapes.Replace(vars[name]), nil
			}
		}
		return asItIs(name, vars, plainWord)
	})
}
