// Package wake lets any goroutine tell one other that there is something to look at.
package wake

// Signal wakes its receiver once, however often it is raised meanwhile.
type Signal chan struct{}

// New returns a signal that has not been raised.
func New() Signal { return make(Signal, 1) }

// Raise never blocks.
func (s Signal) Raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}
