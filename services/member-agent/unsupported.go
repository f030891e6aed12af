//go:build !linux

package agent

import (
	"context"
	"errors"
	"log/slog"

	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/member-agent/runtime/gpu"
)

var errUnsupported = errors.New("only a Linux machine can be a member; here, use `sublet up --members 0`")

// Run fails: the agent needs Linux.
func Run(context.Context, Config) error { return errUnsupported }

// Vacate fails: the agent needs Linux.
func Vacate(context.Context, string, []string) error { return errUnsupported }

// Order fails: the agent needs Linux.
func Order(context.Context, string, []string, *pb.OwnerRequest, func([]string)) (*pb.OwnerReply, error) {
	return nil, errUnsupported
}

// Supervise fails: the supervisor needs Linux.
func Supervise(string, *slog.Logger) error { return errUnsupported }

// ThisMachine fails: the agent needs Linux.
func ThisMachine() (Machine, error) { return Machine{}, errUnsupported }

// GPUs fails: the agent needs Linux.
func GPUs(context.Context) ([]gpu.Card, error) { return nil, errUnsupported }

// RunAsSandbox does nothing: there are no supervisors here.
func RunAsSandbox() {}

// TagAsOwn does nothing, as no member here could mistake this process for its owner's.
func TagAsOwn() error { return nil }

// ActAsOwner fails: the agent needs Linux.
func ActAsOwner(int) error { return errUnsupported }

// IsCopy is false, as nothing here is a member.
func IsCopy(string, []byte) bool { return false }

// GuestsShare fails: there are no guests here.
func GuestsShare(context.Context) (float64, error) { return 0, errors.ErrUnsupported }

// RemoveMountPoint does nothing: there are no guests here.
func RemoveMountPoint() error { return nil }
