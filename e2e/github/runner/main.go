// Command runner is a single-use CI runner for the stand-in for GitHub: it connects, does one job and exits.
package main

import (
	"bufio"
	"context"
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "runner:", err)
		os.Exit(1)
	}
}

// listParents is a check that GitHub's runner makes before it starts.
func listParents() error {
	dir, err := os.Getwd()
	for last := ""; err == nil && dir != last; last, dir = dir, filepath.Dir(dir) {
		_, err = os.ReadDir(dir)
	}
	return err
}

func run() error {
	if err := listParents(); err != nil {
		return err
	}
	config, err := base64.StdEncoding.DecodeString(os.Getenv("ACTIONS_RUNNER_INPUT_JITCONFIG"))
	if err != nil {
		return err
	}
	key, url, _ := strings.Cut(string(config), " ")
	post := func(path string, then func(*http.Response) error) error {
		req, err := http.NewRequestWithContext(context.Background(), http.MethodPost, url+path, nil)
		if err != nil {
			return err
		}
		req.Header.Set("Runner-Key", key)
		response, err := http.DefaultClient.Do(req)
		if err != nil {
			return err
		}
		defer func() { _ = response.Body.Close() }() // It was only read.
		if response.StatusCode != http.StatusOK {
			return fmt.Errorf("%s: %s", path, response.Status)
		}
		return then(response)
	}
	fmt.Println("listening for a job")
	return post("/runner/listen", func(session *http.Response) error {
		if _, err := bufio.NewReader(session.Body).ReadString('\n'); err != nil {
			return err
		}
		fmt.Println("running a job")
		return post("/runner/work", func(*http.Response) error { return nil })
	})
}
