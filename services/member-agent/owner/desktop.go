//go:build linux

package owner

import (
	"context"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"time"
)

const logindWithin = 2 * time.Second

// desktopUsed asks logind when a desktop was last in use.
// Its own summary will not do, as login screens and background logins never go idle.
func desktopUsed(ctx context.Context, now time.Time) (latest time.Time) {
	ctx, cancel := context.WithTimeout(ctx, logindWithin)
	defer cancel()
	var ids []string
	for line := range strings.Lines(loginctl(ctx, "list-sessions", "--no-legend")) {
		if fields := strings.Fields(line); len(fields) > 0 {
			ids = append(ids, fields[0])
		}
	}
	if len(ids) == 0 {
		return latest
	}
	for block := range strings.SplitSeq(loginctl(ctx, append([]string{"show-session"}, ids...)...), "\n\n") {
		is := map[string]string{}
		for line := range strings.Lines(block) {
			key, value, _ := strings.Cut(strings.TrimSpace(line), "=")
			is[key] = value
		}
		micros, _ := strconv.ParseInt(is["IdleSinceHint"], 10, 64) // It has never said.
		switch since := time.UnixMicro(micros); {
		case !slices.Contains([]string{"x11", "wayland", "mir"}, is["Type"]) || !strings.HasPrefix(is["Class"], "user") ||
			is["Active"] != "yes":
		case is["IdleHint"] != "yes" && is["LockedHint"] != "yes":
			// A desktop that never reports idleness looks like one in use, and the doubt goes to the owner.
			return now
		case is["IdleHint"] == "yes" && since.After(latest):
			latest = since
		}
	}
	return latest
}

func loginctl(ctx context.Context, args ...string) string {
	cmd := exec.CommandContext(ctx, "loginctl", args...)
	cmd.WaitDelay = logindWithin
	output, _ := cmd.Output() // There is no logind, or one of the logins has just ended.
	return string(output)
}
