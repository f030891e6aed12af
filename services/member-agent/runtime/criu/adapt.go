//go:build linux

package criu

import (
	"bufio"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"

	core "github.com/checkpoint-restore/go-criu/v8/crit/images/criu-core"
	"github.com/checkpoint-restore/go-criu/v8/crit/images/fdinfo"
	ghost "github.com/checkpoint-restore/go-criu/v8/crit/images/ghost-file"
	"github.com/checkpoint-restore/go-criu/v8/crit/images/inventory"
	"github.com/checkpoint-restore/go-criu/v8/crit/images/memfd"
	"github.com/checkpoint-restore/go-criu/v8/crit/images/regfile"
	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// A dump says who a process was on the member that dumped it.
// Here it has another uid, and inherits its confinement, its tag and its priority.
// None of this is a guard: without it CRIU would fail, for want of the privilege to do as the dump says.

// wordBytes is the size of a magic number, and of the length before each entry.
const wordBytes = 4

// Adapt makes a copy of the dump for a launch to restore, and returns its path. Memory is linked and not copied.
func (d *Dir) Adapt(l *pb.Launch) (string, error) {
	d.Tree.Lend()
	entries, err := os.ReadDir(d.Files())
	dump, errDump := d.Describe()
	if err = errors.Join(err, errDump, os.MkdirAll(d.adapted(), 0o700), os.Chmod(d.adapted(), 0o755),
		empty(d.adapted())); err != nil {
		return "", err
	}
	for _, entry := range entries {
		if err := adaptFile(filepath.Join(d.Files(), entry.Name()), filepath.Join(d.adapted(), entry.Name()), l,
			dump); err != nil {
			return "", fmt.Errorf("%.80s in its dump is damaged: %w", entry.Name(), err)
		}
	}
	return d.adapted(), nil
}

func adaptFile(from, to string, l *pb.Launch, dump *pb.Image) error {
	switch kind := strings.TrimRight(strings.TrimSuffix(filepath.Base(from), ".img"), "0123456789"); {
	case kind == parentPrefix+"pages-" || kind == parentPrefix+"pagemap-":
		parent := filepath.Join(filepath.Dir(to), "parent")
		return cmp.Or(os.MkdirAll(parent, 0o700), os.Chmod(parent, 0o755),
			os.Link(from, filepath.Join(parent, strings.TrimPrefix(filepath.Base(to), parentPrefix))))
	case kind == "timens-" || kind == "seccomp":
		return nil
	case kind == "inventory":
		return rewrite(from, to, 1, math.MaxInt, func(e *inventory.InventoryEntry) {
			e.Lsmtype = new(inventory.Lsmtype_NO_LSM)
			shareClocks(e.GetRootIds())
		})
	case kind == "ids-":
		return rewrite(from, to, 2, math.MaxInt, shareClocks)
	case kind == "core-":
		return rewrite(from, to, 2, math.MaxInt, func(e *core.CoreEntry) { adaptCore(e, l) })
	case kind == "files":
		return rewrite(from, to, 2, math.MaxInt, func(e *fdinfo.FileEntry) {
			inheritConnection(e, dump)
			own(e.ProtoReflect(), l)
		})
	case kind == "fdinfo-":
		return rewrite(from, to, 2, math.MaxInt, func(e *fdinfo.FdinfoEntry) {
			// Then CRIU goes by the id alone, whatever kind of file that has become.
			if e.GetType() == fdinfo.FdTypes_INETSK {
				e.Type = new(fdinfo.FdTypes_UND)
			}
		})
	case kind == "memfd":
		return rewrite(from, to, 2, math.MaxInt, func(e *memfd.MemfdInodeEntry) { own(e.ProtoReflect(), l) })
	case strings.HasPrefix(kind, "ghost-file-"):
		return rewrite(from, to, 2, 1, func(e *ghost.GhostFileEntry) { own(e.ProtoReflect(), l) })
	}
	return os.Link(from, to)
}

// rewrite copies one of CRIU's files, which starts with so many magic numbers, and changes up to most of its entries.
// The library's own reader would bring the description of every kind of file into every start of this program.
func rewrite[E any, M interface {
	*E
	proto.Message
}](from, to string, magics int64, most int, change func(M)) error {
	source, err := os.Open(from)
	if err != nil {
		return err
	}
	defer source.Close()
	target, err := os.OpenFile(to, os.O_WRONLY|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return err
	}
	r, w := bufio.NewReader(source), bufio.NewWriter(target)
	_, err = io.CopyN(w, r, magics*wordBytes)
	for ; err == nil && most > 0; most-- {
		if _, end := r.Peek(1); end != nil {
			break
		}
		entry := M(new(E))
		if err = readEntry(r, entry); err == nil {
			change(entry)
			err = writeEntry(w, entry)
		}
	}
	if err == nil {
		_, err = io.Copy(w, r)
	}
	return errors.Join(err, w.Flush(), target.Chmod(0o644), target.Close())
}

func readEntry(r io.Reader, entry proto.Message) error {
	var size uint32
	if err := binary.Read(r, binary.LittleEndian, &size); err != nil {
		return err
	}
	if size > maxParsed {
		return errors.New("an entry is too large")
	}
	data := make([]byte, size)
	if _, err := io.ReadFull(r, data); err != nil {
		return err
	}
	return proto.Unmarshal(data, entry)
}

func writeEntry(w io.Writer, entry proto.Message) error {
	data, err := proto.Marshal(entry)
	if err == nil {
		_, err = w.Write(append(binary.LittleEndian.AppendUint32(nil, uint32(len(data))), data...))
	}
	return err
}

func connectionName(inode uint64) string { return fmt.Sprint("connection-", inode) }

// inheritConnection has CRIU take a socket that has been made for it. It does that only for other kinds of file.
func inheritConnection(e *fdinfo.FileEntry, dump *pb.Image) {
	socket := e.GetIsk()
	inode := uint64(socket.GetIno())
	if !slices.ContainsFunc(dump.GetConnections(), func(c *pb.Connection) bool { return c.GetInode() == inode }) {
		return
	}
	e.Type, e.Isk, e.Reg = new(fdinfo.FdTypes_REG), nil, &regfile.RegFileEntry{
		Id: e.Id, Flags: new(socket.GetFlags()), Pos: new(uint64(0)), Fown: socket.GetFown(),
		Name: new("/" + connectionName(inode)),
	}
}

// shareClocks leaves the time namespace to the sandbox.
func shareClocks(ids *core.TaskKobjIdsEntry) {
	if ids != nil {
		ids.TimeNsId = nil
	}
}

// own gives the launch's user whatever an entry names an owner of.
func own(m protoreflect.Message, l *pb.Launch) {
	m.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch name := string(field.Name()); {
		case field.IsList():
		case field.Kind() == protoreflect.MessageKind:
			own(value.Message(), l)
		case field.Kind() != protoreflect.Uint32Kind:
		case strings.HasSuffix(name, "uid"):
			m.Set(field, protoreflect.ValueOfUint32(l.GetUid()))
		case strings.HasSuffix(name, "gid"):
			m.Set(field, protoreflect.ValueOfUint32(l.GetGid()))
		}
		return true
	})
}

func adaptCore(e *core.CoreEntry, l *pb.Launch) {
	if task := e.GetTc(); task != nil {
		task.Loginuid, task.OomScoreAdj, task.OldSeccompMode, task.OldSeccompFilter = nil, nil, nil, nil
		// The rest begin with the one that holds the tag.
		if limits := task.GetRlimits(); limits != nil {
			limits.Rlimits = limits.GetRlimits()[:min(len(limits.GetRlimits()), unix.RLIMIT_LOCKS)]
		}
		for resource, limit := range task.GetRlimits().GetRlimits() {
			var ours unix.Rlimit
			_ = unix.Getrlimit(resource, &ours) // It cannot fail for ourselves.
			if most := l.GetAllowance().GetProcesses(); resource == unix.RLIMIT_NPROC && most > 0 && l.GetSandbox() != nil {
				ours.Max = min(ours.Max, most)
			}
			limit.Cur, limit.Max = new(min(limit.GetCur(), ours.Max)), new(min(limit.GetMax(), ours.Max))
		}
	}
	thread := e.GetThreadCore()
	if thread == nil {
		return
	}
	thread.SeccompMode, thread.SeccompFilter = nil, nil
	thread.SchedPolicy, thread.SchedNice, thread.SchedPrio = nil, nil, nil
	if creds := thread.GetCreds(); creds != nil {
		own(creds.ProtoReflect(), l)
		creds.Groups, creds.Secbits, creds.LsmProfile, creds.LsmSockcreate, creds.ApparmorData =
			l.GetGroups(), new(uint32(0)), nil, nil, nil
		none, has := []uint32{0, 0}, []uint32{0, 0}
		if l.GetUid() == 0 {
			has = ownCapabilities()
		}
		creds.CapPrm, creds.CapEff, creds.CapInh, creds.CapAmb, creds.CapBnd =
			has, has, none, none, []uint32{math.MaxUint32, math.MaxUint32}
	}
}

func ownCapabilities() []uint32 {
	var sets [2]unix.CapUserData
	_ = unix.Capget(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &sets[0]) // Then it gets none.
	return []uint32{sets[0].Permitted, sets[1].Permitted}
}
