package units

import (
	"slices"
	"testing"
)

// FuzzWhatIsReadIsShownReadably holds that whatever is accepted can be typed again as it is shown.
func FuzzWhatIsReadIsShownReadably(f *testing.F) {
	for _, seed := range []string{
		"512MiB", "1.5 gb", "8G", "100m", "2h30m", "3d", "0", "0-3,7", "19:00-08:00", "1e400GiB", "-1s",
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		if size, err := ParseSize(text); err == nil {
			if again, err := ParseSize(Size(size)); err != nil || size > maxSize || max(size, again)-min(size, again) > size/10 {
				t.Errorf("%q is %d, shown as %s, which is %d: %v", text, size, Size(size), again, err)
			}
		}
		if d, err := ParseDuration(text); err == nil {
			if _, err := ParseDuration(Duration(d)); err != nil || d < 0 || d > maxDuration {
				t.Errorf("%q is %s: %v", text, Duration(d), err)
			}
		}
		if cpus, err := ParseCPUs(text); err == nil {
			if again, err := ParseCPUs(CPUs(cpus)); err != nil || !slices.Equal(cpus, again) {
				t.Errorf("%q is %v, and then %v: %v", text, cpus, again, err)
			}
		}
		if hours, err := ParseHours(text); err == nil && len(hours) > maxRanges {
			t.Errorf("%q has %d ranges", text, len(hours))
		}
	})
}
