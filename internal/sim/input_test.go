package sim

import (
	"bytes"
	"compress/gzip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/text/encoding/unicode"
)

func file(t *testing.T, content []byte) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "in.csv")
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}

func gzipped(content []byte) []byte {
	var buf bytes.Buffer
	w := gzip.NewWriter(&buf)
	_, _ = w.Write(content) // A Buffer cannot fail.
	_ = w.Close()
	return buf.Bytes()
}

func TestOpenGoesByContent(t *testing.T) {
	const text = "name,0\nZoë,5\n"
	little, _ := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().Bytes([]byte(text))
	big, _ := unicode.UTF16(unicode.BigEndian, unicode.UseBOM).NewEncoder().Bytes([]byte(text))
	for name, content := range map[string][]byte{
		"plain": []byte(text), "BOM": []byte("\ufeff" + text), "UTF-16LE": little, "UTF-16BE": big,
	} {
		for _, content := range [][]byte{content, gzipped(content)} {
			if got, err := readText(file(t, content), maxInputBytes); got != text || err != nil {
				t.Errorf("%s: got %q, %v", name, got, err)
			}
		}
	}
}

func TestOpenRefusesWhatItCannotReadWhole(t *testing.T) {
	packed := gzipped(make([]byte, 1024))
	if got, err := readText(file(t, packed), 1024); len(got) != 1024 || err != nil {
		t.Errorf("at the limit: %d bytes, %v", len(got), err)
	}
	for _, c := range []struct{ path, want string }{
		{file(t, gzipped(make([]byte, 1025))), "more than 1KiB of text"},
		{file(t, packed[:len(packed)-4]), "damaged or cut short"},
		{file(t, packed[:4]), "damaged or cut short"},
		{t.TempDir(), "is a directory; check the path"},
		{filepath.Join(t.TempDir(), "absent"), "absent: no such file"},
	} {
		if _, err := readText(c.path, 1024); err == nil || !strings.Contains(err.Error(), c.want) {
			t.Errorf("got %v, want %q", err, c.want)
		}
	}
}

func TestTableFindsColumnsAndBlamesCells(t *testing.T) {
	for content, want := range map[string]string{
		"Name, CPU \r\na, 1\r\n\r\nb,2.5 \r\n": "",
		"name;cpu\na,b;1\n;\n \nb;2.5\n":       "",
		"name\tnote\tcpu\na\t\t3.5\n":          "",
		"\nname;cpu\na;3,5\n":                  `in.csv:3: column "cpu": "3,5" is not`,
		"Cores\nname,cpu\n":                    `in.csv:1: there is no column "cpu"; the first line must be the header`,
		"name,cpu\ra,1\rb,2.5\r":               "",
		"name,cpu,CPU\na,1,2\n":                `in.csv:1: there are two columns "cpu"`,
		"":                                     "in.csv is empty",
		"name,cpus\na,1\n":                     `in.csv:1: there is no column "cpu"; did you mean "cpus"?`,
		"name,cpu\na,1\n\nb,x\n":               `in.csv:4: column "cpu": "x" is not a number from 0 to 8`,
		"name,cpu\na,9\n":                      `in.csv:2: column "cpu": "9" is not`,
		"name,cpu\na,NaN\n":                    `in.csv:2: column "cpu": "NaN" is not`,
		"name,cpu\na\n":                        "in.csv:2: this row has 1 column, and the header 2",
		"name,cpu\na\"b,1\n":                   "in.csv:2:2: bare \"",
	} {
		var sum float64
		rows, err := openTable(file(t, []byte(content)))
		if err == nil {
			for cpu := rows.column("cpu"); rows.next(); {
				sum += rows.number(cpu, 8)
			}
			err = rows.err
		}
		if want == "" && (err != nil || sum != 3.5) || want != "" && (err == nil || !strings.Contains(err.Error(), want)) {
			t.Errorf("%q: got %g and %v, want %q", content, sum, err, want)
		}
	}
}
