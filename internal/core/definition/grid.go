package definition

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/suggest"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const (
	// MaxTrials bounds a grid, each of whose subtasks keeps a result.
	MaxTrials   = 100_000
	maxGridKeys = 32
	// GridPrefix and a key name the variable that {KEY} stands for. A script may well assign to KEY itself.
	GridPrefix = "SUBLET_GRID_"
)

// gridField also matches a shell's ${KEY}, so that it is not taken for {KEY}.
var gridField = regexp.MustCompile(`\$?\{[A-Za-z_]\w*\}`)

// Trials counts a grid's combinations, up to one more than MaxTrials.
func Trials(grid []*pb.GridAxis) uint32 {
	n := 1
	for _, axis := range grid {
		n = min(n*len(axis.GetValues()), MaxTrials+1)
	}
	return uint32(n)
}

// GridValues returns one subtask's values, in the order of the grid's keys.
func GridValues(grid []*pb.GridAxis, index uint32) []string {
	values := make([]string, len(grid))
	for i, axis := range slices.Backward(grid) {
		n := uint32(len(axis.GetValues()))
		values[i], index = axis.GetValues()[index%n], index/n
	}
	return values
}

// GridVariables returns the variables in which a subtask finds its values.
func GridVariables(grid []*pb.GridAxis, index uint32) map[string]string {
	vars := map[string]string{}
	for i, value := range GridValues(grid, index) {
		vars[grid[i].GetKey()], vars[GridPrefix+grid[i].GetKey()] = value, value
	}
	return vars
}

// nameGridVariables turns each {KEY} in a spec's command and env into a variable, which is filled in like any other.
func nameGridVariables(spec *pb.Spec, grid []*pb.GridAxis) {
	if len(grid) == 0 {
		return
	}
	rename := func(field string) string {
		for _, axis := range grid {
			if field == "{"+axis.GetKey()+"}" {
				return "${" + GridPrefix + axis.GetKey() + "}"
			}
		}
		return field
	}
	spec.Command = slices.Clone(spec.GetCommand())
	for i, arg := range spec.GetCommand() {
		spec.Command[i] = gridField.ReplaceAllStringFunc(arg, rename)
	}
	for name, value := range spec.GetEnv() {
		spec.Env[name] = gridField.ReplaceAllStringFunc(value, rename)
	}
}

// checkGrid is given the spec of the grid's step.
func checkGrid(step *pb.Step, spec *pb.Spec) error {
	grid := step.GetGrid()
	if len(grid) > maxGridKeys || Trials(grid) > MaxTrials {
		return fmt.Errorf("has more than %d keys or %d combinations; split it", maxGridKeys, MaxTrials)
	}
	var keys []string
	for _, axis := range grid {
		key := axis.GetKey()
		_, inEnv := spec.GetEnv()[key]
		isSecret := slices.ContainsFunc(spec.GetSecrets(), func(name string) bool { return SecretVariable(name) == key })
		switch {
		case !envName.MatchString(key):
			return fmt.Errorf("%.80q is not a variable's name; use letters, digits and _, as in batch_size", key)
		case slices.Contains(keys, key):
			return fmt.Errorf("%s is given twice; list all its values at once, as in %[1]s=1,2", key)
		case inEnv || isSecret || ownVariable(key):
			return fmt.Errorf("the variable %s is already set, by env, a secret or sublet; choose another key", key)
		case len(axis.GetValues()) == 0:
			return fmt.Errorf("%s has no values; write some, as in %[1]s=1,2", key)
		case strings.ContainsRune(strings.Join(axis.GetValues(), ""), 0):
			return fmt.Errorf("a value of %s holds a NUL byte, which no process can be given", key)
		}
		keys = append(keys, key)
	}
	return checkGridFields(step.GetCommand(), keys)
}

// checkGridFields refuses a near miss of a key that the command does not otherwise name, since every trial would then
// run the same.
func checkGridFields(command, keys []string) error {
	text := strings.Join(command, " ")
	unnamed := slices.DeleteFunc(slices.Clone(keys), func(key string) bool {
		return strings.Contains(text, "{"+key+"}") || strings.Contains(text, "$"+key)
	})
	for _, field := range gridField.FindAllString(text, -1) {
		word := strings.Trim(field, "{}")
		if near := suggest.Nearest(word, unnamed); near != "" && field[0] != '$' && !slices.Contains(keys, word) {
			return fmt.Errorf("the command has %s, which is no key of the grid; did you mean {%s}?", field, near)
		}
	}
	return nil
}
