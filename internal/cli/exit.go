package cli

import "fmt"

// exitCode is an error that Execute turns into that code, printing nothing.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprint("exit code ", int(c)) }
