//go:build !linux

package cli

// bytesWaiting is FIONREAD, as macOS and the BSDs number it.
const bytesWaiting = 0x4004667f
