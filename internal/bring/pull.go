package bring

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/sublet/sublet/internal/oci"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Nothing gives a secret back to a user, and a leader or agent that fetched what users name could be aimed at whatever
// it can reach. So an image that needs a secret is pulled by a task, which is confined like any of its user's.

// PullCommand is the hidden command that such a task runs, with the arguments of PullHere.
const PullCommand = "pull-image"

// What the task leaves in its directory.
const pulledLayout, pulledReference = "layout", "reference"

func (p *Plan) pullOnMember(ctx context.Context, reference, architecture, known, scratch string) (*oci.Image, error) {
	secret, work := p.request.ImageSecret, p.def.GetProgram()
	if p.request.DryRun && known == "" {
		return nil, errors.New("a dry run starts nothing, and it takes a task to pull with a secret")
	} else if p.request.DryRun {
		return nil, nil
	}
	err := p.fleet.Run(ctx, &pb.Definition{
		// The secret goes only to members to which the work itself could.
		Program: &pb.Program{
			Keyspace: work.GetKeyspace(), Account: work.GetAccount(), Priority: work.GetPriority(), Pin: work.GetPin(),
			Require: work.GetRequire(), Avoid: work.GetAvoid(), Constraint: work.GetConstraint(),
		},
		Spec: &pb.Spec{
			// Until it is replaced, a guest's process is a copy of the member's sublet.
			Command: []string{"/proc/self/exe", PullCommand, reference, architecture, secret, known},
			Secrets: []string{secret}, Migrate: pb.Migrate_MIGRATE_FRESH,
		},
		Task: &pb.Task{Type: PullCommand},
	}, scratch)
	if err != nil {
		return nil, fmt.Errorf("pulling it with the secret %s: %w", secret, err)
	}
	pinned, err := os.ReadFile(filepath.Join(scratch, pulledReference))
	if err != nil || string(pinned) == known {
		return nil, err
	}
	image, err := oci.Open(filepath.Join(scratch, pulledLayout), architecture, "")
	if err == nil {
		image.Pinned = string(pinned)
	}
	return image, err
}

// PullHere saves an image into the current directory, unless it is the known one. The login is in a variable.
func PullHere(ctx context.Context, reference, architecture, variable, known string) error {
	image, err := oci.Pull(ctx, reference, architecture, strings.TrimSpace(os.Getenv(variable)))
	if err == nil && image.Pinned != known {
		err = image.Save(pulledLayout)
	}
	if err != nil {
		return err
	}
	return os.WriteFile(pulledReference, []byte(image.Pinned), 0o644)
}
