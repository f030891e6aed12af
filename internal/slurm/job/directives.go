package job

import (
	"errors"
	"fmt"
	"strings"
)

// MaxScriptBytes leaves room for the rest of a task's spec.
const MaxScriptBytes = 96 << 10

// ReadDirectives sets the options in a script's #SBATCH lines, up to the first line that is neither blank nor a
// comment. It reports whether there were any.
func (o *Options) ReadDirectives(name, script string) (found bool, err error) {
	for i, line := range strings.Split(strings.TrimPrefix(script, "\ufeff"), "\n") {
		text, ok := strings.CutPrefix(line, "#SBATCH")
		if line = strings.TrimSpace(line); line != "" && line[0] != '#' {
			break
		} else if !ok {
			continue
		}
		args, err := splitWords(text)
		if err == nil {
			args, err = Parse(o.Table(), args, false)
		}
		if err == nil && len(args) > 0 {
			err = fmt.Errorf("%.80q is no option; leave no blank beside an =, and quote a value that has one", args[0])
		}
		if found = true; err != nil {
			return true, UsageError{fmt.Errorf("%s:%d: %w", name, i+1, err)}
		}
	}
	return found, nil
}

// splitWords takes quotes, backslashes and a comment as sbatch does. Nothing is expanded.
func splitWords(line string) (words []string, err error) {
	var word []byte
	var quote byte
	inWord, escaped := false, false
	for _, c := range []byte(line + " ") {
		switch {
		case escaped:
			word, escaped = append(word, c), false
		case c == '\\':
			inWord, escaped = true, true
		case quote != 0 && c == quote:
			quote = 0
		case quote != 0:
			word = append(word, c)
		case c == '"' || c == '\'':
			inWord, quote = true, c
		case strings.IndexByte(" \t\r#", c) < 0:
			word, inWord = append(word, c), true
		default:
			if inWord {
				words, word, inWord = append(words, string(word)), nil, false
			}
			if c == '#' {
				return words, nil
			}
		}
	}
	if inWord {
		return nil, errors.New("it ends in a backslash or inside quotes; give each line its own #SBATCH and close them")
	}
	return words, nil
}
