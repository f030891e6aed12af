package job

import (
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"
)

var (
	variable = regexp.MustCompile(`^[A-Za-z_]\w*$`)
	mention  = regexp.MustCompile(`\$\{?([A-Za-z_]\w*)`)
	// credential goes by a variable's name, and login by its value.
	credential = regexp.MustCompile(`(?i)token|secret|passw|passphrase|credential|cookie|auth|` +
		`(^|_)(api|access)?key|(^|_)(pass|pat|pwd|jwt|dsn)($|_)`)
	login = regexp.MustCompile(`://[^/@\s]*@`)
	// local variables describe this machine or session, and would be wrong on a member.
	local = regexp.MustCompile(`^(_|PATH|HOME|PWD|OLDPWD|USER|LOGNAME|SHELL|SHLVL|HOSTNAME|TMPDIR|TERM|DISPLAY|MAIL|` +
		`VIRTUAL_ENV|CUDA_VISIBLE_DEVICES|(LD|_?CONDA|XDG|SSH|DBUS|SUBLET|SLURM|SBATCH|SUDO|NATS)_.*)$`)
)

// exports chooses among this machine's variables. Without --export, a job gets those that its script mentions.
// What looks like a credential goes to someone else's machine only if it is named, and is otherwise withheld.
func exports(export, script string, environ []string) (vars map[string]string, withheld []string, err error) {
	here, vars := map[string]string{}, map[string]string{}
	for _, pair := range environ {
		name, value, _ := strings.Cut(pair, "=")
		here[name] = value
	}
	var wanted []string
	if export == "" {
		for _, match := range mention.FindAllStringSubmatch(script, -1) {
			wanted = append(wanted, match[1])
		}
	}
	for _, entry := range strings.FieldsFunc(export, func(r rune) bool { return r == ',' }) {
		switch name, value, given := strings.Cut(entry, "="); {
		case strings.EqualFold(entry, "ALL"):
			wanted = slices.Collect(maps.Keys(here))
		case strings.EqualFold(entry, "NONE") || entry == "NIL":
		case !variable.MatchString(name):
			return nil, nil, UsageError{
				fmt.Errorf("--export: %.80q is not a variable's name; a value cannot hold a comma", name),
			}
		case given:
			vars[name] = value
		default:
			if value, set := here[name]; set {
				vars[name] = value
			}
		}
	}
	for _, name := range slices.Compact(slices.Sorted(slices.Values(wanted))) {
		value, set := here[name]
		switch _, named := vars[name]; {
		case !set || named || local.MatchString(name) || !variable.MatchString(name):
		case credential.MatchString(name) || login.MatchString(value):
			withheld = append(withheld, name)
		default:
			vars[name] = value
		}
	}
	return vars, withheld, nil
}
