//go:build linux

package trust

import (
	"encoding/base64"
	"encoding/binary"
	"hash/crc32"
	"strings"
	"testing"
	"time"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nkeys"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/client"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// alter takes a token apart and puts it together again, with its old checksum or a mended one.
func alter(t *testing.T, text string, mend bool, change func(*pb.Token)) string {
	prefix, body, _ := strings.Cut(text, "_")
	raw, err := base64.RawURLEncoding.DecodeString(body)
	must(t, err)
	token, sum := &pb.Token{}, binary.BigEndian.Uint32(raw[len(raw)-crc32.Size:])
	must(t, proto.Unmarshal(raw[:len(raw)-crc32.Size], token))
	change(token)
	raw, err = proto.Marshal(token)
	if must(t, err); mend {
		sum = crc32.ChecksumIEEE(raw)
	}
	return prefix + "_" + base64.RawURLEncoding.EncodeToString(binary.BigEndian.AppendUint32(raw, sum))
}

// prolong gives a token's JWT another year, under a signature of the holder's own.
func prolong(t *testing.T, token *pb.Token) {
	var parts []string
	for _, part := range token.GetJwt() {
		parts = append(parts, base64.RawURLEncoding.EncodeToString(part))
	}
	claims, err := jwt.DecodeUserClaims(strings.Join(parts, "."))
	must(t, err)
	key, err := nkeys.CreateAccount()
	must(t, err)
	claims.Expires, claims.BearerToken = time.Now().AddDate(1, 0, 0).Unix(), true
	signed, err := claims.Encode(key)
	must(t, err)
	for i, part := range strings.Split(signed, ".") {
		token.Jwt[i], err = base64.RawURLEncoding.DecodeString(part)
		must(t, err)
	}
}

func TestTokens(t *testing.T) {
	admin := found(t, 0)

	t.Run("used", func(t *testing.T) {
		token := invite(admin, "user", "una")
		contains(t, newHome(t).Run("login", token), "logged in as una")
		refuses(t, newHome(t), "already been used", "login", token)
	})

	t.Run("expired", func(t *testing.T) {
		brief, err := admin.Client().Invite(t.Context(), pb.Role_ROLE_USER,
			client.InviteOptions{Name: "eric", Lasts: time.Second})
		must(t, err)
		admin.Await("the token to expire",
			func() bool { return time.Now().Unix() > brief.GetInvitation().GetExpiresAt().GetSeconds() })
		refuses(t, newHome(t), "the token expired", "login", brief.GetToken())
		newHome(t).Run("login", invite(admin, "user", "eric", "--expires", "1h"))
	})

	for name, c := range map[string]struct {
		mend   bool
		change func(*pb.Token)
		why    string
	}{
		"altered":   {false, func(token *pb.Token) { token.Name = "other" }, "cut short or altered"},
		"forged":    {true, func(token *pb.Token) { prolong(t, token) }, "the bus refuses the token"},
		"mispinned": {true, func(token *pb.Token) { token.Pin[0]++ }, "not from the CA that the token pins"},
	} {
		t.Run(name, func(t *testing.T) {
			token := invite(admin, "user", name, "--uses", "2")
			newHome(t).Run("login", alter(t, token, c.mend, func(*pb.Token) {}))
			refuses(t, newHome(t), c.why, "login", alter(t, token, c.mend, c.change))
		})
	}

	t.Run("renamed", func(t *testing.T) {
		token := alter(t, invite(admin, "user", "rita"), true, func(token *pb.Token) { token.Name = "victor" })
		if said := newHome(t).Run("login", token); !strings.Contains(said, "logged in as rita") {
			breach(t, "rita's token chose its own name: %s", said)
		}
	})
}
