// Package script fills in the ${SUBLET_…} of a command, so that a list's line, a grid's value or a meta stays text even
// where the argument is a script for an interpreter.
package script

import (
	"fmt"
	"maps"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/definition"
)

var (
	// placeholder matches the variables that can hold anything. The others are numbers and checked names.
	placeholder = regexp.MustCompile(`\$\{(SUBLET_ITEM|SUBLET_META|` + definition.GridPrefix + `\w+)\}`)
	// plainWord means no more in any language than a name or a number does.
	plainWord = regexp.MustCompile(`^[\pL\pN_.,:/=+-]*$`)
	plainText = regexp.MustCompile(`^[\pL\pN_.,:/=+ -]*$`)
)

// Expand returns a command with its variables filled in. It fails if a value could not be kept from running as code.
func Expand(command []string, vars map[string]string) ([]string, error) {
	own := maps.Clone(vars)
	maps.DeleteFunc(own, func(name, _ string) bool { return placeholder.MatchString("${" + name + "}") })
	expanded := make([]string, len(command))
	for i, arg := range command {
		fill := fillerFor(command[:i], arg)
		if fill == nil {
			expanded[i] = definition.Expand(arg, vars)
			continue
		}
		var err error
		if expanded[i], err = fill(definition.Expand(arg, own), vars); err != nil {
			return nil, err
		}
	}
	return expanded, nil
}

// filler puts users' text into a script of one language.
type filler func(script string, vars map[string]string) (string, error)

var (
	shells       = regexp.MustCompile(`^(sh|r?bash|dash|ash|zsh|m?ksh|\$\{?(SHELL|BASH)\}?)$`)
	shellOption  = regexp.MustCompile(`^[-+][a-zA-Z]*[oO]$|^--(rcfile|init-file)$`)
	shellFlag    = regexp.MustCompile(`^-[a-zA-Z]*c[a-zA-Z]*$`)
	pythons      = regexp.MustCompile(`^((i?python|pypy)[\d.]*|\$\{?PYTHON\}?)$`)
	pythonOption = regexp.MustCompile(`^-[WX]$`)
	pythonFlag   = regexp.MustCompile(`^-[a-zA-Z]*c$`)
	others       = regexp.MustCompile(`^(perl|ruby|node|R|Rscript|julia|lua|php|octave|matlab|fish|t?csh|pwsh)$`)
	otherFlag    = regexp.MustCompile(`^-[a-zA-Z]*[ceEpr]$|^--(eval|print)$|^-(batch|[cC]ommand)$`)
	awks         = regexp.MustCompile(`^[gmn]?awk$`)
	awkOption    = regexp.MustCompile(`^-[vFf]$`)
	// These hand what follows their -c to a shell, after the name of a user or a file.
	shellRunners = regexp.MustCompile(`^(su|runuser|flock)$`)
	flagOrNumber = regexp.MustCompile(`^-|^[\d.]+$`)
)

// fillerFor returns nil unless arg is a script and holds users' text. The interpreter may be anywhere before it,
// as it is behind env, timeout or conda run.
func fillerFor(before []string, arg string) filler {
	// An argument that is nothing but the line asks for the line to be run.
	if !placeholder.MatchString(arg) || placeholder.FindString(arg) == strings.TrimSpace(arg) {
		return nil
	}
	for i, word := range before {
		name, flags, last := path.Base(word), before[i+1:], before[len(before)-1]
		switch {
		case shells.MatchString(name) && onlyFlags(flags, shellOption) && slices.ContainsFunc(flags,
			shellFlag.MatchString),
			shellRunners.MatchString(name) && (shellFlag.MatchString(last) || last == "--command") &&
				len(slices.DeleteFunc(slices.Clone(flags), flagOrNumber.MatchString)) <= 1:
			return fillShell
		case pythons.MatchString(name) && onlyFlags(flags, pythonOption) && pythonFlag.MatchString(last):
			return fillPython
		case others.MatchString(name) && onlyFlags(flags, otherFlag) && otherFlag.MatchString(last),
			awks.MatchString(name) && onlyFlags(flags, awkOption) && !awkOption.MatchString(last) &&
				!slices.Contains(flags, "-f"):
			return fillPlain
		}
	}
	return nil
}

// onlyFlags reports whether the words are flags, and the values of those that option matches.
func onlyFlags(words []string, option *regexp.Regexp) bool {
	for i, word := range words {
		if !strings.HasPrefix(word, "-") && !strings.HasPrefix(word, "+") && (i == 0 ||
			!option.MatchString(words[i-1])) {
			return false
		}
	}
	return true
}

// fillPlain is for a script whose quoting is not known.
func fillPlain(script string, vars map[string]string) (string, error) {
	return replace(script, func(name string, _ int) (string, error) { return asItIs(name, vars, plainText) })
}

func asItIs(name string, vars map[string]string, harmless *regexp.Regexp) (string, error) {
	if !harmless.MatchString(vars[name]) {
		return "", fmt.Errorf("${%s} is %.80q, which would run as code where it stands in the script; "+
			"have the script read the variable %[1]s from its environment, or pass it as an argument", name, vars[name])
	}
	return vars[name], nil
}

// replace asks for the text of each placeholder by its name and offset.
func replace(script string, with func(name string, at int) (string, error)) (string, error) {
	var out strings.Builder
	done := 0
	for _, m := range placeholder.FindAllStringSubmatchIndex(script, -1) {
		text, err := with(script[m[2]:m[3]], m[0])
		if err != nil {
			return "", err
		}
		out.WriteString(script[done:m[0]] + text)
		done = m[1]
	}
	return out.String() + script[done:], nil
}
