package auth

import (
	"bytes"
	"cmp"
	"crypto/x509"
	"encoding/base64"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"os"
	"strings"

	"github.com/nats-io/jwt/v2"
	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/bus"
	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/pki"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

const tokenPrefix = "sublet1_"

var tokenEncoding = base64.RawURLEncoding.Strict()

// Token returns an invitation's token, and the addresses that it holds.
func (a *Authority) Token(invitation *pb.Invitation) (string, []string, error) {
	site, errSite := a.home.Site()
	signed, errSign := a.signInvitation(invitation.GetId(), invitation.GetExpiresAt().AsTime())
	if err := errors.Join(errSite, errSign); err != nil {
		return "", nil, err
	}
	token := &pb.Token{
		Addresses: append(site.GetAdvertised(), site.GetLearnt()...), Role: invitation.GetRole(), Name: invitation.GetName(),
	}
	if site.GetForeign() {
		text, _ := os.ReadFile(a.home.CA()) // Without it, the system's CAs are meant.
		for _, ca := range pki.Parse(text) {
			token.Cas = append(token.Cas, ca.Raw)
		}
	} else {
		token.Pin, token.RevokedServers = pki.Pin(a.CA.Certificate), site.GetRevokedServers()
	}
	for part := range strings.SplitSeq(signed, ".") {
		raw, err := tokenEncoding.DecodeString(part)
		if err != nil {
			return "", nil, err
		}
		token.Jwt = append(token.Jwt, raw)
	}
	text, err := encodeToken(token)
	return text, token.GetAddresses(), err
}

// encodeToken adds a checksum, which tells a slip in pasting from a refusal. The JWT's signature is what stops forgery.
func encodeToken(token *pb.Token) (string, error) {
	raw, err := proto.Marshal(token)
	return tokenPrefix + tokenEncoding.EncodeToString(binary.BigEndian.AppendUint32(raw, crc32.ChecksumIEEE(raw))), err
}

// Token is an invitation as its holder sees it.
type Token struct {
	*pb.Token
	jwt    string
	claims *jwt.UserClaims
}

// ParseToken reads a token, ignoring the line breaks and quotes that mail and chat add.
// Its errors never repeat the text.
func ParseToken(text string) (*Token, error) {
	text, ok := strings.CutPrefix(strings.Trim(strings.Join(strings.Fields(text), ""), "\"'`"), tokenPrefix)
	if !ok {
		return nil, errors.New("that is not a token, which starts with " + tokenPrefix +
			"; an admin makes one with `sublet invite`")
	}
	altered := errors.New("the token has been cut short or altered; copy all of it again")
	raw, err := tokenEncoding.DecodeString(text)
	if err != nil || len(raw) < crc32.Size {
		return nil, altered
	}
	raw, sum := raw[:len(raw)-crc32.Size], raw[len(raw)-crc32.Size:]
	token := &Token{Token: &pb.Token{}}
	if binary.BigEndian.Uint32(sum) != crc32.ChecksumIEEE(raw) || proto.Unmarshal(raw, token.Token) != nil {
		return nil, altered
	}
	var parts [][]byte
	for _, part := range token.GetJwt() {
		parts = append(parts, tokenEncoding.AppendEncode(nil, part))
	}
	token.jwt = string(bytes.Join(parts, []byte(".")))
	if token.claims, err = jwt.DecodeUserClaims(token.jwt); err != nil || len(token.GetAddresses()) == 0 {
		return nil, altered
	}
	// Files in the home are named after it, and anyone can sign a JWT.
	if !fleet.IsInvitation(token.claims.Name) || fleet.CheckName(token.claims.Name) != nil {
		return nil, altered
	}
	return token, nil
}

// Account tells which fleet the token is for.
func (t *Token) Account() string { return t.claims.IssuerAccount }

func (t *Token) identity() bus.Identity {
	return bus.Identity{Name: t.claims.Name, Bearer: t.jwt, Locator: t}
}

// Addresses makes a token a bus.Locator.
func (t *Token) Addresses() ([]string, error) { return t.GetAddresses(), nil }

// Learn does nothing: a token is used once.
func (t *Token) Learn([]string) {}

// Verify trusts only what the token names, so nothing is sent to a server of anyone else's.
func (t *Token) Verify(chain []*x509.Certificate) error {
	if len(t.GetPin()) == 0 {
		return pki.Verify(chain, pki.Parse(pki.Encode(t.GetCas()...)), Hosts(t.GetAddresses()))
	}
	ca := pki.Pinned(chain, t.GetPin())
	if ca == nil {
		return errors.New("its certificate is not from the CA that the token pins")
	}
	return cmp.Or(pki.Verify(chain, []*x509.Certificate{ca}, []string{pki.ServerName}),
		notRevoked(chain[0], t.GetRevokedServers()))
}
