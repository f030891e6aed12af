package cli

import (
	"context"
	"errors"
	"fmt"
)

// JSONStream prints records as JSON while they come: one array, or when following, one object a line.
type JSONStream struct {
	Printer
	Follow bool
	count  int
}

// Add prints one record.
func (s *JSONStream) Add(value any) error {
	before := ""
	if s.count++; !s.Follow && s.count == 1 {
		before = "["
	} else if !s.Follow {
		before = ","
	}
	if _, err := fmt.Fprint(s.Stdout, before); err != nil {
		return err
	}
	return WriteJSON(s.Stdout, value, "")
}

// End takes Ctrl-C as the usual end of following.
func (s *JSONStream) End(err error) error {
	switch {
	case s.Follow && errors.Is(err, context.Canceled):
		return nil
	case err != nil || !s.JSON || s.Follow:
		return err
	case s.count == 0:
		_, err = fmt.Fprintln(s.Stdout, "[]")
	default:
		_, err = fmt.Fprintln(s.Stdout, "]")
	}
	return err
}
