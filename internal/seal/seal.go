// Package seal encrypts messages to a public key, with NaCl's anonymous boxes.
package seal

import (
	"crypto/ecdh"
	"crypto/rand"
	"errors"

	"golang.org/x/crypto/nacl/box"
	"google.golang.org/protobuf/proto"
)

const keyBytes = 32

// Key opens what was sealed to its public half. Any 32 random bytes are one.
type Key []byte

// NewKey draws a key.
func NewKey() Key {
	key := make(Key, keyBytes)
	_, _ = rand.Read(key) // It never fails.
	return key
}

// Public returns the half to seal to, or nil if k is no key.
func (k Key) Public() []byte {
	private, err := ecdh.X25519().NewPrivateKey(k)
	if err != nil {
		return nil
	}
	return private.PublicKey().Bytes()
}

// To seals a message.
func To(public []byte, m proto.Message) ([]byte, error) {
	if len(public) != keyBytes {
		return nil, errors.New("the key to seal to is not 32 bytes")
	}
	plain, err := proto.Marshal(m)
	if err != nil {
		return nil, err
	}
	return box.SealAnonymous(nil, plain, (*[keyBytes]byte)(public), rand.Reader)
}

// Open is the reverse of To.
func (k Key) Open(sealed []byte, into proto.Message) error {
	if len(k) == keyBytes {
		if plain, ok := box.OpenAnonymous(nil, sealed, (*[keyBytes]byte)(k.Public()), (*[keyBytes]byte)(k)); ok {
			return proto.Unmarshal(plain, into)
		}
	}
	return errors.New("it was sealed to another key, or is damaged")
}
