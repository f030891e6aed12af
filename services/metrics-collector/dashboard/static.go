package dashboard

import (
	"embed"
	"net/http"
)

//go:embed static
var static embed.FS

// serveShell needs no sign-in, since the shell is the same for every page and holds nothing of the fleet.
func serveShell(w http.ResponseWriter, r *http.Request) {
	http.ServeFileFS(w, r, static, "static/shell.html")
}

func serveStatic(w http.ResponseWriter, r *http.Request) {
	http.ServeFileFS(w, r, static, "static/"+r.PathValue("file"))
}
