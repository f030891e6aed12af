package auth

import (
	"encoding/binary"
	"hash/crc32"
	"testing"

	"google.golang.org/protobuf/proto"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// FuzzToken gives what it makes up a good checksum, or it would never get past that.
func FuzzToken(f *testing.F) {
	seed, _ := proto.Marshal(&pb.Token{Addresses: []string{"host:4222"}, Jwt: [][]byte{[]byte(`{"typ":"JWT","alg":"ed25519-nkey"}`), []byte(`{"sub":"U"}`), {1}}})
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
