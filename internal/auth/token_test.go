package auth

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/home"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// FuzzToken gives what it makes up a good checksum, or it would never get past that.
func FuzzToken(f *testing.F) {
	seed, _ := proto.Marshal(&pb.Token{Addresses: []string{"host:4222"}, Jwt: [][]byte{
		[]byte(`{"typ":"JWT","alg":"ed25519-nkey"}`), []byte(`{"sub":"U"}`), {1},
	}})
	f.Add(seed)
	f.Fuzz(func(t *testing.T, raw []byte) {
		summed := binary.BigEndian.AppendUint32(raw, crc32.ChecksumIEEE(raw))
		for _, text := range []string{string(raw), tokenPrefix + tokenEncoding.EncodeToString(summed)} {
			if _, err := ParseToken(text); err == nil {
				t.Errorf("%q was taken, and nobody has signed it", text)
			}
		}
	})
}

func TestATokenCannotNameAFile(t *testing.T) {
	h := home.Home(t.TempDir())
	a, err := Establish(h)
	if err = errors.Join(err,
		h.EditSite(func(site *pb.Site) { site.Advertised = []string{"bus.invalid:4222"} })); err != nil {
		t.Fatal(err)
	}
	good := fleet.InvitationID(fleet.Admin, "key")
	for _, id := range []string{good, good + "/../../elsewhere", "../elsewhere", "account", ""} {
		text, _, err := a.Token(&pb.Invitation{Id: id})
		if err != nil {
			t.Fatal(err)
		}
		if _, err := ParseToken(text); (err == nil) != (id == good) {
			t.Errorf("the invitation %q gave %v", id, err)
		}
	}
}
