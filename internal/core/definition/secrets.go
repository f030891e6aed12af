package definition

import (
	"bytes"
	"errors"
	"fmt"
	"strings"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The limits keep all of a spec's secrets within one message.
const (
	MaxSecretBytes = 32 * units.KiB
	maxSpecSecrets = 16
)

var secretName = fleet.Bounded(`^[A-Za-z_][A-Za-z0-9_-]*$`, 1, 63)

// SecretVariable is the variable in which a guest finds a secret.
func SecretVariable(name string) string { return strings.ReplaceAll(name, "-", "_") }

// CheckSecretName says what is wrong with a secret's name.
// It does not repeat the name, which may be a value typed in the wrong place.
func CheckSecretName(name string) error {
	if !secretName.MatchString(name) {
		return errors.New("a secret's name is up to 63 letters, digits, _ and -, and starts with a letter or _, " +
			"as in HF_TOKEN")
	}
	return nil
}

// CheckSecretValue says what is wrong with a secret's value.
func CheckSecretValue(value []byte) error {
	switch {
	case len(value) == 0:
		return errors.New("the value is empty; type or pipe it in, or give --file")
	case len(value) > MaxSecretBytes:
		return fmt.Errorf("the value is over %s; keep a key to the file as the secret, and ship the file encrypted",
			units.Size(MaxSecretBytes))
	case bytes.IndexByte(value, 0) >= 0:
		return errors.New("the value holds a NUL byte, which no variable can; encode it, with base64 for instance")
	}
	return nil
}

func checkSecrets(s *pb.Spec) error {
	if len(s.GetSecrets()) > maxSpecSecrets {
		return wrong("secrets", "names more than %d", maxSpecSecrets)
	}
	variables := fleet.Set{}
	for _, name := range s.GetSecrets() {
		if err := CheckSecretName(name); err != nil {
			return &FieldError{"secrets", err}
		}
		variable := SecretVariable(name)
		if _, inEnv := s.GetEnv()[variable]; inEnv || variables.Has(variable) || ownVariable(variable) {
			return wrong("secrets", "%s would set the variable %s, which is already set; rename one of the two", name, variable)
		}
		variables.Add(variable)
	}
	return nil
}
