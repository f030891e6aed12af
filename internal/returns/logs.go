package returns

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sublet/sublet/internal/cli"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Logs says which files a task's output goes to.
type Logs struct {
	// Stdout and Stderr are absolute paths, with the % patterns of sbatch.
	Stdout, Stderr string
	// Append keeps what the files held before.
	Append bool
	// These are what the patterns stand for.
	Job           uint64
	Array         bool
	JobName, User string
}

// ElementIDs is what a job's id is multiplied by in the ids of its array's elements, to which their indexes are added.
const ElementIDs = 1_000_000_000

var placeholder = regexp.MustCompile(`%(\d{0,2})([%AaJjNnstux])`)

// Path expands a pattern for one subtask.
func (l Logs) Path(pattern string, index uint32, member string) string {
	id, element := l.Job, uint64(math.MaxUint32-1)
	if l.Array {
		id, element = l.Job*ElementIDs+uint64(index), uint64(index)
	}
	numbers := map[string]uint64{"A": l.Job, "a": element, "j": id, "J": id, "n": 0, "t": 0}
	texts := map[string]string{"%": "%", "N": member, "s": "batch", "u": l.User, "x": l.JobName}
	return placeholder.ReplaceAllStringFunc(pattern, func(match string) string {
		parts := placeholder.FindStringSubmatch(match)
		if number, ok := numbers[parts[2]]; ok {
			width, _ := strconv.Atoi(parts[1]) // There may be none.
			return fmt.Sprintf("%0*d", min(width, 10), number)
		}
		return texts[parts[2]]
	})
}

// within names those of a subtask's logs that are under dir, by their paths from there.
func (l Logs) within(dir string, index uint32, member string) (names []string) {
	for _, pattern := range []string{l.Stdout, l.Stderr} {
		if name, err := filepath.Rel(dir, l.Path(pattern, index, member)); err == nil && filepath.IsLocal(name) {
			names = append(names, name)
		}
	}
	return names
}

// Shared reports whether all of an array's subtasks write to the one file.
func (l Logs) Shared(pattern string) bool {
	return l.Array && l.Path(pattern, 0, "") == l.Path(pattern, 1, "")
}

// Check makes the folders for the files, as far as their names are known, and says why they cannot be written to.
func (l Logs) Check() error {
	for _, pattern := range []string{l.Stdout, l.Stderr} {
		known, _, patterned := strings.Cut(strings.ReplaceAll(pattern, "%%", "\x00"), "%")
		known = strings.ReplaceAll(known, "\x00", "%")
		dir := filepath.Dir(known + "x")
		info, err := os.Stat(known)
		if exists := err == nil && !patterned; exists && info.IsDir() {
			err = syscall.EISDIR
		} else if exists {
			err = unix.Access(known, unix.W_OK)
		} else {
			err = cmp.Or(os.MkdirAll(dir, 0o777), unix.Access(dir, unix.W_OK))
		}
		if err != nil {
			return fmt.Errorf("cannot write the log %s: %w; name another with --output or --error", pattern, err)
		}
	}
	return nil
}

// emptyShared empties at the outset the files that no subtask may empty.
func (l Logs) emptyShared() error {
	for _, pattern := range []string{l.Stdout, l.Stderr} {
		if path := l.Path(pattern, 0, ""); !l.Append && l.Shared(pattern) && path == l.Path(pattern, 0, "m") {
			if err := l.write(pattern, 0, "", os.O_TRUNC, nil); err != nil {
				return err
			}
		}
	}
	return nil
}

// write follows a link only at a name that its user has spelt out. One that is yet to be made may have been taken by
// a link that came back from a member.
func (l Logs) write(pattern string, index uint32, member string, mode int, data []byte) error {
	path := l.Path(pattern, index, member)
	if !strings.Contains(filepath.Base(pattern), "%") {
		return write(path, mode, data)
	}
	err := write(path, mode|syscall.O_NOFOLLOW, data)
	if errors.Is(err, syscall.ELOOP) {
		return fmt.Errorf("the log %s is a link; remove it", path)
	}
	return err
}

func write(path string, mode int, data []byte) error {
	if err := os.MkdirAll(filepath.Dir(path), 0o777); err != nil {
		return err
	}
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|mode, 0o666)
	if err != nil {
		return err
	}
	_, err = f.Write(data)
	return cmp.Or(err, f.Close())
}

// begin makes a subtask's files, unless it has been seen before.
func (f *follower) begin(index uint32, member string) error {
	if f.Written[index] != nil {
		return nil
	}
	for _, pattern := range []string{f.Logs.Stdout, f.Logs.Stderr} {
		mode := os.O_TRUNC
		if f.Logs.Append || f.Logs.Shared(pattern) {
			mode = os.O_APPEND
		}
		if err := f.Logs.write(pattern, index, member, mode, nil); err != nil {
			return err
		}
	}
	f.Written[index], f.changed = map[string]uint64{}, true
	return nil
}

// take writes what is new of a piece. Output is read from its start again whenever the background process is.
func (f *follower) take(p *pb.LogPiece) error {
	if f.Back.Has(p.GetIndex()) {
		return nil
	}
	if err := f.begin(p.GetIndex(), p.GetMember()); err != nil {
		return err
	}
	written, pattern := f.Written[p.GetIndex()], f.Logs.Stderr
	if p.GetStream() == pb.LogStream_LOG_STREAM_STDOUT {
		pattern = f.Logs.Stdout
	}
	data, known, end := p.GetData(), written[p.GetRun()], p.GetOffset()+uint64(len(p.GetData()))
	// A notice stands for output that was dropped, and its length is not that output's.
	if p.GetStream() == pb.LogStream_LOG_STREAM_NOTICE {
		end = p.GetOffset() + 1
	}
	if end <= known {
		return nil
	}
	data = data[max(known, p.GetOffset())-p.GetOffset():]
	if err := f.Logs.write(pattern, p.GetIndex(), p.GetMember(), os.O_APPEND, data); err != nil {
		return err
	}
	written[p.GetRun()], f.changed = end, true
	return nil
}

// remark adds a line of sublet's own to a subtask's stderr.
func (f *follower) remark(index uint32, member, format string, args ...any) error {
	line := "sublet: " + cli.Plain(fmt.Sprintf(format, args...)) + "\n"
	return cmp.Or(f.begin(index, member), f.Logs.write(f.Logs.Stderr, index, member, os.O_APPEND, []byte(line)))
}
