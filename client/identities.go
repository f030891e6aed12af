package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/sublet/sublet/internal/auth"
	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// InviteOptions says what a token is good for.
// The zero value is one use within a day, under a name of its holder's choice.
type InviteOptions struct {
	Name  string
	Uses  uint32
	Lasts time.Duration
	// Admin and Keyspaces are for users. They add to what a user of that name already has.
	Admin     bool
	Keyspaces []string
	// UserID lets a revoked user back in, with all that was theirs. Without it, their name goes to a new person.
	UserID string
	// UnixAccount is what a user's guests run as, on members whose owners allow that.
	UnixAccount string
}

// Invite makes a token with which a member, user or server enrols.
func (c *Client) Invite(ctx context.Context, role pb.Role, opts InviteOptions) (*pb.InviteReply, error) {
	return call(ctx, c, bus.Invite, &pb.InviteRequest{
		Key: newKey(), Role: role, Name: opts.Name, Uses: opts.Uses, Lasts: durationpb.New(opts.Lasts), Admin: opts.Admin,
		Keyspaces: opts.Keyspaces,
		UserId:    opts.UserID, UnixAccount: opts.UnixAccount,
	}, &pb.InviteReply{})
}

// Login spends a user's token, and keeps the credentials in a home, or with "" in $SUBLET_HOME.
// name counts only if the token names nobody. With a token that this home has used before, it only looks the user up.
func Login(ctx context.Context, dir, token, name string) (*pb.Identity, error) {
	h, err := home.At(dir)
	if err != nil {
		return nil, err
	}
	parsed, err := auth.ParseToken(token)
	switch {
	case err != nil:
		return nil, err
	case parsed.GetRole() != pb.Role_ROLE_USER:
		return nil, fmt.Errorf("that token invites a %s, not a user; use it with `sublet join`", fleet.Word(parsed.GetRole()))
	case parsed.SpentIn(h) != "":
		return loggedIn(ctx, dir)
	}
	if parsed.GetName() != "" {
		name = parsed.GetName()
	}
	// Replacing another user's only key could lock them out.
	if c, err := Connect(Options{Home: dir}); err == nil && !auth.Founded(h) {
		if c.Close(); c.Name() != name && !loggedInAs(ctx, dir, name) {
			return nil, fmt.Errorf("%s is logged in in %s; to be %s as well, set %s to another directory",
				c.Name(), h, name, home.Env)
		}
	} else if err == nil {
		c.Close()
	}
	return auth.Enrol(ctx, h, parsed, name)
}

func loggedInAs(ctx context.Context, dir, name string) bool {
	identity, err := loggedIn(ctx, dir)
	return err == nil && identity.GetName() == name
}

func loggedIn(ctx context.Context, dir string) (*pb.Identity, error) {
	c, err := Connect(Options{Home: dir})
	if err != nil {
		return nil, err
	}
	defer c.Close()
	all, err := c.Identities(ctx)
	for _, identity := range all.GetIdentities() {
		if fleet.IdentityID(identity) == c.caller {
			return identity, nil
		}
	}
	return nil, cmp.Or(err, c.revoked())
}

// ErrNotCutOff means that a revocation is recorded and the leader acts on it, but the bus has yet to be told.
var ErrNotCutOff = errors.New("the bus has yet to hear of it")

// Revoke takes away an identity's keys, or withdraws an invitation,
// and returns once the bus has closed its connections. With ErrNotCutOff it returns a reply too.
func (c *Client) Revoke(ctx context.Context, name string) (*pb.WriteReply, error) {
	reply, err := c.write(ctx, bus.Revoke, &pb.RevokeRequest{Key: newKey(), Name: name})
	if err != nil || name == c.caller {
		return reply, err
	}
	if _, err := call(ctx, c, bus.Enforce, &emptypb.Empty{}, &emptypb.Empty{}); err != nil {
		return reply, fmt.Errorf("%s is revoked, but %w, and will when the registrar is back: %w", name, ErrNotCutOff, err)
	}
	return reply, nil
}

// Identities lists those who have enrolled, by name, and for an admin the invitations that can still be used.
func (c *Client) Identities(ctx context.Context) (*pb.IdentityPage, error) {
	req, all := &pb.ListRequest{}, &pb.IdentityPage{}
	return all, eachPage(ctx, c, bus.Identities, req, &req.After, func(page *pb.IdentityPage) error {
		all.Identities = append(all.Identities, page.GetIdentities()...)
		all.Invitations = append(all.Invitations, page.GetInvitations()...)
		return nil
	})
}

// UserID returns the id that a user's name stands for at present, and whether that user has a key.
func (c *Client) UserID(ctx context.Context, name string) (id string, known bool, err error) {
	reply, err := call(ctx, c, bus.UnknownUsers, &pb.UserNames{Names: []string{name}}, &pb.UserNames{})
	return cmp.Or(reply.GetIds()[name], name), err == nil && len(reply.GetNames()) == 0, err
}

// Joined lists the members that have joined in a home, or with "" in $SUBLET_HOME.
func Joined(dir string) []string {
	h, err := home.At(dir)
	if err != nil {
		return nil
	}
	return auth.Members(h)
}

// SignInLink returns a link that signs one browser in to the dashboard as this user.
func (c *Client) SignInLink(ctx context.Context, readOnly bool) (*pb.SignInLink, error) {
	return call(ctx, c, bus.SignIn, &pb.SignInRequest{ReadOnly: readOnly}, &pb.SignInLink{})
}

// LastingSignInLink is for a read-only sign-in that outlasts restarts of the dashboard. Another account on the fleet's
// machine could capture it, by taking the port while the dashboard is away.
func (c *Client) LastingSignInLink(ctx context.Context) (*pb.SignInLink, error) {
	return call(ctx, c, bus.SignIn, &pb.SignInRequest{ReadOnly: true, Lasting: true}, &pb.SignInLink{})
}

// WhoAmI is refused with Forbidden to anyone who is not, or is no longer, a user.
func (c *Client) WhoAmI(ctx context.Context) (*pb.Caller, error) {
	return call(ctx, c, bus.WhoAmI, &emptypb.Empty{}, &pb.Caller{})
}

// Addresses lists where the user's notifications go.
func (c *Client) Addresses(ctx context.Context) ([]string, error) {
	contact, err := call(ctx, c, bus.Contacts, &emptypb.Empty{}, &pb.Contact{})
	return contact.GetAddresses(), err
}

// AddAddress has the user's notifications go to a URL, or to mailto: and a mail address. An admin must allow its host.
func (c *Client) AddAddress(ctx context.Context, address string) (*pb.WriteReply, error) {
	return c.write(ctx, bus.Contact, &pb.ContactRequest{Key: newKey(), Address: address})
}

// RemoveAddress undoes AddAddress.
func (c *Client) RemoveAddress(ctx context.Context, address string) (*pb.WriteReply, error) {
	return c.write(ctx, bus.Contact, &pb.ContactRequest{Key: newKey(), Address: address, Remove: true})
}
