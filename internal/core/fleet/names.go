package fleet

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Identities on the bus that are not members.
const (
	Admin    = "admin"
	Leader   = "leader"
	Metrics  = "metrics"
	Priority = "priority"
	WarmPool = "warmpool"
	// Registrar signs for those whom the leader admits.
	Registrar = "registrar"
	// Store is the holder of stored files.
	Store = "store"
	// Dashboard asks in the names of the users who have signed in to it.
	Dashboard = "dashboard"
)

var (
	// Names become parts of subjects, keys and paths, so they hold nothing that any of those would read.
	namePattern = Bounded(`^[A-Za-z0-9][A-Za-z0-9_-]*$`, 1, 63)
	// LabelPattern is for a label's key.
	LabelPattern = Bounded(`^[A-Za-z0-9][A-Za-z0-9_./-]*$`, 1, 63)
	manifestID   = Bounded(`^[0-9a-f]*$`, 64, 64)
	reserved     = []string{Admin, Leader, Metrics, Registrar, Store, Priority, WarmPool, Dashboard}
)

const (
	memberTerm = "member"
	// MaxLabelLength bounds a label's value.
	MaxLabelLength = 128
	// MaxLabels bounds a member's labels.
	MaxLabels = 64
)

// IsService reports whether a name is that of one of the fleet's own services.
func IsService(name string) bool { return name != Admin && slices.Contains(reserved, name) }

// Pattern checks the length apart. Counted repeats are slow to compile, and every command would wait for that.
type Pattern struct {
	shape       *regexp.Regexp
	least, most int
}

// Bounded compiles a pattern for texts of so many bytes.
func Bounded(shape string, least, most int) Pattern {
	return Pattern{regexp.MustCompile(shape), least, most}
}

// MatchString reports whether text has the shape and the length.
func (p Pattern) MatchString(text string) bool {
	return len(text) >= p.least && len(text) <= p.most && p.shape.MatchString(text)
}

// CheckName says what is wrong with the name of a program or keyspace.
func CheckName(name string) error {
	if !namePattern.MatchString(name) {
		return fmt.Errorf("%.80q is not a valid name; use up to 63 letters, digits, - and _, starting with a letter or digit",
			name)
	}
	return nil
}

// CheckIdentityName says what is wrong with the name of a member, user or server.
func CheckIdentityName(name string) error {
	if slices.Contains(reserved, name) || IsInvitation(name) {
		return fmt.Errorf("%q is the name of one of sublet's own identities; choose another", name)
	}
	return CheckName(name)
}

// ParseTerm splits KEY=VALUE, as labels and the terms of prefer, require and avoid are written.
func ParseTerm(term string) (key, val string, err error) {
	key, val, ok := strings.Cut(term, "=")
	key, val = strings.TrimSpace(key), strings.TrimSpace(val)
	if !ok || !LabelPattern.MatchString(key) || val == "" || val[0] == '=' || len(val) > MaxLabelLength {
		return "", "", fmt.Errorf("%.80q is not KEY=VALUE; write one such as member=m1 or room=lab2", term)
	}
	return key, val, nil
}

// NamedMember returns the member that a term names, or "" if it names a label.
func NamedMember(term string) string {
	if name, ok := strings.CutPrefix(term, memberTerm+"="); ok {
		return name
	}
	return ""
}

// Matches reports whether a term names this member or one of its labels.
func Matches(term string, m *pb.Member) bool {
	key, val, _ := strings.Cut(term, "=")
	if key == memberTerm {
		return val == m.GetName()
	}
	return val == m.GetFacts().GetLabels()[key]
}

// ParseReplica splits NAME or NAME/INDEX. index is nil for a bare name.
func ParseReplica(text string) (name string, index *uint32, err error) {
	name, suffix, ok := strings.Cut(text, "/")
	if !ok {
		return name, nil, nil
	}
	n, err := strconv.ParseUint(suffix, 10, 32)
	if err != nil {
		return "", nil, fmt.Errorf("%.80q is neither NAME nor NAME/INDEX; an index is a whole number, as in %.63s/0",
			text, name)
	}
	return name, new(uint32(n)), nil
}

// Word is how people read a value of one of our enumerations: MOVE_STATE_DONE is "done".
func Word(value protoreflect.Enum) string { return WordOf(value.Descriptor(), value.Number()) }

// WordOf is Word for a value known only by its number.
func WordOf(enum protoreflect.EnumDescriptor, number protoreflect.EnumNumber) string {
	values := enum.Values()
	prefix := strings.TrimSuffix(string(values.Get(0).Name()), "UNSPECIFIED")
	known := values.ByNumber(number)
	switch {
	case number == 0:
		return ""
	case known == nil:
		return "unknown"
	}
	return strings.ReplaceAll(strings.ToLower(strings.TrimPrefix(string(known.Name()), prefix)), "_", "-")
}

// IsManifest reports whether text has the form of a manifest's id.
func IsManifest(text string) bool { return manifestID.MatchString(text) }

// DownloadTokens is the variable in which a runner's setup gets a line with the token for each architecture.
// They change from one runner to the next, and have no part in what the setup makes.
const DownloadTokens = "SUBLET_DOWNLOAD_TOKENS"
