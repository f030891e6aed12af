package home

import (
	"os"
	"slices"
)

// Lenders lists the homes in which an owner's members may be: the one that the environment names, or else the usual one and root's installed one.
func Lenders() ([]Home, error) {
	if os.Getenv(Env) != "" {
		h, err := At("")
		return []Home{h}, err
	}
	if usual, err := usual(); err == nil {
		return slices.Compact([]Home{Home(Resolve(string(usual))), Home(Resolve(string(Installed)))}), nil
	}
	return []Home{Installed}, nil
}
