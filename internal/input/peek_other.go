//go:build !linux

package input

// peekPipe is nil, since only Linux can look into a pipe without emptying it.
var peekPipe func(fd int, p []byte) (int, error)
