package leader

import (
	"context"
	"encoding/hex"
	"fmt"
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/sublet/sublet/internal/core/control"
	"github.com/sublet/sublet/internal/core/notify"
	"github.com/sublet/sublet/internal/seal"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// contact seals an address to the key of the secrets, for the core to store.
func (t *term) contact(ctx context.Context, caller string, req *pb.ContactRequest) (proto.Message, error) {
	req.Address = strings.TrimSpace(req.GetAddress())
	sealed, err := seal.To(t.SecretsKey.Public(), wrapperspb.String(req.GetAddress()))
	if err != nil {
		return nil, err
	}
	host, _, _ := notify.Host(req.GetAddress()) // The core refuses what is no address.
	digest := t.SecretsKey.Derive("address of " + caller + " " + req.GetAddress())
	req.Sealed = &pb.SealedAddress{Digest: hex.EncodeToString(digest), Host: host, Sealed: sealed}
	return write[*pb.ContactRequest](t)(ctx, caller, req)
}

func (t *term) openAddress(address *pb.SealedAddress) (string, error) {
	opened := &wrapperspb.StringValue{}
	if err := t.SecretsKey.Open(address.GetSealed(), opened); err != nil {
		return "", fmt.Errorf("the address at %s cannot be opened: %w", address.GetHost(), err)
	}
	return opened.GetValue(), nil
}

func (t *term) contacts(ctx context.Context, caller string, _ *none) (*pb.Contact, error) {
	contact, err := read(ctx, t, func(s *control.State) (*pb.Contact, error) {
		return s.Document().Contacts.Get(caller), s.Document().Rights(caller).NeedUser()
	})
	if err != nil {
		return nil, err
	}
	list := &pb.Contact{User: caller}
	for _, sealed := range contact.GetSealed() {
		address, err := t.openAddress(sealed)
		if err != nil {
			return nil, err
		}
		list.Addresses = append(list.Addresses, address)
	}
	return list, nil
}
