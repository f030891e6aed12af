package definition

import (
	"bytes"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"unicode/utf8"

	"google.golang.org/protobuf/proto"

	"github.com/sublet/sublet/internal/units"
	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// Bounds on what is taken from a subtask's metrics.json. They keep a page of results within one message.
const (
	MetricsFile         = "metrics.json"
	MaxMetricsFileBytes = 1 << 20
	MaxMetricsBytes     = 4 << 10
	maxMetrics          = 64
	maxMetricBytes      = 256
	maxMetricsDepth     = 4
)

// notANumber matches a string, or what Python writes outside one for a number that JSON lacks.
var notANumber = regexp.MustCompile(`"(?:[^"\\]|\\.)*"|NaN|-?Infinity`)

// ParseMetrics takes the numbers, strings and truth values of a JSON object, in order and exactly as written. It passes
// over lists and nulls.
func ParseMetrics(data []byte) *pb.Metrics {
	if len(data) > MaxMetricsFileBytes {
		return &pb.Metrics{Problem: "is over " + units.Size(MaxMetricsFileBytes) + "; keep long series in another file"}
	}
	data = notANumber.ReplaceAllFunc(bytes.TrimPrefix(data, []byte("\ufeff")), func(token []byte) []byte {
		if token[0] == '"' {
			return token
		}
		return []byte(`"` + string(token) + `"`)
	})
	if data = bytes.TrimSpace(data); !json.Valid(data) || !utf8.Valid(data) || data[0] != '{' {
		return &pb.Metrics{Problem: `is not one JSON object in UTF-8, such as {"loss": 0.25}`}
	}
	metrics := &pb.Metrics{}
	addMetrics(metrics, "", data, 1)
	return metrics
}

// addMetrics is given a valid object, on which the decoder cannot fail.
func addMetrics(metrics *pb.Metrics, prefix string, object []byte, depth int) {
	decoder := json.NewDecoder(bytes.NewReader(object))
	for _, _ = decoder.Token(); decoder.More(); {
		var value json.RawMessage
		name, _ := decoder.Token()
		_ = decoder.Decode(&value)
		key := fmt.Sprint(prefix, name)
		// As in Python and JavaScript, the last of two equal keys holds.
		metrics.Values = slices.DeleteFunc(metrics.Values, func(m *pb.Metric) bool { return m.GetKey() == key })
		size := len(key) + len(value)
		switch {
		case value[0] == '[' || value[0] == 'n':
		case value[0] == '{' && depth < maxMetricsDepth:
			addMetrics(metrics, key+".", value, depth+1)
		case value[0] == '{' || size > maxMetricBytes:
			metrics.Problem = fmt.Sprintf("has %.40q, which is too long or too deeply nested, and is left out", key)
		case len(metrics.GetValues()) == maxMetrics || proto.Size(metrics)+size > MaxMetricsBytes:
			metrics.Problem = fmt.Sprintf("has more than %d keys or %s of them, and the rest is left out",
				maxMetrics, units.Size(MaxMetricsBytes))
			return
		default:
			metrics.Values = append(metrics.Values, &pb.Metric{Key: key, Json: string(value)})
		}
	}
}
