//go:build linux

package writes

import (
	"path"
	"slices"
	"strings"

	"github.com/sublet/sublet/internal/core/definition"
)

// A log and a checkpoint are both written from start to end. Until one is closed or begun again, only its name tells.
var (
	checkpointTypes = []string{
		".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".npz", ".keras", ".msgpack", ".onnx", ".joblib",
	}
	logTypes  = []string{".log", ".out", ".err", ".csv", ".tsv", ".jsonl", ".ndjson"}
	logWords  = []string{"tfevents", ".txt", "log"}
	saveWords = []string{"ckpt", "checkpoint"}
)

func mentions(name string, words []string) bool {
	base := strings.ToLower(path.Base(name))
	return slices.ContainsFunc(words, func(word string) bool { return strings.Contains(base, word) })
}

// CheckpointType reports whether a name has the extension of a format that is of no use until it is whole.
func CheckpointType(name string) bool { return slices.Contains(checkpointTypes, path.Ext(name)) }

// Checkpoint reports whether a name is a checkpoint's.
func Checkpoint(name string) bool {
	return CheckpointType(name) || mentions(name, saveWords) && !slices.Contains(logTypes, path.Ext(name))
}

// Log reports whether a name is a log's.
func Log(name string) bool {
	return !Checkpoint(name) && (slices.Contains(logTypes, path.Ext(name)) || mentions(name, logWords))
}

// Cache reports whether a name is one that an interpreter makes by itself, and so no sign of progress.
func Cache(name string) bool { return strings.Contains("/"+name+"/", "/__pycache__/") }

// Own reports whether a name is the guest's own work, and not what sublet or an interpreter has put there.
func Own(name string) bool { return definition.IsOutput(nil, name) && !Cache(name) }
