package spec

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"go.yaml.in/yaml/v4"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

var (
	// gridValue matches the next value of a list: in double quotes, or up to a comma.
	gridValue = regexp.MustCompile(`^\s*(?:"([^"]*)"\s*|([^,]*))(,|$)`)
	gridRange = regexp.MustCompile(`^(\d{1,9})(?:-|–|\.\.)(\d{1,9})$`)
)

// GridAxis reads KEY=V1,V2, in which 1-3 stands for 1,2,3, and a value in double quotes is taken as it is.
func GridAxis(text string) (*pb.GridAxis, error) {
	key, list, ok := strings.Cut(text, "=")
	if !ok {
		return nil, fmt.Errorf("%.80q is not KEY=VALUES; write one such as lr=0.1,0.01 or seed=1-3", text)
	}
	axis := &pb.GridAxis{Key: strings.TrimSpace(key)}
	return axis, addValues(axis, list)
}

func addValues(axis *pb.GridAxis, list string) error {
	if list = strings.TrimSpace(list); strings.HasPrefix(list, "[") && strings.Contains(list, ",") {
		return errors.New(`it has brackets; write the values alone, as in 1,2, or each list in quotes, as in "[1,2]"`)
	}
	for {
		match := gridValue.FindStringSubmatch(list)
		if strings.HasPrefix(strings.TrimSpace(match[0]), `"`) && match[2] == "" {
			axis.Values = append(axis.Values, match[1])
		} else if err := addValue(axis, strings.TrimSpace(match[2])); err != nil {
			return err
		}
		if list = list[len(match[0]):]; match[3] == "" {
			return nil
		}
	}
}

// addValue adds a value that has no quotes, or all those of a range.
func addValue(axis *pb.GridAxis, text string) error {
	bounds := gridRange.FindStringSubmatch(text)
	if text == "" {
		return errors.New(`a value is empty; remove the comma, or write "" if that is meant`)
	} else if bounds == nil {
		axis.Values = append(axis.Values, text)
		return nil
	}
	first, _ := strconv.Atoi(bounds[1]) // Both are nine digits at most.
	last, _ := strconv.Atoi(bounds[2])
	switch {
	case last < first:
		return fmt.Errorf("%s runs backwards; write %s-%s, or if it is no range, \"%[1]s\"", text, bounds[2], bounds[1])
	case len(axis.GetValues())+last-first >= maxAxisValues:
		return fmt.Errorf("%s makes more than %d values; use an array, or if it is no range, \"%[1]s\"", text, maxAxisValues)
	}
	for n := first; n <= last; n++ {
		axis.Values = append(axis.Values, fmt.Sprintf("%0*d", len(bounds[1]), n))
	}
	return nil
}

// maxAxisValues keeps a grid within the size of a spec.
const maxAxisValues = 10_000

// grid reads a map of lists. An entry that is no list is read as the flag is, and so is a list of KEY=VALUES.
func (r *reader) grid(v value) (grid []*pb.GridAxis) {
	complain := func(at value, err error) {
		if err != nil {
			r.wrong(at, "%v", err)
		}
	}
	if !v.is(yaml.MappingNode) {
		for _, text := range r.texts(v) {
			axis, err := GridAxis(text)
			complain(v, err)
			grid = append(grid, axis)
		}
	} else {
		for _, p := range r.pairs(v, "", 0) {
			axis := &pb.GridAxis{Key: p.name}
			for _, node := range p.value.items() {
				item := r.resolve(node, p.value.key)
				switch text, ok := r.text(item); {
				case !ok:
				case item.absent() && text == "":
					r.wrong(item, "a value is missing; write some, as in {lr: [0.1, 0.01], seed: 1-3}")
				case !p.value.is(yaml.SequenceNode):
					complain(item, addValues(axis, text))
				case item.node.Style == 0:
					complain(item, addValue(axis, text))
				default:
					axis.Values = append(axis.Values, text)
				}
			}
			grid = append(grid, axis)
		}
	}
	if len(grid) == 0 {
		r.wrong(v, "has no keys; write one such as {lr: [0.1, 0.01], seed: 1-3}")
	}
	return grid
}
