package submit

import (
	"bufio"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/sublet/sublet/internal/cli"
)

// scriptHead is how far into a file its directives are looked for.
const scriptHead = 64 << 10

// warnOfDirectives looks at the program, and at the first word after it that is no flag, as in `bash -e job.sh`.
func warnOfDirectives(p cli.Printer, dir string, command []string) {
	for i, name := range command {
		if strings.HasPrefix(name, "-") {
			continue
		}
		file := name
		if !filepath.IsAbs(file) {
			file = filepath.Join(dir, file)
		}
		if found := directives(file); len(found) > 0 {
			p.Remark("sublet: warning: the #SBATCH lines of %s have no effect (%s); "+
				"ask for what it needs with --time, --cpu, --memory, --gpus and --array, or their keys", name,
				cli.Some(found))
		}
		if i > 0 {
			return
		}
	}
}

// directives reads as sbatch does, up to the first line that is neither blank nor a comment.
func directives(file string) (found []string) {
	if info, err := os.Stat(file); err != nil || !info.Mode().IsRegular() {
		return nil
	}
	f, err := os.Open(file)
	if err != nil {
		return nil // Shipping says what is wrong with it.
	}
	defer f.Close()
	for lines := bufio.NewScanner(io.LimitReader(f, scriptHead)); lines.Scan(); {
		line := strings.TrimSpace(strings.TrimPrefix(lines.Text(), "\ufeff"))
		if flags, ok := strings.CutPrefix(line, "#SBATCH"); ok {
			flags, _, _ = strings.Cut(flags, "#")
			found = append(found, strings.TrimSpace(flags))
		} else if line != "" && line[0] != '#' {
			break
		}
	}
	return found
}
