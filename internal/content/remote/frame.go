package remote

import (
	"errors"

	"google.golang.org/protobuf/encoding/protowire"
)

// AppendFrame adds a chunk, behind its length as a varint.
// No chunk is empty, so an empty frame stands for a missing one.
func AppendFrame(body, data []byte) []byte { return protowire.AppendBytes(body, data) }

// Unframe splits a body into chunks, with nil for each that is missing.
func Unframe(body []byte) ([][]byte, error) {
	var chunks [][]byte
	for len(body) > 0 {
		data, n := protowire.ConsumeBytes(body)
		if n < 0 {
			return nil, errors.New("a batch of chunks is cut short")
		}
		if body = body[n:]; len(data) == 0 {
			data = nil
		}
		chunks = append(chunks, data)
	}
	return chunks, nil
}
