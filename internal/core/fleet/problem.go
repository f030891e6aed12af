package fleet

import (
	"errors"
	"fmt"

	pb "github.com/sublet/sublet/proto/sublet/v1"
)

// The codes of a refused request, which follow HTTP's.
const (
	Invalid   = 400
	Forbidden = 403
	NotFound  = 404
	Conflict  = 409
	// Duplicate means that another agent is the member in whose name a beat came.
	Duplicate = 423
	// TryLater means that the same request may succeed shortly.
	TryLater = 429
	// Busy means that the request was not looked at, as its caller has too many under way.
	Busy     = 503
	Internal = 500
)

// Problem is a refused request. It reaches the caller whole.
type Problem struct{ *pb.Problem }

func (p *Problem) Error() string { return p.GetText() }

// Refuse returns a Problem.
func Refuse(code uint32, format string, args ...any) *Problem {
	return &Problem{&pb.Problem{Code: code, Text: fmt.Sprintf(format, args...)}}
}

// CodeOf returns the code of the Problem in err, or 0.
func CodeOf(err error) uint32 {
	if problem, ok := errors.AsType[*Problem](err); ok {
		return problem.GetCode()
	}
	return 0
}
