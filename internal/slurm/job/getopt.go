package job

import (
	"fmt"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/cli"
	"github.com/sublet/sublet/internal/suggest"
)

// Option is one of a command's. Slurm's commands read them as getopt_long does, which takes any unambiguous beginning
// of a long name.
type Option struct {
	// Names has the long name and perhaps a letter, with a blank between. A last = says that it takes a value, and a
	// last ? that it may be given one after an =.
	Names string
	Set   func(value string) error
}

// UsageError is a command line that cannot be read.
type UsageError struct{ error }

func (e UsageError) Unwrap() error { return e.error }

// Flag sets a truth.
func Flag(names string, into *bool) Option {
	return Option{names, func(string) error { *into = true; return nil }}
}

// Text keeps a value as it was typed.
func Text(names string, into *string) Option {
	return Parsed(names, into, func(value string) (string, error) { return value, nil })
}

// List gathers values with commas between them.
func List(names string, into *[]string) Option {
	return Option{names + "=", func(value string) error {
		*into = append(*into, strings.FieldsFunc(value, func(r rune) bool { return r == ',' })...)
		return nil
	}}
}

// Parsed reads a value.
func Parsed[T any](names string, into *T, parse func(string) (T, error)) Option {
	return Option{names + "=", func(value string) (err error) { *into, err = parse(value); return err }}
}

// Harmless is an option that makes no difference here.
func Harmless(names string) Option { return Option{names, func(string) error { return nil }} }

func (o Option) split() (long, short string) {
	long, short, _ = strings.Cut(strings.TrimRight(o.Names, "=?"), " ")
	return long, short
}

// Long is its long name, with the dashes.
func (o Option) Long() string {
	long, _ := o.split()
	return "--" + long
}

// Parse sets options and returns the other arguments. With ordered, the first of those ends the options.
func Parse(options []Option, args []string, ordered bool) (rest []string, err error) {
	for len(args) > 0 && err == nil {
		switch arg := args[0]; {
		case arg == "--":
			return append(rest, args[1:]...), nil
		case strings.HasPrefix(arg, "--"):
			args, err = parseLong(options, args)
		case strings.HasPrefix(arg, "-") && arg != "-":
			args, err = parseShort(options, args)
		case ordered:
			return args, nil
		default:
			rest, args = append(rest, arg), args[1:]
		}
	}
	if err != nil {
		return nil, UsageError{err}
	}
	return rest, nil
}

func parseLong(options []Option, args []string) (rest []string, err error) {
	name, value, valued := strings.Cut(args[0], "=")
	found := slices.DeleteFunc(slices.Clone(options), func(o Option) bool { return !strings.HasPrefix(o.Long(), name) })
	if i := slices.IndexFunc(found, func(o Option) bool { return o.Long() == name }); i >= 0 {
		found = found[i : i+1]
	}
	switch {
	case len(found) == 0:
		hint := "--help lists the options"
		if near := suggest.Nearest(name, cli.Map(options, Option.Long)); near != "" {
			hint = "did you mean " + near + "?"
		}
		return nil, fmt.Errorf("unrecognized option '%.80s'; %s", name, hint)
	case len(found) > 1:
		return nil, fmt.Errorf("option '%s' is ambiguous; it may be %s", name, cli.Some(cli.Map(found, Option.Long)))
	case valued && !strings.ContainsAny(found[0].Names, "=?"):
		return nil, fmt.Errorf("option '%s' takes no value", name)
	}
	return found[0].take(value, valued, args[1:])
}

func parseShort(options []Option, args []string) (rest []string, err error) {
	for letters := args[0][1:]; letters != "" && err == nil; letters = letters[1:] {
		i := slices.IndexFunc(options, func(o Option) bool { _, short := o.split(); return short == letters[:1] })
		if i < 0 {
			return nil, fmt.Errorf("invalid option -- '%.1s'; --help lists the options", letters)
		}
		if strings.HasSuffix(options[i].Names, "=") {
			return options[i].take(letters[1:], len(letters) > 1, args[1:])
		}
		_, err = options[i].take("", false, nil)
	}
	return args[1:], err
}

func (o Option) take(value string, valued bool, args []string) (rest []string, err error) {
	if strings.HasSuffix(o.Names, "=") && !valued {
		if len(args) == 0 {
			return nil, fmt.Errorf("option '%s' requires an argument", o.Long())
		}
		value, args = args[0], args[1:]
	}
	if err := o.Set(value); err != nil {
		return nil, fmt.Errorf("%s: %w", o.Long(), err)
	}
	return args, nil
}
