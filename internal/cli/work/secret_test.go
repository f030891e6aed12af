package work

import "testing"

func TestASecretLosesOnlyWhatAnEditorAdded(t *testing.T) {
	for saved, want := range map[string]string{
		"\ufefftoken\r\n":                     "token",
		"token \n\n":                          "token",
		"two words":                           "two words",
		"\xff\xfek\x00e\x00y\x00\r\x00\n\x00": "key",
		"\ufeffBEGIN\r\n key \r\nEND\r\n":     "BEGIN\n key \nEND\n",
		"\xff\xfe\x81\x93\r\n":                "\xff\xfe\x81\x93\r\n",
		"\x01\x02\r\n":                        "\x01\x02\r\n",
		" \xc0\r\n":                           " \xc0\r\n",
	} {
		if got := string(secretText([]byte(saved), false)); got != want {
			t.Errorf("%q is stored as %q, want %q", saved, got, want)
		}
	}
}
