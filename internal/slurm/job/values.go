package job

import (
	"cmp"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/core/fleet"
	"github.com/sublet/sublet/internal/spec"
)

func count(text string) (uint32, error) {
	n, err := strconv.ParseUint(text, 10, 12)
	if err != nil || n == 0 {
		return 0, fmt.Errorf("%.40q is not a whole number from 1 to 4095", text)
	}
	return uint32(n), nil
}

// checkNodes takes a range that one node is enough for.
func checkNodes(text string) error {
	least, _, _ := strings.Cut(text, "-")
	n, err := count(least)
	if n > 1 {
		return errors.New("a job has one node; for ranks on several machines, use `sublet run --members`")
	}
	return err
}

func parseArray(text string) (string, error) {
	_, _, err := fleet.ParseArray(text)
	return text, err
}

func parseOpenMode(text string) (appends bool, err error) {
	abbreviates := func(word string) bool { return strings.HasPrefix(word, text) }
	if text == "" || !abbreviates("append") && !abbreviates("truncate") {
		return false, fmt.Errorf("%.40q is neither append nor truncate", text)
	}
	return text[0] == 'a', nil
}

var timePattern = regexp.MustCompile(`^(?:(\d{1,4})-)?(\d{1,7})(?::(\d{1,7}))?(?::(\d{1,7}))?$`)

// ParseTime reads a limit, which Slurm rounds up to minutes. Zero is none.
func ParseTime(text string) (time.Duration, error) {
	if slices.Contains([]string{"infinite", "unlimited", "-1"}, strings.ToLower(text)) {
		return 0, nil
	}
	parts := timePattern.FindStringSubmatch(text)
	if parts == nil {
		return 0, fmt.Errorf("%.40q is not a time; write MIN, MIN:SEC, H:MM:SS, D-H, D-H:MM or D-H:MM:SS", text)
	}
	seconds := []int64{24 * 3600, 3600, 60, 1}
	if parts[1] == "" && parts[4] == "" {
		seconds = []int64{0, 60, 1, 0}
	}
	var total int64
	for i, part := range parts[1:] {
		n, _ := strconv.ParseInt(part, 10, 64) // It was left out.
		total += n * seconds[i]
	}
	const century = 100 * 365 * 24 * 60
	return time.Duration(min((total+59)/60, century)) * time.Minute, nil
}

var fromNow = regexp.MustCompile(`^now(?:([+-]\d{1,6})(?:(second|minute|hour|day|week)s?)?)?$`)

// FromNow reads a time such as now, now+90 or now-2days.
func FromNow(text string) (at time.Time, ok bool) {
	parts := fromNow.FindStringSubmatch(strings.ToLower(text))
	if parts == nil {
		return at, false
	}
	n, _ := strconv.ParseInt(parts[1], 10, 64) // There may be none.
	unit := map[string]int64{"minute": 60, "hour": 3600, "day": 24 * 3600, "week": 7 * 24 * 3600}[parts[2]]
	return time.Unix(time.Now().Unix()+n*max(unit, 1), 0), true
}

func parseBegin(text string) (*timestamppb.Timestamp, error) {
	at, ok := FromNow(text)
	if !ok {
		return spec.Moment(text)
	}
	return timestamppb.New(at), nil
}

var sizePattern = regexp.MustCompile(`^(\d{1,9})(?:([KMGT])B?)?$`)

func parseSize(text string) (uint64, error) {
	parts := sizePattern.FindStringSubmatch(strings.ToUpper(text))
	if parts == nil {
		return 0, fmt.Errorf("%.40q is not a size; write a whole number of MiB, or one such as 16G", text)
	}
	n, _ := strconv.ParseUint(parts[1], 10, 64) // They are digits.
	shift := 10 * (1 + strings.Index("KMGT", cmp.Or(parts[2], "M")))
	// Nothing this large fits anywhere, and it can still be multiplied.
	return min(n, 1<<(51-shift)) << shift, nil
}

// per is what an amount is for.
type per int

const (
	perJob per = iota
	perTask
	perCPU
	perGPU
)

// Memory is zero for no limit.
type Memory struct {
	bytes uint64
	per   per
}

func memoryPer(what per) func(string) (Memory, error) {
	return func(text string) (Memory, error) {
		bytes, err := parseSize(text)
		return Memory{bytes, what}, err
	}
}

// GPUs are some of a model, or of any.
type GPUs struct {
	count uint32
	model string
	per   per
}

// gpusPer reads [TYPE:]COUNT.
func gpusPer(what per) func(string) (GPUs, error) {
	return func(text string) (GPUs, error) {
		model, number := "", text
		if i := strings.LastIndex(text, ":"); i >= 0 {
			model, number = text[:i], text[i+1:]
		}
		n, err := strconv.ParseUint(number, 10, 12)
		if err != nil || strings.ContainsAny(model, ":,") {
			return GPUs{}, fmt.Errorf("%.40q is not a number of GPUs; write one such as 2 or a100:2", text)
		}
		return GPUs{uint32(n), model, what}, nil
	}
}

// parseGres reads gpu[:TYPE][:COUNT].
func parseGres(text string) (GPUs, error) {
	kind, rest, _ := strings.Cut(strings.TrimPrefix(text, "gres:"), ":")
	switch {
	case strings.EqualFold(text, "none"):
		return GPUs{}, nil
	case kind != "gpu" || strings.Contains(rest, ","):
		return GPUs{}, fmt.Errorf("%.40q is not supported; the only resource is gpu, as in gpu:2 or gpu:a100:2", text)
	case rest == "" || !strings.Contains(rest, ":") && strings.Trim(rest, "0123456789") != "":
		rest += ":1"
	}
	return gpusPer(perJob)(rest)
}

// Warning is the signal that a job gets before its time is up.
type Warning struct {
	Signal string
	// Batch sends it to the script's shell, and not to what srun has started.
	Batch bool
	Lead  time.Duration
}

// signals are by their numbers on Linux, which is where jobs run.
var signals = map[string]int{
	"HUP": 1, "INT": 2, "QUIT": 3, "ABRT": 6, "KILL": 9, "USR1": 10, "USR2": 12, "ALRM": 14, "TERM": 15, "CONT": 18,
	"STOP": 19, "TSTP": 20, "URG": 23, "XCPU": 24,
}

// ParseSignal returns the name, without its SIG, of a signal that is given by name or number.
func ParseSignal(text string) (string, error) {
	for name, number := range signals {
		if strings.TrimPrefix(strings.ToUpper(text), "SIG") == name || text == strconv.Itoa(number) {
			return name, nil
		}
	}
	return "", fmt.Errorf("there is no signal %.40q; write one such as USR1", text)
}

func parseWarning(text string) (w Warning, err error) {
	if flags, rest, ok := strings.Cut(text, ":"); ok && strings.Trim(strings.ToUpper(flags), "BR") == "" {
		w.Batch, text = strings.ContainsAny(flags, "Bb"), rest
	}
	name, lead, timed := strings.Cut(text, "@")
	if !timed {
		lead = "60"
	}
	seconds, err := strconv.ParseUint(lead, 10, 16)
	if err != nil {
		return w, fmt.Errorf("%.40q is not a number of seconds up to 65535; write one such as USR1@90", lead)
	}
	w.Lead = time.Duration(seconds) * time.Second
	w.Signal, err = ParseSignal(name)
	return w, err
}

const maxHostnames = 10_000

var hostPattern = regexp.MustCompile(`^([\w.-]*)(?:\[([\d,-]+)\]([\w.-]*))?(?:,|$)`)

// Hostnames expands a list such as gpu[08-10,12],login.
func Hostnames(list string) (names []string, err error) {
	wrong := fmt.Errorf("%.80q is not a list of up to %d nodes; write one such as gpu[01-04],login", list, maxHostnames)
	for list != "" {
		parts := hostPattern.FindStringSubmatch(list)
		if parts == nil {
			return nil, wrong
		}
		if list = list[len(parts[0]):]; parts[2] == "" {
			names = append(names, parts[1])
			continue
		}
		for stretch := range strings.SplitSeq(parts[2], ",") {
			numbers, _, err := fleet.ParseArray(stretch)
			if err != nil || len(names)+int(numbers.Len()) > maxHostnames {
				return nil, wrong
			}
			first, _, _ := strings.Cut(stretch, "-")
			for n := range numbers.All() {
				names = append(names, fmt.Sprintf("%s%0*d%s", parts[1], len(first), n, parts[3]))
			}
		}
	}
	return slices.DeleteFunc(names, func(name string) bool { return name == "" }), nil
}
