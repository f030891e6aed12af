package sim

import (
	"maps"
	"strings"
	"testing"
)

func TestFairShareReadsAFile(t *testing.T) {
	got, err := fairShare(`{"note": "ignored",
		"accounts": [{"name": "root"}, {"name": "X", "parent": "root", "shares": 2}, {"name": "Y"}],
		"users": [{"name": "a", "account": "X", "usage": 30}, {"name": "b", "account": "X", "shares": 1, "usage": 10},
			{"name": "c", "account": "Y", "usage": 15}, {"name": "a", "account": "Y", "usage": 5}]}`)
	if want := (map[string]float64{"a/X": 0.5, "b": 1, "c": 0.5, "a/Y": 1}); err != nil || !maps.Equal(got, want) {
		t.Errorf("got %v and %v, want %v", got, err, want)
	}
}

func TestFairShareRefusesABadFile(t *testing.T) {
	const users = `"users": [{"name": "a"}]}`
	for file, want := range map[string]string{
		``:                  "line 1 is not JSON",
		"{\n\n\"users\": }": "line 3 is not JSON",
		`[]`:                "unexpected array",
		`{}`:                "lists no users",
		`{"users": [{"name": "a", "usage": "much"}]}`:                                         "unexpected string",
		`{"users": [{"name": "a", "shares": -1}]}`:                                            `user "a" has -1 shares`,
		`{"users": [{"name": "a"}, {"name": "a", "account": "root"}]}`:                        "listed twice",
		`{"accounts": [{"name": "X", "shares": 0.5}], ` + users:                               `account "X" has 0.5 shares`,
		`{"accounts": [{"name": "X", "parent": "Y"}], ` + users:                               "no account",
		`{"accounts": [{"name": "X"}, {"name": "root", "parent": "X"}], ` + users:             "top of the tree",
		`{"accounts": [{"name": "X", "parent": "Y"}, {"name": "Y", "parent": "X"}], ` + users: "cycle",
	} {
		if _, err := fairShare(file); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", file, err, want)
		}
	}
}
