package pages

import (
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/sublet/sublet/internal/words"
	pb "github.com/sublet/sublet/proto/sublet/v1"
	"github.com/sublet/sublet/services/metrics-collector/dashboard/viewer"
)

// Visit is the drawing of one frame for one browser.
type Visit struct {
	Own, Shared *viewer.Viewer
	Request     *http.Request
	Caller      *pb.Caller
	ReadOnly    bool
	// Now is in the browser's time zone.
	Now time.Time
}

// ZoneOf returns the browser's time zone.
func ZoneOf(r *http.Request) *time.Location {
	minutes, err := strconv.ParseInt(r.Header.Get("Sublet-Zone"), 10, 12)
	if err != nil {
		return time.Local
	}
	return time.FixedZone("", int(minutes)*60)
}

// Who names the user, for the top of the page.
func (v *Visit) Who() string {
	if v.ReadOnly {
		return v.Caller.GetName() + " (read-only)"
	}
	return v.Caller.GetName()
}

// Query returns a parameter of the page's address.
func (v *Visit) Query(name string) string { return v.Request.URL.Query().Get(name) }

// With links to this page with one parameter changed, which also goes back to the start of its list.
func (v *Visit) With(name, value string) string { return v.link("page", "", name, value) }

// link takes names and values in turn. An empty value takes its parameter off.
func (v *Visit) link(changes ...string) string {
	query := v.Request.URL.Query()
	for change := range slices.Chunk(changes, 2) {
		query.Set(change[0], change[1])
	}
	maps.DeleteFunc(query, func(_ string, values []string) bool { return values[0] == "" })
	return (&url.URL{Path: strings.TrimPrefix(v.Request.URL.Path, "/live"), RawQuery: query.Encode()}).String()
}

// matches reports whether each word of the search is in one of these texts.
func matches(search string, texts ...string) bool {
	all := strings.ToLower(strings.Join(texts, " "))
	for word := range strings.FieldsSeq(strings.ToLower(search)) {
		if !strings.Contains(all, word) {
			return false
		}
	}
	return true
}

// Clock gives the date only when it is not today.
func (v *Visit) Clock(at *timestamppb.Timestamp) string {
	if at == nil {
		return ""
	}
	return v.clock(at.AsTime())
}

func (v *Visit) clock(t time.Time) string {
	if t = t.In(v.Now.Location()); t.Format(time.DateOnly) == v.Now.Format(time.DateOnly) {
		return t.Format(time.TimeOnly)
	}
	return t.Format("2 Jan 15:04")
}

// Day gives only the date.
func (v *Visit) Day(at *timestamppb.Timestamp) string {
	return at.AsTime().In(v.Now.Location()).Format("2 Jan 2006")
}

// Until words an estimate.
func (v *Visit) Until(at *timestamppb.Timestamp) string { return words.Start(at, v.Now) }

// pager says which part of a list is shown, and links to the parts beside it.
type pager struct {
	First, Last, Total int
	Previous, Next     string
}

func paged[T any](v *Visit, all []T, size int) ([]T, pager) {
	p := pagerOf(v, len(all), size)
	return all[p.First-1 : p.Last], p
}

func pagerOf(v *Visit, total, size int) pager {
	number, _ := strconv.Atoi(v.Query("page")) // Then it is the first.
	last := max((total+size-1)/size, 1)
	number = min(max(number, 1), last)
	p := pager{First: (number-1)*size + 1, Last: min(number*size, total), Total: total}
	if number > 1 {
		p.Previous = v.With("page", strconv.Itoa(number-1))
	}
	if number < last {
		p.Next = v.With("page", strconv.Itoa(number+1))
	}
	return p
}
