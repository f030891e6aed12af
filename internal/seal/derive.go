package seal

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/hmac"
	"crypto/sha256"
)

// Derive returns a key for one purpose, which tells nothing of k or of those for others.
func (k Key) Derive(purpose string) Key {
	mac := hmac.New(sha256.New, k)
	mac.Write([]byte(purpose))
	return mac.Sum(nil)
}

// Crypt encrypts data, or decrypts it, under a key of its own that follows from the hash of its plain text. The same
// data thus gives the same bytes, of the same length. That hash must be kept sealed, and checked after decrypting.
func (k Key) Crypt(hash, data []byte) []byte {
	if data == nil {
		return nil
	}
	block, _ := aes.NewCipher(k.Derive("data " + string(hash))) // A derived key has the right size.
	out := make([]byte, len(data))
	cipher.NewCTR(block, make([]byte, aes.BlockSize)).XORKeyStream(out, data)
	return out
}
