package cli

import "fmt"

// exitCode ends the command with a code that is someone else's, and says nothing.
type exitCode int

func (c exitCode) Error() string { return fmt.Sprint("exit code ", int(c)) }
