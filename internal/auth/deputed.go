package auth

import "github.com/sublet/sublet/internal/bus"

// deputed lists what the dashboard may send in any user's name, to be judged as if that user had sent it.
// It is only what its pages need, so a fault in them can neither submit work, enter a guest nor invite anyone.
func deputed() []string {
	subjects := []string{bus.Owner(bus.Any, bus.Any)}
	for _, verb := range []string{
		bus.WhoAmI, bus.Status, bus.Members, bus.Work, bus.Show, bus.Why, bus.Queue, bus.Events, bus.OneMove,
		bus.Logs, bus.Trace, bus.Items, bus.Gained, bus.Use, bus.Usage, bus.Pools, bus.Task,
	} {
		subjects = append(subjects, bus.API(bus.Any, verb))
	}
	return subjects
}
