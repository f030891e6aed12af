package owner

import "context"

// Desk is where a member's owner is heard.
type Desk struct{ cfg Config }

// Open reads the stored terms, so that the standing is right before any guest starts.
func Open(cfg Config) (*Desk, error) { return &Desk{cfg: cfg}, nil }

// Run serves the commands, and follows the clock and the keyboard.
func (d *Desk) Run(ctx context.Context) error { <-ctx.Done(); return nil }

// Standing is cheap.
func (d *Desk) Standing() Standing { return Standing{} }

// Record notes a guest that has ended.
func (d *Desk) Record(Guest) {}
