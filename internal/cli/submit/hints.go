package submit

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"

	"github.com/sublet/sublet/client"
	"github.com/sublet/sublet/internal/core/definition"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/environment"
	"github.com/sublet/sublet/internal/home"
	"github.com/sublet/sublet/internal/index"
	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// lastWordsBytes is how much of the end of a task's output is looked through when it has failed.
const lastWordsBytes = 16 << 10

var (
	complaint = regexp.MustCompile(
		`(?im)^.*(no such file|not ?found|not exist|n't exist|n't find|` +
			`(cannot|can't|could not|unable to|failed to) ).*$`)
	pathLike = regexp.MustCompile("'[^'\n]+'|\"[^\"\n]+\"|[^\\s'\"‘’`:,;=()\\[\\]]+")
	noPython = regexp.MustCompile(`ModuleNotFoundError|python[\d.]*.? ?(:|is) (command )?not `)
)

// leftOut knows which files of this machine a task went without.
type leftOut struct {
	spec *pb.Spec
	// shipment may be nil.
	shipment *client.Shipment
}

// hint names the flag that brings along what a task seems to have failed for lack of, or returns "".
// A guest's words only choose among paths that are here, and nothing is sent because of them.
func (l leftOut) hint(lastWords string) string {
	complaints := complaint.FindAllString(lastWords, -1)
	var candidates []string
	for _, line := range slices.Backward(complaints) {
		candidates = append(candidates, pathLike.FindAllString(line, -1)...)
	}
	// A complaint need not say what is missing. The command is then the best guess.
	if len(complaints) > 0 {
		for _, arg := range l.spec.GetCommand() {
			candidates = append(append(candidates, arg), pathLike.FindAllString(arg, -1)...)
		}
	}
	for _, word := range candidates {
		word = strings.TrimRight(strings.Trim(word, `'"`), ".")
		if hint := l.forPath(word); hint != "" {
			return hint
		}
	}
	hasOne := slices.ContainsFunc(l.spec.GetLayers(),
		func(layer *pb.Layer) bool { return layer.GetKind() != fleet.DataLayer })
	if noPython.MatchString(lastWords) && !hasOne && len(l.spec.GetSetup()) == 0 {
		return "no environment came along; activate one first, or name it with --environment PATH"
	}
	return ""
}

func (l leftOut) forPath(word string) string {
	named, err := filepath.Abs(word)
	if _, errStat := os.Stat(word); err != nil || errStat != nil || index.OfTheSystem(named) ||
		definition.CheckLayerPath(named) != nil {
		return ""
	}
	dir, _ := os.Getwd() // Abs has just asked.
	here, resolved := home.Resolve(dir), home.Resolve(named)
	covers := func(layer *pb.Layer) bool {
		return layer.GetPath() != "/" && (home.Within(layer.GetPath(), named) || home.Within(layer.GetPath(), resolved))
	}
	if slices.ContainsFunc(l.spec.GetLayers(), covers) || home.Within(resolved, here) {
		return ""
	}
	if _, err := environment.Open(filepath.Dir(filepath.Dir(named))); err == nil {
		prefix := filepath.Dir(filepath.Dir(named))
		return fmt.Sprintf("%s is on this machine, and did not come along; add --environment %s", word, words.Quoted(prefix))
	}
	if l.shipment != nil && home.Within(here, resolved) {
		i := slices.IndexFunc(l.shipment.Skipped,
			func(name string) bool { return home.Within(filepath.Join(here, name), resolved) })
		if i < 0 {
			return ""
		}
		skipped := strings.TrimSuffix(l.shipment.Skipped[i], "/")
		return fmt.Sprintf("%s is ignored, and so was not shipped; add --data %s", skipped, words.Quoted(skipped))
	}
	return fmt.Sprintf("%s is on this machine, and did not come along; add --data %s, or a directory that holds it",
		word, words.Quoted(word))
}
